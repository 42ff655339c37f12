"""The plan and the placement of a box of counts."""

import dataclasses
from typing import NamedTuple

import jax
from jaxtyping import Float

from ..arrays import AnyArray
from ..model.region import Vector
from .plan import Plan
from .states import Layout


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class CountPlan(Plan):
    """Its resolvents are factorised if it is `dense`, and otherwise iterated.

    Attributes:
        starts: how many counts of each species the region holds.
        is_stiff: whether time is crossed in implicit `steps` and `phases`, and not by uniformisation.
        products: about how many uniformisation took for the problem that the plan was made for.
    """

    layout: Layout = Layout((), ())
    starts: tuple[int, ...] = ()
    is_stiff: bool = False
    steps: int = 1
    phases: int = 1
    products: float = dataclasses.field(default=0.0, compare=False)

    @property
    def order(self) -> int:
        return self.layout.size

    def __repr__(self) -> str:
        return f"Plan({self.basis}, {' × '.join(str(size) for size in self.layout.sizes if size > 1) or 1} states)"


class Window(NamedTuple):
    """The placement of a box, along its own axes. On that of a conserved total it follows the starts instead."""

    origin: Vector
    walls: Float[AnyArray, "2 dim"]
    check_walls: Float[AnyArray, "2 dim"]
    scale: Vector  # about how far the counts spread
    rate: Float[AnyArray, ""]  # a typical one of the slow modes
    escapes: Float[AnyArray, ""]  # 1 if paths go to infinity, and so don't come back from the walls
