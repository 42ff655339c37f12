"""What fixes the shapes of a solve."""

import dataclasses
from typing import Any

import jax

from .lattice import Lattice


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Plan:
    """A basis, a lattice and a solver. Take one from `u.plan`, and pass it as `plan=` to solve without a search.

    Attributes:
        basis: `"monomial"`, `"hermite"` or `"legendre"`.
        lattice: the multi-indices; `order` is its order.
        depth: for a `"reach"` lattice that doesn't close, the number of jumps that it follows.
        dense: whether a Legendre operator is formed and factorised, rather than applied on its grid.
        placement: origins, widths and walls, which change no shape. Without it they are derived from the model.
            Inside `jit` a traced array, such as `u.placement`, may take the place of these tuples.
        checked: false skips the coarser solves, as in an optimiser's inner loop with `rtol=None`. The
            error estimate is then infinite.
    """

    basis: str
    lattice: Lattice
    depth: int | None = None
    dense: bool = True
    placement: Any = dataclasses.field(default=None, repr=False)
    checked: bool = True

    @property
    def order(self) -> int:
        return self.lattice.order

    @property
    def closes(self) -> bool:
        """Whether the lattice holds the whole dual process, so that its series is exact everywhere."""
        return self.lattice.truncation == "reach" and self.depth is None

    def __repr__(self) -> str:
        return f"Plan({self.basis}, order {self.order} ({self.lattice.truncation}), {self.lattice.size} states)"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class SteppedPlan(Plan):
    """A Hermite plan of a few hundred states that takes so many implicit `steps`.

    A `projected` one reads the model at quadrature nodes, so that it need only be smooth. Its checks can't see what
    lies between those nodes: `stepped.misread` does.
    """

    steps: int = 7
    projected: bool = False
