"""Profile-likelihood intervals, for data that are too few for the normal approximation.

A parameter is held at values on each side of its estimate, and the others are fitted again. An interval holds the values
at which the likelihood has not fallen too far.
"""

import abc
import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float

from .. import linalg
from ..arrays import AnyArray, namespace
from .filter_cost import FilterProblem, minimise
from .fitting import FitProblem, Problem, fit
from .laws import Law
from .parameters import Free

# The normal approximation is doubted if the state forgets its past fewer times than this within the data, and some
# standard error is more than this share of its estimate.
_MANY_MEMORIES, _LOOSE = 50, 0.15
_OFFSETS = np.array([0.7, 1.4, 2.0, 2.7, 3.5, 5, 8, 16, 50, 300])  # standard errors
_FAR_ENOUGH, _NEARLY_NORMAL = 4.0, 0.7  # A side ends at this root if it is still this share of the offset,
_BEYOND_DOUBT = 9.0  # and otherwise at this one.
_TOLERANCE = 1e-4  # of each fit's cost
# As a long-run mean goes to infinity, its deviance levels off at the square of Dickey and Fuller's statistic. Without
# reversion, that passes 2.86 one time in 20, where a normal one passes 1.96. So a plateau at or below that height widens
# an interval's root by their ratio, and a higher one by less.
_DICKEY_FULLER, _NORMAL, _FADING = 2.86, 1.96, 2


def memories_in(
    starts: Float[AnyArray, "n dim"], ends: Float[AnyArray, "n dim"], valid: Bool[AnyArray, " n"]
) -> AnyArray:
    """How often the slowest component forgets its past. For an Ornstein–Uhlenbeck process it is about κ × span."""
    xp = namespace(starts, ends, valid)
    total = lambda values: xp.where(valid[:, None], values, 0).sum(0)
    count = xp.maximum(valid.sum(), 1).astype(ends.dtype)
    variance = total((ends - total(ends)[None] / count) ** 2) / count
    return xp.asarray(xp.min(total((ends - starts) ** 2) / (2 * xp.where(variance > 0, variance, np.inf))))


class Refitted(NamedTuple):
    vector: Free
    cost: float
    curvature: Float[np.ndarray, "free free"]


class Profile(eqx.Module):
    """For each free parameter and each side of its estimate: values, and there the root of twice the fall in likelihood.

    A side that was not followed to its end is filled with NaN. One whose root levels off ends in its bound.
    """

    values: Float[np.ndarray, "free 2 points"]
    roots: Float[np.ndarray, "free 2 points"]
    widening: Float[np.ndarray, " free"]  # of the root that ends an interval

    def intervals(self, quantile: float) -> Float[np.ndarray, "free 2"]:
        """For a quantile of the standard normal law. They are NaN where the profile could not be followed."""
        found = np.full(self.values.shape[:2], np.nan)
        for index in np.ndindex(found.shape):
            is_known = ~np.isnan(self.roots[index])
            values, roots, limit = (
                self.values[index][is_known],
                self.roots[index][is_known],
                quantile * self.widening[index[0]],
            )
            if len(roots) > 1:
                last = min(np.flatnonzero(roots <= limit)[-1], len(roots) - 2)
                (near, far), (low, high) = values[last : last + 2], roots[last : last + 2]
                found[index] = far if high == np.inf else near + (far - near) * (limit - low) / (high - low)
        return found


