"""Seeded `monte_carlo` problems with closed forms. An answer is right if it is within its own `error` of the truth.

Steps run from fine to unstable, noise from none to heavy tails, and events from common to never hit. The cases of one
family differ only in their numbers and in two classes of path count, so they share two compiled programs.
"""

import itertools
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import scipy.integrate
import scipy.linalg
from scipy import stats

import jaxdual as jd

from .closed_forms import SquareRootLaw, bond_price, reflected_above, reverted
from .judging import in_turn, judge_sample, log_uniform

MOST_STEPS = 400


class Problem(NamedTuple):
    sde: jd.SDE
    f: Any
    x0: Any
    t: float
    truth: float
    detail: str
    discount: Any = None
    t0: float = 0.0


def choose(rng, options):
    """One of `{name: (function, truth)}`. The choice is a number in the program, so that all share one program."""
    names = list(options)
    chosen = rng.integers(len(names))
    mask = np.arange(len(names)) == chosen
    f = lambda x: jnp.where(mask, jnp.stack([jnp.asarray(options[name][0](x[0]), x.dtype) for name in names]), 0).sum()
    return f, float(options[names[chosen]][1]), names[chosen]


def of_normal(rng, mean, deviation):
    """An observable of a normal variable, with a threshold up to 5 deviations out."""
    mean, deviation = float(mean), float(deviation)
    z, rate = rng.uniform(-3, 5), log_uniform(rng, 0.2, 5) / max(deviation, 0.01)
    strike = mean + z * deviation
    call = deviation * (stats.norm.pdf(z) - z * stats.norm.sf(z))
    options = {
        "mean": (lambda x: x, mean),
        "square": (lambda x: x**2, mean**2 + deviation**2),
        "call": (lambda x: jnp.maximum(x - strike, 0), call),
        "above": (lambda x: x > strike, stats.norm.sf(z)),
        "below": (lambda x: x < strike, stats.norm.cdf(z)),
        "exponential": (lambda x: jnp.exp(rate * (x - mean)), np.exp((rate * deviation) ** 2 / 2)),
        "cosine": (lambda x: jnp.cos(rate * (x - mean)), np.exp(-((rate * deviation) ** 2) / 2)),
    }
    f, truth, name = choose(rng, options)
    return f, truth, f"{name} (z = {z:.2f}, rate = {rate:.3g})"


def reverting(rng):
    kappa, sigma, t = log_uniform(rng, 0.02, 200), log_uniform(rng, 0.003, 3), log_uniform(rng, 0.1, 5)
    theta, t0 = float(rng.choice([0, 1, 290])), float(rng.choice([0, 2024, 1.7e9]))
    x0 = theta + rng.uniform(-2, 2)
    f, truth, name = of_normal(rng, *reverted(x0, kappa, theta, sigma, t))
    return Problem(jd.models.ornstein_uhlenbeck(kappa, theta, sigma), f, x0, t, truth, name, t0=t0)


def forced(rng):
    """dX = (−κX + a cos ωs + b·[s > onset]) dt + σ dW, where s is the time since the start."""
    kappa, sigma, t = log_uniform(rng, 0.1, 10), log_uniform(rng, 0.003, 1), log_uniform(rng, 0.3, 3)
    omega, onset, t0 = log_uniform(rng, 1, 100), rng.uniform(0, t), float(rng.choice([0, 1]))
    a, b = (float(v) for v in rng.uniform(-2, 2, 2) * rng.integers(2, size=2))
    drift = lambda s, x, p: -kappa * x + a * jnp.cos(omega * (s - t0)) + jnp.where(s - t0 > onset, 1, 0) * b
    wave = ((np.exp(1j * omega * t) - np.exp(-kappa * t)) / (kappa + 1j * omega)).real
    mean = a * wave - b * np.expm1(-kappa * (t - onset)) / kappa
    f, truth, name = of_normal(rng, mean, reverted(0, kappa, 0, sigma, t)[1])
    detail = f"{name}, κ = {kappa:.3g}, σ = {sigma:.3g}, ω = {omega:.3g}, a = {a:.2f}, b = {b:.2f}, onset {onset:.3g}"
    return Problem(jd.SDE(drift, lambda s, x, p: sigma, 1), f, 0.0, t, truth, detail, t0=t0)


