"""The network, and the result of fitting one."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike, DTypeLike

from ..arguments import as_points, as_real
from ..arrays import beside, is_single
from ..perceptron import Activation, Perceptron
from ..tracing import compiling


class Network(Perceptron):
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

    center: Float[Array, " inputs"]
    radius: Float[Array, " inputs"]
    parameters: Float[Array, " names"]
    names: tuple[str, ...] = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)
    activation: Activation = eqx.field(static=True)

    @property
    def dim(self) -> int:
        """The number of state variables."""
        return self.center.shape[-1] - len(self.names)

    @property
    def params(self) -> dict[str, Array]:
        """The default parameter values by name: the middle of each range, or what `finetune` learned."""
        return {name: self.parameters[..., i] for i, name in enumerate(self.names)}

    def __call__(self, x: ArrayLike, /, **params: ArrayLike) -> Float[Array, "..."]:
        """Values of shape `(..., *shape)` at points `(..., dim)`. Named parameters broadcast against `(...)`."""
        if unknown := sorted(set(params) - set(self.names)):
            raise ValueError(f"The network has no parameter {unknown[0]!r}; its parameters are {list(self.names)}.")
        if self.center.ndim > 1:
            raise ValueError("This is a batch of networks: call it under `jax.vmap`.")
        return _call(self, as_points(x, self.dim), {name: as_real(value, name) for name, value in params.items()})

    def features(self, inputs: Float[Array, "*batch inputs"]) -> Float[Array, "*batch units"]:
        """The last hidden layer, at points that already have the parameters appended."""
        center, radius = jax.lax.stop_gradient((self.center, self.radius))
        # The difference is taken in the finer of the two precisions.
        finer = np.promote_types(inputs.dtype, center.dtype)
        scaled = (inputs.astype(finer) - beside(inputs, center.astype(finer))) / beside(inputs, radius.astype(finer))
        return super().features(scaled.astype(center.dtype))

    def astype(self, dtype: DTypeLike) -> Network:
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


@compiling.jit
def _call(network: Network, x: Array, given: dict[str, Array]) -> Array:
    values = [given.get(name, default) for name, default in network.params.items()]
    batch = jnp.broadcast_shapes(x.shape[:-1], *(value.shape for value in values))
    columns = [jnp.broadcast_to(value, batch)[..., None].astype(x.dtype) for value in values]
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
    error: Float[Array, ""]
    relative_error: Float[Array, ""]
    cost: Float[Array, ""]
    steps: Int[Array, ""]
    ok: Bool[Array, ""]

    def __repr__(self) -> str:
        if not is_single(self.ok):
            return f"Fit({self.network!r}, traced or batched)"
        return (
            f"Fit of {self.network!r}{'' if self.ok else ': NOT OK'}\n"
            f"  RMS error {float(self.error):.2e} ({float(self.relative_error):.1e} of the range)\n"
            f"  cost {float(self.cost):.2e} after {int(self.steps)} steps"
        )


def error_measures(
    misfit: Float[Array, "points outputs"], values: Float[Array, "points outputs"], weights: Float[Array, " points"]
) -> tuple[Array, Array]:
    """`Fit.error` and `Fit.relative_error` with weights that sum to 1."""
    span = jnp.ptp(values, axis=0)
    size = jnp.max(jnp.abs(values), axis=0)
    span = jnp.where(span > 1e3 * jnp.finfo(values.dtype).eps * size, span, jnp.where(size > 0, size, 1))
    relative = jnp.sqrt(jnp.sum(weights[:, None] * (misfit / span[None]) ** 2, 0))
    largest = jnp.max(span)  # squares are taken of pure numbers, so that no choice of units overflows
    return largest * jnp.sqrt(jnp.mean((relative * span / largest) ** 2)), jnp.max(relative)
