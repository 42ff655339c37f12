"""The generator of jumps on a line of elements: λ E[u(x + s) − u(x)] at each node."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from .. import loops
from ..arrays import Scalar, matmul
from ..model.jumps import Jumps
from .elements import rule_of
from .lines_of_nodes import Line, Pair

_CUTS = np.linspace(-8, 8, 9)  # of a mark. Beyond them lies a chance of 1e-15.
_POINTS = 8  # of the Gauss rule between two cuts
_HALVINGS = 24  # They narrow a cut to 1e-6, and a step of Newton's method does the rest.


def jump_matrix(line: Line, jumps: Jumps, t: Scalar, params: PyTree, keeps: Pair) -> Float[Array, "nodes nodes"]:
    """A jump that would cross a wall ends on it if that `keeps` paths, and otherwise just inside."""
    nodes, elements = jnp.asarray(line.nodes), line.elements
    rates = jax.vmap(lambda x: jumps.rates(t, x[None], params))(nodes)
    rates = jnp.where(rates > 0, rates, 0)

    def law_after(x: Array, jump: Array) -> Float[Array, " values"]:
        end_at = lambda z: x + jumps.sizes(t, x[None], params, z[None][: jumps.marks])[jump, 0]
        z, weights = (
            _marks(jax.vmap(end_at), jnp.asarray(elements.edges)) if jumps.marks else (0 * x[None], 1 + 0 * x[None])
        )
        ends = jax.vmap(end_at)(z)
        on_walls = jnp.stack([ends <= elements.edges[0], ends >= elements.edges[-1]]) & keeps[:, None]
        own, local = elements.local_reading(line.size, ends)
        inside = jnp.zeros((elements.number, line.size), x.dtype)
        inside = inside.at[own].add(jnp.where(on_walls.any(0), 0, weights)[:, None] * local)
        lower, upper = jnp.where(on_walls, weights[None], 0).sum(1)
        return jnp.concatenate([lower[None], inside.ravel(), upper[None]])

    laws = jax.vmap(jax.vmap(law_after, (None, 0)), (0, None))(nodes, jnp.arange(rates.shape[1]))
    arrivals = matmul((rates[..., None] * laws).sum(1), line.stored)
    return arrivals - jnp.diag(arrivals.sum(1))


def _marks(ends_at: Callable[[Array], Array], edges: Float[Array, " edges"]) -> tuple[Array, Array]:
    """Nodes and weights for a standard normal mark, cut wherever the jump ends on an edge between two elements.

    The cuts are right for a size that rises or falls with its mark. For another they do no harm.
    """
    low, high = (jnp.full_like(edges, end) for end in _CUTS[[0, -1]])
    is_rising = ends_at(high) > ends_at(low)

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bounds[0] + bounds[1]) / 2
        is_short = (ends_at(middle) < edges) == is_rising
        return jnp.where(is_short, middle, bounds[0]), jnp.where(is_short, bounds[1], middle)

    low, high = loops.fori_loop(0, _HALVINGS, halve, (low, high))
    # Newton's step moves each cut with the parameters, as Leibniz's rule asks where a solution has a step at a wall.
    before, after = ends_at(low) - edges, ends_at(high) - edges
    is_crossed = before * after < 0
    slope = jax.lax.stop_gradient(jnp.where(is_crossed, (after - before) / (high - low), 1))
    cuts = jnp.sort(jnp.append(low - jnp.where(is_crossed, before, 0) / slope, _CUTS.astype(edges.dtype)))

    rule, halves = rule_of(_POINTS, edges.dtype), jnp.diff(cuts)[:, None] / 2
    z = cuts[:-1, None] + halves * (rule.nodes[None] + 1)
    return z.ravel(), (halves * rule.weights[None] * jax.scipy.stats.norm.pdf(z)).ravel()
