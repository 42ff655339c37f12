"""Origins, widths and walls for a basis, from a survey of where the process goes."""

from typing import Any

import numpy as np

from ..arguments import real_dtype
from .host import namespace
from .pilot import Survey
from .region import Region

# Whether the projection is weighted, and whether drift stops at the walls. Stopping is stable at any time, but makes a
# kink on an axis without noise. Without it the polynomials extrapolate, which is smooth and serves for short times.
STYLES = (True, True), (True, False), (False, True)
_FOCUS = 0.01  # The error at a jump in the drift falls with the map's scale there, until the far parts suffer.


def including(found: Survey, box: Any) -> Survey:
    """The survey as if the process also spread from the corners of `box`, where that lies beyond its reach."""
    xp, (low, high) = namespace(found, box), found.extents[1]
    spread = found.extents - found.quantiles[1]
    lows = xp.where(box[0] < low, xp.minimum(box[0] + spread[:, 0], found.extents[:, 0]), found.extents[:, 0])
    highs = xp.where(box[1] > high, xp.maximum(box[1] + spread[:, 1], found.extents[:, 1]), found.extents[:, 1])
    return found._replace(extents=xp.stack([lows, highs], 1))


def hermite(found: Survey, region: Region, stretch: float = 1.0) -> Any:
    """`(2, dim)`: origin and width. Polynomials of order n oscillate out to 2√n widths, which should span the tails.

    They grow like exp(z²/4) at z widths, and so does rounding error, which bounds the width from below.
    """
    xp, (low, high) = namespace(found, region), found.extents[2]
    middle = found.extents[0].mean(0)
    # The region's own centre keeps the generator sparse and symmetries exact, so it is left only for good reason.
    origin = xp.where(xp.abs(middle - region.center) < 0.2 * (high - low) / 2, region.center, middle)
    half, farthest = xp.maximum(high - origin, origin - low), xp.abs(origin - region.center) + region.radius
    return xp.stack([origin, stretch * xp.maximum(0.08 * half, farthest / 5.5)]).astype(region.center.dtype)


def reach(found: Survey, region: Region, boldness: float = 1.0) -> tuple[Any, Any]:
    """The lowest and highest positions that a box should hold, each `(gains, dim)`."""
    xp, probes, median = namespace(found, region), region.probes(), found.quantiles[1]
    # A tail that falls like a power throws single particles absurdly far.
    farthest = _core(found, probes) * np.array([[1e2], [1e3], [3e4]]) * boldness**10
    low = xp.minimum(xp.maximum(found.extents[:, 0], median - farthest), probes.min(0))
    return low, xp.maximum(xp.minimum(found.extents[:, 1], median + farthest), probes.max(0))


def _core(found: Survey, probes: Any) -> Any:
    """The width of the starts and the bulk of the ends together."""
    xp, (early, _, late) = namespace(found, probes), found.quantiles
    return xp.maximum(late, probes.max(0)) - xp.minimum(early, probes.min(0))


def legendre(
    found: Survey, region: Region, stretch: float = 1.0, boldness: float = 1.0, style: tuple[bool, bool] = STYLES[0]
) -> Any:
    """`(10, dim)`: the map's origin and scale; the walls; the check's nearer walls; the weight's centre and its fall
    to the further wall; whether drift stops at the walls; and the rate at which the flow turns.
    """
    xp, probes = namespace(found, region), region.probes()
    early, median, late = found.quantiles
    first, last, core = probes.min(0), probes.max(0), _core(found, probes)
    low, high = reach(found, region, boldness)
    below, above = median - low[1], high[1] - median
    # A lopsided spread is taken as multiplicative: logarithmic in the distance from its short end.
    lopsided = (xp.maximum(below, above) > 4 * xp.minimum(below, above)) & (xp.minimum(below, above) < 2 * core)
    origin = xp.where(lopsided, xp.where(above > below, low[1], high[1]), median)
    central = 0.5 * (late - early) + xp.abs((first + last) / 2 - median) / 2 * (len(median) > 1)
    scale = xp.where(lopsided, xp.minimum(xp.abs(early - origin), xp.abs(late - origin)), central)
    scale = stretch * xp.maximum(scale, 1e-4 * (core + region.radius / 10))
    start, end = xp.arcsinh((low - origin) / scale), xp.arcsinh((high - origin) / scale)
    span = boldness**2 * xp.maximum(end[2] - start[2], xp.arcsinh(region.radius / 10 / scale))
    if len(median) > 1:  # The weight has faded near the walls, so they stand back even where paths hardly move.
        middle, half = (start[0] + end[0]) / 2, (end[0] - start[0]) / 2 * np.array([[1], [1.3], [1.5]])
        start, end = xp.minimum(start, middle - half), xp.maximum(end, middle + half)
    # The check's walls are off centre, so that a symmetry can't make it agree.
    angles = start[2] - 0.04 * span, end[2] + 0.04 * span, start[1] - 0.01 * span, end[1] + 0.02 * span
    walls = [xp.clip(origin + scale * xp.sinh(angle), region.lower, region.upper) for angle in angles]
    middle = origin + scale * xp.sinh((start[0] + end[0]) / 2)
    fall, stop, frequency = (v + 0 * scale for v in (_steepest_fall() * style[0], style[1], found.frequency))
    return xp.stack([origin, scale, *walls, middle, fall, stop, frequency]).astype(real_dtype())


def focused(rows: Any, kink: Any) -> Any:
    """The same box, with its map centred closely on each finite `kink`, where the solution is least smooth.

    It has no weight, which would magnify the ripples that a kink sends out.
    """
    rows, found = rows.copy(), np.isfinite(kink)
    rows[0, found], rows[1, found], rows[7, found] = kink[found], _FOCUS * rows[1, found], 0
    return rows


def carried_over(rows: Any, region: Region) -> Any:
    """The box of another problem's plan, within this one's domain and precision."""
    xp = namespace(region, rows)
    walls, fall = xp.clip(rows[2:6], region.lower, region.upper), xp.minimum(rows[7:8], _steepest_fall())
    return xp.concatenate([rows[:2], walls, rows[6:7], fall, rows[8:]]).astype(real_dtype())


def unless_outgrown(rows: Any, outgrown: Any, found: Survey, region: Region) -> Any:
    """A plan's box if it holds the paths. If not, the default box for this problem, in the plan's style."""
    xp = namespace(rows, outgrown)
    return xp.concatenate([xp.where(outgrown, legendre(found, region)[:7], rows[:7]), rows[7:]])


def _steepest_fall() -> float:
    """The weight falls by as many e-folds as the working precision can afford."""
    return -0.4 * float(np.log(np.finfo(real_dtype()).eps))
