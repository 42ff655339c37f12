"""`jd.moments`: the expectations of y and y yᵀ for y = x − center, turned into a mean and a covariance."""

import contextlib
import dataclasses
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from ..analysis import tails
from ..analysis.facts import Facts
from ..arguments import per_axis
from ..arrays import AnyArray, Flag, beside, fetched, namespace
from ..bases.linear import is_linear, linear_plan
from ..bases.plan import Plan
from ..bases.series import Series
from ..dual.expansion import ROUNDING, Expansion, Outputs
from ..dual.problem import Problem
from ..dual.tolerance import DEFAULT_RTOL
from ..errors import AccuracyError
from ..model.dynamics import State
from ..model.equation import BackwardEquation, pose
from ..model.question import trace_observable
from ..model.region import Points
from ..model.sde import SDE, as_model
from ..planning.candidates import as_wishes
from ..planning.planner import answer
from ..precision import in_float64
from ..tracing.compiling import sparing_compilation
from ..tracing.tracers import known_values

_LEAST_MEAN = 1e-2  # standard deviations. From one start, a smaller mean has the tolerance of one of this size.
_FEW_PROBES = 8


class Moments(Expansion):
    """The conditional mean and covariance as functions of the starting point. See `jd.moments`.

    At each time its flat outputs are the mean, and then the upper triangle of the covariance.
    """

    has_variances = True

    def outputs_of(self, raw: Outputs, sizes: bool = False) -> Outputs:
        dim, center, (i, j) = self.dim, self.region.center, np.triu_indices(self.dim)
        raw = raw.reshape(*raw.shape[:-1], -1, dim + len(i))
        first, second = raw[..., :dim], raw[..., dim:]
        square = first[..., i] * first[..., j]
        mean = first + beside(first, namespace(center).abs(center) if sizes else center)
        covariance = second + square if sizes else second - square
        return namespace(raw, center).concatenate([mean, covariance], -1).reshape(*raw.shape[:-2], -1)

    def arranged(self, flat: Outputs) -> tuple[Float[Array, "... dim"], Float[Array, "... dim dim"]]:
        values, places = super().arranged(flat), np.zeros((self.dim, self.dim), int)
        places[np.triu_indices(self.dim)] = np.arange(self.dim, self.shape[-1])
        return values[..., : self.dim], values[..., np.maximum(places, places.T)]

    @classmethod
    def atol_hint(cls, facts: Facts, plan: Plan) -> Bool[AnyArray, "times dim"]:
        """Whether each variable has any variance at each time."""
        return fetched(tails.noisy(facts.equation.bare()))[None] & (facts.given.times > facts.given.t0)[:, None]

    @property
    def is_local(self) -> Flag:
        """Whether the covariance is in effect that of one start."""
        return self.region.is_point | (not self.series.basis.extrapolates)

    def default_atol(self, floor: Outputs, size: Outputs, hint: AnyArray) -> Outputs:
        """A covariance is a difference of far larger moments, so its tolerance comes from the variances instead."""
        xp, dim, (i, j) = namespace(floor, size, hint), self.dim, np.triu_indices(self.dim)
        floor, size = floor.reshape(len(hint), -1), size.reshape(len(hint), -1)
        deviations = xp.sqrt(size[:, dim:][:, i == j])
        # A variance is held to `rtol` alone, and a covariance also to that share of its largest possible size.
        own = xp.where((i != j)[None], self.rtol * deviations[:, i] * deviations[:, j], 0)
        # On a wide region a covariance is seldom near 0 throughout, and so needs no more than the rounding floor.
        is_local = self.is_local
        own = xp.where(is_local, own, xp.minimum(floor[:, dim:], own))
        of_covariance = xp.where(hint[:, i] & hint[:, j], own, floor[:, dim:])
        of_mean = floor[:, :dim] + xp.where(is_local, _LEAST_MEAN * self.rtol * deviations, 0)
        return xp.concatenate([of_mean, of_covariance], 1).ravel()


