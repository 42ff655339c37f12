"""Solves with s − G, for the generator G of a chain whose states lie in blocks that touch only their neighbours.

A rate of escape that is 1e-20 of the fastest rate is lost if it is found as a difference of the others. So the
elimination follows Grassmann, Taksar and Heyman: it carries what each state loses for good beside the matrix, and the
sums of a block's rows come from that, with no subtraction. Rare escapes then keep their relative accuracy.

A block sees a neighbour only through a few of its *traces*, such as the values and slopes along their common edge. So
little work is done besides factorising each block.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, PyTree

from .. import linalg, loops

Rows = Float[Array, "rows size"]  # several vectors on one block
Stacked = Float[Array, "blocks rows size"]
Thin = Float[Array, "size traces"]
Reading = Float[Array, "layers few"]  # A block is a few layers of states. Each column combines them into one.

_LARGE_BLOCK = 64  # states. A loop copies each block that it reads, so repeated sweeps over large ones are written out.


class BlockRow(NamedTuple):
    """One row of blocks of s − G. Its lower block is `lower` times the transpose of the last block's `top`."""

    lower: Thin
    diagonal: Float[Array, "size size"]
    upper: Thin  # likewise with the next block's `bottom`
    bottom: Reading  # The columns give the traces of this block that the one before it sees,
    top: Reading  # and those that the next one sees.
    next_constant: Float[Array, " traces"]  # the next block's traces of the function 1
    loss: Float[Array, " size"]  # the sum of each row, which is s plus any rate of discount
    moves: Bool[Array, " size"]  # false for a state that is never left


class _Deflated(NamedTuple):
    """The factors of a block that may be all but singular, with a constant as its null vector.

    The unknowns are the pivot's value and the others' differences from it. The pivot's column then holds the sums of
    the rows, which are known exactly.
    """

    factored: linalg.Factored
    scale: Float[Array, " size"]  # of each row
    follows: Bool[Array, " size"]  # whether an unknown is such a difference
    is_pivot: Bool[Array, " size"]

    @staticmethod
    def of(block: Float[Array, "size size"], row_sums: Array, moves: Array, pivot: int) -> _Deflated:
        is_pivot = jnp.arange(len(block)) == pivot
        sums = row_sums - jnp.where((moves | is_pivot)[None], 0, block).sum(1)
        changed = jnp.where(is_pivot[None], sums[:, None], block)
        scale = jax.lax.stop_gradient(1 / jnp.abs(changed).max(1)).astype(block.dtype)
        return _Deflated(linalg.factored(changed * scale[:, None]), scale, moves & ~is_pivot, is_pivot)

    def solve(self, b: Rows) -> Rows:
        found = self.factored.solve((b * self.scale[None]).T).T
        return found + jnp.where(self.follows[None], found[:, jnp.argmax(self.is_pivot), None], 0)

    def solve_transposed(self, b: Rows) -> Rows:
        gathered = jnp.where(self.is_pivot[None], jnp.where(self.follows[None], b, 0).sum(1, keepdims=True), 0)
        return self.factored.solve((b + gathered).T, is_transposed=True).T * self.scale[None]


class _Inverted(NamedTuple):
    """The same block's inverse, which costs more to form and less to apply."""

    transposed: Float[Array, "size size"]

    def solve(self, b: Rows) -> Rows:
        return b @ self.transposed

    def solve_transposed(self, b: Rows) -> Rows:
        return b @ self.transposed.T


class _Eliminated(NamedTuple):
    """One block, once the earlier ones are eliminated."""

    inverse: _Deflated | _Inverted
    lower: Thin
    onward: Thin  # the inverse times `upper`
    bottom: Reading
    top: Reading


class Factors(NamedTuple):
    """The block LU factors: stacked along a first axis, or as a list."""

    blocks: _Eliminated | list[_Eliminated]

    def solve(self, b: Stacked) -> Stacked:
        """(s − G)⁻¹ b."""

        def down(traces: Array, b: Rows, own: _Eliminated) -> tuple[Array, Rows]:
            return _traces(found := own.inverse.solve(b - traces @ own.lower.T), own.top), found

        def up(traces: Array, y: Rows, own: _Eliminated) -> tuple[Array, Rows]:
            return _traces(found := y - traces @ own.onward.T, own.bottom), found

        return self._sweep(up, self._sweep(down, b), reverse=True)

    def solve_transposed(self, b: Stacked) -> Stacked:
        """(s − G)⁻ᵀ b."""

        def down(flows: Array, b: Rows, own: _Eliminated) -> tuple[Array, Rows]:
            return (found := b - _traces(flows, own.bottom.T)) @ own.onward, found

        def up(flows: Array, y: Rows, own: _Eliminated) -> tuple[Array, Rows]:
            return (found := own.inverse.solve_transposed(y - _traces(flows, own.top.T))) @ own.lower, found

        return self._sweep(up, self._sweep(down, b), reverse=True)

    def _sweep(self, step: Callable[..., tuple[Array, Rows]], b: Stacked, reverse: bool = False) -> Stacked:
        """`step` takes what the last block handed on, its part of `b` and its factors."""
        if not isinstance(self.blocks, list):
            first = jnp.zeros((b.shape[1], self.blocks.lower.shape[-1]), b.dtype)
            return loops.scan(lambda last, own: step(last, *own), first, (b, self.blocks), reverse=reverse)[1]
        handed, found = jnp.zeros((b.shape[1], self.blocks[0].lower.shape[-1]), b.dtype), list(b)
        for number in range(len(found))[:: -1 if reverse else 1]:
            handed, found[number] = step(handed, found[number], self.blocks[number])
        return jnp.stack(found)


def _traces(vectors: Rows, reading: Reading) -> Float[Array, "rows traces"]:
    layers = vectors.reshape(len(vectors), len(reading), -1)
    return jnp.einsum("rlx,lt->rtx", layers, reading).reshape(len(vectors), -1)


def factorise(row_at: Callable[[Array], BlockRow], count: int, pivot: int, is_reused: bool) -> Factors:
    """The factors of the matrix with these `count` rows of blocks. The `pivot` is a central state of a block."""
    shapes = jax.eval_shape(row_at, np.int32(0))
    size, traces = shapes.lower.shape

    def eliminate(returns: Float[Array, "1+traces traces"], number: Array) -> tuple[Array, PyTree]:
        """The carry holds what the last block's top traces gain from its loss, and from each of this block's."""
        row = row_at(number)
        coupled = row.lower @ returns.T
        block, loss = row.diagonal - _traces(coupled[:, 1:], row.bottom.T), row.loss - coupled[:, 0]
        inverse: _Deflated | _Inverted = _Deflated.of(block, loss - row.upper @ row.next_constant, row.moves, pivot)
        if is_reused or size <= _LARGE_BLOCK:
            inverse = _Inverted(inverse.solve(jnp.eye(size, dtype=block.dtype)))
        solved = inverse.solve(jnp.concatenate([loss[None], row.upper.T]))
        return _traces(solved, row.top), _Eliminated(inverse, row.lower, solved[1:].T, row.bottom, row.top)

    first = jnp.zeros((1 + traces, traces), shapes.lower.dtype)
    blocks = loops.scan(eliminate, first, jnp.arange(count, dtype=np.int32))[1]
    if is_reused and size > _LARGE_BLOCK:
        listed = [jax.tree.map(lambda part, number=number: part[number], blocks) for number in range(count)]
        return Factors(jax.lax.optimization_barrier(listed))  # XLA would cut them out anew for each sweep.
    return Factors(blocks)
