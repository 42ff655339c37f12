"""`jd.estimate`."""

import numpy as np
from jaxtyping import PRNGKeyArray, PyTree
from numpy.typing import ArrayLike

from ..arguments import as_count, check_choice
from ..arrays import namespace, surely
from ..bases.plan import Plan
from ..data.dates import TimeUnit
from ..data.rows import Columns, list_rows, read
from ..errors import AccuracyError
from ..model.observations import Observation
from ..model.sde import SDE, as_model
from ..precision import in_float64
from ..tracing.compiling import sparing_compilation
from .assembly import Request, reported, warn
from .from_states import estimate_from_states
from .laws import closed_form
from .parameters import Fixed, choose
from .result import Estimate
from .routes import FitPlan
lazy from ..filtering.plan import FilterPlan
lazy from ..filtering.planner import NoFilter
lazy from ..filtering.space import Initial, pose
lazy from .from_filter import estimate_filtered

_METHODS = ("dual", "euler", "exact", "gaussian", "gmm")


@in_float64
@sparing_compilation
def estimate(
    sde: SDE,
    ts: ArrayLike,
    xs: ArrayLike,
    method: str = "dual",
    *,
    observation: Observation | None = None,
    initial: Initial = None,
    fixed: Fixed = None,
    bounds: PyTree = None,
    time_unit: TimeUnit | None = None,
    plan: FitPlan | FilterPlan | None = None,
    steps: int = 200,
    moments: str = "dual",
    instruments: int = 3,
    key: PRNGKeyArray | None = None,
    effort: float = 1.0,
) -> Estimate:
    """Estimate the model's parameters from data. `sde.params` is the starting guess.

    With an `observation`, or rows that are partly missing, it maximises `jd.log_likelihood`. For whole states, the
    default minimises ½ Σ (eᵀC⁻¹e + log det C), where e is an observation less its exact mean given the one before,
    and C its exact covariance. Both come from the dual process, or from a small bundle of paths for each transition, so
    the estimates are consistent at any sampling interval, for any model that `simulate` can run. Standard errors have
    the sandwich form. A transition from which paths blow up is left out, and counted in `est.omitted`.
    With jumps the default is the true likelihood, or the moments where no filter serves and the lattice closes.
    An eager call computes in float64, even if JAX is left in float32.

    Args:
        ts: increasing times: `(n,)`, one row or list for each series, or a number for an even spacing.
        xs: `(n, width)`, `(series, n, width)` or a list of series, which are pooled. A row is a state, unless there is
            an `observation`. pandas objects serve too, and frames' columns are matched by name. NaN marks a missing
            entry; "euler" and "gmm" leave out the whole of its row.
        method: `"dual"`; `"euler"`, the same with one Euler step for the moments; `"exact"`, maximum likelihood;
            `"gmm"`, the method of moments; or `"gaussian"`, the Gaussian filter's approximate likelihood.
        observation, initial, key: as for `jd.log_likelihood`.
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
        AccuracyError: if the moments' error could move an estimate by a tenth of its standard error, or a filter's by
            a quarter.

    Example:
        >>> ts = 0.5 * np.arange(2000)
        >>> xs = jd.simulate(jd.models.ornstein_uhlenbeck(kappa=2.0), 0.0, ts, key=jax.random.key(0), paths=1, dt=0.01)
        >>> est = jd.estimate(jd.models.ornstein_uhlenbeck(), ts, xs, fixed="theta")
        >>> lower, upper = est.confidence_interval(0.999)["kappa"]
        >>> bool(lower < 2.0 < upper)
        True
    """
    sde = as_model(sde)
    check_choice(method, "method", _METHODS)
    if moments not in ("dual", "euler") or (moments == "euler" and method != "gmm"):
        raise ValueError(f'`moments` must be "dual", or with method="gmm" it may be "euler", got {moments!r}.')
    sde, layout, box = choose(sde, fixed, bounds)
    request = Request(sde, layout, box, np.asarray(as_count(steps, "steps"), np.int32), method, plan, effort)
    degree = as_count(instruments, "instruments")
    is_hidden = observation is not None or initial is not None
    if method in ("euler", "gmm") and is_hidden:
        raise ValueError(f"method={method!r} needs whole states. With `observation` or `initial`, leave `method` out.")
    filtered = lambda: estimate_filtered(request, pose(sde, ts, xs, observation, initial, time_unit, "xs"), key)
    if sde.rim.absorbing.any() and method in ("euler", "gmm"):
        raise ValueError(f"method={method!r} doesn't follow an absorbing face. Leave `method` out.")
    if sde.jumps is not None and method in ("dual", "exact") and not is_hidden and not isinstance(plan, Plan):
        # A mean and a covariance seldom tell jumps from noise, so they serve only where no filter does.
        try:
            return reported(filtered())
        except NoFilter:
            if method == "exact" or sde.rim.absorbing.any():
                raise
            return reported(
                estimate_from_states(request, read(ts, xs, Columns.of_state(sde.dim), time_unit), False, degree)
            )
    # Moments can't show an absorption, or a move of unknown turns. In 1 dimension the true likelihood is cheap.
    is_on_a_ring = sde.dim == 1 and sde.rim.periodic[0] and method == "dual" and not sde.dynamics().varies
    if is_hidden or is_on_a_ring or sde.rim.absorbing.any():
        return reported(filtered())
    if method == "gaussian" or (method == "exact" and closed_form(sde) is None):
        return reported(filtered())
    rows = read(ts, xs, Columns.of_state(sde.dim), time_unit)
    seen = ~namespace(rows.xs).isnan(rows.xs)
    is_partial = surely(seen.any(1) & ~seen.all(1))
    if (method == "dual" and is_partial.any()) if plan is None else isinstance(plan, FilterPlan):
        try:
            return reported(filtered())
        except AccuracyError as refusal:
            if plan is not None or not seen.all(1).any():
                raise
            warn(f"The partly missing {list_rows(is_partial, rows.lengths)} had to be left out. {refusal}")
    return reported(estimate_from_states(request, rows, moments == "euler", degree))
