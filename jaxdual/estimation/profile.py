"""Profile-likelihood intervals, for data that are too few for the normal approximation.

A parameter is held at values on each side of its estimate, and the others are fitted again. An interval holds the
values at which the likelihood has not fallen too far.
"""

import abc
import dataclasses
import math
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float

from .. import linalg
from ..arrays import AnyArray, namespace
from .fitting import FitProblem, Problem, fit
from .laws import Law
from .parameters import Free
from .transitions import Transitions
lazy from ..filtering.plan import evaluate, summarise
lazy from .filter_cost import FilterProblem, minimise

Box = Float[np.ndarray, "2 free"]

_LOOSE = 0.2  # The normal approximation is doubted if some standard error is more than this share of its estimate.
_MANY_MEMORIES = 50  # κ × span, at which the standard error of κ is that share
_MOST_RATIO, _PROBE = 3, 1e-3  # of two standard errors; and the least size at which a parameter's sign is tested
_MOST_ERROR = 0.5  # of a filter's likelihood, away from the estimates that it was planned for
_OFFSETS = np.array([0.7, 1.4, 2.0, 2.7, 3.5, 5, 8, 16, 50, 300])  # standard errors
_FAR_ENOUGH, _NEARLY_NORMAL = 4.0, 0.7  # A side ends at this root if it is still this share of the offset,
_BEYOND_DOUBT = 9.0  # and otherwise at this one.
_TOLERANCE = 1e-4  # of each fit's cost
# As a long-run mean goes to infinity, its deviance levels off at the square of Dickey and Fuller's statistic. Without
# reversion, that passes 2.86 one time in 20, where a normal one passes 1.96. So a plateau at or below that height
# widens an interval's root by their ratio, and a higher one by less.
_DICKEY_FULLER, _NORMAL, _FADING = 2.86, 1.96, 2


def has_few_memories(data: Transitions) -> Bool[AnyArray, ""]:
    """Whether some component forgets its past only a few times. Its squared moves sum to about 2κ × span × variance."""
    variance = data.mean((data.end - data.mean(data.end)[:, None]) ** 2)
    return namespace(data).asarray((data.total((data.end - data.start) ** 2) < 2 * _MANY_MEMORIES * variance).any())


class Refitted(NamedTuple):
    vector: Free
    cost: float
    curvature: Float[np.ndarray, "free free"] | None


class Profile(eqx.Module):
    """For each free parameter and side: values, and there the root of twice the fall in the log-likelihood.

    A side that was not followed to its end is filled with NaN. One whose root levels off ends in its bound.
    """

    values: Float[np.ndarray, "free 2 points"]
    roots: Float[np.ndarray, "free 2 points"]
    bounds: Float[np.ndarray, "2 free"]
    widening: Float[np.ndarray, " free"]  # of the root that ends an interval

    def intervals(self, quantile: float) -> Float[np.ndarray, "free 2"]:
        """For a quantile of the standard normal law. They are NaN where the profile could not be followed."""
        found = np.full(self.values.shape[:2], np.nan)
        for j, side in np.ndindex(found.shape):
            is_known, limit = ~np.isnan(self.roots[j, side]), quantile * self.widening[j]
            values, roots = self.values[j, side, is_known], self.roots[j, side, is_known]
            if len(roots) > 1:
                last = min(int(np.flatnonzero(roots <= limit)[-1]), len(roots) - 2)
                (near, far), (low, high) = values[last : last + 2], roots[last : last + 2]
                is_rising = low < high < np.inf
                found[j, side] = near + (far - near) * (limit - low) / (high - low) if is_rising else far
        return np.clip(found, *self.bounds[:, :, None])


