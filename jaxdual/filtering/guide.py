"""Steers each particle onto its row, for observations that are exact, nearly so, or far from their prediction.

Let u hold the standard normals that drive a path and those of the observation's noise, and let c(u) be the row that
they give, less the one that was seen. Write u = u⊥ + Qᵀa, where the rows of Q span the directions in which c changes.
For a random u⊥, solve c = 0 for a. The density of the row is then the mean of φ(a) / |det ∂c/∂a|, whatever the scale of
the noise. This is the implicit sampling of Chorin and Tu.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import Float

from ..data.record import Row
from ..model.dynamics import State
from ..model.observations import LOG_ROOT_TWO_PI, Entries, Gaussian
from .gaussian import carried
from .small import inverse_root, log_determinant, product, root
from .space import StateSpace

_MOST_NEWTON_STEPS = 12
_SOLVED = 1e-3  # the size of a last step, in standard deviations
_LONGEST_STEP = 4.0  # of any after the first, since a long one can leave the region where the model is tame
_MOST_UNSOLVED = 0.01  # the share of the weight, beyond which the row has no evidence


def guided(
    space: StateSpace,
    row: Row,
    states: Float[Array, "paths dim"],
    normals: Float[Array, "steps sources paths"],
    noise: Float[Array, "width paths"],
) -> tuple[Float[Array, "paths dim"], Float[Array, " paths"]]:
    """Where the steered paths end, and their log weights."""
    assert isinstance(observation := space.observation, Gaussian)

    def one(start: State, normals: Array, noise: Entries) -> tuple[State, Array, Array]:
        drawn, unravel = ravel_pytree((normals, noise))

        def misfit(u: Array) -> tuple[Entries, State]:
            normals, noise = unravel(u)
            end = carried(space.sde, row.time - row.gap, row.gap, start[None], normals[..., None])[0]
            mean, scale = observation.moments(row.time, end, space.params)
            return jnp.where(row.seen, mean + scale * noise - row.y, noise), end

        slopes = jax.jacrev(misfit, has_aux=True)(jnp.zeros_like(drawn))[0]
        directions = product(inverse_root(root(product(slopes, slopes.T))), slopes)
        across = drawn - product(directions.T, product(directions, drawn))

        def newton(state: tuple[Array, ...]) -> tuple[Array, ...]:
            a, count = state[0], state[-1]
            at = lambda a: (lambda found: (found[0], found))(misfit(across + product(directions.T, a)))
            jacobian, (miss, end) = jax.jacfwd(at, has_aux=True)(a)
            factor = root(product(jacobian, jacobian.T))
            inverse = inverse_root(factor)
            step = -product(jacobian.T, product(inverse.T, product(inverse, miss)))
            length = jnp.where(jnp.all(jnp.diag(factor) > 0), jnp.sqrt(jnp.sum(step**2)), jnp.nan)
            a += step * jnp.where(count == 0, 1, jnp.minimum(1, _LONGEST_STEP / length))
            log_weight = -jnp.sum(jnp.where(row.seen, a**2 / 2 + LOG_ROOT_TWO_PI, 0)) - log_determinant(factor)
            return a, end, log_weight, length, count + 1

        first = (
            jnp.zeros_like(noise),
            start,
            jnp.zeros((), start.dtype),
            jnp.full((), jnp.inf, start.dtype),
            jnp.int32(0),
        )
        is_wanted = lambda state: (state[3] > _SOLVED) & (state[4] < _MOST_NEWTON_STEPS)
        return jax.lax.while_loop(is_wanted, newton, first)[1:4]

    ends, log_weights, lengths = jax.vmap(one, (0, 2, 1))(states, normals, noise)
    log_weights = jnp.where(jnp.isnan(log_weights + lengths), -jnp.inf, log_weights)
    unsolved = jnp.sum(jnp.where(lengths <= _SOLVED, 0, jax.nn.softmax(log_weights)))
    return ends, jnp.where(unsolved <= _MOST_UNSOLVED, log_weights, jnp.nan)
