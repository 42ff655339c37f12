"""exp(tG) v for a generator G that doesn't depend on time."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .. import linalg, loops
from ..arrays import AnyArray, Scalar
from .series import CHEBYSHEV_TERMS, POLE, REACH, Control, chebyshev_series, rational_series, summed, taylor_series
from .stepping import Product, Solved, Stepped, Vectors

Matrix = Float[Array, "states states"]
Times = Float[AnyArray, " times"]

# Those of the first twelve powers in exp(A) − I, which with |A| ≤ 1/4 reach the rounding of float64.
_SERIES_FACTORS = 1 / np.cumprod(np.arange(1.0, 13)).reshape(3, 4)
_MOST_HALVINGS = 120  # A time of 2¹²⁰ in the model's units is beyond every rate that rounding leaves.
_ENTRIES_AT_ONCE = 2**18  # of the matrices for several times, so that they stay in cache
_SHIFT_POWER = 0.75  # A rate below this power of eps, beside the fastest, counts as 0 in a long average.
_AVERAGINGS = 16  # Each one multiplies a mode by at most the ratio of the shift to its rate.
_TAYLOR = {"float64": (16, 1e-12), "float32": (8, 1e-7)}  # terms and tolerance. More terms would cancel too much.
_BEYOND_DIAGONAL = 2.0  # The fastest mode of a dual process decays about so much faster than any one state.
_MOST_INVERTED = 500  # states: up to here a product with the inverse is faster than two triangular solves


def squaring(matrix: Matrix, v: Vectors, times: Times) -> Solved:
    """Scaling and squaring, for small systems of any stiffness."""
    at = lambda t: v + v @ exponential_change(matrix, t).T
    return loops.map(at, times, batch_size=max(1, _ENTRIES_AT_ONCE // matrix.size))


def exponential_change(matrices: Float[Array, "*stack n n"], t: Scalar) -> Float[Array, "*stack n n"]:
    """exp(tA) − I. The identity is left out all the way, so that slow rates are not rounded away beside it."""
    halvings = halvings_for(jnp.abs(matrices).sum(-2).max() * t)
    step = matrices * (t * 2**-halvings)
    # Paterson and Stockmeyer's scheme sums the twelve terms with five products, as a polynomial in the fourth power.
    square = step @ step
    powers = jnp.stack([step, square, square @ step, fourth := square @ square])
    low, middle, high = jnp.tensordot(_SERIES_FACTORS.astype(step.dtype), powers, 1)
    change = low + fourth @ (middle + fourth @ high)
    return loops.fori_loop(0, halvings.astype(int), lambda _, change: 2 * change + change @ change, change)


def halvings_for(norm: Float[Array, ""]) -> Float[Array, ""]:
    """How often a matrix of this norm must be halved to have a norm of at most 1/4."""
    return jnp.clip(jnp.ceil(jnp.log2(4 * jax.lax.stop_gradient(norm))), 0, _MOST_HALVINGS)


def averaged(matrix: Matrix, v: Vectors) -> Vectors:
    """The average of exp(tG) v over times far beyond every rate that rounding leaves distinct from 0."""
    shift = jax.lax.stop_gradient(jnp.abs(matrix).sum(0).max()) * float(jnp.finfo(v.dtype).eps) ** _SHIFT_POWER
    solve = linalg.solver(jnp.eye(len(matrix), dtype=v.dtype) - matrix / shift)
    return loops.fori_loop(0, _AVERAGINGS, lambda _, v: solve(v), v.T).T


def taylor(product: Product, v: Vectors, times: Times, most_steps: Scalar) -> Stepped:
    """Adaptive steps of the Taylor series, for large systems that are not stiff."""
    horizon, fractions = _unit_interval(times)
    length, tolerance = _TAYLOR[v.dtype.name]
    series = taylor_series(lambda v: product(v) * horizon, length)
    return summed(series, v, Control(1.0, tolerance, most_steps), fractions)


def chebyshev(product: Product, v: Vectors, times: Times, most_steps: Scalar, decay: Scalar) -> Stepped:
    """As `taylor`, for a system in float64 whose fastest modes only die out, at about the rate `decay`.

    Its steps are counted by their products, as so many of Taylor's.
    """
    horizon, fractions = _unit_interval(times)
    length, tolerance = _TAYLOR[v.dtype.name]
    first_step = jax.lax.stop_gradient(REACH / jnp.maximum(_BEYOND_DIAGONAL * decay * horizon, REACH))
    control = Control(first_step, tolerance, most_steps * length / CHEBYSHEV_TERMS)
    values, steps = summed(chebyshev_series(lambda v: product(v) * horizon), v, control, fractions)
    return Stepped(values, steps * CHEBYSHEV_TERMS / length)


def rational(matrix: Matrix, v: Vectors, times: Times, steps: Scalar) -> Solved:
    """So many equal L-stable steps that share one LU factorisation, for large stiff systems."""
    horizon, fractions = _unit_interval(times)
    resolvent = _inverse(jnp.eye(len(matrix), dtype=v.dtype) - POLE * horizon / steps * matrix)
    return summed(rational_series(resolvent), v, Control(1 / steps), fractions).values


def _inverse(matrix: Matrix) -> Product:
    """Applies the inverse to each row. A derivative reuses the factors, rather than differentiate them."""
    if len(matrix) > _MOST_INVERTED:
        solve = linalg.solver(matrix)
        return lambda v: solve(v.T).T
    inverse = linalg.inv(jax.lax.stop_gradient(matrix).T)
    return lambda v: jax.lax.custom_linear_solve(lambda v: v @ matrix.T, v, lambda _, v: v @ inverse)


def _unit_interval(times: Times) -> tuple[Float[AnyArray, ""], Float[Array, " times"] | None]:
    """The last time, and each time as a fraction of it. A single time enters through the term alone."""
    if len(times) == 1:
        return times[0], None
    horizon = jax.lax.stop_gradient(jnp.where(times.max() > 0, times.max(), 1e-20))
    return horizon, jnp.where(times > horizon, 1, times / horizon)
