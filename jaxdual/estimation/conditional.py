"""The exact conditional moments of all transitions, from the dual process."""

import dataclasses
from collections.abc import Callable
from typing import cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, PyTree

from ..arrays import AnyArray, Flag, namespace
from ..bases import basis_of
from ..bases.patch import SteppedPlan
from ..bases.plan import Placement, Plan
from ..bases.series import Frame
from ..dual.expansion import Expansion
from ..dual.problem import Problem
from ..dual.solve import solve, solve_unjudged
from ..model.region import Vector
from ..model.sde import SDE
from ..quantities.moments import Moments, pose_moments
from .gaps import Gaps
from .laws import Innovation, Law, Shared
from .pins import Pins, pinned
from .transitions import Transitions

LEAST_RADIUS = 0.1  # of a region around the data, in moves of a path, for starts that all coincide
_NEARBY = 3  # widths of a patch, within which its paths mostly stay


def closes(plan: object) -> bool:
    """Whether the plan's lattice holds the whole dual process, so that the moments are exact everywhere."""
    return isinstance(plan, Plan) and plan.closes


def ellipsoid(points: Float[AnyArray, "dim n"], least: Vector) -> tuple[Vector, Vector]:
    """The centre and half-axes, none shorter than `least`, of an ellipsoid that holds the `points`."""
    xp, low, high = namespace(points), points.min(1), points.max(1)
    center = (low + high) / 2
    half = xp.maximum((high - low) / 2, least)
    reach = xp.sqrt((((points - center[:, None]) / half[:, None]) ** 2).sum(0).max())
    return center, half * xp.maximum(reach, 1)


class Dual(Law):
    """One solve for all gaps, of a model that doesn't read the time."""

    gaps: Gaps
    center: Vector
    radius: Vector
    pins: Pins = eqx.field(static=True)
    plan: Plan | None = eqx.field(static=True, default=None)
    placement: Placement | None = None  # It is kept apart from the plan, so that a new one compiles nothing.

    def problem(self, sde: SDE, rtol: float | None = None) -> Problem:
        """The moments on the data's region. They are judged at the data, so by default they have no tolerance."""
        center, radius = self.center, self.radius
        if self.plan and self.placement is not None and (core := basis_of(self.plan).core(self.placement)):
            # Errors are also sampled toward the region's rim, which one outlier would push beyond the expansion.
            center, radius = core.origin, core.scale
        model = pinned(sde, self.pins)
        return Problem.of(
            Moments, model, pose_moments(model, self.gaps.nodes, 0.0, center, radius), rtol=rtol, atol=None, local=True
        )

    def following(self, plan: Plan, placement: Placement | None = None) -> Dual:
        """The same law with this plan, at its own placement unless another is given."""
        if placement is None and plan.placement is not None:
            placement = basis_of(plan).thawed(plan.placement)
        return dataclasses.replace(self, plan=plan.placed(None), placement=placement)

    def ranked(self, data: Transitions) -> tuple[Transitions, slice | Int[Array, " size"]]:
        """The transitions in the order in which they are read fastest, and the index that undoes that."""
        return data, slice(None)

    def at_nodes(self, flag: Flag) -> Dual:
        """If `flag`, the law that reads each transition at its nearest node: interpolation is no fault of a plan."""
        return dataclasses.replace(self, gaps=dataclasses.replace(self.gaps, distinct=self.gaps.distinct | flag))

    def unchecked(self) -> Dual:
        """The same law, for when `error` will not be asked for."""
        return dataclasses.replace(self, plan=self.plan and dataclasses.replace(self.plan, checked=False))

    def solve(self, sde: SDE) -> Shared:
        assert self.plan is not None
        problem, plan = self.problem(sde), self.plan.placed(self.placement)
        return shared(solve(problem, plan).result if plan.checked else solve_unjudged(problem, plan))

    def innovation(self, sde: SDE, solved: Shared, data: Transitions) -> Innovation:
        mean, covariance = self._read(solved, data, Expansion.evaluate)
        weights = self.gaps.weights(data.gap)[0]
        return data.end - data.start - _mix(weights, mean - data.start[None]), _mix(weights, covariance)

    def error(self, sde: SDE, solved: Shared, data: Transitions) -> tuple[Array, Innovation]:
        """The covariance, and estimates of the numerical error of `innovation`."""
        (mean, covariance), errors = self._read(solved, data, _with_error)
        weights, tail = self.gaps.weights(data.gap)

        def total(error: Array, value: Array) -> Array:
            return _mix(jnp.abs(weights), error) + sum(jnp.abs(_mix(term, value)) for term in tail)

        errors = total(errors[0], mean - data.start[None]), total(errors[1], covariance)
        if isinstance(self.plan, SteppedPlan) and self.plan.projected:
            errors = jax.tree.map(jnp.add, errors, self._unseen(sde, self.plan, data))
        return _mix(weights, covariance), errors

    def _unseen(self, sde: SDE, plan: SteppedPlan, data: Transitions) -> Innovation:
        """The effect of features of the model that lie between the quadrature's nodes, as the starts reveal them.

        Paths also cross a feature without starting in it, so each takes a share of what the starts nearby show.
        """
        dim, domain = sde.dim, np.asarray(sde.domain, data.start.dtype)
        frame = cast(Frame, self.placement)
        rates = lambda x: jnp.append(sde.ito_drift_at(data.time[0], x), sde.covariance_at(data.time[0], x))
        own = plan.between_nodes(rates, frame, domain, data.start.T).T
        near = jnp.all(jnp.abs(data.start.T - frame.origin[None]) < _NEARBY * frame.scale[None], 1)
        shared = jnp.where(near[None], own, 0).sum(1, keepdims=True) / jnp.maximum(near.sum(), 1).astype(own.dtype)
        errors = (own + shared) * data.gap[None]
        return errors[:dim], errors[dim:].reshape(dim, dim, -1)

    def _read(self, solved: Shared, data: Transitions, read: Callable[..., PyTree]) -> PyTree:
        """`read(moments, x)` for each node and transition: shapes `(nodes, dim, n)` and `(nodes, dim, dim, n)`."""
        found = eqx.tree_at(lambda m: m.series.coefficients, solved.rest, solved.varying)
        return jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1), read(found, data.start.T))


def shared(found: Expansion) -> Shared:
    """Of solved moments, only the coefficients need derivatives in the parameters."""
    return Shared(found.series.coefficients, found)


def _with_error(found: Expansion, x: Array) -> tuple[Innovation, Innovation]:
    """The moments, and their errors."""
    return found.evaluate(x), jax.tree.map(lambda error: jnp.where(found.ok, error, jnp.inf), found.error(x))


def _mix(weights: Array, values: Array) -> Array:
    """Σₖ weights[k, n] · values[k, …, n]."""
    weights = jnp.expand_dims(weights, range(1, values.ndim - 1))
    return jnp.sum(jnp.where(weights == 0, 0, weights * values), 0)  # A node of no weight may have failed.
