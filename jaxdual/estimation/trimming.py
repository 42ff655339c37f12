"""Holds a fit to the accuracy of its moments, and leaves out the transitions where they are not accurate.

An expansion that serves the bulk of the data may fail at the far end of a heavy tail. Whether it does depends on a
transition's start and gap, not on its end, so the remaining scores are still martingale differences: there is no bias.
"""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..errors import is_traced
from .conditional import Dual, closes
from .fitting import MOST_SHIFT, Outcome, Problem, fit
from .likelihood import apply, sandwich, whitening
from .status import Status
from .transitions import Transitions, stream

BUDGET = (0.7 * MOST_SHIFT) ** 2  # for the kept transitions' squared errors, with room for the parameters to move
TOLERATED, MOST_OMITTED = 0.02, 0.5  # shares left out: without a warning, and at all
_ROUNDS = 4
# Moments degrade as the parameters move, and the optimiser could spend many costly steps on their noise. So the first
# round has only so many steps, and each later one but the last twice as many.
_FIRST_STEPS = 8
_FAR = 5  # standard errors: after so long a move, other transitions may be the accurate ones


class _Round(NamedTuple):
    """What the next choice of transitions starts from."""

    wanted: Any
    number: Any
    spent: Any  # steps
    vector: Any
    outcome: Any  # of the round before

    def steps(self, most: Array) -> Array:
        left = jnp.maximum(most - self.spent, 1)
        return jnp.where(self.number + 1 < _ROUNDS, jnp.minimum(left, _FIRST_STEPS << self.number), left)


def fit_where_accurate(problem: Problem, law: Dual, start: Array) -> Outcome:
    """Choose the transitions and fit to them. If the fit moves far, choose again at the result."""
    if closes(law.plan):
        return _fit_all(problem, law, start)

    def refit(state: _Round) -> _Round:
        outcome = _fit_kept(problem, law, state, _errors(problem, law, state.vector, np.True_))
        return _reviewed(problem, state, outcome, _errors(problem, law, outcome.vector, np.False_))

    state = _Round(np.True_, np.int32(0), np.int32(0), start, None)
    if is_traced(problem, start):
        shapes = eqx.filter_eval_shape(_fit_kept, problem, law, state, problem.data.gap)
        blank = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), shapes)
        again = lambda state: refit(state._replace(outcome=None))
        return jax.lax.while_loop(lambda state: state.wanted, again, state._replace(outcome=blank)).outcome
    while state.wanted:  # In Python, so that `_errors` is compiled once.
        state = jax.device_get(refit(state._replace(outcome=None)))
    return state.outcome


@eqx.filter_jit
def squared_errors(problem: Problem, law: Dual, vector: Array, solved: Any, at_nodes: Any) -> Array:
    """|δe|² + ½|δC|² for the whitened errors of each transition's moments.

    By the Cauchy–Schwarz inequality, the root of their sum bounds the estimate's shift in standard errors.
    """
    sde, law = problem.model(vector), law.at_nodes(at_nodes)

    def step(block: Transitions) -> tuple[None, Array]:
        covariance, error = law.error(sde, solved, block)
        root = jnp.abs(whitening(covariance)[0])
        squares = jnp.sum(apply(root, error[0]) ** 2, 0) + jnp.sum(sandwich(root, error[1]) ** 2, (0, 1)) / 2
        return None, block.masked(jnp.where(jnp.isnan(squares), jnp.inf, squares))

    data, back = law.ranked(problem.data)
    return stream(step, data, law.block(sde.dim, vector.size))[1][back]


def within(errors: Any, budget: Any, xp: Any = jnp) -> Any:
    """Marks the smallest errors, as many as have a sum within the budget."""
    ordered = xp.sort(xp.minimum(errors, 2 * budget))
    return errors <= xp.max(xp.where(xp.cumsum(ordered) <= budget, ordered, -1))


@eqx.filter_jit
def _errors(problem: Problem, law: Dual, vector: Array, at_nodes: Any) -> Array:
    return squared_errors(problem, law, vector, law.solve(problem.model(vector)), at_nodes)


@eqx.filter_jit
def _fit_all(problem: Problem, law: Dual, start: Array) -> Outcome:
    outcome = fit(problem, law.unchecked(), start)
    return _vouched(problem, outcome, _errors(problem, law, outcome.vector, np.False_))


@eqx.filter_jit
def _fit_kept(problem: Problem, law: Dual, state: _Round, errors: Array) -> Outcome:
    data, back = law.ranked(dataclasses.replace(problem.data, valid=problem.data.valid & within(errors, BUDGET)))
    problem = dataclasses.replace(problem, data=data.mended(), steps=state.steps(problem.steps))
    outcome = fit(problem, law.unchecked(), state.vector)
    return dataclasses.replace(outcome, residuals=outcome.residuals[:, back], used=outcome.used[back])


def _vouched(problem: Problem, outcome: Outcome, errors: Array) -> Outcome:
    shift = jnp.sqrt(jnp.sum(jnp.where(outcome.used, errors, 0)))
    rough = ~(shift <= MOST_SHIFT) & (outcome.status != int(Status.DEGENERATE))
    few = outcome.used.sum() < (1 - MOST_OMITTED) * problem.data.count
    return dataclasses.replace(
        outcome, shift=shift, status=jnp.where(rough | few, int(Status.INACCURATE), outcome.status)
    )


@eqx.filter_jit
def _reviewed(problem: Problem, state: _Round, outcome: Outcome, errors: Array) -> _Round:
    """The outcome with its accuracy judged, and whether another round could do better."""
    spent, data, move = state.spent + outcome.steps, problem.data, jnp.abs(outcome.vector - state.vector)
    cut_short = (outcome.steps >= state.steps(problem.steps)) & (spent < problem.steps)
    outcome = _vouched(problem, dataclasses.replace(outcome, steps=spent), errors)
    far = jnp.any(move > _FAR * jnp.sqrt(jnp.diag(outcome.covariance)))
    gain = jnp.sum(data.valid & within(errors, BUDGET)) - outcome.used.sum()
    wanted = (outcome.status == int(Status.INACCURATE)) & jnp.any(move > 0)
    wanted |= cut_short & (outcome.status != int(Status.CONVERGED))
    wanted |= far & (gain > (TOLERATED / 8 if problem.sde.dim > 1 else 0) * data.count)
    return _Round(wanted & (state.number + 1 < _ROUNDS), state.number + 1, spent, outcome.vector, outcome)
