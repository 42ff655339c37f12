"""Pictures of exit times, densities, correlations and spectra."""

import dataclasses
from typing import Any, cast

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from ..arguments import per_axis
from ..quantities.correlation import Correlation, Curve, Spectrum
from ..quantities.density import CountDensity, Density
from ..quantities.first_passage import FirstPassage
from .functions import add_legend, curve

_TAIL = 1e-3  # of a law, which its picture leaves out on each side


def first_passage(exit: FirstPassage, ax: Axes | None = None, *, x: ArrayLike | None = None, **style: Any) -> Axes:
    """Draw the density of the exit time through each face, from the start `x`, which by default is the centre.

    For one time alone, it draws the chance of each face along the region's first axis.

    Example:
        >>> walk = jd.SDE(lambda t, x, p: 0.0, lambda t, x, p: 1.0, 1, domain=(-1, 1), boundary="absorbing")
        >>> jd.plot.first_passage(jd.first_passage(walk, jnp.inf)).get_ylabel()
        'chance of leaving'
    """
    _check(exit, FirstPassage, "first_passage")
    ax, times, region = ax or plt.subplots(layout="constrained")[1], np.asarray(exit.times), exit.exits.region
    start = region.clipped(region.center) if x is None else per_axis(x, region.dim, "x")
    largest = np.asarray(exit.probability.evaluate(region.probes())).reshape(-1, region.dim, 2).max(0)
    for axis, side in np.argwhere(largest > 0).tolist():
        label = f"{('lower', 'upper')[side]} face" + f" of $x_{{{axis + 1}}}$" * (region.dim > 1)
        if times.size == 1:
            curve(exit.probability, ax, at=start, output=(*[0] * times.ndim, axis, side), label=label, **style)
        else:
            order = np.argsort(times)
            ax.plot(times[order], np.asarray(exit.density(start))[order, axis, side], label=label, **style)
    ax.set(**({"ylabel": "chance of leaving"} if times.size == 1 else {"xlabel": "t", "ylabel": "density of leaving"}))
    ax.legend(frameon=False)
    return ax


def density(p: Density, ax: Axes | None = None, *, axis: int | tuple[int, int] = 0, **style: Any) -> Axes:
    """Draw the density of one variable, with a line for each time; or in 2 dimensions, with `axis=(0, 1)`, a map.

    For counts it draws the chance of each.

    Example:
        >>> jd.plot.density(jd.density(jd.models.ornstein_uhlenbeck(sigma=2**0.5), jnp.inf)).get_ylabel()
        'density'
    """
    _check(p, Density, "density")
    ax, times = ax or plt.subplots(layout="constrained")[1], np.asarray(p.times).ravel()
    label, drawstyle = ("probability", "steps-mid") if isinstance(p, CountDensity) else ("density", "default")
    if isinstance(axis, tuple):
        if p.dim != 2 or sorted(axis) != [0, 1] or times.size != 1:
            raise ValueError("A map needs a law in 2 dimensions at one time, and `axis=(0, 1)`.")
        points = np.stack(np.meshgrid(_values(p, 0, 151), _values(p, 1, 151)), -1)
        values = np.asarray(p(points)).reshape(points.shape[:-1])
        mesh = ax.pcolormesh(points[..., axis[0]], points[..., axis[1]], values, rasterized=True, **style)
        ax.figure.colorbar(mesh, ax=ax, label=label)
        ax.set(xlabel=f"$x_{{{axis[0] + 1}}}$", ylabel=f"$x_{{{axis[1] + 1}}}$")
        return ax
    y = _values(p, axis, 401)
    style.setdefault("drawstyle", drawstyle)
    lines = ax.plot(y, np.asarray(p.marginal(axis)(y)).reshape(len(y), -1), **style)
    add_legend(ax, lines, [f"t = {t:.3g}" for t in times])
    ax.set(xlabel=f"$x_{{{axis + 1}}}$", ylabel=label)
    return ax


def correlation(found: Correlation, ax: Axes | None = None, **style: Any) -> Axes:
    """Draw a correlation against the lag."""
    _check(found, Correlation, "correlation")
    return _curve(found, ax, style, xlabel="lag", ylabel="covariance")


def spectrum(found: Spectrum, ax: Axes | None = None, **style: Any) -> Axes:
    """Draw a spectrum against the angular frequency, on a logarithmic scale."""
    _check(found, Spectrum, "spectrum")
    return _curve(found, ax, style, xlabel="angular frequency", ylabel="spectral density", yscale="log")


def _curve(found: Curve, ax: Axes | None, style: dict[str, Any], **labels: str) -> Axes:
    ax, at = ax or plt.subplots(layout="constrained")[1], np.asarray(found.at).ravel()
    order = np.argsort(at)
    lines = ax.plot(at[order], np.asarray(found.value).reshape(len(at), -1)[order], **style)
    add_legend(ax, lines, [f"output {number}" for number in range(len(lines))])
    ax.set(**labels)
    return ax


def _values(p: Density, axis: int, count: int) -> np.ndarray:
    """Where the law lies at any of its times. The ends are left out, since the density may be infinite there."""
    # The edges of a picture needn't be vouched for, and an infinite tolerance lets a loose solve give them.
    loose = dataclasses.replace(p, law=dataclasses.replace(p.law, rtol=np.full_like(p.law.rtol, np.inf)))
    ends = np.asarray(loose.quantile([_TAIL, 1 - _TAIL], axis))
    if isinstance(p, CountDensity):
        return np.arange(ends.min(), ends.max() + 1)
    return np.linspace(ends.min(), ends.max(), 2 * count + 1)[1::2]


def _check(result: Any, kind: Any, verb: str) -> None:
    if not isinstance(result, kind):
        raise TypeError(f"Expected a result of `jd.{verb}`, got {type(result).__name__}.")
    if np.ndim(cast(Curve, result).ok):
        raise ValueError("The result is a batch. Take one member: jax.tree.map(lambda a: a[0], result).")
