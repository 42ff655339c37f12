"""What no comparison of orders can see: how the model behaves at infinity and in time, and where its noise goes."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from .. import loops
from ..arrays import AnyArray, Flag, Scalar, when
from ..model.equation import BackwardEquation
from ..tracing import compiling
from ..tracing.derivatives import with_derivatives
from ..tracing.switches import crossings

TIME_SAMPLES = 8192  # intervals at which `longest_step` reads a model

_RATIO = 1e3  # Powers are read between two distances that differ by this factor.
_FAR = {"float64": 1e15, "float32": 1e7}  # in units of the region. Low powers of this distance don't overflow.
# A power that is read from two distances is not exact, so each test has a margin. The drift, the variance and
# log f must pass their limits by so much. A tail is heavy from just short of its limit, where the moment diverges too.
_DRIFT_MARGIN, _VARIANCE_MARGIN, _GROWTH_MARGIN, _TAIL_MARGIN = 0.1, 0.04, 0.2, 0.05
_SEEN_SHARE = 0.8  # Samples of a coefficient see it if they show this share of its total variation.


class Hazards(NamedTuple):
    """The ways in which an expectation can fail to exist."""

    explosion: Flag  # The drift grows outward faster than linearly.
    heavy_tails: Flag  # The density falls like a power, and too slowly for `f`.
    fast_growth: Flag  # `f` grows exponentially, and faster than the density falls.


@compiling.jit
def hazards(equation: BackwardEquation) -> Hazards:
    """Which of them the model shows far out along some ray. Without an observable, `f` counts as bounded."""
    region, dim, dtype = equation.region, equation.dim, equation.region.radius.dtype
    rays, far = _rays(dim).astype(dtype), _FAR[dtype.name]
    unit = (region.radius + jnp.abs(region.center))[None]
    base = region.clipped(region.center + 0.137 * region.radius)[None]  # It is off centre, where terms may vanish.
    out = lambda distance: base + distance * unit * rays
    is_open = region.in_domain(out(far)) & ~((rays != 0) & equation.dynamics.boundary.periodic[None]).any(1)
    if dim == 1 and equation.dynamics.sources == 1 and not equation.varies:
        is_open &= ~_is_fenced(equation, base[0], unit * rays)
    power = lambda near, far: jnp.log(far / near) / math.log(_RATIO)
    f_power, f_log_power = _growth_of_f(equation, lambda distance: out(distance)[: 2 * dim], far)

    def runs_away(near_drift: Array, drift: Array) -> Array:
        """Whether every variable of a ray moves outward, and one of them faster than linearly."""
        outward = drift * rays > 0
        is_fast = (power(near_drift, drift) > 1 + _DRIFT_MARGIN) | jnp.isinf(drift)
        return jnp.all(outward | (rays == 0), -1) & jnp.any(outward & is_fast, -1)

    def at(t: Scalar) -> Hazards:
        marginals = functools.partial(equation.dynamics.marginals, t)
        (near_drift, near_noise), (drift, noise) = marginals(out(far / _RATIO)), marginals(out(far))
        outward = drift * rays
        # A variable that moves much faster than the ray grows may end the growth, as when a reaction uses up its fuel.
        # So the ray is read again after such variables have moved.
        moves_first = (rays == 0) & (jnp.abs(drift) / unit > jnp.max(outward / unit, -1, keepdims=True) / far)
        shift = jnp.where(moves_first, 3 * unit * jnp.sign(drift), 0)
        later = (marginals(region.clipped(out(distance) + shift))[0] for distance in (far / _RATIO, far))
        explodes = is_open & runs_away(near_drift, drift) & runs_away(*later)

        # Along one axis the density falls like a power, whose exponent is 2 a x / D less the power of the variance D.
        own = lambda values: jnp.sum(jnp.where(rays != 0, values, 0), -1)[: 2 * dim]
        noisy, noise_power = is_open[: 2 * dim] & (own(noise) > 0), own(power(near_noise, noise))
        pull = own(2 * outward / noise * far * unit)
        near_pull = own(2 * near_drift * rays / near_noise * far / _RATIO * unit)
        # Such a tail forms at once if the noise outgrows x, and otherwise only in the end.
        has_power_tail = (noise_power > 2 + _VARIANCE_MARGIN) | (dim == 1 and equation.stationary)
        heavy = noisy & has_power_tail & (f_power + pull - noise_power > -1 - _TAIL_MARGIN)
        # log f must not outgrow −log density, which comes from the inward drift or from the noise alone.
        decay = jnp.maximum(2 - noise_power, jnp.where(pull < 0, jnp.nan_to_num(power(near_pull, pull)), 0))
        return Hazards(explodes.any(), heavy.any(), jnp.any(noisy & (f_log_power > decay + _GROWTH_MARGIN)))

    return jax.tree.map(jnp.any, jax.vmap(at)(equation.sample_times()))


def _is_fenced(equation: BackwardEquation, base: Array, rays: Float[Array, "rays 1"]) -> Bool[Array, " rays"]:
    """In one dimension, whether the noise changes sign on the way out, at a point where the drift doesn't lead on."""
    distances = np.append(0, np.geomspace(1e-2, 1e6, 256)).astype(base.dtype)
    at = lambda x: equation.dynamics.at(equation.t0, x)

    def along(ray: Array) -> Array:
        found = crossings(lambda x: at(x).noise.ravel(), base[None] + distances[:, None] * ray[None], 1)
        before, after = (at(x[0]).drift[0] * ray[0] for x in (found.before, found.after))
        return found.found[0] & (jnp.minimum(before, after) <= 0)

    return jax.vmap(along)(rays)


