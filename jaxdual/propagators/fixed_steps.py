"""Solvers whose work is fixed beforehand, so that they can be differentiated in reverse mode inside a long loop."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PyTree

from .. import loops
from ..arrays import Scalar, matmul

Matrix = Float[Array, "n n"]


def runge_kutta(rate: Callable[[Any, PyTree], PyTree], t: Scalar, span: Scalar, steps: int, state: PyTree) -> PyTree:
    """The classical method of order 4, from `t` to `t + span`. Its four stages share one call of `rate`."""
    h = span / steps
    plus = lambda a, factor, b: jax.tree.map(lambda a, b: a + factor * b, a, b)
    stages = jnp.array([[0, 1 / 6], [1 / 2, 1 / 3], [1 / 2, 1 / 3], [1, 1 / 6]], jnp.result_type(h))

    def step(state: PyTree, number: Array) -> tuple[PyTree, None]:
        def stage(carried: tuple[PyTree, PyTree], weights: Array) -> tuple[tuple[PyTree, PyTree], None]:
            slope = rate(t + (number + weights[0]) * h, plus(state, weights[0] * h, carried[0]))
            return (slope, plus(carried[1], weights[1] * h, slope)), None

        return loops.scan(stage, (jax.tree.map(jnp.zeros_like, state), state), stages)[0][1], None

    return loops.scan(jax.checkpoint(step), state, jnp.arange(steps, dtype=stages.dtype))[0]


def doubled(change: Matrix) -> Matrix:
    """exp(2A) − I from exp(A) − I. Carrying the difference keeps slow rates from being rounded away."""
    return 2 * change + matmul(change, change)


def exponential_less_identity(matrix: Matrix, largest_norm: Scalar, most_halvings: int) -> Matrix:
    """exp(A) − I, by squaring a Taylor polynomial of degree 4 in a fraction of A that has at most this norm.

    That is stable up to a norm of 2.6, and accurate for the modes that are much slower than the fastest. A matrix that
    needs more halvings gives NaN. A reverse derivative keeps a matrix for each that is allowed.
    """
    norm = jax.lax.stop_gradient(jnp.abs(matrix).sum(0).max())
    halvings = jnp.maximum(jnp.ceil(jnp.log2(norm / largest_norm)), 0)
    small = matrix * jnp.where(halvings <= most_halvings, 2**-halvings, jnp.nan)
    square = matmul(small, small)
    change = small + square / 2 + matmul(square, small / 6 + square / 24)
    turn = lambda change, is_wanted: (jax.lax.cond(is_wanted, doubled, lambda change: change, change), None)
    return loops.scan(turn, change, jnp.arange(most_halvings, dtype=halvings.dtype) < halvings)[0]
