"""The time grid: each interval between save times is cut into equal steps of at most `dt`."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from ..arguments import as_real
from ..arrays import AnyArray, namespace, real_dtype, surely
from ..model.question import unrounded
from ..tracing import tracers

MAX_STEPS = 10**9
# Traced times were rounded before they could be subtracted. They are refused if that blurs more than this share of the
# time span, and a smaller blur is counted in the error of a mean.
MAX_BLUR = 1e-3
# A model that reads the time needs a clock that tells apart the quarter steps with which the bias is measured.
TICKS_PER_STEP = 4


class Grid(eqx.Module):
    """The save `times`, and how many steps are `taken` by each. Its size does not depend on the number of steps.

    Attributes:
        gaps: the differences of the times, taken before rounding where the times are known.
        total: a Python int, which fixes the length of the loop, where a reverse-mode derivative may follow. Otherwise
            it is an array, so that a new number of steps does not recompile.
        blur: the share of the time span that is uncertain because traced times were rounded.
        ticks: whether the working precision resolves a step at these times.
    """

    times: Float[AnyArray, " intervals+1"]
    gaps: Float[AnyArray, " intervals"]
    taken: Int[Array, " intervals+1"]
    total: int | Int[AnyArray, ""]
    blur: Float[Array, ""]
    ticks: Bool[Array, ""]
    ok: Bool[Array, ""]

    def steps(self, numbers: Int[Array, " steps"]) -> tuple[Array, Array, Array]:
        """The interval, start and length of each numbered step. Those past the end have length 0."""
        real = jnp.clip(numbers, 0, jnp.maximum(self.total - 1, 0))
        last = len(self.gaps) - 1
        interval = jnp.clip(jnp.searchsorted(self.taken, real, "right") - 1, 0, last) if last else 0 * real
        count = jnp.maximum(self.taken[interval + 1] - self.taken[interval], 1)
        length = self.gaps[interval] / count.astype(self.gaps.dtype)
        start = self.times[interval] + (real - self.taken[interval]).astype(length.dtype) * length
        return interval, start, jnp.where(numbers < self.total, length, 0)

    def evenly(self, intervals: int) -> Grid:
        """The same time span in equal intervals, with at least as many steps."""
        gap, numbers = self.gaps.sum() / intervals, jnp.arange(intervals + 1, dtype=jnp.int32)
        taken = numbers * ((self.total + intervals - 1) // intervals)
        times = self.times[0] + numbers.astype(gap.dtype) * gap
        return Grid(times, jnp.full(intervals, gap), taken, taken[-1], self.blur, self.ticks, self.ok)


def make_grid(times: Float[AnyArray, " intervals+1"], longest: ArrayLike, *, fixed: bool) -> Grid:
    """The grid through `times`, which do not decrease. Equal times are joined by one step of length 0."""
    dt, dtype = unrounded(longest, "dt"), real_dtype()
    if dt.shape != () or surely(dt <= 0):
        raise ValueError(f"`dt` must be one positive number, got {dt}.")
    xp, gaps = namespace(times, dt), times[1:] - times[:-1]
    slack = 4 * float(np.finfo(times.dtype).eps) * xp.abs(times[1:]) + 1e-6 * gaps  # Rounding must not add a step.
    counts = xp.maximum(xp.ceil((gaps - xp.minimum(slack, dt / 2)) / dt), 1)
    ok = xp.all(gaps >= 0) & (dt > 0) & (counts.sum() <= MAX_STEPS)
    if surely(~ok):
        raise ValueError(f"`dt` = {dt} needs {counts.sum():.3g} steps, and the limit is {MAX_STEPS:.0e}: raise `dt`.")
    taken = xp.cumsum(xp.pad(xp.where(ok, counts, 1), (1, 0)).astype(np.int32), dtype=np.int32)

    tick, span = float(np.finfo(dtype).eps) * xp.abs(times).max(), gaps.sum()
    blur = tick / xp.maximum(span, dt) if tracers.is_traced(times) else 0
    ticks = (TICKS_PER_STEP * tick <= xp.minimum(dt, span)) | (span == 0)
    return Grid(
        times=times.astype(dtype),
        gaps=gaps.astype(dtype),
        taken=taken,
        total=int(taken[-1]) if fixed and isinstance(taken, np.ndarray) else xp.asarray(taken[-1]),
        blur=xp.asarray(blur, dtype),
        ticks=xp.asarray(ticks),
        ok=xp.asarray(ok & (blur <= MAX_BLUR)),
    )


def as_times(ts: ArrayLike, least: int = 1) -> Float[AnyArray, " times"]:
    """Save times in the working precision, checked to increase."""
    return check_times(as_real(ts, "ts"), least)


def check_times(times: Float[AnyArray, "..."], least: int = 1) -> Float[AnyArray, " times"]:
    """`times`, if they are a row of at least `least` that increase."""
    if times.ndim != 1 or len(times) < least:
        raise ValueError(
            f"`ts` must be a 1-D array of {least} or more times, the start first; got shape {times.shape}."
        )
    if (stuck := surely(times[1:] <= times[:-1])).any():
        i = int(np.argmax(stuck))
        raise ValueError(
            f"`ts` must increase in {times.dtype}, but ts[{i}] = {times[i]} and ts[{i + 1}] = {times[i + 1]}."
        )
    return times
