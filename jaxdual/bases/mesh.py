"""Polynomials on a mesh of elements: the basis for faces that absorb or hold, for periodic axes, and for whole laws.

An error stays near where it arose, so a tiny chance keeps its relative accuracy, and elements that shrink toward a face
follow any power of the distance. This file chooses and judges the plans. `spacing.py` places the elements,
`nodes.py` and `chain.py` form the generator, and `on_mesh.py` solves.
"""

import dataclasses
import functools
import math
from collections.abc import Generator, Iterable, Iterator
from typing import NoReturn, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ..analysis.doubts import (
    ABRUPT_FACE,
    HEAVY_TAILS,
    LONG_OSCILLATION,
    MASS_NEAR_FACE,
    MASS_ON_FACE,
    SPIKE,
    UNSEEN_F,
    Doubts,
)
from ..analysis.faces import Flags, hidden_steps
from ..analysis.facts import Facts
from ..analysis.jumps import doubts_of_marks
from ..analysis.lattice import Lattice
from ..analysis.particles import turning_rate
from ..analysis.spikes import has_unseen_spike
from ..arguments import as_real
from ..arrays import AnyArray, Flag, fetched, namespace, surely, when
from ..model.box import Box
from ..model.equation import BackwardEquation
from ..model.region import Points, Region, Vector
from ..propagators.implicit import phases_for
from ..tracing import compiling
from ..tracing.tracers import Mode, without_derivatives
from .basis import MAX_NUMBERS, Basis, Candidates, Expansions, Score, Setup, Turn
from .piecewise import Piecewise
from .plan import Placement, Plan, Wishes, frozen
from .series import Series, legendre_recurrence
from .spacing import KNOTS, Spacing, place_mesh
lazy from .on_mesh import MeshPlan, expand_on_mesh
lazy from .respacing import respaced
lazy from .task import task_of

# By dimension, the rungs of the ladder: the degree, and the elements as a multiple of the need.
_RUNGS = {
    1: ((9, 0.5), (9, 1.0), (9, 2.0), (11, 4.0), (13, 6.0)),
    2: ((6, 0.6), (7, 0.72), (8, 1.0), (9, 1.15), (10, 1.4), (11, 1.7)),
    3: ((7, 0.6), (8, 0.76), (9, 0.9)),
}
_ROUGH_RTOL = 1e-3  # The first rung is tried only from this tolerance up.
_CHEAP = 1.3  # In several dimensions a rung is passed over if the next takes less work than this, and than compiling.
_COUNTS = (4, 8, 16, 32, 64)  # of elements in 1 dimension. They are few, so that few programs are compiled.
_UNTRIED = {1: (9, 32), 2: (8, 8), 3: (7, 3)}  # the degree and the elements, where values are not known
_MOST_IN_FLOAT32 = 8  # of those elements. More would add more rounding than accuracy.
_MOST_NODES = {1: 1000, 2: 24_000, 3: 110_000}
_MOST_IN_A_BLOCK = 3600  # states
# Steps in time: for each element on the longest axis, and for each radian that the flow turns through. Fewer than
# the last number for each radian would erase an oscillation unseen.
_STEPS_PER_ELEMENT, _STEPS_PER_RADIAN, _LEAST_PER_RADIAN = {1: 2.0, 2: 0.7, 3: 1.0}, 0.8, 0.4
_MOST_STEPS = {1: 2048, 2: 160, 3: 16}
_FEWEST_STEPS = 8  # With 6, which a check then takes, a rate has an error of 1e-5.
_MORE_STEPS, _LEAST_DEGREE = 1.3, 3  # The first is a factor for each high rung.
_UNTRIED_PHASES = 5
_DIED_OUT = 40  # e-folds of damping, after which nothing of an oscillation is left
_LOUDER, _MOST_LOUDER, _MOST_RESPACINGS = 1.3, 3, 3
_HOPELESS_MISS = 1e4  # After a costly solve that misses by more, no higher rung is likely to pass.
# Measured work (see `jaxdual.budget`): of the smallest solve; for the cube and the square of a block; for a node of an
# iteration.
_INVERSE_WORK = 2.5  # in factorisations
_LEAST_WORK, _WORK_OF_FACTORS, _WORK_OF_SWEEPS, _WORK_PER_NODE = 0.02, 2.5e-10, 2e-8, 3e-6


