"""The filter in 1 dimension for a face that absorbs, a ring, or jumps. Its law is masses on a line of elements.

An absorbing face holds a mass of its own. So a row that lies exactly on it counts with its probability, where any other
counts with its density.
"""

import dataclasses
import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from ..arrays import matmul, real_dtype
from ..bases.elements import Elements, rule_of
from ..bases.jumps_on_a_line import jump_matrix
from ..bases.lines_of_nodes import Broken, Conditions
from ..data.record import Record, Row
from ..model.observations import Exact
from ..sampling.faces import ends
from .axes import Stretch
from .loop import Filter, Points, Step, Tilt
from .plan import Origin, Seed, StartedPlan
from .small import root
from .space import StateSpace
from .transport import Masses, Powers, stationary_masses

NODES = 10  # of an element. The check's has two fewer.
_START_POINTS, _START_REACH = 801, 6.0  # of the rule for a normal first law, and its standard deviations
# An exact row that lies beyond what rounding resolves gets this share of an even law's density, so that a fit can set
# out from a poor guess. The check's share is larger, so that such a value is never returned.
_LEAST_DENSITY, _CHECK_LEAST_DENSITY = 1e-13, 1e-11
_WORK_PER_ROW, _WORK_PER_ENTRY, _WORK_PER_PRODUCT, _SQUARINGS = 1e-6, 2e-10, 3e-11, 20


class _Prepared(NamedTuple):
    row: Row
    leg: Array
    weights: Masses  # the density of the row at each node, over the largest
    log_largest: Float[Array, ""]
    placed: Masses  # the law after an exact row


class Bounded(Filter[Masses]):
    plan: "BoundedPlan"
    line: Broken
    absorbs: Bool[Array, " 2"]
    transport: Powers
    start: Masses

    def blank(self) -> Masses:
        return jnp.full_like(self.start, 1 / len(self.start))

    def prepare(self, row: Row) -> _Prepared:
        leg, line = self.transport.leg(row), self.line
        if not isinstance(self.space.observation, Exact):
            logs = jax.vmap(functools.partial(self.space.log_density, row))(jnp.asarray(line.nodes)[:, None])
            return _Prepared(
                row, leg, jnp.exp(logs - (largest := jax.lax.stop_gradient(logs.max()))), largest, 0 * logs
            )
        placed, is_seen = masses_at(line, self.absorbs, self.space.sde.rim.wrapped(row.y))[0], row.seen[0]
        weights = jnp.where(is_seen, placed / jnp.where(line.weights > 0, line.weights, 1), 1)
        return _Prepared(row, leg, weights, jnp.zeros((), weights.dtype), placed)

    def advance(self, law: Masses, prepared: _Prepared) -> Step[Masses]:
        row = prepared.row
        predicted = jnp.where(row.first, self.start, self.transport.moved(law, prepared.leg))
        total = (masses := predicted * prepared.weights).sum()
        if isinstance(self.space.observation, Exact):
            least = _CHECK_LEAST_DENSITY if self.plan.is_check else _LEAST_DENSITY
            total = jnp.maximum(total, least / self.line.weights.sum())
            masses = jnp.where(row.seen[0], total * prepared.placed, masses)
        evidence = jnp.where(row.seen.any(), prepared.log_largest + jnp.log(total), 0)
        return Step(predicted, masses / total, self.plan.start.counted(evidence, row.first))

    def points(self, law: Masses) -> Points:
        return Points(law / law.sum(), jnp.asarray(self.line.nodes)[:, None])

    def tilted(self, law: Masses, tilt: Tilt) -> tuple[Masses, Array]:
        masses = law * tilt.factors(self.points(law))
        return masses / masses.sum(), jnp.log(masses.sum())

    @property
    def numbers_per_row(self) -> int:
        return len(self.start) * (8 + self.plan.digits)


def masses_at(line: Broken, absorbs: Bool[Array, " 2"], x: Float[Array, " points"]) -> Float[Array, "points nodes"]:
    """For each point, the masses that stand for it."""
    is_on = line.on_walls(absorbs)[None] & jnp.where(
        line.side[None] == 0, x[:, None] <= line.nodes[0], x[:, None] >= line.nodes[-1]
    )
    return jnp.where(is_on.any(1, keepdims=True), is_on.astype(x.dtype), line.reading(x))