def _rays(dim: int) -> Float[np.ndarray, "rays dim"]:
    """Both ways along each axis, and then the diagonals: in over 3 dimensions, only the main one."""
    corners = np.array(list(itertools.product((-1, 0, 1), repeat=dim)) if dim <= 3 else [[1] * dim, [-1] * dim])
    return np.concatenate([np.eye(dim), -np.eye(dim), corners[np.count_nonzero(corners, axis=1) > 1]])


def _growth_of_f(
    equation: BackwardEquation, along_axes: Callable[[AnyArray], Array], far: float
) -> tuple[Float[Array, " rays"], Float[Array, " rays"]]:
    """The power of the distance at which `f` grows far out, and that at which log f does just before it overflows."""
    dtype, doublings = equation.region.radius.dtype, int(np.log2(far)) + 20
    points = jax.vmap(along_axes)(np.geomspace(far / 2.0**doublings, far, doublings + 1).astype(dtype))
    if equation.observable is None:
        return jnp.zeros_like(points[0, :, 0]), jnp.zeros_like(points[0, :, 0])
    logs = jnp.log(jnp.abs(jax.vmap(jax.vmap(equation.observable))(points)).max(-1))
    # The two readings are ten doublings apart. Each takes the largest of three, in case `f` oscillates.
    power = jnp.maximum(jnp.nan_to_num((logs[-3:].max(0) - logs[-13:-10].max(0)) / math.log(2**10)), 0)
    overflow = jnp.argmax(logs > 0.95 * math.log(np.finfo(dtype).max), 0)[None]
    before, earlier = (jnp.take_along_axis(logs, jnp.maximum(overflow - k, 0), 0)[0] for k in (1, 2))
    return power, jnp.where((overflow[0] > 1) & (earlier > 0.5), jnp.log2(before / earlier), 0)


@compiling.jit
def noisy(equation: BackwardEquation) -> Bool[Array, " dim"]:
    """For each variable, whether noise reaches it: directly, or through the drift from another that has noise."""
    x, times = equation.region.probes(4)[:4], equation.sample_times()
    direct = jax.vmap(lambda t: equation.dynamics.marginals(t, x)[1] != 0)(times).any((0, 1))

    def through_drift() -> Array:
        feeds = jax.vmap(lambda t: jax.vmap(lambda x: equation.drift_jacobian(t, x) != 0)(x))(times).any((0, 1))
        spread = lambda reached: reached | (feeds & reached[None]).any(1)
        return loops.while_loop(lambda reached: (spread(reached) != reached).any(), spread, direct)

    return when(~direct.all(), through_drift, direct)


@compiling.jit
def longest_step(equation: BackwardEquation) -> Float[Array, ""]:
    """The longest step, as a share of the time, that can't jump over a pulse or a wiggle of the coefficients."""
    x = equation.region.probes(4)[:4]
    times = equation.t0 + np.linspace(0, 1, TIME_SAMPLES + 1, dtype=equation.t0.dtype) * equation.horizon
    samples = jax.vmap(lambda t: equation.dynamics.at_each(t, x))(jax.lax.stop_gradient(times))
    values = jnp.concatenate([part.reshape(len(times), -1) for part in samples], 1)
    return with_derivatives(_longest_stride, jnp.minimum)(values)


def _longest_stride(values: Float[Array, "times values"]) -> Float[Array, ""]:
    variation = lambda stride: jnp.nansum(jnp.abs(jnp.diff(values[::stride], axis=0)), 0)
    strides = 4 ** np.arange(6)
    seen = jnp.stack([jnp.all(variation(stride) >= _SEEN_SHARE * variation(1)) for stride in strides])
    return jnp.max(jnp.where(seen, strides / (len(values) - 1), 0)).astype(values.dtype)
