"""A box of counts, and a function that is tabulated on it.

The box has an axis for each total that the jumps conserve, and for as many species as are then still free. So from one
start, a conserved total costs nothing.
"""

import dataclasses
import fractions
import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int
lazy import scipy.optimize

from ..arrays import AnyArray, matmul, namespace
from ..model.region import Points, Vector
from ..tracing.tracers import without_derivatives
from .series import Series

Steps = Int[np.ndarray, "jumps dim"]
Corners = Float[np.ndarray, "2 dim"]  # the lowest and the highest counts

MOST_STATES = 4_000_000  # A solve keeps a few dozen numbers for each.
_SIZE_RATIO = 2**0.25  # A long axis is rounded up to a power of this, so that similar problems share a program.
_LONG_AXIS = 16


class Cells(NamedTuple):
    """The states x whose coordinates `axes` × x are whole numbers from `origin` on, and so many on each axis."""

    axes: Float[AnyArray, "dim dim"]
    inverse: Float[AnyArray, "dim dim"]
    origin: Vector
    scale: Vector  # the numbers of states

    def places(self, x: Points) -> Float[Array, "points dim"]:
        """The coordinates of the nearest counts, from the origin."""
        return matmul(x.round(), self.axes.T) - self.origin[None]

    def covers(self, x: Points) -> Bool[Array, " points"]:
        places = self.places(x)
        return ((x % 1 == 0) & (places >= 0) & (places < self.scale[None])).all(1)

    def numbers(self, x: Points) -> Int[Array, " points"]:
        """Those of the nearest states."""
        places = namespace(self, x).clip(self.places(x), 0, self.scale[None] - 1)
        return (places.astype(np.int32) * self._strides[None]).sum(1, dtype=np.int32)

    def coordinates(self, count: int) -> Float[Array, "states dim"]:
        """Those of all the `count` states, in their order."""
        numbers = namespace(self).arange(count, dtype=np.int32)[:, None]
        places = numbers // self._strides[None] % self.scale.astype(np.int32)[None]
        return self.origin[None] + places.astype(self.origin.dtype)

    def states(self, count: int) -> Points:
        """The counts there. A total may make some of them fractional."""
        x = matmul(self.coordinates(count), self.inverse.T)
        return namespace(x).where(abs(x - x.round()) < 1e-2, x.round(), x)

    @property
    def _strides(self) -> Int[Array, " dim"]:
        xp, sizes = namespace(self), self.scale.astype(np.int32)
        return xp.stack([sizes[axis + 1 :].prod(dtype=np.int32) for axis in range(len(sizes))])


class Table(Series):
    """The `coefficients` are the values at the states of the `frame`."""

    frame: Cells  # type: ignore[assignment]

    def __call__(self, x: Points, absolute: bool = False) -> Float[Array, "*series points outputs"]:
        numbers = without_derivatives(self.frame).numbers(without_derivatives(x))
        values = namespace(self, x).asarray(self.coefficients)[..., numbers].swapaxes(-1, -2)
        return abs(values) if absolute else values

    def admits(self, x: Points) -> Bool[AnyArray, " points"]:
        return (x % 1 == 0).all(1)

    @property
    def cost(self) -> int:
        return self.coefficients.shape[-2] + self.lattice.dim


@dataclasses.dataclass(frozen=True)
class Layout:
    """The shape of a box: each of the `axes` is a row of whole numbers that multiplies the counts."""

    axes: tuple[tuple[int, ...], ...]
    sizes: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    def cells(self, origin: Vector) -> Cells:
        axes, dtype = np.array(self.axes), origin.dtype
        return Cells(axes.astype(dtype), np.linalg.inv(axes).astype(dtype), origin, np.array(self.sizes, dtype))

    def moves(self, steps: Steps) -> Steps:
        """Those of the jumps along the axes."""
        return steps @ np.array(self.axes).T

    def offsets(self, steps: Steps) -> tuple[int, ...]:
        """By how much each jump changes the number of a state."""
        strides = [math.prod(self.sizes[axis + 1 :]) for axis in range(len(self.sizes))]
        return tuple((self.moves(steps) @ strides).tolist())

    def extent_of(self, corners: Float[AnyArray, "2 dim"]) -> Float[AnyArray, "2 dim"]:
        """The lowest and the highest coordinates of the counts between two corners."""
        xp, axes = namespace(corners), np.array(self.axes, corners.dtype)
        terms = axes[None] * corners[:, None]
        return xp.stack([terms.min(0).sum(1), terms.max(0).sum(1)])


