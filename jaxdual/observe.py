"""How data depend on a hidden state: the `observation` of `estimate`, `log_likelihood` and `smooth`.

Each function here takes functions of the model's own `(t, x, params)`, so an observation's parameters live in
`sde.params` and are estimated with the rest.
"""

from collections.abc import Callable
from typing import Any

from jaxtyping import PyTree
from numpy.typing import ArrayLike

from .arguments import as_real
from .arrays import surely
from .model import observations
from .model.observations import Observation
from .model.sde import Field

__all__ = ["Observation", "density", "gaussian", "poisson"]


def gaussian(mean: Field, scale: Field | ArrayLike) -> Observation:
    """Each entry of a row is its `mean` plus independent normal noise.

    Args:
        mean: a function of `(t, x, params)` that returns a number, or one for each entry.
        scale: the noise's standard deviation: such a function, or fixed numbers. A scale of 0 is exact.

    Example:
        >>> position = jd.observe.gaussian(lambda t, x, p: x[:1], scale=lambda t, x, p: p["noise"])
    """
    if callable(scale):
        return observations.Gaussian(_function(mean, "mean"), scale)
    fixed = as_real(scale, "scale")
    if surely(fixed < 0).any():
        raise ValueError(f"`scale` is a standard deviation and can't be negative, got {scale!r:.80}.")
    return observations.Gaussian(_function(mean, "mean"), lambda t, x, p: scale)


def poisson(rate: Field) -> Observation:
    """Each entry of a row is an independent count, whose mean is `rate(t, x, params)`.

    Example:
        >>> cases = jd.observe.poisson(lambda t, x, p: p["reported"] * x[1:])
    """
    return observations.Poisson(_function(rate, "rate"))


def density(log_density: Callable[[Any, Any, Any, PyTree], Any]) -> Observation:
    """A row `y`, which is a vector, has the log density or log probability `log_density(y, t, x, params)`.

    The function returns one number. If the entries are independent it may return one for each, and then a row may be
    partly missing.

    Example:
        >>> heavy_tails = jd.observe.density(lambda y, t, x, p: jax.scipy.stats.t.logpdf(y, 4, x, p["noise"]))
    """
    return observations.Density(_function(log_density, "log_density"))


def _function[Function](function: Function, name: str) -> Function:
    if not callable(function):
        raise TypeError(f"`{name}` must be a function, such as lambda t, x, p: x[:1], got {function!r:.80}.")
    return function
