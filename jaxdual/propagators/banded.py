"""Solves with s − G, for a chain whose jumps move its states' numbers by fixed offsets.

The elimination of Grassmann, Taksar and Heyman never subtracts. So it is accurate for any s, however small, and
whatever classes of states the chain has.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .. import loops

Rows = Float[Array, "rows states"]
Blocks = Float[Array, "blocks size size"]

_SMALLEST_BLOCK = 16  # states. Smaller ones would spend their time on the loop.


def block_size(offsets: tuple[int, ...]) -> int:
    """Blocks of so many states touch only their neighbours."""
    return max(_SMALLEST_BLOCK, *map(abs, offsets))


class Banded(NamedTuple):
    """The block LU factors."""

    inverse: Blocks  # of each block, once the earlier ones are eliminated
    back: Blocks  # the rates to the block before
    onward: Blocks  # the inverse times the rates to the next block

    @staticmethod
    def of(rates: Float[Array, "jumps states"], offsets: tuple[int, ...], loss: Float[Array, " states"]) -> Banded:
        """`loss` is s plus any rate of discount."""
        size = block_size(offsets)
        spare = -len(loss) % size
        by_block = jnp.pad(rates, ((0, 0), (0, spare))).reshape(len(rates), -1, size).swapaxes(0, 1)
        losses = jnp.pad(loss, (0, spare), constant_values=1).reshape(-1, size)
        rows, columns = np.arange(size)[None], np.add.outer(offsets, np.arange(size, 2 * size))

        def eliminate(before: tuple[Array, Array], own: tuple[Array, Array]) -> tuple[tuple[Array, Array], Banded]:
            """The carry holds where paths go from the last block: to each state of this one, and for good."""
            back, within, ahead = jnp.split(jnp.zeros((size, 3 * size), loss.dtype).at[rows, columns].add(own[0]), 3, 1)
            lost = own[1] + back @ before[1]
            inverse = _inverse(within + back @ before[0], lost + ahead.sum(1))
            return (onward := inverse @ ahead, inverse @ lost), Banded(inverse, back, onward)

        first = jnp.zeros((size, size), loss.dtype), jnp.zeros(size, loss.dtype)
        return loops.scan(eliminate, first, (by_block, losses))[1]

    def solve(self, b: Rows) -> Rows:
        """(s − G)⁻¹ b."""
        down = lambda last, b, own: ((b + last @ own.back.T) @ own.inverse.T,) * 2
        up = lambda following, y, own: (y + following @ own.onward.T,) * 2
        return self._swept(down, up, b)

    def solve_transposed(self, b: Rows) -> Rows:
        """(s − G)⁻ᵀ b."""
        down = lambda flow, b, own: ((b + flow) @ own.onward, b + flow)
        up = lambda flow, y, own: ((found := (y + flow) @ own.inverse) @ own.back, found)
        return self._swept(down, up, b)

    def _swept(self, down: Sweep, up: Sweep, b: Rows) -> Rows:
        count, size, _ = self.inverse.shape
        found = jnp.pad(b, ((0, 0), (0, count * size - b.shape[1]))).reshape(len(b), count, size).swapaxes(0, 1)
        for step, reverse in ((down, False), (up, True)):
            sweep = lambda handed, own, step=step: step(handed, *own)
            found = loops.scan(sweep, jnp.zeros_like(found[0]), (found, self), reverse=reverse)[1]
        return found.swapaxes(0, 1).reshape(len(b), -1)[:, : b.shape[1]]


# From what the last block handed on, to the same and a result.
Sweep = Callable[[Array, Array, Banded], tuple[Array, ...]]


def _inverse(rates: Float[Array, "size size"], leaving: Float[Array, " size"]) -> Float[Array, "size size"]:
    """The mean time spent in each state from each, before the block is left. The diagonal of `rates` is not read."""
    size = len(leaving)
    numbers = np.arange(2 * size + 1, dtype=np.int32)

    def eliminate(k: Array, table: Array) -> Array:
        is_ahead = numbers > k
        row = jnp.where(is_ahead, table[k], 0) / jnp.where(is_ahead & (numbers <= size), table[k], 0).sum()
        return jnp.where((numbers[:size] == k)[:, None], row[None], table + table[:, k, None] * row[None])

    table = jnp.concatenate([rates, leaving[:, None], jnp.eye(size, dtype=rates.dtype)], 1)
    return loops.fori_loop(np.int32(0), np.int32(size), eliminate, table)[:, size + 1 :]
