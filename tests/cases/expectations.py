"""Random models, observables, times, regions and units, judged by closed forms or else by finite differences.

A family is written in units of order 1. The library sees it shifted and rescaled in state, time and value.
"""

import dataclasses
from collections.abc import Callable

import finite_differences
import jax
import jax.numpy as jnp
import numpy as np

import jaxdual as jd

from .closed_forms import OF_LOGNORMAL, OF_NORMAL, grown, reverted
from .judging import Verdict

INF = np.inf
LINE, POSITIVE = (-INF, INF), (0.0, INF)
BOUNDED = ("cosine", "rational", "step")
MILD = ("x", "x2", "call", *BOUNDED)
ANY = (*MILD, "x3", "exp")
PLANE = ("x", "x2", "last2", "product", "cosine", "rational")


@dataclasses.dataclass
class Family:
    """`drift(xp, t, y, a)` and `noise(xp, y, s)`, a matrix as nested lists, with a and s drawn from [0.5, 1.5]."""

    drift: Callable
    noise: Callable
    observables: tuple
    grid: Callable | None = None  # nodes on each axis for n points; none if the expectation doesn't exist
    centres: tuple = (-1.0, 1.0)
    domain: tuple = LINE
    stated: bool = False  # whether the library is told the domain
    ergodic: bool = False
    longest: float = 5.0
    varies: bool = False
    ito_drift: Callable | None = None  # for a Stratonovich model
    dim: int = 1
    exact: Callable | None = None  # `exact(case)` gives the expectation at the case's points, where that is known
    # Paths that get this far explode. The drift of the reference fades out there, and an answer is wrong if so many
    # paths get there that they could move it.
    escapes_beyond: float | None = None


def even(*halves):
    return lambda n: [np.linspace(-half, half, n) for half in halves]


def stretched(low, high, dim=1):
    return lambda n: [np.sinh(np.linspace(np.arcsinh(low), np.arcsinh(high), n))] * dim


def logarithmic(low, high, dim=1):
    return lambda n: [np.geomspace(low, high, n)] * dim


def normal(case):
    mean, deviation = reverted(case.points[:, 0], case.a, 1, case.s, case.t)
    return by_law(case, OF_NORMAL, mean, deviation, lambda z: z)


def lognormal(case):
    return by_law(case, OF_LOGNORMAL, *grown(case.points[:, 0], case.a - 1, 0.4 * case.s, case.t), np.exp)


def by_law(case, formulas, mean, deviation, state):
    """For the `state` of a normal variable: a formula for a kink or a jump, and the trapezoidal rule otherwise."""
    if case.observable in ("call", "step"):
        return np.asarray(formulas["call" if case.observable == "call" else "above"].mean(mean, deviation, case.k))
    z = np.linspace(-14, 14, 2801)
    ends = state(np.asarray(mean)[:, None] + float(deviation) * z)
    return np.average(OBSERVABLES[case.observable](np, ends[None], case.k), -1, np.exp(-(z**2) / 2))


additive = lambda xp, y, s: [[s]]
force = lambda xp, y, s: [[0.0], [0.7 * s]]
reverting = lambda xp, t, y, a: [a * (1 - y[0])]
well = lambda xp, t, y, a: [a * y[0] - y[0] ** 3]
positive = dict(centres=(1.0, 2.0), domain=POSITIVE)
plane = dict(dim=2, longest=3.0)

