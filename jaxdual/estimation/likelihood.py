"""Negative log-likelihoods, with the gradient and curvature that the optimiser needs."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PyTree

from .. import linalg, loops
from ..arrays import AnyArray, matmul
from ..least_squares import Quadratic
from ..model.sde import SDE
from ..tracing import inlining
from .laws import CIR, Law, Shared, linearise
from .parameters import Free
from .transitions import Transitions, stream

Model = Callable[[Free], SDE]


class Assessment(eqx.Module):
    """A cost on the scale of a negative log-likelihood, and what else one pass over the data finds."""

    cost: Float[Array, ""]
    gradient: Float[Array, " free"]
    curvature: Float[Array, "free free"]
    score_variance: Float[Array, "free free"]  # the middle of the sandwich
    log_likelihood: Float[Array, ""]
    residuals: Float[Array, "dim size"]
    weight: Float[AnyArray, "conditions conditions"] | None = None  # the method of moments' next weight


class Criterion(eqx.Module):
    """What a method minimises."""

    @abc.abstractmethod
    def assess(self, law: Law, model: Model, data: Transitions, vector: Free) -> Assessment: ...

    def quadratic(self, law: Law, model: Model, data: Transitions, vector: Free) -> Quadratic:
        """What the optimiser sees. The compiler drops the rest of the assessment."""
        found = self.assess(law, model, data, vector)
        return found.cost, found.gradient, found.curvature


class _Sums(NamedTuple):
    """What `Gaussian` adds up over the transitions, in the notation of its docstring."""

    cost: Float[Array, ""]
    gradient: Float[Array, " free"]
    mean_part: Float[Array, "free free"]  # aⱼᵀaₖ
    noise_part: Float[Array, "free free"]  # ½ uⱼᵀuₖ
    score_variance: Float[Array, "free free"]
    expected: Float[Array, " free"]  # tr C⁻¹∂ⱼC, which is the mean of the next under the model
    seen: Float[Array, " free"]  # zᵀuⱼ


class Gaussian(Criterion):
    """½ Σ (zᵀz + log det C), where z = L⁻¹e is the innovation e whitened by its covariance C = L Lᵀ.

    With aⱼ = L⁻¹∂ⱼe and uⱼ = L⁻¹ ∂ⱼC C⁻¹e, a transition's gradient is zᵀaⱼ + ½(tr C⁻¹∂ⱼC − zᵀuⱼ). The curvature is
    Σ (aⱼᵀaₖ + ½ uⱼᵀuₖ). Its expectation is Fisher's information, it needs no second derivatives, and unlike Fisher's
    it stays near the Hessian when the residuals have heavy tails.
    """

    def assess(self, law: Law, model: Model, data: Transitions, vector: Free) -> Assessment:
        return self._scan(law, model, data, vector)[0]

    def quadratic(self, law: Law, model: Model, data: Transitions, vector: Free) -> Quadratic:
        # Where the residuals' spread ρ is far from 1, this factor makes one step exact for a scale parameter.
        found, noise_part, spread = self._scan(law, model, data, vector)
        return found.cost, found.gradient, found.curvature + ((1 + spread) / (2 * spread**2) - 1) * noise_part

    @inlining.filter_jit  # so that a fit traces it once for both of the above
    def _scan(self, law: Law, model: Model, data: Transitions, vector: Free) -> tuple[Assessment, Array, Array]:
        """The assessment, the part of its curvature that comes from the covariance, and the residuals' spread."""
        at, dim = linearise(law, model, vector), len(data.start)

        def step(block: Transitions) -> tuple[_Sums, Array]:
            (e, covariance), (e_slopes, covariance_slopes) = at(block)
            root, log_det = whitening(covariance)
            z = block.masked(apply(root, e))
            whitened = jax.vmap(lambda slope: sandwich(root, slope))(covariance_slopes)
            a, u = block.masked(jax.vmap(apply, (None, 0))(root, e_slopes)), jax.vmap(apply, (0, None))(whitened, z)
            expected = block.masked(functools.reduce(jnp.add, (whitened[:, i, i] for i in range(dim))))
            seen = jnp.sum(z[None] * u, 1)
            scores = jnp.sum(z[None] * a, 1) + (expected - seen) / 2
            cost = block.total(jnp.sum(z**2, 0) + log_det) / 2
            return _Sums(cost, scores.sum(1), gram(a), gram(u) / 2, gram(scores), expected.sum(1), seen.sum(1)), z

        sums, z = stream(step, data, law.block(dim, vector.size))
        constant = (data.count * dim).astype(vector.dtype) * jnp.log(2 * jnp.pi) / 2
        log_likelihood = law.log_jacobian(data) - sums.cost - constant
        curvature = sums.mean_part + sums.noise_part
        found = Assessment(sums.cost, sums.gradient, curvature, sums.score_variance, log_likelihood, z)
        # For a scale parameter, seen / expected is the residuals' variance. Others get little weight in this average.
        weight = sums.expected / jnp.where(jnp.diag(sums.noise_part) > 0, jnp.diag(sums.noise_part), 1)
        ratio = jnp.sum(weight * sums.seen) / jnp.sum(weight * sums.expected)
        return found, sums.noise_part, jnp.sqrt(jnp.where(ratio > 0, ratio, 1))


