"""The variables of a basis that moves with the paths: each is the state's own, or its logarithm."""

from typing import NamedTuple

from jaxtyping import Float

from ..arrays import AnyArray, beside, namespace
from ..model.region import Region, Vector


class Chart(NamedTuple):
    """The placement of a moving basis: which variables it takes the logarithm of."""

    scale: Vector  # a distance over which the solution changes little, or the region's radius
    logged: Vector  # 1 or 0. The logarithm is that of the distance above the lower face, or else above 0.

    def curvature(self, region: Region) -> Vector:
        """b in x = center + (exp(b y) − 1) / b, where y is the basis's variable."""
        xp = namespace(self, region)
        return self.logged / xp.where(self.logged > 0, region.center - floor_of(region), 1)


def floor_of(region: Region) -> Vector:
    """The value that a variable's logarithm is measured from."""
    xp = namespace(region)
    return xp.where(xp.isfinite(region.lower), region.lower, 0)


def to_chart(offset: Float[AnyArray, "... dim"], curvature: Vector) -> Float[AnyArray, "... dim"]:
    """y at x − center."""
    xp, b = namespace(offset, curvature), beside(offset, curvature)
    return xp.where(b > 0, xp.log1p(b * offset) / xp.where(b > 0, b, 1), offset)
