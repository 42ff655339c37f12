"""Cuts the data into cells, until a small expansion about each is accurate there."""

import dataclasses
import itertools
from typing import NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Float, Int

from ..arrays import Scalar
from ..bases import basis_of
from ..bases.patch import SteppedPlan
from ..bases.plan import frozen
from ..bases.series import Frame
from ..search import Position, best_of, compass, search
from ..tracing import compiling
from .conditional import LEAST_RADIUS, Dual, ellipsoid
from .fitting import FitProblem
from .judge import Judge
from .laws import Shared
from .parameters import Free
from .patches import Patches, coordinates

_MOST_CELLS, _MOST_COEFFICIENTS = 250, 10**7  # of a plan. Every step of a fit solves all its cells.
_WORK_PER_ENTRY = 2e-7  # of the matrix, to solve and judge one patch; see `jaxdual.budget`
_PROBES = 6  # transitions that are given a patch each, to see whether cutting a cell could help
_WIDTH_FACTOR, _WIDTH_TRIES, _WIDTH_GAIN = 1.25, 10, 0.95  # of the search over a cell's widths
_HOPELESS = 30  # times the allowance. If a tuned cell's best transition is worse, cutting won't save it.
_TUNED_BELOW = 3  # moves of a path: a cell wider than this is halved before its widths are tuned
_BAND = 0.6  # A cell whose shortest gap is less than this share of its longest is cut there first.
_OVERFLOW = 1.5  # gaps longer than a cell's own by this factor are solved apart, so that they can't spoil its patch


@dataclasses.dataclass(frozen=True)
class _Cell:
    """A box of starts and gaps, with its patch once that is solved."""

    corners: Float[np.ndarray, "2 dim+1"]
    members: Int[np.ndarray, " members"]  # the transitions of the sample that lie in it
    stretch: Float[np.ndarray, " dim"]  # of the widths that the library would choose
    placement: Frame | None = None
    errors: Float[np.ndarray, " members"] = dataclasses.field(default_factory=lambda: np.zeros(0))  # squared
    probed: bool = False  # whether a small enough cell is known to serve at these gaps
    tuned: bool = False  # whether its widths have been searched
    final: bool = False  # whether it has been given up


class _Widths(NamedTuple):
    """A cell at one choice of widths."""

    cell: _Cell
    miss: float
    passes: bool