class Density(Criterion):
    """−Σ log p. The curvature is the Hessian, or where that is not positive, the scores' outer product."""

    def assess(self, law: Law, model: Model, data: Transitions, vector: Free) -> Assessment:
        assert isinstance(law, CIR)

        def step(block: Transitions) -> tuple[PyTree, Array]:
            def scores(v: Free) -> tuple[Array, PyTree]:
                twice = lambda v: (block.masked(-law.log_density(model(v), block)),) * 2
                score, cost = jax.jacfwd(twice, has_aux=True)(v)
                return score.sum(0), (cost.sum(), score.sum(0), gram(score.T))

            e, covariance = law.innovation(model(vector), Shared(), block)
            return jax.jacfwd(scores, has_aux=True)(vector), apply(whitening(covariance)[0], e)

        (hessian, (cost, gradient, variance)), z = stream(step, data, law.block(1, vector.size))
        curvature = jnp.where(jnp.isfinite(linalg.cholesky(hessian)).all(), hessian, variance)
        return Assessment(cost, gradient, curvature, variance, -cost, z)


class Prior(NamedTuple):
    """What is known of the parameters apart from these transitions, as a quadratic cost."""

    center: Free
    curvature: Float[AnyArray, "free free"]
    score_variance: Float[AnyArray, "free free"]


class WithPrior(Criterion):
    """Another criterion, plus a `Prior`."""

    inner: Criterion
    prior: Prior

    def assess(self, law: Law, model: Model, data: Transitions, vector: Free) -> Assessment:
        found = self.inner.assess(law, model, data, vector)
        cost, gradient, curvature = self._plus((found.cost, found.gradient, found.curvature), vector)
        variance = found.score_variance + self.prior.score_variance
        return dataclasses.replace(found, cost=cost, gradient=gradient, curvature=curvature, score_variance=variance)

    def quadratic(self, law: Law, model: Model, data: Transitions, vector: Free) -> Quadratic:
        return self._plus(self.inner.quadratic(law, model, data, vector), vector)

    def _plus(self, own: Quadratic, vector: Free) -> Quadratic:
        offset = vector - self.prior.center
        slope = matmul(self.prior.curvature, offset)
        return own[0] + jnp.sum(offset * slope) / 2, own[1] + slope, own[2] + self.prior.curvature


def whitening(covariance: Array) -> tuple[Array, Array]:
    """L⁻¹ and log det C for each C = L Lᵀ of shape `(dim, dim, n)`, and NaN where C is singular to rounding.

    It is Gaussian elimination on [C | I] along the whole last axis: a LAPACK call for each tiny matrix costs far more.
    """
    dim = len(covariance)
    if dim == 1:
        return jax.lax.rsqrt(covariance), jnp.log(covariance[0, 0])

    def eliminate(matrix: Array, k: Array) -> tuple[Array, PyTree]:
        pivot = matrix[k, k]
        pivot = jnp.where(pivot > 16 * jnp.finfo(pivot.dtype).eps * covariance[k, k], pivot, jnp.nan)
        row = matrix[k] * jax.lax.rsqrt(pivot)[None]
        return matrix - row[:dim, None] * row[None], (row[dim:], jnp.log(pivot))

    identity = jnp.broadcast_to(jnp.eye(dim, dtype=covariance.dtype)[..., None], covariance.shape)
    _, (root, logs) = loops.scan(eliminate, jnp.concatenate([covariance, identity], 1), jnp.arange(dim))
    return root, logs.sum(0)


def apply(matrix: Array, vector: Free) -> Array:
    """The product of `(dim, dim, n)` and `(dim, n)` for each of the n."""
    return jnp.sum(matrix * vector[None], 1)


def sandwich(root: Array, matrix: Array) -> Array:
    """R M Rᵀ along the last axis."""
    return jax.vmap(apply, (None, 0))(root, jax.vmap(apply, (None, 1), 1)(root, matrix))


def gram(rows: Array) -> Array:
    """The inner products of `rows[j]` and `rows[k]`."""
    rows = rows.reshape(len(rows), -1)
    return matmul(rows, rows.T)
