"""Waves along a variable that the coefficients don't depend on. Across it are polynomials, or else a closed form.

These are the bases for options under stochastic volatility. The variable may also be one that only scales the model, as
a price does: the waves are then in its logarithm. A kink of `f` along it costs only more frequencies, each of them
cheap. This file places the box and chooses the plans, and `in_strip.py` solves.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool

from ..analysis.doubts import Doubts
from ..analysis.facts import Facts
from ..analysis.lattice import Lattice
from ..analysis.particles import LOUDEST, Survey
from ..arrays import fetched, namespace, real_dtype
from ..model.dynamics import covariance_of
from ..model.equation import BackwardEquation
from ..model.region import Region, Vector
from ..tracing import compiling
from ..tracing.tracers import Mode
from .basis import Candidates, Expansions, Setup, Turn
from .legendre import Legendre
from .plan import Plan, Wishes, frozen
from .series import Series
from .walls import Scheme, Walls, place_walls
lazy from .in_strip import expand_in_strip
lazy from .riccati import in_closed_form
lazy from .waves import in_polynomials

# The period reaches as far as the loudest particles, but no further than so many times half the width of their bulk,
# or so many e-folds of a price. The last check's has this share of it.
_MOST_SPREADS, _MOST_E_FOLDS, _CHECK_SHARE = 60, 30, 0.75
_LOUDER, _FURTHER, _MOST_WIDENINGS = 1.3, 2.2, 2  # Each widening multiplies the particles' noise, and the period.
# Across the strip, a map that is more logarithmic than this share of its width magnifies the error at a crowded face.
_LEAST_SCALE, _FINER, _MOST_STRETCHES = 0.07, 0.45, 2
_SHIFTS = np.array([0.0, -2.3, -0.7, 0.9, 3.1])  # radii or e-folds, by which a variable is moved to see what changes


class _Setting(NamedTuple):
    """What a search varies of the box."""

    widenings: int = 0
    stretches: int = 0  # Each makes the map across the strip finer where the paths crowd.


@dataclasses.dataclass(frozen=True)
class Fourier(Legendre):
    """Its order is that of the polynomials across the strip, and of the result. The frequencies follow `rtol`."""

    name = "fourier"
    extrapolates = False
    orders: ClassVar[tuple[int, ...]] = (24, 48, 68)  # The first serves for mild noise, and has only one try.

    def obstacle(self, facts: Facts) -> str | None:
        given = facts.given
        if facts.dim != 2 or given.varies or given.stationary:
            return "waves need 2 dimensions, a finite time and a model that doesn't read the time"
        if facts.mode is not Mode.TRACED and not _invariance(facts).any():
            return "waves need a variable with noise that the model doesn't depend on, or only scales with"
        return None

    def grants(self, wishes: Wishes) -> bool:
        return wishes.width is None and wishes.truncation is None

    def turn(self, facts: Facts, wishes: Wishes) -> Turn:
        """With two such variables, a kink seldom lies across one of them."""
        has_kink = facts.reading.interpreters.observable.rough is not None
        if wishes.order is not None or facts.mode is Mode.TRACED or not has_kink or self.obstacle(facts):
            return Turn.ON_REQUEST
        return Turn.SOON if _invariance(facts).any(0).sum() == 1 else Turn.ON_REQUEST

    def ladder(self, facts: Facts, wishes: Wishes) -> Iterator[Plan]:
        orders = self.orders if wishes.order is None else [wishes.order]
        return (Plan(self.name, Lattice(2, order, "axis")) for order in orders)

    def candidates(self, facts: Facts, ladder: Iterable[Plan], is_last: bool) -> Candidates:
        """The box is widened if the check with nearer walls is well the worse, and its map is made finer if not."""
        before, setting = np.inf, _Setting()
        for plan in ladder:
            at = lambda setting, plan=plan: plan.placed(frozen(_strip(facts, setting)))
            score = yield at(setting)
            if plan.order == self.orders[0]:
                continue
            while setting.widenings < _MOST_WIDENINGS and setting.stretches < _MOST_STRETCHES:
                is_narrow = score.last_check > 2 * score.first_check and not score.hopeless
                other = _Setting(setting.widenings + is_narrow, setting.stretches + (not is_narrow))
                if not (trial := (yield at(other))).miss < score.miss and not score.hopeless:
                    break
                setting, score = other, trial
            if not score.miss < before:
                return
            before = score.miss

    def default_placement(self, facts: Facts) -> Walls:
        return _strip(facts, _Setting())

    def expand(self, plan: Plan, setup: Setup[Walls]) -> Expansions:
        return expand_in_strip(self, in_polynomials, plan, setup)

    def work(self, facts: Facts, plan: Plan) -> float:
        return 0.0

    def weakness(self, facts: Facts) -> str:
        return "the tails are too long, or the noise across a kink of `f` too weak, for the waves that a solve can have"

    def ripple(self, series: Series, region: Region) -> Vector:
        """The result's box is as wide as the region, or about one start as the paths' first spread."""
        return series.frame.scale / 4

    def doubts_of_f(self, facts: Facts, placement: Walls, initial: Series) -> Doubts:
        """The solve itself fails on an output that is constant within the walls."""
        return {}


@dataclasses.dataclass(frozen=True)
class Affine(Fourier):
    """For a model that is linear across the strip, such as Heston's. The frequencies follow the order of the result."""

    name = "affine"
    orders = (12, 24, 40, 68)

    def obstacle(self, facts: Facts) -> str | None:
        if reason := super().obstacle(facts):
            return reason
        if facts.mode is Mode.TRACED or (_invariance(facts).any(0) & _linearity(facts)[::-1]).any():
            return None
        return "a closed form needs coefficients that are linear in the other variable, and an `f` that doesn't read it"

    def candidates(self, facts: Facts, ladder: Iterable[Plan], is_last: bool) -> Candidates:
        """The period is lengthened while the check with a shorter one is well the worse."""
        widenings = 0
        for plan in ladder:
            while True:
                score = yield plan.placed(frozen(_box(facts, widenings)))
                if widenings == _MOST_WIDENINGS or not score.last_check > 2 * score.first_check:
                    break
                widenings += 1

    def default_placement(self, facts: Facts) -> Walls:
        return _box(facts, 0)

    def expand(self, plan: Plan, setup: Setup[Walls]) -> Expansions:
        return expand_in_strip(self, in_closed_form, plan, setup)


