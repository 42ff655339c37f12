"""A user's function as a pytree: its structure is static and its numbers are leaves.

`jit` keys a Python function on its identity, so a fresh `lambda` recompiles and a changed closed-over constant goes
unseen. A `Program` is traced anew on every call of a verb and keyed on its operations alone, which avoids both.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import jax.extend.core as core
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Code:
    """The operations of a traced function, whose first inputs are its constants. Equal if they compute the same."""

    jaxpr: core.Jaxpr = dataclasses.field(compare=False, repr=False)
    key: Hashable = dataclasses.field(repr=False)
    outputs: Any


class Program(eqx.Module):
    """A traced function, called like the original on arguments of the same shapes.

    `traced` says of each constant whether a transformation of JAX held it when the function was traced. Such a constant
    is a parameter in all but name, and stays one after its value has been read out, as under an eager `grad`.
    """

    constants: tuple[Any, ...]
    code: Code = eqx.field(static=True)
    traced: tuple[bool, ...] = eqx.field(static=True)

    def __call__(self, *args: Any) -> Any:
        jaxpr = self.code.jaxpr
        pairs = zip([*self.constants, *numbers(args)], jaxpr.invars, strict=True)
        inputs = [jnp.asarray(a, v.aval.dtype) for a, v in pairs]  # type: ignore[attr-defined]
        return jax.tree.unflatten(self.code.outputs, jax.core.eval_jaxpr(jaxpr, [], *inputs))

    @property
    def reads_first(self) -> bool:
        """Whether the result depends on the first argument, which for a model is the time."""
        jaxpr = self.code.jaxpr
        used = [*jaxpr.outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars)]
        return any(atom is jaxpr.invars[len(self.constants)] for atom in used)


def numbers(tree: Any) -> list[Any]:
    """The leaves that a program takes as inputs. Others, such as strings and flags, are part of its structure."""
    return [leaf for leaf in jax.tree.leaves(tree) if _is_number(leaf)]


def trace(function: Callable[..., Any], *args: Any) -> Program:
    """Trace `function` on arguments shaped like `args`, lifting out what it closes over and its float literals."""
    inputs, rest = eqx.partition(args, _is_number)
    closed, shapes = jax.make_jaxpr(lambda a: function(*eqx.combine(a, rest)), return_shape=True)(inputs)
    _check_indices(closed.jaxpr)
    variables, constants = list(closed.jaxpr.constvars), list(closed.consts)

    def lift(atom: Any) -> Any:
        if not (isinstance(atom, core.Literal) and jnp.issubdtype(atom.aval.dtype, jnp.floating)):  # type: ignore[attr-defined]
            return atom
        variables.append(core.Var(atom.aval))
        constants.append(np.asarray(atom.val, atom.aval.dtype))  # type: ignore[attr-defined]
        return variables[-1]

    equations = [eqn.replace(invars=[lift(atom) for atom in eqn.invars]) for eqn in _live(closed.jaxpr)]
    outvars = [lift(atom) for atom in closed.jaxpr.outvars]
    jaxpr = closed.jaxpr.replace(
        constvars=[], invars=[*variables, *closed.jaxpr.invars], eqns=equations, outvars=outvars
    )
    traced = tuple(isinstance(constant, jax.core.Tracer) for constant in constants)
    return Program(tuple(constants), Code(jaxpr, key_of(jaxpr), jax.tree.structure(shapes)), traced)


def _live(jaxpr: Any) -> list[Any]:
    """The equations that the outputs need."""
    needed, kept = set(map(id, jaxpr.outvars)), []
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or not needed.isdisjoint(map(id, eqn.outvars)):
            needed.update(map(id, eqn.invars))
            kept.append(eqn)
    return kept[::-1]


def _check_indices(jaxpr: Any) -> None:
    """Refuse `x[i]` past the end, which JAX would clamp in silence. It wraps the literal i with a `select_n`."""
    wrapped = {id(eqn.outvars[0]): eqn.invars[1] for eqn in jaxpr.eqns if eqn.primitive.name == "select_n"}
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "dynamic_slice":
            for start, size in zip(eqn.invars[1:], eqn.invars[0].aval.shape, strict=True):
                index = wrapped.get(id(start), start)
                if isinstance(index, core.Literal) and not -size <= index.val < size:
                    raise ValueError(f"A function takes index {int(index.val)} of {size} values: check it and `dim`.")


def _is_number(leaf: Any) -> bool:
    return eqx.is_array(leaf) or isinstance(leaf, float | jax.ShapeDtypeStruct)


class _Key(tuple):
    """A tuple that is hashed once, however deep it is."""

    @functools.cached_property
    def _hash(self) -> int:
        return tuple.__hash__(self)

    def __hash__(self) -> int:
        return self._hash


_KEYS: weakref.WeakKeyDictionary[Any, _Key] = weakref.WeakKeyDictionary()  # JAX reuses the jaxpr of a jitted function.


def _jaxpr_key(item: Any) -> _Key:
    jaxpr = getattr(item, "jaxpr", item)
    names = {v: i for i, v in enumerate([*jaxpr.constvars, *jaxpr.invars])}
    name = lambda atom: key_of(np.asarray(atom.val)) if isinstance(atom, core.Literal) else names[atom]
    parts: list[Hashable] = [tuple(v.aval for v in names), key_of(getattr(item, "consts", ()))]
    for eqn in jaxpr.eqns:
        parts.append((eqn.primitive, tuple(map(name, eqn.invars)), key_of(sorted(eqn.params.items()))))
        names |= {v: len(names) + i for i, v in enumerate(eqn.outvars)}
    return _Key((*parts, tuple(map(name, jaxpr.outvars))))


def key_of(item: Any) -> Hashable:
    """A hashable description of a jaxpr, or of one of its equations' parameters."""
    if item is None or isinstance(item, str | int):
        return item
    if isinstance(item, core.Jaxpr | core.ClosedJaxpr):
        return _KEYS.get(item) or _KEYS.setdefault(item, _jaxpr_key(item))
    if isinstance(item, tuple | list):
        return tuple(map(key_of, item))
    if eqx.is_array(item) and not isinstance(item, jax.core.Tracer):
        return item.shape, str(item.dtype), np.asarray(item).tobytes()
    if type(item).__name__ == "WrappedFun":  # A custom derivative rule: a new object each time, so go by its source.
        return item.debug_info.func_src_info
    return item if isinstance(item, Hashable) else id(item)
