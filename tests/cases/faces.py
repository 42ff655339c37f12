"""Paths that reach a face of the domain, where they rest, are held or are reflected. Each is solved and sampled."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import jaxdual as jd

from .closed_forms import OF_LOGNORMAL, SquareRootLaw, grown, reflected_above
from .judging import in_turn, judge, judge_sample, log_uniform, points_around, rounding


class Problem(NamedTuple):
    """A process on y ≥ 0. `observables` has pairs of functions of y: f, and its expectation."""

    drift: Callable
    noise: Callable
    t: float
    center: float
    observables: dict
    upper: float = np.inf


def square_root(rng):
    """CIR that breaks Feller's condition. With θ = 0 it is Feller's branching process, which dies out."""
    kappa, sigma, t = log_uniform(rng, 0.05, 2), log_uniform(rng, 0.5, 2), log_uniform(rng, 0.3, 5)
    theta = rng.uniform(0.05, 1) * sigma**2 / (2 * kappa) * (rng.random() < 0.3)
    level, law = log_uniform(rng, 1e-9, 2), lambda y: SquareRootLaw.of(y, kappa, theta, sigma, t)

    def above(y):
        scale, freedom, offset = map(np.asarray, law(y))
        return stats.ncx2.sf(level / scale, freedom + 1e-300, offset)

    observables = {
        "on the face": (lambda y: y <= 0, lambda y: np.exp(-law(y).offset / 2) * (theta == 0)),
        "above": (lambda y: y > level, above),
        "transform": (lambda y: jnp.exp(-y), lambda y: law(y).transform(1.0)),
    }
    noise = lambda y: sigma * jnp.sqrt(jnp.maximum(y, 0))
    return Problem(lambda y: kappa * (theta - y), noise, t, log_uniform(rng, 0.1, 1), observables)


def constant_elasticity(rng):
    """dY = σ Y^γ dW, which 0 absorbs. The call is Schroder's formula."""
    gamma, sigma, t = rng.uniform(0.05, 0.9), log_uniform(rng, 0.4, 1.5), log_uniform(rng, 0.3, 3)
    strike, freedom = log_uniform(rng, 0.1, 1.5), 1 / (1 - gamma)
    squared = lambda y: y ** (2 - 2 * gamma) / ((1 - gamma) ** 2 * sigma**2 * t)
    above = lambda y: stats.ncx2.cdf(squared(y), freedom, squared(strike))
    call = lambda y: y * stats.ncx2.sf(squared(strike), freedom + 2, squared(y)) - strike * above(y)
    observables = {
        "mean": (lambda y: y, lambda y: y),
        "alive": (lambda y: y > 0, lambda y: special.gammainc(freedom / 2, squared(y) / 2)),
        "call": (lambda y: jnp.maximum(y - strike, 0), call),
    }
    noise = lambda y: sigma * jnp.maximum(y, 0) ** gamma
    return Problem(lambda y: 0 * y, noise, t, log_uniform(rng, 0.2, 1), observables)


def selection(rng):
    """The diffusion of Wright and Fisher, over a time by which the gene is fixed or lost. The chance is Kimura's."""
    advantage = rng.uniform(-3, 3)
    chance = lambda y: jnp.expm1(-2 * advantage * y) / np.expm1(-2 * advantage)
    observables = {"fixed": (lambda y: y >= 1, chance), "mean": (lambda y: y, chance), "chance": (chance, chance)}
    drift, noise = lambda y: advantage * y * (1 - y), lambda y: jnp.sqrt(jnp.maximum(y * (1 - y), 0))
    return Problem(drift, noise, 30.0, rng.uniform(0.1, 0.6), observables, upper=1.0)


def knocked_out(rng):
    """A price Y + 1 whose noise is switched off at the barrier 1. The call follows by the method of images."""
    sigma, t, strike = log_uniform(rng, 0.1, 0.5), log_uniform(rng, 0.3, 3), rng.uniform(1, 1.3)
    plain = lambda price: OF_LOGNORMAL["call"].mean(*grown(price, 0.0, sigma, t), strike)
    observables = {
        "mean": (lambda y: y, lambda y: y),
        "call": (lambda y: jnp.maximum(y + 1 - strike, 0), lambda y: plain(y + 1) - (y + 1) * plain(1 / (y + 1))),
    }
    noise = lambda y: jnp.where(y > 0, sigma * (y + 1), 0)
    return Problem(lambda y: 0 * y, noise, t, rng.uniform(0.05, 0.3), observables)


def reflected(rng):
    """Brownian motion with a drift. It spends no time on the face."""
    mu, sigma, t = rng.uniform(-3, 1), log_uniform(rng, 0.3, 2), log_uniform(rng, 0.2, 3)
    level = log_uniform(rng, 0.01, 1)
    observables = {
        "off the face": (lambda y: y > 0, lambda y: 1 + 0 * y),
        "above": (lambda y: y > level, lambda y: reflected_above(level, y, mu, sigma, t)),
    }
    return Problem(lambda y: mu + 0 * y, lambda y: sigma, t, rng.uniform(0.1, 1), observables)


FAMILIES = {draw.__name__: draw for draw in (square_root, constant_elasticity, selection, knocked_out, reflected)}


class Case:
    """The library sees x = offset ± y, so that the face may be an upper one, and need not be at 0."""

    def __init__(self, seed):
        rng, self.seed, self.name = np.random.default_rng([3, seed]), seed, in_turn(seed, FAMILIES)
        self.problem = FAMILIES[self.name](rng)
        self.observable = str(rng.choice(list(self.problem.observables)))
        self.offset, self.sign = float(rng.choice([0, 0, 2, -90])), float(rng.choice([1, -1]))
        self.row = "sampled" if rng.random() < 0.3 else "solved"

    def __repr__(self):
        return f"face {self.seed} ({self.name}, {self.observable}, {self.row}, x = {self.offset} + {self.sign} y)"

    def verdict(self):
        drift, noise, t, center, observables, upper = self.problem
        seen, own = lambda y: self.offset + self.sign * y, lambda x: self.sign * (x - self.offset)
        domain = tuple(sorted((seen(0.0), seen(upper))))
        sde = jd.SDE(lambda t, x, p: self.sign * drift(own(x)), lambda t, x, p: noise(own(x)), 1, domain=domain)
        f, exact = observables[self.observable]
        problem = sde, lambda x: f(own(x[0])), t
        if self.row == "sampled":
            sample = lambda: jd.monte_carlo(*problem, seen(center), key=jax.random.key(self.seed), dt=t / 400)
            return judge_sample(sample, float(exact(center)))
        y = points_around(center, center / 2)
        answer = lambda: jd.expectation(*problem, center=seen(center), radius=center / 2)(seen(y))
        return judge(answer, np.asarray(exact(y)), rounding(f, y))