class BoundedPlan(StartedPlan):
    """So many `elements` between the `walls`, even in the coordinate of the `stretch`.

    Attributes:
        inset: for each wall, the share of the width by which the check's moves in. It is 0 at a face.
        unit, digits: a gap is a whole number of units, with so many binary digits.
    """

    walls: tuple[float, float]
    inset: tuple[float, float]
    unit: float
    digits: int = eqx.field(static=True)
    elements: int = eqx.field(static=True)
    stretch: Stretch = eqx.field(static=True)
    is_check: bool = eqx.field(static=True, default=False)

    def filter(self, space: StateSpace, record: Record, seed: Seed) -> Bounded:
        sde, line = space.process, self._line(space)
        drift, variance = jax.vmap(lambda x: (sde.ito_drift_at(0.0, x)[0], sde.covariance_at(0.0, x)[0, 0]))(
            line.nodes[1:-1, None]
        )
        on_faces = jnp.stack([line.nodes[0], line.nodes[-1]])
        is_silent = jax.lax.stop_gradient(jax.vmap(lambda x: sde.covariance_at(0.0, x)[0, 0])(on_faces[:, None])) == 0
        absorbs = jnp.asarray(sde.rim.absorbing[:, 0])
        walls = Conditions(catches=absorbs, drains=absorbs, is_free=is_silent & ~absorbs & (not line.is_closed))
        forward = line.generator(jnp.pad(drift, 1), jnp.pad(variance, 1) / 2, walls).T
        if sde.jumps is not None:
            moves = ~line.on_walls(np.ones(2, bool))
            forward += jnp.where(
                moves[:, None], jump_matrix(line, sde.jumps, jnp.zeros((), forward.dtype), sde.params, absorbs), 0
            ).T
        powers = Powers.of(forward, self.unit, self.digits, 1, self.is_check)
        return Bounded(space, self, line, absorbs, powers, self._first_masses(space, line, absorbs, forward))

    @property
    def gaussian(self) -> BoundedPlan:
        """No Gaussian filter follows such a model."""
        return self

    def coarser(self) -> BoundedPlan:
        (low, high), (lower, upper) = self.walls, self.inset
        return dataclasses.replace(self, walls=(low + lower * (high - low), high - upper * (high - low)), is_check=True)

    def suits(self, space: StateSpace) -> bool:
        return space.form.is_bounded and (self.start.origin == Origin.GIVEN) == (space.initial is not None)

    def work(self, space: StateSpace, record: Record) -> float:
        nodes = self.elements * NODES
        per_row = _WORK_PER_ROW + _WORK_PER_ENTRY * self.digits * nodes**2
        return _WORK_PER_PRODUCT * (_SQUARINGS + self.digits) * nodes**3 + record.size * per_row

    def __repr__(self) -> str:
        return f"Line of {self.elements} elements"

    def _line(self, space: StateSpace) -> Broken:
        """A wall that absorbs, or ends a period, is the model's own, whatever the plan was made for."""
        dtype, rim, (low, high) = real_dtype(), space.sde.rim, self.walls
        points = self.stretch.position(low + (high - low) * np.linspace(0, 1, 2 * self.elements + 1, dtype=dtype))
        points = jnp.sort(points)  # A stretch from an upper face runs downward.
        is_fixed = rim.absorbing[:, 0] | rim.periodic
        walls = jnp.where(
            is_fixed,
            np.asarray(space.sde.domain, dtype)[:, 0],
            jnp.clip(points[np.array([0, -1])], *ends(space.sde)[:, 0]),
        )
        points = jnp.concatenate([walls[:1], points[1:-1], walls[1:]])
        rule = rule_of(NODES - 2 * self.is_check, dtype)
        return Broken.of(Elements.through(points[::2], points[1::2]), rule, bool(rim.periodic[0]), np.zeros(2, bool))

    def _first_masses(self, space: StateSpace, line: Broken, absorbs: Array, forward: Array) -> Masses:
        if self.start.origin == Origin.FLAT:
            return jnp.asarray(line.weights / line.weights.sum())
        if self.start.origin == Origin.STATIONARY:
            return jnp.pad(stationary_masses(forward[1:-1, 1:-1]), 1)
        law, normals = (
            self.start.belief(space),
            np.linspace(-_START_REACH, _START_REACH, _START_POINTS, dtype=forward.dtype),
        )
        x = space.sde.rim.wrapped(law.mean[None] + normals[:, None] * root(law.covariance))[:, 0]
        return matmul(jax.nn.softmax(-(normals**2) / 2), masses_at(line, absorbs, x))
