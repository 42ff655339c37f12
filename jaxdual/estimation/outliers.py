"""Finds the rows that a model can't explain, and whether they have spoilt the fit.

One wrong record, such as −999 for a missing value, inflates the fitted noise until its own residual looks modest. So
each residual is compared with the spread of the others, not with 1. Honest data have large residuals too, and those are
only named. A row is *gross* if it also decides the fit and stands apart from the series: the next move undoes it, or it
lies far outside the range of the rest. Each component of the state is judged by itself.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from ..arrays import AnyArray
from ..tracing.tracers import in_any_member
from .diagnostics import LEVEL
from .transitions import Transitions

Values = Float[Array, "size"]
Marks = Bool[Array, "size"]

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

    rows: Bool[Array, " rows"]
    gross: Bool[Array, ""]


class _Component(NamedTuple):
    """One component of the state. Entry i of each array belongs to the transition into row i."""

    observed: Values
    start: Float[AnyArray, " size"]
    move: Values  # 0 where there is no transition
    residual: Values
    counted: Marks  # Standstills are left out, or rounded data would have a spread of 0.


@jax.jit
def find_outliers(
    data: Transitions, xs: Float[Array, "rows dim"], residuals: Float[Array, "dim size"], used: Marks
) -> Outliers:
    """Judge the rows `xs` by the standardised residuals of the transitions that a fit has `used`."""
    observed = jnp.pad(xs.T, ((0, 0), (0, used.size - len(xs))), constant_values=jnp.nan)
    move = data.masked(data.end - data.start)
    counted = used[None] & (move != 0) & jnp.isfinite(residuals)
    named, gross = jax.vmap(_judge)(_Component(observed, data.start, move, residuals, counted))
    return Outliers(jnp.where(gross.any(), gross, named).any(0)[: len(xs)], gross.any())


def _judge(component: _Component) -> tuple[Marks, Marks]:
    """The rows to name, and those that are gross."""
    observed, start, move, residual, counted = component
    count = counted.sum().astype(residual.dtype)
    widest = _limit(count, mean_excess=1.0)  # as for an exponential law, which CIR's transitions come near
    sample = _spread_over(counted)
    usual_size = lambda values: _quantile(jnp.abs(values[sample]), 0.25) / _NORMAL_QUARTILE
    deviation = jnp.where(counted, jnp.abs(residual - _quantile(residual[sample], 0.5)), 0)
    first_spread = usual_size(deviation)

    def examine() -> tuple[Marks, Marks]:
        size = deviation / _spread_of_the_bulk(deviation, counted, widest, first_spread)
        tail = (size > _TAIL) & (size <= widest)
        # A tail that has few members is taken to be nearer the exponential one.
        mean_excess = (jnp.sum(size - _TAIL, where=tail) + _FEW) / (tail.sum().astype(size.dtype) + _FEW)
        limit = jnp.clip(_limit(count, mean_excess), _LEAST_LIMIT, widest)
        is_leap = jnp.abs(move) > _LEAP * usual_size(move)
        large = (size > limit) & (is_leap | (jnp.abs(residual) > limit))
        huge = large & (size > _GROSS * widest)
        is_decisive = jnp.sum(deviation**2, where=huge) > _DECISIVE * jnp.sum(deviation**2)
        return _blame(component, large, huge & is_decisive)

    has_remote_start = jnp.any(counted & _is_remote(start, observed, counted))
    suspect = has_remote_start | jnp.any(deviation > _LEAST_LIMIT * first_spread)
    nothing = jnp.zeros_like(counted)
    return jax.lax.cond(in_any_member(suspect), examine, lambda: (nothing, nothing))


def _limit(count: Float[Array, ""], mean_excess: Float[Array, ""] | float) -> Float[Array, ""]:
    """What the largest of so many residuals passes with the chance `LEVEL`, if their tail falls exponentially."""
    in_tail = 0.05 * count  # beyond 2 spreads, for a normal law and for an exponential one
    return (_TAIL + mean_excess * jnp.log(in_tail / LEVEL)) * (1 + (_FEW / count) ** 2)


def _quantile(sample: Float[Array, " sample"], share: float) -> Float[Array, ""]:
    """The least value with this share of the sample at or below it. For so few, counting is faster than XLA's sort."""
    ranks = jnp.sum(sample[None] <= sample[:, None], 1, dtype=jnp.int32)
    return jnp.min(sample, where=ranks >= math.ceil(share * len(sample)), initial=jnp.inf)


