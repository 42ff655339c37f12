"""`jd.smooth`."""

import dataclasses
import functools
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float, Int, PRNGKeyArray
from numpy.typing import ArrayLike

from ..arguments import require_known
from ..arrays import AnyArray, is_single, namespace, real_dtype
from ..budget import Budget
from ..data.dates import TimeUnit
from ..data.record import Record, record_of
from ..data.rows import Rows, times_beside
from ..errors import AccuracyError, nan_unless
from ..interrupts import interruptibly
from ..model.observations import Observation
from ..model.sde import SDE, as_model
from ..precision import for_caller, in_float64
from ..tracing import inlining
from ..tracing.compiling import sparing_compilation
from ..tracing.tracers import Mode, mode_of
from .gaussian import GaussianPlan
from .plan import Evaluation, FilterPlan, Seed, Smoothed, seed_from, with_arrays
from .planner import WORK, check_plan, find, length_factor, plan_without_search, shortfall
from .search import Search
from .space import Initial, Observed, StateSpace, pose

_MOST_FILLERS = 100_000  # rows that lead from the data to a forecast
_MOST_ROUNDS, _MARGIN = 3, 0.8  # of the search, and the share of the tolerance at which a later one aims
_USELESS = 10  # A plan whose likelihood misses its tolerance by this factor is not worth a try.


class States(eqx.Module):
    """The law of the hidden state given all the data. Where `ok` is false, the moments are NaN.

    Attributes:
        times: as numbers, in the model's unit.
        mean, covariance: at each time. With `at` and several series, a first axis runs over the series.
        error: of the means and the standard deviations, as a share of the standard deviation. It is the largest over
            the times; for particles, three times the root mean square of the standard errors.
        plan: to pass to calls under `jit` or `vmap`.
    """

    times: Float[AnyArray, "*batch times"]
    mean: Float[AnyArray, "*batch times dim"]
    covariance: Float[AnyArray, "*batch times dim dim"]
    error: Float[AnyArray, " *batch"]
    ok: Bool[AnyArray, " *batch"]
    plan: FilterPlan = eqx.field(static=True)

    @property
    def deviation(self) -> Float[AnyArray, "*batch times dim"]:
        """The standard deviation of each component."""
        xp = namespace(self.covariance)
        return xp.sqrt(xp.maximum(xp.diagonal(self.covariance, axis1=-2, axis2=-1), 0))

    def __repr__(self) -> str:
        verdict = "traced or batched"
        if is_single(self.ok):
            verdict = f"error {self.error:.2g} deviations{'' if self.ok else ', not ok'}"
        return f"States(mean of shape {self.mean.shape}, {verdict}; {self.plan})"


@in_float64
@sparing_compilation
def smooth(
    sde: SDE,
    ts: ArrayLike,
    ys: ArrayLike,
    *,
    observation: Observation | None = None,
    initial: Initial = None,
    at: ArrayLike | None = None,
    plan: FilterPlan | None = None,
    time_unit: TimeUnit | None = None,
    key: PRNGKeyArray | None = None,
    effort: float = 1.0,
) -> States:
    """The mean and covariance of the hidden state given all the data, between and after the observations too.

    The parameters are taken as known. The other arguments and the failures are those of `jd.log_likelihood`.

    Args:
        at: times or dates, in any order and not before a series' first. By default they are those of the rows, with
            several series end to end.
        plan: that of an eager call of `smooth` with the same times.

    Example:
        >>> seen = jd.observe.gaussian(lambda t, x, p: x, scale=0.5)
        >>> states = jd.smooth(jd.models.ornstein_uhlenbeck(), 1.0, [0.3, -0.2, 0.9], observation=seen, at=[0.5, 50.0])
        >>> states.deviation.round(3).tolist()
        [[0.549], [0.707]]
    """
    sde, seed = as_model(sde), seed_from(key)
    observed = pose(sde, ts, ys, observation, initial, time_unit)
    budget = Budget.of(WORK * length_factor(observed.record), effort)
    check_plan(plan, observed.space)
    if isinstance(plan, GaussianPlan):
        raise ValueError(f'`plan` ({plan}) was made with method="gaussian", which `smooth` does not have.')
    times, wanted = observed.rows.ts, np.arange(len(observed.rows.ts))
    if at is not None:
        require_known((observed.rows.ts, at), ValueError("With `at`, the times must be fixed, but they are traced."))
        times = times_beside(ts, at, time_unit)
        rows, wanted = _with_times(observed.rows, times, not observed.space.form.is_exactly_solvable)
        observed = Observed(observed.space, rows, record_of(rows))

    job = _Job(seed, times, wanted)
    if (mode := mode_of((observed.space, observed.record, seed))) is Mode.TRACED:
        found = job.result(plan_without_search(observed, plan, "smooth"), observed)
        mean, covariance = (nan_unless(found.ok, part) for part in (found.mean, found.covariance))
        return dataclasses.replace(found, mean=mean, covariance=covariance)
    with budget.shown():
        found = job.searched(plan, observed.without_derivatives(), budget)
    return for_caller(found) if mode is Mode.PLAIN else job.result(found.plan, observed)


