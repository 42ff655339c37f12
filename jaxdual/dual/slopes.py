"""Derivatives in the starting point, such as an option's delta and gamma, are held to the tolerance like values.

They are those of the series. The solution's are compared with its checks' on the region, along a few directions.
A series that just meets the tolerance in its values seldom does so in its slopes. Few callers need those, so a search
leaves a way to refine its result, which is taken when the first derivative is asked for.
"""

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Bool, Float, PyTree

from ..arrays import AnyArray, each, fetched, namespace, real_dtype, surely, when
from ..errors import AccuracyError, float64_advice
from ..model.region import Points, unit_ball
from ..tracing import compiling
from ..tracing.tracers import eagerly, known_values
from .tolerance import LEAST_DERIVATIVE, SAFETY, missed_by

if TYPE_CHECKING:
    from .expansion import Expansion

Starts = Float[AnyArray, "*points dim"]
AlongLine = Callable[[AnyArray], PyTree]  # a function of the distance along a line
Differentiate = Callable[[AlongLine, AnyArray], PyTree]

_DIRECTIONS = 4  # in over 3 dimensions, where the axes are too many
_STEP = 2e-4  # of a finite difference: finer than any order resolves, and coarse enough for two of them in float64


_REFINERS: dict[int, Callable[[], "Expansion"]] = {}  # by `id`, since a pytree can't carry a function through `jit`


def refinable(u: "Expansion", refine: Callable[[], "Expansion"]) -> "Expansion":
    """`u`, whose derivatives are to come from `refine()`."""
    is_double = real_dtype() == np.float64

    @functools.cache
    def refined() -> "Expansion":
        with eagerly(), jax.enable_x64(is_double):
            return jax.device_get(refine())

    _REFINERS[id(u)] = refined
    weakref.finalize(u, _REFINERS.pop, id(u))
    return u


def part_of(u: "Expansion", select: Callable[["Expansion"], "Expansion"]) -> "Expansion":
    """`select(u)`, which is refined by refining `u`."""
    refined = _REFINERS.get(id(u))
    return select(u) if refined is None else refinable(select(u), lambda: select(refined()))


def differentiable(u: "Expansion", values: Callable[["Expansion", Starts], PyTree], x: Starts) -> PyTree:
    """`values(u, x)`. A derivative in x raises if it misses the tolerance, or is NaN if that is traced."""
    if u.is_exact:
        return values(u, x)
    guarded = lambda u, x: values(u, x + _zero(1)(u, x))
    if (refined := _REFINERS.get(id(u))) is None:
        return guarded(u, x)
    function = jax.custom_jvp(functools.partial(values, u))

    @function.defjvp
    def rule(primals: tuple[Starts], tangents: tuple[Starts]) -> tuple[PyTree, PyTree]:
        return function(*primals), jax.jvp(functools.partial(guarded, refined()), primals, tangents)[1]

    return function(x)


@functools.cache
def _zero(order: int) -> Callable[["Expansion", Starts], Starts]:
    """A function that is 0, and whose derivative in x is refused where that of `u` of this order is."""
    zero = jax.custom_jvp(lambda u, x: jnp.zeros_like(x))

    def rule(primals: tuple["Expansion", Starts], tangents: tuple[PyTree, Array]) -> tuple[Array, Array]:
        (u, x), change = primals, tangents[1]
        if isinstance(change, SymbolicZero):
            return zero(u, x), jnp.zeros_like(x)
        passed = _passes(*known_values(primals), order)
        if surely(~fetched(passed)).any():
            raise AccuracyError(
                f"The derivative of order {order} in the starting point can't be vouched for, although the values "
                "can. Solve again on a region that holds the point: without `plan` and `order`, or with the `plan` of "
                f"a call with a tighter `rtol`.{float64_advice()}"
            )
        slope = _zero(order + 1)(u, x) + jnp.where(passed, 0, jnp.nan).astype(x.dtype)[..., None]
        return zero(u, x), slope * change

    zero.defjvp(rule, symbolic_zeros=True)
    return zero


