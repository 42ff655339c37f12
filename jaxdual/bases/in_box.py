"""The solve of the Legendre basis. One check has a lower order, and the other has nearer walls as well."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from .. import linalg, loops
from ..analysis.lattice import Lattice
from ..analysis.particles import turning_rate
from ..arrays import Flag, Scalar, matmul, namespace, on_host, take
from ..model.box import WALL_ROUNDINGS, Box
from ..model.equation import BackwardEquation
from ..propagators.constant import averaged, rational, squaring, taylor
from ..propagators.stepping import STEP_WORK, Stepped, Stepping, step_tolerance
from ..propagators.varying import Clock, backward
from ..tracing import compiling
from ..tracing.program import Program
from ..tracing.switches import has_switches
from .basis import Basis, Expansions, Setup, check_size, only_constant
from .plan import Plan
from .quadrature import Axis, Fields, Grid, GridOperator
from .series import Series, gauss_legendre, polynomials
from .walls import Walls

_CHECK_ORDER = 0.72  # as a share of the solution's
# By dimension, nodes on an axis that cost little beside the solve. They resolve what a smooth coefficient's don't.
_SPARE_NODES = {1: 1024, 2: 256, 3: 48}
_SPARE_PIECES = 4  # An axis that kinks cut into more pieces than this shares their spare nodes among all.
# An L-stable step erases an oscillation that it doesn't resolve, so the steps follow the radians that the flow turns
# through. They also rise with the order, so that both errors fall together.
_STEPS_PER_RADIAN, _ORDERS_PER_STEP = 0.7, 6
_FILTER_DEPTH, _FILTER_POWER = 12, 10  # e-folds at the highest degree, and how sharply they set in
_MOST_RADIANS = 150  # If the solution is constant by then it stays so, and if not the checks disagree.
_MOST_SHARED = 700  # states. Up to here one program serves all three solves, since compiling outweighs solving.
_TAYLOR_WORK = 2e8  # coefficients × steps, after which a solve on the grid gives up
_TAYLOR_STEPS = (500, 5000)  # the fewest and the most that it is allowed, whatever the work
_VARYING_TOLERANCE, _CHECK_LOOSENESS = 1e-9, 8  # of one time step. The checks' is looser, so they see that error too.
# Measured work (see `jaxdual.budget`): of the smallest solve; for the square and the cube of a matrix's size; for one
# node, output and polynomial of a product on the grid, by dimension; and for reading the model at one node.
_LEAST_WORK, _WORK_PER_ENTRY, _WORK_OF_FACTORS, _WORK_OF_SQUARING = 0.02, 1e-7, 2e-11, 4e-9
_WORK_PER_NODE, _WORK_OF_COEFFICIENTS = {1: 1e-9, 2: 1e-9, 3: 1.5e-9}, 3e-8
_OUTPUTS_PER_PASS = 20  # So many outputs cost as much again as the passes over the matrix do.


class _Shape(NamedTuple):
    """What a solve is compiled for, besides the model."""

    basis: Basis
    order: int
    check_order: int
    dense: bool
    checked: bool

    @property
    def orders(self) -> tuple[int, int, int]:
        return self.order, self.check_order, self.check_order


def orders_of(plan: Plan) -> tuple[int, int, int]:
    """Those of the solution and of its two checks."""
    check_order = max(0, min(plan.order - 2, round(_CHECK_ORDER * plan.order)))
    return plan.order, check_order, check_order


def expand_in_box(basis: Basis, plan: Plan, setup: Setup[Walls]) -> Expansions:
    """`Basis.expand`. The model and `f` each have rules of their own, cut at their own kinks."""
    equation, walls = setup.equation, setup.placement
    check_size(equation, plan.lattice)
    shape = _Shape(basis, *orders_of(plan)[:2], plan.dense, plan.checked)
    rules_for = functools.partial(
        gauss_rules, basis, shape.orders, walls, equation.region.faces, setup.behaviour.silent
    )
    model_nodes, f_nodes = node_counts(equation, plan.order)
    f_nodes = max(
        _enough_nodes(plan.order), f_nodes * _SPARE_PIECES // max(setup.cuts.observable.shape[1] + 1, _SPARE_PIECES)
    )
    initial = _projections(equation.observable, rules_for(setup.cuts.observable, f_nodes))
    if has_switches(equation.observable):
        initial = _filtered(initial, shape.orders, setup.behaviour.silent.any())
    model = dataclasses.replace(equation, observable=None)
    return _propagate(
        shape, model, initial, walls, rules_for(setup.cuts.model, model_nodes), setup.clock, setup.allowance
    )


@functools.partial(compiling.jit, static_argnums=1)
def _filtered(initial: Float[Array, "3 outputs *orders"], orders: tuple[int, ...], wanted: Flag) -> Array:
    """The projections of an `f` with a kink, with their highest terms faded out if that is `wanted`.

    A kink sends ripples through the whole box. Noise soon smooths them, but not at a face where it vanishes.
    """
    shares = np.arange(initial.shape[-1]) / np.maximum(orders, 1)[:, None]
    fading = jnp.where(wanted, np.exp(-_FILTER_DEPTH * shares**_FILTER_POWER).astype(initial.dtype), 1)
    for axis in range(2, initial.ndim):
        initial *= jnp.expand_dims(fading, [other for other in range(1, initial.ndim) if other != axis])
    return initial


def node_counts(equation: BackwardEquation, order: int) -> tuple[int, int]:
    """The nodes on each axis for the model, and for `f`."""
    enough = _enough_nodes(order)
    many = max(enough, _SPARE_NODES[equation.dim])
    return many if equation.dim == 1 and not equation.varies else enough, many


def _enough_nodes(order: int) -> int:
    """For the product of two polynomials and a smooth coefficient."""
    return order * 3 // 2 + 2


def _gauss_rules(
    basis: Basis, orders: tuple[int, int, int], walls: Walls, faces: Array, silent: Array, kinks: Array, nodes: int
) -> Axis:
    """Gauss rules of so many `nodes` between neighbouring `kinks`, with first axes for the three solves and the state.

    A check's tables and tests are zero past its order.
    """
    xp, dtype, boxes = namespace(walls, faces, kinks), walls.scale.dtype, walls.boxes
    xi, weights = _nodes(boxes, xp.where(xp.isfinite(kinks), kinks, walls.upper[:, None]), nodes)
    origin, scale, lower, upper = (field[..., None] for field in boxes)
    middle, half = (part[..., None] for part in boxes.span())
    angle, hair = middle + half * xi, lambda wall: np.finfo(dtype).eps * (abs(wall) + 1e-3 * scale)

    n = np.arange(orders[0] + 1)
    kept = (n <= np.array(orders)[:, None]).astype(dtype)[:, None, :, None]
    values = polynomials(basis, orders[0], xi) * kept
    # The derivative of polynomial m is the sum of √((2m + 1)(2n + 1)) times polynomial n, for n = m − 1, m − 3, ….
    derivative = np.sqrt(np.outer(2 * n + 1, 2 * n + 1)) * ((n[:, None] > n) & ((n[:, None] + n) % 2 == 1))
    derivatives = np.stack([np.eye(len(n)), derivative, derivative @ derivative]).astype(dtype)

    center = boxes.coordinate(walls.weight_center[:, None])
    gaussian = xp.exp(-walls.weight_fall[None, :, None] * ((xi - center) / (1 + abs(center))) ** 2)
    weighted = values * gaussian[..., None, :]
    mass = matmul(weighted * weights[..., None, :], values.swapaxes(-1, -2))
    mass += np.eye(len(n), dtype=dtype) * (1 - kept)  # The unused rows of a check must not make it singular.
    is_face = xp.stack([boxes.lower <= faces[:1], boxes.upper >= faces[1:]], -1)
    return Axis(
        x=xp.clip(origin + scale * xp.sinh(angle), lower + hair(lower), upper - hair(upper)),
        weights=weights,
        slope=scale * half * xp.cosh(angle),
        bend=half * xp.tanh(angle),
        tables=matmul(derivatives, values[:, :, None]),
        tests=linalg.solve_each(mass, weighted),
        stops=xp.broadcast_to(walls.stops, boxes.origin.shape),
        faces=is_face,
        silent=is_face & silent.T[None],
    )


gauss_rules = on_host(_gauss_rules, 0, 1, 6)


def _nodes(boxes: Box, kinks: Float[Array, "dim kinks"], count: int) -> tuple[Array, Array]:
    """The nodes in ξ and their weights, which sum to 1. The walls come first and last, with no weight."""
    xp, dtype, flat = namespace(boxes, kinks), boxes.scale.dtype, (*boxes.origin.shape, -1)
    points, weights = (part.astype(dtype).reshape(1, 1, 1, -1) for part in gauss_legendre(count))
    wall = xp.full((*boxes.origin.shape, 1), 1 - WALL_ROUNDINGS * np.finfo(dtype).eps, dtype)
    edges = xp.concatenate([-wall, xp.clip(boxes.coordinate(kinks), -wall, wall), wall], -1)[..., None]
    starts, halves = edges[..., :-1, :], xp.diff(edges, axis=-2) / 2
    xi = xp.concatenate([-wall, (starts + halves * (points + 1)).reshape(flat), wall], -1)
    return xi, xp.concatenate([0 * wall, (halves * weights).reshape(flat) / 2, 0 * wall], -1)


def as_grid(rules: Axis, order: int | None = None) -> Grid:
    """One solve's rules as a grid, with the polynomials up to `order`."""
    rows = slice(None if order is None else order + 1)
    rules = rules._replace(tables=rules.tables[:, :, rows], tests=rules.tests[:, rows])
    return Grid([take(rules, axis) for axis in range(len(rules.x))])


