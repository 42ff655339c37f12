"""How the library says no: an exception where values are known, NaN where they are traced."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from .arrays import AnyArray, namespace, real_dtype

TURN_FLOAT64_ON = 'turn float64 on with jax.config.update("jax_enable_x64", True)'


class Attempt(NamedTuple):
    """One solve of a search, at the output where it is furthest from its tolerance."""

    basis: str
    order: int
    error: float
    tolerance: float


class AccuracyError(ArithmeticError):
    """The library could not establish that a result meets its tolerance.

    Attributes:
        best: the result that came nearest, with `ok` false, or None if there was none. For an expectation,
            `best.evaluate(x)` gives its values and `best.error(x)` their estimated error.
        attempts: the solves that were tried, for `jd.plot.convergence`.
    """

    def __init__(self, message: str, best: Any = None, attempts: tuple[Attempt, ...] = ()) -> None:
        super().__init__(message)
        self.best, self.attempts = best, attempts


def nan_unless(ok: Bool[AnyArray, "..."] | np.bool_, value: Float[AnyArray, "..."]) -> Float[Array, "..."]:
    """`value` where `ok`, and elsewhere NaN with NaN derivatives (a `where` would report a gradient of 0)."""
    return value * namespace(ok).where(ok, 1, np.nan).astype(value.dtype)


def float64_advice() -> str:
    """A sentence on turning float64 on, or nothing if it is on."""
    return "" if real_dtype() == np.float64 else f" JAX is in float32: {TURN_FLOAT64_ON}."