@functools.partial(compiling.jit, static_argnums=2)
def _passes(u: "Expansion", x: Starts, order: int) -> Bool[Array, " *points"]:
    """A point outside the region must pass by itself as well, against the larger of two tolerances as a value does."""
    if order > u.series.basis.highest_derivative(u.layout):
        return jnp.broadcast_to(~u.ok, x.shape[:-1])
    bound, tolerance = _on_region(u, order, _by_jvp)
    flat = x.reshape(-1, u.dim)
    inside = u.region.contains(flat)

    def passes_outside() -> Bool[Array, " points"]:
        sizes, gaps = _compared(u, flat, order, _by_jvp)
        return (gaps.max(0) <= jnp.maximum(tolerance[None], u.rtol * sizes)).all(-1)

    passed = (bound <= tolerance[None]).all() & (inside | when(~inside.all(), passes_outside, inside))
    return (passed | jnp.isinf(u.rtol) | ~u.ok).reshape(x.shape[:-1])  # Without `ok` the values are NaN already.


def misses(u: "Expansion") -> Float[np.ndarray, " checks"]:
    """By what factor the derivatives of a known expansion miss the tolerance: in 1 dimension the second ones too."""
    u, orders = jax.device_get(u), (1, 2) if u.dim == 1 else (1,)
    if u.series.basis.highest_derivative(u.layout) < orders[-1]:
        return np.full(len(u.checks.coefficients), np.inf)
    with np.errstate(all="ignore"):
        on_region = (
            functools.partial(_on_region, differentiate=_by_difference) if u.series.basis.is_smooth else _exactly
        )
        return np.max([missed_by(*jax.device_get(on_region(u, order))) for order in orders], (0, 2))


@functools.partial(compiling.jit, static_argnums=1)
def _exactly(u: "Expansion", order: int) -> tuple[Float[Array, "checks outputs"], Float[Array, " outputs"]]:
    return _on_region(u, order, _by_jvp)


def _on_region(
    u: "Expansion", order: int, differentiate: Differentiate
) -> tuple[Float[Array, "checks outputs"], Float[Array, " outputs"]]:
    """The estimated error of the derivatives, and their tolerance."""
    xp, x = namespace(u), u.probes()
    size = abs(u.compared(x)[0]).max(0)
    sizes, gaps = _compared(u, x, order, differentiate)
    atol = xp.maximum(u.tolerance - u.rtol * size, 0)
    return gaps.max(1), atol + u.rtol * xp.maximum(sizes.max(0), LEAST_DERIVATIVE * size)


def _compared(
    u: "Expansion", x: Points, order: int, differentiate: Differentiate
) -> tuple[Float[Array, "points outputs"], Float[Array, "checks points outputs"]]:
    """The size of the derivatives, and each check's distance from them, over steps of the basis's own length."""
    length = namespace(u).maximum(u.series.frame.scale, u.region.radius)

    def along(direction: Float[Array, " dim"]) -> tuple[Array, Array]:
        function = lambda s: u.compared(x + (s * length * direction)[None])
        for _ in range(order):
            function = functools.partial(differentiate, function)
        return function(np.zeros((), x.dtype))

    derivatives, differences = each(along, namespace(u).asarray(_directions(u.dim), x.dtype))
    return abs(derivatives).max(0), SAFETY * abs(differences).max(0)


def _by_jvp(function: AlongLine, s: AnyArray) -> PyTree:
    return jax.jvp(function, (s,), (jnp.ones_like(s),))[1]


def _by_difference(function: AlongLine, s: AnyArray) -> PyTree:
    """For NumPy, where it compiles nothing."""
    return jax.tree.map(lambda ahead, behind: (ahead - behind) / (2 * _STEP), function(s + _STEP), function(s - _STEP))


def _directions(dim: int) -> Float[np.ndarray, "directions dim"]:
    """The axes, and a diagonal for the mixed derivatives."""
    if dim > 3:
        directions = unit_ball(dim, 64)[1 : 1 + _DIRECTIONS]
        return directions / np.linalg.norm(directions, axis=1, keepdims=True)
    return np.unique(np.vstack([np.eye(dim), np.ones(dim) / np.sqrt(dim)]), axis=0)
