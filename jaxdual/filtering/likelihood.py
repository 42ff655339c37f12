"""`jd.log_likelihood`."""

import itertools
import warnings
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float, PRNGKeyArray
from numpy.typing import ArrayLike

from ..arguments import as_real, check_choice, non_negative
from ..arrays import AnyArray, Scalar, is_single, namespace, real_dtype
from ..budget import Budget
from ..data.dates import TimeUnit
from ..errors import AccuracyError, nan_unless
from ..model.observations import Observation
from ..model.sde import SDE, as_model
from ..precision import for_caller, in_float64
from ..tracing.compiling import sparing_compilation
from ..tracing.tracers import Mode, in_any_member, known_values, mode_of, without_derivatives
from .gaussian import GaussianPlan
from .grid import GridPlan
from .grid_search import with_memory
from .particles import ParticlePlan
from .plan import Evaluation, FilterPlan, Seed, evaluate, seed_from, with_arrays
from .planner import WORK, check_plan, find, length_factor, plan_without_search, shortfall, sighted
from .search import Search, Trial
from .secants import with_slopes
from .space import Initial, Observed, pose

Ranges = Mapping[str, tuple[ArrayLike, ArrayLike]]

_MOST_CORNERS = 32  # of `ranges`, at which a plan is tried


class LogLikelihood(eqx.Module):
    """What `jd.log_likelihood` found. Where `ok` is false, the values and their derivatives are NaN.

    Attributes:
        error: a bound on the error of `value`. Where particles are used it includes three standard errors.
        by_row: the log density of each row given the earlier ones, series end to end. It is 0 for a row that is
            conditioned on.
        plan: to pass to calls under `jit` or `vmap`.
    """

    value: Float[AnyArray, " *batch"]
    error: Float[AnyArray, " *batch"]
    by_row: Float[AnyArray, "*batch rows"]
    ok: Bool[AnyArray, " *batch"]
    plan: FilterPlan = eqx.field(static=True)

    def __repr__(self) -> str:
        if not is_single(self.ok):
            return f"LogLikelihood({self.plan}, traced or batched)"
        return f"LogLikelihood({self.value:.10g} ± {self.error:.2g}{'' if self.ok else ', not ok'}; {self.plan})"


@in_float64
@sparing_compilation
def log_likelihood(
    sde: SDE,
    ts: ArrayLike,
    ys: ArrayLike,
    *,
    observation: Observation | None = None,
    initial: Initial = None,
    plan: FilterPlan | None = None,
    ranges: Ranges | None = None,
    method: str = "exact",
    atol: float | None = None,
    time_unit: TimeUnit | None = None,
    key: PRNGKeyArray | None = None,
    effort: float = 1.0,
) -> LogLikelihood:
    """The log density of the data under the model, with the hidden states integrated out.

    A linear model gets Kalman's filter, one in 1 or 2 dimensions the dual propagator on a grid, and any other gets
    particles. The result can be differentiated by the parameters, and given a plan it is a pure function.

    Args:
        ts, ys, time_unit: times and observations in any form that `jd.estimate` takes. NaN marks a missing entry.
        observation: from `jd.observe`. Without it `ys` holds states, and each series' first row is conditioned on.
        initial: the state at each series' first time: a point, a `jd.Normal`, or a function of the parameters that
            returns one. The default is the stationary law. If there is none it is flat, and the first rows are
            conditioned on.
        plan: that of an eager call. Under `jit` and `vmap`, only a linear model can do without.
        ranges: `(lower, upper)` by parameter, for a plan that is to serve all those values, as in a sampler.
        method: `"gaussian"` gives the Gaussian filter's approximation, whose error is unknown and is given as NaN.
        atol: the largest error to accept. By default it is 0.01 in 1 dimension and 0.1 on a grid in 2, for up to 10,000
            rows; and 0.5 with particles, for up to 250 rows. For more it grows as the square root of their number.
        key: for particles. Without it they use fixed numbers.
        effort: multiplies the work that may go into the search for a plan.

    Raises:
        ValueError, TypeError: for data of the wrong shape or kind, a singular likelihood, or a hidden state that has
            no stationary law and that the data can't fix.
        AccuracyError: if `atol` is not met. Under `jit` and `vmap`, `ok` is false instead, and a warning is issued.

    Example:
        >>> seen = jd.observe.gaussian(lambda t, x, p: x, scale=0.5)
        >>> ll = jd.log_likelihood(jd.models.ornstein_uhlenbeck(), 1.0, [0.3, -0.2, 0.9], observation=seen)
        >>> round(float(ll.value), 4)
        -3.0004
    """
    sde, seed = as_model(sde), seed_from(key)
    check_choice(method, "method", ("exact", "gaussian"))
    observed = pose(sde, ts, ys, observation, initial, time_unit)
    budget = Budget.of(WORK * length_factor(observed.record), effort)
    check_plan(plan, observed.space)
    is_approximate = method == "gaussian" and not observed.space.form.is_linear
    if plan is not None and isinstance(plan, GaussianPlan) != is_approximate:
        raise ValueError(f"`plan` ({plan}) was made with another `method` than {method!r}.")
    limit = None if atol is None else non_negative(atol, "atol")
    arguments = observed.space, observed.record, seed, limit
    if (mode := mode_of(arguments)) is Mode.TRACED:
        plan = plan_without_search(observed, plan, "log_likelihood")
        result = _result(plan, _differentiable(plan, observed, seed), observed, limit)
        jax.lax.cond(in_any_member(~result.ok), lambda: jax.debug.callback(_warn), lambda: None)
        return result

    known = observed.without_derivatives()
    miss = lambda plan, evaluation: evaluation.error / _tolerance(plan, known, limit)
    corners = _corners(known_values(sde), ranges or {})
    spaces = [known.space.at(corner.checked_params()) for corner in corners]
    search = Search(spaces, known.record, seed, miss, budget)
    with budget.shown():
        if plan is None and is_approximate:
            trial = search.tried(sighted(search, known))
        else:
            trial = search.tried(plan) if plan else find(search, known)
    evaluation = trial.evaluation if trial.member == 0 else search.evaluated(trial.plan, known.space)
    if not trial.passes:
        where = f" That is at {corners[trial.member].params}, a corner of `ranges`." * (trial.member > 0)
        raise AccuracyError(shortfall(trial, known, plan is not None) + where, best=_unjudged(trial, evaluation, known))
    if plan is None:
        plan = with_memory(trial.plan, search) if isinstance(trial.plan, GridPlan) else trial.plan
    if mode is Mode.DIFFERENTIATED:
        evaluation = _differentiable(plan, observed, seed)
    return for_caller(_result(plan, evaluation, observed, limit))


