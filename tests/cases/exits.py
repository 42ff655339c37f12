"""First passage in 1 and 2 dimensions, and expectations of stopped paths, against series, images and quadrature."""

import jax.numpy as jnp
import numpy as np
from scipy import integrate, special, stats

import jaxdual as jd

from .closed_forms import SquareRootLaw
from .judging import RTOL, in_turn, judge, log_uniform, points_around

SLIGHT = 1e-3  # Among several times, a smaller share of the largest value has the tolerance of this one.


def wiener(drift, noise, domain, boundary="absorbing"):
    return jd.SDE(lambda t, x, p: drift + 0 * x, lambda t, x, p: noise, 1, domain=domain, boundary=boundary)


def leaves_below(y, t, mu, sigma, width):
    """The chance and the density of leaving (0, width) through 0, by the method of images. Axes: starts, times."""
    y, t, turns = np.asarray(y)[:, None, None], np.asarray(t)[None, :, None], np.arange(-60, 61)
    image, s = y + 2 * turns * width, sigma * np.sqrt(t)
    tilt = -mu * y / sigma**2
    density = image / (t * s * np.sqrt(2 * np.pi)) * np.exp(tilt - mu**2 * t / (2 * sigma**2) - image**2 / (2 * s**2))
    part = lambda v: np.exp(tilt + v * abs(image) / sigma**2 + special.log_ndtr(-(abs(image) + v * t) / s))
    return (np.sign(image) * (part(mu) + part(-mu))).sum(-1), density.sum(-1)


def over_times(answer, truth):
    return judge(answer, truth, RTOL * SLIGHT * np.abs(truth).max((0, 1), keepdims=True)[0] + 1e-30)


def decision(rng):
    """Drifting Brownian motion between two faces, in any units."""
    unit, clock, offset = log_uniform(rng, 1e-3, 1e3), log_uniform(rng, 1e-2, 1e3), rng.choice([0, -0.5, 7])
    mu, center = rng.uniform(-8, 8), rng.uniform(0.15, 0.85)
    t = np.sort(np.exp(rng.uniform(np.log(0.01), np.log(1), 4)))
    sde = wiener(mu * unit / clock, unit / clock**0.5, (offset * unit, (offset + 1) * unit))
    y, wanted = points_around(center, 0.1), int(rng.integers(2))
    truth = np.stack([leaves_below(y, t, mu, 1, 1)[wanted], leaves_below(1 - y, t, -mu, 1, 1)[wanted]], -1)

    def answer():
        exit = jd.first_passage(sde, t * clock, center=(offset + center) * unit, radius=0.1 * unit)
        return (exit.probability, exit.density)[wanted]((offset + y) * unit) * clock**wanted

    return over_times(answer, truth)


def one_face(rng):
    """The inverse Gaussian law. The drift may lead away, so that leaving is very rare."""
    mu, sigma, start, t = (
        rng.uniform(-2, 2),
        log_uniform(rng, 0.4, 2),
        log_uniform(rng, 0.2, 4),
        log_uniform(rng, 0.3, 30),
    )
    spread = sigma * t**0.5
    truth = special.ndtr((-start - mu * t) / spread)
    truth += np.exp(-2 * mu * start / sigma**2 + special.log_ndtr((mu * t - start) / spread))
    answer = lambda: jd.first_passage(wiener(mu, sigma, (0, None)), t, center=start, radius=0).probability(start)[0, 0]
    return judge(answer, np.array([truth]), 1e-30)


def mean_by_quadrature(potential, diffusivity, lowest, start, face):
    """Pontryagin's formula, for additive noise and a drift that is minus the slope of the potential."""
    inner = lambda y, _: [np.exp(-potential(y) / diffusivity)]
    exactly = dict(rtol=1e-11, atol=1e-300, dense_output=True, method="DOP853", first_step=1e-4)
    below = integrate.solve_ivp(inner, (lowest, face), [1e-200], **exactly).sol
    outer = lambda y: np.exp(potential(y) / diffusivity) * below(y)[0] / diffusivity
    return integrate.quad(outer, start, face, limit=200, epsrel=1e-9, epsabs=0)[0]


def escape(rng):
    """From one well of a tilted double well to the other, over a barrier of up to 60 times the temperature."""
    tilt, diffusivity = rng.uniform(-0.1, 0.1), log_uniform(rng, 0.005, 0.5)
    potential, drift = lambda x: x**4 / 4 - x**2 / 2 + tilt * x + 1 / 4, lambda t, x, p: x - x**3 - tilt
    sde = jd.SDE(drift, lambda t, x, p: (2 * diffusivity) ** 0.5, 1, domain=(None, 1), boundary="absorbing")
    truth = mean_by_quadrature(potential, diffusivity, -1.3 - 2.5 * diffusivity**0.4, -1, 1)
    return judge(lambda: jd.first_passage(sde, center=-1, radius=0).mean(-1.0), np.array([truth]), 0)


def neuron(rng):
    """The mean time between spikes of a leaky neuron, in millivolts and seconds: Siegert's formula."""
    tau, rest, sigma = log_uniform(rng, 0.005, 0.03), rng.uniform(-62, -45), log_uniform(rng, 2, 8)
    drift, noise = lambda t, x, p: (rest - x) / tau, lambda t, x, p: sigma / tau**0.5
    sde = jd.SDE(drift, noise, 1, domain=(None, -50), boundary="absorbing")
    truth = (
        tau * np.pi**0.5 * integrate.quad(lambda u: special.erfcx(-u), (-65 - rest) / sigma, (-50 - rest) / sigma)[0]
    )
    return judge(lambda: jd.first_passage(sde, center=-65, radius=0).mean(-65.0), np.array([truth]), 0)


