"""Minimises the negative log-likelihood of one filter, by Newton's method on its exact gradient."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .. import linalg, loops
from ..arrays import AnyArray, Flag, each, fetched, matmul, namespace, repeat
from ..data.record import Record
from ..filtering.plan import FilterPlan, Seed, with_arrays
from ..filtering.space import StateSpace
from ..least_squares import Minimum, Quadratic
from ..tracing import inlining
from ..tracing.tracers import either
from .fitting import Outcome, Problem, descend, judge, polished
from .likelihood import Assessment
from .parameters import Free

Curvature = Float[AnyArray, "free free"]

_LEAST_CURVATURE = 1e-9  # of a direction, on a unit diagonal, in a step of Newton's
_LONGEST_SHARE = 0.5
_NEARLY_FLAT, _MOST_POLISHES = 0.01, 3
_WELL_PREDICTED = 0.5  # A curvature is kept and updated if it foresaw the new gradient to within this share of the old.


class FilterProblem(Problem):
    """A fit by the likelihood of a filter. `sde` is the model as written, and `space` as filters read it."""

    flat_below: ClassVar[float] = 3e-6  # The curvature comes from differences.

    data: Record
    space: StateSpace
    seed: Seed
    plan: FilterPlan | None = None

    def following(self, plan: FilterPlan) -> FilterProblem:
        return dataclasses.replace(self, plan=with_arrays(plan))

    def space_at(self, vector: Free) -> StateSpace:
        return self.space.at(self.layout.unpack(vector, self.space.params))

    def cost(self, vector: Free) -> Float[Array, ""]:
        assert self.plan is not None
        cost = -self.plan.passed(self.space_at(vector), self.data, self.seed)[0].sum()
        return cost + self.prior_cost(vector)

    def prior_cost(self, vector: Free) -> Float[AnyArray, ""] | float:
        if self.prior is None:
            return 0.0
        offset = vector - self.prior.center
        return (offset * matmul(self.prior.curvature, offset)).sum() / 2

    def is_same(self, one: Free, other: Free) -> Array:
        costs = loops.map(self.cost, jnp.stack([one, other]))
        return jnp.abs(costs[0] - costs[1]) <= jnp.finfo(one.dtype).eps ** 0.75 * jnp.abs(costs[0])


@inlining.filter_jit
def _cost_and_gradient(problem: FilterProblem, vector: Free) -> tuple[Array, Array]:
    return jax.value_and_grad(problem.cost)(vector)


def cost_and_gradient(problem: FilterProblem, vector: Free) -> tuple[Array, Array]:
    return fetched(_cost_and_gradient(problem, vector))


def hessian(problem: FilterProblem, vector: Free, gradient: Free, steps: Free) -> Float[Array, "free free"]:
    """By forward differences of the gradient, over these steps."""
    xp = namespace(problem, vector, gradient)
    steps = xp.where(vector + steps > problem.box[1], -steps, steps)
    rows = each(lambda move: cost_and_gradient(problem, vector + move)[1] - gradient, xp.diag(steps)) / steps[:, None]
    return (rows + rows.T) / 2


def convex(curvature: Curvature) -> Curvature:
    """With the sign of each negative eigenvalue turned, so that Newton's step leads downhill."""
    xp = namespace(curvature)
    sizes = xp.sqrt(xp.where(curvature.diagonal() == 0, 1, abs(curvature.diagonal())))
    scale = sizes[:, None] * sizes[None]
    values, vectors = linalg.eigh_of_each(xp.nan_to_num(curvature / scale, posinf=0, neginf=0))
    return scale * matmul(vectors * xp.maximum(abs(values), _LEAST_CURVATURE)[None], vectors.T)


class _Point(NamedTuple):
    vector: Free
    cost: float
    gradient: Free
    curvature: Curvature


