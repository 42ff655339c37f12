"""How firmly `finetune` holds a network, and the coordinates in which it trains.

An embedded network has large output weights that cancel, so plain gradient steps either ruin it or barely move it.
"""

import itertools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from .. import linalg, loops
from ..arrays import AnyArray, Scalar, matmul
from .network import Network
from .projection import qr
from .quadrature import ball_rule, kronecker

# The priors that are compared, firmest first. A hold counts observations; a stiffness is relative to the spread.
_HOLDS = 10.0 ** np.arange(5, -7.1, -0.5)
_STIFFNESSES = (1.0, 1e-2, 1e-4)
_PARAMETER_HOLDS = (1.0, 1e-3, 1e-6)  # a prior as wide as the range, then wider ones for data with little noise
_LONGEST_STEP = 20.0  # of the weights for a unit step in z, in `_step_sizes`: further on, linearising means nothing
_MAX_DESIGN = 5 * 10**6  # entries; beyond it a subset of the observations chooses the prior


def trained(network: Network) -> tuple[AnyArray, ...]:
    """The arrays that `finetune` changes, parameters last."""
    return (*network.weights, *network.biases, network.parameters)


class Chart:
    """Coordinates z about a network, in which the linearised loss is near ½|z − z*|², |z*| ≈ 1. Build it under `jit`.

    The change of the weights gets a Gaussian prior with precision hold · (G + stiffness), where G is the Gram matrix
    of ∂network/∂weights on the region. Hold and stiffness are chosen by the marginal likelihood of the observations.

    Attributes:
        noise: for each output, the RMS residual before tuning, which is the unit of the loss.
        to_penalty: the penalty is |to_penalty @ z|².
        gain: how far the summed loss falls from 0 to z*.
    """

    def __init__(self, network: Network, x0s: Array, ys: Array, hold: Scalar | None) -> None:
        self.start, unravel = ravel_pytree(trained(network))
        self.rebuild = lambda flat: eqx.tree_at(trained, network, unravel(flat))

        # The network and its derivatives in the weights, on a rule over its region and its parameters' ranges.
        extra, outputs = len(network.names), ys.shape[1]
        size = self.start.size - extra
        ball, weights = ball_rule(network.dim, max(64, 4 * size // outputs))
        unit = np.hstack([ball, 2 * kronecker(len(ball), extra) - 1]).astype(ys.dtype)
        self.nodes = network.center[None] + network.radius[None] * unit
        self.roots = np.sqrt(weights).astype(ys.dtype)[:, None]
        self.values = network.apply(self.nodes)
        self.slopes = self._slopes(lambda net, node: net.apply(node), self.nodes)

        # The sizes of the noise and of the outputs. They are taken on a scale of 1, so that no square overflows.
        residual = ys - network(x0s).reshape(ys.shape)
        magnitude = jnp.maximum(jnp.max(jnp.abs(self.values), 0), jnp.max(jnp.abs(ys), 0))
        magnitude, floor = jnp.where(magnitude == 0, 1, magnitude), 100 * jnp.finfo(ys.dtype).eps
        rms = lambda array: magnitude * jnp.maximum(jnp.sqrt(jnp.mean((array / magnitude[None]) ** 2, 0)), floor)
        self.noise = rms(residual)
        spread = jnp.maximum(rms(self.values - jnp.mean(self.values, 0, keepdims=True)), self.noise)

        # The prior is diagonal in the singular vectors of the derivatives on the region.
        scale = _step_sizes(network, spread)
        on_region = (self.roots[..., None] * self.slopes * scale[None, None] / self.noise[None, :, None]).reshape(
            -1, scale.size
        )
        _, singular, modes = linalg.svd(on_region[:, :size])
        basis = scale[:, None] * jax.scipy.linalg.block_diag(modes.T, jnp.eye(extra, dtype=ys.dtype))
        stride = -(-ys.size * scale.size // _MAX_DESIGN)
        design = self._slopes(lambda net, x: net(x).ravel(), x0s[::stride]) / self.noise[None, :, None]
        design, wanted = matmul(design.reshape(-1, scale.size), basis), (residual[::stride] / self.noise[None]).ravel()
        signal = jnp.exp(jnp.mean(jnp.log(spread / self.noise)))  # The stiffness is relative to this.
        deviation, factor, mean = _posterior(design, wanted, singular, signal, hold, ys.size / wanted.size)

        # z whitens the posterior, except in directions where a unit step would move the weights too far.
        self.gain = jnp.maximum(jnp.sum(matmul(mean, factor) ** 2), floor)
        factor = linalg.cholesky(matmul(factor, factor.T) + self.gain * jnp.diag((deviation / _LONGEST_STEP) ** 2))
        inverse = linalg.solve_triangular(factor, jnp.eye(scale.size, dtype=ys.dtype), lower=True)
        self.to_penalty = jnp.sqrt(self.gain) * inverse.T
        self.to_weights = matmul(basis * deviation[None], self.to_penalty)

    def network_at(self, z: Array) -> Network:
        """Step the weights, then solve for the output layer that best restores the step's first-order effect."""
        change = matmul(self.to_weights, z)
        network = self.rebuild(self.start + change)
        drift = self.roots * (self.values + matmul(self.slopes, change) - network.apply(self.nodes))
        columns = self.roots * jnp.pad(network.features(self.nodes), ((0, 0), (0, 1)), constant_values=1)
        ridge = max(1e-6, 1e3 * float(jnp.finfo(z.dtype).eps)) * jnp.eye(columns.shape[1], dtype=z.dtype)
        basis, triangle = qr(jnp.concatenate([columns, ridge]))
        mend = linalg.solve_triangular(triangle, matmul(basis[: len(drift)].T, drift))
        last = network.weights[-1] + mend[:-1].T, network.biases[-1] + mend[-1]
        return eqx.tree_at(lambda net: (net.weights[-1], net.biases[-1]), network, last)

    def _slopes(self, evaluate: Callable[[Network, Array], Array], points: Array) -> Array:
        at_point = lambda flat, point: evaluate(self.rebuild(flat), point)
        return jax.vmap(jax.jacrev(at_point), (None, 0))(self.start, points)


def _step_sizes(network: Network, spread: Array) -> Array:
    """With output weights of size q, steps of 1/√q in hidden weights and √q in q keep second-order terms below 1."""
    root = jnp.sqrt(jnp.maximum(jnp.max(jnp.abs(network.weights[-1]) / spread[:, None]), 1))
    sizes = [jnp.full_like(leaf, 1 / root) for leaf in trained(network)]
    sizes[len(network.weights) - 1] = root * spread[:, None] * jnp.ones_like(network.weights[-1])
    sizes[-2:] = root * spread, network.radius[network.dim :]
    return ravel_pytree(sizes)[0]


def _posterior(
    design: Array, wanted: Array, singular: Array, signal: Array, hold: Scalar | None, repeats: float
) -> tuple[Array, Array, Array]:
    """The likeliest prior's standard deviations and, in their units, the posterior's Cholesky factor and mean."""
    gram, pull, extra = matmul(design.T, design), matmul(wanted, design), design.shape[1] - singular.size

    def given(choice: Array, repeats: float = 1) -> tuple[Array, Array, Array]:
        firmness = choice[0] if hold is None else hold
        of_weights = firmness * (singular**2 + choice[1] * signal**2)
        deviation = jax.lax.rsqrt(jnp.concatenate([of_weights, jnp.full(extra, choice[2] * jnp.minimum(firmness, 1))]))
        factor = linalg.cholesky(repeats * deviation[:, None] * gram * deviation[None] + jnp.eye(len(gram)))
        return deviation, factor, linalg.cho_solve(factor, repeats * deviation * pull)

    def surprise(choice: Array) -> Array:
        """Minus the log marginal likelihood, with the noise variance profiled out."""
        deviation, factor, mean = given(choice)
        squares = jnp.sum((matmul(design, deviation * mean) - wanted) ** 2) + jnp.sum(mean**2)
        return wanted.size / 2 * jnp.log(squares + jnp.finfo(mean.dtype).eps) + jnp.sum(jnp.log(jnp.diag(factor)))

    grid = _HOLDS if hold is None else [1.0], _STIFFNESSES, _PARAMETER_HOLDS if extra else [1.0]
    choices = jnp.array(list(itertools.product(*grid)), design.dtype)
    surprises = loops.map(surprise, choices)
    # The firmest of the nearly best, by a wider margin where a handful of points can't tell noise from signal.
    nearly_best = surprises <= jnp.nanmin(surprises) + 0.5 + 20 / wanted.size
    return given(choices[jnp.argmax(nearly_best)], repeats)
