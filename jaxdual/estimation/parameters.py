"""The free entries of a `params` pytree, as one vector with bounds."""

import dataclasses
from collections.abc import Mapping, Sequence

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float, PyTree

from ..arguments import as_real
from ..arrays import AnyArray, namespace
from ..model.parameters import as_limits
from ..model.sde import SDE

Free = Float[AnyArray, " free"]  # a value for each parameter that is estimated
Fixed = str | Sequence[str] | Mapping[str, PyTree] | None


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where the vector's entries lie in `params`."""

    names: tuple[str, ...]
    entries: tuple[tuple[int, ...], ...]  # for each leaf, its free positions once flattened

    def pack(self, params: PyTree) -> Free:
        """The free entries of `params`, shape `(free,)`."""
        xp = namespace(params)
        leaves = zip(jax.tree.leaves(params), self.entries, strict=True)
        return xp.concatenate([xp.ravel(leaf)[np.array(free)] for leaf, free in leaves if free])

    def unpack(self, vector: Free, params: PyTree) -> PyTree:
        """`params` with its free entries taken from `vector`."""
        leaves, structure = jax.tree.flatten(params)
        xp, edges = namespace(vector, params), np.cumsum([0, *map(len, self.entries)])
        for i, free in enumerate(self.entries):
            if free:
                values, size = vector[edges[i] : edges[i + 1]], np.size(leaves[i])
                if len(free) < size:
                    chosen = np.isin(np.arange(size), free)
                    values = xp.where(chosen, values[np.cumsum(chosen) - 1], xp.ravel(leaves[i]))
                leaves[i] = values.reshape(np.shape(leaves[i]))[()]
        return jax.tree.unflatten(structure, leaves)

    def model(self, vector: Free, sde: SDE) -> SDE:
        """`sde` at `vector`, unchecked: a failed fit has NaN for parameters."""
        return sde._with(params=self.unpack(vector, sde.params))


def is_real(leaf: object) -> bool:
    """Whether a leaf of `params` can be estimated. Integer arrays, flags and strings are part of the model."""
    return isinstance(leaf, float) or eqx.is_inexact_array(leaf)


def name_of(path: jax.tree_util.KeyPath) -> str:
    """What messages and `fixed` call the leaf of `params` at this path."""
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    return name if name and not name[0].isdigit() else "params" + jax.tree_util.keystr(path)


def label_of(name: str, index: tuple[int, ...]) -> str:
    """What they call one entry of that leaf."""
    return name + (str(list(index)) if index else "")


def choose(sde: SDE, fixed: Fixed, bounds: PyTree) -> tuple[SDE, Layout, Float[AnyArray, "2 free"]]:
    """The model with the fixed values in place, the layout of the rest, and their bounds of shape `(2, free)`."""
    if isinstance(fixed, Mapping):
        sde = sde.replace(**fixed)
    held = [fixed] if isinstance(fixed, str) else list(fixed or ())
    sde = sde.replace(jax.tree.map(lambda p: as_real(p, "params") if is_real(p) else p, sde.params))
    names, entries, box, known = [], [], [], []
    limits = zip(sde.limits, as_limits(bounds, sde.params), strict=True)
    for (path, leaf), (own, given) in zip(jax.tree.leaves_with_path(sde.params), limits, strict=True):
        stem = name_of(path)
        labels = [label_of(stem, index) for index in np.ndindex(np.shape(leaf)) if is_real(leaf)]
        free = [i for i, label in enumerate(labels) if not any(covers(name, label) for name in held)]
        low, high = max(own[0], given[0]), min(own[1], given[1])
        if free and not low < high:
            raise ValueError(f"`bounds` for {stem} is {given}, which leaves no room within the model's own {own}.")
        known += labels
        names += [labels[i] for i in free]
        box += [(low, high)] * len(free)
        entries.append(tuple(free))
    for name in held:
        if not any(covers(name, label) for label in known):
            raise ValueError(f"`fixed` names {name!r}, but the parameters are {known!r:.200}.")
    if not names:
        raise ValueError("There is nothing to estimate: the model has no real parameters, or all are `fixed`.")
    return sde, Layout(tuple(names), tuple(entries)), as_real(box, "bounds", finite=False).T


def network_weights(sde: SDE, layout: Layout) -> Bool[np.ndarray, " free"]:
    """Which free parameters belong to a layer of `equinox.nn`."""
    is_layer = lambda node: type(node).__module__.startswith("equinox.nn")
    mark = lambda node: jax.tree.map(lambda _: is_layer(node), node)
    marks = jax.tree.leaves(jax.tree.map(mark, sde.params, is_leaf=is_layer))
    return np.repeat(marks, [len(free) for free in layout.entries])


def covers(name: str, label: str) -> bool:
    """Whether `label` is the parameter `name` or a part of it."""
    return label == name or label.startswith((f"{name}.", f"{name}["))
