"""Arrays as callers write them, checked and brought to one form."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .errors import is_traced

AnyArray = Array | np.ndarray  # Known values are often kept in NumPy, where they compile nothing.

# A legacy key is a bare array, and only its shape tells which implementation made it.
_LEGACY_KEYS = {(2,): "threefry2x32", (4,): "rbg"}


def real_dtype() -> np.dtype:
    """float64 if JAX has it turned on, else float32."""
    return jax.dtypes.canonicalize_dtype(float)


def as_real(value: Any, name: str, *, finite: bool = True) -> Any:
    """`value` as an array of the working precision: NumPy if it is known, JAX if it is traced."""
    if is_traced(value):
        return jnp.asarray(value, real_dtype())
    try:
        if value is None or np.iscomplexobj(value):
            raise TypeError
        array = np.asarray(value, real_dtype())
    except (TypeError, ValueError):
        raise TypeError(f"`{name}` must be a real number or a rectangular array of them, got {value!r:.80}.") from None
    if finite and not np.isfinite(array).all():
        raise ValueError(f"`{name}` must be finite, but holds NaN or infinity.")
    return array


def as_points(x: Any, dim: int, name: str = "x") -> Any:
    """Points of shape `(..., dim)`. With `dim` 1 the last axis may be left out."""
    points = as_real(x, name)
    if dim == 1 and points.shape[-1:] != (1,):
        return points[..., None]
    if points.shape[-1:] != (dim,):
        raise ValueError(f"`{name}` must have shape (..., {dim}) for this model, got {points.shape}.")
    return points


def per_axis(value: Any, dim: int, name: str, *, finite: bool = True) -> Any:
    """A number, or one for each axis, as shape `(dim,)`."""
    array = as_real(value, name, finite=finite)
    if array.shape not in ((), (dim,)):
        raise ValueError(f"`{name}` must be a number or have shape ({dim},), got shape {array.shape}.")
    return array + np.zeros(dim, array.dtype)


def as_count(value: Any, name: str, least: int = 1) -> int:
    """A whole number that fixes a shape."""
    whole = isinstance(value, int | np.integer) or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not whole:
        raise TypeError(f"`{name}` must be a whole number, got {value!r:.80}.")
    if value < least:
        raise ValueError(f"`{name}` must be at least {least}, got {value}.")
    return int(value)


def as_key(key: Any) -> Array:
    """`key`, if it is one JAX random key of either style and of any implementation."""
    if isinstance(key, Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.shape == ():
        return key
    if getattr(key, "dtype", None) != np.uint32 or key.shape not in _LEGACY_KEYS:
        raise TypeError(f"`key` must be one random key, such as jax.random.key(0), got {key!r:.80}.")
    is_default = key.shape == jax.eval_shape(lambda: jax.random.PRNGKey(0)).shape
    return jax.random.wrap_key_data(key, impl=None if is_default else _LEGACY_KEYS[key.shape])


def non_negative(value: Any, name: str) -> Any:
    number = as_real(value, name)
    if number.shape != () or (not is_traced(number) and number < 0):
        raise ValueError(f"`{name}` must be one number that is not negative, got {value!r:.80}.")
    return number
