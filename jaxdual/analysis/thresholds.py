"""Jumps and kinks of the model and of `f`, in time and in the state.

A solve cuts its quadrature and its time steps at each threshold that lies across one variable. The cuts move with the
parameters, so a derivative holds the boundary terms of Leibniz's rule. `missed` measures those terms for all other
thresholds, such as that of x₁ + x₂ > K, and a derivative that they would change is refused.

Points here are z = (t, x), so variable 0 is the time.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ..arrays import AnyArray, Scalar, fetched
from ..model.box import Box
from ..model.equation import BackwardEquation
from ..tracing import compiling
from ..tracing.switches import Crossings, crossings, has_switches
from ..tracing.tracers import Mode, eagerly, known_values, with_stand_ins, without_derivatives
from .lines import Function, Lines, Point, Variable, functions_of, lines_through

_CROSSINGS = 256  # the most on one line
_NEWTON_STEPS = 3  # for a root and its first two derivatives
_STEEPEST = 100  # A continuous function changes by less than this many times its size over the length of a line.
# On an axis, by dimension, for the model and for `f`. Each cut adds a whole Gauss rule to the axis, and the model's
# rule is used again at every step.
_MOST_CUTS = {1: (32, 128), 2: (3, 12), 3: (3, 3)}


class Cuts(NamedTuple):
    """Sorted positions, padded with infinity."""

    times: Float[AnyArray, " cuts"]
    model: Float[AnyArray, "dim cuts"]
    observable: Float[AnyArray, "dim cuts"]


class Room(NamedTuple):
    """How many of each kind of cut a solve has room for. It fixes shapes."""

    times: int
    model: int
    observable: int


def room(equation: BackwardEquation, box: Box | None, mode: Mode) -> Room:
    """Room for the cuts that the functions' structure suggests, and for all that are there if values are known."""
    if box is None and not equation.varies:
        return Room(0, 0, 0)
    model, observable = (_expected(function, equation.dim) for function in functions_of(equation))
    times = _CROSSINGS if model[0] else 0
    if box is None:
        return Room(times, 0, 0)
    most = _MOST_CUTS[equation.dim]
    counts = [min(int(expected[1:].max()), limit) for expected, limit in zip((model, observable), most, strict=True)]
    if mode is not Mode.TRACED:
        widest = Room(
            times, *(limit * has_switches(own.program) for own, limit in zip(functions_of(equation), most, strict=True))
        )
        found = locate(equation, box, widest)[1:]
        counts = [max(count, int((cuts < np.inf).sum(1).max())) for count, cuts in zip(counts, found, strict=True)]
    return Room(times, *counts)


def locate(equation: BackwardEquation, box: Box | None, room: Room) -> Cuts:
    """The thresholds that lie across one variable. Without a box, only those in time."""
    if not any(room):
        none = np.zeros((equation.dim, 0), equation.t0.dtype)
        return Cuts(none[0], none, none)
    cuts = fetched(_all_cuts(equation, box, *map(bool, room)))
    return Cuts(*(positions[..., :count] for positions, count in zip(cuts, room, strict=True)))


@functools.partial(compiling.jit, static_argnums=(2, 3, 4))
def _all_cuts(equation: BackwardEquation, box: Box | None, in_time: bool, in_model: bool, in_observable: bool) -> Cuts:
    lines, (model, observable), dim = lines_through(equation, box), functions_of(equation), equation.dim
    none = jnp.zeros((dim, 0), lines.along.dtype)

    def in_state(function: Function) -> Array:
        return jax.vmap(lambda axis: _cuts(function, lines, axis))(np.arange(1, dim + 1))[:, : max(_MOST_CUTS[dim])]

    return Cuts(
        _cuts(model, lines, 0) if in_time else none[0],
        in_state(model) if in_model else none,
        in_state(observable) if in_observable else none,
    )


def _cuts(function: Function, lines: Lines, variable: Variable) -> Float[Array, " cuts"]:
    """The crossings that are at the same place on every line along `variable`, each once."""
    found = _crossings(function, lines, lines.bases[0], variable)
    moved = lambda base, position: jnp.where(np.arange(len(base)) == variable, position, base)

    def cut(before: Array, after: Array, switch: Array) -> Array:
        """The root of the switch between two positions, or infinity if some other line doesn't cross it there."""
        value = lambda base, position: function.switches(moved(base, position))[switch]
        changes_sign = jax.vmap(lambda base: (value(base, before) > 0) != (value(base, after) > 0))(lines.bases)
        position, at = (before + after) / 2, functools.partial(value, lines.bases[0])
        step = 8 * (after - before) + np.finfo(position.dtype).eps ** 0.5 * lines.lengths[variable]
        slope = jax.lax.stop_gradient(at(position + step) - at(position - step)) / (2 * step)
        # Each step of Newton's method from the root carries one more of its derivatives.
        for _ in range(_NEWTON_STEPS):
            gap = at(position)
            regular = jnp.abs(gap) < (after - before) * jnp.abs(slope)
            position -= jnp.where(regular, gap / jnp.where(regular, slope, 1), 0)
        return jnp.where(changes_sign.all(), position, jnp.inf)

    before, after = found.before[:, variable], found.after[:, variable]
    positions = jnp.where(found.found, jax.vmap(cut)(before, after, found.switch), jnp.inf)
    order = jnp.argsort(positions)
    repeated = jnp.diff(positions[order], prepend=-jnp.inf) <= (after - before)[order]
    return jnp.sort(jnp.where(repeated, jnp.inf, positions[order]))


