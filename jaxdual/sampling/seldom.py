"""Work that few paths need at any one step. A plain `vmap` would do it for all of them."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, PyTree

from .. import loops

_GROUP = 32  # paths, of which one is served in each round


def seldom[Tree](is_due: Bool[Array, ""], function: Callable[..., Tree], arguments: PyTree, otherwise: Tree) -> Tree:
    """`function(*arguments)` if it `is_due`. Under `vmap` it runs in rounds, each on a few of the members that are."""
    arrays, rest = eqx.partition(arguments, eqx.is_array)

    def for_one(is_due: Array, arrays: PyTree, otherwise: Tree) -> Tree:
        found = function(*eqx.combine(arrays, rest))
        return jax.tree.map(lambda new, old: jnp.where(is_due, new, old), found, otherwise)

    def for_many(count: int, is_batched: list[Any], *given: PyTree) -> tuple[Tree, PyTree]:
        spread = lambda has_axis, value: value if has_axis else jnp.broadcast_to(value, (count, *jnp.shape(value)))
        is_due, found = (jax.tree.map(spread, is_batched[place], given[place]) for place in (0, 2))
        axes, groups = jax.tree.map(lambda has_axis: 0 if has_axis else None, is_batched[1]), -(-count // _GROUP)
        numbers = np.arange(_GROUP * groups, dtype=np.int32).reshape(_GROUP, groups)

        def serve(state: tuple[Array, Tree]) -> tuple[Array, Tree]:
            chosen, found = state
            pick = lambda value: jnp.asarray(value).at[chosen].get(mode="clip")
            own = jax.tree.map(lambda has_axis, value: pick(value) if has_axis else value, is_batched[1], given[1])
            served = jax.vmap(for_one, (0, axes, 0))(chosen < count, own, jax.tree.map(pick, found))
            return next_after(chosen), jax.tree.map(
                lambda old, new: old.at[chosen].set(new, mode="drop"), found, served
            )

        # In each group, the number of the next member that is due; or `count` if none is left.
        waiting = jnp.where(jnp.pad(is_due, (0, numbers.size - count)).reshape(numbers.shape), numbers, count)
        next_after = lambda chosen: jnp.where(waiting > chosen[None], waiting, count).min(0)
        found = loops.while_loop(lambda state: (state[0] < count).any(), serve, (waiting.min(0), found))[1]
        return found, jax.tree.map(lambda _: True, found)

    mapped = jax.custom_batching.custom_vmap(for_one)
    mapped.def_vmap(for_many)
    return mapped(is_due, arrays, otherwise)
