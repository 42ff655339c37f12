"""What a search learns of a model before it filters: where the states are, and whether they settle."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ..arrays import AnyArray, real_dtype, take
from ..data.record import Record, Row
from ..model.observations import Exact, WithMoments
from ..model.spread import fastest_rate
from ..sampling.faces import ends
from ..tracing import compiling
from .kalman import Move, rates_at
from .particles import STEPS_PER_LEG, wandered
from .plan import Origin, Start
from .space import StateSpace

States = Float[np.ndarray, "points dim"]

POINTS = 512  # at which a model is read at once, so that one program serves every reading
_SAMPLED_ROWS = 32
_DISTANCES = np.geomspace(1e-8, 1e9, POINTS // 2 - 1)  # They are 17% apart.
_VAGUE = 1e3  # A flat law is stood in for by a normal one so many times wider than the data.
_TAIL = 1e-7  # of a stationary law, on each side of its range
_FARTHEST = 1e15  # A line is read from the inverse of this distance to this one.
_NEGLIGIBLE, _NOT_FALLING = 1e-6, 0.8  # Extinction that holds less mass than the first is too rare to matter.
_SHARE_OF_A_TIME_SCALE = 0.25  # for a step of paths that are to settle
_MOST_ROUNDS = 12  # Each is twice as long as the last, which makes 65,000 steps in all.
_LATER = 8  # A law is compared with that so many times earlier. A random walk's distribution then moves by 0.23,
_SETTLED = 0.12  # and two samples of one law differ by this once in a thousand times.
_MOST_LOST = 0.02  # the share of paths that may blow up


class Settled(NamedTuple):
    """A stationary law."""

    sample: States
    reach: Float[np.ndarray, "2 dim"]  # It has almost no mass beyond.
    time: float  # in which paths reach it
    step: float  # that they can take


class Survey(NamedTuple):
    start: Start
    anchor: Float[np.ndarray, " dim"]  # a state that could have given the data
    settled: Settled | None


def survey(space: StateSpace, record: Record) -> Survey:
    """Without `initial`, series start from the stationary law. If there is none, or no observation, it is flat."""
    if space.initial is not None:
        return Survey(Start(Origin.GIVEN.value), np.asarray(space.initial(space.params)[0]), None)
    anchor = _anchor(space, record)
    is_conditional = isinstance(space.observation, Exact) and record.rows.seen.all(1).any()
    settle = _along_the_line if space.dim == 1 else _by_paths
    settled = None if is_conditional or space.form.varies else settle(space, anchor, float(np.median(record.gaps)))
    numbers = lambda mean, covariance: (tuple(mean.tolist()), tuple(map(tuple, np.atleast_2d(covariance).tolist())))
    if settled is None:
        sizes = np.abs(anchor) + np.abs(record.rows.y).max() * (anchor == 0) + np.ptp(record.rows.y)
        law = numbers(anchor, np.diag((_VAGUE * np.where(sizes > 0, sizes, 1)) ** 2))
        return Survey(Start(Origin.FLAT.value, *law), anchor, None)
    law = numbers(settled.sample.mean(0), np.cov(settled.sample.T))
    return Survey(Start(Origin.STATIONARY.value, *law, settled.time, settled.step), anchor, settled)


def read_at(space: StateSpace, states: States, times: np.ndarray | float = 0.0) -> Move:
    """The model linearised at each of these states, along a first axis."""
    times, found = np.broadcast_to(times, len(states)), []
    for rows in np.resize(np.arange(len(states)), (-(-len(states) // POINTS), POINTS)):
        found.append(_rates(space, times[rows].astype(real_dtype()), states[rows].astype(real_dtype())))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(states)], *found)


def fastest_rate_at(space: StateSpace, states: States, times: np.ndarray | float = 0.0) -> float:
    """The rate that nine in ten of these states stay below."""
    rates = fastest_rate(read_at(space, states, times).change.transpose(1, 2, 0))
    return float(np.quantile(np.nan_to_num(rates, posinf=0), 0.9))


def natural_ends(space: StateSpace, anchor: Float[np.ndarray, " dim"]) -> Float[np.ndarray, "2 dim"]:
    """The faces, and 0 on each axis where the model as written keeps paths from crossing it, as noise σx does."""
    on_zero = read_at(space, np.where(np.eye(space.dim, dtype=bool), 0, anchor[None]))
    is_silent = np.einsum("iii->i", on_zero.covariance) == 0
    has_noise = read_at(space, anchor[None]).covariance[0].diagonal() > 0
    is_barrier = is_silent & has_noise & (on_zero.shift.diagonal() * anchor >= 0)
    found = ends(space.sde).astype(float)
    found[0, is_barrier & (anchor > 0) & (found[0] < 0)] = 0
    found[1, is_barrier & (anchor < 0) & (found[1] > 0)] = 0
    return found


@compiling.filter_jit
def _rates(space: StateSpace, times: AnyArray, states: AnyArray) -> Move:
    return jax.vmap(lambda t, x: rates_at(space.sde, t, x))(times, states)


def _anchor(space: StateSpace, record: Record) -> Float[np.ndarray, " dim"]:
    """The state that best explains a sample of the rows, found one axis at a time."""
    (seen,) = np.nonzero(record.valid)
    rows = take(record.rows, seen[np.linspace(0, len(seen) - 1, _SAMPLED_ROWS).astype(int)])
    lower, upper = ends(space.sde)
    with np.errstate(invalid="ignore"):
        best = np.where(np.isfinite(upper - lower), (lower + upper) / 2, np.clip(0, lower + 1, upper - 1))
    for axis in np.tile(np.arange(space.dim), 3):
        trials = np.repeat(best[None], POINTS, 0)
        trials[:, axis] += np.concatenate([[0, 0], _DISTANCES, -_DISTANCES])
        misfits = np.nan_to_num(_misfits(space, rows, trials.astype(real_dtype())), nan=np.inf, posinf=np.inf)
        best = trials[np.argmin(np.where(((trials > lower) & (trials < upper)).all(1), misfits, np.inf))]
    return best


@compiling.filter_jit
def _misfits(space: StateSpace, rows: Row, states: Float[AnyArray, "points dim"]) -> Float[Array, " points"]:
    def misfit(row: Row, x: Array) -> Array:
        if not space.form.is_told_by_means:
            return -space.log_density(row, x)
        assert isinstance(space.observation, WithMoments)
        return jnp.sum(jnp.where(row.seen, jnp.abs(space.observation.mean(row.time, x, space.params) - row.y), 0))

    return jax.vmap(jax.vmap(misfit, (0, None)), (None, 0))(rows, jnp.asarray(states)).sum(1)


def _along_the_line(space: StateSpace, anchor: Float[np.ndarray, "1"], gap: float) -> Settled | None:
    """In 1 dimension the stationary density is exp(∫ 2a/σ²) / σ². It is read about the anchor, then its own median."""
    limits, center = natural_ends(space, anchor)[:, 0], anchor[0]
    distances = np.geomspace(1 / _FARTHEST, _FARTHEST, 3 * POINTS)
    for _ in range(2):
        origins = np.append(limits[np.isfinite(limits)], center)
        x = np.unique(origins[:, None] + np.concatenate([-distances, distances])[None])
        x = x[(x > limits[0]) & (x < limits[1])]
        if not np.isfinite(totals := _distribution(space, x, center)).all():
            return None
        center = np.interp(0.5, totals, x)
    if any(_diverges(x, totals, limits[side], side) for side in (0, 1)):
        return None
    sample = np.interp((np.arange(POINTS) + 0.5) / POINTS, totals, x)[:, None]
    time = float(sample.var() / read_at(space, sample).covariance.mean())
    step = _SHARE_OF_A_TIME_SCALE / max(fastest_rate_at(space, sample), 1 / time)
    return Settled(sample, np.interp([_TAIL, 1 - _TAIL], totals, x)[:, None], 8 * time, min(step, gap))


def _diverges(x: np.ndarray, totals: np.ndarray, limit: float, side: int) -> bool:
    """Whether the last two decades toward one end of the line hold some mass, and about as much as the two before."""
    outward, decades = 2 * side - 1, np.array([1e2, 1e4])
    if np.isfinite(limit):
        edges = limit - outward * decades * max(1 / _FARTHEST, np.spacing(abs(limit)))
    else:
        edges = outward * _FARTHEST / decades
    last, both = np.abs(np.interp(edges, x, totals) - side)
    return bool(last > _NEGLIGIBLE and last > _NOT_FALLING * (both - last))


def _distribution(space: StateSpace, x: Float[np.ndarray, " points"], center: float) -> Float[np.ndarray, " points"]:
    """The stationary distribution function at these rising points. The integral starts at `center`."""
    rates, middle = read_at(space, x[:, None]), np.searchsorted(x, center)
    with np.errstate(all="ignore"):
        variance = rates.covariance[:, 0, 0].astype(float)
        slope = np.clip(2 * rates.shift[:, 0] / variance, -1e100, 1e100)
        rises = np.diff(x) * (slope[1:] + slope[:-1]) / 2
        potential = np.concatenate([-np.cumsum(rises[:middle][::-1])[::-1], [0], np.cumsum(rises[middle:])])
        log_masses = potential - np.log(variance) + np.log(np.gradient(x))
        log_masses = np.where(np.isnan(log_masses), -np.inf, log_masses)
        totals = np.cumsum(np.exp(log_masses - log_masses.max()))
        return totals / totals[-1]


_wandered: Callable[..., Array] = compiling.filter_jit(wandered)


def _by_paths(space: StateSpace, anchor: Float[np.ndarray, " dim"], gap: float) -> Settled | None:
    """Follow paths from the anchor until their law stands still."""
    states, step, elapsed = np.repeat(anchor[None], POINTS, 0).astype(real_dtype()), gap / 16, 0.0
    history: list[tuple[float, States]] = []
    for number in range(_MOST_ROUNDS):
        step, legs = min(2 * step, _SHARE_OF_A_TIME_SCALE / (fastest_rate_at(space, states) + 1e-300)), 2**number
        lengths = np.asarray(step, real_dtype()), np.asarray(legs, np.int32)
        states = np.asarray(_wandered(space.sde, states, *lengths, np.full(2, number, np.uint32)))
        is_kept = (np.abs(states) < 1e30).all(1)
        if is_kept.mean() < 1 - _MOST_LOST:
            return None
        states, elapsed = np.resize(states[is_kept], states.shape), elapsed + STEPS_PER_LEG * legs * step
        earlier = [(time, sample) for time, sample in history if time <= elapsed / _LATER]
        history.append((elapsed, states))
        # Paths may pass between two wells too seldom for the shares to settle. In the end it is enough that they stay.
        is_last = number == _MOST_ROUNDS - 1
        if earlier and (_distance(states, earlier[-1][1]) < _SETTLED or (is_last and _stays(states, earlier[-1][1]))):
            quartiles = np.quantile(states, [0.25, 0.5, 0.75], axis=0)
            if np.any(quartiles[2] - quartiles[0] <= 1e-12 * np.abs(quartiles[1]) + 1e-100):
                return None  # The paths have come to rest, as after an epidemic.
            # The extremes of so many normals lie 3 deviations out, and the tail beyond 4.5 is negligible.
            both = np.concatenate([states, earlier[-1][1]])
            reach = quartiles[1] + 1.4 * (np.quantile(both, [0.001, 0.999], axis=0) - quartiles[1])
            return Settled(states, np.clip(reach, *ends(space.sde)), earlier[-1][0], step)
    return None


def _stays(later: States, earlier: States) -> bool:
    """Whether the range that holds most paths has hardly grown or moved, where a random walk's would have tripled."""
    now, before = (np.quantile(sample, [0.02, 0.98], axis=0) for sample in (later, earlier))
    return bool(np.all(np.abs(now - before) < (before[1] - before[0]) / 4))


def _distance(one: States, other: States) -> float:
    """The largest gap between two samples' distribution functions, over the axes."""
    ranks = lambda sample, at: np.searchsorted(np.sort(sample), at, "right") / len(sample)
    return max(np.abs(ranks(a, b) - ranks(b, b)).max() for a, b in zip(one.T, other.T, strict=True))
