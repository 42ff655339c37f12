"""The generator L†, equation (9) of Sugishita and Ohkubo, as a sparse matrix on a lattice."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from ..analysis.lattice import MAX_STATES, Family, Indices, Lattice, Stencil, fingerprints, jumps
from ..analysis.reading import Terms
from ..arrays import AnyArray, beside
from ..model.region import Vector
from ..propagators.stepping import Vectors
from ..tracing.polynomials import pick
from .operator import Operator

MAX_ENTRIES = 40 * MAX_STATES
MAX_DENSE = 10_000  # states, whose matrix takes 800 MB
_MOST_SLICED = 96  # bands. More than these take too long to compile one by one.


class Bands(NamedTuple):
    """The entries of a generator, up to its terms' coefficients. A *band* is one jump of one term."""

    terms: Int[np.ndarray, " bands"]
    first_entries: Int[np.ndarray, " bands"]
    band: Int[np.ndarray, " entries"]  # The entries are sorted by row.
    rows: Int[np.ndarray, " entries"]
    columns: Int[np.ndarray, " entries"]
    rates: Float[np.ndarray, " entries"]

    def values(self, weights: Float[AnyArray, " bands"]) -> Float[Array, " entries"]:
        """The entries, when each band is multiplied by its weight."""
        return weights[self.band] * self.rates.astype(weights.dtype)


@functools.lru_cache(64)
def bands(stencil: Stencil, lattice: Lattice, family: Family, columns: int | None = None) -> Bands:
    """The matrix of each term on the first `columns` states. A jump off the lattice is dropped."""
    marks = fingerprints(lattice.indices)
    by_mark = np.argsort(marks)
    sorted_marks, count = marks[by_mark], 0
    terms: list[int] = []
    parts = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    for number, term in enumerate(stencil):
        for step, sources, rates in jumps(term, lattice.indices[:columns], lattice.order, family):
            wanted = marks[sources] + fingerprints(step)
            targets = by_mark[np.minimum(np.searchsorted(sorted_marks, wanted), len(marks) - 1)]
            if (inside := marks[targets] == wanted).any():
                parts.append((np.full(inside.sum(), len(terms)), targets[inside], sources[inside], rates[inside]))
                terms.append(number)
                count += inside.sum()
        if count > MAX_ENTRIES:
            raise ValueError(f"The generator is too large for memory: over {MAX_ENTRIES:,} entries. Lower `order`.")
    band, rows, sources, rates = map(np.concatenate, zip(*parts, strict=True))
    by_row = np.argsort(rows, kind="stable")
    band, rows, sources = (part[by_row].astype(np.int32) for part in (band, rows, sources))
    return Bands(np.array(terms, np.int32), np.unique(band, return_index=True)[1], band, rows, sources, rates[by_row])


def rescaled(terms: Terms, scale: Vector) -> Terms:
    """The terms in z = (x − origin) / scale, where x^α ∂^β gains the factor scale^(α − β)."""
    most = max([len(powers) + len(derivatives) for powers, derivatives in terms.stencil] + [1])
    axes, exponents = table = np.zeros((2, len(terms.stencil), most), int)
    for number, (powers, derivatives) in enumerate(terms.stencil):
        pairs = [*powers, *((axis, -count) for axis, count in derivatives)]
        table[:, number, : len(pairs)] = np.reshape(pairs, (-1, 2)).T
    return Terms(terms.stencil, terms.values * (scale[axes] ** exponents.astype(scale.dtype)).prod(-1))


class Generator(Operator):
    """The sparse matrix G of the dual equation dP/dt = G P, equations (13), (23) and (29).

    `G @ v` multiplies a vector or the columns of a matrix, `G.dense()` is the whole matrix, and `G.indices` holds the
    multi-index of each row and column.
    """

    weights: Float[AnyArray, " bands"]
    stencil: Stencil = eqx.field(static=True)
    lattice: Lattice = eqx.field(static=True)
    family: Family = eqx.field(static=True)

    @classmethod
    def of(cls, terms: Terms, lattice: Lattice, family: Family) -> "Generator":
        """These terms, acting on that family of polynomials along every axis."""
        return cls(pick(terms.values, bands(terms.stencil, lattice, family).terms), terms.stencil, lattice, family)

    @property
    def bands(self) -> Bands:
        return bands(self.stencil, self.lattice, self.family)

    @property
    def indices(self) -> Indices:
        return self.lattice.indices.astype(int)

    @property
    def shape(self) -> tuple[int, int]:
        return self.lattice.size, self.lattice.size

    def __matmul__(self, v: ArrayLike) -> Float[Array, " states *columns"]:
        v = jnp.asarray(v, self.weights.dtype)
        if v.ndim not in (1, 2) or len(v) != self.lattice.size:
            raise ValueError(f"The generator multiplies shape ({self.lattice.size},) or that by k, got {v.shape}.")
        return self.apply(v.T).T

    @jax.jit
    def apply(self, v: Vectors) -> Vectors:
        found, size = self.bands, self.lattice.size
        if self.lattice.truncation != "axis" or len(found.terms) > _MOST_SLICED:
            products = beside(v, found.values(self.weights)) * v[..., found.columns]
            return jnp.zeros_like(v).at[..., found.rows].add(products, indices_are_sorted=True)
        # On a full grid each jump is a constant offset, and shifted slices are several times faster than gathers.
        diagonals: dict[int, AnyArray] = {}
        for band, first in enumerate(found.first_entries):
            offset, own = int(found.columns[first] - found.rows[first]), found.band == band
            rates = np.bincount(found.rows[own], found.rates[own], size).astype(v.dtype)
            diagonals[offset] = diagonals.get(offset, 0) + self.weights[band] * rates
        margin = max(map(abs, diagonals), default=0)
        padded = jnp.pad(v, [(0, 0)] * (v.ndim - 1) + [(margin, margin)])
        shifted = (beside(v, diagonal) * padded[..., margin + k :][..., :size] for k, diagonal in diagonals.items())
        return sum(shifted, jnp.zeros_like(v))

    @jax.jit
    def dense(self) -> Float[Array, "states states"]:
        if self.lattice.size > MAX_DENSE:
            raise ValueError(f"A dense matrix of {self.lattice.size:,} states is too large (limit {MAX_DENSE:,}).")
        found = self.bands
        return jnp.zeros(self.shape, self.weights.dtype).at[found.rows, found.columns].add(found.values(self.weights))

    def __repr__(self) -> str:
        return f"Generator(order {self.lattice.order} ({self.lattice.truncation}), {self.lattice.size} states)"
