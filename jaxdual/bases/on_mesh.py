"""The solve on a mesh. Both checks have a lower degree and longer steps, and the second has a mesh of its own."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from ..analysis.faces import Behaviour, Flags
from ..analysis.powers import PerFace, Powers, closed_walls, powers
from ..analysis.thresholds import Cuts
from ..arrays import AnyArray, each, fetched, namespace, on_host, take
from ..model.equation import BackwardEquation
from ..propagators.implicit import Schedule
from ..propagators.varying import Clock
from ..tracing.switches import has_switches
from ..tracing.tracers import known_values
from .basis import Basis, Expansions, Setup
from .elements import Elements, Rule, rule_of
from .lines_of_nodes import Broken, Waves
from .nodes import Nodes, Projection, Roles
from .piecewise import Mesh, Piecewise
from .plan import Plan
from .spacing import Spacing
from .task import Motion, task_of

_CHECK_STEPS = 0.75  # as a share of the solution's
_WAVES = (1.0, 0.85, 0.8)  # the shares of them that the solution and its checks keep
# The bounds of a density's exponent at a face. The second stands for one that vanishes faster than any power.
_SLOWEST_FALL, _FASTEST_FALL = 1e-6, 30.0


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class MeshPlan(Plan):
    """The `order` is the degree of the polynomials.

    Attributes:
        elements: how many there are on each axis.
        steps, phases: in time; see `propagators.implicit.in_phases`.
    """

    elements: tuple[int, ...] = ()
    steps: int = 1
    phases: int = 1

    @property
    def check_order(self) -> int:
        """In 1 dimension there is degree to spare."""
        return max(self.order - (2 if self.lattice.dim == 1 else 1), 1)

    def __repr__(self) -> str:
        return f"Plan({self.basis}, {' × '.join(map(str, self.elements))} elements of degree {self.order})"


class _Own(NamedTuple):
    """What differs between the solution and its checks."""

    nodes: Nodes
    mesh: Mesh
    steps: Int[AnyArray, ""]
    is_check: Bool[AnyArray, ""]


class _Shape(NamedTuple):
    """What the lines of nodes are built for, besides their places."""

    plan: MeshPlan
    is_smooth: bool  # whether the model has no kink or jump, so that waves can serve
    is_about_exits: bool
    is_about_laws: bool


def expand_on_mesh(basis: Basis, plan: MeshPlan, setup: Setup[Spacing]) -> Expansions:
    """`Basis.expand`."""
    equation, spacing, task = setup.equation, setup.placement, task_of(setup.equation)
    fixed, plan = known_values(equation.bare()), plan.placed(None)
    faces = fetched(powers(equation.bare() if task.is_about_laws else fixed, spacing.origin, spacing.scale))
    is_closed = [fetched(closed_walls(fixed, knots)) for knots in (spacing.knots, spacing.check_knots)]
    shape = _Shape(plan, not has_switches(equation.dynamics.program), task.is_about_exits, task.is_about_laws)
    frame = dataclasses.replace(
        fixed,
        dynamics=dataclasses.replace(fixed.dynamics, program=None, params=()),
        t0=None,
        times=None,
        clock_error=None,
    )
    meshes = _meshes(shape, frame, spacing, setup.behaviour, faces, is_closed, setup.cuts)
    return _expand(basis, plan, equation, meshes, setup.clock, spacing)


def _build_meshes(
    shape: _Shape,
    equation: BackwardEquation,
    spacing: Spacing,
    behaviour: Behaviour,
    faces: Powers,
    is_closed: list[Flags],
    cuts: Cuts,
) -> _Own:
    """Those of the solution and of its two checks, along a first axis. Of the equation only the faces are read."""
    plan, dtype, is_ring = shape.plan, spacing.knots.dtype, equation.dynamics.boundary.pattern.periodic
    xp, size = namespace(spacing, behaviour, faces, is_closed, cuts), plan.order + 1
    both = [
        tuple(map(_elements, knots, plan.elements, cuts.model, strict=True))
        for knots in (spacing.knots, spacing.check_knots)
    ]
    is_singular = (
        (spacing.walls == equation.region.faces) & behaviour.silent & (faces.variance > 0) & shape.is_about_laws
    )
    inner, exponents = _singular_edges(is_singular, equation, behaviour, faces, both)

    def built(inputs: tuple[tuple[Elements, ...], Flags, Rule, AnyArray]) -> tuple[Nodes, Mesh]:
        axes, is_closed, rule, waves = inputs
        walls = xp.stack([axis.edges[np.array([0, -1])] for axis in axes], 1)
        roles = Roles.of(equation, walls, behaviour, faces, is_closed, shape.is_about_exits)
        lines = [
            Waves.of(axis, size, waves)
            if is_ring[i] and shape.is_smooth
            else Broken.of(axis, rule, is_ring[i], is_singular[:, i])
            for i, axis in enumerate(axes)
        ]
        projections = [
            Projection.of(line, cuts.observable[i], roles.holds[:, i], len(axes)) for i, line in enumerate(lines)
        ]
        holds = (roles.holds & (not shape.is_about_laws)).astype(dtype)
        return Nodes(lines, projections, roles), Mesh(
            axes, spacing.scale, np.array(is_ring, dtype), holds, inner, exponents
        )

    rules = [rule_of(size, dtype, idle) for idle in (0, *[plan.order - plan.check_order] * 2)]
    inputs = [
        (both[i], is_closed[i], rule, np.asarray(waves, dtype))
        for i, rule, waves in zip((0, 0, 1), rules, _WAVES, strict=True)
    ]
    nodes, meshes = each(built, jax.tree.map(lambda *parts: xp.stack(parts), *inputs))
    steps = np.array([plan.steps, *[round(_CHECK_STEPS * plan.steps)] * 2], np.int32)
    return _Own(nodes, meshes, steps, np.arange(len(inputs)) > 0)


_meshes = on_host(_build_meshes, 0)


@functools.partial(jax.jit, static_argnums=(0, 1))
@jax.default_matmul_precision("highest")
def _expand(
    basis: Basis, plan: MeshPlan, equation: BackwardEquation, meshes: _Own, clock: Clock, spacing: Spacing
) -> Expansions:
    task, check_walls = task_of(equation), spacing.check_knots[:, np.array([0, -1])].T
    schedule = lambda own: Schedule(own.steps, plan.steps, plan.phases)
    motion_on = lambda own: Motion(
        equation, own.nodes, own.mesh, clock, schedule(own), check_walls, spacing.rate.max(), own.is_check
    )

    def series(values: Array, mesh: Mesh) -> Piecewise:
        flat = jax.lax.collapse(values, values.ndim - equation.dim)
        return Piecewise(flat, mesh, basis, plan.lattice, equation.is_point)

    first = take(meshes, 0)
    if plan.checked:
        solved = jax.lax.map(lambda own: task.solved(motion_on(own)), meshes)
        main, checks = solved[0], solved[1:]
    else:  # Checks stand in that nothing can pass.
        main = task.solved(motion_on(first))
        checks = jnp.full((2, *main.shape), jnp.nan, main.dtype)
    initial = task.initial(motion_on(first))
    return Expansions(
        series(main, first.mesh), series(checks, take(meshes.mesh, slice(1, None))), series(initial, first.mesh)
    )


def _elements(knots: Float[AnyArray, " knots"], count: int, kinks: Float[AnyArray, " kinks"]) -> Elements:
    """So many elements with equal needs. The nearer edge of its element moves onto each kink of the model."""
    xp, places, numbers = namespace(knots, kinks), np.linspace(0, len(knots) - 1, 2 * count + 1), np.arange(count + 1)
    below = places.astype(int)
    points = knots[below] + (places - below).astype(knots.dtype) * xp.append(xp.diff(knots), 0 * knots[0])[below]
    even = Elements.through(points[::2], points[1::2])
    edges, is_free = even.edges, np.pad(np.ones(count - 1, bool), 1)
    for kink in kinks:
        own = xp.sum(edges <= kink)
        is_near = is_free & ((numbers == own - 1) | (numbers == own)) & (kink > edges[0]) & (kink < edges[-1])
        is_chosen = is_near & (numbers == xp.argmin(xp.where(is_near, abs(edges - kink), np.inf)))
        edges, is_free = xp.where(is_chosen, kink, edges), is_free & ~is_chosen
    return even._replace(edges=edges)


def _singular_edges(
    is_singular: Flags,
    equation: BackwardEquation,
    behaviour: Behaviour,
    faces: Powers,
    both: list[tuple[Elements, ...]],
) -> tuple[PerFace, PerFace]:
    """The `inner` bounds and the `exponents` of a `Mesh`.

    No polynomial follows a density in the last element. In 1 dimension the next can be spared too, which that disturbs.
    """
    xp, spared = namespace(behaviour, faces, both), 2 if equation.dim == 1 else 1
    edges = xp.stack(
        [xp.stack([axis.edges[np.array([0, -1, spared, -1 - spared])] for axis in axes], 1) for axes in both]
    )
    walls, inner = edges[0, :2], xp.stack([edges[:, 2].max(0), edges[:, 3].min(0)])
    takes = faces.takes(behaviour, equation.dynamics.boundary.absorbing)
    exponents = xp.where(takes, 2, faces.pull + 1) - faces.noise
    vanishes = (faces.is_logarithmic & (takes | (not equation.stationary))) | ~(exponents < _FASTEST_FALL)
    exponents = xp.where(vanishes, _FASTEST_FALL, xp.maximum(exponents, _SLOWEST_FALL))
    return xp.where(is_singular, inner, walls), xp.where(is_singular, exponents, 1)
