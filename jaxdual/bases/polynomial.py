"""What the monomial and the Hermite basis share. Both need a polynomial model, whose generator is exact and sparse.

The checks are the same lattice with its outer states masked, at slightly different scales.
"""

import abc
import dataclasses
import functools
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from ..analysis.doubts import ABSORBED, ACTIVE_FACE, EXPLOSION, SPIKE, UNSEEN_WELL, Doubts
from ..analysis.facts import Facts
from ..analysis.lattice import Family, Lattice, Stencil, count, fingerprints, powers_of_z
from ..analysis.reading import Reading, Terms, read
from ..analysis.sight import LongRun
from ..analysis.spikes import has_unseen_spike
from ..arrays import AnyArray, Flag, Scalar, namespace, real_dtype, surely, take
from ..model.equation import BackwardEquation
from ..model.region import Vector
from ..propagators.constant import chebyshev, squaring, taylor
from ..propagators.stepping import FINEST_STEPS, STEP_WORK, Product, Solved, Stepping, step_tolerance
from ..propagators.varying import Clock, backward
from ..tracing import compiling
from ..tracing.polynomials import Polynomials, add_at, pick
from ..tracing.program import Program, trace
from ..tracing.tracers import in_any_member, known_values
from .basis import MAX_NUMBERS, Basis, Expansions, Setup, check_size, only_constant
from .generator import Generator, bands, entries, rescaled, terms_of
from .plan import Plan, Wishes
from .series import Frame, Series

MAX_SQUARED = 3_000  # states. `t=inf` squares a dense matrix some 40 times.
MOST_SEARCHED = 250_000  # states: a search goes no further, although a caller's `order` may

# Up to these many states a dense matrix is squared, which costs the same at any time and stiffness. The larger limit is
# for a closed lattice or one dimension, where the time may be long.
_DENSE, _DENSE_IF_LONG = 64, 600
_CHECK_SHORTFALL = 0.2  # the share of the order that a check lacks
_TAYLOR_WORK = 1e10  # multiplications, after which a sparse solve gives up
_TAYLOR_STEPS = (100, 20_000)  # the fewest and the most that it is allowed, whatever the work
# Once the fastest state decays by so many e-folds in the time, Chebyshev's series takes fewer products than Taylor's.
_STIFF = 150
_MOST_CHEBYSHEV = 1_000_000  # numbers. For several times it holds four times as many summands.
# Measured work: to build the operator, for one entry of a sparse product, and for the cube of a dense matrix's size.
_WORK_PER_STATE, _WORK_PER_MULTIPLICATION, _WORK_OF_SQUARING = 2e-5, 6e-10, 4e-9
_ORDERS_IN_MANY_DIMENSIONS = range(6, 40, 4)  # They are close together, since each multiplies the states many times.
# t = ∞ is taken as this power of 1/eps in the model's own time, after which rounding would build up. The checks stop at
# shares of that time down to the second number, which shows whether the solution has settled.
_LONGEST_POWER, _EARLIEST_STOP = 0.7, 0.6


