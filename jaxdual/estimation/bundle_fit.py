"""The fit on bundles of paths, which serves any model that can be simulated. It needs no search, so it can be traced.

Coarse bundles take the guess to the answer. Then they are refined until that no longer moves the estimates.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool

from ..arrays import AnyArray, Flag, Scalar, fetched, namespace, repeat, when
from ..budget import Budget
from ..least_squares import Minimum, Quadratic
from ..tracing import compiling
from .fitting import MOST_SHIFT, FitProblem, Outcome, Problem, descend, fit
from .likelihood import Gaussian, Prior
from .parameters import Free, network_weights
from .status import Status
from .tabulated import Level, Tabulated, is_rough, level_of_slopes, tabulate, with_slopes_of
from .transitions import Transitions
from .trimming import MOST_OMITTED

_NEAR = 5e-4  # The coarse fit ends with this much of its cost left to gain, which is 0.03 standard errors.
_ROUGH_NEAR = 0.2  # A jump makes the cost of coarse bundles about this uneven.
_COARSE_SHARE = 0.25  # of the work, for the coarse fit from each start
_LOST = 10  # what a transition without moments costs beyond the others
_FIRST_STRIDE = 0.03  # of a parameter's size, for secants until its standard error is known
_STRIDE = 2  # standard errors
# From this level on, steps are nine times shorter than the model needs, and a move is taken for sampling noise. Most of
# that is the earlier level's, which had under two fifths of the paths.
_NOISY, _OWN_NOISE = 5, 0.52
_FINEST = 6  # the level, which has 4,096 times the work of the first
# A network's weights can't be told apart, and some combinations of them would grow without end. So each has a wide
# normal prior about its guess, of this many times the root mean square of all the guesses.
_WEIGHT_SPREAD = 10
# They also creep on for hundreds of steps that hardly change the function. So the coarse fit of a network has only a
# share of the work, and finer bundles adjust the weights within a far narrower prior about its result.
_NETWORK_SHARE, _SETTLED_SPREAD = 0.01, 0.1
_FEWEST_STEPS = 8  # of the coarse fit, whatever their work


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Bundles:
    """The plan of a fit on bundles of paths. It has nothing to remember, since every such fit refines its own."""

    def __repr__(self) -> str:
        return "Bundles of paths"


class _Refinement(NamedTuple):
    level: Level
    outcome: Outcome  # whose `shift` is how far this level moved it
    work: Scalar  # of this level
    data: Transitions  # with this level's table


def with_network_prior[Kind: Problem](problem: Kind, guess: Free) -> Kind:
    """The problem, with a prior on the weights of any network."""
    if not (is_weight := network_weights(problem.sde, problem.layout)).any():
        return problem
    xp, mask = namespace(guess), is_weight.astype(guess.dtype)
    mean_square = (mask * guess**2).sum() / mask.sum()
    curvature = xp.diag(mask / (_WEIGHT_SPREAD**2 * xp.where(mean_square > 0, mean_square, 1)))
    return dataclasses.replace(problem, prior=Prior(guess, curvature, curvature))


def fit_on_bundles(problem: FitProblem, euler: Free, guess: Free, budget: Budget) -> Outcome:
    """From both starts, since sparse data can mislead Euler's likelihood. A network's guess is too poor to try."""
    xp, budget.doing = namespace(problem, euler, guess), "fitting on coarse bundles of paths"

    def coarse_fit(start: Free, share: float) -> Minimum:
        work = (len(start) + 1) * fetched(tabulate(problem, start, np.int32(0), _first_strides(start))[1])
        affordable = xp.clip(share * budget.left / (work + 1e-9), _FEWEST_STEPS, problem.steps.astype(start.dtype))
        return fetched(_coarse_fit(problem, start, xp.asarray(affordable.astype(np.int32))))

    if problem.prior is None:
        first, second = (coarse_fit(start, _COARSE_SHARE) for start in (euler, xp.clip(guess, *problem.box)))
        near = jax.tree.map(lambda one, other: xp.where(second.cost < first.cost, other, one), first, second)
    else:
        near, curvature = coarse_fit(euler, _NETWORK_SHARE), problem.prior.curvature
        curvature = curvature * (_WEIGHT_SPREAD / _SETTLED_SPREAD) ** 2
        problem = dataclasses.replace(problem, prior=Prior(near.x, curvature, curvature))
    outcome = _refined(problem, near.x, budget, np.int32(1))
    is_few = outcome.used.sum().astype(float) < (1 - MOST_OMITTED) * problem.data.count.astype(float)
    status = xp.where(is_few, np.int32(Status.DEGENERATE), outcome.status)
    return dataclasses.replace(outcome, steps=outcome.steps + near.steps, status=status)


def completed(problem: FitProblem, outcome: Outcome, budget: Budget) -> Outcome:
    """A fit that left some transitions out, with bundles of paths for those. If they fail, it stays as it was."""
    if problem.sde.jumps is not None:  # No bundle follows a jump.
        return outcome
    data, left_out = problem.data, problem.data.valid & ~outcome.used

    def with_the_rest() -> Outcome:
        if problem.criterion == "gmm":  # Its cost is no sum over the transitions, so all of them are taken anew.
            found = _refined(problem, outcome.vector, budget, np.int32(0))
        else:
            rest = dataclasses.replace(problem, data=dataclasses.replace(data, valid=left_out), prior=outcome.summary)
            found = _merged(outcome, _refined(rest, outcome.vector, budget, np.int32(0)))
        is_better = found.status == int(Status.CONVERGED)
        return jax.tree.map(lambda new, old: namespace(is_better).where(is_better, new, old), found, outcome)

    return when(left_out.any() & (outcome.status == int(Status.CONVERGED)), with_the_rest, outcome)


def _merged(first: Outcome, rest: Outcome) -> Outcome:
    """The fit to the `rest` of the transitions, whose prior stood for the `first`, as one to all of them."""
    xp = namespace(first, rest)
    return dataclasses.replace(
        rest,
        steps=first.steps + rest.steps,
        log_likelihood=first.log_likelihood + rest.log_likelihood,
        residuals=xp.where(first.used[None], first.residuals, rest.residuals),
        used=first.used | rest.used,
        shift=xp.maximum(first.shift, rest.shift),
    )


def _coarse_fit(problem: FitProblem, start: Free, steps: AnyArray) -> Minimum:
    """For known values the loop is Python's, which shares `tabulate` with the finer fits and can be interrupted."""
    strides, tolerance = _first_strides(start), _ROUGH_NEAR if is_rough(problem) else _NEAR
    quadratic = lambda vector: _coarse_cost(problem, tabulate(problem, vector, np.int32(0), strides)[0], vector)
    return descend(problem, quadratic, start, tolerance, steps, loop=repeat)


