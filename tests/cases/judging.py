"""How cases are drawn, run and judged."""

from typing import NamedTuple

import jax
import numpy as np

import jaxdual as jd

RTOL = 1e-4  # the default


class Verdict(NamedTuple):
    """The error and the reference's own uncertainty are multiples of the tolerance."""

    outcome: str  # "right", "refused" or "wrong"
    error: float = np.nan
    uncertainty: float = 0.0


def log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def in_turn(seed, options):
    """Consecutive seeds take the options in turn."""
    return list(options)[seed % len(options)]


def points_around(center, radius):
    """Points of an interval that are not the library's probes, its ends nearly included."""
    return center + radius * np.array([-0.9999, -0.83, -0.6, -0.41, -0.17, 0.03, 0.29, 0.47, 0.71, 0.9, 0.9999])


def traced(function, *arguments):
    """`function(*arguments)` as the one member of a `vmap`, where nothing can be searched for or raised."""
    members = jax.vmap(function)(*jax.tree.map(lambda a: jax.numpy.asarray(a)[None], arguments))
    return jax.tree.map(lambda a: a[0], members)


def judge(answer, truth, atol, rtol=RTOL):
    """Hold `answer()` to the contract. Points are the first axis of `truth`, and each output has its own tolerance."""
    try:
        values = np.asarray(answer(), float).reshape(np.shape(truth))
    except jd.AccuracyError:
        return Verdict("refused")
    misses = np.abs(values - truth) / (atol + rtol * np.abs(truth).max(0) + np.finfo(float).tiny)
    assert np.isfinite(truth).all()
    if np.any(misses > 1):
        return Verdict("wrong", float(np.nanmax(misses)))
    return Verdict("refused") if np.isnan(misses).any() else Verdict("right", float(misses.max()))


def rounding(f, points, dtype="float64"):
    """The default `atol`."""
    return np.finfo(dtype).eps ** 0.75 * float(np.abs(np.asarray(f(points), float)).max())


def judge_sample(sample, truth):
    """A sampled mean is right if it is within its own `error` of the truth."""
    try:
        found = sample()
    except jd.AccuracyError:
        return Verdict("refused")
    miss, error = abs(float(found.value) - truth), float(found.error)
    return Verdict("right" if miss <= error else "wrong", miss / max(error, np.finfo(float).tiny))
