"""A law in the moving frame as masses on the nodes of a grid.

The masses move by the transpose of a generator of finite differences. So the result is that of the backward equation
on the same grid, and is accurate if the expectation is smooth where the paths are, however the law itself is shaped.
An error far from the paths stays there, since each node is coupled only to its neighbours.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ..arrays import AnyArray, real_dtype, take
from ..propagators.stepping import STEP_WORK
from .in_frame import Carrier, Fields, Motion, Nodes, Vectors

_HALF_STENCIL = 6  # neighbours on each side, for differences of order 12
FEWEST_NODES = 2 * _HALF_STENCIL + 9  # on an axis, so that a whole stencil fits round each start
# An axis is evenly spaced in asinh(z / core), as far out as its reach. The check's is wider, and so coarser.
_CORE, _REACH, _WIDENINGS = 3.0, 14.0, (1.0, 1.2)
_INNER = 0.75  # of the reach. The second check reads `f` no further out, to show the mass that the rim has stopped.
_FIRST_WIDTH = 3.0  # About as far as paths spread: a wide frame takes longer steps, and the law need not be resolved.
# Nodes far from the paths must not shorten the steps, so speeds and variances there are cut to these multiples of the
# frame's own rate. The check's are lower.
_MOST_SPEED, _MOST_VARIANCE = (10.0, 8.5), 4.0
# The frame widens to keep the tails on the grid, by the moment of (|z| / 3.5)⁶ z zᵀ. For a normal law that is 0.1.
_TAIL_START, _TAIL_END, _TAIL_POWER = 3.5, 12.0, 6
_WORK_PER_NODE, _WORK_PER_PRODUCT = 3e-7, 2e-9  # Measured for a step; see `jaxdual.budget`.


class _Axis(NamedTuple):
    """The nodes of one axis, and matrices that act on values there."""

    z: Float[AnyArray, "*solves n"]
    spacing: Float[AnyArray, "*solves n"]
    # The first and the second derivative, and two dissipations. Times a speed, these turn the first derivative into an
    # upwind difference: of one order less, and of order 1.
    differences: Float[AnyArray, "*solves 4 n n"]
    core: Float[AnyArray, " *solves"]
    most_speed: Float[AnyArray, " *solves"]


class _Nodes(NamedTuple):
    """What is fixed at each node of the grid."""

    z: Nodes
    per_cell: Nodes  # one over the spacing
    normal: Float[Array, "1+dim nodes"]  # the weights of a normal law, and those times z
    tail_weight: Float[Array, " nodes"]
    is_near: Float[Array, " nodes"]  # 1 within half the reach


class Masses(Carrier):
    """A grid with the same nodes on each axis."""

    axis: _Axis
    dim: int = eqx.field(static=True)
    grid: _Nodes | None = None  # of one solve

    solves: ClassVar = len(_WIDENINGS)
    share_of_work: ClassVar = {}

    @classmethod
    def on_grid(cls, dim: int, order: int) -> Self:
        """With `order` + 1 nodes on each axis."""
        return cls(_axis(order + 1, real_dtype()), dim)

    def of_solve(self, number: Array) -> Self:
        axis = take(self.axis, number)
        on_grid = lambda values: jnp.stack(jnp.meshgrid(*[values] * self.dim, indexing="ij")).reshape(self.dim, -1)
        z, spacing = on_grid(axis.z), on_grid(axis.spacing)
        squares = (z**2).sum(0)
        normal = jnp.exp(-squares / 2) * spacing.prod(0)
        grid = _Nodes(
            z=z,
            per_cell=1 / spacing,
            normal=jnp.concatenate([normal[None], normal[None] * z]) / normal.sum(),
            tail_weight=(jnp.minimum(squares, _TAIL_END**2) / _TAIL_START**2) ** (_TAIL_POWER // 2),
            is_near=(squares < (_REACH / 2) ** 2).astype(z.dtype),
        )
        return dataclasses.replace(self, axis=axis, grid=grid)

    def first_width(self, least: float) -> float:
        return _FIRST_WIDTH

    def work_per_step(self, vectors: int) -> float:
        size = self.axis.z.shape[-1]
        per_node = self.dim * (_WORK_PER_NODE + vectors * size * _WORK_PER_PRODUCT)
        return 2 * STEP_WORK + size**self.dim * per_node

    @property
    def nodes(self) -> Nodes:
        assert self.grid is not None
        return self.grid.z

    @property
    def central_node(self) -> int:
        size = len(self.axis.z)
        return int(np.ravel_multi_index((size // 2,) * self.dim, (size,) * self.dim))

    def started_at(self, z: Nodes) -> Float[Array, "states nodes"]:
        """The weights of Lagrange's interpolation on the nearest nodes."""
        axis, size = self.axis, len(self.axis.z)
        places = (jnp.arcsinh(z / axis.core) / jnp.arcsinh(axis.z[-1] / axis.core) + 1) * (size - 1) / 2
        offsets, nearest = np.arange(-_HALF_STENCIL, _HALF_STENCIL + 1, dtype=z.dtype), jnp.round(places)
        powers = jnp.stack([(places - nearest) ** k for k in range(len(offsets))], -1)
        weights = powers @ _taylor_weights(_HALF_STENCIL).astype(z.dtype)
        is_at = (nearest[..., None] + offsets[None, None])[:, None] == np.arange(size, dtype=z.dtype)[
            None, :, None, None
        ]
        on_axes = jnp.where(is_at, weights[:, None], 0).sum(-1)
        return functools.reduce(lambda a, b: (a[:, None] * b[None]).reshape(-1, z.shape[1]), on_axes)

    def motion(self, fields: Fields, vectors: Vectors) -> Motion:
        assert self.grid is not None
        (z, per_cell, normal, tail_weight, is_near), inverse = self.grid, fields.inverse
        drift = _turned(inverse, fields.drift)
        covariance = _turned(inverse, _turned(inverse, fields.covariance).swapaxes(0, 1))
        drift, covariance = _once(
            jax.tree.map(lambda field: jnp.where(jnp.isfinite(field), field, 0), (drift, covariance))
        )

        # The frame turns with the drift's linear part. That is read under a normal law, which no ripple can disturb.
        projected, variance = drift @ normal.T, covariance @ normal[0]
        velocity, linear = projected[:, 0], projected[:, 1:]
        drift = _once(drift - velocity[:, None] - _turned(linear, z))
        rate = jnp.sqrt((((linear + linear.T) / 2) ** 2).sum() + fields.least_rate**2) + jnp.trace(variance) / 2

        # As the law bends, the rest of the drift grows to matter more than its linear part.
        masses, finest = vectors[0] / vectors[0].sum(), self.axis.spacing.min()
        bent = jnp.abs(sum((drift * per_cell / rate) ** 2) ** 3 @ (is_near * masses)) ** (1 / 6)
        most_crossings = self.axis.most_speed * rate * jnp.maximum(1 / finest, bent)  # of cells, in a unit of time

        # The frame follows the masses with that rest, and widens where they reach far out.
        flow = jnp.clip(drift, -most_crossings / per_cell, most_crossings / per_cell) * masses[None]
        lag, spreading, tails = flow.sum(1), flow @ z.T, (z * (tail_weight * masses)[None]) @ z.T
        widening = (spreading + spreading.T + variance + fields.least_widening) / 2
        widening += rate * tails / (1 + jnp.abs(tails).sum())
        drift -= lag[:, None] + _turned(widening, z)

        haste = sum(jnp.abs(drift) * per_cell) / most_crossings
        stiffness = sum(covariance[i, i] * per_cell[i] ** 2 for i in range(self.dim))
        noisiness = stiffness * finest**2 / (_MOST_VARIANCE * rate)
        # Where speeds are cut, the drift changes too abruptly for differences of high order to be stable.
        drift, quieting, blurred = _once(
            (drift / jnp.maximum(haste, 1)[None], 1 / jnp.maximum(noisiness, 1), jnp.clip(2 * haste - 1, 0, 1) ** 2)
        )
        change = self._transported(vectors, drift, covariance * quieting[None, None], blurred)
        usual = fields.discount @ normal[0]
        discount = usual + jnp.clip(fields.discount - usual, -most_crossings, most_crossings)
        return Motion(velocity + lag, linear + widening, change - discount[None] * vectors)

    def read(
        self, f: Callable[[Nodes], Float[Array, "outputs nodes"]], vectors: Vectors
    ) -> tuple[Float[Array, "2 outputs vectors"], Float[Array, " outputs"]]:
        inner = _INNER * self.axis.z[-1]
        values = jnp.stack([f(self.nodes), f(jnp.clip(self.nodes, -inner, inner))])
        values = jnp.where(jnp.isfinite(values), values, values[..., self.central_node, None])
        return values @ vectors.T, jnp.abs(values[1]) @ jnp.abs(vectors[0])

    def _transported(self, masses: Vectors, drift: Array, covariance: Array, blurred: Array) -> Vectors:
        """The transpose of the generator: each term's coefficient multiplies first, and its difference follows."""
        size = len(self.axis.z)

        def along(i: int, terms: list[Vectors]) -> Vectors:
            """The sum of so many of the differences along one axis, each of its own term, as one product."""
            joined = jnp.concatenate([term.reshape(len(term), *[size] * self.dim) for term in terms], 1 + i)
            matrix = self.axis.differences[: len(terms)].reshape(-1, size)
            return jnp.moveaxis(jnp.tensordot(joined, matrix, (1 + i, 0)), -1, 1 + i).reshape(masses.shape)

        change = jnp.zeros_like(masses)
        for i in range(self.dim):
            flux, moving = drift[i][None] * masses, jnp.abs(drift[i])[None] * masses
            for j in range(i + 1, self.dim):
                flux += along(j, [covariance[i, j][None] * masses])
            change += along(i, [flux, covariance[i, i][None] / 2 * masses, moving, blurred[None] * moving])
        return change


