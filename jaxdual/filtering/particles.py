"""The particle filter, which gives the true likelihood of any model to within a sampling error."""

import dataclasses
import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from .. import loops
from ..arrays import AnyArray, Scalar, matmul, namespace, real_dtype, take
from ..data.record import Record, Row
from ..model.sde import SDE
from ..sampling.faces import ends
from ..sampling.grid import Grid
from ..sampling.noise import normal_pairs, threefry
from ..sampling.stepper import EULER, integrate, noise_width
from ..tracing import inlining
from .belief import sampled_posterior
from .gaussian import WORK_PER_NORMAL, GaussianPlan, carried
from .guide import guided
from .loop import Filter, Points, Step, Tilt, Watch
from .plan import NOISE_BOUND, Evaluation, Origin, Seed, Smoothed, StartedPlan, deviations_of, smoothed_moments
from .small import root
from .space import StateSpace

RUNS = 8  # independent ones, whose spread gives the sampling error
_STRETCHES, _SHORTEST_STRETCH = 32, 8  # A run is cut into stretches whose errors are nearly independent.
_LONG_SERIES = 250  # rows. Beyond so many the tolerance grows, so that the particles needed don't.
STEPS_PER_LEG, _MOST_LEGS = 16, 64  # of the paths that settle into the stationary law
_WORK_PER_PARTICLE, _WORK_PER_ROW, _GUIDED_PASSES = 2.5e-8, 2e-5, 5
_WORK_PER_EVENT, _IDLE_EVENTS = 2e-8, 16  # A path waits about as long as so many jumps take for the slowest one.


def branched(seed: Seed, number: Int[AnyArray, ""] | int) -> Array:
    """One of many independent seeds."""
    return jnp.stack(threefry(jnp.asarray(seed), jnp.asarray(number, jnp.uint32), np.asarray(2**32 - 1, np.uint32)))


