"""exp(tG) v for a generator G that doesn't depend on time."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .. import linalg
from ..arrays import AnyArray, Scalar
from .series import POLE, Control, rational_series, summed, taylor_series
from .stepping import Product, Solved, Stepped, Vectors

Matrix = Float[Array, "states states"]
Times = Float[AnyArray, " times"]

_SERIES_TERMS = 12  # of exp(A) − I. With |A| ≤ 1/4 they reach the rounding of float64.
_MOST_HALVINGS = 120  # A time of 2¹²⁰ in the model's units is beyond every rate that rounding leaves.
_ENTRIES_AT_ONCE = 2**18  # of the matrices for several times, so that they stay in cache
_SHIFT_POWER = 0.75  # A rate below this power of eps, beside the fastest, counts as 0 in a long average.
_AVERAGINGS = 16  # Each one multiplies a mode by at most the ratio of the shift to its rate.
_TAYLOR = {"float64": (16, 1e-12), "float32": (8, 1e-7)}  # terms and tolerance. More terms would cancel too much.
_MOST_INVERTED = 500  # states: up to here a product with the inverse is faster than two triangular solves


def squaring(matrix: Matrix, v: Vectors, times: Times) -> Solved:
    """Scaling and squaring, for small systems of any stiffness.

    It carries exp(A) − I, so that slow rates are not rounded away beside the identity.
    """
    norm, eye = jnp.abs(matrix).sum(0).max(), jnp.eye(len(matrix), dtype=matrix.dtype)

    def at(t: Array) -> Vectors:
        halvings = jnp.clip(jnp.ceil(jnp.log2(4 * jax.lax.stop_gradient(norm * t))), 0, _MOST_HALVINGS)
        step = matrix * (t * 2**-halvings)
        horner = lambda k, change: (step @ (eye + change)) / jnp.asarray(_SERIES_TERMS - k, step.dtype)
        change = jax.lax.fori_loop(0, _SERIES_TERMS, horner, 0 * step)
        change = jax.lax.fori_loop(0, halvings.astype(int), lambda _, change: 2 * change + change @ change, change)
        return v + v @ change.T

    return jax.lax.map(at, times, batch_size=max(1, _ENTRIES_AT_ONCE // matrix.size))


def averaged(matrix: Matrix, v: Vectors) -> Vectors:
    """The average of exp(tG) v over times far beyond every rate that rounding leaves distinct from 0."""
    shift = jax.lax.stop_gradient(jnp.abs(matrix).sum(0).max()) * float(jnp.finfo(v.dtype).eps) ** _SHIFT_POWER
    solve = linalg.solver(jnp.eye(len(matrix), dtype=v.dtype) - matrix / shift)
    return jax.lax.fori_loop(0, _AVERAGINGS, lambda _, v: solve(v), v.T).T


def taylor(product: Product, v: Vectors, times: Times, most_steps: Scalar) -> Stepped:
    """Adaptive steps of the Taylor series, for large systems that are not stiff."""
    horizon, fractions = _unit_interval(times)
    length, tolerance = _TAYLOR[v.dtype.name]
    series = taylor_series(lambda v: product(v) * horizon, length)
    return summed(series, v, Control(1.0, tolerance, most_steps), fractions)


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