class LinearMoments(Moments):
    """Those of a linear model, whose series holds the covariance itself; see `bases/linear.py`."""

    def outputs_of(self, raw: Outputs, sizes: bool = False) -> Outputs:
        xp, center = namespace(raw, self.region), self.region.center
        shift = xp.pad(abs(center) if sizes else center, (0, self.shape[-1] - self.dim))
        return raw + beside(raw, xp.tile(shift, raw.shape[-1] // len(shift)))

    @classmethod
    def atol_hint(cls, facts: Facts, plan: Plan) -> Bool[AnyArray, "times dim"]:
        """A variable without noise has a variance of exactly 0, which needs no tolerance."""
        return np.ones((len(facts.given.times), facts.dim), bool)

    @property
    def is_local(self) -> Flag:
        return np.True_

    def rounding_floor(self, initial: Series) -> Float[Array, " outputs"]:
        """A covariance is rounded at the scale of the two variances, and a mean at that of the start."""
        xp, dim, (i, j) = namespace(self, initial), self.dim, np.triu_indices(self.dim)
        at_center = abs(self.series(self.region.center[None])).reshape(-1, self.shape[-1])
        deviations = xp.sqrt(at_center[:, dim:][:, i == j])
        means = at_center[:, :dim] + (xp.abs(self.region.center) + self.series.frame.scale)[None]
        return ROUNDING[means.dtype.name] * xp.concatenate([means, deviations[:, i] * deviations[:, j]], 1).ravel()

    def probes(self, widened: bool = True) -> Points:
        """An affine function has no ripples, so a few points on the rim will do."""
        return self.region.probes(_FEW_PROBES)[-2 * self.dim - _FEW_PROBES // 3 :][:_FEW_PROBES]


@in_float64
@sparing_compilation
def moments(
    sde: SDE,
    t: ArrayLike,
    *,
    t0: ArrayLike = 0.0,
    center: ArrayLike = 0.0,
    radius: ArrayLike = 1.0,
    rtol: ArrayLike | None = DEFAULT_RTOL,
    atol: ArrayLike | None = None,
    basis: str | None = None,
    order: int | None = None,
    truncation: str | None = None,
    width: ArrayLike | None = None,
    plan: Plan | None = None,
    local: bool = False,
    effort: float = 1.0,
) -> Moments:
    """The mean and covariance of X_t given X_t0 = x, in one solve. The options and failures are `expectation`'s.

    `m(x)` returns the mean, shape `(..., dim)`, and the covariance, `(..., dim, dim)`, with a time axis after those of
    the points if `t` is an array. The tolerance holds for the covariance itself.

    Example:
        >>> mean, covariance = jd.moments(jd.models.ornstein_uhlenbeck(), 1.0)(0.5)
        >>> round(float(mean[0]), 6), round(float(covariance[0, 0]), 6)
        (0.18394, 0.432332)
    """
    sde = as_model(sde)
    posed = pose_moments(sde, t, t0, center, radius)
    problem = Problem.of(Moments, sde, posed, rtol=rtol, atol=atol, local=local)
    wishes = as_wishes(problem, basis, order, truncation, width)
    if all(wish is None for wish in wishes) and _leaves_room(plan, sde.dim) and is_linear(problem.equation):
        linear = _with_first_powers(problem)
        if (closure := linear.facts.closure) is not None:  # It is, unless the model was misread.
            with contextlib.suppress(AccuracyError):
                return cast(Moments, answer(linear, wishes, linear_plan(closure), effort))
    return cast(Moments, answer(problem, wishes, plan, effort))


def _leaves_room(plan: Plan | None, dim: int) -> bool:
    """Whether the caller's plan asks for nothing but the exact solution."""
    return plan is None or (isinstance(plan, Plan) and plan.closes and plan.checked and plan.lattice.dim == dim)


def _with_first_powers(problem: Problem) -> Problem:
    """The problem for `LinearMoments`."""
    center = known_values(problem.equation.region.center)
    observable, _ = trace_observable(lambda x: jnp.append(x - center, 1.0), problem.equation.dim)
    equation = dataclasses.replace(problem.equation, observable=observable)
    return dataclasses.replace(problem, equation=equation, kind=LinearMoments)


def pose_moments(
    sde: SDE, t: ArrayLike, t0: ArrayLike, center: ArrayLike, radius: ArrayLike
) -> tuple[BackwardEquation, tuple[int, ...]]:
    """`pose`, for the observable whose expectations give a `Moments`."""
    origin = known_values(per_axis(center, sde.dim, "center"))

    def powers(x: State) -> Float[Array, " outputs"]:
        y, (i, j) = x - origin, np.triu_indices(len(x))
        return jnp.concatenate([y, y[i] * y[j]])

    return pose(sde, powers, t, t0=t0, center=origin, radius=radius)
