"""Gives a parameter whose sign has no effect, as σ's has none in σ², the sign of its guess."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from .. import loops
from ..tracing import compiling
from .fitting import Outcome, Problem
from .parameters import Free


@compiling.filter_jit
def with_signs_of(guess: Free, problem: Problem, outcome: Outcome) -> Outcome:
    """The outcome with each sign that has changed put back, if the model is then the same for these data.

    Signs are tried one at a time and then together, since a column of a noise matrix can only change sign as a whole.
    Such a column may hold entries whose guess is 0.
    """
    size = guess.size
    crossed = lambda signs: signs * outcome.vector * guess < 0

    def is_worth_trying(state: tuple[Array, Array]) -> Array:
        trial, signs = state
        return crossed(signs).any() & (trial < size + 2)

    def try_next(state: tuple[Array, Array]) -> tuple[Array, Array]:
        trial, signs = state
        wrong = crossed(signs)
        chosen = jnp.where(
            trial < size,
            wrong & (jnp.arange(size, dtype=trial.dtype) == trial),
            wrong | ((trial > size) & (guess == 0)),
        )
        flipped = jnp.where(chosen, -signs, signs)
        vector = flipped * outcome.vector
        is_allowed = chosen.any() & jnp.all((problem.box[0] <= vector) & (vector <= problem.box[1]))
        is_same = jax.lax.cond(is_allowed, lambda: problem.is_same(outcome.vector, vector), lambda: False)
        return trial + 1, jnp.where(is_same, flipped, signs)

    _, signs = loops.while_loop(is_worth_trying, try_next, (jnp.int32(0), jnp.ones_like(outcome.vector)))
    covariance = signs[:, None] * outcome.covariance * signs[None]
    return dataclasses.replace(outcome, vector=signs * outcome.vector, covariance=covariance)
