"""Monte Carlo expectations, streamed: paths are reduced to a running mean and spread, one chunk at a time."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from .. import loops
from ..arrays import AnyArray
from ..errors import nan_unless
from ..tracing import inlining
from .job import Job
from .layout import chunk_size
from .paths import blow_up_message
from .stepper import integrate
from .strata import GROUPS, group_means, standard_error
from .tally import DEVIATIONS, FEWEST_PATHS, ROUNDINGS, UNSEEN, Mean, Tail
from .trial import FEWEST_PAIRS, PATHS_PER_PAIR, run_trial

_FAR_BEYOND = 7  # times the largest value seen, which the unseen ones reach if the tail's index is 0.9


class Work(NamedTuple):
    """How the paths are cut into chunks. Counts are fixed or not, as `Grid.total` is.

    Attributes:
        paths: how many from each point make the mean.
        padded: whether more paths are run, because those are too few to judge the error by.
        group: the points that are run together.
        size, trial_size: the paths, and the pairs, from each point in one chunk.
    """

    paths: int | Int[AnyArray, ""]
    trial_chunks: int | Int[AnyArray, ""]
    padded: bool
    group: int
    size: int
    trial_size: int


class Numbers(NamedTuple):
    value: Float[Array, "points values"]
    error: Float[Array, "points values"]
    stderr: Float[Array, "points values"]
    bias: Float[Array, "points values"]
    unseen: Float[Array, "points values"]  # the size of the outcomes too rare to have been drawn
    change: Float[Array, "points values"]  # These five are those of the `Trial`.
    spread: Float[Array, "points values"]
    timing: Float[Array, "points values"]
    slack: Float[Array, "points values"]
    missed: Float[Array, "points values"]
    # With strata, the standard errors of the value and of the change. Those above are for independent paths.
    stratified_stderr: Float[Array, "points values"] | None
    stratified_change_stderr: Float[Array, "points values"] | None


class Verdict(NamedTuple):
    ok: Bool[Array, " points"]
    failed: Int[Array, " points"]
    unstable: Bool[Array, " points"]
    carried: Bool[Array, " points"]  # by a few paths
    events: Float[Array, " points"]  # the mean number of jumps of an exact path, which sets its work


def share_out(job: Job, count: int, outputs: int, fixed: bool) -> Work:
    """For so many paths from each point, and a trial in proportion."""
    dim, run = job.sde.dim, max(count, FEWEST_PATHS)
    saves = len(job.grid.gaps) * max(1, outputs // dim)
    size = chunk_size(run, dim, saves)
    group = max(1, chunk_size(len(job.starts) * size, dim, saves) // size)
    pairs = max(run // PATHS_PER_PAIR, FEWEST_PAIRS)
    trial_size = max(chunk_size(pairs, 2 * dim, saves), FEWEST_PAIRS)
    number = lambda n: n if fixed else np.asarray(n, np.int32)
    return Work(number(count), number(-(-pairs // trial_size)), run > count, group, size, trial_size)


@inlining.filter_jit
def average(
    job: Job, work: Work, slots: Int[AnyArray, "..."], batch: tuple[int, ...], shape: tuple[int, ...]
) -> tuple[Numbers, Verdict]:
    """The numbers and the verdict, with the axes of `batch`, of the times in `slots`, and of `shape`."""
    count = len(job.starts)
    rows = np.minimum(np.arange(-(-count // work.group) * work.group, dtype=np.int32), count - 1)
    groups = loops.map(lambda rows: _run_group(job, work, rows), rows.reshape(-1, work.group))
    found, verdict = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:])[:count], groups)

    def arrange(array: Array) -> Array:
        array = nan_unless(verdict.ok[:, None], array).reshape(count, slots.size, *shape)[:, slots]
        return array.reshape((*batch, *array.shape[1:]))

    return jax.tree.map(arrange, found), jax.tree.map(lambda flags: flags.reshape(batch), verdict)


def _run_group(job: Job, work: Work, rows: Int[Array, " points"]) -> tuple[Numbers, Verdict]:
    points, firsts = job.starts[rows], rows * work.paths
    arrays, rest = eqx.partition(job, eqx.is_inexact_array)
    held = eqx.combine(jax.lax.stop_gradient(arrays), rest)  # Errors have no derivatives.
    trial = run_trial(held, held.starts[rows], firsts, work.trial_chunks, work.trial_size)
    flat = lambda array: array.reshape(len(points), -1)

    # Values are tallied as distances from a typical one, in units of their size, which keeps digits in float32.
    center, unit = flat(trial.center), flat(jnp.maximum(trial.deviation, jnp.abs(trial.center)))
    usable = jnp.isfinite(unit) & (unit > 0)
    center, unit = jnp.where(usable, center, 0), jnp.where(usable, unit, 1)
    tally = _tally(job, work, points, firsts, center, unit)

    judged = jax.lax.stop_gradient(tally.run)
    seen, expected, heavy = tally.tail.extent()
    ceiling = flat(trial.ceiling) / unit
    bounded = jnp.isfinite(ceiling) & (seen <= ceiling)
    unseen = jnp.maximum(jnp.where(bounded, jnp.minimum(expected, ceiling), expected) * unit, flat(trial.hit))
    bias, bias_noise = map(flat, trial.bias(jnp.asarray(work.trial_chunks * work.trial_size, points.dtype)))
    scatter = DEVIATIONS * judged.stderr * unit
    bias += jnp.hypot(scatter, bias_noise) - scatter  # The two noises are independent.
    noise = scatter + UNSEEN * unseen / judged.paths
    error = bias + noise + jnp.abs(jax.lax.stop_gradient(tally.asked.mean) - judged.mean) * unit

    unstable = trial.unstable(job)
    # A tail that leaves the mean without one digit is as good as one that has no mean.
    swamped = (expected > _FAR_BEYOND * seen) & (
        UNSEEN * expected / judged.paths > jnp.abs(center / unit + judged.mean)
    )
    carried = (((heavy | swamped) & ~bounded) | ~jnp.isfinite(error)).any(-1)
    ok = job.valid(points) & (tally.failed == 0) & ~unstable & ~carried
    found = Numbers(
        value=center + tally.asked.mean * unit,
        error=error,
        stderr=tally.asked.stderr * unit,
        bias=bias,
        unseen=unseen,
        change=flat(trial.change),
        spread=flat(trial.spread),
        timing=flat(trial.timing),
        slack=flat(trial.slack),
        missed=flat(trial.missed),
        stratified_stderr=None if tally.grouped is None else standard_error(tally.grouped) * unit,
        stratified_change_stderr=None if trial.grouped is None else flat(standard_error(trial.grouped)),
    )
    return found, Verdict(ok, tally.failed, unstable, carried, trial.events)


class _Tally(NamedTuple):
    asked: Mean  # of the paths that the caller asked for
    run: Mean  # of all that were run
    tail: Tail
    failed: Int[Array, " points"]
    grouped: Float[Array, "points groups values"] | None  # the mean of each group, with strata


def _tally(job: Job, work: Work, points: Array, firsts: Array, center: Array, unit: Array) -> _Tally:
    """Run the paths from a group of points, and tally `(value - center) / unit`."""
    total = FEWEST_PATHS if work.padded else work.paths
    starts = jnp.repeat(points, work.size, 0)
    rounding = ROUNDINGS * np.finfo(points.dtype).eps * jnp.abs(center) / unit

    def tally_of(values: Array, sound: Array, numbers: Array) -> _Tally:
        live = numbers < total
        run = Mean.of(values, live)
        asked = Mean.of(values, numbers < work.paths) if work.padded else run
        sizes = jnp.abs(jax.lax.stop_gradient(values))
        tail = Tail.of(jnp.where(sizes > rounding[:, None], sizes, 0), live, numbers[0])
        grouped = job.strata and group_means(values) * (work.size / jnp.asarray(total, values.dtype))
        return _Tally(asked, run, tail, (live[None] & ~sound).sum(1, jnp.int32), grouped)

    def add_chunk(chunk: Array, old: _Tally) -> _Tally:
        numbers = jnp.asarray(chunk, jnp.int32) * work.size + jnp.arange(work.size, dtype=jnp.int32)
        streams = job.streams(firsts, numbers)
        states, integral = integrate(
            job.sde, job.scheme, job.grid, job.seed, starts, streams, rate=job.rate, strata=job.strata
        )
        values = job.observe(states) if integral is None else job.observe(states) * jnp.exp(-integral)[..., None]
        sound = jnp.isfinite(states).all((1, 2)) & jnp.isfinite(values).all((1, 2))
        values = (values.reshape(len(points), work.size, -1) - center[:, None]) / unit[:, None]
        new = tally_of(values, sound.reshape(len(points), -1), numbers)
        failed, grouped = jax.tree.map(jnp.add, (old.failed, old.grouped), (new.failed, new.grouped))
        return _Tally(old.asked.merge(new.asked), old.run.merge(new.run), old.tail.merge(new.tail), failed, grouped)

    block = jnp.repeat(center[:, None], GROUPS, 1)
    shapes = jax.eval_shape(tally_of, block, jnp.ones(block.shape[:2], bool), jnp.arange(GROUPS, dtype=jnp.int32))
    return loops.fori_loop(0, (total + work.size - 1) // work.size, add_chunk, jax.tree.map(jnp.zeros_like, shapes))


def explain(job: Job, verdict: Verdict, paths: int) -> str:
    """Why a mean was refused, and what to do."""
    if failed := int(np.sum(verdict.failed)):
        message = blow_up_message(job.sde, failed, paths * verdict.ok.size)
        return f"{message} Paths on which `f` or the discount is not finite count too."
    if np.any(verdict.unstable):
        return (
            "The step is unstable: trial paths with a quarter of it behave quite differently, or the drift changes "
            "too fast for it. Use a smaller `dt`, or an implicit `solver` for a stiff model."
        )
    return (
        "A few paths carry the mean, so paths too rare to have been drawn could change it by any amount. Use many "
        "more `paths`, a shorter time or an `f` that grows more slowly; or use jd.expectation, which draws no paths."
    )
