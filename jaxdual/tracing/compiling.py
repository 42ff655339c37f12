"""When a program is compiled.

XLA takes about a second to compile a program that then runs in a millisecond, and that NumPy can run in twenty. So in
the first call of a verb that needs a program, it is traced as usual and then run in NumPy. It is compiled when a later
call needs it again, or as soon as NumPy has spent a fair share of what compiling would cost. The two
ways differ by rounding alone.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from . import inlining
from .in_numpy.routine import Account, Routine, Unsuited
from .tracers import Mode, is_traced, mode_of

# The work of compiling a program, and of each operation in it. The unit is that of `jaxdual.budget`.
_PROGRAM, _OPERATION = 0.3, 1e-3
_SHARE = 0.5  # of that work. Once NumPy has done so much, it is given up, and so that much can be wasted.

_MET: set[int] = set()  # the signatures of all programs that have been called
_ACCOUNTS = contextvars.ContextVar[dict[int, Account] | None]("accounts", default=None)  # of those new to this verb


def sparing_compilation[**Arguments, Result](verb: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`verb`, in which the programs of `jit` and `filter_jit` below run in NumPy if no earlier call has needed them."""

    @functools.wraps(verb)
    def run(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
        accounts = _ACCOUNTS.get()
        token = _ACCOUNTS.set({} if accounts is None else accounts)
        try:
            return verb(*args, **options)
        finally:
            _ACCOUNTS.reset(token)

    return run


def jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`inlining.jit`, which compiles only where that pays."""
    return _deferred(function, inlining.jit(function, **options))


def filter_jit[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`inlining.filter_jit`, which compiles only where that pays."""
    return _deferred(function, inlining.filter_jit(function))


def _deferred(function: Callable[..., PyTree], jitted: Callable[..., PyTree]) -> Callable[..., PyTree]:
    @functools.wraps(function)
    def call(*args: PyTree, **options: PyTree) -> PyTree:
        accounts, compiled = _ACCOUNTS.get(), functools.partial(jitted, *args, **options)
        if accounts is None:
            return compiled()
        leaves, structure = jax.tree.flatten((args, options))
        signature = hash((jitted, structure, *map(_form, leaves)))
        if (signature in _MET and signature not in accounts) or is_traced(leaves) or mode_of(()) is not Mode.PLAIN:
            return compiled()
        _MET.add(signature)
        try:
            return _in_numpy(compiled, accounts, signature)
        except Unsuited:
            accounts.pop(signature, None)
        return compiled()

    return call


def _form(leaf: object) -> object:
    """What tells one program from another. That needn't be exact, since it decides only how a program is run."""
    if isinstance(leaf, np.ndarray | jax.Array):
        return leaf.shape, leaf.dtype
    return leaf if isinstance(leaf, str) else type(leaf)


def _in_numpy(compiled: Callable[[], PyTree], accounts: dict[int, Account], signature: int) -> PyTree:
    """The jitted function is traced through JAX's own cache, so it is not traced again if it is compiled later."""
    jaxpr, arrays, rest = eqx.filter_make_jaxpr(lambda: compiled())()
    routine = Routine(jaxpr, opens_calls=False)
    account = accounts.setdefault(signature, Account(_SHARE * (_PROGRAM + _OPERATION * routine.length)))
    if routine.compiling > account.left:
        raise Unsuited
    with np.errstate(all="ignore"):
        outputs = routine.given(account)()
    return eqx.combine(jax.tree.unflatten(jax.tree.structure(arrays), jax.device_put(outputs, may_alias=False)), rest)
