"""Options and bonds. Times are in years."""

import jax.numpy as jnp
import numpy as np
from scipy.stats import norm

from .question import Question, constant, field, proportional

one = lambda x: 1.0


def black(forward, strike, deviation):
    """The undiscounted value of a call on a lognormal forward."""
    d = np.log(forward / strike) / deviation + deviation / 2
    return forward * norm.cdf(d) - strike * norm.cdf(d - deviation)


def correlated(first, second, rho):
    return [[first, 0.0], [rho * second, (1 - rho**2) ** 0.5 * second]]


def cir_bond(rate, kappa, theta, sigma, t):
    root = (kappa**2 + 2 * sigma**2) ** 0.5
    below = (root + kappa) * np.expm1(root * t) + 2 * root
    level = (2 * root * np.exp((root + kappa) * t / 2) / below) ** (2 * kappa * theta / sigma**2)
    return level * np.exp(-2 * np.expm1(root * t) / below * rate)


def schwartz_future(spot, kappa, mu, sigma, t):
    decay = np.exp(-kappa * t)
    mean = decay * np.log(spot) + (1 - decay) * (mu - sigma**2 / (2 * kappa))
    return np.exp(mean + sigma**2 * (1 - decay**2) / (4 * kappa))


QUESTIONS = {
    "Black–Scholes put": Question(
        proportional(0.05),
        proportional(0.25),
        [100.0],
        0.5,
        f=lambda x: jnp.maximum(95 - x[0], 0),
        discount=0.05,
        exact=np.exp(-0.025) * (black(100 * np.exp(0.025), 95, 0.25 * 0.5**0.5) + 95) - 100,
    ),
    "Hull–White bond": Question(
        field(lambda t, r: [0.004 + 0.002 * jnp.exp(-0.5 * t) - 0.1 * r]),
        constant(0.01),
        [0.03],
        10.0,
        f=one,
        discount=lambda t, x: x[0],
    ),
    "Black–Karasinski bond": Question(
        field(lambda t, y: [0.15 * (np.log(0.04) - y)]),
        constant(0.3),
        [np.log(0.03)],
        10.0,
        f=one,
        discount=lambda t, x: jnp.exp(x[0]),
    ),
    "Longstaff–Schwartz bond": Question(
        field(lambda t, x, y: [0.3 * (0.02 - x), 1.2 * (0.025 - y)]),
        field(lambda t, x, y: [0.08 * jnp.sqrt(x), 0.15 * jnp.sqrt(y)]),
        [0.015, 0.02],
        5.0,
        f=one,
        discount=lambda t, x: x[0] + x[1],
        exact=cir_bond(0.015, 0.3, 0.02, 0.08, 5) * cir_bond(0.02, 1.2, 0.025, 0.15, 5),
    ),
    "SABR caplet": Question(
        constant(0.0, 0.0),
        field(lambda t, forward, alpha: correlated(alpha * forward**0.5, 0.4 * alpha, -0.3)),
        [0.05, 0.045],
        1.0,
        f=lambda x: jnp.maximum(x[0] - 0.055, 0),
        options=dict(domain=(0, None)),
    ),
    "Schöbel–Zhu call": Question(
        field(lambda t, spot, vol: [0.05 * spot, 4 * (0.2 - vol)]),
        field(lambda t, spot, vol: correlated(vol * spot, 0.1, -0.5)),
        [100.0, 0.2],
        0.5,
        f=lambda x: jnp.maximum(x[0] - 105, 0),
        discount=0.05,
    ),
    "Margrabe exchange option": Question(
        constant(0.0, 0.0),
        field(lambda t, a, b: correlated(0.2 * a, 0.3 * b, 0.4)),
        [100.0, 95.0],
        1.0,
        f=lambda x: jnp.maximum(x[0] - x[1], 0),
        exact=black(100, 95, (0.2**2 + 0.3**2 - 2 * 0.4 * 0.2 * 0.3) ** 0.5),
    ),
    "Ahn–Gao short rate": Question(
        field(lambda t, r: [3.5 * (0.08 - r) * r]), field(lambda t, r: [1.1 * r**1.5]), [0.06], 2.0
    ),
    "Aït-Sahalia short rate": Question(
        field(lambda t, r: [0.0007 / r - 0.035 + 0.68 * r - 4.06 * r**2]),
        field(lambda t, r: [0.84 * r**1.5]),
        [0.05],
        1.0,
        options=dict(domain=(0, None)),
    ),
    "Schwartz oil future": Question(
        field(lambda t, spot: [0.43 * (3.0 - jnp.log(spot)) * spot]),
        proportional(0.33),
        [25.0],
        3.0,
        f=lambda x: x[0],
        exact=schwartz_future(25, 0.43, 3.0, 0.33, 3),
    ),
}
