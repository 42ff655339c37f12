"""Standard normals as a pure function of (key, path, position), in one vectorised kernel.

The bits are Threefry-2x32 with all 20 rounds (Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as
1, 2, 3"), the generator behind JAX's default keys. It is written out because JAX's own lowers to a loop on the CPU,
which cannot be fused. The Box–Muller transform turns each 64 bits into two float32 normals.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Complex64, Float, Int, UInt32

from ..arguments import as_key
from ..arrays import AnyArray, fetched
from ..tracing import inlining
from .grid import MAX_STEPS

Seed = UInt32[AnyArray, "2"] | tuple[Array, Array]  # two words, which may differ from counter to counter

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
_OFFSET = np.array([0x243F6A88, 0x85A308D3], np.uint32)  # Digits of π: keeps these streams apart from JAX's.
_OTHER = np.array([0x13198A2E, 0x03707344], np.uint32)  # The next digits of π.
_NEXT_SEED = np.uint32(0x9E3779B9)  # It is odd, so 2³² of its multiples all differ.


def seed_of(key: object) -> UInt32[Array, "2"]:
    """The two words that key the generator, from one JAX key."""
    return words_of(key) ^ _OFFSET


def words_of(key: object) -> UInt32[Array, "2"]:
    """The key's own two words."""
    return fetched(jax.random.key_data(as_key(key)))[-2:]


def uniforms(seed: Seed, shape: tuple[int, ...]) -> Float[Array, "*shape"]:
    """Numbers between 0 and 1. Unlike those of `jax.random`, they can be drawn without compiling anything."""
    counters = np.arange(math.prod(shape), dtype=np.uint32).reshape(shape)
    return threefry(seed, 0 * counters, counters)[0].astype(float) * 2.0**-32


def other_seed(seed: UInt32[Array, "2"]) -> UInt32[Array, "2"]:
    """A seed whose normals are independent of this one's."""
    return seed ^ _OTHER


def threefry(seed: Seed, left: AnyArray, right: AnyArray) -> tuple[Array, Array]:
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


@inlining.jit
def normal_pairs(seed: Seed, path: Int[AnyArray, "..."], position: Int[AnyArray, "..."]) -> Array:
    """The pair of normals at each `position` of each `path`. The two integer arrays broadcast."""
    return box_muller(*threefry(seed, jnp.asarray(path, jnp.uint32), jnp.asarray(position, jnp.uint32)))


def normals_of_steps(
    seed: UInt32[Array, "2"], paths: Int[AnyArray, " paths"], numbers: Int[Array, " pairs"], width: int
) -> Complex64[Array, "pairs width paths"]:
    """`width` normals for each path and step. The pair numbered k holds those of steps 2k and 2k + 1.

    Positions have 32 bits. Each time that a path uses them up, it goes on with a new seed.
    """
    pairs, per_seed = numbers.astype(jnp.uint32)[:, None, None], 2**32 // width
    words: Seed = seed
    if 2 * per_seed < MAX_STEPS:
        seeds, pairs = jnp.divmod(pairs, np.uint32(per_seed))
        words = seed[0] + seeds * _NEXT_SEED, seed[1]
    positions = pairs * np.uint32(width) + np.arange(width, dtype=np.uint32)[None, :, None]
    return normal_pairs(words, paths[None, None], positions)
