"""The solve of the Fourier basis: a box with one periodic axis, along which the generator's coefficients are constant.

On exp(λξ) g(v), a derivative along that axis is a factor λ. So each frequency has a small equation of its own in the
other variable v, with the matrix A₀ + λA₁ + λ²A₂. The real part of λ takes out the growth of `f`, as the damping of
Carr and Madan does for a call. The sum over the frequencies, from `waves.py`, is returned as a Legendre series on a
box round the region.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from .. import loops
from ..arrays import Scalar, take
from ..model.box import Box
from ..model.equation import BackwardEquation
from ..tracing import compiling
from .basis import Basis, Expansions, Setup, check_size
from .in_box import as_grid, gauss_rules, node_counts, orders_of
from .plan import Plan
from .quadrature import Axis
from .series import Series, gauss_legendre, polynomials
from .walls import Walls
from .waves import Payoff, Readout, summed

_PANELS, _PANEL_NODES = 256, 20  # of the rule that projects `f`. A panel holds at most four waves.
# Frequencies are added until the rest are below this share of `rtol`, in the solution and in each check.
_TAIL_SHARES, _LOOSEST_RTOL = np.array([0.03, 0.1, 0.1]), 1e-3
_SAME = 0.6  # Coefficients are constant if they differ by less than this power of eps.
# Each solve averages the coefficients along the periodic axis with its own weights, exp(−fall · ξ²). So a derivative in
# a parameter that breaks the invariance differs between them, and is refused.
_FALLS = np.array([8.0, 0.0, 2.0])
_WORK_PER_CUBE = 1.6e-8  # of the order, for each propagator; see `jaxdual.budget`


class _Solve(NamedTuple):
    """The inputs of the solution or of one check."""

    order: Float[Array, ""]
    box: Box
    model_rules: Axis
    f_rules: Axis
    fall: Float[Array, ""]
    tail: Float[Array, ""]


def expand_in_strip(basis: Basis, plan: Plan, setup: Setup[Walls]) -> Expansions:
    """`Basis.expand`. It is NaN if the coefficients are constant along neither axis of the walls' map."""
    equation, walls, orders = setup.equation, setup.placement, orders_of(plan)
    check_size(equation, plan.lattice)
    rules_for = functools.partial(gauss_rules, basis, orders, walls, equation.region.faces, setup.behaviour.silent)
    nodes = node_counts(equation, plan.order)[0]
    rules = rules_for(setup.cuts.model, nodes), rules_for(setup.cuts.observable, nodes)
    return _propagate(
        basis, plan.placed(None), equation, walls, rules, setup.cuts.observable, setup.rtol, setup.allowance
    )


@functools.partial(compiling.jit, static_argnums=(0, 1))
@jax.default_matmul_precision("highest")
def _propagate(
    basis: Basis,
    plan: Plan,
    equation: BackwardEquation,
    walls: Walls,
    rules: tuple[Axis, Axis],
    kinks: Float[Array, "2 kinks"],
    rtol: Scalar,
    allowance: Scalar,
) -> Expansions:
    dtype, order, spans = walls.scale.dtype, plan.order, equation.times - equation.t0
    work_per_frequency = _WORK_PER_CUBE * len(spans) * (order + 1) ** 3 * len(_FALLS)
    most = allowance / work_per_frequency

    low, high = jax.lax.stop_gradient(equation.region.corners)
    around = Box((low + high) / 2, high - low, low, high)
    points, weights = (part.astype(dtype) for part in gauss_legendre(order + 1))
    nodes = around.position(np.stack([points, points]))
    fit = polynomials(basis, order, points) * weights[None] / 2

    def solve(own: _Solve) -> tuple[Float[Array, "outputs states"], Array]:
        along, matrices = _matrices(equation, own)
        xi = own.box.coordinate(nodes)
        table = polynomials(basis, order, xi[1 - along])
        payoff = _payoff(equation, own, along, kinks, xi[along].mean())
        values, count = summed(matrices, payoff, spans, Readout(xi[along], table), own.tail, most)
        values = jnp.where(along == 0, values, values.mT).reshape(-1, order + 1, order + 1)
        kept = jnp.where(np.arange(order + 1, dtype=dtype)[:, None] <= own.order, fit, 0)
        return jnp.einsum("ai,oij,bj->oab", kept, values, kept).reshape(len(values), -1), count

    tails = _TAIL_SHARES.astype(dtype) * jnp.minimum(rtol, _LOOSEST_RTOL)
    solves = _Solve(jnp.asarray(orders_of(plan), dtype), walls.boxes, *rules, jnp.asarray(_FALLS, dtype), tails)
    solved, frequencies = loops.map(solve, take(solves, slice(None if plan.checked else 1)))
    checks = solved[1:] if plan.checked else jnp.full_like(solved, jnp.nan)

    # Only the scale of `f` is read from its series, so a constant of that size stands in for it.
    size_of_f = jnp.abs(jax.vmap(equation.observable)(nodes.T)).max(0)
    initial = jnp.zeros((len(size_of_f), plan.lattice.size), dtype).at[:, 0].set(size_of_f)
    series = functools.partial(Series, frame=around, basis=basis, lattice=plan.lattice)
    work = frequencies.max().astype(dtype) * work_per_frequency
    check_boxes = jax.tree.map(lambda field: jnp.stack([field] * len(checks)), around)
    return Expansions(series(solved[0]), series(checks, frame=check_boxes), series(initial), work)