def _linearity(facts: Facts) -> Bool[np.ndarray, " 2"]:
    return fetched(_straight_axes(facts.equation))


@compiling.jit
def _straight_axes(equation: BackwardEquation) -> Bool[Array, " 2"]:
    """For each variable, whether the model seems to be linear in it and `f` constant. The solve makes sure of that."""
    region = equation.region
    x, (low, high) = jnp.asarray(region.probes(4)[:4]), region.corners
    lines = jnp.where(np.eye(2, dtype=bool)[None, :, None], jnp.linspace(low, high, 3)[:, None, None], x[None, None])
    drift, noise, discount = equation.dynamics.at_each(equation.t0, points := lines.reshape(-1, 2))
    model = jnp.column_stack([drift, jax.vmap(covariance_of)(noise).reshape(-1, 4), discount]).reshape(3, 2, -1)
    f = jax.vmap(equation.observable)(points).reshape(3, 2, -1)
    is_small = lambda change, values: (abs(change) <= np.finfo(x.dtype).eps ** 0.5 * abs(values).max(0)).all(-1)
    return is_small(model[0] - 2 * model[1] + model[2], model) & is_small(jnp.ptp(f, 0), f)


def _invariance(facts: Facts) -> Bool[np.ndarray, "2 2"]:
    return fetched(_symmetries(facts.equation.bare()))


