"""Long times and many dimensions, each from a cold start in a process of its own."""

import json
import sys

import harness
import timing

import jaxdual as jd


def child(kind, size, power):
    if kind == "van_der_pol":
        f = (lambda x: x[0]) if power == "1" else (lambda x: x[1] ** 2)
        call = lambda: jd.expectation(jd.models.van_der_pol(), f, float(size), radius=2.0, atol=5e-3)
    else:
        call = lambda: jd.expectation(jd.models.lorenz96(int(size)), lambda x: x[0], 0.1, rtol=1e-5)
    u = call()
    later, (again, _) = timing.once(lambda: (call(), timing.once(call))[1])
    report = dict(plan=f"{u.plan.basis} {u.plan.order}", states=len(u.indices), error=float(u.bound[0]), again=again)
    report |= dict(later=later)
    print(json.dumps(report | dict(gib=timing.peak_gib())))


def main():
    args = harness.options(__doc__, dims=[10, 40, 100, 200, 400])
    jobs = [("lorenz96", dim, 1) for dim in args.dims[: 1 if args.quick else None]]
    jobs += [] if args.quick else [("van_der_pol", t, power) for t in (2, 5) for power in (1, 2)]
    rows = []
    for kind, size, power in jobs:
        seconds, report = timing.fresh(__file__, "child", kind, size, power)
        name = f"{kind}, {'dim' if kind == 'lorenz96' else 't'} = {size}, {'x1' if power == 1 else 'x2^2'}"
        rows.append(dict(problem=name, cold=seconds - report.pop("later"), **report))
    harness.table(rows, "Seconds: `cold` includes import and compilation, and `again` repeats the search.")
    harness.write(args, "reach", rows)


if __name__ == "__main__":
    child(*sys.argv[2:]) if sys.argv[1:2] == ["child"] else main()
