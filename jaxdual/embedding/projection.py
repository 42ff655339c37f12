"""Variable projection: output weights are solved for exactly, so the optimiser sees only the hidden ones."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .. import linalg, loops
from ..arrays import matmul
from ..least_squares import Quadratic, gauss_newton
from .matching import Layers, Orthogonal, Taylor

_THREADED = 8192  # entries of a matrix from which OpenBLAS shares its matrix-vector products among threads


class Projected(eqx.Module):
    """½ min over q of |Φ(θ) q − b|² + ridge² |q|², as a function of the flat hidden weights θ."""

    match: Orthogonal | Taylor
    ridge: Array
    widths: tuple[int, ...] = eqx.field(static=True)  # the inputs, then the hidden layers

    def layers(self, flat: Array) -> Layers:
        shapes = layer_shapes(self.widths)
        parts = jnp.split(flat, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]

    def solve(self, flat: Array) -> tuple[Array, Array, Array]:
        """The output weights, the residual with the ridge's rows last, and an orthonormal basis of the columns."""
        matrix, wanted = self._system(flat)
        basis, triangle = qr(matrix)
        weights = matmul(basis.T, wanted)
        return linalg.solve_triangular(triangle, weights), matmul(basis, weights) - wanted, basis

    def cost(self, flat: Array) -> Array:
        """The cost, for `jax.grad`. At the best q its derivative through q vanishes, so none is taken."""
        matrix, wanted = self._system(flat)
        return jnp.sum((matmul(matrix, self.solve(jax.lax.stop_gradient(flat))[0]) - wanted) ** 2) / 2

    def quadratic(self, flat: Array) -> Quadratic:
        """The Gauss–Newton model with Kaufman's Jacobian: ∂(Φq)/∂θ at fixed q, less its part along the columns."""
        mix, residual, basis = self.solve(flat)
        units, rows = self.widths[-1], len(self.match.wanted)

        def project(slopes: Array) -> Array:
            slopes = jnp.pad(slopes.reshape(rows, -1), ((0, len(mix)), (0, 0)))
            return slopes - matmul(basis, matmul(basis.T, slopes))

        if isinstance(match := self.match, Orthogonal) and len(self.widths) > 2:
            at_node = lambda flat, inputs: matmul(match.features(self.layers(flat), inputs), mix[:units])
            slopes = jax.vmap(jax.jacrev(at_node), (None, 0))(flat, match.inputs)
            jacobian = project(match.roots[:, None, None] * slopes)
            return gauss_newton(residual.ravel(), jacobian.reshape(-1, flat.size))

        # A weight moves one column only, so all outputs share one Jacobian, up to a factor q for each unit.
        slopes = project(jax.vmap(jax.jacfwd(self.match.unit), out_axes=1)(self.layers(flat)[0]))
        factors = jnp.repeat(mix[:units], self.widths[0] + 1, axis=0)
        gradient = jnp.sum(matmul(slopes.T, residual) * factors, 1)
        return jnp.sum(residual**2) / 2, gradient, matmul(slopes.T, slopes) * matmul(factors, factors.T)

    def _system(self, flat: Array) -> tuple[Array, Array]:
        columns = jnp.concatenate([self.match.columns(self.layers(flat)), self.match.fixed_columns], 1)
        count = columns.shape[1]
        matrix = jnp.concatenate([columns, self.ridge * jnp.eye(count, dtype=flat.dtype)])
        return matrix, jnp.pad(self.match.wanted, ((0, count), (0, 0)))


def layer_shapes(widths: tuple[int, ...]) -> list[tuple[int, int]]:
    """The shape of each hidden layer, bias included."""
    return [(units, inputs + 1) for inputs, units in zip(widths, widths[1:], strict=False)]


def qr(matrix: Array) -> tuple[Array, Array]:
    """The thin QR factors of a tall matrix of full rank.

    Threaded LAPACK waits for all its threads several times for each column, which all but stops a fit on a busy
    machine. So a large matrix goes through Gram–Schmidt, applied twice, which is as accurate.
    """
    if matrix.size <= _THREADED:
        return linalg.qr(matrix)

    def extend(j: Array, rows: Array) -> Array:
        column = matrix[:, j]
        for _ in range(2):
            column -= matmul(matmul(rows, column), rows)
        return rows.at[j].set(column / jnp.linalg.norm(column))

    rows = loops.fori_loop(0, matrix.shape[1], extend, jnp.zeros_like(matrix.T))
    return rows.T, jnp.triu(matmul(rows, matrix))
