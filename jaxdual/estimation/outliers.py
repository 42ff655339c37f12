"""Finds the rows that a model can't explain, and whether they have spoilt the fit.

One wrong record, such as −999 for a missing value, inflates the fitted noise until its own residual looks modest. So
each residual is compared with the spread of the others, not with 1. Honest data have large residuals too, and those are
only named. A row is *gross* if it also decides the fit and stands apart from the series: the next move undoes it, or it
lies far outside the range of the rest. Each component of the state is judged by itself.
"""

import math
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from ..arrays import AnyArray, each, namespace, on_host, repeat, running_maximum, when
from .diagnostics import LEVEL
from .transitions import Transitions

Values = Float[Array, "size"]
Marks = Bool[AnyArray, "size"]

_SAMPLE = 127  # transitions from which a quantile is taken, since sorting them all would cost as much as the fit
_NORMAL_QUARTILE = 0.3186  # the lower quartile of |Z|. Unlike the median, it survives 40% of wrong records.
_FEW = 10  # With about so few transitions their spread is uncertain, and the limit on a residual doubles.
_TAIL, _LEAST_LIMIT = 2, 5  # spreads: where the tail is taken to start, and below which no residual is large
_LEAP = 3  # times a move's usual size. Data on a lattice have residuals in tight clusters, but no such moves.
_GROSS = 2.5  # times the limit. Of 800 exact CIR series with 2κθ/σ² = 0.3, of 10 to 2,000 points, 1 is then gross.
_DECISIVE = 0.25  # A spike with this share of the residuals' variance raises a rate of reversion by about a third.
_UNDONE = 0.25  # A move is undone if the next leaves less than this share of it.
_REMOTE = 2  # widths of the range of the other observations
_DISAGREEMENT = 4  # standard errors


class Outliers(NamedTuple):
    """The rows that the model can't explain, and whether any is gross. If so, only the gross ones are marked."""

    rows: Bool[AnyArray, " rows"]
    gross: Bool[AnyArray, ""]


class _Component(NamedTuple):
    """One component of the state. Entry i of each array belongs to the transition into row i."""

    observed: Values
    start: Float[AnyArray, " size"]
    move: Values  # 0 where there is no transition
    residual: Values
    counted: Marks  # Standstills are left out, or rounded data would have a spread of 0.


class _Glance(NamedTuple):
    """What a sample of one component's residuals shows."""

    deviation: Values  # of each residual from their median
    spread: Float[Array, ""]
    usual_move: Float[Array, ""]
    suspect: Bool[Array, ""]


def find_outliers(
    data: Transitions, xs: Float[AnyArray, "rows dim"], residuals: Float[AnyArray, "dim size"], used: Marks
) -> Outliers:
    """Judge the rows `xs` by the standardised residuals of the transitions that a fit has `used`.

    Most data raise no suspicion, and then the closer look is skipped. Known values compile nothing.
    """
    components, glances = _glance(data, xs, residuals, used)
    nothing = Outliers(np.zeros(used.size, bool), np.zeros((), bool))
    rows, gross = when(glances.suspect.any(), lambda: _examine(components, glances), nothing)
    return Outliers(rows[: len(xs)], gross)


def far_rows(data: Transitions, xs: Float[AnyArray, "rows dim"]) -> Bool[np.ndarray, " rows"]:
    """The gross outliers of known data, where there is no fit. The residuals are then those of a random walk."""
    with np.errstate(invalid="ignore", divide="ignore"):
        steps = (data.end - data.start) / np.sqrt(data.squared_move[:, None] * data.gap[None] / data.mean(data.gap))
    outliers = jax.device_get(find_outliers(data, xs, steps, data.valid))
    return outliers.rows & outliers.gross


@on_host
def _glance(data: Transitions, xs: Array, residuals: Array, used: Marks) -> tuple[_Component, _Glance]:
    """Each component, and a first look at it, along a first axis."""
    xp = namespace(data, xs, residuals, used)
    observed = xp.pad(xs.T, ((0, 0), (0, used.size - len(xs))), constant_values=np.nan)
    move = data.masked(data.end - data.start)
    components = _Component(observed, data.start, move, residuals, used[None] & (move != 0) & xp.isfinite(residuals))
    return components, each(_glance_at, components)


def _glance_at(component: _Component) -> _Glance:
    xp, (observed, start, move, residual, counted) = namespace(component), component
    sample = _spread_over(counted)
    usual_size = lambda values: _quantile(xp.abs(values[sample]), 0.25) / _NORMAL_QUARTILE
    deviation = xp.where(counted, xp.abs(residual - _quantile(residual[sample], 0.5)), 0)
    spread, has_remote_start = usual_size(deviation), xp.any(counted & _is_remote(start, observed, counted))
    return _Glance(deviation, spread, usual_size(move), has_remote_start | xp.any(deviation > _LEAST_LIMIT * spread))


@on_host
def _examine(components: _Component, glances: _Glance) -> Outliers:
    xp, judged = namespace(components), each(lambda pair: _judge(*pair), (components, glances))
    named, gross = (marks & glances.suspect[:, None] for marks in judged)
    return Outliers(xp.where(gross.any(), gross, named).any(0), xp.asarray(gross.any()))


