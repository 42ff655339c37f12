"""The dual propagator on a grid: how the masses at the nodes move from one row's time to the next.

The backward generator L† acts on a function's values at the nodes. A law is the masses that average those values, so it
moves by the transpose.
"""

import abc
import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .. import linalg
from ..arrays import Scalar, matmul
from ..data.record import Row
from ..model.sde import SDE
from ..propagators.fixed_steps import doubled, exponential_less_identity, runge_kutta
from .axes import Axis, Operators

Masses = Float[Array, " nodes"]  # of the whole grid, flattened
Axes = tuple[Axis, ...]

_TIME_ROUNDINGS = 64  # within which a gap counts as a whole number of units


def mesh(along_each: list[Array]) -> Float[Array, "nodes dim"]:
    """Every combination of one value from each axis."""
    return jnp.stack(jnp.meshgrid(*along_each, indexing="ij"), -1).reshape(-1, len(along_each))


def nodes_of(axes: Axes) -> Float[Array, "nodes dim"]:
    return mesh([axis.position(axis.places) for axis in axes])


def along(matrix: Array, axis: int, masses: Float[Array, "*sizes"]) -> Array:
    """The matrix applied to one axis of a grid in 1 or 2 dimensions."""
    return matmul(matrix, masses) if axis == 0 else matmul(masses, matrix.T)


class _Term(NamedTuple):
    """A coefficient at each node times a matrix on some of the axes."""

    coefficient: Masses
    matrices: dict[int, Array]


def _terms(sde: SDE, t: Scalar, axes: Axes, operators: list[Operators]) -> list[_Term]:
    """L†, with the drift and the covariance of the place, by Itô's formula."""
    drift, covariance = jax.vmap(lambda x: (sde.ito_drift_at(t, x), sde.covariance_at(t, x)))(nodes_of(axes))
    both = [jax.jvp(axis.spacing, (axis.places,), (jnp.ones_like(axis.places),)) for axis in axes]
    spacing, bending = (mesh(list(part)) for part in zip(*both, strict=True))
    terms = []
    for i, own in enumerate(operators):
        variance = covariance[:, i, i] / spacing[:, i] ** 2
        speed = (drift[:, i] - variance * bending[:, i] / 2) / spacing[:, i]
        # Ripples would travel against the flow, and grow where there is no noise to damp them.
        terms += [_Term(speed, {i: own.slope}), _Term(variance / 2, {i: own.bend}), _Term(-abs(speed), {i: own.ripple})]
    if len(axes) == 2:
        terms.append(_Term(covariance[:, 0, 1] / spacing.prod(1), {i: own.slope for i, own in enumerate(operators)}))
    return terms


def forward_matrix(sde: SDE, axes: Axes) -> Float[Array, "nodes nodes"]:
    """The transpose of L†, for a model that doesn't read the time."""
    operators = [axis.operators() for axis in axes]
    eyes = [jnp.eye(axis.size, dtype=own.slope.dtype) for axis, own in zip(axes, operators, strict=True)]
    whole = lambda term: functools.reduce(jnp.kron, [term.matrices.get(i, eye).T for i, eye in enumerate(eyes)])
    terms = _terms(sde, jnp.zeros((), eyes[0].dtype), axes, operators)
    return functools.reduce(jnp.add, [whole(term) * term.coefficient[None] for term in terms])


def stationary_masses(forward: Float[Array, "nodes nodes"]) -> Masses:
    """The masses that stay as they are, and sum to 1."""
    source = jnp.full(len(forward), jax.lax.stop_gradient(jnp.abs(jnp.diag(forward)).mean()) / len(forward))
    return linalg.solve(source[:, None] - forward, source)


class Transport[Leg](eqx.Module):
    @abc.abstractmethod
    def leg(self, row: Row) -> Leg:
        """What is needed of the gap before this row."""

    @abc.abstractmethod
    def moved(self, masses: Masses, leg: Leg) -> Masses: ...


class Powers(Transport[Array]):
    """For a model that doesn't read the time. A gap is a whole number of units, taken one binary digit at a time.

    Attributes:
        first, later: the propagators over 1 unit and over 2, 4, … units, less the identity.
        is_contrary: whether a gap that is no whole number is rounded the wrong way, as it is in a check.
    """

    first: Float[Array, "nodes nodes"]
    later: Float[Array, "digits-1 nodes nodes"]
    unit: Scalar
    is_contrary: bool = eqx.field(static=True)

    @staticmethod
    def of(forward: Array, unit: Scalar, digits: int, largest_norm: float, is_contrary: bool) -> Powers:
        first = exponential_less_identity(forward * unit, largest_norm)
        later = jax.lax.scan(lambda change, _: (doubled(change),) * 2, first, length=digits - 1)[1]
        return Powers(first, later, unit, is_contrary)

    def leg(self, row: Row) -> Float[Array, " digits"]:
        """They are NaN for a gap that has too many."""
        units, digits = row.gap / self.unit, 1 + len(self.later)
        count = jnp.round(units)
        if self.is_contrary:
            slack = _TIME_ROUNDINGS * jnp.finfo(units.dtype).eps * (units + jnp.abs(row.time) / self.unit)
            count += jnp.where(jnp.abs(units - count) > jnp.minimum(slack, 1e-2), jnp.sign(units - count), 0)
        return jnp.where(count < 2**digits, jnp.floor(count * 0.5 ** np.arange(digits, dtype=count.dtype)) % 2, jnp.nan)

    def moved(self, masses: Masses, leg: Float[Array, " digits"]) -> Masses:
        one_digit = lambda masses, inputs: (masses + inputs[0] * matmul(inputs[1], masses), None)
        masses = one_digit(masses, (leg[0], self.first))[0]
        return jax.lax.scan(one_digit, masses, (leg[1:], self.later))[0] if len(self.later) else masses


class Stepped(Transport[Row]):
    """For a model that reads the time: so many steps in each gap."""

    sde: SDE
    axes: Axes
    operators: list[Operators]
    steps: int = eqx.field(static=True)

    def leg(self, row: Row) -> Row:
        return row

    def moved(self, masses: Masses, leg: Row) -> Masses:
        def applied(term: _Term, masses: Masses) -> Masses:
            weighted = (term.coefficient * masses).reshape([axis.size for axis in self.axes])
            for axis, matrix in term.matrices.items():
                weighted = along(matrix.T, axis, weighted)
            return weighted.ravel()

        def rate(t: Array, masses: Masses) -> Masses:
            terms = _terms(self.sde, t, self.axes, self.operators)
            return functools.reduce(jnp.add, [applied(term, masses) for term in terms])

        return runge_kutta(rate, leg.time - leg.gap, leg.gap, self.steps, masses)
