"""One request, and the attempt to answer it with a given plan."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from ..arguments import AnyArray, as_real, real_dtype
from ..errors import is_traced
from . import box, placement, solve, spikes, stepped, tails, thresholds
from .audit import Arguments, DerivativeAudit, Solution
from .derivatives import by_forward_mode, known_values
from .faces import Behaviour, Flags, behaviour, hidden_steps, hidden_values
from .host import fetched, namespace, when
from .lattice import Lattice
from .plan import Plan, SteppedPlan
from .problem import Problem
from .reading import Reading, read
from .region import Region
from .results import Expansion, Moments
from .series import Frame
from .sight import Sight

_SLIVER = 1e-3  # of a box that runs from −1 to 1. Polynomials of order n resolve about 1/n² at a wall.

_USE_SAMPLING = "Use jd.monte_carlo, whose paths stay on such a face."
_ABRUPT_FACE = (
    "paths reach a face where the noise stops so abruptly that the face absorbs them, and a box can only reflect. "
    + _USE_SAMPLING
)
_MASS_ON_FACE = (
    "a share of the paths comes to rest on a face, where `f` or the discount differs from its value just inside, and "
    "a box can't see the face itself. " + _USE_SAMPLING
)
_MASS_NEAR_FACE = (
    "paths crowd against a face, and `f` or the discount has a step so near that face that a box can't see it. Use the "
    "logarithm of the distance as the state, or jd.monte_carlo."
)
_ABSORBED = (
    "a face absorbs the paths, however late, so the limit at t = ∞ is set by `f` on that face. Ask for a finite time, "
    "or pass `local=True` for the law of the paths that have not been absorbed."
)
_UNSEEN_WELL = (
    "over so long a time paths go where this lattice can't see them, such as a well behind a barrier. Leave `plan` "
    "and `basis` to the library, or use jd.monte_carlo."
)
_CLOCK = "rounding moves the times by more than the tolerance allows. Measure time from a nearer origin."
_SPIKE = (
    "the model or `f` has a spike so narrow that the solve could step over it. Widen the spike, or mark its two "
    "edges, as in jnp.where((x > a) & (x < b), spike, 0)."
)
UNSEEN_F = (
    "`f` is constant inside the walls of the box, and paths may get beyond them. Leave `plan` out, or use "
    "jd.monte_carlo."
)


class Outcome(NamedTuple):
    """An attempt's result, and by what factor each check misses the tolerance."""

    result: Expansion
    misses: Float[Array, " checks"]
    derivative_misses: Float[Array, " 3"]  # see `DerivativeAudit`
    sees_f: Bool[Array, ""]


