"""From a problem to a result that passes, or to a refusal that says why none does."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NoReturn, Self

import jax
import numpy as np

from ..analysis.doubts import Doubt, first_that_holds
from ..bases import basis_of
from ..bases.basis import Basis, Candidates, Score
from ..bases.plan import Plan, Wishes
from ..budget import Budget
from ..dual import slopes
from ..dual.expansion import Expansion
from ..dual.problem import Problem
from ..dual.solve import Solution, check_suits, doubts, solve
from ..dual.tolerance import DEFAULT_RTOL
from ..errors import AccuracyError, Attempt, float64_advice
from ..interrupts import interruptibly
from ..precision import kept_exact
from ..search import search
from ..tracing.tracers import Mode, is_eager, known_values
from .candidates import bases_for, untried_plan
from .shortfall import Findings, shortfall

_MOVING_THRESHOLD = Doubt(
    "the derivative moves a jump or a kink that does not lie across one variable, or one of too many",
    "Make the threshold's argument a state variable, smooth the step, or take finite differences.",
)
_TOO_LARGE = Doubt("every lattice for this problem is too large for memory")
SEARCH_WORK = 20.0  # With what is not counted, a refusal then comes within half a minute.
_SHARE_OF_ONE_SOLVE, _CLOSE_MISS = 0.7, 30
_NEAR_MISS = 100  # A solve that came this near tells more than a doubt about another basis does.
_COMPILING = 2.0  # the work of compiling one solve
_NOT_TRUSTED = Score(np.inf, np.inf)


def answer(problem: Problem, wishes: Wishes, plan: Plan | None = None, effort: float = 1.0) -> Expansion:
    """The result of a verb: with the caller's `plan` if there is one, and otherwise with the cheapest that passes."""
    budget = Budget.of(SEARCH_WORK, effort)
    if plan is not None:
        is_fixed_twice = any(wish is not None for wish in wishes)
        if not isinstance(plan, Plan) or plan.lattice.dim != problem.equation.dim or is_fixed_twice:
            raise ValueError("`plan` must be `u.plan` for a model of the same dimension, without `basis` or `order`.")
        check_suits(problem, plan)
        if plan.closes and problem.checked and problem.facts.closure is None:
            plan = None  # It was made where a coefficient is 0, and says nothing of this problem.
    if problem.mode is Mode.TRACED:
        plan = untried_plan(problem, wishes) if plan is None else basis_of(plan).adapted(problem.facts, plan)
        return solve(problem, plan).result
    with budget.shown():
        return searched(problem, wishes, budget) if plan is None else kept_exact(_followed(problem, plan, budget))


def answer_as[Result](result: Callable[[Any], Result], problem: Problem, plan: Plan | None, effort: float) -> Result:
    """`result(answer(...))`, for a verb that shows its expansion in another form. A refusal's `best` has that too."""
    try:
        return result(answer(problem, Wishes(), plan, effort))
    except AccuracyError as refusal:
        refusal.best = refusal.best and result(refusal.best)
        raise


def searched(problem: Problem, wishes: Wishes, budget: Budget) -> Expansion:
    """The first result that passes. Values must be known."""
    if problem.mode is Mode.DIFFERENTIATED:
        return _searched_with_derivatives(problem, wishes, budget)
    planner = Planner(problem, budget)
    found = kept_exact(planner.run(planner.candidates(wishes)).conclusion())
    copy = jax.tree.map(lambda leaf: leaf, found)  # A refiner that held `found` itself would keep it alive.
    return slopes.refinable(found, lambda: _refined(problem, wishes, copy, Budget(budget.total)))


