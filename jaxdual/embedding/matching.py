"""The two costs. Each is |Φ(θ) q − b|²: hidden weights θ give one column for each unit, and q mixes the columns."""

import functools
import math
from fractions import Fraction

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ..analysis.lattice import Lattice
from ..arrays import matmul, namespace
from ..perceptron import Activation, affine, function_of
from ..quantities.expectation import Expectation
from .targets import Samples

MAX_TAYLOR_TERMS = 20_000

_GAIN = 1.1  # of the starting weights: tanh then bends about once across the region
_WIDE_ACTIVATIONS = ("sigmoid", "softplus", "silu")  # These bend over twice the distance that tanh does.

Layers = list[Array]  # for each hidden layer, shape (units, inputs + 1); the bias is the last column


class Orthogonal(eqx.Module):
    """Σₗ (Pₗ − P_NN,ₗ)² over all polynomials that are orthonormal on the region, with u scaled to unit variance.

    A quadrature rule turns values at its nodes into such coefficients by an orthogonal matrix, which changes no sum
    of squares (Parseval). So the rows are the weighted nodes themselves, and the basis is never formed. Units are
    shifted to vanish at 0, which keeps the layers of a deep network centred.
    """

    inputs: Float[Array, "nodes inputs+1"]  # in [−1, 1], with a last column of ones
    roots: Float[Array, " nodes"]  # of the weights
    wanted: Float[Array, "nodes outputs"]  # b
    mean: Float[Array, " outputs"]
    spread: Float[Array, " outputs"]
    activation: Activation = eqx.field(static=True)

    @classmethod
    def of(cls, samples: Samples, center: Array, radius: Array, activation: Activation) -> Orthogonal:
        inputs = jnp.pad((samples.inputs - center[None]) / radius[None], ((0, 0), (0, 1)), constant_values=1)
        roots, mean = jnp.sqrt(samples.weights), matmul(samples.weights, samples.values)
        size = jnp.max(jnp.abs(samples.values), 0)
        size = jnp.where(size == 0, 1, size)
        wanted = roots[:, None] * (samples.values - mean[None]) / size[None]
        spread = jnp.maximum(jnp.linalg.norm(wanted, axis=0), 1e3 * jnp.finfo(mean.dtype).eps)
        return cls(inputs, roots, wanted / spread[None], mean, spread * size, activation)

    @property
    def fixed_columns(self) -> Array:
        """The column of the output bias."""
        return self.roots[:, None]

    def unit(self, weights: Array) -> Array:
        """The column of one unit of a single hidden layer."""
        return self.roots * self._shifted(matmul(self.inputs, weights))

    def features(self, layers: Layers, inputs: Array) -> Array:
        """The last hidden layer of a network of any depth."""
        z = self._shifted(matmul(inputs, layers[0].T))
        for layer in layers[1:]:
            z = self._shifted(affine(z, layer[:, :-1], layer[:, -1]))
        return z

    def columns(self, layers: Layers) -> Array:
        return self.roots[:, None] * self.features(layers, self.inputs)

    def first_layers(self, draws: Layers) -> Layers:
        """Starting weights from draws in [−1, 1), scaled so that each unit bends within the region."""
        gain = 2 * _GAIN if self.activation in _WIDE_ACTIVATIONS else _GAIN
        return [gain * draws[0], *(gain * 2 / math.sqrt(draw.shape[1]) * draw for draw in draws[1:])]

    def network_weights(self, layers: Layers, mix: Array) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
        """Weights and biases for the plain activation and the caller's units."""
        last = self.spread[:, None] * mix.T
        layers = [*layers, last.at[:, -1].add(self.mean)]
        shift = function_of(self.activation)(jnp.zeros((), mix.dtype))
        biases = [layer[:, -1] - shift * jnp.sum(layer[:, :-1], 1) for layer in layers[1:]]
        return tuple(layer[:, :-1] for layer in layers), (layers[0][:, -1], *biases)

    def _shifted(self, z: Array) -> Array:
        function = function_of(self.activation)
        return function(z) - function(jnp.zeros((), z.dtype))


