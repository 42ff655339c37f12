"""First and second derivatives in parameters, times, thresholds and the starting point, against closed forms."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxdual as jd
from jaxdual import models

from .closed_forms import OF_LOGNORMAL, OF_NORMAL, SquareRootLaw, bond_price, grown, reverted
from .judging import in_turn, judge, log_uniform, points_around

# A derivative that is nearly 0 is held to a share of the value instead: 1e-7 for a natural change of each input. Inputs
# here are of order 1, and their natural changes are 0.1 or more.
LEAST_TOLERANCE = {1: 1e-6, 2: 1e-5}


class Quantity(NamedTuple):
    """`solve(p, **options)` is the library's expectation, and `exact(x, p)` the truth, for the inputs `draw(rng)`."""

    solve: Callable
    exact: Callable
    draw: Callable
    curved: tuple  # the inputs in which second derivatives are taken
    center: float = 0.0
    radius: float = 0.5


def reverting(name):
    f, mean = OF_NORMAL[name]
    sde = lambda p: models.ornstein_uhlenbeck(p["kappa"], p["theta"], p["sigma"])
    draw = lambda rng: dict(
        kappa=log_uniform(rng, 0.2, 5),
        theta=rng.uniform(-1, 1) * rng.integers(2),
        sigma=log_uniform(rng, 0.3, 1.5),
        t=log_uniform(rng, 0.1, 5),
        k=rng.uniform(-1, 1),
    )
    return Quantity(
        lambda p, **options: jd.expectation(sde(p), lambda x: f(x[0], p["k"]), p["t"], **options),
        lambda x, p: mean(*reverted(x, p["kappa"], p["theta"], p["sigma"], p["t"]), p["k"]),
        draw,
        ("k", "t"),
    )


def option(name):
    """Under the model of Black and Scholes."""
    f, mean = OF_LOGNORMAL[name]

    def solve(p, **options):
        sde = models.geometric_brownian_motion(p["rate"], p["sigma"])
        return jd.expectation(sde, lambda x: f(x[0], p["k"]), p["t"], discount=p["rate"], **options)

    draw = lambda rng: dict(
        rate=rng.uniform(0, 0.1) * rng.integers(2),
        sigma=log_uniform(rng, 0.1, 0.6),
        t=log_uniform(rng, 0.1, 5),
        k=log_uniform(rng, 0.7, 1.4),
    )
    exact = lambda x, p: jnp.exp(-p["rate"] * p["t"]) * mean(*grown(x, p["rate"], p["sigma"], p["t"]), p["k"])
    return Quantity(solve, exact, draw, ("k", "sigma"), center=1.0, radius=0.1)


def short_rate(solve, exact):
    draw = lambda rng: dict(
        kappa=log_uniform(rng, 0.2, 3),
        theta=log_uniform(rng, 0.2, 1),
        sigma=log_uniform(rng, 0.2, 1),
        t=log_uniform(rng, 0.2, 5),
    )
    return Quantity(
        lambda p, **options: solve(models.cir(p["kappa"], p["theta"], p["sigma"]), p["t"], **options),
        lambda x, p: exact(x, p["kappa"], p["theta"], p["sigma"], p["t"]),
        draw,
        ("kappa", "sigma"),
        center=0.5,
        radius=0.3,
    )


def switched_on():
    """dX = (a·[t > onset] + b cos ωt − X) dt + dW, where a or b may be 0."""

    def solve(p, **options):
        drift = lambda t, x, _: jnp.where(t > p["onset"], p["a"], 0) + p["b"] * jnp.cos(p["omega"] * t) - x
        return jd.expectation(jd.SDE(drift, lambda t, x, _: 1.0, 1), lambda x: x[0] ** 2, p["t"], **options)

    def exact(x, p):
        t, omega = p["t"], p["omega"]
        wave = (jnp.cos(omega * t) + omega * jnp.sin(omega * t) - jnp.exp(-t)) / (1 + omega**2)
        mean, deviation = reverted(x, 1.0, 0.0, 1.0, t)
        return (mean - p["a"] * jnp.expm1(p["onset"] - t) + p["b"] * wave) ** 2 + deviation**2

    def draw(rng):
        a, b = rng.uniform(-2, 2, 2) * (rng.random(2) < 0.7)
        return dict(a=a, b=b, omega=log_uniform(rng, 1, 40), onset=rng.uniform(0.05, 0.95), t=rng.uniform(1, 2))

    return Quantity(solve, exact, draw, ("onset", "t"))


