"""The fit on exact moments: where values are known it plans and checks, and where they are traced it follows a plan."""

import dataclasses
from typing import Any, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from equinox.internal import unvmap_any

from ..dual import Plan
from ..errors import AccuracyError, float64_advice, is_traced
from .conditional import Dual, closes, ellipsoid
from .fitting import MOST_SHIFT, Outcome, Problem, approach, closer
from .gaps import NODES, Gaps, choose_gaps, distinct_gaps
from .patches import Patches, patchwork
from .pins import pin
from .reading import Rows
from .search import Trial, enough, search
from .status import Status
from .transitions import Transitions
from .trimming import MOST_OMITTED, TOLERATED, fit_where_accurate

_ROUNDS = 4
_MOST_NODES = 64
_MOST_SEPARATE = 500_000  # transitions × states, where each transition needs a solve of its own


def fit_dual(problem: Problem, guess: Any, rows: Rows, plan: Any) -> tuple[Outcome, Plan | Patches | None]:
    """The fit on exact moments, and the plan that gave them."""
    layout = plan.layout if isinstance(plan, Patches) else plan
    if plan is not None and not (isinstance(layout, Plan) and layout.lattice.dim == problem.sde.dim):
        raise ValueError(f"`plan` must be `est.plan` of a fit of the same model, got {plan!r:.80}.")
    start = approach(problem, guess)
    if is_traced(start):
        return _fit_traced(problem, start, rows.resolution, pin(problem.sde), plan, _regular_gaps(rows)), plan
    gaps = None if problem.varies else choose_gaps(problem.data, rows.resolution)
    law, failure = Dual(gaps, *_region(problem.data), pin(problem.sde)), None
    found: list[tuple[Outcome, Plan | Patches]] = []
    first = plan or _closed_plan(problem, law, start)
    for vector in (_start(problem, start, first), np.clip(guess, *problem.box)):  # Sparse data can mislead the first.
        try:
            found.append(_fit_known(problem, law, np.asarray(vector), rows.resolution, first, plan is not None))
        except AccuracyError as error:
            failure = failure or error
        if found and found[-1][0].status == Status.CONVERGED:
            found = found[-1:]
            break
    if not found:
        raise failure or AssertionError
    return found[0]


def _fit_known(
    problem: Problem, law: Dual, vector: Any, resolution: Any, first: Any, given: bool
) -> tuple[Outcome, Plan | Patches]:
    """Fit, and while the moments are too rough at the result, plan again there and go on. A `given` plan stays."""
    fallback = None  # a good fit that left out too much
    for attempt in range(_ROUNDS):
        known = first and (given or not attempt)
        plan, promised = Trial(first, 1.0) if known else search(problem, law, vector, closes(first))
        if fallback and promised * problem.data.count <= fallback[0].used.sum():
            return fallback
        if promised <= (1 - MOST_OMITTED if attempt else 0):  # At the first, a fit to a few may lead somewhere better.
            _refuse(plan, None, given)
        outcome = jax.device_get(fit_where_accurate(problem, _following(problem, law, plan), vector))
        rough = outcome.status in (Status.INACCURATE, Status.DEGENERATE)
        # The first plan was made for the start, so one made for the result may serve more of the data.
        wanted = min(enough(problem), promised - TOLERATED) if isinstance(plan, Patches) else enough(problem)
        wasteful = not (given or attempt) and outcome.used.sum() < wanted * problem.data.count
        if fallback and (outcome.status != Status.CONVERGED or outcome.used.sum() < fallback[0].used.sum()):
            return fallback
        fallback = (outcome, plan) if outcome.status == Status.CONVERGED else None
        interpolated = law.gaps is not None and not law.gaps.distinct
        if not (rough or wasteful) or (not interpolated and (given or (attempt and not np.isfinite(outcome.cost)))):
            break
        vector = outcome.vector if np.isfinite(outcome.cost) else vector
        if law.gaps is not None and interpolated and rough:
            size = 2 * len(law.gaps.nodes)
            gaps = choose_gaps(problem.data, resolution, size) if size <= _MOST_NODES else None
            law = dataclasses.replace(law, gaps=gaps)
    if outcome.status == Status.INACCURATE or (rough and not closes(plan)):
        _refuse(plan, outcome, given)
    return outcome, plan


