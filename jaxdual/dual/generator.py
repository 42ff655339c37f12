"""The backward operator L†, equation (9) of Sugishita and Ohkubo, on a monomial or Hermite lattice."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .host import namespace
from .lattice import MAX_STATES, Lattice, Stencil, fingerprints, jumps
from .polynomial import multiply

MAX_ENTRIES = 40 * MAX_STATES
MAX_DENSE = 10_000
_MAX_BANDS = 96


class Band(NamedTuple):
    """The entries that one jump of one term contributes, up to the term's coefficient."""

    term: int
    rows: np.ndarray
    columns: np.ndarray
    rates: np.ndarray


@functools.lru_cache(64)
def bands(stencil: Stencil, lattice: Lattice, hermite: bool, columns: int | None = None) -> list[Band]:
    """The matrix of each term on the first `columns` states. A jump off the lattice is dropped."""
    marks = fingerprints(lattice.indices)
    order = np.argsort(marks)
    sorted_marks, found, entries = marks[order], [], 0
    for number, term in enumerate(stencil):
        for jump, sources, rates in jumps(term, lattice.indices[:columns], lattice.order, hermite):
            wanted = marks[sources] + fingerprints(jump)
            targets = order[np.minimum(np.searchsorted(sorted_marks, wanted), len(marks) - 1)]
            if (inside := marks[targets] == wanted).any():
                found.append(Band(number, targets[inside], sources[inside], rates[inside]))
                entries += inside.sum()
        if entries > MAX_ENTRIES:
            raise ValueError(f"The generator is too large for memory: over {MAX_ENTRIES:,} entries. Lower `order`.")
    return found


def entries(found: list[Band], coefficients: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, Any]:
    """Terms, rows, columns and values of all entries, sorted by row."""
    none = Band(0, *[np.zeros(0, np.int32)] * 3)
    terms = np.repeat([band.term for band in found], [len(band.rows) for band in found]).astype(np.int32)
    rows, columns, rates = (np.concatenate(part) for part in list(zip(none, *found, strict=True))[1:])
    order = np.argsort(rows, kind="stable")
    terms, rows, columns = terms[order], rows[order].astype(np.int32), columns[order].astype(np.int32)
    return terms, rows, columns, coefficients[terms] * rates[order].astype(coefficients.dtype)


def rescale(stencil: Stencil, coefficients: Any, scale: Any) -> Any:
    """The terms' coefficients in z = (x − origin) / scale: x^α ∂^β gains the factor scale^(α − β)."""
    width = max([len(powers) + len(derivatives) for powers, derivatives in stencil] + [1])
    table = np.zeros((len(stencil), width, 2), int)
    for row, (powers, derivatives) in zip(table, stencil, strict=True):
        pairs = [*powers, *((axis, -count) for axis, count in derivatives)]
        row[: len(pairs)] = np.reshape(pairs, (-1, 2))
    return coefficients * (scale[table[..., 0]] ** table[..., 1].astype(scale.dtype)).prod(-1)


def in_hermite_basis(stencil: Stencil, coefficients: Any, width: Any) -> tuple[Stencil, Any]:
    """The terms with x + w²∂ in place of x, which act on monomials as the originals do on monic Hermite polynomials.

    With the derivatives moved to the right, (x + w²∂)ᵃ = Σ a! / (i! j! k! 2ᵏ) w^(2j + 2k) xⁱ ∂ʲ over i + j + 2k = a.
    """
    terms, values = [], []
    for number, (powers, derivatives) in enumerate(stencil):
        splits = [
            [(axis, a - j - 2 * k, j, k) for k in range(a // 2 + 1) for j in range(a - 2 * k + 1)] for axis, a in powers
        ]
        for split in itertools.product(*splits):
            weight = math.prod(
                math.factorial(i + j + 2 * k)
                / math.prod(map(math.factorial, (i, j, k)))
                / 2**k
                * width[axis] ** (2 * (j + k))
                for axis, i, j, k in split
            )
            raised, lowered = (tuple((part[0], part[n]) for part in split) for n in (1, 2))
            terms.append((multiply(raised, ()), multiply(lowered, derivatives)))
            values.append(weight * coefficients[number])
    return tuple(terms), namespace(values).asarray(values, coefficients.dtype)


class Generator(eqx.Module):
    """The sparse matrix G of the dual equation dP/dt = G P, equations (13), (23) and (29).

    `G @ v` multiplies a vector or the columns of a matrix, `G.dense()` is the whole matrix, and `G.indices` holds the
    multi-index of each row and column.
    """

    coefficients: Array
    stencil: Stencil = eqx.field(static=True)
    lattice: Lattice = eqx.field(static=True)
    hermite: bool = eqx.field(static=True)

    @property
    def indices(self) -> np.ndarray:
        return self.lattice.indices.astype(int)

    @property
    def shape(self) -> tuple[int, int]:
        return self.lattice.size, self.lattice.size

    def __matmul__(self, v: Any) -> Array:
        v = jnp.asarray(v, self.coefficients.dtype)
        if v.ndim not in (1, 2) or len(v) != self.lattice.size:
            raise ValueError(f"The generator multiplies shape ({self.lattice.size},) or that by k, got {v.shape}.")
        return self.apply(v.T).T

    @jax.jit
    def apply(self, v: Array) -> Array:
        """The product with each vector along the last axis."""
        found, size = bands(self.stencil, self.lattice, self.hermite), self.lattice.size
        if self.lattice.truncation != "axis" or len(found) > _MAX_BANDS:
            _, rows, columns, values = entries(found, self.coefficients)
            return jnp.zeros_like(v).at[..., rows].add(values * v[..., columns], indices_are_sorted=True)
        # On a full grid each jump is a constant offset, and shifted slices are several times faster than gathers.
        diagonals: dict[int, Any] = {}
        for band in found:
            offset = int(band.columns[0] - band.rows[0])
            rates = np.bincount(band.rows, band.rates, size).astype(v.dtype)
            diagonals[offset] = diagonals.get(offset, 0) + self.coefficients[band.term] * rates
        margin = max(map(abs, diagonals), default=0)
        padded = jnp.pad(v, [(0, 0)] * (v.ndim - 1) + [(margin, margin)])
        shifted = (jnp.broadcast_to(d, v.shape) * padded[..., margin + k :][..., :size] for k, d in diagonals.items())
        return sum(shifted, jnp.zeros_like(v))

    @jax.jit
    def dense(self) -> Array:
        if self.lattice.size > MAX_DENSE:
            raise ValueError(f"A dense matrix of {self.lattice.size:,} states is too large (limit {MAX_DENSE:,}).")
        _, rows, columns, values = entries(bands(self.stencil, self.lattice, self.hermite), self.coefficients)
        return jnp.zeros(self.shape, values.dtype).at[rows, columns].add(values)

    def __repr__(self) -> str:
        basis, lattice = "hermite" if self.hermite else "monomial", self.lattice
        return f"Generator({basis}, order {lattice.order} ({lattice.truncation}), {lattice.size} states)"
