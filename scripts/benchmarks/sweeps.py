"""Order-17 van der Pol solves to t = 0.1 over ε, against a loop of SciPy's DOP853 on prebuilt sparse matrices."""

import json
import sys

import harness
import numpy as np
import scipy.integrate
import scipy.sparse
import timing

import jaxdual as jd

X = np.array([0.5, 0.5])
SDE = jd.models.van_der_pol()


def value(epsilon):
    return jd.expectation(SDE.replace(epsilon=epsilon), lambda x: x[1] ** 2, 0.1, basis="monomial", order=17)(X)


def scipy_loop(matrices, indices, tolerance):
    start, powers = np.all(indices == (0, 2), 1) * 1.0, np.prod(X**indices, 1)
    solve = lambda m: scipy.integrate.solve_ivp(
        lambda t, p: m @ p, (0, 0.1), start, "DOP853", rtol=tolerance, atol=tolerance
    )
    return np.array([powers @ solve(matrix).y[:, -1] for matrix in matrices])


def main():
    args = harness.options(__doc__, members=1000, many=100_000)
    epsilons = np.linspace(0.5, 1.5, 50 if args.quick else args.members)
    still, unit = (jd.generator(SDE.replace(epsilon=epsilon), 17) for epsilon in (0.0, 1.0))
    base, slope = scipy.sparse.csr_array(still.dense()), scipy.sparse.csr_array(unit.dense() - still.dense())
    matrices = [base + epsilon * slope for epsilon in epsilons]
    truth = scipy_loop(matrices, unit.indices, 1e-13)
    cold, _ = timing.once(lambda: jd.sweep(value, epsilons))
    ours, values = timing.compiled(lambda: jd.sweep(value, epsilons))
    rows = [dict(route="jd.sweep, with its error check", seconds=ours, error=np.abs(values - truth).max(), ratio=1.0)]
    for tolerance in (1e-6, 1e-9, 1e-11, 1e-12):
        seconds, found = timing.compiled(lambda tolerance=tolerance: scipy_loop(matrices, unit.indices, tolerance), 3)
        error = np.abs(found - truth).max()
        rows.append(dict(route=f"DOP853 at {tolerance:g}", seconds=seconds, error=error, ratio=seconds / ours))
    harness.table(rows, f"{len(epsilons):,} solves; our first call took {cold:.2f} s")
    seconds, report = timing.fresh(__file__, "child", 500 if args.quick else args.many)
    harness.table([dict(report, seconds=seconds)], "A fresh process")
    harness.write(args, "sweeps", dict(rows=rows, cold=cold, many=dict(report, seconds=seconds)))


if __name__ == "__main__":
    if sys.argv[1:2] == ["child"]:
        found = jd.sweep(value, np.linspace(0.5, 1.5, int(sys.argv[2])))
        print(json.dumps(dict(members=len(found), answered=int(np.isfinite(found).sum()), gib=timing.peak_gib())))
    else:
        main()
