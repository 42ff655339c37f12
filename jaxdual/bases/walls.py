"""Where the box of the Legendre basis stands, from a survey of where the process goes."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ..analysis.particles import LOUD, LOUDEST, PLAIN, Survey
from ..arrays import namespace, real_dtype
from ..model.box import Box
from ..model.region import Points, Region, Vector

# A spread that is this many times longer on one side is taken as multiplicative, provided that its short side ends
# within so many widths of the bulk.
_LOPSIDED, _SHORT_SIDE = 4, 2
_LEAST_SPREAD = 0.1  # of the radius, which paths are taken to spread by even if they stand still
_LEAST_SCALE = 1e-4  # of the bulk's width, for paths that all end in one place
# In several dimensions the weight has faded near the walls, so they stand back even where paths hardly move: by these
# multiples of the plain particles' reach, for each group.
_STAND_BACK = np.array([1, 1.3, 1.5])
# The walls stand these shares of the box beyond the particles. The check's are unequal, so that no symmetry can make it
# agree with the solution.
_MARGIN, _CHECK_MARGINS = 0.04, (0.01, 0.02)
_CHECK_STRETCHES = (1.1, 0.93)  # of the checks' maps, so that their nodes differ from the solution's
_FOCUS = 0.01  # The error at a jump in the drift falls with the map's scale there, until the far parts suffer.

_PAYOFF_FOCUS, _PAYOFF_BULKS = 0.55, 1.4  # They did best for Heston's model.
_PRECISION_SPENT = 0.4  # the share of the working precision's digits by which the weight may fall


class Scheme(NamedTuple):
    """How the equation is projected in a box.

    Attributes:
        weighted: whether the projection is weighted by a Gaussian around where the process mostly is. Without it, thin
            layers in corners that no path visits take the polynomials' effort and spread their error everywhere.
        stops: whether a drift that leads out stops at the walls. That is stable at any time, but makes a kink on an
            axis without noise. Otherwise the polynomials extrapolate, which is smooth and serves for short times.
    """

    weighted: bool = True
    stops: bool = True


class Walls(NamedTuple):
    """The placement of the Legendre basis. Every field has one entry for each axis."""

    origin: Vector  # These four are the solution's `Box`.
    scale: Vector
    lower: Vector
    upper: Vector
    check_lower: Vector  # The last check has nearer walls, which shows how much the walls matter.
    check_upper: Vector
    weight_center: Vector
    weight_fall: Vector  # in e-folds, from the centre to the further wall
    stops: Vector  # 1 or 0, as in `Scheme`
    turning_rate: Vector  # of the flow, which is the same for all axes

    @property
    def box(self) -> Box:
        return Box(self.origin, self.scale, self.lower, self.upper)

    @property
    def boxes(self) -> Box:
        """The solution's box and then those of its two checks, along a first axis."""
        stack = lambda *rows: namespace(self).stack(rows)
        return Box(
            origin=stack(self.origin, self.origin, self.origin),
            scale=stack(self.scale, *(self.scale * stretch for stretch in _CHECK_STRETCHES)),
            lower=stack(self.lower, self.lower, self.check_lower),
            upper=stack(self.upper, self.upper, self.check_upper),
        )

    def within(self, region: Region) -> Walls:
        """The walls of another problem's plan, within this one's domain and precision."""
        clipped = {
            name: region.clipped(getattr(self, name)) for name in ("lower", "upper", "check_lower", "check_upper")
        }
        return self._replace(weight_fall=namespace(self).minimum(self.weight_fall, _steepest_fall()), **clipped)

    def in_scheme_of(self, other: "Walls") -> Walls:
        """These walls, with the rest as `other` has it."""
        return self._replace(weight_fall=other.weight_fall, stops=other.stops, turning_rate=other.turning_rate)

    def focused(self, kink: Float[np.ndarray, " dim"]) -> Walls:
        """The same walls, with the map centred closely on each finite `kink`, where the solution is least smooth.

        Those axes have no weight, which would magnify the ripples that a kink sends out.
        """
        found = np.isfinite(kink)
        return self._replace(
            origin=np.where(found, kink, self.origin),
            scale=np.where(found, _FOCUS * self.scale, self.scale),
            weight_fall=np.where(found, 0, self.weight_fall),
        )

    def for_payoff(self, survey: Survey) -> Walls:
        """The same walls, with the map for an `f` that has a kink, as an option's payoff does.

        The kink needs a finer map. Where paths crowd against a wall, the solution is smooth and needs a coarser one.
        """
        early, _, late = survey.quantiles
        is_crowded = np.minimum(self.origin - self.lower, self.upper - self.origin) < self.scale
        bulk = np.maximum(abs(late - self.origin), abs(early - self.origin))
        return self._replace(
            scale=np.where(is_crowded, np.maximum(_PAYOFF_BULKS * bulk, self.scale), _PAYOFF_FOCUS * self.scale)
        )


