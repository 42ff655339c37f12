"""Measures a plan against a sample of the transitions, at given parameters."""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float, Int

from ..arrays import Flag
from ..budget import Budget
from .conditional import Dual
from .fitting import FitProblem
from .laws import Shared
from .parameters import Free
from .patches import READ, coordinates
from .trimming import BUDGET, squared_errors, within

_SAMPLE = 32_768  # transitions


class Judge:
    """Its allowance for errors is half of the fit's, which leaves room for the parameters to move."""

    def __init__(self, problem: FitProblem, law: Dual, vector: Free, budget: Budget) -> None:
        data = problem.data
        self.problem, self.law, self.vector, self.budget = problem, law, vector, budget
        size = min(data.count, _SAMPLE if problem.sde.dim > 1 else data.count)
        rows = np.flatnonzero(data.valid)
        points = coordinates(data.at(rows))
        picked = np.linspace(0, data.count - 1, size).astype(int), points.argmin(1), points.argmax(1)
        self.sample = rows[np.unique(np.concatenate(picked))]
        self.allowance = BUDGET / 2 / data.count  # for one transition, on average

    def errors(self, law: Dual, solved: Shared, rows: Int[np.ndarray, " n"], at_nodes: Flag) -> Float[np.ndarray, " n"]:
        """The squared errors of these transitions, read in parts of one size so that one compilation serves."""
        parts = np.resize(rows, (-(-len(rows) // READ), READ))
        found = [squared_errors(self.part(part), law, self.vector, solved, at_nodes) for part in parts]
        return np.concatenate(found, dtype=float)[: len(rows)]

    def served(self, errors: Float[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
        """Which transitions of the sample a fit could keep."""
        return np.asarray(within(errors, self.allowance * len(errors)))

    def part(self, rows: Int[np.ndarray, " n"]) -> FitProblem:
        return dataclasses.replace(self.problem, data=self.problem.data.at(rows))
