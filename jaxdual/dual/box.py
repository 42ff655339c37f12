"""The generator on Legendre polynomials in a box with reflecting walls, by quadrature.

Where a polynomial lattice multiplies by powers of x, this multiplies by the coefficients' values on a grid, so any
function will do. Integrating the second derivatives by parts would leave out their flux through the walls, which is
the reflecting condition; subtracting that flux does the same without differentiating the covariance.

The projection is weighted by a Gaussian around where the process mostly is. Without that, thin layers in corners that
no path visits take the polynomials' effort and spread their error over the whole box.
"""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..program import Program
from .problem import Problem
from .series import Frame, polynomials

Fields = dict[tuple[int, ...], Array]  # for each count of derivatives along the axes, its weighted coefficient


class Axis(NamedTuple):
    """A quadrature rule in ξ ∈ [−1, 1]. The first and last nodes are the walls, and have no weight."""

    x: Array
    weights: Array
    walls: Array  # the outward normal at the walls and 0 elsewhere, halved like the weights
    slope: Array  # dx/dξ
    bend: Array  # d²x/dξ² over dx/dξ
    tables: Array  # the basis and its first two derivatives, (3, order + 1, nodes)
    tests: Array  # what the coefficients are read with: the dual basis under the Gaussian weight
    stop: Array


def grid(frame: Frame, focus: Array, order: int, nodes: int, kinks: tuple[Array, ...]) -> list[Axis]:
    """A Gauss rule of `nodes` points between each pair of neighbouring kinks, on each axis.

    `focus` holds the centre of the weight on each axis, minus its logarithm at the further wall, and 1 if drift
    stops at the walls.
    """
    dtype = frame.origin.dtype
    points, weights = (np.asarray(a, dtype) for a in np.polynomial.legendre.leggauss(nodes))
    n = np.arange(order + 1)
    derivative = np.sqrt(np.outer(2 * n + 1, 2 * n + 1)) * ((n[:, None] > n) & ((n[:, None] + n) % 2 == 1))
    powers = np.stack([np.linalg.matrix_power(derivative, k) for k in range(3)]).astype(dtype)
    # The walls are read a hair inside, where x log x and 1/x are still numbers.
    wall = np.asarray([1 - 64 * np.finfo(dtype).eps], dtype)
    axes = []
    for axis, breaks in enumerate(kinks):
        own = Frame(*(part[axis] for part in frame))
        inner = jnp.sort(jnp.clip(jnp.nan_to_num(own.coordinate("legendre", breaks)), -wall, wall))
        edges = jnp.concatenate([-wall, inner, wall])[:, None]
        centres, halves = (edges[1:] + edges[:-1]) / 2, (edges[1:] - edges[:-1]) / 2
        xi = jnp.concatenate([-wall, (centres + halves * points).ravel(), wall])
        middle, half = own.span()
        angle = middle + half * xi
        x = jnp.clip(own.origin + own.scale * jnp.sinh(angle), *_just_inside(own))
        walls = np.concatenate([[-0.5], np.zeros(len(xi) - 2), [0.5]]).astype(dtype)
        slope, bend = own.scale * half * jnp.cosh(angle), half * jnp.tanh(angle)
        tables = powers @ polynomials("legendre", order, xi)
        rule, centre = jnp.pad((halves * weights).ravel() / 2, 1), own.coordinate("legendre", focus[0, axis])
        weighted = tables[0] * jnp.exp(-focus[1, axis] * ((xi - centre) / (1 + jnp.abs(centre))) ** 2)
        tests = jnp.linalg.solve((weighted * rule) @ tables[0].T, weighted)
        axes.append(Axis(x, rule, jnp.asarray(walls), slope, bend, tables, tests, focus[2, axis]))
    return axes


def _just_inside(frame: Frame) -> tuple[Array, Array]:
    gap = lambda wall: jnp.finfo(wall.dtype).eps * (jnp.abs(wall) + 1e-3 * frame.scale)
    return frame.lower + gap(frame.lower), frame.upper - gap(frame.upper)


def project(observable: Program, axes: list[Axis]) -> Array:
    """The observable's coefficients, shape `(outputs, states)`."""
    values = jax.vmap(observable)(_points(axes)).T.reshape(-1, *(len(axis.x) for axis in axes))
    return _along(values, [axis.tests.T * axis.weights[:, None] for axis in axes]).reshape(len(values), -1)


