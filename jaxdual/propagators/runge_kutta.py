"""The one call of diffrax's solver. This file is imported on first use, since diffrax loads slowly."""

from collections.abc import Callable
from typing import Any

import diffrax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from ..arrays import Scalar, real_dtype
from ..errors import nan_unless
from ..tracing.inlining import kept_whole
from .stepping import DEEPEST_CUT, MOST_STEPS, SHORTEST_STEP, Stepped, Stepping, Vectors, error_norm

_FIRST_STEP = 1 / 64  # of the longest


class _Limited(diffrax.AbstractAdaptiveStepSizeController):
    """Another controller's steps, up to a number that may be traced. Past that the solve fails.

    It also sets the first step. Given a traced one, diffrax would check it in a host callback, and no program that has
    one enters JAX's persistent cache.
    """

    inner: diffrax.PIDController
    most: Scalar
    rtol: Any  # Implicit solvers read these three.
    atol: Any
    norm: Any

    def __init__(self, inner: diffrax.PIDController, most: Scalar) -> None:
        self.inner, self.most, self.rtol, self.atol, self.norm = inner, most, inner.rtol, inner.atol, inner.norm

    def wrap(self, direction: Any) -> _Limited:
        return _Limited(self.inner.wrap(direction), self.most)

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, dt0: Any, *args: Any) -> tuple[Any, PyTree]:  # type: ignore[override]
        end, state = self.inner.init(terms, t0, t1, y0, _FIRST_STEP * jnp.asarray(self.inner.dtmax), *args)
        return end, (state, jnp.zeros((), real_dtype()))

    def adapt_step_size(self, *args: Any) -> Any:
        state, taken = args[-1]
        *choice, state, result = self.inner.adapt_step_size(*args[:-1], state)  # type: ignore[call-arg]
        result = diffrax.RESULTS.where(taken >= self.most, diffrax.RESULTS.max_steps_reached, result)
        return *choice, (state, taken + 1), result


@kept_whole
def over_unit_interval(
    rate: Callable[[Scalar, Vectors], Vectors], v: Vectors, stepping: Stepping, longest: Array
) -> Stepped:
    """The solution of dv/dt = `rate(t, v)` at t = 1, in steps no longer than `longest`. It is NaN if they run out."""
    controller = diffrax.PIDController(
        rtol=stepping.tolerance,
        atol=stepping.tolerance,
        norm=error_norm,
        dtmax=longest,
        dtmin=SHORTEST_STEP,
        force_dtmin=False,
        factormin=DEEPEST_CUT,
    )
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, v, _: rate(t, v)),
        diffrax.Kvaerno5() if stepping.stiff else diffrax.Tsit5(),
        t0=jnp.zeros((), v.dtype),
        t1=jnp.ones((), v.dtype),
        dt0=None,
        y0=v,
        stepsize_controller=_Limited(controller, stepping.most_steps),
        adjoint=diffrax.ForwardMode(),
        max_steps=MOST_STEPS,
        throw=False,
    )
    values = nan_unless(solution.result == diffrax.RESULTS.successful, jnp.asarray(solution.ys)[0])
    return Stepped(values, jnp.asarray(solution.stats["num_steps"], v.dtype))
