"""The one filter loop. A `Filter` says what a law is, how to predict it, and how a row updates it."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from .. import loops
from ..arrays import AnyArray, take
from ..data.record import BLOCK, Record, Row
from .space import StateSpace

_LANE_MEMORIES, _SHORTEST_LANE = 4, 64  # A lane is so many times as long as its early rows, and has so many at least.
_FEWEST_LANES, _LANES = 4, 32  # that are worth it; and how many of a very long record are taken at once
_MOST_KEPT = 2**23  # numbers that a gradient keeps of the whole pass. Beyond that it computes each block twice.


class Step[Law](NamedTuple):
    """What one row does to the law of the state."""

    predicted: Law  # given the earlier rows
    updated: Law  # given this one too
    evidence: Float[Array, ""]  # the log density of the row given the earlier ones; 0 if it is conditioned on


class Points(NamedTuple):
    """A law as weighted states. The weights sum to 1, and some may be negative."""

    weights: Float[Array, " points"]
    states: Float[Array, "points dim"]

    def average(self, values: Float[Array, "points n"]) -> Float[Array, " n"]:
        return jnp.sum(self.weights[:, None] * values, 0)

    @property
    def mean(self) -> Float[Array, " dim"]:
        return self.average(self.states)


class Tilt(NamedTuple):
    """The infinitesimal factor 1 + linear·d + dᵀ quadratic d, where d is the state less its filtered mean.

    The derivatives of the log-likelihood by the tilt of a row are the moments of d given all rows: the smoother.
    """

    linear: Float[AnyArray, "*rows dim"]
    quadratic: Float[AnyArray, "*rows dim dim"]

    def factors(self, points: Points) -> Float[Array, " points"]:
        offsets = points.states - jax.lax.stop_gradient(points.mean)[None]
        products = offsets[:, :, None] * offsets[:, None]
        return 1 + jnp.sum(self.linear[None] * offsets, 1) + jnp.sum(self.quadratic[None] * products, (1, 2))


class Filter[Law](eqx.Module):
    """One way to carry the law of the state from row to row."""

    is_light: ClassVar[bool] = False  # whether a gradient is quicker to take each row again than to store its parts

    space: StateSpace

    @abc.abstractmethod
    def blank(self) -> Law:
        """Any law of the right shape, to stand before the first row."""

    def prepare(self, row: Row) -> Any:
        """The part of a row's work that doesn't depend on the law, and so is done for many rows at once."""
        return row

    @abc.abstractmethod
    def advance(self, law: Law, prepared: Any) -> Step[Law]: ...

    @abc.abstractmethod
    def points(self, law: Law) -> Points: ...

    @abc.abstractmethod
    def tilted(self, law: Law, tilt: Tilt) -> tuple[Law, Float[Array, ""]]:
        """The law times the tilt, and the logarithm of its new mass, both to first order."""

    def vagueness(self, law: Law) -> Float[Array, " dim"]:
        """Positive for each component whose variance is infinite."""
        return jnp.zeros_like(self.points(law).mean)

    @property
    def memory(self) -> int:
        """After so many rows the law no longer depends on where it started. It is 0 if that is not known."""
        return 0

    @property
    def numbers_per_row(self) -> int:
        """About how many a gradient keeps."""
        return 16 * sum(part.size for part in jax.tree.leaves(jax.eval_shape(self.blank)))


Watch = Callable[[Filter, Step, Row], PyTree]


def run(
    filter: Filter, record: Record, watch: Watch | None = None, tilts: Tilt | None = None
) -> tuple[Float[Array, " size"], PyTree]:
    """The evidence of each row, and what `watch` makes of each.

    A filter with a short memory takes a long record as several *lanes* side by side, each of which starts that many
    rows early. Its products with vectors then become products of matrices, which are several times faster.
    """

    def one_row(law: PyTree, inputs: tuple[Any, Row, Tilt | None]) -> tuple[PyTree, PyTree]:
        prepared, row, tilt = inputs
        step = filter.advance(law, prepared)
        law, gain = (step.updated, 0) if tilt is None else filter.tilted(step.updated, tilt)
        return law, (step.evidence + gain, None if watch is None else watch(filter, step, row))

    def one_block(law: PyTree, inputs: tuple[Row, Tilt | None]) -> tuple[PyTree, PyTree]:
        step = jax.checkpoint(one_row, prevent_cse=False) if filter.is_light else one_row
        return loops.scan(step, law, (jax.vmap(filter.prepare)(inputs[0]), *inputs))

    inputs, size = jax.tree.map(jnp.asarray, (record.rows, tilts)), record.size
    is_small = size * filter.numbers_per_row <= _MOST_KEPT
    length = max(_LANE_MEMORIES * filter.memory, _SHORTEST_LANE)
    if filter.memory and watch is None and tilts is None and size >= _FEWEST_LANES * length:

        def one_lane(start: Array) -> Array:
            rows = take(inputs, jnp.clip(start + np.arange(-filter.memory, length, dtype=start.dtype), 0, size - 1))
            return one_block(filter.blank(), rows)[1][0][filter.memory :]

        starts, lane = jnp.arange(0, size, length), one_lane if is_small else jax.checkpoint(one_lane)
        return loops.map(lane, starts, batch_size=len(starts) if is_small else _LANES).ravel()[:size], None
    if is_small or size <= BLOCK // 4:
        return one_block(filter.blank(), inputs)[1]
    block = next(length for length in (BLOCK, BLOCK // 4, BLOCK // 16) if size % length == 0)
    blocks = jax.tree.map(lambda a: a.reshape(-1, block, *a.shape[1:]), inputs)
    found = loops.scan(jax.checkpoint(one_block), filter.blank(), blocks)[1]
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), found)
