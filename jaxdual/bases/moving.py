"""Hermite polynomials in a frame that moves with the paths: the basis for one start or a small region.

It needs a law that stays within reach of a normal one, in the variables or in their logarithms. Its series is
asymptotic, so the search stops once a higher order is no better. This file chooses and judges its plans, and
`in_frame.py` solves with the carrier of `modes.py`.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import ClassVar

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from ..analysis.doubts import ACTIVE_FACE, SPIKE, STRAYS, TOO_STIFF, Doubts
from ..analysis.facts import Facts
from ..analysis.lattice import Lattice, count
from ..analysis.rare import MILD
from ..analysis.spikes import has_unseen_spike
from ..arrays import AnyArray, Flag, fetched, namespace, real_dtype
from ..model.box import Box
from ..model.region import Vector
from ..tracing import compiling
from ..tracing.program import Program
from ..tracing.tracers import Mode
from .basis import Basis, Candidates, Expansions, Setup, Turn
from .chart import Chart, floor_of, to_chart
from .monomial import Monomials
from .plan import Plan, Wishes, frozen
from .series import Series
lazy from .in_frame import expand_in_frame
lazy from .modes import Modes, field_degree

_ORDERS = {1: (8, 14, 22), 2: (7, 12, 18), 3: (7, 10), 4: (6, 8, 10), 5: (4, 6, 7), 6: (4, 6)}
_ORDERS |= {7: (4, 5), 8: (4, 5), 9: (4,), 10: (4,)}
_LEAST_FOR_VARIANCES = 6  # Below this order the last check is Gaussian closure, which is good enough only for means.
_MOST_STATES, _MOST_UNKNOWNS = 3_100, 100_000  # of the lattice, and of all its vectors together
# The highest degree of a result in the start. Beyond the first, a fit of the powers loses its digits to rounding. The
# second is for 3 or more dimensions, where each further degree adds many vectors to carry.
_MOST_DEPTH, _MOST_DEPTH_IN_SPACE = 20, 6
_SMALL = 10  # times a variable's `neighbourhood`, which makes a region twice as wide as the paths spread
_SMALL_SHARE = 0.03  # of a variable's own size. Few models bend much within it, however little the paths spread.
_WORK_PER_STATE = 1e-3  # to build the tables; see `jaxdual.budget`
_SKEWED = 0.3  # A variable with more skew than this is taken in logarithms, if that halves it.
_HOPELESS_MISS = 3e3  # No ladder has been seen to come down from here.
_MISS_FOR_GRID = 100  # Beyond this, the moving grid is a better bet than the next order.
_NEAR_MISS = 10  # With a chart that comes this near, the next order is a better bet than another chart.
_ONE_DEGREE_GAINS = 2  # One more degree divides the miss by about this, and costs far less than the next basis.
# Strays are counted beyond each of these numbers of standard deviations.
STRAY_DISTANCES = np.array([6.0, 10.0, 16.0, 30.0, 100.0, 1e3, 1e4])
_ROUNDINGS = 1e3  # Values that differ by fewer are the same.
_QUARTILES_PER_DEVIATION = 1.349  # the distance between those of a normal law


@dataclasses.dataclass(frozen=True)
class Moving(Basis[Chart]):
    """Its result is a polynomial of degree `plan.depth` in (x − center) / scale."""

    name = "moving"
    truncations = ("total",)
    placement_type = Chart
    checks_steps = takes_jumps = True
    extrapolates = False
    orders: ClassVar[Mapping[int, tuple[int, ...]]] = _ORDERS
    # At each of the `STRAY_DISTANCES`, the share of the variance that strays may have and still be seen by the checks.
    seen_by_checks: ClassVar[np.ndarray] = 0.1 * (6 / STRAY_DISTANCES) ** 6

    def recurrence(self, order: int) -> tuple[Float[np.ndarray, " order"], Float[np.ndarray, " order"]]:
        return Monomials().recurrence(order)

    def to_monomials(self, series: Series, center: Vector) -> Float[Array, "outputs states"]:
        return Monomials().to_monomials(series, center)

    def coefficients(self, series: Series, center: Vector) -> Float[Array, "outputs states"]:
        return self.to_monomials(series, center)

    def highest_derivative(self, plan: Plan) -> float:
        return plan.depth or 0

    def obstacle(self, facts: Facts) -> str | None:
        if facts.dim not in self.orders:
            return f"the {self.name} basis holds at most {max(self.orders)} dimensions"
        if facts.given.stationary:
            return "a basis that moves with the paths needs a finite time"
        if (jumps := facts.given.dynamics.jumps) is not None and not jumps.is_fixed:
            return "the moving lattice follows only jumps whose size depends on neither the state nor a mark"
        rough = facts.reading.interpreters.observable.rough
        return rough and f"a basis that moves with the paths needs a smooth `f`, which has {rough}"

    def grants(self, wishes: Wishes) -> bool:
        return wishes.width is None and wishes.truncation in (None, "total")

    def turn(self, facts: Facts, wishes: Wishes) -> Turn:
        if facts.given.dynamics.jumps is not None:
            return Turn.LATE
        if wishes.order is not None or (facts.dim == 1 and not facts.given.is_point):
            return Turn.ON_REQUEST
        is_exact_elsewhere = facts.closure is not None and not facts.has_faces
        if facts.dim == 1 or is_exact_elsewhere or self.obstacle(facts):
            return Turn.LAST
        if facts.given.is_point:
            return Turn.SOON
        if facts.mode is Mode.TRACED:
            return Turn.LAST
        small = np.maximum(_SMALL * facts.neighbourhood, _SMALL_SHARE * np.abs(facts.region.center))
        return Turn.SOON if (facts.region.radius <= small).all() else Turn.LAST

    def needs_tuning(self, facts: Facts) -> bool:
        """In two dimensions a fixed basis serves laws of any shape, unless the noise is weak."""
        return facts.dim <= 2

    def ladder(self, facts: Facts, wishes: Wishes) -> Iterator[Plan]:
        orders = _ORDERS[facts.dim]
        if facts.wants_variances and orders[-1] >= _LEAST_FOR_VARIANCES:
            orders = tuple(order for order in orders if order >= _LEAST_FOR_VARIANCES)
        for order in orders if wishes.order is None else [wishes.order]:
            lattice = Lattice(facts.dim, order, "total")
            if order < 2 or lattice.size > _MOST_STATES:
                raise ValueError(
                    f"The moving lattice needs an `order` from 2 up to {_MOST_STATES:,} states, got {order}."
                )
            yield self.with_depth(facts, lattice)

    def with_depth(self, facts: Facts, lattice: Lattice) -> Plan:
        """The plan on this lattice, with the degree that its result needs in the start."""
        if not facts.given.is_point:
            fits = lambda depth: count(facts.dim, depth, "total") * lattice.size <= _MOST_UNKNOWNS
            most = (
                min(lattice.order - 2, _MOST_DEPTH) if facts.dim <= 2 else min(lattice.order - 1, _MOST_DEPTH_IN_SPACE)
            )
            depths = range(1, max(most, 3) + 1)
            return Plan(self.name, lattice, max(filter(fits, depths), default=1))
        # Slopes in the start cost more than the value, so a search takes them on only when they are asked for.
        plan = Plan(self.name, lattice, 0)
        return plan if facts.mode is Mode.PLAIN else self.with_slopes(plan)

    def with_slopes(self, plan: Plan) -> Plan:
        return dataclasses.replace(plan, depth=max(plan.depth or 0, 2 if plan.lattice.dim <= 4 else 1))

    def candidates(self, facts: Facts, ladder: Iterable[Plan], is_last: bool) -> Candidates:
        """The lowest order chooses among the charts, and the best of them goes up the ladder."""
        default = self.default_placement(facts)
        others = (
            default._replace(logged=logged.astype(real_dtype()))
            for logged in (0 * default.logged, has_logarithm(facts))
        )
        charts, before = list(dict.fromkeys(map(frozen, (default, *others)))), np.inf
        grid_is_next = facts.given.is_point and facts.dim == 2
        hopeless = np.inf if is_last else _MISS_FOR_GRID if grid_is_next else _HOPELESS_MISS
        for plan in ladder:
            misses = {}
            for chart in charts:
                score = yield plan.placed(chart)
                misses[chart] = score.miss
                if score.miss < _NEAR_MISS or score.first_check < 1:
                    break
            charts = [min(misses, key=misses.__getitem__)]
            if not misses[charts[0]] < min(before, hopeless):
                return
            before = misses[charts[0]]
        if before < _ONE_DEGREE_GAINS and not is_last:
            yield self.with_depth(facts, Lattice(facts.dim, plan.order + 1, "total")).placed(charts[0])

    def work(self, facts: Facts, plan: Plan) -> float:
        return _WORK_PER_STATE * plan.lattice.size

    def weakness(self, facts: Facts) -> str:
        return "the law of the paths gets too far from a normal one in this time"

    def default_placement(self, facts: Facts) -> Chart:
        ends, region = facts.rare.ends[MILD], facts.region
        xp, is_positive = namespace(ends, region), has_logarithm(facts)
        logs = xp.log(
            xp.where(is_positive[None], xp.maximum(ends - floor_of(region)[None], np.finfo(ends.dtype).tiny), 1)
        )
        logged = is_positive & (_skew(ends) > xp.maximum(_SKEWED, 2 * xp.abs(_skew(logs))))
        return Chart(region.radius, logged.astype(real_dtype()))

    def place(self, facts: Facts, plan: Plan) -> Chart:
        """A plan's logarithms are kept where the start allows them."""
        region, logged = facts.region, super().place(facts, plan).logged
        is_allowed = (region.center > floor_of(region)) & (facts.given.dynamics.jumps is None)
        return Chart(region.radius, namespace(region, logged).where(is_allowed, logged, 0))

    def expand(self, plan: Plan, setup: Setup[Chart]) -> Expansions:
        return expand_in_frame(self, plan, setup, Modes.up_to(plan.lattice.dim, plan.order))

    def layout(self, plan: Plan, main: Series) -> Plan:
        return Plan(plan.basis, plan.lattice, plan.depth)

    def limitations(self, facts: Facts) -> Doubts:
        if facts.rtol is None:
            return {}
        rare = facts.rare
        found = {TOO_STIFF: ~rare.finished[0].all()} | facts.doubts_of_jumps(0)
        if not facts.has_faces:
            return found
        # A particle that meets a face comes back from it, where a count that has died out doesn't.
        acts = ~facts.behaviour.inert | (facts.behaviour.rests & facts.given.dynamics.has_counts)
        crossed = namespace(rare).any(rare.crossed & acts[None, None], (2, 3))
        return found | {ACTIVE_FACE: rare.chance(crossed) > facts.negligible}

    def doubts(self, facts: Facts, plan: Plan, placement: Chart) -> Doubts:
        rare, region = facts.rare, facts.region
        low, high = rare.lowest[MILD].min(0) - region.radius, rare.highest[MILD].max(0) + region.radius
        box = Box((low + high) / 2, high - low, region.clipped(low), region.clipped(high))
        nodes = (self.nodes_on_an_axis(plan),) * 2
        return {STRAYS: _has_strays(self, facts, placement), SPIKE: has_unseen_spike(facts.equation, box, nodes)}

    def nodes_on_an_axis(self, plan: Plan) -> int:
        """About how many read the model where the paths are."""
        return field_degree(plan.lattice.dim, plan.order)

    def deviation(self, values: Float[AnyArray, "gains group outputs"]) -> Float[AnyArray, " outputs"]:
        """The spread of the particles' values that the frame follows: here, that of the bulk."""
        early, late = namespace(values).quantile(values[0], np.array([0.25, 0.75], values.dtype), 0)
        return (late - early) / _QUARTILES_PER_DEVIATION

    def f_scale(self, facts: Facts, plan: Plan) -> None:
        return None


