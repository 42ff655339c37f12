"""Factorisations and solves that can't deadlock, however many `vmap`s enclose them.

On a CPU, JAX shares a large batch of LAPACK calls among XLA's threads, and blocks one of those threads until the batch
is done. As many such batches at once as there are cores leave no thread to do the work, and the program hangs. Here a
batch goes to LAPACK in pieces that are too small to be shared out.

A function takes one real matrix unless it says otherwise; use `jax.vmap` for more. All have derivatives in both modes.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float, PyTree

from . import loops
from .arrays import AnyArray, matmul, namespace
from .backend import by_platform
from .tracing.tracers import either

Square = Float[Array, "n n"]
Pair = tuple[Array, Array]  # of factors
Triple = tuple[Array, Array, Array]
Columns = Float[Array, "n *k"]  # one right-hand side, or a matrix of them

_MOST_WORK = 199_999  # jaxlib keeps a batch on one thread if it reckons it at under 200,000 operations.
# It reckons the factorisation of an m × n matrix, m ≥ n, at no more than these multiples of m n².
_DIRECT, _ITERATIVE = 2, 40
_FLAT_ROUNDINGS = 16  # of the largest eigenvalue: rounding leaves a zero eigenvalue below this


class Factored(NamedTuple):
    """A matrix with its LU factors, which all solves and their derivatives share."""

    matrix: Square
    factors: Square
    order: Array

    def solve(self, b: Columns, is_transposed: bool = False) -> Columns:
        """matrix⁻¹ b, or matrix⁻ᵀ b."""
        matrix, factors, order = self

        def direct(_: object, b: Columns) -> Columns:
            return _substituted(factors, _substituted(factors, b[order], lower=True, unit_diagonal=True))

        def transposed(_: object, b: Columns) -> Columns:
            halfway = _substituted(factors, b, transpose_a=True)
            return _substituted(factors, halfway, lower=True, unit_diagonal=True, transpose_a=True)[jnp.argsort(order)]

        if is_transposed:
            return jax.lax.custom_linear_solve(functools.partial(matmul, matrix.T), b, transposed, direct)
        return jax.lax.custom_linear_solve(functools.partial(matmul, matrix), b, direct, transposed)


def factored(matrix: Square) -> Factored:
    """The LU factorisation."""
    factors, _, order = _factorised(jax.lax.linalg.lu, jax.lax.stop_gradient(matrix))
    return Factored(matrix, factors, order)


def solver(matrix: Square) -> Callable[[Columns], Columns]:
    """The function b ↦ matrix⁻¹ b."""
    return factored(matrix).solve


def solve(matrix: Square, b: Columns) -> Columns:
    """matrix⁻¹ b."""
    return solver(matrix)(b)


def inv(matrix: Square) -> Square:
    """The inverse."""
    return solve(matrix, jnp.eye(len(matrix), dtype=matrix.dtype))


def solve_triangular(matrix: Square, b: Columns, *, lower: bool = False) -> Columns:
    """matrix⁻¹ b, reading only the upper or the lower triangle."""
    fixed = jax.lax.stop_gradient(matrix)
    return jax.lax.custom_linear_solve(
        lambda x: matmul(jnp.tril(matrix) if lower else jnp.triu(matrix), x),
        b,
        lambda _, b: _substituted(fixed, b, lower=lower),
        lambda _, b: _substituted(fixed, b, lower=lower, transpose_a=True),
    )


@jax.custom_jvp
def cholesky(matrix: Square) -> Square:
    """The lower factor L of a symmetric matrix L Lᵀ. It is NaN unless the matrix is positive definite."""
    return _factorised(jax.lax.linalg.cholesky, matrix)


@cholesky.defjvp
def _cholesky_derivative(primals: tuple[Square], tangents: tuple[Square]) -> tuple[Square, Square]:
    """L⁻¹ dA L⁻ᵀ is the sum of the lower triangular L⁻¹ dL and its transpose."""
    factor = cholesky(*primals)
    both = solve_triangular(factor, solve_triangular(factor, _symmetric(*tangents), lower=True).T, lower=True)
    return factor, matmul(factor, _lower_half(both))


def cho_solve(factor: Square, b: Columns) -> Columns:
    """(L Lᵀ)⁻¹ b, for the factor L that `cholesky` gives."""
    return solve_triangular(factor.T, solve_triangular(factor, b, lower=True))


@jax.custom_jvp
def eigh(matrix: Square) -> tuple[Float[Array, " n"], Square]:
    """The rising eigenvalues of a symmetric matrix, and its eigenvectors as columns."""
    vectors, values = _factorised(jax.lax.linalg.eigh, matrix, _ITERATIVE)
    return values, vectors


@eigh.defjvp
def _eigh_derivative(primals: tuple[Square], tangents: tuple[Square]) -> tuple[Pair, Pair]:
    """First-order perturbation theory, which needs distinct eigenvalues."""
    values, vectors = eigh(*primals)
    coupling = matmul(vectors.T, matmul(_symmetric(*tangents), vectors))
    return (values, vectors), (jnp.diag(coupling), matmul(vectors, _inverse_gaps(values) * coupling))


def eig(matrix: Square) -> Pair:
    """The complex eigenvalues of any matrix, and its eigenvectors as columns. They have no derivatives."""
    values, vectors = _factorised(jnp.linalg.eig, jax.lax.stop_gradient(matrix), _ITERATIVE)
    return values, vectors


class PseudoInverse(NamedTuple):
    """The pseudo-inverse of a symmetric positive semi-definite matrix, in factored form."""

    root: Float[AnyArray, "*batch n n"]  # R, such that RᵀR is the pseudo-inverse. A flat direction has a row of zeros.
    flat_share: Float[AnyArray, "*batch n"]  # how much of each coordinate lies in the flat directions, from 0 to 1

    @property
    def matrix(self) -> Float[AnyArray, "*batch n n"]:
        return matmul(self.root.swapaxes(-1, -2), self.root)


def pseudo_inverse(matrix: Float[AnyArray, "*batch n n"], least: float = 0.0) -> PseudoInverse:
    """The matrix is first scaled to a unit diagonal, so that no choice of units makes a direction look flat.

    A direction is flat if its eigenvalue is then below `least`, or is within rounding of 0.
    """
    xp = namespace(matrix)
    diagonal = xp.diagonal(matrix, axis1=-2, axis2=-1)
    unit = 1 / xp.sqrt(xp.where(diagonal > 0, diagonal, 1))
    values, vectors = eigh_of_each(unit[..., None] * matrix * unit[..., None, :])
    flat = values <= xp.maximum(least, _FLAT_ROUNDINGS * np.finfo(matrix.dtype).eps * values[..., -1:])
    factors = xp.where(flat, 0, 1 / xp.sqrt(xp.where(flat, 1, values)))
    root = factors[..., None] * vectors.swapaxes(-1, -2) * unit[..., None, :]
    return PseudoInverse(root, xp.where(flat[..., None, :], vectors**2, 0).sum(-1))


eigh_of_each = either(np.linalg.eigh, jnp.vectorize(eigh, signature="(n,n)->(n),(n,n)"))
# For stacks of matrices, and of matrices of right-hand sides.
solve_each = either(np.linalg.solve, jnp.vectorize(solve, signature="(n,n),(n,k)->(n,k)"))


@jax.custom_jvp
def qr(matrix: Float[Array, "m n"]) -> tuple[Float[Array, "m n"], Square]:
    """The thin factors Q and R of a tall matrix of full rank."""
    basis, triangle = _factorised(functools.partial(jax.lax.linalg.qr, full_matrices=False), matrix)
    return basis, triangle


@qr.defjvp
def _qr_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Pair, Pair]:
    """Qᵀ dA R⁻¹ is the sum of the antisymmetric Qᵀ dQ and the upper triangular dR R⁻¹."""
    basis, triangle = qr(*primals)
    scaled = solve_triangular(triangle.T, tangents[0].T, lower=True).T
    both = matmul(basis.T, scaled)
    upper = _lower_half(both + both.T).T
    return (basis, triangle), (scaled - matmul(basis, upper), matmul(upper, triangle))


@jax.custom_jvp
def svd(matrix: Float[Array, "m n"]) -> tuple[Float[Array, "m k"], Float[Array, " k"], Float[Array, "k n"]]:
    """The thin factors U, the falling singular values, and Vᵀ."""
    left, values, right = _factorised(functools.partial(jax.lax.linalg.svd, full_matrices=False), matrix, _ITERATIVE)
    return left, values, right


@svd.defjvp
def _svd_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Triple, Triple]:
    """U and V are perturbed as the eigenvectors of A Aᵀ and Aᵀ A."""
    left, values, right = svd(*primals)

    def turn(vectors: Array, image: Array) -> Array:
        """The change in U given dA V, or in V given dAᵀ U."""
        coupling = matmul(vectors.T, image)
        within = matmul(vectors, _inverse_gaps(values**2) * 2 * _symmetric(coupling * values[None]))
        return within if len(vectors) == len(values) else within + (image - matmul(vectors, coupling)) / values[None]

    image, coimage = matmul(tangents[0], right.T), matmul(tangents[0].T, left)
    return (left, values, right), (turn(left, image), jnp.sum(left * image, 0), turn(right.T, coimage).T)


def _inverse_gaps(values: Float[Array, " n"]) -> Square:
    """1 / (values[j] − values[i]) off the diagonal, and 0 on it."""
    eye = jnp.eye(len(values), dtype=values.dtype)
    return 1 / (values[None] - values[:, None] + eye) - eye


def _symmetric(matrix: Square) -> Square:
    return (matrix + matrix.T) / 2


def _lower_half(matrix: Square) -> Square:
    """The lower triangular matrix which, added to its transpose, gives this symmetric one."""
    return jnp.tril(matrix) - jnp.diag(jnp.diag(matrix)) / 2


def _factorised(factorise: Callable[[Array], PyTree], matrix: Array, multiple: int = _DIRECT) -> PyTree:
    """`factorise(matrix)`. The axes of enclosing `vmap`s are merged into one, which is worked through in pieces."""

    @custom_vmap
    def on_any(matrices: Array) -> PyTree:
        return _in_pieces(factorise, multiple * matrix.size * min(matrix.shape), matrices)

    @on_any.def_vmap
    def add_axis(size: int, _: list[bool], matrices: Array) -> tuple[PyTree, PyTree]:
        results = on_any(matrices)
        return results, jax.tree.map(lambda _: True, results)

    return on_any(matrix)


def _substituted(triangle: Square, b: Columns, **form: bool) -> Columns:
    """Forward or back substitution, where `form` holds options of `jax.lax.linalg.triangular_solve`."""

    @custom_vmap
    def on_any(triangles: Array, sides: Array) -> Array:
        substitute = functools.partial(jax.lax.linalg.triangular_solve, left_side=True, **form)
        return _in_pieces(substitute, triangle.size * sides.shape[-1], triangles, sides)

    @on_any.def_vmap
    def add_axis(size: int, batched: list[bool], triangles: Array, sides: Array) -> tuple[Array, bool]:
        if not batched[0]:  # Members that share a matrix, as the columns of a Jacobian do, are solved for together.
            columns = jnp.moveaxis(sides, 0, -1)
            solved = on_any(triangles, jax.lax.collapse(columns, columns.ndim - 2))
            return jnp.moveaxis(solved.reshape(columns.shape), -1, 0), True
        return on_any(triangles, sides if batched[1] else jnp.broadcast_to(sides, (size, *sides.shape))), True

    return on_any(triangle, b.reshape(len(b), -1)).reshape(b.shape)


def _in_pieces(routine: Callable[..., PyTree], work: int, *arrays: Array) -> PyTree:
    """A routine of `jax.lax.linalg` on stacks of matrices, a few at a time on a CPU and all at once elsewhere.

    `work` is that of one matrix.
    """
    batch = arrays[0].shape[:-2]
    piece = max(1, _MOST_WORK // max(work, 1))
    if math.prod(batch) <= piece:
        return routine(*arrays)

    def on_cpu(*arrays: Array) -> PyTree:
        stacks = [array.reshape(-1, *array.shape[-2:]) for array in arrays]
        results = loops.map(lambda matrices: routine(*matrices), stacks, batch_size=piece if piece > 1 else None)
        return jax.tree.map(lambda result: result.reshape(*batch, *result.shape[1:]), results)

    return by_platform(on_cpu, routine, *arrays)