_once = jax.lax.optimization_barrier  # XLA would compute these again inside each kernel that reads them.


def _turned(matrix: Float[Array, "dim dim"], field: Float[AnyArray, " dim *nodes"]) -> Float[Array, " dim *nodes"]:
    """The matrix times the vector at each node, as sums that fuse with the work around them."""
    return jnp.stack([sum(row[j] * field[j] for j in range(len(field))) for row in matrix])


def _taylor_weights(half: int) -> Float[np.ndarray, "powers nodes"]:
    """From values at −half, …, half to the coefficients of the polynomial through them."""
    offsets = np.arange(-half, half + 1.0)
    lagrange = [np.polynomial.polynomial.polyfromroots(np.delete(offsets, i)) for i in range(len(offsets))]
    return np.transpose([p / np.polynomial.polynomial.polyval(x, p) for p, x in zip(lagrange, offsets, strict=True)])


@functools.lru_cache(16)
def _axis(size: int, dtype: np.dtype) -> _Axis:
    """Stencils shorten toward the ends, where a path that leads out is stopped."""
    angles = np.linspace(-1, 1, size) * np.arcsinh(_REACH / _CORE)
    step, (slope, curvature, upwind, blur) = angles[1] - angles[0], np.zeros((4, size, size))
    for i in range(size):
        half = max(min(_HALF_STENCIL, i, size - 1 - i), 1)
        columns, weights = np.clip(np.arange(i - half, i + half + 1), 0, size - 1), _taylor_weights(half)
        np.add.at(slope[i], columns, weights[1])
        np.add.at(curvature[i], columns, 2 * weights[2] - step * np.tanh(angles[i]) * weights[1])
        np.add.at(upwind[i], columns, weights[-1] * abs(weights[1, 0] / weights[-1, 0]) * -np.sign(weights[-1, half]))
        np.add.at(blur[i], np.clip([i - 1, i, i + 1], 0, size - 1), [0.5, -1, 0.5])

    cores = _CORE * np.array(_WIDENINGS)
    spacing = cores[:, None] * np.cosh(angles)[None] * step
    per_cell = 1 / spacing[..., None]
    differences = np.stack([slope * per_cell, curvature * per_cell**2, upwind * per_cell, blur * per_cell], 1)
    found = cores[:, None] * np.sinh(angles)[None], spacing, differences, cores, np.array(_MOST_SPEED)
    return _Axis(*(part.astype(dtype) for part in found))
