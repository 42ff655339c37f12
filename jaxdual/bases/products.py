"""The generator on Hermite polynomials, for coefficients that are themselves Hermite series.

On the orthonormal polynomials Hₙ, ∂ is the lowering operator a, and z = a† + a. Multiplying by Heₖ(z) is (a† + a)ᵏ with
every a† to the left. So the generator is Σ g[p, q] a†ᵖ aᵍ, where each g is a sum of a few of the coefficients' terms,
and a†ᵖ aᵍ takes state q + r to state p + r for every r. All of that is tabulated once for a lattice.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int
lazy from scipy.special import gammaln, ndtri, roots_hermitenorm
lazy from scipy.stats import qmc

from ..analysis.lattice import Indices, Lattice, count, fingerprints
from ..arrays import AnyArray, matmul
from .hermite import Hermite
from .series import polynomials

_MOST_GRID_AXES = 3  # In more dimensions, a full grid of nodes is too large.
_NODES_PER_TERM, _FEWEST_NODES = 4, 1024  # where they are scattered
_LEAST_WEIGHT = 1e-14  # A corner of a grid with less weight than this adds nothing.
# For the solution and each check: how many more nodes an axis has than the degree, or how much wider they are strewn.
# The last reaches furthest, to see what the others miss.
_SPARE_NODES, _WIDENINGS = (3, 2, 6), (1.0, 0.95, 1.15)


class Sums(NamedTuple):
    """A sparse linear map: each entry adds `weights` times an input at `sources` to the output at `targets`."""

    sources: Int[AnyArray, " entries"]
    targets: Int[AnyArray, " entries"]
    weights: Float[AnyArray, " entries"]

    def of(self, values: Array, size: int) -> Array:
        terms = self.weights * values.at[self.sources].get(mode="promise_in_bounds")
        return jax.ops.segment_sum(terms, self.targets, size, indices_are_sorted=True, mode="promise_in_bounds")


class Products(NamedTuple):
    """The tables of one lattice. A *field* is the discount, an entry of the drift, or one of the covariance."""

    from_fields: Sums  # from the fields' terms to g
    to_matrix: Sums  # from g to the matrix
    raised: Int[AnyArray, "dim terms"]  # the state k + eⱼ of each term k, or one past the last if there is none
    lowered: Int[AnyArray, "dim terms"]
    powers: Float[AnyArray, "dim terms"]  # kⱼ

    def times_z(self, c: Float[Array, " states"]) -> Float[Array, "dim terms"]:
        """E[zⱼ Hₖ], given each cₙ = E[Hₙ]."""
        c = jnp.append(c, 0)
        return (self.powers + 1) ** 0.5 * c[self.raised] + self.powers**0.5 * c[self.lowered]

    def matrix(self, fields: Float[Array, "fields terms"], states: int) -> Float[Array, "states states"]:
        """Column n holds the generator's image of Hₙ."""
        g = self.from_fields.of(fields.ravel(), len(self.from_fields.weights))
        return self.to_matrix.of(g, states**2).reshape(states, states)


class Rules(NamedTuple):
    """For the solution and each check: nodes, and the map from values there to terms. The first node is 0."""

    nodes: Float[AnyArray, "3 dim nodes"]
    fits: Float[AnyArray, "3 nodes terms"]


@functools.lru_cache(32)
def graded(dim: int, order: int) -> Indices:
    """The multi-indices up to a total degree: 0, then each axis in turn, and so on by rising degree."""
    indices = Lattice(dim, order, "total").indices[::-1].astype(int)
    return indices[np.argsort(indices.sum(1), kind="stable")]


@functools.lru_cache(32)
def lowering(dim: int, order: int) -> tuple[Int[np.ndarray, "dim states"], Float[np.ndarray, "dim states"]]:
    """∂ⱼHₙ = √nⱼ Hₘ: for each axis and state, the state m and that factor."""
    indices = graded(dim, order)
    places = {tuple(index): place for place, index in enumerate(indices.tolist())}
    lowered = [[places.get(tuple(index), 0) for index in (indices - unit).tolist()] for unit in np.eye(dim, dtype=int)]
    return np.array(lowered, np.int32), np.sqrt(indices.T)


def hermite_table(indices: Indices, z: Float[AnyArray, "dim points"]) -> Float[AnyArray, "states points"]:
    """Each Hₙ at each point."""
    table = polynomials(Hermite(), int(indices.max()), z)
    return functools.reduce(lambda a, b: a * b, (table[axis][indices[:, axis]] for axis in range(len(z))))


