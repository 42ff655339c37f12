"""Streamed statistics of the values on the paths, and the bound on the noise of their mean.

The bound has the form of the empirical Bernstein inequality, z·stderr + c·range/n. The second term stands for the
outcomes that are too rare to have been drawn. Where values have a heavy tail those outcomes lie far beyond the range
that was seen, so the range is extended by the tail's measured index.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

Values = Float[Array, "points values"]

DEVIATIONS = 4  # A normal mean is further than this many standard errors from the truth once in 16,000 times.
UNSEEN = 10  # An event that is expected this many times is missed as seldom, with probability e⁻¹⁰.
ROUNDINGS = 8  # How many roundings a state or a value may be off by.
FEWEST_PATHS = 256  # The error is judged on at least this many paths, as fewer don't show the shape of a tail.

_GROUPS = 128  # The largest deviations are found as the maxima of this many groups of paths, which needs no sorting.
_MOST_EXTREMES, _FEWEST_EXTREMES = 32, 4  # How many of those measure the tail.
_UNSEEN_GROWTH = 2.5  # See `Tail.extent`, which gives its measurement.
_HEAVY_INDEX, _INDEX_DEVIATIONS = 0.95, 1.5  # A tail is heavy if its index is so many standard errors above this.
_TAIL_SHARE = 8  # The tail is at most an eighth of the paths that deviate at all.


class Mean(NamedTuple):
    """The `mean` of the values on so many `paths`, and the sum of their `squares` about it."""

    paths: Float[Array, ""]
    mean: Values
    squares: Values

    @staticmethod
    def of(values: Float[Array, "points paths values"], live: Bool[Array, " paths"]) -> Mean:
        count = live.sum().astype(values.dtype)
        total = lambda terms: jnp.where(live[:, None], terms, 0).sum(1)
        mean = total(values) / jnp.maximum(count, 1)
        return Mean(count, mean, total((values - mean[:, None]) ** 2))

    def merge(self, other: "Mean") -> Mean:
        """The pairwise update of Chan, Golub and LeVeque."""
        count, shift = self.paths + other.paths, other.mean - self.mean
        share = other.paths / count
        return Mean(count, self.mean + share * shift, self.squares + other.squares + self.paths * share * shift**2)

    @property
    def stderr(self) -> Values:
        return jnp.sqrt(self.squares / self.paths / (self.paths - 1))


class Tail(NamedTuple):
    """The largest deviation from a central value in each group of paths, and how many paths deviate at all."""

    maxima: Float[Array, "points groups values"]
    deviating: Int[Array, "points values"]

    @staticmethod
    def of(sizes: Float[Array, "points paths values"], live: Bool[Array, " paths"], first: Array) -> Tail:
        """The tail of the sizes of the deviations on a chunk of paths, whose numbers begin at `first`."""
        sizes = jnp.where(live[:, None], sizes, 0)
        padded = jnp.pad(sizes, ((0, 0), (0, -len(live) % _GROUPS), (0, 0)))
        maxima = padded.reshape(len(sizes), -1, _GROUPS, sizes.shape[-1]).max(1)
        return Tail(jnp.roll(maxima, first, 1), (sizes > 0).sum(1, jnp.int32))

    def merge(self, other: "Tail") -> Tail:
        return Tail(jnp.maximum(self.maxima, other.maxima), self.deviating + other.deviating)

    def extent(self) -> tuple[Values, Values, Bool[Array, "points values"]]:
        """The largest deviation seen, the size to expect of those not seen, and whether a few paths carry the mean.

        Hill's estimate ξ is the mean logarithm of the k largest deviations over the next. A power tail has a mean only
        if ξ < 1, and an estimate that is clearly above that is refused. Below it, the growth exp(2.5 ξ²) kept the bound
        true in over 999 of 1,000 samples of 256 to 32,768 lognormal values, for logarithms with spreads from 1 to 6.
        """
        largest = jnp.moveaxis(self.maxima, 1, -1).astype(jnp.float32)  # XLA's fast `top_k` is for float32.
        logs = jnp.log(jax.lax.top_k(largest, _MOST_EXTREMES + 1)[0])
        count = jnp.clip(self.deviating // _TAIL_SHARE, 1, _MOST_EXTREMES)
        excess = logs - jnp.take_along_axis(logs, count[..., None], -1)
        extremes = count.astype(logs.dtype)
        index = (
            jnp.where(np.arange(_MOST_EXTREMES + 1, dtype=np.int32)[None, None] < count[..., None], excess, 0).sum(-1)
            / extremes
        )
        index = jnp.where(count >= _FEWEST_EXTREMES, jnp.nan_to_num(index, nan=jnp.inf), 0)
        seen = self.maxima.max(1)
        expected = seen * jnp.exp(_UNSEEN_GROWTH * index**2).astype(seen.dtype)
        return seen, expected, index > _HEAVY_INDEX * (1 + _INDEX_DEVIATIONS / jnp.sqrt(extremes))
