"""Lays a grid over the states, and widens or refines it until its check agrees."""

import dataclasses
import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array
from jaxtyping import Float

from ..arrays import AnyArray, real_dtype
from ..model.observations import Gaussian
from .axes import Axis, Stretch
from .grid import COARSER, INSET, GridPlan
from .kalman import Move
from .plan import Origin
from .search import Search, Trial
from .sharp import NARROW
from .space import StateSpace
from .survey import POINTS, States, natural_ends, read_at

# Few sizes are offered, so that similar problems share a compiled program.
_SIZES = {1: [48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536], 2: list(range(16, 161, 4))}
_MOST_NODES = 2500
_NODES_PER_DEVIATION = {1: 2.0, 2: 1.0}  # of a transition, in the first grid that is tried
_REFINEMENT = {1: 1.3, 2: 1.15}
# Of the predicted and of the updated law, that a grid covers. A stationary law shows more of where paths go.
_DEVIATIONS, _DEVIATIONS_IF_SETTLED = (3.5, 4.5), (0.0, 2.0)
_WIDENING, _MOST_WIDENINGS = 0.12, 6  # the share of the width that is added on each side
_ROOT, _LINEAR = 0.25, 0.75  # Noise that vanishes as a power above the first is taken for a root, or for linear.
_MOST_PARTS, _FINE_DIGITS = 32, 13  # of the shortest gap, that may be a unit; or else the halvings of the median gap
_STEP_NORM = 1.5  # of the generator times a Runge–Kutta step, which is stable up to 2.8


class Region(NamedTuple):
    """Where a grid is needed, in the coordinates of its stretches."""

    stretches: list[Stretch]
    faces: Float[np.ndarray, "2 dim"]
    walls: Float[np.ndarray, "2 dim"]
    states: States  # some typical ones
    times: np.ndarray

    def slopes(self, states: States) -> States:
        """dz/dx at these states, which must lie off the faces."""
        z = _coordinates(self.stretches, states)
        nudge = 1e-6 * np.diff(self.walls, axis=0)
        return 2 * nudge / (_positions(self.stretches, z + nudge) - _positions(self.stretches, z - nudge))

    def widened(self) -> Region:
        walls = self.walls + _WIDENING * np.array([[-1], [1]]) * np.diff(self.walls, axis=0)
        return self._replace(walls=np.clip(walls, *self.faces))


def search_grids(search: Search, most_work: float, least: int = 0, is_hasty: bool = False) -> Trial | None:
    """A grid that passes, if one is found whose trial takes at most this work. No axis has under `least` nodes.

    A stationary law alone may show where the states are. A hasty search looks no further, and compiles one size.
    """
    has_law = search.space.dim == 1 and all(found.settled is not None for found in search.surveys)
    if has_law and (trial := _climb(search, _region(search, False), most_work, least, 1 if is_hasty else 2)):
        return trial
    if is_hasty or not search.sighting.is_clear:
        return None
    return _climb(search, _region(search, True), most_work, least, len(_SIZES[1]))


def _climb(search: Search, region: Region, most_work: float, least: int, rungs: int) -> Trial | None:
    dim, widenings = search.space.dim, 0
    spacing = _spacing(search, region)
    while rungs:
        wanted = np.maximum(np.diff(region.walls, axis=0)[0] / spacing, least)
        if not np.all(wanted <= _SIZES[dim][-1]):
            return None
        sizes = np.array(_SIZES[dim])[np.searchsorted(_SIZES[dim], wanted)]
        plan = _plan(search, region, sizes)
        if plan.nodes > _MOST_NODES or search.work(plan) > most_work or not search.affords(plan):
            return None
        if (trial := search.tried(plan)).passes:
            return trial
        # If the check agrees much better on the same walls, they are at fault. Its trial is no verdict on the plan.
        same_walls = search.tried(dataclasses.replace(plan, inset=0.0))
        search.trials.pop()
        if same_walls.miss < trial.miss / 2 and widenings < _MOST_WIDENINGS:
            region, widenings = region.widened(), widenings + 1
        else:
            spacing, rungs = np.diff(region.walls, axis=0)[0] / sizes / _REFINEMENT[dim], rungs - 1
    return None


