"""Implicit steps for a stiff chain and rough data, which need only its resolvent R(s) = s (s − G)⁻¹.

Rough data change fastest at first, so the steps lengthen with the time that has passed.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from .. import loops
from ..arrays import AnyArray
from .series import POLE, STAGES, laguerre_weights
from .varying import Clock

Map = Callable[[Array], Array]

_LEAST_RATIO, _USUAL_RATIO = 1.5, 6  # between the ends of two phases
_ROUNDED_UP = 1 + 1e-5  # The earliest time belongs to the first phase, however that end was rounded.
# The method of order 4 of Hairer and Wanner, which is L-stable, and whose last stage is its result.
_DIAGONAL = 1 / 4
_TABLEAU = np.array(
    [
        [0, 0, 0, 0, 0],
        [1 / 2, 0, 0, 0, 0],
        [17 / 50, -1 / 25, 0, 0, 0],
        [371 / 1360, -137 / 2720, 15 / 544, 0, 0],
        [25 / 24, -49 / 48, 125 / 16, -85 / 12, 0],
    ]
)
_FIRST_SHARE, _GROWTH = 1 / 64, 8  # A march starts at this share of its first time, and grows by so many e-folds.


class Evolved(NamedTuple):
    """A solution at several times, and its derivative in time."""

    values: Float[Array, " times *shape"]
    rates: Float[Array, " times *shape"]


class Schedule(eqx.Module):
    """How many `steps` each of so many `phases` has. A check takes fewer than the `most`, in the same program."""

    steps: Int[AnyArray, ""]
    most: int = eqx.field(static=True)
    phases: int = eqx.field(static=True)


def phases_for(spans: Float[np.ndarray, " times"]) -> int:
    """Enough to cover these times."""
    ratio = spans.max() / spans[spans > 0].min() if spans.max() > 0 else 1
    return 1 + math.ceil(math.log(ratio, _USUAL_RATIO) - 1e-6)


def in_phases(
    resolvent: Callable[[Array], Callable[[Array, Array], Array]],
    v: Array,
    spans: Float[AnyArray, " times"],
    schedule: Schedule,
    read: Map,
) -> Evolved:
    """`read(exp(tG) v)` at any number of times, for a linear `read`, by the steps of `rational_series`.

    Each phase takes equal steps on one factorisation. The first ends at the earliest time, and each other a fixed
    multiple later than the one before. A resolvent is also given the whole solution, which sets the accuracy it needs.
    """
    fixed = jax.lax.stop_gradient(jnp.asarray(spans))
    steps, most, phases = schedule.steps.astype(fixed.dtype), schedule.most, schedule.phases
    horizon = jnp.where(fixed.max() > 0, fixed.max(), 1)
    earliest = jnp.where(fixed > 0, fixed, horizon).min()
    ratio = jnp.maximum((horizon / earliest) ** (1 / max(phases - 1, 1)), _LEAST_RATIO)
    ends = horizon * ratio ** np.arange(1 - phases, 1, dtype=fixed.dtype)
    starts = jnp.append(0 * horizon, ends[:-1])
    lengths = (ends - starts) / steps

    # Each time is read within one step. Only those steps keep their summands: the others share a spare slot.
    phase = (fixed[:, None] > _ROUNDED_UP * ends[None, :-1]).sum(1)
    done = jnp.clip(jnp.ceil((fixed - starts[phase]) / lengths[phase]) - 1, 0, steps - 1)
    own_step, kept = phase * most + done.astype(phase.dtype), min(len(spans), phases * most)
    is_needed = jnp.zeros(phases * most, bool).at[own_step].set(True)
    slots = jnp.where(is_needed, jnp.cumsum(is_needed.astype(int)) - 1, kept)

    def run_phase(state: tuple[Array, Array], own: tuple[Array, Array]) -> tuple[tuple[Array, Array], None]:
        solve = resolvent(1 / (POLE * own[0]))

        def add(
            whole: Array, pair: tuple[Array, Array], stage: tuple[Array, Array]
        ) -> tuple[tuple[Array, Array], Array]:
            (previous, total), (is_first, weight), solved = pair, stage, solve(pair[0], whole)
            summand = jnp.where(is_first, solved, previous - solved)
            return (summand, total + weight * summand), read(summand)

        def step(number: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            stages = np.arange(STAGES) == 0, laguerre_weights(np.ones((), fixed.dtype))
            (_, total), summands = loops.scan(
                functools.partial(add, state[0]), (state[0], jnp.zeros_like(state[0])), stages
            )
            return total, state[1].at[own[1][number]].set(summands)

        return loops.fori_loop(np.int32(0), schedule.steps, step, state), None

    first = read(v)
    store = jnp.zeros((kept + 1, STAGES, *first.shape), first.dtype)
    (_, store), _ = loops.scan(run_phase, (v, store), (lengths, slots.reshape(phases, most)))

    fractions = (spans - starts[phase]) / lengths[phase] - done
    weights, slopes = jax.jvp(laguerre_weights, (fractions,), (1 / lengths[phase],))
    per_time = lambda numbers: numbers.reshape(-1, *[1] * first.ndim)
    combined = lambda weights: sum(per_time(weights[k]) * store[slots[own_step], k] for k in range(STAGES))
    values, has_begun = combined(weights), per_time(fixed > 0)
    values += jax.lax.stop_gradient(jnp.where(has_begun, 0, first[None] - values))
    return Evolved(values, jnp.where(has_begun, combined(slopes), 0))


class March(NamedTuple):
    """Steps for a chain that changes with the time. They end on each jump or kink of the model."""

    resolvent: Callable[[Array, Array], Map]  # of the time and s
    clock: Clock
    steps: Float[AnyArray, ""]  # No step is longer than the whole time over this number.

    def backward(self, v: Array, end: Array) -> Array:
        """The solution at the start, for the data `v` at the `end`."""
        span = end - self.clock.t0
        return self._across(v, end, -1, 0 * span, span, span, span)

    def forward(self, v: Array, read: Callable[[AnyArray, Array], Array]) -> Array:
        """`read(t, v)` at each of the clock's times, where `v` holds the masses that have come from the start."""
        t0, rising = self.clock.t0, jnp.argsort(self.clock.times)
        spans = jnp.asarray(self.clock.times)[rising] - t0
        earliest = jnp.where(spans > 0, spans, spans[-1]).min()

        def onward(v: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            v = self._across(v, t0, 1, *ends, earliest, spans[-1])
            return v, read(t0 + ends[1], v)

        return loops.scan(onward, v, (jnp.append(0 * t0, spans[:-1]), spans))[1][jnp.argsort(rising)]

    def _across(
        self, v: Array, origin: AnyArray, sign: int, begin: Array, end: Array, earliest: Array, total: Array
    ) -> Array:
        """From `begin` to `end`, which count the time from the `origin` in the direction of `sign`."""
        earliest, total = jax.lax.stop_gradient((earliest, total))
        longest = jnp.minimum(total / self.steps, self.clock.longest_step * (self.clock.times.max() - self.clock.t0))
        stops = jnp.append(sign * (self.clock.cuts - origin), end)
        hair = 16 * jnp.finfo(v.dtype).eps * (jnp.abs(origin) + total)  # A step's last stage is read short of a jump.

        def advance(state: tuple[Array, Array]) -> tuple[Array, Array]:
            (passed, v), stop = state, jnp.where(stops > state[0], stops, jnp.inf).min()
            wanted = jax.lax.stop_gradient(
                jnp.minimum((passed + _FIRST_SHARE * earliest) * _GROWTH / self.steps, longest)
            )
            later = jnp.where(passed + wanted > stop - wanted / 4, stop, passed + wanted)
            time_at = lambda share: origin + sign * (passed + share * (later - passed) - hair)
            return later, self._step(v, time_at, later - passed)

        return loops.while_loop(lambda state: state[0] < end, advance, (begin, v))[1]

    def _step(self, v: Array, time_at: Map, length: Array) -> Array:
        def stage(moves: Array, own: tuple[Array, Array]) -> tuple[Array, None]:
            number, weights = own
            known = v + jnp.tensordot(weights, moves, 1)
            solved = self.resolvent(time_at(weights.sum() + _DIAGONAL), 1 / (_DIAGONAL * length))(known)
            return moves.at[number].set((solved - known) / _DIAGONAL), None

        tableau = jnp.asarray(_TABLEAU, v.dtype)
        moves = loops.scan(stage, jnp.zeros((len(tableau), *v.shape), v.dtype), (jnp.arange(len(tableau)), tableau))[0]
        return v + jnp.tensordot(tableau[-1], moves, 1) + _DIAGONAL * moves[-1]
