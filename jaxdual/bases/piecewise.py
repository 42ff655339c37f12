"""A function on a mesh, as a result holds it."""

from typing import NamedTuple

import equinox as eqx
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from ..arrays import AnyArray, beside, matmul, namespace
from ..model.region import Points
from ..tracing.tracers import without_derivatives
from .elements import Elements
from .series import Series

PerFace = Float[AnyArray, "*meshes 2 dim"]

_WALL_SLACK = 1e-6  # A point that lies beyond a wall by this share of its own size is on it, but for rounding.


class Mesh(NamedTuple):
    """The product of the elements of each axis. Flags are 1 or 0, since a mesh is differentiated with its function."""

    axes: tuple[Elements, ...]
    scale: Float[AnyArray, "*meshes dim"]  # a length over which the solution changes
    periodic: Float[AnyArray, "*meshes dim"]
    holds: PerFace  # whether the wall holds a value of its own, which may differ from that just inside
    # A density is read from its nodes only between the `inner` bounds. From there to a face without noise, it goes as
    # the distance to the power `exponents` − 1.
    inner: PerFace
    exponents: PerFace

    @property
    def walls(self) -> PerFace:
        return namespace(self).stack([axis.edges[..., np.array([0, -1])] for axis in self.axes], -1)

    def wrapped(self, x: Float[AnyArray, " points"], axis: int) -> Float[Array, "*meshes points"]:
        """One coordinate of some points, within the period if the axis has one."""
        xp, edges = namespace(self, x), self.axes[axis].edges
        x, start, period = beside(edges, x), edges[..., :1], edges[..., -1:] - edges[..., :1]
        return x - xp.where(self.periodic[..., axis, None] > 0, period * xp.floor((x - start) / period), 0)

    def covers(self, x: Points) -> Bool[AnyArray, " points"]:
        """Whether each point lies between the walls."""
        (lower, upper), slack = self.walls, _WALL_SLACK * namespace(x).abs(x)
        return ((self.periodic[None] > 0) | ((x >= lower[None] - slack) & (x <= upper[None] + slack))).all(1)


class Piecewise(Series):
    """The `coefficients` are the values at the nodes and on the walls, and `lattice.order` is the degree."""

    frame: Mesh  # type: ignore[assignment]
    is_for_a_point: bool = eqx.field(static=True, default=False)  # whether only one start was asked for

    @property
    def sizes(self) -> tuple[int, ...]:
        """How many values each axis has."""
        return tuple(axis.number * (self.lattice.order + 1) + 2 for axis in self.frame.axes)

    def __call__(self, x: Points, absolute: bool = False) -> Float[Array, "*series points outputs"]:
        tables = [self._table(x[:, axis], axis) for axis in range(self.lattice.dim)]
        values, lead = self.coefficients, self.coefficients.shape[:-2]
        if absolute:
            tables, values = [abs(table) for table in tables], abs(values)
        values = matmul(values.reshape(*lead, -1, self.sizes[-1]), tables[-1].swapaxes(-1, -2))
        for size, table in zip(self.sizes[-2::-1], tables[-2::-1], strict=True):
            values = (values.reshape(*lead, -1, size, len(x)) * table.swapaxes(-1, -2)[..., None, :, :]).sum(-2)
        return values.swapaxes(-1, -2)

    @property
    def cost(self) -> int:
        outputs = self.coefficients.shape[-2]
        return outputs * (1 + self.coefficients.shape[-1] // self.sizes[-1]) + sum(self.sizes)

    def _table(self, x: Float[AnyArray, " points"], axis: int) -> Float[Array, "*series points values"]:
        """On a wall that holds a value, that is read. The slope is still the one from inside."""
        mesh, elements = self.frame, self.frame.axes[axis]
        xp, x = namespace(mesh, x), mesh.wrapped(x, axis)
        table = elements.reading(self.lattice.order + 1, x)
        is_low = (x <= elements.edges[..., :1]) & (mesh.holds[..., :1, axis] > 0)
        is_high = (x >= elements.edges[..., -1:]) & (mesh.holds[..., 1:, axis] > 0)
        places = beside(table, np.arange(self.sizes[axis]))
        on_wall = (places == xp.where(is_low, 0, self.sizes[axis] - 1)[..., None]).astype(table.dtype)
        return xp.where((is_low | is_high)[..., None], on_wall + (table - without_derivatives(table)), table)
