"""A box of states, with a coordinate that is fine near the process and can reach far into a heavy tail."""

from typing import NamedTuple

from jax import Array
from jaxtyping import Bool, Float

from ..arrays import AnyArray, beside, namespace

PerAxis = Float[AnyArray, "*boxes dim"]

WALL_ROUNDINGS = 64  # A wall is read so many rounding units inside, where x log x and 1/x are still numbers.
_WHOLLY = 1e3  # So many times the scale from the origin, a map is logarithmic; so small a part of it is linear.
_WALL_SLACK = 1e-5  # A point so little beyond a wall is on it, but for rounding in float32.


class Box(NamedTuple):
    """The states between the *walls* `lower` and `upper`. A wall may lie on a face of the domain, or short of it.

    On each axis the coordinate ξ runs from −1 to 1, and is linear in asinh((x − origin) / scale). So it is linear in x
    within `scale` of the origin, and logarithmic far from it.
    """

    origin: PerAxis
    scale: PerAxis
    lower: PerAxis
    upper: PerAxis

    def span(self) -> tuple[PerAxis, PerAxis]:
        """The midpoint and the half-width of the inverse sine between the walls."""
        xp = namespace(self)
        low, high = (xp.arcsinh((wall - self.origin) / self.scale) for wall in (self.lower, self.upper))
        return (high + low) / 2, (high - low) / 2

    def lengths(self, otherwise: PerAxis) -> PerAxis:
        """Over which a solution changes: the scale, unless the map is wholly logarithmic or wholly linear."""
        is_mixed = (self.lower - self.origin < _WHOLLY * self.scale) & (
            self.scale < _WHOLLY * (self.upper - self.lower)
        )
        return namespace(self, otherwise).where(is_mixed, self.scale, otherwise)

    def coordinate(self, x: Float[AnyArray, "dim points"]) -> Float[Array, "*boxes dim points"]:
        """ξ at these states."""
        middle, half = self.span()
        x = beside(self.origin[..., None], x)
        angle = namespace(self, x).arcsinh((x - self.origin[..., None]) / self.scale[..., None])
        return (angle - middle[..., None]) / half[..., None]

    def position(self, xi: Float[AnyArray, "*boxes dim points"]) -> Float[Array, "*boxes dim points"]:
        """The inverse of `coordinate`."""
        middle, half = self.span()
        angle = middle[..., None] + half[..., None] * xi
        return self.origin[..., None] + self.scale[..., None] * namespace(angle).sinh(angle)

    def covers(self, x: Float[AnyArray, "points dim"]) -> Bool[Array, " points"]:
        """Whether each point lies between the walls."""
        return (abs(self.coordinate(x.T)) <= 1 + _WALL_SLACK).all(0)
