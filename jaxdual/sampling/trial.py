"""A trial run of coupled paths, which measures the bias of the step, its stability and the range of the observable."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from .. import loops
from ..arrays import AnyArray
from ..model.jumps import MarkRule
from ..tracing import inlining
from ..tracing.switches import has_switches
from .coupling import REFINEMENT, Pairs, Paths, delays, run_pairs
from .faces import clearance, ends
from .job import Job
from .strata import group_means
from .tally import ROUNDINGS, UNSEEN

Values = Float[Array, "points times outputs"]

PATHS_PER_PAIR = 44  # A pair costs seven to ten paths, so the trial adds about a fifth to the work.
FEWEST_PAIRS = 32

# A scheme of weak order p keeps 4⁻ᵖ of its bias on the fine paths, so its bias is the change over 1 − 4⁻ᵖ. That is 1.33
# times the change for smooth problems and twice it at a face, where p can be ½. The rest is a margin for long steps.
_BIAS_PER_CHANGE = 2.5
_CHANGE_DEVIATIONS = 3  # Standard errors allowed for the change. With the margin above, they count for four or more.

# Coarse paths that go this many times as far as fine ones have grown without bound. Stable steps of dX = −κX dt + dW
# stay below it up to κh = 1.9.
_GROWTH = 5
_RELEVANT_BENDING = 0.1  # A stiff part of the drift is harmless if it moves paths by less than this of their excursion.

_CENTRAL_PATHS = 15  # The median of this many values is typical, and is the usual one if nearly all paths agree.
_LEVEL = 1.01  # An observable is bounded if the furthest probes exceed the nearer ones by no more than this factor.
_FEW_HITS = 4  # With fewer paths than this off the usual value, the size of a hit is found by probing.
_STRETCHES = np.array([1, 1.5, 2.25, 3.5, 6, 16, 64])  # Probes lie at these multiples of each path's excursion.
_JUMPED_PATHS, _JUMP_TIMES, _RARE_MARK = 8, 9, 2.0  # from which a jump is tried; when; and with what marks
_NEAR_STRETCHES = 3  # A Gaussian path goes beyond the first three less often than once in 10⁸ times.


class Trial(NamedTuple):
    """What a chunk of pairs showed. Each field is a mean, so that chunks can be averaged.

    Attributes:
        change: the fine value less the coarse one.
        spread: the standard deviation of that change.
        grouped: with strata, each group's change on the paths whose clocks are not delayed.
        timing: half the difference in `change` between the paths with delayed clocks and the others.
        further: the change that would follow if the fine states went on as far as the bias may lie.
        slack: what the value can change by through errors that `change` doesn't show.
        missed: the size of a change on a path too rare to be in the trial.
        center: a typical value.
        deviation: the largest distance of a value from `center`.
        hit: the size of a deviation that no path, or almost none, has shown.
        ceiling: a bound on every deviation, which is infinite if the observable or the discount factor can grow.
        coarse_excursion, fine_excursion, motion, bending, events: as in `Pairs`.
    """

    change: Values
    spread: Values
    grouped: Float[Array, "points groups times outputs"] | None
    timing: Values
    further: Values
    slack: Values
    missed: Values
    center: Values
    deviation: Values
    hit: Values
    ceiling: Values
    coarse_excursion: Float[Array, "points dim"]
    fine_excursion: Float[Array, "points dim"]
    motion: Float[Array, "points dim"]
    bending: Float[Array, "points dim"]
    events: Float[Array, " points"]

    def bias(self, pairs: Array) -> tuple[Values, Values]:
        """A bound on the bias of the step, and the noise in that bound, from this many pairs."""
        measured = _BIAS_PER_CHANGE * (jnp.abs(self.change) + jnp.abs(self.timing))
        bias = jnp.maximum(measured, jnp.abs(self.change + self.further)) + self.slack + UNSEEN * self.missed / pairs
        return bias, _BIAS_PER_CHANGE * _CHANGE_DEVIATIONS * self.spread / jnp.sqrt(pairs)

    def unstable(self, job: Job) -> Bool[Array, " points"]:
        """Whether the coarse paths outgrow the fine ones, or the drift is too stiff for the scheme.

        The second test is needed where both kinds of path are unstable and agree, as they do between two faces.
        """
        grown = ~(self.coarse_excursion <= _GROWTH * self.fine_excursion)
        stiff = self.bending > (job.scheme.stability / REFINEMENT) ** 2 * self.motion
        relevant = (
            self.bending
            > jnp.asarray(job.grid.total, self.bending.dtype) * (_RELEVANT_BENDING * self.fine_excursion) ** 2
        )
        return (grown | (stiff & relevant)).any(-1) | ~jnp.isfinite(self.change).all((1, 2))


def run_trial(
    job: Job,
    points: Float[Array, "points dim"],
    firsts: Int[Array, " points"],
    chunks: Int[AnyArray, ""] | int,
    size: int,
) -> Trial:
    """The trial of `chunks` times `size` pairs from each point."""

    def run_chunk(chunk: Array) -> Trial:
        numbers = jnp.asarray(chunk, jnp.int32) * size + jnp.arange(size, dtype=jnp.int32)
        return _summarise(job, points, run_pairs(job, points, job.streams(firsts, numbers)))

    def average(chunk: Array, earlier: Trial) -> Trial:
        share = 1 / jnp.asarray(chunk + 1, points.dtype)
        blend = lambda old, new: jnp.where(jnp.isinf(old), old, old + share * (new - old))
        return jax.tree.map(blend, earlier, run_chunk(chunk))

    # Tracing the chunk is most of the time of a first call, so it is done once, for the shapes and the loop alike.
    run_chunk = inlining.jit(run_chunk)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(run_chunk, jnp.int32(0)))
    return loops.fori_loop(jnp.int32(0), jnp.asarray(chunks, jnp.int32), average, zeros)


def _summarise(job: Job, points: Float[Array, "points dim"], pairs: Pairs) -> Trial:
    coarse, fine = pairs.coarse, pairs.fine
    count, dtype = coarse.states.shape[1], points.dtype
    observed = job.observe(coarse.states)
    values = observed * coarse.weights
    change = job.observe(fine.states) * fine.weights - values
    delayed = np.where(delays(count) > 0, 1, -1).astype(dtype)[None, :, None, None]
    center = _median(values)
    deviation = jnp.abs(values - center[:, None]).max(1)

    # An axis is random if the paths differ on it. They may all end alike, if a face has caught them.
    random = (jnp.ptp(coarse.states, 1) > 0) | (jnp.ptp(coarse.excursions, 1) > 0)
    hit, ceiling = _probe(job, points, pairs, observed)
    hit = jnp.where(random.any(-1, keepdims=True), hit, 0)
    # A rare path's value is taken to change by the share by which the states change, in units of their spread.
    mismatch = _ratio(_root_mean_square(fine.states - coarse.states), jnp.std(fine.states, 1), otherwise=1)
    mismatch = jnp.minimum(jnp.where(random, mismatch, 0).max(-1, keepdims=True), 1)

    if job.sde.jumps is not None:
        hit = jnp.maximum(hit, _after_a_jump(job, coarse))
        ceiling = jnp.maximum(ceiling, hit)
    further, slack = (0 * center, 0 * center) if job.sde.is_pure_jump else _sensitivity(job, pairs)
    return Trial(
        change=change.mean(1),
        spread=_root_mean_square(change - change.mean(1, keepdims=True)),
        grouped=job.strata and group_means(change[:, : count // 2] if job.reads_time else change),
        timing=(delayed * change).mean(1) if job.reads_time else jnp.zeros_like(center),
        further=further,
        slack=slack + ROUNDINGS * np.finfo(dtype).eps * jnp.abs(values).mean(1),
        missed=mismatch * jnp.maximum(deviation, hit),
        center=center,
        deviation=deviation,
        hit=hit,
        ceiling=ceiling + jnp.abs(center),
        coarse_excursion=coarse.excursions.mean((1, 2)),
        fine_excursion=fine.excursions.mean((1, 2)),
        motion=pairs.motion.mean(1),
        bending=pairs.bending.mean(1),
        events=pairs.events.mean(1),
    )


def _sensitivity(job: Job, pairs: Pairs) -> tuple[Values, Values]:
    """`Trial.further` and `Trial.slack`, from moving the fine states by what they may still be wrong by."""
    states, weights, excursions = pairs.fine
    values, room = job.observe(states), clearance(job.sde, states) / 2

    def change_at(moved: Array) -> Array:
        change = (job.observe(moved) - values) * weights
        return jnp.where(jnp.isfinite(change), change, 0)

    change_by = lambda move: change_at(states + jnp.clip(move, -room, room))
    lag = (states - pairs.coarse.states).mean(1, keepdims=True)
    further = change_by((_BIAS_PER_CHANGE - 1) * lag).mean(1)

    # The leading term of the bias passes through 0 now and then, as in an oscillation, and the next term remains. It
    # is of the order of the square of the largest relative lag. Several levels of steps measure it instead.
    relative_lag = _ratio(jnp.abs(lag), excursions.mean(1, keepdims=True), otherwise=0).max(-1, keepdims=True)
    rounding = ROUNDINGS * np.finfo(states.dtype).eps
    next_term = 0 if job.has_levels else jnp.minimum(relative_lag, 1) ** 2
    doubt = (next_term + job.grid.blur + rounding) * excursions + rounding * jnp.abs(states)
    slack = jnp.abs(change_by(_signs(states) * doubt)) + jnp.abs(change_at(pairs.alternatives))
    if job.rate is not None:  # The discount's integral is as uncertain as the time span.
        slack += job.grid.blur * jnp.abs(values * jax.scipy.special.xlogy(weights, weights))
    return further, slack.mean(1)


def _probe(job: Job, points: Array, pairs: Pairs, observed: Array) -> tuple[Values, Values]:
    """`Trial.hit`, and a bound on the observable's size, from its values further out than the paths went."""
    _, weights, excursions = pairs.coarse
    usual = _median(observed)
    directions = _signs(excursions) * excursions

    def extremes_at(stretch: Array) -> tuple[Array, Array]:
        probes = job.observe(
            jnp.clip(points[:, None, None] + stretch * directions, *ends(job.sde)[:, None, None, None])
        )
        return jnp.nanmin(probes, 1), jnp.nanmax(probes, 1)

    stretches = _STRETCHES.astype(points.dtype)
    lowest, highest = loops.map(extremes_at, stretches)
    sizes = jnp.fmax(jnp.abs(lowest), jnp.abs(highest))
    nearer = jnp.fmax(jnp.nanmax(sizes[:-1], 0), jnp.abs(observed).max(1))
    bounded = (sizes[-1] <= _LEVEL * nearer) & (weights.max(1) <= 1)

    # The first probes to deviate may barely do so, so the next ones give the size. Chebyshev's inequality makes a place
    # rarer by the square of its distance. If none deviates, the observable is taken for the indicator of a small set.
    deviations = jnp.nan_to_num(jnp.fmax(highest - usual[None], usual[None] - lowest), posinf=0)
    first = jnp.argmax(deviations > 0, 0)[None]
    size_at = lambda rung: jnp.take_along_axis(deviations, jnp.minimum(rung, len(stretches) - 1), 0)[0]
    size = jnp.maximum(size_at(first), size_at(first + 1)) / jnp.asarray(stretches)[first[0]] ** 2
    assert job.observable is not None
    size = jnp.where(size > 0, size, float(job.observable.reads_first))
    few = (observed != usual[:, None]).sum(1) < _FEW_HITS
    # Otherwise the values seen give the size, unless `f` has a step or a kink just beyond them.
    beyond = jnp.max(deviations[:_NEAR_STRETCHES] / stretches[:_NEAR_STRETCHES, None, None, None] ** 2, 0)
    size = jnp.where(few, size, beyond if has_switches(job.observable) else 0)
    return size * weights.max(1), jnp.where(bounded, _LEVEL * nearer, jnp.inf)


