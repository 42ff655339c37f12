"""Pictures of sample paths, of training, and of estimates against the truth."""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from ..training import History


def paths(ts: ArrayLike, xs: ArrayLike, *, axis: int = 0, show: int = 20, ax: Axes | None = None) -> Axes:
    """One state variable of the first `show` paths of `xs`, `(..., n, dim)`, over the mean and 90% band of all."""
    ax, xs = ax or plt.gca(), np.asarray(xs)
    values = (xs if xs.ndim == 1 else xs[..., axis]).reshape(-1, np.size(ts))
    ax.plot(ts, values[:show].T, color="C0", linewidth=0.6, alpha=0.7)
    if len(values) > show:
        ax.fill_between(ts, *np.quantile(values, [0.05, 0.95], axis=0), color="C0", alpha=0.15, label="90% of paths")
        ax.plot(ts, values.mean(0), color="black", label="mean")
        ax.legend()
    ax.set(xlabel="t", ylabel=f"$x_{{{axis + 1}}}$")
    return ax


def history(history: History, *, ax: Axes | None = None) -> Axes:
    """Training and validation loss by epoch, with the epoch that was kept."""
    ax, epochs = ax or plt.gca(), np.arange(1, len(history.training) + 1)
    ax.plot(epochs, history.training, label="training")
    ax.plot(epochs, history.validation, label="validation")
    ax.axvline(int(history.best_epoch), color="grey", linestyle=":", label="kept")
    ax.set(xlabel="epoch", ylabel="loss")
    ax.legend()
    return ax


def estimates(true: ArrayLike, estimate: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Estimates of one parameter against its true values."""
    ax, ends = ax or plt.gca(), [np.asarray(true).min(), np.asarray(true).max()]
    ax.scatter(true, estimate, s=4, alpha=0.5)
    ax.plot(ends, ends, color="black", linewidth=1)
    ax.set(xlabel="true", ylabel="estimate")
    return ax