@dataclasses.dataclass
class Task:
    """Properties are facts about the problem. They are NumPy values, or traced if the problem is."""

    problem: Problem
    kind: type[Expansion]
    shape: tuple[int, ...]
    rtol: Any
    atol: Any
    local: bool
    valid: Any
    _hazards: dict[bool, Any] = dataclasses.field(default_factory=dict, init=False)

    @functools.cached_property
    def known(self) -> Problem:
        """The problem without derivatives."""
        return known_values(self.problem)

    @functools.cached_property
    def reading(self) -> Reading:
        return read(self.known)

    @functools.cached_property
    def closure(self) -> Lattice | None:
        return None if self.reading.obstacle else solve.closure(self.centred, self.known.dim)

    @functools.cached_property
    def centred(self) -> Reading:
        center = self.known.region.center
        return read(self.known, center) if is_traced(center) or center.any() else self.reading

    @functools.cached_property
    def has_faces(self) -> bool:
        """Whether the model states a domain, or its roots and clamps may imply one."""
        return self.known.bounded or bool(self.reading.trusts_branches and self.reading.interpreters[0].intervals)

    @functools.cached_property
    def faces(self) -> tuple[Region, Any]:
        """The region, cut to the faces that paths can't cross; and whether no face or clamp acts on the paths."""
        given = self.known.region
        if not self.has_faces:
            return given, np.True_
        positions, can_idle = self.reading.faces(given)
        inert = self._behaviour_at(positions).inert
        xp, stated = namespace(inert, positions, given), namespace(given).stack([given.lower, given.upper])
        anchor, slack = xp.clip(given.center, *stated), 1e-6 * given.radius
        around = xp.stack([anchor >= positions[0] - slack, anchor <= positions[1] + slack])
        inert = inert & around & (positions[0] < positions[1])
        return Region(given.center, given.radius, *xp.where(inert, positions, stated)), inert.all() & can_idle

    @property
    def region(self) -> Region:
        return self.faces[0]

    @functools.cached_property
    def behaviour(self) -> Behaviour:
        """Of the faces of `region`."""
        return self._behaviour_at(self.region.faces)

    def _behaviour_at(self, positions: Float[Array, "2 dim"]) -> Behaviour:
        leak = 1e-6 if self.rtol is None else namespace(self.rtol).minimum(1e-6, self.rtol / 100)
        return fetched(behaviour(self.known.bare(), positions, leak))

    @functools.cached_property
    def sight(self) -> Sight:
        return Sight(dataclasses.replace(self.known, region=self.region), self.local)

    def hazards(self, in_box: bool) -> Any:
        """Flags for `tails.HAZARDS`. A polynomial observable with at most linear noise can only meet the first."""
        if self.local or self.rtol is None or (self.closure is not None and not in_box):
            return np.zeros(len(tails.HAZARDS), bool)
        if in_box not in self._hazards:
            bare = self.sight.problem.bare()
            problem = dataclasses.replace(bare, observable=self.known.observable if in_box else None)
            self._hazards[in_box] = fetched(tails.hazards(problem)) & np.array([self.closure is None, in_box, in_box])
        return self._hazards[in_box]

    def doubts(self, plan: Plan, where: Any) -> dict[str, Any]:
        """What would make this solve wrong although its checks agree. Each key is a cause, then its mend."""
        if self.rtol is None:
            return {}
        # Half of the tolerance is left for the solve. With `atol` alone, the default `rtol` stands in.
        found = {_CLOCK: self.known.clock_error > (self.rtol if self.atol is None else self.rtol + 1e-4) / 2}
        frame = box.frame(where) if plan.basis == "legendre" else None
        if not isinstance(plan, SteppedPlan):
            found[_SPIKE] = spikes.has_unseen_spike(self.sight.problem, frame, plan.order)
        if self._is_exact(plan):
            return found
        if self.has_faces and not all(self.known.finite) and not self.local:
            found[_ABSORBED] = (self.behaviour.holds & self.behaviour.reached).any()
        if frame is None:
            found[_UNSEEN_WELL] = ~self.sight.lattice_sees(plan.basis, plan.order, *where)
        elif self.has_faces:
            met = namespace(frame, self.region).stack(
                [frame.lower <= self.region.lower, frame.upper >= self.region.upper]
            )
            found[_ABRUPT_FACE] = (met & self.behaviour.abrupt).any()
            found[_MASS_ON_FACE] = (met & self._hidden_mass).any()
            found[_MASS_NEAR_FACE] = self._has_hidden_step(frame)
        return found

    def _has_hidden_step(self, frame: Frame) -> Bool[AnyArray, ""]:
        """Whether paths crowd against a face without noise, in a sliver of the box in which `f` has a step."""
        faces, xp = self.region.faces, namespace(frame, self.region)
        slivers = abs(frame.position(np.array([[_SLIVER - 1, 1 - _SLIVER]], real_dtype())).T - faces)
        is_near = slivers > 2 * abs(xp.stack([frame.lower, frame.upper]) - faces)
        crowded = is_near & self.behaviour.silent & (self.behaviour.reached | self.sight.crowds(frame))
        return when(
            crowded.any(), lambda: (crowded & fetched(hidden_steps(self.sight.problem, slivers))).any(), np.False_
        )

    @functools.cached_property
    def _hidden_mass(self) -> Flags:
        region = self.region
        starts_on_face = abs(region.faces - region.center) <= region.radius
        occupied = self.behaviour.rests | (self.behaviour.holds & starts_on_face)
        if not is_traced(occupied) and not occupied.any():
            return occupied
        return occupied & fetched(hidden_values(self.sight.problem))

    def _is_exact(self, plan: Plan) -> bool:
        """Whether the lattice holds the whole dual process."""
        if plan.basis == "legendre" or isinstance(plan, SteppedPlan):
            return False
        return solve.closes(self.centred, plan)

    def place(self, plan: Plan) -> Any:
        """The plan's own placement, or the default one."""
        region, xp = self.region, namespace(self.region)
        if plan.basis == "monomial":
            return (
                xp.stack([self.known.region.center, region.radius])
                if is_traced(region.center)
                else (region.center, region.radius)
            )
        if plan.placement is None:
            if plan.basis == "hermite":
                return placement.hermite(self.sight.survey(), region)
            return placement.legendre(self.sight.survey(), region)
        rows = as_real(plan.placement, "plan", finite=False)
        if plan.basis == "hermite":
            return rows
        rows = placement.carried_over(rows, region)
        if self.rtol is None:
            return rows
        return placement.unless_outgrown(rows, self.has_outgrown(plan), self.sight.survey(), region)

    def kink(self, where: Any) -> Float[np.ndarray, " dim"]:
        """On each axis of this box, the model's kink or jump nearest to the region, or infinity if it has none."""
        problem, frame = self.sight.problem, box.frame(where)
        found = thresholds.locate(problem, frame, thresholds.room(problem, frame)).model
        cuts = np.pad(found, ((0, 0), (0, 1)), constant_values=np.inf)
        return cuts[np.arange(len(cuts)), np.abs(cuts - problem.region.center[:, None]).argmin(1)]

    def has_outgrown(self, plan: Plan) -> Bool[Array, ""]:
        """Whether paths get beyond the walls that the plan holds."""
        if plan.basis != "legendre" or plan.placement is None or self.rtol is None:
            return np.False_  # type: ignore[return-value]
        rows = placement.carried_over(as_real(plan.placement, "plan", finite=False), self.region)
        return ~self.sight.holds_paths(box.frame(rows))

    def attempt(self, plan: Plan, where: Any = None) -> Outcome:
        where = self.place(plan) if where is None else where
        in_box = plan.basis == "legendre"
        frame = box.frame(where) if in_box else None
        arguments = Arguments(
            dataclasses.replace(self.problem, region=self.region),
            where,
            frame,
            where[1],
            self.behaviour.silent if in_box and self.has_faces else np.zeros((2, self.known.dim), bool),  # type: ignore[arg-type]
            _real(math.inf if self.rtol is None else self.rtol),
            self.atol,
        )
        solved = functools.partial(self._solve, plan, thresholds.room(self.sight.problem, frame))
        # One large matrix keeps a CPU's cores busy, and stays in their cache.
        in_turn = (
            in_box and plan.dense and self.known.dim > 1 and is_traced(self.known) and jax.default_backend() == "cpu"
        )
        audit = None if self.rtol is None else DerivativeAudit(functools.partial(self._expansion, plan))
        (expansions, _), derivative_misses = by_forward_mode(solved, arguments, audit, in_turn)

        sees_f = np.True_
        if frame is not None and self.rtol is not None:
            sees_f = self.sight.sees_f(frame, fetched(known_values(expansions.initial)))  # type: ignore[assignment]
        sound = self.valid & ~self.hazards(in_box).any() & (in_box or self.faces[1]) & sees_f
        for doubt in self.doubts(plan, where).values():
            sound = sound & ~doubt
        if is_traced(self.known):
            sound &= (self.known.times >= self.known.t0).all() & (self.region.radius > 0).all()
        result = self._expansion(plan, arguments, expansions)
        result, misses = result.judged(expansions.initial, self.atol, self._atol_hint(plan), sound)
        return Outcome(result, misses, known_values(derivative_misses), sees_f)  # type: ignore[arg-type]

    def _solve(self, plan: Plan, room: thresholds.Room, arguments: Arguments) -> Solution:
        problem, where = arguments.problem, arguments.placement
        cuts = thresholds.locate(problem, arguments.box, room)
        if plan.basis == "legendre":
            return Solution(solve.in_box(problem, plan, where, cuts, arguments.silent), cuts)
        if isinstance(plan, SteppedPlan):
            return Solution(stepped.on_lattice(problem, plan, where, cuts.times), cuts)
        already_read = not is_traced(problem, where) and np.array_equal(where[0], problem.region.center)
        reading = self.centred if already_read and not is_traced(self.known) else None
        return Solution(solve.on_lattice(problem, plan, where, cuts.times, reading), cuts)

    def _expansion(self, plan: Plan, arguments: Arguments, expansions: solve.Expansions) -> Expansion:
        """The result, not yet judged."""
        precision = max(4 * np.finfo(real_dtype()).eps, 30 * solve.step_tolerance(1e-11) if self.known.varies else 0)
        return self.kind(
            series=expansions.main,
            checks=expansions.checks,
            region=arguments.problem.region,
            placement=_real(arguments.placement),
            precision=_real(precision),
            rtol=arguments.rtol,
            tolerance=_real(0),
            bound=_real(0),
            ok=_real(0),
            layout=Plan(plan.basis, expansions.main.lattice, plan.depth, plan.dense),
            shape=self.shape,
        )

    def _atol_hint(self, plan: Plan) -> Any:
        """What `Expansion.default_atol` needs to know of the process, if it is used and there is anything to know."""
        if self.rtol is None or self.atol is not None:
            return None
        if self.kind is Moments:
            return self._spreads
        if self._is_exact(plan):
            return None
        return self.sight.f_scale if plan.basis == "legendre" else self.sight.long_run(plan.basis == "monomial").f_scale

    @functools.cached_property
    def _spreads(self) -> Bool[Array, "times dim"]:
        return fetched(tails.noisy(self.sight.problem.bare())) & (self.known.times > self.known.t0)[:, None]


def _real(value: Any) -> Any:
    return namespace(value).asarray(value, real_dtype())
