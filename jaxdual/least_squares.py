"""The Levenberg–Marquardt loop, behind network fits, Fisher scoring and the method of moments."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from . import linalg, loops
from .arrays import AnyArray, Scalar, matmul
from .tracing import compiling

Quadratic = tuple[Float[Array, ""], Float[Array, " n"], Float[Array, "n n"]]  # cost, gradient, and curvature
Vector = Float[Array, " n"]

_COST_ROUNDINGS = 100  # The default `rtol`, in rounding units: a sum over many residuals is no more exact.
_STEP_ROUNDINGS = 16  # A step of fewer rounding units than this leaves x as it is, for all practical purposes.


class Minimum(eqx.Module):
    """The best point that the loop found, with the cost, gradient and curvature there.

    `steps` counts evaluations. `decrement` is the fall in cost that an undamped step still promises. `converged` is
    false if the loop ran out of steps, stalled short of its tolerance, or never saw a finite cost (`cost` is then inf).
    """

    x: Vector
    cost: Float[Array, ""]
    gradient: Vector
    curvature: Float[Array, "n n"]
    decrement: Float[Array, ""]
    steps: Int[Array, ""]
    converged: Bool[Array, ""]


class _State(NamedTuple):
    best: Minimum
    trial: Vector  # the point to evaluate next
    promised: Float[Array, ""]  # the fall in cost that the quadratic model predicts there
    damping: Float[Array, ""]
    growth: Float[Array, ""]  # of the damping, if the trial is rejected
    diagonal: Vector
    done: Bool[Array, ""]


class _Rules(NamedTuple):
    """The options of `levenberg_marquardt`."""

    steps: Int[AnyArray, ""] | int
    rtol: Scalar
    atol: Scalar
    target: Scalar
    lower: Float[AnyArray, " n"] | float
    upper: Float[AnyArray, " n"] | float
    scale: Scalar | None


def gauss_newton(residual: Float[Array, " m"], jacobian: Float[Array, "m n"]) -> Quadratic:
    """The cost ½|r|², its gradient Jᵀr and the curvature JᵀJ."""
    return jnp.sum(residual**2) / 2, matmul(residual, jacobian), matmul(jacobian.T, jacobian)


def at_active_bound(
    x: Float[AnyArray, " n"], gradient: Vector, lower: AnyArray | float, upper: AnyArray | float
) -> Bool[AnyArray, " n"]:
    """Which variables lie on a bound, with the gradient pressing them against it."""
    return ((x <= lower) & (gradient > 0)) | ((x >= upper) & (gradient < 0))


def levenberg_marquardt(
    quadratic: Callable[[Vector], Quadratic],
    start: Float[AnyArray, " n"],
    *,
    steps: Int[AnyArray, ""] | int = 100,
    rtol: Scalar | None = None,
    atol: Scalar = 0.0,
    target: Scalar = -jnp.inf,
    lower: Float[AnyArray, " n"] | float = -jnp.inf,
    upper: Float[AnyArray, " n"] | float = jnp.inf,
    damping: Scalar = 1e-3,
    scale: Scalar | None = None,
    race: str | None = None,
    loop: Callable[..., _State] = loops.while_loop,
) -> Minimum:
    """Minimise a cost over the box `lower <= x <= upper`. Works under `jit` and `vmap`; every option may be traced.

    A step solves (H + λ diag(d)) δ = −g for the variables that the gradient does not press against a bound, and is cut
    to the box. λ follows Nielsen's rule. A trial with a non-finite cost, gradient or curvature is rejected.

    Args:
        quadratic: gives `(cost, g, H)` at a vector, where H is positive semi-definite. It is traced once.
        start: shape `(n,)`.
        steps: the most evaluations of `quadratic`.
        rtol, atol: converged means `decrement <= atol + rtol * |cost|`, or an undamped step within rounding of `x`.
            `rtol` defaults to 100 rounding units.
        target: a cost at or below this also counts as converged.
        damping: the first λ.
        scale: d. By default it is the largest diagonal of H so far, which makes the steps independent of units.
        race: the name of a `vmap` axis whose members all stop once one of them has reached `target`.
        loop: `arrays.repeat` calls a `quadratic` that is compiled already, where `lax.while_loop` compiles it anew.
    """
    relative = _COST_ROUNDINGS * float(jnp.finfo(start.dtype).eps) if rtol is None else rtol
    rules = _Rules(steps, relative, atol, target, lower, upper, scale)
    step = lambda state: _updated(state, quadratic(state.trial), rules, race)
    return loop(lambda state: ~state.done, step, _first_state(start, lower, upper, damping)).best


@compiling.jit
def _first_state(start: Vector, lower: AnyArray | float, upper: AnyArray | float, damping: Scalar) -> _State:
    start, number = jnp.clip(start, lower, upper).astype(start.dtype), lambda value: jnp.asarray(value, start.dtype)
    zeros, no = jnp.zeros_like(start), jnp.array(False)
    nothing_yet = Minimum(start, number(jnp.inf), zeros, jnp.diag(zeros), number(jnp.inf), jnp.zeros((), jnp.int32), no)
    return _State(nothing_yet, start, number(0), number(damping), number(2), zeros, no)


@functools.partial(compiling.jit, static_argnames="race")
def _updated(state: _State, evaluated: Quadratic, rules: _Rules, race: str | None) -> _State:
    """Accept or reject the trial that has been `evaluated`, and choose the next."""
    best, (steps, relative, atol, target, lower, upper, scale) = state.best, rules
    number = lambda value: jnp.asarray(value, best.x.dtype)
    size, eps = best.x.size, float(jnp.finfo(best.x.dtype).eps)
    least_damping = 4 * size * eps  # This keeps the Cholesky factor of a singular H finite.
    found = tuple(map(number, evaluated))
    fall = best.cost - found[0]
    accept = jnp.isfinite(sum(map(jnp.sum, found))) & (fall > 0)
    new, old = (state.trial, *found), (best.x, best.cost, best.gradient, best.curvature)
    x, cost, gradient, curvature = (jnp.where(accept, a, b) for a, b in zip(new, old, strict=True))

    # Nielsen's rule: less damping the better the model predicted the fall, and ever more after each rejection.
    gain = jnp.where(state.promised > 0, fall / state.promised, 0.5)
    factor = jnp.where(accept, jnp.maximum(1 / 3, 1 - (2 * gain - 1) ** 3), state.growth)
    damping, growth = jnp.maximum(state.damping * factor, least_damping), jnp.where(accept, 2, 2 * state.growth)
    diagonal = jnp.maximum(state.diagonal, jnp.diag(curvature)) if scale is None else jnp.full_like(x, scale)

    # The damped step is the next trial. The undamped one shows how much is left to gain.
    unit = jnp.where(at_active_bound(x, gradient, lower, upper), 0, jax.lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1)))
    shifts = jnp.stack([damping, number(least_damping)])[:, None, None] * jnp.eye(size, dtype=x.dtype)[None]
    factors = jax.vmap(linalg.cholesky)((unit[:, None] * curvature * unit[None])[None] + shifts)
    damped, undamped = jax.vmap(lambda factor: -unit * linalg.cho_solve(factor, unit * gradient))(factors)
    trial = jnp.clip(x + damped, lower, upper).astype(x.dtype)
    move = trial - x
    promised = -jnp.sum(move * (gradient + jnp.sum(curvature * move[None], 1) / 2))
    decrement = -jnp.sum(gradient * undamped) / 2

    negligible = jnp.all(jnp.abs(undamped) <= _STEP_ROUNDINGS * eps * jnp.abs(x))
    within_tolerance = decrement <= atol + relative * jnp.abs(cost)
    converged = jnp.isfinite(cost) & (within_tolerance | negligible | (cost <= target))
    stalled = ~jnp.isfinite(cost) | (~accept & (jnp.all(move == 0) | (damping > 1 / eps)))
    beaten = race is not None and jax.lax.pmin(cost, race) <= target
    best = Minimum(x, cost, gradient, curvature, decrement, best.steps + 1, converged)
    done = converged | stalled | beaten | (best.steps >= jnp.asarray(steps, jnp.int32))
    return _State(best, trial, promised, damping, growth, diagonal, done)
