"""The multilayer perceptron, behind both embedded expectations and neural estimators."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .arguments import check_choice
from .arrays import AnyArray, beside, matmul

Elementwise = Callable[[Array], Array]
Activation = str | Elementwise

ACTIVATIONS: dict[str, Elementwise] = {
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "softplus": jax.nn.softplus,
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "sin": jnp.sin,
    "gaussian": lambda x: jnp.exp(-x * x),
    "linear": lambda x: x,
}
SYNONYMS = {"logistic": "sigmoid", "sine": "sin"}  # the names in Xie et al.


def as_activation(activation: object, name: str) -> Activation:
    """The activation's name if it has one, so that a network can be saved, and otherwise the function."""
    if isinstance(activation, str):
        check_choice(activation, name, [*ACTIVATIONS, *SYNONYMS])
        return SYNONYMS.get(activation, activation)
    if not callable(activation):
        raise ValueError(f"`{name}` must be a function or one of {list(ACTIVATIONS)}, got {activation!r:.80}.")
    for known, function in ACTIVATIONS.items():
        if activation is function:
            return known
    if getattr(jax.eval_shape(activation, jax.ShapeDtypeStruct((2, 3), "float32")), "shape", None) != (2, 3):
        raise ValueError(f"`{name}` must act on each element of an array.")
    return activation


def function_of(activation: Activation) -> Elementwise:
    return ACTIVATIONS[activation] if isinstance(activation, str) else activation


def affine(
    z: Float[Array, "*batch inputs"], weight: Float[AnyArray, "outputs inputs"], bias: Float[AnyArray, " outputs"]
) -> Float[Array, "*batch outputs"]:
    """`weight @ z + bias` for each z."""
    return matmul(z, weight.T) + beside(z, bias)


class Perceptron(eqx.Module):
    """Each layer maps z to `weight @ z + bias`, and every layer but the last then applies the activation."""

    weights: tuple[Float[AnyArray, "outputs inputs"], ...]
    biases: tuple[Float[AnyArray, " outputs"], ...]
    activation: eqx.AbstractVar[Activation]  # A subclass puts it among its own fields.

    @property
    def hidden(self) -> tuple[int, ...]:
        """The widths of the hidden layers."""
        return tuple(bias.shape[-1] for bias in self.biases[:-1])

    def features(self, inputs: Float[Array, "*batch inputs"]) -> Float[Array, "*batch units"]:
        """The last hidden layer."""
        z = inputs
        for weight, bias in zip(self.weights[:-1], self.biases[:-1], strict=True):
            z = function_of(self.activation)(affine(z, weight, bias))
        return z

    def apply(self, inputs: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        """The output layer, which is linear."""
        return affine(self.features(inputs), self.weights[-1], self.biases[-1])
