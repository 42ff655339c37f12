"""The basis of the states themselves, for a model whose state is counts.

It is exact but for the paths that leave its box, so the search only has to grow that. This file places the box,
`states.py` describes it, and `on_counts.py` solves.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ..analysis.doubts import EXPLOSION, SPIKE, Doubt, Doubts
from ..analysis.facts import Facts
from ..analysis.jumps import walk
from ..analysis.lattice import Lattice
from ..analysis.particles import LOUD, PLAIN
from ..analysis.spikes import has_unseen_spike
from ..arguments import require_known
from ..arrays import Flag, fetched, namespace, real_dtype
from ..model.equation import BackwardEquation
from ..model.region import Points, Region, Vector
from ..propagators.banded import block_size
from ..propagators.implicit import phases_for
from ..propagators.series import STAGES
from ..propagators.uniformisation import terms_for
from ..tracing import compiling
from ..tracing.tracers import Mode, without_derivatives
from .basis import MAX_NUMBERS, Basis, Candidates, Expansions, Setup, Turn
from .count_plan import CountPlan, Window
from .plan import Plan, Wishes, frozen
from .series import Series
from .states import MOST_STATES, Corners, Placed, Steps, Table, box_around, reachable
lazy from .on_counts import expand_on_counts, work_per_product
lazy from .task import task_of

TOO_MANY_STATES = Doubt(
    f"the counts take so many values that their lattice is too large for memory (the limit is {MOST_STATES:,} states)",
    "Ask for one start or fewer times; or use jd.monte_carlo, or for large counts `langevin=True`.",
)
_FEW_STATES = 3_000  # If no more can be reached at all, the box holds them all.
_UNTRIED_STATES = 20_000  # of a box that is placed without knowing the rates
# A wall stands beyond all the walkers by so many times the scatter of their extremes, and a few counts more. That is
# where about 1e-7 of the paths go, if the tails fall exponentially. The check's has this share of the margin.
_SCATTERS, _FURTHER, _CHECK_SHARE = 1.5, 4, 0.6
_WELL_DEVIATIONS = 4  # of a Poisson law about a well
_ESCAPE, _ESCAPE_MARGIN = 1e4, 16  # Paths escape if they grow by this factor. The first box then has that margin.
_SURE_DEVIATIONS = 4  # standard errors, by which walkers must drift outward
_RUNGS, _MOST_FAILURES = 8, 3  # Each rung doubles the margins. A failure is a solve that shows nothing.
_FIRST_STEPS, _MOST_STEPS = 16, 256  # implicit ones, in each phase
_QUICK = 1.0  # A box that takes more work waits for the moving lattice.
# Measured work (see `jaxdual.budget`) for each state: of factorising, by the square of a block; and of a solve.
_FACTOR_WORK, _SWEEP_WORK, _LEAST_SWEEP_WORK = 3e-9, 4e-9, 3e-7
_MOST_FACTOR_ENTRIES = 2e7


class _Outline(NamedTuple):
    """Where the counts go."""

    starts: Corners
    core: Corners
    margins: Corners
    limits: Corners  # No path gets beyond them.
    is_finite: bool  # whether every path comes to rest
    escapes: bool = False


@dataclasses.dataclass(frozen=True)
class CountBasis(Basis[Window]):
    """One function for each state. A result is a `Table`."""

    name = "counts"
    truncations = ("axis",)
    placement_type = Window
    takes_any_boundary = takes_jumps = is_discrete = checks_steps = True

    def recurrence(self, order: int) -> NoReturn:
        raise ValueError("A solution for counts is a table, and has no coefficients to show. Read its values.")

    def to_monomials(self, series: Series, center: Vector) -> NoReturn:
        self.recurrence(0)

    def coefficients(self, series: Series, center: Vector) -> NoReturn:
        self.recurrence(0)

    def highest_derivative(self, plan: Plan) -> float:
        return 0

    def probes(self, series: Series, region: Region, widened: bool) -> Points:
        """Every start."""
        assert isinstance(series, Table)
        x = without_derivatives(series.frame).states(series.coefficients.shape[-1])
        nearest = region.clipped(region.center).round()
        return namespace(x, region).where(region.contains(x)[:, None], x, nearest[None])

    def obstacle(self, facts: Facts) -> str | None:
        has_counts = facts.given.dynamics.has_counts
        return None if has_counts else "a table of states needs jumps of fixed whole sizes, with no drift or noise"

    def grants(self, wishes: Wishes) -> bool:
        return wishes.width is None and wishes.truncation is None and wishes.order is None

    def turn(self, facts: Facts, wishes: Wishes) -> Turn:
        if self.obstacle(facts):
            return Turn.ON_REQUEST
        if facts.closure is not None or facts.mode is Mode.TRACED:
            return Turn.EARLY
        plan = next(self.ladder(facts, wishes))
        return Turn.EARLY if _fits(facts.given, plan) and _work(facts.given, plan) < _QUICK else Turn.LAST

    def ladder(self, facts: Facts, wishes: Wishes) -> Iterator[CountPlan]:
        if facts.mode is Mode.TRACED:
            yield self._plan(facts, _untried_outline(facts.given), 0)
            return
        outline = facts.remembered(_outline)
        yield from (self._plan(facts, outline, rung) for rung in range(_RUNGS))

    def _plan(self, facts: Facts, outline: _Outline, rung: int) -> CountPlan:
        equation, steps = facts.given, _steps(facts.given)
        box, corners = _box(equation, outline, 2**rung), _counts(outline, 2**rung)
        layout, spans = box.layout, task_of(equation).spans(equation)
        is_known, block = facts.mode is not Mode.TRACED, block_size(layout.offsets(steps))
        can_factorise = layout.size * block <= _MOST_FACTOR_ENTRIES
        fastest, typical = fetched(_rates_in(equation.bare(), corners.astype(real_dtype()))) if is_known else (0, 1)
        scale = np.array(layout.sizes, float)
        window = Window(
            origin=box.origin,
            walls=box.walls,
            check_walls=layout.extent_of(_counts(outline, _CHECK_SHARE * 2**rung)),
            scale=np.maximum(np.ptp(outline.core, axis=0), 1),
            rate=np.array(typical / scale.max() or 1.0),
            escapes=np.array(float(outline.escapes)),
        )
        plan = CountPlan(
            self.name,
            Lattice(equation.dim, 0, "axis"),
            dense=can_factorise and not outline.is_finite,
            layout=layout,
            starts=tuple(int(count) for count in np.ptp(outline.starts, axis=0) + 1),
            steps=min(_FIRST_STEPS * 2**rung, _MOST_STEPS),
            phases=phases_for(np.asarray(spans)) if is_known else 1,
            products=float(terms_for(fastest * np.max(spans))) if is_known else 0.0,
        )
        stiff = dataclasses.replace(plan, dense=True, is_stiff=True)
        if can_factorise and not equation.varies and _work(equation, stiff) < _work(equation, plan) / 2:
            return stiff.placed(frozen(window))
        # The steps still set the size of a spectrum's Krylov space.
        return dataclasses.replace(plan, steps=plan.steps if equation.stationary else 1, phases=1).placed(
            frozen(window)
        )

    def candidates(self, facts: Facts, ladder: Iterable[Plan], is_last: bool) -> Candidates:
        failures = 0
        for plan in ladder:
            series = (yield plan).series
            failures += series is None or not np.isfinite(np.asarray(series.coefficients)).all()
            if failures == _MOST_FAILURES or not _fits(facts.given, plan):
                return

    def work(self, facts: Facts, plan: Plan) -> float:
        """That of uniformisation is counted as it is done."""
        assert isinstance(plan, CountPlan)
        return _work(facts.given, dataclasses.replace(plan, products=0.0)) * _fits(facts.given, plan)

    def weakness(self, facts: Facts) -> str:
        return "too many paths get beyond the largest lattice of counts that could be solved"

    def default_placement(self, facts: Facts) -> Window:
        placement = next(self.ladder(facts, Wishes())).placement
        assert placement is not None
        return self.thawed(placement)

    def thawed(self, placement: Iterable[object]) -> Window:
        return Window(*(namespace(field).asarray(field, real_dtype()) for field in placement))

    def is_outgrown(self, facts: Facts, plan: Plan) -> Flag:
        """Nothing else makes a plan miss."""
        return np.True_

    def expand(self, plan: Plan, setup: Setup[Window]) -> Expansions:
        assert isinstance(plan, CountPlan)
        return expand_on_counts(self, plan, setup)

    def layout(self, plan: Plan, main: Series) -> Plan:
        return plan.placed(None)

    def hazards(self, facts: Facts) -> Doubts:
        """Under `jit` the leak shows an explosion too, and particles would cost more than the solve."""
        return {} if facts.mode is Mode.TRACED else {EXPLOSION: facts.explodes(with_f=False)}

    def doubts(self, facts: Facts, plan: Plan, placement: Window) -> Doubts:
        return {TOO_MANY_STATES: np.bool_(not _fits(facts.given, plan)), SPIKE: has_unseen_spike(facts.given)}

    def f_scale(self, facts: Facts, plan: Plan) -> None:
        return None


def _steps(equation: BackwardEquation) -> Steps:
    assert equation.dynamics.jumps is not None
    return equation.dynamics.jumps.table


def _fits(equation: BackwardEquation, plan: Plan) -> bool:
    assert isinstance(plan, CountPlan)
    task, size = task_of(equation), plan.layout.size
    keeps_all_times = task.is_about_laws or equation.varies or plan.is_stiff
    rows = max(task.functions(equation), len(equation.times) * keeps_all_times, len(_steps(equation)))
    return size <= MOST_STATES and 2 * size * rows <= MAX_NUMBERS


def _work(equation: BackwardEquation, plan: CountPlan) -> float:
    size, block = plan.layout.size, block_size(plan.layout.offsets(_steps(equation)))
    factorising = 2 * size * block**2 * _FACTOR_WORK
    work = equation.stationary * (
        factorising if plan.dense else work_per_product(equation, plan) * sum(plan.layout.sizes)
    )
    if not plan.is_stiff:
        return work + plan.products * work_per_product(equation, plan)
    solving = 2 * size * (_LEAST_SWEEP_WORK + block * _SWEEP_WORK)
    return work + plan.phases * (factorising + plan.steps * STAGES * solving)


def _starts(equation: BackwardEquation) -> Corners:
    """The lowest and the highest counts of the region."""
    region, is_fixed = equation.region, np.isin(np.arange(equation.dim), equation.fixed_axes)
    radius = np.zeros(equation.dim) if equation.is_point else region.radius
    advice = "With counts and a start that is traced, pass the `plan` of an eager call."
    require_known((region.center, radius), ValueError(advice))
    ends = region.center + np.array([[-1], [1]]) * np.where(is_fixed, 0, radius)
    ends = ends.clip(*np.array(equation.dynamics.limits_of_counts))
    found = np.stack([np.ceil(ends[0] - 1e-3), np.floor(ends[1] + 1e-3)])
    if np.any(found[0] > found[1]):
        raise ValueError("The model's state is counts, but `center` and `radius` hold only fractional ones.")
    return found


def _untried_outline(equation: BackwardEquation) -> _Outline:
    """As far from the starts as a box of moderate size reaches."""
    starts, steps = _starts(equation), _steps(equation)
    limits, is_finite = reachable(steps, starts, np.array(equation.dynamics.limits_of_counts))
    outline = _Outline(starts, starts, np.ones_like(starts), limits, is_finite)
    fitting = (
        reach for reach in 2 ** np.arange(10, 1, -0.25) if _box(equation, outline, reach).layout.size <= _UNTRIED_STATES
    )
    return outline._replace(margins=next(fitting, 2) * outline.margins)


def _outline(facts: Facts) -> _Outline:
    equation, starts = facts.given, _starts(facts.given)
    limits, is_finite = reachable(_steps(equation), starts, np.array(equation.dynamics.limits_of_counts))
    whole = _Outline(starts, limits, 0 * starts, limits, is_finite)
    if np.isfinite(limits).all() and _box(equation, whole, 0).layout.size <= _FEW_STATES:
        return whole
    walks = fetched(walk(equation.bare(), starts.astype(real_dtype()), np.asarray(equation.horizon)))
    core = np.stack([walks.lowest.min(0), walks.highest.max(0)]).astype(float)
    scatter = abs(core - np.median([walks.lowest, walks.highest], 1))
    outline = _Outline(starts, core, _SCATTERS * scatter + _FURTHER * abs(_steps(equation)).max(0), limits, is_finite)
    if np.all(walks.elapsed >= equation.horizon) and not equation.stationary:
        return outline

    # The walkers fell short, or may have missed a well. The diffusion that matches the jumps goes further.
    survey, wells = facts.sight.survey(), np.asarray(facts.sight.wells())
    including = lambda core, other: np.stack([np.fmin(core[0], other[0]), np.fmax(core[1], other[1])]).clip(*limits)
    has_wells = np.isfinite(wells).all()
    about_wells = wells + np.array([[-1], [1]]) * _WELL_DEVIATIONS * np.sqrt(np.abs(wells)) if has_wells else starts
    marks, reach = including(starts, about_wells), np.stack([survey.lowest[PLAIN], survey.highest[PLAIN]])
    if not equation.stationary:
        return outline._replace(
            core=including(including(core, marks), np.stack([survey.lowest[LOUD], survey.highest[LOUD]]))
        )
    far = _ESCAPE * (1 + abs(marks).max())
    if _goes_on_outward(equation, starts, np.round(far) * (abs(reach.clip(*limits)) > far) * np.sign(reach)):
        return outline._replace(core=marks, margins=_ESCAPE_MARGIN + 0 * marks, escapes=True)
    return outline._replace(core=including(core, marks))


def _goes_on_outward(equation: BackwardEquation, starts: Corners, shifts: Corners) -> bool:
    """Whether exact paths drift further out once a start is shifted this far: along one axis, or along all of them.

    The survey can't tell: its long steps bounce far off a face, even where a steady drift would bring a path back.
    """

    def drifts_out(start: Vector, shift: Vector) -> bool:
        corners = np.stack([start + shift] * 2).astype(real_dtype())
        ends = fetched(walk(equation.bare(), corners, np.asarray(equation.horizon))).x
        gains = ((ends - corners[:1]) * np.sign(shift)[None])[:, shift != 0]
        return bool(np.all(gains.mean(0) > _SURE_DEVIATIONS * gains.std(0) / len(gains) ** 0.5))

    trials = (
        (start, own)
        for start, shift in zip(starts, shifts, strict=True)
        for own in (shift, *np.diag(shift))
        if own.any()
    )
    return any(itertools.starmap(drifts_out, trials))


def _counts(outline: _Outline, factor: float) -> Corners:
    found = outline.core + np.array([[-1], [1]]) * factor * outline.margins
    return np.stack([np.floor(found[0]), np.ceil(found[1])]).clip(*outline.limits)


def _box(equation: BackwardEquation, outline: _Outline, factor: float) -> Placed:
    """With the margins multiplied by this factor."""
    counts, dynamics = _counts(outline, factor), equation.dynamics
    is_closed = (counts == np.array(dynamics.limits_of_counts)) & ~dynamics.boundary.absorbing
    return box_around(_steps(equation), outline.starts, counts, is_closed)


@compiling.jit
def _rates_in(equation: BackwardEquation, corners: Float[Array, "2 dim"]) -> tuple[Array, Array]:
    """About the largest total rate between these corners, and that midway."""
    sides = np.array(list(itertools.islice(itertools.product((1, 0), repeat=equation.dim), 256)), bool)
    x = jnp.concatenate([corners.mean(0, keepdims=True).round(), jnp.where(sides, corners[1:], corners[:1])])
    at_each = jax.vmap(jax.vmap(equation.dynamics.rates_of_counts, (None, 0)), (0, None))
    totals = jnp.nan_to_num(at_each(equation.sample_times(), x).sum(2).max(0), posinf=0)
    return totals.max(), totals[0]
