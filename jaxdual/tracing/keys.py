"""Keys that are equal for two jaxprs only if they have the same values and the same derivatives."""

import functools
import weakref
from collections.abc import Hashable
from typing import Any

import equinox as eqx
import jax
import jax.extend.core as core
import numpy as np
from jax import Array
from jaxtyping import PyTree

from .equations import (
    CUSTOM_RULES,
    Equation,
    Jaxpr,
    alone,
    callee,
    differentiable_part,
    has_library_rule,
    is_key,
    opened,
    source,
)
from .inlining import kept_whole

HIGHEST_ORDER = 2  # of the derivatives that the library vouches for


class _Key(tuple):
    """A tuple that is hashed once, however deep it is."""

    @functools.cached_property
    def _hash(self) -> int:
        return tuple.__hash__(self)

    def __hash__(self) -> int:
        return self._hash


# By jaxpr and then by order. JAX reuses the jaxpr of a jitted function.
_KEYS: weakref.WeakKeyDictionary[Jaxpr, dict[int, _Key]] = weakref.WeakKeyDictionary()


def key_of(item: Any, order: int = 0) -> Hashable:
    """A hashable description of a jaxpr and its derivatives up to `order`, or of a parameter of an equation."""
    if item is None or isinstance(item, str | int):
        return item
    if isinstance(item, core.Jaxpr | core.ClosedJaxpr):
        keys = _KEYS.setdefault(item, {})
        return keys.get(order) or keys.setdefault(order, _jaxpr_key(item, order))
    if isinstance(item, tuple | list):
        return tuple(key_of(part, order) for part in item)
    if isinstance(item, float):
        return item.hex()  # NaN is not equal to itself, and -0.0 is equal to 0.0.
    if eqx.is_array(item) and not isinstance(item, jax.core.Tracer):
        with jax.core.eval_context():
            content = np.asarray(jax.random.key_data(item) if is_key(item) else item).tobytes()
        return item.shape, item.dtype, content
    return item if isinstance(item, Hashable) else _Same(item)


class _Same:
    """Stands for an object that has no hash, and keeps it alive so that no other takes its `id`."""

    def __init__(self, item: object) -> None:
        self.item = item

    def __hash__(self) -> int:
        return id(self.item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.item is other.item


def _jaxpr_key(item: Jaxpr, order: int) -> _Key:
    jaxpr, constants = opened(item)
    names = {variable: i for i, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}
    literal = lambda atom: key_of(np.asarray(atom.val, atom.aval.dtype))
    name = lambda atom: literal(atom) if isinstance(atom, core.Literal) else names[atom]
    parts: list[Hashable] = [tuple(variable.aval for variable in names), key_of(constants)]
    for eqn in jaxpr.eqns:
        parts.append((eqn.primitive, tuple(map(name, eqn.invars)), _settings_key(jaxpr, eqn, order)))
        names |= {variable: len(names) + i for i, variable in enumerate(eqn.outvars)}
    return _Key((*parts, tuple(map(name, jaxpr.outvars))))


def _settings_key(jaxpr: Jaxpr, eqn: Equation, order: int) -> Hashable:
    """Rules are new Python objects at every trace, so they are described by what they compute."""
    if eqn.primitive.name in CUSTOM_RULES:
        rule = source(eqn.params.get("jvp_jaxpr_fun") or eqn.params.get("bwd"))
        derivative = None if order == 0 or has_library_rule(eqn) else _derivative(alone(jaxpr, eqn))
        return key_of(callee(eqn), order), eqn.params["num_consts"], rule, key_of(derivative, order - 1)
    if eqn.primitive.name == "custom_vmap_call":  # Its rule is another way to the same values.
        return key_of(eqn.params["call"], order)
    return key_of(sorted(eqn.params.items()), order)


@kept_whole
def _derivative(jaxpr: Jaxpr) -> Jaxpr | None:
    """What the custom rule of a lone equation computes, or None if JAX can't apply it."""

    def apply_rule(*values: Array) -> PyTree:
        places, function = differentiable_part(jaxpr, list(values))
        point = [values[place] for place in places]
        if jaxpr.eqns[0].primitive.name == "custom_jvp_call":
            return jax.jvp(function, point, point)
        outputs, pull_back = jax.vjp(function, *point)
        return pull_back(outputs)

    try:
        return jax.make_jaxpr(apply_rule)(*(jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in jaxpr.invars))
    except Exception:
        # A rule may raise anything. It will again if a derivative is asked for, and values don't need it.
        return None
