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

from .. import linalg, loops
from ..arrays import Scalar, matmul
from ..data.record import Row
from ..model.sde import SDE
from ..propagators.fixed_steps import doubled, exponential_less_identity
from .axes import Axis, Operators

Masses = Float[Array, " nodes"]  # of the whole grid, flattened
Coefficients = Float[Array, "terms nodes"]
Axes = tuple[Axis, ...]

# For each dimension, the norm of the generator in the first step of the propagator, and the most squarings. In 1
# dimension they are cheap, and buy deep tails.
_SQUARING = {1: (0.125, 24), 2: (1.5, 12)}
_LOOSER = 1.7  # is a check's first step, so that it doesn't share that error
_TIME_ROUNDINGS = 64  # within which a gap counts as a whole number of units


def mesh(along_each: list[Array]) -> Float[Array, "nodes dim"]:
    """Every combination of one value from each axis."""
    return jnp.stack(jnp.meshgrid(*along_each, indexing="ij"), -1).reshape(-1, len(along_each))


def nodes_of(axes: Axes) -> Float[Array, "nodes dim"]:
    return mesh([axis.position(axis.places) for axis in axes])


def along(matrix: Array, axis: int, masses: Float[Array, "*sizes"], is_transposed: bool = False) -> Array:
    """The matrix applied to one axis of a grid in 1 or 2 dimensions."""
    if axis == masses.ndim - 1:
        return matmul(masses, matrix if is_transposed else matrix.T)
    return matmul(matrix.T if is_transposed else matrix, masses)


class Generator(NamedTuple):
    """L† as a sum of terms. Each is a coefficient at every node times a matrix on some of the axes."""

    axes: Axes
    matrices: list[dict[int, Array]]

    @staticmethod
    def on(axes: Axes) -> Generator:
        operators = [axis.operators() for axis in axes]
        across = [{i: own.slope for i, own in enumerate(operators)}] * (len(axes) - 1)
        return Generator(axes, [{i: matrix} for i, own in enumerate(operators) for matrix in own] + across)

    def coefficients(self, sde: SDE, t: Scalar) -> Coefficients:
        """They are the drift and the covariance of the place, by Itô's formula."""
        drift, covariance = jax.vmap(lambda x: (sde.ito_drift_at(t, x), sde.covariance_at(t, x)))(nodes_of(self.axes))
        both = [jax.jvp(axis.spacing, (axis.places,), (jnp.ones_like(axis.places),)) for axis in self.axes]
        spacing, bending = (mesh(list(part)) for part in zip(*both, strict=True))
        found: list[Array] = []
        for i in range(len(self.axes)):
            variance = covariance[:, i, i] / spacing[:, i] ** 2
            speed = (drift[:, i] - variance * bending[:, i] / 2) / spacing[:, i]
            # Ripples would travel against the flow, and grow where there is no noise to damp them.
            found += Operators(slope=speed, bend=variance / 2, ripple=-abs(speed))
        return jnp.stack(found + [covariance[:, 0, -1] / spacing.prod(1)] * (len(self.axes) - 1))

    def forward_matrix(self, coefficients: Coefficients) -> Float[Array, "nodes nodes"]:
        """The transpose of L†."""
        eyes = [jnp.eye(axis.size, dtype=coefficients.dtype) for axis in self.axes]
        whole = lambda own: functools.reduce(jnp.kron, [own.get(i, eye).T for i, eye in enumerate(eyes)])
        terms = [whole(own) * values[None] for own, values in zip(self.matrices, coefficients, strict=True)]
        return functools.reduce(jnp.add, terms)

    def forward(self, coefficients: Coefficients, masses: Masses) -> Masses:
        """Its product with the masses."""
        total = jnp.zeros([axis.size for axis in self.axes], masses.dtype)
        for own, values in zip(self.matrices, coefficients, strict=True):
            term = (values * masses).reshape(total.shape)
            for axis, matrix in own.items():
                term = along(matrix, axis, term, is_transposed=True)
            total += term
        return total.ravel()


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
    def of(forward: Array, unit: Scalar, digits: int, dim: int, is_check: bool) -> Powers:
        largest_norm, most_halvings = _SQUARING[dim]
        first = exponential_less_identity(forward * unit, largest_norm * (_LOOSER if is_check else 1), most_halvings)
        later = loops.scan(lambda change, _: (doubled(change),) * 2, first, length=digits - 1)[1]
        return Powers(first, later, unit, is_check)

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
        return loops.scan(one_digit, masses, (leg[1:], self.later))[0] if len(self.later) else masses


class _Stages(NamedTuple):
    digits: Float[Array, " digits"]
    step: Float[Array, ""]
    departures: Float[Array, "steps 3 terms nodes"]  # at the start, the middle and the end of each step


class Stepped(Transport[_Stages]):
    """For a model that reads the time: Lawson's Runge–Kutta method of order 4, with so many steps in each gap.

    The generator with the `usual` coefficients holds most of the stiffness, and `halves` takes it exactly over half a
    step. Only the departure from it is stepped.
    """

    sde: SDE
    generator: Generator
    usual: Coefficients
    halves: Powers
    steps: int = eqx.field(static=True)

    def leg(self, row: Row) -> _Stages:
        step = jnp.asarray(row.gap / self.steps)
        times = row.time - step * np.arange(2 * self.steps, -1, -1, dtype=step.dtype) / 2
        departures = jax.vmap(lambda t: self.generator.coefficients(self.sde, t) - self.usual)(times)
        return _Stages(
            self.halves.leg(row), step, jnp.stack([departures[:-1:2], departures[1::2], departures[2::2]], 1)
        )

    def moved(self, masses: Masses, leg: _Stages) -> Masses:
        h, rate, half = leg.step, self.generator.forward, lambda masses: self.halves.moved(masses, leg.digits)

        def step(masses: Masses, departures: Array) -> tuple[Masses, None]:
            start, middle, end = departures
            halfway, first = half(masses), half(rate(start, masses))
            second = rate(middle, halfway + h / 2 * first)
            third = rate(middle, halfway + h / 2 * second)
            fourth = rate(end, half(halfway + h * third))
            return half(halfway + h / 6 * (first + 2 * second + 2 * third)) + h / 6 * fourth, None

        return loops.scan(step, masses, leg.departures)[0]
