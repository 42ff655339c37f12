"""The generator on Legendre polynomials in a box with reflecting walls, by quadrature.

Where a polynomial lattice multiplies by powers of x, this multiplies by the coefficients' values on a grid, so any
function will do. Integrating the second derivatives by parts would leave out their flux through the walls, which is
the reflecting condition; subtracting that flux does the same without differentiating the covariance.

The projection is weighted by a Gaussian around where the process mostly is. Without that, thin layers in corners that
no path visits take the polynomials' effort and spread their error over the whole box.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import roots_legendre

from .host import matmul, namespace, on_host, solved
from .problem import Problem
from .series import Frame, polynomials

Fields = dict[tuple[int, ...], Array]  # for each count of derivatives along the axes, its weighted coefficient


class Axis(NamedTuple):
    """A quadrature rule in ξ ∈ [−1, 1]. The first and last nodes are the walls, and have no weight."""

    x: Array
    weights: Array
    slope: Array  # dx/dξ
    bend: Array  # d²x/dξ² over dx/dξ
    tables: Array  # the basis and its first two derivatives, (3, order + 1, nodes)
    tests: Array  # what the coefficients are read with: the dual basis under the Gaussian weight
    stop: Array  # 1 if drift stops at the walls
    faces: Array  # whether each wall is a face of the domain
    silent: Array  # whether each wall is a face that no noise crosses

    @property
    def normal(self) -> np.ndarray:
        """Outward at the walls, and 0 elsewhere."""
        return np.concatenate([[-1], np.zeros(len(self.x) - 2), [1]]).astype(self.x.dtype)

    def at_walls(self, pair: Array) -> Array:
        """A value for the lower and the upper wall, laid out along the nodes."""
        return jnp.where(self.normal < 0, pair[0], pair[1])


def _grids(placement: Array, domain: Array, silent: Array, kinks: Array, orders: tuple[int, int], nodes: int) -> Axis:
    """Gauss rules of `nodes` points between neighbouring kinks, with leading axes for the three solves and the state.

    `placement` is `placement.legendre`'s. A check's tables and tests are zero past its order.
    """
    xp, dtype, frame = namespace(placement, domain, kinks), placement.dtype, frames(placement)
    own, eps = Frame(*(part[..., None] for part in frame)), np.finfo(dtype).eps
    points, weights = (a.astype(dtype) for a in roots_legendre(nodes))
    # The walls are read a hair inside, where x log x and 1/x are still numbers.
    wall = xp.full((*frame.origin.shape, 1), 1 - 64 * eps, dtype)
    kinks = xp.where(xp.isfinite(kinks), kinks, placement[3, :, None])
    inner = xp.clip(frame.coordinate("legendre", kinks), -wall, wall)
    edges = xp.concatenate([-wall, inner, wall], -1)[..., None]
    halves, flat = xp.diff(edges, axis=-2) / 2, (*frame.origin.shape, -1)
    xi = xp.concatenate([-wall, (edges[..., :-1, :] + halves * (points + 1)).reshape(flat), wall], -1)
    rule = xp.concatenate([0 * wall, (halves * weights).reshape(flat) / 2, 0 * wall], -1)
    middle, half = own.span()
    angle, gap = middle + half * xi, lambda wall: eps * (abs(wall) + 1e-3 * own.scale)
    x = xp.clip(own.origin + own.scale * xp.sinh(angle), own.lower + gap(own.lower), own.upper - gap(own.upper))

    n = np.arange(orders[0] + 1)
    kept = (n <= np.array([orders[0], orders[1], orders[1]])[:, None])[:, None, :, None]
    derivative = np.sqrt(np.outer(2 * n + 1, 2 * n + 1)) * ((n[:, None] > n) & ((n[:, None] + n) % 2 == 1))
    powers = np.stack([np.eye(len(n)), derivative, derivative @ derivative]).astype(dtype)
    values, centre = polynomials("legendre", orders[0], xi) * kept, frame.coordinate("legendre", placement[6, :, None])
    weighted = values * xp.exp(-placement[7, :, None] * ((xi - centre) / (1 + abs(centre))) ** 2)[..., None, :]
    mass = matmul(weighted * rule[..., None, :], values.swapaxes(-1, -2)) + np.eye(len(n), dtype=dtype) * ~kept
    tables, faces = (
        matmul(powers, values[:, :, None]),
        xp.stack([frame.lower <= domain[0], frame.upper >= domain[1]], -1),
    )
    slope, bend = own.scale * half * xp.cosh(angle), half * xp.tanh(angle)
    tests, stop = solved(mass, weighted), placement[8] + 0 * frame.origin
    return Axis(x, rule, slope, bend, tables, tests, stop, faces, faces & silent.T[None])


grids = on_host(_grids, 4, 5)


def frame(placement: Any) -> Frame:
    """The solution's frame."""
    return Frame(*placement[:4])


