"""The compiled parts of a fit: a start from cheap likelihoods, the minimisation, and the verdict on it."""

import dataclasses
import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from .. import linalg
from ..least_squares import Minimum, levenberg_marquardt
from ..sde import SDE
from .gmm import ROUNDS, MomentConditions, count_conditions
from .laws import Euler, Law, Linearised
from .likelihood import Assessment, Criterion, Density, Gaussian
from .parameters import Layout
from .status import Status
from .transitions import Transitions

# Costs are negative log-likelihoods, so a point whose cost can still fall by d is √(2d) standard errors from the best.
_NEAR, _CONVERGED = 0.5, 1e-7
_SAMPLE = 4096
MOST_SHIFT = 0.1  # standard errors by which rounding or inaccurate moments may move an estimate


class Problem(eqx.Module):
    """A staged model, the data, and what is to be found."""

    sde: SDE
    data: Transitions
    box: Any  # (2, free)
    steps: Any
    layout: Layout = eqx.field(static=True)
    criterion: str = eqx.field(static=True)  # "gaussian", "density" or "gmm"
    degree: int = eqx.field(static=True)  # of the instruments

    @property
    def varies(self) -> bool:
        """Whether the drift or the diffusion reads the time."""
        return self.sde.drift.reads_first or self.sde.diffusion.reads_first  # type: ignore[attr-defined]

    def model(self, vector: Array) -> SDE:
        return self.layout.model(vector, self.sde)


class Outcome(eqx.Module):
    """Where a minimisation stopped and what holds there, whether or not it succeeded."""

    vector: Array
    status: Array
    steps: Array
    cost: Array
    log_likelihood: Array
    covariance: Array
    residuals: Array  # (dim, size)
    used: Array  # (size,), the transitions that the fit rests on
    at_bound: Array  # (free,)
    entangled: Array  # (free,), the parameters that the data can't tell apart
    shift: Array  # a bound, in standard errors, on the effect of the moments' error
    conditions: Array  # how many moment conditions are independent


@eqx.filter_jit
def approach(problem: Problem, guess: Array) -> Array:
    """A start near the answer, from Euler's likelihood, which is cheap and well behaved however wild the guess.

    A floor under the covariance admits models in which some direction gets no noise within one Euler step. Where a few
    long moves raise that floor above the noise, they drive the noise to its bound, so such a parameter keeps its guess.
    """
    data = problem.data
    law = Euler(1e-2 * data.squared_move)
    # The method of moments takes its first weight from here, and should not remember the guess.
    found = _minimise(problem, Gaussian(), law, guess, _CONVERGED if problem.criterion == "gmm" else _NEAR).x
    return jnp.where((found[None] == problem.box).any(0), jnp.clip(guess, *problem.box), found)


