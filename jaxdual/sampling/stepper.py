"""The one path stepper: it carries a chunk of paths, small enough to stay in cache, across a time grid.

Normals are drawn for a block of steps at once. That kernel is most of the work, and large enough for XLA to spread
over the cores.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from equinox.internal import unvmap_any
from jax import Array

from ..arguments import as_points, real_dtype
from ..errors import is_traced
from ..sde import SDE
from .grid import Grid
from .noise import normal_pairs

_FEW = 6  # Up to this many axes each is its own array over the paths, so that every kernel vectorises along the paths.


class Scheme(NamedTuple):
    """`step(sde, t, h, x, normals)` gives the increment of one path from `draws` normals for each Wiener process."""

    step: Callable[..., Any]
    draws: int


def integrate(
    sde: SDE,
    scheme: Scheme,
    grid: Grid,
    seed: Array,
    starts: Array,
    streams: Array,
    *,
    rate: Callable[..., Array] | None = None,
    vary: Callable[[SDE], SDE] | None = None,
) -> tuple[Array, Array | None]:
    """States `(paths, intervals, dim)` at the end of each interval, and there the integral of `rate(t, x, params)`.

    Path i leaves from `starts[i]` and is driven by the Wiener path numbered `streams[i]`, however the work is cut up.
    `vary` is a callable pytree whose leaves have one row for each path; it gives that path its own model.
    """
    width = scheme.draws * noise_width(sde)
    block = 2 * int(np.clip(_budget() * 16 // (len(streams) * width), 1, 128))
    if fixed := isinstance(grid.total, int):
        block = 2 * -(-grid.total // (2 * -(-grid.total // block)))
    intervals = len(grid.times) - 1

    def step(t: Array, h: Array, state: Any, normals: Array, vary: Any) -> Any:
        model, (free, integral) = sde if vary is None else vary(sde), state
        x = _inside(sde, free)
        free = _meet_faces(model, t + h, jax.tree.map(jnp.add, free, scheme.step(model, t, h, x, normals)))
        if rate is not None:
            integral += h / 2 * (rate(t, x, model.params) + rate(t + h, _inside(sde, free), model.params))
        return free, integral

    def run_block(number: Array, carry: Any) -> Any:
        first = jnp.asarray(number, jnp.int32) * block
        slots, times, lengths = grid.steps(first + jnp.arange(block, dtype=jnp.int32))
        positions = (first // 2).astype(jnp.uint32) * width + jnp.arange(block // 2 * width, dtype=jnp.uint32)
        pairs = normal_pairs(seed, streams, positions.reshape(-1, width, 1))

        def run_step(i: Array, carry: Any) -> Any:
            (state, saved), at = (
                carry,
                lambda array, i: jax.lax.dynamic_index_in_dim(array, i, 0, False, allow_negative_indices=False),
            )
            pair = at(pairs, i >> 1)
            normals = jnp.where(i & 1 == 0, pair.real, pair.imag).astype(starts.dtype)
            state = jax.vmap(step, (None, None, 0, 1, 0))(at(times, i), at(lengths, i), state, normals, vary)
            write = lambda rows, row: jax.lax.dynamic_update_index_in_dim(
                rows, row, at(slots, i), 0, allow_negative_indices=False
            )
            return state, None if saved is None else jax.tree.map(write, saved, state)

        return jax.lax.fori_loop(0, block if fixed else jnp.minimum(block, grid.total - first), run_step, carry)

    state = jax.vmap(split)(starts), None if rate is None else jnp.zeros(len(starts), starts.dtype)
    saved = None if intervals == 1 else jax.tree.map(lambda a: jnp.zeros((intervals, *a.shape), a.dtype), state)
    state, saved = jax.lax.fori_loop(0, (grid.total + block - 1) // block, run_block, (state, saved))
    free, integral = jax.tree.map(lambda a: a[None], state) if saved is None else saved
    states = jnp.where(jnp.isfinite(_join(free)), _inside(sde, free), jnp.nan)
    return jnp.swapaxes(states, 0, 1), None if integral is None else integral.T


def _euler(sde: SDE, t: Array, h: Array, x: Array, normals: Array) -> Any:
    noise, kicks = sde.noise_at(t, x), normals * _root(h)
    if noise.ndim == 1:
        shocks = jax.tree.map(jnp.multiply, split(noise), split(kicks))
    elif len(kicks) <= _FEW:
        columns = [jax.tree.map(lambda b, j=j: b * kicks[j], split(noise[:, j])) for j in range(len(kicks))]
        shocks = jax.tree.map(lambda *terms: sum(terms), *columns)
    else:
        shocks = split(jnp.matmul(noise, kicks, precision="highest"))
    return jax.tree.map(lambda a, shock: a * h + shock, split(sde.ito_drift_at(t, x)), shocks)


EULER = Scheme(_euler, 1)


def split(vector: Any) -> Any:
    """One path's vector in the form in which the stepper carries it."""
    return tuple(vector[i] for i in range(len(vector))) if len(vector) <= _FEW else vector


