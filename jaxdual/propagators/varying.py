"""Solvers for equations that depend on time. They begin afresh wherever the model has a jump or a kink in time."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .. import loops
from ..arrays import AnyArray, Scalar
from .stepping import Product, Stepped, Stepping, Vectors, unit_size
lazy from .runge_kutta import over_unit_interval


class Clock(NamedTuple):
    """The times of a solve."""

    t0: Float[AnyArray, ""]
    times: Float[AnyArray, " times"]
    cuts: Float[AnyArray, " cuts"]  # where the model has a jump or a kink, sorted and padded with infinity
    longest_step: Scalar = 1.0  # as a share of the whole time


class _Piece(NamedTuple):
    """A stretch of time within which the model has no jump or kink. It runs backward if `end` is before `start`."""

    start: Array
    end: Array

    def time(self, share: Scalar) -> Array:
        """So far along. The ends themselves are read a hair inside, on this piece's side of a jump."""
        t, low, high = self.start + share * (self.end - self.start), jnp.minimum(*self), jnp.maximum(*self)
        hair = jnp.minimum(8 * jnp.finfo(t.dtype).eps * (abs(low) + abs(high)), (high - low) / 2)
        return t + jax.lax.stop_gradient(jnp.clip(t, low + hair, high - hair) - t)


def backward(product_at: Callable[[Array], Product], v: Vectors, clock: Clock, stepping: Stepping) -> Stepped:
    """The backward equation, which is linear, from each end time back to the start."""

    def from_end(steps: Array, t: Array) -> tuple[Array, Vectors]:
        found = _across(product_at, Stepped(v, steps), jnp.asarray(clock.t0), t, clock, stepping, is_forward=False)
        return found.steps, found.values

    steps, values = loops.scan(from_end, jnp.zeros((), v.dtype), jnp.asarray(clock.times))
    return Stepped(values, steps)


def forward(rate_at: Callable[[Array], Product], y: Vectors, clock: Clock, stepping: Stepping) -> Stepped:
    """dy/dt = `rate_at(t)(y)`, which need not be linear, from the start through all the times."""
    rising = jnp.argsort(clock.times)
    edges = jnp.append(clock.t0, jnp.asarray(clock.times)[rising])

    def onward(state: Stepped, ends: tuple[Array, Array]) -> tuple[Stepped, Vectors]:
        state = _across(rate_at, state, *ends, clock, stepping, is_forward=True)
        return state, state.values

    last, values = loops.scan(onward, Stepped(y, jnp.zeros((), y.dtype)), (edges[:-1], edges[1:]))
    return Stepped(values[jnp.argsort(rising)], last.steps)


def _across(
    rate_at: Callable[[Array], Product],
    state: Stepped,
    early: Array,
    late: Array,
    clock: Clock,
    stepping: Stepping,
    is_forward: bool,
) -> Stepped:
    """From one of two times to the other, a piece at a time."""

    def advance(state: Stepped, low: Array, high: Array) -> Stepped:
        piece, length = _Piece(low, high) if is_forward else _Piece(high, low), high - low
        longest = jax.lax.stop_gradient(jnp.fmin(clock.longest_step * (clock.times.max() - clock.t0) / length, 1))
        rate, size = (
            lambda share, v: length * rate_at(piece.time(share))(v),
            1 if is_forward else unit_size(state.values),
        )
        left = stepping._replace(most_steps=stepping.most_steps - state.steps)
        found = over_unit_interval(rate, state.values / size, left, longest)
        return Stepped(found.values * size, state.steps + found.steps)

    cuts = clock.cuts
    if not len(cuts):
        return advance(state, early, late)
    edges = jnp.concatenate(
        [early[None], jnp.where(cuts < late, jnp.where(cuts > early, cuts, early), late), late[None]]
    )
    last = jnp.sum(cuts < late)
    first = jnp.minimum(jnp.sum(cuts <= early), last)

    def advance_to(k: Array, state: Stepped) -> Stepped:
        number = first + k if is_forward else last - k
        return advance(state, edges[number], edges[number + 1])

    return loops.fori_loop(0, last - first + 1, advance_to, state)
