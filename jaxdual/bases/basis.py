"""What a basis provides. Nothing outside this folder needs to know which basis it is dealing with."""

import abc
import dataclasses
import enum
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from ..analysis import tails
from ..analysis.doubts import EXPLOSION, FAST_GROWTH, HEAVY_TAILS, Doubts
from ..analysis.faces import Behaviour
from ..analysis.facts import Facts
from ..analysis.lattice import Lattice
from ..analysis.reading import Reading
from ..analysis.thresholds import Cuts
from ..arguments import as_real
from ..arrays import AnyArray, Flag, Scalar
from ..model.box import Box
from ..model.equation import BackwardEquation
from ..model.region import Points, Region, Vector
from ..propagators.varying import Clock
from .plan import Placement, Plan, Wishes
from .series import Frame, Series

MAX_NUMBERS = 100_000_000  # states × outputs × times, which is 800 MB


class Setup[Own: Placement](NamedTuple):
    """What a basis is given to solve."""

    equation: BackwardEquation
    placement: Own
    cuts: Cuts
    behaviour: Behaviour  # of the faces, if the basis `reflects`
    centred: Callable[[], Reading] | None  # the polynomials about the region's centre, unless they must be read anew
    rtol: Scalar
    allowance: Scalar  # the most work that adaptive steps may do; see `jaxdual.budget`

    @property
    def clock(self) -> Clock:
        equation = self.equation
        longest = tails.longest_step(equation.bare()) if equation.varies else 1.0
        return Clock(equation.t0, equation.times, self.cuts.times, longest)


class Expansions(NamedTuple):
    """The solution, the coarser ones that check it, and `f`. Outputs run over the times, then over the observable."""

    main: Series
    checks: Series  # with a first axis over the checks
    initial: Series
    work: Scalar = 0.0  # of the adaptive steps, which `Basis.work` can't foresee


class Score(NamedTuple):
    """By what factor a solve missed its tolerance, in the values or in their derivatives."""

    first_check: float
    last_check: float
    hopeless: bool = False  # whether it had not one digit right
    series: Series | None = None  # what it gave, for a basis that learns from that

    @property
    def miss(self) -> float:
        return max(self.first_check, self.last_check)

    @property
    def passes(self) -> bool:
        return self.miss <= 1


Candidates = Generator[Plan, Score]  # See `jaxdual.search`.


class Turn(enum.IntEnum):
    """When a basis is tried, among those that can serve a problem."""

    FIRST = enum.auto()
    SOON = enum.auto()
    EARLY = enum.auto()
    LATE = enum.auto()
    LAST = enum.auto()
    ON_REQUEST = enum.auto()  # only if the caller's wishes leave no other


