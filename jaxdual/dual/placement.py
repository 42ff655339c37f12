"""Origins, widths and walls for a basis, from a survey of where the process goes."""

from typing import Any

import numpy as np

from .pilot import Survey
from .polynomial import namespace
from .region import Region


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
    return xp.stack([origin, stretch * xp.maximum(0.09 * half, farthest / 5.5)]).astype(region.center.dtype)


def legendre(found: Survey, region: Region, stretch: float = 1.0, margin: float = 1.0) -> Any:
    """`(7, dim)`: origin and scale of the map, its walls, the nearer walls of the check, and the flow's turns."""
    xp, probes = namespace(found, region), region.probes()
    low = xp.minimum(found.extents[:, 0], probes.min(0))
    high = xp.maximum(found.extents[:, 1], probes.max(0))
    early, median, late = found.quantiles
    below, above = median - low[1], high[1] - median
    width = xp.maximum(high[2] - low[2], region.radius / 10)
    # A lopsided spread is taken as multiplicative: logarithmic in the distance from its short end.
    lopsided = (above > 4 * below) | (below > 4 * above)
    origin = xp.where(lopsided, xp.where(above > below, low[1], high[1]), median)
    core = xp.where(lopsided, xp.minimum(xp.abs(early - origin), xp.abs(late - origin)), 1.5 * (late - early))
    scale = stretch * xp.maximum(core, 1e-4 * (high[0] - low[0]) + 1e-12 * width)
    start, end = xp.arcsinh((low - origin) / scale), xp.arcsinh((high - origin) / scale)
    span = xp.maximum(end[2] - start[2], xp.arcsinh(region.radius / 10 / scale))
    walls = []
    # The check's walls are off centre, so that a symmetry can't make it agree.
    for gain, before, after in ((2, 0.05, 0.05), (1, 0.01, 0.025)):
        walls += [start[gain] - margin * before * span, end[gain] + margin * after * span]
    walls = [xp.clip(origin + scale * xp.sinh(wall), region.lower, region.upper) for wall in walls]
    return xp.stack([origin, scale, *walls, found.turns + 0 * scale]).astype(region.center.dtype)
