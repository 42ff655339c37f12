"""Expectations and networks as functions of the starting point."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

from ..arguments import as_count, per_axis
from ..embedding.network import Fit, Network
from ..embedding.quadrature import ball_rule
from ..quantities.expectation import Expectation

Function = Expectation | Network
Plottable = Function | Fit
Output = int | slice | tuple[int | slice, ...] | None  # an index into the shape of the values at one point

_MOST_LABELLED = 8  # lines


def curve(
    function: Plottable,
    ax: Axes | None = None,
    *,
    axis: int = 0,
    at: ArrayLike | None = None,
    output: Output = None,
    **style: Any,
) -> Axes:
    """Draw an expectation or a network along one axis of its region, with a line for each time and output.

    Args:
        function: a result of `expectation`, a `Network` or a `Fit`.
        axis: the coordinate that varies.
        at: the point that the line passes through, by default the centre.
        output: an index into the output's shape, to draw only that part.
        style: goes to `Axes.plot`.

    Example:
        >>> u = jd.expectation(jd.models.ornstein_uhlenbeck(), lambda x: x[0] ** 2, [0.5, 1.0])
        >>> [text.get_text() for text in jd.plot.curve(u).get_legend().get_texts()]
        ['output 0', 'output 1']
    """
    function = _as_function(function)
    points = _grid(function, (axis,), at, 301)
    values = _values(function, points, output)
    ax = ax or plt.subplots(layout="constrained")[1]
    lines = ax.plot(points[:, axis], values, **style)
    if "label" not in style:
        places = np.arange(math.prod(function.shape)).reshape(function.shape)[... if output is None else output]
        indices = np.array(list(np.ndindex(function.shape)))[np.ravel(places)]
        add_legend(ax, lines, [f"output {', '.join(map(str, index))}" for index in indices])
    ax.set(xlabel=_label(axis), ylabel="expectation")
    return ax


def heatmap(
    function: Plottable,
    ax: Axes | None = None,
    *,
    minus: Plottable | None = None,
    over: Plottable | None = None,
    axes: tuple[int, int] = (0, 1),
    at: ArrayLike | None = None,
    output: Output = None,
    colorbar: bool = True,
    **style: Any,
) -> Axes:
    """Draw one output of an expectation or a network over a plane through its region.

    Args:
        minus: another such function. The difference is drawn, in colours centred on 0.
        over: a function whose region is shown, by default `minus` or else `function` itself.
        axes: the two coordinates that vary. The others are those of `at`, by default the centre.
        output: an index into the output's shape, needed if there are several times or outputs.
        style: goes to `Axes.pcolormesh`.

    Example:
        >>> u = jd.expectation(jd.models.van_der_pol(), lambda x: x[1] ** 2, 0.1)
        >>> jd.plot.heatmap(u).get_xlabel()
        '$x_{1}$'
    """
    function = _as_function(function)
    over = _as_function(next(f for f in (over, minus, function) if f is not None))
    points = _grid(over, axes, at, 121)
    values = _within(over, points, _values(function, points, output))
    if values.shape[-1] != 1:
        raise ValueError(f"A map shows one output, but there are {function.shape}: choose one with `output`.")
    if minus is not None:
        values = values - _values(_as_function(minus), points, output)
        largest = np.nanmax(np.abs(values))
        style = dict(cmap="RdBu_r", vmin=-largest, vmax=largest) | style
    ax = ax or plt.subplots(layout="constrained")[1]
    mesh = ax.pcolormesh(points[..., axes[0]], points[..., axes[1]], values[..., 0], rasterized=True, **style)
    ax.set(xlabel=_label(axes[0]), ylabel=_label(axes[1]))
    if colorbar:
        ax.figure.colorbar(mesh, ax=ax, label="expectation" if minus is None else "difference")
    return ax


def radial_error(
    network: Plottable, u: Plottable, ax: Axes | None = None, *, output: Output = None, **style: Any
) -> Axes:
    """Draw the mean square error of a network against the distance from the centre of `u`'s region.

    This is Figure 4 of Sugishita and Ohkubo. The mean is over directions and over the chosen outputs. With a radius
    for each axis, the distance is a fraction of the way to the rim.

    Example:
        >>> u = jd.expectation(jd.models.ornstein_uhlenbeck(), lambda x: x[0] ** 2, 1.0)
        >>> jd.plot.radial_error(jd.embed(u, hidden=4, key=jax.random.key(0)), u).get_yscale()
        'log'
    """
    network, u = _as_function(network), _as_function(u)
    center, radius = _extent(u)
    directions, _ = ball_rule(u.dim, 4 if u.dim == 1 else 200)
    directions = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    fractions = np.linspace(0, 1, 60)
    points = center + radius * fractions[:, None, None] * directions
    squares = np.ma.masked_invalid((_values(network, points, output) - _values(u, points, output)) ** 2)
    ax, is_ball = ax or plt.subplots(layout="constrained")[1], np.ptp(radius) == 0
    ax.semilogy(fractions * (radius[0] if is_ball else 1), squares.mean((1, 2)), **style)
    ax.set(xlabel="distance from the centre" if is_ball else "fraction of the radius", ylabel="mean square error")
    return ax


def add_legend(ax: Axes, lines: Sequence[Line2D], labels: Sequence[str]) -> None:
    """One line needs none, and that of very many would hide them."""
    if 1 < len(lines) <= _MOST_LABELLED:
        ax.legend(lines, labels, frameon=False)


def _as_function(function: object) -> Function:
    function = function.network if isinstance(function, Fit) else function
    if not isinstance(function, Network | Expectation):
        raise TypeError(f"Expected a result of `expectation`, a `Network` or a `Fit`, got {type(function).__name__}.")
    return function


def _extent(function: Function) -> tuple[np.ndarray, np.ndarray]:
    region = function if isinstance(function, Network) else function.region
    return np.asarray(region.center)[: function.dim], np.asarray(region.radius)[: function.dim]


def _grid(function: Function, axes: tuple[int, ...], at: ArrayLike | None, count: int) -> np.ndarray:
    if len({as_count(axis, "axis", 0) for axis in axes} & set(range(function.dim))) != len(axes):
        raise ValueError(f"Axes {axes} must be different, and below the dimension, which is {function.dim}.")
    center, radius = _extent(function)
    lines = [center[axis] + radius[axis] * np.linspace(-1, 1, count) for axis in axes]
    if isinstance(function, Expectation) and function.series.basis.is_discrete:
        center, lines = center.round(), [np.unique(line.round()) for line in lines]
    points = np.tile(center if at is None else per_axis(at, function.dim, "at"), (*map(len, lines[::-1]), 1))
    for axis, values in zip(axes, np.meshgrid(*lines), strict=True):
        points[..., axis] = values
    return points


def _values(function: Function, points: np.ndarray, output: Output) -> np.ndarray:
    """Shape `(..., outputs)`. An expectation is NaN outside its region, where nothing vouches for it."""
    if points.shape[-1] != function.dim:
        raise ValueError(f"The two functions differ in dimension: {points.shape[-1]} and {function.dim}.")
    values = np.asarray(function(points) if isinstance(function, Network) else function.evaluate(points))
    if output is not None:
        values = values[(slice(None),) * (points.ndim - 1) + (output if isinstance(output, tuple) else (output,))]
    return _within(function, points, values.reshape(*points.shape[:-1], -1))


def _within(function: Function, points: np.ndarray, values: np.ndarray) -> np.ndarray:
    if isinstance(function, Network):
        return values
    return np.where(jax.device_get(function.region).contains(points)[..., None], values, np.nan)


def _label(axis: int) -> str:
    return f"$x_{{{axis + 1}}}$"
