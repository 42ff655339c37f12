"""An estimate by the likelihood of a filter, for noisy or partial observations."""

import dataclasses

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from ..arrays import namespace, running_maximum, surely
from ..budget import Budget
from ..data.record import Record
from ..data.rows import list_rows
from ..errors import AccuracyError
from ..filtering.gaussian import GaussianPlan
from ..filtering.grid import GridPlan
from ..filtering.plan import FilterPlan, StartedPlan, seed_from
from ..filtering.planner import check_plan, length_factor, shortfall
from ..filtering.search import Trial
from ..filtering.space import Observed
from ..model.observations import Gaussian, WithMoments
from ..tracing.tracers import Mode, mode_of
from .assembly import Findings, Request, assembled
from .bundle_fit import with_network_prior
from .filter_cost import FilterProblem
from .filter_fit import FILTER_WORK, MOST_FILTER_SHIFT, Filtered, Fitter, fit_traced
from .outliers import Outliers, far_rows, find_outliers
from .profile import FilterProfiler
from .result import Estimate
from .status import Code, Status
from .transitions import Transitions

_MOST_PROFILED = 5000  # rows. For more, a profile is followed only on request.
_MOST_PROFILE_WORK = 0.03  # of one pass. A filter that takes more is profiled by its Gaussian approximation.


def estimate_filtered(request: Request, observed: Observed, key: PRNGKeyArray | None) -> Estimate:
    space, record, layout = observed.space, observed.record, request.layout
    check_plan(request.plan, space)
    if isinstance(request.plan, GridPlan):  # A memory holds only near the parameters that it was found for.
        request = request._replace(plan=dataclasses.replace(request.plan, memory=0))
    guess, budget = layout.pack(request.sde.params), Budget.of(FILTER_WORK * length_factor(record), request.effort)
    problem = FilterProblem(request.sde.staged(), record, request.box, request.steps, layout, space, seed_from(key))
    problem, status = with_network_prior(problem, guess), _status(observed, len(layout.names))
    if traced := mode_of(problem) is not Mode.PLAIN:
        fitted = fit_traced(problem, observed, guess, request.plan)
    else:
        _refuse_far_rows(observed)
        fitter = Fitter(problem, observed, budget, np.clip(guess, *problem.box))
        is_approximate = request.method == "gaussian" or isinstance(request.plan, GaussianPlan)
        with budget.shown():
            if is_approximate and not space.form.is_linear:
                fitted = fitter.approximate(request.plan)
            else:
                fitted = fitter.planned() if request.plan is None else fitter.following(request.plan)

    outcome, plan, summary = fitted.outcome, fitted.plan, fitted.evaluation.watched
    xp, has_moments = namespace(outcome), isinstance(space.observation, WithMoments)
    outliers = Outliers(np.zeros(len(observed.rows.ts), bool), np.zeros((), bool))
    if has_moments and space.with_jumps is None:  # A jump is no outlier.
        outliers = find_outliers(_moves(record), observed.rows.xs, outcome.residuals, outcome.used)
    is_short = np.asarray(record.size <= _MOST_PROFILED)
    findings = Findings(outcome, status, outliers, record.rows.time, summary.expected.T, xp.zeros((), int))
    result = assembled(
        request,
        problem.following(plan),
        findings,
        observed.rows.lengths,
        method="gaussian" if isinstance(plan, GaussianPlan) else "exact",
        plan=plan,
        profiler=None if problem.prior else FilterProfiler(problem.following(_cheap(plan, observed)), is_short),
        residuals_of="observations" if has_moments else "updates",
    )
    if not traced:
        _refuse(result, fitted, observed, request.plan is not None)
    return result


def _status(observed: Observed, free: int) -> Code:
    """That of the data. Known data raise where traced data set it."""
    rows, xp = observed.record.rows, namespace(observed.record)
    is_few = rows.seen.sum() <= free
    is_constant = xp.all(rows.y == rows.y[:1]) & observed.space.form.is_told_by_means
    if surely(is_few):
        raise ValueError(
            f"Too few observations: this fit needs more than {free} entries, but `xs` has {rows.seen.sum()}."
        )
    if surely(is_constant):
        raise ValueError("A diffusion can't be fitted to a constant series, and `xs` never changes.")
    faults = {
        Status.TIMES: ~observed.record.is_orderly,
        Status.OUTSIDE: ~observed.is_admitted,
        Status.TOO_FEW: is_few,
        Status.CONSTANT: is_constant,
    }
    xp = namespace(faults)
    return xp.select([xp.asarray(fault) for fault in faults.values()], list(map(np.int32, faults)), np.int32(0))


def _refuse_far_rows(observed: Observed) -> None:
    """No filter but Kalman's reaches a gross outlier. Counts and heavy tails may have honest spikes."""
    space, rows = observed.space, observed.rows
    is_additive = space.form.is_told_by_means and isinstance(space.observation, Gaussian) and space.with_jumps is None
    if is_additive and not space.form.is_linear and (far := far_rows(_moves(observed.record), rows.xs)).any():
        raise AccuracyError(
            f"`xs` lies so far from its other values at {list_rows(far, rows.lengths)} that this would decide the "
            "estimates. Correct it, mark it as missing with NaN, or use jd.observe.density with heavy tails."
        )


def _moves(record: Record) -> Transitions:
    """Each entry's move since it was last seen, for the search for outliers."""
    rows, xp = record.rows, namespace(record)
    latest = running_maximum(xp.where(rows.seen | rows.first[:, None], rows.number[:, None], 0))
    held = xp.take_along_axis(rows.y, latest, 0)
    return Transitions(rows.time, rows.gap, xp.roll(held, 1, 0).T, held.T, ~rows.first & record.valid)


def _cheap(plan: FilterPlan, observed: Observed) -> FilterPlan:
    if not isinstance(plan, StartedPlan):
        return plan
    is_cheap = plan.is_smooth and plan.work(observed.space, observed.record) <= _MOST_PROFILE_WORK
    return plan if is_cheap else plan.gaussian


def _refuse(result: Estimate, fitted: Filtered, observed: Observed, is_given: bool) -> None:
    if result.status not in (Status.DEGENERATE, Status.INACCURATE):
        return
    evaluation = jax.device_get(fitted.evaluation)
    trial = Trial(
        fitted.plan, evaluation, float(evaluation.error / fitted.plan.tolerance(float(observed.record.count)))
    )
    cause = shortfall(trial, observed, is_given)
    if trial.passes:
        cause = (
            f"With {fitted.plan}, the estimates did not come within {MOST_FILTER_SHIFT} standard errors of the best "
            'before the work ran out. Pass `effort=4` or a better guess; method="gaussian" gives rough estimates.'
        )
    raise AccuracyError(f"{cause} This error's `best.last` holds where the fit stopped.", best=result)
