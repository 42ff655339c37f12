"""The filter on a grid, which gives the true likelihood in 1 and 2 dimensions without sampling."""

import dataclasses
import functools
import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from ..arrays import Scalar, matmul
from ..data.record import Record, Row
from ..model.observations import LOG_ROOT_TWO_PI, Exact
from .axes import Axis
from .belief import sampled_posterior
from .gaussian import GaussianPlan
from .loop import Filter, Points, Step, Tilt
from .plan import Origin, Seed, StartedPlan
from .sharp import Factor, factor_of
from .small import inverse_root, log_determinant, root
from .space import StateSpace
from .transport import Axes, Generator, Masses, Powers, Stepped, Transport, mesh, nodes_of, stationary_masses

COARSER = 0.8  # the check's share of the nodes on each axis
INSET = 0.025  # the share of the width by which the check's walls move in
_SHARP_POINTS = 10  # of the rule for a sharp entry
_START_POINTS, _START_REACH = 40, 5.5  # of the rule for a narrow first law, and its standard deviations
_LOOSER_IN_A_PLANE = 10  # is the default tolerance, since the work there grows as the sixth power of the resolution
_USUAL_TIMES = 37  # over which coefficients that read the time are averaged
_WORK_PER_ROW, _WORK_PER_ENTRY, _WORK_PER_PRODUCT, _SQUARINGS = 1e-6, 1e-10, 3e-11, 12
_WORK_PER_STAGE, _WORK_PER_READING = 1e-6, 1e-8


class _Prepared(NamedTuple):
    row: Row
    leg: PyTree
    weights: Masses  # the density at each node of the entries that are not sharp, over the largest
    log_largest: Float[Array, ""]
    factors: dict[int, Factor]  # of the sharp entries, by axis


class Grid(Filter[Masses]):
    plan: "GridPlan"
    transport: Transport
    nodes: Float[Array, "nodes dim"]
    start: Masses

    def blank(self) -> Masses:
        return jnp.full_like(self.start, 1 / len(self.start))

    @property
    def memory(self) -> int:
        return self.plan.memory

    def prepare(self, row: Row) -> _Prepared:
        plan = self.plan
        points = 1 if isinstance(self.space.observation, Exact) else _SHARP_POINTS - 2 * plan.is_check
        factor = lambda entry, i: factor_of(self.space, row, entry, plan.axes[i], i, self.nodes[0], points)
        factors = {axis: factor(entry, axis) for entry, axis in plan.sharp}
        is_blunt = ~np.isin(np.arange(len(row.y)), [entry for entry, _ in plan.sharp])
        logs = jax.vmap(functools.partial(self.space.log_density, row._replace(seen=row.seen & is_blunt)))(self.nodes)
        largest = jax.lax.stop_gradient(logs.max())
        return _Prepared(row, self.transport.leg(row), jnp.exp(logs - largest), largest, factors)

    def advance(self, law: Masses, prepared: _Prepared) -> Step[Masses]:
        row = prepared.row
        predicted = jnp.where(row.first, self.start, self.transport.moved(law, prepared.leg))

        def weighed() -> tuple[Masses, Array]:
            masses = (predicted * prepared.weights).reshape([axis.size for axis in self.plan.axes])
            for axis, factor in prepared.factors.items():
                masses = factor.applied(axis, masses)
            return masses.ravel(), prepared.log_largest

        if self.plan.starts_narrow:
            masses, log_scale = jax.lax.cond(row.first, lambda: self._begun(row), weighed)
        else:
            masses, log_scale = weighed()
        total = masses.sum()
        evidence = jnp.where(row.first & ~row.seen.any(), 0, log_scale + jnp.log(total))
        return Step(predicted, masses / total, self.plan.start.counted(evidence, row.first))

    def points(self, law: Masses) -> Points:
        return Points(law / law.sum(), self.nodes)

    def tilted(self, law: Masses, tilt: Tilt) -> tuple[Masses, Array]:
        masses = law * tilt.factors(self.points(law))
        return masses / masses.sum(), jnp.log(masses.sum())

    @property
    def numbers_per_row(self) -> int:
        plan = self.plan
        readings = _SHARP_POINTS * sum(plan.axes[i].size for _, i in plan.sharp)
        return plan.nodes * (8 + plan.digits) * (1 + 4 * plan.steps) + 8 * readings

    def _begun(self, row: Row) -> tuple[Masses, Array]:
        """A first law that is narrower than a cell meets its row off the grid."""
        normals, weights = _start_rule(self.space.dim, self.plan.is_check, self.nodes.dtype)
        states, logs = sampled_posterior(self.space, self.plan.start.belief(self.space), row, normals)
        largest = jax.lax.stop_gradient(logs.max())
        return _spread(self.plan.axes, Points(weights * jnp.exp(logs - largest), states)), largest


