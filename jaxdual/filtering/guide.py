"""Steers each particle onto its row, for observations that are exact, nearly so, or far from their prediction.

Let u hold the standard normals that drive a path and those of the observation's noise, and let c(u) be the row that
they give, less the one that was seen. Write u = u⊥ + Qᵀa, where the rows of Q span the directions in which c changes.
For a random u⊥, solve c = 0 for a. The density of the row is then the mean of φ(a) / |det ∂c/∂a|, whatever the scale of
the noise. This is the implicit sampling of Chorin and Tu.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import Float, Int

from .. import loops
from ..data.record import Row
from ..model.dynamics import State
from ..model.observations import LOG_ROOT_TWO_PI, Entries, Gaussian
from .gaussian import carried
from .small import inverse_root, log_determinant, product, root
from .space import StateSpace

_MOST_NEWTON_STEPS = 8
_SOLVED = 1e-3  # the size of a last step, in standard deviations
_LONGEST_STEP = 4.0  # of any after the first, since a long one can leave the region where the model is tame
_MOST_UNSOLVED = 0.2  # the share of the weight, beyond which the row has no evidence


class _Newton(NamedTuple):
    """One path's search for a. Until that is solved, the weight is that of the linearised model."""

    a: Entries
    end: State
    log_weight: Float[Array, ""]
    length: Float[Array, ""]  # of the last step
    steps: Int[Array, ""]


def guided(
    space: StateSpace,
    row: Row,
    states: Float[Array, "paths dim"],
    normals: Float[Array, "steps sources paths"],
    noise: Float[Array, "width paths"],
    is_check: bool,
) -> tuple[Float[Array, "paths dim"], Float[Array, " paths"]]:
    """Where the steered paths end, and their log weights.

    A path that is not steered home is dropped. A check keeps it, so that the two differ by what such paths may hold.
    """
    assert isinstance(observation := space.observation, Gaussian)

    def one(start: State, normals: Array, noise: Entries) -> _Newton:
        drawn, unravel = ravel_pytree((normals, noise))

        def misfit(u: Array) -> tuple[Entries, State]:
            normals, noise = unravel(u)
            end = carried(space.sde, row.time - row.gap, row.gap, start[None], normals[..., None])[0]
            mean, scale = observation.moments(row.time, end, space.params)
            return jnp.where(row.seen, mean + scale * noise - row.y, noise), end

        slopes = jax.jacrev(misfit, has_aux=True)(jnp.zeros_like(drawn))[0]
        directions = product(inverse_root(root(product(slopes, slopes.T))), slopes)
        across = drawn - product(directions.T, product(directions, drawn))

        def newton(state: _Newton) -> _Newton:
            at = lambda a: (lambda found: (found[0], found))(misfit(across + product(directions.T, a)))
            jacobian, (miss, end) = jax.jacfwd(at, has_aux=True)(state.a)
            factor = root(product(jacobian, jacobian.T))
            inverse = inverse_root(factor)
            step = -product(jacobian.T, product(inverse.T, product(inverse, miss)))
            length = jnp.where(jnp.all(jnp.diag(factor) > 0), jnp.sqrt(jnp.sum(step**2)), jnp.nan)
            a = state.a + step * jnp.where(state.steps == 0, 1, jnp.minimum(1, _LONGEST_STEP / length))
            log_weight = -jnp.sum(jnp.where(row.seen, a**2 / 2 + LOG_ROOT_TWO_PI, 0)) - log_determinant(factor)
            is_kept = (state.steps == 0) | (length <= _SOLVED)
            return _Newton(a, end, jnp.where(is_kept, log_weight, state.log_weight), length, state.steps + 1)

        infinity = jnp.full((), jnp.inf, start.dtype)
        first = _Newton(jnp.zeros_like(noise), start, -infinity, infinity, jnp.int32(0))
        is_wanted = lambda state: (state.length > _SOLVED) & (state.steps < _MOST_NEWTON_STEPS)
        return loops.while_loop(is_wanted, newton, first)

    found = jax.vmap(one, (0, 2, 1))(states, normals, noise)
    log_weights = jnp.where(jnp.isnan(found.log_weight + found.length), -jnp.inf, found.log_weight)
    is_solved = found.length <= _SOLVED
    unsolved = jnp.sum(jnp.where(is_solved, 0, jax.nn.softmax(log_weights)))
    log_weights = jnp.where(is_solved | is_check, log_weights, -jnp.inf)
    return found.end, jnp.where(unsolved <= _MOST_UNSOLVED, log_weights, jnp.nan)
