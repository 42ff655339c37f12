"""Monte Carlo expectations, streamed: paths are reduced to a running mean and spread, one chunk at a time."""

import math
from typing import NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from ..arguments import as_count
from ..arrays import AnyArray, fetched, namespace, real_dtype, surely
from ..errors import AccuracyError, nan_unless
from ..model.question import Discount, Observable, discount_rate, start_and_ends, trace_observable
from ..model.sde import SDE, as_model
from ..tracing import tracers
from ..tracing.program import trace
from .derivatives import guard_derivatives
from .grid import make_grid
from .job import Job, with_fine_clock
from .layout import chunk_size
from .noise import seed_of
from .paths import as_scheme, blow_up_message
from .result import MonteCarlo
from .stepper import as_starts, check_streams, integrate
from .tally import DEVIATIONS, FEWEST_PATHS, ROUNDINGS, UNSEEN, Mean, Tail
from .trial import FEWEST_PAIRS, PATHS_PER_PAIR, run_trial

_FAR_BEYOND = 7  # times the largest value seen, which the unseen ones reach if the tail's index is 0.9


@with_fine_clock
def monte_carlo(
    sde: SDE,
    f: Observable,
    t: ArrayLike,
    x0: ArrayLike,
    *,
    key: Array,
    dt: ArrayLike,
    paths: int = 100_000,
    t0: ArrayLike = 0.0,
    discount: Discount = None,
    shared: bool = False,
    solver: diffrax.AbstractSolver | None = None,
) -> MonteCarlo:
    """E[exp(−∫ discount ds) f(X_t) | X_t0 = x0] as a mean over the paths of `simulate`, with a bound on its error.

    The bound covers the noise, and the bias of the step, which is measured on extra paths that are stepped with both
    `dt` and `dt / 4`. Memory does not grow with `paths` or with the number of steps.

    Args:
        f: a function of one state `(dim,)` that returns an array of any shape. It need not be smooth.
        t: the end time, or a 1-D array of them in any order.
        x0: one point `(dim,)`, or a batch `(..., dim)`.
        dt: the longest step.
        paths: how many paths leave each starting point.
        discount: a rate: a number, or a function of `(t, x, params)` that is integrated by the trapezoidal rule.
        shared, solver: as for `simulate`.

    Raises:
        AccuracyError: if a path blows up or `f` is not finite on one, if the step is unstable, or if a few paths carry
            the mean. Under `jit` or `vmap`, `ok` is false and the value is NaN instead. Derivatives are refused as in
            `simulate`, and for jumps and kinks in `f` and `discount` too.

    Example:
        >>> sde = jd.models.ornstein_uhlenbeck()
        >>> mc = jd.monte_carlo(sde, lambda x: x[0], 1.0, 2.0, key=jax.random.key(0), paths=4000, dt=0.1)
        >>> bool(abs(mc.value - 2 / np.e) < mc.error)
        True
    """
    sde, scheme, seed = as_model(sde).for_paths(), as_scheme(solver), seed_of(key)
    starts, count = as_starts(sde, x0), as_count(paths, "paths", 2)
    batch, points = starts.shape[:-1], starts.reshape(-1, sde.dim)
    check_streams(len(points) * count)
    (start, ends), (observable, shape) = start_and_ends(t0, t, finite=True), trace_observable(f, sde.dim)
    rate = discount_rate(discount)
    rate = rate and trace(rate, np.zeros((), real_dtype()), np.zeros(sde.dim, real_dtype()), sde.params)
    traced = tracers.is_traced(sde, starts, seed, observable, rate, start, ends, dt)

    xp = namespace(start, ends)
    order = xp.argsort(ends.reshape(-1))
    grid = make_grid(xp.concatenate([start[None], ends.reshape(-1)[order]]), dt, fixed=traced)
    job = Job(sde, scheme, grid, seed, points, np.asarray(bool(shared)), observable, rate)  # type: ignore[arg-type]
    job.check_clock()

    slots = xp.argsort(order).reshape(ends.shape)
    found, verdict = _average(job, _share_out(job, count, math.prod(shape), traced), slots, batch, shape)
    if surely(~fetched(verdict.ok)).any():
        raise AccuracyError(_explain(verdict, max(count, FEWEST_PATHS)))
    value, stderr = (
        guard_derivatives(job, count, (found.value, found.stderr)) if traced else (found.value, found.stderr)
    )
    return MonteCarlo(value, found.error, stderr, found.bias, verdict.failed, verdict.ok, count)


