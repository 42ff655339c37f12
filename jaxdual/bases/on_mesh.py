"""The solve on a mesh. Both checks have a lower degree and longer steps, and the second has a mesh of its own."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from .. import loops
from ..analysis.faces import Behaviour, Flags
from ..analysis.powers import PerFace, Powers, closed_walls, powers
from ..analysis.thresholds import Cuts
from ..arrays import AnyArray, each, fetched, namespace, on_host, take
from ..model.equation import BackwardEquation
from ..propagators.implicit import Schedule
from ..propagators.varying import Clock
from ..tracing import compiling
from ..tracing.switches import has_switches
from ..tracing.tracers import known_values
from .basis import Basis, Expansions, Setup
from .elements import Elements, Rule, rule_of
from .lines_of_nodes import Broken, Line, Waves
from .nodes import Nodes, Projection, Roles
from .piecewise import Mesh, Piecewise
from .plan import Plan
from .spacing import Spacing
from .task import Motion, task_of

_MOST_AT_ONCE = 50  # nodes. So short a line is factorised sooner whole than by its elements.
_CHECK_STEPS = 0.75  # as a share of the solution's
# For the solution and its checks: whether each has the check's knots, and the share of the waves that it keeps.
_KNOTS, _WAVES = (0, 0, 1), (1.0, 0.85, 0.8)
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
    """What differs between the solution and its checks. Each array has a first axis over the three."""

    lines: list[Line]
    projections: list[Projection]
    is_closed: Flags
    steps: Int[AnyArray, ""]
    is_check: Bool[AnyArray, ""]


class _Shared(NamedTuple):
    equation: BackwardEquation
    clock: Clock
    spacing: Spacing
    behaviour: Behaviour
    faces: Powers
    is_singular: Flags  # the faces without noise, if a density is wanted


def expand_on_mesh(basis: Basis, plan: MeshPlan, setup: Setup[Spacing]) -> Expansions:
    """`Basis.expand`."""
    equation, spacing, behaviour, plan = setup.equation, setup.placement, setup.behaviour, plan.placed(None)
    fixed, is_about_laws = known_values(equation.bare()), task_of(equation).is_about_laws
    faces = fetched(powers(equation.bare() if is_about_laws else fixed, spacing.origin, spacing.scale))
    is_singular = np.zeros((2, equation.dim), bool)
    if is_about_laws:
        is_singular = (spacing.walls == fixed.region.faces) & behaviour.silent & (known_values(faces.variance) > 0)

    is_smooth, is_ring = not has_switches(equation.dynamics.program), equation.dynamics.boundary.pattern.periodic
    is_closed = [fetched(closed_walls(fixed, knots)) for knots in (spacing.knots, spacing.check_knots)]
    own = _Own(
        *_lines(plan, is_ring, is_smooth, equation.dynamics.jumps is not None, spacing, setup.cuts, is_singular),
        is_closed=namespace(is_closed).stack([is_closed[knots] for knots in _KNOTS]),
        steps=np.array([plan.steps, *[round(_CHECK_STEPS * plan.steps)] * 2], np.int32),
        is_check=np.arange(len(_KNOTS)) > 0,
    )
    return _expand(basis, plan, _Shared(equation, setup.clock, spacing, behaviour, faces, is_singular), own)


def _build_lines(
    plan: MeshPlan,
    is_ring: tuple[bool, ...],
    is_smooth: bool,
    has_jumps: bool,
    spacing: Spacing,
    cuts: Cuts,
    is_singular: Flags,
) -> tuple[list[Line], list[Projection]]:
    """Waves serve a ring if the model `is_smooth`, with no kink or step. If it `has_jumps`, every element sees all."""
    xp, size, dtype = namespace(spacing, cuts, is_singular), plan.order + 1, spacing.knots.dtype

    def built(inputs: tuple[AnyArray, Rule, AnyArray]) -> tuple[list[Line], list[Projection]]:
        knots, rule, waves = inputs
        lines: list[Line] = []
        for i, count in enumerate(plan.elements):
            axis = _elements(knots[i], count, cuts.model[i])
            has_waves = is_ring[i] and is_smooth
            lines.append(
                Waves.of(axis, size, waves) if has_waves else Broken.of(axis, rule, is_ring[i], is_singular[:, i])
            )
        if len(lines) == 1 and isinstance(lines[0], Broken) and (has_jumps or lines[0].count <= _MOST_AT_ONCE):
            lines[0] = dataclasses.replace(lines[0], is_one_block=True)
        return lines, [Projection.of(line, cuts.observable[i], len(lines)) for i, line in enumerate(lines)]

    rules = [rule_of(size, dtype, idle) for idle in (0, *[plan.order - plan.check_order] * 2)]
    knots = xp.stack([(spacing.knots, spacing.check_knots)[which] for which in _KNOTS])
    return each(built, (knots, jax.tree.map(lambda *parts: np.stack(parts), *rules), np.array(_WAVES, dtype)))


_lines = on_host(_build_lines, 0, 1, 2, 3)


@functools.partial(compiling.jit, static_argnums=(0, 1))
@jax.default_matmul_precision("highest")
def _expand(basis: Basis, plan: MeshPlan, shared: _Shared, all_three: _Own) -> Expansions:
    equation, spacing, task = shared.equation, shared.spacing, task_of(shared.equation)
    check_walls, dtype = spacing.check_knots[:, np.array([0, -1])].T, spacing.knots.dtype
    inner, exponents = _singular_edges(shared, [line.elements for line in all_three.lines])

    def motion_on(own: _Own) -> Motion:
        axes = tuple(line.elements for line in own.lines)
        walls = jnp.stack([axis.edges[np.array([0, -1])] for axis in axes], 1)
        roles = Roles.of(equation, walls, shared.behaviour, shared.faces, own.is_closed, task.is_about_exits)
        holds, is_ring = roles.holds & (not task.is_about_laws), equation.dynamics.boundary.periodic
        return Motion(
            equation=equation,
            nodes=Nodes(own.lines, own.projections, roles),
            mesh=Mesh(axes, spacing.scale, jnp.asarray(is_ring, dtype), holds.astype(dtype), inner, exponents),
            clock=shared.clock,
            schedule=Schedule(own.steps, plan.steps, plan.phases),
            check_walls=check_walls,
            rate=spacing.rate.max(),
            is_check=own.is_check,
        )

    def solved(own: _Own) -> Piecewise:
        return series(task.solved(motion := motion_on(own)), motion.mesh)

    def series(values: Array, mesh: Mesh) -> Piecewise:
        return Piecewise(values.reshape(len(values), -1), mesh, basis, plan.lattice, equation.is_point)

    first = take(all_three, 0)
    initial = series(task.initial(motion := motion_on(first)), motion.mesh)
    if plan.checked:
        is_small = math.prod(line.nodes.shape[1] for line in all_three.lines) <= _MOST_AT_ONCE
        found = jax.vmap(solved)(all_three) if is_small else loops.map(solved, all_three)
        return Expansions(take(found, 0), take(found, slice(1, None)), initial)
    main = solved(first)  # Checks stand in that nothing can pass.
    checks = dataclasses.replace(main, coefficients=jnp.full_like(main.coefficients, jnp.nan))
    return Expansions(main, jax.tree.map(lambda part: jnp.stack([part, part]), checks), initial)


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


def _singular_edges(shared: _Shared, axes: list[Elements]) -> tuple[PerFace, PerFace]:
    """The `inner` bounds and the `exponents` of a `Mesh`, which the solution shares with its checks.

    No polynomial follows a density in the last element. In 1 dimension the next can be spared too, which that disturbs.
    """
    equation, faces, spared = shared.equation, shared.faces, 2 if len(axes) == 1 else 1
    inner = jnp.array([[axis.edges[:, spared].max(), axis.edges[:, -1 - spared].min()] for axis in axes]).T
    takes = faces.takes(shared.behaviour, equation.dynamics.boundary.absorbing)
    exponents = jnp.where(takes, 2, faces.pull + 1) - faces.noise
    vanishes = (faces.is_logarithmic & (takes | (not equation.stationary))) | ~(exponents < _FASTEST_FALL)
    exponents = jnp.where(vanishes, _FASTEST_FALL, jnp.maximum(exponents, _SLOWEST_FALL))
    return jnp.where(shared.is_singular, inner, shared.spacing.walls), jnp.where(shared.is_singular, exponents, 1)
