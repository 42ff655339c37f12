"""Derivatives in the starting point, such as an option's delta and gamma, are held to the tolerance like values.

They are those of the series. The solution's are compared with its checks' on the region, along a few directions.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Bool, Float

from ..errors import AccuracyError, float64_advice, is_traced
from .derivatives import known_values
from .host import when
from .region import unit_ball
from .tolerance import LEAST_DERIVATIVE, SAFETY, missed_by

if TYPE_CHECKING:
    from .results import Expansion

Points = Float[Array, "*points dim"]

_DIRECTIONS = 4  # in over 3 dimensions, where the axes are too many


def guarded(u: "Expansion", x: Points) -> Points:
    """`x`, but a derivative of `u` through it raises if it misses the tolerance, or is NaN if that is traced."""
    return x if u.is_exact else x + _zero(1)(u, x)


@functools.cache
def _zero(order: int) -> Callable[["Expansion", Points], Points]:
    """A function that is 0, and whose derivative in x is refused where that of `u` of this order is."""
    zero = jax.custom_jvp(lambda u, x: jnp.zeros_like(x))

    def rule(primals: tuple["Expansion", Points], tangents: tuple[Any, Any]) -> tuple[Points, Points]:
        (u, x), change = primals, tangents[1]
        if isinstance(change, SymbolicZero):
            return zero(u, x), jnp.zeros_like(x)
        passed = _passes(*known_values(primals), order)
        if not is_traced(passed) and not passed.all():
            raise AccuracyError(
                f"The derivative of order {order} in the starting point can't be vouched for, although the values "
                "can. Solve again with `plan=` from a call with a tighter `rtol`, on a region that holds the "
                f"point.{float64_advice()}"
            )
        slope = _zero(order + 1)(u, x) + jnp.where(passed, 0, jnp.nan).astype(x.dtype)[..., None]
        return zero(u, x), slope * change

    zero.defjvp(rule, symbolic_zeros=True)
    return zero


@functools.partial(jax.jit, static_argnums=2)
def _passes(u: "Expansion", x: Points, order: int) -> Bool[Array, " *points"]:
    """A point outside the region must pass by itself as well, against the larger of two tolerances as a value does."""
    bound, tolerance = _on_region(u, order)
    flat = x.reshape(-1, u.dim)
    inside = u.region.contains(flat)

    def passes_outside() -> Bool[Array, " points"]:
        sizes, gaps = _compared(u, flat, order)
        return (gaps.max(0) <= jnp.maximum(tolerance, u.rtol * sizes)).all(-1)

    passed = (bound <= tolerance).all() & (inside | when(~inside.all(), passes_outside, inside))
    return (passed | jnp.isinf(u.rtol) | ~u.ok).reshape(x.shape[:-1])  # Without `ok` the values are NaN already.


@functools.partial(jax.jit, static_argnums=1)
def misses(u: "Expansion", order: int) -> Float[Array, " checks"]:
    """By what factor each check misses the tolerance on the region, for the derivatives of this order."""
    return missed_by(*_on_region(u, order)).max(-1)


def _on_region(u: "Expansion", order: int) -> tuple[Float[Array, "checks outputs"], Float[Array, " outputs"]]:
    """The estimated error of the derivatives, and their tolerance."""
    x = u.probes()
    size = jnp.abs(u.compared(x)[0]).max(0)
    sizes, gaps = _compared(u, x, order)
    atol = jnp.maximum(u.tolerance - u.rtol * size, 0)
    return gaps.max(1), atol + u.rtol * jnp.maximum(sizes.max(0), LEAST_DERIVATIVE * size)


def _compared(
    u: "Expansion", x: Float[Array, "points dim"], order: int
) -> tuple[Float[Array, "points outputs"], Float[Array, "checks points outputs"]]:
    """The size of the derivatives, and each check's distance from them, over steps of the basis's own length."""
    length = jnp.maximum(u.series.frame.scale, u.region.radius)

    def along(direction: Float[Array, " dim"]) -> tuple[Array, Array]:
        function = lambda s: u.compared(x + s * length * direction)
        for _ in range(order):
            function = functools.partial(lambda f, s: jax.jvp(f, (s,), (jnp.ones_like(s),))[1], function)
        return function(jnp.zeros((), x.dtype))

    derivatives, differences = jax.lax.map(along, _directions(u.dim).astype(x.dtype))
    return jnp.abs(derivatives).max(0), SAFETY * jnp.abs(differences).max(0)


def _directions(dim: int) -> Float[np.ndarray, "directions dim"]:
    """The axes, and a diagonal for the mixed derivatives."""
    if dim > 3:
        directions = unit_ball(dim, 64)[1 : 1 + _DIRECTIONS]
        return directions / np.linalg.norm(directions, axis=1, keepdims=True)
    return np.unique(np.vstack([np.eye(dim), np.ones(dim) / np.sqrt(dim)]), axis=0)
