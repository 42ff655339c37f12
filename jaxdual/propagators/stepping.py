"""The one call of diffrax, and its control of the step size."""

from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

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
MOST_STEPS = 20_000  # of any solve
STEP_WORK = 3e-5  # of the smallest step; see `jaxdual.budget`
_SHORTEST_STEP = 1e-13  # of the whole time. A solve that needs shorter ones fails.
_DEEPEST_CUT = 0.02  # of a rejected step. The first step spans the whole time, and may be far too long.


def step_tolerance(in_float64: float) -> float:
    """That tolerance, or in float32 the least that steps can meet."""
    return in_float64 if real_dtype() == np.float64 else _FLOAT32_STEPS


class Stepped(NamedTuple):
    """A solution, and how many steps it took. Rejected steps count."""

    values: Solved
    steps: Float[Array, ""]


class Adaptive(diffrax.AbstractAdaptiveStepSizeController):
    """Another controller's steps, up to a number that may be traced. Past that the solve fails."""

    inner: diffrax.PIDController
    most: Scalar
    rtol: Any  # Implicit solvers read these three.
    atol: Any
    norm: Any

    def __init__(self, inner: diffrax.PIDController, most: Scalar) -> None:
        self.inner, self.most, self.rtol, self.atol, self.norm = inner, most, inner.rtol, inner.atol, inner.norm

    def wrap(self, direction: Any) -> Adaptive:
        return Adaptive(self.inner.wrap(direction), self.most)

    def init(self, *args: Any) -> tuple[Any, PyTree]:
        end, state = self.inner.init(*args)
        return end, (state, jnp.zeros((), real_dtype()))

    def adapt_step_size(self, *args: Any) -> Any:
        state, taken = args[-1]
        *choice, state, result = self.inner.adapt_step_size(*args[:-1], state)  # type: ignore[call-arg]
        result = diffrax.RESULTS.where(taken >= self.most, diffrax.RESULTS.max_steps_reached, result)
        return *choice, (state, taken + 1), result


def adaptive(tolerance: Scalar, most_steps: Scalar, longest: Scalar | None = None) -> Adaptive:
    """Steps whose error, and under a derivative that derivative's too, is within `tolerance` in every entry."""

    def largest(error: Array) -> Array:
        return jnp.max(jnp.where(jnp.isnan(error), jnp.inf, jnp.abs(error)))

    def worse(value: Array, derivative: Array) -> Array:
        """A derivative that is not finite is refused later, and must not cost the value its steps."""
        return jnp.maximum(value, jnp.nan_to_num(derivative, posinf=0))

    norm = with_derivatives(largest, worse, _DERIVATIVE_WEIGHT)
    controller = diffrax.PIDController(
        rtol=tolerance,
        atol=tolerance,
        norm=lambda error: norm(error),
        dtmax=longest,
        dtmin=_SHORTEST_STEP,
        force_dtmin=False,
        factormin=_DEEPEST_CUT,
    )
    return Adaptive(controller, most_steps)


def over_unit_interval(
    term: diffrax.ODETerm,
    solver: diffrax.AbstractSolver,
    v: Vectors,
    *,
    controller: diffrax.AbstractStepSizeController,
    first_step: Scalar,
    fractions: Float[Array, " times"] | None = None,
    linear: bool = True,
) -> Stepped:
    """The solution of an equation at these `fractions` of the interval from 0 to 1, or else at its end.

    If it is `linear`, each vector is scaled to size 1, so that units don't matter. The result is NaN if steps run out.
    """
    size = jax.lax.stop_gradient(jnp.abs(v).max(-1, keepdims=True))
    size = jnp.where(linear & (size > 0), size, 1)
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
        max_steps=MOST_STEPS,
        throw=False,
    )
    values = jnp.asarray(solution.ys)
    values = values if rising is None else values[jnp.argsort(rising)]
    values = nan_unless(solution.result == diffrax.RESULTS.successful, values * size[None])
    return Stepped(values, jnp.asarray(solution.stats["num_steps"], v.dtype))
