"""Wiener paths that are spread more evenly than independent ones, so that a mean needs far fewer of them.

The time is cut into a few segments. The increments over them come from Sobol's sequence, slowest mode first. Within a
segment, a Brownian bridge is filled in with ordinary normals, and with their negatives for a twin path. Each path is
still a Wiener path. The paths form groups, each with a random shift of the sequence. Groups are independent, so the
scatter of their means gives the standard error.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, UInt32
lazy from scipy.stats import qmc

from ..arrays import AnyArray, matmul, real_dtype
from .noise import threefry

GROUPS = 32  # With so many, a normal mean is 4 of their standard errors out once in 2,700 times.
BLOCK = 2 * GROUPS  # Paths come in blocks that share one point of the sequence: one for each group, and then the twins.
SEGMENTS = 8
_SOBOL_BITS, _INDEX_BITS = 14, 26  # After so many bits of a point's index, the sequence is repeated with a new shift.
_SHIFTS = np.uint32(0xA4093822)  # Digits of π, which keep the shifts apart from the normals.


class Strata(NamedTuple):
    """The direction numbers: a point is the exclusive or of those whose bit is set in its index."""

    directions: UInt32[AnyArray, "bits segments width"]

    @staticmethod
    @functools.lru_cache(16)
    def of_width(width: int) -> Strata:
        """For so many normals in a step."""
        points = (qmc.Sobol(SEGMENTS * width, bits=32, seed=0).random_base2(_SOBOL_BITS) * 2**32).astype(np.uint32)
        shifts = np.random.default_rng(0).integers(2**32, size=(_INDEX_BITS - _SOBOL_BITS, points.shape[1]))
        directions = np.concatenate([points[2 ** np.arange(_SOBOL_BITS)] ^ points[:1], shifts.astype(np.uint32)])
        return Strata(directions.reshape(_INDEX_BITS, SEGMENTS, width))

    def increments(
        self, seed: UInt32[Array, "2"], streams: Int[AnyArray, " paths"]
    ) -> Float[Array, "segments width paths"]:
        """A standard normal for each segment."""
        index, bits = (streams[::BLOCK] // BLOCK).astype(np.uint32), np.arange(_INDEX_BITS, dtype=np.uint32)
        terms = self.directions[..., None] * ((index[None] >> bits[:, None]) & 1)[:, None, None]
        points = jax.lax.reduce(terms, np.uint32(0), jax.lax.bitwise_xor, (0,))
        axes = np.arange(points[..., 0].size, dtype=np.uint32).reshape(*points.shape[:2], 1, 1)
        shifts, _ = threefry(seed ^ _SHIFTS, axes, np.arange(GROUPS, dtype=np.uint32).reshape(1, 1, 1, -1))

        # The nearer end is measured from, so that float32 keeps the digits of both tails.
        words = points[..., None] ^ shifts
        is_upper = words >> 31 == 1
        lower = jax.scipy.special.ndtri((jnp.where(is_upper, ~words, words).astype(jnp.float32) + 0.5) * 2.0**-32)
        modes = jnp.where(is_upper, -lower, lower).astype(real_dtype())

        odd = 2 * np.arange(SEGMENTS) + 1
        cosines = np.cos(np.pi * np.outer(odd, odd) / (4 * SEGMENTS)) * (2 / SEGMENTS) ** 0.5  # an orthogonal matrix
        found = matmul(cosines.astype(modes.dtype), modes.reshape(SEGMENTS, -1)).reshape(modes.shape)
        return jnp.stack([found, found], -2).reshape(*found.shape[:2], -1)


def without_twins(streams: Int[AnyArray, " paths"]) -> Int[AnyArray, " paths/2"]:
    """The paths for which normals are drawn."""
    return streams.reshape(-1, 2, GROUPS)[:, 0].reshape(-1)


def bridged(
    increments: Float[Array, "segments width paths"],
    remainder: Float[Array, "width paths"],
    drawn: Float[Array, "parts*width paths/2"],
    number: Array,
    total: Int[AnyArray, ""] | int,
) -> tuple[Float[Array, "parts*width paths"], Float[Array, "width paths"]]:
    """The normals of the step `number` out of `total`, and the sum that is left for the rest of its segment.

    A step may be taken in several parts. Their sum is guided, and they keep the differences that were drawn.
    """
    drawn = drawn.reshape(-1, len(remainder), drawn.shape[1] // GROUPS, GROUPS)
    parts = jnp.stack([drawn, -drawn], -2).reshape(len(drawn), *remainder.shape)
    segment = number * SEGMENTS // total
    first, end = (-(-which * total // SEGMENTS) for which in (segment, segment + 1))
    left = (end - number).astype(drawn.dtype)
    remainder = jnp.where(number == first, increments[segment] * jnp.sqrt(left), remainder)
    free = sum(parts) / len(parts) ** 0.5
    guided = remainder / left + jnp.sqrt(1 - 1 / left) * free
    return (parts + (guided - free)[None] / len(parts) ** 0.5).reshape(-1, remainder.shape[1]), remainder - guided


def group_means(values: Float[Array, "points paths *values"]) -> Float[Array, "points groups *values"]:
    """For whole blocks of paths."""
    return values.reshape(len(values), -1, GROUPS, *values.shape[2:]).mean(1)


def standard_error(means: Float[Array, "points groups *values"]) -> Float[Array, " points *values"]:
    return means.std(1, ddof=1) / GROUPS**0.5
