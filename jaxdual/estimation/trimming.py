"""Holds a fit to the accuracy of its moments, and sets aside the transitions where they are not accurate.

An expansion that serves the bulk of the data may fail at the far end of a heavy tail. Whether it does depends on a
transition's start and gap, not on its end, so the remaining scores are still martingale differences: there is no bias.
Bundles of paths then take on those that were set aside.
"""

import dataclasses
import functools
from typing import NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from .. import loops
from ..arrays import AnyArray, Flag, Scalar, namespace
from ..tracing import compiling
from .conditional import Dual, closes
from .fitting import MOST_SHIFT, FitProblem, Outcome, fit
from .laws import Shared
from .likelihood import apply, sandwich, whitening
from .parameters import Free
from .status import Status
from .transitions import Transitions, stream

BUDGET = (0.7 * MOST_SHIFT) ** 2  # for the kept transitions' squared errors, with room for the parameters to move
TOLERATED, MOST_OMITTED = 0.02, 0.5  # shares left out: without a warning, and at all
_WORTH_A_ROUND = TOLERATED / 8  # the share of the transitions to be gained, where a round is costly
_ROUNDS = 4
# Moments degrade as the parameters move, and the optimiser could spend many costly steps on their noise. So the first
# round has only so many steps, and each later one but the last twice as many.
_FIRST_STEPS = 8
_FAR = 5  # standard errors: after so long a move, other transitions may be the accurate ones


class _Round(NamedTuple):
    """What the next choice of transitions starts from."""

    wanted: Flag
    number: Int[AnyArray, ""] | np.int32
    spent: Int[AnyArray, ""] | np.int32  # steps
    vector: Free
    outcome: Outcome | None  # of the round before

    @classmethod
    def first(cls, start: Free) -> _Round:
        return cls(np.True_, np.int32(0), np.int32(0), start, None)

    def steps(self, most: Int[AnyArray, ""] | np.int32) -> Array:
        left = jnp.maximum(most - self.spent, 1)
        return jnp.where(self.number + 1 < _ROUNDS, jnp.minimum(left, _FIRST_STEPS << self.number), left)


def fit_in_rounds(problem: FitProblem, law: Dual, start: Free) -> Outcome:
    """Choose the transitions and fit to them. If the fit moves far, choose again at the result.

    This is for known values. Its loop is in Python, so that `_errors` is compiled once.
    """
    if closes(law.plan):
        return jax.device_get(_fit_all(problem, law, start))
    state = jax.device_get(_refit(problem, law, _Round.first(start)))
    while state.wanted:
        state = jax.device_get(_refit(problem, law, state))
    return cast(Outcome, state.outcome)


def fit_in_loop(problem: FitProblem, law: Dual, start: Free) -> Outcome:
    """`fit_in_rounds` for traced values."""
    if closes(law.plan):
        return _fit_all(problem, law, start)
    first = _Round.first(start)
    shapes = eqx.filter_eval_shape(_fit_kept, problem, law, first, problem.data.gap)
    first = first._replace(outcome=jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), shapes))
    last = loops.while_loop(lambda state: state.wanted, functools.partial(_refit, problem, law), first)
    return cast(Outcome, last.outcome)


def _refit(problem: FitProblem, law: Dual, state: _Round) -> _Round:
    state = state._replace(outcome=None)  # so that every round runs the program of the first
    outcome = _fit_kept(problem, law, state, _errors(problem, law, state.vector, np.True_))
    return _reviewed(problem, state, outcome, _errors(problem, law, outcome.vector, np.False_))


@compiling.filter_jit
def squared_errors(problem: FitProblem, law: Dual, vector: Free, solved: Shared, at_nodes: Flag) -> Array:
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


def within(errors: Float[AnyArray, " n"], budget: Scalar) -> Bool[AnyArray, " n"]:
    """Marks the smallest errors, as many as have a sum within the budget."""
    xp = namespace(errors)
    ordered = xp.sort(xp.minimum(errors, 2 * budget))
    return errors <= xp.max(xp.where(xp.cumsum(ordered) <= budget, ordered, -1))


@compiling.filter_jit
def _errors(problem: FitProblem, law: Dual, vector: Free, at_nodes: Flag) -> Array:
    return squared_errors(problem, law, vector, law.solve(problem.model(vector)), at_nodes)


@compiling.filter_jit
def _fit_all(problem: FitProblem, law: Dual, start: Free) -> Outcome:
    outcome = fit(problem, law.unchecked(), start)
    return _vouched(problem, outcome, _errors(problem, law, outcome.vector, np.False_))


@compiling.filter_jit
def _fit_kept(problem: FitProblem, law: Dual, state: _Round, errors: Array) -> Outcome:
    data, back = law.ranked(dataclasses.replace(problem.data, valid=problem.data.valid & within(errors, BUDGET)))
    problem = dataclasses.replace(problem, data=data.mended(), steps=state.steps(problem.steps))
    outcome = fit(problem, law.unchecked(), state.vector)
    return dataclasses.replace(outcome, residuals=outcome.residuals[:, back], used=outcome.used[back])


def _share(count: Int[AnyArray, ""], problem: FitProblem) -> Float[AnyArray, ""]:
    """So many transitions, as a share of all."""
    return count.astype(float) / problem.data.count.astype(float)


def _vouched(problem: FitProblem, outcome: Outcome, errors: Array) -> Outcome:
    """The outcome, marked as inaccurate if the moments' error could have moved it, or if it rests on too little."""
    shift = jnp.sqrt(jnp.sum(jnp.where(outcome.used, errors, 0)))
    rough = ~(shift <= MOST_SHIFT) & (outcome.status != int(Status.DEGENERATE))
    few = _share(outcome.used.sum(), problem) < 1 - MOST_OMITTED
    return dataclasses.replace(
        outcome, shift=shift, status=jnp.where(rough | few, int(Status.INACCURATE), outcome.status)
    )


@compiling.filter_jit
def _reviewed(problem: FitProblem, state: _Round, outcome: Outcome, errors: Array) -> _Round:
    """The outcome with its accuracy judged, and whether another round could do better."""
    spent, data, move = state.spent + outcome.steps, problem.data, jnp.abs(outcome.vector - state.vector)
    cut_short = (outcome.steps >= state.steps(problem.steps)) & (spent < problem.steps)
    outcome = _vouched(problem, dataclasses.replace(outcome, steps=spent), errors)
    far = jnp.any(move > _FAR * jnp.sqrt(jnp.diag(outcome.covariance)))
    gain = jnp.sum(data.valid & within(errors, BUDGET)) - outcome.used.sum()
    has_outrun_its_choice = (outcome.status == int(Status.INACCURATE)) & jnp.any(move > 0)
    is_unfinished = cut_short & (outcome.status != int(Status.CONVERGED))
    could_keep_more = far & (_share(gain, problem) > (_WORTH_A_ROUND if problem.sde.dim > 1 else 0))
    wanted = has_outrun_its_choice | is_unfinished | could_keep_more
    return _Round(wanted & (state.number + 1 < _ROUNDS), state.number + 1, spent, outcome.vector, outcome)