def _spread_over(marks: Marks) -> Int[Array, " sample"]:
    """The positions of some marked entries, at even steps among them."""
    tally = jnp.cumsum(marks, dtype=jnp.int32)
    shares = (np.arange(_SAMPLE, dtype=np.float32) + 0.5) / _SAMPLE
    return jnp.searchsorted(tally, (shares * tally[-1].astype(jnp.float32)).astype(jnp.int32), "right")


def _spread_of_the_bulk(deviation: Values, counted: Marks, limit: Array, spread: Array) -> Array:
    """The root mean square of the deviations that lie within `limit` times itself.

    It is raised from below, so it takes in a heavy tail step by step, and stops at a wide gap.
    """

    def widen(spreads: tuple[Array, Array]) -> tuple[Array, Array]:
        inside = counted & (deviation <= limit * spreads[1])
        return spreads[1], jnp.sqrt(jnp.mean(deviation**2, where=inside))

    return jax.lax.while_loop(lambda spreads: spreads[1] > spreads[0], widen, widen((spread, spread)))[1]


def _blame(component: _Component, large: Marks, decisive: Marks) -> tuple[Marks, Marks]:
    """From transitions with large residuals, and those of them that decide the fit, to the rows at fault."""
    observed, start, move, _, counted = component
    index, moved = jnp.arange(move.size), move != 0
    latest = jax.lax.cummax(jnp.where(moved, index, 0))  # the last move up to each row
    following = jnp.roll(jax.lax.cummin(jnp.where(moved, index, move.size - 1), reverse=True), -1)
    is_undone = (start[following] == observed) & (jnp.abs(move + move[following]) < _UNDONE * jnp.abs(move))
    is_way_back = jnp.roll((large & is_undone)[latest], 1)
    with_repeats = lambda marks: marks[latest] & (observed == observed[latest])

    ordinary = counted & ~large
    remote_rows = _is_remote(observed, observed, ordinary)
    remote_starts = counted & _is_remote(start, observed, ordinary)
    # A remote first row has no residual, and the fit bends to explain the move from it. The other rows then object.
    is_bent = remote_starts.any() & _disagree(component, ordinary & ~remote_starts)
    spoilt_by_remote = is_bent | jnp.any(decisive & (remote_rows | remote_starts))
    gross = with_repeats(decisive & is_undone & ~is_way_back) | (remote_rows & spoilt_by_remote)
    named = with_repeats(large & ~is_way_back & ~remote_starts) | (remote_rows & jnp.any(large & remote_starts))
    return named, gross


def _is_remote(values: Float[AnyArray, " size"], observed: Values, ordinary: Marks) -> Marks:
    """Which values lie far outside the range of the ordinary observations."""
    low = jnp.min(observed, where=ordinary, initial=jnp.inf)
    high = jnp.max(observed, where=ordinary, initial=-jnp.inf)
    margin = _REMOTE * (high - low)
    return (high > low) & ((values < low - margin) | (values > high + margin))


def _disagree(component: _Component, among: Marks) -> Bool[Array, ""]:
    """Whether these transitions' residuals are correlated with their starts, as they are under a wrong drift."""
    centred = lambda values: jnp.where(among, values - jnp.mean(values, where=among), 0)
    products = centred(component.residual) * centred(component.start)
    return jnp.sum(products) ** 2 > _DISAGREEMENT**2 * jnp.sum(products**2)
