"""Derivatives of an adaptive solve, in either mode."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from ..errors import is_traced


def by_forward_mode(function: Callable[[Any], Any], tree: Any) -> Any:
    """`function(tree)`, differentiated through its Jacobian.

    A loop of unknown length has only a forward mode. A product with the Jacobian can be transposed, so this serves
    `grad` and `hessian` too, at a cost in proportion to the number of perturbed inputs.
    """
    leaves, structure = jax.tree.flatten(tree)
    traced = {i: leaf for i, leaf in enumerate(leaves) if is_traced(leaf)}
    if not traced:
        return function(tree)
    known = [None if i in traced else leaf for i, leaf in enumerate(leaves)]
    plain = lambda inputs: function(jax.tree.unflatten(structure, [inputs.get(i, a) for i, a in enumerate(known)]))

    def rule(primals: tuple[dict], tangents: tuple[dict]) -> tuple[Any, Any]:
        moved = {i: tangent for i, tangent in tangents[0].items() if not isinstance(tangent, SymbolicZero)}
        point, unravel = ravel_pytree({i: primals[0][i] for i in moved})
        jacobian, value = jax.jacfwd(lambda p: (plain(primals[0] | unravel(p)),) * 2, has_aux=True)(point)
        direction = ravel_pytree(moved)[0]
        return value, jax.tree.map(lambda block: jnp.sum(block * direction, -1), jacobian)

    wrapped = jax.custom_jvp(plain)
    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped(traced)


def known_values(tree: Any) -> Any:
    """`tree` without its derivatives. Under an eager `grad` that leaves plain values, on which a search can run."""

    def strip(leaf: Any) -> Any:
        if not is_traced(leaf):
            return leaf
        value = leaf.to_concrete_value()
        return jax.lax.stop_gradient(leaf) if value is None else jax.device_get(value)

    return jax.tree.map(strip, tree)


def without_derivatives(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if is_traced(leaf) else leaf, tree)
