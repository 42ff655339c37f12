"""Rows of observations in the form that a filter reads: each with the time since the one before."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float, Int

from ..arrays import AnyArray, Flag, namespace, real_dtype, running_maximum, surely
from ..tracing.tracers import either
from .rows import Rows, check_order, place

BLOCK = 256  # rows that a filter prepares at once
_MOST_DISTINCT = 16  # gaps that are worth a table


class Row(NamedTuple):
    """One row, or several along a first axis. Padding counts as series of one row with nothing seen."""

    number: Int[AnyArray, " *rows"]
    time: Float[AnyArray, " *rows"]
    gap: Float[AnyArray, " *rows"]  # since the row before, and 0 in a first row
    first: Bool[AnyArray, " *rows"]  # whether the state's law starts afresh here
    y: Float[AnyArray, "*rows width"]  # A missing entry holds a copy of another, so it is safe to compute on.
    seen: Bool[AnyArray, "*rows width"]


class Record(eqx.Module):
    """All series end to end.

    Attributes:
        distinct: the gaps that occur, if they are known and few.
        is_orderly: false if traced times are not increasing.
    """

    rows: Row
    distinct: Float[AnyArray, " gaps"] | None
    is_orderly: Flag

    @property
    def valid(self) -> Bool[AnyArray, " size"]:
        """The rows in which something is seen."""
        return self.rows.seen.any(1)

    @property
    def count(self) -> Int[AnyArray, ""]:
        return self.valid.sum()

    @property
    def size(self) -> int:
        """The number of rows, with the padding."""
        return len(self.rows.time)

    @property
    def gaps(self) -> Float[np.ndarray, " gaps"]:
        """The gaps between rows, which must be known. Lone rows have none, and any unit will do for them."""
        gaps = np.asarray(self.rows.gap)
        return gaps[gaps > 0] if np.any(gaps > 0) else np.ones(1, gaps.dtype)

    def from_complete_rows(self) -> Record:
        """With each series started at its first complete row. Earlier rows become series of their own."""
        rows, xp = self.rows, namespace(self.rows)
        series_start = running_maximum(xp.where(rows.first, rows.number, 0))
        last_complete = running_maximum(xp.where(rows.seen.all(1), rows.number, -1))
        first = rows.first | (xp.roll(last_complete, 1) < series_start)
        return dataclasses.replace(self, rows=rows._replace(first=first, gap=xp.where(first, 0, rows.gap)))


def record_of(rows: Rows) -> Record:
    """The record of these rows. Known times raise a `ValueError` if they are out of order."""
    either(check_order, lambda *_: None)(rows._replace(xs=np.zeros(0)))
    count, dtype = len(rows.ts), real_dtype()
    padding = -count % _grain(count)
    xp, number = namespace(rows.ts), np.arange(count, dtype=np.int32)
    is_timed, starts = xp.isfinite(rows.ts), np.cumsum([0, *rows.lengths[:-1]]).astype(np.int32)
    latest = running_maximum(xp.where(is_timed, number, -1))
    previous = xp.concatenate([np.array([-1], np.int32), latest[:-1]])
    first = previous < np.repeat(starts, rows.lengths)
    gap = xp.where(is_timed & ~first, rows.ts - rows.ts[previous], 0).astype(dtype)
    time = rows.ts[xp.where(latest < 0, xp.argmax(is_timed).astype(np.int32), latest)].astype(dtype)
    padded = lambda a, **how: namespace(a).pad(a, [(0, padding)] + [(0, 0)] * (a.ndim - 1), **how)

    yp = namespace(rows.xs)
    seen = ~yp.isnan(rows.xs)
    stand_in = yp.nan_to_num(yp.take_along_axis(rows.xs, seen.argmax(0)[None], 0))
    untimed = seen.any(1) & ~is_timed
    if surely(untimed).any():
        where = place(int(np.argmax(untimed)), rows.lengths)
        raise ValueError(f"`ts` is missing or not finite at {where}, which has an observation.")
    table = Row(
        number=np.arange(count + padding, dtype=np.int32),
        time=padded(time, mode="edge"),
        gap=padded(gap),
        first=padded(first, constant_values=True),
        y=padded(yp.where(seen, rows.xs, stand_in), mode="edge"),
        seen=padded(seen),
    )
    distinct = either(_distinct, lambda *_: None)(gap, rows.resolution)
    return Record(table, distinct, ~untimed.any() & xp.all((gap > 0) | first | ~is_timed))


def _grain(count: int) -> int:
    """Lengths are rounded up to a multiple of this, so that similar series share a compiled program."""
    return BLOCK if count > 4 * BLOCK else BLOCK // 4 if count > BLOCK else BLOCK // 16


def _distinct(gaps: np.ndarray, resolution: np.ndarray) -> Float[np.ndarray, " gaps"] | None:
    """0 and the other gaps, unless there are many. Those that differ only by the rounding of the times count as one."""
    values, places = np.unique(np.pad(gaps, (0, 1)), return_inverse=True)
    rises = np.diff(values, prepend=0)
    groups = (rises > resolution).cumsum()
    if groups[-1] > _MOST_DISTINCT or values[groups == 0].any():
        return None
    members = groups[places[:-1]]
    counts, totals = np.bincount(members), np.bincount(members, gaps)
    means = totals / counts.clip(1)
    departures = gaps - means[members]
    return means.astype(gaps.dtype) if abs(departures).max() <= 2 * resolution else None
