"""How far paths spread from a point, to within a small factor: the scale of a problem that has no region to set one."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ..arrays import AnyArray, matmul, namespace
from ..tracing import compiling
from .dynamics import Dynamics, State

_SHARE = 0.2  # of the spread, within which the expectation changes little
_SHARE_WITHOUT_NOISE = 1e-3  # of the variable's size and its move
_LINKS = 3  # Noise is followed from one variable to the next so many times.


@compiling.jit
def small_distance(dynamics: Dynamics, times: Float[Array, " samples"], horizon: Array, start: State) -> State:
    """A share of the spread that the linearised model gains before it forgets its start, or before the end."""

    def at(t: Array) -> tuple[State, State]:
        drift = dynamics.at(t, start).drift
        sizes = jnp.abs(jnp.nan_to_num(dynamics.drift_jacobian(t, start, jnp.where(start == 0, 1, 0 * start))))
        span = jnp.minimum(horizon, 1 / fastest_rate(sizes))
        span = jnp.where(jnp.isfinite(span), span, 1)
        # On a face there may be no noise until the drift has led the path inside.
        direct = jnp.nanmax(dynamics.marginals(t, jnp.stack([start, start + span * drift / 2]))[1], 0)
        spread = jnp.sqrt(span * direct)
        for _ in range(_LINKS):
            spread = jnp.where(spread > 0, spread, span * matmul(sizes, spread) / 2)
        return spread, jnp.abs(start) + span * jnp.abs(drift)

    spread, size = (jnp.nan_to_num(found, posinf=0).max(0) for found in jax.vmap(at)(times))
    return jnp.where(spread > 0, _SHARE * spread, _SHARE_WITHOUT_NOISE * jnp.where(size > 0, size, 1))


def fastest_rate(jacobian: Float[AnyArray, "dim dim *points"]) -> Float[Array, " *points"]:
    """About the largest size of an eigenvalue. Only products round a loop enter, so the variables' units cancel."""
    xp = namespace(jacobian)
    return xp.sqrt(xp.abs(jacobian * jacobian.swapaxes(0, 1)).sum(1).max(0))