def _after_a_jump(job: Job, paths: Paths) -> Values:
    """The most that one jump changes the value by, on a few paths. It may be too rare for any path to have shown it."""
    sde, states = job.sde, paths.states[:, :_JUMPED_PATHS]
    assert (jumps := sde.jumps) is not None
    marks = np.concatenate([np.zeros((1, jumps.marks)), np.eye(jumps.marks), -np.eye(jumps.marks)]) * _RARE_MARK
    rule = MarkRule(marks, np.ones(len(marks)))
    times = job.grid.times[0] + job.grid.gaps.sum() * np.linspace(0, 1, _JUMP_TIMES, dtype=states.dtype)

    def largest_change(x: Array) -> Float[Array, " outputs"]:
        sizes = jumps.at(times[-1], x, sde.params, rule).sizes
        can_happen = (jax.vmap(lambda t: sde.jump_rates_at(t, x))(times) > 0).any(0)
        landings = jnp.clip(x[None, None] + sizes, *ends(sde)[:, None, None])
        changes = jnp.abs(job.observe(landings) - job.observe(x)[None, None])
        return jnp.where(can_happen[None, :, None] & jnp.isfinite(changes), changes, 0).max((0, 1))

    changes = jax.vmap(largest_change)(states.reshape(-1, sde.dim)).reshape(*states.shape[:-1], -1)
    return (changes * paths.weights[:, :_JUMPED_PATHS]).max(1)


def _signs(states: Float[Array, "points paths times dim"]) -> Float[np.ndarray, "1 paths 1 dim"]:
    """Walsh functions: signs for each path that are balanced along each axis and uncorrelated between axes."""
    _, count, _, dim = states.shape
    odd = np.bitwise_count(np.arange(count)[None, :, None, None] & np.arange(1, dim + 1)) % 2
    return np.where(odd, -1, 1).astype(states.dtype)


def _median(values: Float[Array, "points paths times outputs"]) -> Values:
    first = jnp.sort(values[:, :_CENTRAL_PATHS], 1)
    return first[:, first.shape[1] // 2]


def _root_mean_square(terms: Array) -> Array:
    """Over the paths, scaled so that the squares neither overflow nor vanish."""
    unit = jnp.abs(terms).max(1)
    return unit * jnp.sqrt((_ratio(terms, unit[:, None], otherwise=0) ** 2).mean(1))


def _ratio(top: Array, bottom: Array, otherwise: float) -> Array:
    return jnp.where(bottom > 0, top / bottom, otherwise)
