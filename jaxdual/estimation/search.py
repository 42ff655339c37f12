"""Searches for a plan whose moments are accurate at the data, which may fill little of the region around them."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from ..dual import Moments, Plan
from ..errors import AccuracyError
from .conditional import Dual
from .fitting import Problem
from .transitions import BLOCK
from .trimming import BUDGET, MOST_OMITTED, TOLERATED, series_errors, within

_TOLERANCES = (3e-3, 1e-4, 3e-6, 1e-7)  # asked on the whole region, loosest first
_HERMITE_ORDERS = {2: (24, 40, 60), 3: (12, 20, 30)}
_WIDTH_FACTOR, _WIDTH_TRIALS = 1.25, 24


class Trial(NamedTuple):
    """A plan, judged on a sample of the transitions."""

    plan: Plan
    kept: float  # the share that it serves
    loss: float  # a smooth stand-in for the share that it fails


def enough(problem: Problem) -> float:
    """The share of the transitions that a plan should serve. In one dimension a finer plan is cheap."""
    return 1.0 if problem.sde.dim == 1 else 1 - TOLERATED


def search(problem: Problem, law: Dual, vector: Any) -> Plan:
    """The first plan that serves enough of the data at `vector`, or else the best."""
    searcher, trials = _Searcher(problem, dataclasses.replace(law, plan=None, placement=None), vector), []
    for ladder in (searcher.hermite, searcher.whole_region):
        for trial in ladder():
            trials.append(trial)
            if trial.kept >= enough(problem):
                return trial.plan
        if any(trial.kept > 1 - MOST_OMITTED for trial in trials):
            break
    return min(trials, key=lambda trial: trial.loss).plan


class _Searcher:
    def __init__(self, problem: Problem, law: Dual, vector: Any) -> None:
        data, self.law, self.vector = problem.data, law, vector
        self.sde, self.times = problem.model(vector), law.times(data)
        self.starts, self.budget = data.start[:, data.valid], BUDGET / 2
        size = data.valid.size if self.sde.dim == 1 and law.gaps is not None else 2 * BLOCK if law.gaps else 64
        if size < data.valid.size:
            sample = np.flatnonzero(data.valid)[np.linspace(0, data.count - 1, size).astype(int)]
            problem = dataclasses.replace(problem, data=jax.tree.map(lambda a: a[..., sample], data))
            self.budget *= size / data.count
        self.problem = problem

    def judge(self, found: Moments) -> Trial:
        solved = (None, None) if self.law.gaps is None else (found.series.coefficients, found)
        errors = np.asarray(series_errors(self.problem, self.law.following(found.plan), self.vector, solved), float)
        errors = errors[self.problem.data.valid]
        loss = np.mean(1 - 1 / (1 + np.sqrt(errors * len(errors) / self.budget) / 3))
        return Trial(found.plan, within(errors, self.budget, np).mean(), loss)

    def whole_region(self) -> Iterator[Trial]:
        """The library's own search, at ever tighter tolerances."""
        for rtol in _TOLERANCES:
            try:
                found = self.law.moments(self.sde, *self.times, rtol=rtol)
            except AccuracyError:
                yield self.judge(self.law.moments(self.sde, *self.times))  # the best that it can do
                return
            yield self.judge(found)

    def hermite(self) -> Iterator[Trial]:
        """Rising orders about the data's median, while each serves clearly more. A box would cost far more."""
        origin = np.median(self.starts, 1)
        width = np.maximum(np.quantile(np.abs(self.starts.T - origin), 0.8, 0) / 3, self.law.radius / 100)
        lost = np.inf
        for order in _HERMITE_ORDERS.get(self.sde.dim, ()):
            try:
                best = self.at(order, origin, width)
            except (AccuracyError, ValueError):  # The model is not polynomial, or its paths meet a wall.
                return
            best, width = self.tune(best, order, origin, width)
            yield best
            if 1 - best.kept > lost / 2:
                return
            lost = 1 - best.kept

    def at(self, order: int, origin: Any, width: Any) -> Trial:
        law = dataclasses.replace(self.law, center=origin, radius=width)
        truncation = "axis" if self.sde.dim == 2 else "total"
        wishes = dict(basis="hermite", order=order, width=width, truncation=truncation)
        return self.judge(law.moments(self.sde, *self.times, **wishes))

    def tune(self, best: Trial, order: int, origin: Any, width: Any) -> tuple[Trial, Any]:
        """A compass search over the widths, which change no shape."""
        axes = np.eye(len(width))
        moves = [(_WIDTH_FACTOR ** (sign * axis)).astype(width.dtype) for axis in axes for sign in (1, -1)]
        turns, failures = itertools.cycle(moves), 0
        move = next(turns)
        for _ in range(_WIDTH_TRIALS):
            if best.kept > 1 - TOLERATED / 2 or failures == len(moves):
                break
            trial = self.at(order, origin, width * move)
            if trial.loss < 0.99 * best.loss or trial.kept > 1 - TOLERATED / 2:
                best, width, failures = trial, width * move, 0
            else:
                move, failures = next(turns), failures + 1
        return best, width
