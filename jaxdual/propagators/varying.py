"""Solvers for a generator that depends on time. The backward equation runs from each end time back to the start."""

from collections.abc import Callable
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .. import linalg
from ..arrays import AnyArray, Scalar
from .stepping import Product, Solved, Vectors, adaptive, over_unit_interval

_MOST_STEPS = 20_000
_FIRST_STEP = 1 / 64  # of the longest


class Clock(NamedTuple):
    """The times of a solve."""

    t0: Float[AnyArray, ""]
    times: Float[AnyArray, " times"]
    cuts: Float[AnyArray, " cuts"]  # where the model has a jump or a kink, sorted and padded with infinity
    longest_step: Scalar = 1.0  # as a share of the whole time


class _Piece(NamedTuple):
    """A stretch of time within which the model has no jump or kink."""

    start: Array
    end: Array

    @property
    def length(self) -> Array:
        return self.end - self.start

    def time(self, share: Scalar) -> Array:
        """So far back from the end. The ends themselves are read a hair inside, on this piece's side of a jump."""
        t = self.end - share * self.length
        hair = jnp.minimum(8 * jnp.finfo(t.dtype).eps * (abs(self.start) + abs(self.end)), self.length / 2)
        return t + jax.lax.stop_gradient(jnp.clip(t, self.start + hair, self.end - hair) - t)


def runge_kutta(
    product_at: Callable[[Array], Product], v: Vectors, clock: Clock, tolerance: Scalar, stiff: bool
) -> Solved:
    """Adaptive Runge–Kutta steps, which are implicit if the system is `stiff`."""

    def advance(v: Vectors, piece: _Piece) -> Vectors:
        whole = clock.times.max() - clock.t0
        longest = jax.lax.stop_gradient(jnp.fmin(clock.longest_step * whole / piece.length, 1))
        return over_unit_interval(
            diffrax.ODETerm(lambda share, v, _: piece.length * product_at(piece.time(share))(v)),
            diffrax.Kvaerno5() if stiff else diffrax.Tsit5(),
            v,
            controller=adaptive(tolerance, longest),
            first_step=_FIRST_STEP * longest,
            max_steps=_MOST_STEPS,
        )[0]

    return _in_pieces(advance, v, clock)


def collocation(
    matrices_at: Callable[[Float[Array, " nodes"]], Float[Array, "nodes states states"]],
    v: Float[Array, "rows states"],
    clock: Clock,
    steps: Float[AnyArray, ""],
    nodes: Float[AnyArray, " nodes"],
) -> Solved:
    """So many equal implicit Runge–Kutta steps, for small systems.

    `nodes` are the shares of a step at which the equation holds, and end with 1. The values Yᵢ there solve the linear
    system Yᵢ − h Σⱼ aᵢⱼ Gⱼ Yⱼ = v, where Σⱼ aᵢⱼ integrates a polynomial from 0 to node i by its values at the nodes.
    """
    powers, size = np.arange(1, len(nodes) + 1, dtype=v.dtype)[None], len(nodes) * v.shape[-1]
    tableau = linalg.solve((nodes[:, None] ** (powers - 1)).T, (nodes[:, None] ** powers / powers).T).T

    def advance(v: Vectors, piece: _Piece) -> Vectors:
        def step(k: Array, v: Vectors) -> Vectors:
            scaled = piece.length / steps * matrices_at(piece.time((k.astype(v.dtype) + nodes) / steps))
            left_side = lambda y: y - jnp.einsum("ij,ojm->oim", tableau, jnp.einsum("jmn,ojn->ojm", scaled, y))
            blocks = tableau[:, None, :, None] * jax.lax.stop_gradient(scaled).swapaxes(0, 1)[None]
            inverse = linalg.solver(jnp.eye(size, dtype=v.dtype) - blocks.reshape(size, size))
            solve = lambda _, y: inverse(y.reshape(len(y), size).T).T.reshape(y.shape)
            return jax.lax.custom_linear_solve(left_side, jnp.repeat(v[:, None], len(nodes), 1), solve)[:, -1]

        return jax.lax.fori_loop(jnp.int32(0), steps.astype(jnp.int32), step, v)

    return _in_pieces(advance, v, clock)


def _in_pieces(advance: Callable[[Vectors, _Piece], Vectors], v: Vectors, clock: Clock) -> Solved:
    """Backward from each end time to the start, beginning afresh at each cut."""
    t0, cuts = jnp.asarray(clock.t0), clock.cuts

    def from_end(t: Array) -> Vectors:
        if not len(cuts):
            return advance(v, _Piece(t0, t))
        edges = jnp.concatenate([t0[None], jnp.where(cuts < t, jnp.where(cuts > t0, cuts, t0), t), t[None]])
        count = jnp.sum(cuts < t) + 1
        return jax.lax.fori_loop(0, count, lambda k, v: advance(v, _Piece(edges[count - k - 1], edges[count - k])), v)

    return jax.lax.map(from_end, clock.times)
