"""A model in the form that a solve reads: its Itô coefficients as one traced program."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ..arrays import AnyArray, Scalar
from ..tracing.program import Program
from ..tracing.roots import with_clamped_roots
from .boundary import Boundary

State = Float[Array, " dim"]
Noise = Float[Array, " dim"] | Float[Array, "dim sources"]  # the diagonal of B, or all of it


class Coefficients(NamedTuple):
    """The model at one time and state. At several states, each array has a first axis over them."""

    drift: Float[Array, "*points dim"]  # of the Itô form
    noise: Noise
    discount: Float[Array, " *points"]


def covariance_of(noise: Noise) -> Float[Array, "dim dim"]:
    """B Bᵀ."""
    return jnp.diag(noise**2) if noise.ndim == 1 else jnp.sum(noise[:, None] * noise[None], -1)


class Dynamics(eqx.Module):
    """All that the generator L† depends on.

    The coefficients are traced together, so that what they have in common is computed, and read, once.
    """

    program: Program  # from (t, x, params) to `Coefficients`
    params: tuple[AnyArray, ...]
    boundary: Boundary
    discounted: bool = eqx.field(static=True)
    has_domain: bool = eqx.field(static=True)  # whether the model states a face on any side

    @property
    def varies(self) -> bool:
        """Whether the model reads the time."""
        return self.program.reads_first

    @property
    def correlated(self) -> bool:
        """Whether the noise is a matrix, so that the covariance need not be diagonal."""
        return self.program.output_shapes.noise.ndim == 2

    @property
    def sources(self) -> int:
        """The number of Wiener processes."""
        return self.program.output_shapes.noise.shape[-1]

    def at(self, t: Scalar, x: State) -> Coefficients:
        """The coefficients at one state. Beyond its edge, a root counts as 0."""
        return with_clamped_roots(self.program)(t, self.boundary.wrapped(x), self.params)

    def at_each(self, t: Scalar, x: Float[AnyArray, "points dim"]) -> Coefficients:
        """The coefficients at several states."""
        return jax.vmap(lambda x: self.at(t, x))(x)

    def drift_jacobian(self, t: Scalar, x: State, scale: AnyArray) -> Float[Array, "dim dim"]:
        """By a finite difference, since JAX can't differentiate every function that it can run."""
        steps = np.finfo(x.dtype).eps ** 0.5 * (scale + jnp.abs(x))
        drifts = self.at_each(t, x[None] + steps[None] * np.eye(len(x) + 1, len(x), dtype=x.dtype)).drift
        return (drifts[:-1] - drifts[-1:]).T / steps[None]

    def marginals(
        self, t: Scalar, x: Float[AnyArray, "points dim"]
    ) -> tuple[Float[Array, "points dim"], Float[Array, "points dim"]]:
        """The drift, and the diagonal of the covariance."""
        drift, noise, _ = self.at_each(t, x)
        return drift, jnp.sum(noise.reshape(*x.shape, -1) ** 2, -1)
