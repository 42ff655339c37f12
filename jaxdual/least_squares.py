"""The Levenberg–Marquardt loop, behind network fits, Fisher scoring and the method of moments."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from . import linalg

Quadratic = tuple[Array, Array, Array]  # cost, gradient, and a positive semi-definite stand-in for the Hessian


class Minimum(eqx.Module):
    """The best point that the loop found, with the cost, gradient and curvature there.

    `steps` counts evaluations. `decrement` is the fall in cost that an undamped step still promises. `converged` is
    false if the loop ran out of steps, stalled short of its tolerance, or never saw a finite cost (`cost` is then inf).
    """

    x: Array
    cost: Array
    gradient: Array
    curvature: Array
    decrement: Array
    steps: Array
    converged: Array


def gauss_newton(residual: Array, jacobian: Array) -> Quadratic:
    """The cost ½|r|², its gradient Jᵀr and the curvature JᵀJ, from shapes `(m,)` and `(m, n)`."""
    gradient = jnp.matmul(residual, jacobian, precision="highest")
    return jnp.sum(residual**2) / 2, gradient, jnp.matmul(jacobian.T, jacobian, precision="highest")


def levenberg_marquardt(
    quadratic: Callable[[Array], Quadratic],
    start: Array,
    *,
    steps: Any = 100,
    rtol: Any = None,
    atol: Any = 0.0,
    target: Any = -jnp.inf,
    lower: Any = -jnp.inf,
    upper: Any = jnp.inf,
    damping: Any = 1e-3,
    scale: Any = None,
    race: str | None = None,
) -> Minimum:
    """Minimise a cost over the box `lower <= x <= upper`. Works under `jit` and `vmap`; every option may be traced.

    A step solves (H + λ diag(d)) δ = −g for the variables that the gradient does not press against a bound, and is cut
    to the box. λ follows Nielsen's rule. A trial with a non-finite cost, gradient or curvature is rejected.

    Args:
        quadratic: gives `(cost, g, H)` at a vector. It is traced once.
        start: shape `(n,)`.
        steps: the most evaluations of `quadratic`.
        rtol, atol: converged means `decrement <= atol + rtol * |cost|`, or an undamped step within rounding of `x`.
            `rtol` defaults to 100 rounding units.
        target: a cost at or below this also counts as converged.
        damping: the first λ.
        scale: d. By default it is the largest diagonal of H so far, which makes the steps independent of units.
        race: the name of a `vmap` axis whose members all stop once one of them has reached `target`.
    """
    start = jnp.clip(start, lower, upper).astype(start.dtype)
    number = lambda value: jnp.asarray(value, start.dtype)
    size, eps = start.size, float(jnp.finfo(start.dtype).eps)
    rtol = 100 * eps if rtol is None else rtol
    least_damping = 4 * size * eps  # keeps the Cholesky factor of a singular H finite

    def step(state: tuple) -> tuple:
        best, trial, promised, damping, growth, diagonal, _ = state
        found = tuple(map(number, quadratic(trial)))
        fall = best.cost - found[0]
        accept = jnp.isfinite(found[0] + jnp.sum(found[1]) + jnp.sum(found[2])) & (fall > 0)
        old = best.x, best.cost, best.gradient, best.curvature
        x, cost, gradient, curvature = (jnp.where(accept, a, b) for a, b in zip((trial, *found), old, strict=True))

        gain = jnp.where(promised > 0, fall / promised, 0.5)
        damping *= jnp.where(accept, jnp.maximum(1 / 3, 1 - (2 * gain - 1) ** 3), growth)
        damping, growth = jnp.maximum(damping, least_damping), jnp.where(accept, 2, 2 * growth)
        diagonal = jnp.maximum(diagonal, jnp.diag(curvature)) if scale is None else diagonal + scale * (diagonal == 0)

        free = ~(((x <= lower) & (gradient > 0)) | ((x >= upper) & (gradient < 0)))
        unit = free * jax.lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1))
        shifts = jnp.stack([damping, number(least_damping)])[:, None, None] * jnp.eye(size, dtype=x.dtype)
        factors = jax.vmap(linalg.cholesky)((unit[:, None] * curvature * unit)[None] + shifts)
        damped, undamped = jax.vmap(lambda c: -unit * linalg.cho_solve(c, unit * gradient))(factors)

        trial = jnp.clip(x + damped, lower, upper).astype(x.dtype)
        move = trial - x
        promised = -jnp.sum(move * (gradient + jnp.sum(curvature * move[None], 1) / 2))
        decrement = -jnp.sum(gradient * undamped) / 2
        negligible = jnp.all(jnp.abs(undamped) <= 16 * eps * jnp.abs(x))
        converged = jnp.isfinite(cost) & ((decrement <= atol + rtol * jnp.abs(cost)) | negligible | (cost <= target))
        stalled = ~jnp.isfinite(cost) | (~accept & (jnp.all(move == 0) | (damping > 1 / eps)))
        best = Minimum(x, cost, gradient, curvature, decrement, best.steps + 1, converged)
        beaten = race is not None and jax.lax.pmin(cost, race) <= target
        return best, trial, promised, damping, growth, diagonal, converged | stalled | beaten | (best.steps >= steps)

    zeros, no = jnp.zeros_like(start), jnp.array(False)
    best = Minimum(start, number(jnp.inf), zeros, jnp.diag(zeros), number(jnp.inf), jnp.zeros((), jnp.int32), no)
    state = best, start, number(0), number(damping), number(2), zeros, no
    return jax.lax.while_loop(lambda state: ~state[-1], step, state)[0]
