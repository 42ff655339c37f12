"""The starting points that the caller cares about."""

import functools

import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from ..arrays import AnyArray, Flag, beside, namespace
from ..pytrees import Struct

Vector = Float[AnyArray, " dim"]
Points = Float[AnyArray, "points dim"]

FACE_SLACK = 1e-6  # of the radius: a point so little beyond a face is on it, but for rounding in float32
_RIM_SLACK = 1e-5  # the same for the square of the distance from the centre
_CENTER_SLACK, _LEAST_UNIT = 1.2e-7, 1e-30
_GOLDEN_ANGLE = np.pi * (3 - np.sqrt(5))  # Its multiples spread points evenly around a circle.


class Region(Struct):
    """The ellipsoid about `center` with half-axes `radius`, cut to the box from `lower` to `upper`.

    Along an axis where the radius is 0, all its points have the centre's coordinate.
    """

    center: Vector
    radius: Vector
    lower: Vector
    upper: Vector

    @property
    def dim(self) -> int:
        return self.center.shape[-1]

    @property
    def unit(self) -> Vector:
        """The radius; or where that is 0, as much as float32 may have rounded the centre by."""
        xp = namespace(self)
        return xp.where(self.radius > 0, self.radius, _CENTER_SLACK * xp.abs(self.center) + _LEAST_UNIT)

    @property
    def is_point(self) -> Flag:
        return (self.radius == 0).all()

    def widened(self, least: Vector) -> Region:
        """With no half-axis shorter than `least`."""
        return Region(self.center, namespace(self, least).maximum(self.radius, least), self.lower, self.upper)

    @property
    def faces(self) -> Float[AnyArray, "2 dim"]:
        """`lower` and `upper`."""
        return namespace(self.lower, self.upper).stack([self.lower, self.upper])

    @property
    def corners(self) -> tuple[Vector, Vector]:
        """The lowest and the highest corner of a box around the region."""
        xp = namespace(self)
        return xp.maximum(self.center - self.radius, self.lower), xp.minimum(self.center + self.radius, self.upper)

    def clipped(self, x: Float[AnyArray, "*points dim"]) -> Float[Array, "*points dim"]:
        """The nearest points of the domain."""
        return namespace(self, x).clip(x, beside(x, self.lower), beside(x, self.upper))

    def in_domain(self, x: Float[AnyArray, "*points dim"]) -> Bool[Array, " *points"]:
        """Whether each point lies between the faces, to rounding."""
        slack = FACE_SLACK * self.radius
        return ((x >= beside(x, self.lower - slack)) & (x <= beside(x, self.upper + slack))).all(-1)

    def contains(self, x: Float[AnyArray, "*points dim"]) -> Bool[Array, " *points"]:
        """Whether each point lies in the region, to rounding."""
        scaled = ((x - beside(x, self.center)) / beside(x, self.unit)).clip(-2, 2)
        return ((scaled**2).sum(-1) <= 1 + _RIM_SLACK) & self.in_domain(x)

    def probes(self, count: int | None = None) -> Points:
        """About `count` fixed, well-spread points of the region. A third of them lie on its rim."""
        xp, (low, high) = namespace(self), self.corners
        unit = unit_ball(self.dim, count).astype(self.radius.dtype)
        if self.dim == 1:
            return low[None] + (high - low)[None] * (unit + 1) / 2
        # Spread the points over the part that the domain leaves, and draw them in to the ellipsoid.
        anchor, radius = self.clipped(self.center), self.unit[None]
        rays = (xp.clip(anchor[None] + radius * unit, low[None], high[None]) - anchor[None]) / radius
        shares = xp.clip(to_unit_sphere((anchor - self.center) / self.unit, rays), 0, 1)
        return anchor[None] + radius * rays * shares[:, None]


def to_unit_sphere(origin: Vector, rays: Float[AnyArray, "*rays dim"]) -> Float[Array, " *rays"]:
    """For each ray, the multiple s of it with |origin + s ray| = 1. It is the larger root of a s² + 2b s + c."""
    xp = namespace(origin, rays)
    a = xp.maximum((rays**2).sum(-1), 1e-30)  # A ray may be 0.
    b, c = (beside(rays, origin) * rays).sum(-1), (origin**2).sum() - 1
    return (xp.sqrt(xp.maximum(b**2 - a * c, 0)) - b) / a


@functools.cache
def unit_ball(dim: int, count: int | None = None) -> Float[np.ndarray, "points dim"]:
    """About `count` points, or a few hundred. They are denser toward the rim, where a polynomial's error is largest."""
    count = count or (256 if dim == 1 else 512)
    if dim == 1:
        return np.sin(np.linspace(-np.pi / 2, np.pi / 2, count | 1))[:, None]
    k = np.arange(count)
    radii = np.sin(np.pi / 2 * np.minimum(1.5 * k / count, 1) ** 0.6)  # The last third are 1.
    if dim == 2:
        directions = np.column_stack([np.cos(k * _GOLDEN_ANGLE), np.sin(k * _GOLDEN_ANGLE)])
    else:
        directions = np.random.default_rng(0).standard_normal((count, dim))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return np.concatenate([radii[:, None] * directions, np.eye(dim), -np.eye(dim)])
