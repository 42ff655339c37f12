"""JAX left in float32, with states and times far from 0: a temperature in kelvins, a date in years or in seconds."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxdual as jd
from jaxdual import models

from .closed_forms import OF_NORMAL, reverted
from .judging import in_turn, judge, log_uniform, points_around, rounding, traced

NAMES = ("square", "cosine", "call", "above", "variance", "forced")
single = lambda value: np.float32(value).astype(float)


class Case:
    """An Ornstein–Uhlenbeck process about `level`. All numbers but the times are exact in float32."""

    def __init__(self, seed):
        rng, self.seed, self.name = np.random.default_rng([4, seed]), seed, in_turn(seed, NAMES)
        self.level, self.t0 = float(rng.choice([0, 1, 290, 1e4])), float(rng.choice([0, 2024, 1.7e9]))
        self.unit = 2.0 ** rng.integers(-8, 3)  # the size of the noise and of the region
        self.t = self.t0 + log_uniform(rng, 1 / 365, 10)
        self.kappa, self.omega = float(single(log_uniform(rng, 0.2, 5))), float(single(log_uniform(rng, 1, 10)))
        self.k = float(single(self.level + self.unit * rng.uniform(-1, 1)))
        self.row = str(rng.choice(["eager", "under vmap", "under vmap, time traced"], p=[0.5, 0.3, 0.2]))

    def __repr__(self):
        numbers = {name: getattr(self, name) for name in ("level", "unit", "t0", "t", "kappa", "omega", "k")}
        return f"offset {self.seed} ({self.name}, {self.row}, {numbers})"

    def f(self, x):
        return x - self.k if self.name == "forced" else OF_NORMAL[self.name].f((x - self.k) / self.unit, 0)

    def values(self, x, kappa, t):
        options = dict(t0=self.t0, center=self.level, radius=self.unit)
        sde = models.ornstein_uhlenbeck(kappa, self.level, self.unit)
        if self.name == "variance":
            return jd.moments(sde, t, **options)(x)[1]
        if self.name == "forced":
            drift = lambda t, x, p: kappa * (self.level - x) + self.unit * jnp.cos(self.omega * (t - self.t0))
            sde = jd.SDE(drift, lambda t, x, p: self.unit, 1)
        return jd.expectation(sde, lambda x: self.f(x[0]), t, **options)(x)

    def exact(self, x):
        span, kappa = self.t - self.t0, self.kappa
        mean, deviation = reverted(x, kappa, self.level, self.unit, span)
        if self.name == "variance":
            return deviation**2 + 0 * x
        if self.name == "forced":
            wave = (np.exp(1j * self.omega * span) - np.exp(-kappa * span)) / (kappa + 1j * self.omega)
            return mean + self.unit * wave.real - self.k
        return OF_NORMAL[self.name].mean((mean - self.k) / self.unit, deviation / self.unit, 0)

    def verdict(self):
        x = single(points_around(self.level, self.unit))

        def answer():
            with jax.enable_x64(False):
                if self.row == "eager":
                    return self.values(x, self.kappa, self.t)
                if self.row == "under vmap":
                    return traced(lambda kappa: self.values(x, kappa, self.t), self.kappa)
                return traced(lambda kappa, t: self.values(x, kappa, t), self.kappa, self.t)

        atol = 0 if self.name == "variance" else rounding(self.f, x, "float64" if self.row == "eager" else "float32")
        return judge(answer, np.asarray(self.exact(x)), atol)
