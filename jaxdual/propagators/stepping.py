"""The one call of diffrax, and its control of the step size."""

from collections.abc import Callable

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ..arrays import Scalar, real_dtype
from ..errors import nan_unless
from ..tracing.derivatives import with_derivatives

Vectors = Float[Array, "*rows states"]
Solved = Float[Array, "times *rows states"]
Product = Callable[[Vectors], Vectors]  # v ↦ G v

# A step's error in the derivative is usually 10 to 20 times that in the value, and the step tolerances have that much
# to spare. So weighted, the derivative shortens only the steps that the value would leave far too long.
_DERIVATIVE_WEIGHT = 0.05
FINEST_STEPS = 1e-11  # the tolerance of a step in time on a lattice, whose truncation may add no error at all
_FLOAT32_STEPS = 1e-6  # Rounding leaves no room for a finer one.
_SHORTEST_STEP = 1e-13  # of the whole time. A solve that needs shorter ones fails.
_DEEPEST_CUT = 0.02  # of a rejected step. The first step spans the whole time, and may be far too long.


def step_tolerance(in_float64: float) -> float:
    """That tolerance, or in float32 the least that steps can meet."""
    return in_float64 if real_dtype() == np.float64 else _FLOAT32_STEPS


def adaptive(tolerance: Scalar, longest: Scalar | None = None) -> diffrax.PIDController:
    """Steps whose error, and under a derivative that derivative's too, is within `tolerance` in every entry."""

    def largest(error: Array) -> Array:
        return jnp.max(jnp.where(jnp.isnan(error), jnp.inf, jnp.abs(error)))

    def worse(value: Array, derivative: Array) -> Array:
        """A derivative that is not finite is refused later, and must not cost the value its steps."""
        return jnp.maximum(value, jnp.nan_to_num(derivative, posinf=0))

    norm = with_derivatives(largest, worse, _DERIVATIVE_WEIGHT)
    return diffrax.PIDController(
        rtol=tolerance,
        atol=tolerance,
        norm=lambda error: norm(error),
        dtmax=longest,
        dtmin=_SHORTEST_STEP,
        force_dtmin=False,
        factormin=_DEEPEST_CUT,
    )


def over_unit_interval(
    term: diffrax.ODETerm,
    solver: diffrax.AbstractSolver,
    v: Vectors,
    *,
    controller: diffrax.AbstractStepSizeController,
    first_step: Scalar,
    max_steps: int,
    fractions: Float[Array, " times"] | None = None,
) -> Solved:
    """The solution of a linear equation at these `fractions` of the interval from 0 to 1, or else at its end.

    Each vector is scaled to size 1, so that units don't matter. The result is NaN if the steps run out.
    """
    size = jax.lax.stop_gradient(jnp.abs(v).max(-1, keepdims=True))
    size = jnp.where(size > 0, size, 1)
    rising = None if fractions is None else jnp.argsort(fractions)
    solution = diffrax.diffeqsolve(
        term,
        solver,
        t0=jnp.zeros((), v.dtype),
        t1=jnp.ones((), v.dtype),
        dt0=jnp.asarray(first_step, v.dtype),
        y0=v / size,
        saveat=diffrax.SaveAt(t1=True) if fractions is None else diffrax.SaveAt(ts=fractions[rising]),
        stepsize_controller=controller,
        adjoint=diffrax.ForwardMode(),
        max_steps=max_steps,
        throw=False,
    )
    values = jnp.asarray(solution.ys)
    values = values if rising is None else values[jnp.argsort(rising)]
    return nan_unless(solution.result == diffrax.RESULTS.successful, values * size[None])