def _region(search: Search, is_sighted: bool) -> Region:
    """What covers the stationary laws, if series start from them, and the states that the Gaussian filter found."""
    laws = [found.settled for found in search.surveys if found.settled is not None]
    states, times = search.sighting.sample if is_sighted else (laws[0].sample, np.zeros(POINTS))
    anchor = np.median(states, 0)
    ends = natural_ends(search.space, anchor)
    stretches = [_stretch(search.space, anchor, axis, ends[:, axis]) for axis in range(len(anchor))]
    faces = np.sort(_coordinates(stretches, ends), 0)
    # A normal approximation can reach a face, where a stretch may be infinite.
    margins = 1e-3 * np.abs(anchor - ends).min(0, initial=1e300) * np.isfinite(ends) * np.array([[1], [-1]])
    off_faces = lambda x: np.where(x <= ends[0], ends[0] + margins[0], np.where(x >= ends[1], ends[1] + margins[1], x))
    covered = [_coordinates(stretches, off_faces(law.reach)) for law in laws]
    region = Region(
        stretches,
        faces,
        np.sort(_coordinates(stretches, off_faces(anchor + [[-1], [1]] * np.ptp(states, axis=0))), 0),
        off_faces(states),
        times,
    )
    if is_sighted:
        summary = search.sighting.summary
        for which, deviations in enumerate(_DEVIATIONS_IF_SETTLED if laws else _DEVIATIONS):
            means, spreads = off_faces(summary.means[:, which]), summary.deviations[:, which]
            if which == 0:  # What is predicted for a first row may be far wider than the data.
                is_later = ~search.sighting.is_first
                means, spreads = means[is_later], spreads[is_later]
            z, widths = (
                _coordinates(stretches, means),
                np.minimum(spreads * np.abs(region.slopes(means)), _widest(stretches)),
            )
            covered += [z - deviations * widths, z + deviations * widths]
    points = np.concatenate(covered)
    walls = np.stack([points.min(0), points.max(0)])
    walls += np.array([[-1], [1]]) * INSET * np.diff(walls, axis=0)
    return region._replace(walls=np.clip(walls, *faces))


def _widest(stretches: list[Stretch]) -> np.ndarray:
    """A deviation in x says little about one in a logarithm, once it is as large as x itself."""
    return np.array([np.inf if stretch.map in ("linear", "root") else 1.0 for stretch in stretches])


def _stretch(space: StateSpace, anchor: np.ndarray, axis: int, ends: Float[np.ndarray, "2"]) -> Stretch:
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


def _coordinates(stretches: list[Stretch], states: States) -> States:
    return np.stack([stretch.coordinate(x) for stretch, x in zip(stretches, states.T, strict=True)], 1)


def _positions(stretches: list[Stretch], z: States) -> States:
    return np.stack([stretch.position(part) for stretch, part in zip(stretches, z.T, strict=True)], 1)


