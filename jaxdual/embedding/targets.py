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

_SOLVES = (8, 32)  # for one parameter, where Gauss's rule needs few, and for each of several
_LEAST_NODES = 16  # for each axis and each value of the parameters
# The error is measured on so many times the fit's nodes, and on no fewer than these with one input and with several.
_FINER, _FEWEST_CHECKS = 3, (300, 1500)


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
            default = _SOLVES[0] if len(self.names) == 1 else _SOLVES[1] * len(self.names)
            solves = as_count(default if solves is None else solves, "solves", 2)
            self.fitted, self.checked = self._solve(u, solves, 0), self._solve(u, solves, 1)
        self.expansions = [piece.u for piece in self.fitted]
        forms = {(piece.u.dim, tuple(piece.u.shape)) for piece in self.fitted + self.checked}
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
        fine = max(_FINER * count, _FEWEST_CHECKS[self.inputs > 1])
        fit_rules, check_rules = _rules(self.fitted, count, 0, focus), _rules(self.checked, fine, len(self.fitted), 0)
        fit_values, check_values = [], []
        if self.names:
            fit_values = [_values(piece.u, rule.nodes) for piece, rule in zip(self.fitted, fit_rules, strict=True)]
            check_values = [_values(piece.u, rule.nodes) for piece, rule in zip(self.checked, check_rules, strict=True)]
        else:  # The pieces are the same, and one evaluation serves both rules, since each new shape compiles.
            for u, fit_rule, check_rule in zip(self.expansions, fit_rules, check_rules, strict=True):
                values = _values(u, _join([fit_rule.nodes, check_rule.nodes]))
                fit_values.append(values[: len(fit_rule.nodes)])
                check_values.append(values[len(fit_rule.nodes) :])
        return _gathered(fit_rules, fit_values), _gathered(check_rules, check_values)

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
        least = _LEAST_NODES * u.dim if parameters.size else count // 2
        nodes, weights = region_rule(u.region, max(count // len(pieces), least), first_variant + i, focus)
        columns = np.tile(parameters, (len(nodes), 1)).astype(real_dtype())
        rules.append(_Rule(nodes, _join([nodes, columns], 1), share * weights))
    return rules


def _gathered(rules: list[_Rule], values: list[AnyArray]) -> Samples:
    return Samples(_join([rule.inputs for rule in rules]), _join([rule.weights for rule in rules]), _join(values))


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
