"""The state of a search for a filter: the models that it must serve, what it has tried, and the work that is left."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from ..arrays import Scalar
from ..budget import Budget
from ..data.record import Record
from ..interrupts import interruptibly
from .gaussian import GaussianPlan
from .plan import Evaluation, FilterPlan, Seed, Summary, evaluate, summarise
from .space import StateSpace
from .survey import POINTS, States, Survey, fastest_rate_at, survey

_COMPILING = 1.5  # the work of compiling a filter with its check
_HOPELESS = 60  # predicted deviations
_STEPS_PER_TIME_SCALE, _FEWEST_STEPS, _MOST_STEPS = 2.5, 4, 256  # of a path in one gap

# By what factor an evaluation misses what the caller needs.
Miss = Callable[[FilterPlan, Evaluation], Scalar]


def round_up(count: float) -> int:
    """To about a power of √2, so that similar problems share a compiled program."""
    return math.ceil(2 ** (math.ceil(2 * math.log2(count) - 1e-2) / 2))


class Trial(NamedTuple):
    """A plan, judged at the parameters where it does worst."""

    plan: FilterPlan
    evaluation: Evaluation
    miss: float
    member: int = 0  # which of the search's models that is

    @property
    def passes(self) -> bool:
        return self.miss <= 1


class Sighting(NamedTuple):
    """Where the Gaussian filter found the states, for each of the search's models, end to end."""

    plan: GaussianPlan
    evidence: np.ndarray
    summary: Summary
    times: np.ndarray
    is_first: np.ndarray
    first: Evaluation  # of the first model, with every row

    @property
    def means(self) -> Float[np.ndarray, "rows 2 dim"]:
        """As predicted, and as updated."""
        return np.asarray(self.summary.means)

    @property
    def is_clear(self) -> bool:
        return bool(np.isfinite(self.means).all() and np.isfinite(self.evidence).all())

    @property
    def is_spoilt_by_a_row(self) -> bool:
        """Whether a row lies so far from its prediction that no float holds its density."""
        with np.errstate(invalid="ignore"):
            surprises = np.nan_to_num(np.abs(self.summary.residual)).max(1)
        return bool(np.any(surprises > _HOPELESS))

    @property
    def sample(self) -> tuple[States, np.ndarray]:
        """Some of the filtered states, and their times."""
        (rows,) = np.nonzero(np.isfinite(self.means).all((1, 2)))
        rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), POINTS)).astype(int)]
        return self.means[rows, 1], self.times[rows]


@dataclasses.dataclass
class Search:
    """`spaces` are one model at one or more values of its parameters, of which the first is the typical one."""

    spaces: list[StateSpace]
    record: Record
    seed: Seed
    miss: Miss
    budget: Budget
    trials: list[Trial] = dataclasses.field(default_factory=list)

    @property
    def space(self) -> StateSpace:
        return self.spaces[0]

    @property
    def best(self) -> Trial | None:
        return min(self.trials, key=lambda trial: trial.miss, default=None)

    @functools.cached_property
    def surveys(self) -> list[Survey]:
        return [survey(space, self.record) for space in self.spaces]

    @functools.cached_property
    def sighting(self) -> Sighting:
        """The first pass takes its steps from the survey, and later ones from the states that the last one found."""
        self.budget.doing, first = "finding the hidden states", self.surveys[0]
        record = first.start.applied(self.record)
        is_real = np.asarray(~record.rows.first | record.rows.seen.all(1) | np.roll(~record.rows.first, -1))
        typical = first.anchor[None] if first.settled is None else first.settled.sample
        steps = self.steps_at(typical, np.asarray(record.rows.time[0]))
        while True:
            plan = GaussianPlan(first.start, steps)
            found = [self.evaluated(plan, space) for space in self.spaces]
            joined = lambda *parts: np.concatenate([np.asarray(part)[is_real] for part in parts])
            parts = [(one.evidence, one.watched, record.rows.time, record.rows.first) for one in found]
            evidence, summary, times, is_first = jax.tree.map(joined, *parts)
            sighting = Sighting(plan, evidence, summary, times, is_first, found[0])
            if np.isposinf(sighting.evidence).any() or steps >= _MOST_STEPS or sighting.is_spoilt_by_a_row:
                return sighting
            needed = self.steps_at(*sighting.sample) if sighting.is_clear else 4 * steps
            if needed <= steps or not self.affords(plan.with_steps(needed)):
                return sighting
            steps = min(needed, _MOST_STEPS)

    def steps_at(self, states: States, times: np.ndarray) -> int:
        """How many a path needs in the longest gap. It is a power of 2."""
        rate = max(fastest_rate_at(space, states, times) for space in self.spaces)
        steps = np.clip(_STEPS_PER_TIME_SCALE * rate * self.record.gaps.max(), _FEWEST_STEPS, _MOST_STEPS)
        return 2 ** math.ceil(math.log2(steps))

    def work(self, plan: FilterPlan) -> float:
        return len(self.spaces) * plan.work_with_check(self.space, self.record)

    def affords(self, plan: FilterPlan) -> bool:
        return self.budget.affords(self.work(plan))

    def evaluated(self, plan: FilterPlan, space: StateSpace) -> Evaluation:
        compiling = self.budget.compiling(jax.tree.structure(plan), _COMPILING)
        self.budget.spend(compiling + self.work(plan) / len(self.spaces))
        return interruptibly(lambda: jax.device_get(evaluate(plan, space, self.record, self.seed, summarise)))

    def tried(self, plan: FilterPlan) -> Trial:
        self.budget.doing = f"trying: {plan}"
        trials = []
        for member, space in enumerate(self.spaces):
            evaluation = self.evaluated(plan, space)
            miss = float(self.miss(plan, evaluation))
            trials.append(Trial(plan, evaluation, math.inf if math.isnan(miss) else miss, member))
        self.trials.append(max(trials, key=lambda trial: trial.miss))
        return self.trials[-1]
