"""Expectations that are known in closed form. They are written in JAX, so that their derivatives are known too."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax.scipy.stats import norm


class Observable(NamedTuple):
    """`f(x, k)`, and its `mean(m, s, k)` if X, or for a lognormal law log X, has the mean m and the deviation s."""

    f: Callable
    mean: Callable


def _normal_call(m, s, k):
    return s * norm.pdf((m - k) / s) + (m - k) * norm.cdf((m - k) / s)


def _lognormal_call(m, s, k):
    d = (m - jnp.log(k)) / s
    return jnp.exp(m + s**2 / 2) * norm.cdf(d + s) - k * norm.cdf(d)


OF_NORMAL = {
    "square": Observable(lambda x, k: (x - k) ** 2, lambda m, s, k: (m - k) ** 2 + s**2),
    "cosine": Observable(lambda x, k: jnp.cos(x - k), lambda m, s, k: jnp.cos(m - k) * jnp.exp(-(s**2) / 2)),
    "call": Observable(lambda x, k: jnp.maximum(x - k, 0), _normal_call),
    "above": Observable(lambda x, k: x > k, lambda m, s, k: norm.cdf((m - k) / s)),
    "call on the exponential": Observable(
        lambda x, k: jnp.maximum(jnp.exp(x) - jnp.exp(k), 0), lambda m, s, k: _lognormal_call(m, s, jnp.exp(k))
    ),
}

OF_LOGNORMAL = {
    "call": Observable(OF_NORMAL["call"].f, _lognormal_call),
    "above": Observable(OF_NORMAL["above"].f, lambda m, s, k: norm.cdf((m - jnp.log(k)) / s)),
}


def reverted(x, kappa, theta, sigma, t):
    """The mean and the standard deviation of the Ornstein–Uhlenbeck process."""
    return theta + (x - theta) * jnp.exp(-kappa * t), sigma * jnp.sqrt(-jnp.expm1(-2 * kappa * t) / (2 * kappa))


def grown(x, mu, sigma, t):
    """The mean and the standard deviation of the logarithm of geometric Brownian motion."""
    return jnp.log(x) + (mu - sigma**2 / 2) * t, sigma * jnp.sqrt(t)


class SquareRootLaw(NamedTuple):
    """The law of the CIR process: `scale` times a noncentral χ²."""

    scale: float
    freedom: float
    offset: float

    @classmethod
    def of(cls, x, kappa, theta, sigma, t):
        scale = -(sigma**2) * jnp.expm1(-kappa * t) / (4 * kappa)
        return cls(scale, 4 * kappa * theta / sigma**2, x * jnp.exp(-kappa * t) / scale)

    def transform(self, rate):
        """E exp(−rate X)."""
        damping = 1 + 2 * rate * self.scale
        return damping ** (-self.freedom / 2) * jnp.exp(-self.offset * rate * self.scale / damping)


def bond_price(x, kappa, theta, sigma, t):
    """E exp(−∫X ds) under the short rate of Cox, Ingersoll and Ross."""
    gamma = jnp.sqrt(kappa**2 + 2 * sigma**2)
    rise = -jnp.expm1(-gamma * t)
    divisor = (gamma + kappa) * rise + 2 * gamma * (1 - rise)
    level = 2 * kappa * theta / sigma**2 * (jnp.log(2 * gamma / divisor) + (kappa - gamma) * t / 2)
    return jnp.exp(level - 2 * rise / divisor * x)


def reflected_above(level, x, mu, sigma, t):
    """P(X > level) for Brownian motion with a drift, reflected at 0."""
    deviation = sigma * jnp.sqrt(t)
    mirrored = jnp.exp(2 * mu * level / sigma**2 + norm.logsf((level + x + mu * t) / deviation))
    return norm.sf((level - x - mu * t) / deviation) + mirrored