def _refuse(plan: Plan | Patches, outcome: Outcome | None, given: bool) -> NoReturn:
    cause = "at most of the observations they are inaccurate, or the covariance is singular"
    if outcome and np.isfinite(outcome.cost) and outcome.shift > MOST_SHIFT:
        cause = f"their error could move the estimates by {outcome.shift:.2g} standard errors (limit {MOST_SHIFT})"
    advice = "The gaps may be too long for this model. Or try a better guess, `bounds`, or a check for outliers."
    raise AccuracyError(
        f"The conditional moments of {plan} can't be vouched for at the data: {cause}. "
        f"{'Leave `plan` out.' if given else advice} "
        f'If the observations are closely spaced, method="euler" will do.{float64_advice()}'
    )


def _start(problem: Problem, euler: Any, plan: Any) -> Any:
    """In 2 and 3 dimensions a plan is costly, and serves only near the parameters that it was made for."""
    return closer(problem, euler) if 1 < problem.sde.dim <= 3 and not closes(plan) else euler


@eqx.filter_jit
def _closed_plan(problem: Problem, law: Dual, vector: Any) -> Plan | None:
    """The plan of a lattice that closes. It follows from the model's structure, so tracing finds it once for all."""
    plan = law.moments(problem.model(vector), *law.times(problem.data)).plan
    return plan if closes(plan) else None


@eqx.filter_jit
def _fit_traced(problem: Problem, start: Any, resolution: Any, pins: Any, plan: Any, regular: int) -> Outcome:
    data = problem.data

    def fit_with(gaps: Gaps | None) -> Outcome:
        law = Dual(gaps, *_region(data), pins)
        if plan is None:
            found = law.moments(problem.model(start), *law.times(data))
            law = _following(problem, law, found.plan, None if found.plan.basis == "monomial" else found.placement)
        else:
            law = _following(problem, law, plan)
        return fit_where_accurate(problem, law, _start(problem, start, law.plan))

    if problem.varies:
        return fit_with(None)
    general = lambda: fit_with(choose_gaps(data, resolution))
    if regular >= NODES:
        return general()
    # NaN rows make new gaps. A batch takes the general path only if one of its members needs it.
    nodes, complete = distinct_gaps(data.gap, data.valid, resolution, regular)
    return jax.lax.cond(unvmap_any(~complete), general, lambda: fit_with(Gaps(nodes, nodes[0], complete)))


def _regular_gaps(rows: Rows) -> int:
    """How many distinct gaps the times have if no row is missing. Traced times are expected to be even."""
    if is_traced(rows.ts):
        return 1
    gaps = np.delete(np.diff(rows.ts), np.cumsum(rows.lengths)[:-1] - 1)
    return len(distinct_gaps(gaps, gaps > 0, rows.resolution, NODES)[0]) if np.any(gaps > 0) else 1


def _region(data: Transitions) -> tuple[Any, Any]:
    """The centre and half-axes of an ellipsoid that holds the start of every transition."""
    xp = jnp if is_traced(data) else np
    return ellipsoid(data.start, xp.sqrt(data.squared_move) / 10)


def _following(problem: Problem, law: Dual, plan: Plan | Patches, placement: Any = None) -> Dual:
    """The law with this plan, unless that would be too slow."""
    law = patchwork(law, plan, problem.data) if isinstance(plan, Patches) else law.following(plan, placement)
    if law.gaps is None and law.plan and problem.data.valid.size * law.plan.lattice.size > _MOST_SEPARATE:
        cause = "depends on time" if problem.varies else "can't be interpolated over such uneven gaps"
        raise AccuracyError(
            f"The model {cause}, so each transition needs a solve of its own, and with {law.plan.lattice.size} states "
            f'the limit is about {_MOST_SEPARATE // law.plan.lattice.size:,} of them. Use fewer, or method="euler".'
        )
    return law
