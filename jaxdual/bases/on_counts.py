"""The solve on a box of counts: the finite state projection of Munsky and Khammash.

Over a finite time, a path that gets beyond the walls stops in the rim. The chance of that, times the size of the
function, bounds the error, and the check differs from the solution by as much. Over an infinite time the check has
nearer walls.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from .. import loops
from ..analysis.faces import Flags
from ..arrays import AnyArray, Flag, Scalar, matmul, take
from ..errors import nan_unless
from ..model.equation import BackwardEquation
from ..model.region import Points, Vector
from ..propagators import varying
from ..propagators.implicit import Evolved, Schedule, in_phases
from ..propagators.stepping import FINEST_STEPS, MOST_STEPS, Stepping, step_tolerance
from ..propagators.uniformisation import terms_for, uniformised
from ..propagators.varying import Clock
from ..tracing import compiling
from .basis import Basis, Expansions, Setup
from .count_chain import CountChain, Rows
from .count_plan import CountPlan, Window
from .states import Cells, Layout, Table
from .task import Motion, spans_of, task_of

States = Bool[Array, " states"]

# Measured work (see `jaxdual.budget`) of the smallest product with the generator, and for each of its entries.
PRODUCT_WORK, WORK_PER_ENTRY = 1e-6, 8e-10
_PRODUCTS_PER_STEP = 20  # as dear as one Runge–Kutta step of a model that reads the time
_STEPS_ADDING_UP = 30  # times the tolerance of one such step
_CHECK_STEPS = 0.75  # as a share of the solution's implicit ones
_FAR = 1e12  # counts, which stand for infinity
_NO_LEAK = 1e-32  # A smaller chance counts as 0, so that an event that can't happen has an answer.


class Roles(NamedTuple):
    """The faces where paths end: those that absorb, or if none does, those that no jump leads away from."""

    is_exit: Flags


class Counts(eqx.Module):
    """The states of a box, as a task reads them."""

    x: Points
    faces: Float[np.ndarray, "2 dim"]
    cells: Cells
    starts: Cells
    roles: Roles
    start_count: int = eqx.field(static=True)

    def on_each(self, flags: Flags) -> Bool[Array, "faces states"]:
        """For each face, by axis and side, the states on it or beyond it, if it is flagged."""
        is_on = self.x <= self.faces[:1], self.x >= self.faces[1:]
        pairs = itertools.product(range(self.x.shape[1]), (0, 1))
        return jnp.stack([is_on[side][:, axis] & flags[side, axis] for axis, side in pairs])

    def on_any(self, flags: Flags) -> States:
        return self.on_each(flags).any(0)

    @property
    def landings(self) -> Points:
        """The states, but on the face for a jump that has crossed one."""
        return jnp.clip(self.x, self.faces[:1], self.faces[1:])

    def masses_at(self, points: Points, weights: Float[AnyArray, " points"]) -> Float[Array, " states"]:
        masses = jnp.zeros(len(self.x), self.x.dtype).at[self.cells.numbers(points)].add(weights)
        return nan_unless(self.cells.covers(points.round()).all(), masses)

    def stored(self, values: Rows) -> Float[Array, "rows starts"]:
        starts = self.starts.states(self.start_count)
        return nan_unless(self.cells.covers(starts)[None], values[:, self.cells.numbers(starts)])


class CountMotion(Motion):
    """How functions and masses move on a box. Its `mesh` is the window, with the totals of these starts."""

    nodes: Counts  # type: ignore[assignment]
    mesh: Window  # type: ignore[assignment]
    plan: CountPlan = eqx.field(static=True)
    most_products: Scalar

    def chain(self, t: AnyArray | None = None) -> CountChain:  # type: ignore[override]
        """That for a long time."""
        return self._long_chain(self.mesh.escapes > 0)

    def constant(self, numbers: Float[Array, " outputs"]) -> Float[Array, "outputs starts"]:
        return jnp.broadcast_to(numbers[:, None], (len(numbers), self.nodes.start_count))

    def observable(self) -> Rows:
        is_state = (self.nodes.x % 1 == 0).all(1) & (self._is_inside() | self._is_absorbed)
        x = jnp.where(is_state[:, None], self.nodes.landings, self._start)
        return jax.vmap(self.equation.observable)(x).T

    def outskirts(self) -> States:
        return ~self._is_between(self.check_walls) & ~self._is_exit

    def lost(self, masses: Float[Array, " states"]) -> Float[Array, ""]:
        return jnp.where(self.outskirts() | self._is_late, masses, 0).sum()

    def last_values(self, v: Rows) -> Rows:
        return self._last_chain().resolvent(1 / self.longest_time).backward(v)

    def last_masses(self, masses: Rows) -> Rows:
        return self._last_chain().resolvent(1 / self.longest_time).forward(masses)

    def over_spans(
        self, v: Rows, spans: Float[AnyArray, " times"], read: Callable[[Rows], Array], is_forward: bool = False
    ) -> Evolved:
        return self._evolved(self.chain(), v, spans, read, is_forward)

    def expectations(self, v: Rows) -> Evolved:
        """From one start the masses are carried forward, which serves every function at once."""
        nodes, finite = self.nodes, np.array(self.equation.finite)[:, None, None]
        is_forward, v = nodes.start_count == 1, jnp.asarray(v)
        masses = nodes.masses_at(self._start, np.ones(1, v.dtype))[None]
        # A function that is constant on the box may be anything beyond it, as that of a rare event is.
        is_flat = ((jnp.ptp(v, 1) == 0) & self._reads_f).astype(v.dtype)
        found = Evolved(*[jnp.zeros((len(finite), len(v) + 1, nodes.start_count), v.dtype)] * 2)
        if finite.any():
            rows = jnp.concatenate([v, self._is_rim[None].astype(v.dtype)])
            read = (lambda masses: matmul(rows, masses.T)) if is_forward else nodes.stored
            found = self._in_time(masses if is_forward else rows, read, is_forward)
        if not finite.all():
            rows = jnp.concatenate(
                [self._in_the_end(v), jnp.stack([self._is_late, self._is_held_back]).astype(v.dtype)]
            )
            last = matmul(rows, self.last_masses(masses).T) if is_forward else nodes.stored(self.last_values(rows))
            doubt = jnp.where(self.is_check, jnp.append(is_flat, 0)[:, None] * _chance(last[-1:]), 0)
            found = found._replace(values=jnp.where(finite, found.values, (last[:-1] + doubt)[None]))

        sizes = jnp.maximum(abs(v).max(1), is_flat)[None, :, None]
        stepping = _STEPS_ADDING_UP * step_tolerance(FINEST_STEPS) * self.equation.varies
        errors = (_chance(part[:, -1:]) + stepping for part in found)
        return Evolved(
            *(
                part[:, :-1] + jnp.where(self.is_check, error * sizes, 0)
                for part, error in zip(found, errors, strict=True)
            )
        )

    def laws(self, masses: Rows) -> Float[Array, "times rows states"]:
        """The solution leaves out the mass in the rim, and the check keeps it."""
        finite, found = np.array(self.equation.finite)[:, None, None], jnp.zeros_like(masses)[None]
        if finite.any():
            found = self._in_time(masses, lambda masses: masses, is_forward=True).values
            found = jnp.where((self._is_rim & ~self.is_check)[None, None], 0, found)
        return found if finite.all() else jnp.where(finite, found, self.last_masses(masses)[None])

    def products(self) -> Float[Array, ""]:
        """How many uniformisation takes."""
        spans = task_of(self.equation).spans(self.equation)
        is_used = not (self.plan.is_stiff or self.equation.varies)
        return float(is_used) * _products(self._chain(self.equation.t0, self.mesh.walls, True), spans)

    def _in_the_end(self, v: Rows) -> Rows:
        """A path that escapes goes on for ever, so the check reads `f` far beyond the wall where it stopped."""
        if not self._reads_f:
            return v
        cells, (low, high) = self.nodes.cells, self.check_walls[:, None]
        y = cells.coordinates(len(self.nodes.x))
        far = (self.nodes.x + _FAR * matmul(y - jnp.clip(y, low, high), cells.inverse.T)).round()
        has_escaped = (self.is_check & (self.mesh.escapes > 0) & self.outskirts())[:, None]
        x = jnp.where(has_escaped, jnp.clip(far, *self.nodes.faces[:, None]), self._start)
        return jnp.where(has_escaped.T, jax.vmap(self.equation.observable)(x).T, v)

    def _in_time(self, v: Rows, read: Callable[[Rows], Array], is_forward: bool) -> Evolved:
        chain_at = lambda t: self._chain(t, self.mesh.walls, leaks=True)
        if not self.equation.varies:
            return self._evolved(chain_at(self.equation.t0), v, spans_of(self.equation), read, is_forward)
        product_at, clock = lambda t: chain_at(t).product(is_forward), self.clock
        stepping = Stepping(
            step_tolerance(FINEST_STEPS), jnp.minimum(self.most_products / _PRODUCTS_PER_STEP, MOST_STEPS)
        )
        if is_forward:
            laws = varying.forward(product_at, v, clock, stepping).values
            return loops.map(lambda own: Evolved(read(own[1]), read(product_at(own[0])(own[1]))), (clock.times, laws))

        def from_end(t: Array) -> Evolved:
            both = jnp.concatenate([v, product_at(t)(v)])
            own = clock._replace(times=t[None])
            return Evolved(*map(read, jnp.split(varying.backward(product_at, both, own, stepping).values[0], 2)))

        return loops.map(from_end, jnp.asarray(clock.times))

    def _evolved(
        self,
        chain: CountChain,
        v: Rows,
        spans: Float[AnyArray, " times"],
        read: Callable[[Rows], Array],
        is_forward: bool,
    ) -> Evolved:
        if self.plan.is_stiff:
            solver = lambda found: found.forward if is_forward else found.backward
            return in_phases(lambda shift: solver(chain.resolvent(shift)), v, spans, self.schedule, read)
        is_affordable = _products(chain, spans) <= self.most_products
        found = uniformised(chain.product(is_forward), v, jnp.where(is_affordable, spans, 0), _fastest(chain), read)
        return jax.tree.map(functools.partial(nan_unless, is_affordable), found)

    def _chain(self, t: AnyArray, walls: Float[AnyArray, "2 dim"], leaks: Flag | bool) -> CountChain:
        equation, nodes = self.equation, self.nodes
        assert equation.dynamics.jumps is not None
        stops = self._is_exit & task_of(equation).is_about_exits
        rates = jnp.where(stops[None], 0, _rates(equation, t, nodes.x, self._start))
        chain = CountChain.between(walls, self.plan.layout, nodes.cells, equation.dynamics.jumps.table, rates, leaks)
        if equation.dynamics.discounted:
            is_running = self._is_inside() & ~self._is_absorbed
            x = jnp.where(is_running[:, None], nodes.x, self._start)
            discount = jnp.where(is_running, equation.dynamics.continuous.at_each(t, x).discount, 0)
            chain = dataclasses.replace(chain, discount=discount)
        return chain if self.plan.dense else dataclasses.replace(chain, most_products=self.most_products)

    def _long_chain(self, leaks: Flag) -> CountChain:
        return self._chain(self.equation.t0, jnp.where(self.is_check, self.check_walls, self.mesh.walls), leaks)

    def _last_chain(self) -> CountChain:
        """Where paths can end, the check's also end at its walls. That shows whether it matters what happens there."""
        return self._long_chain((self.mesh.escapes > 0) | (self.is_check & self._has_an_end))

    @property
    def _start(self) -> Float[Array, "1 dim"]:
        return jnp.asarray(self.nodes.starts.states(1))

    @property
    def _reads_f(self) -> bool:
        return task_of(self.equation).is_about_f and self.equation.observable.reads_first

    @property
    def _is_held_back(self) -> States:
        """Where a wall stops some jump over a long time."""
        return self._long_chain(np.True_).leaving > self._long_chain(np.False_).leaving

    @property
    def _is_exit(self) -> States:
        return self.nodes.on_any(self.nodes.roles.is_exit)

    @property
    def _is_rim(self) -> States:
        return ~self._is_between(self.mesh.walls) & ~self._is_absorbed

    @property
    def _is_absorbed(self) -> States:
        return self.nodes.on_any(self.equation.dynamics.boundary.absorbing)

    @property
    def _has_an_end(self) -> Bool[Array, ""]:
        """Whether some jump leads onto an exit, or to a state that is never left."""
        chain = self._chain(self.equation.t0, self.mesh.walls, leaks=False)
        is_end = (self._is_exit | chain.rests)[None]
        return (~is_end & (chain.arriving(is_end.astype(self.rate.dtype), False) > 0)).any()

    @property
    def _is_late(self) -> States:
        """Where no path should be at t = ∞, unless ending takes longer than `longest_time`."""
        return self._has_an_end & ~self._is_exit & ~self._last_chain().rests

    def _is_between(self, walls: Float[AnyArray, "2 dim"]) -> States:
        y = self.nodes.cells.coordinates(len(self.nodes.x))
        return ((y >= walls[:1]) & (y <= walls[1:])).all(1)

    def _is_inside(self) -> States:
        return _is_state(self.nodes.x, self.nodes.faces)


