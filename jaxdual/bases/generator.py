"""The generator L†, equation (9) of Sugishita and Ohkubo, as a sparse matrix on a lattice."""

import functools
from typing import NamedTuple

import equinox as eqx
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
from ..tracing import inlining
from ..tracing.polynomials import pick
from .operator import Operator

MAX_ENTRIES = 40 * MAX_STATES
MAX_DENSE = 10_000  # states, whose matrix takes 800 MB
_MOST_SLICED = 96  # bands. More than these take too long to compile one by one.


class Band(NamedTuple):
    """The entries that one jump of one term contributes, up to the term's coefficient."""

    term: int
    rows: Int[np.ndarray, " entries"]
    columns: Int[np.ndarray, " entries"]
    rates: Float[np.ndarray, " entries"]


class Entries(NamedTuple):
    """The entries of several bands together, sorted by row."""

    band: Int[np.ndarray, " entries"]
    rows: Int[np.ndarray, " entries"]
    columns: Int[np.ndarray, " entries"]
    values: Float[AnyArray, " entries"]


@functools.lru_cache(64)
def bands(stencil: Stencil, lattice: Lattice, family: Family, columns: int | None = None) -> list[Band]:
    """The matrix of each term on the first `columns` states. A jump off the lattice is dropped."""
    marks = fingerprints(lattice.indices)
    by_mark = np.argsort(marks)
    sorted_marks, found, count = marks[by_mark], [], 0
    for number, term in enumerate(stencil):
        for step, sources, rates in jumps(term, lattice.indices[:columns], lattice.order, family):
            wanted = marks[sources] + fingerprints(step)
            targets = by_mark[np.minimum(np.searchsorted(sorted_marks, wanted), len(marks) - 1)]
            if (inside := marks[targets] == wanted).any():
                found.append(Band(number, targets[inside], sources[inside], rates[inside]))
                count += inside.sum()
        if count > MAX_ENTRIES:
            raise ValueError(f"The generator is too large for memory: over {MAX_ENTRIES:,} entries. Lower `order`.")
    return found


def terms_of(found: list[Band]) -> Int[np.ndarray, " bands"]:
    """The number of each band's term."""
    return np.array([band.term for band in found], np.int32)


def entries(found: list[Band], weights: Float[AnyArray, " bands"]) -> Entries:
    """The entries, with each band multiplied by its weight."""
    none = np.zeros(0, np.int32)
    band = np.repeat(np.arange(len(found), dtype=np.int32), [len(band.rows) for band in found])
    rows = np.concatenate([none, *(band.rows for band in found)], dtype=np.int32)
    columns = np.concatenate([none, *(band.columns for band in found)], dtype=np.int32)
    rates = np.concatenate([none, *(band.rates for band in found)], dtype=weights.dtype)
    by_row = np.argsort(rows, kind="stable")
    return Entries(band[by_row], rows[by_row], columns[by_row], weights[band[by_row]] * rates[by_row])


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
    def of(cls, terms: Terms, lattice: Lattice, family: Family) -> Generator:
        """These terms, acting on that family of polynomials along every axis."""
        return cls(pick(terms.values, terms_of(bands(terms.stencil, lattice, family))), terms.stencil, lattice, family)

    @property
    def bands(self) -> list[Band]:
        return bands(self.stencil, self.lattice, self.family)

    @property
    def indices(self) -> Indices:
        return self.lattice.indices.astype(int)

    @property
    def shape(self) -> tuple[int, int]:
        return self.lattice.size, self.lattice.size

    @property
    def decay(self) -> Float[AnyArray, ""]:
        """The fastest rate at which a state loses its own weight: the most negative entry of the diagonal."""
        own = [number for number, band in enumerate(self.bands) if band.rows[0] == band.columns[0]]
        rates = [np.bincount(self.bands[number].rows, self.bands[number].rates, self.shape[0]) for number in own]
        table = np.reshape(rates, (len(own), self.shape[0])).astype(self.weights.dtype)
        return -(self.weights[np.array(own, int)] @ table).min()

    def __matmul__(self, v: ArrayLike) -> Float[Array, " states *columns"]:
        v = jnp.asarray(v, self.weights.dtype)
        if v.ndim not in (1, 2) or len(v) != self.lattice.size:
            raise ValueError(f"The generator multiplies shape ({self.lattice.size},) or that by k, got {v.shape}.")
        return self.apply(v.T).T

    @inlining.jit
    def apply(self, v: Vectors) -> Vectors:
        found, size = self.bands, self.lattice.size
        if self.lattice.truncation != "axis" or len(found) > _MOST_SLICED:
            _, rows, columns, values = entries(found, self.weights)
            return jnp.zeros_like(v).at[..., rows].add(beside(v, values) * v[..., columns], indices_are_sorted=True)
        # On a full grid each jump is a constant offset, and shifted slices are several times faster than gathers.
        diagonals: dict[int, AnyArray] = {}
        for number, band in enumerate(found):
            offset, rates = int(band.columns[0] - band.rows[0]), np.bincount(band.rows, band.rates, size)
            diagonals[offset] = diagonals.get(offset, 0) + self.weights[number] * rates.astype(v.dtype)
        margin = max(map(abs, diagonals), default=0)
        padded = jnp.pad(v, [(0, 0)] * (v.ndim - 1) + [(margin, margin)])
        shifted = (beside(v, diagonal) * padded[..., margin + k :][..., :size] for k, diagonal in diagonals.items())
        return sum(shifted, jnp.zeros_like(v))

    @inlining.jit
    def dense(self) -> Float[Array, "states states"]:
        if self.lattice.size > MAX_DENSE:
            raise ValueError(f"A dense matrix of {self.lattice.size:,} states is too large (limit {MAX_DENSE:,}).")
        _, rows, columns, values = entries(self.bands, self.weights)
        return jnp.zeros(self.shape, values.dtype).at[rows, columns].add(values)

    def __repr__(self) -> str:
        return f"Generator(order {self.lattice.order} ({self.lattice.truncation}), {self.lattice.size} states)"
