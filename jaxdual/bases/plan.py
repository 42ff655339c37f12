"""What fixes the shapes of a solve, and what a caller may ask of it."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, Protocol, Self

import jax
import numpy as np
from jaxtyping import Float

from ..analysis.lattice import Lattice
from ..arrays import AnyArray


class Placement(Protocol):
    """Where a basis sits. Each basis has a named tuple of its own, with one entry for each axis in every field."""

    @property
    def scale(self) -> Float[AnyArray, " dim"]:
        """The length over which the basis functions change."""

    def __iter__(self) -> Iterator[Float[AnyArray, " dim"]]: ...


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Plan:
    """A basis, a lattice and a solver. Take one from `u.plan`, and pass it as `plan=` to solve without a search.

    Attributes:
        basis: `"monomial"`, `"hermite"`, `"legendre"`, `"affine"`, `"fourier"`, `"moving"`, `"moving grid"`,
            `"mesh"` or `"counts"`.
        lattice: the multi-indices; `order` is its order.
        depth: for a `"reach"` lattice that doesn't close, the number of jumps that it follows. For the moving
            bases, the degree of the result in the starting point.
        dense: whether a Legendre operator is formed and factorised, rather than applied on its grid.
        placement: origins, widths and walls, which change no shape. Without it they are derived from the model.
            Its fields are tuples. Inside `jit` traced arrays, as in `u.placement`, may take their place.
        checked: false skips the coarser solves, as in an optimiser's inner loop with `rtol=None`. The
            error estimate is then infinite.
    """

    basis: str
    lattice: Lattice
    depth: int | None = None
    dense: bool = True
    placement: Placement | None = dataclasses.field(default=None, repr=False)
    checked: bool = True

    @property
    def order(self) -> int:
        return self.lattice.order

    @property
    def closes(self) -> bool:
        """Whether the lattice holds the whole dual process, so that its series is exact everywhere."""
        return self.lattice.truncation == "reach" and self.depth is None

    def placed(self, placement: Placement | None) -> Self:
        """The same plan with this placement."""
        return dataclasses.replace(self, placement=placement)

    def __repr__(self) -> str:
        return f"Plan({self.basis}, order {self.order} ({self.lattice.truncation}), {self.lattice.size} states)"


def frozen[Own: Placement](placement: Own) -> Own:
    """A known placement with tuples for its arrays, so that a plan which holds it can be hashed and compared."""

    def nested(field: np.ndarray) -> object:
        return tuple(map(nested, field)) if field.ndim > 1 else tuple(field.tolist()) if field.ndim else field.item()

    return type(placement)(*(nested(np.asarray(field)) for field in placement))


class Wishes(NamedTuple):
    """What the caller has fixed of a plan."""

    basis: str | None = None
    order: int | None = None
    truncation: str | None = None
    width: Float[AnyArray, " dim"] | None = None
