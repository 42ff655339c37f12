"""The fit of a model with hidden states: it chooses a filter, and chooses again as the estimates move."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ..arrays import Scalar, fetched, namespace, real_dtype
from ..budget import Budget
from ..errors import AccuracyError
from ..filtering.gaussian import GaussianPlan
from ..filtering.grid_search import search_grids
from ..filtering.particles import ParticlePlan
from ..filtering.plan import Evaluation, FilterPlan, StartedPlan, evaluate, summarise
from ..filtering.planner import find, plan_without_search, shortfall, sighted
from ..filtering.search import Miss, Search, Trial
from ..filtering.space import Observed
from ..least_squares import Minimum
from .filter_cost import FilterProblem, judged, minimise
from .fitting import MOST_SHIFT, Outcome
from .parameters import Free
from .particle_fit import corrected
from .status import Status

FILTER_WORK = 120.0  # see `jaxdual.budget`
MOST_FILTER_SHIFT = 0.25  # standard errors

# Costs left to gain. A fit that is to be judged takes one more step, with a measured curvature.
_ROUGH, _CONVERGED = 1e-2, 1e-7
_COSTLY, _CONVERGED_IF_COSTLY = 0.02, 1e-3  # the work of a pass, from which evaluations are spared
_ROUNDS = 4  # of planning and fitting
_LEAST_NODES = {1: 64, 2: 0}  # The first grid in 1 dimension has room to spare, since each size is compiled anew.
_FIRST_ERROR = 1e-3  # for each row, at the guess


class Filtered(NamedTuple):
    """A fit, its filter, and what that gave at the estimates."""

    outcome: Outcome
    plan: FilterPlan
    evaluation: Evaluation


def fit_traced(problem: FilterProblem, observed: Observed, guess: Free, given: FilterPlan | None) -> Filtered:
    plan = plan_without_search(observed, given, "estimate")
    if isinstance(plan, ParticlePlan):
        raise ValueError(
            "A fit with particles can't run under `jit` or `vmap`. Call `estimate` once for each data set."
        )
    return _finished(problem, plan, minimise(problem.following(plan), guess, _CONVERGED))


def fit_known(
    problem: FilterProblem, observed: Observed, guess: Free, given: FilterPlan | None, is_gaussian: bool, budget: Budget
) -> Filtered:
    """With `is_gaussian` it is the Gaussian filter's fit, bias and all."""
    fitter = _Fitter(problem, observed, budget, np.clip(guess, *problem.box))
    if (is_gaussian or isinstance(given, GaussianPlan)) and not problem.space.form.is_linear:
        return _finished(problem, *fitter.approach(given, _CONVERGED))
    if given is None:
        return fitter.planned()
    if isinstance(given, ParticlePlan):
        fitter.approach(given.gaussian, _ROUGH)
        return fitter.with_particles(fitter.search().tried(given))
    if isinstance(given, StartedPlan) and fitter.is_costly(given):
        fitter.approach(given.gaussian, _ROUGH)
    return _finished(problem, given, fitter.descend(given))


