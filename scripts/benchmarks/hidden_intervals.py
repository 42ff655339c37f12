"""Bias of `jd.estimate` and coverage of its 95% intervals, for noisy and partial observations of many data sets.

The data come from Heun's scheme in NumPy, with 50 steps a gap. Each fit starts from a guess that is 30% too large or
too small in every parameter. In 2 and 3 dimensions it takes the plan of the first fit, and searches if that is refused.
"""

import contextlib
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import harness
import hidden_references as models
import numpy as np
from tqdm import tqdm

import jaxdual as jd

OFF_BY = 1.3


class Design(NamedTuple):
    sde: jd.SDE  # the true model
    drift: Callable  # the same in NumPy, with its
    noise: list
    gap: float
    rows: int
    observation: jd.observe.Observation | None = models.FIRST


def lorenz_drift(x):
    return np.stack([10 * (x[1] - x[0]), x[0] * (28 - x[2]) - x[1], x[0] * x[1] - 8 / 3 * x[2]])


LORENZ = jd.models.lorenz63(nu=2.0)
MODELS = {
    "double_well": Design(models.double_well(), models.well_drift, [0.7], 0.5, 2000),
    "volatility": Design(
        jd.models.ornstein_uhlenbeck(0.05, 1.0, 0.3), lambda x: 0.05 * (1 - x), [0.3], 1.0, 3000, models.RETURNS
    ),
    "duffing": Design(models.duffing(), models.duffing_drift, [0, 0.7], 1.0, 500),
    "lorenz": Design(
        jd.SDE(LORENZ.drift, LORENZ.diffusion, 3, LORENZ.params | {"noise": 1.0}), lorenz_drift, [2.0] * 3, 0.05, 200
    ),
    "one_reversion": Design(jd.models.ornstein_uhlenbeck(theta=1.0), lambda x: 1 - x, [1.0], 0.005, 200, None),
}


def fitted(guess, gap, ys, observation, plan):
    """The estimate, or None if the fit fails."""
    with contextlib.suppress(jd.AccuracyError), warnings.catch_warnings(action="ignore"):
        if (est := jd.estimate(guess, gap, ys, observation=observation, plan=plan)).ok:
            return est
    return None if plan is None else fitted(guess, gap, ys, observation, None)


def fits_of(name, seeds):
    """For each data set and parameter: the estimate, its interval, and the time that the fit took."""
    sde, drift, noise, gap, rows, observation = MODELS[name]
    plan = None
    for seed in tqdm(seeds, name, leave=False):
        rng = np.random.default_rng(seed)
        x = models.paths(drift, noise, gap, rows, 1, rng, burn_in=int(max(10 / gap, 100)))[0, :, 0]
        normals = rng.standard_normal(rows)
        ys = np.exp(x / 2) * normals if observation is models.RETURNS else x + sde.params.get("noise", 0) * normals
        guess, start = (
            {key: value * OFF_BY ** rng.choice([-1, 1]) for key, value in sde.params.items()},
            time.perf_counter(),
        )
        if (est := fitted(sde.replace(guess), gap, ys, observation, plan)) is None:
            yield None
            continue
        plan = plan or (est.plan if sde.dim > 1 else None)
        seconds, intervals = time.perf_counter() - start, est.confidence_interval()
        yield [[est.params[key], *intervals[key], seconds] for key in sde.params]


def summary(name, fits, sets):
    truth = MODELS[name].sde.params
    return [
        {
            "model": name,
            "parameter": key,
            "converged": f"{len(fits)}/{sets}",
            "bias, s.e.": (estimate.mean() - truth[key]) / estimate.std(),
            "coverage %": 100 * np.sum((lower <= truth[key]) & (truth[key] <= upper)) / sets,
            "unbounded %": 100 * np.mean(np.isinf(upper - lower)),
            "median s": np.median(seconds),
        }
        for key, (estimate, lower, upper, seconds) in zip(truth, np.transpose(fits, (1, 2, 0)), strict=True)
    ]


def main():
    args = harness.options(__doc__, sets=200, models=list(MODELS))
    seeds = range(args.seed, args.seed + (2 if args.quick else args.sets))
    rows = [row for name in args.models for row in summary(name, list(filter(None, fits_of(name, seeds))), len(seeds))]
    harness.table(rows, "A failed fit counts as a miss.")
    harness.write(args, "hidden_intervals", rows)


if __name__ == "__main__":
    main()
