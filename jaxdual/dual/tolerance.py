"""The rule by which values and derivatives are held to their tolerance."""

import numpy as np
from jaxtyping import Float

from ..arrays import AnyArray, beside, namespace

DEFAULT_RTOL = 1e-4
# A check's distance from the solution is usually the check's own, larger, error. The factor covers slow convergence.
SAFETY = 2.5
# A derivative that is 0 has no size to be relative to. So one that changes u by less than this share of itself,
# when its input changes by a natural amount, is held to the tolerance of one that does.
LEAST_DERIVATIVE = 1e-3


def missed_by(bound: Float[AnyArray, "*shape"], tolerance: Float[AnyArray, "..."]) -> Float[AnyArray, "*shape"]:
    """The estimated error over the tolerance: 0 where there is no error, and infinite where it is not a number."""
    xp = namespace(bound, tolerance)
    return xp.where(bound == 0, 0, xp.nan_to_num(bound / beside(bound, tolerance), nan=np.inf, posinf=np.inf))
