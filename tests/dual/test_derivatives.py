"""Derivatives meet the tolerance, or are refused."""

import finite_differences
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from scipy import integrate

import jaxdual as jd
from jaxdual import models

first = lambda x: x[0]
GBM, SPOT = models.geometric_brownian_motion(0.0, 0.2), dict(center=1.0, radius=0.1)
LOG_PRICE = jd.SDE(lambda t, x, p: 0 * x - 0.02, lambda t, x, p: 0.2, 1)
digital = lambda strike: norm.cdf(-jnp.log(strike) / 0.2 - 0.1)
call = lambda strike: norm.cdf(-jnp.log(strike) / 0.2 + 0.1) - strike * digital(strike)
second = lambda function: jax.grad(jax.grad(function))


def on_a_line(drift, f, t, x):
    """By finite differences, for unit noise."""
    grid, points = [np.linspace(-8, 8, 3201)], np.array([[x]])
    return finite_differences.solve(grid, lambda t, y: drift(y), lambda t, y: [[1.0]], f, t, points, half=1)[0]


@pytest.mark.study
def test_a_coupling_of_0_has_its_derivative():
    def mean(c):
        drift = lambda t, x, p: jnp.array([-x[0] + p * x[1], x[1] - x[1] ** 3])
        return jd.expectation(jd.SDE(drift, lambda t, x, p: 1.0, 2, c), first, 1.0)([0.5, 0.5])

    forcing = lambda s: np.exp(s - 1) * np.array([on_a_line(lambda y: y - y**3, first, each, 0.5) for each in s])
    np.testing.assert_allclose(jax.grad(mean)(0.0), integrate.fixed_quad(forcing, 0, 1, n=5)[0], rtol=1e-4)


@pytest.mark.slow
def test_a_closed_over_coefficient_of_0_has_its_derivative():
    def solve(b, **plan):
        sde = jd.SDE(lambda t, x, p: -x - b * x**3, lambda t, x, p: 1.0, 1)
        return jd.expectation(sde, lambda x: x[0] ** 2, 1.0, **plan)

    def rate(s):  # Duhamel's formula: −x³ times the slope of the value, averaged over the normal law at time s
        mean, variance = 0.5 * np.exp(-s), (1 - np.exp(-2 * s)) / 2
        return -2 * np.exp(2 * s - 2) * (mean**4 + 6 * mean**2 * variance + 3 * variance**2)

    expected, closed = integrate.quad(rate, 0, 1)[0], solve(0.0).plan
    np.testing.assert_allclose(jax.grad(lambda b: solve(b)(0.5))(0.0), expected, rtol=1e-4)
    np.testing.assert_allclose(jax.jit(jax.grad(lambda b: solve(b, plan=closed)(0.5)))(0.0), expected, rtol=1e-4)


@pytest.mark.study
def test_a_force_of_amplitude_0_has_its_derivative():
    """The value alone would allow steps that jump over both the wiggles and the pulse."""
    shape = lambda xp, t: xp.sin(80 * t) + xp.exp(-(((t - 0.37) / 0.002) ** 2))
    mean = lambda a: jd.expectation(jd.SDE(lambda t, x, p: a * shape(jnp, t) - x, lambda t, x, p: 1.0, 1), first, 1.0)
    expected = integrate.quad(lambda s: np.exp(s - 1) * shape(np, s), 0, 1, points=[0.36, 0.38], limit=200)[0]
    np.testing.assert_allclose(jax.grad(lambda a: mean(a)(0.0))(0.0), expected, rtol=1e-6)


@pytest.mark.study
def test_derivatives_in_a_strike():
    def prices(strike, **plan):
        return jd.expectation(GBM, lambda x: [x[0] > strike, jnp.maximum(x[0] - strike, 0)], 1.0, **SPOT, **plan)

    exact, plan = lambda strike: jnp.array([digital(strike), call(strike)]), prices(1.05, rtol=1e-7).plan
    np.testing.assert_allclose(jax.jacrev(lambda k: prices(k)(1.0))(1.05), jax.jacrev(exact)(1.05), rtol=1e-4)
    curvature = jax.jit(jax.hessian(lambda k: prices(k, plan=plan)(1.0)))(1.05)
    np.testing.assert_allclose(curvature, jax.hessian(exact)(1.05), rtol=1e-4)


@pytest.mark.study
def test_a_strike_in_log_price():
    price = lambda k: jd.expectation(LOG_PRICE, lambda x: jnp.maximum(jnp.exp(x[0]) - k, 0), 1.0, radius=0.1)(0.0)
    np.testing.assert_allclose(jax.grad(price)(1.05), -digital(1.05), rtol=1e-4)
    np.testing.assert_allclose(second(price)(1.05), second(call)(1.05), rtol=1e-4)


