"""The routes from an SDE to a network that Sugishita and Ohkubo compare, and what their experiments share."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdual as jd
from jaxdual.training import train

PAPER, BACKPROPAGATION, SAMPLED, DEFAULT = "paper's method", "backpropagation", "sampled + backpropagation", "default"
ADADELTA = optax.adadelta(1.0)  # PyTorch's defaults; the paper gives no settings


def timed(function, *args, **options):
    """`(result, seconds)`, compilation included."""
    start = time.perf_counter()
    result = jax.block_until_ready(function(*args, **options))
    return result, time.perf_counter() - start


def paper(sde, f, t, hidden, order, key, center=0.0, cost=None):
    """Monomials up to `order` on each axis, and the cost (18)-(19) from U[-1, 1) starts."""
    u = jd.expectation(sde, f, t, center=center, basis="monomial", order=order, rtol=None)
    return jd.embed(u, hidden, key=key, method="taylor", order=order, cost=cost)


def default(sde, f, t, hidden, radius, key, center=0.0):
    return jd.embed(jd.expectation(sde, f, t, center=center, radius=radius), hidden, key=key)


def untrained(key, dim, hidden, activation="sigmoid", radius=1.0):
    """A scalar network with weights and biases in ±1/√inputs, which is how PyTorch starts a linear layer."""
    widths = [dim, *hidden, 1]
    layers = [
        jax.random.uniform(jax.random.fold_in(key, i), (outputs, inputs + 1), minval=-1) / np.sqrt(inputs)
        for i, (inputs, outputs) in enumerate(zip(widths, widths[1:], strict=False))
    ]
    weights, biases = tuple(layer[:, :-1] for layer in layers), tuple(layer[:, -1] for layer in layers)
    return jd.Network(weights, biases, jnp.zeros(dim), jnp.full(dim, float(radius)), jnp.zeros(0), (), (), activation)


def squared_error(network, batch):
    return jnp.mean((network(batch[0]) - batch[1]) ** 2)


def backpropagation(xs, ys, hidden, updates, key):
    """The paper's baseline: the same network, trained on pairs by AdaDelta, here in batches of 100.

    AdaDelta never settles, so the epoch that fits the first 5,000 pairs best is kept.
    """
    start, shuffle = jax.random.split(key)
    network = untrained(start, xs.shape[1], [hidden])
    options = dict(epochs=max(1, updates * 100 // len(xs)), batch_size=100, validation=(xs[:5000], ys[:5000]))
    return train(network, squared_error, ADADELTA, (xs, ys), key=shuffle, **options).model


def polar_grid(radius):
    """The paper's 100 x 100 grid on [0, radius] x [0, 2π)."""
    angles = np.linspace(0, 2 * np.pi, 100, endpoint=False)
    return np.linspace(0, radius, 100)[:, None, None] * np.stack([np.cos(angles), np.sin(angles)], -1)


def disc(key, count, radius):
    """Uniform random points of a disc."""
    share, turn = jax.random.uniform(key, (2, count, 1))
    return radius * jnp.sqrt(share) * jnp.hstack([jnp.cos(2 * np.pi * turn), jnp.sin(2 * np.pi * turn)])


def mse(network, points, truth):
    return float(np.mean((np.asarray(network(points)) - truth) ** 2))
