"""Where the process goes from the region, roughly: what a basis needs to know before it is placed.

A few hundred particles are stepped with a fixed table of increments, some with the noise amplified so that they reach
the tails. They place the basis, and show whether it holds the paths. No expectation is taken from them.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int
lazy import scipy.linalg

from .. import linalg, loops
from ..arrays import AnyArray, Scalar, namespace, row_sums
from ..model.equation import BackwardEquation
from ..model.region import Points, Region, unit_ball
from ..tracing import compiling

# The particles come in groups, whose noise is amplified by these *gains*. The extremes of the second group lie where
# about 1e-9 of the true paths go, and those of the third well beyond.
GAINS = (1.0, 2.4, 3.2)
PLAIN, LOUD, LOUDEST = range(len(GAINS))
LONGEST_STEP = 1 / 200  # as a share of the time, where the model reads the time
FINISHED = 1 - 1e-5  # the share of the time that rounding may leave a particle at

_GROUP = 96  # particles
_QUANTILE_RANKS = (15, 48, 80)  # in a group, for 16%, 50% and 84%
_ROWS, _ROW_SHIFT = 67, 7  # The table has this many steps. Each pass through it is shifted by so many particles.
_FEWEST_STEPS = 24
# A particle has escaped once it is so many times further out than it began, and grows by so many e-folds in the time.
_ESCAPE_DISTANCE, _ESCAPE_RATE = 1e5, 1e3
# A tail that falls like a power throws single particles absurdly far, so each group is cut at so many widths of the
# bulk. A louder survey is meant to reach much further, and multiplies these by a high power of its loudness.
_FARTHEST, _LOUDNESS_POWER = np.array([1e2, 1e3, 3e4]), 10
_GAIN_STEPS = 50  # The gains are right for about this many steps.
_TARGET_ERROR, _LEAST_FACTOR, _MOST_FACTOR = 0.15, 0.2, 1.6  # of the step size control, whose tolerance is 1
# A step may be wrong by a share of the cloud's width. That width counts as at least a share of the radius, and as more
# for a particle that is far out, by a share of its distance.
_LEAST_WIDTH, _OUTLIER_SHARE = 0.02, 0.3
_FIRST_MOVE = 0.3  # radii, by which the first step moves the fastest particle
_FARTHEST_START = 1e6  # radii from the centre, for Newton's method
_NEWTON_STARTS, _NEWTON_STEPS = 256, 100  # From a million radii away, a cubic drift takes about 40 steps.


class Survey(NamedTuple):
    """What the particles showed."""

    quantiles: Float[AnyArray, "3 dim"]  # 16%, 50% and 84% of the plain particles, at the end
    lowest: Float[AnyArray, "gains dim"]  # the lowest position ever, of each group and the quieter ones
    highest: Float[AnyArray, "gains dim"]
    turning_rate: Float[AnyArray, ""]  # at which the flow rotates
    settled: Bool[AnyArray, ""]  # whether the time is too long, against the model's own, to be stepped through

    @property
    def median(self) -> Float[AnyArray, " dim"]:
        return self.quantiles[1]

    def including(self, corners: Float[AnyArray, "2 dim"]) -> Survey:
        """The survey as if the process also spread from these corners of a box, where they lie beyond its reach."""
        xp, low, high, median = namespace(self, corners), corners[:1], corners[1:], self.median[None]
        lower, higher = (
            xp.minimum(low + (self.lowest - median), self.lowest),
            xp.maximum(high + (self.highest - median), self.highest),
        )
        return self._replace(
            lowest=xp.where(low < self.lowest[LOUD][None], lower, self.lowest),
            highest=xp.where(high > self.highest[LOUD][None], higher, self.highest),
        )

    def bulk_width(self, probes: Points) -> Float[AnyArray, " dim"]:
        """The width of the starts and the bulk of the ends together."""
        xp, (early, _, late) = namespace(self, probes), self.quantiles
        return xp.maximum(late, probes.max(0)) - xp.minimum(early, probes.min(0))

    def reach(self, probes: Points, loudness: float = 1.0) -> tuple[Float[AnyArray, "gains dim"], ...]:
        """The lowest and the highest positions that a box should hold, for each gain."""
        xp, median = namespace(self, probes), self.median[None]
        farthest = self.bulk_width(probes)[None] * _FARTHEST[:, None] * loudness**_LOUDNESS_POWER
        low, high = xp.maximum(self.lowest, median - farthest), xp.minimum(self.highest, median + farthest)
        return xp.minimum(low, probes.min(0)[None]), xp.maximum(high, probes.max(0)[None])


class Particles(NamedTuple):
    """Where each particle has got to. The first group has the model's own noise."""

    steps: Int[Array, ""]
    x: Float[Array, "particles dim"]
    elapsed: Float[Array, "particles 1"]  # as a share of the time, in what `step_particles` returns
    step_size: Float[Array, "particles 1"]
    lowest: Float[Array, "particles dim"]
    highest: Float[Array, "particles dim"]
    crossed: Bool[Array, "particles 2 dim"]  # whether it has met each face
    escaped: Bool[Array, "particles 1"]  # to infinity, or as good as


