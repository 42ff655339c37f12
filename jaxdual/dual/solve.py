"""The pure solve: given a plan, the expansion and the coarser ones that check it."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arguments import real_dtype
from ..program import Program, trace
from . import box, integrate, pilot, tails
from .generator import Generator, bands, entries, rescale
from .host import namespace
from .lattice import Lattice, Stencil, fingerprints, reach, rise
from .plan import Plan
from .polynomial import Polynomials, add_at
from .problem import Problem
from .reading import Reading, read
from .series import Frame, Series
from .thresholds import Cuts

MAX_NUMBERS = 100_000_000  # states × outputs × times
MAX_SQUARING = 3_000
MAX_FACTORISED = 8_000
_MAX_CLOSURE = 100_000
_MAX_TURNS = 150
_SHARED = 700  # states


class Expansions(NamedTuple):
    """Outputs run over times, then over the observable. `checks` has one more leading axis."""

    main: Series
    checks: Series
    initial: Series


def closure(reading: Reading, dim: int) -> Lattice | None:
    """The finite lattice that the dual process never leaves, if there is one."""
    stencil, start = reading.polynomials
    # A generator that raises the degree may still close, as for dY = X² dt beside a linear X.
    order = start.degree * (1 + rise(stencil)) ** (2 if dim <= 3 else 1)
    depth, limit = (10_000, _MAX_CLOSURE) if rise(stencil) == 0 else (64, 500)
    found = reach(stencil, tuple(start.monomials), dim, min(order, max(start.degree, 100)), depth, limit)
    return found[0] if found and found[1] else None


def reached(reading: Reading, dim: int, order: int, depth: int | None) -> Lattice:
    """The support of a `"reach"` plan for this model and observable."""
    if depth is None:
        lattice = closure(reading, dim)
        if lattice is None:
            raise ValueError("`plan` is for a lattice that closes, and this one doesn't: make a new plan.")
        return lattice
    stencil, f = reading.polynomials
    found = reach(stencil, tuple(f.monomials), dim, order, depth)
    if found is None:
        raise ValueError(f"The lattice of order {order} that `f` reaches is too large for memory. Lower `order`.")
    return found[0]


def closes(reading: Reading, plan: Plan) -> bool:
    """Whether the lattice of a monomial or Hermite plan holds the whole dual process."""
    stencil, start = reading.polynomials
    holds_f = rise(stencil) == 0 and start.degree <= plan.order
    return plan.depth is None and (plan.lattice.truncation == "reach" or holds_f)


def on_lattice(problem: Problem, plan: Plan, placement: Any, cuts: Array, reading: Reading | None = None) -> Expansions:
    """Monomial or Hermite expansions. The checks are the same lattice with its outer states masked."""
    origin, scale = placement
    reading = reading or read(problem, origin)
    hermite, dim, start = plan.basis == "hermite", problem.dim, reading.polynomials[1]
    stencil, values = reading.generator  # type: ignore[misc]
    lattice = reached(reading, dim, plan.order, plan.depth) if plan.lattice.truncation == "reach" else plan.lattice
    _check_size(problem, lattice)
    closed = closes(reading, plan)
    if not all(problem.finite) and lattice.size > MAX_SQUARING:
        raise ValueError(f"`t=inf` needs a dense matrix, and {lattice.size:,} states are too large ({MAX_SQUARING:,}).")
    # Other scales round differently, so the checks see rounding too.
    factors = np.array([1, 0.98, 1.03] if hermite and not closed else [1, 0.9], real_dtype())
    factors = factors if plan.checked else factors[:1]
    scales = factors[:, None] * scale
    mask = np.ones(lattice.size, bool) if closed else coarser(reading, lattice, plan.depth)
    masks = np.stack([np.ones_like(mask)] + [mask] * (len(factors) - 1))[:, None].astype(real_dtype())
    v = namespace(start.values, scales).stack([initial(start, lattice, hermite, s) for s in scales])
    if problem.varies:
        values = trace(lambda t: read(problem, origin, t).generator.values, np.zeros((), real_dtype()))  # type: ignore[union-attr]
    dense = not all(problem.finite) or lattice.size <= (600 if closed or dim == 1 else 64)
    shapes = dict(stencil=stencil, lattice=lattice, basis=plan.basis, finite=_pattern(problem), dense=dense)
    return _lattice_solve(values, v, masks, origin, scales, _clock(problem, cuts), **shapes)


def _clock(problem: Problem, cuts: Array) -> integrate.Clock:
    return integrate.Clock(problem.t0, problem.times, cuts, tails.pace(problem.bare()) if problem.varies else 1.0)


def _pattern(problem: Problem) -> tuple[bool, ...] | None:
    return None if all(problem.finite) else problem.finite


def _check_size(problem: Problem, lattice: Lattice) -> None:
    outputs = problem.observable.code.jaxpr.outvars[0].aval.size * len(problem.times)
    if outputs * lattice.size > MAX_NUMBERS:
        raise ValueError(
            f"{outputs:,} outputs and times on {lattice.size:,} states are too large for memory "
            f"(limit {MAX_NUMBERS:,} coefficients). Ask for fewer at once."
        )


def coarser(reading: Reading, lattice: Lattice, depth: int | None) -> np.ndarray:
    """The states of a check. It stops at least one jump short, or a symmetry could make it agree exactly."""
    stencil = reading.polynomials[0]
    if depth is not None:
        smaller = reached(reading, lattice.dim, lattice.order - max(1, rise(stencil)), depth - 1)
        return np.isin(fingerprints(lattice.indices), fingerprints(smaller.indices))
    jump = max([1, rise(stencil)] + [p - dict(b).get(axis, 0) for a, b in stencil for axis, p in a])
    sizes = lattice.indices.max(1) if lattice.truncation == "axis" else lattice.indices.sum(1)
    return sizes <= lattice.order - max(jump, round(lattice.order / 5))


def initial(f: Polynomials, lattice: Lattice, hermite: bool, scale: Any) -> Any:
    """Equation (14) for any polynomial: f is the operator "multiply by f" applied to the constant function."""
    stencil = tuple((monomial, ()) for monomial in f.monomials)
    if len({band.term for band in bands(stencil, lattice, False, 1)}) < len(stencil):
        raise ValueError(f"`f` has degree {f.degree}, which a lattice of `order` {lattice.order} can't hold.")
    terms, rows, _, values = entries(bands(stencil, lattice, hermite, 1), rescale(stencil, f.values, scale))
    return (
        add_at(f.size * lattice.size, f.elements[terms] * lattice.size + rows, values)
        .reshape(f.size, -1)
        .astype(real_dtype())
    )


@functools.partial(jax.jit, static_argnames=("stencil", "lattice", "basis", "finite", "dense"))
@jax.default_matmul_precision("highest")
def _lattice_solve(
    values: Array | Program,
    v: Array,
    masks: Array,
    origin: Array,
    scales: Array,
    clock: integrate.Clock,
    *,
    stencil: Stencil,
    lattice: Lattice,
    basis: str,
    finite: tuple[bool, ...] | None,
    dense: bool,
) -> Expansions:
    t0, times = clock.t0, clock.times

    def generators(values: Array) -> Generator:
        return Generator(jax.vmap(lambda s: rescale(stencil, values, s))(scales), stencil, lattice, basis == "hermite")

    def operator(values: Array) -> integrate.Operator:
        members = generators(values)
        return lambda v: masks * jax.vmap(Generator.apply)(members, v)

    def by_squaring(generator: Generator, v: Array, mask: Array, stretch: Any) -> Array:
        matrix, spans = mask.T * generator.dense(), times - t0
        if finite is not None:  # As long as rounding allows, judged by a rate that the scale doesn't change.
            rate = jax.lax.stop_gradient(jnp.sqrt(jnp.abs(matrix * matrix.T).max()))
            spans = jnp.where(np.array(finite), spans, stretch * jnp.finfo(v.dtype).eps ** -0.7 / rate)
        return integrate.squaring(matrix, v, spans)

    if isinstance(values, Program):
        solved = integrate.varying(lambda t: operator(values(t)), masks * v, clock, step_tolerance(1e-11), False)
    elif dense:
        stretches = np.linspace(1, 0.6, len(v), dtype=v.dtype)
        solved = jax.vmap(by_squaring, out_axes=1)(generators(values), masks * v, masks, stretches)
    else:
        work = 16 * v[..., 0].size * sum(len(band.rows) for band in bands(stencil, lattice, basis == "hermite"))
        solved = integrate.taylor(operator(values), masks * v, times - t0, int(np.clip(1e10 / (work + 1), 100, 20_000)))
    if basis == "monomial":  # One scale for all, so that coefficients can be compared.
        solved *= (scales[0, 0] / scales[:, :1, None]) ** lattice.indices.sum(1).astype(v.dtype)
        scales = jnp.broadcast_to(scales[0], scales.shape)
    if finite is not None:
        solved = solved.at[:, 0].set(_settled(solved[:, 0], ~np.array(finite)))
    frames = Frame(jnp.broadcast_to(origin, scales.shape), scales, 0 * scales, 0 * scales)
    return gathered(solved, v[0], frames, basis, lattice)


def gathered(solved: Array, start: Array, frames: Frame, basis: str, lattice: Lattice) -> Expansions:
    """From coefficients `(times, solves, outputs, states)`, where the first solve is the main one."""
    if solved.shape[1] == 1:  # No check was solved, so one stands in that nothing can pass.
        solved, frames = jnp.concatenate([solved, jnp.full_like(solved, jnp.nan)], 1), _part(frames, np.zeros(2, int))
    first, rest = _part(frames, 0), _part(frames, slice(1, None))
    return Expansions(
        Series(solved[:, 0].reshape(-1, lattice.size), first, basis, lattice),
        Series(solved[:, 1:].swapaxes(0, 1).reshape(len(rest.scale), -1, lattice.size), rest, basis, lattice),
        Series(start, first, basis, lattice),
    )


def _settled(coefficients: Array, late: Any) -> Array:
    """Only the constant term at the `late` times. The checks keep the rest, and so show whether it has died out."""
    return jnp.where(late[:, None, None] & (np.arange(coefficients.shape[-1]) > 0), 0, coefficients)


def step_tolerance(double: float) -> float:
    return double if real_dtype() == np.float64 else 1e-6


def in_box(problem: Problem, plan: Plan, placement: Any, cuts: Cuts, silent: Array) -> Expansions:
    """Legendre expansions. One check has a lower order, and the other nearer walls as well."""
    _check_size(problem, plan.lattice)
    orders = plan.order, max(0, min(plan.order - 2, round(0.72 * plan.order)))
    clock, domain = _clock(problem, cuts.times), problem.region.faces
    model_nodes, observable_nodes = quadrature_nodes(problem, plan.order)
    v = _projections(
        problem.observable, box.grids(placement, domain, silent, cuts.observable, orders, observable_nodes)
    )
    grids = box.grids(placement, domain, silent, cuts.model, orders, model_nodes)
    return _box_solve(
        dataclasses.replace(problem, observable=None), v, placement, grids, clock, orders, plan.dense, plan.checked
    )


def quadrature_nodes(problem: Problem, order: int) -> tuple[int, int]:
    """The nodes on each axis of a box, for the model and for `f`.

    They are enough for two polynomials and a smooth coefficient, or many where they are cheap.
    """
    enough = order * 3 // 2 + 2
    many = max(enough, {1: 1024, 2: 256, 3: 48}[problem.dim])
    return many if problem.dim == 1 and not problem.varies else enough, many


@jax.jit
@jax.default_matmul_precision("highest")
def _projections(observable: Program, grids: box.Axis) -> Array:
    return jax.vmap(lambda grid: box.project(observable, box.split(grid)))(grids)


@functools.partial(jax.jit, static_argnames=("orders", "dense", "checked"))
@jax.default_matmul_precision("highest")
def _box_solve(
    problem: Problem,
    v: Array,
    placement: Array,
    grids: box.Axis,
    clock: integrate.Clock,
    orders: tuple[int, int],
    dense: bool,
    checked: bool,
) -> Expansions:
    (order, lower_order), frames = orders, box.frames(placement)
    dim, finite = problem.dim, np.array(problem.finite)
    spans, late = jnp.where(finite, problem.times - problem.t0, 0), jnp.asarray(~finite)
    factorised = dense and dim > 1 and not problem.varies
    # The plan may come from other parameters, so the flow's rate of turning is also read here.
    rate = jnp.maximum(placement[9, 0], pilot.frequency(problem, problem.region.probes(16)) if factorised else 0)
    turns = jax.lax.stop_gradient(rate * spans.max())
    if factorised and not problem.discounted:
        # Stop after many turns. If the solution is constant by then it stays so, and if not the checks disagree.
        longest = jax.lax.stop_gradient(spans.max()) * jnp.minimum(1, _MAX_TURNS / turns)
        late, spans, turns = (
            late | (spans > longest),
            jnp.where(spans > longest, longest, spans),
            jnp.minimum(turns, _MAX_TURNS),
        )

    def solve(size: int, n: Array, grid: box.Axis, v: Array, fields: box.Fields) -> Array:
        """At order `n`, on arrays of the order `size`."""
        axes, v = box.split(grid, size), v[:, *[slice(size + 1)] * dim].reshape(len(v), -1)
        if problem.varies:
            operator = lambda t: functools.partial(box.apply, axes, box.fields(problem, t, n, axes))
            tolerance = step_tolerance(1e-9) * jnp.where(n == order, 1, 8).astype(v.dtype)
            return integrate.varying(operator, v, clock, tolerance, dim == 1)
        if not dense:
            return integrate.taylor(
                functools.partial(box.apply, axes, fields), v, spans, int(np.clip(2e8 / v.size, 500, 5000))
            )
        matrix = box.dense(axes, fields)
        if not finite.any():
            solved = jnp.zeros((len(finite), *v.shape), v.dtype)
        elif factorised:
            # An L-stable step erases an oscillation that it doesn't resolve, so the steps follow the flow's turns.
            solved = integrate.resolvent(matrix, v, spans, jnp.ceil((order / 6 + turns * 0.7) * n / order))
        else:
            solved = integrate.squaring(matrix, v, spans)
        return solved if finite.all() else jnp.where(finite[:, None, None], solved, integrate.averaged(matrix, v))

    own = np.array([order, lower_order, lower_order], v.dtype)
    members = own, grids, v, jax.vmap(lambda n, grid: box.fields(problem, problem.t0, n, box.split(grid)))(own, grids)
    lattice, smaller = Lattice(dim, order, "axis"), Lattice(dim, lower_order, "axis")
    if not checked:  # Checks stand in that nothing can pass.
        main = solve(order, *_part(members, 0))
        checks = jnp.full((2, *main.shape[:-1], smaller.size), jnp.nan, main.dtype)
    elif lattice.size <= _SHARED or problem.varies:  # One program for all three compiles sooner.
        solved, smaller = jax.lax.map(lambda member: solve(order, *member), members), lattice
        main, checks = solved[0], solved[1:]
    else:
        main = solve(order, *_part(members, 0))
        checks = jax.lax.map(lambda member: solve(lower_order, *member), _part(members, slice(1, None)))
    return Expansions(
        Series(_settled(main, late).reshape(-1, lattice.size), _part(frames, 0), "legendre", lattice),
        Series(checks.reshape(2, -1, smaller.size), _part(frames, slice(1, None)), "legendre", smaller),
        Series(v[0].reshape(-1, lattice.size), _part(frames, 0), "legendre", lattice),
    )


def _part(tree: Any, rows: Any) -> Any:
    return jax.tree.map(lambda a: a[rows], tree)
