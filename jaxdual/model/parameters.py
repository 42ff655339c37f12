"""A model's parameters, which may be any pytree: their names and their bounds."""

import dataclasses
import math
from collections.abc import Mapping

import jax
import numpy as np
from jaxtyping import PyTree

Interval = tuple[float, float]


def as_params(params: PyTree) -> PyTree:
    """With whole numbers as floats, so that they can be fitted and differentiated."""
    return jax.tree.map(lambda p: float(p) if type(p) is int or isinstance(p, np.integer) else p, params)


def names_of(params: PyTree) -> list[str]:
    """The keys of a dict, or the fields of a dataclass or a named tuple."""
    if dataclasses.is_dataclass(params):
        return [field.name for field in dataclasses.fields(params)]
    return list(params if isinstance(params, Mapping) else getattr(params, "_fields", ()))


def member_of(params: PyTree, name: str) -> PyTree:
    """The parameter of that name."""
    return params[name] if isinstance(params, Mapping) else getattr(params, name)


def as_limits(bounds: PyTree, params: PyTree) -> tuple[Interval, ...]:
    """`bounds` as one interval for each leaf of `params`."""

    def is_interval(item: object) -> bool:
        is_end = lambda end: end is None or np.isscalar(end)
        return item is None or (isinstance(item, tuple | list) and len(item) == 2 and all(map(is_end, item)))

    if isinstance(bounds, Mapping) and names_of(params):
        if unknown := sorted(set(bounds) - set(names_of(params))):
            raise ValueError(f"`bounds` names {unknown[0]!r}, but the parameters are {names_of(params)}.")
        children = jax.tree.leaves_with_path(params, is_leaf=lambda node: node is not params)
        bounds = {i: bounds.get(jax.tree_util.keystr(path, simple=True)) for i, (path, _) in enumerate(children)}
        params = {i: child for i, (_, child) in enumerate(children)}
    limits: list[Interval] = []

    def record(interval: PyTree, subtree: PyTree) -> None:
        if not is_interval(interval):
            raise ValueError(f"Each entry of `bounds` must be a pair (lower, upper), got {interval!r:.80}.")
        low, high = interval or (None, None)
        low, high = -math.inf if low is None else float(low), math.inf if high is None else float(high)
        if not low < high:
            raise ValueError(f"`bounds` needs lower < upper, got {interval}.")
        limits.extend([(low, high)] * len(jax.tree.leaves(subtree)))

    jax.tree.map(record, bounds, params, is_leaf=is_interval)
    return tuple(limits)