FAMILIES = {
    "linear": Family(reverting, additive, ANY, even(14), ergodic=True, exact=normal),
    "double well": Family(well, additive, ANY, even(6), ergodic=True),
    "sine": Family(lambda xp, t, y, a: [-a * xp.sin(y[0])], additive, MILD, even(30)),
    "exponential": Family(lambda xp, t, y, a: [a - xp.exp(y[0])], additive, MILD, lambda n: [np.linspace(-45, 5, n)]),
    "rational": Family(
        lambda xp, t, y, a: [-a * y[0] + 2 * y[0] / (1 + y[0] ** 2)],
        lambda xp, y, s: [[0.4 * s * xp.sqrt(1 + y[0] ** 2)]],
        MILD,
        stretched(-1e5, 1e5),
    ),
    "kinked drift": Family(
        lambda xp, t, y, a: [-y[0] - a * xp.maximum(y[0] - 1.7, 0)], additive, ANY, even(12), ergodic=True
    ),
    "kinked noise": Family(
        reverting, lambda xp, y, s: [[s * xp.sqrt(1 + xp.maximum(y[0], 0))]], MILD, stretched(-20, 200), ergodic=True
    ),
    "forced": Family(lambda xp, t, y, a: [y[0] - y[0] ** 3 + a * xp.sin(3 * t)], additive, ANY, even(6), varies=True),
    "stratonovich": Family(
        lambda xp, t, y, a: [-a * y[0]],
        lambda xp, y, s: [[s * (1 + 0.5 * xp.cos(y[0]))]],
        MILD,
        even(18),
        ergodic=True,
        ito_drift=lambda y, a, s: [-a * y[0] - s**2 * (1 + 0.5 * np.cos(y[0])) * np.sin(y[0]) / 4],
    ),
    "square root": Family(
        reverting,
        lambda xp, y, s: [[s * xp.sqrt(xp.maximum(y[0], 0))]],
        MILD,
        stretched(0, 150),
        ergodic=True,
        **positive,
    ),
    "power": Family(
        reverting, lambda xp, y, s: [[0.6 * s * y[0] ** 0.8]], MILD, stretched(0, 3e3), stated=True, **positive
    ),
    "geometric": Family(
        lambda xp, t, y, a: [(a - 1) * y[0]],
        lambda xp, y, s: [[0.4 * s * y[0]]],
        MILD,
        logarithmic(1e-7, 1e8),
        exact=lognormal,
        **positive,
    ),
    "logistic": Family(
        lambda xp, t, y, a: [a * y[0] * (1 - y[0])],
        lambda xp, y, s: [[0.5 * s * y[0]]],
        ANY,
        logarithmic(1e-7, 60),
        stated=True,
        **positive,
    ),
    "bounded": Family(
        lambda xp, t, y, a: [a * (1 - y[0]) + 0.3 * y[0] * (3 - y[0])],
        lambda xp, y, s: [[0.6 * s * xp.sqrt(y[0] * (3 - y[0]))]],
        ANY,
        lambda n: [np.linspace(0, 3, n)],
        centres=(1.0, 2.0),
        domain=(0.0, 3.0),
        ergodic=True,
    ),
    "reflected": Family(
        reverting, additive, ANY, lambda n: [np.linspace(0, 14, n)], stated=True, ergodic=True, **positive
    ),
    # A strict local martingale: the series closes on x, and the mean is less.
    "fast noise": Family(
        lambda xp, t, y, a: [0 * y[0]],
        lambda xp, y, s: [[0.4 * s * y[0] ** 2]],
        ("x", *BOUNDED),
        logarithmic(1e-2, 1e8),
        **positive,
    ),
    "explosion": Family(
        lambda xp, t, y, a: [0.3 * a * y[0] ** 2 - y[0]], additive, ("x", "x2"), even(12), escapes_beyond=10.0
    ),
    "infinite moment": Family(
        reverting, lambda xp, y, s: [[0.5 * s * y[0] ** 1.25]], ("x2", "x3"), stated=True, **positive
    ),
    "lognormal tail": Family(
        lambda xp, t, y, a: [0.1 * y[0]], lambda xp, y, s: [[0.3 * s * y[0]]], ("exp",), **positive
    ),
    "van der pol": Family(
        lambda xp, t, y, a: [y[1], a * y[1] * (1 - y[0] ** 2) - y[0]],
        lambda xp, y, s: [[0.6 * s, 0.0], [0.0, 0.6 * s]],
        PLANE,
        even(8, 9),
        **plane,
    ),
    "duffing": Family(lambda xp, t, y, a: [y[1], -a * y[1] + y[0] - y[0] ** 3], force, PLANE, even(4.5, 9), **plane),
    "pendulum": Family(lambda xp, t, y, a: [y[1], -a * y[1] - xp.sin(y[0])], force, PLANE, even(13, 7), **plane),
    "predator and prey": Family(
        lambda xp, t, y, a: [y[0] * (1 - 0.2 * y[0] - 0.6 * y[1]), a * y[1] * (0.6 * y[0] - 0.8)],
        lambda xp, y, s: [[0.15 * s * y[0], 0.0], [0.0, 0.15 * s * y[1]]],
        PLANE,
        logarithmic(4e-3, 40, 2),
        stated=True,
        **positive,
        **plane,
    ),
    "correlated": Family(
        lambda xp, t, y, a: [-a * y[0] + xp.tanh(y[1]), -y[1] - 0.5 * y[0]],
        lambda xp, y, s: [[0.6 * s, 0.0], [0.4, 0.5]],
        PLANE,
        even(8, 7),
        **plane,
    ),
    "coupled wells": Family(
        lambda xp, t, y, a: [y[0] - y[0] ** 3 + 0.5 * a * (y[1] - y[0]), -y[1] + 0.5 * y[0]],
        lambda xp, y, s: [[0.8 * s, 0.0], [0.0, 0.6]],
        PLANE,
        even(4.5, 6),
        **plane,
    ),
    "escape": Family(
        lambda xp, t, y, a: [y[1], -a * y[1] - y[0] + 0.3 * y[0] ** 3],
        force,
        ("x2", "last2"),
        even(8, 24),
        escapes_beyond=6.0,
        **plane,
    ),
}

