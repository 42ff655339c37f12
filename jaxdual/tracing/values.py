"""What the interpreter holds in place of an array, and how it runs an operation that the state doesn't enter."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from ..arrays import AnyArray
from ..tracing.equations import BODIES, Equation, Jaxpr, alone, is_key, run
from ..tracing.keys import key_of
from . import inlining, tracers
from .in_numpy.in_xla import fetched
from .in_numpy.routine import Account, Routine, Unsuited
from .polynomials import NotPolynomial, Polynomials
from .program import Code
from .tracers import either

_MOST_WORK = 0.01  # in NumPy, for one equation. A long loop in a model is better compiled.


class Dense(NamedTuple):
    """An array that doesn't depend on the state. It is `fixed` if it doesn't depend on a parameter or time either."""

    value: AnyArray
    fixed: bool


Value = Dense | Polynomials | NotPolynomial


def constant(value: AnyArray, traced: bool = False) -> Dense:
    """A constant of a program. One that is or was `traced` counts as a parameter."""
    return Dense(value, False) if tracers.is_traced(value) else Dense(fetched(value), not traced)


def as_polynomials(value: Value) -> Polynomials:
    """`value` term by term. Raises the reason if it has no such form."""
    if isinstance(value, NotPolynomial):
        raise value
    if isinstance(value, Polynomials):
        return value
    if is_key(value.value) or np.iscomplexobj(value.value):
        raise NotPolynomial("a value that is not a real number")
    return Polynomials.constant(*value)


def evaluate(jaxpr: Jaxpr, eqn: Equation, values: Sequence[AnyArray]) -> list[AnyArray]:
    """The results of one equation of `jaxpr`. They are known if `values` are, even inside `jit`."""
    return either(_run_now, run)(alone(jaxpr, eqn), *values)


def _run_now(lone: Jaxpr, *values: AnyArray) -> list[Any]:
    (eqn,) = lone.eqns
    pairs = zip(values, lone.invars, strict=True)
    arrays = [value if is_key(value) else np.asarray(value, variable.aval.dtype) for value, variable in pairs]
    with contextlib.suppress(Unsuited), np.errstate(all="ignore"):
        return list(map(fetched, Routine(lone).given(Account(_MOST_WORK))(*arrays)))
    with tracers.eagerly():
        if eqn.primitive.name in BODIES:
            return list(map(fetched, _compiled(Code(lone, key_of(lone), jax.tree.structure(None)), *arrays)))
        return list(map(fetched, jax.core.eval_jaxpr(lone, [], *arrays)))


@functools.partial(inlining.jit, static_argnums=0)
def _compiled(code: Code, *values: Array) -> list[Array]:
    """Compiled once for each structure. Left to itself, JAX would compile the body of a loop anew for each trace."""
    return run(code.jaxpr, *values)