def _matrices(equation: BackwardEquation, own: _Solve) -> tuple[Int[Array, ""], Float[Array, "3 states states"]]:
    """The periodic axis, and A₀, A₁ and A₂. The box's own fields serve, without the terms of that axis's walls."""
    rules, grid = own.model_rules, as_grid(own.model_rules)
    terms = grid.fields(equation.dynamics, equation.t0, own.order)
    zero = jnp.zeros(grid.shape, rules.x.dtype)
    fields = jnp.stack([jnp.stack([terms.get((m, n), zero) for n in range(3)]) for m in range(3)])

    def averaged(fields: Float[Array, "3 3 along across"], axis: int) -> tuple[Array, Array]:
        """The fields for a unit weight along the axis, and whether they are the same at every node of it."""
        weights, xi = rules.weights[axis], own.box.coordinate(rules.x)[axis]
        is_inside = (weights > 0)[None, None, :, None]
        fields = jnp.where(is_inside, fields / jnp.where(weights > 0, weights, 1)[None, None, :, None], 0)
        shares = weights * jnp.exp(-own.fall * xi**2)
        mean = jnp.einsum("mnij,i->mnj", fields, shares / shares.sum())
        slack = np.finfo(mean.dtype).eps ** _SAME * jnp.abs(mean).max((0, 1), keepdims=True)
        differs = is_inside & ~(jnp.abs(fields - mean[:, :, None]) <= slack[:, :, None])
        return mean, ~differs.any() & ~rules.faces[axis].any()

    (first, along_first), (second, along_second) = averaged(fields, 0), averaged(fields.transpose(1, 0, 3, 2), 1)
    mean, along = jnp.where(along_first, first, jnp.where(along_second, second, jnp.nan)), jnp.where(along_first, 0, 1)
    across = take(rules, 1 - along)
    return along, jnp.einsum("aj,mnj,nbj->mab", across.tests, mean, across.tables)


def _payoff(equation: BackwardEquation, own: _Solve, along: Array, kinks: Array, center: Array) -> Payoff:
    dtype, across = center.dtype, take(own.f_rules, 1 - along)
    cuts = own.box.coordinate(jnp.where(jnp.isfinite(kinks), kinks, own.box.upper[:, None]))[along]
    edges = jnp.sort(jnp.append(np.linspace(-1, 1, _PANELS + 1, dtype=dtype), jnp.clip(cuts, -1, 1)))[:, None]
    points, shares = (part.astype(dtype)[None] for part in gauss_legendre(_PANEL_NODES))
    halves = jnp.diff(edges, axis=0) / 2
    xi, weights = (edges[:-1] + halves * (points + 1)).ravel(), (halves * shares).ravel() / 2

    def across_at(x: Array) -> Float[Array, "outputs states"]:
        states = jnp.where((np.arange(2) == along)[None], x, across.x[:, None])
        return jax.vmap(equation.observable)(states).T @ (across.tests * across.weights[None]).T

    values = loops.map(across_at, own.box.position(jnp.stack([xi, xi]))[along], batch_size=_PANELS)
    growth = jax.lax.stop_gradient(_growth(xi, jnp.abs(values).max((1, 2))))
    # No check could differ on an output that is constant here, whatever lies beyond the walls.
    is_flat = jnp.ptp(values, 0).max(-1) <= np.finfo(dtype).eps ** 0.5 * jnp.abs(values).max((0, 2))
    factors = jnp.where(is_flat.any(), jnp.nan, weights * jnp.exp(-growth * (xi - center)))
    return Payoff(xi, values * factors[:, None, None], growth, center)


def _growth(xi: Float[Array, " nodes"], sizes: Float[Array, " nodes"]) -> Float[Array, ""]:
    """The rate at which `f` grows at the upper end, or less if dividing by that would make the lower end the larger."""
    slope_from = lambda i: jnp.log(sizes[-1] / sizes[i]) / (xi[-1] - xi[i])
    rate = jnp.minimum(slope_from(jnp.searchsorted(xi, 0.95)), slope_from(0))
    return jnp.where(jnp.isfinite(rate) & (rate > 0), rate, 0)