@compiling.jit
@jax.default_matmul_precision("highest")
def _projections(observable: Program, rules: Axis) -> Float[Array, "3 outputs *orders"]:
    return jax.vmap(lambda rules: as_grid(rules).project(observable))(rules)


class _Solve(NamedTuple):
    """The inputs of the solution or of one check."""

    order: Float[Array, ""]
    rules: Axis
    initial: Float[Array, " outputs *orders"]
    fields: Fields  # at the start


@functools.partial(compiling.jit, static_argnums=0)
@jax.default_matmul_precision("highest")
def _propagate(
    shape: _Shape,
    equation: BackwardEquation,
    initial: Array,
    walls: Walls,
    rules: Axis,
    clock: Clock,
    allowance: Scalar,
) -> Expansions:
    dynamics, dim, finite = equation.dynamics, equation.dim, np.array(equation.finite)
    is_factorised = shape.dense and dim > 1 and not equation.varies
    spans, late, radians = _time_spans(equation, walls, is_factorised)
    work_per_step = _work_per_step(equation, len(initial[0]), shape.order, rules.x.shape[-1])
    affordable = allowance / work_per_step

    def solve(size: int, own: _Solve) -> Stepped:
        """On arrays for the order `size`, which may be above the solve's own."""
        grid, v = as_grid(own.rules, size), own.initial[:, *[slice(size + 1)] * dim].reshape(len(own.initial), -1)
        if equation.varies:
            looseness = jnp.where(own.order == shape.order, 1, _CHECK_LOOSENESS).astype(v.dtype)
            product_at = lambda t: grid.operator(dynamics, t, own.order).apply
            stepping = Stepping(step_tolerance(_VARYING_TOLERANCE) * looseness, affordable, stiff=dim == 1)
            return backward(product_at, v, clock, stepping)
        operator = GridOperator(grid, own.fields)
        if not shape.dense:
            return taylor(
                operator.apply, v, spans, jnp.minimum(int(np.clip(_TAYLOR_WORK / v.size, *_TAYLOR_STEPS)), affordable)
            )
        matrix = operator.dense()
        if not finite.any():
            solved = jnp.zeros((len(finite), *v.shape), v.dtype)
        elif is_factorised:
            steps = (shape.order / _ORDERS_PER_STEP + _STEPS_PER_RADIAN * radians) * own.order / shape.order
            solved = rational(matrix, v, spans, jnp.ceil(steps))
        else:
            solved = squaring(matrix, v, spans)
        solved = solved if finite.all() else jnp.where(finite[:, None, None], solved, averaged(matrix, v)[None])
        return Stepped(solved, jnp.zeros((), v.dtype))

    orders = jnp.asarray(shape.orders, initial.dtype)
    fields = jax.vmap(lambda order, rules: as_grid(rules).fields(dynamics, equation.t0, order))(orders, rules)
    solves = _Solve(orders, rules, initial, fields)
    lattice, check_lattice = Lattice(dim, shape.order, "axis"), Lattice(dim, shape.check_order, "axis")
    if not shape.checked:  # Checks stand in that nothing can pass.
        main, steps = solve(shape.order, take(solves, 0))
        checks = jnp.full((2, *main.shape[:-1], check_lattice.size), jnp.nan, main.dtype)
    elif lattice.size <= _MOST_SHARED or equation.varies:
        solved, check_lattice = loops.map(functools.partial(solve, shape.order), solves), lattice
        main, checks, steps = solved.values[0], solved.values[1:], solved.steps[0]
    else:
        main, steps = solve(shape.order, take(solves, 0))
        checks = loops.map(functools.partial(solve, shape.check_order), take(solves, slice(1, None))).values
    check_boxes = take(walls.boxes, slice(1, None))
    return Expansions(
        Series(only_constant(main, late).reshape(-1, lattice.size), walls.box, shape.basis, lattice),
        Series(checks.reshape(2, -1, check_lattice.size), check_boxes, shape.basis, check_lattice),
        Series(initial[0].reshape(-1, lattice.size), walls.box, shape.basis, lattice),
        steps * work_per_step,
    )


