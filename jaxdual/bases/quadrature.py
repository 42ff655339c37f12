"""The generator by quadrature, for a model whose coefficients are any functions.

Where a polynomial lattice multiplies by powers of x, this multiplies by the coefficients' values on a grid. Integrating
the second derivatives by parts would leave out their flux through the walls, which is the reflecting condition.
Subtracting that flux does the same without differentiating the covariance.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from ..arrays import AnyArray, Scalar
from ..model.dynamics import Dynamics, covariance_of
from .operator import Operator

Counts = tuple[int, ...]  # how many derivatives a term takes along each axis
Fields = dict[Counts, Float[Array, "*nodes"]]  # the coefficient of each term on the grid, times the weights


class Axis(NamedTuple):
    """A quadrature rule in a basis's coordinate ξ. The first and the last node are the walls, and have no weight."""

    x: Float[AnyArray, " nodes"]
    weights: Float[AnyArray, " nodes"]
    slope: Float[AnyArray, " nodes"]  # dx/dξ
    bend: Float[AnyArray, " nodes"]  # d²x/dξ² over dx/dξ
    tables: Float[AnyArray, "3 order+1 nodes"]  # the basis functions, and their first two derivatives in ξ
    tests: Float[AnyArray, "order+1 nodes"]  # the dual basis, whose integrals against a function are its coefficients
    stops: Scalar  # 1 if a drift that leads out stops at the walls, and 0 if not
    faces: Bool[AnyArray, " 2"]  # whether each wall is a face of the domain
    silent: Bool[AnyArray, " 2"]  # whether each wall is a face that no noise crosses

    @property
    def normal(self) -> Float[np.ndarray, " nodes"]:
        """Outward at the walls, and 0 elsewhere."""
        return np.concatenate([[-1], np.zeros(len(self.x) - 2), [1]]).astype(self.x.dtype)

    def at_walls(self, pair: Bool[AnyArray, " 2"]) -> Bool[Array, " nodes"]:
        """A flag for the lower and the upper wall, laid out along the nodes."""
        return jnp.where(self.normal < 0, pair[0], pair[1])


class Grid(NamedTuple):
    """The product of one rule for each axis."""

    axes: list[Axis]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis.x) for axis in self.axes)

    def points(self) -> Float[Array, "points dim"]:
        return jnp.stack(jnp.meshgrid(*(axis.x for axis in self.axes), indexing="ij"), -1).reshape(-1, len(self.axes))

    def project(self, function: Callable[[Array], Array]) -> Float[Array, " outputs *orders"]:
        """The coefficients of a function that returns a vector, with one axis for each of the state's."""
        values = jax.vmap(function)(self.points()).T.reshape(-1, *self.shape)
        return _contract(values, [axis.tests.T * axis.weights[:, None] for axis in self.axes])

    def operator(self, dynamics: Dynamics, t: Scalar, order: Scalar) -> GridOperator:
        """The generator at time `t`, for polynomials up to `order`."""
        return GridOperator(self, self.fields(dynamics, t, order))

    def fields(self, dynamics: Dynamics, t: Scalar, order: Scalar) -> Fields:
        """The generator's coefficients in ξ, by Itô's formula, with the terms of the walls."""
        axes, dim = self.axes, len(self.axes)
        drift, noise, discount = dynamics.at_each(t, self.points())
        drift, covariance, discount = (
            part.reshape(*self.shape, *part.shape[1:]) for part in (drift, jax.vmap(covariance_of)(noise), discount)
        )

        def along(i: int, values: AnyArray) -> AnyArray:
            """Values on the nodes of axis i, shaped to broadcast against the grid."""
            return values.reshape([-1 if j == i else 1 for j in range(dim)])

        def weight(wall: int | None = None) -> AnyArray:
            """The rule for the volume, or for the outward flux through the two walls of one axis."""
            rules = (along(i, axis.normal / 2 if i == wall else axis.weights) for i, axis in enumerate(axes))
            return functools.reduce(jnp.multiply, rules)

        def diffusivity(i: int, j: int) -> Array:
            return covariance[..., i, j] / (2 * along(i, axes[i].slope) * along(j, axes[j].slope))

        counts = lambda *differentiated: tuple(differentiated.count(i) for i in range(dim))
        found = {counts(): -discount * weight()} if dynamics.discounted else {}
        for i, axis in enumerate(axes):
            speed = drift[..., i] / along(i, axis.slope) - diffusivity(i, i) * along(i, axis.bend)
            # A drift that leads out is stopped within the layer of the last node, which keeps the scheme stable.
            layer = 2 / (order + 1) ** 2
            outflow = axis.stops * jnp.maximum(speed * along(i, axis.normal), 0) * layer
            # The wall is read a hair inside, so at a silent face the flux is set to the 0 that it should be.
            flux = jnp.where(along(i, axis.at_walls(axis.silent)), 0, diffusivity(i, i))
            found[counts(i)] = speed * weight() - (flux + outflow) * weight(i)
            found[counts(i, i)] = diffusivity(i, i) * weight()
        for i, j in itertools.permutations(range(dim), 2) if dynamics.correlated else ():
            found[counts(i, j)] = 2 * diffusivity(i, j) * weight()
            # A face of the domain reflects along its normal. Other walls take the conormal, which is always stable.
            is_face = along(i, axes[i].at_walls(axes[i].faces))
            found[counts(j)] -= jnp.where(is_face, 0, diffusivity(i, j) * weight(i))
        return found


class GridOperator(Operator):
    """Differentiate, go to the grid, multiply by the `fields`, and project."""

    grid: Grid
    fields: Fields

    def apply(self, v: Float[Array, "rows states"]) -> Float[Array, "rows states"]:
        axes = self.grid.axes
        # Derivatives that agree along their first axes share that part of the work.
        partial: Fields = {(): v.reshape(len(v), *(len(axis.tests) for axis in axes))}
        for i, axis in enumerate(axes):
            needed = sorted({counts[: i + 1] for counts in self.fields})
            partial = {key: jnp.tensordot(partial[key[:-1]], axis.tables[key[-1]], (1, 0)) for key in needed}
        values = sum(field[None] * partial[counts] for counts, field in self.fields.items())
        return _contract(jnp.asarray(values), [axis.tests.T for axis in axes]).reshape(len(v), -1)

    def dense(self) -> Float[Array, "states states"]:
        """Summing over one axis of the grid at a time keeps the cost below that of factorising the result."""
        axes, fields = self.grid.axes, self.fields
        dim, size = len(axes), len(axes[0].tests)
        for i in reversed(range(dim)):
            # Terms that differ only along this axis are summed by the same product, with their nodes end to end.
            merged = {}
            for key in sorted({counts[:i] for counts in fields}):
                own = [counts for counts in fields if counts[:i] == key]
                trials = jnp.concatenate([axes[i].tables[counts[i]] for counts in own], 1)
                tests = jnp.tile(axes[i].tests, (1, len(own)))
                values = jnp.concatenate([fields[counts] for counts in own], i)
                if dim == 1:
                    return (tests * values[None]) @ trials.T
                merged[key] = jnp.tensordot(values, tests[:, None] * trials[None], (i, 2))
            fields = merged
        rows_then_columns = [*range(2 * dim - 2, -1, -2), *range(2 * dim - 1, 0, -2)]
        return fields[()].transpose(rows_then_columns).reshape(size**dim, size**dim)


def _contract(values: Array, matrices: list[AnyArray]) -> Array:
    """Contract every axis but the first with its matrix."""
    for matrix in matrices:
        values = jnp.tensordot(values, matrix, (1, 0))
    return values
