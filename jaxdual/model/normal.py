"""A normal law for the state, as users give it."""

import equinox as eqx
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from ..arguments import as_real, per_axis
from ..arrays import AnyArray, namespace
from ..tracing.tracers import either

_ROUNDINGS = 64  # by which a covariance may miss being symmetric and positive


class Normal(eqx.Module):
    """A normal law. A variance of 0 says that the component is known exactly.

    Args:
        mean: a number, or one for each axis.
        covariance: one variance for all axes, one for each, or a `(dim, dim)` matrix.

    Example:
        >>> jd.Normal([0.0, 1.0], 4.0).moments(2)[1].tolist()
        [[4.0, 0.0], [0.0, 4.0]]
    """

    mean: ArrayLike
    covariance: ArrayLike

    def moments(self, dim: int) -> tuple[Float[AnyArray, " dim"], Float[AnyArray, "dim dim"]]:
        """The mean and the covariance matrix, checked against the dimension of a model."""
        mean, covariance = per_axis(self.mean, dim, "mean"), as_real(self.covariance, "covariance")
        if covariance.shape != (dim, dim):
            covariance = namespace(covariance).diag(per_axis(covariance, dim, "covariance"))
        either(_check, lambda _: None)(covariance)
        return mean, covariance


def _check(covariance: Float[np.ndarray, "dim dim"]) -> None:
    slack = _ROUNDINGS * np.finfo(np.float32).eps * np.abs(covariance).max()
    if np.abs(covariance - covariance.T).max() > slack or np.linalg.eigvalsh(covariance)[0] < -slack:
        raise ValueError(f"`covariance` must be symmetric, with no negative variance, got {covariance.tolist()}.")
