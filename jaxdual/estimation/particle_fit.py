"""Removes the bias of the Gaussian filter's estimates, by scoring steps on the particle filter's likelihood."""

import dataclasses
import math

import jax
import numpy as np

from .. import linalg
from ..budget import Budget
from ..filtering.particles import RUNS, ParticlePlan, mean_evidence
from ..filtering.plan import Evaluation, evidence_of, with_arrays
from ..filtering.secants import Slopes, slopes_along, stride_for
from .filter_cost import FilterProblem
from .fitting import Outcome
from .parameters import Free
from .status import Status

_NOISE = 0.1  # standard errors, that sampling adds to each estimate
_LAST_STEP = 0.75  # standard errors. The curvature is right to about a tenth, and so is the step.
_LONGEST_STEP = 3.0  # strides
_MOST_ROUNDS = 10
_MANY_PER_PARAMETER = 20  # rows, from which the scores alone give the information well enough


def corrected(problem: FilterProblem, plan: ParticlePlan, rough: Outcome, found: Evaluation, budget: Budget) -> Outcome:
    """`rough` is the Gaussian filter's fit, and `found` what the particles gave there.

    The shift of the outcome holds the sampling noise of the estimates, and the bias of the paths' steps.
    """
    rows, vector, is_free = int(problem.data.count), rough.vector, ~rough.at_bound
    stride, covariance = float(stride_for(rows)), rough.covariance[np.ix_(is_free, is_free)]
    variance_of_a_run = RUNS * float(found.noise) ** 2
    runs = max(math.ceil(variance_of_a_run / (2 * (stride * _NOISE) ** 2)), 1)
    work = 2 * is_free.sum() * runs * plan.work(problem.space, problem.data)

    def evidence(function, plan, *more):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN002, ANN202
        return lambda vector: np.asarray(
            function(with_arrays(plan), problem.space_at(vector), problem.data, problem.seed, *more)
        )

    true, gaussian = evidence(mean_evidence, plan, np.asarray(runs, np.int32)), evidence(evidence_of, plan.gaussian)
    shift, budget.doing = np.inf, "removing the bias with particles"
    for number in range(_MOST_ROUNDS):
        if not (np.isfinite(covariance).all() and budget.affords(work)):
            break
        budget.spend(work)
        strides = _strides(problem, vector, is_free, stride * np.linalg.cholesky(covariance).T)
        slopes = slopes_along(true, gaussian, vector, strides)
        if not np.isfinite(slopes.true).all():
            break
        inverse = linalg.pseudo_inverse(_information(slopes, strides, rough, rows))
        step = inverse.matrix @ (slopes.true.sum(1) - strides @ _prior_slope(problem, vector))
        distance = np.linalg.norm(inverse.root @ slopes.true.sum(1))
        step *= min(1, _LONGEST_STEP / np.linalg.norm(step))
        vector = np.clip(vector + step @ strides, *problem.box)
        whole = strides.T @ inverse.matrix @ strides
        covariance = whole[np.ix_(is_free, is_free)] if not inverse.flat_share.any() else np.nan * covariance
        rough = dataclasses.replace(rough, vector=vector, covariance=whole, steps=rough.steps + 1)
        if distance <= _LAST_STEP * (1 + number / 4) and not inverse.flat_share.any():
            # Where the coarser steps' density differs along a score, it moves that estimate.
            bias = np.abs(inverse.root @ slopes.true @ found.discrepancy).max() / 2
            shift = max(bias, np.sqrt(variance_of_a_run / (2 * runs) * inverse.matrix.diagonal().mean()))
            break
    status = Status.CONVERGED if np.isfinite(shift) else Status.INACCURATE
    return jax.tree.map(np.asarray, dataclasses.replace(rough, status=np.int32(status), shift=shift))


def _strides(problem: FilterProblem, vector: Free, is_free: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The wanted strides, as whole vectors that go at most half the way to a bound."""
    strides = np.zeros((len(wanted), len(vector)))
    strides[:, is_free] = wanted
    room = np.abs(problem.box - vector).min(0) / 2
    with np.errstate(divide="ignore", invalid="ignore"):
        return strides * np.nanmin(np.minimum(room / np.abs(strides), 1), axis=1, keepdims=True)


def _information(slopes: Slopes, strides: np.ndarray, rough: Outcome, rows: int) -> np.ndarray:
    """The scores' outer product. For few rows it only corrects the Gaussian filter's Hessian."""
    true, gaussian = (scores @ scores.T for scores in slopes)
    if rows >= _MANY_PER_PARAMETER * len(strides):
        return true
    stretch = (
        np.linalg.cholesky(true) @ np.linalg.inv(np.linalg.cholesky(gaussian))
        if rows > 2 * len(strides)
        else np.eye(len(true))
    )
    return stretch @ strides @ rough.summary.curvature @ strides.T @ stretch.T


def _prior_slope(problem: FilterProblem, vector: Free) -> Free:
    return 0 * vector if problem.prior is None else problem.prior.curvature @ (vector - problem.prior.center)
