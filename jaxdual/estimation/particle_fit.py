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
from ..filtering.secants import slopes_along, smooth_slopes, stride_for
from .filter_cost import FilterProblem
from .fitting import Outcome
from .parameters import Free
from .status import Status

Strides = Float[np.ndarray, "directions free"]

_NOISE = 0.1  # standard errors, that sampling adds to each estimate
_LAST_STEP = 1.0  # standard errors. The information is right to about a tenth, and so is a step.
_LONGEST_STEP = 2.0  # strides
_MOST_ROUNDS = 12
_FIRST_SHARE = 0.2  # of a parameter's size, for a stride where the Gaussian filter gives no standard error
_MANY_PER_PARAMETER = 20  # rows, from which the scores alone give the information well enough


def corrected(problem: FilterProblem, plan: ParticlePlan, rough: Outcome, found: Evaluation, budget: Budget) -> Outcome:
    """`rough` is the Gaussian filter's fit, and `found` what the particles gave there.

    The shift of the outcome is the sampling noise of the estimates, or the bias of the paths' steps if that is more.
    """
    rows, data, seed = int(problem.data.count), problem.data, problem.seed
    stride, variance_of_a_run = float(stride_for(rows)), RUNS * float(found.noise) ** 2
    runs = max(math.ceil(variance_of_a_run / (2 * (stride * _NOISE) ** 2)), 1)
    arrays, count = with_arrays(plan), np.asarray(runs, np.int32)
    true = lambda vector: np.asarray(mean_evidence(arrays, problem.space_at(vector), data, seed, count))
    gaussian = lambda vector: np.asarray(evidence_of(plan.gaussian, problem.space_at(vector), data, seed))

    # The Gaussian filter may be blind to a parameter that particles can see, such as one of a hidden volatility.
    is_led = rough.status in (Status.CONVERGED, Status.UNFINISHED)
    vector, covariance = rough.vector, rough.covariance
    if not is_led:
        vector = np.where(rough.entangled, problem.layout.pack(problem.sde.params), vector)
        covariance = np.diag((_FIRST_SHARE / stride * np.where(vector, vector, 1)) ** 2)
    is_free, budget.doing = ~np.asarray(rough.at_bound), "removing the bias with particles"
    work = 2 * int(is_free.sum()) * runs * plan.work(problem.space, data)
    for number in range(_MOST_ROUNDS):
        if not budget.affords(work):
            break
        budget.spend(work)
        strides = _strides(problem, vector, is_free, stride**2 * np.asarray(covariance))
        slopes = np.asarray(slopes_along(true, gaussian, vector, strides))
        if not np.isfinite(slopes).all():
            break
        inverse = linalg.pseudo_inverse(_information(problem, slopes, strides, rough if is_led else None))
        if inverse.flat_share.any():
            break
        score = slopes.sum(1) - strides @ _prior_slope(problem, vector)
        step, covariance = inverse.matrix @ score, strides.T @ inverse.matrix @ strides
        vector = np.clip(vector + min(1, _LONGEST_STEP / np.linalg.norm(step)) * step @ strides, *problem.box)
        noise = np.sqrt(variance_of_a_run / (2 * runs) * inverse.matrix.diagonal().mean())
        if np.abs(inverse.root @ score).max() <= _LAST_STEP and (is_led or number):
            shift = max(noise, _bias_along(slopes, found))
            changes = dict(vector=vector, covariance=covariance, entangled=rough.entangled & False, shift=shift)
            return jax.tree.map(np.asarray, dataclasses.replace(rough, status=np.int32(Status.CONVERGED), **changes))
    return dataclasses.replace(rough, vector=vector, status=np.int32(Status.INACCURATE)) if is_led else rough


def bias_of_steps(problem: FilterProblem, plan: ParticlePlan, vector: Free, found: Evaluation) -> float:
    """How many standard errors the length of the paths' steps moves an estimate."""
    gaussian = lambda vector: np.asarray(
        evidence_of(plan.gaussian, problem.space_at(vector), problem.data, problem.seed)
    )
    strides = np.diag(np.where(vector, vector, 1))
    return _bias_along(np.asarray(smooth_slopes(gaussian, vector, strides)), found)


def _bias_along(slopes: Float[np.ndarray, "directions size"], found: Evaluation) -> float:
    """An error in the rows' log densities moves the estimates by its regression on the scores."""
    slopes = np.nan_to_num(slopes)
    covariance = linalg.pseudo_inverse(slopes @ slopes.T).matrix
    errors = np.sqrt(covariance.diagonal())
    return float(np.max(np.abs(covariance @ slopes @ found.discrepancy) / np.where(errors > 0, errors, np.inf)))


def _strides(problem: FilterProblem, vector: Free, is_free: Bool[np.ndarray, " free"], squares: np.ndarray) -> Strides:
    """Rows whose outer products sum to `squares`; but shortened, to go at most half the way to a bound."""
    strides = np.zeros((is_free.sum(), len(vector)))
    strides[:, is_free] = np.linalg.cholesky(squares[np.ix_(is_free, is_free)]).T
    room = np.abs(problem.box - vector).min(0) / 2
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
