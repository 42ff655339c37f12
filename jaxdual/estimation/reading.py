"""Times and observations as people have them, read into one flat list of rows."""

import datetime
import warnings
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ..arguments import as_real, real_dtype
from ..errors import is_traced

_DAY = 86400.0
_SECONDS = {"millisecond": 1e-3, "second": 1.0, "minute": 60.0, "hour": 3600.0, "day": _DAY, "week": 7 * _DAY}
_SECONDS |= {"month": 365.25 / 12 * _DAY, "year": 365.25 * _DAY}


class Rows(NamedTuple):
    """All series end to end. Known times stay in float64, whatever the working precision."""

    ts: Any  # (rows,)
    xs: Any  # (rows, dim)
    lengths: tuple[int, ...]
    resolution: Any  # how far rounding of the times can move a gap


def read(ts: Any, xs: Any, dim: int, time_unit: Any) -> Rows:
    """Check the shapes of `ts` and `xs` against each other and flatten them."""
    groups = _series(xs, dim)
    lengths = tuple(n for group in groups for n in [group.shape[1]] * group.shape[0])
    times = _as_numbers([_as_times(part) for part in (ts if _is_nested(ts) else [ts])], time_unit)
    xp = jnp if is_traced(times) else np
    eps = max(float(jnp.finfo(part.dtype).eps) for part in times)
    if len(times) == 1 and times[0].ndim == 0:
        flat = times[0] * np.concatenate([np.arange(n, dtype=float) for n in lengths])
        eps = eps if xp is jnp else float(np.finfo(float).eps)
    else:
        shared = len(times) == 1 and times[0].ndim == 1
        found = [n for part in times for n in [part.shape[-1]] * int(np.prod(part.shape[:-1]))]
        if tuple(found * len(lengths) if shared else found) != lengths or any(part.ndim > 2 for part in times):
            raise ValueError(
                f"`ts` must give one time for each observation, but it has {_describe(found)} and `xs` has "
                f"{_describe(lengths)}. Observations are (n, {dim}), (series, n, {dim}) or a list of series."
            )
        flat = xp.tile(times[0], len(lengths)) if shared else xp.concatenate([part.ravel() for part in times])
    flat = flat.astype(float)
    rows = (jnp if is_traced(groups) else np).concatenate([group.reshape(-1, dim) for group in groups])
    latest = xp.max(xp.where(xp.isfinite(flat), xp.abs(flat), 0), initial=0)
    return Rows(flat, rows, lengths, xp.asarray(2 * eps * latest, real_dtype()))


def _describe(lengths: Any) -> str:
    span = f"{min(lengths)}" if min(lengths) == max(lengths) else f"{min(lengths)} to {max(lengths)}"
    return f"length {span}" if len(lengths) == 1 else f"{len(lengths)} series of length {span}"


def _is_nested(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and np.ndim(value[0]) > 0


def _series(xs: Any, dim: int) -> list[Any]:
    """Arrays of shape `(series, n, dim)`."""
    if hasattr(xs, "columns") and xs.shape[1] != dim:
        raise ValueError(
            f"`xs` has the columns {list(xs.columns)!r:.80}, but the model has dim={dim}. Select the state's columns, "
            "or pass several series as a list."
        )
    apart = _is_nested(xs) and (hasattr(xs[0], "to_numpy") or np.ma.isMaskedArray(xs[0]) or _is_ragged(xs))
    groups = []
    for part in xs if apart else [xs]:
        if hasattr(part, "to_numpy") and hasattr(part, "isna"):
            part = np.where(part.isna(), np.nan, part)
        if np.ma.isMaskedArray(part):
            part = np.ma.filled(part.astype(float), np.nan)
        array = as_real(part, "xs", finite=False)
        shape = array.shape
        if dim == 1 and (array.ndim == 1 or shape[-1:] != (1,)):
            array = array[..., None]
        if array.shape[-1:] != (dim,) or array.ndim not in ((2,) if apart else (2, 3)):
            raise ValueError(
                f"`xs` must have shape (n, {dim}) or (series, n, {dim}), or be a list of series, got {shape}. "
                "Every component of the state must be observed: hidden states are not supported."
            )
        groups.append(array if array.ndim == 3 else array[None])
    if sum(group.shape[0] * group.shape[1] for group in groups) < 2:
        raise ValueError("Too few observations: `xs` has no transition from one observation to the next.")
    return groups


def _is_ragged(parts: Any) -> bool:
    return all(hasattr(part, "__len__") for part in parts) and len(set(map(len, parts))) > 1


def _as_times(ts: Any) -> Any:
    """An array of floats, datetime64 or timedelta64."""
    if is_traced(ts):
        traced = jnp.asarray(ts)
        return traced if jnp.issubdtype(traced.dtype, jnp.floating) else traced.astype(float)
    try:
        zoned = getattr(getattr(ts, "dtype", None), "tz", None) is not None
        array = np.asarray(ts, "datetime64[ns]" if zoned else None)
        first = array.flat[0] if array.size else 0.0
        if hasattr(first, "to_timestamp"):  # pandas periods
            return np.array([period.to_timestamp() for period in array], "datetime64[us]")
        if isinstance(first, datetime.timedelta):
            return array.astype("timedelta64[us]")
        if isinstance(first, datetime.date | str) or array.dtype in ("datetime64[Y]", "datetime64[M]"):
            with warnings.catch_warnings(action="ignore"):  # NumPy says that it converts time zones to UTC
                return array.astype("datetime64[us]")
        if ts is None or array.dtype.kind == "c":
            raise TypeError
        return array if array.dtype.kind in "fmM" else array.astype(float)
    except (TypeError, ValueError):
        raise TypeError(f"`ts` must hold numbers, dates or ISO 8601 strings, got {ts!r:.80}.") from None


def _as_numbers(times: list[Any], unit: Any) -> list[Any]:
    """Dates as multiples of `unit` since the earliest."""
    kinds = {part.dtype.kind for part in times}
    if not kinds & {"m", "M"}:
        if unit is not None:
            raise ValueError("`time_unit` applies to dates, but `ts` holds numbers, which are used as they are.")
        return times
    if len(kinds) > 1:
        raise TypeError("`ts` mixes dates with numbers or durations.")
    if unit is None:
        raise ValueError(
            '`ts` holds dates or durations, and rates depend on the unit of time. State it: time_unit="year", say.'
        )
    if isinstance(unit, datetime.timedelta | np.timedelta64):
        seconds = unit.total_seconds() if isinstance(unit, datetime.timedelta) else unit / np.timedelta64(1, "s")
    else:
        seconds = _SECONDS.get(str(unit).lower().removesuffix("s"), 0.0)
    if not seconds > 0:
        raise ValueError(f"`time_unit` must be a positive timedelta or one of {list(_SECONDS)}, got {unit!r:.80}.")
    if kinds == {"M"}:
        origin = np.sort(np.concatenate([part.ravel() for part in times]))[:1]  # NaT sorts last
        times = [part - origin for part in times]
    return [np.asarray(part / np.timedelta64(1, "s") / seconds) for part in times]
