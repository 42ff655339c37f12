"""Small array work is written once, and runs in NumPy where values are known, so that it compiles nothing."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from equinox.internal import unvmap_any

from .. import linalg
from ..errors import is_traced


def namespace(*arrays: Any) -> Any:
    """NumPy for known values, and `jax.numpy` for traced ones."""
    return jnp if is_traced(arrays) else np


def fetched(tree: Any) -> Any:
    """`tree` in NumPy, unless it is traced."""
    return tree if is_traced(tree) else jax.device_get(tree)


def when(wanted: Any, compute: Callable[[], Any], otherwise: Any) -> Any:
    """`compute()` if it is `wanted`. A `vmap` runs it only if some member wants it."""
    if not is_traced(wanted):
        return compute() if wanted else otherwise
    found = jax.lax.cond(unvmap_any(wanted), compute, lambda: otherwise)
    return jax.tree.map(lambda new, old: jnp.where(wanted, new, old), found, otherwise)


def on_host(function: Callable[..., Any], *static: int) -> Callable[..., Any]:
    """`function` on NumPy copies of known arguments, and under `jit` if any is traced."""
    jitted = jax.jit(function, static_argnums=static)

    @functools.wraps(function)
    def run(*args: Any) -> Any:
        if is_traced(args):
            return jitted(*args)
        with np.errstate(all="ignore"):
            return function(*(a if i in static else jax.tree.map(np.asarray, a) for i, a in enumerate(args)))

    return run


def each(function: Callable[[Any], Any], items: Any) -> Any:
    """`jax.lax.map`, or a Python loop if nothing is traced."""
    if is_traced(items):
        return jax.lax.map(function, items)
    count = len(jax.tree.leaves(items)[0])
    results = [function(jax.tree.map(lambda a, i=i: a[i], items)) for i in range(count)]
    return jax.tree.map(lambda *parts: namespace(parts).stack(parts), *results)


def matmul(a: Any, b: Any) -> Any:
    """At full precision, which an accelerator doesn't use by default."""
    return jnp.matmul(a, b, precision="highest") if is_traced(a, b) else a @ b


def solved(matrices: Any, sides: Any) -> Any:
    """`numpy.linalg.solve`, for stacks of matrices and of matrices of right-hand sides."""
    if not is_traced(matrices, sides):
        return np.linalg.solve(matrices, sides)
    return jnp.vectorize(linalg.solve, signature="(n,n),(n,k)->(n,k)")(matrices, sides)
