"""`jd.estimate`."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree
from numpy.typing import ArrayLike

from ..arguments import as_count, check_choice
from ..arrays import namespace, surely
from ..budget import Budget
from ..data.dates import TimeUnit
from ..data.rows import Columns, Rows, list_rows, read
from ..errors import AccuracyError, float64_advice
from ..model.sde import SDE, as_model
from ..precision import in_float64
from ..tracing.tracers import Mode, mode_of
from .bundle_fit import with_network_prior
from .fitting import MOST_SHIFT, FitProblem, Outcome, approach, fit
from .gmm import MOST_CONDITIONS, count_conditions
from .laws import CIR, Euler, closed_form
from .outliers import Outliers, find_outliers
from .parameters import Fixed, choose, is_real
from .result import Estimate
from .rounding import states_are_coarse, times_are_coarse
from .routes import FIT_WORK, FitPlan, as_plan, fit_known, fit_traced
from .signs import with_signs_of
from .status import CAUSES, Code, Status
from .transitions import transitions
from .trimming import TOLERATED

_METHODS = ("dual", "euler", "exact", "gmm")
_CALLER = 4  # the stack level of the user's call, seen from `_report`


@in_float64
def estimate(
    sde: SDE,
    ts: ArrayLike,
    xs: ArrayLike,
    method: str = "dual",
    *,
    fixed: Fixed = None,
    bounds: PyTree = None,
    time_unit: TimeUnit | None = None,
    plan: FitPlan | None = None,
    steps: int = 200,
    moments: str = "dual",
    instruments: int = 3,
    effort: float = 1.0,
) -> Estimate:
    """Estimate the model's parameters from observations of its whole state. `sde.params` is the starting guess.

    The default minimises ½ Σ (eᵀC⁻¹e + log det C), where e is an observation less its exact mean given the one before,
    and C its exact covariance. Both come from the dual process, or from a small bundle of paths for each transition, so
    the estimates are consistent at any sampling interval, for any model that `simulate` can run. Standard errors have
    the sandwich form. A transition from which paths blow up is left out, and counted in `est.omitted`.
    An eager call computes in float64, even if JAX is left in float32.

    Args:
        ts: increasing times: `(n,)`, one row or list for each series, or a number for an even spacing.
        xs: `(n, dim)`, `(series, n, dim)` or a list of series, which are pooled. pandas objects serve too. A row that
            holds a NaN is a gap, which the transition from the row before to the row after spans. Frames' columns
            are matched by name.
        method: `"dual"`; `"euler"`, the same with one Euler step for the moments; `"exact"`, maximum likelihood for
            the built-in Ornstein–Uhlenbeck, CIR and geometric Brownian motion; or `"gmm"`, the method of moments.
        fixed: names of parameters to hold, such as `["theta", "nu[0]"]`, or a dict of values to hold them at.
        bounds: in the form of `SDE`'s, and on top of the model's own.
        time_unit: required if `ts` holds dates: `"year"`, `"day"`, …, or a timedelta. Time 0 is the earliest date.
        plan: `est.plan` of an eager fit to similar data. Under `jit` or `vmap` it replaces the search for a plan.
        steps: the most evaluations of the criterion.
        moments: for `"gmm"`, whether the conditions use `"dual"` or `"euler"` moments.
        instruments: for `"gmm"`, the highest power of the state that serves as an instrument.
        effort: multiplies the work that may go into making the moments accurate.

    Returns:
        An `Estimate`. If the optimiser fails, the parameters are not identifiable or gross outliers would decide them,
        `ok` is false, the numbers are NaN, `message` gives the cause, and an eager call warns. Under `jit` and `vmap`
        every failure ends that way. Rows that the model can't explain are named in a warning and in the summary.

    Raises:
        ValueError, TypeError: for times out of order, data outside the domain, a constant series or too few points.
        AccuracyError: if the moments' error could move an estimate by a tenth of its standard error.

    Example:
        >>> ts = 0.5 * np.arange(2000)
        >>> xs = jd.simulate(jd.models.ornstein_uhlenbeck(kappa=2.0), 0.0, ts, key=jax.random.key(0), paths=1, dt=0.01)
        >>> est = jd.estimate(jd.models.ornstein_uhlenbeck(), ts, xs, fixed="theta")
        >>> lower, upper = est.confidence_interval(0.999)["kappa"]
        >>> bool(lower < 2.0 < upper)
        True
    """
    sde, budget = as_model(sde), Budget.of(FIT_WORK, effort)
    check_choice(method, "method", _METHODS)
    if moments not in ("dual", "euler") or (moments == "euler" and method != "gmm"):
        raise ValueError(f'`moments` must be "dual", or with method="gmm" it may be "euler", got {moments!r}.')
    sde, layout, box = choose(sde, fixed, bounds)
    law = closed_form(sde) if method == "exact" else Euler() if "euler" in (method, moments) else None
    degree = as_count(instruments, "instruments")
    unknowns = _conditions(sde.dim, degree, len(layout.names)) if method == "gmm" else len(layout.names)
    rows = read(ts, xs, Columns.of_state(sde.dim), time_unit)
    data, status = transitions(rows, sde, unknowns + 1, interior=method == "exact")
    criterion = "gmm" if method == "gmm" else "density" if isinstance(law, CIR) else "gaussian"
    most_steps = np.asarray(as_count(steps, "steps"), np.int32)
    problem = FitProblem(sde.staged(), data, box, most_steps, layout, criterion, degree)
    status = _check_rounding(rows, problem, status)

    traced, guess = mode_of(problem) is not Mode.PLAIN, layout.pack(sde.params)
    problem = with_network_prior(problem, guess)
    if law is not None:
        outcome, plan = fit(problem, law, guess if method == "euler" else approach(problem, guess)), None
    elif traced:
        outcome = fit_traced(problem, guess, rows, as_plan(plan, sde.dim), budget)
    else:
        with budget.shown(), _naming_bad_rows(rows, problem):
            outcome, plan = fit_known(problem, guess, rows, as_plan(plan, sde.dim), budget)
    may_have_changed_sign = traced or np.any(np.asarray(outcome.vector) * guess < 0)
    if may_have_changed_sign:
        outcome = with_signs_of(guess, problem, outcome)

    outliers = find_outliers(data, rows.xs, outcome.residuals, outcome.used)
    if not traced:
        outcome, outliers = jax.device_get((outcome, outliers))
    values = (_traced_values if traced else _values)(problem, outcome, outliers, status)
    vector, errors = values.pop("vector"), values.pop("errors")
    zeros = jax.tree.map(lambda p: np.zeros(np.shape(p), box.dtype) if is_real(p) else p, sde.params)
    stderr = jax.tree.map(lambda p: p if is_real(p) else None, layout.unpack(errors, zeros))
    fitted = layout.model(vector, sde)
    result = Estimate(fitted, stderr, **values, method=method, plan=plan, names=layout.names, lengths=rows.lengths)
    if not traced:
        _report(result, outcome, problem)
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
    # There is no fit, so the residuals are those of a random walk.
    steps = (data.end - data.start) / np.sqrt(data.squared_move[:, None] * data.gap[None] / data.mean(data.gap))
    outliers = jax.device_get(find_outliers(data, rows.xs, steps, data.valid))
    if outliers.gross:
        return f"`xs` lies far from its other values at {list_rows(outliers.rows, rows.lengths)}"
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


def _values(problem: FitProblem, outcome: Outcome, outliers: Outliers, data_status: Code) -> dict[str, Any]:
    """The arrays of an `Estimate`, with NaN for whatever a failed fit must not report."""
    xp, data = namespace(outcome), problem.data
    rows = len(outliers.rows)
    status = xp.where(outliers.gross, np.int32(Status.OUTLIERS), outcome.status)
    status = xp.where(problem.sde.valid(), status, np.int32(Status.GUESS))
    status = xp.where(data_status > 0, data_status, status)[()]
    blank = xp.where(status == 0, 1, np.nan).astype(outcome.vector.dtype)
    covariance = blank * xp.where(outcome.at_bound[:, None] | outcome.at_bound[None], np.nan, outcome.covariance)
    by_row = lambda a: xp.where(outcome.used[None], a, np.nan)[:, :rows].T
    gmm = problem.criterion == "gmm"
    return dict(
        vector=blank * outcome.vector,
        errors=xp.sqrt(xp.diag(covariance)),
        covariance=covariance,
        log_likelihood=blank * outcome.log_likelihood,
        transitions=outcome.used.sum(),
        omitted=data.count - outcome.used.sum(),
        residuals=blank * by_row(outcome.residuals),
        times=by_row(data.time[None])[:, 0],
        starts=by_row(data.start),
        unexplained=outliers.rows,
        j_statistic=blank * 2 * outcome.cost if gmm else None,
        j_dof=outcome.conditions - xp.sum(~outcome.at_bound) if gmm else None,
        moment_error=outcome.shift,
        steps=outcome.steps,
        last=outcome.vector,
        status=status,
        entangled=outcome.entangled,
    )


_traced_values = jax.jit(_values)


def _report(result: Estimate, outcome: Outcome, problem: FitProblem) -> None:
    """Raise if the model can't describe the data at all. Warn of any other failure, and of rows that need a look."""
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
    if not result.ok:
        warnings.warn(f"The fit failed. {result.message}{float64_advice()}", RuntimeWarning, stacklevel=_CALLER)
        return
    if result.objection:
        warnings.warn(result.objection, RuntimeWarning, stacklevel=_CALLER)
    if result.omitted > TOLERATED * problem.data.count:
        warnings.warn(result.omission, RuntimeWarning, stacklevel=_CALLER)