class _Job(NamedTuple):
    """The times that are asked for, and their rows in the record."""

    seed: Seed
    times: Float[AnyArray, " times"]
    wanted: Int[np.ndarray, "*series times"]

    def result(self, plan: FilterPlan, observed: Observed) -> States:
        found = _smoothed(with_arrays(plan), observed.space, observed.record, self.seed, self.wanted)
        ok = observed.is_sound & (found.error <= plan.smoothing_tolerance)
        return States(self.times.astype(real_dtype()), found.mean, found.covariance, found.error, ok, plan)

    def searched(self, given: FilterPlan | None, observed: Observed, budget: Budget) -> States:
        """A plan is chosen by its likelihood, and again more strictly if its smoothed states are not accurate."""
        share = 1.0
        for _ in range(1 if given else _MOST_ROUNDS):
            miss = functools.partial(_miss, share, float(observed.record.count))
            search = Search([observed.space], observed.record, self.seed, miss, budget)
            trial = search.tried(given) if given else find(search, observed)
            if not trial.miss * share < _USELESS:
                raise AccuracyError(shortfall(trial, observed, given is not None))
            budget.doing = "smoothing"
            found = interruptibly(lambda plan=trial.plan: jax.device_get(self.result(plan, observed)))  # type: ignore[misc]
            if found.ok:
                return found
            if not (trial.passes and np.isfinite(found.error)):
                break
            share *= trial.miss * _MARGIN * trial.plan.smoothing_tolerance / float(found.error)
        raise AccuracyError(
            f"With {found.plan}, the hidden states have an error of {found.error:.2g} standard deviations (limit "
            f"{found.plan.smoothing_tolerance}). Each series must fix its own states, and `effort=4` may help.",
            best=for_caller(found),
        )


def _miss(share: float, rows: float, plan: FilterPlan, evaluation: Evaluation) -> float:
    return float(evaluation.error / (share * plan.tolerance(rows)))


@inlining.filter_jit
def _smoothed(
    plan: FilterPlan, space: StateSpace, record: Record, seed: Seed, wanted: Int[AnyArray, "..."]
) -> Smoothed:
    return plan.smoothed(space, record, seed, wanted)


def _with_times(rows: Rows, at: np.ndarray, needs_short_gaps: bool) -> tuple[Rows, Int[np.ndarray, "..."]]:
    """The rows with empty ones at these times, and where those lie."""
    all_times: list[np.ndarray] = []
    all_sources, wanted, ts = [], [], np.asarray(rows.ts)
    for own in np.split(np.arange(len(rows.ts)), np.cumsum(rows.lengths)[:-1]):
        own = own[np.isfinite(ts[own])]
        given = ts[own]
        after = np.minimum(np.searchsorted(given, at - rows.resolution), len(given) - 1)
        snapped = np.where(np.abs(given[after] - at) <= rows.resolution, given[after], at)
        if snapped.min() < given[0]:
            raise ValueError(
                f"`at` holds {snapped.min():g}, before the first time {given[0]:g} of a series. To start earlier, "
                "put a missing row at that time."
            )
        fillers = np.zeros(0)
        if needs_short_gaps and len(given) > 1:
            gap = np.median(np.diff(given))
            if (count := (snapped.max() - given[-1]) / gap) > _MOST_FILLERS:
                raise ValueError(f"`at` runs {count:.3g} gaps past the data, and the limit is {_MOST_FILLERS:,}.")
            fillers = given[-1] + gap * np.arange(1, count)
            fillers = fillers[
                ~np.isin(np.round((fillers - given[-1]) / gap, 6), np.round((snapped - given[-1]) / gap, 6))
            ]
        times = np.unique(np.concatenate([given, snapped.ravel(), fillers]))
        sources = np.full(len(times), -1)
        sources[np.searchsorted(times, given)] = own
        earlier = sum(len(part) for part in all_times)
        wanted.append(earlier + np.searchsorted(times, snapped))
        all_times.append(times)
        all_sources.append(sources)
    sources = np.concatenate(all_sources)
    xs = namespace(rows.xs).where(sources[:, None] >= 0, rows.xs[sources], np.nan)
    merged = rows._replace(ts=np.concatenate(all_times), xs=xs, lengths=tuple(map(len, all_times)))
    return merged, wanted[0] if len(wanted) == 1 else np.stack(wanted)
