"""The one path stepper: it carries a chunk of paths, small enough to stay in cache, across a time grid.

Normals are drawn for a block of steps at once. That kernel is most of the work, and large enough for XLA to spread
over the cores.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, PyTree, UInt32
from numpy.typing import ArrayLike

from .. import loops
from ..arguments import as_points
from ..arrays import AnyArray, matmul, real_dtype, surely
from ..backend import states_at_once, steps_at_once
from ..model.dynamics import Noise, State
from ..model.region import Vector
from ..model.sde import SDE
from .absorption import absorbing_faces, landing
from .events import Events, Seed, over_a_step
from .exact import exact_paths
from .faces import in_domain, inside, ito_drift, meet_faces
from .grid import Grid
from .layout import FEW_AXES, Parts, join, split
from .noise import normals_of_steps
from .strata import Strata, bridged, without_twins

Rate = Callable[..., Float[Array, ""]]

# Normals come in pairs, for two steps. A block holds so many for each state variable of a full chunk, which is enough
# to be shared among the cores; and at most so many for each path.
_PAIRS_PER_STATE, _MOST_PAIRS = 16, 128


class Scheme(NamedTuple):
    """A rule for one step.

    Attributes:
        step: `step(sde, t, h, x, normals)` gives the increment of one path.
        draws: how many normals it takes for each Wiener process.
        stability: a value of κh beyond which its steps of dX = −κX dt grow without bound.
    """

    step: Callable[..., Parts]
    draws: int
    stability: float

    def width(self, sde: SDE) -> int:
        """All the normals of one step."""
        return self.draws * noise_width(sde) + absorbing_faces(sde)


class Source(NamedTuple):
    """The noise of some paths: `width` fresh normals for each path and step, spread evenly if there are `strata`."""

    seed: UInt32[Array, "2"]
    streams: Int[AnyArray, " paths"]
    width: int
    strata: Strata | None = None


class Sum(NamedTuple):
    """A running sum. In float32 it keeps what rounding `lost` and adds it to the next term, as Kahan's does."""

    total: Parts
    lost: Parts | None

    @staticmethod
    def of(first: Parts) -> Sum:
        return Sum(first, jax.tree.map(jnp.zeros_like, first) if real_dtype() == np.float32 else None)

    def plus(self, term: Parts) -> Sum:
        if self.lost is None:
            return Sum(jax.tree.map(jnp.add, self.total, term), None)
        owed = jax.tree.map(jnp.add, term, self.lost)
        total = jax.tree.map(jnp.add, self.total, owed)
        lost = jax.tree.map(lambda owed, new, old: owed - (new - old), owed, total, self.total)
        return Sum(total, jax.lax.stop_gradient(lost))


class Walker(NamedTuple):
    """One path on its way: its free variable (see `faces`), and the integral of the discount rate if there is one."""

    free: Sum
    integral: Sum | None
    events: Events | None  # if the model has jumps

    @staticmethod
    def at(sde: SDE, seed: Seed, start: Vector, stream: Int[AnyArray, ""], rate: Rate | None) -> Walker:
        integral = None if rate is None else Sum.of(jnp.zeros((), start.dtype))
        return Walker(Sum.of(split(start)), integral, None if sde.jumps is None else Events.first(seed, stream))

    def step(
        self, sde: SDE, seed: Seed, scheme: Scheme, rate: Rate | None, t: Array, h: Array, normals: Array
    ) -> Walker:
        """With several rows of `normals`, it takes one step on the Wiener path of so many shorter ones.

        The jumps of the step follow its diffusion.
        """
        pieces = normals.reshape(-1, normals.shape[-1])
        normals = normals if normals.ndim == 1 else sum(pieces) / len(pieces) ** 0.5
        x = inside(sde, self.free.total)
        moved = self.free.plus(scheme.step(sde, t, h, x, normals[: len(normals) - absorbing_faces(sde)]))
        free = moved._replace(total=meet_faces(sde, t + h, moved.total))
        if absorbing_faces(sde):
            is_stopped, state, share = landing(sde, t, h, x, join(moved.total), pieces)
            total = jax.tree.map(lambda stopped, going: jnp.where(is_stopped, stopped, going), split(state), free.total)
            free, h = free._replace(total=total), share * h
        events = self.events
        if events is not None:
            total, events = over_a_step(sde, seed, t, h, free.total, events)
            free = free._replace(total=total)
        if rate is None or self.integral is None:
            return Walker(free, None, events)
        trapezoid = h / 2 * (rate(t, x, sde.params) + rate(t + h, inside(sde, free.total), sde.params))
        return Walker(free, self.integral.plus(trapezoid), events)

    def record(self) -> tuple[Parts, Parts | None]:
        """What is saved at the end of an interval."""
        return self.free.total, None if self.integral is None else self.integral.total


