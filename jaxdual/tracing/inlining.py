"""Traces the library's programs in about three quarters of the usual time.

Nearly every function of `jax.numpy`, down to `a + b`, is under a `jit` of its own. Inside a program that gains nothing,
and each one is traced by itself, and again for every `vmap` and derivative around it. With `jax.disable_jit` they are
written *inline* instead. But that would also unroll loops and open up other programs, so those are `kept_whole`.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax

_IS_INLINING = contextvars.ContextVar("inlining", default=False)


def jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit`, with the function traced inline."""
    return kept_whole(jax.jit(_inline(function), **options))


def filter_jit[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`equinox.filter_jit`, with the function traced inline."""
    return kept_whole(eqx.filter_jit(_inline(function)))


def kept_whole[**Arguments, Result](function: Callable[Arguments, Result], *bodies: int) -> Callable[Arguments, Result]:
    """`function` as it is outside any program. The functions at the positions `bodies` are traced inline again.

    Whatever may hold a `jax.lax.scan` must be called through this: loops, a user's code, and other libraries' solvers.
    """

    @functools.wraps(function, updated=())
    def call(*args: Any, **options: Any) -> Result:
        if not _IS_INLINING.get():
            return function(*args, **options)
        arguments: list[Any] = [_inline(arg) if i in bodies else arg for i, arg in enumerate(args)]
        with _inlining(False):
            return function(*arguments, **options)

    return call


def _inline(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def call(*args: Any, **options: Any) -> Any:
        with _inlining(True):
            return function(*args, **options)

    return call


@contextlib.contextmanager
def _inlining(is_on: bool) -> Iterator[None]:
    token = _IS_INLINING.set(is_on)
    try:
        with jax.disable_jit(is_on):
            yield
    finally:
        _IS_INLINING.reset(token)
