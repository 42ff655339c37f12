"""The solve of the bases of waves: a box with one periodic axis, along which the generator's coefficients are constant.

On exp(λξ) g(v), a derivative along that axis is a factor λ. So each frequency has a small equation of its own in the
other variable v. The real part of λ takes out the growth of `f`, as the damping of Carr and Madan does for a call.
`waves.py` solves those equations in polynomials, and `riccati.py` in closed form. The sum over the frequencies is
returned as a Legendre series on a box round the region.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from .. import loops
from ..arrays import AnyArray, Scalar, take
from ..model.box import Box
from ..model.equation import BackwardEquation
from ..tracing import compiling
from .basis import Basis, Expansions, Setup, check_size
from .in_box import as_grid, gauss_rules, node_counts, orders_of
from .payoff import Payoff, transformed
from .plan import Plan
from .quadrature import Axis
from .series import Series, gauss_legendre, polynomials
from .walls import Walls

# Frequencies are added until the rest are below this share of `rtol`, in the solution and in each check.
_TAIL_SHARES, _LOOSEST_RTOL = np.array([0.03, 0.1, 0.1]), 1e-3
SAME = 0.6  # Coefficients are the same if they differ by less than this power of eps.
# Each solve averages the coefficients along the periodic axis with its own weights, exp(−fall · ξ²). So a derivative in
# a parameter that breaks the invariance differs between them, and is refused.
_FALLS = np.array([8.0, 0.0, 2.0])


class _Solve(NamedTuple):
    """The inputs of the solution or of one check."""

    order: Float[Array, ""]
    box: Box
    model_rules: Axis
    f_rules: Axis
    fall: Float[Array, ""]
    tail: Float[Array, ""]


class Strip(NamedTuple):
    """What the solution or one check has to sum over the frequencies."""

    basis: Basis
    plan: Plan
    equation: BackwardEquation
    own: _Solve
    along: Int[Array, ""]  # the periodic axis
    terms: Float[Array, "3 3 nodes"]  # the coefficients of m derivatives along and n across, times the weights across
    kinks: Float[Array, "2 kinks"]  # of `f`
    starts: Float[Array, "2 order+1"]  # on each axis, the nodes at which the solution is wanted
    allowance: Scalar

    @property
    def across(self) -> Axis:
        """The rule that `terms` are given on."""
        return take(self.own.model_rules, 1 - self.along)

    @property
    def spans(self) -> Float[Array, " times"]:
        return jnp.asarray(self.equation.times - self.equation.t0)

    @property
    def xi(self) -> Float[Array, "2 order+1"]:
        """The coordinates of the `starts` along the strip, and then across it."""
        return self.own.box.coordinate(self.starts)[jnp.stack([self.along, 1 - self.along])]

    def payoff(
        self, nodes: Float[AnyArray, " nodes"], tests: Float[AnyArray, "states nodes"], frequencies: int
    ) -> Payoff:
        """The waves of `f`, which is read at these `nodes` across the strip and summed against each of the `tests`."""
        box, along = self.own.box, self.along

        def tested(xi: Float[Array, ""]) -> Float[Array, "outputs states"]:
            x = take(box, along).position(xi[None])[0]
            states = jnp.where((np.arange(2) == along)[None], x, nodes[:, None])
            return jax.vmap(self.equation.observable)(states).T @ tests.T

        kinks = box.coordinate(jnp.where(jnp.isfinite(self.kinks), self.kinks, box.upper[:, None]))[along]
        return transformed(tested, kinks, self.xi[0].mean(), frequencies)


# It gives the solution at the starts, or NaN where it can't be had; and the work done.
Summation = Callable[[Strip], tuple[Float[Array, "times outputs along across"], Float[Array, ""]]]


def expand_in_strip(basis: Basis, summation: Summation, plan: Plan, setup: Setup[Walls]) -> Expansions:
    """`Basis.expand`. It is NaN if the coefficients are constant along neither axis of the walls' map."""
    equation, walls, orders = setup.equation, setup.placement, orders_of(plan)
    check_size(equation, plan.lattice)
    rules_for = functools.partial(gauss_rules, basis, orders, walls, equation.region.faces, setup.behaviour.silent)
    nodes = node_counts(equation, plan.order)[0]
    rules = rules_for(setup.cuts.model, nodes), rules_for(setup.cuts.observable, nodes)
    layout, kinks = plan.placed(None), setup.cuts.observable
    return _propagate(basis, summation, layout, equation, walls, rules, kinks, setup.rtol, setup.allowance)