def _spacing(search: Search, region: Region) -> Float[np.ndarray, " dim"]:
    """From the deviation of a short transition along each axis, with the other held, at most of the states."""
    gap, found = np.quantile(search.record.gaps, 0.25), []
    some = slice(None, None, 1 + len(region.states) // 32)
    states = region.states[some]
    for space in search.spaces:
        rates = read_at(space, states, region.times[some])
        # A transition that spreads out is no easier to resolve than its first part.
        growth = np.maximum(np.linalg.eigvals(np.nan_to_num(rates.change)).real.max(1), 1e-300)
        covariance = _covariances(rates, np.minimum(gap, 1 / growth))
        with np.errstate(all="ignore"):
            determinant = np.linalg.det(covariance)[:, None]
            variances = determinant / (np.diagonal(covariance, 0, 1, 2)[:, ::-1] if space.dim == 2 else 1)
            found.append(np.quantile(np.nan_to_num(np.sqrt(variances) * np.abs(region.slopes(states))), 0.25, axis=0))
    return np.maximum(np.min(found, 0), 1e-300) / _NODES_PER_DEVIATION[search.space.dim]


def _covariances(rates: Move, gaps: np.ndarray) -> np.ndarray:
    """Of each linearised transition, by the trapezoidal rule on the flow of its noise."""
    shares = (
        np.linspace(0, 1, 17)[:, None, None, None] ** 2
    )  # They crowd at the end, which is all that a stiff model keeps.
    flows = scipy.linalg.expm(shares * np.nan_to_num(rates.change * gaps[:, None, None])[None])
    return gaps[:, None, None] * np.trapezoid(flows @ rates.covariance[None] @ flows.swapaxes(-1, -2), shares, axis=0)


def _plan(search: Search, region: Region, sizes: np.ndarray) -> GridPlan:
    space, start = search.space, search.surveys[0].start
    are_free = (region.walls != region.faces).astype(float)
    parts = zip(region.walls.T.tolist(), are_free.T.tolist(), sizes.tolist(), region.stretches, strict=True)
    axes = tuple(Axis(tuple(walls), tuple(is_free), size, stretch) for walls, is_free, size, stretch in parts)
    cells = np.diff(region.walls, axis=0)[0] / sizes
    path_steps = search.steps_at(region.states, region.times)
    plan = GridPlan(start, axes, 1.0, path_steps, sharp=_sharp_entries(search, region, cells / COARSER))
    if start.origin == Origin.GIVEN:
        is_narrow = lambda law: _is_narrow(*law, region, cells / COARSER)
        plan = dataclasses.replace(
            plan, starts_narrow=any(is_narrow(start.belief(space)[:2]) for space in search.spaces)
        )
    if space.form.varies:
        return dataclasses.replace(plan, steps=_steps(search, region, cells))
    unit = _unit(search.record.gaps)
    return dataclasses.replace(plan, unit=unit, digits=math.ceil(search.record.gaps.max() / unit - 1e-6).bit_length())


def _is_narrow(mean: AnyArray, covariance: AnyArray, region: Region, cells: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        per_cell = region.slopes(np.asarray(mean)[None])[0] / cells
    return (
        not np.isfinite(per_cell).all()
        or np.linalg.eigvalsh(np.outer(per_cell, per_cell) * np.asarray(covariance))[0] < 1
    )


def _unit(gaps: np.ndarray) -> float:
    """The longest time of which every gap is a multiple; or one so short that rounding to it does no harm."""
    distinct = np.unique(gaps).astype(float)
    slack = max(1e-7, 16 * np.finfo(gaps.dtype).eps)
    for parts in range(1, _MOST_PARTS + 1):
        counts = np.round(distinct / distinct[0] * parts)
        unit = (
            np.median(gaps) / np.round(np.median(gaps) / distinct[0] * parts)
            if counts[-1] > 1
            else gaps.mean(dtype=float)
        )
        if counts[-1] < 2**_FINE_DIGITS and np.allclose(counts * unit, distinct, rtol=slack, atol=0):
            return float(unit)
    return float(np.median(gaps)) / 2**_FINE_DIGITS


def _steps(search: Search, region: Region, cells: np.ndarray) -> int:
    """As many as keep the shortest waves stable, anywhere on the grid and at any time."""
    shares = np.random.default_rng(0).uniform(-0.1, 1.1, (POINTS, len(cells))).clip(0.01, 0.99)
    states, norms = _positions(region.stretches, region.walls[0] + shares * np.diff(region.walls, axis=0)), []
    waves = np.pi * np.abs(region.slopes(states)) / cells
    for space in search.spaces:
        rates = read_at(space, states, np.resize(region.times, POINTS))
        norms.append(np.sum(np.abs(rates.shift) * waves + np.diagonal(rates.covariance, 0, 1, 2) * waves**2 / 2, 1))
    steps = max(np.nanmax(norms) * search.record.gaps.max() / _STEP_NORM, 8)
    return math.ceil(2 ** (math.ceil(2 * math.log2(steps)) / 2))


def _sharp_entries(search: Search, region: Region, cells: np.ndarray) -> tuple[tuple[int, int], ...]:
    """The entries that read one axis alone, and whose noise is narrower than a cell. An axis has at most one."""
    if not isinstance(search.space.observation, Gaussian):
        return ()
    rows = np.resize(np.arange(len(region.states)), POINTS)
    states, times = region.states[rows].astype(real_dtype()), region.times[rows].astype(real_dtype())
    found = [jax.device_get(_widths(space, times, states)) for space in search.spaces]
    reads = np.any([reads for _, reads in found], 0)
    with np.errstate(all="ignore"):
        in_cells = np.array([widths for widths, _ in found]) * np.abs(region.slopes(states) / cells)[None, :, None]
    narrowest = np.nan_to_num(in_cells, nan=np.inf).min((0, 1))
    narrowest = np.where(reads & (reads.sum(1, keepdims=True) == 1), narrowest, np.inf)
    return tuple(
        (int(narrowest[:, axis].argmin()), axis) for axis in range(len(cells)) if narrowest[:, axis].min() < NARROW
    )


@eqx.filter_jit
def _widths(space: StateSpace, times: AnyArray, states: AnyArray) -> tuple[Float[Array, "points width dim"], Array]:
    """Each entry's noise as a distance along each axis; and whether it reads the axis, which a NaN there shows."""
    assert isinstance(observation := space.observation, Gaussian)
    moments = lambda t, x: observation.moments(t, x, space.params)
    widths = jax.vmap(lambda t, x: moments(t, x)[1][:, None] / jnp.abs(jax.jacfwd(moments, 1)(t, x)[0]))(times, states)
    spoilt = jnp.where(np.eye(space.dim, dtype=bool), jnp.nan, states[:1])
    return widths, jax.vmap(lambda x: jnp.isnan(sum(moments(times[0], x))), out_axes=1)(spoilt)
