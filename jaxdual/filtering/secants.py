"""Slopes of a particle filter's likelihood, which is too rough to differentiate.

The Gaussian filter's likelihood is smooth, and differs from the true one by a function that changes slowly. So that
difference is taken as a secant, over a stride long enough to rise above the sampling noise.
"""

from collections.abc import Callable
from typing import NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree
from jaxtyping import Float

from ..arrays import AnyArray, Scalar, each, namespace
from ..data.record import Record
from ..tracing.tracers import is_traced, without_derivatives
from .particles import ParticlePlan, mean_evidence
from .plan import Seed, evidence_of
from .space import StateSpace

Vector = Float[AnyArray, " free"]
Evidence = Callable[[Vector], Float[AnyArray, " size"]]

# A stride is the standard error that so many rows would leave, but at least half of that of all the rows.
_ROWS_PER_STRIDE, _SHORTEST_STRIDE = 50, 0.5
_LONGEST_SHARE = 0.3  # of a parameter's own size
_RUNS = 4  # on each side, for a derivative of `log_likelihood`


def stride_for(rows: Scalar) -> Scalar:
    """In standard errors."""
    return namespace(rows).maximum((rows / _ROWS_PER_STRIDE) ** 0.5, _SHORTEST_STRIDE)


def smooth_slopes(gaussian: Evidence, vector: Vector, strides: Float[AnyArray, "free free"]) -> AnyArray:
    """Along each row of `strides`, by central differences."""
    small = float(np.finfo(vector.dtype).eps) ** 0.25
    return each(
        lambda stride: (gaussian(vector + small * stride) - gaussian(vector - small * stride)) / (2 * small), strides
    )


def slopes_along(
    true: Evidence, gaussian: Evidence, vector: Vector, strides: Float[AnyArray, "free free"]
) -> Float[AnyArray, "free size"]:
    """Of each row's true evidence, per stride."""
    xp = namespace(vector, strides)
    points = vector[None] + xp.concatenate([strides, -strides])
    ahead, behind = xp.split(xp.asarray(each(lambda point: true(point) - gaussian(point), points)), 2)
    return smooth_slopes(gaussian, vector, strides) + (ahead - behind) / 2


@jax.custom_jvp
def _last_derivative(slopes: Array, parameters: list[Array]) -> Array:
    return slopes


@_last_derivative.defjvp
def _refuse_a_second(primals: tuple, tangents: tuple) -> NoReturn:
    raise ValueError(
        'A particle filter\'s likelihood has first derivatives only. For a Hessian, use method="gaussian".'
    )


def with_slopes(evidence: AnyArray, plan: ParticlePlan, space: StateSpace, record: Record, seed: Seed) -> Array:
    """`evidence`, which has no derivatives, with first derivatives by whatever is traced in the model."""
    traced, rest = eqx.partition(space, lambda leaf: is_traced(leaf) and eqx.is_inexact_array(leaf))
    leaves, structure = jax.tree.flatten(traced)

    @jax.custom_jvp
    def attached(leaves: list[Array], given: tuple) -> Array:
        return given[0]

    def rule(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        leaves, (evidence, plan, record, seed) = without_derivatives(primals)
        moved = {i: tangent for i, tangent in enumerate(tangents[0]) if not isinstance(tangent, SymbolicZero)}
        of_data = jax.tree.leaves(tangents[1][2], is_leaf=lambda tangent: isinstance(tangent, SymbolicZero))
        if not all(isinstance(tangent, SymbolicZero) for tangent in of_data):
            raise ValueError("A particle filter's likelihood has derivatives by the model only, not by the data.")
        if not moved:
            return evidence, jnp.zeros_like(evidence)
        vector, unravel = ravel_pytree({i: leaves[i] for i in moved})
        model = lambda vector: eqx.combine(
            jax.tree.unflatten(structure, (dict(enumerate(leaves)) | unravel(vector)).values()), rest
        )
        gaussian = lambda vector: evidence_of(plan.gaussian, model(vector), record, seed)
        true = lambda vector: mean_evidence(plan, model(vector), record, seed, np.asarray(_RUNS, np.int32))
        sizes = jnp.where(vector == 0, 1, jnp.abs(vector))
        errors = sizes / jnp.sqrt(jnp.sum(smooth_slopes(gaussian, vector, jnp.diag(sizes)) ** 2, 1))
        strides = jnp.fmin(stride_for(record.count.astype(vector.dtype)) * errors, _LONGEST_SHARE * sizes)
        slopes = slopes_along(true, gaussian, vector, jnp.diag(strides)) / strides[:, None]
        return evidence, jnp.sum(_last_derivative(slopes, primals[0]) * ravel_pytree(moved)[0][:, None], 0)

    attached.defjvp(rule, symbolic_zeros=True)
    return attached(leaves, (evidence, plan, record, seed))
