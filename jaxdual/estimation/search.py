"""Searches for a plan whose moments are accurate at the data, which may fill little of the region around them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np

from ..dual import Moments, Plan, SteppedPlan
from ..dual.lattice import Lattice
from ..errors import AccuracyError
from .conditional import Dual
from .fitting import Problem
from .judge import Judge
from .patches import Patches
from .tiling import tile
from .trimming import MOST_OMITTED, TOLERATED

_TOLERANCES = (3e-3, 1e-4, 3e-6, 1e-7)  # asked on the whole region, loosest first
_ORDERS = {1: (32,), 2: (20, 30), 3: (12, 16)}  # of a patch
# Where each transition has a solve of its own, more patches cost nothing.
_SEPARATE_ORDERS = {1: (24,), 2: (12, 18), 3: (8,)}


class Trial(NamedTuple):
    """A plan, and the share of the transitions that it serves."""

    plan: Plan | Patches
    kept: float


def enough(problem: Problem) -> float:
    """The share of the transitions that a plan should serve. In one dimension a finer plan is cheap."""
    return 1.0 if problem.sde.dim == 1 else 1 - TOLERATED


def search(problem: Problem, law: Dual, vector: Any, closed: bool) -> Trial:
    """The first plan that serves enough of the data at `vector`, or else the best."""
    judge, trials, failure = Judge(problem, law, vector), [], None
    cheap = closed or (problem.sde.dim == 1 and law.gaps is not None)  # to solve on the whole region at once
    for ladder in (_whole_region, _patches) if cheap else (_patches, _whole_region):
        try:
            for trial in ladder(judge):
                trials.append(trial)
                if trial.kept >= enough(problem):
                    return trial
        except AccuracyError as error:
            failure = error
        # A box serves a polynomial model better than patches only at long gaps, and costs far more.
        polynomial = [t.kept for t in trials if isinstance(t.plan, Patches) and not t.plan.layout.projected]
        if max(polynomial, default=0) > 1 - (MOST_OMITTED if problem.sde.dim > 1 else TOLERATED):
            break
    if not trials:
        raise failure or AssertionError
    return max(trials, key=lambda trial: trial.kept)


def _whole_region(judge: Judge) -> Iterator[Trial]:
    """The library's own search, at ever tighter tolerances."""
    law, sde, times = judge.law, judge.problem.model(judge.vector), judge.law.times(judge.problem.data)

    def judged(found: Moments) -> Trial:
        solved = (None, None) if law.gaps is None else (found.series.coefficients, found)
        errors = judge.errors(law.following(found.plan), solved, judge.sample, np.True_)
        return Trial(found.plan, judge.served(errors).mean())

    for rtol in _TOLERANCES:
        try:
            found = law.moments(sde, *times, rtol=rtol)
        except AccuracyError:
            yield judged(law.moments(sde, *times))  # the best that it can do
            return
        yield judged(found)


def _patches(judge: Judge) -> Iterator[Trial]:
    """Rising orders, each on as many patches as it needs. They aim past `enough`, to serve similar data too."""
    dim, varies = judge.problem.sde.dim, judge.problem.varies
    for projected in (False, True):
        for order in (_SEPARATE_ORDERS if judge.law.gaps is None else _ORDERS).get(dim, ()):
            steps = 3 if varies else max(order // 3, 5) + 1
            layout = SteppedPlan("hermite", Lattice(dim, order, "total"), steps=steps, projected=projected)
            if not _suits(judge.part(judge.sample[:1]), judge.law.following(layout), judge.vector):
                break
            plan, kept = tile(judge, layout, 1 - (1 - enough(judge.problem)) / 8)
            if plan is not None:
                yield Trial(plan, kept)
            if projected and kept < 1 - MOST_OMITTED:  # A singularity is near, and higher orders reach further out.
                return
        else:
            return


@eqx.filter_jit
def _suits(problem: Problem, law: Dual, vector: Any) -> bool:
    """Whether the model has the structure that the law's plan needs. Tracing finds that once for all."""
    try:
        law.moments(problem.model(vector), *law.times(problem.data))
    except ValueError:
        return False
    return True
