"""A normal law for the state, and how one row of data updates it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from .. import loops
from ..data.record import Row
from ..model.dynamics import State
from ..model.observations import LOG_ROOT_TWO_PI, Entries, Gaussian, WithMoments
from ..sampling.faces import ends
from .loop import Filter, Points, Tilt
from .small import UNROLLED, Matrix, inverse_root, log_determinant, outer, product, root
from .space import StateSpace

_ROUNDINGS = 256  # A variance below so many roundings of its terms is 0.
_SAME = 1e-6  # An entry within this share of a known state repeats it.
_LINEARISATIONS = 6  # of a mean that is not linear, each about the last result
_TOWARD_A_FACE = 0.9  # The point of linearisation goes at most this share of the way to a face.
_MOST_NEWTON_STEPS = 40
_STRIDES = np.append(0.25 ** np.arange(7), 0)  # the shares of a Newton step among which the best is taken
_LEAST_PRECISION = 0.25  # of the posterior beside the prior, where the log density of a row is not concave
_WIDER = 1.5  # A proposal is so much wider than the normal approximation, so that its weights stay bounded.
_SHARP = 1e-7  # A row whose noise is below this share of the prior's spread is as good as exact.


class Belief(NamedTuple):
    """A normal law. With `diffuse`, its covariance is that plus an infinite multiple of `diffuse`."""

    mean: State
    covariance: Matrix
    diffuse: Matrix | None = None


class Linearised(NamedTuple):
    """A row as y = slope · x + noise, entry by entry."""

    y: Entries
    slope: Float[Array, "width dim"]
    variance: Entries
    seen: Bool[Array, " width"]


class NormalFilter(Filter[Belief]):
    """What the filters that carry a normal law have in common."""

    def points(self, law: Belief) -> Points:
        dim = len(law.mean)
        offsets = dim**0.5 * root(law.covariance).T
        return Points(
            jnp.full(2 * dim, 0.5 / dim, offsets.dtype), law.mean[None] + jnp.concatenate([offsets, -offsets])
        )

    def vagueness(self, law: Belief) -> State:
        return jnp.zeros_like(law.mean) if law.diffuse is None else jnp.diag(law.diffuse)

    def tilted(self, law: Belief, tilt: Tilt) -> tuple[Belief, Array]:
        offset, spread = law.mean - jax.lax.stop_gradient(law.mean), law.covariance
        widening = product(spread, product(tilt.quadratic + tilt.quadratic.T, spread))
        gain = jnp.sum(tilt.linear * offset) + jnp.sum(tilt.quadratic * spread)
        return law._replace(mean=law.mean + product(spread, tilt.linear), covariance=spread + widening), gain


def linearised(space: StateSpace, row: Row, about: State) -> Linearised:
    assert isinstance(observation := space.observation, WithMoments)
    moments = lambda x: (lambda both: (both[0], both))(observation.moments(row.time, x, space.params))
    slope, (mean, scale) = jax.jacfwd(moments, has_aux=True)(about)
    return Linearised(row.y - mean + product(slope, about), slope, scale**2, jnp.asarray(row.seen))


def conditioned(prior: Belief, row: Linearised, is_first: Bool[Array, ""]) -> tuple[Belief, Float[Array, ""]]:
    """Kalman's update and the row's evidence, one entry at a time, with the exact diffuse start of Koopman.

    An entry that meets an infinite variance is conditioned on, and has no evidence. So is one of a first row that
    repeats a known state. Any other entry without variance makes the evidence infinite.
    """
    rounding = _ROUNDINGS * jnp.finfo(prior.mean.dtype).eps

    def one_entry(law: Belief, entry: Linearised) -> tuple[Belief, Array]:
        size = lambda matrix: jnp.sum(jnp.abs(outer(entry.slope, entry.slope) * matrix))
        error, link = entry.y - jnp.sum(entry.slope * law.mean), product(law.covariance, entry.slope)
        variance = jnp.sum(entry.slope * link) + entry.variance
        is_singular = (entry.variance == 0) & (variance <= rounding * size(prior.covariance))
        is_repeat = is_first & (jnp.abs(error) <= _SAME * jnp.abs(entry.y))
        variance = jnp.where(is_singular | ~entry.seen, 1, variance)
        gain = jnp.where(entry.seen & ~is_singular, link / variance, 0)
        evidence = -(error**2 / variance + jnp.log(variance)) / 2 - LOG_ROOT_TWO_PI
        evidence = jnp.where(is_singular, jnp.where(is_repeat, 0, jnp.inf), evidence)
        is_counted, diffuse = entry.seen, law.diffuse
        if diffuse is not None:
            vague_link = product(diffuse, entry.slope)
            vagueness = jnp.sum(entry.slope * vague_link)
            is_vague = entry.seen & (vagueness > rounding * size(diffuse))
            gain = jnp.where(is_vague, vague_link / jnp.where(is_vague, vagueness, 1), gain)
            left = diffuse - jnp.where(is_vague, outer(gain, vague_link), 0)
            diffuse = jnp.where(jnp.abs(left) < rounding * jnp.abs(diffuse), 0, left)
            is_counted &= ~is_vague
        # Joseph's form, which holds for any gain and loses no digits to a wide prior.
        half = law.covariance - outer(gain, link)
        covariance = half - outer(product(half, entry.slope) - entry.variance * gain, gain)
        updated = Belief(law.mean + gain * error, (covariance + covariance.T) / 2, diffuse)
        return updated, jnp.where(is_counted, evidence, 0)

    posterior, evidence = loops.scan(one_entry, prior, row, unroll=UNROLLED)
    return posterior, evidence.sum()


def updated(space: StateSpace, prior: Belief, row: Row) -> tuple[Belief, Float[Array, ""]]:
    """A normal approximation to the posterior, and to the row's evidence. It is exact for a linear observation."""
    if not space.form.is_told_by_means:
        return _at_the_mode(space, prior, row)
    lower, upper = ends(space.sde)
    update = lambda about: conditioned(prior, linearised(space, row, about), jnp.asarray(row.first))
    if space.form.is_seen_linearly:
        return update(prior.mean)

    def move(_: Array, about: State) -> State:
        limit = lambda end: jnp.where(
            np.isfinite(end), about + _TOWARD_A_FACE * (np.where(np.isfinite(end), end, 0) - about), end
        )
        return jnp.clip(update(about)[0].mean, limit(lower), limit(upper))

    return update(loops.fori_loop(0, _LINEARISATIONS - 1, move, jnp.clip(prior.mean, lower, upper)))


