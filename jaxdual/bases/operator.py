"""The generator L† as a linear map on the coefficients of a basis."""

import abc

import equinox as eqx
import jax
from jax import Array
from jaxtyping import Float

from ..propagators.stepping import Vectors


class Operator(eqx.Module):
    """The matrix G of the dual equation dP/dt = G P. It acts on each vector along the last axis."""

    @abc.abstractmethod
    def apply(self, v: Vectors) -> Vectors:
        """G v, without forming G."""

    @abc.abstractmethod
    def dense(self) -> Float[Array, "states states"]:
        """The whole matrix."""

    def apply_transposed(self, w: Vectors) -> Vectors:
        """Gᵀ w. If w holds the means of the basis functions under some law, this is how fast they change."""
        return jax.linear_transpose(lambda v: self.apply(v), w)(w)[0]
