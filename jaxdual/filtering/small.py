"""Linear algebra for the small matrices inside a filter's loop, where a call to LAPACK would cost more than the work.

A covariance may be singular, as after an exact observation, so a direction without variance is simply left out.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .. import loops
from ..arrays import AnyArray, matmul

Matrix = Float[Array, "n n"]
Vector = Float[Array, " n"]

UNROLLED = 4  # Loops of up to so many turns are written out, so that XLA fuses them.
_FUSED = 8  # Up to this size, a product that XLA fuses is faster than a call to its matrix kernel.
_ROUNDINGS = 64  # A pivot below so many roundings of its diagonal entry is 0.


def product(a: AnyArray, b: AnyArray) -> Array:
    """a @ b, for a matrix a."""
    if len(b) > _FUSED:
        return matmul(jnp.asarray(a), b)
    return jnp.sum(a * b[None], 1) if b.ndim == 1 else jnp.sum(a[:, :, None] * b[None], 1)


def outer(a: Vector, b: Vector) -> Matrix:
    return a[:, None] * b[None]


def root(matrix: Matrix, least_pivot: float = 0.0) -> Matrix:
    """The lower triangular L with L Lᵀ = matrix. Pivots are raised to `least_pivot`; 0 gives a zero column."""
    floors = _ROUNDINGS * jnp.finfo(matrix.dtype).eps * jnp.diag(matrix)

    def eliminate(rest: Matrix, is_here: Array) -> tuple[Matrix, Vector]:
        column = jnp.sum(jnp.where(is_here[None], rest, 0), 1)
        pivot, floor = (jnp.sum(jnp.where(is_here, part, 0)) for part in (column, floors))
        pivot = jnp.where(pivot < least_pivot, least_pivot, pivot)
        is_flat = pivot <= jnp.maximum(floor, 0)
        column = jnp.where(is_flat, 0, jnp.where(is_here, pivot, column) * jax.lax.rsqrt(jnp.where(is_flat, 1, pivot)))
        return rest - outer(column, column), column

    return jnp.tril(loops.scan(eliminate, matrix, jnp.eye(len(matrix), dtype=bool), unroll=UNROLLED)[1].T)


def inverse_root(factor: Matrix) -> Matrix:
    """The inverse of a `root`, on the directions that have variance."""
    diagonal = jnp.diag(factor)
    scales = jnp.where(diagonal == 0, 0, 1 / jnp.where(diagonal == 0, 1, diagonal))

    def substitute(found: Matrix, inputs: tuple[Vector, Vector, Array]) -> tuple[Matrix, None]:
        row, unit, scale = inputs
        return found + outer(unit, scale * (unit - product(found.T, row))), None

    units = jnp.eye(len(factor), dtype=factor.dtype)
    return loops.scan(substitute, jnp.zeros_like(factor), (factor, units, scales), unroll=UNROLLED)[0]


def log_determinant(factor: Matrix) -> Float[Array, ""]:
    """Of a `root`, on the directions that have variance."""
    return jnp.sum(jnp.log(jnp.where(jnp.diag(factor) == 0, 1, jnp.diag(factor))))