@dataclasses.dataclass(frozen=True)
class Basis[Own: Placement](abc.ABC):
    """A family of polynomials in one coordinate for each axis, and all that is particular to solving with it."""

    name: ClassVar[str]
    truncations: ClassVar[tuple[str, ...]]  # the shapes of lattice that it can have
    placement_type: ClassVar[type]
    reflects: ClassVar[bool] = False  # whether it can follow a face that acts on the paths
    checks_steps: ClassVar[bool] = False  # whether its checks show all the error of its steps in time
    extrapolates: ClassVar[bool] = True  # whether its checks show the error outside the region too
    takes_any_boundary: ClassVar[bool] = False  # whether it follows absorbing faces and periodic axes, and any task
    takes_jumps: ClassVar[bool] = False  # whether it follows some kind of jumps, which its `obstacle` tells
    has_rivals: ClassVar[bool] = True  # whether the other bases can solve the same equation, if this one misses
    is_discrete: ClassVar[bool] = False  # whether a solution is a table, which has no slopes
    is_smooth: ClassVar[bool] = True  # whether a finite difference of a series may straddle any point

    # The functions.

    @abc.abstractmethod
    def recurrence(self, order: int) -> tuple[Float[np.ndarray, " order"], Float[np.ndarray, " order"]]:
        """a and b of pₙ₊₁ = aₙ z pₙ − bₙ pₙ₋₁, with p₀ = 1."""

    @abc.abstractmethod
    def to_monomials(self, series: Series, center: Vector) -> Float[Array, "outputs states"]:
        """The coefficients of the powers of x − center."""

    def coefficients(self, series: Series, center: Vector) -> Float[Array, "outputs states"]:
        """Those that the caller is shown."""
        return series.coefficients

    def ripple(self, series: Series, region: Region) -> Vector | None:
        """A quarter of the length over which a series' error changes sign, near the region.

        A solution and its check can cross by chance, so they are compared over at least this distance.
        """
        return None

    def probes(self, series: Series, region: Region, widened: bool) -> Points | None:
        """The points at which a series is judged, if the basis has its own; see `Expansion.probes`."""
        return None

    def highest_derivative(self, plan: Plan) -> float:
        """The highest derivative in the starting point that the series holds."""
        return math.inf

    # Choosing a plan.

    @abc.abstractmethod
    def obstacle(self, facts: Facts) -> str | None:
        """Why the basis can't serve, as far as the model's structure shows."""

    def unfit(self, facts: Facts) -> str | None:
        """Why the basis can't serve: for the kind of question, or for its own `obstacle`."""
        if facts.given.dynamics.jumps is not None and not self.takes_jumps:
            return f"the {self.name} basis follows no jumps"
        is_plain = facts.given.task is None and facts.given.dynamics.boundary.only_reflects
        if is_plain or self.takes_any_boundary:
            return self.obstacle(facts)
        return "absorbing faces, periodic axes, exits and whole laws need a mesh"

    def grants(self, wishes: Wishes) -> bool:
        """Whether the wishes leave this basis open. A `width` or a "reach" lattice singles one out."""
        return wishes.width is None and wishes.truncation != "reach"

    @abc.abstractmethod
    def turn(self, facts: Facts, wishes: Wishes) -> Turn: ...

    @abc.abstractmethod
    def ladder(self, facts: Facts, wishes: Wishes) -> Iterator[Plan]:
        """Plans of rising order and cost."""

    def candidates(self, facts: Facts, ladder: Iterable[Plan], is_last: bool) -> Candidates:
        """What a search tries of a ladder. Unless the basis `is_last`, another is tried once this one gives up."""
        before = np.inf
        for plan in ladder:
            miss = (yield plan).miss
            if not miss < before:
                return
            before = miss

    def with_slopes(self, plan: Plan) -> Plan:
        """The plan for a series whose derivatives in the starting point are wanted."""
        return plan

    def work(self, facts: Facts, plan: Plan) -> float:
        """That of one solve, besides compiling and adaptive steps. See `jaxdual.budget` for the unit."""
        return 0.0

    def weakness(self, facts: Facts) -> str:
        """What in this problem most likely keeps the basis from converging."""
        if facts.reading.interpreters.observable.rough:
            return "`f` has a kink or a jump, and there is too little noise across it to smooth it in this time"
        if facts.reading.not_smooth:
            return f"{facts.reading.not_smooth}, and polynomials converge slowly there"
        return "the expectation changes too finely with the start, as it does after a long time with little noise"

    def needs_tuning(self, facts: Facts) -> bool:
        """Whether a call that can try nothing out does better with the next basis."""
        return False

    # Placing it.

    @abc.abstractmethod
    def default_placement(self, facts: Facts) -> Own: ...

    def place(self, facts: Facts, plan: Plan) -> Own:
        """The plan's own placement, or else the default one."""
        return self.default_placement(facts) if plan.placement is None else self.thawed(plan.placement)

    def thawed(self, placement: Placement) -> Own:
        """A plan's placement with arrays of the working precision."""
        return type(self).placement_type(*as_real(placement, "plan", finite=False))

    def reusable(self, placement: Own) -> Own | None:
        """What of a solve's placement goes into the plan for similar problems."""
        return placement

    def is_outgrown(self, facts: Facts, plan: Plan) -> Flag:
        """Whether these paths go beyond a placement that was made for another problem."""
        return np.False_

    def adapted(self, facts: Facts, plan: Plan) -> Plan:
        """A plan that was made for another problem, placed anew if it `is_outgrown`."""
        return plan

    def box(self, placement: Own) -> Box | None:
        """The box within which the model is read at nodes, if the basis has walls."""
        return None

    def core(self, placement: Own) -> Frame | None:
        """The centre and half-axes of the part that the basis resolves best, if it fades away from there."""
        return None

    # Solving, and judging the solution.

    @abc.abstractmethod
    def expand(self, plan: Plan, setup: Setup[Own]) -> Expansions:
        """Project `f`, and propagate it with the basis's operator: once in full, and once for each check."""

    def layout(self, plan: Plan, main: Series) -> Plan:
        """The plan that a solve has carried out, without its placement."""
        return Plan(plan.basis, main.lattice, plan.depth, plan.dense)

    def is_heavy(self, plan: Plan) -> bool:
        """Whether one solve is large enough to keep all of a CPU's cores busy."""
        return False

    def hazards(self, facts: Facts) -> Doubts:
        """What would keep the expectation from existing."""
        found = facts.hazards(with_f=True)
        return {EXPLOSION: facts.explodes(with_f=True), HEAVY_TAILS: found.heavy_tails, FAST_GROWTH: found.fast_growth}

    def limitations(self, facts: Facts) -> Doubts:
        """What would make every solve in this basis wrong, but not in all the others."""
        return {}

    @abc.abstractmethod
    def doubts(self, facts: Facts, plan: Plan, placement: Own) -> Doubts:
        """What would make this solve wrong although its checks agree."""

    def doubts_of_f(self, facts: Facts, placement: Own, initial: Series) -> Doubts:
        """The same, for what only the projection of `f` can show."""
        return {}

    @abc.abstractmethod
    def f_scale(self, facts: Facts, plan: Plan) -> Float[AnyArray, " outputs"] | None:
        """A cap on the scale of `f` that sets the default `atol`, or None if only rounding makes an error."""

    def gap_on_region(self, main: Series, checks: Series) -> Float[Array, " outputs"] | None:
        """A bound on the distance from the checks over the whole region, where probes can't cover it."""
        return None


def check_size(equation: BackwardEquation, lattice: Lattice, at_one_time: int | None = None) -> None:
    """Refuse a solve whose result would not fit in memory. Its outputs `at_one_time` are by default those of `f`."""
    outputs = (at_one_time or equation.outputs) * len(equation.times)
    if outputs * lattice.size > MAX_NUMBERS:
        raise ValueError(
            f"{outputs:,} outputs and times on {lattice.size:,} states are too large for memory "
            f"(limit {MAX_NUMBERS:,} coefficients). Ask for fewer at once."
        )


def only_constant(
    coefficients: Float[Array, "times outputs states"], late: Bool[AnyArray, " times"]
) -> Float[Array, "times outputs states"]:
    """Only the constant term at the `late` times. The checks keep the rest, and so show whether it has died out."""
    varying = np.arange(coefficients.shape[-1]) > 0
    return jnp.where(late[:, None, None] & varying[None, None], 0, coefficients)
