"""A model in the form that a solve reads: its Itô coefficients as one traced program."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ..arrays import AnyArray, Scalar, row_sums
from ..pytrees import Struct
from ..tracing.program import Program
from ..tracing.roots import with_clamped_roots
from .boundary import Boundary, Domain
from .jumps import Jumps

State = Float[Array, " dim"]
Noise = Float[Array, " dim"] | Float[Array, "dim sources"]  # the diagonal of B, or all of it


class Coefficients(NamedTuple):
    """The model at one time and state. At several states, each array has a first axis over them."""

    drift: Float[Array, "*points dim"]  # of the Itô form
    noise: Noise
    discount: Float[Array, " *points"]


def covariance_of(noise: Noise) -> Float[Array, "dim dim"]:
    """B Bᵀ."""
    return jnp.diag(noise**2) if noise.ndim == 1 else row_sums(noise[:, None] * noise[None])


class Dynamics(Struct):
    """All that the generator L† depends on.

    The coefficients are traced together, so that what they have in common is computed, and read, once.

    Where a model has jumps, `at` gives the diffusion that matches their mean and covariance. So whatever surveys a
    model sees them, and a basis that follows them exactly adds them to the `continuous` part.
    """

    program: Program  # from (t, x, params) to the continuous `Coefficients`, and the `Leaps` if there are any
    jumps: Jumps | None
    params: tuple[AnyArray, ...]
    boundary: Boundary
    discounted: bool = eqx.field(static=True)
    has_domain: bool = eqx.field(static=True)  # whether the model states a face on any side
    limits_of_counts: Domain | None = eqx.field(static=True)  # the domain, if the state is counts

    @property
    def varies(self) -> bool:
        """Whether the model reads the time."""
        return self.program.reads_first

    @property
    def correlated(self) -> bool:
        """Whether the noise is a matrix, so that the covariance need not be diagonal."""
        return self._noise.ndim == 2

    @property
    def sources(self) -> int:
        """The number of Wiener processes."""
        return self._noise.shape[-1]

    @property
    def _noise(self) -> jax.ShapeDtypeStruct:
        drift, noise, rate = self.program.output_shapes[0]
        return noise if self.jumps is None else jax.eval_shape(self.at, rate, drift).noise

    @property
    def has_counts(self) -> bool:
        return self.limits_of_counts is not None

    @property
    def continuous(self) -> Dynamics:
        """What happens between the jumps."""
        return dataclasses.replace(self, jumps=None)

    def at(self, t: Scalar, x: State) -> Coefficients:
        """The coefficients at one state. Beyond its edge, a root counts as 0."""
        found, _ = with_clamped_roots(self.program)(t, self.boundary.wrapped(x), self.params)
        if self.jumps is None:
            return found
        return Coefficients(*self.jumps.as_diffusion(t, x, self.params, found.drift, found.noise), found.discount)

    def rates_of_counts(self, t: Scalar, x: State) -> Float[Array, " jumps"]:
        """The rates that paths meet, where the state is counts."""
        assert self.jumps is not None
        rates = self.jumps.rates(t, x, self.params)
        return self.jumps.admitted(rates, x, np.array(self.limits_of_counts), self.boundary.absorbing)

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
