"""Arrays as callers write them, checked and brought to one form."""

from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PRNGKeyArray, PyTree
from numpy.typing import ArrayLike

from .arrays import AnyArray, real_dtype, surely
from .tracing import tracers
from .tracing.tracers import either

# A legacy key is a bare array, and only its shape tells which implementation made it.
_LEGACY_KEYS = {(2,): "threefry2x32", (4,): "rbg"}


def as_real(value: object, name: str, *, finite: bool = True) -> Float[AnyArray, "..."]:
    """`value` as an array of the working precision: NumPy if it is known, JAX if it is traced."""

    def checked(value: object) -> AnyArray:
        try:
            if value is None or np.iscomplexobj(value):  # type: ignore[arg-type]
                raise TypeError
            array = np.asarray(value, real_dtype())
        except TypeError, ValueError:
            message = f"`{name}` must be a real number or a rectangular array of them, got {value!r:.80}."
            raise TypeError(message) from None
        if finite and not np.isfinite(array).all():
            raise ValueError(f"`{name}` must be finite, but holds NaN or infinity.")
        return array

    return either(checked, lambda value: jnp.asarray(value, real_dtype()))(value)


def require_known(value: PyTree, error: Exception) -> None:
    """Raise `error` for a traced value where only a fixed one makes sense."""
    if tracers.is_traced(value):
        raise error


def as_points(x: ArrayLike, dim: int, name: str = "x") -> Float[AnyArray, "*points dim"]:
    """Points of shape `(..., dim)`. With `dim` 1 the last axis may be left out."""
    points = as_real(x, name)
    if dim == 1 and points.shape[-1:] != (1,):
        return points[..., None]
    if points.shape[-1:] != (dim,):
        raise ValueError(f"`{name}` must have shape (..., {dim}) for this model, got {points.shape}.")
    return points


def per_axis(value: ArrayLike, dim: int, name: str, *, finite: bool = True) -> Float[AnyArray, " dim"]:
    """A number, or one for each axis, as shape `(dim,)`."""
    array = as_real(value, name, finite=finite)
    if array.shape not in ((), (dim,)):
        raise ValueError(f"`{name}` must be a number or have shape ({dim},), got shape {array.shape}.")
    return array + np.zeros(dim, array.dtype)


def as_count(value: object, name: str, least: int = 1) -> int:
    """A whole number that fixes a shape."""
    is_fraction = isinstance(value, float) and not value.is_integer()
    if not isinstance(value, int | np.integer | float) or isinstance(value, bool) or is_fraction:
        raise TypeError(f"`{name}` must be a whole number, got {value!r:.80}.")
    if value < least:
        raise ValueError(f"`{name}` must be at least {least}, got {value}.")
    return int(value)


def as_key(key: object) -> PRNGKeyArray:
    """`key`, if it is one JAX random key of either style and of any implementation."""
    if isinstance(key, Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.shape == ():
        return key
    if not isinstance(key, Array | np.ndarray) or key.dtype != np.uint32 or key.shape not in _LEGACY_KEYS:
        raise TypeError(f"`key` must be one random key, such as jax.random.key(0), got {key!r:.80}.")
    is_default = key.shape == jax.eval_shape(lambda: jax.random.PRNGKey(0)).shape
    return jax.random.wrap_key_data(jnp.asarray(key), impl=None if is_default else _LEGACY_KEYS[key.shape])


def non_negative(value: ArrayLike, name: str) -> Float[AnyArray, ""]:
    """One number, which is checked to be at least 0 if it is known."""
    number = as_real(value, name)
    if number.shape != () or surely(number < 0):
        raise ValueError(f"`{name}` must be one number that is not negative, got {value!r:.80}.")
    return number


def check_choice(value: object, name: str, choices: Collection[object]) -> None:
    """Refuse an option that is none of its `choices`."""
    if value not in tuple(choices):
        raise ValueError(f"`{name}` must be one of {tuple(choices)}, got {value!r:.80}.")
