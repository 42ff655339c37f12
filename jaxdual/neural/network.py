"""The network, and the distribution that it predicts for each parameter: a normal cut to the prior range [−1, 1]."""

from itertools import pairwise

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr, ndtri
from jaxtyping import Float

from ..arrays import AnyArray, matmul
from ..perceptron import Activation, Perceptron

# A logistic unit can't reach 0 or 1, so the prior range maps to this far on either side of its middle.
LOGISTIC_HALF_RANGE = 0.4
_LOG_SCALES = (-12, 3)  # A posterior narrower than the first is lost to float32, and one wider than the second is flat.
_FARTHEST = 5  # scales beyond the prior range. Further out, the mass within it would underflow.


class ShortcutNetwork(Perceptron):
    """A perceptron, plus an optional linear `shortcut` from its input to its output."""

    shortcut: Float[AnyArray, "inputs outputs"] | None
    activation: Activation = eqx.field(static=True)

    @classmethod
    def random(
        cls, rng: np.random.Generator, sizes: list[int], activation: Activation, shortcut: np.ndarray | None = None
    ) -> ShortcutNetwork:
        """Uniform weights of variance 1/inputs. With a shortcut, the network starts as that alone."""
        draw = lambda inputs, *shape: (rng.uniform(-1, 1, shape) * np.sqrt(3 / inputs)).astype(np.float32)
        layers = [(draw(m, m, n).T, draw(m, n)) for m, n in pairwise(sizes)]
        if shortcut is not None:
            layers[-1] = 0 * layers[-1][0], 0 * layers[-1][1]
        weights, biases = zip(*layers, strict=True)
        return cls(weights, biases, shortcut=shortcut, activation=activation)

    def __call__(self, inputs: Float[Array, "series inputs"]) -> Float[Array, "series outputs"]:
        outputs = self.apply(inputs)
        return outputs if self.shortcut is None else outputs + matmul(inputs, self.shortcut)


class CutNormal(eqx.Module):
    """N(location, scale²) conditioned on [−1, 1]. Formulas mirror it to location ≥ 0, where no tail cancels."""

    location: Float[Array, "series parameters"]
    scale: Float[Array, "series parameters"]

    @classmethod
    def from_outputs(cls, outputs: Array, unit: Float[AnyArray, " parameters"]) -> CutNormal:
        """From the network's outputs, which are in units of the error of a linear fit."""
        location, log_scale = jnp.split(outputs, 2, -1)
        scale = jnp.exp(jnp.clip(log_scale + jnp.log(unit)[None], *_LOG_SCALES))
        return cls(jnp.clip(location * unit[None], -1 - _FARTHEST * scale, 1 + _FARTHEST * scale), scale)

    def _ends(self) -> tuple[Array, Array, Array, Array]:
        """The mirror's sign, the range's ends as standard scores, and the mass between them."""
        sign = jnp.where(self.location < 0, -1, 1).astype(self.scale.dtype)
        low, high = ((end - sign * self.location) / self.scale for end in (-1, 1))
        return sign, low, high, ndtr(high) - ndtr(low)

    def surprise(self, y: Array) -> Array:
        """The negative log density, less a constant."""
        return 0.5 * ((y - self.location) / self.scale) ** 2 + jnp.log(self.scale * self._ends()[3])

    def mean(self) -> Array:
        sign, low, high, mass = self._ends()
        pull = (jnp.exp(-(low**2) / 2) - jnp.exp(-(high**2) / 2)) / (mass * (2 * np.pi) ** 0.5)
        return self.location + sign * self.scale * pull

    def cdf(self, y: Array) -> Array:
        sign, low, _, mass = self._ends()
        share = (ndtr(sign * (y - self.location) / self.scale) - ndtr(low)) / mass
        return jnp.where(sign > 0, share, 1 - share)

    def quantile(self, share: Array) -> Array:
        sign, low, _, mass = self._ends()
        level = ndtr(low) + mass * jnp.where(sign > 0, share, 1 - share)
        return self.location + sign * self.scale * ndtri(jnp.clip(level, 0, 1))


def logistic_output(outputs: Array) -> Array:
    """The output layer of Xie et al., with the prior range as [−1, 1]."""
    return (jax.nn.sigmoid(outputs) - 0.5) / LOGISTIC_HALF_RANGE
