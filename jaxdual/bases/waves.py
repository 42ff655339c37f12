"""The sum over the frequencies of the Fourier basis, which ends once the rest are too small to matter.

In polynomials across the strip, a wave has the propagator exp(t(A₀ + λA₁ + λ²A₂)). That changes smoothly from one
frequency to the next, and ever more slowly as they rise. So the frequencies are taken in *octaves*, and in each the
propagator is computed at a few nodes and interpolated between them. An octave in which that is too rough is halved,
until at worst every frequency is a node.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from .. import loops
from ..arrays import AnyArray, Scalar, take
from ..propagators.constant import exponential_change
from .in_strip import Strip
from .payoff import Payoff, rest_after
from .series import polynomials

NODES = 8  # of an octave. The frequencies are also added up in blocks of so many.
MOST_FREQUENCIES = 1024
_CROWDING = np.sin(np.linspace(0, np.pi / 2, NODES)) ** 2  # Nodes crowd toward the ends, as Chebyshev's do.
_INTERPOLATION_SHARE = 0.2  # of the allowed tail, for each octave
_WORK_PER_CUBE = 4.8e-8  # of the order, for a propagator of the solution and of each check; see `jaxdual.budget`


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


def in_polynomials(strip: Strip) -> tuple[Float[Array, "times outputs along across"], Float[Array, ""]]:
    """The `Summation` for any coefficients and any `f`."""
    across, for_f, order = strip.across, take(strip.own.f_rules, 1 - strip.along), strip.plan.order
    matrices = jnp.einsum("aj,mnj,nbj->mab", across.tests, strip.terms, across.tables)
    payoff = strip.payoff(for_f.x, for_f.tests * for_f.weights[None], MOST_FREQUENCIES)
    readout = Readout(strip.xi[0], polynomials(strip.basis, order, strip.xi[1]))
    work_of_each = _WORK_PER_CUBE * len(strip.spans) * (order + 1) ** 3
    values, count = summed(matrices, payoff, strip.spans, readout, strip.own.tail, strip.allowance / work_of_each)
    return values, count.astype(values.dtype) * work_of_each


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
    rise, outputs = payoff.rise(readout.xi), payoff.coefficients.shape[1]
    coefficients = jnp.concatenate([payoff.coefficients.real, payoff.coefficients.imag], -1)

    def add_block(old: Sum, nodes: Float[Array, " nodes"], propagators: Array) -> Sum:
        k = (old.frequencies + block).astype(dtype)
        initial = jax.lax.dynamic_slice_in_dim(coefficients, old.frequencies, NODES)
        weights, for_error, error_scales = _interpolation(nodes, k)
        by_frequency = jnp.tensordot(weights, propagators, 1)
        parts = jnp.einsum("ktpjs,kos->tokpj", by_frequency, initial)
        error = jnp.einsum("tpjs,kos->tokpj", jnp.tensordot(for_error, propagators, 1), error_scales * initial)
        size_of = lambda parts: jax.lax.stop_gradient(jnp.abs(parts).sum(3).max(-1).sum(-1) * rise.max())

        phases = np.pi * k[:, None] * readout.xi[None]
        waves = jnp.stack([jnp.cos(phases), -jnp.sin(phases)], 1) * rise[None, None]
        count, latest = old.frequencies + NODES, jnp.concatenate([old.latest[1:], size_of(parts)[None]])
        rest = rest_after(latest[:2].sum(0), latest[2:].sum(0), count.astype(dtype) / (2 * NODES))
        rest = jnp.where(count < 2 * NODES, jnp.inf, rest)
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

    zeros = jnp.zeros((len(spans), outputs, len(readout.xi), readout.table.shape[1]), dtype)
    sizes = zeros[..., 0, 0]
    empty = Sum(jnp.int32(0), zeros, sizes, jnp.stack([sizes] * 4), sizes + 1, sizes)
    found, _, solved = loops.while_loop(is_running, add_octave, _Octaves(empty, jnp.int32(NODES), jnp.int32(0)))
    return jnp.where(found.is_short(tail) | (found.frequencies > MOST_FREQUENCIES), jnp.nan, found.values), solved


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
