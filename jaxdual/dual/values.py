"""What the interpreter holds in place of an array, and how it runs an operation that the state doesn't enter."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ..errors import is_traced
from ..program import Code
from ..tracing.equations import BODIES, Equation, Jaxpr, alone, is_key, run
from ..tracing.keys import key_of
from .polynomial import NotPolynomial, Polynomials


class Dense(NamedTuple):
    """An array that doesn't depend on the state. It is `fixed` if it doesn't depend on a parameter or time either."""

    value: Any
    fixed: bool


Value = Dense | Polynomials | NotPolynomial


def constant(value: Any, traced: bool = False) -> Dense:
    """A constant of a program. One that is or was `traced` counts as a parameter."""
    return Dense(value, False) if is_traced(value) else Dense(_fetched(value), not traced)


def as_polynomials(value: Value) -> Polynomials:
    """`value` term by term. Raises the reason if it has no such form."""
    if isinstance(value, NotPolynomial):
        raise value
    if isinstance(value, Polynomials):
        return value
    if is_key(value.value) or np.iscomplexobj(value.value):
        raise NotPolynomial("a value that is not a real number")
    return Polynomials.constant(*value)


def evaluate(jaxpr: Jaxpr, eqn: Equation, values: Sequence[Any]) -> list[Any]:
    """The results of one equation of `jaxpr`. They are known if `values` are, even inside `jit`."""
    lone = alone(jaxpr, eqn)
    if is_traced(values):
        return run(lone, *values)
    pairs = zip(values, lone.invars, strict=True)
    values = [value if is_key(value) else np.asarray(value, variable.aval.dtype) for value, variable in pairs]
    with jax.core.eval_context():
        if eqn.primitive.name in BODIES:
            return list(map(_fetched, _compiled(Code(lone, key_of(lone), None), *values)))
        return list(map(_fetched, jax.core.eval_jaxpr(lone, [], *values)))


@functools.partial(jax.jit, static_argnums=0)
def _compiled(code: Code, *values: Any) -> list[Any]:
    """Compiled once for each structure. Left to itself, JAX would compile the body of a loop anew for each trace."""
    return run(code.jaxpr, *values)


def _fetched(value: Any) -> Any:
    return value if is_key(value) else np.asarray(value)
