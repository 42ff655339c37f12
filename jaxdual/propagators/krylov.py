"""The resolvent of a generator at many frequencies, from solves at one real shift."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Complex, Float

from .. import linalg, loops
from ..arrays import AnyArray

Vector = Float[Array, " states"]

_ROUNDINGS = 1e3  # A new vector that is shorter than so many roundings of the last adds nothing to the space.
_AT_ONCE = 16  # frequencies


def transfer_function(
    solve: Callable[[Vector], Vector],
    shift: Array,
    f: Vector,
    masses: Vector,
    omegas: Float[AnyArray, " points"],
    used: AnyArray,
    size: int,
) -> Complex[Array, " points"]:
    """The average of f (iω − G)⁻¹ f under the stationary `masses`, where `solve` applies R = (shift − G)⁻¹.

    Arnoldi's method projects R on its first powers applied to `f`: as many as are `used`, of `size` at most. They are
    orthonormal under the stationary law, in whose norm no function grows. Then (iω − G)⁻¹ = (I + (iω − shift) R)⁻¹ R
    is a small problem for each ω.
    """
    weights = abs(jax.lax.stop_gradient(masses))

    def normalised(v: Vector, least: Array | float) -> tuple[Vector, Array]:
        square = weights @ v**2
        length = jnp.sqrt(jnp.where(square > least**2, square, 1))
        return jnp.where(square > least**2, v / length, 0), jnp.where(square > least**2, length, 0)

    def extend(basis: Array, number: Array) -> tuple[Array, Array]:
        v, column = solve(basis[number]), jnp.zeros(size + 1, f.dtype)
        for _ in range(2):  # A second pass removes what rounding left of the first.
            overlaps = basis @ (weights * v)
            v, column = v - overlaps @ basis, column + overlaps
        v, length = normalised(v, jnp.where(number + 1 < used, _ROUNDINGS * np.finfo(f.dtype).eps / shift, np.inf))
        return basis.at[number + 1].set(v), column.at[number + 1].set(length)[:size]

    first, length = normalised(f, 0.0)
    basis, columns = loops.scan(
        extend, jnp.zeros((size + 1, len(f)), f.dtype).at[0].set(first), jnp.arange(size, dtype=np.int32)
    )
    complex_type = jnp.result_type(np.result_type(f.dtype, np.complex64))
    small, readout = columns.T.astype(complex_type), (length * (basis[:size] @ (masses * f))).astype(complex_type)

    def at(omega: Array) -> Array:
        matrix = jnp.eye(size, dtype=complex_type) + jax.lax.complex(-shift, omega) * small
        return readout @ linalg.solve(matrix, small[:, 0])

    return loops.map(at, jnp.asarray(omegas), batch_size=_AT_ONCE)