def integrate(
    sde: SDE,
    scheme: Scheme,
    grid: Grid,
    seed: UInt32[Array, "2"],
    starts: Float[AnyArray, "paths dim"],
    streams: Int[AnyArray, " paths"],
    *,
    rate: Rate | None = None,
    vary: Callable[[SDE], SDE] | None = None,
    strata: Strata | None = None,
) -> tuple[Float[Array, "paths intervals dim"], Float[Array, "paths intervals"] | None]:
    """The states at the end of each interval, and there the integral of `rate(t, x, params)`.

    Path i leaves from `starts[i]` and is driven by the Wiener path numbered `streams[i]`, however the work is cut up.
    `vary` is a callable pytree whose leaves have one row for each path; it gives that path its own model.
    """
    if sde.is_pure_jump:
        return exact_paths(sde, grid, seed, starts, streams, rate, vary)[:2]

    def step(t: Array, h: Array, walkers: Walker, normals: Array) -> Walker:
        def one(walker: Walker, normals: Array, vary: Callable[[SDE], SDE] | None) -> Walker:
            return walker.step(sde if vary is None else vary(sde), seed, scheme, rate, t, h, normals)

        return jax.vmap(one, (0, 1, 0))(walkers, normals, vary)

    walkers = jax.vmap(lambda start, stream: Walker.at(sde, seed, start, stream, rate))(starts, streams)
    noise = Source(seed, streams, scheme.width(sde), strata)
    _, (free, integral) = march(grid, noise, step, walkers, Walker.record)
    return jnp.swapaxes(states_of(sde, free), 0, 1), None if integral is None else integral.T