@dataclasses.dataclass
class _Newton:
    """The cost with its gradient and curvature. Where values are known, most curvatures are updates of the last."""

    problem: FilterProblem
    sizes: Free  # of the parameters, for differences
    hint: Curvature | None  # to start from
    is_costly: bool  # whether to go on updating even where the curvature predicts badly
    best: _Point | None = None

    def afresh(self, vector: Free) -> Quadratic:
        return self._measured(vector, *cost_and_gradient(self.problem, vector))

    def updated(self, vector: Free) -> Quadratic:
        cost, gradient = map(np.asarray, cost_and_gradient(self.problem, vector))
        if self.best is not None and not (cost < self.best.cost and np.isfinite(gradient).all()):
            return cost, gradient, self.best.curvature  # type: ignore[return-value]
        curvature = self.hint if self.best is None else self._secant(self.best, vector, gradient)
        is_newly_at_bound = (vector == self.problem.box) & (self.best is not None and self.best.vector != vector)
        if curvature is None or is_newly_at_bound.any():
            cost, gradient, curvature = map(np.asarray, self._measured(vector, cost, gradient))
        if np.isfinite(cost):
            self.best = _Point(vector, float(cost), gradient, curvature)
        return cost, gradient, curvature  # type: ignore[return-value]

    def _measured(self, vector: Free, cost: AnyArray, gradient: Free) -> Quadratic:
        xp = namespace(self.problem, vector)
        steps = np.finfo(vector.dtype).eps ** 0.4 * xp.maximum(abs(vector), self.sizes)
        with np.errstate(invalid="ignore"):
            found = hessian(self.problem, vector, gradient, steps)
        # A scale of 0 has no gradient even where the cost falls away from it, so the optimiser must not land there.
        is_trap = (vector[None] == self.problem.box).any(0) & (found.diagonal() * steps < -xp.abs(gradient))
        return xp.where(is_trap.any(), np.inf, cost), gradient, convex(found)  # type: ignore[return-value]

    def _secant(self, last: _Point, vector: Free, gradient: Free) -> Curvature | None:
        """The update of Broyden, Fletcher, Goldfarb and Shanno, unless the last curvature has proved poor."""
        move, change = vector - last.vector, gradient - last.gradient
        foreseen, is_free = last.curvature @ move, move != 0
        size = lambda slope: np.linalg.norm(
            linalg.pseudo_inverse(last.curvature[is_free][:, is_free]).root @ slope[is_free]
        )
        if not (self.is_costly or size(change - foreseen) <= _WELL_PREDICTED * size(last.gradient)):
            return None
        if not change @ move > 0:
            return last.curvature
        return (
            last.curvature
            + np.outer(change, change) / (change @ move)
            - np.outer(foreseen, foreseen) / (foreseen @ move)
        )


def minimise(
    problem: FilterProblem, start: Free, tolerance: float, hint: Curvature | None = None, is_costly: bool = False
) -> Minimum:
    """`hint` is a curvature to start from. If the filter `is_costly`, no other is ever measured."""
    guess = problem.layout.pack(problem.sde.params)
    sizes = namespace(guess).where(guess == 0, 1, abs(guess))
    newton = _Newton(problem, sizes / 10, hint, is_costly)

    def quadratic(vector: Free) -> Quadratic:
        found = either(lambda *_: newton.updated(vector), lambda *_: newton.afresh(vector))(problem, vector)
        if problem.space.form.is_linear:
            return found
        # Far from the answer, a long step can land near a wild model that fits a little better. This term, which
        # vanishes with the gradient, keeps each step within about a share of the parameter's size.
        xp, (cost, gradient, curvature) = namespace(found), found
        longest = _LONGEST_SHARE * xp.maximum(abs(vector), sizes)
        return cost, gradient, curvature + xp.diag(abs(gradient) / longest)

    return fetched(descend(problem, quadratic, start, tolerance, problem.steps, loop=repeat))


def judged(problem: FilterProblem, best: Minimum) -> Outcome:
    """The outcome at a minimum, with the inverse of the observed information for its covariance."""
    xp = namespace(problem, best)
    # The step is a share of the standard error, so that it depends on no unit. A flat direction has no such error.
    diagonal, share = best.curvature.diagonal(), np.finfo(best.x.dtype).eps ** (1 / 3)
    steps = share * xp.minimum(xp.where(diagonal > 0, diagonal, 1) ** -0.5, 1e3 * xp.maximum(abs(best.x), 1))

    def polish(state: tuple[Minimum, AnyArray]) -> tuple[Minimum, AnyArray]:
        best, count = state
        with np.errstate(invalid="ignore"):
            best = dataclasses.replace(best, curvature=hessian(problem, best.x, best.gradient, steps))
        cost, gradient = cost_and_gradient(problem, vector := fetched(polished(problem, best)))
        return dataclasses.replace(best, x=vector, cost=cost, gradient=gradient), count + np.int32(1)

    def is_wanted(state: tuple[Minimum, AnyArray]) -> Flag:
        """A ridge that bends looks curved from just beside it, so a fit that may lie on one is polished again."""
        best, count = state
        may_be_flat = linalg.pseudo_inverse(xp.nan_to_num(best.curvature), _NEARLY_FLAT).flat_share.any()
        return (count == 0) | (may_be_flat & best.converged & (count < _MOST_POLISHES))

    best = repeat(is_wanted, polish, (best, xp.zeros((), np.int32)))[0]
    no_residuals = xp.zeros((0, 0), best.x.dtype)
    found = Assessment(best.cost, best.gradient, best.curvature, best.curvature, -best.cost, no_residuals)
    return fetched(judge(problem, best.x, found, best.steps))
