"""The states of the dual process: sets of multi-indices, and the jumps that a term of the generator makes on them."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ..tracing.polynomials import Monomial, degree

Term = tuple[Monomial, Monomial]  # (α, β) of x^α ∂^β
Stencil = tuple[Term, ...]

Indices = Int[np.ndarray, "states dim"]

MAX_STATES = 500_000  # Beyond this the tables of a generator take gigabytes.
MAX_ORDER = 400
_MOST_PENDING = 1000 * MAX_STATES  # entries of the multi-indices that one round of `reach` may hold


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
    def indices(self) -> Indices:
        """The multi-index of each state."""
        return _indices(self)


def count(dim: int, order: int, truncation: str) -> int:
    """The number of states of an "axis" or a "total" lattice."""
    return (order + 1) ** dim if truncation == "axis" else math.comb(order + dim, dim)


def as_indices(monomials: tuple[Monomial, ...], dim: int) -> Indices:
    indices = np.zeros((len(monomials), dim), np.int16)
    for row, monomial in enumerate(monomials):
        for axis, power in monomial:
            indices[row, axis] = power
    return indices


@functools.lru_cache(64)
def _indices(lattice: Lattice) -> Indices:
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


class AxisMatrices(NamedTuple):
    """How a family of polynomials p₀, p₁, … of z is acted on. Column n of each matrix is the image of pₙ."""

    times_z: Float[np.ndarray, "size size"]
    derivative: Float[np.ndarray, "size size"]


Family = Callable[[int], AxisMatrices]  # gives the matrices for the first so many polynomials


def powers_of_z(size: int) -> AxisMatrices:
    """The monomials: z · zⁿ = zⁿ⁺¹, and ∂zⁿ = n zⁿ⁻¹."""
    return AxisMatrices(np.eye(size, k=-1), np.diag(np.arange(1.0, size), 1))


@functools.lru_cache(512)
def axis_operator(family: Family, power: int, derivatives: int, order: int) -> Float[np.ndarray, "rows order+1"]:
    """z^power ∂^derivatives on one axis. It has rows past `order`, since the product is formed before truncation."""
    times_z, derivative = family(order + power + 1)
    return (np.linalg.matrix_power(times_z, power) @ np.linalg.matrix_power(derivative, derivatives))[:, : order + 1]


@functools.lru_cache(512)
def _steps(family: Family, power: int, derivatives: int, order: int) -> list[int]:
    """The changes of degree that `axis_operator` can make."""
    rows, columns = np.nonzero(axis_operator(family, power, derivatives, order))
    return np.unique(rows - columns).tolist()


class Jump(NamedTuple):
    """One of the moves that a term of the generator makes on a lattice."""

    step: Int[np.ndarray, " dim"]  # the change of the multi-index
    sources: Int[np.ndarray, " sources"]  # the states that it leaves from
    rates: Float[np.ndarray, " sources"]  # up to the term's coefficient


def jumps(term: Term, indices: Indices, order: int, family: Family) -> Iterator[Jump]:
    """The jumps that `term` makes from the states `indices`. On monomials there is only one, by α − β."""
    powers, derivatives = map(dict, term)
    axes = sorted(powers | derivatives)
    rows = np.arange(len(indices))
    for axis, derivative in derivatives.items():
        rows = rows[indices[rows, axis] >= derivative]
    if not len(rows):
        return
    factors = [(family, powers.get(axis, 0), derivatives.get(axis, 0), order) for axis in axes]
    for steps in itertools.product(*(_steps(*factor) for factor in factors)):
        rates, jump = np.ones(len(rows)), np.zeros(indices.shape[1], np.int16)
        for axis, factor, step in zip(axes, factors, steps, strict=True):
            n = indices[rows, axis]
            rates *= axis_operator(*factor)[np.maximum(n + step, 0), n] * (n + step >= 0)
            jump[axis] = step
        yield Jump(jump, rows[rates != 0], rates[rates != 0])


class Reach(NamedTuple):
    """The states that a polynomial leads to. If they are `closed`, no jump leaves them, and their solution is exact."""

    lattice: Lattice
    closed: bool


@functools.lru_cache(64)
def reach(
    stencil: Stencil, start: tuple[Monomial, ...], dim: int, order: int, depth: int, limit: int = MAX_STATES
) -> Reach | None:
    """The monomials of total degree ≤ `order` within `depth` jumps of `start`, or `None` if there are over `limit`.

    It is a breadth-first search, in which a state is recognised by its fingerprint.
    """
    frontier = as_indices(tuple(sorted({(), *start})), dim)
    layers, seen, closed = [frontier], fingerprints(frontier), True
    for level in range(depth + 1):
        degrees, marks, found, fresh = frontier.sum(1), fingerprints(frontier), [frontier[:0]], [seen[:0]]
        pending = 0
        for term in stencil:
            for jump, rows, _ in jumps(term, frontier, max(order, int(degrees.max())), powers_of_z):
                kept = rows[degrees[rows] + jump.sum() <= order]
                closed &= len(kept) == len(rows)
                if level < depth or closed:
                    found.append(frontier[kept] + jump)
                    fresh.append(marks[kept] + fingerprints(jump))
                    pending += len(kept)
            if pending * dim > _MOST_PENDING:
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
    return Reach(_listed(np.concatenate(layers)), closed)


def _listed(indices: Indices) -> Lattice:
    """The lattice of just these states, in order of degree."""
    support: list[list[tuple[int, int]]] = [[] for _ in indices]
    rows, axes = np.nonzero(indices)
    for row, axis, power in zip(rows.tolist(), axes.tolist(), indices[rows, axes].tolist(), strict=True):
        support[row].append((axis, power))
    ordered = sorted(map(tuple, support), key=lambda monomial: (degree(monomial), monomial))
    return Lattice(indices.shape[1], int(indices.sum(1).max()), "reach", tuple(ordered))
