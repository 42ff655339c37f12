"""One request, and the attempt to answer it with a given plan."""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np

from ..arguments import as_real, real_dtype
from ..errors import is_traced
from . import pilot, placement, solve, stepped, tails
from .derivatives import by_forward_mode, known_values
from .host import namespace
from .lattice import Lattice
from .plan import Plan, SteppedPlan
from .problem import Problem
from .reading import Reading, read
from .region import Region
from .results import Expansion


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
    _surveys: dict[float, pilot.Survey] = dataclasses.field(default_factory=dict, init=False)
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
    def faces(self) -> tuple[Region, Any]:
        """The region, cut to the faces that paths can't cross; and whether no face or clamp acts on the paths."""
        problem, given = self.known, self.known.region
        if not (problem.bounded or (self.reading.trusts_branches and self.reading.interpreters[0].intervals)):
            return given, np.True_
        faces = self.reading.faces(given)
        leak = 1e-6 if self.rtol is None else namespace(self.rtol).minimum(1e-6, self.rtol / 100)
        inert = _fetched(tails.inert(problem.bare(), faces, leak))
        xp, stated = namespace(inert, faces, given), namespace(given).stack([given.lower, given.upper])
        anchor, slack = xp.clip(given.center, *stated), 1e-6 * given.radius
        inert = inert & xp.stack([anchor >= faces[0] - slack, anchor <= faces[1] + slack]) & (faces[0] < faces[1])
        return Region(given.center, given.radius, *xp.where(inert, faces, stated)), inert.all()

    @property
    def region(self) -> Region:
        return self.faces[0]

    def hazards(self, in_box: bool) -> Any:
        """Flags for `tails.HAZARDS`. A polynomial observable with at most linear noise can only meet the first."""
        if self.local or self.rtol is None or (self.closure is not None and not in_box):
            return np.zeros(len(tails.HAZARDS), bool)
        if in_box not in self._hazards:
            problem = dataclasses.replace(self._bare, observable=self.known.observable if in_box else None)
            self._hazards[in_box] = _fetched(tails.hazards(problem)) & np.array([self.closure is None, in_box, in_box])
        return self._hazards[in_box]

    @functools.cached_property
    def _bare(self) -> Problem:
        return dataclasses.replace(self.known.bare(), region=self.region)

    def survey(self, boldness: float = 1.0) -> pilot.Survey:
        if boldness not in self._surveys:
            found = _fetched(pilot.survey(self._bare, np.asarray(boldness, real_dtype())))
            finite = np.array(self.known.finite)
            if not self.local and (not finite.all() or (not is_traced(found) and found.settled)):
                found = placement.including(found, _fetched(pilot.equilibria(self._bare)))
            self._surveys[boldness] = found
        return self._surveys[boldness]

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
                return placement.hermite(self.survey(), region)
            return placement.legendre(self.survey(), region)
        rows = as_real(plan.placement, "plan", finite=False)
        if plan.basis == "hermite":
            return rows
        # Walls that came from another problem must still lie in this one's domain.
        xp = namespace(region, rows)
        return xp.concatenate([rows[:2], xp.clip(rows[2:6], region.lower, region.upper), rows[6:]])

    def attempt(self, plan: Plan, where: Any = None) -> tuple[Expansion, Any]:
        """The result, and by what factor each of its checks misses the tolerance."""
        where = self.place(plan) if where is None else where
        in_box, reading = plan.basis == "legendre", self.reading
        if in_box:
            problem = dataclasses.replace(self.problem, region=self.region)
            kinks = reading.kinks(problem.dim)
            expansions = by_forward_mode(lambda a: solve.in_box(a[0], plan, *a[1:]), (problem, where, kinks))
        elif is_traced(self.problem, where) or isinstance(plan, SteppedPlan):
            problem = dataclasses.replace(self.problem, region=self.region)
            on_lattice: Any = stepped.on_lattice if isinstance(plan, SteppedPlan) else solve.on_lattice
            expansions = by_forward_mode(lambda a: on_lattice(a[0], plan, a[1]), (problem, where))
        else:
            centred = np.array_equal(where[0], self.region.center)
            expansions = solve.on_lattice(self.problem, plan, where, self.centred if centred else None)
        sound = self.valid & ~self.hazards(in_box).any() & (in_box or self.faces[1])
        if is_traced(self.known):
            sound &= (self.known.times >= self.known.t0).all() & (self.region.radius > 0).all()
        eps, real = np.finfo(real_dtype()).eps, lambda value: namespace(value).asarray(value, real_dtype())
        precision = max(4 * eps, 30 * solve.step_tolerance(1e-11) if self.known.varies else 0)
        layout = Plan(plan.basis, expansions.main.lattice, plan.depth, plan.dense)
        rtol, blank = real(math.inf if self.rtol is None else self.rtol), real(0)
        result = self.kind(
            expansions.main,
            expansions.checks,
            self.region,
            real(where),
            real(precision),
            rtol,
            blank,
            blank,
            blank,
            layout,
            self.shape,
        )
        return result.judged(expansions.initial, self.atol, sound)


def _fetched(tree: Any) -> Any:
    return tree if is_traced(tree) else jax.device_get(tree)
