"""What a network is fitted to: one expectation, several about different centres, or a family over parameters."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from ..arguments import as_count, as_real
from ..arrays import AnyArray, fetched, namespace, real_dtype, surely
from ..errors import nan_unless
from ..model.region import Points
from ..quantities.expectation import Expectation
from .quadrature import box_rule, region_rule

Embeddable = Expectation | Sequence[Expectation] | Callable[..., Expectation]


class Piece(NamedTuple):
    """One of the expectations that a network is fitted to."""

    u: Expectation
    parameters: Float[np.ndarray, " names"]
    share: float  # of the weight


class _Rule(NamedTuple):
    """The quadrature of one piece."""

    nodes: Points
    inputs: Float[AnyArray, "points inputs"]  # the nodes, with the parameters appended
    weights: Float[AnyArray, " points"]


class Samples(eqx.Module):
    """A quadrature rule, and the expansions' values at its nodes."""

    inputs: Float[AnyArray, "points inputs"]
    weights: Float[AnyArray, " points"]
    values: Float[AnyArray, "points outputs"]


class Target:
    """The expansions to fit and those to check against, which differ only in their parameter values."""

    def __init__(self, u: Embeddable, ranges: Mapping[str, ArrayLike] | None, solves: int | None) -> None:
        self.names: tuple[str, ...] = ()
        self.ranges = np.zeros((0, 2))
        if ranges is None:
            members = list(u) if isinstance(u, list | tuple) else [u]
            self.fitted = self.checked = [Piece(_expectation(v), np.zeros(0), 1 / len(members)) for v in members]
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

    def box(self) -> tuple[Float[AnyArray, " inputs"], Float[AnyArray, " inputs"]]:
        """The middle and the half-widths of a box around all inputs."""
        corners = [v.region.corners for v in self.expansions]
        xp = namespace(corners)
        lows, highs = (xp.stack(part) for part in zip(*corners, strict=True))
        low = xp.concatenate([lows.min(0), self.ranges[:, 0]])
        high = xp.concatenate([highs.max(0), self.ranges[:, 1]])
        if surely(~(high > low)).any():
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

    def _solve(self, family: Callable[..., Expectation], count: int, variant: int) -> list[Piece]:
        nodes, shares = box_rule(len(self.names), count, variant)
        values = self.ranges.mean(1) + nodes * np.ptp(self.ranges, axis=1) / 2
        return [
            Piece(_expectation(family(**dict(zip(self.names, row.tolist(), strict=True)))), row, float(share))
            for row, share in zip(values, shares, strict=True)
        ]


def _rules(pieces: list[Piece], count: int, first_variant: int, focus: float) -> list[_Rule]:
    """About `count` nodes in all. Each piece has another variant, so that their nodes don't line up."""
    rules = []
    for i, (u, parameters, share) in enumerate(pieces):
        least = 16 * u.dim if parameters.size else count // 2
        nodes, weights = region_rule(u.region, max(count // len(pieces), least), first_variant + i, focus)
        columns = np.tile(parameters, (len(nodes), 1)).astype(real_dtype())
        rules.append(_Rule(nodes, _join([nodes, columns], 1), share * weights))
    return rules


def _values(u: Expectation, nodes: Points) -> Float[AnyArray, "points outputs"]:
    values = nan_unless(fetched(u.ok), fetched(u.evaluate(nodes))).reshape(len(nodes), -1)
    if surely(~namespace(values).isfinite(values)).any():
        raise ValueError("`u` is a failed expectation: its `ok` is false, or it is not finite on its region.")
    return values


def _join(arrays: list[AnyArray], axis: int = 0) -> AnyArray:
    return namespace(arrays).concatenate(arrays, axis)


def _expectation(u: object) -> Expectation:
    if not isinstance(u, Expectation):
        raise TypeError(
            "`u` must be a result of `jd.expectation`, a list of them, or, with `ranges`, a function that returns one; "
            f"got {type(u).__name__}."
        )
    if np.ndim(u.ok):
        raise ValueError("`u` is a batch of expectations: call `embed` under `jax.vmap`.")
    return u


def _as_ranges(ranges: Mapping[str, ArrayLike]) -> tuple[tuple[str, ...], np.ndarray]:
    if not isinstance(ranges, Mapping) or not ranges or not all(isinstance(name, str) for name in ranges):
        raise TypeError(f"`ranges` must map parameter names to (lower, upper), got {ranges!r:.80}.")
    pairs = [as_real(pair, f"ranges[{name!r}]") for name, pair in ranges.items()]
    for name, pair in zip(ranges, pairs, strict=True):
        if pair.shape != (2,) or not surely(pair[0] < pair[1]):
            raise ValueError(f"`ranges[{name!r}]` must be a fixed pair with lower < upper, got {ranges[name]!r:.80}.")
    return tuple(ranges), np.array(pairs, float)
