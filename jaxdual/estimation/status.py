"""The ways in which a fit can end."""

import enum

import numpy as np
from jaxtyping import Int

from ..arrays import AnyArray

Code = Int[AnyArray, "*batch"] | np.int32  # a `Status` as an array


class Status(enum.IntEnum):
    """The values of `Estimate.status`. A fault of the data is reported before any that it may have caused."""

    CONVERGED = 0
    TIMES = 1
    OUTSIDE = 2
    TOO_FEW = 3
    CONSTANT = 4
    GUESS = 5
    DEGENERATE = 6
    INACCURATE = 7
    UNIDENTIFIED = 8
    UNFINISHED = 9
    COARSE_TIMES = 10
    COARSE_STATES = 11
    OUTLIERS = 12


CAUSES = {
    Status.CONVERGED: "Converged.",
    Status.TIMES: "The times are unsorted, repeated or not finite.",
    Status.OUTSIDE: "An observation is infinite or outside the model's domain.",
    Status.TOO_FEW: "There are too few observations.",
    Status.CONSTANT: "A series is constant.",
    Status.GUESS: "The starting guess is not finite or is out of bounds.",
    Status.DEGENERATE: "The likelihood is not finite: a conditional covariance is singular or the model gives NaN.",
    Status.INACCURATE: "The conditional moments are not accurate enough. Pass the `plan` of an eager fit, or `effort`.",
    Status.UNIDENTIFIED: "Some parameters are not identifiable: the data can't tell them apart.",
    Status.UNFINISHED: "The optimiser did not converge. Try another starting guess, tighter `bounds` or more `steps`.",
    Status.COARSE_TIMES: (
        "The times are too large for float32 to hold their gaps. Count them from the first, or keep them in float64."
    ),
    Status.COARSE_STATES: (
        "The observations are too large for float32 to hold their moves. Subtract their level, or keep them in float64."
    ),
    Status.OUTLIERS: "A few observations lie so far from the rest that they would decide the estimates.",
}
