"""Everyday problems with published or independently sampled answers, on which the methods were tuned."""

import jax.numpy as jnp
import numpy as np
from scipy.stats import ncx2

from .question import Question, constant, field, langevin


def heston(kappa, theta, xi, rho, variance, t, in_logs, strikes=100.0, **options):
    """Calls on a share at 100, with no interest."""
    noise = lambda first, v: [
        [first * jnp.sqrt(v), 0.0],
        [rho * xi * jnp.sqrt(v), (1 - rho**2) ** 0.5 * xi * jnp.sqrt(v)],
    ]
    return Question(
        field(lambda t, s, v: [-v / 2 if in_logs else 0.0, kappa * (theta - v)]),
        field(lambda t, s, v: noise(1 if in_logs else s, v)),
        [np.log(100) if in_logs else 100.0, variance],
        t,
        f=lambda x: jnp.maximum((jnp.exp(x[0]) if in_logs else x[0]) - strikes, 0),
        exact=heston_call(kappa, theta, xi, rho, variance, t, strikes),
        **options,
    )


def heston_call(kappa, theta, xi, rho, variance, t, strikes):
    """Lewis's integral of the characteristic function."""
    k = (np.arange(40_000) + 0.5) / 100
    b = kappa - rho * xi * (1j * k + 0.5)
    d = np.sqrt(b**2 + xi**2 * (k**2 + 0.25))
    g, decay = (b - d) / (b + d), np.exp(-d * t)
    exponent = kappa * theta * ((b - d) * t - 2 * np.log((1 - g * decay) / (1 - g)))
    exponent += variance * (b - d) * (1 - decay) / (1 - g * decay)
    terms = np.exp(np.multiply.outer(np.log(100 / strikes), 1j * k) + exponent / xi**2).real / (k**2 + 0.25)
    return 100 - np.sqrt(100 * strikes) / np.pi * terms.sum(-1) / 100


def cev_call(spot, strike, sigma, power, t):
    """Schroder's formula, for paths that stay at 0."""
    x, y = (value ** (2 - 2 * power) / ((1 - power) ** 2 * sigma**2 * t) for value in (spot, strike))
    return spot * ncx2.sf(y, 2 + 1 / (1 - power), x) - strike * ncx2.cdf(x, 1 / (1 - power), y)


def repressilator(t, *x):
    mrna, protein = x[:3], x[3:]
    made = [200 / (1 + (protein[i - 1] / 40) ** 2) + 2 for i in range(3)]
    return [*made, *mrna, *(2 * m for m in mrna), *(2 * p for p in protein)]


FANG = (1.5768, 0.0398, 0.5751, -0.5711, 0.0175, 1.0)
ONE, NONE = np.eye(3), np.zeros((3, 3))
first = lambda x: x[0]

QUESTIONS = {
    "Rössler": Question(
        field(lambda t, x, y, z: [-y - z, x + 0.2 * y, 0.2 + z * (x - 5.7)]),
        lambda t, x: 0.1,
        [1.0, 1.0, 0.0],
        0.5,
        f=first,
    ),
    "SIR in shares": Question(
        field(lambda t, s, i: [-0.5 * s * i, 0.5 * s * i - 0.1 * i]),
        lambda t, x: 0.005,
        [0.8, 0.1],
        5.0,
        f=lambda x: x[1],
    ),
    "Lotka–Volterra, additive noise": Question(
        field(lambda t, x, y: [x - x * y, x * y - y]), lambda t, x: 0.05, [1.0, 1.0], 1.0, f=first
    ),
    "birth, death and immigration": Question(
        *langevin([[1], [-1], [1]], lambda t, x: [x, 2 * x, 50.0], clamped=False), [5.0], 4.0
    ),
    "Langevin SIR": Question(
        *langevin([[-1, 1], [0, -1]], lambda t, s, i: [0.5 * s * i / 1000, 0.2 * i]), [980.0, 20.0], 30.0, rtol=1e-2
    ),
    "Langevin SEIR": Question(
        *langevin(
            [[-1, 1, 0], [0, -1, 1], [0, 0, -1]], lambda t, s, e, i: [0.5 * s * i / 1e4, 0.3 * e, 0.2 * i], False
        ),
        [9900.0, 50.0, 50.0],
        60.0,
    ),
    "Langevin Michaelis–Menten": Question(
        *langevin(
            [[-1, -1, 1, 0], [1, 1, -1, 0], [0, 1, -1, 1]],
            lambda t, s, e, c, p: [0.00166 * s * e, 1e-4 * c, 0.1 * c],
            False,
        ),
        [281.0, 100.0, 20.0, 5.0],
        10.0,
    ),
    "Langevin repressilator": Question(
        *langevin(np.block([[ONE, NONE], [-ONE, NONE], [NONE, ONE], [NONE, -ONE]]), repressilator),
        [50.0, 30.0, 70.0, 40.0, 60.0, 30.0],
        1.0,
        rtol=1e-3,
    ),
    "Lorenz-63": Question(
        field(lambda t, x, y, z: [10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z]),
        constant(1.0, 1.0, 1.0),
        [-5.0, -7.0, 20.0],
        0.5,
    ),
    "Heston call": heston(*FANG, in_logs=False),
    "Heston call in log price": heston(*FANG, in_logs=True),
    "Heston calls at five strikes": heston(*FANG, in_logs=False, strikes=np.array([80.0, 90, 100, 110, 120])),
    "Heston call, Andersen's case": heston(0.5, 0.04, 1.0, -0.9, 0.04, 10.0, in_logs=False, rtol=1e-3),
    "CEV call": Question(
        constant(0.0),
        field(lambda t, s: [6 * s**0.5]),
        [100.0],
        4.0,
        f=lambda x: jnp.maximum(x[0] - 100, 0),
        exact=cev_call(100, 100, 6, 0.5, 4),
    ),
}
