"""Lays a grid over the states, and widens or refines it until its check agrees."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
lazy import scipy.linalg

from ..arrays import AnyArray, real_dtype
from ..model.observations import Gaussian
from ..tracing import compiling
from .axes import Axis
from .extent import Extent, extent_of
from .grid import COARSER, GridPlan, check_memory
from .kalman import Move
from .plan import Origin
from .search import Search, Trial, round_up
from .sharp import NARROW
from .space import StateSpace
from .survey import POINTS, read_at

# Few sizes are offered, so that similar problems share a compiled program.
_SIZES = {1: [48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536], 2: list(range(16, 161, 4))}
_MOST_NODES = 2500
_NODES_PER_DEVIATION = {1: 2.0, 2: 1.35}  # of a transition, in the first grid that is tried
_REFINEMENT = {1: 1.3, 2: 1.15}
_MOST_RUNGS, _MOST_WIDENINGS = 6, 8
_GROSS = 100  # times the tolerance
_FIRST_SHARE = 0.25  # of the work that a trial may take. A first grid must leave room for a finer one.
_MEMORIES = 16, 24, 32, 48, 64, 128  # rows
_FORGOTTEN, _FEWEST_FOR_LANES = 1e-5, 256  # the share of an old error that a memory leaves; and rows
_MOSTLY = 0.98  # If a stationary law covers this share of the states, widening will reach the rest.
_MOST_PARTS, _FINE_DIGITS = 32, 13  # of the shortest gap, that may be a unit; or else the halvings of the median gap
_PLACES, _TIMES = 32, 32  # at which a generator is read, to see how much it changes with the time
_NODES_PER_STEP = 12  # A finer grid takes more steps too, since either may have been at fault.
_STEP_NORM = 1.5  # of the generator times a Runge–Kutta step, which is stable up to 2.8


def search_grids(search: Search, most_work: float, least: int = 0, is_hasty: bool = False) -> Trial | None:
    """A grid that passes, if one is found whose trial takes at most this work. No axis has under `least` nodes.

    In 1 dimension a stationary law may show where the states are. A hasty search tries only that, at one size.
    """
    if search.space.dim == 1 and all(found.settled is not None for found in search.surveys):
        extent = extent_of(search, is_sighted=False)
        if is_hasty:
            return _climb(search, extent, most_work, least, rungs=1)
        with np.errstate(invalid="ignore"):
            z = extent.coordinates(search.sighting.means[:, 1])
        is_covered = not search.sighting.is_clear or np.mean((extent.walls[0] < z) & (z < extent.walls[1])) > _MOSTLY
        if is_covered and (trial := _climb(search, extent, most_work, least, _MOST_RUNGS)):
            return trial
    if is_hasty or not search.sighting.is_clear:
        return None
    return _climb(search, extent_of(search, is_sighted=True), most_work, least, _MOST_RUNGS)


def with_memory(plan: GridPlan, search: Search) -> GridPlan:
    """The plan with the filter's memory, if that is short.

    In 1 dimension a row multiplies an old error of the mean by the share of the variance that it leaves.
    """
    if len(plan.axes) > 1 or plan.starts_narrow or search.record.size < _FEWEST_FOR_LANES:
        return plan
    deviations = np.array([search.evaluated(plan, space).watched.deviations[..., 0] for space in search.spaces])
    with np.errstate(all="ignore"):
        ratios = deviations[..., 1] / deviations[..., 0]
        shares = np.nan_to_num(ratios, nan=1).clip(_FORGOTTEN, 1) ** 2
    forgetting = np.log(np.where(plan.applied(search.record).rows.first, _FORGOTTEN, shares)).cumsum(1)
    for memory in _MEMORIES:
        rows = check_memory(memory)
        if (forgetting[:, rows:] - forgetting[:, :-rows]).max() <= math.log(_FORGOTTEN):
            return dataclasses.replace(plan, memory=memory)
    return plan


def _climb(search: Search, extent: Extent, most_work: float, least: int, rungs: int) -> Trial | None:
    """Through so many sizes."""
    dim, widenings, spacing, is_first = search.space.dim, 0, _spacing(search, extent), rungs > 1
    while rungs:
        wanted = np.maximum(extent.widths / spacing, least)
        if not np.all(wanted <= _SIZES[dim][-1]):
            return None
        sizes = np.array(_SIZES[dim])[np.searchsorted(_SIZES[dim], wanted)]
        plan = _plan(search, extent, sizes)
        room = most_work * (_FIRST_SHARE if is_first else 1)
        if plan.nodes > _MOST_NODES or search.work(plan) > room or not search.affords(plan):
            return None
        if (trial := search.tried(plan)).passes:
            return trial
        is_first = False
        # If the check agrees much better on the same walls, they are at fault. Its trial is no verdict on the plan.
        same_walls = search.tried(dataclasses.replace(plan, inset=0.0))
        search.trials.pop()
        if same_walls.miss < trial.miss / 2 and widenings < _MOST_WIDENINGS:
            extent, widenings = extent.widened(), widenings + 1
        else:
            # A miss that is gross, or no number, calls for a longer stride.
            refinement = _REFINEMENT[dim] ** (1 if trial.miss < _GROSS else 2)
            spacing, rungs = extent.widths / sizes / refinement, rungs - 1
    return None


def _spacing(search: Search, extent: Extent) -> Float[np.ndarray, " dim"]:
    """From the deviation of a short transition along each axis, with the other held, at most of the states."""
    gap, found = np.quantile(search.record.gaps, 0.25), []
    some = slice(None, None, 1 + len(extent.states) // 32)
    states = extent.states[some]
    for space in search.spaces:
        rates = read_at(space, states, extent.times[some])
        # A transition that spreads out is no easier to resolve than its first part.
        growth = np.maximum(np.linalg.eigvals(np.nan_to_num(rates.change)).real.max(1), 1e-300)
        covariance = _covariances(rates, np.minimum(gap, 1 / growth))
        with np.errstate(all="ignore"):
            determinant = np.linalg.det(covariance)[:, None]
            variances = determinant / (np.diagonal(covariance, 0, 1, 2)[:, ::-1] if space.dim == 2 else 1)
            deviations = variances**0.5 * extent.slopes(states)
        deviations[np.isnan(deviations)] = 0
        found.append(np.quantile(deviations, 0.25, axis=0))
    return np.maximum(np.min(found, 0), 1e-300) / _NODES_PER_DEVIATION[search.space.dim]


def _covariances(rates: Move, gaps: np.ndarray) -> np.ndarray:
    """Of each linearised transition, by the trapezoidal rule on the flow of its noise."""
    # The times crowd at the end of the gap, which is all that a stiff model remembers.
    shares = np.linspace(0, 1, 17)[:, None, None, None] ** 2
    flows = scipy.linalg.expm(shares * (gaps[:, None, None] * np.nan_to_num(rates.change))[None])
    return gaps[:, None, None] * np.trapezoid(flows @ rates.covariance[None] @ flows.swapaxes(-1, -2), shares, axis=0)


def _plan(search: Search, extent: Extent, sizes: np.ndarray) -> GridPlan:
    space, start = search.space, search.surveys[0].start
    are_free = (extent.walls != extent.faces).astype(float)
    parts = zip(extent.walls.T.tolist(), are_free.T.tolist(), sizes.tolist(), extent.stretches, strict=True)
    axes = tuple(Axis(tuple(walls), tuple(is_free), size, stretch) for walls, is_free, size, stretch in parts)
    cells = extent.widths / sizes
    path_steps = search.steps_at(extent.states, extent.times)
    plan = GridPlan(start, axes, 1.0, path_steps, sharp=_sharp_entries(search, extent, cells / COARSER))
    if start.origin == Origin.GIVEN:
        is_narrow = lambda law: _is_narrow(law.mean, law.covariance, extent, cells / COARSER)
        plan = dataclasses.replace(plan, starts_narrow=any(is_narrow(start.belief(space)) for space in search.spaces))
    if space.form.varies:
        plan = dataclasses.replace(plan, steps=_steps(search, extent, cells))
    unit, digits = time_unit(search.record.gaps)
    return dataclasses.replace(plan, unit=unit, digits=digits)


def time_unit(gaps: np.ndarray) -> tuple[float, int]:
    """The unit in which gaps are counted, and the binary digits of the longest."""
    unit = _unit(gaps)
    return unit, math.ceil(gaps.max() / unit - 1e-6).bit_length()


def _is_narrow(mean: AnyArray, covariance: AnyArray, extent: Extent, cells: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        per_cell = extent.slopes(np.asarray(mean)[None])[0] / cells
    in_cells = per_cell[:, None] * np.asarray(covariance) * per_cell
    return not np.isfinite(in_cells).all() or np.linalg.eigvalsh(in_cells)[0] < 1


def _unit(gaps: np.ndarray) -> float:
    """The longest time of which every gap is a multiple; or one so short that rounding to it does no harm."""
    distinct = np.unique(gaps).astype(float)
    slack = max(1e-7, 16 * np.finfo(gaps.dtype).eps)
    for parts in range(1, _MOST_PARTS + 1):
        counts = np.round(distinct / distinct[0] * parts)
        # The usual gap gives the unit more exactly than the shortest does.
        usual = np.median(gaps) if counts[-1] > 1 else gaps.mean(dtype=float)
        unit = usual / np.round(usual / distinct[0] * parts)
        if counts[-1] < 2**_FINE_DIGITS and np.allclose(counts * unit, distinct, rtol=slack, atol=0):
            return float(unit)
    return float(np.median(gaps)) / 2**_FINE_DIGITS


def _steps(search: Search, extent: Extent, cells: np.ndarray) -> int:
    """As many as keep the shortest waves stable under the part of the generator that changes with the time."""
    shares = np.random.default_rng(0).uniform(-0.1, 1.1, (_PLACES, len(cells))).clip(0.01, 0.99)
    states, norms = extent.positions(extent.walls[0] + shares * extent.widths), []
    waves = np.pi * extent.slopes(states) / cells
    times = np.random.default_rng(0).uniform(extent.times.min(), extent.times.max(), _TIMES)
    for space in search.spaces:
        rates = read_at(space, np.tile(states, (_TIMES, 1)), np.repeat(times, _PLACES))
        departure = lambda part: abs(part.reshape(_TIMES, *states.shape) - part.reshape(_TIMES, *states.shape).mean(0))
        drift, variance = departure(rates.shift), departure(rates.covariance.diagonal(0, 1, 2))
        norms.append(np.sum(drift * waves + variance * waves**2 / 2, -1))
    stable = np.nanmax(norms) * search.record.gaps.max() / _STEP_NORM
    return 4 * round_up(max(stable, np.max(extent.widths / cells) / _NODES_PER_STEP, 4) / 4)


def _sharp_entries(search: Search, extent: Extent, cells: np.ndarray) -> tuple[tuple[int, int], ...]:
    """The entries that read one axis alone, and whose noise is narrower than a cell. An axis has at most one."""
    if not isinstance(search.space.observation, Gaussian):
        return ()
    rows = np.resize(np.arange(len(extent.states)), POINTS)
    states, times = extent.states[rows].astype(real_dtype()), extent.times[rows].astype(real_dtype())
    found = [jax.device_get(_widths(space, times, states)) for space in search.spaces]
    reads = np.any([reads for _, reads in found], 0)
    with np.errstate(all="ignore"):
        in_cells = np.array([widths for widths, _ in found]) * np.abs(extent.slopes(states) / cells)[None, :, None]
    narrowest = np.nan_to_num(in_cells, nan=np.inf).min((0, 1))
    narrowest = np.where(reads & (reads.sum(1, keepdims=True) == 1), narrowest, np.inf)
    return tuple(
        (int(narrowest[:, axis].argmin()), axis) for axis in range(len(cells)) if narrowest[:, axis].min() < NARROW
    )


@compiling.filter_jit
def _widths(space: StateSpace, times: AnyArray, states: AnyArray) -> tuple[Float[Array, "points width dim"], Array]:
    """Each entry's noise as a distance along each axis; and whether it reads the axis, which a NaN there shows."""
    assert isinstance(observation := space.observation, Gaussian)
    moments = lambda t, x: observation.moments(t, x, space.params)
    widths = jax.vmap(lambda t, x: moments(t, x)[1][:, None] / jnp.abs(jax.jacfwd(moments, 1)(t, x)[0]))(times, states)
    spoilt = jnp.where(np.eye(space.dim, dtype=bool), jnp.nan, states[:1])
    return jnp.asarray(widths), jax.vmap(lambda x: jnp.isnan(sum(moments(times[0], x))), out_axes=1)(spoilt)