def oscillator(rng):
    omega, delta, sigma = log_uniform(rng, 0.5, 15), log_uniform(rng, 0.01, 5), log_uniform(rng, 0.003, 2)
    t, x0, matrix = log_uniform(rng, 0.2, 5), rng.uniform(-1, 1, 2), np.array([[0, 1], [-(omega**2), -delta]])
    flow = scipy.linalg.expm(matrix * t)
    stationary = np.diag([1 / omega**2, 1]) * sigma**2 / (2 * delta)
    variance = (stationary - flow @ stationary @ flow.T)[0, 0]
    f, truth, name = of_normal(rng, (flow @ x0)[0], np.sqrt(variance))
    return Problem(jd.models.duffing(delta, omega**2, 0.0, sigma), f, x0, t, truth, name)


def lognormal(rng):
    mu, sigma, t = rng.uniform(-0.5, 0.5), log_uniform(rng, 0.05, 1.5), log_uniform(rng, 0.1, 10)
    rate, power, z = rng.uniform(0, 0.1), rng.uniform(0.5, 3), rng.uniform(-2, 4.5)
    mean, deviation = (mu - sigma**2 / 2) * t, sigma * np.sqrt(t)
    strike, forward = float(np.exp(mean + z * deviation)), np.exp(mu * t)
    call = forward * stats.norm.sf(z - deviation) - strike * stats.norm.sf(z)
    options = {
        "power": (lambda x: x**power, np.exp(power * mean + (power * deviation) ** 2 / 2)),
        "call": (lambda x: jnp.maximum(x - strike, 0), call),
        "put": (lambda x: jnp.maximum(strike - x, 0), call - forward + strike),
        "digital": (lambda x: x > strike, stats.norm.sf(z)),
    }
    f, truth, name = choose(rng, options)
    sde, detail = jd.models.geometric_brownian_motion(mu, sigma), f"{name} (z = {z:.2f}, power {power:.2f})"
    return Problem(sde, f, 1.0, t, truth * np.exp(-rate * t), detail, discount=rate)


def square_root(rng):
    """CIR, from well inside Feller's condition to θ = 0, where the face holds the path."""
    kappa, sigma, t = log_uniform(rng, 0.05, 5), log_uniform(rng, 0.1, 2), log_uniform(rng, 0.2, 5)
    theta, x0 = log_uniform(rng, 0.01, 1) * (rng.random() < 0.7), log_uniform(rng, 0.01, 1)
    scale, freedom, offset = law = SquareRootLaw(*map(float, SquareRootLaw.of(x0, kappa, theta, sigma, t)))
    mean = scale * (freedom + offset)
    rate, strike = log_uniform(rng, 0.3, 10) / max(mean, 0.01), float(max(mean, 0.01) * log_uniform(rng, 0.1, 4))
    options = {
        "mean": (lambda x: x, mean),
        "square": (lambda x: x**2, mean**2 + 2 * scale**2 * (freedom + 2 * offset)),
        "transform": (lambda x: jnp.exp(-rate * x), law.transform(rate)),
        "above": (lambda x: x > strike, stats.ncx2.sf(strike / scale, freedom + 1e-12, offset)),
        "on the face": (lambda x: x <= 0, np.exp(-offset / 2) * (theta == 0)),
    }
    f, truth, name = choose(rng, options)
    return Problem(
        jd.models.cir(kappa, theta, sigma), f, x0, t, truth, f"{name} (strike {strike:.3g}, rate {rate:.3g})"
    )