def fields(problem: Problem, t: Any, frame: Frame, axes: list[Axis]) -> Fields:
    """The generator's coefficients in ξ, by Itô's formula, times the quadrature weights, with the walls' terms."""
    dim, shape = len(axes), [len(axis.x) for axis in axes]
    drift, covariance, rate = (a.reshape(*shape, *a.shape[1:]) for a in problem.coefficients(t, _points(axes)))
    on = lambda i, values: values.reshape([-1 if j == i else 1 for j in range(dim)])
    slope = [on(i, axis.slope) for i, axis in enumerate(axes)]

    def weight(wall: int | None = None) -> Any:
        return math.prod([on(i, a.walls if i == wall else a.weights) for i, a in enumerate(axes)])

    counts = lambda *along: tuple(along.count(i) for i in range(dim))
    found = {counts(): -rate * weight()} if problem.discounted else {}
    spread = lambda i, j: covariance[..., i, j] / (2 * slope[i] * slope[j])
    for i, axis in enumerate(axes):
        speed = drift[..., i] / slope[i] - spread(i, i) * on(i, axis.bend)
        # Where the drift leaves the box it is stopped in the layer of the last node, which keeps the scheme stable.
        normal = 2 * on(i, axis.walls)
        outflow = axis.stop * jnp.maximum(speed * normal, 0) * 2 / len(axis.tables[0]) ** 2
        found[counts(i)] = speed * weight() - (spread(i, i) + outflow) * weight(i)
        found[counts(i, i)] = spread(i, i) * weight()
    for i, j in itertools.permutations(range(dim), 2) if _correlated(problem) else ():
        found[counts(i, j)] = 2 * spread(i, j) * weight()
        # A face of the domain reflects along its normal. Other walls take the conormal, which is always stable.
        face = jnp.where(
            axes[i].walls < 0, (frame.lower <= problem.region.lower)[i], (frame.upper >= problem.region.upper)[i]
        )
        found[counts(j)] -= spread(i, j) * weight(i) * on(i, ~face)
    return found


def apply(axes: list[Axis], found: Fields, v: Array) -> Array:
    """The product with each row of `v`, through the grid."""
    v = v.reshape(len(v), *(len(axis.tables[0]) for axis in axes))
    partial = {(): v}  # derivatives that share their first axes share that work
    for i, axis in enumerate(axes):
        needed = sorted({counts[: i + 1] for counts in found})
        partial = {key: jnp.tensordot(partial[key[:-1]], axis.tables[key[-1]], (1, 0)) for key in needed}  # type: ignore[misc]
    values = sum(field * partial[counts] for counts, field in found.items())  # type: ignore[index]
    return _along(values, [axis.tests.T for axis in axes]).reshape(len(v), -1)


def dense(axes: list[Axis], found: Fields) -> Array:
    """The whole matrix. Summing over one axis of the grid at a time keeps the cost below that of its factorisation."""
    dim, size = len(axes), len(axes[0].tables[0])
    for i in reversed(range(dim)):
        keys = sorted({counts[:i] for counts in found})
        merged = {}
        for key in keys:
            own = [counts for counts in found if counts[:i] == key]
            pairs = jnp.concatenate([axes[i].tables[counts[i]] for counts in own], 1)
            tests = jnp.tile(axes[i].tests, (1, len(own)))
            values = jnp.concatenate([found[counts] for counts in own], i)
            if dim == 1:
                return (tests * values) @ pairs.T
            merged[key] = jnp.tensordot(values, tests[:, None] * pairs, (i, 2))
        found = merged
    order = [*range(2 * dim - 2, -1, -2), *range(2 * dim - 1, 0, -2)]
    return found[()].transpose(order).reshape(size**dim, size**dim)


def _correlated(problem: Problem) -> bool:
    return problem.model.code.jaxpr.outvars[1].aval.ndim == 2  # type: ignore[attr-defined]


def _points(axes: list[Axis]) -> Array:
    return jnp.stack(jnp.meshgrid(*(axis.x for axis in axes), indexing="ij"), -1).reshape(-1, len(axes))


def _along(values: Any, matrices: list[Array]) -> Array:
    """Contract every axis but the first with its matrix."""
    for matrix in matrices:
        values = jnp.tensordot(values, matrix, (1, 0))
    return values