def _judge(component: _Component, glance: _Glance) -> tuple[Marks, Marks]:
    """The rows to name, and those that are gross."""
    xp = namespace(component)
    deviation, count = glance.deviation, component.counted.sum().astype(glance.deviation.dtype)
    widest = _limit(count, mean_excess=1.0)  # as for an exponential law, which CIR's transitions come near
    size = deviation / _spread_of_the_bulk(deviation, component.counted, widest, glance.spread)
    tail = (size > _TAIL) & (size <= widest)
    # A tail that has few members is taken to be nearer the exponential one.
    mean_excess = (xp.sum(size - _TAIL, where=tail) + _FEW) / (tail.sum().astype(size.dtype) + _FEW)
    limit = xp.clip(_limit(count, mean_excess), _LEAST_LIMIT, widest)
    is_leap = xp.abs(component.move) > _LEAP * glance.usual_move
    large = (size > limit) & (is_leap | (xp.abs(component.residual) > limit))
    huge = large & (size > _GROSS * widest)
    is_decisive = xp.sum(deviation**2, where=huge) > _DECISIVE * xp.sum(deviation**2)
    return _blame(component, large, huge & is_decisive)


def _limit(count: Float[Array, ""], mean_excess: Float[Array, ""] | float) -> Float[Array, ""]:
    """What the largest of so many residuals passes with the chance `LEVEL`, if their tail falls exponentially."""
    in_tail = 0.05 * count  # beyond 2 spreads, for a normal law and for an exponential one
    return (_TAIL + mean_excess * namespace(count).log(in_tail / LEVEL)) * (1 + (_FEW / count) ** 2)


def _quantile(sample: Float[Array, " sample"], share: float) -> Float[Array, ""]:
    """The least value with this share of the sample at or below it. For so few, counting is faster than XLA's sort."""
    ranks = (sample[None] <= sample[:, None]).sum(1, dtype=np.int32)
    return sample.min(where=ranks >= math.ceil(share * len(sample)), initial=np.inf)


def _spread_over(marks: Marks) -> Int[Array, " sample"]:
    """The positions of some marked entries, at even steps among them."""
    xp, tally = namespace(marks), marks.cumsum(dtype=np.int32)
    shares = (np.arange(_SAMPLE, dtype=np.float32) + 0.5) / _SAMPLE
    places = xp.searchsorted(tally, (shares * tally[-1].astype(np.float32)).astype(np.int32), "right")
    return xp.minimum(places, len(marks) - 1)  # There may be no marks at all.


def _spread_of_the_bulk(deviation: Values, counted: Marks, limit: Array, spread: Array) -> Array:
    """The root mean square of the deviations that lie within `limit` times itself.

    It is raised from below, so it takes in a heavy tail step by step, and stops at a wide gap.
    """

    def widen(spreads: tuple[Array, Array]) -> tuple[Array, Array]:
        inside = counted & (deviation <= limit * spreads[1])
        return spreads[1], _mean(deviation**2, inside) ** 0.5

    return repeat(lambda spreads: spreads[1] > spreads[0], widen, widen((spread, spread)))[1]


def _blame(component: _Component, large: Marks, decisive: Marks) -> tuple[Marks, Marks]:
    """From transitions with large residuals, and those of them that decide the fit, to the rows at fault."""
    observed, start, move, _, counted = component
    xp = namespace(component)
    index, moved = xp.arange(move.size), move != 0
    latest = running_maximum(xp.where(moved, index, 0))  # the last move up to each row
    following = xp.roll(-running_maximum(-xp.where(moved, index, move.size - 1)[::-1])[::-1], -1)
    is_undone = (start[following] == observed) & (xp.abs(move + move[following]) < _UNDONE * xp.abs(move))
    is_way_back = xp.roll((large & is_undone)[latest], 1)
    with_repeats = lambda marks: marks[latest] & (observed == observed[latest])

    ordinary = counted & ~large
    remote_rows = _is_remote(observed, observed, ordinary)
    remote_starts = counted & _is_remote(start, observed, ordinary)
    # A remote first row has no residual, and the fit bends to explain the move from it. The other rows then object.
    is_bent = remote_starts.any() & _disagree(component, ordinary & ~remote_starts)
    spoilt_by_remote = is_bent | xp.any(decisive & (remote_rows | remote_starts))
    gross = with_repeats(decisive & is_undone & ~is_way_back) | (remote_rows & spoilt_by_remote)
    named = with_repeats(large & ~is_way_back & ~remote_starts) | (remote_rows & xp.any(large & remote_starts))
    return named, gross


def _is_remote(values: Float[AnyArray, " size"], observed: Values, ordinary: Marks) -> Marks:
    """Which values lie far outside the range of the ordinary observations."""
    low = observed.min(where=ordinary, initial=np.inf)
    high = observed.max(where=ordinary, initial=-np.inf)
    margin = _REMOTE * (high - low)
    return (high > low) & ((values < low - margin) | (values > high + margin))


def _disagree(component: _Component, among: Marks) -> Bool[Array, ""]:
    """Whether these transitions' residuals are correlated with their starts, as they are under a wrong drift."""
    xp = namespace(component)
    centred = lambda values: xp.where(among, values - _mean(values, among), 0)
    products = centred(component.residual) * centred(component.start)
    return xp.sum(products) ** 2 > _DISAGREEMENT**2 * xp.sum(products**2)


def _mean(values: Values, among: Marks) -> Float[Array, ""]:
    return values.sum(where=among) / among.sum().astype(values.dtype)
