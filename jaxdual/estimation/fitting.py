"""The compiled parts of a fit: a start from cheap likelihoods, the minimisation, and the verdict on it."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from .. import linalg, loops
from ..arrays import AnyArray, Flag
from ..data.record import Record
from ..least_squares import Minimum, Quadratic, at_active_bound, levenberg_marquardt
from ..model.sde import SDE
from ..tracing import compiling
from .gmm import ROUNDS, MomentConditions, count_conditions
from .laws import Euler, Law, Linearised, Shared
from .likelihood import Assessment, Criterion, Density, Gaussian, Prior, WithPrior
from .parameters import Free, Layout
from .status import Code, Status
from .transitions import Transitions, stream

# Costs are negative log-likelihoods, so a point whose cost can still fall by d is √(2d) standard errors from the best.
_NEAR, _CONVERGED = 0.5, 1e-7
_FINISHED = 1e-2  # standard errors from the minimum, within which a fit in float64 must end
# Floors under the covariance, as shares of the mean square move. One Euler step may bring no noise at all to some
# direction, while the linearised model only needs to be kept from being singular.
_EULER_FLOOR, LINEARISED_FLOOR = 1e-2, 1e-6
_SAMPLE = 4096  # transitions, which are enough to find a start
# A direction is flat if its curvature, on a unit diagonal, is below either of these. The moments' error hides less.
_FLAT, _FLAT_ROUNDINGS = 1e-11, 32
_ENTANGLED = 1e-3  # the share that a parameter must have in the flat directions to be named
_ROUNDING = 4  # units in the last place by which two evaluations of one model may differ
MOST_SHIFT = 0.1  # standard errors by which rounding or inaccurate moments may move an estimate


class Problem(eqx.Module):
    """A staged model, the data, and what is to be found."""

    flat_below: ClassVar[float] = _FLAT

    sde: SDE
    data: Transitions | Record
    box: Float[AnyArray, "2 free"]  # the bounds
    steps: Int[AnyArray, ""]  # the most evaluations
    layout: Layout = eqx.field(static=True)
    prior: Prior | None = eqx.field(default=None, kw_only=True)

    @abc.abstractmethod
    def is_same(self, one: Free, other: Free) -> Bool[Array, ""]:
        """Whether two parameter vectors give the same model, as far as the data can show."""


class FitProblem(Problem):
    """A fit to transitions between whole states."""

    data: Transitions
    criterion: str = eqx.field(static=True)  # "gaussian", "density" or "gmm"
    degree: int = eqx.field(static=True)  # of the instruments

    def with_prior(self, criterion: Criterion) -> Criterion:
        return criterion if self.prior is None else WithPrior(criterion, self.prior)

    @property
    def varies(self) -> bool:
        """Whether the model reads the time."""
        return self.sde.varies

    def model(self, vector: Free) -> SDE:
        return self.layout.model(vector, self.sde)

    def is_same(self, one: Free, other: Free) -> Bool[Array, ""]:
        """They must give the same drift and covariance at the start of every transition."""
        law, pair = Euler(), jnp.stack([one, other])
        tolerance = _ROUNDING * jnp.finfo(one.dtype).eps

        def count_differences(block: Transitions) -> tuple[Array, None]:
            moments = jax.vmap(lambda vector: law.innovation(self.model(vector), Shared(), block))(pair)
            differences = [jnp.sum(~jnp.isclose(both[0], both[1], rtol=tolerance, atol=0)) for both in moments]
            return jnp.stack(differences).sum(), None

        return stream(count_differences, self.data, law.block(self.sde.dim, 1))[0] == 0


class Outcome(eqx.Module):
    """Where a minimisation stopped and what holds there, whether or not it succeeded."""

    vector: Free
    status: Code
    steps: Int[AnyArray, ""]
    cost: Float[Array, ""]
    log_likelihood: Float[Array, ""]
    covariance: Float[Array, "free free"]
    residuals: Float[Array, "dim size"]
    used: Bool[AnyArray, " size"]  # the transitions that the fit rests on
    at_bound: Bool[AnyArray, " free"]
    entangled: Bool[AnyArray, " free"]  # the parameters that the data can't tell apart
    shift: Float[Array, ""]  # a bound, in standard errors, on the effect of the moments' error
    conditions: Int[Array, ""]  # how many moment conditions are independent
    summary: Prior  # of these transitions, for a fit that goes on with others


@compiling.filter_jit
def approach(problem: FitProblem, guess: Free) -> Array:
    """A start near the answer, from Euler's likelihood, which is cheap and well behaved however wild the guess.

    A floor under the covariance admits models in which some direction gets no noise within one Euler step. Where a few
    long moves raise that floor above the noise, they drive the noise to its bound, so such a parameter keeps its guess.
    """
    data = problem.data
    law = Euler(_EULER_FLOOR * data.squared_move)
    # The method of moments takes its first weight from here, and should not remember the guess.
    found = _minimise(problem, Gaussian(), law, guess, _CONVERGED if problem.criterion == "gmm" else _NEAR).x
    return jnp.where((found[None] == problem.box).any(0), jnp.clip(guess, *problem.box), found)


@compiling.filter_jit
def closer(problem: FitProblem, start: Free) -> Array:
    """A better start than Euler's, from the linearised model on a sample of the data, for where plans are costly."""
    data = problem.data
    if data.valid.size > _SAMPLE:
        rows = jnp.flatnonzero(data.valid, size=data.valid.size, fill_value=jnp.argmin(data.valid))
        data = data.at(rows[jnp.arange(_SAMPLE) * jnp.maximum(data.count // _SAMPLE, 1)])
    law = Linearised(LINEARISED_FLOOR * data.squared_move)
    return _minimise(dataclasses.replace(problem, data=data), Gaussian(), law, start, _NEAR).x


@compiling.filter_jit
def fit(problem: FitProblem, law: Law, start: Free) -> Outcome:
    """Minimise the problem's criterion under `law`, and judge the result."""
    if problem.criterion != "gmm":
        criterion = Gaussian() if problem.criterion == "gaussian" else Density()
        return judge(problem, *_converge(problem, criterion, law, start, problem.steps))

    def reweigh(state: tuple, first: Array) -> tuple[tuple, tuple]:
        criterion, vector = MomentConditions(problem.degree, state[0]), state[1]
        vector, found, steps = _converge(problem, criterion, law, vector, jnp.where(first, 1, problem.steps), ~first)
        return (found.weight, vector), (vector, found, steps)

    identity = jnp.eye(count_conditions(problem.sde.dim, problem.degree), dtype=start.dtype)
    rounds = loops.scan(reweigh, (identity, start), jnp.arange(ROUNDS + 1) == 0)[1]  # the first only finds a weight
    vector, found, _ = jax.tree.map(lambda a: a[-1], rounds)
    return judge(problem, vector, found, rounds[2].sum())


def _minimise(
    problem: FitProblem,
    criterion: Criterion,
    law: Law,
    start: Free,
    tolerance: float,
    steps: Int[AnyArray, ""] | int = 100,
) -> Minimum:
    """The problem's cost under this criterion and law, to within `tolerance`."""
    quadratic = functools.partial(problem.with_prior(criterion).quadratic, law, problem.model, problem.data)
    return descend(problem, quadratic, start, tolerance, steps)


def descend(
    problem: Problem,
    quadratic: Callable[[Free], Quadratic],
    start: Free,
    tolerance: float,
    steps: Int[AnyArray, ""] | int,
    **options: Any,
) -> Minimum:
    """Levenberg–Marquardt steps within the problem's bounds, on a cost that is a sum over its transitions."""
    rounding = 4 * float(jnp.finfo(start.dtype).eps)
    atol = tolerance + rounding * problem.data.count.astype(start.dtype)
    lower, upper = problem.box
    return levenberg_marquardt(
        quadratic, start, steps=steps, atol=atol, rtol=rounding, lower=lower, upper=upper, **options
    )


def _converge(
    problem: FitProblem, criterion: Criterion, law: Law, start: Free, steps: Int[AnyArray, ""], move: Flag | bool = True
) -> tuple[Array, Assessment, Array]:
    """Minimise, polish, and assess the result."""
    best = _minimise(problem, criterion, law, start, _CONVERGED, steps)
    vector = jnp.where(move, polished(problem, best), best.x)
    return vector, problem.with_prior(criterion).assess(law, problem.model, problem.data, vector), best.steps


@compiling.filter_jit
def polished(problem: Problem, best: Minimum) -> Array:
    """A minimum that has converged, after the last step, which is too small for the cost to show."""
    inverse = _invert(problem, best.x, best.gradient, best.curvature)[0]
    return jnp.where(best.converged, jnp.clip(best.x - jnp.sum(inverse * best.gradient[None], 1), *problem.box), best.x)


def _invert(problem: Problem, vector: Free, gradient: Array, curvature: Array) -> tuple[Array, AnyArray, AnyArray]:
    """The pseudo-inverse over the parameters off their bounds; those at a bound; and those in a flat direction."""
    at_bound = at_active_bound(vector, gradient, *problem.box)
    held = at_bound[:, None] | at_bound[None]
    flat_below = max(problem.flat_below, _FLAT_ROUNDINGS * float(jnp.finfo(curvature.dtype).eps))
    inverse = linalg.pseudo_inverse(jnp.where(held, jnp.eye(len(vector), dtype=curvature.dtype), curvature), flat_below)
    return jnp.where(held, 0, inverse.matrix), at_bound, inverse.flat_share > _ENTANGLED


@compiling.filter_jit
def judge(problem: Problem, vector: Free, found: Assessment, steps: Array) -> Outcome:
    inverse, at_bound, entangled = _invert(problem, vector, found.gradient, found.curvature)
    covariance = jnp.linalg.multi_dot([inverse, found.score_variance, inverse], precision="highest")
    distance = jnp.sqrt(jnp.abs(jnp.sum(found.gradient[:, None] * inverse * found.gradient[None])))
    faults = {
        Status.DEGENERATE: ~jnp.isfinite(found.cost + jnp.sum(found.gradient) + jnp.sum(found.curvature)),
        Status.UNIDENTIFIED: entangled.any() & (distance <= MOST_SHIFT),
        Status.UNFINISHED: ~(distance <= (MOST_SHIFT if vector.dtype == jnp.float32 else _FINISHED)),
    }
    status = jnp.select(list(faults.values()), list(map(jnp.int32, faults)), 0)
    conditions = jnp.array(0) if found.weight is None else jnp.any(found.weight != 0, 1).sum()
    summary = Prior(vector, found.curvature, found.score_variance)
    results = found.cost, found.log_likelihood, covariance, found.residuals, problem.data.valid
    return Outcome(vector, status, steps, *results, at_bound, entangled, jnp.zeros_like(distance), conditions, summary)
