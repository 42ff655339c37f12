"""The verdict on a solve's derivatives: the solution's are compared with those of its checks, as values are."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ..analysis import thresholds
from ..analysis.faces import Behaviour
from ..analysis.thresholds import Cuts
from ..arrays import AnyArray, Scalar
from ..bases.basis import Expansions
from ..bases.plan import Placement
from ..bases.series import Series
from ..model.box import Box
from ..model.equation import BackwardEquation
from ..model.region import unit_ball
from ..tracing import compiling
from ..tracing.switches import switches
from ..tracing.tracers import without_derivatives
from .expansion import Expansion
from .tolerance import LEAST_DERIVATIVE, SAFETY, missed_by


class Arguments(NamedTuple):
    """All that a solve and its audit read, since a derivative rule can't close over traced values."""

    equation: BackwardEquation
    placement: Placement
    box: Box | None
    behaviour: Behaviour
    rtol: Float[AnyArray, ""]
    atol: Float[AnyArray, ""] | None


class Expanded(NamedTuple):
    """What is differentiated."""

    expansions: Expansions
    cuts: Cuts


class DerivativeMisses(NamedTuple):
    """By what factor the derivatives miss their tolerance."""

    first_check: Scalar
    last_check: Scalar
    thresholds: Scalar  # through jumps and kinks that move, and that no cut follows


NO_MISSES = DerivativeMisses(0.0, 0.0, 0.0)


class _Probed(NamedTuple):
    values: Float[Array, "points outputs"]
    gaps: Float[Array, "checks points outputs"]
    missed: Float[AnyArray, " terms"]  # see `thresholds.missed`


class _Standard(NamedTuple):
    size: Float[Array, " outputs"]  # of the values
    rounding: Float[Array, " outputs"]  # their default `atol`
    rtol: Float[AnyArray, ""]
    atol: Float[AnyArray, ""]  # the caller's, or 0


@dataclasses.dataclass(frozen=True)
class DerivativeAudit:
    """The `Audit` of a solve. Its misses are those of `DerivativeMisses`."""

    result_of: Callable[[Arguments, Expansions], Expansion]
    checks = len(NO_MISSES)

    def probe(self, arguments: Arguments, solution: Expanded) -> tuple[_Probed, _Standard]:
        equation, u = arguments.equation, self.result_of(arguments, solution.expansions)
        values, gaps, rounding = _compared(u, solution.expansions.initial)
        has_cuts = arguments.box is not None or equation.varies
        missed = thresholds.missed(equation, arguments.box, solution.cuts) if has_cuts else np.zeros(0, values.dtype)
        atol = 0 * arguments.rtol if arguments.atol is None else arguments.atol
        standard = _Standard(jnp.abs(values).max(0), rounding, arguments.rtol, atol)
        return _Probed(values, gaps, missed), without_derivatives(standard)

    def sizes(self, arguments: Arguments) -> Float[Array, " sizes"]:
        equation, box = arguments.equation, arguments.box
        return _sizes(equation, arguments.placement.scale if box is None else box.lengths(equation.region.radius))

    def misses(self, probed: _Probed, standard: _Standard, units: Float[Array, " parts"]) -> Float[Array, " checks"]:
        return _misses(probed, standard, units)


@compiling.jit
def _compared(u: Expansion, initial: Series) -> tuple[Array, Array, Array]:
    """A lattice that closes has only its rounding to show, for which a few probes do."""
    return *u.compared(u.few_probes() if u.is_exact else u.probes()), u.rounding_floor(initial)


@compiling.jit
def _misses(probed: _Probed, standard: _Standard, units: Float[Array, " parts"]) -> Float[Array, " checks"]:
    """The arrays of `probed` are derivatives here, with a last axis of parts."""
    size = jnp.maximum(jnp.abs(probed.values).max(0), LEAST_DERIVATIVE * standard.size[:, None])
    tolerance = standard.rounding[:, None] + standard.atol * jnp.minimum(units, 1)[None] + standard.rtol * size
    gaps = SAFETY * jnp.abs(probed.gaps).max(1)
    bounds = jnp.stack([gaps[0], gaps[-1], standard.size[:, None] * jnp.abs(probed.missed).sum(0)[None]])
    return jnp.max(missed_by(bounds, tolerance), (1, 2))


@compiling.jit
def _sizes(equation: BackwardEquation, scale: Float[Array, " dim"]) -> Float[Array, " sizes"]:
    """The coefficients, `f`, the thresholds and the times, each over a size that is typical of it."""
    dynamics, region, fixed = equation.dynamics, equation.region, jax.lax.stop_gradient
    length = jnp.maximum(scale, region.radius)
    x = region.clipped(region.center[None] + length[None] * unit_ball(equation.dim, 8)[:9].astype(length.dtype))
    spans = jnp.where(np.array(equation.finite), equation.times - equation.t0, 0)
    rate = fixed(jnp.where(spans.max() > 0, 1 / spans.max(), 0))
    times = fixed(equation.sample_times())
    over_probes = lambda function: jax.vmap(lambda t: jax.vmap(lambda x: function(t, x))(x))(times)

    def relative(values: Array, least: Array | float = 0, spread: Callable[..., Array] = jnp.abs) -> Array:
        """`values` has the axes of time and points first. A size of `least` is one that matters over the whole time."""
        size = fixed(jnp.nanmax(spread(values), (0, 1)) + least)
        return (values / jnp.where(size > 0, size, jnp.inf)[None, None]).ravel()

    drift, noise, discount = over_probes(dynamics.at)
    about_first = lambda values: jnp.abs(values - values[:1, :1])
    parts = [
        relative(drift, length * rate),
        relative(noise.reshape(*drift.shape, -1), (length * jnp.sqrt(rate))[:, None]),
        relative(discount, rate),
        relative(jax.vmap(equation.observable)(x)[None]),
        relative(over_probes(lambda t, x: switches(dynamics.program, t, x, dynamics.params)), spread=about_first),
        relative(jax.vmap(lambda x: switches(equation.observable, x))(x)[None], spread=about_first),
        spans * rate,
    ]
    return jnp.concatenate(parts)
