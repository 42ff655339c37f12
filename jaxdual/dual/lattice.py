"""The states of the dual process: sets of multi-indices, and the jumps that a term of the generator makes on them."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from .polynomial import Monomial, degree

Term = tuple[Monomial, Monomial]  # (α, β) of x^α ∂^β
Stencil = tuple[Term, ...]

MAX_STATES = 500_000
MAX_ORDER = 400


@dataclasses.dataclass(frozen=True)
class Lattice:
    """Multi-indices up to `order` on each axis ("axis"), in sum ("total"), or those listed in `support` ("reach").

    The constant function comes first.
    """

    dim: int
    order: int
    truncation: str
    support: tuple[Monomial, ...] = dataclasses.field(default=(), repr=False)

    def __post_init__(self) -> None:
        if self.size > MAX_STATES or self.order > MAX_ORDER:
            raise ValueError(
                f"The lattice of order {self.order} in {self.dim} dimensions is too large for memory: it has "
                f"about 10^{math.log10(self.size):.0f} states, and the limits are {MAX_STATES:,} states and order "
                f'{MAX_ORDER}. Lower `order`, or use `truncation="total"` or `"reach"`.'
            )

    @property
    def size(self) -> int:
        return len(self.support) if self.truncation == "reach" else count(self.dim, self.order, self.truncation)

    @property
    def indices(self) -> np.ndarray:
        """Shape `(size, dim)`."""
        return _indices(self)


def count(dim: int, order: int, truncation: str) -> int:
    return (order + 1) ** dim if truncation == "axis" else math.comb(order + dim, dim)


def as_indices(monomials: tuple[Monomial, ...], dim: int) -> np.ndarray:
    indices = np.zeros((len(monomials), dim), np.int16)
    for row, monomial in enumerate(monomials):
        for axis, power in monomial:
            indices[row, axis] = power
    return indices


@functools.lru_cache(64)
def _indices(lattice: Lattice) -> np.ndarray:
    if lattice.truncation == "reach":
        return as_indices(lattice.support, lattice.dim)
    indices = np.zeros((1, 0), np.int16)
    for _ in range(lattice.dim):
        room = lattice.order + 1 - indices.sum(1) * (lattice.truncation == "total")
        last = np.arange(room.sum()) - np.repeat(np.cumsum(room) - room, room)
        indices = np.column_stack([np.repeat(indices, room, 0), last.astype(np.int16)])
    return indices


def fingerprints(indices: np.ndarray) -> np.ndarray:
    """64-bit hashes that are linear in the multi-index, so that a jump adds a constant to them."""
    return np.einsum("...i,i->...", indices, _weights(indices.shape[-1]), dtype=np.int64)


@functools.cache
def _weights(dim: int) -> np.ndarray:
    return np.random.default_rng(0).integers(-(2**63), 2**63, dim)


@functools.lru_cache(512)
def axis_operator(power: int, derivative: int, order: int, hermite: bool) -> np.ndarray:
    """z^power ∂^derivative on one axis: column n is the image of basis function n, with rows past `order`.

    On the orthonormal Hermite polynomials Heₙ/√n!, z = ∂ + ∂ᵀ. Without the first summand and the scaling it raises a
    monomial. The product is formed before any truncation.
    """
    n = np.arange(1.0, order + power + 1)
    lower = np.diag(np.sqrt(n) if hermite else n, 1)
    z = lower + lower.T if hermite else np.eye(len(lower), k=-1)
    return (np.linalg.matrix_power(z, power) @ np.linalg.matrix_power(lower, derivative))[:, : order + 1]


def jumps(term: Term, indices: np.ndarray, order: int, hermite: bool) -> Iterator[tuple[np.ndarray, ...]]:
    """For each jump that `term` makes from `indices`: the jump, the rows that it leaves from, and its rates there."""
    powers, derivatives = map(dict, term)
    axes = sorted(powers | derivatives)
    rows = np.arange(len(indices))
    for axis, derivative in derivatives.items():
        rows = rows[indices[rows, axis] >= derivative]
    pairs = [(powers.get(axis, 0), derivatives.get(axis, 0)) for axis in axes]
    choices = [range(-a - b, a - b + 1, 2) if hermite else [a - b] for a, b in pairs]
    for steps in itertools.product(*choices) if len(rows) else ():
        rates, jump = np.ones(len(rows)), np.zeros(indices.shape[1], np.int16)
        for axis, pair, step in zip(axes, pairs, steps, strict=True):
            n = indices[rows, axis]
            rates *= axis_operator(*pair, order, hermite)[np.maximum(n + step, 0), n] * (n + step >= 0)
            jump[axis] = step
        yield jump, rows[rates != 0], rates[rates != 0]


def rise(stencil: Stencil) -> int:
    """The most that one application of the generator adds to the total degree."""
    return max([degree(powers) - degree(derivatives) for powers, derivatives in stencil] + [0])


@functools.lru_cache(64)
def reach(
    stencil: Stencil, start: tuple[Monomial, ...], dim: int, order: int, depth: int, limit: int = MAX_STATES
) -> tuple[Lattice, bool] | None:
    """The monomials of total degree ≤ `order` within `depth` jumps of `start`, or `None` if there are over `limit`.

    The flag says that no jump leaves the set: the lattice closes, and its solution is exact.
    """
    frontier = as_indices(tuple(sorted({(), *start})), dim)
    layers, seen, closed = [frontier], fingerprints(frontier), True
    for level in range(depth + 1):
        degrees, marks, found, fresh = frontier.sum(1), fingerprints(frontier), [frontier[:0]], [seen[:0]]
        pending = 0
        for term in stencil:
            for jump, rows, _ in jumps(term, frontier, max(order, int(degrees.max())), False):
                kept = rows[degrees[rows] + jump.sum() <= order]
                closed &= len(kept) == len(rows)
                if level < depth or closed:
                    found.append(frontier[kept] + jump)
                    fresh.append(marks[kept] + fingerprints(jump))
                    pending += len(kept)
            if pending * dim > 1000 * MAX_STATES:
                return None
        marks, first = np.unique(np.concatenate(fresh), return_index=True)
        new = ~np.isin(marks, seen)
        if level == depth or not new.any():
            closed &= not new.any()
            break
        frontier, seen = np.concatenate(found)[first[new]], np.concatenate([seen, marks[new]])
        layers.append(frontier)
        if len(seen) > limit:
            return None
    indices = np.concatenate(layers)
    support: list[list[tuple[int, int]]] = [[] for _ in indices]
    rows, axes = np.nonzero(indices)
    for row, axis, power in zip(rows.tolist(), axes.tolist(), indices[rows, axes].tolist(), strict=True):
        support[row].append((axis, power))
    ordered = sorted(map(tuple, support), key=lambda monomial: (degree(monomial), monomial))
    return Lattice(dim, int(indices.sum(1).max()), "reach", tuple(ordered)), closed