def bond(rng):
    """The price of a bond under the short rate of Cox, Ingersoll and Ross."""
    kappa, theta, sigma = log_uniform(rng, 0.05, 5), log_uniform(rng, 0.01, 0.3), log_uniform(rng, 0.03, 1)
    t, x0 = log_uniform(rng, 0.5, 20), log_uniform(rng, 0.005, 0.3)
    truth = float(bond_price(x0, kappa, theta, sigma, t))
    return Problem(jd.models.cir(kappa, theta, sigma), lambda x: 1.0, x0, t, truth, "bond", lambda t, x, p: x[0])


def reflected(rng):
    """Brownian motion with a drift, reflected at 0."""
    mu, sigma, t, x0 = rng.uniform(-3, 1), log_uniform(rng, 0.2, 2), log_uniform(rng, 0.2, 3), rng.uniform(0, 1)
    above = lambda y: np.asarray(reflected_above(y, x0, mu, sigma, t))
    # Panels halve toward their start, where a strong drift leaves a thin layer.
    edges = np.append(0, (x0 + abs(mu) * t + 12 * sigma * np.sqrt(t)) * 0.5 ** np.arange(12, -1, -1))
    panels = list(itertools.pairwise(edges))
    beyond = lambda y: sum(scipy.integrate.fixed_quad(above, y + a, y + b, n=40)[0] for a, b in panels)
    strike = beyond(0) * log_uniform(rng, 0.1, 4)
    options = {
        "mean": (lambda x: x, beyond(0)),
        "call": (lambda x: jnp.maximum(x - strike, 0), beyond(strike)),
        "above": (lambda x: x > strike, above(strike)),
    }
    f, truth, name = choose(rng, options)
    sde = jd.SDE(lambda t, x, p: p["mu"], lambda t, x, p: p["sigma"], 1, dict(mu=mu, sigma=sigma), domain=(0, None))
    return Problem(sde, f, x0, t, truth, f"{name} (strike {strike:.3g})")


class Family(NamedTuple):
    draw: Any
    many_paths: int
    float64: bool = True
    solver: Any = None


FAMILIES = {
    "reverting": Family(reverting, 2000),
    "reverting in float32": Family(reverting, 40_000, float64=False),
    "forced in float32": Family(forced, 10_000, float64=False),
    "oscillator": Family(oscillator, 10_000),
    "lognormal": Family(lognormal, 30_000),
    "square root": Family(square_root, 100_000),
    "square root by Heun's method": Family(square_root, 10_000, solver=diffrax.Heun()),
    "bond": Family(bond, 50_000),
    "reflected": Family(reflected, 100_000),
}


class Case:
    """One call of `monte_carlo`, drawn from a seed."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.seed, self.name = seed, in_turn(seed, FAMILIES)
        self.family = FAMILIES[self.name]
        self.row = "float64" if self.family.float64 else "float32"
        self.problem = self.family.draw(rng)
        self.dt = self.problem.t / round(log_uniform(rng, 1, MOST_STEPS))
        self.paths = int(log_uniform(rng, 2, 250)) if rng.random() < 0.25 else self.family.many_paths

    def __repr__(self):
        problem = self.problem
        return (
            f"sampled mean {self.seed} ({self.name}, {problem.sde.params}, {problem.detail}, x0 = {problem.x0}, "
            f"t0 = {problem.t0}, span {problem.t:.4g}, dt = {self.dt:.4g}, {self.paths} paths)"
        )

    def sample(self):
        sde, f, x0, t, _, _, discount, t0 = self.problem
        options = dict(dt=self.dt, paths=self.paths, t0=t0, discount=discount, solver=self.family.solver)
        with jax.enable_x64(self.family.float64):
            return jd.monte_carlo(sde, f, t0 + t, x0, key=jax.random.key(self.seed), **options)

    def verdict(self):
        return judge_sample(self.sample, self.problem.truth)