class Profiler(eqx.Module):
    """What an estimate keeps of its fit, so that a profile costs nothing until it is asked for.

    Its likelihood may be a cheaper one than the fit's. Only its shape is used: it is moved to the estimates, and scaled
    to their standard errors.
    """

    problem: Problem
    is_short: Bool[AnyArray, ""]  # whether the data are so few that a profile may be needed

    @abc.abstractmethod
    def refit(self, box: Box, start: Refitted) -> Refitted: ...

    def is_needed(self, vector: Free, errors: Free) -> Bool[AnyArray, " *batch"]:
        return np.asarray(self.is_short) & np.any(np.asarray(errors) > _LOOSE * np.abs(vector), -1)

    def profile(self, vector: Free, errors: Free) -> Profile:
        """`errors` are the estimates' standard errors, which are NaN at a bound."""
        vector, errors, box = np.asarray(vector), np.asarray(errors), np.array(self.problem.box)
        values, roots = np.full((2, len(vector), 2, len(_OFFSETS) + 2), np.nan)
        ends, is_free = np.zeros((len(vector), 2, len(vector))), ~np.isnan(errors)
        with jax.enable_x64(vector.dtype == np.float64):
            box = self._without_mirror_images(box, vector)
            best = self.refit(box, Refitted(vector, np.inf, None))
            assert best.curvature is not None
            curvature = np.where(np.outer(is_free, is_free), best.curvature, np.diag(best.curvature.diagonal()))
            own_errors = np.sqrt(linalg.pseudo_inverse(curvature).matrix.diagonal())
            ratios = np.where(is_free & (own_errors > 0), own_errors / errors, 1)
            # Where the likelihood is far from quadratic, as at a scale of 0, its curvature says nothing of a ratio.
            ratios = np.where((ratios > 1 / _MOST_RATIO) & (ratios < _MOST_RATIO), ratios, 1)
            for j, side in np.ndindex(len(vector), 2):
                path, ends[j, side] = self._followed(
                    box, best, j, side, float(errors[j] if is_free[j] else own_errors[j]), ratios[j]
                )
                values[j, side, : len(path)], roots[j, side, : len(path)] = np.transpose(path)
        values = np.clip(values + (vector - best.vector)[:, None, None], *box[:, :, None, None])
        is_carried = np.abs(ends - best.vector) > np.abs(best.vector) / 2
        return Profile(values, roots, box, _widening(values, roots, is_carried))

    def _without_mirror_images(self, box: Box, vector: Free) -> Box:
        """A parameter whose sign has no effect is bounded at 0."""
        unit = np.eye(len(vector), dtype=vector.dtype)
        cost = lambda point: self.refit(np.stack([point, point]), Refitted(point, np.inf, unit)).cost
        for j in np.flatnonzero((box[0] < 0) & (box[1] > 0)):
            size = max(abs(vector[j]), _PROBE)
            both = [cost(np.where(unit[j], sign * size, vector).astype(vector.dtype)) for sign in (1, -1)]
            if math.isclose(both[0], both[1], rel_tol=float(np.finfo(vector.dtype).eps) ** 0.7):
                box[int(vector[j] < 0), j] = 0
        return box

    def _followed(
        self, box: Box, best: Refitted, j: int, side: int, error: float, ratio: float
    ) -> tuple[list[tuple[float, float]], Free]:
        """The values and roots on one side, and the last parameters. The roots are multiplied by `ratio`."""
        box, center, last = box.copy(), float(best.vector[j]), best
        bound, path = box[side, j], [(center, 0.0)]
        room = abs(bound - center)
        for offset in _OFFSETS if room > 0 else ():
            # A bound is neared as if on a logarithmic scale.
            distance = offset * error if room == np.inf else -room * np.expm1(-min(offset * error / room, 12))
            box[:, j] = center + (2 * side - 1) * distance
            last = self.refit(box, last)
            root = ratio * np.sqrt(2 * np.maximum(last.cost - best.cost, 0))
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

    def refit(self, box: Box, start: Refitted) -> Refitted:
        outcome = jax.device_get(fit(dataclasses.replace(self.problem, box=box), self.law, start.vector))
        return Refitted(outcome.vector, float(outcome.cost), outcome.summary.curvature)


type _FilterProblem = FilterProblem  # A field of that type itself would import all the filters at once.


class FilterProfiler(Profiler):
    problem: _FilterProblem

    def refit(self, box: Box, start: Refitted) -> Refitted:
        problem = dataclasses.replace(self.problem, box=box)
        best = minimise(problem, start.vector, _TOLERANCE, start.curvature)
        assert problem.plan is not None
        found = Refitted(best.x, float(best.cost), np.asarray(best.curvature))
        if problem.plan.coarser() is None:
            return found
        error = evaluate(problem.plan, problem.space_at(best.x), problem.data, problem.seed, summarise).error
        return found if error <= _MOST_ERROR else found._replace(cost=np.nan)
