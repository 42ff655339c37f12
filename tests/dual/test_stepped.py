import jax.numpy as jnp
import numpy as np
import pytest

import jaxdual as jd
from jaxdual.analysis.lattice import Lattice
from jaxdual.bases import SteppedPlan

PLAN = SteppedPlan("hermite", Lattice(1, 24, "total"), placement=((0.3,), (0.4,)), steps=8, projected=True)
X = np.linspace(-0.5, 1.0, 7)


def forced(force):
    """X = sinh Y, where dY = (force(t) − Y) dt + dW/2."""
    drift = lambda t, x, p: jnp.sqrt(1 + x**2) * (force(t) - jnp.arcsinh(x)) + x / 8
    return jd.SDE(drift, lambda t, x, p: jnp.sqrt(1 + x**2) / 2, 1)


def solved(sde):
    return jd.moments(sde, 0.5, center=0.3, radius=0.4, plan=PLAN, rtol=None, local=True)


def test_a_model_that_is_not_polynomial():
    mean, variance = 0.5 + (np.arcsinh(X) - 0.5) * np.exp(-0.5), -np.expm1(-1) / 8
    first = np.sinh(mean) * np.exp(variance / 2)
    expected = first, (np.cosh(2 * mean) * np.exp(2 * variance) - 1) / 2 - first**2
    found = solved(forced(lambda t: 0.5))
    for value, error, truth in zip(found.evaluate(X), found.error(X), expected, strict=True):
        # The expansion diverges toward the last point, and the estimate must say so.
        assert np.all(np.abs(value.ravel() - truth) < error.ravel()) and error[:4].max() < 1e-4


def test_a_kink_is_not_projected():
    with pytest.raises(ValueError, match="not smooth"):
        solved(jd.SDE(lambda t, x, p: -jnp.sign(jnp.sin(x)), lambda t, x, p: 1.0, 1))


def test_x_log_x_is_read_inside_the_domain():
    sde = jd.SDE(lambda t, x, p: -x * jnp.log(x / 0.3), lambda t, x, p: 0.1 * x, 1, domain=(0, None))
    plan = SteppedPlan("hermite", Lattice(1, 20, "total"), placement=((0.3,), (0.036,)), projected=True)
    mean, _ = jd.moments(sde, 0.5, center=0.3, radius=0.03, plan=plan, local=True)(0.3)
    assert mean[0] == pytest.approx(0.3 * np.exp(0.005 * np.expm1(-0.5) - 0.0025 * np.expm1(-1)), rel=1e-7)


def test_a_model_that_reads_the_time_has_no_patch():
    with pytest.raises(ValueError, match="depend on time"):
        solved(forced(jnp.cos))
