"""Functions as sums over a lattice, equation (11) of Sugishita and Ohkubo, in any of the three bases."""

import functools
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .host import matmul, namespace
from .lattice import Lattice

BASES = ("monomial", "hermite", "legendre")


class Frame(NamedTuple):
    """Where a basis sits on each axis.

    Monomial and Hermite polynomials are functions of z = (x − origin) / scale. Legendre polynomials are functions of
    asinh z, mapped to [−1, 1] between the walls: linear within `scale` of the origin, and logarithmic far from it.
    """

    origin: Any
    scale: Any
    lower: Any
    upper: Any

    def span(self) -> tuple[Array, Array]:
        """The midpoint and half-width of asinh z between the walls."""
        low, high = (namespace(self).arcsinh((wall - self.origin) / self.scale) for wall in (self.lower, self.upper))
        return (high + low) / 2, (high - low) / 2

    def position(self, coordinates: Array | np.ndarray) -> Array:
        """The inverse of the Legendre `coordinate`, for an array of shape `(dim, points)`."""
        (middle, half), xp = self.span(), namespace(self, coordinates)
        return self.origin[:, None] + self.scale[:, None] * xp.sinh(middle[:, None] + half[:, None] * coordinates)

    def coordinate(self, basis: str, x: Array) -> Array:
        """For `x` of shape `(dim, points)`. Like the frame, it may have leading axes."""
        own = Frame(*(part[..., None] for part in self))
        z = (x - own.origin) / own.scale
        if basis != "legendre":
            return z
        middle, half = own.span()
        return (namespace(z).arcsinh(z) - middle) / half


def recurrence(basis: str, order: int) -> tuple[np.ndarray, np.ndarray]:
    """a and b of pₙ₊₁ = aₙ z pₙ − bₙ pₙ₋₁, with p₀ = 1. Hermite and Legendre are orthonormal for a probability."""
    n = np.arange(order + 1.0)
    if basis == "monomial":
        return np.ones(order), np.zeros(order)
    coupling = np.sqrt(n) if basis == "hermite" else n / np.sqrt(np.abs(4 * n**2 - 1))
    return 1 / coupling[1:], coupling[:-1] / coupling[1:]


def polynomials(basis: str, order: int, z: Any) -> Any:
    """p₀(z), …, p_order(z) on a new axis before the last."""

    def step(pair: tuple[Array, Array], factors: Any) -> tuple[tuple[Array, Array], Array]:
        return (pair[1], factors[0] * z * pair[1] - factors[1] * pair[0]), pair[1]

    xp, factors = namespace(z), np.column_stack(recurrence(basis, order + 1)).astype(z.dtype)
    pair, rows = (xp.zeros_like(z), xp.ones_like(z)), []
    if xp is jnp and order > 6:
        return jnp.moveaxis(jax.lax.scan(step, pair, factors)[1], 0, -2)
    for factor in factors:
        pair, row = step(pair, factor)
        rows.append(row)
    return xp.stack(rows, -2)


class Series(eqx.Module):
    """`coefficients` of shape `(outputs, states)` on a lattice, in a frame. Both may have leading axes."""

    coefficients: Array
    frame: Frame
    basis: str = eqx.field(static=True)
    lattice: Lattice = eqx.field(static=True)

    def __call__(self, x: Array, absolute: bool = False) -> Array:
        """Values `(points, outputs)` at `x` of shape `(points, dim)`, or the sums of the terms' `absolute` values."""
        lattice, coefficients, size = self.lattice, self.coefficients, self.lattice.order + 1
        table = polynomials(self.basis, lattice.order, self.frame.coordinate(self.basis, x.T))
        if absolute:
            table, coefficients = abs(table), abs(coefficients)
        if lattice.truncation != "axis":
            factors = (table[..., axes, powers, :] for powers, axes in zip(*_factors(lattice), strict=True))
            return matmul(coefficients, math.prod(factors)).swapaxes(-1, -2)
        lead = coefficients.shape[:-2]
        values = matmul(coefficients.reshape(*lead, -1, size), table[..., -1, :, :])
        for axis in reversed(range(lattice.dim - 1)):
            values = (values.reshape(*lead, -1, size, len(x)) * table[..., axis, None, :, :]).sum(-2)
        return values.swapaxes(-1, -2)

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