@compiling.jit
def _symmetries(equation: BackwardEquation) -> Bool[Array, "2 2"]:
    """For a shift and then for a scaling of each variable, whether it seems to leave the model as it is.

    The solve makes sure of that at all its nodes. The variable must have noise of its own.
    """
    region, shifts = equation.region, _SHIFTS.astype(equation.t0.dtype)[:, None]
    x = jnp.asarray(region.probes(4)[:4])

    def is_kept(moved: Array, units: Array, axis: int) -> Array:
        drift, noise, discount = equation.dynamics.at_each(equation.t0, moved.reshape(-1, 2))
        units = units.reshape(-1, 2)
        covariance = jax.vmap(covariance_of)(noise) / (units[:, None] * units[..., None])
        values = jnp.column_stack([drift / units, covariance.reshape(-1, 4), discount]).reshape(len(x), len(shifts), -1)
        slack = np.finfo(x.dtype).eps ** 0.5 * jnp.abs(values).max((0, 1), keepdims=True)
        return (jnp.abs(values - values[:, :1]) <= slack).all() & (covariance[:, axis, axis] > 0).any()

    def of_axis(axis: int) -> Array:
        moves = (shifts * (np.arange(2) == axis).astype(x.dtype)[None])[None]
        shifted, factors = (
            x[:, None] + moves * region.radius[None, None],
            jnp.broadcast_to(jnp.exp(moves), (len(x), len(shifts), 2)),
        )
        is_scaled = is_kept(x[:, None] * factors, factors, axis) & (region.corners[0][axis] > 0)
        return jnp.stack([is_kept(shifted, jnp.ones_like(shifted), axis), is_scaled])

    return jnp.stack([of_axis(0), of_axis(1)], 1)


def _strip(facts: Facts, setting: _Setting) -> Walls:
    """A `_box` that is drawn in across the strip."""
    return _box(facts, setting.widenings, _LEAST_SCALE * _FINER**setting.stretches)


def _box(facts: Facts, widenings: int, least_scale: float | None = None) -> Walls:
    """The walls of a box, but with a map that is exactly linear or logarithmic along the periodic axis."""
    loudness, region = _LOUDER**widenings, facts.region
    survey, (shifts, scales) = facts.sight.survey(loudness), _invariance(facts)
    walls, xp = place_walls(survey, region, Scheme(), loudness=loudness), namespace(survey, shifts)
    walls = walls if least_scale is None else _drawn_in(walls, region, least_scale)
    is_periodic = xp.cumsum(xp.asarray(shifts | scales, int)) * xp.asarray(shifts | scales, int) == 1
    with np.errstate(all="ignore"):
        (lower, check_lower), (upper, check_upper) = _period(survey, region, scales, _FURTHER**widenings)
    stretch = np.finfo(real_dtype()).eps ** -0.5
    periodic = walls._replace(
        origin=xp.where(scales, 0, (lower + upper) / 2),
        scale=xp.where(scales, lower / stretch, (upper - lower) * stretch),
        lower=lower,
        upper=upper,
        check_lower=check_lower,
        check_upper=check_upper,
        weight_center=region.center,
        weight_fall=0 * lower,
    )
    return jax.tree.map(lambda own, usual: xp.where(is_periodic, own, usual).astype(usual.dtype), periodic, walls)


def _drawn_in(walls: Walls, region: Region, least_scale: float) -> Walls:
    """The walls moved in to those of the check. High frequencies need all the order that can be saved."""
    xp, lower, upper = namespace(walls, region), walls.check_lower, walls.check_upper
    low, high = (xp.clip(corner, lower, upper) for corner in region.corners)
    nearer = lambda wall, start, face: xp.where(wall == face, wall, start + _CHECK_SHARE * (wall - start))
    return walls._replace(
        scale=xp.maximum(walls.scale, least_scale * (upper - lower)),
        lower=lower,
        upper=upper,
        check_lower=nearer(lower, low, region.lower),
        check_upper=nearer(upper, high, region.upper),
    )


def _period(survey: Survey, region: Region, is_logged: Bool[np.ndarray, " 2"], factor: float) -> tuple[Array, Array]:
    """The lower ends of the solution's period and of the check's, and then their upper ends."""
    xp = namespace(survey, region, is_logged)
    to_y = lambda x: xp.where(is_logged, xp.log(xp.maximum(x, np.finfo(x.dtype).tiny)), x)
    early, median, late = (to_y(quantile) for quantile in survey.quantiles)
    low, high = (to_y(corner) for corner in region.corners)
    furthest = factor * xp.minimum(_MOST_SPREADS * (late - early) / 2, xp.where(is_logged, _MOST_E_FOLDS, np.inf))

    def ends(bulk: Vector, particles: Vector) -> Array:
        reach = xp.clip(factor * (to_y(particles) - median), -furthest, furthest)
        y = bulk[None] + np.array([[1], [_CHECK_SHARE]], bulk.dtype) * reach[None]
        return region.clipped(xp.where(is_logged[None], xp.exp(y), y))

    return ends(xp.minimum(low, median), survey.lowest[LOUDEST]), ends(
        xp.maximum(high, median), survey.highest[LOUDEST]
    )