def fixation(rng):
    """Kimura's chance that a gene is fixed, also against strong selection."""
    advantage, y = rng.uniform(-20, 20), points_around(*[log_uniform(rng, 0.01, 0.5)] * 2)
    sde = jd.SDE(lambda t, x, p: advantage * x * (1 - x), lambda t, x, p: jnp.sqrt(x * (1 - x)), 1)
    answer = lambda: jd.first_passage(sde, center=y[-1] / 2, radius=y[-1] / 2).probability(y)[:, 0, 1]
    return judge(answer, np.expm1(-2 * advantage * y) / np.expm1(-2 * advantage), 1e-30)


def extinction(rng):
    """Feller's branching diffusion, which may grow or shrink."""
    kappa, sigma, t = rng.uniform(-0.7, 1.5), log_uniform(rng, 0.4, 2), log_uniform(rng, 0.3, 4)
    y = points_around(center := log_uniform(rng, 0.1, 2), center / 2)
    sde = jd.SDE(lambda t, x, p: -kappa * x, lambda t, x, p: sigma * jnp.sqrt(x), 1)
    answer = lambda: jd.first_passage(sde, t, center=center, radius=center / 2).probability(y)[:, 0, 0]
    return judge(answer, np.exp(-np.asarray(SquareRootLaw.of(y, kappa, 0.0, sigma, t).offset) / 2), 1e-30)


def down_and_out_call(spot, strike, barrier, rebate, rate, carry, sigma, t):
    """Reiner and Rubinstein's formula, with a rebate that is paid on hitting."""
    mu, s = carry / sigma**2 - 1 / 2, sigma * np.sqrt(t)
    level, power, ratio = max(strike, barrier), np.sqrt(mu**2 + 2 * rate / sigma**2), barrier / spot

    def above(start):
        d = np.log(start / level) / s + (1 + mu) * s
        return start * np.exp((carry - rate) * t) * stats.norm.cdf(d) - strike * np.exp(-rate * t) * stats.norm.cdf(
            d - s
        )

    z = np.log(ratio) / s + power * s
    hit = ratio ** (mu + power) * stats.norm.cdf(z) + ratio ** (mu - power) * stats.norm.cdf(z - 2 * power * s)
    return above(spot) - ratio ** (2 * mu) * above(barrier * ratio) + rebate * hit


def barrier(rng):
    strike, level, rebate = rng.uniform(80, 125), rng.uniform(60, 97), rng.choice([0.0, 3.0])
    rate, carry, sigma, t = (
        rng.uniform(0, 0.1),
        rng.uniform(-0.05, 0.1),
        log_uniform(rng, 0.1, 0.6),
        log_uniform(rng, 0.1, 5),
    )
    sde = jd.SDE(lambda t, x, p: carry * x, lambda t, x, p: sigma * x, 1, domain=(level, None), boundary="absorbing")
    payoff, spots = lambda x: jnp.where(x[0] <= level, rebate, jnp.maximum(x[0] - strike, 0)), points_around(100, 3)
    answer = lambda: jd.expectation(sde, payoff, t, center=100, radius=3, discount=rate)(spots)
    return judge(answer, down_and_out_call(spots, strike, level, rebate, rate, carry, sigma, t), 1e-10)


def changing_clock(rng):
    """Drift and variance that grow alike with the time, which is Brownian motion on another clock."""
    mu, growth, t = rng.uniform(-3, 3), log_uniform(rng, 0.2, 5), np.sort(rng.uniform(0.05, 0.6, 3))
    drift, noise = lambda t, x, p: mu * (1 + growth * t) + 0 * x, lambda t, x, p: jnp.sqrt(1 + growth * t)
    sde, y = jd.SDE(drift, noise, 1, domain=(0, 1), boundary="absorbing"), points_around(0.5, 0.2)
    truth = leaves_below(y, t + growth * t**2 / 2, mu, 1, 1)[1] * (1 + growth * t)
    return over_times(lambda: jd.first_passage(sde, t, center=0.5, radius=0.2).density(y)[..., 0, 0], truth)


def race(rng):
    """Two independent accumulators, each with a threshold. A win's density is its own times the other's survival."""
    mu, sigma, t = rng.uniform(0.3, 2, 2), rng.uniform(0.7, 1.3, 2), rng.uniform(0.3, 1.2)
    sde = jd.SDE(lambda t, x, p: mu, lambda t, x, p: sigma, 2, domain=(None, 1), boundary="absorbing")
    law = stats.invgauss(sigma**2 / mu, scale=1 / sigma**2)
    answer = lambda: jd.first_passage(sde, t, radius=0).density([0.0, 0.0])[:, 1]
    return judge(answer, (law.pdf(t) * law.sf(t)[::-1])[None], 0)


LINES = (decision, one_face, escape, neuron, fixation, extinction, barrier, changing_clock)
# A plane takes far longer, and so is drawn less often.
FAMILIES = [*LINES, *LINES, race]


class Case:
    def __init__(self, seed):
        self.seed, self.draw = seed, in_turn(seed, FAMILIES)
        self.name = self.row = self.draw.__name__.replace("_", " ")

    def __repr__(self):
        return f"exit {self.seed} ({self.name})"

    def verdict(self):
        return self.draw(np.random.default_rng([11, self.seed]))
