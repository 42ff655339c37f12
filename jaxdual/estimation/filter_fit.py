"""The fit of a model with hidden states: it chooses a filter, and chooses again as the estimates move."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from ..arrays import Scalar, fetched, namespace, real_dtype
from ..budget import Budget
from ..errors import AccuracyError
from ..filtering.counts import CountFilterPlan
from ..filtering.gaussian import GaussianPlan
from ..filtering.grid import GridPlan
from ..filtering.grid_search import search_grids
from ..filtering.particles import ParticlePlan
from ..filtering.plan import Evaluation, FilterPlan, Origin, evaluate, summarise
from ..filtering.planner import find, length_factor, plan_without_search, shortfall, sighted, without_particles
from ..filtering.search import Miss, Search, Trial
from ..filtering.space import Observed
from ..least_squares import Minimum
from .filter_cost import FilterProblem, judged, minimise
from .fitting import MOST_SHIFT, Outcome
from .parameters import Free
from .particle_fit import bias_of_steps, corrected
from .status import Status

FILTER_WORK = 150.0  # see `jaxdual.budget`
MOST_FILTER_SHIFT = 0.25  # standard errors. A plan aims at `MOST_SHIFT`, which leaves room for the estimates to move.

# Costs left to gain. A fit that is to be judged takes one more step, with a measured curvature.
_ROUGH, _CONVERGED = 1e-2, 1e-7
_COSTLY = 0.05  # the work of a pass on a grid, from which a fit takes the grid of its check
_ROUNDS = 4  # of planning and fitting
_LEAST_NODES = 64  # A first grid in 1 dimension has room to spare, since each size is compiled anew.
_FIRST_ERROR, _FIRST_WORK = 1e-3, 1.0  # of that grid at the guess: for each row, and in all
_MOST_STEP_BIAS = 0.17  # standard errors. Its measurement has a noise of about half as much.
_LOOSER = 2  # times the usual tolerance, for the likelihood of a fit. The estimates have a bound of their own.


class Filtered(NamedTuple):
    """A fit, its filter, and what that gave at the estimates."""

    outcome: Outcome
    plan: FilterPlan
    evaluation: Evaluation


def fit_traced(problem: FilterProblem, observed: Observed, guess: Free, given: FilterPlan | None) -> Filtered:
    plan = plan_without_search(observed, given, "estimate")
    if isinstance(plan, ParticlePlan):
        raise ValueError("A fit with particles can't run under `jit` or `vmap`. Call `estimate` for each data set.")
    following = problem.following(plan)
    return _checked(problem, plan, judged(following, minimise(following, guess, _CONVERGED)))


@dataclasses.dataclass
class Fitter:
    """An eager fit on its way.

    Attributes:
        vector: where it stands.
        curvature: that of the last descent, for the next to start from.
        approached: the fit of the Gaussian filter, if there has been one.
    """

    problem: FilterProblem
    observed: Observed
    budget: Budget
    vector: Free
    curvature: np.ndarray | None = None
    approached: tuple[GaussianPlan, Minimum] | None = None

    def approximate(self, given: FilterPlan | None) -> Filtered:
        """The Gaussian filter's fit, bias and all."""
        plan, best = self._approach(given, _CONVERGED)
        return _checked(self.problem, plan, judged(self.problem.following(plan), best))

    def following(self, plan: FilterPlan) -> Filtered:
        """The fit with a plan that the caller gave."""
        if isinstance(plan, ParticlePlan):
            self._approach(plan.gaussian, _ROUGH)
            return self._with_particles(self._search().tried(plan))
        if isinstance(plan, GridPlan) and self._is_costly(plan):
            self._approach(plan.gaussian, _ROUGH)
        return self._fitted(plan)

    def planned(self) -> Filtered:
        trial = self._first_trial()
        for _ in range(_ROUNDS):
            if isinstance(trial.plan, ParticlePlan):
                return self._with_particles(trial)
            if isinstance(trial.plan, GaussianPlan):  # Nothing better could be tried.
                raise AccuracyError(shortfall(trial, self.observed, is_given=False))
            fitted, is_linear = self._fitted(trial.plan), self.problem.space.form.is_linear
            # A linear model is planned again anyway, since it may have gained a stationary law that its guess lacked.
            # The master equation serves rates only up to a few times those that it was planned for.
            is_stuck = isinstance(trial.plan, CountFilterPlan) and fitted.outcome.status == Status.UNFINISHED
            if fitted.outcome.status not in (Status.INACCURATE, Status.DEGENERATE) and not (is_linear or is_stuck):
                break
            if (trial := self._found()).plan == fitted.plan:
                break
        return fitted

    def _first_trial(self) -> Trial:
        """A grid in 1 dimension may serve the guess itself. Otherwise the Gaussian filter leads the way."""
        space, rows = self.problem.space, float(self.problem.data.count)
        loose = self._search(lambda plan, evaluation: evaluation.error / (_FIRST_ERROR * rows))
        if space.form.is_bounded:
            return find(loose, self.observed)
        if space.with_jumps is not None:
            if first := without_particles(loose):
                return first
            self._approach(None, _ROUGH)
        elif not space.form.is_linear:
            most_work = _FIRST_WORK * length_factor(self.problem.data)
            if space.dim == 1 and (first := search_grids(loose, most_work, _LEAST_NODES, is_hasty=True)):
                return first
            self._approach(None, _ROUGH)
        return self._found()

    def _found(self) -> Trial:
        """The best filter where the fit stands. Particles go on from the Gaussian filter's fit, so they need one."""
        trial = find(self._search(), self.observed, _LEAST_NODES * (self.problem.space.dim == 1))
        is_approached = self.approached is not None and self.approached[1].x is self.vector
        if isinstance(trial.plan, ParticlePlan) and not is_approached:
            self._approach(None, _ROUGH)
            return self._search().tried(trial.plan)
        return trial

    def _search(self, miss: Miss | None = None) -> Search:
        problem = self.problem
        usual = lambda plan, evaluation: _miss(plan, evaluation, float(problem.data.count))
        return Search([problem.space_at(self.vector)], problem.data, problem.seed, miss or usual, self.budget)

    def _is_costly(self, plan: FilterPlan) -> bool:
        return isinstance(plan, GridPlan) and plan.work(self.problem.space, self.problem.data) > _COSTLY

    def _descend(self, plan: FilterPlan, tolerance: float) -> Minimum:
        self.budget.doing = f"fitting with: {plan}"
        is_sparing = isinstance(plan, GridPlan) and plan.is_check and self.curvature is not None
        best = minimise(self.problem.following(plan), self.vector, tolerance, self.curvature, is_sparing)
        if math.isfinite(best.cost):
            self.vector, self.curvature = best.x, np.asarray(best.curvature)
        return best

    def _fitted(self, plan: FilterPlan) -> Filtered:
        """The check bounds how far its own estimates lie from the plan's, so where a plan is costly they will do."""
        if isinstance(plan, GridPlan) and self._is_costly(plan):
            best = self._descend(plan.coarser(), _ROUGH)
            if best.converged:
                return _checked(self.problem, plan, judged(self.problem.following(plan.coarser()), best))
        return _checked(self.problem, plan, judged(self.problem.following(plan), self._descend(plan, _CONVERGED)))

    def _approach(self, given: FilterPlan | None, tolerance: float) -> tuple[GaussianPlan, Minimum]:
        """The Gaussian filter's fit, and again if the estimates need more steps or another first law."""
        plan = given if isinstance(given, GaussianPlan) else sighted(self._search(), self.observed)
        for _ in range(_ROUNDS):
            approached = plan, self._descend(plan, tolerance)
            # A first law that the guess had is kept, even if these rough estimates seem to have none.
            if (
                given is not None
                or (search := self._search()).surveys[0].start.origin == Origin.FLAT != plan.start.origin
            ):
                break
            if _serves(plan, plan := sighted(search, self.observed)):
                break
        self.approached = approached
        return approached

    def _with_particles(self, trial: Trial) -> Filtered:
        plan = trial.plan
        assert isinstance(plan, ParticlePlan) and self.approached is not None
        if not trial.miss <= MOST_FILTER_SHIFT / MOST_SHIFT:
            raise AccuracyError(shortfall(trial, self.observed, is_given=False))
        while bias_of_steps(self.problem, plan, self.vector, trial.evaluation) > _MOST_STEP_BIAS:
            if not self._search().affords(finer := dataclasses.replace(plan, steps=2 * plan.steps)):
                break
            plan, trial = finer, self._search().tried(finer)
        if self.approached[0].steps < plan.steps:
            self._approach(plan.gaussian, _ROUGH)
        rough = judged(self.problem.following(self.approached[0]), self.approached[1])
        outcome = corrected(self.problem, plan, rough, trial.evaluation, self.budget)
        self.vector = outcome.vector
        return _with_evaluation(outcome, plan, self._search().tried(plan).evaluation, outcome.shift)


