"""The generator of jumps with polynomial rates and sizes.

On a polynomial, Taylor's series ends: λ E[f(x + s) − f(x)] = Σ λ E[s^β] / β! ∂^β f, over the multi-indices β ≠ 0.
"""

import collections
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ..arrays import AnyArray, namespace
from ..model.jumps import Jumps
from ..tracing.polynomials import Monomial, Polynomials, add_at, degree, multiply, pick
from .lattice import Term

AtNodes = dict[Monomial, Float[AnyArray, " nodes"]]  # a polynomial in x, at each node of the marks' rule


class Expanded(NamedTuple):
    """The weights of the marks' rule, and the highest derivative that is kept."""

    weights: Float[np.ndarray, " nodes"]
    order: int

    @staticmethod
    def for_degree(jumps: Jumps, degree: int, order: int | None = None) -> Expanded:
        """By default, for a closure of up to twice the degree of `f`, as with the integral of a square."""
        return Expanded(jumps.rule().weights, order or 2 * max(degree, 1))


def jump_terms(
    expanded: Expanded, rates: Polynomials, sizes: Polynomials
) -> Iterator[tuple[list[Term], Float[AnyArray, " terms"]]]:
    """The terms and their coefficients for each jump, from the `Leaps` as polynomials."""
    for jump in range(rates.size):
        rate, moments = rates.take(np.flatnonzero(rates.elements == jump)), list(_powers(sizes, jump, expanded.order))
        terms = [(powers, beta) for beta, moment in moments for powers in moment]
        if terms and rate.monomials:
            at_nodes = [values for _, moment in moments for values in moment.values()]
            means = (namespace(at_nodes).stack(at_nodes) * expanded.weights[None]).sum(1)
            products = [(multiply(own, powers), beta) for own in rate.monomials for powers, beta in terms]
            yield products, (rate.values[:, None] * means[None]).ravel()


def _powers(sizes: Polynomials, jump: int, order: int) -> Iterator[tuple[Monomial, AtNodes]]:
    """Each β up to this total `order`, with s^β / β!."""
    found: list[tuple[Monomial, AtNodes]] = [((), {(): np.ones(sizes.shape[0])})]
    for axis in range(sizes.shape[2]):
        size = _component(sizes, jump, axis)
        for beta, power in found[:] if size else []:
            for count in range(1, order - degree(beta) + 1):
                power = _product(power, {monomial: values / count for monomial, values in size.items()})
                found.append((multiply(beta, ((axis, count),)), power))
    return iter(found[1:])


def _component(sizes: Polynomials, jump: int, axis: int) -> AtNodes:
    """A size may overflow at a far node, where its weight is negligible, as −log(1 − Φ(z)) does."""
    nodes, jumps, axes = np.unravel_index(sizes.elements, sizes.shape)
    places = collections.defaultdict(list)
    for term in np.flatnonzero((jumps == jump) & (axes == axis)).tolist():
        places[sizes.monomials[term]].append(term)
    xp = namespace(sizes.values)
    values = xp.where(xp.isinf(sizes.values), 0, sizes.values)
    return {
        monomial: add_at(sizes.shape[0], nodes[own], pick(values, np.array(own))) for monomial, own in places.items()
    }


def _product(first: AtNodes, second: AtNodes) -> AtNodes:
    found: AtNodes = {}
    for one, left in first.items():
        for other, right in second.items():
            both = multiply(one, other)
            found[both] = found[both] + left * right if both in found else left * right
    return found
