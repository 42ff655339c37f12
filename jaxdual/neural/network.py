"""The network, and the distribution that it predicts for each parameter: a normal cut to the prior range [−1, 1]."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr, ndtri

TRANSFERS: dict[str, Callable[[Array], Array]] = {
    "logistic": jax.nn.sigmoid,
    "linear": lambda x: x,
    "tanh": jnp.tanh,
    "sine": jnp.sin,
    "gaussian": lambda x: jnp.exp(-x * x),
    "silu": jax.nn.silu,
}


def product(left: Any, right: Any) -> Array:
    """A matrix product at full precision. Whitened features cancel, and an NVIDIA card would round them to 10 bits."""
    return jnp.matmul(left, right, precision="highest")


class Perceptron(eqx.Module):
    """A multilayer perceptron with a linear output, plus an optional linear `shortcut` from input to output."""

    layers: tuple[tuple[Array, Array], ...]
    shortcut: Array | None
    transfer: str = eqx.field(static=True)

    @classmethod
    def random(cls, rng: Any, sizes: list[int], transfer: str, shortcut: Any = None) -> "Perceptron":
        """Uniform weights of variance 1/inputs. With a shortcut, the network starts as that alone."""
        draw = lambda inputs, *shape: (rng.uniform(-1, 1, shape) * np.sqrt(3 / inputs)).astype(np.float32)
        layers = [(draw(m, m, n), draw(m, n)) for m, n in pairwise(sizes)]
        if shortcut is not None:
            layers[-1] = 0 * layers[-1][0], 0 * layers[-1][1]
        return cls(tuple(layers), shortcut, transfer)

    def __call__(self, inputs: Array) -> Array:
        x = inputs
        for weight, bias in self.layers[:-1]:
            x = TRANSFERS[self.transfer](product(x, weight) + bias)
        x = product(x, self.layers[-1][0]) + self.layers[-1][1]
        return x if self.shortcut is None else x + product(inputs, self.shortcut)


class CutNormal(eqx.Module):
    """N(location, scale²) conditioned on [−1, 1]. Formulas mirror it to location ≥ 0, where no tail cancels."""

    location: Array
    scale: Array

    @classmethod
    def from_outputs(cls, outputs: Array, unit: Any) -> "CutNormal":
        """From the network's outputs, which are in units of the error of a linear fit."""
        location, log_scale = jnp.split(outputs, 2, -1)
        scale = jnp.exp(jnp.clip(log_scale + jnp.log(unit), -12, 3))
        return cls(jnp.clip(location * unit, -1 - 5 * scale, 1 + 5 * scale), scale)

    def _ends(self) -> tuple[Array, Array, Array, Array]:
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
    """The output layer of Xie et al. The prior range maps to [0.1, 0.9], which a logistic unit can reach."""
    return (jax.nn.sigmoid(outputs) - 0.5) / 0.4
