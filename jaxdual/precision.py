"""Eager calls compute in float64 even where JAX is left in float32, which is its default.

The switch is local to the call and to the thread. Under `jit`, `vmap` or a derivative the precision belongs to the
caller's transformation, so there a verb works in float32 and counts its rounding as error.
"""

import contextvars
import functools
from collections.abc import Callable

import jax
import numpy as np

from .arrays import real_dtype
from .tracing.tracers import is_eager

_PROMOTED = contextvars.ContextVar("promoted", default=False)


def is_promoted() -> bool:
    """Whether float64 is on only because of `in_float64`, so that the caller expects float32."""
    return _PROMOTED.get()


def in_float64[**Arguments, Result](verb: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`verb`, with float64 on for the length of an eager call.

    A model that holds itself to float32, as a `lax.scan` with a float32 carry does, raises a `TypeError` when it is
    traced in float64. It is then run in float32, where a caller's mistake raises the same error again.
    """

    @functools.wraps(verb)
    def run(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
        if real_dtype() == np.float64 or not is_eager():
            return verb(*args, **options)
        token = _PROMOTED.set(True)
        try:
            with jax.enable_x64(True):
                return verb(*args, **options)
        except TypeError:
            pass
        finally:
            _PROMOTED.reset(token)
        return verb(*args, **options)

    return run


def for_caller[Tree](tree: Tree) -> Tree:
    """Values that a verb returns, rounded to float32 if that is the caller's precision."""
    if not is_promoted():
        return tree

    def rounded(leaf: object) -> object:
        is_double = getattr(leaf, "dtype", None) == np.float64
        return jax.device_put(np.asarray(leaf, np.float32)) if is_double else leaf

    return jax.tree.map(rounded, tree)


def kept_exact[Tree](tree: Tree) -> Tree:
    """A result that is computed with later. Its arrays stay float64 in NumPy, where JAX can't round them unseen."""
    return jax.device_get(tree) if is_promoted() else tree
