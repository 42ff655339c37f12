"""Pictures of hidden states, and of the likelihood of each row."""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
lazy import scipy.special

from ..filtering import LogLikelihood, States


def states(
    smoothed: States,
    ts: ArrayLike | None = None,
    ys: ArrayLike | None = None,
    *,
    axis: int = 0,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """One component of the smoothed state, with a normal band, and the data `ys` at the times `ts`.

    Times are numbers in the model's unit. `ts` may be left out if the states are those of the rows.

    Example:
        >>> ys = np.random.default_rng(0).normal(size=20)
        >>> seen = jd.observe.gaussian(lambda t, x, p: x, scale=0.5)
        >>> jd.plot.states(jd.smooth(jd.models.ornstein_uhlenbeck(), 0.5, ys, observation=seen), ys=ys).get_xlabel()
        't'
    """
    if np.ndim(smoothed.mean) != 2:
        raise ValueError("`smoothed` must hold one row of times. Smooth one series or member at a time for a picture.")
    ax, times = ax or plt.gca(), np.asarray(smoothed.times)
    if ys is not None:
        ax.plot(times if ts is None else ts, np.asarray(ys), ".", color="0.35", markersize=4, label="data")
    order = np.argsort(times, kind="stable")
    mean, deviation = (np.asarray(part)[order, axis] for part in (smoothed.mean, smoothed.deviation))
    reach = scipy.special.ndtri((1 + level) / 2) * deviation
    ax.plot(times[order], mean, color="C0", label="state")
    ax.fill_between(times[order], mean - reach, mean + reach, color="C0", alpha=0.2, lw=0, label=f"{level:.0%} band")
    ax.set(xlabel="t", ylabel=f"$x_{{{axis + 1}}}$")
    ax.legend(frameon=False)
    return ax


def likelihood(found: LogLikelihood, *, ax: Axes | None = None) -> Axes:
    """The log density of each row given the earlier ones. A deep dip marks a row that the model can hardly give."""
    if np.ndim(found.ok):
        raise ValueError("`found` is a batch. Take one member: jax.tree.map(lambda a: a[0], found).")
    ax = ax or plt.gca()
    ax.plot(np.where(np.asarray(found.by_row) == 0, np.nan, found.by_row), ".", markersize=4)
    ax.set(xlabel="row", ylabel="log density, given the earlier rows")
    return ax