@compiling.filter_jit
def _coarse_cost(problem: FitProblem, data: Transitions, vector: Free) -> Quadratic:
    cost, *rest = problem.with_prior(Gaussian()).quadratic(
        Tabulated(vector, problem.layout), problem.model, data, vector
    )
    # Parameters at which some paths blow up must not gain by the loss of those transitions.
    lost = (problem.data.count - data.count).astype(cost.dtype)
    return cost + lost * (_LOST + jnp.abs(cost) / data.count.astype(cost.dtype)), *rest  # type: ignore[return-value]


def _refined(problem: FitProblem, start: Free, budget: Budget, first_level: Level) -> Outcome:
    """Fit on finer and finer bundles. The outcome is inaccurate if the work runs out before it stands still."""
    is_weight = network_weights(problem.sde, problem.layout)

    def fit_at(level: Level, vector: Free, strides: Free, earlier: Transitions | None = None) -> _Refinement:
        budget.doing = "refining the bundles of paths"
        data, work = fetched(tabulate(problem, vector, level, strides))
        data = data if earlier is None else with_slopes_of(earlier, data, level > max(level_of_slopes(len(vector)), 1))
        outcome = fetched(fit(dataclasses.replace(problem, data=data), Tabulated(vector, problem.layout), vector))
        shift = _shift(outcome, vector, is_weight)
        shift = namespace(shift).where(level >= _NOISY, _OWN_NOISE * shift, shift)
        return _Refinement(level, dataclasses.replace(outcome, shift=shift), work, data)

    def refine(state: _Refinement) -> _Refinement:
        outcome, xp = state.outcome, namespace(state)
        errors = xp.sqrt(xp.diag(outcome.covariance))
        strides = xp.where(errors > 0, _STRIDE * errors, _first_strides(outcome.vector))
        return fit_at(
            state.level + np.int32(1),
            outcome.vector,
            strides if is_rough(problem) else _first_strides(start),
            state.data,
        )

    def is_wanted(state: _Refinement) -> Flag:
        is_usable = (state.outcome.status == int(Status.CONVERGED)) | (state.outcome.status == int(Status.UNFINISHED))
        is_settled = (state.outcome.shift <= MOST_SHIFT) & (state.level > 0)
        # The next level has four times the work of this one, and all the earlier ones had a third of it.
        return is_usable & ~is_settled & (state.level < _FINEST) & (state.work * (4 + 4 / 3) <= budget.left)

    outcome = repeat(is_wanted, refine, fit_at(first_level, start, _first_strides(start))).outcome
    is_rough_still = (outcome.status == int(Status.CONVERGED)) & ~(outcome.shift <= MOST_SHIFT)
    status = namespace(outcome).where(is_rough_still, np.int32(Status.INACCURATE), outcome.status)
    return dataclasses.replace(outcome, status=status)


def _first_strides(vector: Free) -> Free:
    return _FIRST_STRIDE * namespace(vector).where(vector == 0, 1, abs(vector))


def _shift(outcome: Outcome, before: Free, is_weight: Bool[np.ndarray, " free"]) -> Array:
    """The largest move of a parameter in its standard errors. A network's weights count by their mean square."""
    xp, variances = namespace(outcome, before), outcome.covariance.diagonal()
    squares = (outcome.vector - before) ** 2 / xp.where(variances > 0, variances, np.inf)
    of_weights = xp.where(is_weight, squares, 0).sum() / max(int(is_weight.sum()), 1)
    return xp.sqrt(xp.maximum(xp.where(is_weight, 0, squares).max(), of_weights))
