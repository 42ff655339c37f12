"""What jumps can do that the diffusion with their mean and covariance doesn't show."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from .. import loops
from ..arrays import AnyArray, Scalar, fetched
from ..model.equation import BackwardEquation
from ..model.jumps import MarkRule
from ..tracing import compiling
from .doubts import ROUGH_MARKS, Doubts
from .particles import PLAIN, Survey
from .rare import Rare

_MOMENT_SHARE = 1e-2  # of the tolerance, within which two rules must agree on a moment of a size
_SURPRISES = np.array([0.0, 18.0, 30.0])  # minus the logarithm of the chance that each group of a survey reaches to
_MOST_IN_A_ROW = 8  # jumps. If more are likely, they add up to the diffusion that the survey follows.
_PLACES = np.concatenate([[0], np.geomspace(1e-2, 1e8, 21), -np.geomspace(1e-2, 1e8, 21)])  # in radii from the centre
_WALKERS = 256
_MOST_EVENTS = {False: 20_000, True: 4_000}  # of a walker: over a finite time, and over an infinite one
_TIME_STEPS = 64  # Rates that read the time are held for at most this share of it.


def doubts_of_marks(equation: BackwardEquation, order: int, rtol: Scalar) -> Doubts:
    """Whether the quadrature over the marks misses a moment of the sizes, up to this `order`."""
    if (jumps := equation.dynamics.jumps) is None or not jumps.marks or not order:
        return {}
    return {ROUGH_MARKS: ~(fetched(_moment_error(equation.bare(), order)) <= _MOMENT_SHARE * rtol)}


@functools.partial(compiling.jit, static_argnums=1)
def _moment_error(equation: BackwardEquation, order: int) -> Float[Array, ""]:
    dynamics, dtype = equation.dynamics, equation.t0.dtype
    assert (jumps := dynamics.jumps) is not None

    def moments(t: AnyArray, x: AnyArray, rule: MarkRule) -> Float[Array, "2 order jumps dim"]:
        sizes = jumps.at(t, x, dynamics.params, rule).sizes
        powers = jnp.stack([jnp.where(jnp.isinf(sizes), 0, sizes) ** power for power in range(1, order + 1)])
        return (jnp.stack([powers, abs(powers)]) * rule.weights.astype(dtype)[None, None, :, None, None]).sum(2)

    def error(t: AnyArray, x: AnyArray) -> Array:
        (found, scale), (check, _) = (moments(t, x, jumps.rule(is_check)) for is_check in (False, True))
        rounding = 64 * np.finfo(dtype).eps
        return jnp.where(scale == 0, 0, abs(found - check) / scale - rounding).max()

    points = equation.region.probes(4)[:4]
    return jax.vmap(jax.vmap(error, (None, 0)), (0, None))(equation.sample_times()[::4], points).max()


@compiling.jit
def with_rare_jumps(equation: BackwardEquation, survey: Survey, loudness: Array) -> Survey:
    """The survey, with its reach extended by the longest runs of jumps that are as likely as its own extremes."""
    dynamics, region, dtype = equation.dynamics, equation.region, equation.t0.dtype
    assert (jumps := dynamics.jumps) is not None
    counts, times = np.arange(1, _MOST_IN_A_ROW + 1, dtype=dtype), equation.sample_times()[::4]
    starts = jnp.stack([survey.quantiles[0], survey.quantiles[2], *region.corners])
    rates = jax.vmap(jax.vmap(jumps.rates, (None, 0, None)), (0, None, None))(times, starts, dynamics.params)
    # Over an infinite time, the jumps that count are those within the memory of the drift.
    memory = 1 / abs(jnp.diag(equation.drift_jacobian(equation.t0, jnp.asarray(survey.median)))).min()
    expected = jnp.minimum(jnp.maximum(rates.max((0, 1)), 0) * jnp.minimum(equation.horizon, 3 * memory), counts[-1])
    run_surprise = -jnp.log(jax.scipy.special.gammainc(counts[:, None], expected[None]))
    spare = loudness**2 * _SURPRISES.astype(dtype)[:, None, None] - run_surprise[None]
    directions = np.concatenate([np.eye(jumps.marks), -np.eye(jumps.marks)] if jumps.marks else [np.zeros((1, 0))])

    def end_of_run(t: AnyArray, start: Array, direction: AnyArray, spare: Array, count: Array, jump: Array) -> Array:
        z = direction * jnp.sqrt(2 * jnp.maximum(spare, 0) / count)

        def step(number: Array, x: Array) -> Array:
            moved = region.clipped(x + jumps.sizes(t, x, dynamics.params, z)[jump])
            return jnp.where((number.astype(dtype) < count) & (spare >= 0) & jnp.isfinite(moved), moved, x)

        return loops.fori_loop(np.int32(0), np.int32(_MOST_IN_A_ROW), step, start)

    runs = jnp.vectorize(end_of_run, signature="(),(d),(m),(),(),()->(d)")
    shape = (len(times), len(starts), len(directions), *spare.shape)
    spread = lambda values, axis, *rest: jnp.broadcast_to(
        jnp.reshape(values, [len(values) if i == axis else 1 for i in range(len(shape))] + list(rest)), (*shape, *rest)
    )
    ends = runs(
        spread(times, 0),
        spread(starts, 1, equation.dim),
        spread(directions.astype(dtype), 2, jumps.marks),
        jnp.broadcast_to(spare[None, None, None], shape),
        spread(counts, 4),
        spread(np.arange(len(expected)), 5),
    )
    is_plain, others = (np.arange(len(spare)) == PLAIN)[:, None], (0, 1, 2, 4, 5)
    return survey._replace(
        lowest=jnp.where(is_plain, survey.lowest, jnp.minimum(survey.lowest, ends.min(others))),
        highest=jnp.where(is_plain, survey.highest, jnp.maximum(survey.highest, ends.max(others))),
    )


@compiling.jit
def has_negative_rates(equation: BackwardEquation) -> Bool[Array, ""]:
    """Whether a rate is negative somewhere in the domain, on lines through the centre or on their diagonals."""
    region, dim, dtype = equation.region, equation.dim, equation.t0.dtype
    lines = np.concatenate([np.eye(dim), np.ones((1, dim)), 1 - 2 * np.eye(dim)])
    offsets = (_PLACES[:, None, None] * lines).reshape(-1, dim).astype(dtype)
    return _is_negative(equation, region.clipped(region.center[None] + region.radius[None] * offsets)).any()


@compiling.jit
def meets_negative_rates(equation: BackwardEquation, rare: Rare) -> Bool[Array, "gains group"]:
    """For each particle, whether a rate is negative at its end or at a corner of the box around its way."""
    places = jnp.stack([rare.lowest, rare.highest, rare.ends])
    return _is_negative(equation, places.reshape(-1, equation.dim)).reshape(places.shape[:-1]).any(0)


def _is_negative(equation: BackwardEquation, x: Float[Array, "points dim"]) -> Bool[Array, " points"]:
    dynamics = equation.dynamics
    assert dynamics.jumps is not None
    at_each = jax.vmap(jax.vmap(dynamics.jumps.rates, (None, 0, None)), (0, None, None))
    return (at_each(equation.sample_times(), x.round() if dynamics.has_counts else x, dynamics.params) < 0).any((0, 2))


class Walks(NamedTuple):
    """A few hundred paths of counts, which show where a table of states must reach."""

    lowest: Float[AnyArray, "walkers dim"]
    highest: Float[AnyArray, "walkers dim"]
    x: Float[AnyArray, "walkers dim"]
    elapsed: Float[AnyArray, " walkers"]


@compiling.jit
def walk(equation: BackwardEquation, starts: Float[Array, "2 dim"], horizon: Array) -> Walks:
    """From these two corners. A walker with too many events stops short of the `horizon`."""
    dynamics, dtype = equation.dynamics, equation.t0.dtype
    assert dynamics.jumps is not None
    steps = np.concatenate([dynamics.jumps.table, np.zeros((1, equation.dim))]).astype(dtype)
    longest = horizon / _TIME_STEPS if equation.varies else jnp.inf
    # A table of fixed numbers, which each walker reads with a stride of its own.
    numbers = np.random.default_rng(0).random((2, 2**14)).astype(dtype)
    strides = 2 * np.random.default_rng(1).permutation(2**13)[:_WALKERS].astype(np.int32) + 1

    def step(state: tuple[Array, Walks]) -> tuple[Array, Walks]:
        count, old = state
        choice, chance = jnp.asarray(numbers)[:, (count + 1) * strides % numbers.shape[1]]
        totals = jnp.cumsum(jax.vmap(dynamics.rates_of_counts)(equation.t0 + old.elapsed, jnp.asarray(old.x)), 1)
        wait = -jnp.log1p(-chance) / totals[:, -1]
        happens = wait < jnp.minimum(longest, horizon - old.elapsed)
        chosen = jnp.where(happens, (totals <= (choice * totals[:, -1])[:, None]).sum(1), len(steps) - 1)
        x, elapsed = old.x + jnp.asarray(steps)[chosen], old.elapsed + jnp.fmin(wait, longest)
        return count + 1, Walks(jnp.minimum(old.lowest, x), jnp.maximum(old.highest, x), x, elapsed)

    is_running = lambda state: (state[0] < _MOST_EVENTS[equation.stationary]) & (state[1].elapsed < horizon).any()
    x = jnp.tile(starts, (_WALKERS // 2, 1))
    return loops.while_loop(is_running, step, (jnp.int32(0), Walks(x, x, x, jnp.zeros(_WALKERS, dtype))))[1]