@functools.partial(compiling.jit, static_argnums=(0, 1, 2))
@jax.default_matmul_precision("highest")
@jax.numpy_dtype_promotion("standard")  # Waves mix real numbers with complex ones.
def _propagate(
    basis: Basis,
    summation: Summation,
    plan: Plan,
    equation: BackwardEquation,
    walls: Walls,
    rules: tuple[Axis, Axis],
    kinks: Float[Array, "2 kinks"],
    rtol: Scalar,
    allowance: Scalar,
) -> Expansions:
    dtype, order = walls.scale.dtype, plan.order
    low, high = jax.lax.stop_gradient(equation.region.corners)
    around = Box((low + high) / 2, high - low, low, high)
    points, weights = (part.astype(dtype) for part in gauss_legendre(order + 1))
    nodes = around.position(np.stack([points, points]))
    fit = polynomials(basis, order, points) * weights[None] / 2

    def solve(own: _Solve) -> tuple[Float[Array, "outputs states"], Array]:
        along, terms = _terms(equation, own)
        values, work = summation(Strip(basis, plan, equation, own, along, terms, kinks, nodes, allowance))
        values = jnp.where(along == 0, values, values.mT).reshape(-1, order + 1, order + 1)
        kept = jnp.where(np.arange(order + 1, dtype=dtype)[:, None] <= own.order, fit, 0)
        return jnp.einsum("ai,oij,bj->oab", kept, values, kept).reshape(len(values), -1), work

    tails = _TAIL_SHARES.astype(dtype) * jnp.minimum(rtol, _LOOSEST_RTOL)
    solves = _Solve(jnp.asarray(orders_of(plan), dtype), walls.boxes, *rules, jnp.asarray(_FALLS, dtype), tails)
    solved, works = loops.map(solve, take(solves, slice(None if plan.checked else 1)))
    checks = solved[1:] if plan.checked else jnp.full_like(solved, jnp.nan)

    # Only the scale of `f` is read from its series, so a constant of that size stands in for it.
    size_of_f = jnp.abs(jax.vmap(equation.observable)(nodes.T)).max(0)
    initial = jnp.zeros((len(size_of_f), plan.lattice.size), dtype).at[:, 0].set(size_of_f)
    series = functools.partial(Series, frame=around, basis=basis, lattice=plan.lattice)
    check_boxes = jax.tree.map(lambda field: jnp.stack([field] * len(checks)), around)
    return Expansions(series(solved[0]), series(checks, frame=check_boxes), series(initial), works.max())


def _terms(equation: BackwardEquation, own: _Solve) -> tuple[Int[Array, ""], Float[Array, "3 3 nodes"]]:
    """The periodic axis, and `Strip.terms`. The box's own fields serve, without the terms of that axis's walls."""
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
        slack = np.finfo(mean.dtype).eps ** SAME * jnp.abs(mean).max((0, 1), keepdims=True)
        differs = is_inside & ~(jnp.abs(fields - mean[:, :, None]) <= slack[:, :, None])
        return mean, ~differs.any() & ~rules.faces[axis].any()

    (first, along_first), (second, along_second) = averaged(fields, 0), averaged(fields.transpose(1, 0, 3, 2), 1)
    return jnp.where(along_first, 0, 1), jnp.where(along_first, first, jnp.where(along_second, second, jnp.nan))
