"""Exact moments from many small expansions, each placed about one cell of the data.

Over one gap a path stays near its start, while the data may range far wider, as along a heavy tail or an attractor.
One expansion would have to resolve all of that, and the empty space between. Local ones need a far lower order.
"""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, PyTree

from .. import loops
from ..arrays import AnyArray, Flag, namespace, take
from ..bases import basis_of
from ..bases.patch import SteppedPlan
from ..bases.series import Frame
from ..dual.expansion import Expansion
from ..model.sde import SDE
from ..tracing import compiling, inlining
from ..tracing.tracers import in_any_member
from .conditional import Dual, shared
from .laws import Innovation, Shared
from .transitions import Transitions

READ = 256  # transitions that one patch reads at a time
_LEAST_ROWS = 128  # of a patchwork. Most plans have fewer cells, and so share one program.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Patches:
    """A Hermite plan, placed once for each of some cells. A transition in no cell is left to a bundle of paths.

    Attributes:
        layout: the plan, without a placement.
        corners: for each cell, the lower and the upper bounds on a transition's start and then its gap.
        placements: for each cell, the origin and the widths of its patch.
    """

    layout: SteppedPlan
    corners: tuple[tuple[tuple[float, ...], ...], ...]
    placements: tuple[Frame, ...]

    def __repr__(self) -> str:
        count = len(set(self.placements))
        return f"{self.layout} on {count} patch{'es' * (count != 1)}"


class Patchwork(Dual):
    """The law of a `Patches`, with a row for each cell. Rows are padded to few counts, so that few need compiling."""

    corners: Float[Array, "cells 2 dim+1"] = eqx.field(kw_only=True)  # NaN in the padding
    spans: Float[Array, "cells 2"] = eqx.field(kw_only=True)  # the shortest and longest gap, or NaN in an empty cell

    def ranked(self, data: Transitions) -> tuple[Transitions, Int[Array, " size"]]:
        order = jnp.argsort(_cells(self.corners, data))
        return data.at(order), jnp.argsort(order)

    def patch(self, k: Array) -> Dual:
        """The law of cell k alone."""
        gaps = self.gaps.between(*jnp.where(jnp.isnan(self.spans[k]), self.gaps.nodes[0], self.spans[k]))
        return Dual(gaps, self.center, self.radius, self.pins, self.plan, take(self.placement, k))

    def solve(self, sde: SDE) -> Shared:
        # Only the patches that hold a transition are solved, one after the other.
        one, size = inlining.jit(lambda k: self.patch(k).solve(sde).rest), len(self.corners)
        blank = jax.tree.map(lambda a: jnp.zeros((size, *a.shape), a.dtype), jax.eval_shape(one, jnp.int32(0)))
        # All members of a `vmap` take the same patches, so that the loop is not batched.
        held = loops.map(in_any_member, ~jnp.isnan(self.spans[:, 0]))
        patches = jnp.flatnonzero(held, size=size).astype(jnp.int32)

        def fill(i: Array, found: Expansion) -> Expansion:
            return jax.tree.map(lambda stack, new: stack.at[patches[i]].set(new), found, one(patches[i]))

        return shared(loops.fori_loop(0, held.sum(), fill, blank))

    def innovation(self, sde: SDE, solved: Shared, data: Transitions) -> Innovation:
        return self._each(Dual.innovation, sde, solved, data)

    def error(self, sde: SDE, solved: Shared, data: Transitions) -> tuple[Array, Innovation]:
        covariance, errors = self._each(Dual.error, sde, solved, data)
        served = _cells(self.corners, data) < len(self.corners) - 1
        return covariance, jax.tree.map(lambda e: jnp.where(jnp.broadcast_to(served, e.shape), e, jnp.inf), errors)

    def at_nodes(self, flag: Flag) -> Dual:
        """Itself: a patch's interpolation is part of its plan, since its cell bounds the gaps."""
        return self

    def block(self, dim: int, free: int) -> int:
        return min(super().block(dim, free), READ)

    def _each(self, method: Callable[..., PyTree], sde: SDE, solved: Shared, data: Transitions) -> PyTree:
        """`method` of each transition's own patch. A patch reads the whole block, and ranked blocks hold few."""
        cell = _cells(self.corners, data)
        read = inlining.jit(lambda k: method(self.patch(k), sde, take(solved, k), data))

        def pick(state: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
            """Keep what patch k reads for its own transitions, and go on to the next patch that has any."""
            k, found = state
            own = lambda new, old: jnp.where(jnp.broadcast_to(cell == k, new.shape), new, old)
            return jnp.min(jnp.where(cell > k, cell, last)), jax.tree.map(own, read(k), found)

        last = len(self.corners) - 1
        blank = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), jax.eval_shape(read, cell[0]))
        return loops.while_loop(lambda state: state[0] < last, pick, (cell.min(), blank))[1]


def coordinates(data: Transitions) -> Float[AnyArray, "dim+1 n"]:
    """What cells are bounded in: the start, and then the gap."""
    return namespace(data).concatenate([data.start, data.gap[None]])


def patchwork(law: Dual, plan: Patches, data: Transitions) -> Patchwork:
    """The law with this plan, each patch to be solved for the gaps that these data have in its cell."""
    size, dtype = max(_LEAST_ROWS, 1 << len(plan.corners).bit_length()), law.center.dtype
    padding = [(0, size - len(plan.corners)), (0, 0), (0, 0)]
    corners = np.pad(np.asarray(plan.corners, dtype), padding, constant_values=np.nan)
    frames = [basis_of(plan.layout).thawed(frame) for frame in plan.placements]
    placements = jax.tree.map(lambda *rows: np.pad(np.stack(rows), padding[:2], "edge"), *frames)
    placements, corners = jax.device_put((placements, corners))
    return Patchwork(
        law.gaps,
        law.center,
        law.radius,
        law.pins,
        plan.layout,
        placements,
        corners=corners,
        spans=_spans(corners, data),
    )


def _cells(corners: Array, data: Transitions) -> Array:
    """Each transition's cell. For one that has none, the last row of the padding."""
    x = coordinates(data)

    def claim(k: Array, found: Array) -> Array:
        return jnp.where(((x >= corners[k, 0, :, None]) & (x < corners[k, 1, :, None])).all(0), k, found)

    count = jnp.sum(~jnp.isnan(corners[:, 0, 0]), dtype=jnp.int32)
    return loops.fori_loop(jnp.int32(0), count, claim, jnp.full(len(data.gap), len(corners) - 1, jnp.int32))


@compiling.jit
def _spans(corners: Array, data: Transitions) -> Float[Array, "cells 2"]:
    """`Patchwork.spans`."""
    size = len(corners)
    cell = _cells(corners, data)  # An entry that is not valid is a copy of one that is.
    spans = jnp.stack([jax.ops.segment_min(data.gap, cell, size), jax.ops.segment_max(data.gap, cell, size)], 1)
    return jnp.where(jnp.isfinite(spans), spans, jnp.nan).at[-1].set(jnp.nan)
