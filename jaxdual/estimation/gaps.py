"""The few gaps at which the moments are solved, and how they serve all the gaps in the data."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from ..arrays import AnyArray, Flag, Scalar, matmul, namespace, surely
from .transitions import Transitions

NODES = 16  # So many distinct gaps are solved for one by one. More are interpolated, at first between as many nodes.


class Gaps(eqx.Module):
    """Either the data's distinct gaps, or Chebyshev points between their extremes.

    The Chebyshev variable is s = log(1 + Δ/scale), which follows short gaps and tames long ones. What is interpolated
    is a moment of the increment divided by s, so that short gaps keep their relative accuracy.
    """

    nodes: Float[AnyArray, " nodes"]
    scale: Float[AnyArray, ""]
    distinct: Flag

    def between(self, low: Scalar, high: Scalar) -> Gaps:
        """As many nodes, for the gaps from `low` to `high` alone."""
        xp, size = namespace(self, low, high), len(self.nodes)
        spread = _spread(low, xp.maximum(high, 1.01 * low), self.scale, size)
        nodes = xp.where(self.distinct, xp.clip(self.nodes, low, high), spread)
        return Gaps(nodes.astype(self.nodes.dtype), self.scale, self.distinct)

    def weights(self, gap: Float[AnyArray, " n"]) -> tuple[Array, Array]:
        """The nodes' weights `(nodes, n)` in each gap's value, and `(2, nodes, n)` in its last two Chebyshev terms."""
        size = len(self.nodes)
        nearest = jnp.arange(size)[:, None] == jnp.argmin(jnp.abs(self.nodes[:, None] - gap[None]), 0)[None]
        if size < NODES:
            return nearest.astype(gap.dtype), jnp.zeros((2, size, 1), gap.dtype)
        s, known = jnp.log1p(gap / self.scale), jnp.log1p(self.nodes / self.scale)
        y = (2 * s - known[0] - known[-1]) / jnp.where(self.distinct, 1, known[-1] - known[0])  # s, mapped to [−1, 1]
        terms = [jnp.ones_like(y), y]  # the Chebyshev polynomials there
        while len(terms) < size:
            terms.append(2 * y * terms[-1] - terms[-2])
        # This turns the values at the nodes into the coefficients of those polynomials.
        transform = np.linalg.inv(np.polynomial.chebyshev.chebvander(_chebyshev(size), size - 1)).astype(gap.dtype)
        ratio = s[None] / known[:, None]
        weights = matmul(transform.T, jnp.stack(terms)) * ratio
        tail = transform[-2:, :, None] * ratio[None]
        return jnp.where(self.distinct, nearest.astype(gap.dtype), weights), jnp.where(self.distinct, 0, tail)


def distinct_gaps(
    gap: Float[AnyArray, " n"], valid: Bool[AnyArray, " n"], resolution: Scalar, most: int
) -> tuple[Float[AnyArray, " nodes"], Flag]:
    """Up to `most` gaps that differ by more than rounding, and whether they are all. Traced gaps give just `most`."""
    xp = namespace(gap, valid, resolution)
    left = valid
    found: list[AnyArray] = []
    while len(found) < most and not surely(~left.any()):
        # The shortest gap that is left, and all within rounding of it, are replaced by their mean.
        least = xp.min(xp.where(left, gap, xp.max(gap)))
        group = left & (gap <= least * (1 + 4 * xp.finfo(gap.dtype).eps) + xp.minimum(resolution, least / 10))
        found.append(least + xp.sum(xp.where(group, gap - least, 0)) / xp.maximum(xp.sum(group), 1).astype(gap.dtype))
        left = left & ~group
    return xp.stack(found).astype(gap.dtype), ~left.any()


def choose_gaps(data: Transitions, resolution: Scalar, size: int = NODES) -> Gaps:
    """The distinct gaps if there are at most `size`, else `size` nodes for interpolation."""
    xp = namespace(data)
    nodes, distinct = distinct_gaps(data.gap, data.valid, resolution, size)
    scale = data.mean(data.gap)
    spread = _spread(data.gap.min(), data.gap.max(), scale, len(nodes))
    return Gaps(xp.where(distinct, nodes, spread).astype(nodes.dtype), scale, distinct)


def _spread(low: Scalar, high: Scalar, scale: Float[AnyArray, ""], size: int) -> Float[AnyArray, " nodes"]:
    """Chebyshev points in s, as gaps."""
    xp = namespace(low, high, scale)
    low, high = xp.log1p(low / scale), xp.log1p(high / scale)
    return scale * xp.expm1(low + (high - low) * (_chebyshev(size).astype(scale.dtype) + 1) / 2)


def _chebyshev(size: int) -> np.ndarray:
    return -np.cos(np.linspace(0, np.pi, size))
