"""To a tolerance of 1e-3: the moving lattice against sampling, and `monte_carlo(rtol=)` against plain Euler steps."""

import dataclasses

import harness
import jax
import jax.numpy as jnp
import numpy as np
import timing
from textbook import everyday

import jaxdual as jd
from jaxdual.sampling.tally import DEVIATIONS

RTOL, KEY = 1e-3, jax.random.key(0)
MEANS = {  # a model, `f`, the time and the start
    "van der Pol, x₂²": (jd.models.van_der_pol(nu=0.5), lambda x: x[1] ** 2, 2.0, [1.0, 1.0]),
    "double well, x²": (jd.models.double_well(), lambda x: x[0] ** 2, 1.0, 0.5),
    "Lotka–Volterra, prey": (jd.models.lotka_volterra(), lambda x: x[0], 2.0, [1.0, 1.0]),
    "CIR, x²": (jd.models.cir(), lambda x: x[0] ** 2, 1.0, 2.0),
}


def epidemic():
    """Sampling is timed at ten times the tolerance, which needs a hundredth of the paths."""
    question = dataclasses.replace(everyday.QUESTIONS["Langevin SEIR"], rtol=RTOL)
    sde, t, start = question.sde, question.t, question.start
    solved, (mean, _) = timing.compiled(lambda: jd.moments(sde, t, center=start, radius=0, rtol=RTOL)(start))
    f = lambda x: jnp.append(x, jnp.outer(x - mean, x - mean))
    sampled, _ = timing.compiled(lambda: jd.monte_carlo(sde, f, t, start, key=KEY, rtol=10 * RTOL, effort=4), 1)
    return {"solved s": solved, "sampled to 1e-2, s": sampled, "ratio at 1e-3": 100 * sampled / solved}


def is_stable(plain, steps):
    try:
        return plain(steps, 2**18).ok
    except jd.AccuracyError:
        return False


def against_euler(name, seeds):
    """Euler's best step leaves a third of the tolerance to the bias. Its time is scaled from a run of fewer paths."""
    sde, f, t, start = MEANS[name]
    truth = float(jd.expectation(sde, f, t, center=start, radius=0, rtol=1e-5)(start))
    ours, _ = timing.compiled(lambda: jd.monte_carlo(sde, f, t, start, key=KEY, rtol=RTOL, effort=4), 1)
    plain = lambda steps, paths: jd.monte_carlo(sde, f, t, start, key=KEY, dt=t / steps, paths=paths)
    trial, tolerance = plain(32, 2**22), RTOL * abs(truth)
    steps = np.ceil(3 * 32 * abs(float(trial.value) - truth) / tolerance)
    while not is_stable(plain, steps):
        steps += 1 + steps // 4
    paths = (DEVIATIONS * float(trial.stderr) * 2**11 / (2 / 3 * tolerance)) ** 2
    # A fifth of a call's work measures its bias, which plain Euler would not do.
    euler = timing.compiled(lambda: plain(steps, 2**18), 1)[0] * paths / 2**18 / 1.2
    runs = [jd.monte_carlo(sde, f, t, start, key=jax.random.key(seed), rtol=10 * RTOL) for seed in range(seeds)]
    covered = sum(abs(run.value - truth) <= run.error for run in runs)
    return {"mean": name, "s": ours, "Euler steps": steps, "Euler s": euler, "ratio": euler / ours} | {
        "covered at 1e-2": f"{covered}/{seeds}"
    }


def main():
    args = harness.options(__doc__, seeds=50)
    names, seeds = (list(MEANS)[:1], 2) if args.quick else (MEANS, args.seeds)
    results = {"epidemic": [epidemic()], "means": [against_euler(name, seeds) for name in names]}
    for title, rows in results.items():
        harness.table(rows, title)
    harness.write(args, "to_tolerance", results)


if __name__ == "__main__":
    main()
