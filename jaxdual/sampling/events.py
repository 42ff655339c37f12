"""The jumps of a path, one after the other, by the direct method of Gillespie.

A jump comes when the integral of the total rate has used up an exponential *hazard*, and its kind is chosen in
proportion to the rates. Each jump takes its random numbers from its own place in the path's stream, so a path doesn't
depend on where it is saved or on how its time is cut into steps.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Complex, Float, Int, UInt32

from .. import loops
from ..arrays import AnyArray, real_dtype
from ..model.dynamics import State
from ..model.sde import SDE
from .faces import inside
from .layout import Parts, join, split
from .noise import normal_pairs, threefry
from .seldom import seldom

Seed = UInt32[AnyArray, "2"]
Draw = Complex[Array, "..."]  # a uniform number that chooses the kind, and the next hazard. XLA fuses only one output.

_EVENTS, _MARKS = np.array([[0x299F31D0, 0x082EFA98], [0xEC4E6C89, 0x452821E6]], np.uint32)  # digits of π
MOST_EVENTS = {"float64": 10**8, "float32": 2 * 10**6}  # between two times. In float32 more are lost to rounding.
# A path is given up sooner if its rate foretells too many, after so many jumps, or so many while its rate rose so much.
_MANY_EVENTS, _SOME_EVENTS, _RISE = 10**6, 10**3, 1e3


class Events(NamedTuple):
    """Where one path is in its stream of jumps."""

    stream: Int[Array, ""]
    number: Int[Array, ""]  # of the next jump
    hazard: Float[Array, ""]  # what is left of it

    @staticmethod
    def first(seed: Seed, stream: Int[AnyArray, ""]) -> Events:
        stream = jnp.asarray(stream, jnp.int32)
        return Events(stream, 0 * stream, draws(seed, stream, 0 * stream - 1).imag)


def draws(seed: Seed, stream: Int[Array, "..."], count: Int[Array, "..."]) -> Draw:
    """Those of the jumps with these numbers. The two arrays broadcast."""
    first, second = threefry(seed ^ _EVENTS, stream.astype(jnp.uint32), count.astype(jnp.uint32))
    hazard = -jnp.log((second.astype(jnp.float32) + 0.5) * 2.0**-32) + 2.0**-26  # It is never 0.
    return jax.lax.complex((first.astype(real_dtype()) + 0.5) * 2.0**-32, hazard.astype(real_dtype()))


def running_totals(sde: SDE, t: Array, x: State) -> list[Array]:
    """The rate of the first kind of jump, that of the first two, and so on.

    Each kind is taken on its own, so that XLA keeps no table of all the rates.
    """
    assert (jumps := sde.jumps) is not None
    rates, faces, absorbing = jumps.rates(t, x, sde.params), sde.faces, sde.rim.absorbing
    return list(itertools.accumulate(jumps.admitted(rates[k], x, faces, absorbing, k) for k in range(len(rates))))


def jumped(
    sde: SDE, seed: Seed, t: Array, x: Parts, events: Events, totals: list[Array], draw: Draw, happens: Bool[Array, ""]
) -> tuple[Parts, Events]:
    """The path after its next jump, if that `happens`."""
    assert (jumps := sde.jumps) is not None
    state = inside(sde, x)
    if jumps.steps is None:
        numbers = np.arange(-(-jumps.marks // 2), dtype=np.uint32)
        pairs = normal_pairs(
            (seed[0] ^ _MARKS[0] + numbers, seed[1] ^ _MARKS[1] + 0 * numbers), events.stream[None], events.number[None]
        )
        z = jnp.concatenate([pairs.real, pairs.imag])[: jumps.marks].astype(state.dtype)
        sizes = jumps.sizes(t, state, sde.params, z)
    else:
        sizes = jumps.table.astype(state.dtype)
    # The last kind whose total lies below the target is passed over. The target is never 0, and at most the whole.
    size, target = split(sizes[-1]), draw.real * totals[-1]
    for kind in reversed(range(len(totals) - 1)):
        size = jax.tree.map(functools.partial(jnp.where, target <= totals[kind]), split(sizes[kind]), size)
    moved = jax.tree.map(jnp.add, split(state), size)
    is_kept_inside = jumps.steps is not None and not sde.rim.absorbing.any()
    moved = moved if is_kept_inside else split(inside(sde, moved))
    following = Events(events.stream, events.number + 1, draw.imag)
    return jax.tree.map(functools.partial(jnp.where, happens), (moved, following), (x, events))


def is_runaway(rate: Array, first_rate: Array, span: Array, count: Int[Array, ""]) -> Bool[Array, ""]:
    """Whether a path that has had `count` jumps needs too many to cross a time as long as `span`."""
    is_telling = (count > _MANY_EVENTS) | ((count > _SOME_EVENTS) & (rate > _RISE * first_rate))
    is_foretold = is_telling & (rate * span > MOST_EVENTS["float64"])
    return ~(rate < jnp.inf) | is_foretold | (count > MOST_EVENTS[rate.dtype.name])


class Mover(NamedTuple):
    """One path within a stretch of time."""

    x: Parts
    events: Events
    left: Float[Array, ""]  # of the stretch
    integral: Float[Array, ""] | None = None  # of a discount rate

    def after(self, passed: Array, gained: Array | int, x: Parts, events: Events) -> Mover:
        """When so much time has `passed`, and the integral has `gained` so much."""
        return Mover(x, events, self.left - passed, None if self.integral is None else self.integral + gained)


def to_next_jump(
    sde: SDE, seed: Seed, t: Array, path: Mover, draw: Draw, discount: Callable[..., Array] | None = None
) -> Mover:
    """Up to and through the next jump, or else to the end, with the rates as they are at the time `t`."""
    x = inside(sde, path.x) if not sde.has_counts else join(path.x)
    totals = running_totals(sde, t, x)
    wait = path.events.hazard / totals[-1]
    happens = wait < path.left
    events = path.events._replace(hazard=path.events.hazard - jnp.where(happens, 0, totals[-1] * path.left))
    passed = jnp.where(happens, wait, path.left)
    gained = 0 if discount is None else passed * discount(t, x, sde.params)
    return path.after(passed, gained, *jumped(sde, seed, t, path.x, events, totals, draw, happens))


def given_up(path: Mover, is_lost: Array) -> Mover:
    """A path that is lost is NaN from here on."""
    return path._replace(
        x=jax.tree.map(lambda x: jnp.where(is_lost, jnp.nan, x), path.x), left=jnp.where(is_lost, 0, path.left)
    )


def over_a_step(sde: SDE, seed: Seed, t: Array, h: Array, x: Parts, events: Events) -> tuple[Parts, Events]:
    """All the jumps within one step of a diffusion. Each starts from where the one before ended."""
    hazard = events.hazard - sde.jump_rates_at(t, inside(sde, x)).sum() * h
    return seldom(hazard < 0, _until_none_is_due, (sde, seed, t, h, x, events), (x, events._replace(hazard=hazard)))


def _until_none_is_due(sde: SDE, seed: Seed, t: Array, h: Array, x: Parts, events: Events) -> tuple[Parts, Events]:
    rate_at = lambda x: sde.jump_rates_at(t, inside(sde, x)).sum()
    first_rate = rate_at(x)

    def jump(path: Mover) -> Mover:
        path = to_next_jump(sde, seed, t, path, draws(seed, path.events.stream, path.events.number))
        return given_up(path, is_runaway(rate_at(path.x), first_rate, h, path.events.number - events.number))

    path = loops.while_loop(lambda path: path.events.hazard < rate_at(path.x) * path.left, jump, Mover(x, events, h))
    return path.x, path.events._replace(hazard=path.events.hazard - rate_at(path.x) * path.left)
