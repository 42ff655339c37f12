"""Where the default method takes its moments from: an expansion that all transitions share, or bundles of paths."""

import contextlib

import jax
import numpy as np

from ..bases.plan import Plan
from ..budget import Budget
from ..data.rows import Rows
from ..errors import AccuracyError
from .bundle_fit import Bundles, completed, fit_on_bundles
from .conditional import closes
from .dual_fit import exact_plan, fit_and_plan, fit_with_plan
from .fitting import FitProblem, Outcome, approach
from .parameters import Free
from .patches import Patches

FitPlan = Plan | Patches | Bundles

FIT_WORK = 20.0  # for the search among expansions, and as much again for bundles; see `jaxdual.budget`
# Transitions. The work of bundles grows with them, and faster, since more data show a smaller error. In 2 and 3
# dimensions, planning and compiling patches takes about as long as bundles do for so many.
_LONG_SERIES = 10_000


def as_plan(plan: FitPlan | None, dim: int) -> FitPlan | None:
    """The caller's `plan`, checked."""
    layout = plan.layout if isinstance(plan, Patches) else plan
    if not (plan is None or isinstance(plan, Bundles) or (isinstance(layout, Plan) and layout.lattice.dim == dim)):
        raise ValueError(f"`plan` must be `est.plan` of a fit of the same model, got {plan!r:.80}.")
    return plan


def fit_known(
    problem: FitProblem, guess: Free, rows: Rows, given: FitPlan | None, budget: Budget
) -> tuple[Outcome, FitPlan]:
    """The fit where values are known. If no expansion is found that serves, bundles do."""
    _check_jumps(problem, guess, given)
    euler = np.asarray(approach(problem, guess))
    is_long = problem.sde.dim <= 3 and int(problem.data.count) > _LONG_SERIES
    if not isinstance(given, Bundles) and _suits_an_expansion(problem, guess, given, is_long):
        # Where data rest on a face, a refusal may mean that the likelihood has no maximum. Bundles would hide that.
        rests_on_a_face = (problem.data.start[None] == np.array(problem.sde.domain)[..., None]).any()
        with (
            contextlib.nullcontext()
            if given or rests_on_a_face or problem.sde.jumps
            else contextlib.suppress(AccuracyError)
        ):
            outcome, plan = fit_and_plan(problem, euler, guess, rows, given, budget)
            return completed(problem, outcome, Budget(budget.total)), plan
    budget.spent = 0.0
    return jax.device_get(fit_on_bundles(problem, euler, guess, budget)), Bundles()


def fit_traced(problem: FitProblem, guess: Free, rows: Rows, given: FitPlan | None, budget: Budget) -> Outcome:
    """The fit where values are traced."""
    _check_jumps(problem, guess, given)
    euler = approach(problem, guess)
    if isinstance(given, Bundles) or not _suits_an_expansion(problem, guess, given, is_long=False):
        return fit_on_bundles(problem, euler, guess, budget)
    outcome = fit_with_plan(problem, euler, rows, given)
    return outcome if closes(given or exact_plan(problem, guess)) else completed(problem, outcome, budget)


def _check_jumps(problem: FitProblem, guess: Free, given: FitPlan | None) -> None:
    """No bundle follows a jump."""
    is_open = lambda: problem.varies or exact_plan(problem, guess) is None or not (given is None or closes(given))
    if problem.sde.jumps is not None and is_open():
        raise AccuracyError(
            "No method serves whole states of this model with jumps: its moments don't close or read the time, and "
            'no filter is quick enough. Give an `observation` with noise, use method="euler" if the rows are close '
            "together, or for large counts use `langevin=True`."
        )


def _suits_an_expansion(problem: FitProblem, guess: Free, given: Plan | Patches | None, is_long: bool) -> bool:
    """An expansion takes a solve for each starting time, and for each of a network's many weights."""
    if problem.varies:
        return False
    is_cheap = problem.prior is None and (problem.sde.dim == 1 or is_long)
    return given is not None or is_cheap or exact_plan(problem, guess) is not None
