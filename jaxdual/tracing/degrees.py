"""Whether a model is linear in its state, or is 0, read from its operations."""

import math

import numpy as np
from jaxtyping import PyTree

from ..arrays import real_dtype
from .interpreter import Interpreter
from .polynomials import NotPolynomial, Polynomials
from .program import Program, numbers
from .tracers import eagerly, with_stand_ins
from .values import Dense, Value, as_polynomials


def degree_in_state(program: Program, dim: int, params: PyTree) -> float:
    """The degree in x of a function of `(t, x, params)`, whatever the other two are. It is inf for no polynomial."""
    value, interpreter = _read(program, dim, params)
    if isinstance(value, Dense):
        return 0
    is_plain = not (interpreter.branch or interpreter.rooted or interpreter.rough)
    return value.degree if isinstance(value, Polynomials) and is_plain else math.inf


def is_zero(program: Program, dim: int, params: PyTree) -> bool:
    """Whether a function of `(t, x, params)` is 0 whatever all three are."""
    value, interpreter = _read(program, dim, params)
    return not (isinstance(value, NotPolynomial) or interpreter.branch or as_polynomials(value).monomials)


def _read(program: Program, dim: int, params: PyTree) -> tuple[Value, Interpreter]:
    program, inputs = with_stand_ins((program, numbers(params)), 1)
    time, interpreter = Dense(np.ones((), real_dtype()), False), Interpreter(dim)
    with eagerly():
        (value,) = interpreter.run(program, time, Polynomials.variables((dim,)), *(Dense(p, False) for p in inputs))
    return value, interpreter
