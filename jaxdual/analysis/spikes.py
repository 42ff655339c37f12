"""Smooth spikes that are narrower than the spacing of a solve's nodes, so that all its checks can miss them alike.

No set of samples finds every spike of a function, but its inner parts give it away. A narrow Gaussian is the
exponential of a parabola, and the parabola's top can be found from afar. So the function is examined where the argument
of an exponential or a sigmoid changes fast and has a zero or an extremum.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from ..arrays import Flag, fetched, real_dtype, when
from ..model.box import Box
from ..model.equation import BackwardEquation
from ..tracing import compiling
from ..tracing.switches import Rules, crossings, records_any
from .lines import Function, Lines, Point, functions_of, lines_through
from .tails import TIME_SAMPLES

# The operations whose tails fall so fast that nodes beside a spike see nothing of it.
_STEEP: Rules = dict.fromkeys(("exp", "exp2", "expm1", "cosh", "tanh", "logistic", "erf", "erfc"), lambda eqn, a: a)
_STRIDE = 8  # The arguments are smooth, so every eighth point of a line is enough.
_CROSSINGS = 32  # the most zeros and extrema on one line
_EXAMINED = {1: 32, 2: 8, 3: 4, 4: 3}  # places along each variable, by the number of variables
_STANDS_OUT = 10  # A peak this many times higher than its shoulders is a spike. A Gaussian's width is then 0.46 steps.
_LEAST_HEIGHT = 1e-3  # as a share of the function beside it; a narrow spike that is lower moves no integral


def has_unseen_spike(equation: BackwardEquation, box: Box | None = None, nodes: tuple[int, int] = (1, 1)) -> Flag:
    """Whether the model or `f` has one: in time, or within a box that reads each with so many `nodes` on an axis."""
    model, observable = functions_of(equation)
    states = () if box is None else tuple(range(1, equation.dim + 1))
    found = np.False_
    for function, variables, count in (
        (model, (0,) * equation.varies + states, nodes[0]),
        (observable, states, nodes[1]),
    ):
        if variables and records_any(_STEEP, function.program):
            found |= fetched(_has_spike(function, equation, box, np.asarray(count, real_dtype()), variables))
    return found


@functools.partial(compiling.jit, static_argnums=4)
def _has_spike(
    function: Function, equation: BackwardEquation, box: Box | None, nodes: Array, variables: tuple[int, ...]
) -> Array:
    lines = lines_through(equation, box)
    base, axes = lines.bases[0], jnp.array(variables)

    def step(variable: Array, z: Point) -> Point:
        """Half the spacing of the nodes at z. That of n Gauss nodes is about π/2n of the line."""
        line = lines.along[variable]
        share = jnp.where(variable == 0, 1 / TIME_SAMPLES, math.pi / 2 / nodes) / 2
        spacing = jnp.interp(z[variable], line, jnp.gradient(line))  # type: ignore[arg-type]
        return jnp.where(np.arange(len(z)) == variable, spacing * len(line) * share, 0).astype(z.dtype)

    def suspects(variable: Array) -> tuple[Float[Array, " places"], Bool[Array, ""]]:
        """Positions along one variable, the base's own first; and whether there are any others."""
        positions, steep = _steep_places(function, lines, variable, functools.partial(step, variable))
        kept = jnp.argsort(~steep, stable=True)[: _EXAMINED.get(len(variables), 1)]
        return jnp.append(base[variable], jnp.where(steep, positions, base[variable])[kept]), steep.any()

    positions, steep = jax.vmap(suspects)(axes)

    def examine() -> Array:
        grid = jnp.stack(jnp.meshgrid(*positions), -1).reshape(-1, len(axes))
        along_each = lambda z: jax.vmap(lambda variable: _is_spike(function, z, step(variable, z)))(axes)
        return jax.vmap(lambda place: along_each(base.at[axes].set(place)))(grid).any()

    return when(steep.any(), examine, jnp.array(False))


def _steep_places(
    function: Function, lines: Lines, variable: Array, step: Callable[[Point], Point]
) -> tuple[Float[Array, " places"], Bool[Array, " places"]]:
    """The zeros and extrema of the arguments along a variable, and whether the argument changes by 1 in a `step`."""
    arguments = functools.partial(function.recorded, _STEEP)
    with_slopes = lambda z: jnp.append(arguments(z), arguments(z + step(z)) - arguments(z - step(z)))
    found = crossings(with_slopes, lines.path(lines.bases[0], variable)[::_STRIDE], _CROSSINGS)

    def is_steep(z: Point, which: Array) -> Array:
        changes = jnp.abs(arguments(z + step(z)) - arguments(z))
        return changes[which % len(changes)] > 1

    places = (found.before + found.after) / 2
    return places[:, variable], found.found & jax.vmap(is_steep)(places, found.switch)


def _is_spike(function: Function, z: Point, step: Point) -> Bool[Array, ""]:
    """Whether some value at z lies far outside the range of those a step away. At a jump or a kink it doesn't."""
    far_left, left, middle, right, far_right = jax.vmap(lambda k: function.values(z + k * step))(
        np.arange(-2, 3, dtype=z.dtype)
    )
    height = jnp.maximum(middle - jnp.maximum(left, right), jnp.minimum(left, right) - middle)
    shoulders = jnp.maximum(jnp.abs(left - far_left), jnp.abs(right - far_right))
    # With a switch for each of its edges, a spike has a quadrature rule or time steps of its own.
    before, at, after = (function.switches(z + k * step) > 0 for k in (-1, 0, 1))
    is_marked = jnp.any((before != at) & (after == at)) & jnp.any((before == at) & (after != at))
    return ~is_marked & jnp.any(
        height > _STANDS_OUT * shoulders + _LEAST_HEIGHT * jnp.maximum(jnp.abs(left), jnp.abs(right))
    )
