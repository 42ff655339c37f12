"""Whether values are known, or are the *tracers* that stand in for them under `jit`, `vmap` and derivatives."""

import contextlib
import enum
from collections.abc import Callable

import jax
import jax.extend.core as core
import jax.numpy as jnp
import numpy as np
from equinox.internal import unvmap_any
from jax import Array
from jaxtyping import Bool, PyTree


def is_traced(*trees: PyTree) -> bool:
    """Whether any leaf is a tracer."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_eager() -> bool:
    """Whether no transformation of JAX is at work around the caller."""
    state = core.get_opaque_trace_state()
    with eagerly():
        return state == core.get_opaque_trace_state()


def eagerly() -> contextlib.AbstractContextManager[None]:
    """A context in which operations on known values are carried out, even inside `jit`."""
    return jax.core.eval_context()


class Mode(enum.Enum):
    """What a call knows of its arguments."""

    PLAIN = enum.auto()
    DIFFERENTIATED = enum.auto()  # Under an eager `grad` the values are known, and carry derivatives.
    TRACED = enum.auto()  # Under `jit` or `vmap` they are not known.


def mode_of(arguments: PyTree) -> Mode:
    """The mode of a call with these arguments."""
    # Inside `jit` even an operation on constants is only recorded, so one is tried.
    if is_traced(known_values(arguments)) or (not is_eager() and is_traced(jnp.add(False, False))):
        return Mode.TRACED
    return Mode.DIFFERENTIATED if is_traced(arguments) else Mode.PLAIN


def either[Result](known: Callable[..., Result], traced: Callable[..., Result]) -> Callable[..., Result]:
    """One function from two implementations: the first for known arguments, and the second if any is traced."""
    return lambda *args: (traced if is_traced(args) else known)(*args)


def known_values[Tree](tree: Tree) -> Tree:
    """`tree` without its derivatives. Under an eager `grad` that leaves plain values, on which a search can run."""

    def value_of(tracer: jax.core.Tracer) -> Array | np.ndarray:
        value = tracer.to_concrete_value()
        return jax.lax.stop_gradient(tracer) if value is None else jax.device_get(value)

    return map_tracers(value_of, tree)


def without_derivatives[Tree](tree: Tree) -> Tree:
    """`jax.lax.stop_gradient`, except that NumPy arrays stay as they are."""
    return map_tracers(jax.lax.stop_gradient, tree)


def with_stand_ins[Tree](tree: Tree, number: float) -> Tree:
    """`tree` with `number` in place of every traced value, for questions about structure alone."""
    return map_tracers(lambda tracer: np.full(tracer.shape, number).astype(tracer.dtype), tree)


def map_tracers[Tree](function: Callable[..., object], tree: Tree) -> Tree:
    """`jax.tree.map` over the traced leaves alone."""
    return jax.tree.map(lambda leaf: function(leaf) if isinstance(leaf, jax.core.Tracer) else leaf, tree)


def in_any_member(flag: Bool[Array | np.ndarray, ""] | np.bool_) -> Bool[Array, ""]:
    """Whether `flag` holds in some member of an enclosing `vmap`. A `cond` on the result remains a true branch."""
    return unvmap_any(flag)
