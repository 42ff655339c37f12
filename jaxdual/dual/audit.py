"""The verdict on a solve's derivatives: the solution's are compared with those of its checks, as values are."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from ..switches import switches
from . import thresholds
from .derivatives import without_derivatives
from .problem import Problem
from .region import unit_ball
from .results import Expansion
from .series import Frame
from .solve import Expansions
from .tolerance import LEAST_DERIVATIVE, SAFETY, missed_by


class Arguments(NamedTuple):
    """All that a solve and its audit read, since a derivative rule can't close over traced values."""

    problem: Problem
    placement: Any
    box: Frame | None
    length: Float[Array, " dim"]  # the scale of the basis
    silent: Bool[Array, "2 dim"]  # the faces that no noise crosses
    rtol: Float[Array, ""]
    atol: Float[Array, ""] | None


class Solution(NamedTuple):
    expansions: Expansions
    cuts: thresholds.Cuts


class _Probed(NamedTuple):
    values: Float[Array, "points outputs"]
    gaps: Float[Array, "checks points outputs"]
    missed: Float[Array, " terms"]  # see `thresholds.missed`


class _Standard(NamedTuple):
    size: Float[Array, " outputs"]  # of the values
    rounding: Float[Array, " outputs"]  # their default `atol`
    rtol: Float[Array, ""]
    atol: Float[Array, ""]  # the caller's, or 0


@dataclasses.dataclass(frozen=True)
class DerivativeAudit:
    """Its misses are those of the first and the last check, and then that of the thresholds which no cut follows."""

    expansion: Callable[[Arguments, Expansions], Expansion]
    checks = 3

    def probe(self, arguments: Arguments, solution: Solution) -> tuple[_Probed, _Standard]:
        problem, u = arguments.problem, self.expansion(arguments, solution.expansions)
        values, gaps, rounding = _compared(u, solution.expansions.initial)
        searched = arguments.box is not None or problem.varies
        missed = thresholds.missed(problem, arguments.box, solution.cuts) if searched else np.zeros(0, values.dtype)
        atol = 0 * arguments.rtol if arguments.atol is None else arguments.atol
        standard = _Standard(jnp.abs(values).max(0), rounding, arguments.rtol, atol)
        return _Probed(values, gaps, missed), without_derivatives(standard)  # type: ignore[arg-type]

    def sizes(self, arguments: Arguments) -> Float[Array, " sizes"]:
        return _sizes(arguments.problem, arguments.length)

    def misses(self, probed: _Probed, standard: _Standard, units: Float[Array, " parts"]) -> Float[Array, " checks"]:
        return _misses(probed, standard, units)


@jax.jit
def _compared(u: Expansion, initial: Any) -> tuple[Array, Array, Array]:
    return *u.compared(u.derivative_probes()), u.rounding_floor(initial)


@jax.jit
def _misses(probed: _Probed, standard: _Standard, units: Array) -> Array:
    """The arrays of `probed` are derivatives here, with a last axis of parts."""
    size = jnp.maximum(jnp.abs(probed.values).max(0), LEAST_DERIVATIVE * standard.size[:, None])
    tolerance = standard.rounding[:, None] + standard.atol * jnp.minimum(units, 1) + standard.rtol * size
    gaps = SAFETY * jnp.abs(probed.gaps).max(1)
    bounds = jnp.stack([gaps[0], gaps[-1], standard.size[:, None] * jnp.abs(probed.missed).sum(0)])
    return jnp.asarray(missed_by(bounds, tolerance).max((1, 2)), np.float32)


@jax.jit
def _sizes(problem: Problem, length: Array) -> Array:
    """The coefficients, `f`, the thresholds and the times, each over a size that is typical of it."""
    region, fixed = problem.region, jax.lax.stop_gradient
    length = jnp.maximum(length, region.radius)
    x = jnp.clip(
        region.center + length * unit_ball(problem.dim, 8)[:9].astype(length.dtype), region.lower, region.upper
    )
    spans = jnp.where(np.array(problem.finite), problem.times - problem.t0, 0)
    rate = fixed(jnp.where(spans.max() > 0, 1 / spans.max(), 0))
    times = fixed(problem.sample_times())
    over_probes = lambda function: jax.vmap(lambda t: jax.vmap(lambda x: function(t, x, problem.params))(x))(times)

    def relative(values: Array, least: Any = 0, spread: Callable[..., Array] = jnp.abs) -> Array:
        """`values` has the axes of time and points first."""
        size = fixed(jnp.nanmax(spread(values), (0, 1)) + least)
        return (values / jnp.where(size > 0, size, jnp.inf)).ravel()

    drift, noise, discount = over_probes(problem.model)
    noise = noise.reshape(*drift.shape, -1)
    about_first = lambda values: jnp.abs(values - values[:1, :1])
    parts = [
        relative(drift, length * rate),
        relative(noise, (length * jnp.sqrt(rate))[:, None]),
        relative(discount, rate),
        relative(jax.vmap(problem.observable)(x)[None]),
        relative(over_probes(lambda *args: switches(problem.model, *args)), spread=about_first),
        relative(jax.vmap(lambda x: switches(problem.observable, x))(x)[None], spread=about_first),
        spans * rate,
    ]
    return jnp.concatenate(parts)