def _chance(found: Array) -> Array:
    return jnp.where(abs(found) > _NO_LEAK, abs(found), 0)


def _is_state(x: Points, faces: Float[np.ndarray, "2 dim"]) -> States:
    return ((x % 1 == 0) & (x >= faces[:1]) & (x <= faces[1:])).all(1)


def _rates(equation: BackwardEquation, t: AnyArray, x: Points, start: Points) -> Float[Array, "jumps states"]:
    """The model is never read off its own states, where it may be undefined."""
    is_state = _is_state(x, np.array(equation.dynamics.limits_of_counts, x.dtype))
    rates = jax.vmap(equation.dynamics.rates_of_counts, (None, 0), 1)(t, jnp.where(is_state[:, None], x, start))
    return jnp.where(is_state[None], rates, 0)


def _fastest(chain: CountChain) -> Float[Array, ""]:
    fastest = jax.lax.stop_gradient((chain.rates.sum(0) + abs(chain.discount)).max())
    return jnp.where(fastest > 0, fastest, 1e-10 + 0 * fastest)


def _products(chain: CountChain, spans: Float[AnyArray, " times"]) -> Float[Array, ""]:
    gaps = jnp.diff(jnp.sort(jax.lax.stop_gradient(spans)), prepend=0)
    return jnp.sum(terms_for(_fastest(chain) * gaps))


