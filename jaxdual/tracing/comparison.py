"""A second line of defence: what the interpreter makes of a function is compared with the function at a few points.

A misreading lies in the operations and their indices, and not in the values of coefficients. So each structure is
compared once, and arbitrary numbers stand in for the values that are traced.
"""

import math
from collections.abc import Hashable, Sequence

import jax.extend.core as core
import numpy as np
from jaxtyping import Float

from ..arrays import AnyArray
from ..tracing.equations import is_key, is_real
from . import tracers
from .equations import Atom
from .interpreter import Interpreter
from .polynomials import NotPolynomial, Polynomials
from .program import Program
from .tracers import with_stand_ins
from .values import Dense, Value, as_polynomials, constant, evaluate

Vector = Float[AnyArray, " dim"]

_POINTS = 3  # One point may fall where a misread term is small.
# A misreading is an error of the size of a term. These shares of the terms' sizes, by the number of bytes in a float,
# are far below that. They are above rounding even where a model casts to float32, or a GPU multiplies in TF32.
_TOLERANCES = {8: 1e-5, 4: 1e-2}
_ROUNDINGS = 100  # of the largest intermediate value, for terms that cancel
_MOST_REMEMBERED = 2_000
_VERDICTS: dict[Hashable, bool] = {}


def is_read_rightly(program: Program, args: Sequence[AnyArray | None], center: Vector, radius: Vector) -> bool:
    """Whether the interpreter's polynomials match `program` near `center`. `None` marks the state among the `args`."""
    key = program.code, program.traced, tuple(_pattern(constant(value)) for value in program.constants)
    if key not in _VERDICTS:
        if len(_VERDICTS) > _MOST_REMEMBERED:
            _VERDICTS.clear()
        center, radius = map(np.asarray, (with_stand_ins(center, 0), with_stand_ins(radius, 1)))
        with np.errstate(all="ignore"):
            _VERDICTS[key] = _compare(program.without_assertions(slice(None)), args, center, radius)
    return _VERDICTS[key]


def _pattern(constant: Dense) -> bytes | None:
    """What the course of a reading takes from a constant: an index, or the places of the zeros."""
    if not constant.fixed:
        return None
    array = np.asarray(constant.value)
    return (array != 0 if array.dtype.kind == "f" else array).tobytes()


def _compare(program: Program, args: Sequence[AnyArray | None], center: np.ndarray, radius: np.ndarray) -> bool:
    random, dim = np.random.default_rng(0), len(center)
    state = next(i for i, arg in enumerate(args) if arg is None)
    given = [
        *map(constant, program.constants, program.traced, strict=True),
        *(Dense(center if a is None else a, False) for a in args),
    ]
    if any(is_key(dense.value) and tracers.is_traced(dense.value) for dense in given):
        return True  # Nothing stands in for a key.
    inputs = [
        dense if dense.fixed else Dense(_stand_in(dense.value, variable, random), False)
        for dense, variable in zip(given, program.code.jaxpr.invars, strict=True)
    ]

    place, interpreter = len(program.constants) + state, Interpreter(dim)
    shifted = Polynomials.variables((dim,)) + Polynomials.constant(center, True)
    outputs = interpreter.call(program.code.jaxpr, [*inputs[:place], shifted, *inputs[place + 1 :]])
    for _ in range(_POINTS):
        point = _point_on_branches(interpreter, radius, random)
        values = [dense.value for dense in inputs]
        values[place] = center + point
        if not _agree_at(point, interpreter, outputs, *_run_and_measure(program, values)):
            return False
    return True


def _stand_in(value: AnyArray, variable: Atom, random: np.random.Generator) -> AnyArray:
    """A known value for an input that can vary. It has no zeros, which could hide a term."""
    shape, dtype = variable.aval.shape, variable.aval.dtype
    value = with_stand_ins(value, 0)
    if not is_real(variable):
        return constant(value).value
    return np.where(np.asarray(value) == 0, random.uniform(0.5, 1, shape), value).astype(dtype)


def _point_on_branches(
    interpreter: Interpreter, radius: Float[np.ndarray, " dim"], random: np.random.Generator
) -> Float[np.ndarray, " dim"]:
    """A random offset from the region's centre at which the branches that were followed hold, or NaN if none is."""
    lower, upper = np.full(len(radius), -np.inf), np.full(len(radius), np.inf)
    for axis, low, high in interpreter.intervals:
        lower[axis], upper[axis] = max(lower[axis], low), min(upper[axis], high)
    start = np.maximum(lower, np.minimum(-radius, upper - radius))
    end = np.minimum(upper, start + 2 * radius)
    return np.where(start < end, start + random.uniform(0.1, 0.9, len(radius)) * (end - start), np.nan)


def _run_and_measure(program: Program, values: Sequence[AnyArray]) -> tuple[list[np.ndarray], float]:
    """The outputs, and the rounding error of the largest intermediate value. No program is compiled for the whole."""
    jaxpr, rounding = program.code.jaxpr, 0.0
    known = dict(zip(jaxpr.invars, values, strict=True))
    read = lambda atom: atom.val if isinstance(atom, core.Literal) else known[atom]
    for eqn in jaxpr.eqns:
        known.update(zip(eqn.outvars, evaluate(jaxpr, eqn, list(map(read, eqn.invars))), strict=True))
        for result in (known[variable] for variable in filter(is_real, eqn.outvars)):
            largest = np.max(np.abs(result), initial=0, where=np.abs(result) < np.inf)
            rounding = max(rounding, float(largest) * float(np.finfo(np.result_type(result, np.float32)).eps))
    return [np.asarray(read(atom)) for atom in jaxpr.outvars], rounding


def _agree_at(
    point: Float[np.ndarray, " dim"],
    interpreter: Interpreter,
    outputs: Sequence[Value],
    expected: Sequence[np.ndarray],
    rounding: float,
) -> bool:
    """Where either side is NaN, as under the root of a negative number, nothing is compared."""
    variables = point
    for _, radicand in interpreter.radicands:
        variables = np.append(variables, np.sqrt(_value_and_size(radicand, variables)[0]))
    for output, wanted in zip(outputs, expected, strict=True):
        if not isinstance(output, NotPolynomial) and not np.isnan(point).any():
            found, size = _value_and_size(as_polynomials(output), variables)
            if np.any(np.abs(found - wanted.ravel()) > _TOLERANCES[wanted.itemsize] * size + _ROUNDINGS * rounding):
                return False
    return True


def _value_and_size(polynomials: Polynomials, variables: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each element, the sum of its terms and the sum of their absolute values."""
    powers = [math.prod(variables[v] ** power for v, power in monomial) for monomial in polynomials.monomials]
    terms = polynomials.values * np.array(powers)
    total = lambda terms: np.bincount(polynomials.elements, terms, polynomials.size)
    return total(terms), total(np.abs(terms))
