"""What a network is fitted to: one expectation, several about different centres, or a family over parameters."""

import math
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arguments import as_count, as_real, real_dtype
from ..dual import Expectation
from ..errors import is_traced, nan_unless
from .quadrature import bounding_box, box_rule, region_rule

Piece = tuple[Any, np.ndarray, float]  # an expectation, its parameter values, and its share of the weight


class Samples(eqx.Module):
    """A quadrature rule, with inputs `(points, dim + parameters)` and the expansions' values `(points, outputs)`."""

    inputs: Array
    weights: Array
    values: Array


class Target:
    """The expansions to fit and those to check against, which differ only in their parameter values."""

    def __init__(self, u: Any, ranges: Any, solves: Any) -> None:
        self.names: tuple[str, ...] = ()
        self.ranges = np.zeros((0, 2))
        if ranges is None:
            members = list(u) if isinstance(u, list | tuple) else [u]
            self.fitted = self.checked = [(_expectation(v), np.zeros(0), 1 / len(members)) for v in members]
        else:
            if not callable(u) or isinstance(u, Expectation):
                raise TypeError("With `ranges`, `u` must be a function from those parameters to an expectation.")
            self.names, self.ranges = _as_ranges(ranges)
            default = 8 if len(self.names) == 1 else 32 * len(self.names)
            solves = as_count(default if solves is None else solves, "solves", 2)
            self.fitted, self.checked = self._solve(u, solves, 0), self._solve(u, solves, 1)
        self.expansions = [v for v, _, _ in self.fitted]
        forms = {(v.dim, tuple(v.shape)) for v, _, _ in self.fitted + self.checked}
        if len(forms) != 1:
            raise ValueError(f"`u` needs expansions of one dimension and one output shape, got {sorted(forms)}.")
        self.dim, self.shape = forms.pop()
        self.inputs, self.outputs = self.dim + len(self.names), math.prod(self.shape)

    def box(self) -> tuple[Any, Any]:
        """The middle and the half-widths of a box around all inputs."""
        boxes = [bounding_box(v.region) for v in self.expansions]
        xp = jnp if is_traced(boxes) else np
        middles, halves = (xp.stack(part) for part in zip(*boxes, strict=True))
        low = xp.concatenate([xp.min(middles - halves, 0), self.ranges[:, 0]])
        high = xp.concatenate([xp.max(middles + halves, 0), self.ranges[:, 1]])
        if xp is np and not np.all(high > low):
            raise ValueError("The region of `u` has no width along some axis: give `expectation` a positive `radius`.")
        return ((low + high) / 2).astype(real_dtype()), ((high - low) / 2).astype(real_dtype())

    def samples(self, count: int, focus: float) -> tuple[Samples, Samples]:
        """A rule of about `count` nodes for the fit, and a finer one, uniform by volume, for its error."""
        fine = max(3 * count, 300 if self.inputs == 1 else 1500)
        rules = _rules(self.fitted, count, 0, focus), _rules(self.checked, fine, len(self.fitted), 0)
        if self.names:
            pieces = self.fitted + self.checked
            values = [_values(v, nodes) for (v, _, _), (nodes, _, _) in zip(pieces, rules[0] + rules[1], strict=True)]
            both = values[: len(self.fitted)], values[len(self.fitted) :]
        else:  # one evaluation for both rules, since each new shape compiles
            both = [], []
            for v, (coarse, _, _), (nodes, _, _) in zip(self.expansions, *rules, strict=True):
                value = _values(v, _join([coarse, nodes]))
                both[0].append(value[: len(coarse)])
                both[1].append(value[len(coarse) :])
        fit, check = (
            Samples(_join([inputs for _, inputs, _ in rule]), _join([weights for _, _, weights in rule]), _join(values))
            for rule, values in zip(rules, both, strict=True)
        )
        return fit, check

    def _solve(self, family: Any, count: int, variant: int) -> list[Piece]:
        nodes, shares = box_rule(len(self.names), count, variant)
        values = self.ranges.mean(1) + nodes * np.ptp(self.ranges, axis=1) / 2
        return [
            (_expectation(family(**dict(zip(self.names, row.tolist(), strict=True)))), row, float(share))
            for row, share in zip(values, shares, strict=True)
        ]


def _rules(pieces: list[Piece], count: int, first_variant: int, focus: float) -> list[tuple[Any, Any, Any]]:
    """For each piece: its nodes, the same with its parameters appended, and their weights."""
    rules = []
    for i, (u, parameters, share) in enumerate(pieces):
        least = 16 * u.dim if parameters.size else count // 2
        nodes, weights = region_rule(u.region, max(count // len(pieces), least), first_variant + i, focus)
        columns = np.tile(parameters, (len(nodes), 1)).astype(real_dtype())
        rules.append((nodes, _join([nodes, columns], 1), share * weights))
    return rules


def _values(u: Any, nodes: Any) -> Any:
    values = u.evaluate(nodes)
    if is_traced(values, u.ok):
        return nan_unless(u.ok, values).reshape(len(nodes), -1)
    if not (u.ok and np.isfinite(np.asarray(values)).all()):
        raise ValueError("`u` is a failed expectation: its `ok` is false, or it is not finite on its region.")
    return np.asarray(values).reshape(len(nodes), -1)


def _join(arrays: list[Any], axis: int = 0) -> Any:
    return (jnp if is_traced(arrays) else np).concatenate(arrays, axis)


def _expectation(u: Any) -> Any:
    if not isinstance(u, Expectation):
        raise TypeError(
            "`u` must be a result of `jd.expectation`, a list of them, or, with `ranges`, a function that returns one; "
            f"got {type(u).__name__}."
        )
    if np.ndim(u.ok):
        raise ValueError("`u` is a batch of expectations: call `embed` under `jax.vmap`.")
    return u


def _as_ranges(ranges: Any) -> tuple[tuple[str, ...], np.ndarray]:
    if not isinstance(ranges, Mapping) or not ranges or not all(isinstance(name, str) for name in ranges):
        raise TypeError(f"`ranges` must map parameter names to (lower, upper), got {ranges!r:.80}.")
    pairs = [as_real(pair, f"ranges[{name!r}]") for name, pair in ranges.items()]
    for name, pair in zip(ranges, pairs, strict=True):
        if is_traced(pair) or pair.shape != (2,) or not pair[0] < pair[1]:
            raise ValueError(f"`ranges[{name!r}]` must be a fixed pair with lower < upper, got {ranges[name]!r:.80}.")
    return tuple(ranges), np.array(pairs, float)
