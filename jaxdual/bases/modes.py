"""A law in the moving frame as the expectations cₙ = E[Hₙ(Z)] of the Hermite polynomials.

Itô's formula moves them by the generator. Up to degree 2 that is Gaussian closure, and higher degrees correct it.
"""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .. import loops
from ..analysis.lattice import count
from ..arrays import AnyArray, real_dtype, take
from ..propagators.stepping import STEP_WORK
from .in_frame import Carrier, Fields, Motion, Nodes, Vectors
from .products import Products, Rules, as_terms, graded, hermite_table, lowering, products, rules

_MOST_TERMS = 500  # of the series of one coefficient. Fitting them is most of the work in many dimensions.
_ORDER_SHORTFALLS = np.array([0, 1, 2])  # of the solution and its checks
# Measured work of a step (see `jaxdual.budget`): for an entry of the tables, a multiplication, and a node.
_WORK_PER_ENTRY, _WORK_PER_PRODUCT, _WORK_PER_NODE = 4e-8, 2e-9, 2e-7


def field_degree(dim: int, order: int) -> int:
    """That of the series of the drift, the covariance and `f`. Their higher terms matter less than the lattice's."""
    return max(degree for degree in range(min(order, order // 2 + 2) + 1) if count(dim, degree, "total") <= _MOST_TERMS)


class Modes(Carrier):
    """The polynomials up to a total degree. The checks have lower degrees and other nodes."""

    tables: Products
    rules: Rules
    mask: Float[AnyArray, "*solves states"]  # 1 for the states that a solve keeps
    order: int = eqx.field(static=True)

    solves: ClassVar = len(_ORDER_SHORTFALLS)
    share_of_work: ClassVar = {1: 0.25, 2: 0.25, 3: 0.6}  # A series that has begun to diverge takes ever shorter steps.

    @classmethod
    def up_to(cls, dim: int, order: int) -> Self:
        degree, dtype = field_degree(dim, order), real_dtype()
        # Dropping one degree may drop nothing, by symmetry. But a series below degree 4 misses too much to be a check.
        degrees = degree, min(degree, max(order - 1, 0)), max(degree - 2, min(degree - 1, 4), 0)
        masks = graded(dim, order).sum(1)[None] <= order - _ORDER_SHORTFALLS[:, None]
        return cls(products(dim, order, degree, dtype), rules(dim, degrees, dtype), masks.astype(dtype), order)

    def of_solve(self, number: Array) -> Self:
        return dataclasses.replace(self, rules=take(self.rules, number), mask=self.mask[number])

    def first_width(self, least: float) -> float:
        """The series converges only in a frame that is about as wide as the law."""
        return least

    def work_per_step(self, vectors: int) -> float:
        (_, dim, nodes), terms, states = self.rules.nodes.shape, self.rules.fits.shape[-1], self.mask.shape[-1]
        multiplications = states**2 * vectors + nodes * terms * dim * (dim + 3) / 2
        of_tables = len(self.tables.to_matrix.weights) * _WORK_PER_ENTRY
        return 3 * STEP_WORK + of_tables + nodes * dim * _WORK_PER_NODE + multiplications * _WORK_PER_PRODUCT

    @property
    def nodes(self) -> Nodes:
        return self.rules.nodes

    def started_at(self, z: Nodes) -> Float[Array, "states nodes"]:
        return jnp.asarray(hermite_table(graded(len(z), self.order), z)) * self.mask[:, None]

    def motion(self, fields: Fields, vectors: Vectors) -> Motion:
        dim, terms, inverse = len(fields.drift), self.rules.fits.shape[1], fields.inverse
        (i, j), places = np.triu_indices(dim), np.zeros((dim, dim), np.int32)
        places[i, j] = places[j, i] = 1 + dim + np.arange(len(i))
        values = jnp.concatenate([fields.discount[None], fields.drift, fields.covariance[i, j]])
        series = as_terms(values, self.rules.fits)
        drift, covariance = (
            inverse @ series[1 : 1 + dim],
            jnp.einsum("ai,ijk,bj->abk", inverse, series[places], inverse),
        )

        # The frame moves with the mean drift, turns with the drift's linear part, and widens by what the rest adds.
        c = vectors[0] / vectors[0, 0]
        velocity, linear = drift @ c[:terms], drift[:, 1 : 1 + dim]
        drift = drift.at[:, 0].add(-velocity).at[:, 1 : 1 + dim].set(0)
        spreading = drift @ self.tables.times_z(c).T
        widening = (spreading + spreading.T + covariance @ c[:terms] + fields.least_widening) / 2

        in_frame = jnp.concatenate([-series[:1], drift.at[:, 1 : 1 + dim].set(-widening), covariance[i, j]])
        change = vectors @ self.tables.matrix(in_frame, len(self.mask))
        if fields.jump_rates is not None and fields.jump_sizes is not None:
            change += self._beyond_diffusion(fields.jump_rates, fields.jump_sizes @ inverse.T, vectors, len(in_frame))
        return Motion(velocity, linear + widening, change * self.mask[None])

    def _beyond_diffusion(
        self, rates: Float[Array, "jumps nodes"], sizes: Float[Array, "jumps dim"], vectors: Vectors, fields: int
    ) -> Vectors:
        """What jumps add to their mean and covariance: λ (s·∂)ᵏ / k! for each k from 3 up."""
        lowered, roots = lowering(sizes.shape[1], self.order)
        multiplying = lambda series: self.tables.matrix(
            jnp.pad(series[None], ((0, fields - 1), (0, 0))), len(self.mask)
        )
        weighted = loops.map(lambda series: vectors @ multiplying(series), as_terms(rates, self.rules.fits))
        factors = sizes[:, None, :, None] * roots.astype(sizes.dtype)[None, None]

        def differentiated(term: Array, k: Array) -> tuple[Array, Array]:
            term = (term[..., lowered] * factors).sum(2) / k
            return term, term.sum(0)

        return loops.scan(differentiated, weighted, jnp.arange(1, self.order + 1, dtype=sizes.dtype))[1][2:].sum(0)

    def read(
        self, f: Callable[[Nodes], Float[Array, "outputs nodes"]], vectors: Vectors
    ) -> tuple[Float[Array, "1 outputs vectors"], Float[Array, " outputs"]]:
        series = as_terms(f(self.nodes), self.rules.fits)
        return (series @ vectors[:, : series.shape[1]].T)[None], jnp.linalg.norm(series, axis=1)
