"""Lays a box of counts over the hidden states, and widens it until its check agrees."""

import math

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from ..arrays import AnyArray, real_dtype
from ..bases.states import MOST_STATES, Corners, box_around, reachable
from ..model.observations import Exact
from ..model.sde import SDE
from ..propagators.uniformisation import terms_for
from ..tracing import compiling
from .counts import CountFilterPlan
from .plan import Origin, Start
from .search import Search, Trial, round_up

_DEVIATIONS, _FURTHER = 4, 4  # by which the first walls stand beyond the states: deviations of a prediction, and counts
_CHECK_SHARE, _MOST_WIDENINGS = 0.6, 4  # of those margins, which each widening doubles
_HEADROOM = 1.5  # The rates may rise by this factor, as in a fit, before uniformisation has a negative term.
_MOST_SETTLED = 1500  # states, whose stationary law is found from a dense matrix
_START_DEVIATIONS = 5  # of a normal first law


def search_counts(search: Search, most_work: float) -> Trial | None:
    """The first plan that passes; or none, if that would take more work for one pass."""
    if search.space.form.varies:
        return None
    start, starts, core, margins = _outline(search)
    for widenings in range(_MOST_WIDENINGS + 1):
        plan = _plan(search, start, starts, core, 2**widenings * margins)
        if plan is None or plan.work(search.space, search.record) > most_work or not search.affords(plan):
            return None
        if (trial := search.tried(plan)).passes:
            return trial
        if np.isneginf(trial.evaluation.evidence).any() and widenings:  # Some row can't happen.
            return trial
    return None


def has_whole_rows(search: Search) -> bool:
    """Whether every row that is seen at all is a state."""
    seen = np.asarray(search.record.rows.seen)
    return isinstance(search.space.observation, Exact) and bool(np.all(seen.all(1) == seen.any(1)))


def first_law(search: Search) -> Start:
    """Counts have no flat law, unless the first rows are the states themselves."""
    space = search.space
    assert space.process.jumps is not None
    if space.initial is not None:
        return Start(Origin.GIVEN.value)
    if has_whole_rows(search):
        return Start(Origin.FLAT.value)
    if np.linalg.matrix_rank(space.process.jumps.table) < space.dim or search.surveys[0].settled is None:
        raise ValueError(
            "The hidden counts have no stationary law to start from, or it depends on a conserved total. Pass "
            "`initial`, as the counts at the first time."
        )
    return search.surveys[0].start


def _outline(search: Search) -> tuple[Start, Corners, Corners, Float[np.ndarray, " dim"]]:
    """The first law, the range of the first states, that of all the states, and a margin for each species."""
    space, rows, start = search.space, search.record.rows, first_law(search)
    corners = lambda points: np.stack([points.min(0), points.max(0)]).astype(float)
    if has_whole_rows(search):
        record = start.applied(search.record)
        states, is_seen = np.asarray(rows.y), np.asarray(record.valid)
        starts, core = (
            corners(states[is_seen & np.asarray(record.rows.first | (space.initial is not None))]),
            corners(states[is_seen]),
        )
        is_move = (is_seen & ~np.asarray(rows.first))[1:] & is_seen[:-1]
        margins = abs(np.diff(states, axis=0)[is_move]).max(0, initial=0)
    else:
        summary = search.sighting.summary
        starts = core = corners(np.nan_to_num(summary.means[:, 1]))
        margins = _DEVIATIONS * np.nan_to_num(summary.deviations[:, 0]).max(0)
    if space.initial is not None:
        laws = [jax.device_get(own.initial(own.params)) for own in search.spaces if own.initial]
        starts = corners(
            np.array(
                [
                    mean + side * _START_DEVIATIONS * np.diag(covariance) ** 0.5
                    for mean, covariance in laws
                    for side in (-1, 1)
                ]
            )
        )
    elif (settled := search.surveys[0].settled if start.origin == Origin.STATIONARY else None) is not None:
        starts = np.asarray(settled.reach, float)
    starts = np.stack([np.floor(starts[0]), np.ceil(starts[1])]).clip(*space.process.faces)
    return start, starts, corners(np.concatenate([starts, core])), margins + _FURTHER


def _plan(
    search: Search, start: Start, starts: Corners, core: Corners, margins: Float[np.ndarray, " dim"]
) -> CountFilterPlan | None:
    sde = search.space.process
    assert sde.jumps is not None
    limits = reachable(sde.jumps.table, starts, sde.faces).counts
    counts, inner = (
        np.stack([np.floor(core[0] - own), np.ceil(core[1] + own)]).clip(*limits)
        for own in (margins, _CHECK_SHARE * margins)
    )
    box = box_around(sde.jumps.table, starts, counts, (counts == sde.faces) & ~sde.rim.absorbing)
    if box.layout.size > (_MOST_SETTLED if start.origin == Origin.STATIONARY else MOST_STATES // 10):
        return None
    x = box.layout.cells(box.origin).states(box.layout.size).clip(*sde.faces).astype(real_dtype())
    fastest = max(float(_fastest(own.process, x)) for own in search.spaces)
    # At a poor guess, the series must still have as many jumps as the data show.
    longest, gaps = search.record.gaps.max(), search.record.gaps
    pace = max(_HEADROOM * fastest, float(margins.sum()) / float(np.median(gaps)) / 2)
    if not math.isfinite(pace):
        return None
    is_total = ~box.layout.moves(sde.jumps.table).any(0)
    as_rows = lambda walls: (tuple(walls[0].tolist()), tuple(walls[1].tolist()))
    return CountFilterPlan(
        start=start,
        origin=tuple(box.origin.tolist()),
        walls=as_rows(box.walls),
        check_walls=as_rows(np.where(is_total, box.walls, box.layout.extent_of(inner))),
        pace=pace,
        layout=box.layout,
        terms=round_up(float(terms_for(pace * longest))),
    )


@compiling.filter_jit
def _fastest(sde: SDE, x: Float[AnyArray, "states dim"]) -> Float[Array, ""]:
    return jax.vmap(lambda x: sde.jump_rates_at(0 * x[0], x).sum())(x).max()
