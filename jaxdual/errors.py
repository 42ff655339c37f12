"""How the library says no: an exception where values are known, NaN where they are traced."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

TURN_FLOAT64_ON = 'turn float64 on with jax.config.update("jax_enable_x64", True)'


class AccuracyError(ArithmeticError):
    """The library could not establish that a result meets its tolerance.

    `attempts` lists the solves that were tried, for `jd.plot.convergence`.
    """

    attempts: tuple[Any, ...] = ()


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is a placeholder of `jit`, `vmap` or a derivative."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def nan_unless(ok: Any, value: Array) -> Array:
    """`value` where `ok`, and elsewhere NaN with NaN derivatives (a `where` would report a gradient of 0)."""
    return value * (jnp if is_traced(ok) else np).where(ok, 1, np.nan).astype(value.dtype)


def float64_advice() -> str:
    """A sentence on turning float64 on, or nothing if it is on."""
    if jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        return ""
    return f" JAX is in float32: {TURN_FLOAT64_ON}."