def lowest_start(equation: BackwardEquation) -> Vector:
    """The lowest counts of the region."""
    starts = equation.starts
    return -((1e-3 - starts.corners[0]) // 1)


def work_per_product(equation: BackwardEquation, plan: CountPlan) -> float:
    assert equation.dynamics.jumps is not None
    rows = 1 if math.prod(plan.starts) == 1 else 1 + task_of(equation).functions(equation)
    return PRODUCT_WORK + WORK_PER_ENTRY * rows * plan.layout.size * (1 + len(equation.dynamics.jumps.table))


def expand_on_counts(basis: Basis, plan: CountPlan, setup: Setup[Window]) -> Expansions:
    """`Basis.expand`."""
    return _expand(basis, plan.placed(None), setup.equation, setup.placement, setup.clock, setup.allowance)


@functools.partial(compiling.jit, static_argnums=(0, 1))
@jax.default_matmul_precision("highest")
def _expand(
    basis: Basis, plan: CountPlan, equation: BackwardEquation, window: Window, clock: Clock, allowance: Scalar
) -> Expansions:
    task, layout, work = task_of(equation), plan.layout, work_per_product(equation, plan)
    assert (jumps := equation.dynamics.jumps) is not None
    lowest = jax.lax.stop_gradient(lowest_start(equation))
    starts = Layout(tuple(map(tuple, np.eye(equation.dim, dtype=int).tolist())), plan.starts).cells(lowest)
    of_starts = layout.extent_of(jnp.stack([lowest, lowest + starts.scale - 1]))
    is_total = ~layout.moves(jumps.table).any(0)
    window = jax.lax.stop_gradient(window)._replace(
        origin=jnp.where(is_total, of_starts[0], window.origin),
        walls=jnp.where(is_total[None], of_starts, window.walls),
        check_walls=jnp.where(is_total[None], of_starts, window.check_walls),
    )
    cells = layout.cells(window.origin)
    x, faces = cells.states(layout.size), np.array(equation.dynamics.limits_of_counts, lowest.dtype)
    nodes = Counts(x, faces, cells, starts, Roles(_exits(equation, x, lowest[None])), math.prod(plan.starts))

    def motion_of(is_check: AnyArray, steps: AnyArray) -> CountMotion:
        schedule = Schedule(steps, plan.steps, plan.phases)
        most = jnp.minimum(allowance / work, 1e8).astype(x.dtype)
        return CountMotion(
            equation, nodes, window, clock, schedule, window.check_walls, jnp.asarray(window.rate), is_check, plan, most
        )

    # What doesn't depend on being the check is computed once for both.
    both = np.array([False, True]), np.array([plan.steps, round(_CHECK_STEPS * plan.steps)], np.int32)
    found = jax.vmap(lambda *own: task.solved(motion_of(*own)))(*both)
    holds_starts = (equation.starts.corners[1] < lowest + starts.scale).all()
    found = nan_unless(holds_starts, found)
    first, frame = motion_of(*take(both, 0)), cells if task.is_about_laws else starts
    table = functools.partial(Table, frame=frame, basis=basis, lattice=plan.lattice)
    initial = Table(task.initial(first), starts, basis, plan.lattice)
    return Expansions(table(found[0]), table(found[1:]), initial, jnp.minimum(first.products() * work, allowance))


def _exits(equation: BackwardEquation, x: Points, start: Points) -> Flags:
    dynamics = equation.dynamics
    assert dynamics.jumps is not None
    if dynamics.boundary.absorbing.any():
        return dynamics.boundary.absorbing
    inward = np.stack([dynamics.jumps.table, -dynamics.jumps.table])
    is_on = x[None] == np.array(dynamics.limits_of_counts, x.dtype)[:, None]

    def is_left(t: Array) -> Flags:
        happens = _rates(equation, t, x, start) > 0
        return (happens[None, :, :, None] & is_on[:, None] & (inward > 0)[:, :, None]).any((1, 2))

    return ~loops.map(is_left, jnp.asarray(equation.sample_times())).any(0) & (inward < 0).any(1)
