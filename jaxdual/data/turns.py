"""Data on a periodic axis, unwrapped so that each row follows the last one the short way round."""

import numpy as np

from ..arrays import namespace, running_maximum, surely
from ..model.boundary import Boundary
from .rows import Rows

# If more than this share of the moves is longer than this share of a period, some have gone the long way round.
_MOST_LONG_MOVES, _LONG_MOVE = 0.01, 0.4


def unwrapped(rows: Rows, boundary: Boundary) -> Rows:
    """Rows of whole states. An axis on which some lie outside the period is taken to be unwrapped already."""
    if not boundary.periodic.any():
        return rows
    xp, xs, start, period = namespace(rows.xs), rows.xs, boundary.start[None], boundary.period[None]
    is_wrapped = boundary.periodic[None] & ~((xs < start) | (xs > start + period)).any(0, keepdims=True)
    numbers = np.arange(len(xs))[:, None]
    latest = running_maximum(xp.where(xp.isnan(xs), 0, numbers))
    moves = xp.diff(held := xp.take_along_axis(xs, latest, 0), axis=0, prepend=held[:1]) / period
    is_move = is_wrapped & xp.isfinite(moves) & ~np.isin(numbers, np.cumsum(rows.lengths))
    turns = xp.where(is_move, xp.round(moves), 0)
    if surely((is_move & (abs(moves - turns) > _LONG_MOVE)).sum(0) > _MOST_LONG_MOVES * len(xs)).any():
        raise ValueError(
            "A periodic variable often moves by nearly half a period from one row to the next, so the data don't show "
            "which way round it went. Pass its values unwrapped, with the turns counted."
        )
    return rows._replace(xs=xs - period * xp.cumsum(turns, 0))
