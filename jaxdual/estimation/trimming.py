"""Leaves out the transitions whose moments are not accurate.

An expansion that serves the bulk of the data may fail at the far end of a heavy tail. Whether it does depends on a
transition's start and not on its end, so the remaining scores are still martingale differences: there is no bias.
"""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .conditional import Dual, closes
from .fitting import MOST_SHIFT, Outcome, Problem, fit, squared_errors
from .status import Status

BUDGET = (0.7 * MOST_SHIFT) ** 2  # for the kept transitions' squared errors, with room for the parameters to move
TOLERATED, MOST_OMITTED = 0.02, 0.5  # shares left out: without a warning, and at all
_ROUNDS = 4
_FAR = 5  # standard errors: after so long a move, other transitions may be the accurate ones


@eqx.filter_jit
def series_errors(problem: Problem, law: Dual, vector: Array, solved: Any) -> Array:
    """The squared errors with each transition read at its nearest node, since interpolation is no fault of a plan."""
    if law.gaps is not None:
        law = dataclasses.replace(law, gaps=dataclasses.replace(law.gaps, distinct=np.True_))
    return squared_errors(problem, law, vector, solved)


def within(errors: Any, budget: Any, xp: Any = jnp) -> Any:
    """Marks the smallest errors, as many as have a sum within the budget."""
    ordered = xp.sort(xp.minimum(errors, 2 * budget))
    return errors <= xp.max(xp.where(xp.cumsum(ordered) <= budget, ordered, -1))


@eqx.filter_jit
def fit_where_accurate(problem: Problem, law: Dual, start: Array) -> Outcome:
    """Choose the transitions and fit to them. If the fit moves far, choose again at the result."""
    if closes(law.plan):
        return fit(problem, law, start)
    data = problem.data

    def refit(state: tuple[Array, Array, Outcome]) -> tuple[Array, Array, Outcome]:
        rounds, _, before = state
        errors = series_errors(problem, law, before.vector, law.solve(problem.model(before.vector)))
        kept = data.valid & within(errors, BUDGET)
        outcome = fit(dataclasses.replace(problem, data=data.keeping(kept)), law, before.vector)
        status = jnp.where(kept.sum() < (1 - MOST_OMITTED) * data.count, int(Status.INACCURATE), outcome.status)
        far = jnp.any(jnp.abs(outcome.vector - before.vector) > _FAR * jnp.sqrt(jnp.diag(outcome.covariance)))
        again = (status == int(Status.INACCURATE)) & jnp.any(outcome.vector != before.vector)
        again |= far & (kept.sum() < data.count)
        outcome = dataclasses.replace(outcome, status=status, steps=before.steps + outcome.steps)
        return rounds + 1, again & (rounds + 1 < _ROUNDS), outcome

    blank = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), eqx.filter_eval_shape(fit, problem, law, start))
    state = jnp.int32(0), jnp.array(True), dataclasses.replace(blank, vector=start)
    return jax.lax.while_loop(lambda state: state[1], refit, state)[2]
