"""Lays a line of elements over the states, and widens or refines it until its check agrees."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ..arrays import AnyArray, real_dtype, take
from ..data.record import Row
from ..model.observations import Exact
from ..tracing import compiling
from .axes import Stretch
from .bounded import BoundedPlan
from .extent import stretch_of
from .grid_search import time_unit
from .plan import Origin, Start
from .search import Search, Trial
from .space import StateSpace
from .survey import POINTS, natural_ends, read_at

_COUNTS = 8, 12, 16, 24, 32, 48, 64, 96  # of elements
_DEVIATIONS_PER_ELEMENT = 2.5  # of a short transition, on the first line that is tried
# An open end stands beyond the states by this share of their range, and by so many deviations of a long transition.
_MARGIN, _DEVIATIONS = 0.15, 5
_INSET, _WIDENING, _MOST_WIDENINGS = 0.04, 1.4, 5
_DISTANCES = np.geomspace(1e-8, 1e9, POINTS)  # from a face, at which a row is tried against the states
_SAMPLED_ROWS = 256


def search_lines(search: Search) -> Trial:
    """The first plan that passes, or else the best."""
    plan, widenings = _first_plan(search), 0
    while not (trial := search.tried(plan)).passes:
        if any(plan.inset) and widenings < _MOST_WIDENINGS:
            # If the check agrees much better on the same walls, they are at fault. Its trial is no verdict on the plan.
            same_walls = search.tried(dataclasses.replace(plan, inset=(0.0, 0.0)))
            search.trials.pop()
            if same_walls.miss < trial.miss / 2:
                (low, high), (lower, upper) = plan.walls, np.sign(plan.inset) * (_WIDENING - 1)
                walls = float(low - lower * (high - low)), float(high + upper * (high - low))
                plan, widenings = dataclasses.replace(plan, walls=walls), widenings + 1
                continue
        finer = [dataclasses.replace(plan, elements=count) for count in _COUNTS if count > 1.3 * plan.elements]
        if not finer or not search.affords(plan := finer[0]):
            assert search.best is not None
            return search.best
    return trial


def _first_plan(search: Search) -> BoundedPlan:
    space, gaps = search.space, search.record.gaps
    faces, is_ring = np.array(space.sde.domain)[:, 0], bool(space.sde.rim.periodic[0])
    states = _likely_states(search, faces)
    walls, typical = _walls(search, faces, states), float(np.median(states))
    stretch = Stretch() if is_ring else stretch_of(space, np.array([typical]), 0, natural_ends(space, states[:1])[:, 0])
    is_open = ~np.isfinite(faces)
    if stretch.map == "logarithm" and not space.sde.rim.absorbing.any():  # The face is then infinitely far.
        coordinates, is_open = _logarithmic_walls(search, stretch, states), np.ones(2, bool)
        walls = np.sort(stretch.position(coordinates))
    else:
        stretch = stretch if stretch.map in ("root", "arcsine") and not is_open.all() else Stretch()
        coordinates = stretch.coordinate(walls)

    # An element spans a few deviations of a short transition from a typical state.
    continuous = [dataclasses.replace(own, sde=own.process._with(jumps=None)) for own in search.spaces]
    variance = min(float(read_at(own, np.array([[typical]])).covariance.item()) for own in continuous)
    deviation = math.sqrt(variance * float(np.quantile(gaps, 0.25)))
    around = np.array([typical - deviation / 2, typical + deviation / 2]).clip(walls[0], walls[1])
    spanned = _DEVIATIONS_PER_ELEMENT * float(np.ptp(stretch.coordinate(around)))
    wanted = float(np.ptp(coordinates)) / spanned if spanned > 0 else math.inf
    settles = lambda: is_ring or (space.sde.rim.only_reflects and search.surveys[0].settled is not None)
    origin = Origin.STATIONARY if not isinstance(space.observation, Exact) and settles() else Origin.FLAT
    unit, digits = time_unit(gaps)
    return BoundedPlan(
        start=Start((origin if space.initial is None else Origin.GIVEN).value),
        walls=tuple(coordinates.tolist()),
        inset=tuple(np.where(is_open, _INSET, 0).tolist()),
        unit=unit,
        digits=digits,
        elements=next((count for count in _COUNTS if count >= wanted), _COUNTS[-1]),
        stretch=stretch,
    )


def _walls(
    search: Search, faces: Float[np.ndarray, "2"], states: Float[np.ndarray, " points"]
) -> Float[np.ndarray, "2"]:
    """The faces; and at an open end, a place well beyond the states."""
    variance = max(float(read_at(own, states[:, None]).covariance.max()) for own in search.spaces)
    marks = [*states.tolist(), *(face for face in faces.tolist() if math.isfinite(face))]
    margin = _MARGIN * (max(marks) - min(marks)) + _DEVIATIONS * math.sqrt(variance * search.record.gaps.max())
    return np.where(np.isfinite(faces), faces, [min(marks) - margin, max(marks) + margin])


def _logarithmic_walls(
    search: Search, stretch: Stretch, states: Float[np.ndarray, " points"]
) -> Float[np.ndarray, "2"]:
    """As `_walls`, in the coordinate of a logarithm."""
    marks, distances = np.asarray(stretch.coordinate(states)), states - stretch.origin
    variance = max(
        float((read_at(own, states[:, None]).covariance.ravel() / distances**2).max()) for own in search.spaces
    )
    margin = _MARGIN * np.ptp(marks) + _DEVIATIONS * math.sqrt(variance * search.record.gaps.max())
    return np.array([marks.min() - margin, marks.max() + margin])


def _likely_states(search: Search, faces: Float[np.ndarray, "2"]) -> Float[np.ndarray, " points"]:
    """For some of the rows, the largest and the smallest among them, the state that explains each best."""
    space, record = search.space, search.record
    (seen,) = np.nonzero(np.asarray(record.valid & record.rows.seen.any(1)))
    ranked = seen[np.argsort(np.asarray(record.rows.y)[seen].sum(1))]
    rows = take(record.rows, ranked[np.linspace(0, len(seen) - 1, _SAMPLED_ROWS).astype(int)])
    if isinstance(space.observation, Exact):
        found = np.asarray(space.sde.rim.wrapped(rows.y))[:, 0]
    else:
        trials = (
            np.linspace(float(faces[0]), float(faces[1]), POINTS) if np.isfinite(faces).all() else faces[0] + _DISTANCES
        )
        trials = faces[1] - _DISTANCES if np.isinf(faces[0]) else trials
        if np.isinf(faces).all():
            trials = search.surveys[0].anchor[0] + np.concatenate([-_DISTANCES[::2], _DISTANCES[::2]])
        found = trials[np.argmax(_log_densities(space, rows, trials.astype(real_dtype())), 1)]
    first = np.zeros(0) if space.initial is None else np.asarray(space.initial(space.params)[0])
    inside = found[(found > faces[0]) & (found < faces[1])]
    return np.append(inside if len(inside) else found, first)


@compiling.filter_jit
def _log_densities(space: StateSpace, rows: Row, states: Float[AnyArray, " points"]) -> Float[Array, "rows points"]:
    return jax.vmap(jax.vmap(space.log_density, (None, 0)), (0, None))(rows, jnp.asarray(states)[:, None])
