"""The search for a plan whose moments are accurate at the data, which may fill little of the region around them."""

import dataclasses
from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from ..bases.patch import SteppedPlan
from ..bases.plan import Plan, Wishes
from ..budget import Budget
from ..errors import AccuracyError
from ..planning.planner import searched
from ..search import best_of, search
from ..tracing import compiling
from .conditional import Dual, shared
from .fitting import FitProblem
from .judge import Judge
from .parameters import Free
from .patches import Patches
from .tiling import tile
from .trimming import MOST_OMITTED, TOLERATED

_TOLERANCES = (3e-3, 1e-4, 3e-6, 1e-7)  # asked on the whole region, loosest first
_ORDERS = {1: (32,), 2: (20, 30), 3: (12, 16)}  # of a patch
_AIM = 8  # Patches aim to leave out this many times fewer transitions than they may, to serve similar data too.


class _Trial(NamedTuple):
    """A plan, and the share of the transitions that it serves."""

    plan: Plan | Patches | None
    kept: float
    passes: bool
    refusal: AccuracyError | None = None

    @property
    def miss(self) -> float:
        return 1 - self.kept


@dataclasses.dataclass(frozen=True)
class _WholeRegion:
    """One expansion, as `jd.moments` would choose it at this tolerance. With None it is the best that there is."""

    rtol: float | None

    def tried(self, judge: Judge) -> _Trial:
        law, problem = judge.law, judge.problem
        try:
            found = searched(law.problem(problem.model(judge.vector), self.rtol), Wishes(), judge.budget)
        except AccuracyError as refusal:
            return _Trial(None, 0.0, False, refusal)
        kept = judge.served(judge.errors(law.following(found.plan), shared(found), judge.sample, np.True_)).mean()
        return _Trial(found.plan, kept, kept >= enough(problem))


@dataclasses.dataclass(frozen=True)
class _Tiled:
    """As many patches with this layout as the data need."""

    layout: SteppedPlan

    def tried(self, judge: Judge) -> _Trial:
        plan, kept = tile(judge, self.layout, 1 - (1 - enough(judge.problem)) / _AIM)
        return _Trial(plan, kept, kept >= enough(judge.problem))


def enough(problem: FitProblem) -> float:
    """The share of the transitions that a plan should serve. In one dimension a finer plan is cheap."""
    return 1.0 if problem.sde.dim == 1 else 1 - TOLERATED


def best_plan(
    problem: FitProblem, law: Dual, vector: Free, closed: bool, budget: Budget
) -> tuple[Plan | Patches, float]:
    """The first plan that serves enough of the data at `vector`, or else the best; and the share that it serves."""
    judge = Judge(problem, law, vector, budget)
    trials = search(_candidates(judge, closed), lambda candidate: candidate.tried(judge))
    best = best_of([*trials, _Trial(None, 0.0, False)])
    if best.plan is None:
        raise AccuracyError("No expansion serves these data.")
    return best.plan, best.kept


def _candidates(judge: Judge, closed: bool) -> Generator[_WholeRegion | _Tiled, _Trial]:
    if closed or judge.problem.sde.dim == 1:  # One solve on the whole region is cheap.
        yield from _whole_region()
    yield from _patches(judge)


def _whole_region() -> Generator[_WholeRegion, _Trial]:
    for rtol in _TOLERANCES:
        if (yield _WholeRegion(rtol)).refusal:
            yield _WholeRegion(None)
            return


def _patches(judge: Judge) -> Generator[_Tiled, _Trial]:
    """Rising orders, for as long as they may serve."""
    dim = judge.problem.sde.dim
    is_polynomial, is_smooth = _structure(judge.part(judge.sample[:1]), judge.law, judge.vector)
    for order in _ORDERS.get(dim, ()) if is_polynomial or is_smooth else ():
        steps = max(order // 3, 5) + 1  # The error in time falls with that in space.
        trial = yield _Tiled(SteppedPlan.of(dim, order, steps, projected=not is_polynomial))
        if trial.kept < 1 - MOST_OMITTED or not judge.budget.left:
            return


@compiling.filter_jit
def _structure(problem: FitProblem, law: Dual, vector: Free) -> tuple[bool, bool]:
    """Whether the model is polynomial, and whether it is smooth. Tracing finds that once for all."""
    reading = law.problem(problem.model(vector)).facts.reading
    return not reading.obstacle, not reading.not_smooth