def _serves(plan: GaussianPlan, wanted: GaussianPlan) -> bool:
    """Whether a plan has the steps that are wanted, and a first law that covers the wanted one."""
    if plan.steps < wanted.steps or plan.start.origin != wanted.start.origin:
        return False
    own, other = (np.diag(np.reshape(start.covariance, (len(start.mean),) * 2)) for start in (plan.start, wanted.start))
    return bool(np.all(np.subtract(plan.start.mean, wanted.start.mean) ** 2 + other <= 4 * own))


def _shift(evaluation: Evaluation) -> Scalar:
    """A bound in standard errors. An error in the rows' log densities moves an estimate by its part along the score."""
    return namespace(evaluation).sqrt((evaluation.discrepancy**2).sum())


def _miss(plan: FilterPlan, evaluation: Evaluation, rows: Scalar) -> Scalar:
    of_value = evaluation.error / (_LOOSER * plan.tolerance(rows))
    if isinstance(plan, ParticlePlan):
        return of_value
    return namespace(evaluation).maximum(of_value, _shift(evaluation) / MOST_SHIFT)


def _checked(problem: FilterProblem, plan: FilterPlan, outcome: Outcome) -> Filtered:
    """The outcome of a filter without sampling, with the verdict of its check."""
    evaluation = fetched(evaluate(plan, problem.space_at(outcome.vector), problem.data, problem.seed, summarise))
    miss = _miss(plan, evaluation, problem.data.count.astype(real_dtype()))
    is_doubtful = ~(miss <= MOST_FILTER_SHIFT / MOST_SHIFT) & (outcome.status != int(Status.DEGENERATE))
    status = namespace(is_doubtful).where(is_doubtful, np.int32(Status.INACCURATE), outcome.status)
    return _with_evaluation(dataclasses.replace(outcome, status=status), plan, evaluation, _shift(evaluation))


def _with_evaluation(outcome: Outcome, plan: FilterPlan, evaluation: Evaluation, shift: Scalar) -> Filtered:
    xp, residuals = namespace(outcome, evaluation), evaluation.watched.residual.T
    is_shifted = (outcome.status == int(Status.CONVERGED)) & ~(shift <= MOST_FILTER_SHIFT)
    outcome = dataclasses.replace(
        outcome,
        status=xp.where(is_shifted, np.int32(Status.INACCURATE), outcome.status),
        shift=xp.asarray(shift),
        residuals=residuals,
        log_likelihood=evaluation.evidence.sum(),
        used=xp.isfinite(residuals).any(0),
    )
    return Filtered(outcome, plan, evaluation)
