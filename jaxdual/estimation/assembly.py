"""From where a fit stopped to the `Estimate` that the caller gets."""

import pathlib
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from ..arrays import AnyArray, Flag, namespace
from ..errors import float64_advice
from ..model.sde import SDE
from ..tracing import compiling
from ..tracing.tracers import Mode, is_traced, mode_of
from .fitting import Outcome, Problem
from .outliers import Outliers
from .parameters import Layout, is_real
from .result import Estimate
from .signs import with_signs_of
from .status import Code, Status
from .trimming import TOLERATED

_PACKAGE = str(pathlib.Path(__file__).parents[1])


class Request(NamedTuple):
    """The arguments of `jd.estimate` that every method shares, checked."""

    sde: SDE  # with the fixed values in place
    layout: Layout
    box: Float[AnyArray, "2 free"]
    steps: Int[AnyArray, ""]
    method: str
    plan: Any
    effort: float


class Findings(NamedTuple):
    """What a method found. The last axis runs over the rows, with their padding."""

    outcome: Outcome
    data_status: Code
    outliers: Outliers
    times: Float[AnyArray, " size"]
    starts: Float[AnyArray, "width size"]  # what each residual is tested against
    omitted: Int[AnyArray, ""]
    has_conditions: bool = False  # whether it is the method of moments


def assembled(
    request: Request, problem: Problem, findings: Findings, lengths: tuple[int, ...], **fields: Any
) -> Estimate:
    """`fields` are the rest of the estimate's."""
    sde, layout, traced = request.sde, request.layout, mode_of(problem) is not Mode.PLAIN
    guess = layout.pack(sde.params)
    if traced or np.any(np.asarray(findings.outcome.vector) * guess < 0):
        findings = findings._replace(outcome=with_signs_of(guess, problem, findings.outcome))
    is_valid = problem.sde.valid()
    values = _traced_values(findings, is_valid) if traced else _values(jax.device_get(findings), is_valid)
    vector, errors = values.pop("vector"), values.pop("errors")
    zeros = jax.tree.map(lambda p: np.zeros(np.shape(p), request.box.dtype) if is_real(p) else p, sde.params)
    stderr = jax.tree.map(lambda p: p if is_real(p) else None, layout.unpack(errors, zeros))
    return Estimate(layout.model(vector, sde), stderr, **values, names=layout.names, lengths=lengths, **fields)


def _values(findings: Findings, is_guess_valid: Flag) -> dict[str, Any]:
    """The arrays of an `Estimate`, with NaN for whatever a failed fit must not report."""
    outcome, data_status, outliers, gmm = *findings[:3], findings.has_conditions
    xp, rows = namespace(findings), len(outliers.rows)
    status = xp.where(outliers.gross, np.int32(Status.OUTLIERS), outcome.status)
    status = xp.where(is_guess_valid, status, np.int32(Status.GUESS))
    status = xp.where(data_status > 0, data_status, status)[()]
    blank = xp.where(status == 0, 1, np.nan).astype(outcome.vector.dtype)
    covariance = blank * xp.where(outcome.at_bound[:, None] | outcome.at_bound[None], np.nan, outcome.covariance)
    by_row = lambda a: xp.where(outcome.used[None], a, np.nan)[:, :rows].T
    return dict(
        vector=blank * outcome.vector,
        errors=xp.sqrt(xp.diag(covariance)),
        covariance=covariance,
        log_likelihood=blank * outcome.log_likelihood,
        transitions=outcome.used.sum(),
        omitted=findings.omitted,
        residuals=blank * by_row(outcome.residuals),
        times=by_row(findings.times[None])[:, 0],
        starts=by_row(findings.starts),
        unexplained=outliers.rows,
        j_statistic=blank * 2 * outcome.cost if gmm else None,
        j_dof=outcome.conditions - xp.sum(~outcome.at_bound) if gmm else None,
        moment_error=outcome.shift,
        steps=outcome.steps,
        last=outcome.vector,
        status=status,
        entangled=outcome.entangled,
    )


_traced_values = compiling.filter_jit(_values)


def reported(result: Estimate) -> Estimate:
    """Warn of a failure, and of rows that need a look."""
    if is_traced(result):
        return result
    if not result.ok:
        warn(f"The fit failed. {result.message}{float64_advice()}")
        return result
    if result.objection:
        warn(result.objection)
    if result.omitted > TOLERATED * (result.omitted + result.transitions):
        warn(result.omission)
    return result


def warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, skip_file_prefixes=(_PACKAGE,))
