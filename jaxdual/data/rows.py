"""Times and observations as people have them, read into one flat list of rows."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Real
lazy import pandas as pd

from ..arguments import as_real
from ..arrays import AnyArray, namespace, real_dtype
from ..tracing.tracers import either
from .dates import TimeUnit, as_numbers, as_times

_MOST_LISTED = 8  # rows in a message


class Rows(NamedTuple):
    """All series end to end. Times are not rounded to the working precision: their differences are taken first."""

    ts: Real[AnyArray, " rows"]
    xs: Float[AnyArray, "rows dim"]
    lengths: tuple[int, ...]
    resolution: Float[AnyArray, ""]  # how far rounding of the times can move a gap
    time_eps: float  # the relative spacing of the floats in which the times were given
    state_eps: float  # that of the observations


class Columns(NamedTuple):
    """What a row must hold, and how messages speak of it."""

    width: int
    name: str  # of the argument
    reason: str  # a sentence on why a row has this width
    is_strict: bool = False  # whether a table with more rows than columns is never a panel of short series

    @staticmethod
    def of_state(dim: int, name: str = "xs") -> Columns:
        return Columns(
            dim, name, f"The model has dim={dim}. If the data show only part of the state, pass `observation`."
        )


def width_of(ts: Any, xs: Any) -> int:
    """How many entries a row seems to have, where no model says. A table has a column for each, if the times allow."""
    if _is_nested(xs) and (_is_nested(xs[0]) or _is_labelled(xs[0]) or np.ndim(xs[0]) > 1 or _is_ragged(xs)):
        return np.shape(xs[0])[-1] if np.ndim(xs[0]) > 1 else 1
    shape = either(np.shape, lambda xs: jnp.asarray(xs).shape)(xs)
    is_panel = len(shape) == 2 and (_is_nested(ts) or np.shape(ts) not in ((), shape[:1]))
    return 1 if len(shape) < 2 or is_panel else shape[-1]


def read(ts: Any, xs: Any, columns: Columns, time_unit: TimeUnit | None) -> Rows:
    """Check the shapes of `ts` and `xs` against each other and flatten them."""
    dim, name = columns.width, columns.name
    if (
        columns.is_strict
        and dim == 1
        and np.ndim(ts[0] if _is_nested(ts) else ts) == 0
        and 1 < width_of(ts, xs) < len(xs)
    ):
        raise ValueError(
            f"`{name}` has {width_of(ts, xs)} entries in a row. {columns.reason} For a panel of short series, use the "
            "shape (series, n, 1)."
        )
    groups = _series(xs, columns)
    lengths = tuple(n for group in groups for n in [group.shape[1]] * group.shape[0])
    times = as_numbers([as_times(part) for part in (ts if _is_nested(ts) else [ts])], time_unit)
    xp = namespace(times)
    time_eps = _eps(times)
    if len(times) == 1 and times[0].ndim == 0:
        flat = times[0] * np.concatenate([np.arange(n, dtype=float) for n in lengths])
        time_eps = _eps([flat])
    else:
        shared = len(times) == 1 and times[0].ndim == 1
        found = [n for part in times for n in [part.shape[-1]] * int(np.prod(part.shape[:-1]))]
        if tuple(found * len(lengths) if shared else found) != lengths or any(part.ndim > 2 for part in times):
            raise ValueError(
                f"`ts` must give one time for each observation, but it has {_describe(found)} and `{name}` has "
                f"{_describe(lengths)}. Observations are (n, {dim}), (series, n, {dim}) or a list of series. "
                + columns.reason
            )
        flat = xp.tile(times[0], len(lengths)) if shared else xp.concatenate([part.ravel() for part in times])
    if isinstance(flat, np.ndarray) or jnp.issubdtype(flat.dtype, jnp.floating):
        flat = flat.astype(float)  # Traced whole numbers stay as they are, since they may not fit in a float32.
    rows = namespace(groups).concatenate([group.reshape(-1, dim) for group in groups])
    rows = as_real(rows, name, finite=False)
    latest = xp.max(xp.where(xp.isfinite(flat), xp.abs(flat), 0), initial=0)
    resolution = xp.asarray(2 * time_eps * latest.astype(float), real_dtype())
    return Rows(flat, rows, lengths, resolution, time_eps, _eps([*groups, rows]))


def times_beside(ts: Any, others: Any, time_unit: TimeUnit | None) -> Float[np.ndarray, "..."]:
    """The times `at`, as numbers on the same clock as `ts`."""
    parts = [as_times(part) for part in (ts if _is_nested(ts) else [ts])]
    alone, (*shared, found) = as_numbers(parts, time_unit), as_numbers([*parts, as_times(others)], time_unit)
    if found.ndim > 1 or found.size == 0 or not np.isfinite(np.asarray(found)).all():
        raise ValueError(f"`at` must be one finite time or a list of them, got {others!r:.80}.")
    return np.asarray(found, float) - np.nanmax(
        np.asarray(shared[0] - alone[0])
    )  # An earlier date would have moved time 0.


def place(row: int, lengths: tuple[int, ...]) -> str:
    """Where the user finds a row of the flat list."""
    edges = np.cumsum([0, *lengths])
    series = int(np.searchsorted(edges, row, "right")) - 1
    return f"row {row - edges[series]}" + (f" of series {series}" if len(lengths) > 1 else "")


def list_rows(marks: Bool[AnyArray, " rows"], lengths: tuple[int, ...]) -> str:
    """The places of the first few marked rows, and how many more there are."""
    (rows,) = np.nonzero(marks)
    places = [place(int(row), lengths) for row in rows[:_MOST_LISTED]]
    places += [f"{len(rows) - _MOST_LISTED} more"] * (len(rows) > _MOST_LISTED)
    return " and ".join(filter(None, [", ".join(places[:-1]), places[-1]]))


def check_order(rows: Rows) -> None:
    """Refuse known times that don't increase within each series."""
    series = np.repeat(np.arange(len(rows.lengths)), rows.lengths)
    (known,) = np.nonzero(np.isfinite(np.asarray(rows.ts)))
    steps = np.where(np.diff(series[known]) == 0, np.diff(rows.ts[known]), 1)
    for wrong, cause in (
        (steps < 0, "is unsorted: the time at {} is earlier than the one before. Sort the data by time."),
        (steps == 0, "has a repeated time at {}. Drop or average the duplicates." + _coarse_hint(rows)),
    ):
        if wrong.any():
            where = place(int(known[np.argmax(wrong) + 1]), rows.lengths)
            raise ValueError("`ts` must be strictly increasing, but " + cause.format(where))


