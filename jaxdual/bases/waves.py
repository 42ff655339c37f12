"""The sum over the frequencies of the Fourier basis, which ends once the rest are too small to matter.

The propagator exp(t(A₀ + λA₁ + λ²A₂)) changes smoothly from one frequency to the next, and ever more slowly as they
rise. So the frequencies are taken in *octaves*, and in each the propagator is computed at a few nodes and interpolated
between them. An octave in which that is too rough is halved, until at worst every frequency is a node.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from .. import loops
from ..arrays import AnyArray, Scalar
from ..propagators.constant import exponential_change

NODES = 8  # of an octave. The frequencies are also added up in blocks of so many.
MOST_FREQUENCIES = 1024
_CROWDING = np.sin(np.linspace(0, np.pi / 2, NODES)) ** 2  # Nodes crowd toward the ends, as Chebyshev's do.
_INTERPOLATION_SHARE = 0.2  # of the allowed tail, for each octave


class Payoff(NamedTuple):
    """`f` over exp(growth · (ξ − centre)): a Legendre series across the strip, at each node along it."""

    xi: Float[Array, " nodes"]
    weighted: Float[Array, "nodes outputs states"]
    growth: Float[Array, ""]
    center: Float[Array, ""]


class Readout(NamedTuple):
    """The nodes at which the solution is wanted."""

    xi: Float[Array, " along"]
    table: Float[Array, "states across"]  # the polynomials across the strip


class Sum(NamedTuple):
    """Over the frequencies so far, at the nodes of the result."""

    frequencies: Int[Array, ""]
    values: Float[Array, "times outputs along across"]
    size: Float[Array, "times outputs"]  # of all the terms, at the node where they are largest
    latest: Float[Array, "4 times outputs"]  # the same for each of the last blocks
    rest: Float[Array, "times outputs"]  # an estimate of the terms that are still to come
    roughness: Float[Array, "times outputs"]  # an estimate of the error of interpolation in this octave

    def allowed(self, tail: Array) -> Float[Array, "times outputs"]:
        return tail * jnp.abs(self.values).max((2, 3)) + np.finfo(self.size.dtype).eps * self.size

    def is_short(self, tail: Array) -> Array:
        return (self.rest > self.allowed(tail)).any()


class _Octaves(NamedTuple):
    found: Sum
    width: Int[Array, ""]  # of the next
    solved: Int[Array, ""]  # how many propagators have been computed


def summed(
    matrices: Float[Array, "3 states states"],
    payoff: Payoff,
    spans: Float[AnyArray, " times"],
    readout: Readout,
    tail: Array,
    most_solved: Scalar,
) -> tuple[Float[Array, "times outputs along across"], Int[Array, ""]]:
    """The solution, to a share `tail` of its size or else NaN; and how many propagators it took.

    Complex numbers are carried as their real and imaginary parts, end to end.
    """
    dtype, growth, block = readout.xi.dtype, payoff.growth, jnp.arange(NODES, dtype=jnp.int32)
    rise = jnp.exp(growth * (readout.xi - payoff.center))
    angles = np.pi * block.astype(dtype)[:, None] * payoff.xi[None]
    cosines, sines = _cosines_and_sines(angles)

    def projected(first: Array) -> Float[Array, "block 2 outputs states"]:
        """The waves of a block are those of the first block, turned. That spares most of the sines."""
        cosine, sine = _cosines_and_sines(np.pi * first.astype(dtype) * payoff.xi[None])
        waves = jnp.stack([cosines * cosine - sines * sine, -(sines * cosine + cosines * sine)], 1)
        return jnp.tensordot(waves, payoff.weighted, 1)

    def add_block(old: Sum, nodes: Float[Array, " nodes"], propagators: Array) -> Sum:
        k = (old.frequencies + block).astype(dtype)
        initial = projected(old.frequencies).swapaxes(1, 2).reshape(NODES, payoff.weighted.shape[1], -1)
        weights, for_error, error_scales = _interpolation(nodes, k)
        by_frequency = jnp.tensordot(weights, propagators, 1)
        parts = jnp.einsum("ktpjs,kos->tokpj", by_frequency, initial * jnp.where(k == 0, 1, 2)[:, None, None])
        error = jnp.einsum("tpjs,kos->tokpj", jnp.tensordot(for_error, propagators, 1), 2 * error_scales * initial)
        size_of = lambda parts: jax.lax.stop_gradient(jnp.abs(parts).sum(3).max(-1).sum(-1) * rise.max())

        phases = np.pi * k[:, None] * readout.xi[None]
        waves = jnp.stack([jnp.cos(phases), -jnp.sin(phases)], 1) * rise[None, None]
        count, latest = old.frequencies + NODES, jnp.concatenate([old.latest[1:], size_of(parts)[None]])
        # The rest is taken to fall geometrically, but no more slowly than 1/k², and is doubled in case it slows down.
        before, last = latest[:2].sum(0), latest[2:].sum(0)
        pairs = jnp.minimum(2 * last / jnp.maximum(before - last, 0), count.astype(dtype) / (2 * NODES))
        rest = jnp.where(count < 2 * NODES, jnp.inf, jnp.where(last > 0, pairs * last, 0))
        values = old.values + jnp.einsum("tokpj,kpi->toij", parts, waves)
        return Sum(count, values, old.size + latest[-1], latest, rest, old.roughness + size_of(error))

    def add_octave(old: _Octaves) -> _Octaves:
        first, width = old.found.frequencies, old.width
        nodes = (first + block).astype(dtype) + jnp.round((width - NODES).astype(dtype) * _CROWDING.astype(dtype))
        propagators = _propagators(matrices, growth, np.pi * nodes, spans, readout.table)
        found = loops.while_loop(
            lambda found: found.is_short(tail) & (found.frequencies < first + width),
            lambda found: add_block(found, nodes, propagators),
            old.found._replace(roughness=0 * old.found.size),
        )
        is_rough = (found.roughness > _INTERPOLATION_SHARE * found.allowed(tail)).any()
        kept = jax.tree.map(lambda old, new: jnp.where(is_rough, old, new), old.found, found)
        width = jnp.where(is_rough, width // 2, jnp.where(first == 0, width, 2 * width))
        return _Octaves(kept, width, old.solved + NODES)

    def is_running(old: _Octaves) -> Array:
        has_room = (old.found.frequencies < MOST_FREQUENCIES) & (old.solved.astype(dtype) < most_solved)
        return old.found.is_short(tail) & has_room

    zeros = jnp.zeros((len(spans), payoff.weighted.shape[1], len(readout.xi), readout.table.shape[1]), dtype)
    sizes = zeros[..., 0, 0]
    empty = Sum(jnp.int32(0), zeros, sizes, jnp.stack([sizes] * 4), sizes + 1, sizes)
    found, _, solved = loops.while_loop(is_running, add_octave, _Octaves(empty, jnp.int32(NODES), jnp.int32(0)))
    return jnp.where(found.is_short(tail) | (found.frequencies > MOST_FREQUENCIES), jnp.nan, found.values), solved


def _cosines_and_sines(angles: Array) -> tuple[Array, Array]:
    """XLA would otherwise compute them anew for each number that they go into."""
    return jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))


def _propagators(
    matrices: Float[Array, "3 states states"],
    growth: Float[Array, ""],
    omegas: Float[Array, " nodes"],
    spans: Float[AnyArray, " times"],
    table: Float[Array, "states across"],
) -> Float[Array, "nodes times 2 across 2*states"]:
    """For each frequency and time, the matrix from a wave's first coefficients to its last values across the strip."""
    (a0, a1, a2), omega, size = matrices[:, None], omegas[:, None, None], len(table)
    real, imaginary = a0 + growth * a1 + (growth**2 - omega**2) * a2, omega * (a1 + 2 * growth * a2)
    blocks = jnp.block([[real, -imaginary], [imaginary, real]])

    def at(t: Array) -> Array:
        whole = exponential_change(blocks, t) + jnp.eye(2 * size, dtype=table.dtype)[None]
        return jnp.einsum("aj,npas->npjs", table, whole.reshape(len(omegas), 2, size, -1))

    return loops.map(at, spans).swapaxes(0, 1)


def _interpolation(nodes: Float[Array, " nodes"], k: Float[Array, " block"]) -> tuple[Array, Array, Array]:
    """Lagrange's weights at each `k`; the weights of the highest divided difference; and what makes an error of that.

    The error is the next term of Newton's series, whose difference is taken to be no smaller on the scale of the nodes.
    """
    is_own, scale = np.eye(NODES, dtype=bool), (nodes[-1] - nodes[0]) / 4
    for_difference = 1 / jnp.where(is_own, 1, (nodes[:, None] - nodes[None]) / scale).prod(1)
    offsets = (k[:, None] - nodes[None]) / scale
    weights = jnp.where(is_own[None], 1, offsets[:, None]).prod(2) * for_difference[None]
    return weights, for_difference, offsets.prod(1)[:, None, None]