@dataclasses.dataclass(frozen=True)
class PolynomialBasis(Basis[Frame]):
    """Polynomials of z = (x − origin) / scale, on which multiplying by z and differentiating are sparse."""

    placement_type = Frame
    family: ClassVar[Family]
    orders: ClassVar[dict[int, tuple[int, ...]]]  # the ladder for each dimension up to 3
    sees_one_well: ClassVar[bool]  # whether any second zero of the drift is a doubt over a long time

    def operator(self, terms: Terms, lattice: Lattice, scale: Vector) -> Generator:
        """The generator, from its terms about the basis's origin."""
        return Generator.of(rescaled(terms, scale), lattice, type(self).family)

    def project(self, f: Polynomials, lattice: Lattice, scale: Vector) -> Float[AnyArray, "outputs states"]:
        """Equation (14) for any polynomial: f is the operator "multiply by f" applied to the constant function."""
        stencil = tuple((monomial, ()) for monomial in f.monomials)
        if len(bands(stencil, lattice, powers_of_z, 1)) < len(stencil):
            raise ValueError(f"`f` has degree {f.degree}, which a lattice of `order` {lattice.order} can't hold.")
        found = bands(stencil, lattice, type(self).family, 1)
        terms = terms_of(found)
        band, rows, _, values = entries(found, pick(rescaled(Terms(stencil, f.values), scale).values, terms))
        places = f.elements[terms[band]] * lattice.size + rows
        return add_at(f.size * lattice.size, places, values).reshape(f.size, -1).astype(real_dtype())

    def obstacle(self, facts: Facts) -> str | None:
        return facts.reading.obstacle

    def ladder(self, facts: Facts, wishes: Wishes) -> Iterator[Plan]:
        if wishes.order is not None:
            yield Plan(self.name, Lattice(facts.dim, wishes.order, wishes.truncation or "axis"))
            return
        truncation = wishes.truncation or ("axis" if facts.dim < 3 else "total")
        for order in self.orders.get(facts.dim, _ORDERS_IN_MANY_DIMENSIONS):
            if order > facts.centred.f.degree and count(facts.dim, order, truncation) <= most_states(facts.given):
                yield Plan(self.name, Lattice(facts.dim, order, truncation))

    def hazards(self, facts: Facts) -> Doubts:
        """With polynomial `f` and noise that grows at most linearly, only an explosion can make a moment infinite."""
        return {EXPLOSION: facts.explodes(with_f=False)}

    def limitations(self, facts: Facts) -> Doubts:
        return {ACTIVE_FACE: facts.has_active_face}

    def work(self, facts: Facts, plan: Plan) -> float:
        size = plan.lattice.size
        return size * _WORK_PER_STATE + facts.given.stationary * size**3 * _WORK_OF_SQUARING

    def doubts(self, facts: Facts, plan: Plan, placement: Frame) -> Doubts:
        found = {SPIKE: has_unseen_spike(facts.equation)}
        if holds_dual_process(facts.centred, plan):
            return found
        run = facts.sight.long_run(self.sees_one_well)
        return found | {ABSORBED: facts.is_absorbed_in_the_end, UNSEEN_WELL: ~self.sees(run, facts, plan, placement)}

    @abc.abstractmethod
    def sees(self, run: LongRun, facts: Facts, plan: Plan, placement: Frame) -> Flag:
        """Whether the lattice sees all that the paths visit over a long time."""

    def f_scale(self, facts: Facts, plan: Plan) -> Float[AnyArray, " outputs"] | None:
        return None if holds_dual_process(facts.centred, plan) else facts.sight.long_run(self.sees_one_well).f_scale

    def check_scales(self, closed: bool) -> tuple[float, ...]:
        """The scale of each check, relative to the solution's. Other scales round differently, so they see rounding."""
        return (0.9,)

    def on_common_scale(self, solved: Array, scales: Array, lattice: Lattice) -> tuple[Array, Array]:
        """The coefficients `(times, solves, outputs, states)` and the scales in which the solves are returned."""
        return solved, scales

    def expand(self, plan: Plan, setup: Setup[Frame]) -> Expansions:
        equation, (origin, scale) = setup.equation, setup.placement
        is_centred = setup.centred is not None and np.array_equal(origin, equation.region.center)
        reading = setup.centred() if setup.centred and is_centred else read(equation, origin)
        lattice = reached(reading, plan.order, plan.depth) if plan.lattice.truncation == "reach" else plan.lattice
        check_size(equation, lattice)
        if equation.stationary and lattice.size > MAX_SQUARED:
            raise ValueError(
                f"`t=inf` needs a dense matrix, and {lattice.size:,} states are too large ({MAX_SQUARED:,})."
            )

        closed = holds_dual_process(reading, plan)
        factors = np.array([1, *(self.check_scales(closed) if plan.checked else ())], real_dtype())
        scales = factors[:, None] * scale[None]
        kept = np.ones(lattice.size, bool) if closed else coarser(reading, lattice, plan.depth)
        masks = np.stack([np.ones_like(kept)] + [kept] * (len(factors) - 1))[:, None].astype(real_dtype())
        projections = [self.project(reading.f, lattice, scale) for scale in scales]
        solves = _Solves(namespace(projections).stack(projections), masks, scales)

        values: AnyArray | Program = reading.terms.values
        if equation.varies:
            values = trace(lambda t: read(equation, origin, t).terms.values, np.zeros((), real_dtype()))
        dense = equation.stationary or lattice.size <= (_DENSE_IF_LONG if closed or equation.dim == 1 else _DENSE)
        shape = _Shape(self, reading.terms.stencil, lattice, equation.finite if equation.stationary else None, dense)
        if not (dense or closed or equation.varies) and real_dtype() == np.float64:
            terms = Terms(shape.stencil, known_values(reading.terms.values))
            is_stiff = (
                self.operator(terms, lattice, known_values(scale)).decay * known_values(equation.horizon) > _STIFF
            )
            shape = shape._replace(may_be_stiff=solves.initial.size <= _MOST_CHEBYSHEV and not surely(~is_stiff))
        return _propagate(shape, values, solves, origin, setup.clock, setup.allowance)

    def gathered(self, solved: Array, initial: Array, frames: Frame, lattice: Lattice) -> Expansions:
        """From coefficients `(times, solves, outputs, states)`, where the first solve is the main one."""
        if solved.shape[1] == 1:  # No check was solved, so one stands in that nothing can pass.
            solved, frames = (
                jnp.concatenate([solved, jnp.full_like(solved, jnp.nan)], 1),
                take(frames, np.zeros(2, int)),
            )
        main, checks = take(frames, 0), take(frames, slice(1, None))
        return Expansions(
            Series(solved[:, 0].reshape(-1, lattice.size), main, self, lattice),
            Series(solved[:, 1:].swapaxes(0, 1).reshape(len(checks.scale), -1, lattice.size), checks, self, lattice),
            Series(initial, main, self, lattice),
        )


