"""Standard normals as a pure function of (key, path, position), in one vectorised kernel.

The bits are Threefry-2x32 with all 20 rounds (Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as
1, 2, 3"), the generator behind JAX's default keys. It is written out because JAX's own lowers to a loop on the CPU,
which cannot be fused. The Box–Muller transform turns each 64 bits into two float32 normals.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arguments import as_key
from ..errors import is_traced

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
_OFFSET = np.array([0x243F6A88, 0x85A308D3], np.uint32)  # Digits of π: keeps these streams apart from JAX's.


def seed_of(key: Any) -> Any:
    """The two words that key the generator, from one JAX key."""
    words = key if as_key(key).shape else jax.random.key_data(key)
    return (words if is_traced(words) else np.asarray(words))[-2:] ^ _OFFSET


def threefry(seed: Array, left: Any, right: Any) -> tuple[Array, Array]:
    """Two random words for each counter `(left, right)`; all are uint32."""
    keys = seed[0], seed[1], seed[0] ^ seed[1] ^ _PARITY
    left, right = jnp.broadcast_arrays(left + keys[0], right + keys[1])
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            left = jax.lax.add(left, right)
            up, down = (
                jax.lax.shift_left(right, np.uint32(bits)),
                jax.lax.shift_right_logical(right, np.uint32(32 - bits)),
            )
            right = jax.lax.bitwise_xor(left, jax.lax.bitwise_or(up, down))
        left, right = left + keys[group % 3], right + (keys[(group + 1) % 3] + np.uint32(group))
    return left, right


def box_muller(first: Array, second: Array) -> Array:
    """Two independent normals from two words, as one complex64: XLA fuses a kernel only if it has one output.

    The radius uses all 32 bits where they matter, near 0, and so reaches √(66 ln 2) = 6.76. The angle covers half a
    turn, where short Taylor series are exact in float32, and one more bit gives the sign.
    """
    radius = jnp.sqrt(-2 * jnp.log((first.astype(jnp.float32) + 0.5) * 2.0**-32))
    radius = jnp.where(second & 1 == 0, radius, -radius)
    angle = jax.lax.bitcast_convert_type(second, jnp.int32).astype(jnp.float32) * (math.pi * 2.0**-32)
    square = angle * angle
    cosine, sine = jnp.zeros_like(angle), jnp.zeros_like(angle)
    for k in reversed(range(7)):
        cosine = cosine * square + (-1) ** k / math.factorial(2 * k)
        sine = sine * square + (-1) ** k / math.factorial(2 * k + 1)
    return jax.lax.complex(radius * cosine, radius * angle * sine)


@jax.jit
def normal_pairs(seed: Array, path: Any, position: Any) -> Array:
    """The pair of normals at each `position` of each `path`. The two integer arrays broadcast."""
    return box_muller(*threefry(seed, jnp.asarray(path, jnp.uint32), jnp.asarray(position, jnp.uint32)))
