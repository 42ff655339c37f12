"""The fit on exact moments: where values are known it plans and checks, and where they are traced it follows a plan."""

import dataclasses
from typing import NamedTuple, NoReturn

import jax
import numpy as np

from ..arrays import Scalar
from ..bases import basis_of
from ..bases.plan import Placement, Plan, Wishes
from ..budget import Budget
from ..data.rows import Rows
from ..errors import AccuracyError, float64_advice
from ..model.region import Vector
from ..planning.candidates import untried_plan
from ..tracing import compiling, tracers
from ..tracing.tracers import in_any_member
from .candidates import best_plan, enough
from .conditional import LEAST_RADIUS, Dual, closes, ellipsoid
from .fitting import MOST_SHIFT, FitProblem, Outcome, closer
from .gaps import NODES, Gaps, choose_gaps, distinct_gaps
from .parameters import Free
from .patches import Patches, patchwork
from .pins import Pins, pin
from .status import Status
from .transitions import Transitions
from .trimming import MOST_OMITTED, TOLERATED, fit_in_loop, fit_in_rounds

_ROUNDS = 4  # of planning and fitting
_MOST_NODES = 64  # for interpolation over the gaps.


class Fitted(NamedTuple):
    """A fit, and the plan that gave its moments."""

    outcome: Outcome
    plan: Plan | Patches

    @property
    def converged(self) -> bool:
        return bool(self.outcome.status == Status.CONVERGED)

    @property
    def used(self) -> int:
        """How many transitions the fit rests on."""
        return int(self.outcome.used.sum())


def exact_plan(problem: FitProblem, guess: Free) -> Plan | None:
    """The plan of a lattice that closes, if there is one."""
    nodes = np.ones(1, guess.dtype)
    return _closed_plan(problem, Dual(Gaps(nodes, nodes[0], np.True_), *_region(problem.data), pin(problem.sde)), guess)


def fit_and_plan(
    problem: FitProblem, euler: Free, guess: Free, rows: Rows, given: Plan | Patches | None, budget: Budget
) -> Fitted:
    """The fit where values are known. It starts near Euler's answer, and from the guess if sparse data mislead that."""
    law = Dual(choose_gaps(problem.data, rows.resolution), *_region(problem.data), pin(problem.sde))
    first = given or exact_plan(problem, guess)
    failed: list[Fitted] = []
    refusals: list[AccuracyError] = []
    for start in (_start(problem, euler, first), np.clip(guess, *problem.box)):
        try:
            fitted = _fit_from(problem, law, np.asarray(start), rows.resolution, first, given is not None, budget)
        except AccuracyError as refusal:
            refusals.append(refusal)
            continue
        if fitted.converged:
            return fitted
        failed.append(fitted)
    if not failed:
        raise refusals[0]
    return failed[0]


def _fit_from(
    problem: FitProblem,
    law: Dual,
    vector: Free,
    resolution: Scalar,
    first: Plan | Patches | None,
    given: bool,
    budget: Budget,
) -> Fitted:
    """Fit, and while the moments are too rough at the result, plan again there and go on. A `given` plan stays."""
    count = problem.data.count
    fallback: Fitted | None = None  # a good fit that left out too much
    for attempt in range(_ROUNDS):
        is_first = attempt == 0
        plan, promised = (
            (first, 1.0) if first and (given or is_first) else best_plan(problem, law, vector, closes(first), budget)
        )
        if fallback and promised * count <= fallback.used:
            return fallback
        if promised <= (0 if is_first else 1 - MOST_OMITTED):  # At first, a fit to a few may lead somewhere better.
            _refuse(plan, None)

        outcome = fit_in_rounds(problem, _following(problem, law, plan), vector)
        fitted = Fitted(outcome, plan)
        if fallback and not (fitted.converged and fitted.used >= fallback.used):
            return fallback
        fallback = fitted if fitted.converged else None

        is_rough = outcome.status in (Status.INACCURATE, Status.DEGENERATE)
        # The first plan was made for the start, so one made for the result may serve more of the data.
        wanted = min(enough(problem), promised - TOLERATED) if isinstance(plan, Patches) else enough(problem)
        is_wasteful = is_first and not given and fitted.used < wanted * count
        if not (is_rough or is_wasteful):
            break
        has_result = np.isfinite(float(outcome.cost))
        can_plan_again = not given and (is_first or has_result)
        interpolated = None if law.gaps.distinct else law.gaps
        if not can_plan_again and interpolated is None:
            break

        vector = outcome.vector if has_result else vector
        if is_rough and interpolated is not None:
            if (size := 2 * len(interpolated.nodes)) > _MOST_NODES:
                break
            law = dataclasses.replace(law, gaps=choose_gaps(problem.data, resolution, size))
    if outcome.status == Status.INACCURATE or (is_rough and not closes(plan)):
        _refuse(plan, outcome)
    return fitted