class Swarm(NamedTuple):
    """Which particles to step, and for how long."""

    gains: tuple[float, ...]
    group: int  # particles for each gain
    fades: bool  # whether the gains fall as the steps add up
    stragglers: float  # The run ends once no more than this share of the particles is still under way.
    most_steps: int


_SURVEYORS = Swarm(GAINS, _GROUP, fades=True, stragglers=0.02, most_steps=1200)


@compiling.jit
def run_particles(equation: BackwardEquation, loudness: Float[Array, ""]) -> Survey:
    """`loudness` multiplies the gains above 1."""
    start = _starts(equation.region)
    end = step_particles(equation, _SURVEYORS, start, loudness)
    by_group = (len(GAINS), _GROUP, equation.dim)
    # The way of a loud particle that explodes is nothing that a basis should hold.
    lost = end.escaped & (np.arange(len(start)) >= _GROUP)[:, None]
    return Survey(
        quantiles=jnp.sort(end.x[:_GROUP], 0)[np.array(_QUANTILE_RANKS)],
        lowest=jax.lax.cummin(jnp.where(lost, start, end.lowest).reshape(by_group).min(1)),
        highest=jax.lax.cummax(jnp.where(lost, start, end.highest).reshape(by_group).max(1)),
        turning_rate=turning_rate(equation, jnp.concatenate([end.x[:_GROUP], start[:_GROUP]])),
        settled=jnp.mean(end.elapsed[:_GROUP]) < 1 / 2,
    )


