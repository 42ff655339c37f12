"""To a tolerance of 1e-3: the moving lattice against sampling, and `monte_carlo(rtol=)` against plain Euler steps."""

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
    """A covariance's tolerance is relative to the product of two standard deviations.

    Sampling to `RTOL` takes many minutes, so it is asked for three times that, and the ratio is a lower bound.
    """
    question = everyday.QUESTIONS["Langevin SEIR"]
    sde, t, start = question.sde, question.t, question.start
    solve = lambda: jd.moments(sde, t, center=start, radius=0, rtol=RTOL)(start)
    solved, (mean, covariance) = timing.compiled(solve)
    deviation, (i, j) = np.sqrt(np.diag(covariance)), np.triu_indices(3)
    f = lambda x: jnp.append(x / mean, ((x - mean) / deviation)[i] * ((x - mean) / deviation)[j])
    jd.monte_carlo(sde, f, t, start, key=KEY, atol=100 * RTOL)  # This compiles it.
    sampled, mc = timing.once(lambda: jd.monte_carlo(sde, f, t, start, key=KEY, atol=3 * RTOL, effort=50))
    gap = np.abs(mc.value - np.append(np.ones(3), covariance[i, j] / deviation[i] / deviation[j])).max()
    return {"solved s": solved, "sampled s": sampled, "ratio": sampled / solved, "largest gap": gap}


def is_stable(plain, steps):
    try:
        return plain(steps, 2**18).ok
    except jd.AccuracyError:
        return False


def against_euler(name, seeds):
    """Euler's best step leaves a third of the tolerance to the bias. Its time is scaled from a run of fewer paths."""
    sde, f, t, start = MEANS[name]
    truth = float(jd.expectation(sde, f, t, center=start, radius=0, rtol=1e-5)(start))
    ours, _ = timing.compiled(lambda: jd.monte_carlo(sde, f, t, start, key=KEY, rtol=RTOL), 3)
    plain = lambda steps, paths: jd.monte_carlo(sde, f, t, start, key=KEY, dt=t / steps, paths=paths)
    trial, tolerance = plain(32, 2**22), RTOL * abs(truth)
    steps = np.ceil(3 * 32 * abs(float(trial.value) - truth) / tolerance)
    while not is_stable(plain, steps):
        steps += 1 + steps // 4
    paths = (DEVIATIONS * float(trial.stderr) * 2**11 / (2 / 3 * tolerance)) ** 2
    # A fifth of a call's work measures its bias, which plain Euler would not do.
    euler = timing.compiled(lambda: plain(steps, 2**18), 3)[0] * paths / 2**18 / 1.2
    runs = [jd.monte_carlo(sde, f, t, start, key=jax.random.key(seed), rtol=10 * RTOL) for seed in range(seeds)]
    covered = sum(abs(run.value - truth) <= run.error for run in runs)
    return {"mean": name, "s": ours, "Euler steps": steps, "Euler s": euler, "ratio": euler / ours} | {
        "covered at 1e-2": f"{covered}/{seeds}"
    }


def main():
    args = harness.options(__doc__, seeds=50)
    names, seeds = (list(MEANS)[:1], 2) if args.quick else (MEANS, args.seeds)
    results = {"means": [against_euler(name, seeds) for name in names]}
    harness.table(results["means"], "Sampling to a tolerance")
    if not args.quick:
        results["epidemic"] = [epidemic()]
        harness.table(results["epidemic"], "The means and covariances of an epidemic")
    harness.write(args, "to_tolerance", results)


if __name__ == "__main__":
    main()
