"""Whether floats can hold the data finely enough for a fit: float32 can't hold 300 ± 0.0001, or 1.7e9 + 60.

Rounding to a grid of spacing u adds noise of variance u²/6 to a difference. If that is a share r of the difference's
own square, it moves an estimate from n transitions by about √r standard errors at random, and by r√n as a bias.
"""

import numpy as np
from jaxtyping import Float, Int

from ..arrays import AnyArray, Flag, namespace, real_dtype
from ..data.rows import Rows
from .fitting import MOST_SHIFT, FitProblem

_FLOAT64_EPS = float(np.finfo(np.float64).eps)  # There is no finer precision to ask for.


def times_are_coarse(rows: Rows, problem: FitProblem) -> Flag:
    """Whether the times were rounded too coarsely for their gaps, or would be where the model reads them."""
    eps = max(rows.time_eps, float(np.finfo(real_dtype()).eps) if problem.varies else 0)
    if eps <= _FLOAT64_EPS:
        return np.False_
    data, xp = problem.data, namespace(problem.data)
    spacing = _spacing(xp.max(xp.abs(data.time)), eps)
    # Times that never use their last binary digit, such as whole numbers, were not rounded.
    is_exact = xp.all((data.time % (2 * spacing) == 0) & (data.gap % (2 * spacing) == 0))
    return ~is_exact & _matters(spacing**2 / 6 / data.mean(data.gap) ** 2, data.count)


def states_are_coarse(rows: Rows, problem: FitProblem) -> Flag:
    """Whether the observations were rounded too coarsely for their moves."""
    if rows.state_eps <= _FLOAT64_EPS:
        return np.False_
    data, xp = problem.data, namespace(problem.data)
    rounding = data.mean(_spacing(xp.abs(data.end), rows.state_eps) ** 2) / 6
    return _matters(xp.max(rounding / data.squared_move), data.count)


def _spacing(size: Float[AnyArray, "*shape"], eps: float) -> Float[AnyArray, "*shape"]:
    """The distance between neighbouring floats of this size."""
    xp = namespace(size)
    return xp.where(size > 0, xp.ldexp(xp.asarray(eps / 2, size.dtype), xp.frexp(size)[1]), 0)


def _matters(share: Float[AnyArray, ""], count: Int[AnyArray, ""]) -> Flag:
    return (share > MOST_SHIFT**2) | (share * count.astype(float) ** 0.5 > MOST_SHIFT)