class _Work(NamedTuple):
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


class _Numbers(NamedTuple):
    value: Float[Array, "points values"]
    error: Float[Array, "points values"]
    stderr: Float[Array, "points values"]
    bias: Float[Array, "points values"]


class _Verdict(NamedTuple):
    ok: Bool[Array, " points"]
    failed: Int[Array, " points"]
    unstable: Bool[Array, " points"]
    carried: Bool[Array, " points"]  # by a few paths


def _share_out(job: Job, count: int, outputs: int, fixed: bool) -> _Work:
    dim, run = job.sde.dim, max(count, FEWEST_PATHS)
    saves = len(job.grid.gaps) * max(1, outputs // dim)
    size = chunk_size(run, dim, saves)
    group = max(1, chunk_size(len(job.starts) * size, dim, saves) // size)
    pairs = max(run // PATHS_PER_PAIR, FEWEST_PAIRS)
    trial_size = max(chunk_size(pairs, 2 * dim, saves), FEWEST_PAIRS)
    number = lambda n: n if fixed else np.asarray(n, np.int32)
    return _Work(number(count), number(-(-pairs // trial_size)), run > count, group, size, trial_size)


@eqx.filter_jit
def _average(
    job: Job, work: _Work, slots: Int[Array, "..."], batch: tuple[int, ...], shape: tuple[int, ...]
) -> tuple[_Numbers, _Verdict]:
    """The numbers and the verdict, with the axes of `batch`, of the times in `slots`, and of `shape`."""
    count = len(job.starts)
    rows = np.minimum(np.arange(-(-count // work.group) * work.group, dtype=np.int32), count - 1)
    groups = jax.lax.map(lambda rows: _run_group(job, work, rows), rows.reshape(-1, work.group))
    found, verdict = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:])[:count], groups)

    def arrange(array: Array) -> Array:
        array = nan_unless(verdict.ok[:, None], array).reshape(count, slots.size, *shape)[:, slots]
        return array.reshape((*batch, *array.shape[1:]))

    return jax.tree.map(arrange, found), jax.tree.map(lambda flags: flags.reshape(batch), verdict)


def _run_group(job: Job, work: _Work, rows: Int[Array, " points"]) -> tuple[_Numbers, _Verdict]:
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
    found = _Numbers(center + tally.asked.mean * unit, error, tally.asked.stderr * unit, bias)
    return found, _Verdict(ok, tally.failed, unstable, carried)


class _Tally(NamedTuple):
    asked: Mean  # of the paths that the caller asked for
    run: Mean  # of all that were run
    tail: Tail
    failed: Int[Array, " points"]


def _tally(job: Job, work: _Work, points: Array, firsts: Array, center: Array, unit: Array) -> _Tally:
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
        return _Tally(asked, run, tail, (live[None] & ~sound).sum(1, jnp.int32))

    def add_chunk(chunk: Array, old: _Tally) -> _Tally:
        numbers = jnp.asarray(chunk, jnp.int32) * work.size + jnp.arange(work.size, dtype=jnp.int32)
        streams = job.streams(firsts, numbers)
        states, integral = integrate(job.sde, job.scheme, job.grid, job.seed, starts, streams, rate=job.rate)
        values = job.observe(states) if integral is None else job.observe(states) * jnp.exp(-integral)[..., None]
        sound = jnp.isfinite(states).all((1, 2)) & jnp.isfinite(values).all((1, 2))
        values = (values.reshape(len(points), work.size, -1) - center[:, None]) / unit[:, None]
        new = tally_of(values, sound.reshape(len(points), -1), numbers)
        return _Tally(
            old.asked.merge(new.asked), old.run.merge(new.run), old.tail.merge(new.tail), old.failed + new.failed
        )

    shapes = jax.eval_shape(tally_of, center[:, None], jnp.ones((len(points), 1), bool), firsts[:1])
    return jax.lax.fori_loop(0, (total + work.size - 1) // work.size, add_chunk, jax.tree.map(jnp.zeros_like, shapes))


def _explain(verdict: _Verdict, paths: int) -> str:
    """Why a mean was refused, and what to do."""
    if failed := int(np.sum(verdict.failed)):
        message = blow_up_message(failed, paths * verdict.ok.size)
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