class Taylor(eqx.Module):
    """Equations (18) and (19) of Sugishita and Ohkubo, summed over the centres if there are several.

    With σ_N the sigmoid's Taylor polynomial about 0, the sum over k in (19) is rˡ/l! · σ_N^(|l|)(s) for each unit.
    """

    offsets: Float[Array, "centres dim"]  # of each centre from the first
    wanted: Float[Array, "terms outputs"]
    order: int = eqx.field(static=True)

    @classmethod
    def of(cls, expansions: list[Expectation], order: int) -> Taylor:
        dim = expansions[0].dim
        if (terms := math.comb(order + dim, dim)) > MAX_TAYLOR_TERMS:
            raise ValueError(f"`order` {order} gives {terms} Taylor terms, over the limit of {MAX_TAYLOR_TERMS}.")
        coefficients = [u.monomial_coefficients() for u in expansions]
        centers = [u.region.center for u in expansions]
        xp = namespace(coefficients, centers)
        blocks = []
        for u, block in zip(expansions, coefficients, strict=True):
            row_of = {index: row for row, index in enumerate(map(tuple, u.indices.tolist()))}
            rows = np.array(
                [row_of.get(index, -1) for index in map(tuple, Lattice(dim, order, "total").indices.tolist())]
            )
            blocks.append(xp.where(rows[:, None] < 0, 0, xp.asarray(block).reshape(len(block), -1)[rows]))
        return cls(xp.stack(centers) - xp.asarray(centers[0]), xp.concatenate(blocks), order)

    @property
    def fixed_columns(self) -> Array:
        return self.wanted[:, :0]

    def unit(self, weights: Array) -> Array:
        indices = Lattice(self.offsets.shape[1], self.order, "total").indices.astype(int)
        biases = weights[-1] + matmul(self.offsets, weights[:-1])
        powers = _scaled_powers(jnp.concatenate([weights[:-1], biases]), self.order)
        slopes = matmul(powers[indices.shape[1] :], _sigmoid_hankel(self.order).astype(weights.dtype))
        monomials = jnp.asarray(math.prod(powers[axis][column] for axis, column in enumerate(indices.T)))
        return (slopes[:, indices.sum(1)] * monomials[None]).ravel()

    def columns(self, layers: Layers) -> Array:
        return jax.vmap(self.unit, out_axes=1)(layers[0])

    def first_layers(self, draws: Layers) -> Layers:
        return draws

    def network_weights(self, layers: Layers, mix: Array) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
        return (layers[0][:, :-1], mix.T), (layers[0][:, -1], jnp.zeros_like(mix[0]))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _scaled_powers(x: Array, order: int) -> Array:
    """xᵏ/k! for k = 0 to `order`, along a new last axis. Its derivative is itself, shifted by one place."""
    k = np.arange(order + 1)
    return jax.lax.pow(x[:, None], k[None]) * np.array([[1 / math.factorial(n) for n in k]], x.dtype)


@_scaled_powers.defjvp
def _scaled_powers_jvp(order: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    powers = _scaled_powers(primals[0], order)
    return powers, jnp.pad(powers[:, :-1], ((0, 0), (1, 0))) * tangents[0][:, None]


@functools.cache
def _sigmoid_hankel(order: int) -> Float[np.ndarray, "order+1 order+1"]:
    """σ^(j + k)(0) at (j, k), and 0 beyond `order`. The series comes from σ′ = σ − σ²."""
    series = [Fraction(1, 2)]
    for k in range(order):
        series.append((series[k] - sum(a * b for a, b in zip(series, series[::-1], strict=True))) / (k + 1))
    derivatives = np.array([float(c * math.factorial(k)) for k, c in enumerate(series)] + [0.0] * order)
    return derivatives[np.add.outer(np.arange(order + 1), np.arange(order + 1))]
