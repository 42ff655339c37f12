"""A plan is made for one problem, and used for another whose numbers are drawn afresh from wide ranges."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.integrate

import jaxdual as jd
from jaxdual import models

from .closed_forms import OF_LOGNORMAL, OF_NORMAL, SquareRootLaw, grown, reverted
from .judging import Verdict, in_turn, judge, log_uniform, points_around, rounding, traced


class Family(NamedTuple):
    """Functions of the numbers p that `draw(rng)` gives. They include the time, a level k and the region."""

    sde: Callable
    f: Callable
    exact: Callable
    draw: Callable


def reverting(name):
    def draw(rng):
        p = dict(kappa=log_uniform(rng, 0.05, 20), sigma=log_uniform(rng, 0.05, 4), t=log_uniform(rng, 0.02, 20))
        p |= dict(theta=rng.uniform(-3, 3), center=rng.uniform(-3, 3))
        mean, deviation = law(p["center"], p)
        return p | dict(k=mean + deviation * rng.uniform(-3, 4), radius=log_uniform(rng, 0.05, 1))

    law = lambda x, p: reverted(x, p["kappa"], p["theta"], p["sigma"], p["t"])
    sde = lambda p: models.ornstein_uhlenbeck(p["kappa"], p["theta"], p["sigma"])
    return Family(sde, OF_NORMAL[name].f, lambda x, p: OF_NORMAL[name].mean(*law(x, p), p["k"]), draw)


def option(name):
    def draw(rng):
        p = dict(mu=rng.uniform(-0.2, 0.2), sigma=log_uniform(rng, 0.03, 0.8), t=log_uniform(rng, 0.05, 5))
        p |= dict(center=log_uniform(rng, 30, 300))
        mean, deviation = law(p["center"], p)
        return p | dict(k=np.exp(mean + deviation * rng.uniform(-3, 4)), radius=p["center"] * 0.05)

    law = lambda x, p: grown(x, p["mu"], p["sigma"], p["t"])
    sde = lambda p: models.geometric_brownian_motion(p["mu"], p["sigma"])
    return Family(sde, OF_LOGNORMAL[name].f, lambda x, p: OF_LOGNORMAL[name].mean(*law(x, p), p["k"]), draw)


def square_root():
    def draw(rng):
        p = dict(kappa=log_uniform(rng, 0.1, 10), theta=log_uniform(rng, 0.02, 5), sigma=log_uniform(rng, 0.05, 2))
        p |= dict(t=log_uniform(rng, 0.05, 20), center=log_uniform(rng, 0.02, 5))
        return p | dict(k=log_uniform(rng, 0.2, 3) / max(p["theta"], p["center"]), radius=p["center"] / 2)

    sde = lambda p: models.cir(p["kappa"], p["theta"], p["sigma"])
    exact = lambda x, p: SquareRootLaw.of(x, p["kappa"], p["theta"], p["sigma"], p["t"]).transform(p["k"])
    return Family(sde, lambda x, k: np.e ** (-k * x), exact, draw)


def two_wells():
    """A tilted double well, started in one well. The time is short for a plan, and for an answer long or infinite."""

    def draw(rng):
        p = dict(a=log_uniform(rng, 0.3, 3), tilt=rng.uniform(-0.2, 0.2), k=0.0)
        barrier = log_uniform(rng, 0.3, 12)  # in units of σ²/2
        p |= dict(sigma=p["a"] / np.sqrt(2 * barrier), center=np.sqrt(p["a"]), radius=0.1)
        return p | dict(t=1e3 * np.exp(barrier) / p["a"])  # a hundred times Kramers' time of escape

    def exact(x, p):
        weight = lambda y, n: y**n * np.exp(2 / p["sigma"] ** 2 * (p["a"] * y**2 / 2 - y**4 / 4 + p["tilt"] * y))
        wells = -p["center"], p["center"]
        return 0 * x + np.divide(*(scipy.integrate.quad(weight, -9, 9, (n,), points=wells)[0] for n in (1, 0)))

    sde = lambda p: jd.SDE(lambda t, x, _: p["a"] * x - x**3 + p["tilt"], lambda t, x, _: p["sigma"], 1)
    return Family(sde, lambda x, k: x, exact, draw)


FAMILIES = {
    **{f"{name}, reverting": reverting(name) for name in ("cosine", "call", "above")},
    **{f"{name}, lognormal": option(name) for name in OF_LOGNORMAL},
    "square root": square_root(),
    "two wells": two_wells(),
}


class Case:
    def __init__(self, seed):
        rng, self.seed, self.name = np.random.default_rng([2, seed]), seed, in_turn(seed, FAMILIES)
        self.family = FAMILIES[self.name]
        self.planned, self.asked = ({k: float(v) for k, v in self.family.draw(rng).items()} for _ in range(2))
        if self.name == "two wells":
            self.planned["t"] = log_uniform(rng, 0.05, 3)
        self.row = "under vmap" if rng.random() < 0.5 else "eager"

    def __repr__(self):
        return f"reused plan {self.seed} ({self.name}, {self.row}, made for {self.planned}, used for {self.asked})"

    def solve(self, p, **plan):
        f = lambda x: self.family.f(x[0], p["k"])
        return jd.expectation(self.family.sde(p), f, p["t"], center=p["center"], radius=p["radius"], **plan)

    def verdict(self):
        try:
            plan = self.solve(self.planned).plan
        except jd.AccuracyError:
            return Verdict("refused")
        p, x = self.asked, points_around(self.asked["center"], self.asked["radius"])
        values = lambda p: self.solve(p, plan=plan)(x)
        answer = lambda: values(p) if self.row == "eager" else traced(values, p)
        return judge(answer, np.asarray(self.family.exact(x, p)), rounding(lambda x: self.family.f(x, p["k"]), x))
