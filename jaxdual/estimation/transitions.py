"""Pairs of consecutive observations, their checks, and the streaming pass over them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, PyTree

from .. import loops
from ..arrays import AnyArray, beside, namespace, real_dtype, running_maximum
from ..data.rows import Rows, check_order, place
from ..model.sde import SDE
from ..tracing import compiling, tracers
from ..tracing.tracers import either
from .status import Code, Status

BLOCK = 1024  # transitions in one step of a pass: its intermediates stay in cache
_LEAST_CONSTANT = 8  # so many transitions without a move are no accident of rounding


class Transitions(eqx.Module):
    """One entry for each row, along the last axis: the step into it from the last complete row of its series.

    Entries that are not `valid` (first rows, gaps and padding) hold a copy of a valid one, so they are safe to
    compute on.
    """

    time: Float[AnyArray, " size"]  # when the step starts
    gap: Float[AnyArray, " size"]
    start: Float[AnyArray, "dim size"]
    end: Float[AnyArray, "dim size"]
    valid: Bool[AnyArray, " size"]
    table: PyTree = None  # what a `Tabulated` law holds for each entry

    @property
    def count(self) -> Int[AnyArray, ""]:
        return self.valid.sum()

    @property
    def squared_move(self) -> Float[AnyArray, " dim"]:
        """The mean square of a transition's increment, for each axis."""
        return self.mean((self.end - self.start) ** 2)

    def mended(self) -> Transitions:
        """With each entry that is not valid replaced by the last valid one, or else by the first."""
        source = jax.lax.cummax(jnp.where(self.valid, jnp.arange(self.valid.size), jnp.argmax(self.valid)))
        return dataclasses.replace(self.at(source), valid=self.valid)

    def at(self, rows: Int[AnyArray, " n"]) -> Transitions:
        """These entries, in this order."""
        return jax.tree.map(lambda a: a[..., rows], self)

    def mean(self, values: Float[AnyArray, "... size"]) -> Float[Array, "..."]:
        """The average over the valid entries of the last axis."""
        return self.total(values) / self.count.astype(values.dtype)

    def total(self, values: Float[AnyArray, "... size"]) -> Float[Array, "..."]:
        """The sum over the valid entries of the last axis."""
        return self.masked(values).sum(-1)

    def masked(self, values: Float[AnyArray, "... size"]) -> Float[Array, "... size"]:
        """`values` with zeros at the entries that are not valid."""
        xp = namespace(values, self.valid)
        return xp.where(beside(values, self.valid), values, 0)


def stream(
    step: Callable[[Transitions], tuple[PyTree, PyTree]], data: Transitions, block: int
) -> tuple[PyTree, PyTree]:
    """Apply `step` to blocks of the data. It returns sums, which are added, and entries, which are joined."""
    if data.valid.size <= block:
        return step(data)
    blocks = jax.tree.map(lambda a: jnp.moveaxis(a.reshape(*a.shape[:-1], -1, block), -2, 0), data)
    sums, entries = loops.map(step, blocks)
    join = lambda a: jnp.moveaxis(a, 0, -2).reshape(*a.shape[1:-1], -1)
    return jax.tree.map(lambda a: a.sum(0), sums), jax.tree.map(join, entries)


def transitions(rows: Rows, sde: SDE, least: int, interior: bool) -> tuple[Transitions, Code]:
    """The transitions and their `Status`. Known data raise a `ValueError` where traced data set the status.

    Args:
        least: the fewest transitions that will do.
        interior: whether an observation on a face of the domain counts as outside it.
    """
    if not tracers.is_traced(rows.ts):  # Known times raise, even beside traced observations.
        check_order(rows)
    coarse = rows.ts.astype(real_dtype())
    remainder = rows.ts - coarse.astype(rows.ts.dtype)  # It keeps the gaps exact in float32.
    rules = _Rules(rows.lengths, sde.domain, least, interior)

    def raising(times: _Times, xs: AnyArray) -> tuple[Transitions, Code]:
        with np.errstate(invalid="ignore"):
            data, faults = _pair(times, xs, rules)
        _refuse(rows, sde, data, faults, least)
        return data, np.int32(Status.CONVERGED)

    times = coarse, remainder.astype(real_dtype())
    return either(raising, functools.partial(_with_status, rules=rules))(times, rows.xs)


_Times = tuple[Float[AnyArray, " rows"], Float[AnyArray, " rows"]]  # in the working precision, and what that leaves
_Faults = dict[Status, Bool[AnyArray, "..."]]  # where each occurs