@compiling.jit
def missed(equation: BackwardEquation, box: Box | None, cuts: Cuts) -> Float[Array, " terms"]:
    """Terms that are 0, and whose derivatives are about what the solve's derivatives lack, relative to the solution.

    Each is J d, where J is the jump of a function at a crossing and d the distance from there to the threshold, as
    the quadrature sees it. Its first derivative J d′ is the term of a moving jump, and 2 J′d′ that of a moving kink.
    """
    lines, (model, observable) = lines_through(equation, box), functions_of(equation)
    states = [] if box is None else list(range(1, equation.dim + 1))
    # This is 0, with the derivatives of a finite value.
    shift = lambda value: jnp.where(jnp.isfinite(value), value - jax.lax.stop_gradient(value), 0)

    def terms(function: Function, variables: list[int], in_state: AnyArray) -> Array:
        def displacement(z: Point) -> Point:
            """How the quadrature's point z moves: evenly between the neighbouring cuts or ends."""
            time = _between(z[0], lines.along[0], cuts.times, shift(equation.t0), shift(equation.times).sum())
            return jnp.append(time, jax.vmap(_between, (0, 0, 0, None, None))(z[1:], lines.along[1:], in_state, 0, 0))

        if not (variables and has_switches(function.program)):
            return jnp.zeros(0, lines.along.dtype)
        on_line = functools.partial(_boundary_terms, function, lines, displacement)
        return jax.vmap(jax.vmap(on_line, (0, None)), (None, 0))(lines.bases, np.array(variables)).ravel()

    in_time = [0] if equation.varies else []
    return jnp.append(terms(model, in_time + states, cuts.model), terms(observable, states, cuts.observable))


def _between(position: Array, line: Array, cuts: AnyArray, at_start: Scalar, at_end: Scalar) -> Array:
    """How far a point of a line moves, when its ends and the `cuts` do. It is 0, with the derivatives of the move."""
    fixed = jax.lax.stop_gradient(cuts)
    inner = jnp.where(jnp.isfinite(fixed), cuts - fixed, at_end)
    edges = jnp.concatenate([line[:1], jnp.minimum(fixed, line[-1]), line[-1:]])
    shifts = jnp.concatenate([jnp.full(1, at_start, line.dtype), inner, jnp.full(1, at_end, line.dtype)])
    length = line[-1] - line[0]
    return jnp.interp(position / length, edges / length, shifts)


def _boundary_terms(
    function: Function, lines: Lines, displacement: Callable[[Point], Point], base: Point, variable: Variable
) -> Array:
    """The terms of `missed` for the crossings on one line."""
    found, length = _crossings(function, lines, base, variable), lines.lengths[variable]
    stride = jnp.where(np.arange(len(base)) == variable, length, 0)

    def term(before: Point, after: Point, switch: Array) -> Array:
        """J d for one crossing, with J relative to the function's size nearby and d relative to the line's length."""
        value, middle = lambda z: function.switches(z)[switch], (before + after) / 2
        hair = (after - before)[variable] / length
        distance = value(middle + displacement(middle)) * hair / jax.lax.stop_gradient(value(after) - value(before))
        wide = jnp.clip(jnp.stack([before - stride, after + stride]), lines.along[None, :, 0], lines.along[None, :, -1])
        near, far = jax.vmap(function.values)(jnp.stack([before, after])), jax.vmap(function.values)(wide)
        size = jax.lax.stop_gradient(jnp.nanmax(jnp.abs(jnp.concatenate([near, far])), 0))
        jumps = (near[1] - near[0]) / jnp.where(size > 0, size, 1)
        # What is left of a continuous function's change across the hair is not a jump.
        jumps -= jax.lax.stop_gradient(jnp.where(jnp.abs(jumps) < _STEEPEST * hair, jumps, 0))
        weights = np.geomspace(1, np.e, len(jumps), dtype=jumps.dtype)  # Unequal, so that opposite jumps don't cancel.
        return jnp.sum(weights * jumps) * distance

    terms = jnp.where(found.found, jax.vmap(term)(found.before, found.after, found.switch), 0)
    # With more crossings than were looked at, any switch that moves is a doubt.
    return jnp.append(terms, jnp.where(found.complete, 0, function.switches(base + displacement(base)).sum()))


def _crossings(function: Function, lines: Lines, base: Point, variable: Variable) -> Crossings:
    return crossings(without_derivatives(function).switches, lines.path(base, variable), _CROSSINGS)


def _expected(function: Function, dim: int) -> np.ndarray:
    """For each variable, how many cuts to expect. Stand-ins take the place of the numbers that are traced."""
    if not has_switches(function.program):
        return np.zeros(dim + 1, int)
    function = with_stand_ins(known_values(function), 0.7)  # Any number will do that makes no term vanish.
    with eagerly():
        return np.asarray(_count_switches(function, dim))


@functools.partial(compiling.jit, static_argnums=1)
def _count_switches(function: Function, dim: int) -> Array:
    """A switch that reads one state variable alone counts once if it is linear, and twice if not."""
    z, chosen = jnp.linspace(0.37, 0.61, dim + 1), np.eye(dim + 1, dtype=bool)  # Any point will do that is not special.
    at = lambda change: jax.vmap(function.switches)(jnp.where(chosen, z[None] + change, z[None]))
    reads = jnp.isnan(at(jnp.nan))  # A switch reads a variable if a NaN there reaches it.
    low, middle, high = at(-0.1), at(0), at(0.1)
    curved = ~(jnp.abs(low - 2 * middle + high) <= 1e-3 * jnp.abs(high - low))
    alone = reads & (reads.sum(0, keepdims=True) == 1)
    return (alone.sum(1) + (alone & curved).sum(1)).at[0].set(reads[0].sum())
