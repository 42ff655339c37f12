"""Where a grid is needed, and the coordinates in which its nodes are even."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .axes import Stretch
from .grid import INSET
from .plan import Origin
from .search import Search
from .space import StateSpace
from .survey import POINTS, States, natural_ends, read_at

Ends = Float[np.ndarray, "2 dim"]

# How many deviations of the predicted and of the updated laws a grid covers. A stationary law shows most of it already.
_DEVIATIONS, _DEVIATIONS_IF_SETTLED = (3.5, 4.5), (0.0, 2.0)
_WIDENING = 0.1  # the share of the width that is added on each side
_OFF_A_FACE = 1e-3  # of a typical state's distance, where a state beyond a face is put
_ROOT, _LINEAR = 0.25, 0.75  # Noise that vanishes as a power above these is taken for a root, or for linear.
_OUTWARD = np.array([[-1], [1]])


class Extent(NamedTuple):
    """The faces and the walls are in the coordinates of the stretches."""

    stretches: list[Stretch]
    faces: Ends
    walls: Ends
    states: States  # some typical ones
    times: Float[np.ndarray, " points"]

    @property
    def widths(self) -> Float[np.ndarray, " dim"]:
        return self.walls[1] - self.walls[0]

    def coordinates(self, states: States) -> States:
        return np.stack([stretch.coordinate(x) for stretch, x in zip(self.stretches, states.T, strict=True)], 1)

    def positions(self, z: States) -> States:
        return np.stack([stretch.position(part) for stretch, part in zip(self.stretches, z.T, strict=True)], 1)

    def slopes(self, states: States) -> States:
        """The size of dz/dx at these states, which must lie off the faces."""
        z = self.coordinates(states)
        nudge = 1e-7 * (np.abs(z) + 1e-3)
        return np.abs(2 * nudge / (self.positions(z + nudge) - self.positions(z - nudge)))

    def widened(self, share: float = _WIDENING) -> Extent:
        return self._replace(walls=np.clip(self.walls + share * _OUTWARD * self.widths, *self.faces))


def extent_of(search: Search, is_sighted: bool) -> Extent:
    """What covers any stationary laws; and, if `is_sighted`, the states that the Gaussian filter found."""
    laws = [found.settled for found in search.surveys if found.settled is not None]
    states, times = search.sighting.sample if is_sighted else (laws[0].sample, np.zeros(POINTS))
    anchor = np.median(states, 0)
    ends = natural_ends(search.space, anchor)
    # A normal approximation can reach a face, where a stretch may be infinite.
    inner = np.where(np.isfinite(ends), ends + _OFF_A_FACE * (anchor - np.nan_to_num(ends)), ends)

    def inside(x: States) -> States:
        below_the_top = np.where(x >= ends[1], inner[1], x)
        return np.where(x <= ends[0], inner[0], below_the_top)

    stretches = [stretch_of(search.space, anchor, axis, ends[:, axis]) for axis in range(len(anchor))]
    extent = Extent(stretches, ends, ends, inside(states), times)

    covered = [extent.coordinates(inside(law.reach)) for law in laws]
    # A deviation in x says little about one in a logarithm, once it is as large as x itself.
    widest = [np.inf if stretch.map in ("linear", "root") else 1.0 for stretch in stretches]
    for means, deviations in _sighted_laws(search, bool(laws)) if is_sighted else ():
        z, slopes = extent.coordinates(inside(means)), extent.slopes(inside(means))
        reach = np.minimum(deviations * slopes, max(_DEVIATIONS) * np.array(widest))
        covered += [z - reach, z + reach]
    points = np.concatenate(covered)
    walls = np.stack([points.min(0), points.max(0)])
    return extent._replace(faces=np.sort(extent.coordinates(ends), 0), walls=walls).widened(INSET)


def _sighted_laws(search: Search, is_settled: bool) -> list[tuple[States, States]]:
    """The means of the predicted and of the updated laws, and how far about them a grid must reach."""
    before, after = _DEVIATIONS_IF_SETTLED if is_settled else _DEVIATIONS
    # A first law may be far wider than the data. But a row that is not linear may point to several parts of it.
    is_ambiguous = search.surveys[0].start.origin == Origin.GIVEN and not search.space.form.is_seen_linearly
    rows = ~search.sighting.is_first | is_ambiguous
    means, deviations = search.sighting.means, np.asarray(search.sighting.summary.deviations)
    return [(means[rows, 0], before * deviations[rows, 0]), (means[:, 1], after * deviations[:, 1])]


def stretch_of(space: StateSpace, anchor: np.ndarray, axis: int, ends: Float[np.ndarray, "2"]) -> Stretch:
    """By the power of the distance with which the noise vanishes at each face."""

    def power(end: float) -> float:
        if not np.isfinite(end):
            return 0.0
        states = np.repeat(anchor[None], 2, 0)
        states[:, axis] = end + (anchor[axis] - end) * np.array([1e-2, 1e-3])
        farther, nearer = read_at(space, states).covariance[:, axis, axis]
        return math.log10(farther / nearer) / 2 if nearer > 0 else 0.0

    (lower, upper), powers = ends.tolist(), [power(end) for end in ends]
    if min(powers) > _ROOT:
        return Stretch("logit" if min(powers) > _LINEAR else "arcsine", lower, upper - lower)
    if max(powers) <= _ROOT:
        return Stretch()
    origin, length = (lower, 1.0) if powers[0] > powers[1] else (upper, -1.0)
    return Stretch("logarithm" if max(powers) > _LINEAR else "root", origin, length)
