"""One axis of a mesh: a polynomial on each of several elements, known by its values at the Gauss nodes."""

import functools
from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float, Int
from numpy.polynomial import legendre

from ..arrays import AnyArray, beside, matmul, namespace

# An element's far end is at most e⁵ times as coarse as its near end. A bend of 0 would be 0/0 in the formulas.
_MOST_BEND, _LEAST_BEND = 2.5, 1e-6


class Rule(NamedTuple):
    """The Gauss nodes s of an element, which runs from −1 to 1, and matrices that act on the values there."""

    nodes: Float[np.ndarray, " nodes"]
    weights: Float[np.ndarray, " nodes"]
    to_legendre: Float[np.ndarray, "nodes nodes"]  # gives the coefficients of the Legendre polynomials
    derivative: Float[np.ndarray, "nodes nodes"]
    integral: Float[np.ndarray, "nodes nodes"]  # from −1 to each node
    ends: Float[np.ndarray, "2 nodes"]  # gives the values at −1 and at 1
    stored: Float[np.ndarray, "nodes nodes"]  # gives the values at the nodes of a rule that has no idle ones


@functools.cache
def rule_of(size: int, dtype: np.dtype, idle: int = 0) -> Rule:
    """The rule with `size` nodes. The last so many are `idle`: they have no weight, and no matrix reads them."""
    nodes, weights = legendre.leggauss(size - idle)
    to_legendre = np.linalg.inv(legendre.legvander(nodes, size - idle - 1))
    at = lambda s, coefficients: legendre.legval(s, coefficients).T
    padded = lambda part: np.pad(part, [(0, idle)] * part.ndim).astype(dtype)
    return Rule(
        nodes=padded(nodes),
        weights=padded(weights),
        to_legendre=padded(to_legendre),
        derivative=padded(at(nodes, legendre.legder(to_legendre))),
        integral=padded(at(nodes, legendre.legint(to_legendre, lbnd=-1))),
        ends=padded(at(np.array([-1, 1]), to_legendre))[:2],
        stored=padded(at(legendre.leggauss(size)[0], to_legendre))[:size],
    )


class Elements(NamedTuple):
    """The elements between two walls. Within one, x is linear in exp(bend × s).

    So a run of elements can be even in the logarithm of the distance from a face, where a solution goes as a power.
    A function has one value on each wall besides those at the nodes, since a face may hold paths.
    """

    edges: Float[AnyArray, "*meshes elements+1"]
    bends: Float[AnyArray, "*meshes elements"]

    @staticmethod
    def through(edges: Float[AnyArray, " elements+1"], middles: Float[AnyArray, " elements"]) -> Elements:
        """With s = 0 at the `middles`, as far as that is possible."""
        xp = namespace(edges, middles)
        bends = xp.clip(xp.log((edges[1:] - middles) / (middles - edges[:-1])), -_MOST_BEND, _MOST_BEND)
        return Elements(edges, xp.where(abs(bends) > _LEAST_BEND, bends, _LEAST_BEND))

    @property
    def number(self) -> int:
        return self.bends.shape[-1]

    def position(self, s: Float[AnyArray, " places"]) -> Float[Array, "elements places"]:
        """x at these places of every element."""
        xp, bends = namespace(self), self.bends[:, None]
        shares = xp.expm1(bends * (s[None] + 1)) / xp.expm1(2 * bends)
        return self.edges[:-1, None] + xp.diff(self.edges)[:, None] * shares

    def stretch(self, s: Float[AnyArray, " places"]) -> Float[Array, "elements places"]:
        """dx/ds there."""
        xp, bends = namespace(self), self.bends[:, None]
        return xp.diff(self.edges)[:, None] * bends * xp.exp(bends * (s[None] + 1)) / xp.expm1(2 * bends)

    def reading(self, size: int, x: Float[AnyArray, "*meshes points"]) -> Float[Array, "*meshes points values"]:
        """The weights that give a function at `x` from its values. Beyond a wall it is as just inside."""
        xp, (own, local) = namespace(self, x), self.local_reading(size, x)
        is_own = own[..., None] == beside(own[..., None], np.arange(self.number))
        table = xp.where(is_own[..., None], local[..., None, :], 0).reshape(*own.shape, -1)
        return xp.pad(table, [(0, 0)] * own.ndim + [(1, 1)])

    def local_reading(
        self, size: int, x: Float[AnyArray, "*meshes points"]
    ) -> tuple[Int[Array, "*meshes points"], Float[Array, "*meshes points size"]]:
        """The element that holds each point, and the weights of that element's values."""
        xp, edges = namespace(self, x), self.edges
        x = beside(edges, x)
        x = xp.where(x < edges[..., :1], edges[..., :1], xp.where(x > edges[..., -1:], edges[..., -1:], x))
        own = (x[..., None] >= edges[..., None, 1:-1]).sum(-1)
        low, high, bend = (xp.take_along_axis(part, own, -1) for part in (edges[..., :-1], edges[..., 1:], self.bends))
        s = xp.log1p((x - low) / (high - low) * xp.expm1(2 * bend)) / bend - 1

        polynomials = [xp.ones_like(s), s]
        for n in range(1, size - 1):
            polynomials.append(((2 * n + 1) * s * polynomials[-1] - n * polynomials[-2]) / (n + 1))
        return own, matmul(xp.stack(polynomials, -1), rule_of(size, s.dtype).to_legendre)
