"""The parts of E[exp(−∫ r ds) f(X_t) | X_t0 = x] besides the model, checked once for solving and sampling alike."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree
from numpy.typing import ArrayLike

from ..arguments import as_real
from ..arrays import AnyArray, real_dtype
from ..tracing import tracers
from ..tracing.program import Program, trace
from ..tracing.tracers import either
from .dynamics import State
from .sde import Field

Observable = Callable[[Array], Any]  # It may return a number, an array or a list.
Discount = ArrayLike | Field | None


def trace_observable(f: Observable, dim: int) -> tuple[Program, tuple[int, ...]]:
    """`f` as a program that returns a flat vector of reals, and the shape that `f` itself returns."""
    if not callable(f):
        raise TypeError(f"`f` must be a function of the state, such as `lambda x: x[0] ** 2`, got {f!r:.80}.")
    shapes = []

    def flat(x: State) -> Float[Array, " outputs"]:
        value = f(x)
        array = None if value is None or isinstance(value, dict) else _stacked(value, x.dtype)
        if array is None or jnp.iscomplexobj(array) or not array.size:
            raise TypeError(f"`f` must return a real number or array, or a list of them, got {value!r:.80}.")
        shapes.append(array.shape)
        return array.ravel()

    return trace(flat, np.zeros(dim, real_dtype())), shapes[0]


def _stacked(value: ArrayLike, dtype: np.dtype) -> Array:
    """A list may mix indicators with real numbers. Complex numbers stay so, to be refused."""
    is_complex = any(map(jnp.iscomplexobj, jax.tree.leaves(value)))
    return jnp.asarray(value, complex if is_complex else dtype)


def discount_rate(discount: Discount) -> Field | None:
    """The rate r as a function of `(t, x, params)` that returns one number."""

    def rate(t: Float[Array, ""], x: State, params: PyTree) -> Float[Array, ""]:
        value = jnp.asarray(as_real(discount(t, x, params) if callable(discount) else discount, "discount"))
        if value.size != 1:
            raise ValueError(f"`discount` must be one number, or return one, got shape {value.shape}.")
        return value.reshape(())

    return None if discount is None else rate


def start_and_ends(
    t0: ArrayLike, t: ArrayLike, *, finite: bool
) -> tuple[Float[AnyArray, ""], Float[AnyArray, " *times"]]:
    """The starting time and the end times, `unrounded`. Unless they must be `finite`, an end may be infinite."""
    start, ends = unrounded(t0, "t0"), unrounded(t, "t", finite=finite)
    if ends.ndim > 1 or ends.size == 0 or start.ndim:
        raise ValueError(f"`t` must be a number or a 1-D array, and `t0` a number; got {ends.shape} and {start.shape}.")
    if tracers.is_traced(start, ends):
        return start, ends
    if np.any(ends == start.astype(ends.dtype)):  # A float32 `t` may repeat `t0`.
        start = start.astype(ends.dtype)
    if not np.all(ends >= start):
        raise ValueError(f"`t` must not be NaN or before `t0` = {start} (a negative time), got {ends}.")
    return start, ends


def unrounded(value: ArrayLike, name: str, *, finite: bool = True) -> Float[AnyArray, "..."]:
    """Times with every digit that was given, whatever the working precision.

    They are rounded only after the start has been subtracted, since float32 cuts a year like 2024 into whole hours.
    """

    def as_given(value: ArrayLike) -> AnyArray:
        with jax.enable_x64(True):
            times = as_real(value, name, finite=finite)
        is_single_precision = getattr(value, "dtype", None) == np.float32
        return times.astype(np.float32) if is_single_precision else times

    return either(as_given, lambda value: as_real(value, name))(value)