def frames(placement: Any) -> Frame:
    """The solution's frame, then those of its checks. Theirs are stretched, so that their nodes differ too."""
    origin, scale, lower, upper = placement[np.array([(0, 0, 0), (1, 1, 1), (2, 2, 4), (3, 3, 5)])]
    return Frame(origin, scale * np.array([[1], [1.1], [0.93]], placement.dtype), lower, upper)


def split(grid: Axis, order: int | None = None) -> list[Axis]:
    """The axes of one solve's grid, with the polynomials up to `order`."""
    rows = slice(None if order is None else order + 1)
    grid = grid._replace(tables=grid.tables[:, :, rows], tests=grid.tests[:, rows])
    return [Axis(*(part[axis] for part in grid)) for axis in range(len(grid.x))]


def project(observable: Callable[[Array], Array], axes: list[Axis]) -> Array:
    """The observable's coefficients, with an axis of outputs and then one for each of the state's."""
    values = jax.vmap(observable)(_points(axes)).T.reshape(-1, *(len(axis.x) for axis in axes))
    return _along(values, [axis.tests.T * axis.weights[:, None] for axis in axes])


def fields(problem: Problem, t: Any, order: Any, axes: list[Axis]) -> Fields:
    """The generator's coefficients in ξ, by Itô's formula, times the quadrature weights, with the walls' terms."""
    dim, shape = len(axes), [len(axis.x) for axis in axes]
    drift, covariance, rate = (a.reshape(*shape, *a.shape[1:]) for a in problem.coefficients(t, _points(axes)))
    on = lambda i, values: values.reshape([-1 if j == i else 1 for j in range(dim)])
    slope = [on(i, axis.slope) for i, axis in enumerate(axes)]

    def weight(wall: int | None = None) -> Any:
        return math.prod([on(i, a.normal / 2 if i == wall else a.weights) for i, a in enumerate(axes)])

    counts = lambda *along: tuple(along.count(i) for i in range(dim))
    found = {counts(): -rate * weight()} if problem.discounted else {}
    spread = lambda i, j: covariance[..., i, j] / (2 * slope[i] * slope[j])
    for i, axis in enumerate(axes):
        speed = drift[..., i] / slope[i] - spread(i, i) * on(i, axis.bend)
        # Where the drift leaves the box it is stopped in the layer of the last node, which keeps the scheme stable.
        normal = on(i, axis.normal)
        outflow = axis.stop * jnp.maximum(speed * normal, 0) * 2 / (order + 1) ** 2
        # The wall is read a hair inside, so at a silent face the flux is set to the 0 that it should be.
        flux = spread(i, i) * on(i, ~axis.at_walls(axis.silent))
        found[counts(i)] = speed * weight() - (flux + outflow) * weight(i)
        found[counts(i, i)] = spread(i, i) * weight()
    for i, j in itertools.permutations(range(dim), 2) if _correlated(problem) else ():
        found[counts(i, j)] = 2 * spread(i, j) * weight()
        # A face of the domain reflects along its normal. Other walls take the conormal, which is always stable.
        found[counts(j)] -= spread(i, j) * weight(i) * on(i, ~axes[i].at_walls(axes[i].faces))
    return found


def apply(axes: list[Axis], found: Fields, v: Array) -> Array:
    """The product with each row of `v`, through the grid."""
    v = v.reshape(len(v), *(len(axis.tables[0]) for axis in axes))
    partial: Fields = {(): v}  # derivatives that share their first axes share that work
    for i, axis in enumerate(axes):
        needed = sorted({counts[: i + 1] for counts in found})
        partial = {key: jnp.tensordot(partial[key[:-1]], axis.tables[key[-1]], (1, 0)) for key in needed}
    values = sum(field * partial[counts] for counts, field in found.items())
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
