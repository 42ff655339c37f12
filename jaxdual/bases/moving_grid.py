"""A grid that moves with the paths: the basis for one start, where the law is far from normal and the noise is weak.

A cloud that wraps round a limit cycle or splits between two wells makes the moving lattice diverge, and is too thin for
a fixed box. The grid has the lattice's frame, charts and result, and `masses.py` holds the law on it.
"""

import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from ..analysis.facts import Facts
from ..analysis.lattice import Lattice
from ..arrays import AnyArray, fetched, namespace, real_dtype, surely
from ..model.equation import BackwardEquation
from ..tracing import compiling
from .basis import Candidates, Expansions, Setup, Turn
from .chart import Chart, floor_of
from .moving import STRAY_DISTANCES, Moving, has_logarithm
from .plan import Plan, Wishes
lazy from .in_frame import expand_in_frame
lazy from .masses import FEWEST_NODES, Masses

_ORDERS = {1: (60, 120), 2: (52, 76, 96), 3: (28, 38)}  # intervals on each axis
_TIGHT = 5e-4  # Below this `rtol`, the lowest order in two dimensions seldom passes, and compiling it is wasted.
_FADED = 0.4  # Halfway to the floor, proportional noise has a quarter of its variance, and a square root has half.
_MOST_NODES = 200_000
_MOST_HOPEFUL_MISS = 300  # The next order gains a factor of about 30.


@dataclasses.dataclass(frozen=True)
class MovingGrid(Moving):
    """Its order is the number of intervals on each axis."""

    name = "moving grid"
    takes_jumps = False
    truncations = ("axis",)
    orders = _ORDERS
    # Strays that are nearer than the rim are carried like any other paths.
    seen_by_checks = np.where(STRAY_DISTANCES < 16, np.inf, 0)

    def grants(self, wishes: Wishes) -> bool:
        return wishes.width is None and wishes.truncation is None

    def turn(self, facts: Facts, wishes: Wishes) -> Turn:
        """In 3 dimensions, or for a region, it takes more work than a search has."""
        return super().turn(facts, wishes) if facts.given.is_point and facts.dim <= 2 else Turn.ON_REQUEST

    def needs_tuning(self, facts: Facts) -> bool:
        """It costs too much to be taken untried."""
        return True

    def ladder(self, facts: Facts, wishes: Wishes) -> Iterator[Plan]:
        is_tight = facts.dim == 2 and facts.rtol is not None and bool(surely(facts.rtol < _TIGHT))
        for order in _ORDERS[facts.dim][is_tight:] if wishes.order is None else [wishes.order]:
            lattice = Lattice(facts.dim, order, "axis")
            if order + 1 < FEWEST_NODES or lattice.size > _MOST_NODES:
                raise ValueError(
                    f"A moving grid needs an `order` from {FEWEST_NODES - 1} up to {_MOST_NODES:,} nodes, got {order}."
                )
            yield self.with_depth(facts, lattice)

    def candidates(self, facts: Facts, ladder: Iterable[Plan], is_last: bool) -> Candidates:
        before = np.inf if is_last else _MOST_HOPEFUL_MISS
        for plan in ladder:
            if not (miss := (yield plan).miss) < before:
                return
            before = miss

    def default_placement(self, facts: Facts) -> Chart:
        """A variable whose noise fades toward its floor is taken in logarithms, which keeps the nodes above it."""
        is_logged = has_logarithm(facts) & fetched(_noise_fades(facts.equation.bare()))
        return Chart(facts.region.radius, is_logged.astype(real_dtype()))

    def work(self, facts: Facts, plan: Plan) -> float:
        return 0.0

    def weakness(self, facts: Facts) -> str:
        return "the law of the paths has finer structure, or longer tails, than a grid can follow in this time"

    def expand(self, plan: Plan, setup: Setup[Chart]) -> Expansions:
        return expand_in_frame(self, plan, setup, Masses.on_grid(plan.lattice.dim, plan.order))

    def nodes_on_an_axis(self, plan: Plan) -> int:
        """Half of them lie where the paths mostly are."""
        return plan.order // 2

    def deviation(self, values: Float[AnyArray, "gains group outputs"]) -> Float[AnyArray, " outputs"]:
        """The frame widens to hold tails and second peaks, as the spread of slightly louder particles does."""
        return namespace(values).nanstd(values[1], 0)


@compiling.jit
def _noise_fades(equation: BackwardEquation) -> Bool[Array, " dim"]:
    """Whether each variable's variance falls toward its floor faster than that of square-root noise."""
    center, dim = equation.region.center, equation.dim
    moves = np.eye(dim + 1, dim, dtype=center.dtype) * (floor_of(equation.region) - center)[None] / 2
    _, variances = equation.dynamics.marginals(equation.t0, center[None] + moves)
    return variances[:-1].diagonal() < _FADED * variances[-1]