OBSERVABLES = {
    "x": lambda xp, y, k: y[0],
    "x2": lambda xp, y, k: y[0] ** 2,
    "x3": lambda xp, y, k: y[0] ** 3,
    "last2": lambda xp, y, k: y[-1] ** 2,
    "product": lambda xp, y, k: y[0] * y[-1],
    "exp": lambda xp, y, k: xp.exp(y[0] / 2),
    "cosine": lambda xp, y, k: xp.cos(y[0] / (1 + y[0] ** 2 / 100) ** 0.5 - k),
    "rational": lambda xp, y, k: 1 / (1 + (y[-1] - k) ** 2 / 4),
    "call": lambda xp, y, k: xp.maximum(y[0] - k, 0),
    "step": lambda xp, y, k: xp.where(y[0] > k, 1.0, 0.0),
}


class Case:
    options = {}  # of `jd.expectation`

    def __init__(self, seed):
        rng, self.seed = np.random.default_rng([2024, seed]), seed
        self.name = list(FAMILIES)[rng.integers(len(FAMILIES))]
        family = self.family = FAMILIES[self.name]
        self.observable = str(rng.choice(family.observables))
        self.a, self.s = rng.uniform(0.5, 1.5, 2).tolist()
        self.t = (
            INF
            if family.ergodic and rng.random() < 0.15
            else float(np.exp(rng.uniform(*np.log([0.03, family.longest]))))
        )
        self.center = rng.uniform(*family.centres, family.dim)
        self.radius = rng.uniform(0.2, 1.5 if family.domain == LINE else 0.8)
        self.k = float(self.center[0] + rng.uniform(-1, 1))
        self.unit = 10 ** rng.uniform(-4, 6, family.dim)
        self.offset = rng.uniform(-3, 3, family.dim) * (family.domain == LINE and rng.random() < 0.5)
        self.clock, self.worth = (10 ** rng.uniform([-2, -4], [2, 6])).tolist()
        self.double = bool(rng.random() < 0.75)
        self.rtol = float(rng.choice([1e-3, 1e-4, 1e-6], p=[0.25, 0.6, 0.15]))
        # Points to judge at, which are not the library's probes: two thirds inside the region, and the rest on its rim.
        directions = rng.standard_normal((60, family.dim))
        lengths = np.minimum(1.5 * rng.random((60, 1)), 0.9999) / np.linalg.norm(directions, axis=1, keepdims=True)
        self.points = self.center + self.radius * lengths * directions
        posed = "can explode" if family.escapes_beyond else f"{family.dim}-D" if family.grid else "no expectation"
        self.row = f"{posed}, {'float64' if self.double else 'float32'}"

    def __repr__(self):
        return f"case {self.seed} ({self.name}, {self.observable}, t={self.t:.3g}, rtol={self.rtol:g}, {self.row})"

    def answer(self):
        """The library's values in the family's units, or the `AccuracyError`."""
        family, seen = self.family, lambda y: self.unit * (y + self.offset)
        with jax.enable_x64(self.double):
            unit, offset = (np.asarray(a, "float64" if self.double else "float32") for a in (self.unit, self.offset))
            own = lambda x: x / unit.astype(x.dtype) - offset.astype(x.dtype)
            speed, spread = unit / self.clock, unit[:, None] / self.clock**0.5
            sde = jd.SDE(
                lambda t, x, p: speed.astype(x.dtype) * jnp.array(family.drift(jnp, t / self.clock, own(x), p["a"])),
                lambda t, x, p: spread.astype(x.dtype) * jnp.array(family.noise(jnp, own(x), p["s"])),
                family.dim,
                {"a": self.a, "s": self.s},
                calculus="stratonovich" if family.ito_drift else "ito",
                domain=tuple(map(seen, family.domain)) if family.stated else None,
            )
            f = lambda x: self.worth * OBSERVABLES[self.observable](jnp, own(x), self.k)
            region = dict(center=seen(self.center), radius=self.unit * self.radius)
            try:
                u = jd.expectation(sde, f, self.t * self.clock, rtol=self.rtol, **region, **self.options)
                return np.asarray(u(seen(self.points)), float) / self.worth
            except jd.AccuracyError as error:
                return error

    def reference(self, observable=None):
        """The true values and their uncertainty, which for finite differences comes from two grids."""
        family, far = self.family, self.family.escapes_beyond or INF
        if family.exact:
            return family.exact(self), 0.0
        drift = lambda t, y: family.ito_drift(y, self.a, self.s) if family.ito_drift else family.drift(np, t, y, self.a)

        def covariance(t, y):
            noise = family.noise(np, y, self.s)
            return [[sum(a * b for a, b in zip(p, q, strict=True)) for q in noise] for p in noise]

        def on(n, steps):
            f = observable or (lambda y: OBSERVABLES[self.observable](np, y, self.k))
            options = dict(half=1 if family.dim == 1 else 3, steps=steps, varies=family.varies)
            both = lambda t, y: np.array(drift(t, y)) * np.exp(-((y[0] / far) ** 12))
            return finite_differences.solve(family.grid(n), both, covariance, f, self.t, self.points, **options)

        if family.dim == 1:
            coarse, fine = on(4001, 40), on(8001, 60)
            floor = 2e-6 if self.observable == "step" else 1e-12  # from the step's place in its cell, or from rounding
            return fine + (fine - coarse) / 3, np.abs(fine - coarse).max() / 3 + floor
        coarse, fine = on(91, None), on(128, None)
        return fine, np.abs(fine - coarse).max() / 2

    def verdict(self):
        values = self.answer()
        if isinstance(values, jd.AccuracyError):
            return Verdict("refused")
        if self.family.grid is None:
            return Verdict("wrong", INF)
        if far := self.family.escapes_beyond:
            escaped, uncertainty = self.reference(lambda y: np.expm1(-((y[0] / far) ** 12)) ** 2)
            if escaped.max() > self.rtol + 2 * uncertainty:
                return Verdict("wrong", escaped.max() / self.rtol)
        truth, uncertainty = self.reference()
        own = np.abs(OBSERVABLES[self.observable](np, self.points.T, self.k)).max()
        tolerance = (
            self.rtol * np.abs(truth).max() + np.finfo("float64" if self.double else "float32").eps ** 0.75 * own
        )
        error = np.abs(values - truth).max()
        outcome = "right" if error <= tolerance + 2 * uncertainty else "wrong"
        return Verdict(outcome, float(error / tolerance), float(uncertainty / tolerance))
