"""Cuts the data into cells, until a small expansion about each is accurate there."""

import dataclasses
import itertools
from typing import Any

import equinox as eqx
import numpy as np
from jax import Array

from ..dual import Moments, SteppedPlan
from .conditional import Dual, ellipsoid
from .fitting import Problem
from .judge import Judge
from .patches import Patches, coordinates

_MOST_CELLS, _MOST_COEFFICIENTS = 250, 10**7
_PROBES = 6
_WIDTH_FACTOR, _WIDTH_TRIALS = 1.25, 10
_TUNED_BELOW = 3  # moves of a path: a cell wider than this is halved before its widths are tuned
_BAND = 0.6  # A cell whose shortest gap is less than this share of its longest is cut there first.
_OVERFLOW = 1.5  # gaps longer than a cell's own by this factor are solved apart, so that they can't spoil its patch


@dataclasses.dataclass(frozen=True)
class _Cell:
    corners: np.ndarray  # (2, dim + 1)
    members: np.ndarray  # the transitions of the sample that lie in it
    stretch: Any  # of the widths that the library would choose
    placement: Any = None
    errors: Any = None  # squared, one for each member
    probed: bool = False  # whether a small enough cell is known to serve at these gaps
    tuned: bool = False
    final: bool = False


def tile(judge: Judge, layout: SteppedPlan, enough: float) -> tuple[Patches | None, float]:
    """Patches that serve the share `enough` of the sample or as near as they can, and the share that they serve."""
    tiler, dim = _Tiler(judge, layout), layout.lattice.dim
    cells = [tiler.solved(_Cell(np.full((2, dim + 1), np.inf) * [[-1], [1]], judge.sample, np.ones(dim)))]
    outputs = dim * (dim + 3) // 2 * (len(judge.law.gaps.nodes) if judge.law.gaps else 1)
    most = min(_MOST_CELLS, _MOST_COEFFICIENTS // (outputs * layout.lattice.size))
    while True:
        served = judge.served(np.concatenate([cell.errors for cell in cells]))
        parts = np.split(served, np.cumsum([len(cell.members) for cell in cells])[:-1])
        lost = [0 if cell.final else np.sum(~part) for cell, part in zip(cells, parts, strict=True)]
        if sum(lost) <= (1 - enough) * len(served) or len(cells) >= most:
            break
        cells += tiler.improved(cells.pop(np.argmax(lost)))
    useful = [box for cell, part in zip(cells, parts, strict=True) if part.any() for box in tiler.boxes(cell)]
    frozen = lambda arrays: tuple(tuple(map(tuple, array.tolist())) for array in arrays)
    return Patches(layout, *map(frozen, zip(*useful, strict=True))) if useful else None, served.mean()


@eqx.filter_jit
def _placement(problem: Problem, law: Dual, vector: Array, times: Any) -> Array:
    return law.moments(problem.model(vector), *times).placement


@eqx.filter_jit
def _solution(problem: Problem, law: Dual, vector: Array) -> tuple[Any, Moments | None]:
    return law.solve(problem.model(vector))


class _Tiler:
    def __init__(self, judge: Judge, layout: SteppedPlan) -> None:
        data = judge.problem.data
        self.judge, self.layout, self.points = judge, layout, coordinates(data)
        self.move = np.sqrt(data.squared_move)  # how far a path goes in one gap
        self.bare = judge.part(judge.sample[:1])

    def improved(self, cell: _Cell) -> list[_Cell]:
        """What is to take the place of a cell that fails some of its transitions."""
        points = self.points[:, cell.members]
        low, high = points.min(1), points.max(1)
        if low[-1] < _BAND * high[-1]:
            return self.cut(dataclasses.replace(cell, probed=False), -1, _BAND * high[-1])
        extents = (high - low)[:-1] / self.move
        if not cell.probed and np.median(cell.errors) > self.judge.allowance and not self.promising(cell):
            return [dataclasses.replace(cell, final=True)]
        if extents.max() < _TUNED_BELOW and not cell.tuned:
            return [self.tuned(dataclasses.replace(cell, probed=True))]
        if extents.max() < 1 or (cell.tuned and cell.errors.min() > 30 * self.judge.allowance):
            return [dataclasses.replace(cell, final=True)]
        axis = np.argmax(extents)
        return self.cut(dataclasses.replace(cell, probed=True), axis, (low[axis] + high[axis]) / 2)

    def cut(self, cell: _Cell, axis: Any, position: Any) -> list[_Cell]:
        low, high, below = cell.corners.copy(), cell.corners.copy(), self.points[axis, cell.members] < position
        low[1, axis] = high[0, axis] = position
        halves = (low, cell.members[below]), (high, cell.members[~below])
        return [self.solved(dataclasses.replace(cell, corners=c, members=m, tuned=False)) for c, m in halves]

    def promising(self, cell: _Cell) -> bool:
        """Whether two of a few transitions would be served by a patch each."""
        probes = cell.members[np.unique(np.linspace(0, len(cell.members) - 1, _PROBES).astype(int)), None]
        alone = (self.tuned(self.solved(dataclasses.replace(cell, members=probe))) for probe in probes)
        passed = (one for one in alone if one.errors[0] <= self.judge.allowance)
        return len(list(itertools.islice(passed, 2))) >= min(2, len(probes) // 2 + 1)

    def tuned(self, cell: _Cell) -> _Cell:
        """A compass search over the widths."""
        axes, allowance = np.eye(len(cell.stretch)), self.judge.allowance
        loss = lambda cell: np.mean(np.log(np.minimum(1 + cell.errors / allowance, 1e30)))
        moves = [_WIDTH_FACTOR ** (sign * axis) for axis in axes for sign in (1, -1)]
        turns, failures = itertools.cycle(moves), 0
        move = next(turns)
        for _ in range(_WIDTH_TRIALS):
            if cell.errors.mean() <= allowance or failures == len(moves):
                break
            placement = (cell.placement * [move**0, move]).astype(cell.placement.dtype)
            trial = self.solved(dataclasses.replace(cell, stretch=cell.stretch * move), placement)
            if loss(trial) < 0.95 * loss(cell):
                cell, failures = trial, 0
            else:
                move, failures = next(turns), failures + 1
        return dataclasses.replace(cell, tuned=True)

    def solved(self, cell: _Cell, placement: Any = None) -> _Cell:
        """The cell with its errors, and with its own placement unless one is given."""
        judge, data = self.judge, self.judge.problem.data.at(cell.members)
        center, radius = ellipsoid(data.start, self.move / 10)
        gaps = judge.law.gaps and judge.law.gaps.between(data.gap.min(), data.gap.max())
        law = Dual(gaps, center, radius, judge.law.pins, self.layout)
        if placement is None:
            placement = np.array(_placement(self.bare, law, judge.vector, tuple(map(np.asarray, law.times(data)))))
            placement[1] *= cell.stretch
        law = law.following(self.layout, placement)
        errors = judge.errors(law, _solution(self.bare, law, judge.vector), cell.members, np.False_)
        return dataclasses.replace(cell, placement=placement, errors=errors)

    def boxes(self, cell: _Cell) -> list[tuple[np.ndarray, np.ndarray]]:
        """The cell's corners and placement, in two parts if other data could bring it far longer gaps."""
        edge, short, long = _OVERFLOW * self.points[-1, cell.members].max(), cell.corners.copy(), cell.corners.copy()
        short[1, -1] = long[0, -1] = edge
        return [
            (corners, cell.placement) for corners in ([short, long] if edge < cell.corners[1, -1] else [cell.corners])
        ]
