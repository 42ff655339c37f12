"""Legendre polynomials in a box with reflecting walls: the basis for any coefficients, any time, and faces that act.

This file chooses and judges its plans. `walls.py` places the box, and `in_box.py` solves in it.
"""

import dataclasses
import functools
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import NamedTuple, NoReturn, cast

import jax
import numpy as np
from jaxtyping import Float

from ..analysis import thresholds
from ..analysis.doubts import (
    ABRUPT_FACE,
    ABSORBED,
    MASS_NEAR_FACE,
    MASS_ON_FACE,
    SPIKE,
    UNSEEN_F,
    Doubts,
)
from ..analysis.faces import hidden_steps
from ..analysis.facts import Facts
from ..analysis.lattice import Lattice
from ..analysis.spikes import has_unseen_spike
from ..arrays import AnyArray, Flag, fetched, namespace, real_dtype, surely, when
from ..model.box import Box
from ..model.region import Region, Vector
from ..search import compass
from ..tracing.tracers import Mode
from .basis import Basis, Candidates, Expansions, Score, Setup, Turn
from .plan import Plan, Wishes, frozen
from .series import Series, legendre_recurrence
from .walls import Scheme, Walls, place_walls
lazy from .in_box import expand_in_box, node_counts, work_in_box

_ORDERS = {1: (40, 80, 160, 280), 2: (24, 40, 58, 80), 3: (14, 22, 32, 44)}
_STATIONARY_ORDERS = _ORDERS | {3: (11, 15, 19)}  # `t=inf` factorises a dense matrix.
_PAYOFF_ORDERS = (54, 72)  # A kink beside a face without noise is never resolved by less.
MAX_FACTORISED = 8_000  # states, whose matrix takes 500 MB

_CHEAP, _COSTLY = 2_000, 3_000  # states. A cheap solve is tried in many boxes.
_MOST_HOPEFUL_MISS = 300  # After a costly solve that misses by more, no higher order is likely to pass.
_LOUDNESS_FACTOR, _MOST_LOUDER = 1.3, 4  # Each step moves the walls out by about a third.
_STRETCH_FACTOR, _STRETCH_TRIES = 0.4, 3
_GAIN = 0.9  # A stretch, or nearer walls, must multiply the miss by less than this. Other changes must halve it.
_SCHEMES = Scheme(), Scheme(stops=False), Scheme(weighted=False)
_SLIVER = 1e-3  # of a box that runs from −1 to 1. Polynomials of order n resolve about 1/n² at a wall.


class _Setting(NamedTuple):
    """What a search varies of a box, at one order."""

    stretches: int = 0  # The scale of the map is multiplied by this power of `_STRETCH_FACTOR`.
    louder: int = 0  # The noise of the particles that set the walls is multiplied by this power of `_LOUDNESS_FACTOR`.
    scheme: Scheme = Scheme()
    focused: bool = False  # whether the map is centred on a kink of the model
    for_payoff: bool = False  # whether the map is made for a kink of `f`

    def applied(self, facts: Facts, plan: Plan) -> Plan:
        stretch, loudness = _STRETCH_FACTOR**self.stretches, _LOUDNESS_FACTOR**self.louder
        walls = place_walls(facts.sight.survey(loudness), facts.region, self.scheme, stretch, loudness)
        walls = walls.for_payoff(facts.sight.survey(loudness)) if self.for_payoff else walls
        return plan.placed(frozen(walls.focused(_nearest_kink(facts, walls.box)) if self.focused else walls))


_PAYOFF_SETTING = _Setting(louder=-1, for_payoff=True)  # Nearer walls leave more of the order for the kink.


