"""An operation that has no rule for NumPy is compiled by itself."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .. import tracers
from ..equations import Equation, is_key


def fetched(value: Any) -> Any:
    """`value` in NumPy, unless it holds random keys."""
    return value if is_key(value) else np.asarray(value)


def by_xla(eqn: Equation) -> Callable[..., Any]:
    """The function that carries out an equation which holds no other function."""

    def run(*operands: np.ndarray) -> Any:
        with tracers.eagerly():
            return jax.tree.map(fetched, eqn.primitive.bind(*jax.device_put(operands), **eqn.params))

    return run
