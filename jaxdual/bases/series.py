"""Functions as sums over a lattice, equation (11) of Sugishita and Ohkubo, in any basis."""

import functools
import operator
from typing import TYPE_CHECKING, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from .. import loops
from ..analysis.lattice import Lattice
from ..arrays import AnyArray, beside, matmul, namespace
from ..model.box import Box
from ..model.region import Points
from ..pytrees import Struct

if TYPE_CHECKING:
    from .basis import Basis

_MOST_UNROLLED = 6  # orders. Above this a loop compiles sooner than its steps written out.
_NEWTON_STEPS = 4  # Three bring a Gauss node to rounding, and the last gives its weight.


class Frame(NamedTuple):
    """Where polynomials without walls sit: they are functions of z = (x − origin) / scale."""

    origin: Float[AnyArray, "*frames dim"]
    scale: Float[AnyArray, "*frames dim"]

    def coordinate(self, x: Float[AnyArray, "dim points"]) -> Float[AnyArray, "*frames dim points"]:
        """z at these states."""
        x = beside(self.origin[..., None], x)
        return (x - self.origin[..., None]) / self.scale[..., None]

    def covers(self, x: Float[AnyArray, "points dim"]) -> Bool[AnyArray, " points"]:
        """Whether each point has a coordinate, which all do."""
        return np.ones(len(x), bool)


def orthonormal_recurrence(coupling: Float[np.ndarray, " order+1"]) -> tuple[np.ndarray, np.ndarray]:
    """`Basis.recurrence` for polynomials with z pₙ = cₙ₊₁ pₙ₊₁ + cₙ pₙ₋₁, from the couplings c."""
    return 1 / coupling[1:], coupling[:-1] / coupling[1:]


def legendre_recurrence(order: int) -> tuple[np.ndarray, np.ndarray]:
    """`Basis.recurrence` for the polynomials that are orthonormal for the uniform law between −1 and 1."""
    n = np.arange(order + 1.0)
    return orthonormal_recurrence(n / np.sqrt(np.abs(4 * n**2 - 1)))


@functools.cache
def gauss_legendre(count: int) -> tuple[np.ndarray, np.ndarray]:
    """So many nodes between −1 and 1, and their weights. NumPy's or SciPy's would add 0.2 s to a first call."""
    x = -np.cos(np.pi * (np.arange(count) + 0.75) / (count + 0.5)) * (1 - (count - 1) / (8 * count**3))  # Tricomi's
    for _ in range(_NEWTON_STEPS):
        previous, current = np.ones(count), x
        for n in range(2, count + 1):
            previous, current = current, (2 - 1 / n) * x * current - (1 - 1 / n) * previous
        slope = count * (previous - x * current) / (1 - x**2)
        x = x - current / slope
    weights = 1 / ((1 - x**2) * slope**2)
    return (x - x[::-1]) / 2, (weights + weights[::-1]) / weights.sum()


def polynomials(basis: "Basis", order: int, z: Float[AnyArray, "... points"]) -> Float[Array, "... order+1 points"]:
    """p₀(z), …, p_order(z), by their recurrence."""

    def step(pair: tuple[Array, Array], factors: AnyArray) -> tuple[tuple[Array, Array], Array]:
        previous, current = pair
        return (current, factors[0] * z * current - factors[1] * previous), current

    xp, factors = namespace(z), np.column_stack(basis.recurrence(order + 1)).astype(z.dtype)
    pair, rows = (xp.zeros_like(z), xp.ones_like(z)), []
    if xp is jnp and order > _MOST_UNROLLED:
        return jnp.moveaxis(loops.scan(step, pair, factors)[1], 0, -2)
    for factor in factors:
        pair, row = step(pair, factor)
        rows.append(row)
    return xp.stack(rows, -2)


class Series(Struct):
    """Coefficients on a lattice, and the frame or the box that gives each axis its coordinate."""

    coefficients: Float[Array, "*series outputs states"]
    frame: Frame | Box
    basis: "Basis" = eqx.field(static=True)
    lattice: Lattice = eqx.field(static=True)

    def __call__(self, x: Points, absolute: bool = False) -> Float[Array, "*series points outputs"]:
        """The values at `x`, or the sums of the terms' `absolute` values."""
        lattice, coefficients, size = self.lattice, self.coefficients, self.lattice.order + 1
        table = polynomials(self.basis, lattice.order, self.frame.coordinate(x.T))
        if absolute:
            table, coefficients = abs(table), abs(coefficients)
        if lattice.truncation != "axis":
            factors = (table[..., axes, powers, :] for powers, axes in zip(*_factors(lattice), strict=True))
            return matmul(coefficients, functools.reduce(operator.mul, factors)).swapaxes(-1, -2)
        # On a full grid the sum is taken over one axis at a time, which is far cheaper.
        lead = coefficients.shape[:-2]
        values = matmul(coefficients.reshape(*lead, -1, size), table[..., -1, :, :])
        for axis in reversed(range(lattice.dim - 1)):
            values = (values.reshape(*lead, -1, size, len(x)) * table[..., axis, None, :, :]).sum(-2)
        return values.swapaxes(-1, -2)

    def admits(self, x: Points) -> Bool[AnyArray, " points"]:
        """Whether each point is a state at all."""
        return np.ones(len(x), bool)

    @property
    def cost(self) -> int:
        """About how many numbers the evaluation of one point holds."""
        lattice, outputs = self.lattice, self.coefficients.shape[-2]
        work = outputs * lattice.size // (lattice.order + 1) if lattice.truncation == "axis" else lattice.size
        return work + outputs + lattice.dim * (lattice.order + 1)


@functools.lru_cache(64)
def _factors(lattice: Lattice) -> tuple[np.ndarray, np.ndarray]:
    """Powers and axes of each state's non-constant factors, shape `(factors, states)`, padded with constants."""
    indices = lattice.indices
    axes = np.argsort(indices == 0, axis=1, kind="stable")[:, : max(1, np.count_nonzero(indices, axis=1).max())]
    return np.take_along_axis(indices, axes, 1).T.astype(np.int32), axes.T.astype(np.int32)