@dataclasses.dataclass(frozen=True)
class Legendre(Basis[Walls]):
    """The Legendre polynomials of a `Box`'s coordinate, orthonormal for the uniform law."""

    name = "legendre"
    truncations = ("axis",)
    placement_type = Walls
    reflects = True

    def recurrence(self, order: int) -> tuple[Float[np.ndarray, " order"], Float[np.ndarray, " order"]]:
        return legendre_recurrence(order)

    def to_monomials(self, series: Series, center: Vector) -> NoReturn:
        raise ValueError('An expansion in a box is not a polynomial in x. Solve with `basis="hermite"` or "monomial".')

    def obstacle(self, facts: Facts) -> str | None:
        return None if facts.dim in _ORDERS else f"a box holds at most {max(_ORDERS)} dimensions"

    def turn(self, facts: Facts, wishes: Wishes) -> Turn:
        return Turn.LATE

    def ladder(self, facts: Facts, wishes: Wishes) -> Iterator[Plan]:
        stationary = facts.given.stationary
        orders: tuple[int, ...] = (_STATIONARY_ORDERS if stationary else _ORDERS)[facts.dim]
        if facts.mode is not Mode.TRACED and facts.dim == 2 and _is_degenerate_payoff(facts):
            orders = _PAYOFF_ORDERS
        for order in orders if wishes.order is None else [wishes.order]:
            lattice = Lattice(facts.dim, order, "axis")
            fits = lattice.size <= MAX_FACTORISED
            if stationary and not fits:
                raise ValueError(f"`t=inf` needs a dense matrix, and {lattice.size:,} states are too large for memory.")
            yield Plan(self.name, lattice, dense=stationary or (fits and facts.dim < 3))

    def candidates(self, facts: Facts, ladder: Iterable[Plan], is_last: bool) -> Candidates:
        """At each order a search over the box, starting from the best of the order before."""
        before, setting = np.inf, _PAYOFF_SETTING if _is_degenerate_payoff(facts) else _Setting()
        for plan in ladder:
            at = functools.cache(functools.partial(_Setting.applied, facts=facts, plan=plan))
            is_cheap = plan.lattice.size <= _CHEAP and not facts.given.varies
            setting = yield from _tuned(at, setting, is_cheap, has_kink=facts.reading.not_smooth is not None)
            miss = (yield at(setting)).miss
            if plan.lattice.size > _COSTLY and not miss < min(before, _MOST_HOPEFUL_MISS):
                return
            before = miss

    def default_placement(self, facts: Facts) -> Walls:
        return place_walls(facts.sight.survey(), facts.region, Scheme())

    def place(self, facts: Facts, plan: Plan) -> Walls:
        walls = super().place(facts, plan)
        return walls if plan.placement is None else walls.within(facts.region)

    def is_outgrown(self, facts: Facts, plan: Plan) -> Flag:
        if plan.placement is None or facts.rtol is None:
            return np.False_
        return ~facts.sight.holds_paths(self.place(facts, plan).box)

    def adapted(self, facts: Facts, plan: Plan) -> Plan:
        outgrown = self.is_outgrown(facts, plan)
        if surely(~outgrown):
            return plan
        old = self.place(facts, plan)
        new = self.default_placement(facts).in_scheme_of(old)
        return plan.placed(jax.tree.map(functools.partial(namespace(outgrown).where, outgrown), new, old))

    def box(self, placement: Walls) -> Box:
        return placement.box

    def expand(self, plan: Plan, setup: Setup[Walls]) -> Expansions:
        return expand_in_box(self, plan, setup)

    def is_heavy(self, plan: Plan) -> bool:
        return plan.dense and plan.lattice.dim > 1

    def work(self, facts: Facts, plan: Plan) -> float:
        return work_in_box(facts.given, plan)

    def ripple(self, series: Series, region: Region) -> Vector:
        box, xp, order = cast(Box, series.frame), namespace(series.frame, region), max(series.lattice.order, 1)
        xi = xp.clip(box.coordinate(region.clipped(region.center)[:, None]), -1, 1)
        quarter = np.pi / 2 / order * xp.sqrt(1 - xi**2 + order**-2.0)
        return (box.position(xp.minimum(xi + quarter, 1)) - box.position(xp.maximum(xi - quarter, -1)))[:, 0] / 2

    def doubts(self, facts: Facts, plan: Plan, placement: Walls) -> Doubts:
        box, region = placement.box, facts.region
        found = {SPIKE: has_unseen_spike(facts.equation, box, node_counts(facts.equation, plan.order))}
        if not facts.has_faces:
            return found
        wall_is_face = namespace(box, region).stack([box.lower <= region.lower, box.upper >= region.upper])
        return found | {
            ABSORBED: facts.is_absorbed_in_the_end,
            ABRUPT_FACE: (wall_is_face & facts.behaviour.abrupt).any(),
            MASS_ON_FACE: (wall_is_face & facts.hidden_mass).any(),
            MASS_NEAR_FACE: _has_hidden_step(facts, box),
        }

    def doubts_of_f(self, facts: Facts, placement: Walls, initial: Series) -> Doubts:
        """If an output of `f` is constant in the box, no check can differ from the solution, whatever lies beyond."""
        sizes = abs(fetched(initial.coefficients))
        is_flat = sizes[:, 1:].max(1, initial=0) <= np.finfo(sizes.dtype).eps ** 0.5 * sizes[:, 0]
        could_differ = is_flat.any() & facts.given.observable.reads_first
        return {UNSEEN_F: could_differ & ~facts.sight.surely_holds_paths(placement.box)}

    def f_scale(self, facts: Facts, plan: Plan) -> Float[AnyArray, " outputs"]:
        return facts.sight.f_scale