class _Rules(NamedTuple):
    lengths: tuple[int, ...]
    domain: tuple[tuple[float, ...], tuple[float, ...]]
    least: int
    interior: bool


@functools.partial(compiling.jit, static_argnames="rules")
def _with_status(times: _Times, xs: Array, rules: _Rules) -> tuple[Transitions, Code]:
    data, faults = _pair(times, xs, rules)
    return data, jnp.select([fault.any() for fault in faults.values()], list(map(jnp.int32, faults)), 0)


def _pair(times: _Times, xs: Float[AnyArray, "rows dim"], rules: _Rules) -> tuple[Transitions, _Faults]:
    """Each complete row with the last complete one before it in its series."""
    xp, (lengths, domain, least, interior) = namespace(times, xs), rules
    rows, edges = len(xs), np.cumsum([0, *lengths])
    seen = ~xp.isnan(xs).any(1)
    previous = xp.concatenate([xp.array([-1]), running_maximum(xp.where(seen, xp.arange(rows), -1))[:-1]])
    valid = seen & (previous >= np.repeat(edges[:-1], lengths))
    gap = (times[0] - times[0][previous]) + (times[1] - times[1][previous])

    lower, upper = (np.array([side], xs.dtype) for side in domain)
    outside = (xs <= lower) | (xs >= upper) if interior else (xs < lower) | (xs > upper) | xp.isinf(xs)
    # For each series, count its transitions and the moves of each component.
    marks = xp.concatenate([valid[:, None], valid[:, None] & (xs != xs[previous])], 1)
    tally = xp.concatenate([xp.zeros((1, marks.shape[1]), int), xp.cumsum(marks, 0)])
    steps, moves = xp.split(tally[edges[1:]] - tally[edges[:-1]], [1], 1)
    faults = {
        Status.TIMES: (seen & ~xp.isfinite(times[0])) | (valid & ~(gap > 0)),
        Status.OUTSIDE: outside,
        Status.TOO_FEW: valid.sum() < least,
        Status.CONSTANT: (moves == 0) & ((steps >= _LEAST_CONSTANT) | (moves.sum(0, keepdims=True) == 0)),
    }

    # Sizes are rounded up, so that series of similar length share one compiled program.
    size = BLOCK * -(-rows // BLOCK) if rows > BLOCK else max(64, 1 << (rows - 1).bit_length())
    valid = xp.pad(valid, (0, size - rows))
    row = xp.where(valid, xp.arange(size), xp.argmax(valid))
    return Transitions(times[0][previous[row]], gap[row], xs[previous[row]].T, xs[row].T, valid), faults


def _refuse(rows: Rows, sde: SDE, data: Transitions, faults: _Faults, least: int) -> None:
    if faults[Status.TIMES].any():
        where = place(int(np.argmax(faults[Status.TIMES])), rows.lengths)
        raise ValueError(f"`ts` is missing or not finite at {where}, which has an observation.")
    if faults[Status.OUTSIDE].any():
        row, axis = np.argwhere(faults[Status.OUTSIDE])[0]
        value, box = rows.xs[row, axis], [side[axis] for side in sde.domain]
        cause = f"outside the model's domain {box}" + (f" for component {axis}" if sde.dim > 1 else "")
        if value in box:
            cause = f"on the edge of the model's domain {box}, where the exact density is zero or infinite"
        cause = "infinite" if abs(value) == np.inf else cause
        raise ValueError(
            f"`xs` holds {value:g} at {place(int(row), rows.lengths)}, which is {cause}."
            " Correct it, mark it as missing with NaN, or choose another model or method."
        )
    hidden = np.isnan(np.asarray(rows.xs)).all(0)
    if hidden.any() and not hidden.all():
        raise ValueError(
            f"Component {np.argmax(hidden)} of `xs` is never observed, and this method needs whole states. "
            "Use the default method."
        )
    if faults[Status.TOO_FEW]:
        raise ValueError(
            f"Too few observations: this fit needs at least {least} transitions between rows without NaN, "
            f"but `xs` has {data.count}."
        )
    if faults[Status.CONSTANT].any():
        series, axis = np.argwhere(faults[Status.CONSTANT])[0]
        what = f"series {series} of `xs`" if len(rows.lengths) > 1 else "`xs`"
        what = f"component {axis} of {what}" if sde.dim > 1 else what
        raise ValueError(f"A diffusion can't be fitted to a constant series, and {what} never changes.")