def noise_width(sde: SDE) -> int:
    """The number of Wiener processes."""
    return jax.eval_shape(sde.noise_at, *(jax.ShapeDtypeStruct(s, real_dtype()) for s in ((), (sde.dim,)))).shape[-1]


def chunk_size(count: int, dim: int, saves: int) -> int:
    """How many of `count` paths to step together: nearly equal chunks, from few sizes so that few need compiling."""
    most = max(1, min(_budget() // max(dim, 2), _budget() * 256 // (dim * saves)))
    size = -(-count // -(-count // most))
    grain = 2 ** max(size.bit_length() - 4, 0)
    return -(-size // grain) * grain


def as_starts(sde: SDE, x0: Any) -> Any:
    """Starting points `(..., dim)`, checked to lie in the domain."""
    points = as_points(x0, sde.dim, "x0")
    if points.size == 0:
        raise ValueError(f"`x0` holds no point: its shape is {points.shape}.")
    if not is_traced(points) and not in_domain(sde, points).all():
        raise ValueError(f"`x0` must lie in the model's domain, between {sde.domain[0]} and {sde.domain[1]}.")
    return points


def in_domain(sde: SDE, points: Any) -> Any:
    """Whether each point lies in the model's domain."""
    lower, upper = np.asarray(sde.domain, points.dtype)
    return ((points >= lower) & (points <= upper)).all(-1)


def check_streams(count: int) -> None:
    """Each path has a 32-bit number."""
    if count > 2 * 10**9:
        raise ValueError(f"`paths` times the starting points is {count:.3g}, and the limit for one key is 2e9.")


def _budget() -> int:
    """State variables in a chunk: the second-level cache of a CPU core, or enough to fill an accelerator."""
    return 2**13 if jax.default_backend() == "cpu" else 2**20


def _root(h: Array) -> Array:
    """√h, with a finite derivative on the empty steps that pad a block."""
    return jnp.where(h > 0, jnp.sqrt(jnp.where(h > 0, h, 1)), 0)


def _join(parts: Any) -> Array:
    return jnp.stack(parts, -1) if isinstance(parts, tuple) else parts


def _inside(sde: SDE, free: Any) -> Array:
    """The state: the stepper's variable, which may owe a little beyond a face, cut to the domain."""

    def cut(y: Array, low: Any, high: Any) -> Array:
        y = jnp.where(y < low, low, y) if np.isfinite(low).any() else y
        return jnp.where(y > high, high, y) if np.isfinite(high).any() else y

    return _join(jax.tree.map(cut, free, *map(split, np.asarray(sde.domain, real_dtype()))))


def _meet_faces(sde: SDE, t: Array, free: Any) -> Any:
    """Mirror an overshoot, unless the noise vanishes at the face and the drift there does not push outwards.

    At such a face (0 for square-root noise) the true process needs no push, and mirroring would add one that shrinks
    very slowly with the step. The overshoot is kept as a debt that the drift pays off: the full truncation of Lord,
    Koekkoek and van Dijk.
    """
    if not np.isfinite(sde.domain).any():
        return free
    # Most steps take no path of a chunk across a face, and then the model need not be read there.
    ends = map(split, np.asarray(sde.domain, real_dtype()))
    beyond = jax.tree.map(lambda y, low, high: jnp.any((y < low) | (y > high)), free, *ends)
    crossed = unvmap_any(jax.tree.reduce(jnp.logical_or, beyond))
    return jax.lax.cond(crossed, lambda free: _mirrored(sde, t, free), lambda free: free, free)


def _mirrored(sde: SDE, t: Array, free: Any) -> Any:
    face = _inside(sde, free)
    noise = jnp.abs(sde.noise_at(t, face))

    def meet(y: Array, low: Any, high: Any, x: Array, drift: Array, noise: Array) -> Array:
        if not np.isfinite([low, high]).any():
            return y
        mirrored = 2 * x - y
        if np.any(boxed := np.isfinite(high - low)):  # Between two faces, repeated mirroring is a triangular wave.
            base, period = np.where(boxed, low, 0), np.where(boxed, 2 * (high - low), 1)
            folded = base + jnp.abs(y - base - period * jnp.round((y - base) / period))
            mirrored = jnp.where(boxed, folded, mirrored)
        return jnp.where((x == y) | ((noise == 0) & (drift * (x - y) >= 0)), y, mirrored)

    vectors = *np.asarray(sde.domain, real_dtype()), face, sde.ito_drift_at(t, face), noise.reshape(sde.dim, -1).sum(1)
    return jax.tree.map(meet, free, *map(split, vectors))
