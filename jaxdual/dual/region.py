"""The starting points that the caller cares about."""

import functools
from typing import Any

import equinox as eqx
import numpy as np
from jax import Array

from .host import namespace


class Region(eqx.Module):
    """The ellipsoid about `center` with half-axes `radius`, cut to the box from `lower` to `upper`."""

    center: Array
    radius: Array
    lower: Array
    upper: Array

    @property
    def faces(self) -> Any:
        """`lower` and `upper`, shape `(2, dim)`."""
        return namespace(self.lower, self.upper).stack([self.lower, self.upper])

    def in_domain(self, x: Any) -> Any:
        slack = 1e-6 * self.radius
        return ((x >= self.lower - slack) & (x <= self.upper + slack)).all(-1)

    def contains(self, x: Any) -> Any:
        """Whether each point of shape `(..., dim)` lies in the region, to rounding."""
        return ((((x - self.center) / self.radius) ** 2).sum(-1) <= 1 + 1e-5) & self.in_domain(x)

    def probes(self, count: int | None = None) -> Any:
        """Fixed, well-spread points of the region, shape `(n, dim)`. A third of them lie on its rim."""
        xp, dim = namespace(self.center, self.radius, self.lower, self.upper), self.center.shape[-1]
        # Spread the points over the part that the domain leaves, and draw them in to the ellipsoid.
        anchor = xp.clip(self.center, self.lower, self.upper)
        unit = unit_ball(dim, count or (256 if dim == 1 else 512)).astype(self.radius.dtype)
        low = xp.maximum(self.center - self.radius, self.lower)
        high = xp.minimum(self.center + self.radius, self.upper)
        if dim == 1:
            return low + (high - low) * (unit + 1) / 2
        step = (xp.clip(anchor + self.radius * unit, low, high) - anchor) / self.radius
        offset = (anchor - self.center) / self.radius
        a, b, c = (step**2).sum(-1) + 1e-30, (step * offset).sum(-1), (offset**2).sum(-1) - 1
        share = xp.clip((xp.sqrt(xp.maximum(b * b - a * c, 0)) - b) / a, 0, 1)
        return anchor + self.radius * step * share[:, None]


@functools.cache
def unit_ball(dim: int, count: int) -> np.ndarray:
    """About `count` points, denser toward the rim, where a polynomial's error is largest."""
    if dim == 1:
        return np.sin(np.linspace(-np.pi / 2, np.pi / 2, count | 1))[:, None]
    k = np.arange(count)
    radii = np.sin(np.pi / 2 * np.minimum(1.5 * k / count, 1) ** 0.6)
    if dim == 2:
        angle = k * np.pi * (3 - np.sqrt(5))
        directions = np.column_stack([np.cos(angle), np.sin(angle)])
    else:
        directions = np.random.default_rng(0).standard_normal((count, dim))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return np.concatenate([radii[:, None] * directions, np.eye(dim), -np.eye(dim)])
