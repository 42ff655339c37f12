"""Whether a series could have come from the prior that an estimator was trained on.

The network's inputs can't tell. They are averages of powers, so a path with too little noise or too fast a reversion
only brings them nearer to 0, which is well inside their range. The statistics here are logarithms and correlations,
which move without limit as a parameter leaves its range, and which are close to normal within it.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float
lazy import scipy.special

from ..arrays import matmul
from .features import Scaling, Summary

# The shares of series that are turned away for an estimate beyond its range, where a parameter outside the prior shows
# first, and again for any other statistic. The first is among the prior's series, the second among its corners'.
_REFUSED, _REFUSED_AT_CORNERS = 0.003, 0.015
_LEAST_IN_TAIL = 2  # series beyond a quantile, for it to be read from the data
_TINY = 1e-30  # keeps the statistics of a constant path finite


def statistics(summary: Summary, paths: Float[Array, "series n dim"]) -> Float[Array, "series statistics"]:
    """For each axis: the level and size of a path and of its steps, their correlations, and the steps' kurtosis."""
    states, steps = summary.scaled(paths)
    columns = []
    for axis in range(paths.shape[-1]):
        state, step = states[:, :-1, axis], steps[..., axis]
        level, trend = state.mean(1), step.mean(1)
        state, step = state - level[:, None], step - trend[:, None]
        variance, power = jnp.mean(state**2, 1) + _TINY, jnp.mean(step**2, 1) + _TINY
        step = step / jnp.sqrt(power)[:, None]
        reversion = jnp.mean(state * step, 1) / jnp.sqrt(variance)
        memory = jnp.sum(step[:, 1:] * step[:, :-1], 1) / step.shape[1]
        kurtosis = jnp.log(jnp.mean(step**4, 1) + _TINY)
        columns += [level, trend, jnp.log(power), jnp.log(variance) - jnp.log(power), reversion, memory, kurtosis]
    return jnp.stack(columns, -1)


class Familiar(eqx.Module):
    """The ranges that hold nearly all training paths.

    They bound each statistic, the statistics' joint distance from their mean, the network's outputs before they are
    cut to the prior, and estimates that are linear in the statistics and so go on growing beyond the prior.
    """

    summary: Summary | None  # for the paper's network, whose own input has no scales
    whitening: Scaling
    slope: Float[Array, "statistics parameters"]
    low: Float[Array, " judged"]
    high: Float[Array, " judged"]

    @classmethod
    def fit(
        cls,
        summary: Summary | None,
        values: Float[np.ndarray, "series statistics"],
        outputs: Float[np.ndarray, "series outputs"],
        targets: Float[np.ndarray, "series parameters"],
        at_corner: Bool[np.ndarray, " series"],
    ) -> Familiar:
        """From simulated paths' `statistics`, the network's outputs for them, and their parameters.

        Some must come from the prior's corners. Those give the extreme values, and a uniform draw seldom comes near.
        """
        whitening = Scaling.whiten(values)
        slope = (whitening(values).T @ targets / len(targets)).astype(np.float32)  # least squares on white inputs
        groups = jax.device_get(_judged(whitening, slope, values, outputs))
        inside = np.hstack([_range(columns[~at_corner], _REFUSED) for columns in groups])
        corners = np.hstack([_range(columns[at_corner], _REFUSED_AT_CORNERS) for columns in groups])
        low, high = np.minimum(inside[0], corners[0]), np.maximum(inside[1], corners[1])
        low[-1] = 0  # No distance from the mean is too short.
        return cls(summary, whitening, slope, low, high)

    def __call__(
        self, values: Float[Array, "series statistics"], outputs: Float[Array, "series outputs"]
    ) -> Bool[Array, " series"]:
        judged = jnp.concatenate(_judged(self.whitening, self.slope, values, outputs), -1)
        return jnp.all((judged >= self.low[None]) & (judged <= self.high[None]), -1)


@jax.jit
def _judged(
    whitening: Scaling,
    slope: Float[Array, "statistics parameters"],
    values: Float[Array, "series statistics"],
    outputs: Float[Array, "series outputs"],
) -> tuple[Float[Array, "series parameters"], Float[Array, "series others"]]:
    white = whitening(values)
    distance = jnp.linalg.norm(white, axis=-1, keepdims=True)
    return matmul(white, slope), jnp.concatenate([values, outputs, distance], -1)


def _range(columns: Float[np.ndarray, "series columns"], refused: float) -> Float[np.ndarray, "2 columns"]:
    """For each column a range, such that the share `refused` of new series falls outside one or another.

    Where the series are too few to show so rare a quantile, each tail is continued from the rarest that they do
    show, as a normal one would go on.
    """
    wanted = refused / (2 * columns.shape[1])
    shown = min(max(wanted, _LEAST_IN_TAIL / len(columns)), 0.25)
    low, middle, high = np.quantile(columns, [shown, 0.5, 1 - shown], axis=0)
    stretch = scipy.special.ndtri(wanted) / scipy.special.ndtri(shown)
    rounding = 1e-4 * (1 + np.abs(middle))  # for a statistic that is the same on every path
    ends = middle - stretch * (middle - low) - rounding, middle + stretch * (high - middle) + rounding
    return np.stack(ends).astype(np.float32)