def _searched_with_derivatives(problem: Problem, wishes: Wishes, budget: Budget) -> Expansion:
    """The values are searched for first, which is far faster. The derivatives then start from their plan."""
    values = problem.without_derivatives()
    least = searched(values, wishes, budget)
    # The starting point may be among the variables. Serving it costs little for a smooth model in 1 dimension.
    has_no_slopes = basis_of(least.layout).highest_derivative(least.layout) == 0
    if has_no_slopes or (values.facts.dim == 1 and not values.facts.reading.not_smooth):
        least = _refined(values, wishes, least, Budget(budget.total))
    budget.spent = 0.0  # The derivatives have a budget of their own.
    planner = Planner(problem, budget)

    def candidates() -> Candidates:
        yield least.plan
        if problem.checked:
            yield from planner.candidates(wishes, least.layout)

    return planner.run(candidates()).conclusion()


def _followed(problem: Problem, plan: Plan, budget: Budget) -> Expansion:
    """One solve. A search follows if the plan was made for another task: other paths, or the values alone."""
    planner, basis = Planner(problem, Budget()), basis_of(plan)
    planner.check_hazards(basis)
    if limitation := first_that_holds(basis.limitations(problem.facts)):
        planner.refuse(limitation)
    missed = not planner.score(basis.adapted(problem.facts, plan)).passes and problem.checked
    if missed and basis.has_rivals and (planner.values_passed or basis.is_outgrown(problem.facts, plan)):
        return searched(problem, Wishes(), budget)
    return planner.conclusion()


def _refined(problem: Problem, wishes: Wishes, found: Expansion, budget: Budget) -> Expansion:
    """A solve whose derivatives in the starting point pass too, or else the one that comes nearest."""
    if (
        found.is_exact
        or basis_of(found.layout).is_discrete
        or not problem.checked
        or (miss := slopes.misses(found).max()) <= 1
    ):
        return found
    planner = Planner(problem, budget, with_slopes=True)
    with contextlib.suppress(AccuracyError):  # The next basis may have hazards of its own.
        planner.run(planner.candidates(wishes, found.layout))
    return planner.best if planner.best is not None and planner.miss < miss else found