@dataclasses.dataclass(frozen=True)
class MeshBasis(Basis[Spacing]):
    """Legendre polynomials on each element, and waves round a periodic axis."""

    name = "mesh"
    truncations = ("axis",)
    placement_type = Spacing
    reflects = checks_steps = takes_any_boundary = takes_jumps = True
    is_smooth = False

    def recurrence(self, order: int) -> tuple[Float[np.ndarray, " order"], Float[np.ndarray, " order"]]:
        return legendre_recurrence(order)

    def to_monomials(self, series: Series, center: Vector) -> NoReturn:
        raise ValueError(
            "A solution on a mesh is not one polynomial, and has no coefficients to show. Read its values."
        )

    def coefficients(self, series: Series, center: Vector) -> NoReturn:
        self.to_monomials(series, center)

    def obstacle(self, facts: Facts) -> str | None:
        dynamics = facts.given.dynamics
        if dynamics.has_counts:
            return "a mesh doesn't hold counts"
        if dynamics.jumps is not None and (facts.dim > 1 or dynamics.jumps.marks > 1):
            return "a mesh follows jumps only in 1 dimension, and with one mark"
        return None if facts.dim in _RUNGS else f"a mesh holds at most {max(_RUNGS)} dimensions"

    def turn(self, facts: Facts, wishes: Wishes) -> Turn:
        """It comes first where the others would overlook the paths that a face keeps."""
        if facts.given.dynamics.jumps is not None:
            return Turn.ON_REQUEST if facts.given.dynamics.has_counts else Turn.EARLY
        if not facts.has_faces or facts.mode is Mode.TRACED or wishes.order is not None or self.obstacle(facts):
            return Turn.ON_REQUEST
        behaviour = facts.behaviour
        is_abrupt = behaviour.abrupt & behaviour.holds
        if facts.is_absorbed_in_the_end or ((facts.hidden_mass | is_abrupt) & behaviour.reached).any():
            return Turn.FIRST
        return Turn.LAST if facts.dim == 1 and behaviour.silent.any() and not facts.local else Turn.ON_REQUEST

    def ladder(self, facts: Facts, wishes: Wishes) -> Iterator[Plan]:
        """Where values are not known it has one plan, which suits most problems."""
        dim, equation = facts.dim, facts.given
        spans = task_of(equation).spans(equation)
        if facts.mode is Mode.TRACED:
            degree, count = _UNTRIED[dim]
            count = min(count, _MOST_IN_FLOAT32) if equation.t0.dtype == np.float32 else count
            yield self._plan(wishes.order or degree, (count,) * dim, 0.0, 1 if len(spans) == 1 else _UNTRIED_PHASES)
            return
        spacing = self.default_placement(facts)
        radians, is_rough = float(_radians(facts, spacing)), facts.rtol is not None and facts.rtol >= _ROUGH_RTOL
        plans, need = [], np.nan_to_num(spacing.need)
        for number, (degree, multiple) in enumerate(_RUNGS[dim]):
            steps = (_FEWEST_STEPS + _STEPS_PER_RADIAN * radians) * _MORE_STEPS ** max(number - 2, 0)
            counts = _counts(need * multiple)
            plans.append(
                self._plan(wishes.order or degree, counts, steps, phases_for(np.asarray(spans))).placed(frozen(spacing))
            )
        plans = [plan for plan in plans[0 if is_rough else 1 :] if _fits(equation, plan)]
        while dim > 1 and not is_rough and len(plans) > 1 and self.work(facts, plans[1]) < _CHEAP:
            del plans[0]
        yield from plans

    def _plan(self, degree: int, counts: tuple[int, ...], steps: float, phases: int) -> MeshPlan:
        dim = len(counts)
        steps = min(max(steps, _FEWEST_STEPS, _STEPS_PER_ELEMENT[dim] * max(counts)), _MOST_STEPS[dim])
        lattice = Lattice(dim, max(degree, _LEAST_DEGREE), "axis")
        return MeshPlan(self.name, lattice, elements=counts, steps=2 * math.ceil(steps / 2), phases=phases)

    def candidates(self, facts: Facts, ladder: Iterable[Plan], is_last: bool) -> Candidates:
        """Each rung starts from the best spacing of the one before."""
        before, spacing = np.inf, None
        for plan in ladder:
            spacing, score = yield from self._tuned(facts, plan, spacing or self.place(facts, plan))
            if score.miss == np.inf and not score.hopeless:  # It is in doubt, or beyond the budget.
                return
            if facts.dim > 1 and np.isfinite(before) and not score.miss < min(before, _HOPELESS_MISS):
                return
            before = score.miss

    def _tuned(self, facts: Facts, plan: Plan, spacing: Spacing) -> Generator[Plan, Score, tuple[Spacing, Score]]:
        """The walls move out while the check that has nearer ones is well the worse. A law's elements move too."""
        score = yield plan.placed(frozen(spacing))
        for louder in range(1, _MOST_LOUDER + 1):
            if not score.last_check > max(1, 3 * score.first_check):
                break
            if np.ptp((wider := place_mesh(facts, _LOUDER**louder)).walls) <= np.ptp(spacing.walls):
                continue
            if not (trial := (yield plan.placed(frozen(wider)))).last_check < score.last_check / 2:
                break
            spacing, score = wider, trial
        for _ in range(_MOST_RESPACINGS if facts.dim > 1 and task_of(facts.given).is_about_laws else 0):
            if not np.isfinite(score.miss):
                break
            moved = respaced(spacing, cast(Piecewise, score.series))
            trial = yield plan.placed(frozen(moved))
            has_gained = trial.miss < score.miss / 2
            spacing, score = (moved, trial) if trial.miss < score.miss else (spacing, score)
            if not has_gained:
                break
        return spacing, score

    def work(self, facts: Facts, plan: Plan) -> float:
        assert isinstance(plan, MeshPlan)
        equation, task = facts.given, task_of(facts.given)
        phases = plan.phases * bool(np.any(task.spans(equation) > 0))
        factorisations, solves = _INVERSE_WORK * phases + equation.stationary, phases * plan.steps + 1
        if equation.varies:  # Every stage has a factorisation of its own.
            passes = 1 if facts.dim == 1 or task.is_about_laws else len(equation.times)
            factorisations = solves = passes * (20 * plan.steps + 5 * len(equation.times) // passes)
        blocks, size = _blocks(equation, plan)
        if facts.dim == 3:
            return _LEAST_WORK + solves * blocks * size * task.functions(equation) * _WORK_PER_NODE
        return _LEAST_WORK + blocks * size**2 * (factorisations * size * _WORK_OF_FACTORS + solves * _WORK_OF_SWEEPS)

    def weakness(self, facts: Facts) -> str:
        return "the solution has finer features than the largest mesh resolves, as it does where the noise is weak"

    def default_placement(self, facts: Facts) -> Spacing:
        return place_mesh(facts)

    def thawed(self, placement: Placement) -> Spacing:
        return Spacing(*(as_real(field, "plan") for field in placement))

    def is_outgrown(self, facts: Facts, plan: Plan) -> Flag:
        """Walls that are the faces on every side hold any paths. Others must hold these, and leave no exit beyond."""
        if plan.placement is None:
            return np.False_
        spacing, faces, boundary = self.place(facts, plan), facts.given.region.faces, facts.given.dynamics.boundary
        xp, walls = namespace(spacing, boundary), spacing.walls
        ends = xp.where(boundary.periodic[None], xp.stack([boundary.start, boundary.start + boundary.period]), faces)
        if surely(walls == ends).all():
            return np.False_
        is_fixed = boundary.absorbing | boundary.periodic[None]
        is_misplaced = xp.where(is_fixed, walls != ends, xp.stack([walls[0] < ends[0], walls[1] > ends[1]]))
        is_far = xp.isfinite(faces) & (walls != faces) & (task_of(facts.given).is_about_exits or facts.given.stationary)
        misses_exit = is_far & facts.behaviour.holds & facts.behaviour.reached
        return (is_misplaced | misses_exit).any() | ~facts.sight.holds_paths(_open_box(facts, spacing))

    def adapted(self, facts: Facts, plan: Plan) -> Plan:
        outgrown = self.is_outgrown(facts, plan)
        if surely(~outgrown):
            return plan
        new, old = self.default_placement(facts), self.place(facts, plan)
        return plan.placed(jax.tree.map(functools.partial(namespace(outgrown).where, outgrown), new, old))

    def box(self, placement: Spacing) -> Box:
        return placement.box

    def expand(self, plan: Plan, setup: Setup[Spacing]) -> Expansions:
        assert isinstance(plan, MeshPlan)
        return expand_on_mesh(self, plan, setup)

    def layout(self, plan: Plan, main: Series) -> Plan:
        return dataclasses.replace(plan, placement=None, checked=True)

    def is_heavy(self, plan: Plan) -> bool:
        return plan.lattice.dim > 1

    def probes(self, series: Series, region: Region, widened: bool) -> Points | None:
        """One start needs few. They reach as far as an error takes to change its sign."""
        series, xp = cast(Piecewise, series), namespace(series.frame, region)
        if not series.is_for_a_point:
            return region.probes(None if region.dim == 1 else 256)
        center, widths = region.clipped(region.center), []
        for i, axis in enumerate(series.frame.axes):
            own = (series.frame.wrapped(center[i : i + 1], i) >= axis.edges[1:-1]).sum()
            widths.append(xp.diff(axis.edges)[own] / (2 * series.lattice.order))
        shifts = np.array([0, -1, 1, -0.45, 0.55], center.dtype)[:, None] * widened
        return region.clipped(center[None] + shifts * without_derivatives(xp.stack(widths))[None])

    def hazards(self, facts: Facts) -> Doubts:
        """Paths that a face keeps in the end have no tails. Other tasks show by themselves where paths are lost."""
        if not task_of(facts.given).is_about_f:
            return {}
        found = super().hazards(facts)
        is_absorbed = facts.is_absorbed_in_the_end | (
            facts.given.stationary & facts.given.dynamics.boundary.absorbing.any()
        )
        return found | {HEAVY_TAILS: found[HEAVY_TAILS] & ~is_absorbed}

    def doubts(self, facts: Facts, plan: Plan, placement: Spacing) -> Doubts:
        assert isinstance(plan, MeshPlan)
        nodes, behaviour = min(plan.elements) * (plan.order + 1), facts.behaviour
        found = {SPIKE: has_unseen_spike(facts.equation, placement.box, (nodes, nodes))}
        found |= doubts_of_marks(facts.equation, 2, facts.negligible)
        if not facts.given.varies:
            found[LONG_OSCILLATION] = _LEAST_PER_RADIAN * _radians(facts, placement) > plan.steps
        if not facts.has_faces:
            return found
        is_face = placement.walls == facts.region.faces
        is_lost = is_face & ~((behaviour.holds | facts.given.dynamics.boundary.absorbing) & behaviour.reached)
        task = task_of(facts.given)
        is_hidden = (is_lost & (facts.hidden_mass if task.is_about_f else behaviour.rests & task.is_about_laws)).any()
        if task.is_about_f:
            found[MASS_NEAR_FACE] = _has_hidden_step(facts, plan, placement, is_lost & behaviour.silent)
        return found | {ABRUPT_FACE: (is_lost & behaviour.abrupt & behaviour.reached).any(), MASS_ON_FACE: is_hidden}

    def doubts_of_f(self, facts: Facts, placement: Spacing, initial: Series) -> Doubts:
        """As for a box: if an output of `f` is constant within the walls, no check can show what lies beyond."""
        if not task_of(facts.given).is_about_f or not facts.given.observable.reads_first:
            return {}
        values = fetched(initial.coefficients)
        is_flat = (values.max(1) - values.min(1) <= np.finfo(values.dtype).eps ** 0.5 * abs(values).max(1)).any()
        return {UNSEEN_F: is_flat & ~facts.sight.surely_holds_paths(_open_box(facts, placement))}

    def f_scale(self, facts: Facts, plan: Plan) -> None:
        return None


def _has_hidden_step(facts: Facts, plan: MeshPlan, spacing: Spacing, may_crowd: Flags) -> Flag:
    """Whether `f` has a step within the last element at a face that paths may crowd against."""
    knots = (KNOTS - 1) // min(plan.elements)
    slivers = abs(spacing.check_knots[:, np.array([knots, -1 - knots])].T - spacing.walls)
    is_visited = may_crowd & (facts.behaviour.reached | facts.given.stationary | facts.sight.crowds(spacing.box))
    return when(
        is_visited.any(), lambda: (is_visited & fetched(hidden_steps(facts.equation, slivers))).any(), np.False_
    )


def _open_box(facts: Facts, spacing: Spacing) -> Box:
    """The walls as paths meet them: on a periodic axis there are none."""
    xp, box, is_ring = namespace(spacing), spacing.box, facts.given.dynamics.boundary.periodic
    far = np.finfo(box.scale.dtype).max ** 0.5
    return box._replace(lower=xp.where(is_ring, -far, box.lower), upper=xp.where(is_ring, far, box.upper))


def _counts(need: Float[np.ndarray, " dim"]) -> tuple[int, ...]:
    if len(need) == 1:
        return (next((count for count in _COUNTS if count >= need[0]), _COUNTS[-1]),)
    return tuple(max(round(float(own)), 2) for own in need)


def _blocks(equation: BackwardEquation, plan: MeshPlan) -> tuple[int, int]:
    """About how many blocks the elimination has, and their states."""
    is_ring = equation.dynamics.boundary.periodic
    nodes = np.prod((np.array(plan.elements) * (plan.order + 1) + 2) * np.where(is_ring, 0.6, 1))
    elements = int(np.where(is_ring | (equation.dynamics.jumps is not None), 1, plan.elements).max())
    return elements + 2 * (elements > 1), int(nodes / elements)


def _fits(equation: BackwardEquation, plan: MeshPlan) -> bool:
    nodes = math.prod(count * (plan.order + 1) + 2 for count in plan.elements)
    numbers = nodes * len(equation.times) * 4 * task_of(equation).functions(equation)
    is_small = equation.dim == 3 or _blocks(equation, plan)[1] <= _MOST_IN_A_BLOCK
    return nodes <= _MOST_NODES[equation.dim] and numbers <= MAX_NUMBERS and is_small


def _radians(facts: Facts, spacing: Spacing) -> Float[AnyArray, ""]:
    """How far the flow turns, about a centre or round a ring, before the end or before that has died out."""
    equation = facts.equation
    if facts.dim == 1 and not equation.dynamics.boundary.periodic.any():
        return np.zeros((), spacing.scale.dtype)
    return fetched(_turned(equation.bare(), spacing, task_of(equation).spans(equation).max()))


@compiling.jit
def _turned(equation: BackwardEquation, spacing: Spacing, span: Array) -> Float[Array, ""]:
    """The damping is the least at any of the points, so a limit cycle, which has none somewhere, counts as undamped."""
    central = spacing.knots[:, (KNOTS * np.linspace(0.3, 0.7, 7)).astype(int)]
    is_ring = equation.dynamics.boundary.periodic
    central = jnp.where(is_ring[:, None], spacing.knots[:, : -1 : KNOTS // 7][:, :7], central)
    x = jnp.stack(jnp.meshgrid(*central), -1).reshape(-1, equation.dim)
    drift, variance = equation.dynamics.marginals(equation.t0, x)
    waves = jnp.where(is_ring, 2 * np.pi / equation.dynamics.boundary.period, 0)
    traces = jax.vmap(lambda x: jnp.trace(equation.drift_jacobian(equation.t0, x)))(x)
    damping = jnp.maximum(-traces.max() / equation.dim, 0) + (variance.min(0) * waves**2).sum() / 2
    turning = turning_rate(equation, x) + (abs(drift.mean(0)) * waves).sum()
    return jnp.nan_to_num(turning * jnp.minimum(span, _DIED_OUT / damping))