class Placed(NamedTuple):
    """A box. Paths move between its `walls`, and the states beyond those form a *rim* as thick as one jump."""

    layout: Layout
    origin: Float[np.ndarray, " dim"]
    walls: Corners


def box_around(steps: Steps, starts: Corners, counts: Corners, is_closed: Bool[np.ndarray, "2 dim"]) -> Placed:
    """The box for these `counts` of each species. It needs no rim where that range `is_closed` by a face."""
    totals, free = _totals(steps, counts[1] - counts[0])
    axes = np.concatenate([totals, np.eye(steps.shape[1], dtype=int)[free]])
    layout = Layout(tuple(map(tuple, axes.tolist())), ())
    walls = np.concatenate([layout.extent_of(starts)[:, : len(totals)], counts[:, free]], 1)
    moves, is_open = layout.moves(steps), np.pad(~is_closed[:, free], ((0, 0), (len(totals), 0)))
    rim = np.stack([np.maximum(-moves.min(0), 0), np.maximum(moves.max(0), 0)]) * is_open
    sizes = walls[1] - walls[0] + 1 + rim.sum(0)
    rounded = np.ceil(_SIZE_RATIO ** np.ceil(np.log(sizes) / np.log(_SIZE_RATIO)))
    spare = np.where((rim[1] > 0) & (sizes > _LONG_AXIS), rounded - sizes, 0)
    walls[1] += spare
    return Placed(Layout(layout.axes, tuple(int(size) for size in sizes + spare)), walls[0] - rim[0], walls)


def _totals(steps: Steps, ranges: Float[np.ndarray, " dim"]) -> tuple[Int[np.ndarray, "totals dim"], list[int]]:
    """The conserved totals, and the free species: those with the fewest counts, listed from the most down."""
    free: list[int] = []
    for species in np.argsort(ranges, kind="stable").tolist():
        if np.linalg.matrix_rank(steps[:, [*free, species]]) > len(free):
            free.append(species)
    totals = np.zeros((0, steps.shape[1]), int)
    for species in sorted(set(range(steps.shape[1])) - set(free)):
        shares = np.linalg.lstsq(steps[:, free], steps[:, species])[0]
        row = np.eye(steps.shape[1])[species] - shares @ np.eye(steps.shape[1])[free]
        denominator = math.lcm(*(fractions.Fraction(share).limit_denominator(1000).denominator for share in shares))
        totals = np.vstack([totals, np.round(denominator * row).astype(int)])
    return totals, free[::-1]


class Reachable(NamedTuple):
    """What the steps alone allow, whatever the rates."""

    counts: Corners
    is_finite: bool  # whether every path comes to rest after a bounded number of jumps


def reachable(steps: Steps, starts: Corners, faces: Corners) -> Reachable:
    """By linear programming over how often each jump has happened."""
    as_rows = lambda array: tuple(map(tuple, array.tolist()))
    return _reachable(as_rows(steps), as_rows(starts), as_rows(faces))


@functools.lru_cache(64)
def _reachable(*tables: tuple[tuple[float, ...], ...]) -> Reachable:
    steps, starts, faces = map(np.array, tables)
    counts = np.concatenate([steps.T, np.eye(steps.shape[1])], 1)  # from the numbers of jumps, and the start
    bounds = scipy.optimize.Bounds(
        np.append(0 * steps[:, 0], starts[0]), np.append(np.full(len(steps), np.inf), starts[1])
    )

    def largest(weights: np.ndarray) -> float:
        found = scipy.optimize.milp(
            -weights, bounds=bounds, constraints=scipy.optimize.LinearConstraint(counts, *faces)
        )
        return math.floor(1e-6 - found.fun) if found.success else math.inf

    found = np.array([[-largest(-row) for row in counts], [largest(row) for row in counts]], float)
    return Reachable(found, math.isfinite(largest(1.0 * (np.arange(counts.shape[1]) < len(steps)))))


def shifted(values: Float[Array, "rows states"], offset: int) -> Float[Array, "rows states"]:
    """At each state, the value at the state whose number is so much higher."""
    padded = jnp.pad(values, ((0, 0), (max(-offset, 0), max(offset, 0))))
    return padded[:, max(offset, 0) :][:, : values.shape[1]]
