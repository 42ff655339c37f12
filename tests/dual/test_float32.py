"""JAX's default precision gives right answers, or none."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdual as jd
from jaxdual import models

square = lambda x: x[0] ** 2
variance = lambda kappa, sigma, t: -(sigma**2) * np.expm1(-2 * kappa * t) / (2 * kappa)


@pytest.fixture(autouse=True)
def float32():
    with jax.enable_x64(False):
        yield


def test_a_small_variance():
    rates = lambda t, basis="monomial": jd.moments(models.ornstein_uhlenbeck(0.5, 0.03, 0.001), t, basis=basis)
    _, covariance = rates(1 / 252)([0.3, 1.0])
    assert covariance.dtype == jnp.float32
    np.testing.assert_allclose(covariance, variance(0.5, 0.001, 1 / 252), rtol=1e-6)
    assert not jax.jit(rates)(1 / 252).ok
    # Left to itself, a linear model has its variance without a subtraction.
    np.testing.assert_allclose(jax.jit(lambda t: rates(t, None)(0.3)[1])(1 / 252), covariance[0], rtol=1e-4)


def test_a_variance_below_rounding_is_refused_in_float64_too():
    with jax.enable_x64(True):
        with pytest.raises(jd.AccuracyError):
            jd.moments(models.ornstein_uhlenbeck(sigma=1e-9), 1.0, basis="monomial")
        clocked = jd.SDE(lambda t, x, p: jnp.array([1.0, x[0] - x[1]]), lambda t, x, p: jnp.array([0.0, 1.0]), 2)
        _, covariance = jd.moments(clocked, [0.0, 1.0])([0.5, 0.5])
    np.testing.assert_allclose(covariance, [np.zeros((2, 2)), np.diag([0, variance(1, 1, 1)])], atol=1e-12)


@pytest.mark.parametrize("t0, elapsed", [(2024.0, 1 / 365.25), (1.7e9, 10.0)])
def test_a_late_start(t0, elapsed):
    value = lambda sigma, t: jd.expectation(models.ornstein_uhlenbeck(sigma=sigma), square, t, t0=t0)(0.0)
    np.testing.assert_allclose(value(1.0, t0 + elapsed), variance(1, 1, elapsed), rtol=1e-6)
    np.testing.assert_allclose(jax.jit(lambda s: value(s, t0 + elapsed))(1.0), variance(1, 1, elapsed), rtol=1e-4)
    assert np.isnan(jax.jit(value)(1.0, t0 + elapsed))  # The end was rounded on its way in.


@pytest.mark.slow
def test_a_model_that_reads_a_late_time():
    def mean(amplitude):
        sde = jd.SDE(lambda t, x, p: amplitude * jnp.cos(2 * np.pi * t) + 0 * x, lambda t, x, p: 1.0, 1)
        return jd.expectation(sde, lambda x: x[0], 2024.01, t0=2024.0, radius=0.001)(0.0)

    np.testing.assert_allclose(mean(1.0), np.sin(0.02 * np.pi) / (2 * np.pi), rtol=1e-6)
    assert np.isnan(jax.jit(mean)(1.0))


def test_a_result_of_float64_is_read_rightly_or_not_at_all(tmp_path):
    with jax.enable_x64(True):
        jd.save(
            tmp_path / "m.npz", jd.moments(models.ornstein_uhlenbeck(sigma=0.01), 0.01, radius=10, basis="monomial")
        )
    loaded = jd.load(tmp_path / "m.npz")
    np.testing.assert_allclose(loaded(7.0)[1], variance(1, 0.01, 0.01), rtol=1e-6)
    assert np.isnan(jax.jit(lambda x: loaded(x))(7.0)[1]).all()


@pytest.mark.study
def test_an_eager_plan_serves_a_transformation():
    f = lambda x: jnp.cos(x[0])
    u = jd.expectation(models.ornstein_uhlenbeck(), f, 1.0, rtol=1e-6)
    value = lambda sigma: jd.expectation(models.ornstein_uhlenbeck(sigma=sigma), f, 1.0, plan=u.plan)(0.5)
    exact = lambda sigma: np.cos(0.5 / np.e) * jnp.exp(-variance(1, sigma, 1) / 2)
    np.testing.assert_allclose(jax.jit(jax.value_and_grad(value))(0.9), jax.value_and_grad(exact)(0.9), rtol=1e-4)
    rough = jd.expectation(models.ornstein_uhlenbeck(), f, 1.0)
    expected = exact(1.0) * np.array([1, -np.tan(0.5 / np.e) / np.e])
    np.testing.assert_allclose(jax.jit(jax.value_and_grad(lambda x: rough(x)))(0.5), expected, rtol=1e-4)


def test_a_tolerance_that_float32_cannot_hold_is_refused():
    with pytest.raises(jd.AccuracyError, match="jax_enable_x64"):
        jd.expectation(models.ornstein_uhlenbeck(), square, 1.0, rtol=1e-9, basis="monomial")
