"""Small array work is written once, and runs in NumPy where values are known, so that it compiles nothing."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, PyTree

from . import loops
from .tracing import inlining, tracers
from .tracing.tracers import either

AnyArray = Array | np.ndarray
Flag = Bool[AnyArray, ""] | np.bool_
Scalar = Float[AnyArray, ""] | float

_SHORT_ROW = 3  # as in the noise of a model that a grid can hold


def real_dtype() -> np.dtype:
    """float64 if JAX has it turned on, else float32."""
    return jax.dtypes.canonicalize_dtype(float)


def namespace(*arrays: PyTree) -> ModuleType:
    """NumPy for known values, and `jax.numpy` for traced ones. By custom the result is called `xp`."""
    return jnp if tracers.is_traced(arrays) else np


def fetched[Tree](tree: Tree) -> Tree:
    """`tree` in NumPy, unless it is traced."""
    return either(jax.device_get, lambda tree: tree)(tree)


def surely(flags: Bool[AnyArray, "*shape"] | np.bool_ | bool) -> Bool[np.ndarray, "*shape"]:
    """Where `flags` are known to hold. A traced flag is not, so `if surely(mistake): raise` is safe under `jit`."""
    return np.zeros(np.shape(flags), bool) if tracers.is_traced(flags) else np.asarray(flags)


def when[Tree](wanted: Flag | bool, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
    """`compute()` if it is `wanted`. A `vmap` runs it only if some member wants it."""

    def branch(wanted: Array) -> Tree:
        found = jax.lax.cond(tracers.in_any_member(wanted), compute, lambda: otherwise)
        return jax.tree.map(lambda new, old: jnp.where(wanted, new, old), found, otherwise)

    return either(lambda wanted: compute() if wanted else otherwise, branch)(wanted)


def on_host[Tree](function: Callable[..., Tree], *static: int) -> Callable[..., Tree]:
    """`function` on NumPy copies of known arguments, and under `jit` if any is traced.

    `static` are the positions of the arguments that are not arrays.
    """

    def in_numpy(*args: PyTree) -> Tree:
        with np.errstate(all="ignore"):
            return function(*(arg if i in static else jax.tree.map(np.asarray, arg) for i, arg in enumerate(args)))

    return functools.wraps(function)(either(in_numpy, inlining.jit(function, static_argnums=static)))


def each[Tree](function: Callable[..., Tree], items: PyTree) -> Tree:
    """`loops.map`, or a Python loop if the items are known."""

    def loop(items: PyTree) -> Tree:
        results = [function(take(items, i)) for i in range(len(jax.tree.leaves(items)[0]))]
        return jax.tree.map(lambda *parts: namespace(parts).stack(parts), *results)

    return either(loop, functools.partial(loops.map, function))(items)


def repeat[Tree](is_wanted: Callable[[Tree], Flag], step: Callable[[Tree], Tree], state: Tree) -> Tree:
    """`loops.while_loop`; but for as long as the state is known a Python loop, whose parts are compiled alone."""
    state = fetched(state)
    while surely(wanted := is_wanted(state)):
        state = fetched(step(state))
    return either(lambda _: state, lambda _: loops.while_loop(is_wanted, step, state))(wanted)


running_maximum: Callable[[AnyArray], AnyArray] = either(np.maximum.accumulate, jax.lax.cummax)


def take[Tree](tree: Tree, rows: int | slice | Int[AnyArray, "..."]) -> Tree:
    """These rows of every array in `tree`."""
    return jax.tree.map(lambda array: array[rows], tree)


def beside(array: AnyArray, smaller: AnyArray) -> Any:
    """`smaller` with leading axes of length 1, so that it has as many as `array` and broadcasts against it."""
    return smaller.reshape((1,) * (array.ndim - smaller.ndim) + smaller.shape)


def matmul(a: AnyArray, b: AnyArray) -> Any:
    """The matrix product at full precision. By default an NVIDIA card rounds float32 factors to 10 bits.

    In float64 the default is full already, and on a CPU it multiplies a vector several times faster.
    """
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a @ b
    return jnp.matmul(a, b, precision=None if jnp.result_type(a) == np.float64 else "highest")


def row_sums(array: Float[Array, "*rows length"]) -> Float[Array, "*rows"]:
    """The sums over the last axis. On a CPU, XLA's reduction of a few numbers is many times slower than adding them."""
    return (
        functools.reduce(jnp.add, jnp.unstack(array, axis=-1)) if 0 < array.shape[-1] <= _SHORT_ROW else array.sum(-1)
    )


def is_single(ok: Bool[AnyArray, "..."]) -> bool:
    """Whether the result with this `ok` can be printed in full: it is neither traced nor a batch from `vmap`."""
    return eqx.is_array(ok) and ok.shape == () and not tracers.is_traced(ok)
