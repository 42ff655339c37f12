"""Where the process goes from the region, roughly: what a basis needs to know before it is placed.

A few hundred particles are stepped with a fixed table of increments, some with the noise amplified so that they reach
the tails. They place the basis, and show whether it holds the paths. No expectation is taken from them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .. import linalg
from .problem import Problem
from .region import unit_ball

_GROUP, _ROWS, _BUDGET = 96, 67, 1200
_GAINS = (1.0, 2.4, 3.2)
LONGEST_STEP = 1 / 200  # as a share of the time, where the model reads the time


class Survey(NamedTuple):
    quantiles: Array  # (3, dim): 16%, 50% and 84% of the particles at the end
    extents: Array  # (3, 2, dim): the lowest and highest positions ever, for each gain of the noise
    frequency: Array  # the rate at which the flow rotates
    settled: Array  # whether the time is too long, against the model's own, to be stepped through


@jax.jit
def survey(problem: Problem, boldness: Any = 1.0) -> Survey:
    """Heun steps, each particle with a step size of its own."""
    region, dim, dtype = problem.region, problem.dim, problem.t0.dtype
    probes = region.probes()
    rim = np.argsort(-np.linalg.norm(unit_ball(dim, 256 if dim == 1 else 512), axis=1).round(6), kind="stable")
    spaced = np.linspace(0, len(probes) - 1, _GROUP).astype(int)
    outermost = np.resize(rim[: 8 if dim == 1 else _GROUP], _GROUP)
    start = probes[np.concatenate([spaced, outermost, outermost])]
    excess = np.repeat(np.asarray(_GAINS, dtype) - 1, _GROUP)[:, None]
    horizon = jnp.minimum(problem.times.max() - problem.t0, jnp.finfo(dtype).max ** 0.5)
    sources = problem.model.code.jaxpr.outvars[1].aval.shape[-1]  # type: ignore[attr-defined]
    half = np.random.default_rng(0).standard_normal((_ROWS, _GROUP // 2, sources)).astype(dtype)
    table = jnp.asarray(np.concatenate([half, -half], 1))

    def velocity(elapsed: Array, x: Array, dw: Array) -> tuple[Array, Array]:
        drift, noise, _ = jax.vmap(lambda t, x: problem.model(t, x, problem.params))(problem.t0 + elapsed[:, 0], x)
        return drift, noise * dw if noise.ndim == 2 else jnp.sum(noise * dw[:, None], -1)

    def reflected(x: Array) -> Array:
        inside = jnp.clip(x, region.lower, region.upper)
        return jnp.clip(2 * inside - x, region.lower, region.upper)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        k, x, elapsed, h, low, high = state
        # The extremes of more steps lie further out, so the gain falls to hold their probability about level.
        gain = (1 + excess) * jnp.where(excess > 0, boldness * jnp.sqrt(np.log(50) / jnp.log(50 + 3.0 * k)), 1)
        gain, h = gain.astype(dtype), jnp.minimum(h, horizon - elapsed)
        dw = gain * jnp.sqrt(h) * jnp.tile(jnp.roll(table[k % _ROWS], 7 * (k // _ROWS), 0), (3, 1))
        drift, kick = velocity(elapsed, x, dw)
        guess = reflected(x + h * drift + kick)
        next_drift, next_kick = velocity(elapsed + h, guess, dw)
        # The added noise is of Stratonovich's kind, so that it doesn't drag a multiplicative model toward 0.
        moved = x + h * (drift + next_drift) / 2 + kick + (next_kick - kick) * (1 - gain**-2) / 2
        spread = jnp.maximum(jnp.std(x[:_GROUP], 0), 0.02 * region.radius) + 0.3 * jnp.abs(x - jnp.mean(x[:_GROUP], 0))
        # The change of the noise counts against the noise itself, so that a path doesn't jump over a zero of it.
        change = jnp.abs(next_kick - kick) / (jnp.abs(kick) + 1e-3 * spread)
        error = jnp.max(2 * h * jnp.abs(next_drift - drift) / spread + change**2, -1, keepdims=True)
        accept = (error < 1) & jnp.isfinite(moved).all(-1, keepdims=True)
        x, elapsed = jnp.where(accept, reflected(moved), x), jnp.where(accept, elapsed + h, elapsed)
        factor = jnp.where(jnp.isfinite(error), jnp.clip(jnp.sqrt(0.15 / error), 0.2, 1.6), 0.2)
        h = jnp.minimum(h * factor, horizon / 24)
        h = jnp.minimum(h, horizon * LONGEST_STEP) if problem.varies else h
        return k + 1, x, elapsed, h, jnp.minimum(low, x), jnp.maximum(high, x)

    running = lambda state: jnp.mean(state[2] < horizon * (1 - 1e-5)) > 0.02
    drift, variance = problem.marginals(problem.t0, start[:_GROUP])
    rate = jnp.max(jnp.nan_to_num(jnp.abs(drift) / region.radius + variance / region.radius**2, posinf=0))
    zero = jnp.zeros((len(start), 1), dtype)
    state: Any = (jnp.zeros((), int), start, zero, zero + jnp.minimum(horizon / 24, 0.3 / rate), start, start)
    _, x, elapsed, _, low, high = jax.lax.while_loop(lambda s: running(s) & (s[0] < _BUDGET), step, state)
    extents = jnp.stack([low.reshape(3, -1, dim).min(1), high.reshape(3, -1, dim).max(1)], 1)
    extents = jnp.stack([jax.lax.cummin(extents[:, 0]), jax.lax.cummax(extents[:, 1])], 1)
    quantiles = jnp.sort(x[:_GROUP], 0)[np.array([15, 48, 80])]
    rate = frequency(problem, jnp.concatenate([x[:_GROUP], start[:_GROUP]]))
    return Survey(quantiles, extents, rate, jnp.mean(elapsed[:_GROUP]) < horizon / 2)


def frequency(problem: Problem, x: Array) -> Array:
    """The imaginary part of the drift's Jacobian's eigenvalues, from the traces of J and J², where it is large."""
    jacobian = jax.vmap(lambda x: problem.drift_jacobian(problem.t0, x))(x)
    diagonal = jnp.diagonal(jacobian, axis1=1, axis2=2)
    square = diagonal.sum(-1) ** 2 / problem.dim - jnp.sum(jacobian * jacobian.mT, (1, 2))
    return jnp.sqrt(jnp.mean(jnp.nan_to_num(jnp.maximum(square / 2, 0), posinf=0) ** 2)) ** 0.5


@jax.jit
def equilibria(problem: Problem) -> Array:
    """`(2, dim)`: a box around the zeros of the drift that Newton's method finds from starts near and far.

    Over a long time the process visits every well, also one behind a barrier that no particle crosses.
    """
    region, dim = problem.region, problem.dim
    directions = np.resize(unit_ball(dim, 2)[::2] if dim == 1 else unit_ball(dim, 96)[64:], (256, dim))
    offsets = (directions * np.geomspace(0.5, 1e6, 256)[:, None]).astype(region.radius.dtype)
    drift = lambda x: problem.model(problem.t0, x, problem.params)[0]

    def newton(_: Any, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        move = jax.vmap(lambda x: linalg.solve(problem.drift_jacobian(problem.t0, x), drift(x)))(pair[0])
        return pair[0] - move, move

    start = jnp.clip(region.center + region.radius * offsets, region.lower, region.upper)
    x, move = jax.lax.fori_loop(0, 100, newton, (start, start))
    found = (jnp.abs(move) <= 1e-4 * region.radius).all(-1) & region.in_domain(x)
    return jnp.stack([jnp.where(found[:, None], x, jnp.inf).min(0), jnp.where(found[:, None], x, -jnp.inf).max(0)])
