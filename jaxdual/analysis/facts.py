"""What is known of one equation. Each fact is found when it is first needed, and serves all the solves of a search."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from ..arrays import AnyArray, Flag, Scalar, fetched, namespace, surely, when
from ..model.equation import BackwardEquation, neighbourhood
from ..model.region import FACE_SLACK, Region, Vector
from ..tracing.tracers import Mode
from . import tails
from .doubts import NEGATIVE_RATE, Doubts
from .faces import Behaviour, Flags, behaviour, hidden_values
from .jumps import doubts_of_marks, has_negative_rates, meets_negative_rates
from .lattice import Lattice
from .rare import Rare, run_rare
from .reading import Reading, read
from .sight import Sight
from .tails import Hazards

_LEAK = 1e-6  # the most noise across a face that passes for none, as a share of that in the region
_LEAST_RTOL = 1e-10  # It stands in where the caller gives only an `atol`.
_EXPLOSION_WEIGHT = 50  # On its way out, an exploding path has values of `f` that are far larger than is usual.


@dataclasses.dataclass
class Facts:
    """The facts are NumPy values, or are traced if the equation is. They carry no derivatives.

    Attributes:
        given: the equation as the caller posed it, without derivatives.
        mode: that of the call.
        rtol: None if the checks are lifted.
        local: whether the model is meant only where its paths mostly go.
        wants_variances: whether the result is the mean and covariance of the state.
    """

    given: BackwardEquation
    mode: Mode
    rtol: Float[AnyArray, ""] | None
    local: bool
    wants_variances: bool = False
    _hazards: dict[bool, Hazards] = dataclasses.field(default_factory=dict, init=False)
    _remembered: dict[Callable[[Facts], Any], Any] = dataclasses.field(default_factory=dict, init=False)

    @property
    def dim(self) -> int:
        return self.given.dim

    @functools.cached_property
    def reading(self) -> Reading:
        """The polynomials about 0."""
        return read(self.given)

    @functools.cached_property
    def centred(self) -> Reading:
        """The polynomials about the region's centre."""
        center = self.given.region.center
        return self.reading if surely(center == 0).all() else read(self.given, center)

    @property
    def closure(self) -> Lattice | None:
        """The finite lattice that holds the whole dual process, if there is one."""
        return None if self.reading.obstacle else self.centred.closure

    @property
    def has_faces(self) -> bool:
        """Whether the model states a domain, or its roots and clamps may imply one."""
        return self.given.dynamics.has_domain or bool(self.reading.intervals)

    @property
    def region(self) -> Region:
        """The region, cut to the faces that paths can't cross."""
        return self.given.region if self.given.dynamics.has_counts else self._faces[0]

    @property
    def has_active_face(self) -> Flag:
        """Whether some face or clamp acts on the paths, so that a basis must take it into account."""
        return ~self._faces[1]

    @functools.cached_property
    def equation(self) -> BackwardEquation:
        """The equation on `region`."""
        return dataclasses.replace(self.given, region=self.region)

    @functools.cached_property
    def behaviour(self) -> Behaviour:
        """What the faces of `region` do to the paths."""
        return self._behaviour_at(self.region.faces) if self.has_faces else Behaviour.without_faces(self.dim)

    @functools.cached_property
    def sight(self) -> Sight:
        return Sight(self.equation, self.local)

    @property
    def is_absorbed_in_the_end(self) -> Flag:
        """Whether a limit at t = ∞ is asked for, although a face keeps every path that reaches it."""
        if not self.has_faces or not self.given.stationary or self.local:
            return np.False_
        return (self.behaviour.holds & self.behaviour.reached).any()

    @functools.cached_property
    def hidden_mass(self) -> Flags:
        """The faces on which paths rest, and where `f` or the discount differs from its value just inside."""
        region = self.region
        starts_on_face = namespace(region).abs(region.faces - region.center[None]) <= region.radius[None]
        occupied = self.behaviour.rests | (self.behaviour.holds & starts_on_face)
        return occupied if surely(~occupied).all() else occupied & fetched(hidden_values(self.equation))

    @functools.cached_property
    def rare(self) -> Rare:
        """Particles that show the chances of rare events."""
        return fetched(run_rare(self.equation.bare()))

    @property
    def negligible(self) -> Scalar:
        """The share of the answer by which an event may move it and still be ignored."""
        return np.inf if self.rtol is None else namespace(self.rtol).maximum(self.rtol, _LEAST_RTOL) / 2

    @functools.cached_property
    def neighbourhood(self) -> Vector:
        """For each variable, a distance that is small beside the spread of the paths."""
        return self.given.region.radius if self.given.is_point else neighbourhood(self.given)

    def remembered[Found](self, find: Callable[[Facts], Found]) -> Found:
        """`find(self)`, for a fact that only one basis needs."""
        if find not in self._remembered:
            self._remembered[find] = find(self)
        return self._remembered[find]

    def explodes(self, with_f: bool) -> Flag:
        """Whether paths explode often enough to move the answer. A model whose lattice closes has no explosions."""
        if self.local or self.rtol is None or self.closure is not None:
            return np.False_
        is_possible = self.hazards(with_f).explosion
        if self.given.stationary:
            return is_possible

        def is_likely() -> Flag:
            rare = fetched(run_rare(self.equation.bare()))  # Inside a branch of a traced call it can't be kept.
            return rare.chance(rare.escaped) * _EXPLOSION_WEIGHT > self.negligible

        return when(is_possible, is_likely, is_possible)

    def doubts_of_jumps(self, order: int) -> Doubts:
        """For a basis that takes the rates as they are written, and the moments of the sizes up to this `order`."""
        if self.given.dynamics.jumps is None or self.rtol is None:
            return {}
        equation = self.equation.bare()

        def is_likely() -> Flag:
            rare = fetched(run_rare(equation))
            return rare.chance(fetched(meets_negative_rates(equation, rare))) > self.negligible

        is_possible = fetched(has_negative_rates(equation))
        is_met = is_possible if self.given.stationary else when(is_possible, is_likely, is_possible)
        return doubts_of_marks(equation, order, 2 * self.negligible) | {NEGATIVE_RATE: is_met}

    def hazards(self, with_f: bool) -> Hazards:
        """How the expectation may fail to exist. Without `f`, what is compiled for this serves every observable."""
        if self.local or self.rtol is None:
            return Hazards(np.False_, np.False_, np.False_)
        if with_f not in self._hazards:
            equation = dataclasses.replace(self.equation.bare(), observable=self.given.observable if with_f else None)
            self._hazards[with_f] = fetched(tails.hazards(equation))
        return self._hazards[with_f]

    @functools.cached_property
    def _faces(self) -> tuple[Region, Flag]:
        """A root or a clamp sets a face where it leaves the paths alone and the region's centre is inside it."""
        given = self.given.region
        if not self.has_faces:
            return given, np.True_
        positions, can_idle = self.reading.faces(given)
        inert = self._behaviour_at(positions).inert
        xp, (lower, upper) = namespace(inert, positions, given), positions
        center, slack = given.clipped(given.center), FACE_SLACK * given.radius
        inert = inert & xp.stack([center >= lower - slack, center <= upper + slack]) & (lower < upper)[None]
        return Region(given.center, given.radius, *xp.where(inert, positions, given.faces)), inert.all() & can_idle

    def _behaviour_at(self, positions: Float[AnyArray, "2 dim"]) -> Behaviour:
        leak = _LEAK if self.rtol is None else namespace(self.rtol).minimum(_LEAK, self.rtol / 100)
        return fetched(behaviour(self.given.bare(), positions, leak))
