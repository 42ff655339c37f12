"""How paths lie in memory: in chunks that stay in cache, and with a short vector split into its axes."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike

from ..backend import states_at_once

_SAVED_PER_STATE = 256  # A chunk with many save times is made smaller, to hold at most this many times its states.
FEW_AXES = 6  # Up to this many axes each is its own array over the paths, so that every kernel vectorises along them.

Parts = tuple[Array, ...] | Array


def split(vector: ArrayLike) -> Parts:
    """One path's vector in the form in which the stepper carries it."""
    return tuple(vector[i] for i in range(len(vector))) if len(vector) <= FEW_AXES else vector  # type: ignore[arg-type, call-overload, index, return-value]


def join(parts: Parts) -> Array:
    """The inverse of `split`, for one path or many."""
    return jnp.stack(parts, -1) if isinstance(parts, tuple) else parts


def chunk_size(count: int, dim: int, saves: int) -> int:
    """How many of `count` paths to step together: nearly equal chunks, from few sizes so that few need compiling."""
    most = max(1, min(states_at_once() // max(dim, 2), states_at_once() * _SAVED_PER_STATE // (dim * saves)))
    size = -(-count // -(-count // most))
    grain = 2 ** max(size.bit_length() - 4, 0)
    return -(-size // grain) * grain