@pytest.mark.study
def test_a_threshold_of_the_drift():
    """The derivative has a kink at the threshold, which polynomials resolve to about 4e-4."""

    def mean(c, **options):
        sde = jd.SDE(lambda t, x, p: -x + jnp.where(x > c, -0.1, 0.1), lambda t, x, p: 1.0, 1)
        return jd.expectation(sde, first, 1.0, **options)(0.0)

    # Both thresholds lie midway between nodes, so that the grid's error is the same for both.
    by_grid = [on_a_line(lambda y, c=c: -y + np.where(y > c, -0.1, 0.1), first, 1.0, 0.0) for c in (0.1975, 0.2025)]
    np.testing.assert_allclose(jax.grad(mean)(0.2, rtol=1e-3), np.diff(by_grid)[0] / 0.005, rtol=1e-3)
    with pytest.raises(jd.AccuracyError, match="derivative's estimated error.*looser `rtol`"):
        jax.grad(mean)(0.2)


@pytest.mark.study
def test_a_threshold_in_time():
    def mean(onset, t):
        return jd.expectation(jd.SDE(lambda t, x, p: jnp.where(t > onset, 1, 0) - x, lambda t, x, p: 1.0, 1), first, t)

    value, exact = lambda times: mean(*times)(0.0), lambda times: 1 - jnp.exp(times[0] - times[1])
    for derivative in (jax.grad, jax.hessian):
        times = jnp.array([0.4, 1.0])
        np.testing.assert_allclose(jax.jit(derivative(value))(times), derivative(exact)(times), rtol=1e-7)


@pytest.mark.study
def test_a_threshold_across_two_variables_is_refused():
    def chance(level, sigma):
        sde = jd.SDE(lambda t, x, p: -x, lambda t, x, p: sigma, 2)
        f = lambda x: x[0] + x[1] > level
        return jd.expectation(sde, f, 1.0, radius=0.2, rtol=5e-2, order=24, basis="legendre")([0.0, 0.0])

    with pytest.raises(jd.AccuracyError, match="jump or a kink"):
        jax.grad(chance)(0.3, 1.0)
    in_level, in_sigma = jax.jit(jax.grad(chance, (0, 1)))(0.3, 1.0)
    exact = lambda sigma: norm.sf(0.3 / sigma / np.sqrt(1 - np.exp(-2)))
    assert np.isnan(in_level)
    np.testing.assert_allclose(in_sigma, jax.grad(exact)(1.0), rtol=5e-2)


@pytest.mark.study
def test_a_plan_that_serves_only_the_value_gives_no_wrong_derivative():
    def mean(c, **plan):
        drift = lambda t, x, p: jnp.array([-x[0] + p * x[1], x[1] - x[1] ** 3])
        return jd.expectation(jd.SDE(drift, lambda t, x, p: 1.0, 2, c), first, 1.0, **plan)

    plan = mean(0.0, basis="monomial", order=8).plan
    value = lambda c: mean(c, plan=plan)([0.5, 0.5])
    np.testing.assert_allclose(jax.grad(value)(0.0), 0.32006, rtol=1e-4)  # An eager call searches again.
    found, slope = jax.jit(jax.value_and_grad(value))(0.0)
    assert abs(found - 0.5 / np.e) < 1e-9 and np.isnan(slope)


@pytest.mark.study
def test_a_parameter_without_effect_has_a_derivative_of_0():
    mean = lambda p: jd.expectation(models.ckls(gamma=0.75).replace(p), first, 1.0, center=1.0, radius=0.5)(1.2)
    slopes = jax.grad(mean)(models.ckls().params)
    expected = dict(kappa=-0.2 / np.e, theta=1 - 1 / np.e, sigma=0, gamma=0)
    np.testing.assert_allclose(jax.tree.leaves(slopes), jax.tree.leaves(expected), rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_delta_and_gamma():
    price = jd.expectation(GBM, lambda x: jnp.maximum(x[0] - 1.05, 0), 1.0, **SPOT)
    exact = lambda spot: spot * call(1.05 / spot)
    for derivative in (jax.grad, second):
        np.testing.assert_allclose(derivative(lambda spot: price(spot))(0.95), derivative(exact)(0.95), rtol=1e-4)


def test_a_slope_that_the_order_does_not_resolve_is_refused():
    """The value is nearly all in a constant, so that a coarse series meets its tolerance."""
    u = jd.expectation(models.ornstein_uhlenbeck(), lambda x: 100 + jnp.cos(3 * x[0]), 0.3, order=16)
    with pytest.raises(jd.AccuracyError, match="starting point"):
        jax.grad(lambda x: u(x))(0.5)
    value, slope = jax.jit(jax.value_and_grad(lambda x: u(x)))(0.5)
    assert abs(value - 100) < 1 and np.isnan(slope)