class Profiler(eqx.Module):
    """What an estimate keeps of its fit, so that a profile costs nothing until it is asked for.

    Its likelihood may be a cheaper one than the fit's. Only its shape is used: it is moved to the estimates, and scaled
    to their standard errors.
    """

    problem: Problem
    memories: Float[AnyArray, ""]  # how often the state forgets its past within the data

    @abc.abstractmethod
    def refit(self, box: Float[np.ndarray, "2 free"], start: Refitted) -> Refitted: ...

    def is_needed(self, vector: Free, errors: Free) -> Bool[AnyArray, " *batch"]:
        return (np.asarray(self.memories) < _MANY_MEMORIES) & np.any(np.asarray(errors) > _LOOSE * np.abs(vector), -1)

    def profile(self, vector: Free, errors: Free) -> Profile:
        vector, errors, box = np.asarray(vector), np.asarray(errors), np.asarray(self.problem.box)
        with jax.enable_x64(vector.dtype == np.float64):
            best = self.refit(box, Refitted(vector, np.inf, None))  # type: ignore[arg-type]
            is_free = ~np.isnan(errors)
            variances = linalg.pseudo_inverse(
                np.where(np.outer(is_free, is_free), best.curvature, np.eye(len(vector)))
            ).matrix
            values, roots = np.full((2, len(vector), 2, len(_OFFSETS) + 2), np.nan)
            ends = np.zeros((len(vector), 2, len(vector)))
            for j, side in np.ndindex(len(vector), 2):
                error = errors[j] if is_free[j] else best.curvature[j, j] ** -0.5
                scale = variances[j, j] / error**2 if is_free[j] and variances[j, j] > 0 else 1.0
                path, ends[j, side] = self._followed(best, j, side, error, scale)
                values[j, side, : len(path)], roots[j, side, : len(path)] = np.transpose(path)
        values = np.clip(values + (vector - best.vector)[:, None, None], *box[:, :, None, None])
        return Profile(values, roots, _widening(values, roots, np.abs(ends - best.vector) > np.abs(best.vector) / 2))

    def _followed(
        self, best: Refitted, j: int, side: int, error: float, scale: float
    ) -> tuple[list[tuple[float, float]], Free]:
        """The values and roots on one side, and the last parameters."""
        box, center, last = np.array(self.problem.box), best.vector[j], best
        bound, path = box[side, j], [(center, 0.0)]
        room = abs(bound - center)
        for offset in _OFFSETS if room > 0 else ():
            # A bound is neared as if on a logarithmic scale.
            distance = offset * error if room == np.inf else -room * np.expm1(-min(offset * error / room, 12))
            box[:, j] = center + (2 * side - 1) * distance
            last = self.refit(box.astype(best.vector.dtype), last)
            root = np.sqrt(2 * scale * max(last.cost - best.cost, 0))
            if not np.isfinite(root):
                return path, last.vector
            path.append((box[0, j], root))
            if root > _BEYOND_DOUBT or root > max(_FAR_ENOUGH, _NEARLY_NORMAL * offset):
                return path, last.vector
        return [*path, (bound, np.inf)], last.vector


def _widening(values: np.ndarray, roots: np.ndarray, is_carried: Bool[np.ndarray, "free 2 free"]) -> np.ndarray:
    """For a parameter whose profile levels off on both sides, and for those that it carries along, such as a rate."""
    levels_off = np.isinf(values[..., -1]).all(1)
    plateaus = np.maximum(np.nan_to_num(roots[..., -2]).min(1), _DICKEY_FULLER)
    own = np.where(levels_off, (_DICKEY_FULLER / _NORMAL - 1) * (_DICKEY_FULLER / plateaus) ** _FADING, 0)
    return 1 + np.max(own[:, None] * (is_carried.all(1) | np.eye(len(own), dtype=bool)), 0)


class LawProfiler(Profiler):
    """For observations of the whole state."""

    problem: FitProblem
    law: Law

    def refit(self, box: Float[np.ndarray, "2 free"], start: Refitted) -> Refitted:
        outcome = jax.device_get(fit(dataclasses.replace(self.problem, box=box), self.law, start.vector))
        return Refitted(outcome.vector, float(outcome.cost), outcome.summary.curvature)


class FilterProfiler(Profiler):
    problem: FilterProblem

    def refit(self, box: Float[np.ndarray, "2 free"], start: Refitted) -> Refitted:
        best = minimise(dataclasses.replace(self.problem, box=box), start.vector, _TOLERANCE, start.curvature)
        return Refitted(best.x, float(best.cost), best.curvature)
