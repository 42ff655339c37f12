"""Mistakes in a user's function that JAX would let pass, or would report in its own terms."""

import contextlib
import os
import traceback
from collections.abc import Iterator

import jax
import jax.extend.core as core
import numpy as np

from ..arrays import AnyArray
from .equations import Atom, Equation, Jaxpr, callee, is_call, is_library_code, nested, source

# The first that fits is used, and a failed conversion to `bool` is a kind of `ConcretizationTypeError`.
_MENDS: dict[type[Exception], str] = {
    jax.errors.TracerArrayConversionError: "hands a traced value to NumPy or SciPy. Use `jax.numpy`, as in `jnp.sin`",
    jax.errors.TracerBoolConversionError: (
        "has Python test a traced value, as `if`, `and` and `max` do. Use `jnp.where`, `&` or `jnp.maximum`"
    ),
    jax.errors.TracerIntegerConversionError: "uses a traced value as a Python integer. Close over a whole number",
    jax.errors.NonConcreteBooleanIndexError: "indexes with a traced mask. Use `jnp.where`",
    jax.errors.ConcretizationTypeError: (
        "makes a Python number of a traced value, as `float` and `math.sin` do. Use `jax.numpy`, as in `jnp.sin`"
    ),
}


@contextlib.contextmanager
def explained(role: str) -> Iterator[None]:
    """Turn JAX's complaint about a function that it can't trace into a `TypeError` with the line and the mend."""
    try:
        yield
    except tuple(_MENDS) as error:
        mend = next(mend for kind, mend in _MENDS.items() if isinstance(error, kind))
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if not is_library_code(f.filename) and "-packages" + os.sep not in f.filename]
        place = "it"
        if frame := own[-1] if own else None:
            code = f" (`{frame.line}`)" if frame.line else ""
            place = f"`{frame.name}`, at line {frame.lineno} of {os.path.basename(frame.filename)}{code},"
        raise TypeError(f"{role} must be written in JAX, but {place} {mend}.") from error


def check_indices(jaxpr: Jaxpr, constants: list[AnyArray]) -> None:
    """Refuse a constant index past the end of an array, which JAX would clamp in silence."""
    known = dict(zip(map(id, jaxpr.invars), constants, strict=False))
    for part in _users_parts(jaxpr):
        makers = {id(eqn.outvars[0]): eqn for eqn in part.eqns if eqn.outvars}
        for atom, size in (pair for eqn in part.eqns for pair in _clamped_indices(eqn)):
            atom = _as_written(atom, makers)
            indices = atom.val if isinstance(atom, core.Literal) else known.get(id(atom))
            if indices is None or isinstance(indices, jax.core.Tracer):
                continue
            if outside := [index for index in np.asarray(indices).ravel().tolist() if not -size <= index < size]:
                raise ValueError(f"A function takes index {outside[0]} of {size} values: check it and `dim`.")


def _users_parts(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    """`jaxpr` and the branches and loop bodies within it, but not the functions of JAX or ours that it calls."""
    yield jaxpr
    for eqn in jaxpr.eqns:
        if not is_call(eqn) or not is_library_code(source(callee(eqn))):
            for inner in core.jaxprs_in_params(eqn.params):
                yield from _users_parts(inner)


def _clamped_indices(eqn: Equation) -> list[tuple[Atom, int]]:
    """The indices of `x[i]` or `x[array]`, each with the length of its axis. A `mode` for the excess is respected."""
    if eqn.primitive.name == "dynamic_slice":
        return list(zip(eqn.invars[1:], eqn.invars[0].aval.shape, strict=True))
    if eqn.primitive.name == "gather" and eqn.params["mode"] == jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        axes = eqn.params["dimension_numbers"].start_index_map
        return [(eqn.invars[1], eqn.invars[0].aval.shape[axes[0]])] if len(axes) == 1 else []
    return []


def _as_written(index: Atom, makers: dict[int, Equation]) -> Atom:
    """An index as it was before JAX cast it, reshaped it, and counted a negative one from the end."""
    while eqn := makers.get(id(index)):
        if eqn.primitive.name in ("convert_element_type", "broadcast_in_dim"):
            index = eqn.invars[0]
        elif eqn.primitive.name == "select_n" and _adds_to(makers.get(id(eqn.invars[-1])), eqn.invars[1]):
            index = eqn.invars[1]
        else:
            break
    return index


def _adds_to(eqn: Equation | None, atom: Atom) -> bool:
    if eqn is None or eqn.primitive.name != "add":
        return False
    return eqn.invars[0] is atom or (isinstance(atom, core.Literal) and isinstance(eqn.invars[0], core.Literal))


def check_same_in_float32(jaxpr: Jaxpr) -> None:
    """Refuse a function that was traced in float64 on behalf of a float32 caller, if that made it another function."""
    for eqn in (eqn for part in nested(jaxpr) for eqn in part.eqns):
        if eqn.primitive.name == "random_bits" and eqn.params["bit_width"] == 64:
            raise TypeError("The function draws random numbers, and one key gives others in float64 than in float32.")