def has_logarithm(facts: Facts) -> Bool[AnyArray, " dim"]:
    """The variables that have a logarithm: the starts and nearly all the paths stay above their floor."""
    rare, region, floor = facts.rare, facts.given.starts, floor_of(facts.region)
    touches = namespace(rare, floor).logical_or(rare.lowest <= floor[None, None], rare.crossed[:, :, 0])
    is_clear = (region.center - region.radius > floor) & (rare.chance(touches) <= facts.negligible)
    return is_clear & (facts.given.dynamics.jumps is None)  # A jump has no fixed size in the logarithm.


def _skew(samples: Float[AnyArray, "samples dim"]) -> Vector:
    offsets = samples - samples.mean(0, keepdims=True)
    deviation = (offsets**2).mean(0, keepdims=True) ** 0.5
    return ((offsets / namespace(samples).where(deviation > 0, deviation, 1)) ** 3).mean(0)


def _has_strays(basis: Moving, facts: Facts, chart: Chart) -> Flag:
    """Whether paths that end far from the rest move the answer by more than can be neglected."""
    rare, region = facts.rare, facts.region
    xp, dtype = namespace(rare, chart), rare.ends.dtype
    steps = STRAY_DISTANCES.astype(dtype)[None]
    with np.errstate(all="ignore"):
        if facts.wants_variances:
            values = to_chart(rare.ends - region.center[None, None], chart.curvature(region))
        else:
            values = fetched(_observed(facts.equation.observable, rare.ends))
        median = xp.median(values[0], 0)
        deviation = basis.deviation(values) + _ROUNDINGS * np.finfo(dtype).eps * abs(median)
        deviation = xp.maximum(deviation, chart.scale) if facts.wants_variances else deviation
        is_near = abs(values - median[None, None])[..., None] <= (deviation[:, None] * steps)[None, None]
        chances = rare.chance(~xp.logical_and(is_near, rare.finished[..., None, None]))
        size = abs(values[0]).mean(0)
        of_value = steps * (deviation / xp.where(size > 0, size, 1))[:, None]
    moved = chances * (steps**2 if facts.wants_variances else of_value)
    return ((moved > facts.negligible) & (chances * steps**2 > basis.seen_by_checks.astype(dtype)[None])).any()


@compiling.jit
def _observed(f: Program, ends: Float[Array, "gains group dim"]) -> Float[Array, "gains group outputs"]:
    return jax.vmap(jax.vmap(f))(ends)
