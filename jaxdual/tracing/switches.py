"""Where a function changes branch.

Automatic differentiation follows the branch that is taken, so it misses what a moving jump or kink contributes to an
integral. A *switch* is a number whose sign chooses a branch: `x - K` in `maximum(x, K)`, or sin πx in `floor(x)`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.extend.core as core
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, PyTree

from .. import loops
from .equations import CUSTOM_RULES, Equation, Jaxpr, bodies, callee, is_call, opened, scan_counts
from .program import Program, numbers

# A crossing is narrowed to 2⁻²⁴ of the distance between two points of the path. Newton's method can do the rest.
_HALVINGS = 24
_ROUNDINGS = 8  # A point this many rounding units from a crossing is clearly on one side of it.


Rules = Mapping[str, Callable[..., Array]]  # for each operation of interest, what to record of its operands


def switches(program: Program, *args: PyTree) -> Float[Array, " switches"]:
    """The value of every switch in `program` at these arguments. Some may turn out to join their branches smoothly."""
    return recorded(_SWITCHES, program, *args)


def has_switches(program: Program) -> bool:
    """Whether `switches` can return any."""
    return records_any(_SWITCHES, program)


def recorded(rules: Rules, program: Program, *args: PyTree) -> Float[Array, " records"]:
    """What the `rules` record as `program` runs on these arguments, within its calls, branches and loops too."""
    jaxpr: Jaxpr = program.code.jaxpr
    pairs = zip([*program.constants, *numbers(args)], jaxpr.invars, strict=True)
    return _of_jaxpr(rules, jaxpr, [jnp.asarray(value, variable.aval.dtype) for value, variable in pairs])


def records_any(rules: Rules, program: Program) -> bool:
    """Whether `program` has an operation that the `rules` name."""
    return any(_holds_match(rules, eqn) for eqn in program.code.jaxpr.eqns)


class Crossings(NamedTuple):
    """Places on a path where a switch changes sign. Rows that are not `found` are padding."""

    before: Float[Array, "most dim"]  # a point just short of the crossing
    after: Float[Array, "most dim"]  # a point just past it
    switch: Int[Array, " most"]  # which switch it is
    found: Bool[Array, " most"]
    complete: Bool[Array, ""]  # false if the path has more crossings than there are rows


def crossings(
    switches_at: Callable[[Float[Array, " dim"]], Float[Array, " switches"]],
    path: Float[Array, "points dim"],
    most: int,
) -> Crossings:
    """The first `most` crossings between neighbouring points of `path`, by bisection. They carry no derivatives."""
    values_at = jax.vmap(lambda point: jax.lax.stop_gradient(switches_at(point)))
    path = jax.lax.stop_gradient(path)
    values = values_at(path)
    changes = ((values[:-1] > 0) != (values[1:] > 0)) & jnp.isfinite(values[:-1] + values[1:])
    cells, switch = jnp.nonzero(changes, size=most)
    own_value = lambda points: jnp.take_along_axis(values_at(points), switch[:, None], 1)[:, 0]
    first, last = values[cells, switch], values[cells + 1, switch]

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        short = ((own_value(middle) > 0) == (first > 0))[:, None]
        return jnp.where(short, middle, ends[0]), jnp.where(short, ends[1], middle)

    before, after = loops.fori_loop(0, _HALVINGS, halve, (path[cells], path[cells + 1]))
    # An end can lie exactly on the crossing, where `>` and `>=` differ, so both step back from it.
    step = path[cells + 1] - path[cells]
    margin = step * 2.0**-_HALVINGS + _ROUNDINGS * jnp.finfo(path.dtype).eps * jnp.abs(before) * jnp.sign(step)
    before, after = before - margin, after + margin
    # A switch that leaps over 0 only echoes an earlier one, which is found in its own right.
    continuous = jnp.abs(own_value(after) - own_value(before)) <= jnp.abs(last - first) / 4
    count = changes.sum()
    return Crossings(before, after, switch, (jnp.arange(most) < count) & continuous, count <= most)


def _difference(eqn: Equation, a: Array, b: Array) -> Array:
    return a - b


def _pairwise(eqn: Equation, values: Array, *_: Array) -> Array:
    """The differences among the elements that an operation ranks."""
    axes = eqn.params.get("axes") or (eqn.params.get("dimension", eqn.params.get("axis", -1)),)
    rows = jnp.moveaxis(values, axes, range(len(axes))).reshape(np.prod([values.shape[axis] for axis in axes]), -1)
    first, second = np.triu_indices(len(rows), 1)
    return rows[first] - rows[second]


def _at_whole_numbers(eqn: Equation, value: Array) -> Array:
    return jnp.sin(np.pi * value)


_SWITCHES: Rules = {
    **dict.fromkeys(("eq", "ne", "gt", "ge", "lt", "le", "lt_to", "le_to", "max", "min"), _difference),
    **dict.fromkeys(("abs", "sign", "atan2"), lambda eqn, value, *_: value),
    **dict.fromkeys(("floor", "ceil", "convert_element_type"), _at_whole_numbers),
    **dict.fromkeys(("reduce_max", "reduce_min", "argmax", "argmin", "cummax", "cummin", "sort", "top_k"), _pairwise),
    "round": lambda eqn, value: jnp.cos(np.pi * value),
    "rem": lambda eqn, value, period: jnp.sin(np.pi * value / period),
    "clamp": lambda eqn, low, value, high: jnp.stack([value - low, high - value]),
}


def _matches(rules: Rules, eqn: Equation) -> bool:
    if eqn.primitive.name not in rules or not jnp.issubdtype(eqn.invars[0].aval.dtype, jnp.floating):
        return False
    return eqn.primitive.name != "convert_element_type" or jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.integer)


def _holds_match(rules: Rules, eqn: Equation) -> bool:
    return _matches(rules, eqn) or any(_holds_match(rules, each) for jaxpr in bodies(eqn) for each in jaxpr.eqns)


def _of_jaxpr(rules: Rules, jaxpr: Jaxpr, args: Sequence[Array]) -> Float[Array, " records"]:
    """The records of an open or a closed jaxpr."""
    jaxpr, constants = opened(jaxpr)
    equations = [eqn for eqn in jaxpr.eqns if _holds_match(rules, eqn)]
    wanted = jaxpr.replace(outvars=[atom for eqn in equations for atom in eqn.invars])
    values = map(jnp.asarray, jax.core.eval_jaxpr(wanted, constants, *args))
    parts = [part for eqn in equations for part in _of_equation(rules, eqn, [next(values) for _ in eqn.invars])]
    return jnp.concatenate([jnp.zeros(0), *(part.ravel().astype(float) for part in parts)])


def _of_equation(rules: Rules, eqn: Equation, operands: list[Array]) -> Iterator[Array]:
    name, params = eqn.primitive.name, eqn.params
    if _matches(rules, eqn):
        yield rules[name](eqn, *operands)
    elif name == "cond":
        yield from (_of_jaxpr(rules, branch, operands[1:]) for branch in params["branches"])
    elif name == "scan":
        yield _of_scan(rules, eqn, operands)
    elif name == "while":  # The number of turns is unknown, so only the first is looked into.
        yield _of_jaxpr(rules, params["body_jaxpr"], operands[params["cond_nconsts"] :])
    elif is_call(eqn) or name in CUSTOM_RULES:
        yield _of_jaxpr(rules, callee(eqn), operands)


def _of_scan(rules: Rules, eqn: Equation, operands: list[Array]) -> Array:
    body, (fixed, carried) = eqn.params["jaxpr"], scan_counts(eqn)

    def turn(carry: list[Array], row: list[Array]) -> tuple[list[Array], Array]:
        args = [*operands[:fixed], *carry, *row]
        return core.jaxpr_as_fun(body)(*args)[:carried], _of_jaxpr(rules, body, args)

    start, rows = operands[fixed : fixed + carried], operands[fixed + carried :]
    return loops.scan(turn, start, rows, eqn.params["length"], eqn.params["reverse"])[1]
