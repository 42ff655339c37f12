"""Times as people have them (numbers, dates, periods, durations and strings), read into numbers."""

import datetime
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Shaped
lazy import pandas as pd

from ..tracing.tracers import either

Times = Shaped[np.ndarray | Array, "*times"]  # numbers, datetime64 or timedelta64
TimeUnit = str | datetime.timedelta | np.timedelta64

_DAY = 86400.0
_SECONDS = {"millisecond": 1e-3, "second": 1.0, "minute": 60.0, "hour": 3600.0, "day": _DAY, "week": 7 * _DAY}
_SECONDS |= {"month": 365.25 / 12 * _DAY, "year": 365.25 * _DAY}
_SECOND = np.timedelta64(1, "s")


def as_times(ts: object) -> Times:
    """An array of numbers, datetime64 or timedelta64, with NaN or NaT where a time is missing."""
    return either(_known_times, jnp.asarray)(ts)


def _known_times(ts: Any) -> Times:
    try:
        is_zoned = getattr(getattr(ts, "dtype", None), "tz", None) is not None
        array = np.asarray(ts, f"datetime64[{ts.dtype.unit}]" if is_zoned else None)
        if ts is None or array.dtype.kind in "cb":
            raise TypeError
        if array.dtype.kind in "OSU":
            array = _parsed(array.ravel()).reshape(array.shape)
        return np.where(np.ma.getmaskarray(ts), np.array(None, array.dtype), array) if np.ma.is_masked(ts) else array
    except TypeError, ValueError:
        raise TypeError(
            f'`ts` must hold numbers, dates or ISO 8601 strings such as "2024-01-31", got {ts!r:.80}. Other ways '
            'to write a date are ambiguous: parse them first, as with pandas.to_datetime(ts, format="%d/%m/%Y").'
        ) from None


def _parsed(values: Shaped[np.ndarray, " times"]) -> Shaped[np.ndarray, " times"]:
    """Strings and Python objects as one array. The format is fixed, since pandas would guess at 01/02/2024."""
    missing = pd.isna(values)
    kind = pd.api.types.infer_dtype(values[~missing])
    if kind == "period":
        return pd.PeriodIndex(values).to_timestamp().to_numpy()
    if kind in ("timedelta", "timedelta64"):
        return pd.to_timedelta(values).to_numpy()
    if kind == "string" and pd.Index(values[~missing]).str.fullmatch(r"\d+\.\d+").any():
        raise ValueError("2020.5 may be the middle of the year, and pandas would read it as May.")
    if kind in ("string", "date", "datetime", "datetime64", "mixed"):
        return pd.to_datetime(values, format="ISO8601", utc=True).tz_localize(None).to_numpy()
    return np.where(missing, np.nan, values).astype(float)


def as_numbers(times: list[Times], unit: TimeUnit | None) -> list[Times]:
    """Dates as multiples of `unit` since the earliest, and durations as multiples of it. Numbers stay as they are."""
    kinds = {part.dtype.kind for part in times}
    if not kinds & {"m", "M"}:
        if unit is not None:
            raise ValueError("`time_unit` applies to dates, but `ts` holds numbers, which are used as they are.")
        return times
    if len(kinds) > 1:
        raise TypeError("`ts` mixes dates with numbers or durations.")
    length = _seconds_in(unit)
    wholes, fractions = zip(*map(_in_seconds, times), strict=True)
    if kinds == {"M"}:
        whole, fraction = (np.concatenate([part.ravel() for part in parts]) for parts in (wholes, fractions))
        earliest = np.lexsort((fraction, whole))[:1]  # NaN sorts last.
        wholes = tuple(part - whole[earliest] for part in wholes)
        fractions = tuple(part - fraction[earliest] for part in fractions)
    return [np.asarray((whole + fraction) / length) for whole, fraction in zip(wholes, fractions, strict=True)]


def _in_seconds(times: Times) -> tuple[Float[np.ndarray, "*times"], Float[np.ndarray, "*times"]]:
    """Whole seconds and their fractions. A difference of dates in nanoseconds would overflow past 292 years."""
    whole = np.asarray(times).astype(f"{times.dtype.kind}8[s]")
    has_fractions = np.datetime_data(times.dtype)[0].endswith("s")
    fraction = (np.asarray(times) - whole) / _SECOND if has_fractions else np.zeros(times.shape)
    return np.where(np.isnat(whole), np.nan, whole.astype(np.int64)), np.asarray(fraction)


def _seconds_in(unit: TimeUnit | None) -> float:
    if unit is None:
        raise ValueError(
            '`ts` holds dates or durations, and rates depend on the unit of time. State it: time_unit="year", say.'
        )
    if isinstance(unit, datetime.timedelta | np.timedelta64):
        seconds = float(sum(_in_seconds(as_times(unit))))
    else:
        seconds = _SECONDS.get(str(unit).lower().removesuffix("s"), 0.0)
    if not seconds > 0:
        raise ValueError(f"`time_unit` must be a positive timedelta or one of {list(_SECONDS)}, got {unit!r:.80}.")
    return seconds
