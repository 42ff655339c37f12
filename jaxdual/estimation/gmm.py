"""The generalised method of moments."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from .. import linalg
from ..arrays import AnyArray, matmul
from ..least_squares import gauss_newton
from .laws import Law, linearise
from .likelihood import Assessment, Criterion, Model, apply, gram, whitening
from .parameters import Free
from .transitions import Transitions, stream

ROUNDS = 3  # minimisations, each weighted at the result of the one before
MOST_CONDITIONS = 500


def count_conditions(dim: int, degree: int) -> int:
    """Each component of the mean and covariance, times each instrument."""
    return (dim + dim * (dim + 1) // 2) * (1 + dim * degree)


class MomentConditions(Criterion):
    """½ gᵀS⁻¹g, half of Hansen's J, where g sums the conditions over the transitions and S their outer products.

    The conditions are e and e eᵀ − C, for the innovation e with covariance C, times the instruments 1, xᵢ, …,
    xᵢ^degree at the transition's start. They are martingale differences, so S needs no lagged terms.
    """

    degree: int = eqx.field(static=True)
    weight: Float[
        Array, "conditions conditions"
    ]  # R with RᵀR = S⁻¹. A condition that repeats others has a row of zeros.

    def assess(self, law: Law, model: Model, data: Transitions, vector: Free) -> Assessment:
        at = linearise(law, model, vector)
        dim, center = len(data.start), data.mean(data.start)[:, None]
        spread = jnp.sqrt(data.mean((data.start - center) ** 2))[:, None]
        spread = jnp.where(spread > 0, spread, 1)
        rows, columns = np.triu_indices(dim)

        def errors(e: AnyArray, covariance: Array) -> Array:
            return jnp.concatenate([e, e[rows] * e[columns] - covariance[rows, columns]])

        def step(block: Transitions) -> tuple[PyTree, Array]:
            state = (block.start - center) / spread
            instruments = block.masked(
                jnp.concatenate([state[:1] ** 0, *(state**k for k in range(1, self.degree + 1))])
            )
            innovation, slopes = at(block)
            error, slope = jax.vmap(lambda d: jax.jvp(errors, innovation, d), out_axes=(None, 0))(slopes)
            conditions = (error[:, None] * instruments[None]).reshape(len(self.weight), -1)
            jacobian = jnp.einsum("pen,in->eip", slope, instruments, precision="highest").reshape(-1, vector.size)
            root, log_det = whitening(innovation[1])
            z = apply(root, innovation[0])
            log_density = -(jnp.sum(z**2, 0) + log_det + dim * jnp.log(2 * jnp.pi)) / 2
            return (conditions.sum(1), jacobian, gram(conditions), block.total(log_density)), z

        (total, jacobian, variance, log_likelihood), z = stream(step, data, law.block(dim, vector.size))
        jacobian = matmul(self.weight, jacobian)
        influence = matmul(self.weight.T, jacobian)
        score_variance = matmul(influence.T, matmul(variance, influence))
        quadratic = gauss_newton(matmul(self.weight, total), jacobian)
        return Assessment(*quadratic, score_variance, log_likelihood, z, linalg.pseudo_inverse(variance).root)
