"""What no comparison of orders can see: how the model behaves at infinity and in time, and where its noise goes."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .derivatives import with_derivatives
from .host import when
from .problem import Problem

TIME_SAMPLES = 8192  # intervals at which `pace` reads a model

HAZARDS = (
    "the drift grows outward faster than linearly, so paths can explode and the expectation is not defined",
    "the noise leaves tails so heavy that the expectation of `f` is infinite, or has no limit",
    "`f` grows faster than the tails of the process fall, so its expectation is infinite",
)


@jax.jit
def hazards(problem: Problem) -> Array:
    """For each of `HAZARDS`, whether the model shows it far out along some ray."""
    region, dim = problem.region, problem.dim
    eye = np.eye(dim)
    rays = np.array(list(itertools.product((-1, 0, 1), repeat=dim))) if dim <= 3 else np.ones((2, dim)) * [[1], [-1]]
    rays = np.concatenate([eye, -eye, rays[np.count_nonzero(rays, axis=1) > 1]]).astype(region.radius.dtype)
    unit = region.radius + jnp.abs(region.center)
    base = jnp.clip(region.center + 0.137 * region.radius, region.lower, region.upper)
    far = 1e15 if unit.dtype == jnp.float64 else 1e7
    out = lambda distance: base + distance * unit * rays
    open_ = region.in_domain(out(far))
    slope = lambda near, far: jnp.log(far / near) / np.log(1e3)

    def runs_away(near_drift: Array, drift: Array) -> Array:
        """Whether every variable of a ray moves outward, and one of them faster than linearly."""
        outward = drift * rays > 0
        return jnp.all(outward | (rays == 0), -1) & jnp.any(
            outward & ((slope(near_drift, drift) > 1.1) | jnp.isinf(drift)), -1
        )

    def at(t: Array) -> Array:
        (near_drift, near_noise), (drift, noise) = problem.marginals(t, out(far / 1e3)), problem.marginals(t, out(far))
        outward = drift * rays
        # A variable that moves much faster than the ray grows may end the growth, as when a reaction uses up its fuel.
        hasty = (rays == 0) & (jnp.abs(drift) / unit > jnp.max(outward / unit, -1, keepdims=True) / far)
        later = lambda distance: jnp.clip(
            out(distance) + 3 * unit * jnp.sign(drift) * hasty, region.lower, region.upper
        )
        near_later, far_later = (problem.marginals(t, later(distance))[0] for distance in (far / 1e3, far))
        explodes = open_ & runs_away(near_drift, drift) & runs_away(near_later, far_later)

        # Along one axis the density falls like a power whose exponent is 2 a x / D less the slope of log D.
        own = lambda values: jnp.sum(jnp.where(rays != 0, values, 0), -1)[: 2 * dim]
        noisy, growth = open_[: 2 * dim] & (own(noise) > 0), own(slope(near_noise, noise))
        pull, near_pull = (
            own(2 * outward / noise * far * unit),
            own(2 * near_drift * rays / near_noise * far / 1e3 * unit),
        )
        power_law = (growth > 2.04) | (dim == 1 and not all(problem.finite))
        heavy = noisy & power_law & (degree + pull - growth > -1.05)
        # log f must not outgrow −log density, which comes from the inward drift or from the noise alone.
        decay = jnp.maximum(2 - growth, jnp.where(pull < 0, jnp.nan_to_num(slope(near_pull, pull)), 0))
        return jnp.stack([explodes.any(), heavy.any(), jnp.any(noisy & (exponent > decay + 0.2))])

    steps = int(np.log2(far))
    distances = np.geomspace(far / 2.0 ** (steps + 20), far, steps + 21).astype(rays.dtype)
    points = base + distances[:, None, None] * unit * rays[: 2 * dim]
    sizes = (
        jnp.log(jnp.abs(jax.vmap(jax.vmap(problem.observable))(points)).max(-1))
        if problem.observable
        else 0 * points[..., 0]
    )
    # The growth of f: as a power between the two radii, and of its logarithm just before it overflows.
    degree = jnp.maximum(jnp.nan_to_num((sizes[-3:].max(0) - sizes[-13:-10].max(0)) / np.log(1024)), 0)
    last = jnp.argmax(sizes > 0.95 * np.log(jnp.finfo(unit.dtype).max), 0)[None]
    before, earlier = (jnp.take_along_axis(sizes, jnp.maximum(last - k, 0), 0)[0] for k in (1, 2))
    exponent = jnp.where((last[0] > 1) & (earlier > 0.5), jnp.log2(before / earlier), 0)
    return jax.vmap(at)(problem.sample_times()).any(0)


@jax.jit
def noisy(problem: Problem) -> Array:
    """For each variable, whether noise reaches it: directly, or through the drift from another that has noise."""
    x, times = problem.region.probes(4)[:4], problem.sample_times()
    direct = jax.vmap(lambda t: problem.marginals(t, x)[1] != 0)(times).any((0, 1))

    def through_drift() -> Array:
        feeds = jax.vmap(lambda t: jax.vmap(lambda x: problem.drift_jacobian(t, x) != 0)(x))(times).any((0, 1))
        spread = lambda reached: reached | (feeds & reached[None]).any(1)
        return jax.lax.while_loop(lambda reached: (spread(reached) != reached).any(), spread, direct)

    return when(~direct.all(), through_drift, direct)


@jax.jit
def pace(problem: Problem) -> Array:
    """The longest step, as a share of the time, that can't jump over a pulse or a wiggle of the coefficients."""
    x, dtype = problem.region.probes(4)[:4], problem.t0.dtype
    times = problem.t0 + np.linspace(0, 1, TIME_SAMPLES + 1, dtype=dtype) * (problem.times.max() - problem.t0)
    sample = lambda t: jax.vmap(lambda x: problem.model(t, x, problem.params))(x)
    values = [part.reshape(len(times), -1) for part in jax.vmap(sample)(jax.lax.stop_gradient(times))]
    return with_derivatives(_longest_stride, jnp.minimum)(jnp.concatenate(values, 1))


def _longest_stride(values: Array) -> Array:
    travel = lambda stride: jnp.nansum(jnp.abs(jnp.diff(values[::stride], axis=0)), 0)
    strides = 4 ** np.arange(6)
    seen = jnp.stack([jnp.all(travel(stride) >= 0.8 * travel(1)) for stride in strides])
    return jnp.max(jnp.where(seen, strides / (len(values) - 1), 0)).astype(values.dtype)
