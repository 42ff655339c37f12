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


def legendre(
    found: Survey, region: Region, stretch: float = 1.0, boldness: float = 1.0, style: tuple[bool, bool] = STYLES[0]
) -> Any:
    """`(10, dim)`: the map's origin and scale; the walls; the check's nearer walls; the weight's centre and its fall
    to the further wall; whether drift stops at the walls; and the rate at which the flow turns.
    """
    xp, probes = namespace(found, region), region.probes()
    early, median, late = found.quantiles
    first, last = probes.min(0), probes.max(0)
    core = xp.maximum(late, last) - xp.minimum(early, first)
    # A tail that falls like a power throws single particles absurdly far.
    farthest = core * np.array([[1e2], [1e3], [3e4]]) * boldness**10
    low = xp.minimum(xp.maximum(found.extents[:, 0], median - farthest), first)
    high = xp.maximum(xp.minimum(found.extents[:, 1], median + farthest), last)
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
    # The weight falls by as many e-folds as the working precision can afford.
    fall, stop, frequency = (
        v + 0 * scale for v in (-0.4 * np.log(np.finfo(real_dtype()).eps) * style[0], style[1], found.frequency)
    )
    return xp.stack([origin, scale, *walls, middle, fall, stop, frequency]).astype(real_dtype())
