"""The time grid: each interval between save times is cut into equal steps of at most `dt`."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arguments import as_real
from ..errors import is_traced

MAX_STEPS = 10**9


class Grid(eqx.Module):
    """The save `times`, and how many steps are `taken` by each. Its size does not depend on the number of steps.

    `total` is a Python int, which fixes the length of the loop, where a reverse-mode derivative may follow. Otherwise
    it is an array, so that a new number of steps does not recompile.
    """

    times: Array
    taken: Array
    total: Any
    ok: Any

    def steps(self, numbers: Array) -> tuple[Array, Array, Array]:
        """The interval, start and length of each numbered step. Those past the end have length 0."""
        real = jnp.clip(numbers, 0, jnp.maximum(self.total - 1, 0))
        last = len(self.times) - 2
        interval = jnp.clip(jnp.searchsorted(self.taken, real, "right") - 1, 0, last) if last else 0 * real
        count = jnp.maximum(self.taken[interval + 1] - self.taken[interval], 1)
        length = (self.times[interval + 1] - self.times[interval]) / count.astype(self.times.dtype)
        start = self.times[interval] + (real - self.taken[interval]).astype(length.dtype) * length
        return interval, start, jnp.where(numbers < self.total, length, 0)


def make_grid(times: Any, dt: Any, *, fixed: bool) -> Grid:
    """The grid through `times`, which do not decrease. Equal times are joined by one step of length 0."""
    dt = as_real(dt, "dt")
    if dt.shape != () or (not is_traced(dt) and dt <= 0):
        raise ValueError(f"`dt` must be one positive number, got {dt}.")
    xp = jnp if is_traced(times, dt) else np
    gaps = xp.diff(times)
    slack = 4 * np.finfo(times.dtype).eps * xp.abs(times[1:]) + 1e-6 * gaps  # Rounding must not add a step.
    counts = xp.maximum(xp.ceil((gaps - xp.minimum(slack, dt / 2)) / dt), 1)
    ok = xp.all(gaps >= 0) & (dt > 0) & (counts.sum() <= MAX_STEPS)
    if xp is np and not ok:
        raise ValueError(f"`dt` = {dt} needs {counts.sum():.3g} steps, and the limit is {MAX_STEPS:.0e}: raise `dt`.")
    taken = xp.cumsum(xp.pad(xp.where(ok, counts, 1), (1, 0)).astype(np.int32), dtype=np.int32)
    return Grid(times, taken, int(taken[-1]) if fixed and xp is np else xp.asarray(taken[-1]), xp.asarray(ok))


def as_times(ts: Any, least: int = 1) -> Any:
    """Save times, checked to increase."""
    times = as_real(ts, "ts")
    if times.ndim != 1 or len(times) < least:
        raise ValueError(
            f"`ts` must be a 1-D array of {least} or more times, the start first; got shape {times.shape}."
        )
    if not is_traced(times) and np.any(stuck := np.diff(times) <= 0):
        i = int(np.argmax(stuck))
        raise ValueError(
            f"`ts` must increase in {times.dtype}, but ts[{i}] = {times[i]} and ts[{i + 1}] = {times[i + 1]}."
        )
    return times
