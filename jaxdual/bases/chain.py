"""The generator on a mesh. It is that of a Markov chain on the nodes, but for some small rates that are negative."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from .. import linalg
from ..arrays import AnyArray
from ..errors import nan_unless
from ..propagators.tridiagonal import BlockRow, Factors, factorise
from ..tracing.inlining import kept_whole
from .lines_of_nodes import Line

Values = Float[Array, " rows *nodes"]  # several functions, or several sets of masses
Field = Float[Array, "*nodes"]

_ITERATIONS, _RESIDUALS = 400, {"float64": 3e-8, "float32": 1e-5}  # of a solve in 3 dimensions
_ACCEPTED = 100  # times that residual, which the iteration's own estimate of it may be short by


def along(matrix: AnyArray, axis: int, values: Values) -> Values:
    """The matrix applied along one axis of the nodes."""
    return jnp.moveaxis(jnp.tensordot(values, matrix, (1 + axis, 1)), -1, 1 + axis)


def along_each(matrices: Sequence[AnyArray], values: Values) -> Values:
    """One matrix along each axis. Each product moves its axis to the end, so that they come round to their order."""
    for matrix in matrices:
        values = jnp.tensordot(values, matrix, (1, 1))
    return values


class Chain(eqx.Module):
    """G, as a matrix on each line of nodes along each axis, and the terms that join two axes."""

    lines: list[Line]
    matrices: list[Float[Array, "*others nodes nodes"]]
    slopes: list[Float[AnyArray, "nodes nodes"]]  # the derivative along each axis, if there are `covariances`
    covariances: dict[tuple[int, int], Field]
    discount: Field
    moves: Bool[Array, "*nodes"]  # false for a state that is never left
    rate: Float[Array, ""]  # a typical one of the slow modes

    def apply(self, v: Values) -> Values:
        """G v."""
        total = -self.discount[None] * v
        for axis, matrices in enumerate(self.matrices):
            total += jnp.moveaxis(
                jnp.einsum("...ij,r...j->r...i", matrices, jnp.moveaxis(v, 1 + axis, -1)), -1, 1 + axis
            )
        for (i, j), covariance in self.covariances.items():
            total += covariance[None] * along(self.slopes[i], i, along(self.slopes[j], j, v))
        return jnp.where(self.moves[None], total, 0)

    def resolvent(self, shift: Array, is_reused: bool = False) -> Resolvent:
        """s (s − G)⁻¹ for the `shift` s. One that `is_reused` many times may be prepared at more cost."""
        if len(self.lines) > 2:
            return _Iterated.of(self, shift)
        found = _Eliminated.of(self, shift, is_reused)
        if is_reused and len(self.lines) == 1:
            return _Formed(found.backward(jnp.eye(self.moves.size, dtype=shift.dtype)))
        return found


class Resolvent(eqx.Module):
    """The transition matrix of a chain over a random time, which is exponential with the mean 1 / s."""

    @abc.abstractmethod
    def backward(self, v: Values, whole: Values | None = None) -> Values:
        """The expectations of the functions `v`. If they are a part of some `whole`, its size sets the accuracy."""

    @abc.abstractmethod
    def forward(self, masses: Values, whole: Values | None = None) -> Values:
        """Where these masses get to."""


class _Formed(Resolvent):
    transposed: Float[Array, "nodes nodes"]

    def backward(self, v: Values, whole: Values | None = None) -> Values:
        return v @ self.transposed

    def forward(self, masses: Values, whole: Values | None = None) -> Values:
        return masses @ self.transposed.T


class _Eliminated(Resolvent):
    """In 1 and 2 dimensions. A block is an element of the `outer` axis, across the whole of the other one."""

    factors: Factors
    shift: Array
    line: Line
    outer: int = eqx.field(static=True)

    @staticmethod
    def of(chain: Chain, shift: Array, is_reused: bool) -> _Eliminated:
        outer = int(np.argmax([len(line.blocks) for line in chain.lines]))
        line, is_plane = chain.lines[outer], len(chain.lines) == 2
        width = chain.moves.size // line.count

        def spared(array: AnyArray, *axes: int) -> Array:
            """With zeros for the spare places of the blocks."""
            return jnp.pad(array, [(0, axis in axes) for axis in range(array.ndim)])

        layers = lambda field: spared(jnp.moveaxis(field, outer, 0).reshape(line.count, width), 0)
        across = spared(chain.matrices[outer].reshape(width, line.count, line.count), 1, 2)
        within = spared(chain.matrices[1 - outer], 0) if is_plane else jnp.zeros((line.count + 1, 1, 1), shift.dtype)
        moves, discount = layers(chain.moves), layers(chain.discount)
        mixed = [
            (layers(covariance), spared(chain.slopes[outer], 0, 1), chain.slopes[1 - outer])
            for covariance in chain.covariances.values()
        ]
        blocks, size = jnp.pad(line.blocks, ((1, 1), (0, 0)), constant_values=line.count), line.blocks.shape[1]
        bottoms, tops = (jnp.pad(part, ((1, 1), (0, 0), (0, 0))) for part in line.traces)

        def row_at(number: Array) -> BlockRow:
            own = blocks[number + 1]

            def block(others: Array, columns: Array, extra: Array | float = 0) -> Array:
                """Its axes are a node of this element and a node across, and then a column and a node across."""
                lines = (across[:, own[:, None], others[None]] @ columns).transpose(1, 0, 2)[..., None]
                total = jnp.where(np.eye(width, dtype=bool)[None, :, None], lines, 0) + extra
                for covariance, slope, other_slope in mixed:
                    slopes = (slope[own[:, None], others[None]] @ columns)[:, None, :, None] * other_slope[
                        None, :, None
                    ]
                    total += covariance[own][..., None, None] * slopes
                return jnp.where(moves[own][..., None, None], -total, 0).reshape(size * width, -1)

            loss, eye = shift + jnp.where(moves[own], discount[own], 0).ravel(), np.eye(size, dtype=shift.dtype)
            inner = jnp.where(eye[:, None, :, None] > 0, within[own][:, :, None], 0)
            return BlockRow(
                lower=block(blocks[number], tops[number]),
                diagonal=block(own, jnp.asarray(eye), inner) + jnp.diag(loss),
                upper=block(blocks[number + 2], bottoms[number + 2]),
                bottom=bottoms[number + 1],
                top=tops[number + 1],
                next_constant=jnp.repeat(bottoms[number + 2].sum(0), width),
                loss=loss,
                moves=moves[own].ravel(),
            )

        central = (line.central_node if len(line.blocks) == 1 else 0) * width + (
            chain.lines[1 - outer].central_node if is_plane else 0
        )
        return _Eliminated(factorise(row_at, len(line.blocks), central, is_reused), shift, line, outer)

    def backward(self, v: Values, whole: Values | None = None) -> Values:
        return self._by_blocks(self.factors.solve, v)

    def forward(self, masses: Values, whole: Values | None = None) -> Values:
        return self._by_blocks(self.factors.solve_transposed, masses)

    def _by_blocks(self, solve: Callable[[Array], Array], v: Values) -> Values:
        blocks, layers = self.line.blocks, jnp.moveaxis(v, 1 + self.outer, 1)
        stacked = jnp.concatenate([layers, jnp.zeros_like(layers[:, :1])], 1)[:, blocks].swapaxes(0, 1)
        solved = solve(stacked.reshape(len(blocks), len(v), -1)).swapaxes(0, 1)
        places = np.argsort(blocks.ravel(), kind="stable")[: self.line.count]
        return self.shift * jnp.moveaxis(solved.reshape(len(v), -1, *layers.shape[2:])[:, places], 1, 1 + self.outer)


class _Iterated(Resolvent):
    """In 3 dimensions, by the BiCGSTAB method. It is preconditioned with the chain whose axes move independently.

    That chain's generator is a sum of one matrix for each axis, and so is diagonal in their eigenvectors.
    """

    chain: Chain
    shift: Array
    to_modes: list[Array]
    to_nodes: list[Array]
    gains: Array  # of the modes

    @staticmethod
    def of(chain: Chain, shift: Array) -> _Iterated:
        fixed, dim, modes = jax.lax.stop_gradient(chain), len(chain.lines), []
        for axis, matrices in enumerate(fixed.matrices):
            central = matrices[*(slice(size // 3, size - size // 3) for size in matrices.shape[:-2])]
            moves = jnp.moveaxis(fixed.moves, axis, 0).any(range(1, dim))
            modes.append(linalg.eig(jnp.where(moves[:, None] & moves[None], central.mean(range(dim - 1)), 0)))
        # Real arithmetic is several times faster. A pair of complex modes then only decays, as fast as it turns.
        rates = functools.reduce(jnp.add, jnp.meshgrid(*(abs(values) for values, _ in modes), indexing="ij"))
        to_nodes = [vectors.real + vectors.imag for _, vectors in modes]
        gains = 1 / (jax.lax.stop_gradient(jnp.maximum(shift, chain.rate / 20)) + rates)
        return _Iterated(chain, shift, [linalg.inv(vectors) for vectors in to_nodes], to_nodes, gains)

    def backward(self, v: Values, whole: Values | None = None) -> Values:
        resting = jnp.where(self.chain.moves[None], 0, v)
        pushed = self.shift * (v - resting) + self.chain.apply(resting)
        return resting + self._solved(self.chain.apply, self._guess, pushed, whole)

    def forward(self, masses: Values, whole: Values | None = None) -> Values:
        moves = self.chain.moves[None]
        apply = lambda masses: jax.linear_transpose(lambda v: self.chain.apply(v), masses)(masses)[0]
        turned = dataclasses.replace(
            self, to_modes=[part.T for part in self.to_nodes], to_nodes=[part.T for part in self.to_modes]
        )
        visits = self._solved(
            apply, turned._guess, jnp.where(moves, masses, 0), None if whole is None else whole / self.shift
        )
        return jnp.where(moves, self.shift * visits, masses + apply(visits))

    def _guess(self, b: Values) -> Values:
        modes = along_each(self.to_modes, b) * self.gains[None]
        return jnp.where(self.chain.moves[None], along_each(self.to_nodes, modes), 0)

    def _solved(
        self, apply: Callable[[Values], Values], guess: Callable[[Values], Values], b: Values, whole: Values | None
    ) -> Values:
        """u on the states that move, where s u − `apply(u)` = b. It is NaN if the iteration stalls."""
        product = lambda u: guess(jnp.where(self.chain.moves[None], self.shift * u - apply(u), 0))
        rough = guess(b)
        squares = jax.lax.stop_gradient(rough if whole is None else whole) ** 2
        sizes = jnp.sqrt(squares.sum(range(1, b.ndim), keepdims=True))
        rough /= jnp.where(sizes > 0, sizes, 1)
        tolerance, norm = _RESIDUALS[b.dtype.name], lambda u: jnp.sqrt(jnp.sum(jax.lax.stop_gradient(u) ** 2))
        solved = kept_whole(jax.scipy.sparse.linalg.bicgstab)(
            product, rough, tol=0.0, atol=tolerance, maxiter=_ITERATIONS
        )[0]
        has_converged = norm(product(solved) - rough) <= _ACCEPTED * tolerance
        return nan_unless(has_converged, solved * jnp.where(sizes > 0, sizes, 1))