@functools.lru_cache(8)
def products(dim: int, order: int, degree: int, dtype: np.dtype) -> Products:
    """For states up to `order`, and fields up to `degree`.

    Second derivatives have coefficients of one degree less, whose highest terms matter about as little.
    """
    indices, unit = graded(dim, order), np.eye(dim, dtype=int)
    degrees, marks, terms = indices.sum(1), fingerprints(indices), count(dim, degree, "total")
    by_mark = np.argsort(marks)
    state_of = lambda mark: by_mark[np.searchsorted(marks, mark, sorter=by_mark) % len(marks)]
    log_factorial = gammaln(indices + 1.0).sum(1)
    p, q = np.nonzero(degrees[:, None] + degrees[None] <= degree + 1)

    # A field F of the derivative ∂^β adds F[k] · binomial(k, p) / √k! to g[p, q], where k = p + q − β.
    pairs = itertools.combinations_with_replacement(unit, 2)
    from_fields = []
    for field, beta in enumerate([0 * unit[0], *unit, *(first + second for first, second in pairs)]):
        (pair,) = np.nonzero((indices[q] >= beta).all(1) & (degrees[p] + degrees[q] - beta.sum() <= degree))
        rest = state_of(marks[q[pair]] - fingerprints(beta))
        k = state_of(marks[p[pair]] + marks[rest])
        weights = np.exp(log_factorial[k] / 2 - log_factorial[p[pair]] - log_factorial[rest])
        from_fields.append((field * terms + k, pair, weights / (2 if beta.max() == 2 else 1)))

    to_matrix = []
    for size in range(order + 1):
        (pair,), (r,) = np.nonzero(np.maximum(degrees[p], degrees[q]) + size <= order), np.nonzero(degrees == size)
        sums = state_of(marks[r, None] + marks[None, : count(dim, order - size, "total")])
        m, n = sums[:, p[pair]], sums[:, q[pair]]
        weights = np.exp((log_factorial[m] + log_factorial[n]) / 2 - log_factorial[r, None])
        to_matrix.append((np.tile(pair, len(r)), (m * len(indices) + n).ravel(), weights.ravel()))

    def gathered(parts: Sequence[tuple[np.ndarray, ...]]) -> Sums:
        sources, targets, weights = map(np.concatenate, zip(*parts, strict=True))
        ranks = np.argsort(targets, kind="stable")
        return Sums(sources[ranks].astype(np.int32), targets[ranks].astype(np.int32), weights[ranks].astype(dtype))

    def neighbours(step: int) -> Int[np.ndarray, "dim terms"]:
        moved = indices[None, :terms] + step * unit[:, None]
        exists = (moved.min(-1) >= 0) & (moved.sum(-1) <= order)
        return np.where(exists, state_of(fingerprints(moved)), len(indices)).astype(np.int32)

    return Products(
        gathered(from_fields), gathered(to_matrix), neighbours(1), neighbours(-1), indices[:terms].T.astype(dtype)
    )


@functools.lru_cache(16)
def rules(dim: int, degrees: tuple[int, int, int], dtype: np.dtype) -> Rules:
    """Least squares under the normal law, which is exact for polynomials. On a Gauss grid it is the projection."""
    found = [_nodes(dim, degree, which) for which, degree in enumerate(degrees)]
    size, terms = 1 + max(len(weights) for _, weights in found), count(dim, degrees[0], "total")
    nodes, fits = np.zeros((3, dim, size), dtype), np.zeros((3, size, terms), dtype)
    for which, (z, weights) in enumerate(found):
        table = hermite_table(graded(dim, degrees[which]), z)
        weighted = table * weights[None]
        nodes[which, :, 1 : 1 + len(weights)] = z
        fits[which, 1 : 1 + len(weights), : len(table)] = np.linalg.solve(weighted @ table.T, weighted).T
    return Rules(nodes, fits)


def as_terms(values: Float[Array, "fields nodes"], fit: Float[AnyArray, "nodes terms"]) -> Float[Array, "fields terms"]:
    """The Hermite series of some functions. The value at 0 is set aside first, so that it brings no rounding."""
    return matmul(values - values[:, :1], fit).at[:, 0].add(values[:, 0])


def _nodes(dim: int, degree: int, which: int) -> tuple[Float[np.ndarray, "dim nodes"], Float[np.ndarray, " nodes"]]:
    if dim <= _MOST_GRID_AXES:
        z, weights = roots_hermitenorm(degree + _SPARE_NODES[which])
        places = np.indices([len(z)] * dim).reshape(dim, -1)
        weights = (weights / weights.sum())[places].prod(0)
        kept = weights > _LEAST_WEIGHT ** max(1, degree / 8)
        return z[places[:, kept]], weights[kept]
    # The square of a polynomial of this degree has its mass this far out. Pairs z and −z keep symmetries exact.
    width = _WIDENINGS[which] * math.sqrt(1 + degree / dim)
    pairs = max(_NODES_PER_TERM * count(dim, degree, "total"), _FEWEST_NODES) // 2
    half = width * ndtri(qmc.Halton(dim, seed=which).random(pairs)).T
    z = np.concatenate([half, -half], 1)
    return z, np.exp(-(z**2).sum(0) * (1 - width**-2) / 2)
