"""Roots, fractional powers and logarithms of the state, which are not defined everywhere."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, PyTree

from .equations import Equation, Jaxpr
from .keys import HIGHEST_ORDER, key_of
from .program import Code, Program
from .rewriting import substituted
from .switches import Rules, recorded

_OPERANDS: Rules = dict.fromkeys(("sqrt", "rsqrt", "log", "log2"), lambda eqn, value: value)
_OPERANDS = {**_OPERANDS, "log1p": lambda eqn, value: 1 + value, "pow": lambda eqn, base, _: base}
_NEVER_NEGATIVE = {"abs", "max", "exp"}  # Whoever writes `sqrt(maximum(x, 0))` has said what lies beyond 0.


def may_be_undefined(model: Program) -> bool:
    """Whether a function of `(t, x, params)` has a root or a logarithm of the state that no clamp protects."""
    jaxpr = model.code.jaxpr
    protected = {id(eqn.outvars[0]) for eqn in jaxpr.eqns if eqn.primitive.name in _NEVER_NEGATIVE}
    roots = _of_state(jaxpr, len(model.constants))
    return any(eqn.primitive.name in _OPERANDS and id(eqn.invars[0]) not in protected for eqn in roots)


def is_undefined(model: Program, *args: PyTree) -> Bool[Array, ""]:
    """Whether the function is NaN at these arguments, and a root or a logarithm of a negative number is why."""
    return jnp.isnan(model(*args)).any() & (recorded(_OPERANDS, model, *args) < 0).any()


def with_clamped_roots(model: Program) -> Program:
    """A function of `(t, x, params)` in which a root of the state is 0 where it would be NaN.

    There, and at 0 itself, the root's derivative is 0 as well. The logarithm of 0 is finite, so that x log x is 0.
    """
    return Program(model.constants, _clamped(model.code, len(model.constants)), model.traced)


@functools.lru_cache(64)
def _clamped(code: Code, constants: int) -> Code:
    jaxpr = code.jaxpr
    roots = [eqn for eqn in _of_state(jaxpr, constants) if eqn.primitive.name in _CLAMPS]
    if not roots:
        return code
    jaxpr = substituted(jaxpr, {id(eqn): _CLAMPS[eqn.primitive.name] for eqn in roots})
    return Code(jaxpr, key_of(jaxpr, HIGHEST_ORDER), code.outputs)


def _of_state(jaxpr: Jaxpr, constants: int) -> Iterator[Equation]:
    """The equations whose first operand depends on the state, which follows the constants and the time."""
    dependent = {id(jaxpr.invars[constants + 1])}
    for eqn in jaxpr.eqns:
        if eqn.invars and id(eqn.invars[0]) in dependent:
            yield eqn
        if not dependent.isdisjoint(map(id, eqn.invars)):
            dependent.update(map(id, eqn.outvars))


def _root(value: Array) -> Array:
    return jnp.where(value <= 0, 0, jnp.sqrt(jnp.where(value <= 0, 1, value)))


def _power(base: Array, exponent: Array) -> Array:
    base, fixed = jnp.broadcast_arrays(base, jax.lax.stop_gradient(exponent))
    is_clamped = (base <= 0) & (fixed > 0) & (jnp.round(fixed) != fixed)
    return jnp.where(is_clamped, 0, jax.lax.pow(jnp.where(is_clamped, 1, base), exponent))


def _logarithm(value: Array) -> Array:
    return jnp.log(jnp.where(value == 0, jnp.finfo(value.dtype).tiny, value))


_CLAMPS: dict[str, Callable[..., Array]] = {"sqrt": _root, "pow": _power, "log": _logarithm}
