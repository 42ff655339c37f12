"""The network, and the result of fitting one."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ..arguments import as_points, as_real
from ..errors import is_traced

Activation = str | Callable[[Array], Array]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "softplus": jax.nn.softplus,
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "sin": jnp.sin,
}


def as_activation(activation: Any) -> Activation:
    """The activation's name if it has one, so that the network can be saved, and otherwise the function."""
    for name, function in ACTIVATIONS.items():
        if activation is function or (isinstance(activation, str) and activation == name):
            return name
    if not callable(activation):
        raise ValueError(f"`activation` must be a function or one of {list(ACTIVATIONS)}, got {activation!r:.80}.")
    if getattr(jax.eval_shape(activation, jax.ShapeDtypeStruct((2, 3), "float32")), "shape", None) != (2, 3):
        raise ValueError("`activation` must act on each element of an array.")
    return activation


def function_of(activation: Activation) -> Callable[[Array], Array]:
    return ACTIVATIONS[activation] if isinstance(activation, str) else activation


def dot(a: Array, b: Array) -> Array:
    """A matrix product at full precision: output weights cancel, which a GPU's default rounding would spoil."""
    return jnp.matmul(a, b, precision="highest")


class Network(eqx.Module):
    """A multilayer perceptron. With one hidden layer it is equation (15) of Sugishita and Ohkubo, plus an output bias.

    Its input is z = (x − center) / radius. Each layer maps z to `weight @ z + bias`, and every layer but the last
    then applies the activation. It computes in the precision of its weights, and extrapolates unchecked.

    Attributes:
        weights, biases: one for each layer, of shapes `(outputs, inputs)` and `(outputs,)`.
        center, radius: the middle and the half-widths of the box that holds the fitted inputs. They get no gradient.
        names, parameters: a parametric network's further inputs, which follow x, and their default values.
        shape: the shape of the output at one point.

    Example:
        >>> u = jd.expectation(jd.models.ornstein_uhlenbeck(), lambda x: x[0] ** 2, 1.0)
        >>> network = jd.embed(u, hidden=4, key=jax.random.key(0)).network
        >>> network
        Network(1 → 4 → 1, sigmoid, 13 weights)
        >>> network.astype("float32")([0.0, 0.5, 1.0]).shape
        (3,)
    """

    weights: tuple[Array, ...]
    biases: tuple[Array, ...]
    center: Array
    radius: Array
    parameters: Array
    names: tuple[str, ...] = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)
    activation: Activation = eqx.field(static=True)

    @property
    def dim(self) -> int:
        """The number of state variables."""
        return self.center.shape[-1] - len(self.names)

    @property
    def hidden(self) -> tuple[int, ...]:
        """The widths of the hidden layers."""
        return tuple(bias.shape[-1] for bias in self.biases[:-1])

    @property
    def params(self) -> dict[str, Array]:
        """The default parameter values by name: the middle of each range, or what `finetune` learned."""
        return {name: self.parameters[..., i] for i, name in enumerate(self.names)}

    def __call__(self, x: Any, /, **params: Any) -> Array:
        """Values of shape `(..., *shape)` at points `(..., dim)`. Named parameters broadcast against `(...)`."""
        if unknown := sorted(set(params) - set(self.names)):
            raise ValueError(f"The network has no parameter {unknown[0]!r}; its parameters are {list(self.names)}.")
        if self.center.ndim > 1:
            raise ValueError("This is a batch of networks: call it under `jax.vmap`.")
        return _call(self, as_points(x, self.dim), {name: as_real(value, name) for name, value in params.items()})

    def apply(self, inputs: Array) -> Array:
        """Flat outputs from points that already have the parameters appended."""
        return dot(self.features(inputs), self.weights[-1].T) + self.biases[-1]

    def features(self, inputs: Array) -> Array:
        """The last hidden layer, at the same kind of points."""
        center, radius = jax.lax.stop_gradient((self.center, self.radius))
        z = ((inputs - center) / radius).astype(center.dtype)
        for weight, bias in zip(self.weights[:-1], self.biases[:-1], strict=True):
            z = function_of(self.activation)(dot(z, weight.T) + bias)
        return z

    def astype(self, dtype: Any) -> "Network":
        """The same network in another precision."""
        return jax.tree.map(lambda leaf: leaf.astype(dtype), self)

    def __repr__(self) -> str:
        if not all(map(eqx.is_array, (self.center, *self.weights, *self.biases))):
            return "Network(...)"
        widths = [self.center.shape[-1], *(bias.shape[-1] for bias in self.biases)]
        count = sum((inputs + 1) * outputs for inputs, outputs in zip(widths, widths[1:], strict=False))
        activation = getattr(self.activation, "__name__", self.activation)
        names = f", parameters {', '.join(self.names)}" if self.names else ""
        return f"Network({' → '.join(map(str, widths))}, {activation}, {count} weights{names})"


@jax.jit
def _call(network: Network, x: Array, given: dict[str, Array]) -> Array:
    values = [given.get(name, default) for name, default in network.params.items()]
    batch = jnp.broadcast_shapes(x.shape[:-1], *(value.shape for value in values))
    columns = [jnp.broadcast_to(value, batch)[..., None] for value in values]
    inputs = jnp.concatenate([jnp.broadcast_to(x, (*batch, network.dim)), *columns], -1)
    return network.apply(inputs).reshape((*batch, *network.shape))


class Fit(eqx.Module):
    """A network and how well it fits.

    Attributes:
        error: the RMS of `network − u` over the region and the outputs, measured at points that the fit did not see.
            After `finetune` it is the RMS residual on the observations.
        relative_error: the largest, over the outputs, of the RMS error divided by that output's range.
        cost: what the optimiser minimised, without the penalty on the weights.
        steps: the optimiser's steps for the start that was kept.
        ok: false if the optimiser failed (the network is then NaN) or a requested error or cost was missed.
    """

    network: Network
    error: Array
    relative_error: Array
    cost: Array
    steps: Array
    ok: Array

    def __repr__(self) -> str:
        if is_traced(self) or getattr(self.error, "shape", None) != ():
            return f"Fit({self.network!r}, traced or batched)"
        return (
            f"Fit of {self.network!r}{'' if self.ok else ': NOT OK'}\n"
            f"  RMS error {float(self.error):.2e} ({float(self.relative_error):.1e} of the range)\n"
            f"  cost {float(self.cost):.2e} after {int(self.steps)} steps"
        )


def error_measures(misfit: Array, values: Array, weights: Any) -> tuple[Array, Array]:
    """`Fit.error` and `Fit.relative_error` from shapes `(points, outputs)` and weights that sum to 1."""
    span = jnp.ptp(values, axis=0)
    size = jnp.max(jnp.abs(values), axis=0)
    span = jnp.where(span > 1e3 * jnp.finfo(values.dtype).eps * size, span, jnp.where(size > 0, size, 1))
    relative = jnp.sqrt(jnp.sum(weights[:, None] * (misfit / span) ** 2, 0))
    largest = jnp.max(span)  # squares are taken of pure numbers, so that no choice of units overflows
    return largest * jnp.sqrt(jnp.mean((relative * span / largest) ** 2)), jnp.max(relative)
