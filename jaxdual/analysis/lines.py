"""The model and `f` as functions of z = (t, x), and the lines along which their fine features are looked for."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, PyTree

from ..arrays import AnyArray
from ..model.box import WALL_ROUNDINGS, Box
from ..model.equation import BackwardEquation
from ..model.region import unit_ball
from ..tracing.program import Program
from ..tracing.switches import Rules, recorded, switches
from ..tracing.tracers import without_derivatives

_POINTS = 2049  # on a line: a band narrower than their spacing needs a switch for each of its edges
_LINES = 7  # along each variable, where there are several variables

Point = Float[Array, " 1+dim"]
Variable = Int[AnyArray, ""] | int  # 0 for the time, and then the axes


class Function(eqx.Module):
    """The model or the observable, as a function of z."""

    program: Program
    params: tuple[AnyArray, ...] | None  # None for the observable

    def switches(self, z: Point) -> Float[Array, " switches"]:
        return switches(self.program, *self._arguments(z))

    def recorded(self, rules: Rules, z: Point) -> Float[Array, " records"]:
        return recorded(rules, self.program, *self._arguments(z))

    def values(self, z: Point) -> Float[Array, " values"]:
        return jnp.concatenate([part.ravel() for part in jax.tree.leaves(self.program(*self._arguments(z)))])

    def _arguments(self, z: Point) -> tuple[PyTree, ...]:
        return (z[1:],) if self.params is None else (z[0], z[1:], self.params)


class Lines(NamedTuple):
    """From each base, along each variable."""

    bases: Float[Array, "bases 1+dim"]
    along: Float[Array, "1+dim points"]
    lengths: Float[Array, " 1+dim"]  # over which the solution changes much

    def path(self, base: Point, variable: Variable) -> Float[Array, "points 1+dim"]:
        return jnp.where(np.arange(len(base))[None] == variable, self.along[variable][:, None], base[None])


def functions_of(equation: BackwardEquation) -> tuple[Function, Function]:
    """The model and the observable."""
    return Function(equation.dynamics.program, equation.dynamics.params), Function(equation.observable, None)


def lines_through(equation: BackwardEquation, box: Box | None) -> Lines:
    """From the start to the last end time, and from wall to wall of the box, or else across the region."""
    equation, box = without_derivatives((equation, box))
    region, dim, dtype = equation.region, equation.dim, equation.t0.dtype
    shares = np.linspace(0, 1, _POINTS, dtype=dtype)
    span = equation.horizon if equation.varies else jnp.ones((), dtype)
    if box is None:
        low, high = (region.clipped(region.center + side * region.radius) for side in (-1, 1))
        states, lengths = low[:, None] + (high - low)[:, None] * shares[None], region.radius
    else:
        inside = (2 * shares - 1) * (1 - WALL_ROUNDINGS * np.finfo(dtype).eps)
        states, lengths = box.position(inside[None]), box.lengths(region.radius)
    along = jnp.concatenate([(equation.t0 + span * shares)[None], states])
    # The bases are spread through the middle of the lines, where most paths are.
    count = _LINES if dim > 1 or equation.varies else 1
    places = np.round((0.5 + 0.4 * unit_ball(dim + 1, 3 * _LINES)[1 : 2 * count : 2]) * (_POINTS - 1)).astype(int)
    return Lines(along[np.arange(dim + 1), places], along, jnp.append(span, lengths))
