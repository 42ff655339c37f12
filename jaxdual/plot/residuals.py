"""The standardised residuals of a parameter estimate."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

if TYPE_CHECKING:
    from ..estimation import Estimate

_MOST_POINTS = 20_000


def residuals(est: "Estimate", ax: Sequence[Axes] | None = None, *, lags: int = 20) -> Sequence[Axes]:
    """Draw the residuals against time, against the state, and their autocorrelation. Returns the three axes.

    If the model fits, they form an even band of unit spread in the first two, and the autocorrelations stay within
    the shaded 95% band. They need not be Gaussian. `ax`, if given, is a sequence of three axes.

    Example:
        >>> xs = np.random.default_rng(0).normal(size=200).cumsum()
        >>> len(jd.plot.residuals(jd.estimate(jd.models.ornstein_uhlenbeck(), 1.0, xs, "exact")))
        3
    """
    if np.ndim(est.ok):
        raise ValueError("`est` is a batch. Take one member: jax.tree.map(lambda a: a[0], est).")
    if not est.ok:
        raise ValueError(f"A failed fit has no residuals. {est.message}")
    if ax is None:
        ax = plt.subplots(1, 3, figsize=(11, 3), layout="constrained")[1]
    if np.asarray(ax).shape != (3,):
        raise ValueError("`ax` must be a sequence of three axes.")
    seen = ~np.isnan(np.asarray(est.times))
    times, starts, z = (np.asarray(a)[seen] for a in (est.times, est.starts, est.residuals))
    shown, shifts = slice(None, None, 1 + len(z) // _MOST_POINTS), np.arange(1, min(lags, len(z) - 1) + 1)
    for axis, column in enumerate(z.T):
        dots: dict[str, Any] = dict(
            marker=".", linestyle="", markersize=3, alpha=0.6, color=f"C{axis}", rasterized=True
        )
        ax[0].plot(times[shown], column[shown], **dots)
        ax[1].plot(starts[shown, axis], column[shown], **dots)
        known = np.nan_to_num(column)  # A row may be partly missing.
        correlation = [known[k:] @ known[:-k] / (known @ known) for k in shifts]
        ax[2].vlines(shifts, 0, correlation, color=f"C{axis}")
        ax[2].plot(shifts, correlation, "o", markersize=4, color=f"C{axis}", label=f"$x_{{{axis + 1}}}$")
    for panel, label, band in zip(ax, ("time", "state", "lag"), (1.96, 1.96, 1.96 / len(z) ** 0.5), strict=True):
        panel.axhspan(-band, band, color="0.92", zorder=0)
        panel.axhline(0, color="0.4", linewidth=0.8)
        panel.set(xlabel=label, ylabel="autocorrelation" if label == "lag" else "standardised residual")
    ax[2].locator_params(axis="x", integer=True)
    if z.shape[1] > 1:
        ax[2].legend(frameon=False)
    return ax