def normals_for(seed: Seed, shape: tuple[int, ...], paths: int) -> Float[Array, "*shape paths"]:
    """Independent normals. The last axis is contiguous, so that each step vectorises along it."""
    count = math.prod(shape)
    pairs = normal_pairs(
        seed, np.arange(paths, dtype=np.uint32)[None], np.arange(-(-count // 2), dtype=np.uint32)[:, None]
    )
    pairs = jax.lax.optimization_barrier(pairs)  # Otherwise XLA draws each pair twice.
    return jnp.concatenate([pairs.real, pairs.imag])[:count].reshape(*shape, paths).astype(real_dtype())


def wandered(sde: SDE, states: Float[Array, "paths dim"], step: Scalar, legs: Int[Array, ""], seed: Seed) -> Array:
    """Where paths are after so many legs, each of `STEPS_PER_LEG` steps, under a model that doesn't read the time."""

    def one_leg(number: Array, states: Array) -> Array:
        normals = normals_for(branched(seed, number), (STEPS_PER_LEG, noise_width(sde)), len(states))
        return carried(sde, 0.0, STEPS_PER_LEG * step, states, normals)

    return loops.fori_loop(jnp.int32(0), legs, one_leg, states)


def legs_for(time: Scalar, step: Scalar) -> Int[Array, ""]:
    return namespace(time, step).ceil(time / (STEPS_PER_LEG * step)).astype(np.int32)


def with_jumps(sde: SDE, t: Scalar, span: Scalar, steps: Int[AnyArray, ""] | int, states: Array, seed: Seed) -> Array:
    """Where paths of a model with jumps end, that leave `states` at the time t."""
    gaps, yes = jnp.asarray(span, states.dtype)[None], jnp.asarray(True)
    taken = jnp.stack([jnp.int32(0), jnp.asarray(steps, jnp.int32)])
    grid = Grid(t + jnp.append(0, gaps), gaps, taken, taken[1], 0 * gaps[0], yes, yes)
    starts = states.round() if sde.has_counts else states
    return integrate(sde, EULER, grid, jnp.asarray(seed), starts, np.arange(len(states), dtype=np.int32))[0][:, 0]


class _Weighed(NamedTuple):
    """The particles of one row."""

    predicted: Float[Array, "particles dim"]  # a sample from the law before the row is seen
    states: Float[Array, "particles dim"]
    log_weights: Float[Array, " particles"]


class Particles(Filter[Points]):
    """`settled` is a sample from the stationary law, if series start from that."""

    plan: "ParticlePlan"
    seed: Seed
    settled: Float[Array, "particles dim"] | None

    def blank(self) -> Points:
        count, mean = self.plan.particles, self.plan.start.belief(self.space).mean
        return Points(jnp.full(count, 1 / count, mean.dtype), jnp.broadcast_to(mean[None], (count, len(mean))))

    def advance(self, law: Points, row: Row) -> Step[Points]:
        seed, count = branched(self.seed, row.number), self.plan.particles
        ancestors = _resampled(
            jax.lax.stop_gradient(law.weights), branched(seed, 0)[0].astype(row.gap.dtype) * 2.0**-32
        )
        # This factor is 1, and carries the derivatives by earlier tilts down the line of descent.
        inherited = jnp.where(row.first, 1, law.weights[ancestors] / jax.lax.stop_gradient(law.weights[ancestors]))
        states = jax.lax.stop_gradient(law.states[ancestors])
        if self.settled is not None:
            # A first row gets a gap of its own, which leaves the stationary law as it is and gives a guide room to act.
            gap = jnp.where(row.first, self.plan.steps * self.plan.start.step, row.gap)
            found = self._moved(jnp.where(row.first, self.settled, states), row._replace(gap=gap), seed)
        else:
            found = jax.lax.cond(row.first, lambda: self._begun(row, seed), lambda: self._moved(states, row, seed))
        highest = found.log_weights.max()
        weights = inherited * jnp.exp(found.log_weights - highest)
        evidence = self.plan.start.counted(highest + jnp.log(weights.mean()), row.first)
        predicted = Points(jnp.full_like(weights, 1 / count), found.predicted)
        return Step(predicted, Points(weights / weights.sum(), found.states), evidence)

    def points(self, law: Points) -> Points:
        return law

    def tilted(self, law: Points, tilt: Tilt) -> tuple[Points, Array]:
        weights = law.weights * tilt.factors(law)
        return Points(weights / weights.sum(), law.states), jnp.log(weights.sum())

    def _begun(self, row: Row, seed: Seed) -> _Weighed:
        prior, normals = self.plan.start.belief(self.space), normals_for(seed, (self.space.dim,), self.plan.particles).T
        predicted = prior.mean[None] + matmul(normals, root(prior.covariance).T)
        if self.plan.start.origin == Origin.GIVEN and not self.plan.is_guided:
            states = jnp.clip(predicted, *ends(self.space.sde)[:, None])
            states = states.round() if self.space.process.has_counts else states
            return _Weighed(states, states, jax.vmap(lambda x: self.space.log_density(row, x))(states))
        return _Weighed(predicted, *sampled_posterior(self.space, prior, row, normals))

    def _moved(self, states: Array, row: Row, seed: Seed) -> _Weighed:
        sde = self.space.process
        if sde.jumps is None:
            normals = normals_for(seed, (self.plan.steps, noise_width(sde)), len(states))
            predicted = carried(sde, row.time - row.gap, row.gap, states, normals)
        else:
            predicted = with_jumps(sde, row.time - row.gap, row.gap, self.plan.steps, states, seed)
        if self.plan.is_guided:
            noise = normals_for(branched(seed, 1), row.y.shape, len(states))
            moved, log_weights = guided(self.space, row, states, normals, noise, self.plan.is_check)
        else:
            moved, log_weights = predicted, jax.vmap(lambda x: self.space.log_density(row, x))(predicted)
        is_lost = ~jnp.isfinite(moved).all(1)  # A path that blows up can't have given the row.
        safe = lambda found: jnp.where(jnp.isfinite(found), found, states)
        return _Weighed(safe(predicted), safe(moved), jnp.where(is_lost, -jnp.inf, log_weights))


def _resampled(weights: Float[Array, " particles"], offset: Array) -> Int[Array, " particles"]:
    """Systematic resampling: the ancestor of each new particle."""
    count, totals = len(weights), jnp.cumsum(weights)
    offspring_so_far = jnp.floor(count * (totals[:-1] / totals[-1]) + offset).astype(jnp.int32)
    return jnp.cumsum(jnp.zeros(count, jnp.int32).at[offspring_so_far].add(1, mode="drop", indices_are_sorted=True))


class ParticlePlan(StartedPlan):
    """`RUNS` runs of so many `particles`, with so many `steps` in each gap."""

    default_tolerance, smoothing_tolerance = 0.5, 0.3
    is_smooth = False

    steps: int = eqx.field(static=True)
    particles: int = eqx.field(static=True)
    is_guided: bool = eqx.field(static=True)
    is_check: bool = eqx.field(static=True, default=False)
    events: float = 0.0  # about how many jumps a path has in a gap

    def filter(self, space: StateSpace, record: Record, seed: Seed) -> Particles:
        if self.start.origin != Origin.STATIONARY:
            return Particles(space, self, seed, None)
        prior, own = self.start.belief(space), branched(seed, 2**31 - 1)
        states = prior.mean[None] + matmul(normals_for(own, (space.dim,), self.particles).T, root(prior.covariance).T)
        states = jnp.clip(states, *ends(space.sde)[:, None])
        legs = jnp.minimum(legs_for(jnp.asarray(self.start.settling), jnp.asarray(self.start.step)), _MOST_LEGS)
        if space.with_jumps is not None:
            steps = legs * STEPS_PER_LEG
            span = steps.astype(states.dtype) * self.start.step
            return Particles(space, self, seed, with_jumps(space.process, 0.0, span, steps, states, own))
        return Particles(space, self, seed, wandered(space.sde, states, self.start.step, legs, own))

    @property
    def gaussian(self) -> GaussianPlan:
        return GaussianPlan(self.start, self.steps)

    def suits(self, space: StateSpace) -> bool:
        return super().suits(space) and not (self.is_guided and space.with_jumps is not None)

    def coarser(self) -> ParticlePlan:
        start = dataclasses.replace(self.start, settling=self.start.settling / 2)
        return dataclasses.replace(self, start=start, steps=self.steps // 2, is_check=True)

    def tolerance(self, rows: Scalar) -> Scalar:
        return self.default_tolerance * namespace(rows).maximum(rows / _LONG_SERIES, 1) ** 0.5

    def work(self, space: StateSpace, record: Record) -> float:
        passes = _GUIDED_PASSES * (1 + record.rows.y.shape[1]) if self.is_guided else 1
        per_particle = _WORK_PER_PARTICLE + WORK_PER_NORMAL * self.steps * space.dim * passes
        if space.with_jumps is not None:
            per_particle += _WORK_PER_EVENT * (self.events + _IDLE_EVENTS)
        return record.size * (_WORK_PER_ROW * passes + self.particles * per_particle)

    def work_with_check(self, space: StateSpace, record: Record) -> float:
        return RUNS * super().work_with_check(space, record)

    def smoothed(self, space: StateSpace, record: Record, seed: Seed, wanted: Int[AnyArray, "..."]) -> Smoothed:
        """Each run averages over its lines of descent, which are few for early rows. So the runs are pooled."""
        record = self.applied(record)
        one_run = lambda run: take(smoothed_moments(self.filter(space, record, branched(seed, run)), record), wanted)
        means, covariances = loops.map(one_run, jnp.arange(RUNS))
        offsets = means - means.mean(0, keepdims=True)
        between = jnp.sum(offsets[..., None] * offsets[..., None, :], 0) / (RUNS - 1)
        covariance = covariances.mean(0) + between
        shares = deviations_of(between, 0) / deviations_of(covariance, means.mean(0))
        return Smoothed(means.mean(0), covariance, NOISE_BOUND * jnp.sqrt(jnp.mean(shares**2) / RUNS))

    def evaluate(self, space: StateSpace, record: Record, seed: Seed, watch: Watch | None = None) -> Evaluation:
        def over_runs(plan: ParticlePlan, numbers: Array, watch: Watch | None) -> tuple[Array, Array, object]:
            evidence, watched = loops.map(lambda run: plan.passed(space, record, branched(seed, run), watch), numbers)
            variance = _variances(evidence)
            # The logarithm of an unbiased likelihood is too low by half its variance.
            return evidence.mean(0) + variance / 2, variance.sum() / RUNS, jax.tree.map(lambda a: a.mean(0), watched)

        evidence, variance, watched = over_runs(self, jnp.arange(RUNS), watch)
        if space.process.is_pure_jump and self.start.origin != Origin.STATIONARY:  # Its paths are exact.
            return Evaluation(evidence, 0 * evidence, 0 * variance, jnp.sqrt(variance), watched)
        check, check_variance, _ = over_runs(self.coarser(), RUNS + jnp.arange(RUNS), None)
        # Halving the steps doubles their bias, or quadruples it. A difference within its own noise shows none.
        discrepancy, share = evidence - check, 1 / 3 if space.form.has_plain_noise else 1
        bias = share * jnp.maximum(jnp.abs(discrepancy.sum()) - jnp.sqrt(variance + check_variance), 0)
        return Evaluation(evidence, share * discrepancy, bias, jnp.sqrt(variance), watched)

    def __repr__(self) -> str:
        return f"{RUNS} runs of {self.particles:,} {'guided ' * self.is_guided}particles, {self.steps} steps a gap"


@inlining.filter_jit
def mean_evidence(plan: ParticlePlan, space: StateSpace, record: Record, seed: Seed, runs: Int[AnyArray, ""]) -> Array:
    """Of each row, over so many runs, and unchecked."""
    add = lambda run, total: total + plan.passed(space, record, branched(seed, run))[0]
    total = loops.fori_loop(jnp.int32(0), runs, add, jnp.zeros(record.size, real_dtype()))
    return total / runs.astype(total.dtype)


def _variances(evidence: Float[Array, "runs size"]) -> Float[Array, " size"]:
    """Each row's share of the variance of one run's sum."""
    size = evidence.shape[1]
    length = max(_SHORTEST_STRETCH, size // _STRETCHES)
    offsets = jnp.pad(evidence - evidence.mean(0, keepdims=True), ((0, 0), (0, -size % length)))
    offsets = offsets.reshape(len(evidence), -1, length)
    return jnp.sum(offsets * offsets.sum(2, keepdims=True), 0).reshape(-1)[:size] / (len(evidence) - 1)
