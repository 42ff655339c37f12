"""exp(tG) v for the generator G of a Markov chain, by Jensen's uniformisation.

If no state is left faster than at the rate Λ, then P = I + G/Λ is a transition matrix, and exp(tG) is the average of Pᵏ
over a Poisson number k with the mean Λt. No term is negative, so a tiny chance keeps its relative accuracy.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .. import loops
from ..arrays import AnyArray, Scalar
from .implicit import Evolved

Map = Callable[[Array], Array]

# The terms that are kept reach so many deviations below the mean and above it, and a few further. The chance of more
# jumps is then below 1e-30.
_BELOW, _ABOVE, _FURTHER = 8, 12, 40
_FIRST_WEIGHT = 1e-10  # The weights rise from here, and are normalised in the end. None overflows in float32.


def terms_for(mean: Scalar) -> Scalar:
    """How many powers of P a Poisson number with this mean needs."""
    return mean + _ABOVE * mean**0.5 + _FURTHER


def uniformised(product: Map, v: Array, spans: Float[AnyArray, " times"], fastest: Array, read: Map) -> Evolved:
    """`read(exp(tG) v)` at these times, where `product` applies G and `fastest` is Λ."""
    rising = jnp.argsort(spans)

    def onward(v: Array, span: Array) -> tuple[Array, Evolved]:
        mean = fastest * span
        fixed = jax.lax.stop_gradient(mean)
        first = jnp.floor(jnp.maximum(fixed - _BELOW * fixed**0.5, 0)).astype(np.int32)
        last = jnp.where(fixed > 0, terms_for(fixed), 3).astype(np.int32)
        moved = lambda v: v + product(v) / fastest

        def add(k: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            power, total, weight, weights = state
            return moved(power), total + weight * power, weight * mean / (k + 1).astype(v.dtype), weights + weight

        power = loops.fori_loop(np.int32(0), first, lambda _, v: moved(v), v)
        state = power, jnp.zeros_like(v), jnp.asarray(_FIRST_WEIGHT, v.dtype), jnp.zeros((), v.dtype)
        _, total, _, weights = loops.fori_loop(first, last, add, state)
        v = total / weights
        return v, Evolved(read(v), read(product(v)))

    found = loops.scan(onward, v, jnp.diff(jnp.asarray(spans)[rising], prepend=0))[1]
    return jax.tree.map(lambda part: part[jnp.argsort(rising)], found)
