"""A model with a question about it, and the ways in which the fields write their models."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

import jaxdual as jd

LOOSE = 1e-3


@dataclasses.dataclass
class Question:
    """E[f(X_t)] from one start, or without `f` the means and the variances."""

    drift: Callable  # of (t, x)
    noise: Callable
    start: list
    t: float
    f: Callable | None = None
    discount: float | Callable | None = None  # a rate, or a function of (t, x)
    rtol: float = 1e-4
    options: dict = dataclasses.field(default_factory=dict)  # of `jd.SDE`
    exact: float | list | None = None
    steps: int = 128  # of the coarsest paths of a sampled reference

    @property
    def sde(self):
        drift, noise = (lambda t, x, p, field=field: field(t, x) for field in (self.drift, self.noise))
        return jd.SDE(drift, noise, len(self.start), **self.options)

    @property
    def rate(self):
        return (lambda t, x, p: self.discount(t, x)) if callable(self.discount) else self.discount

    def answer(self):
        """The numbers that were asked for, in a row, and the plan that gave them."""
        where = dict(center=self.start, radius=0, rtol=self.rtol)
        if self.f is not None:
            u = jd.expectation(self.sde, self.f, self.t, discount=self.rate, **where)
            return np.ravel(u(self.start)), u.plan
        m = jd.moments(self.sde, self.t, **where)
        mean, covariance = m(self.start)
        return np.append(mean, np.diag(covariance)), m.plan


def langevin(changes, rates, clamped=True):
    """The drift and the noise of the chemical Langevin equation. `changes` has a row for each reaction."""
    stoichiometry = np.array(changes, float).T
    propensities = lambda t, x: jnp.array(rates(t, *x))
    floored = (lambda r: jnp.maximum(r, 0)) if clamped else (lambda r: r)
    return (
        lambda t, x: stoichiometry @ propensities(t, x),
        lambda t, x: stoichiometry * jnp.sqrt(floored(propensities(t, x)))[None],
    )


def field(function):
    """A function of the time and of each variable by name, as one of (t, x)."""
    return lambda t, x: jnp.array(function(t, *x))


def constant(*values):
    return lambda t, x: jnp.array(values)


def proportional(share):
    return lambda t, x: share * x
