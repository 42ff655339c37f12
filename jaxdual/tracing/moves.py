"""Operations that only move elements about, applied to `Polynomials`.

Such an operation is run on the serial numbers of its operands' elements, which shows where each one goes.
"""

import dataclasses
from collections.abc import Hashable, Sequence

import jax
import numpy as np
from jax.lax import GatherScatterMode

from ..arrays import AnyArray
from ..tracing.equations import Equation, Jaxpr, alone, is_real, run
from ..tracing.keys import key_of
from . import tracers
from .polynomials import NotPolynomial, Polynomials
from .values import Dense, Value, as_polynomials, evaluate

_RESHAPES = {"squeeze", "reshape", "broadcast_in_dim", "transpose", "rev", "tile", "pad"}
_CUTS_AND_JOINS = {"slice", "split", "unstack", "concatenate", "stack"}
_INDEXED = {"gather", "scatter", "scatter-add", "scatter-sub", "dynamic_slice", "dynamic_update_slice"}
MOVES = _RESHAPES | _CUTS_AND_JOINS | _INDEXED

_FILLED = -1.0  # in place of a serial number, where a gather reads past the end
# A model is read again on every call, so where its elements go is remembered, for this many arrays of this size.
_MOST_REMEMBERED, _LARGEST_REMEMBERED = 10_000, 1_000
_SOURCES: dict[Hashable, list[np.ndarray]] = {}


def move(jaxpr: Jaxpr, eqn: Equation, args: Sequence[Value]) -> list[Polynomials]:
    """The results of one of `MOVES`."""
    name = eqn.primitive.name
    if name == "scatter" and eqn.params["update_jaxpr"] is not None:
        raise NotPolynomial("a scatter that applies a function")
    numbered: list[AnyArray] = []
    parts, count = [], 0
    for atom, arg in zip(eqn.invars, args, strict=True):
        if is_real(atom):
            part = as_polynomials(arg)
            parts.append(dataclasses.replace(part, elements=part.elements + count))
            numbered.append(count + np.arange(part.size, dtype=atom.aval.dtype).reshape(atom.aval.shape))
            count += part.size
        elif isinstance(arg, Dense) and arg.fixed:
            numbered.append(arg.value)
        else:
            raise NotPolynomial("an index that is not constant")
    if count >= 1 / np.finfo(eqn.outvars[0].aval.dtype).eps:
        raise NotPolynomial("an array with more elements than its precision can count")
    if name in ("scatter-add", "scatter-sub"):
        updates = as_polynomials(args[2]).scatter(_targets(jaxpr, eqn, numbered), eqn.outvars[0].aval.shape)
        return [as_polynomials(args[0]) + (updates if name == "scatter-add" else -updates)]
    pool = Polynomials.total((count,), parts) if len(parts) > 1 else parts[0]
    if name == "gather":
        return [_gather(jaxpr, eqn, numbered, pool)]
    return [pool.gather(sources) for sources in _sources(jaxpr, eqn, numbered)]


def _gather(jaxpr: Jaxpr, eqn: Equation, numbered: list[AnyArray], pool: Polynomials) -> Polynomials:
    (sources,) = _sources(jaxpr, eqn.replace(params=eqn.params | {"fill_value": _FILLED}), numbered)
    filled, fill_value = sources == _FILLED, eqn.params["fill_value"]
    if not filled.any():
        return pool.gather(sources)
    if fill_value is None or not np.isfinite(fill_value):
        raise NotPolynomial("an index out of range")
    return pool.gather(sources) + Polynomials.constant(filled * fill_value, True)


def _targets(jaxpr: Jaxpr, eqn: Equation, numbered: list[AnyArray]) -> np.ndarray:
    """For each update of a scatter, the element that it goes to, or −1. The scatter's transpose fetches these."""
    if eqn.params["mode"] != GatherScatterMode.CLIP:  # A scatter then drops an index that its transpose would clamp.
        eqn = eqn.replace(params=eqn.params | {"mode": GatherScatterMode.FILL_OR_DROP})
    operand, indices, updates = numbered
    with tracers.eagerly():
        _, pull_back = jax.vjp(lambda updates: run(alone(jaxpr, eqn), operand, indices, updates), updates)
        return np.abs(np.asarray(pull_back([operand + 1])[0], int)) - 1


def _sources(jaxpr: Jaxpr, eqn: Equation, numbered: list[AnyArray]) -> list[np.ndarray]:
    """For each element of each result, the serial number that lands there."""
    find = lambda: [np.asarray(result, int) for result in evaluate(jaxpr, eqn, numbered)]
    if sum(array.size for array in numbered) > _LARGEST_REMEMBERED:
        return find()
    if len(_SOURCES) > _MOST_REMEMBERED:
        _SOURCES.clear()
    key = eqn.primitive, key_of([sorted(eqn.params.items()), numbered])
    return _SOURCES.get(key) or _SOURCES.setdefault(key, find())