def _coarse_hint(rows: Rows) -> str:
    span = np.ptp(np.ma.masked_invalid(rows.ts).compressed()) if rows.resolution else np.inf
    return " The times may have been rounded together: keep them in float64." * bool(
        rows.resolution * max(rows.lengths) > span > 0
    )


def _eps(arrays: list[AnyArray]) -> float:
    """The relative spacing of the coarsest floats among these arrays, and at least that of float64."""
    dtypes = [array.dtype for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)]
    return max(float(jnp.finfo(dtype).eps) for dtype in [np.float64, *dtypes])


def _describe(lengths: Sequence[int]) -> str:
    span = f"{min(lengths)}" if min(lengths) == max(lengths) else f"{min(lengths)} to {max(lengths)}"
    return f"length {span}" if len(lengths) == 1 else f"{len(lengths)} series of length {span}"


def _is_nested(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and np.ndim(value[0]) > 0


def _series(xs: Any, columns: Columns) -> list[Float[np.ndarray | Array, "series n dim"]]:
    """The observations in groups of series of one length, each in the precision in which it was given."""
    apart = _is_nested(xs) and (_is_ragged(xs) or any(map(_is_labelled, _one_of_each_type(xs))))
    groups, dim, name = [], columns.width, columns.name
    for part in _matched_by_name(xs if apart else [xs], columns):
        array = either(lambda part: _with_nan_for_missing(part, name), _as_floats)(part)
        shape = array.shape
        if dim == 1 and (array.ndim == 1 or shape[-1:] != (1,)):
            array = array[..., None]
        if array.shape[-1:] != (dim,) or array.ndim not in ((2,) if apart else (2, 3)):
            raise ValueError(
                f"`{name}` must have shape (n, {dim}) or (series, n, {dim}), or be a list of series, got {shape}. "
                + columns.reason
            )
        groups.append(array if array.ndim == 3 else array[None])
    if sum(group.shape[0] * group.shape[1] for group in groups) < 2:
        raise ValueError(f"Too few observations: `{name}` has no transition from one observation to the next.")
    return groups


def _is_ragged(parts: Sequence[Any]) -> bool:
    return all(hasattr(part, "__len__") for part in parts) and len(set(map(len, parts))) > 1


def _one_of_each_type(parts: Sequence[Any]) -> Iterable[Any]:
    return {type(part): part for part in parts}.values()


def _is_labelled(part: object) -> bool:
    """Whether stacking this series with others would lose its names or its mask."""
    return hasattr(part, "to_numpy") or np.ma.isMaskedArray(part)


def _matched_by_name(parts: Sequence[Any], columns: Columns) -> list[Any]:
    """The series, with each frame's columns in the order of the first frame that has the same names."""
    orders: list[list[Hashable]] = []
    matched = []
    for part in parts:
        if not hasattr(part, "columns"):
            matched.append(part)
            continue
        names = list(part.columns)
        if len(names) != columns.width:
            raise ValueError(
                f"`{columns.name}` has the columns {names!r:.80}. {columns.reason} Select the right columns, "
                "or pass several series as a list."
            )
        order = next((order for order in orders if set(order) == set(names)), names)
        for other in orders:
            if any(name in other and other[i] != name for i, name in enumerate(order)):
                raise ValueError(
                    f"`{columns.name}` has a series with the columns {other!r:.80} and one with {names!r:.80}, "
                    "which can't be matched by name or by position. Give all the same columns."
                )
        orders += [order] * (order not in orders)
        matched.append(part if order == names else part[order])
    return matched


def _as_floats(traced: Any) -> Float[Array, "..."]:
    array = jnp.asarray(traced)
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)


def _with_nan_for_missing(part: Any, name: str) -> Float[np.ndarray | Array, "..."]:
    """An array of floats, with NaN for `None`, `pd.NA` and masked entries."""
    try:
        values = np.asarray(part)
        if part is None or values.dtype.kind in "cmM":
            raise TypeError
        if values.dtype == object:
            values = np.where(pd.isna(values), np.nan, values)
        if not jnp.issubdtype(values.dtype, jnp.floating):
            values = values.astype(float)
    except TypeError, ValueError:
        raise TypeError(f"`{name}` must hold real numbers, in series that are rectangular, got {part!r:.80}.") from None
    return np.where(np.ma.getmaskarray(part), np.nan, values) if np.ma.isMaskedArray(part) else values