@eqx.filter_jit
def closer(problem: Problem, start: Array) -> Array:
    """A better start than Euler's, from the linearised model on a sample of the data, for where plans are costly."""
    data = problem.data
    if data.valid.size > _SAMPLE:
        rows = jnp.flatnonzero(data.valid, size=data.valid.size, fill_value=jnp.argmin(data.valid))
        data = data.at(rows[jnp.arange(_SAMPLE) * jnp.maximum(data.count // _SAMPLE, 1)])
    law = Linearised(1e-6 * data.squared_move)
    return _minimise(dataclasses.replace(problem, data=data), Gaussian(), law, start, _NEAR).x


@eqx.filter_jit
def fit(problem: Problem, law: Law, start: Array) -> Outcome:
    """Minimise the problem's criterion under `law`, and judge the result."""
    if problem.criterion != "gmm":
        criterion = Gaussian() if problem.criterion == "gaussian" else Density()
        return _judge(problem, *_converge(problem, criterion, law, start, problem.steps))

    def reweigh(state: tuple, first: Array) -> tuple[tuple, tuple]:
        criterion, vector = MomentConditions(problem.degree, state[0]), state[1]
        vector, found, steps = _converge(problem, criterion, law, vector, jnp.where(first, 1, problem.steps), ~first)
        return (found.weight, vector), (vector, found, steps)

    identity = jnp.eye(count_conditions(problem.sde.dim, problem.degree), dtype=start.dtype)
    rounds = jax.lax.scan(reweigh, (identity, start), jnp.arange(ROUNDS + 1) == 0)[1]  # the first only finds a weight
    vector, found, _ = jax.tree.map(lambda a: a[-1], rounds)
    return _judge(problem, vector, found, rounds[2].sum())


def _minimise(
    problem: Problem, criterion: Criterion, law: Law, start: Array, tolerance: float, steps: Any = 100
) -> Minimum:
    rounding = 4 * jnp.finfo(start.dtype).eps
    quadratic = functools.partial(criterion.quadratic, law, problem.model, problem.data)
    atol = tolerance + rounding * problem.data.count.astype(start.dtype)
    lower, upper = problem.box
    return levenberg_marquardt(quadratic, start, steps=steps, atol=atol, rtol=rounding, lower=lower, upper=upper)


def _converge(
    problem: Problem, criterion: Criterion, law: Law, start: Array, steps: Array, move: Any = True
) -> tuple[Array, Assessment, Array]:
    """Minimise, take the last step that is too small for the cost to show, and assess the result."""
    best = _minimise(problem, criterion, law, start, _CONVERGED, steps)
    inverse = _invert(best.curvature, ~_pressed(problem, best.x, best.gradient))[0]
    polished = jnp.clip(best.x - jnp.sum(inverse * best.gradient[None], 1), *problem.box)
    vector = jnp.where(best.converged & move, polished, best.x)
    return vector, criterion.assess(law, problem.model, problem.data, vector), best.steps


def _pressed(problem: Problem, vector: Array, gradient: Array) -> Array:
    return ((vector <= problem.box[0]) & (gradient > 0)) | ((vector >= problem.box[1]) & (gradient < 0))


def _invert(curvature: Array, free: Array) -> tuple[Array, Array]:
    """The pseudo-inverse over the `free` parameters, and which of them take part in a flat direction."""
    unit = free * jax.lax.rsqrt(jnp.where(jnp.diag(curvature) > 0, jnp.diag(curvature), 1))
    values, vectors = linalg.eigh(unit[:, None] * curvature * unit[None] + jnp.diag(~free).astype(unit.dtype))
    flat = values < max(1e-11, 32 * float(jnp.finfo(values.dtype).eps))
    scaled = unit[:, None] * vectors
    inverse = jnp.matmul(scaled * jnp.where(flat, 0, 1 / values)[None], scaled.T, precision="highest")
    return inverse, jnp.sum(flat[None] * vectors**2, 1) > 1e-3


def _judge(problem: Problem, vector: Array, found: Assessment, steps: Array) -> Outcome:
    at_bound = _pressed(problem, vector, found.gradient)
    inverse, entangled = _invert(found.curvature, ~at_bound)
    covariance = jnp.linalg.multi_dot([inverse, found.score_variance, inverse], precision="highest")
    distance = jnp.sqrt(jnp.abs(jnp.sum(found.gradient[:, None] * inverse * found.gradient[None])))
    faults = {
        Status.DEGENERATE: ~jnp.isfinite(found.cost + jnp.sum(found.gradient) + jnp.sum(found.curvature)),
        Status.UNIDENTIFIED: entangled.any() & (distance <= MOST_SHIFT),
        Status.UNFINISHED: ~(distance <= (MOST_SHIFT if vector.dtype == jnp.float32 else 1e-2)),
    }
    status = jnp.select(list(faults.values()), list(map(jnp.int32, faults)), 0)
    conditions = jnp.array(0) if found.weight is None else jnp.any(found.weight != 0, 1).sum()
    results = found.cost, found.log_likelihood, covariance, found.residuals, problem.data.valid
    return Outcome(vector, status, steps, *results, at_bound, entangled, jnp.zeros_like(distance), conditions)