def most_states(equation: BackwardEquation) -> int:
    """The largest lattice that a search tries. It leaves room in memory for the checks beside the solution."""
    outputs = equation.outputs * len(equation.times)
    return MAX_SQUARED if equation.stationary else min(MOST_SEARCHED, MAX_NUMBERS // (4 * outputs))


def holds_dual_process(reading: Reading, plan: Plan) -> bool:
    """Whether no jump leads from `f` off the plan's lattice, so that its solution is exact."""
    never_rises = reading.rise == 0 and reading.f.degree <= plan.order
    return plan.closes or (plan.depth is None and never_rises)


def reached(reading: Reading, order: int, depth: int | None) -> Lattice:
    """The states of a `"reach"` plan for this model and observable."""
    if depth is None:
        if reading.closure is None:
            raise ValueError("`plan` is for a lattice that closes, and this one doesn't: make a new plan.")
        return reading.closure
    if (found := reading.reach(order, depth)) is None:
        raise ValueError(f"The lattice of order {order} that `f` reaches is too large for memory. Lower `order`.")
    return found.lattice


def coarser(reading: Reading, lattice: Lattice, depth: int | None) -> Bool[np.ndarray, " states"]:
    """The states of a check. It stops at least one jump short, or a symmetry could make it agree exactly."""
    if depth is not None:
        smaller = reached(reading, lattice.order - max(1, reading.rise), depth - 1)
        return np.isin(fingerprints(lattice.indices), fingerprints(smaller.indices))
    rises_on_axes = [
        power - dict(derivatives).get(axis, 0)
        for powers, derivatives in reading.terms.stencil
        for axis, power in powers
    ]
    shortfall = max(1, reading.rise, *rises_on_axes, round(_CHECK_SHORTFALL * lattice.order))
    sizes = lattice.indices.max(1) if lattice.truncation == "axis" else lattice.indices.sum(1)
    return sizes <= lattice.order - shortfall


class _Shape(NamedTuple):
    """All that a solve is compiled for. How the model was written is no part of it."""

    basis: PolynomialBasis
    stencil: Stencil
    lattice: Lattice
    finite: tuple[bool, ...] | None  # for each time, unless all are finite
    dense: bool
    may_be_stiff: bool = False


class _Solves(NamedTuple):
    """The solution and then its checks."""

    initial: Float[Array, "solves outputs states"]
    masks: Float[AnyArray, "solves 1 states"]
    scales: Float[AnyArray, "solves dim"]


@functools.partial(compiling.jit, static_argnums=0)
@jax.default_matmul_precision("highest")
def _propagate(
    shape: _Shape, values: Array | Program, solves: _Solves, origin: Array, clock: Clock, allowance: Scalar
) -> Expansions:
    """`values` are the coefficients of the generator's terms, or a program that gives them at any time."""
    basis, lattice, (initial, masks, scales) = shape.basis, shape.lattice, solves
    v, spans = jnp.asarray(masks * initial), jnp.asarray(clock.times - clock.t0)

    def operators(values: Array) -> Generator:
        return jax.vmap(lambda scale: basis.operator(Terms(shape.stencil, values), lattice, scale))(scales)

    def product(values: Array) -> Product:
        members = operators(values)
        return lambda v: masks * jax.vmap(Generator.apply)(members, v)

    def by_squaring(operator: Generator, v: Array, mask: AnyArray, share: AnyArray) -> Solved:
        matrix = mask.T * operator.dense()
        if shape.finite is None:
            return squaring(matrix, v, spans)
        # For t = ∞, a `share` of as long as rounding allows, judged by a rate that the scale doesn't change.
        rate = jax.lax.stop_gradient(jnp.sqrt(jnp.abs(matrix * matrix.T).max()))
        longest = float(jnp.finfo(v.dtype).eps) ** -_LONGEST_POWER / rate
        return squaring(matrix, v, jnp.where(np.array(shape.finite), spans, share * longest))

    multiplications = v[..., 0].size * sum(len(band.rows) for band in bands(shape.stencil, lattice, type(basis).family))
    work_per_step = STEP_WORK + (6 if isinstance(values, Program) else 16) * multiplications * _WORK_PER_MULTIPLICATION
    steps: Scalar = 0.0
    if isinstance(values, Program):
        stepping = Stepping(step_tolerance(FINEST_STEPS), allowance / work_per_step)
        solved, steps = backward(lambda t: product(values(t)), v, clock, stepping)
    elif shape.dense:
        shares = np.linspace(1, _EARLIEST_STOP, len(v), dtype=v.dtype)
        solved = jax.vmap(by_squaring, out_axes=1)(operators(values), v, masks, shares)
    else:
        most = int(np.clip(_TAYLOR_WORK / (16 * multiplications + 1), *_TAYLOR_STEPS))  # A step has 16 products.
        arguments = product(values), v, spans, jnp.minimum(most, allowance / work_per_step)
        if shape.may_be_stiff:
            decay = take(operators(values), 0).decay
            is_stiff = in_any_member(decay * spans.max() > _STIFF)
            solved, steps = jax.lax.cond(is_stiff, lambda: chebyshev(*arguments, decay), lambda: taylor(*arguments))
        else:
            solved, steps = taylor(*arguments)

    solved, scales = basis.on_common_scale(solved, jnp.asarray(scales), lattice)
    if shape.finite is not None:
        solved = solved.at[:, 0].set(only_constant(solved[:, 0], ~np.array(shape.finite)))
    found = basis.gathered(solved, initial[0], Frame(jnp.broadcast_to(origin, scales.shape), scales), lattice)
    return found._replace(work=steps * work_per_step)
