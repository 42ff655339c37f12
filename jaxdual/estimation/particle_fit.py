"""Removes the bias of the Gaussian filter's estimates, by scoring steps on the particle filter's likelihood."""

import dataclasses
import math

import jax
import numpy as np
from jaxtyping import Bool, Float

from .. import linalg
from ..budget import Budget
from ..filtering.particles import RUNS, ParticlePlan, mean_evidence
from ..filtering.plan import Evaluation, evidence_of, with_arrays
from ..filtering.secants import Evidence, slopes_along, smooth_slopes, stride_for
from .filter_cost import FilterProblem
from .fitting import Outcome
from .parameters import Free
from .status import Status

Strides = Float[np.ndarray, "directions free"]

_NOISE, _MOST_NOISE = 0.1, 0.2  # standard errors that sampling adds to each estimate: the aim, and the limit
_LAST_STEP = 1.0  # standard errors. The information is right to about a tenth, and so is a step.
_LONGEST_STEP = 2.0  # strides
_MOST_ROUNDS = 12
_LONGEST_SHARE = 0.25  # of a parameter's size, for a stride that the Gaussian filter doesn't lead
_FLAT = 0.02  # an eigenvalue of the information, on a unit diagonal, that sampling noise alone could give
_MANY_PER_PARAMETER = 20  # rows, from which the scores alone give the information well enough


def corrected(problem: FilterProblem, plan: ParticlePlan, rough: Outcome, found: Evaluation, budget: Budget) -> Outcome:
    """`rough` is the Gaussian filter's fit, and `found` what the particles gave there.

    The shift of the outcome is the sampling noise of the estimates, or the bias of the paths' steps if that is more.
    """
    data, stride, variance_of_a_run = (
        problem.data,
        float(stride_for(int(problem.data.count))),
        RUNS * float(found.noise) ** 2,
    )
    # The Gaussian filter may be blind to a parameter that particles can see, such as one of a hidden volatility.
    is_led = rough.status in (Status.CONVERGED, Status.UNFINISHED)
    vector, covariance = rough.vector, np.asarray(rough.covariance)
    if not is_led:
        vector = np.where(rough.entangled, problem.layout.pack(problem.sde.params), vector)
        covariance = np.diag((_LONGEST_SHARE / stride * np.where(vector, vector, 1)) ** 2)
    gaussian = _gaussian(problem, plan) if is_led else lambda vector: np.zeros(data.size)
    is_free, variance_per_stride = ~np.asarray(rough.at_bound), 1 / stride**2
    budget.doing = "removing the bias with particles"
    for number in range(_MOST_ROUNDS):
        runs = max(math.ceil(variance_of_a_run * variance_per_stride / (2 * _NOISE**2)), 1)
        if not budget.affords(work := 2 * int(is_free.sum()) * runs * plan.work(problem.space, data)):
            break
        budget.spend(work)
        strides = _strides(problem, vector, is_free, stride**2 * covariance, is_led)
        slopes = np.asarray(slopes_along(_particles(problem, plan, runs), gaussian, vector, strides))
        if not np.isfinite(slopes).all():
            break
        information = _information(problem, slopes, strides, rough if is_led else None)
        inverse = linalg.pseudo_inverse(information, 0 if is_led else _FLAT)
        if inverse.flat_share.any():
            if not is_led:
                return rough
            break
        score = slopes.sum(1) - strides @ _prior_slope(problem, vector)
        step, covariance = inverse.matrix @ score, strides.T @ inverse.matrix @ strides
        vector = np.clip(vector + min(1, _LONGEST_STEP / np.linalg.norm(step)) * step @ strides, *problem.box)
        variance_per_stride = float(inverse.matrix.diagonal().mean())
        noise = math.sqrt(variance_of_a_run * variance_per_stride / (2 * runs))
        is_near = np.abs(inverse.root @ score).max() <= _LAST_STEP and np.linalg.norm(step) <= _LONGEST_STEP
        if is_near and noise <= _MOST_NOISE and (is_led or number):
            shift = max(noise, _bias_along(slopes, found))
            changes = dict(vector=vector, covariance=covariance, entangled=rough.entangled & False, shift=shift)
            return jax.tree.map(np.asarray, dataclasses.replace(rough, status=np.int32(Status.CONVERGED), **changes))
    return dataclasses.replace(rough, vector=vector, status=np.int32(Status.INACCURATE))


def _gaussian(problem: FilterProblem, plan: ParticlePlan) -> Evidence:
    return lambda vector: np.asarray(evidence_of(plan.gaussian, problem.space_at(vector), problem.data, problem.seed))


def _particles(problem: FilterProblem, plan: ParticlePlan, runs: int) -> Evidence:
    arrays, count = with_arrays(plan), np.asarray(runs, np.int32)
    return lambda vector: np.asarray(mean_evidence(arrays, problem.space_at(vector), problem.data, problem.seed, count))


def bias_of_steps(problem: FilterProblem, plan: ParticlePlan, vector: Free, found: Evaluation) -> float:
    """How many standard errors the length of the paths' steps moves an estimate."""
    gaussian = _gaussian(problem, plan)
    strides = np.diag(np.where(vector, vector, 1))
    return _bias_along(np.asarray(smooth_slopes(gaussian, vector, strides)), found)


def _bias_along(slopes: Float[np.ndarray, "directions size"], found: Evaluation) -> float:
    """An error in the rows' log densities moves the estimates by its regression on the scores."""
    slopes = np.nan_to_num(slopes)
    covariance = linalg.pseudo_inverse(slopes @ slopes.T).matrix
    errors = np.sqrt(covariance.diagonal())
    return float(np.max(np.abs(covariance @ slopes @ found.discrepancy) / np.where(errors > 0, errors, np.inf)))


def _strides(
    problem: FilterProblem, vector: Free, is_free: Bool[np.ndarray, " free"], squares: np.ndarray, is_led: bool
) -> Strides:
    """Rows whose outer products sum to `squares`; but shortened, to go at most half the way to a bound."""
    strides = np.zeros((is_free.sum(), len(vector)))
    strides[:, is_free] = np.linalg.cholesky(squares[np.ix_(is_free, is_free)]).T
    room = np.abs(problem.box - vector).min(0) / 2
    if not is_led:  # Without the Gaussian filter to take out its skew, a long secant misses the slope.
        room = np.minimum(room, _LONGEST_SHARE * np.abs(np.where(vector, vector, 1)))
    with np.errstate(divide="ignore", invalid="ignore"):
        return strides * np.nanmin(np.minimum(room / np.abs(strides), 1), axis=1, keepdims=True)


def _information(problem: FilterProblem, slopes: np.ndarray, strides: Strides, rough: Outcome | None) -> np.ndarray:
    """The outer product of the scores. That is too rough for few rows, where the Gaussian filter's Hessian serves."""
    if rough is not None and problem.data.count < _MANY_PER_PARAMETER * len(strides):
        return strides @ rough.summary.curvature @ strides.T
    prior = 0 if problem.prior is None else strides @ problem.prior.curvature @ strides.T
    return slopes @ slopes.T + prior


def _prior_slope(problem: FilterProblem, vector: Free) -> Free:
    return 0 * vector if problem.prior is None else problem.prior.curvature @ (vector - problem.prior.center)