def _differentiable(plan: FilterPlan, observed: Observed, seed: Seed) -> Evaluation:
    space, record = observed.space, observed.record
    if not isinstance(plan, ParticlePlan):
        return evaluate(plan, space, record, seed)
    found = evaluate(plan, without_derivatives(space), without_derivatives(record), seed)
    return found._replace(evidence=with_slopes(found.evidence, with_arrays(plan), space, record, seed))


def _tolerance(plan: FilterPlan, observed: Observed, limit: Scalar | None) -> Scalar:
    return plan.tolerance(observed.record.count.astype(real_dtype())) if limit is None else limit


def _result(plan: FilterPlan, evaluation: Evaluation, observed: Observed, limit: Scalar | None) -> LogLikelihood:
    xp, evidence = namespace(evaluation), evaluation.evidence
    is_accurate = evaluation.error <= _tolerance(plan, observed, limit)
    ok = xp.asarray(observed.is_sound & xp.isfinite(evidence.sum()) & is_accurate)
    error = xp.asarray(evaluation.error) * (np.nan if isinstance(plan, GaussianPlan) else 1)
    return LogLikelihood(
        nan_unless(ok, evidence.sum()), error, nan_unless(ok, evidence[: len(observed.rows.ts)]), ok, plan
    )


def _unjudged(trial: Trial, evaluation: Evaluation, observed: Observed) -> LogLikelihood:
    """The best result of a failed search keeps its values."""
    by_row = evaluation.evidence[: len(observed.rows.ts)]
    return for_caller(
        LogLikelihood(evaluation.evidence.sum(), np.asarray(evaluation.error), by_row, np.array(False), trial.plan)
    )


def _corners(sde: SDE, ranges: Ranges) -> list[SDE]:
    """The model, and then the model at corners of the ranges."""
    ends: dict[str, Any] = {}
    for name, pair in ranges.items():
        if not hasattr(pair, "__len__") or len(pair) != 2:
            raise ValueError(
                f"`ranges` must give a pair (lower, upper) for each parameter, got {pair!r:.80} for {name!r}."
            )
        ends[name] = [as_real(end, "ranges") for end in pair]
    if 2 ** len(ends) <= _MOST_CORNERS:
        sides = np.array(list(itertools.product((0, 1), repeat=len(ends))), int)
    else:
        sides = np.random.default_rng(0).integers(0, 2, (_MOST_CORNERS, len(ends)))
    at = lambda side: sde.replace(**{name: pair[i] for (name, pair), i in zip(ends.items(), side, strict=True)})
    return [sde, *map(at, sides)] if ends else [sde]


def _warn() -> None:
    warnings.warn(
        "jd.log_likelihood returned NaN under `jit` or `vmap`: its plan is not accurate at some parameters, or they or "
        "the data are not valid. A sampler rejects such points. That is harmless far from the posterior, as early in "
        "the warm-up; record `ok` to see where it happens, and make the plan for wider `ranges`.",
        RuntimeWarning,
        stacklevel=1,
    )
