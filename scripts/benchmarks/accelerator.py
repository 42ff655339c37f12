"""Large and small jobs on the default device, against two cores of the same machine's CPU, in float64 and float32.

On the CPU a large job has a tenth of its members, and its time is scaled up. That is enough to make the fixed cost of a
call negligible. With `--quick` it is not, and the ratios mean nothing.
"""

import json
import os
import sys

if sys.argv[1:3] == ["child", "cpu"]:  # This must come before JAX starts its threads.
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

import harness
import jax
import numpy as np
import timing
from sampling import DT, KEY, SDE, with_diffrax

import jaxdual as jd

CPU_SHARE, STEPS = 1 / 10, 500
TIMES = np.arange(1000) / 12


def sweep(members):
    solve = lambda epsilon: jd.expectation(SDE.replace(epsilon=epsilon), lambda x: x[1] ** 2, 0.1, order=17)
    return lambda: jd.sweep(lambda epsilon: solve(epsilon)([0.5, 0.5]), np.linspace(0.5, 1.5, members))


def monte_carlo(members):
    return lambda: jd.monte_carlo(SDE, lambda x: x[1] ** 2, STEPS * DT, [1, 1], key=KEY, paths=members, dt=DT).value


def simulate(members):
    return lambda: jd.simulate(SDE, [1, 1], [0, STEPS * DT], key=KEY, paths=members, dt=DT)


def diffrax(members):
    return lambda: with_diffrax(KEY, members, STEPS)


def estimate(members):
    panel = jd.simulate(jd.models.cir(1.0, 6.0, 1.5), 6.0, TIMES, key=KEY, paths=members, dt=1 / 120)
    fit = jax.jit(jax.vmap(lambda xs: jd.estimate(jd.models.cir(0.5, 5.0, 0.5), TIMES, xs).params["kappa"]))
    return lambda: fit(panel)


def one_expectation(members):
    return lambda: jd.expectation(SDE, lambda x: x[1] ** 2, 1.0, radius=2.0, rtol=1e-3)([0.5, 0.5])


def one_estimate(members):
    xs = jd.simulate(jd.models.cir(1.0, 6.0, 1.5), 6.0, TIMES, key=KEY, dt=1 / 120)
    return lambda: jd.estimate(jd.models.cir(0.5, 5.0, 0.5), TIMES, xs).params["kappa"]


def one_filter(members):
    sde, noisy = jd.models.double_well(), jd.observe.gaussian(lambda t, x, p: x, scale=0.3)
    xs = jd.simulate(sde, 1.0, TIMES, key=KEY, dt=1 / 120)
    ys = np.random.default_rng(0).normal(xs, 0.3)
    return lambda: jd.log_likelihood(sde, TIMES, ys, observation=noisy).value


MEMBERS = {sweep: 10**5, monte_carlo: 10**7, simulate: 10**6, diffrax: 10**6, estimate: 10**4}
MEMBERS |= {one_expectation: 1, one_estimate: 1, one_filter: 1}


def child(device, precision, share):
    jax.config.update("jax_enable_x64", precision == "float64")
    report = {}
    for job, members in MEMBERS.items():
        count = max(1, round(members * float(share) * (CPU_SHARE if device == "cpu" else 1)))
        seconds, values = timing.compiled(job(count), 3)
        report[job.__name__] = seconds * members / count, float(np.isfinite(values).mean())
    print(json.dumps(report))


def main():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # This process and its children share the device.
    args, rows = harness.options(__doc__, precisions=["float64", "float32"]), []
    for precision in args.precisions:
        share = 0.01 if args.quick else 1
        cpu, device = (timing.fresh(__file__, "child", name, precision, share)[1] for name in ("cpu", "default"))
        for job, (seconds, answered) in device.items():
            row = {"job": job, "precision": precision, "two cores": cpu[job][0], "device": seconds}
            rows.append(row | {"ratio": cpu[job][0] / seconds, "answered": answered})
    harness.table(rows, "Seconds, compiled")
    harness.write(args, "accelerator", rows)


if __name__ == "__main__":
    child(*sys.argv[2:]) if sys.argv[1:2] == ["child"] else main()