@dataclasses.dataclass
class Planner:
    """Scores plans by their error on the region, and keeps the best result. Values must be known.

    `with_slopes` holds the derivatives in the starting point to the tolerance too.
    """

    problem: Problem
    budget: Budget
    with_slopes: bool = False
    best: Expansion | None = None
    miss: float = np.inf  # of the best
    attempts: list[Attempt] = dataclasses.field(default_factory=list)
    doubt: Doubt | None = None  # why a solve was not trusted, whatever its checks
    limitation: Doubt | None = None  # why a basis was passed over, before any was tried
    values_passed: bool = False  # in some solve, although its derivatives may not have

    def run(self, candidates: Candidates) -> Self:
        search(candidates, self.score)
        return self

    def candidates(self, wishes: Wishes, least: Plan | None = None) -> Candidates:
        """Those of each basis in turn. The basis of `least` starts at that plan's order."""
        problem, facts = self.problem, self.problem.facts
        bases = bases_for(problem, wishes)
        if wishes.order is not None:  # The caller has chosen the cost.
            self.budget.total = np.inf
        for basis in bases:
            lowest = least.order if least and basis_of(least) == basis else 0
            ladder = (plan for plan in basis.ladder(facts, wishes) if plan.order >= lowest)
            ladder = (basis.with_slopes(plan) if self.with_slopes else plan for plan in ladder)
            first = list(itertools.islice(ladder, 1))  # An `order` that is too large raises before anything compiles.
            if limitation := first_that_holds(basis.limitations(facts)):
                self.limitation = self.limitation if self.attempts else limitation
                continue
            self.check_hazards(basis)
            yield from basis.candidates(facts, itertools.chain(first, ladder), is_last=basis == bases[-1])
            if not problem.checked and wishes.order is not None:  # The caller wants to see this truncation's error.
                return

    def check_hazards(self, basis: Basis) -> None:
        """Refuse at once a problem that no plan of this basis could answer rightly."""
        if hazard := first_that_holds(basis.hazards(self.problem.facts)):
            self.refuse(hazard)

    def score(self, plan: Plan) -> Score:
        """Solve with the plan, unless it is in doubt beforehand or beyond the budget."""
        budget = self.budget
        work = basis_of(plan).work(self.problem.facts, plan) + budget.compiling(plan.placed(None), _COMPILING)
        if self.attempts and not budget.affords(work):
            return _NOT_TRUSTED
        doubt = first_that_holds(doubts(self.problem, plan))
        solution = None if doubt else self._solved(plan, work)
        if solution is None or (doubt := first_that_holds(solution.doubts)):
            self.doubt = doubt
            return _NOT_TRUSTED
        self.doubt = None
        result, derivative = solution.result, solution.derivative_misses
        self.attempts.append(attempt := _attempt(plan, result))
        self.values_passed |= bool(result.ok)
        if result.ok and derivative.thresholds > 1:
            self.refuse(_MOVING_THRESHOLD)

        first_and_last = [0, -1]
        misses = np.maximum(
            np.asarray(solution.misses)[first_and_last], np.array([derivative.first_check, derivative.last_check])
        )
        if self.with_slopes:
            misses = np.maximum(misses, slopes.misses(result)[first_and_last])
        if self.best is None or misses.max() < self.miss:
            self.best, self.miss = result, misses.max()
        is_hopeless = not attempt.error < self._size(attempt) / 2
        return Score(float(misses[0]), float(misses[1]), is_hopeless, known_values(result.series))

    def conclusion(self) -> Expansion:
        """The best result if it passes. If not, the refusal names the most telling cause."""
        if self.best is not None and self.best.ok and (self.miss <= 1 or not self.problem.checked):
            return self.best
        if not self.attempts:
            self.refuse(self.doubt or self.limitation or _TOO_LARGE)
        was_cut_short = self.budget.ran_out and not np.isfinite(self.miss)
        doubt = None if 1 < self.miss < _NEAR_MISS or was_cut_short else self.doubt
        self.refuse(doubt or shortfall(self.problem, self._findings()))

    def refuse(self, doubt: Doubt) -> NoReturn:
        best = None if self.best is None else dataclasses.replace(known_values(self.best), ok=np.asarray(False))
        message = f"No answer can be vouched for: {doubt.cause}. {doubt.mend}{float64_advice()}"
        raise AccuracyError(message, kept_exact(best), tuple(self.attempts))

    def _solved(self, plan: Plan, work: float) -> Solution:
        """One solve, whose adaptive steps may use most of what is left: the next basis needs some too.

        If this basis has come close to the tolerance, it is the better bet, and may use all.
        """
        budget = self.budget
        budget.doing = f"solving with {plan}"
        is_close = self.best is not None and self.best.layout.basis == plan.basis and self.miss < _CLOSE_MISS
        allowance = (1 if is_close else _SHARE_OF_ONE_SOLVE) * max(budget.left - work, 0)
        run = lambda: solve(self.problem, plan, allowance)
        solution = interruptibly(run) if self.problem.mode is Mode.PLAIN and is_eager() else run()
        budget.spend(work + float(solution.work))
        budget.ran_out |= float(solution.work) >= allowance
        return solution

    def _size(self, attempt: Attempt) -> float:
        """About how large the output of an attempt is, as its tolerance shows."""
        rtol = DEFAULT_RTOL if self.problem.rtol is None else max(float(self.problem.rtol), 1e-12)
        return attempt.tolerance / rtol

    def _findings(self) -> Findings:
        derivative_miss = self.miss if self.values_passed else None
        return Findings(self.attempts, derivative_miss, self.budget.ran_out, self.limitation)


def _attempt(plan: Plan, result: Expansion) -> Attempt:
    bound, tolerance = np.asarray(result.bound, float), np.asarray(result.tolerance, float)
    with np.errstate(all="ignore"):
        worst = np.argmax(np.nan_to_num(bound / tolerance))
    return Attempt(plan.basis, plan.order, float(bound[worst]), float(tolerance[worst]))