def _tuned(
    at: Callable[[_Setting], Plan], setting: _Setting, is_cheap: bool, has_kink: bool
) -> Generator[Plan, Score, _Setting]:
    """Change one part of the setting at a time, for as long as that helps."""
    score = yield at(setting)
    for _ in range(_MOST_LOUDER if is_cheap else 1):
        # The walls are at fault if the check that moves them is well the worse.
        if not score.last_check > max(1, 2 * score.first_check):
            break
        wider = setting._replace(louder=setting.louder + 1)
        if not (trial := (yield at(wider))).last_check < score.last_check / 2:
            break
        setting, score = wider, trial

    if is_cheap and has_kink and (trial := (yield at(setting._replace(focused=True)))).miss < score.miss / 2:
        setting, score = setting._replace(focused=True), trial
    for scheme in _SCHEMES if is_cheap or not np.isfinite(score.miss) else ():
        if (trial := (yield at(setting._replace(scheme=scheme)))).miss < score.miss / 2:
            setting, score = setting._replace(scheme=scheme), trial
    if not is_cheap:
        return setting

    stretched = lambda position: at(setting._replace(stretches=position[0]))
    (stretches,) = yield from compass(stretched, (setting.stretches,), _STRETCH_TRIES, _GAIN)
    setting = setting._replace(stretches=stretches)
    score, nearer = (yield at(setting)), setting._replace(louder=setting.louder - 1)
    return nearer if (yield at(nearer)).miss < _GAIN * score.miss else setting


def _is_degenerate_payoff(facts: Facts) -> bool:
    """Whether `f` has a kink, in several dimensions, and paths reach a face where the noise vanishes."""
    has_kink = facts.reading.interpreters.observable.rough is not None
    return (
        has_kink
        and facts.dim > 1
        and facts.has_faces
        and bool((facts.behaviour.silent & facts.behaviour.reached).any())
    )


def _nearest_kink(facts: Facts, box: Box) -> Float[np.ndarray, " dim"]:
    """On each axis, the model's kink or jump that is nearest to the region, or infinity if it has none."""
    equation = facts.equation
    found = thresholds.locate(equation, box, thresholds.room(equation, box, facts.mode)).model
    cuts = np.pad(found, ((0, 0), (0, 1)), constant_values=np.inf)
    offsets = cuts - equation.region.center[:, None]
    nearest = np.abs(offsets).argmin(1)
    return cuts[np.arange(len(cuts)), nearest]


def _has_hidden_step(facts: Facts, box: Box) -> Flag:
    """Whether paths crowd against a face without noise, in a sliver of the box in which `f` has a step."""
    faces, xp = facts.region.faces, namespace(box, facts.region)
    slivers = abs(box.position(np.array([[_SLIVER - 1, 1 - _SLIVER]], real_dtype())).T - faces)
    is_near = slivers > 2 * abs(xp.stack([box.lower, box.upper]) - faces)
    crowded = is_near & facts.behaviour.silent & (facts.behaviour.reached | facts.sight.crowds(box))
    return when(crowded.any(), lambda: (crowded & fetched(hidden_steps(facts.equation, slivers))).any(), np.False_)