def _refuse(plan: Plan | Patches, outcome: Outcome | None) -> NoReturn:
    cause = "at most of the observations they are inaccurate, or the covariance is singular"
    if outcome and np.isfinite(float(outcome.cost)) and outcome.shift > MOST_SHIFT:
        cause = f"their error could move the estimates by {outcome.shift:.2g} standard errors (limit {MOST_SHIFT})"
    raise AccuracyError(
        f"The conditional moments of {plan} can't be vouched for at the data: {cause}. "
        f"Leave `plan` out.{float64_advice()}"
    )


def _start(problem: FitProblem, euler: Free, plan: Plan | Patches | None) -> Free:
    """In 2 and 3 dimensions a plan is costly, and serves only near the parameters that it was made for."""
    return closer(problem, euler) if 1 < problem.sde.dim <= 3 and not closes(plan) else euler


@compiling.filter_jit
def _closed_plan(problem: FitProblem, law: Dual, vector: Free) -> Plan | None:
    """The plan of a lattice that closes. It follows from the model's structure, so tracing finds it once for all."""
    moments = law.problem(problem.model(vector))
    return None if moments.facts.closure is None else untried_plan(moments, Wishes())


def fit_with_plan(problem: FitProblem, euler: Free, rows: Rows, plan: Plan | Patches | None) -> Outcome:
    """The fit where values are traced. Without a `plan` it takes the one that needs no trial."""
    regular = 1 if tracers.is_traced(rows.ts) else _count_gaps(rows)  # Traced times are expected to be even.
    return _fit_traced(problem, euler, rows.resolution, pin(problem.sde), plan, regular)


@compiling.filter_jit
def _fit_traced(
    problem: FitProblem, start: Free, resolution: Scalar, pins: Pins, plan: Plan | Patches | None, regular: int
) -> Outcome:
    data = problem.data

    def fit_with(gaps: Gaps) -> Outcome:
        law = Dual(gaps, *_region(data), pins)
        if plan is None:
            moments = law.problem(problem.model(start))
            untried = untried_plan(moments, Wishes())
            basis = basis_of(untried)
            law = _following(problem, law, untried, basis.reusable(basis.place(moments.facts, untried)))
        else:
            law = _following(problem, law, plan)
        return fit_in_loop(problem, law, _start(problem, start, law.plan))

    general = lambda: fit_with(choose_gaps(data, resolution))
    if regular >= NODES:
        return general()
    # NaN rows make new gaps. A batch takes the general path only if one of its members needs it.
    nodes, complete = distinct_gaps(data.gap, data.valid, resolution, regular)
    return jax.lax.cond(in_any_member(~complete), general, lambda: fit_with(Gaps(nodes, nodes[0], complete)))


def _count_gaps(rows: Rows) -> int:
    """How many distinct gaps the times have if no row is missing."""
    gaps = np.delete(np.diff(rows.ts), np.cumsum(rows.lengths)[:-1] - 1)
    return len(distinct_gaps(gaps, gaps > 0, rows.resolution, NODES)[0]) if np.any(gaps > 0) else 1


def _region(data: Transitions) -> tuple[Vector, Vector]:
    """The centre and half-axes of an ellipsoid that holds the start of every transition."""
    return ellipsoid(data.start, LEAST_RADIUS * data.squared_move**0.5)


def _following(problem: FitProblem, law: Dual, plan: Plan | Patches, placement: Placement | None = None) -> Dual:
    """The law with this plan."""
    return patchwork(law, plan, problem.data) if isinstance(plan, Patches) else law.following(plan, placement)