def stationary(force, potential, ranges):
    """E[X²] at t = ∞ for dX = force dt + σ dW, from Boltzmann's law. The potential may have a kink at `p["c"]`."""

    def solve(p, **options):
        sde = jd.SDE(lambda t, x, _: force(x, p), lambda t, x, _: p["sigma"], 1)
        return jd.expectation(sde, lambda x: x[0] ** 2, np.inf, **options)

    def exact(x, p):
        nodes, weights = np.polynomial.legendre.leggauss(150)
        y = p["c"] + 6 * np.concatenate([nodes - 1, nodes + 1])
        density = np.tile(weights, 2) * jnp.exp(-2 * potential(y, p) / p["sigma"] ** 2)
        return 0 * x + (y**2 * density).sum() / density.sum()

    def draw(rng):
        size = rng.uniform(*ranges) * (rng.random() < 0.6)
        return dict(b=size, c=rng.uniform(-0.5, 0.5), sigma=rng.uniform(0.6, 1.4))

    return Quantity(solve, exact, draw, ("c", "sigma"))


QUANTITIES = {
    **{f"{name}, reverting": reverting(name) for name in OF_NORMAL},
    **{f"{name}, lognormal": option(name) for name in OF_LOGNORMAL},
    "bond": short_rate(
        lambda sde, t, **options: jd.expectation(sde, lambda x: 1.0, t, discount=lambda t, x, p: x[0], **options),
        bond_price,
    ),
    "transform": short_rate(
        lambda sde, t, **options: jd.expectation(sde, lambda x: jnp.exp(-x[0]), t, **options),
        lambda *inputs: SquareRootLaw.of(*inputs).transform(1.0),
    ),
    "switched on": switched_on(),
    "cubic": stationary(
        lambda x, p: p["c"] - x - p["b"] * x**3, lambda y, p: y**2 / 2 - p["c"] * y + p["b"] * y**4 / 4, (0, 2)
    ),
    "bent drift": stationary(
        lambda x, p: -x - p["b"] * jnp.maximum(x - p["c"], 0),
        lambda y, p: (y**2 + p["b"] * jnp.maximum(y - p["c"], 0) ** 2) / 2,
        (0, 0.5),
    ),
}
# What is differentiated, and how often. Each is taken eagerly, and under `jit` with the plan of a tighter call.
DERIVATIVES = [("inputs", 1), ("inputs", 2), ("start", 1), ("start", 2)]


def derivative(function, quantity, variables, order):
    """Of `function(x, p)` at each of the points x, as an array `(points, entries)` that depends on p."""
    x = points_around(quantity.center, quantity.radius)

    def result(p):
        names = ["shift"] if variables == "start" else sorted(p) if order == 1 else quantity.curved

        def moved(values):
            inputs = {"shift": 0.0} | p | dict(zip(names, values, strict=True))
            return function(x + inputs.pop("shift"), inputs)

        differentiate = jax.jacrev if order == 1 else jax.hessian
        return differentiate(moved)(jnp.array([p.get(name, 0.0) for name in names])).reshape(len(x), -1)

    return result


def solved(quantity, variables, order, **plan):
    region = dict(center=quantity.center, radius=quantity.radius)
    return derivative(lambda x, p: quantity.solve(p, **region, **plan)(x), quantity, variables, order)


@functools.cache
def compiled(name, variables, order):
    """With the plan that a tighter call finds for typical inputs."""
    quantity = QUANTITIES[name]
    typical = quantity.draw(np.random.default_rng(1))
    plan = quantity.solve(typical, center=quantity.center, radius=quantity.radius, rtol=1e-6).plan
    return jax.jit(solved(quantity, variables, order, plan=plan))


class Case:
    def __init__(self, seed):
        rng, self.seed, self.name = np.random.default_rng([1, seed]), seed, in_turn(seed, QUANTITIES)
        self.inputs = {name: float(value) for name, value in QUANTITIES[self.name].draw(rng).items()}
        self.variables, self.order = DERIVATIVES[rng.choice(len(DERIVATIVES), p=[0.5, 0.2, 0.15, 0.15])]
        self.jitted = bool(self.variables == "inputs" and self.order == 1 and rng.random() < 0.6)
        self.row = f"order {self.order} in the {self.variables}, {'under jit' if self.jitted else 'eager'}"

    def __repr__(self):
        return f"gradient {self.seed} ({self.name}, {self.row}, {self.inputs})"

    def verdict(self):
        quantity, taken = QUANTITIES[self.name], (self.variables, self.order)
        truth = derivative(quantity.exact, quantity, *taken)(self.inputs)
        size = np.abs(quantity.exact(points_around(quantity.center, quantity.radius), self.inputs)).max()
        answer = lambda: (compiled(self.name, *taken) if self.jitted else solved(quantity, *taken))(self.inputs)
        return judge(answer, np.asarray(truth), LEAST_TOLERANCE[self.order] * size + 1e-10)
