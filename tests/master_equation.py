"""The master equation of a reaction network in SciPy, which shares no code with the library."""

import numpy as np
from scipy import sparse
from scipy.linalg import expm
from scipy.sparse import linalg


class MasterEquation:
    """On the states that can be reached from `start` without a count above `most`.

    `propensities` takes one array for each species, and returns one for each of the `steps`.
    """

    def __init__(self, steps, propensities, start, most=np.inf):
        start = tuple(np.atleast_1d(start).tolist())
        numbers, states, entries = {start: 0}, [start], []
        for number, state in enumerate(states):
            for step, rate in zip(steps, propensities(*state), strict=True):
                end = tuple(count + change for count, change in zip(state, step, strict=True))
                if rate > 0 and min(end) >= 0 and max(end) <= most:
                    if numbers.setdefault(end, len(states)) == len(states):
                        states.append(end)
                    entries += [(rate, number, numbers[end]), (-rate, number, number)]
        rates, rows, columns = zip(*entries, strict=True)
        self.states = np.array(states, float)
        self.generator = sparse.csc_array((rates, (rows, columns)), (len(states),) * 2)

    def law(self, t):
        """The chance of each state."""
        first = 1.0 * (np.arange(len(self.states)) == 0)
        if np.isfinite(t):
            is_small = len(self.states) < 1000  # A dense exponential doesn't mind stiffness.
            return (
                expm(t * self.generator.toarray())[0] if is_small else linalg.expm_multiply(t * self.generator.T, first)
            )
        weights = linalg.spsolve(self.generator.T[1:, 1:].tocsc(), -self.generator[[0], 1:].toarray()[0])
        return np.append(1, weights) / (1 + weights.sum())

    def mean(self, f, t):
        return self.law(t) @ f(*self.states.T)
