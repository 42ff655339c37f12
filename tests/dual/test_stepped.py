import jax.numpy as jnp
import numpy as np
import pytest

import jaxdual as jd
from jaxdual.dual import SteppedPlan
from jaxdual.dual.lattice import Lattice

PLAN = SteppedPlan("hermite", Lattice(1, 24, "total"), placement=((0.3,), (0.4,)), steps=3)
X = np.linspace(-0.5, 1.0, 7)


def forced(force):
    """X = sinh Y, where dY = (force(t) − Y) dt + dW/2."""
    drift = lambda t, x, p: jnp.sqrt(1 + x**2) * (force(t) - jnp.arcsinh(x)) + x / 8
    return jd.SDE(drift, lambda t, x, p: jnp.sqrt(1 + x**2) / 2, 1)


def solved(sde):
    return jd.moments(sde, 1.5, t0=1.0, center=0.3, radius=0.4, plan=PLAN, rtol=None, local=True)


def test_a_time_dependent_model_that_is_not_polynomial():
    periodic = lambda t: (np.cos(t) + np.sin(t)) / 2
    mean, variance = periodic(1.5) + (np.arcsinh(X) - periodic(1.0)) * np.exp(-0.5), -np.expm1(-1) / 8
    first = np.sinh(mean) * np.exp(variance / 2)
    expected = first, (np.cosh(2 * mean) * np.exp(2 * variance) - 1) / 2 - first**2
    found = solved(forced(jnp.cos))
    for value, error, truth in zip(found.evaluate(X), found.error(X), expected, strict=True):
        # The expansion diverges toward the last point, and the estimate must say so.
        assert np.all(np.abs(value.ravel() - truth) < error.ravel()) and error[:4].max() < 1e-4


def test_a_pulse_between_the_nodes_is_not_answered():
    pulse = lambda t: 100 * jnp.exp(-(((t - 1.3) / 0.002) ** 2))
    with pytest.raises(jd.AccuracyError):
        solved(forced(pulse))
