"""The verdict on a solve's values: the solution is compared with its checks on the region."""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from ..arrays import AnyArray, Flag, Scalar, each, namespace, on_host, surely
from ..bases.series import Series
from ..model.region import Points
from ..precision import is_promoted
from ..tracing.tracers import known_values
from .expansion import BLOCK, Expansion
from .tolerance import DEFAULT_RTOL, SAFETY, missed_by

_MOST_AT_ONCE = 8 * BLOCK  # numbers, when the probes are read


class _Verdict(NamedTuple):
    tolerance: Float[AnyArray, " outputs"]
    bound: Float[AnyArray, " outputs"]
    ok: Bool[AnyArray, ""]
    misses: Float[AnyArray, " checks"]


def judged(
    u: Expansion, initial: Series, atol: Scalar | None, hint: AnyArray | None, sound: Flag
) -> tuple[Expansion, Float[AnyArray, " checks"]]:
    """`u` with `tolerance`, `bound` and `ok` filled in; and by what factor each check misses the tolerance.

    Args:
        initial: the projection of `f`.
        hint: `u.atol_hint`, for the default `atol`.
        sound: false if the solve can't be trusted, whatever its checks say.
    """
    verdict = _verdict(known_values(u), initial, atol, hint, sound)
    return dataclasses.replace(u, tolerance=verdict.tolerance, bound=verdict.bound, ok=verdict.ok), verdict.misses


@on_host
def _verdict(u: Expansion, initial: Series, atol: Scalar | None, hint: AnyArray | None, sound: Flag) -> _Verdict:
    xp, few = namespace(u), u.few_probes()
    size, bounds = _largest_on_probes(u)
    # A value that is 0 only because it changes sign at this very point has the size that it has just beside it.
    nearby = u.outputs_of(u.series(few))
    cancelled = xp.where(u.region.is_point, xp.minimum(nearby.max(0), -nearby.min(0)), 0)
    if (gap := u.series.basis.gap_on_region(u.series, u.checks)) is not None:
        sizes = abs(u.series(few)).max(0)
        growth = u.outputs_of(sizes + SAFETY * gap, sizes=True) - u.outputs_of(sizes, sizes=True)
        bounds = xp.maximum(bounds, growth[None])
    bounds = bounds + u.rounding(few).max(0)[None]
    if is_promoted():  # The caller receives float32.
        bounds = bounds + float(np.finfo(np.float32).eps) / 2 * size[None]

    if atol is None:
        floor = u.rounding_floor(initial)
        atol = floor if hint is None else u.default_atol(floor, size, hint)
    lifted = xp.isinf(u.rtol)
    tolerance = atol + xp.where(lifted, DEFAULT_RTOL, u.rtol) * xp.maximum(size, cancelled)
    misses = missed_by(bounds, tolerance).max(1)
    ok = sound & xp.isfinite(u.series.coefficients).all() & (lifted | (misses.max() <= 1))
    return _Verdict(tolerance, bounds.max(0), xp.asarray(ok), misses)


def _largest_on_probes(u: Expansion) -> tuple[Float[Array, " outputs"], Float[Array, "checks outputs"]]:
    """The largest size of the values, and the largest gap to each check."""
    x, own = u.probes(), u.probes(widened=False)
    is_widened = not surely(x == own).all()

    def largest(points: tuple[Points, Points]) -> tuple[Array, Array]:
        values, gaps = u.gaps(points[0])
        return abs(u.outputs_of(u.series(points[1])) if is_widened else values).max(0), gaps.max(1)

    parts = math.ceil(len(x) * u.series.cost / _MOST_AT_ONCE)
    if parts == 1:
        return largest((x, own))
    rows = np.resize(np.arange(len(x)), (parts, math.ceil(len(x) / parts)))
    return jax.tree.map(lambda found: found.max(0), each(largest, (x[rows], own[rows])))
