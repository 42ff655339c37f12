"""The exact conditional moments of all transitions, from the dual process."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..dual import Moments, Plan, SteppedPlan, misread, moments
from ..errors import is_traced
from ..sde import SDE
from .gaps import Gaps
from .laws import Innovation, Law
from .pins import Pins, pinned
from .transitions import Transitions


def closes(plan: Any) -> bool:
    """Whether the plan's lattice holds the whole dual process, so that the moments are exact everywhere."""
    return isinstance(plan, Plan) and plan.closes


def ellipsoid(points: Any, least: Any) -> tuple[Any, Any]:
    """The centre and half-axes, none shorter than `least`, of an ellipsoid that holds `points` of shape `(dim, n)`."""
    xp, low, high = jnp if is_traced(points) else np, points.min(1), points.max(1)
    center = (low + high) / 2
    half = xp.maximum((high - low) / 2, least)
    reach = xp.sqrt((((points - center[:, None]) / half[:, None]) ** 2).sum(0).max())
    return center, half * xp.maximum(reach, 1)


class Dual(Law):
    """One solve for all gaps. Without `gaps`, each transition has a solve of its own, from its own starting time."""

    gaps: Gaps | None
    center: Any
    radius: Any
    pins: Pins = eqx.field(static=True)
    plan: Plan | None = eqx.field(static=True, default=None)  # its placement is kept apart, so as not to recompile
    placement: Any = None

    def moments(self, sde: SDE, t: Any, t0: Any = 0.0, rtol: float | None = None, **wishes: Any) -> Moments:
        """The moments on the data's region, by the plan if there is one and by a search if not."""
        plan = self.plan and dataclasses.replace(self.plan, placement=self.placement)
        region = dict(center=self.center, radius=self.radius)
        if plan and plan.basis == "hermite" and self.placement is not None:
            # Errors are also sampled toward the region's rim, which one outlier would push beyond the expansion.
            region = dict(center=self.placement[0], radius=self.placement[1])
        return moments(pinned(sde, self.pins), t, t0=t0, rtol=rtol, plan=plan, local=True, **region, **wishes)

    def times(self, data: Transitions) -> tuple[Any, Any]:
        """The end times and the starting time to plan for."""
        if self.gaps is not None:
            return self.gaps.nodes, 0.0
        longest = data.gap.argmax()
        return (data.time[longest] + data.gap[longest])[None], data.time[longest]

    def following(self, plan: Plan, placement: Any = None) -> "Dual":
        """The same law with this plan."""
        if placement is None and plan.placement is not None:
            placement = np.asarray(plan.placement, self.center.dtype)
        return dataclasses.replace(self, plan=dataclasses.replace(plan, placement=None), placement=placement)

    def ranked(self, data: Transitions) -> tuple[Transitions, Any]:
        """The transitions in the order in which they are read fastest, and the index that undoes that."""
        return data, slice(None)

    def at_nodes(self, flag: Any) -> "Dual":
        """If `flag`, the law that reads each transition at its nearest node: interpolation is no fault of a plan."""
        return dataclasses.replace(
            self, gaps=self.gaps and dataclasses.replace(self.gaps, distinct=self.gaps.distinct | flag)
        )

    def unchecked(self) -> "Dual":
        """The same law, for when `error` will not be asked for."""
        return dataclasses.replace(self, plan=self.plan and dataclasses.replace(self.plan, checked=False))

    def solve(self, sde: SDE) -> tuple[Any, Any]:
        if self.gaps is None:
            return None, None
        found = self.moments(sde, self.gaps.nodes)
        return found.series.coefficients, found

    def innovation(self, sde: SDE, solved: Any, data: Transitions) -> Innovation:
        mean, covariance = self._read(sde, solved, data, Moments.evaluate)
        weights = jnp.ones((1, 1), mean.dtype) if self.gaps is None else self.gaps.weights(data.gap)[0]
        return data.end - data.start - _mix(weights, mean - data.start[None]), _mix(weights, covariance)

    def error(self, sde: SDE, solved: Any, data: Transitions) -> tuple[Array, Innovation]:
        """The covariance, and estimates of the numerical error of `innovation`."""
        (mean, covariance), errors = self._read(sde, solved, data, _with_error)
        weights, tail = (jnp.ones((1, 1), mean.dtype), ()) if self.gaps is None else self.gaps.weights(data.gap)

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
        rates = lambda x: jnp.append(sde.ito_drift_at(data.time[0], x), sde.covariance_at(data.time[0], x))
        own = misread(rates, plan, self.placement, domain, data.start.T).T
        near = jnp.all(jnp.abs(data.start.T - self.placement[:1]) < 3 * self.placement[1:], 1)
        shared = jnp.where(near[None], own, 0).sum(1, keepdims=True) / jnp.maximum(near.sum(), 1).astype(own.dtype)
        errors = (own + shared) * data.gap[None]
        return errors[:dim], errors[dim:].reshape(dim, dim, -1)

    def block(self, dim: int, free: int) -> int:
        block = super().block(dim, free)
        if self.gaps is not None or self.plan is None:
            return block
        return min(block, 64, 1 << max(0, 18 - 2 * self.plan.lattice.size.bit_length()))

    def _read(self, sde: SDE, solved: Any, data: Transitions, read: Any) -> Any:
        """`read(moments, x)` for each node and transition: shapes `(nodes, dim, n)` and `(nodes, dim, dim, n)`."""
        if self.gaps is None:
            own = lambda t0, gap, x: read(self.moments(sde, (t0 + gap)[None], t0), x)
            return jax.vmap(own, -1, -1)(data.time, data.gap, data.start)
        found = eqx.tree_at(lambda m: m.series.coefficients, solved[1], solved[0])
        return jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1), read(found, data.start.T))


def _with_error(found: Moments, x: Array) -> Any:
    return found.evaluate(x), jax.tree.map(lambda error: jnp.where(found.ok, error, jnp.inf), found.error(x))


def _mix(weights: Array, values: Array) -> Array:
    """Σₖ weights[k, n] · values[k, …, n]."""
    weights = jnp.expand_dims(weights, range(1, values.ndim - 1))
    return jnp.sum(jnp.where(weights == 0, 0, weights * values), 0)  # A node of no weight may have failed.