def march[Carry](
    grid: Grid,
    source: Source,
    step: Callable[[Array, Array, Carry, Float[Array, "width paths"]], Carry],
    first: Carry,
    record: Callable[[Carry], PyTree],
) -> tuple[Carry, PyTree]:
    """Apply `step(t, h, carry, normals)` across the grid.

    Returns the last carry, and its `record` at the end of each interval, stacked along a new first axis.
    """
    seed, streams, width, strata = source
    increments = None if strata is None else strata.increments(seed, streams)
    streams = streams if strata is None else without_twins(streams)
    block = 2 * int(np.clip(_PAIRS_PER_STATE * states_at_once() // (len(source.streams) * width), 1, _MOST_PAIRS))
    if fixed := isinstance(grid.total, int):  # Every block then runs in full, so they are made equal and short.
        blocks = math.ceil(grid.total / block)
        block = 2 * math.ceil(grid.total / (2 * blocks))
    together = steps_at_once()
    block = together * math.ceil(block / together)
    # A gradient is held up by memory, so it keeps only the state at each block and step, and computes the rest again.
    recomputed: Callable[..., Any] = functools.partial(jax.checkpoint, prevent_cse=False) if fixed else lambda f: f
    intervals = len(grid.gaps)
    at = lambda array, i: jax.lax.dynamic_index_in_dim(array, i, 0, False, allow_negative_indices=False)

    def run_block(number: Array, carried: tuple[Carry, PyTree, PyTree]) -> tuple[Carry, PyTree, PyTree]:
        done = jnp.asarray(number, jnp.int32) * block
        slots, times, lengths = grid.steps(done + jnp.arange(block, dtype=jnp.int32))
        pairs = normals_of_steps(seed, streams, done // 2 + jnp.arange(block // 2, dtype=jnp.int32), width)

        def run_step(i: Array, carried: tuple[Carry, PyTree, PyTree]) -> tuple[Carry, PyTree, PyTree]:
            (carry, saved, remainder), pair = carried, at(pairs, i >> 1)
            normals = jnp.where(i & 1 == 0, pair.real, pair.imag).astype(real_dtype())
            if increments is not None:
                normals, remainder = bridged(increments, remainder, normals, done + i, grid.total)
            carry = recomputed(step)(at(times, i), at(lengths, i), carry, normals)
            write = lambda rows, row: jax.lax.dynamic_update_index_in_dim(
                rows, row, at(slots, i), 0, allow_negative_indices=False
            )
            return carry, None if saved is None else jax.tree.map(write, saved, record(carry)), remainder

        def run_round(j: Array, carried: tuple[Carry, PyTree, PyTree]) -> tuple[Carry, PyTree, PyTree]:
            """Its steps are written out. Any that lie past the end of the grid are empty."""
            numbers = j * together + np.arange(together, dtype=jnp.result_type(j))
            return loops.scan(lambda old, i: (run_step(i, old), None), carried, numbers, unroll=True)[0]

        steps = block if fixed else jnp.minimum(block, grid.total - done)
        return loops.fori_loop(0, (steps + together - 1) // together, run_step if together == 1 else run_round, carried)

    empty_rows = lambda row: jnp.zeros((intervals, *row.shape), row.dtype)
    saved = None if intervals == 1 else jax.tree.map(empty_rows, record(first))
    remainder = None if increments is None else increments[0]
    last, saved, _ = loops.fori_loop(
        0, (grid.total + block - 1) // block, recomputed(run_block), (first, saved, remainder)
    )
    return last, jax.tree.map(lambda row: row[None], record(last)) if saved is None else saved


def states_of(sde: SDE, free: Parts) -> Float[Array, "... dim"]:
    """The states of saved free variables. One that overflowed is NaN, even beyond a face."""
    return jnp.where(jnp.isfinite(join(free)), inside(sde, free), jnp.nan)


def shocks(noise: Noise, kicks: Float[Array, " sources"]) -> Parts:
    """B ΔW for one path."""
    if noise.ndim == 1:
        return jax.tree.map(jnp.multiply, split(noise), split(kicks))
    if len(kicks) > FEW_AXES:
        return split(matmul(noise, kicks))
    columns = [jax.tree.map(lambda b, j=j: b * kicks[j], split(noise[:, j])) for j in range(len(kicks))]
    return jax.tree.map(lambda *terms: sum(terms), *columns)


def _euler(sde: SDE, t: Array, h: Array, x: State, normals: Array) -> Parts:
    kick = shocks(sde.noise_at(t, x), normals * _root(h))
    return jax.tree.map(lambda a, shock: a * h + shock, split(ito_drift(sde, t, x)), kick)


EULER = Scheme(_euler, draws=1, stability=2.0)


def noise_width(sde: SDE) -> int:
    """The number of Wiener processes."""
    return jax.eval_shape(sde.noise_at, *(jax.ShapeDtypeStruct(s, real_dtype()) for s in ((), (sde.dim,)))).shape[-1]


def as_starts(sde: SDE, x0: ArrayLike, t0: AnyArray) -> Float[AnyArray, "... dim"]:
    """Starting points `(..., dim)`, checked to lie in the domain."""
    points = as_points(x0, sde.dim, "x0")
    if points.size == 0:
        raise ValueError(f"`x0` holds no point: its shape is {points.shape}.")
    if surely(~in_domain(sde, points)).any():
        raise ValueError(f"`x0` must lie in the model's domain, between {sde.domain[0]} and {sde.domain[1]}.")
    sde.check_starts(t0, points)
    return sde.rim.wrapped(points)


def check_streams(count: int) -> None:
    """Each path has a 32-bit number."""
    if count > 2 * 10**9:
        raise ValueError(f"`paths` times the starting points is {count:.3g}, and the limit for one key is 2e9.")


def _root(h: Array) -> Array:
    """√h, with a finite derivative on the empty steps that pad a block."""
    return jnp.where(h > 0, jnp.sqrt(jnp.where(h > 0, h, 1)), 0)
