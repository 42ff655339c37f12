"""What all adaptive steps share: their tolerances, their limits and the measure of their error."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ..arrays import Scalar, real_dtype
from ..tracing.derivatives import with_derivatives

Vectors = Float[Array, "*rows states"]
Solved = Float[Array, "times *rows states"]
Product = Callable[[Vectors], Vectors]  # v ↦ G v

# A step's error in the derivative is usually 10 to 20 times that in the value, and the step tolerances have that much
# to spare. So weighted, the derivative shortens only the steps that the value would leave far too long.
_DERIVATIVE_WEIGHT = 0.05
FINEST_STEPS = 1e-11  # the tolerance of a step in time on a lattice, whose truncation may add no error at all
_FLOAT32_STEPS = 1e-6  # Rounding leaves no room for a finer one.
MOST_STEPS = 20_000  # of any solve
STEP_WORK = 3e-5  # of the smallest step; see `jaxdual.budget`
SHORTEST_STEP = 1e-13  # of the whole time. A solve that needs shorter ones fails.
DEEPEST_CUT = 0.02  # of a rejected step. The first step spans the whole time, and may be far too long.


def step_tolerance(in_float64: float) -> float:
    """That tolerance, or in float32 the least that steps can meet."""
    return in_float64 if real_dtype() == np.float64 else _FLOAT32_STEPS


class Stepped(NamedTuple):
    """A solution, and how many steps it took. Rejected steps count."""

    values: Solved
    steps: Float[Array, ""]


class Stepping(NamedTuple):
    """How adaptive Runge–Kutta steps are taken."""

    tolerance: Scalar
    most_steps: Scalar = MOST_STEPS  # in all
    stiff: bool = False  # Steps are then implicit.


def error_norm(error: Array) -> Float[Array, ""]:
    """The largest entry of a step's error, and under a derivative of that derivative's too."""

    def largest(error: Array) -> Array:
        return jnp.max(jnp.where(jnp.isnan(error), jnp.inf, jnp.abs(error)))

    def worse(value: Array, derivative: Array) -> Array:
        """A derivative that is not finite is refused later, and must not cost the value its steps."""
        return jnp.maximum(value, jnp.nan_to_num(derivative, posinf=0))

    return with_derivatives(largest, worse, _DERIVATIVE_WEIGHT)(error)


def unit_size(v: Vectors) -> Float[Array, "*rows 1"]:
    """A linear equation is solved for each vector over this size, so that units don't matter."""
    size = jax.lax.stop_gradient(jnp.abs(v).max(-1, keepdims=True))
    return jnp.where(size > 0, size, 1)