@dataclasses.dataclass
class _Fitter:
    """An eager fit on its way. `best` is the last minimum, whose curvature the next descent starts from."""

    problem: FilterProblem
    observed: Observed
    budget: Budget
    vector: Free
    best: Minimum | None = None
    approached: tuple[GaussianPlan, Minimum] | None = None

    def search(self, miss: Miss | None = None) -> Search:
        problem = self.problem
        usual = lambda plan, evaluation: _miss(plan, evaluation, float(problem.data.count))
        return Search([problem.space_at(self.vector)], problem.data, problem.seed, miss or usual, self.budget)

    def is_costly(self, plan: FilterPlan) -> bool:
        return plan.work(self.problem.space, self.problem.data) > _COSTLY and not isinstance(plan, GaussianPlan)

    def descend(self, plan: FilterPlan, tolerance: float | None = None) -> Minimum:
        self.budget.doing = f"fitting with: {plan}"
        is_costly = self.is_costly(plan) and self.best is not None
        tolerance = tolerance or (_CONVERGED_IF_COSTLY if is_costly else _CONVERGED)
        best = minimise(
            self.problem.following(plan), self.vector, tolerance, self.best and self.best.curvature, is_costly
        )
        if np.isfinite(best.cost):
            self.best, self.vector = best, best.x
        return best

    def approach(self, given: FilterPlan | None, tolerance: float) -> tuple[GaussianPlan, Minimum]:
        """The Gaussian filter's fit, again with more steps if the estimates need them."""
        plan = given if isinstance(given, GaussianPlan) else sighted(self.search(), self.observed)
        for _ in range(_ROUNDS):
            self.approached = plan, self.descend(plan, tolerance)
            if given or _serves(plan, plan := sighted(self.search(), self.observed)):
                break
        return self.approached  # type: ignore[return-value]

    def planned(self) -> Filtered:
        space, rows = self.problem.space, float(self.problem.data.count)
        if space.form.is_linear:
            plan = find(self.search(), self.observed).plan
        elif space.dim == 1 and (
            first := search_grids(
                self.search(lambda _, found: found.error / (_FIRST_ERROR * rows)), 1.0, _LEAST_NODES[1], is_hasty=True
            )
        ):
            plan = first.plan
        else:
            self.approach(None, _ROUGH)
            plan = None
        for _ in range(_ROUNDS):
            if plan is not None:
                best = self.descend(plan)
                if not self.is_costly(plan) or self.search().tried(plan).passes:
                    fitted = _finished(self.problem, plan, best)
                    if fitted.outcome.status != Status.INACCURATE and not self._has_another_start(plan):
                        return fitted
            trial = find(self.search(), self.observed, _LEAST_NODES.get(space.dim, 0))
            if isinstance(trial.plan, ParticlePlan) and self.approached is None:
                self.approach(None, _ROUGH)
                trial = find(self.search(), self.observed)
            if isinstance(trial.plan, ParticlePlan):
                return self.with_particles(trial)
            plan = trial.plan
        return _finished(self.problem, trial.plan, self.descend(trial.plan))

    def with_particles(self, trial: Trial) -> Filtered:
        assert isinstance(plan := trial.plan, ParticlePlan) and self.approached is not None
        if not trial.passes:
            raise AccuracyError(shortfall(trial, self.observed, is_given=False))
        outcome = judged(self.problem.following(self.approached[0]), self.approached[1])
        if outcome.status not in (Status.CONVERGED, Status.UNFINISHED):
            return Filtered(outcome, plan, trial.evaluation)
        outcome = corrected(self.problem, plan, outcome, trial.evaluation, self.budget)
        self.vector = outcome.vector
        evaluation = self.search().tried(plan).evaluation
        return _with_evaluation(outcome, plan, evaluation, outcome.shift)

    def _has_another_start(self, plan: FilterPlan) -> bool:
        """Whether the estimates have a stationary law that the guess lacked."""
        return (
            self.problem.space.form.is_linear
            and not self.problem.space.form.varies
            and find(self.search(), self.observed).plan != plan
        )


def _serves(plan: GaussianPlan, wanted: GaussianPlan) -> bool:
    """Whether a plan has the steps that are wanted, and about the same first law."""
    if plan.steps < wanted.steps or plan.start.origin != wanted.start.origin:
        return False
    variances = [np.diag(np.reshape(start.covariance, (len(start.mean),) * 2)) for start in (plan.start, wanted.start)]
    offsets = np.subtract(plan.start.mean, wanted.start.mean)
    return bool(np.all(offsets**2 + variances[1] <= 4 * variances[0]) and np.all(variances[0] <= 100 * variances[1]))


def _shift(evaluation: Evaluation) -> Scalar:
    """A bound in standard errors. An error in the rows' log densities moves an estimate by its part along the score."""
    return namespace(evaluation).sqrt((evaluation.discrepancy**2).sum())


def _miss(plan: FilterPlan, evaluation: Evaluation, rows: Scalar) -> Scalar:
    of_value = evaluation.error / plan.tolerance(rows)
    return (
        of_value
        if isinstance(plan, ParticlePlan)
        else namespace(evaluation).maximum(of_value, _shift(evaluation) / MOST_SHIFT)
    )


def _finished(problem: FilterProblem, plan: FilterPlan, best: Minimum) -> Filtered:
    outcome = judged(problem.following(plan), best)
    evaluation = fetched(evaluate(plan, problem.space_at(outcome.vector), problem.data, problem.seed, summarise))
    xp, is_accurate = namespace(evaluation), _miss(plan, evaluation, problem.data.count.astype(real_dtype())) <= 1
    is_doubtful = ~is_accurate & (outcome.status != int(Status.DEGENERATE))
    outcome = dataclasses.replace(outcome, status=xp.where(is_doubtful, np.int32(Status.INACCURATE), outcome.status))
    return _with_evaluation(outcome, plan, evaluation, _shift(evaluation))


def _with_evaluation(outcome: Outcome, plan: FilterPlan, evaluation: Evaluation, shift: Scalar) -> Filtered:
    xp = namespace(outcome, evaluation)
    status = xp.where(
        (outcome.status == 0) & ~(shift <= MOST_FILTER_SHIFT), np.int32(Status.INACCURATE), outcome.status
    )
    residuals = evaluation.watched.residual.T
    changes = dict(status=status, shift=shift, residuals=residuals, log_likelihood=evaluation.evidence.sum())
    return Filtered(dataclasses.replace(outcome, used=xp.isfinite(residuals).any(0), **changes), plan, evaluation)
