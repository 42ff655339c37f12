"""A mesh as a solve uses it: its nodes, what its walls do to the paths, and the chain that the model makes on it."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from ..analysis.faces import Behaviour, Flags
from ..analysis.powers import PerFace, Powers
from ..arrays import AnyArray, namespace
from ..model.dynamics import covariance_of
from ..model.equation import BackwardEquation
from .chain import Chain, Field, Values, along_each
from .elements import rule_of
from .jumps_on_a_line import jump_matrix
from .lines_of_nodes import Conditions, Line

_SPARE_NODES = {1: 12, 2: 5, 3: 2}  # by dimension, which the rule for `f` has beyond those of an element


class Roles(NamedTuple):
    """What each wall does. One that is no face reflects the noise, and holds a path while the drift leads out."""

    is_far: Flags  # It is no face, and stands where paths seldom go.
    is_free: Flags  # It is a face without noise, from which the drift leads paths back.
    takes: Flags  # It is a face that keeps the paths that come to it.
    holds: Flags  # They come in a finite time, so that some are on it.
    is_exit: Flags  # They also never leave.
    is_closed: Flags  # The drift nowhere leads away from it.
    stops: Flags  # A path on it moves no further, not even along it.

    @staticmethod
    def of(
        equation: BackwardEquation, walls: PerFace, behaviour: Behaviour, powers: Powers, is_closed: Flags, leaves: bool
    ) -> Roles:
        """A path that an exit only holds goes on along it, unless it `leaves` there."""
        boundary, is_face = equation.dynamics.boundary, walls == equation.region.faces
        is_far, takes = ~is_face & ~boundary.periodic[None], is_face & powers.takes(behaviour, boundary.absorbing)
        is_kept = takes & (is_closed | boundary.absorbing)
        is_exit, is_limit = is_kept & behaviour.reached, (is_far | (is_kept & ~behaviour.reached)) & is_closed
        stops = ~(takes | is_far) | (is_face & boundary.absorbing) | is_limit | (is_exit & leaves)
        is_free = is_face & behaviour.silent & ~takes
        return Roles(is_far, is_free, takes, takes & behaviour.reached, is_exit, is_closed, stops)


class Projection(NamedTuple):
    """Where a function is read along one axis, and the matrix that takes it from there to the nodes."""

    places: Float[Array, " places"]
    matrix: Float[AnyArray, "nodes places"]

    @staticmethod
    def of(line: Line, cuts: Float[AnyArray, " cuts"], dim: int) -> Projection:
        """By Gauss rules between the edges and the `cuts`. The last two places stand for the walls."""
        xp, edges = namespace(line, cuts), line.elements.edges
        rule = rule_of(line.size + _SPARE_NODES[dim], edges.dtype)
        ends = xp.sort(
            xp.append(edges, xp.where(cuts < edges[-1], xp.where(cuts > edges[0], cuts, edges[0]), edges[-1]))
        )
        halves = xp.diff(ends)[:, None] / 2
        x, weights = (ends[:-1, None] + halves * (rule.nodes[None] + 1)).ravel(), (halves * rule.weights[None]).ravel()
        # A piece of no length has its places on a wall, where the function may be infinite.
        inside = line.elements.position(rule.nodes).ravel()[np.array([0, -1])]
        x = xp.where(x <= edges[0], inside[0], xp.where(x >= edges[-1], inside[1], x))
        is_wall = (line.side[:, None] == np.arange(2)[None]).astype(x.dtype)
        matrix = xp.concatenate([line.exact_reading(x).T * weights[None], is_wall], 1)
        totals = xp.where(line.is_idle, 1, matrix.sum(1))
        return Projection(xp.append(x, inside), matrix / totals[:, None])


class Nodes(eqx.Module):
    """The product of one line of nodes for each axis."""

    lines: list[Line]
    projections: list[Projection]
    roles: Roles

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(line.count for line in self.lines)

    @property
    def volumes(self) -> Field:
        """The weights of the quadrature, which are 0 on the walls."""
        return functools.reduce(jnp.multiply, [self.spread(i, line.weights) for i, line in enumerate(self.lines)])

    def points(self) -> Float[Array, "points dim"]:
        return product([line.nodes for line in self.lines])

    def spread(self, axis: int, values: AnyArray) -> Array:
        """Values on the nodes of one axis, repeated across the others."""
        return jnp.broadcast_to(values.reshape([-1 if i == axis else 1 for i in range(len(self.lines))]), self.shape)

    def on_each(self, flags: Flags) -> Bool[Array, " walls *nodes"]:
        """For each wall, by axis and side, its nodes if it is flagged."""
        walls = itertools.product(range(len(self.lines)), (0, 1))
        return jnp.stack([self.spread(i, (self.lines[i].side == side) & flags[side, i]) for i, side in walls])

    def on_any(self, flags: Flags) -> Bool[Array, "*nodes"]:
        """The nodes of the flagged walls."""
        return self._any([line.on_walls(flags[:, i]) for i, line in enumerate(self.lines)])

    def chain(self, equation: BackwardEquation, t: Array, rate: Array) -> Chain:
        """The generator at the time `t`."""
        dynamics, dim, roles = equation.dynamics, len(self.lines), self.roles
        drift, noise, discount = dynamics.continuous.at_each(t, self.points())
        is_wall = self.on_any(np.ones((2, dim), bool))

        def field(values: Array) -> Field:
            """On a face a coefficient may be infinite, as a drift 1/x is."""
            values = values.reshape(self.shape)
            return jnp.where(is_wall & ~jnp.isfinite(values), 0, values)

        covariance, matrices = jax.vmap(covariance_of)(noise), []
        for i, line in enumerate(self.lines):
            speed = jnp.where(self.spread(i, line.on_walls(roles.is_closed[:, i])), 0, field(drift[:, i]))
            speed, diffusivity = jnp.moveaxis(speed, i, -1), jnp.moveaxis(field(covariance[:, i, i]) / 2, i, -1)
            walls = Conditions((roles.takes | roles.is_far)[:, i], roles.takes[:, i], roles.is_free[:, i])
            matrices.append(line.generator(speed, diffusivity, walls))
        if dynamics.jumps is not None:
            matrices[0] += jump_matrix(self.lines[0], dynamics.jumps, t, dynamics.params, roles.holds[:, 0])
        pairs = list(itertools.combinations(range(dim), 2)) if dynamics.correlated else []
        return Chain(
            lines=self.lines,
            matrices=matrices,
            slopes=[line.slope(roles.takes[:, i]) for i, line in enumerate(self.lines)] if pairs else [],
            covariances={(i, j): field(covariance[:, i, j]) for i, j in pairs},
            discount=field(discount),
            moves=~self.on_any(roles.stops) & ~self._any([line.is_idle for line in self.lines]),
            rate=rate,
        )

    def projected(self, function: Callable[[Array], Array]) -> Values:
        """A function of the state that returns a vector. A wall that holds paths is read on itself, others inside."""
        places = [
            own.places.at[-2:].set(jnp.where(holds, line.elements.edges[np.array([0, -1])], own.places[-2:]))
            for own, line, holds in zip(self.projections, self.lines, self.roles.holds.T, strict=True)
        ]
        values = jax.vmap(function)(product(places)).T.reshape(-1, *map(len, places))
        return along_each([projection.matrix for projection in self.projections], values)

    def masses_at(self, points: Float[Array, "points dim"], weights: Float[AnyArray, " points"]) -> Field:
        """The masses that give a function the same average as these points do. Those on an exit stay there."""
        tables = []
        for i, line in enumerate(self.lines):
            x, walls, is_exit = points[:, i, None], line.elements.edges, self.roles.is_exit[:, i]
            is_out = (x <= walls[0]) & (line.side == 0)[None] & is_exit[0]
            is_out |= (x >= walls[-1]) & (line.side == 1)[None] & is_exit[1]
            tables.append(jnp.where(is_out.any(1, keepdims=True), is_out.astype(x.dtype), line.reading(x[:, 0])))
        letters = "abc"[: len(tables)]
        return jnp.einsum(f"p,{','.join('p' + letter for letter in letters)}->{letters}", weights, *tables)

    def stored(self, values: Values) -> Values:
        """Functions on the nodes as the values of a `Piecewise`."""
        return along_each([line.stored for line in self.lines], values)

    def stored_masses(self, masses: Values) -> Values:
        """Masses on the nodes as masses on those of a `Piecewise`."""
        matrices = []
        for line in self.lines:
            rule = rule_of(line.size, masses.dtype)
            weights = (line.elements.stretch(rule.nodes) * rule.weights[None]).ravel()
            weights = jnp.pad(weights, 1, constant_values=float((line.side >= 0).any()))
            matrices.append(weights[:, None] * line.stored / jnp.where(line.weights > 0, line.weights, 1)[None])
        return along_each(matrices, masses)

    def _any(self, on_axes: list[AnyArray]) -> Bool[Array, "*nodes"]:
        return functools.reduce(jnp.logical_or, [self.spread(i, flags) for i, flags in enumerate(on_axes)])


def product(on_axes: Sequence[AnyArray]) -> Float[Array, "points dim"]:
    """Every combination of one value from each axis."""
    xp = namespace(on_axes)
    return xp.stack(xp.meshgrid(*on_axes, indexing="ij"), -1).reshape(-1, len(on_axes))