class GridPlan(StartedPlan):
    """The grid, and how time is taken on it.

    Attributes:
        unit, digits: a gap is a whole number of units, with so many binary digits.
        steps: in each gap, for a model that reads the time.
        path_steps: what a path would need in each gap.
        sharp: each entry whose noise may be narrower than a cell, with the axis that it reads.
        starts_narrow: whether the first law is narrower than a cell.
        memory: see `Filter.memory`. The check takes it to be shorter, and so tests it.
    """

    axes: Axes
    unit: float
    path_steps: int = eqx.field(static=True)
    inset: float = INSET
    digits: int = eqx.field(static=True, default=1)
    steps: int = eqx.field(static=True, default=0)
    sharp: tuple[tuple[int, int], ...] = eqx.field(static=True, default=())
    starts_narrow: bool = eqx.field(static=True, default=False)
    is_check: bool = eqx.field(static=True, default=False)
    memory: int = eqx.field(static=True, default=0)

    @property
    def nodes(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    def filter(self, space: StateSpace, record: Record, seed: Seed) -> Grid:
        nodes, generator = nodes_of(self.axes), Generator.on(self.axes)
        some = np.linspace(0, record.size - 1, _USUAL_TIMES if self.steps else 1, dtype=int)
        times = jnp.asarray(record.rows.time)[some]
        usual = jax.vmap(lambda t: generator.coefficients(space.sde, t))(times).mean(0)
        forward = generator.forward_matrix(usual)
        # With steps, a unit of the gap moves the masses for half a step only.
        powers = Powers.of(forward / max(2 * self.steps, 1), self.unit, self.digits, space.dim, self.is_check)
        transport = Stepped(space.sde, generator, usual, powers, self.steps) if self.steps else powers
        is_stationary = self.start.origin == Origin.STATIONARY
        start = stationary_masses(forward) if is_stationary else self._first_masses(space, nodes)
        return Grid(space, self, transport, nodes, start)

    @property
    def gaussian(self) -> GaussianPlan:
        return GaussianPlan(self.start, self.path_steps)

    def coarser(self) -> GridPlan:
        def coarse(axis: Axis) -> Axis:
            (low, high), (lower, upper) = axis.walls, axis.is_free
            walls = low + lower * self.inset * (high - low), high - upper * self.inset * (high - low)
            return dataclasses.replace(axis, walls=walls, size=round(COARSER * axis.size))

        return dataclasses.replace(
            self,
            axes=tuple(map(coarse, self.axes)),
            steps=3 * self.steps // 4,
            is_check=True,
            memory=check_memory(self.memory),
        )

    def suits(self, space: StateSpace) -> bool:
        return (
            space.with_jumps is None
            and super().suits(space)
            and len(self.axes) == space.dim
            and bool(self.steps) == space.form.varies
        )

    def tolerance(self, rows: Scalar) -> Scalar:
        return super().tolerance(rows) * (1 if len(self.axes) == 1 else _LOOSER_IN_A_PLANE)

    def work(self, space: StateSpace, record: Record) -> float:
        sizes, nodes = sum(axis.size for axis in self.axes), self.nodes
        per_row = _WORK_PER_ROW + _WORK_PER_READING * (nodes + _SHARP_POINTS * sizes * bool(self.sharp))
        per_row += _WORK_PER_ENTRY * self.digits * nodes**2 * max(4 * self.steps, 1)
        per_row += 4 * self.steps * (_WORK_PER_STAGE + 3 * _WORK_PER_ENTRY * nodes * sizes)
        return _WORK_PER_PRODUCT * max(_SQUARINGS, self.digits) * nodes**3 + record.size * per_row

    def __repr__(self) -> str:
        return f"Grid of {' × '.join(str(axis.size) for axis in self.axes)} nodes"

    def _first_masses(self, space: StateSpace, nodes: Float[Array, "nodes dim"]) -> Masses:
        volumes = jnp.abs(mesh([axis.spacing(axis.places) for axis in self.axes]).prod(1))
        if self.start.origin == Origin.FLAT:
            return volumes / volumes.sum()
        law = self.start.belief(space)
        factor = root(law.covariance)
        if self.starts_narrow:
            normals, weights = _start_rule(space.dim, self.is_check, nodes.dtype)
            return _spread(self.axes, Points(weights, law.mean[None] + matmul(normals, factor.T)))
        squares = jnp.sum(matmul(nodes - law.mean[None], inverse_root(factor).T) ** 2, 1)
        return volumes * jnp.exp(-squares / 2 - log_determinant(factor) - space.dim * LOG_ROOT_TWO_PI)


def check_memory(memory: int) -> int:
    """The memory that the check of a plan assumes."""
    return 3 * memory // 4


def _start_rule(dim: int, is_check: bool, dtype: np.dtype) -> tuple[Array, Array]:
    """The trapezoidal rule for a standard normal law."""
    count = round(_START_POINTS * (COARSER if is_check else 1))
    normals = mesh([jnp.linspace(-_START_REACH, _START_REACH, count, dtype=dtype)] * dim)
    return normals, jax.nn.softmax(-jnp.sum(normals**2, 1) / 2)


def _spread(axes: Axes, points: Points) -> Masses:
    """The masses that give a smooth function the same average as these points do."""
    places = [
        jnp.nan_to_num(axis.place(points.states[:, i]), nan=-1e3, neginf=-1e3, posinf=1e6)
        for i, axis in enumerate(axes)
    ]
    first, *others = [axis.reading(place) for axis, place in zip(axes, places, strict=True)]
    return matmul(first.T, points.weights[:, None] * (others[0] if others else 1)).ravel()