def work_in_box(equation: BackwardEquation, plan: Plan) -> float:
    """`Basis.work`: forming and factorising the matrices, and the steps that use them."""
    states, outputs = plan.lattice.size, equation.outputs
    if not plan.dense or equation.varies:
        return _LEAST_WORK
    if equation.dim == 1:
        return _LEAST_WORK + len(equation.times) * states**3 * _WORK_OF_SQUARING
    return _LEAST_WORK + states**2 * (_WORK_PER_ENTRY * (1 + outputs / _OUTPUTS_PER_PASS) + states * _WORK_OF_FACTORS)


def _work_per_step(equation: BackwardEquation, outputs: int, order: int, nodes: int) -> float:
    """Of one adaptive step of the solution and of both its checks."""
    grid, size = nodes**equation.dim, order + 1
    product = grid * outputs * size * _WORK_PER_NODE[equation.dim]
    if not equation.varies:
        return STEP_WORK + 16 * product
    implicit = outputs * size * product + (outputs * size) ** 3 * _WORK_OF_FACTORS if equation.dim == 1 else 0
    return 30 * STEP_WORK + 12 * (product + grid * _WORK_OF_COEFFICIENTS) + implicit


def _time_spans(
    equation: BackwardEquation, walls: Walls, is_factorised: bool
) -> tuple[Float[Array, " times"], Bool[Array, " times"], Float[Array, ""]]:
    """How long to solve for each time; whether that is short of it; and the radians that the flow turns meanwhile."""
    finite = np.array(equation.finite)
    spans, late = jnp.where(finite, equation.times - equation.t0, 0), jnp.asarray(~finite)
    if not is_factorised:
        return spans, late, jnp.zeros_like(spans[0])
    # The plan may come from other parameters, so the flow's rate of turning is also read here.
    rate = jnp.maximum(walls.turning_rate.max(), turning_rate(equation, equation.region.probes(16)))
    radians = jax.lax.stop_gradient(rate * spans.max())
    if equation.dynamics.discounted:  # The solution never becomes constant.
        return spans, late, radians
    longest = jax.lax.stop_gradient(spans.max()) * jnp.minimum(1, _MOST_RADIANS / radians)
    is_cut = spans > longest
    return jnp.where(is_cut, longest, spans), late | is_cut, jnp.minimum(radians, _MOST_RADIANS)
