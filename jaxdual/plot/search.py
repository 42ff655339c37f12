"""How the estimated error fell, or didn't, during a search that ended in a refusal."""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from ..errors import AccuracyError


def convergence(error: AccuracyError, ax: Axes | None = None) -> Axes:
    """The estimated error against order for each basis that was tried, beside the tolerance.

    A line that falls says what a higher `order` or a looser tolerance would give. One that is flat or rises says that
    no order will do.
    """
    attempts = [attempt for attempt in getattr(error, "attempts", ()) if np.isfinite(attempt.error)]
    if not attempts:
        raise ValueError("`error` must be an AccuracyError from a search in which some solve gave finite values.")
    ax = ax or plt.subplots()[1]
    for basis in dict.fromkeys(attempt.basis for attempt in attempts):
        orders, errors = np.array([(a.order, a.error) for a in attempts if a.basis == basis]).T
        best = [errors[orders == order].min() for order in np.unique(orders)]
        (line,) = ax.semilogy(np.unique(orders), best, "o-", label=basis)
        ax.semilogy(orders, errors, ".", color=line.get_color(), alpha=0.4)
    ax.axhline(min(attempts, key=lambda a: a.error).tolerance, color="black", linestyle="--", label="tolerance")
    ax.set(xlabel="order", ylabel="estimated error")
    ax.legend()
    return ax
