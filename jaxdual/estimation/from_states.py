"""An estimate from observations of the whole state, by the moments or the density of each transition."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np

from ..arrays import namespace, surely
from ..budget import Budget
from ..data.rows import Rows, list_rows
from ..data.turns import unwrapped
from ..errors import AccuracyError, float64_advice
from ..tracing.tracers import Mode, mode_of
from .assembly import Findings, Request, assembled
from .bundle_fit import with_network_prior
from .fitting import LINEARISED_FLOOR, MOST_SHIFT, FitProblem, Outcome, approach, fit
from .gmm import MOST_CONDITIONS, count_conditions
from .laws import CIR, Euler, Linearised, closed_form
from .outliers import far_rows, find_outliers
from .profile import LawProfiler, has_few_memories
from .result import Estimate
from .rounding import states_are_coarse, times_are_coarse
from .routes import FIT_WORK, as_plan, fit_known, fit_traced
from .status import CAUSES, Code, Status
from .transitions import transitions


def estimate_from_states(request: Request, rows: Rows, has_euler_moments: bool, degree: int) -> Estimate:
    """`degree` is that of the instruments, for the method of moments."""
    sde, layout, method, budget = request.sde, request.layout, request.method, Budget.of(FIT_WORK, request.effort)
    sde, rows = sde.unrolled(), unwrapped(rows, sde.rim)
    law = closed_form(sde) if method == "exact" else Euler() if method == "euler" or has_euler_moments else None
    unknowns = _conditions(sde.dim, degree, len(layout.names)) if method == "gmm" else len(layout.names)
    data, status = transitions(rows, sde, unknowns + 1, interior=method == "exact")
    criterion = "gmm" if method == "gmm" else "density" if isinstance(law, CIR) else "gaussian"
    problem = FitProblem(sde.staged(), data, request.box, request.steps, layout, criterion, degree)
    status = _check_rounding(rows, problem, status)

    traced, guess, plan = mode_of(problem) is not Mode.PLAIN, layout.pack(sde.params), None
    problem = with_network_prior(problem, guess)
    if law is not None:
        outcome = fit(problem, law, guess if method == "euler" else approach(problem, guess))
    elif traced:
        outcome = fit_traced(problem, guess, rows, plan := as_plan(request.plan, sde.dim), budget)
    else:
        with budget.shown(), _naming_bad_rows(rows, problem):
            outcome, plan = fit_known(problem, guess, rows, as_plan(request.plan, sde.dim), budget)

    # A profile is only needed where the state forgets its past few times, so that the gaps are short beside its memory.
    profiler = None
    if criterion != "gmm" and problem.prior is None:
        profiler = LawProfiler(problem, has_few_memories(data), law or Linearised(LINEARISED_FLOOR * data.squared_move))
    outliers = find_outliers(data, rows.xs, outcome.residuals, outcome.used)
    if sde.jumps is not None:  # A jump is no outlier.
        outliers = jax.tree.map(lambda flags: flags & False, outliers)
    omitted = data.count - outcome.used.sum()
    findings = Findings(outcome, status, outliers, data.time, data.start, omitted, criterion == "gmm")
    result = assembled(request, problem, findings, rows.lengths, method=method, plan=plan, profiler=profiler)
    if not traced:
        _refuse(result, outcome, problem)
    return result


def _check_rounding(rows: Rows, problem: FitProblem, status: Code) -> Code:
    """The data's status, with their precision judged too. Known data raise where traced data set the status."""
    checks = {Status.COARSE_TIMES: times_are_coarse, Status.COARSE_STATES: states_are_coarse}
    for fault, check in checks.items():
        is_coarse = check(rows, problem)
        if surely(is_coarse):
            raise ValueError(CAUSES[fault])
        status = namespace(status, is_coarse).where((status == 0) & is_coarse, np.int32(fault), status)
    return status


@contextlib.contextmanager
def _naming_bad_rows(rows: Rows, problem: FitProblem) -> Iterator[None]:
    """If the moments are refused because of a few rows, say so."""
    try:
        yield
    except AccuracyError as error:
        if cause := _rows_at_fault(rows, problem):
            raise AccuracyError(
                f"The conditional moments can't be vouched for at the data: {cause}. Correct those rows, mark them as "
                "missing with NaN, or choose another model."
            ) from error
        raise


def _rows_at_fault(rows: Rows, problem: FitProblem) -> str | None:
    """The rows that may have kept a fit from being found, and why."""
    data = problem.data
    if (far := far_rows(data, rows.xs)).any():
        return f"`xs` lies far from its other values at {list_rows(far, rows.lengths)}"
    on_face = (rows.xs[None] == np.array(problem.sde.domain)[:, None]).any((0, 2))
    if on_face.any():
        return (
            f"`xs` lies on the edge of the model's domain at {list_rows(on_face, rows.lengths)}. If the noise "
            "vanishes there, a stay on the edge has no variance, and the likelihood has no maximum"
        )
    return None


def _conditions(dim: int, degree: int, free: int) -> int:
    count = count_conditions(dim, degree)
    if not free <= count <= MOST_CONDITIONS:
        raise ValueError(
            f'method="gmm" needs from {free} (the free parameters) to {MOST_CONDITIONS} moment conditions, but '
            f"dim={dim} and instruments={degree} give {count}. Change `instruments` or `method`."
        )
    return count


def _refuse(result: Estimate, outcome: Outcome, problem: FitProblem) -> None:
    """Raise if the model can't describe the data at all, or its moments are not accurate."""
    if result.status == Status.DEGENERATE:
        wrong = problem.data.valid & ~np.isfinite(np.asarray(outcome.residuals)).all(0)
        where = ""
        if wrong.any():
            first = problem.data.start[:, np.argmax(wrong)]
            where = f" at {list_rows(wrong, result.lengths)}, first after the observation {first}"
        raise ValueError(
            f"The likelihood is not finite{where}: the conditional covariance is singular, or the model gives NaN. "
            "Check that the guess has noise and that the data avoid states without any. If noise reaches a component "
            'only through another, Euler\'s moments are singular: use method="dual".' + float64_advice()
        )
    if result.status == Status.INACCURATE:
        raise AccuracyError(
            f"Refining the steps and the paths of the bundles still moved an estimate by {outcome.shift:.2g} standard "
            f"errors (limit {MOST_SHIFT}) when the work ran out. Pass `effort=4` or more. If the observations are "
            f'closely spaced, method="euler" will do. This error\'s `best.last` holds the estimates.{float64_advice()}',
            best=result,
        )