def tile(judge: Judge, layout: SteppedPlan, enough: float) -> tuple[Patches | None, float]:
    """Patches that serve the share `enough` of the sample or as near as they can, and the share that they serve."""
    tiler, dim = _Tiler(judge, layout), layout.lattice.dim
    cells = [tiler.solved(_Cell(np.full((2, dim + 1), np.inf) * [[-1], [1]], judge.sample, np.ones(dim)))]
    outputs = dim * (dim + 3) // 2 * len(judge.law.gaps.nodes)
    most = min(_MOST_CELLS, _MOST_COEFFICIENTS // (outputs * layout.lattice.size))
    while True:  # Improve the cell that loses the most transitions.
        served = judge.served(np.concatenate([cell.errors for cell in cells]))
        parts = np.split(served, np.cumsum([len(cell.members) for cell in cells])[:-1])
        lost = [0 if cell.final else np.sum(~part) for cell, part in zip(cells, parts, strict=True)]
        if sum(lost) <= (1 - enough) * len(served) or len(cells) >= most or not judge.budget.left:
            break
        cells += tiler.improved(cells.pop(np.argmax(lost)))
    useful = [box for cell, part in zip(cells, parts, strict=True) if part.any() for box in tiler.boxes(cell)]
    corners = tuple(tuple(map(tuple, corners.tolist())) for corners, _ in useful)
    plan = Patches(layout, corners, tuple(frozen(placement) for _, placement in useful))
    return plan if useful else None, served.mean()


@compiling.filter_jit
def _placement(problem: FitProblem, law: Dual, vector: Free) -> Frame:
    assert law.plan is not None
    return basis_of(law.plan).default_placement(law.problem(problem.model(vector)).facts)


@compiling.filter_jit
def _solution(problem: FitProblem, law: Dual, vector: Free) -> Shared:
    return law.solve(problem.model(vector))


class _Tiler:
    """Solves, tunes and cuts the cells of one layout."""

    def __init__(self, judge: Judge, layout: SteppedPlan) -> None:
        data = judge.problem.data
        self.judge, self.layout, self.points = judge, layout, coordinates(data)
        self.move = np.sqrt(data.squared_move)  # how far a path goes in one gap
        self.bare = judge.part(judge.sample[:1])

    def improved(self, cell: _Cell) -> list[_Cell]:
        """What is to take the place of a cell that fails some of its transitions."""
        points = self.points[:, cell.members]
        low, high = points.min(1), points.max(1)
        shortest, longest = low[-1], high[-1]
        if shortest < _BAND * longest:
            return self.cut(dataclasses.replace(cell, probed=False), -1, _BAND * longest)

        mostly_fails = np.median(cell.errors) > self.judge.allowance
        if not cell.probed and mostly_fails and not self.promising(cell):
            return [dataclasses.replace(cell, final=True)]
        extents = (high - low)[:-1] / self.move  # on each axis, in moves of a path
        if extents.max() < _TUNED_BELOW and not cell.tuned:
            return [self.tuned(dataclasses.replace(cell, probed=True))]
        is_smaller_than_a_move = extents.max() < 1
        is_hopeless = cell.tuned and cell.errors.min() > _HOPELESS * self.judge.allowance
        if is_smaller_than_a_move or is_hopeless:
            return [dataclasses.replace(cell, final=True)]
        axis = int(np.argmax(extents))
        return self.cut(dataclasses.replace(cell, probed=True), axis, (low[axis] + high[axis]) / 2)

    def cut(self, cell: _Cell, axis: int, position: Scalar) -> list[_Cell]:
        """The two parts of the cell on either side of this position."""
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
        """The cell with the best widths that a search finds."""
        allowance, frame = self.judge.allowance, cast(Frame, cell.placement)

        def score(position: Position) -> _Widths:
            factors, trial = _WIDTH_FACTOR ** np.array(position), cell
            if any(position):
                placement = frame._replace(scale=(frame.scale * factors).astype(frame.scale.dtype))
                trial = self.solved(dataclasses.replace(cell, stretch=cell.stretch * factors), placement)
            loss = np.mean(np.log(np.minimum(1 + trial.errors / allowance, 1e30)))
            return _Widths(trial, loss, trial.errors.mean() <= allowance)

        positions = compass(lambda position: position, (0,) * len(cell.stretch), _WIDTH_TRIES, _WIDTH_GAIN)
        trials: list[_Widths] = search(positions, score)
        return dataclasses.replace(best_of(trials).cell, tuned=True)

    def solved(self, cell: _Cell, placement: Frame | None = None) -> _Cell:
        """The cell with its errors, and with its own placement unless one is given."""
        judge, data = self.judge, self.judge.problem.data.at(cell.members)
        center, radius = ellipsoid(data.start, LEAST_RADIUS * self.move)
        gaps = judge.law.gaps.between(data.gap.min(), data.gap.max())
        law = Dual(gaps, center, radius, judge.law.pins, self.layout)
        if placement is None:
            usual = jax.device_get(_placement(self.bare, law, judge.vector))
            placement = Frame(usual.origin, (usual.scale * cell.stretch).astype(usual.scale.dtype))
        law = law.following(self.layout, placement)
        judge.budget.spend(_WORK_PER_ENTRY * self.layout.lattice.size**2)
        errors = judge.errors(law, _solution(self.bare, law, judge.vector), cell.members, np.False_)
        return dataclasses.replace(cell, placement=placement, errors=errors)

    def boxes(self, cell: _Cell) -> list[tuple[np.ndarray, Frame]]:
        """The cell's corners and placement, in two parts if other data could bring it far longer gaps."""
        edge, short, long = _OVERFLOW * self.points[-1, cell.members].max(), cell.corners.copy(), cell.corners.copy()
        short[1, -1] = long[0, -1] = edge
        return [
            (corners, cast(Frame, cell.placement))
            for corners in ([short, long] if edge < cell.corners[1, -1] else [cell.corners])
        ]