def _at_the_mode(space: StateSpace, prior: Belief, row: Row) -> tuple[Belief, Float[Array, ""]]:
    """Laplace's approximation, in coordinates z that whiten the prior."""
    factor, (lower, upper) = root(prior.covariance), ends(space.sde)

    def cost(z: State, given: tuple[StateSpace, State, Matrix, Row]) -> Array:
        space, mean, factor, row = given
        return jnp.sum(z**2) / 2 - space.log_density(row, jnp.clip(mean + product(factor, z), lower, upper))

    def newton(z: State, given: tuple) -> tuple[State, Matrix]:
        """The step, and a root of the covariance."""
        curvature, slope = jax.jacfwd(lambda z: (jax.grad(cost)(z, given),) * 2, has_aux=True)(z)
        inverse = inverse_root(root(curvature, _LEAST_PRECISION))
        return -product(inverse.T, product(inverse, slope)), inverse.T

    given = space, prior.mean, factor, row
    fixed = jax.tree.map(lambda a: jax.lax.stop_gradient(a) if isinstance(a, Array) else a, given)

    def improve(state: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
        z, _, count = state
        trials = z[None] + _STRIDES.astype(z.dtype)[:, None] * newton(z, fixed)[0][None]
        best = trials[jnp.argmin(jnp.nan_to_num(jax.vmap(cost, (0, None))(trials, fixed), nan=jnp.inf))]
        return best, jnp.abs(best - z).max() > jnp.finfo(z.dtype).eps ** 0.4 * jnp.abs(best).max(), count + 1

    first = jnp.zeros_like(prior.mean), jnp.array(True), jnp.int32(0)
    mode = loops.while_loop(lambda state: state[1] & (state[2] < _MOST_NEWTON_STEPS), improve, first)[0]
    # One more step carries the derivatives of the mode, by the implicit function theorem.
    step = newton(mode, given)[0]
    mode += step - jax.lax.stop_gradient(step)
    spread = newton(mode, given)[1]
    narrowed = product(factor, spread)
    posterior = Belief(prior.mean + product(factor, mode), product(narrowed, narrowed.T))
    return posterior, log_determinant(spread) - cost(mode, given)


def sampled_posterior(
    space: StateSpace, prior: Belief, row: Row, normals: Float[Array, "points dim"]
) -> tuple[Float[Array, "points dim"], Float[Array, " points"]]:
    """States from the normal approximation, and the log weights that correct it. Their mean is the row's density."""
    posterior, evidence = updated(space, prior, row)
    narrow, wide, (lower, upper) = root(posterior.covariance), root(prior.covariance), ends(space.sde)
    is_exact = jnp.array(space.form.is_seen_linearly)
    if isinstance(space.observation, Gaussian):
        seen = linearised(space, row, posterior.mean)
        is_exact |= jnp.any(seen.seen & (seen.variance <= _SHARP**2 * jnp.sum(product(seen.slope, wide) ** 2, 1)))
    narrow *= jnp.where(is_exact, 1, _WIDER).astype(narrow.dtype)

    def one(u: State) -> tuple[State, Array]:
        x = posterior.mean + product(narrow, u)
        exponents = jnp.sum(jnp.where(jnp.diag(narrow) == 0, 0, u) ** 2) - jnp.sum(
            product(inverse_root(wide), x - prior.mean) ** 2
        )
        x = jnp.clip(x, lower, upper)
        weight = space.log_density(row, x) + exponents / 2 + log_determinant(narrow) - log_determinant(wide)
        return x, jnp.where(is_exact, evidence, weight)

    return jax.vmap(one)(normals)
