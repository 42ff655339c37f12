"""Arrays of sparse polynomials whose support is static and whose coefficients may be traced."""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from ..arrays import AnyArray, namespace
from ..tracing.tracers import either
from . import inlining

Monomial = tuple[tuple[int, int], ...]  # (variable, power), sorted by variable

MAX_PRODUCTS = 5_000_000  # pairs of terms in one multiplication, each of which is handled in Python


class NotPolynomial(Exception):
    """Carries the name of the operation that has no polynomial form."""


def add_at(size: int, where: Int[np.ndarray, " terms"], values: Float[AnyArray, " terms"]) -> Float[AnyArray, " size"]:
    """A vector of `size` sums, with each value added at its place."""
    if np.array_equal(where, np.arange(size)):
        return values
    return _summed(size, where, values)


def pick(values: Float[AnyArray, " all"], terms: Int[np.ndarray, " terms"]) -> Float[AnyArray, " terms"]:
    """`values[terms]`."""
    return values if np.array_equal(terms, np.arange(len(values))) else _picked(values, terms)


# The traced forms are under `jit`, because indexing is slow to trace and a model is read on every call.
_picked = either(lambda values, terms: values[terms], inlining.jit(lambda values, terms: values[terms]))
_summed = either(
    lambda size, where, values: np.bincount(where, values, size),
    inlining.jit(lambda size, where, values: jnp.zeros(size, values.dtype).at[where].add(values), static_argnums=0),
)
# Known coefficients are kept in float64, whatever the working precision.
_flat_reals = either(lambda array: np.asarray(array, float).ravel(), lambda array: array.ravel().astype(float))


def degree(monomial: Monomial) -> int:
    return sum(power for _, power in monomial)


def multiply(first: Monomial, second: Monomial) -> Monomial:
    powers = Counter(dict(first))
    powers.update(dict(second))
    return tuple(sorted(item for item in powers.items() if item[1]))


@dataclasses.dataclass(frozen=True)
class Polynomials:
    """Term k adds `values[k] * monomials[k]` to the flat element `elements[k]` of an array.

    `fixed` says that no parameter enters the values. Only then does a zero drop its term, so that the support
    doesn't change with the parameters.
    """

    shape: tuple[int, ...]
    elements: Int[np.ndarray, " terms"]
    monomials: list[Monomial]
    values: Float[AnyArray, " terms"]
    fixed: bool

    @classmethod
    def constant(cls, array: AnyArray | float, fixed: bool) -> Polynomials:
        values = _flat_reals(array)
        terms = np.flatnonzero(values) if fixed else np.arange(values.size)
        return cls(np.shape(array), terms, [()] * len(terms), values[terms] if fixed else values, fixed)

    @classmethod
    def variables(cls, shape: tuple[int, ...], first: int = 0, power: int = 1) -> Polynomials:
        size = math.prod(shape)
        return cls(shape, np.arange(size), [((first + i, power),) for i in range(size)], np.ones(size), True)

    @classmethod
    def total(cls, shape: tuple[int, ...], parts: Sequence["Polynomials"]) -> Polynomials:
        """The sum of `parts`, with like terms merged and sorted."""
        monomials = [monomial for part in parts for monomial in part.monomials]
        keys = list(zip(np.concatenate([part.elements for part in parts]).tolist(), monomials, strict=True))
        places = {key: place for place, key in enumerate(sorted(set(keys)))}
        values = [part.values for part in parts]
        where = np.array([places[key] for key in keys], int)
        merged = add_at(len(places), where, namespace(*values).concatenate(values) if values[1:] else values[0])
        elements = np.array([element for element, _ in places], int)
        result = cls(shape, elements, [monomial for _, monomial in places], merged, all(p.fixed for p in parts))
        return result.take(np.flatnonzero(merged)) if result.fixed else result

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def degree(self) -> int:
        return max(map(degree, self.monomials), default=0)

    @property
    def is_constant(self) -> bool:
        return not any(self.monomials)

    def dense(self) -> AnyArray:
        """The array of values, if all are constants."""
        return add_at(self.size, self.elements, self.values).reshape(self.shape)

    def take(self, terms: np.ndarray) -> Polynomials:
        monomials = [self.monomials[term] for term in terms]
        return Polynomials(self.shape, self.elements[terms], monomials, pick(self.values, terms), self.fixed)

    def gather(self, sources: np.ndarray) -> Polynomials:
        """An array shaped like `sources`, each element a copy of the element named there, or zero if none is."""
        targets, terms = _matches(sources.ravel(), self.elements)
        return dataclasses.replace(self.take(terms), shape=sources.shape, elements=targets)

    def scatter(self, targets: np.ndarray, shape: tuple[int, ...]) -> Polynomials:
        """Each element added to the element that `targets` names for it, or dropped if that is negative."""
        moved = dataclasses.replace(self, elements=targets.ravel()[self.elements])
        return Polynomials.total(shape, [moved.take(np.flatnonzero(moved.elements >= 0))])

    def broadcast(self, shape: tuple[int, ...]) -> Polynomials:
        if shape == self.shape:
            return self
        return self.gather(np.broadcast_to(np.arange(self.size).reshape(self.shape), shape))

    def __add__(self, other: "Polynomials") -> Polynomials:
        shape = np.broadcast_shapes(self.shape, other.shape)
        return Polynomials.total(shape, [self.broadcast(shape), other.broadcast(shape)])

    def __neg__(self) -> Polynomials:
        return dataclasses.replace(self, values=-self.values)

    def __sub__(self, other: "Polynomials") -> Polynomials:
        return self + -other

    def __mul__(self, other: "Polynomials") -> Polynomials:
        shape = np.broadcast_shapes(self.shape, other.shape)
        a, b = self.broadcast(shape), other.broadcast(shape)
        return a.contract(a.elements, a.elements, b, b.elements, 0 * b.elements, shape)

    def __pow__(self, power: int) -> Polynomials:
        if power <= 1:
            return self if power else Polynomials.constant(np.ones(self.shape), True)
        root = self ** (power // 2)
        return root * root * self if power % 2 else root * root

    def contract(
        self,
        keys: np.ndarray,
        offsets: np.ndarray,
        other: "Polynomials",
        other_keys: np.ndarray,
        other_offsets: np.ndarray,
        shape: tuple[int, ...],
    ) -> Polynomials:
        """Multiply each pair of terms with equal keys into the element at the sum of their offsets."""
        left, right = _matches(keys, other_keys)
        pairs = [(self.monomials[i], other.monomials[j]) for i, j in zip(left.tolist(), right.tolist(), strict=True)]
        products = {pair: multiply(*pair) for pair in set(pairs)}
        elements, values = offsets[left] + other_offsets[right], pick(self.values, left) * pick(other.values, right)
        terms = Polynomials(shape, elements, [products[pair] for pair in pairs], values, self.fixed and other.fixed)
        return Polynomials.total(shape, [terms])


def _matches(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All pairs (i, j) with left[i] == right[j]."""
    order = np.argsort(right, kind="stable")
    start, stop = np.searchsorted(right[order], left), np.searchsorted(right[order], left, "right")
    counts = stop - start
    if counts.sum() > MAX_PRODUCTS:
        raise NotPolynomial(f"a product of more than {MAX_PRODUCTS:,} terms")
    i = np.repeat(np.arange(len(left)), counts)
    return i, order[np.arange(len(i)) - np.repeat(np.cumsum(counts) - stop, counts)]