def step_particles(
    equation: BackwardEquation, swarm: Swarm, start: Float[Array, "particles dim"], loudness: Scalar = 1.0
) -> Particles:
    """Heun steps, each particle with a step size of its own."""
    dynamics, region, dtype, group = equation.dynamics, equation.region, equation.t0.dtype, swarm.group
    radius = region.radius[None]
    horizon = jnp.minimum(equation.horizon, jnp.finfo(dtype).max ** 0.5)
    longest = horizon * LONGEST_STEP if equation.varies else horizon / _FEWEST_STEPS
    gains = np.repeat(np.asarray(swarm.gains, dtype), group)[:, None]
    half = np.random.default_rng(0).standard_normal((_ROWS, group // 2, dynamics.sources)).astype(dtype)
    normals = jnp.asarray(np.concatenate([half, -half], 1))

    def drift_and_kick(elapsed: Array, x: Array, dw: Array) -> tuple[Array, Array]:
        drift, noise, _ = jax.vmap(dynamics.at)(equation.t0 + elapsed[:, 0], x)
        return drift, row_sums(noise * dw[:, None]) if dynamics.correlated else noise * dw

    def reflected(x: Array) -> Array:
        return region.clipped(2 * region.clipped(x) - x)

    def step(old: Particles) -> Particles:
        x, h = old.x, jnp.minimum(old.step_size, horizon - old.elapsed)
        # The extremes of more steps lie further out, so the gain falls to hold their probability about level.
        fading = jnp.sqrt(math.log(_GAIN_STEPS) / jnp.log(_GAIN_STEPS + 3 * old.steps.astype(dtype)))
        gain = gains * jnp.where(gains > 1, loudness * fading, 1) if swarm.fades else gains
        row = jnp.roll(normals[old.steps % _ROWS], _ROW_SHIFT * (old.steps // _ROWS), 0)
        dw = gain * jnp.sqrt(h) * jnp.tile(row, (len(swarm.gains), 1))

        drift, kick = drift_and_kick(old.elapsed, x, dw)
        next_drift, next_kick = drift_and_kick(old.elapsed + h, reflected(x + h * drift + kick), dw)
        # The added noise is of Stratonovich's kind, so that it doesn't drag a multiplicative model toward 0.
        moved = x + h * (drift + next_drift) / 2 + kick + (next_kick - kick) * (1 - gain**-2) / 2

        plain = x[:group]
        width, distance = jnp.std(plain, 0)[None], jnp.abs(x - jnp.mean(plain, 0)[None])
        spread = jnp.maximum(width, _LEAST_WIDTH * radius) + _OUTLIER_SHARE * distance
        # The change of the noise counts against the noise itself, so that a path doesn't jump over a zero of it.
        change = jnp.abs(next_kick - kick) / (jnp.abs(kick) + 1e-3 * spread)
        error = jnp.max(2 * h * jnp.abs(next_drift - drift) / spread + change**2, -1, keepdims=True)
        accept = (error < 1) & jnp.isfinite(moved).all(-1, keepdims=True)
        factor = jnp.clip(jnp.sqrt(_TARGET_ERROR / error), _LEAST_FACTOR, _MOST_FACTOR)
        x = jnp.where(accept, reflected(moved), x)
        crossing = jnp.stack([moved < region.lower[None], moved > region.upper[None]], 1) & accept[..., None]
        # Far out and growing ever faster, a particle is sure to explode.
        is_far = jnp.abs(x) > _ESCAPE_DISTANCE * (jnp.abs(start) + radius)
        escaped = old.escaped | (is_far & (drift / x * horizon > _ESCAPE_RATE)).any(-1, keepdims=True)
        return Particles(
            steps=old.steps + 1,
            x=x,
            elapsed=jnp.where(escaped, horizon, jnp.where(accept, old.elapsed + h, old.elapsed)),
            step_size=jnp.minimum(h * jnp.where(jnp.isfinite(error), factor, _LEAST_FACTOR), longest),
            lowest=jnp.minimum(old.lowest, x),
            highest=jnp.maximum(old.highest, x),
            crossed=old.crossed | crossing,
            escaped=escaped,
        )

    def is_running(particles: Particles) -> Array:
        under_way = particles.elapsed < horizon * FINISHED
        return (jnp.mean(under_way) > swarm.stragglers) & (particles.steps < swarm.most_steps)

    drift, variance = dynamics.marginals(equation.t0, start[:group])
    fastest = jnp.max(jnp.nan_to_num(jnp.abs(drift) / radius + variance / radius**2, posinf=0))  # in radii per time
    zeros, uncrossed = jnp.zeros((len(start), 1), dtype), jnp.zeros((len(start), 2, equation.dim), bool)
    first_step = zeros + jnp.minimum(horizon / _FEWEST_STEPS, _FIRST_MOVE / fastest)
    first = Particles(jnp.zeros((), int), start, zeros, first_step, start, start, uncrossed, zeros > 0)
    end = loops.while_loop(is_running, step, first)
    return end._replace(elapsed=jnp.where(horizon > 0, end.elapsed / horizon, 1))


def _starts(region: Region) -> Float[Array, "particles dim"]:
    """The plain group is spread over the region, and the louder ones start on its rim."""
    probes, rim = jnp.asarray(region.probes()), on_rim(region, _GROUP)
    return jnp.concatenate([probes[np.linspace(0, len(probes) - 1, _GROUP).astype(int)], rim, rim])


def on_rim(region: Region, count: int) -> Float[Array, "count dim"]:
    """Points that are spread over the region's rim."""
    outward = np.argsort(-np.linalg.norm(unit_ball(region.dim), axis=1).round(6), kind="stable")
    return jnp.asarray(region.probes())[np.resize(outward[: 8 if region.dim == 1 else _GROUP], count)]


def turning_rate(equation: BackwardEquation, x: Points) -> Float[Array, ""]:
    """The imaginary part ω of the eigenvalues of the drift's Jacobian J, at those points where it is large.

    In two dimensions 2ω² = (tr J)²/2 − tr J², and the same formula serves as a guide in more.
    """
    jacobians = jax.vmap(lambda x: equation.drift_jacobian(equation.t0, x))(x)
    traces = jnp.diagonal(jacobians, axis1=1, axis2=2).sum(-1)
    squares = (traces**2 / equation.dim - jnp.sum(jacobians * jacobians.mT, (1, 2))) / 2
    return jnp.sqrt(jnp.mean(jnp.nan_to_num(jnp.maximum(squares, 0), posinf=0) ** 2)) ** 0.5


@compiling.jit
def equilibria(equation: BackwardEquation) -> Float[Array, "2 dim"]:
    """The corners of a box around the zeros of the drift that Newton's method finds from starts near and far.

    Over a long time the process visits every well, also one behind a barrier that no particle crosses.
    """
    region, dim, t0 = equation.region, equation.dim, equation.t0
    directions = unit_ball(dim, 2)[::2] if dim == 1 else unit_ball(dim, 96)[64:]
    offsets = np.resize(directions, (_NEWTON_STARTS, dim)) * np.geomspace(0.5, _FARTHEST_START, _NEWTON_STARTS)[:, None]
    # A total that jumps conserve would leave the Jacobian singular, so it is drawn to its value at the start.
    on_totals = np.zeros((dim, dim), t0.dtype)
    if equation.dynamics.jumps is not None and equation.dynamics.has_counts:
        totals = scipy.linalg.null_space(equation.dynamics.jumps.table)
        on_totals = (totals @ totals.T).astype(t0.dtype)

    @jax.vmap
    def newton_move(x: Array) -> Array:
        residual = equation.dynamics.at(t0, x).drift - (on_totals * (x - region.center)[None]).sum(1)
        return linalg.solve(equation.drift_jacobian(t0, x) - on_totals, residual)

    def newton(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        move = newton_move(state[0])
        return state[0] - move, move

    start = region.clipped(region.center[None] + region.radius[None] * offsets.astype(region.radius.dtype))
    x, last_move = loops.fori_loop(0, _NEWTON_STEPS, newton, (start, start))
    found = ((jnp.abs(last_move) <= 1e-4 * region.radius[None]).all(-1) & region.in_domain(x))[:, None]
    return jnp.stack([jnp.where(found, x, jnp.inf).min(0), jnp.where(found, x, -jnp.inf).max(0)])
