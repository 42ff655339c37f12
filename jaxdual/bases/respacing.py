"""Moves elements to where a solution shows that they are needed. No shape changes, so nothing is compiled anew."""

import jax
import numpy as np
from jaxtyping import Float

from .elements import rule_of
from .piecewise import Piecewise
from .spacing import Spacing

_MOST_CHANGE = 2.2  # of an element's width, in one round
_LEAST_TERM = 1e-12  # of an output's size. Smaller terms are rounding.


def respaced(spacing: Spacing, series: Piecewise) -> Spacing:
    """Each element should leave the same error, which shows in its highest terms and goes as a power of its width.

    An axis keeps its spacing if it is a ring, or is graded toward a singular face.
    """
    series, knots = jax.device_get(series), np.stack([spacing.knots, spacing.check_knots])
    mesh, shares = series.frame, np.linspace(0, 1, knots.shape[-1])
    for axis in np.flatnonzero((mesh.periodic == 0) & (mesh.inner == mesh.walls).all(0)).tolist():
        terms = np.maximum(_highest_terms(series, axis), _LEAST_TERM)
        errors = terms ** (1 / series.lattice.order)
        changes = (errors / errors.mean()).clip(1 / _MOST_CHANGE, _MOST_CHANGE)
        needs = np.append(0, changes.cumsum())
        edges = np.linspace(0, 1, len(needs))
        moved = np.interp(shares * needs[-1], needs, edges)
        knots[:, axis] = [np.interp(moved, shares, own) for own in knots[:, axis]]
    return spacing._replace(knots=knots[0], check_knots=knots[1])


def _highest_terms(series: Piecewise, axis: int) -> Float[np.ndarray, " elements"]:
    """The largest of the last two Legendre coefficients along one axis, relative to the size of their output."""
    size, count = series.lattice.order + 1, series.frame.axes[axis].number
    inside = np.asarray(series.coefficients).reshape(-1, *series.sizes)[:, *[slice(1, -1)] * len(series.sizes)]
    values = np.moveaxis(inside, 1 + axis, -1).reshape(len(inside), -1, count, size)
    largest = np.abs(values).max((1, 2, 3), keepdims=True)
    terms = values @ rule_of(size, values.dtype).to_legendre[-2:].T
    shares = abs(terms) / largest.clip(np.finfo(values.dtype).tiny)
    return shares.max((0, 1, 3))
