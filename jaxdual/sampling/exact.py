"""Paths of a model that only jumps. They need no steps in time, and so have no bias."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, PyTree

from .. import loops
from ..arrays import AnyArray
from ..model.sde import SDE
from ..tracing.program import Program
from .events import Events, Mover, Seed, draws, given_up, is_runaway, jumped, running_totals, to_next_jump
from .grid import Grid
from .layout import join, split

Discount = Callable[..., Float[Array, ""]]
Vary = Callable[[SDE], SDE] | None

_BLOCK = 24  # jumps, whose random numbers are drawn at once
# Rates that read the time are integrated to this error in the hazard, in steps of at most this share of the time.
_HAZARD_ERROR, _LONGEST_SHARE = {"float64": 1e-7, "float32": 1e-5}, 1 / 256
_SIMPSON = np.array([[1, 4, 2, 4, 1], [2, 0, 8, 0, 2]]) / 12  # the rule on two halves, and on the whole


class ExactPaths(NamedTuple):
    states: Float[Array, "paths intervals dim"]
    integrals: Float[Array, "paths intervals"] | None  # of the discount rate
    events: Int[Array, " paths"]


def exact_paths(
    sde: SDE,
    grid: Grid,
    seed: Seed,
    starts: Float[AnyArray, "paths dim"],
    streams: Int[AnyArray, " paths"],
    discount: Discount | None = None,
    vary: Vary = None,
) -> ExactPaths:
    """As `stepper.integrate`, which reads only the times of the `grid`."""
    model_of = lambda vary: sde if vary is None else vary(sde)
    reads_time = sde.varies or (isinstance(discount, Program) and discount.reads_first)
    longest = _LONGEST_SHARE * grid.gaps.sum()

    def total_rates(t: Array, paths: Mover) -> Float[Array, " paths"]:
        return jax.vmap(lambda x, vary: running_totals(model_of(vary), t, join(x))[-1])(paths.x, vary)

    def block(end: Array, paths: Mover, trials: Array) -> tuple[Mover, Array]:
        """A path that is still moving has jumped at every turn, so its numbers can be drawn beforehand."""
        events = paths.events
        drawn = draws(seed, events.stream[None], events.number[None] + np.arange(_BLOCK, dtype=np.int32)[:, None])
        step = jax.vmap(lambda path, draw, vary: to_next_jump(model_of(vary), seed, end, path, draw, discount))
        return loops.scan(lambda paths, draw: (step(paths, draw, vary), None), paths, drawn)[0], trials

    def varying_block(end: Array, paths: Mover, trials: Array) -> tuple[Mover, Array]:
        step = jax.vmap(lambda path, trial, vary: _through_time(model_of(vary), seed, end, path, trial, discount))
        return loops.fori_loop(
            0, _BLOCK, lambda _, both: step(both[0], jnp.minimum(both[1], longest), vary), (paths, trials)
        )

    def interval(paths: Mover, own: tuple[AnyArray, AnyArray]) -> tuple[Mover, PyTree]:
        (end, gap), counted = map(jnp.asarray, own), paths.events.number

        def onward(both: tuple[Mover, Array]) -> tuple[Mover, Array]:
            paths, trials = (varying_block if reads_time else block)(end, *both)
            is_lost = is_runaway(total_rates(end - gap / 2, paths), first_rates, gap, paths.events.number - counted)
            return jax.vmap(given_up)(paths, is_lost), trials

        paths = paths._replace(left=gap + paths.left)
        paths, _ = loops.while_loop(lambda both: (both[0].left > 0).any(), onward, (paths, longest + paths.left))
        return paths, (join(paths.x), paths.integral)

    zeros = jnp.zeros(len(starts), starts.dtype)
    events = jax.vmap(functools.partial(Events.first, seed))(streams)
    paths = Mover(jax.vmap(split)(starts), events, zeros, None if discount is None else zeros)
    first_rates = total_rates(jnp.asarray(grid.times[0]), paths)
    paths, (states, integrals) = loops.scan(interval, paths, (grid.times[1:], grid.gaps))
    return ExactPaths(states.swapaxes(0, 1), None if integrals is None else integrals.T, paths.events.number)


def _through_time(
    sde: SDE, seed: Seed, end: Array, path: Mover, trial: Array, discount: Discount | None
) -> tuple[Mover, Array]:
    """One attempt to move on by at most the `trial` time, and the next trial. It stops where the hazard is used up."""
    x, t, hazard, dtype = join(path.x), end - path.left, path.events.hazard, path.left.dtype
    integrands = lambda t: jnp.stack(
        [sde.jump_rates_at(t, x).sum(), 0 * t if discount is None else discount(t, x, sde.params)]
    )
    h = jnp.fmin(jnp.minimum(trial, path.left), hazard / integrands(t)[0])
    values = jax.vmap(integrands)(t + h * np.linspace(0, 1, 5, dtype=dtype))
    fine, coarse = h * (_SIMPSON.astype(dtype)[..., None] * values[None]).sum(1)

    # A step in the rates is crossed once the attempt is as short as rounding allows.
    tolerance, shortest = _HAZARD_ERROR[dtype.name], 4 * np.finfo(dtype).eps * (abs(end) + path.left)
    is_rough, is_too_far = abs(fine - coarse).max() > tolerance, fine[0] > hazard + tolerance
    is_taken = ~(is_rough | is_too_far) | (h <= shortest)
    trial = jnp.maximum(
        jnp.where(is_taken, 4 * jnp.maximum(h, trial), jnp.where(is_rough, h / 4, h * hazard / fine[0])), shortest
    )

    passed, (used, gained) = jnp.where(is_taken, h, 0), jnp.where(is_taken, fine, 0)
    totals, events = (
        running_totals(sde, t + h, x),
        path.events._replace(hazard=jnp.maximum(hazard - used, tolerance / 2)),
    )
    happens = is_taken & (path.left > 0) & (hazard - used <= tolerance) & (totals[-1] > 0)
    found = jumped(sde, seed, t + h, path.x, events, totals, draws(seed, events.stream, events.number), happens)
    return path.after(passed, gained, *found), trial