def place_walls(survey: Survey, region: Region, scheme: Scheme, stretch: float = 1.0, loudness: float = 1.0) -> Walls:
    """The walls around the loudest particles, and the check's around the loud ones.

    `stretch` multiplies the scale of the map, and `loudness` is that of the survey.
    """
    xp, probes = namespace(survey, region), region.probes()
    low, high = survey.reach(probes, loudness)
    origin, scale = _map(survey, probes, low[LOUD], high[LOUD])
    scale = stretch * xp.maximum(scale, _LEAST_SCALE * (survey.bulk_width(probes) + _LEAST_SPREAD * region.radius))

    # The rest is in the map's own variable, asinh((x − origin) / scale).
    start, end = (xp.arcsinh((ends - origin[None]) / scale[None]) for ends in (low, high))
    span = loudness**2 * xp.maximum(end[LOUDEST] - start[LOUDEST], xp.arcsinh(_LEAST_SPREAD * region.radius / scale))
    if region.dim > 1:
        middle, half = (start[PLAIN] + end[PLAIN]) / 2, (end[PLAIN] - start[PLAIN]) / 2
        least = half[None] * _STAND_BACK[:, None]
        start, end = xp.minimum(start, middle[None] - least), xp.maximum(end, middle[None] + least)
    position = lambda angle: origin + scale * xp.sinh(angle)
    walls = Walls(
        origin=origin,
        scale=scale,
        lower=region.clipped(position(start[LOUDEST] - _MARGIN * span)),
        upper=region.clipped(position(end[LOUDEST] + _MARGIN * span)),
        check_lower=region.clipped(position(start[LOUD] - _CHECK_MARGINS[0] * span)),
        check_upper=region.clipped(position(end[LOUD] + _CHECK_MARGINS[1] * span)),
        weight_center=position((start[PLAIN] + end[PLAIN]) / 2),
        weight_fall=xp.full(region.dim, _steepest_fall() if scheme.weighted else 0),
        stops=xp.full(region.dim, scheme.stops),
        turning_rate=xp.full(region.dim, survey.turning_rate),
    )
    return Walls(*(field.astype(real_dtype()) for field in walls))


def _map(survey: Survey, probes: Points, low: Vector, high: Vector) -> tuple[Vector, Vector]:
    """The origin and the scale of the map, for paths that range from `low` to `high`."""
    xp, (early, median, late) = namespace(survey, probes), survey.quantiles
    below, above = median - low, high - median
    short, long = xp.minimum(below, above), xp.maximum(below, above)
    lopsided = (long > _LOPSIDED * short) & (short < _SHORT_SIDE * survey.bulk_width(probes))
    # A lopsided map is logarithmic in the distance from the short end. An even one is linear across the bulk.
    short_end = xp.where(above > below, low, high)
    even_scale = (late - early) / 2
    if len(median) > 1:  # With the lower orders of several dimensions, it must reach toward the starts too.
        even_scale += abs((probes.min(0) + probes.max(0)) / 2 - median) / 2
    lopsided_scale = xp.minimum(abs(early - short_end), abs(late - short_end))
    return xp.where(lopsided, short_end, median), xp.where(lopsided, lopsided_scale, even_scale)


def _steepest_fall() -> float:
    """The weight falls by as many e-folds as the working precision can afford."""
    return -_PRECISION_SPENT * float(np.log(np.finfo(real_dtype()).eps))
