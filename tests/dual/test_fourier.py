"""Options under stochastic volatility, against the integral of Heston's characteristic function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats
from textbook import everyday

import jaxdual as jd
from jaxdual.bases.payoff import Payoff, transformed
from jaxdual.bases.waves import MOST_FREQUENCIES, Readout, summed

KAPPA, THETA, XI, RHO = 2.0, 0.06, 0.7, -0.6
STRIKES = np.array([85.0, 100.0, 115.0])


def heston(xi=XI, power=1.0, rate=0.0):
    """The variance comes first here, and the price second."""

    def noise(t, x, p):
        v, local = jnp.sqrt(x[0]), 100 * (x[1] / 100) ** p["power"]
        return v * jnp.array([[p["xi"], 0.0], [RHO * local, (1 - RHO**2) ** 0.5 * local]])

    drift = lambda t, x, p: jnp.array([KAPPA * (THETA - x[0]), rate * x[1]])
    return jd.SDE(drift, noise, 2, dict(xi=xi, power=power))


def call(v, spot, t, strikes=STRIKES, xi=XI):
    return spot / 100 * everyday.heston_call(KAPPA, THETA, xi, RHO, v, t, strikes * 100 / spot)


@pytest.mark.parametrize(
    "basis", [pytest.param(None, marks=pytest.mark.slow), pytest.param("fourier", marks=pytest.mark.study)]
)
def test_discounted_calls_and_puts_on_a_region_at_two_times(basis):
    rate, times, x = 0.05, [0.5, 2.0], np.array([[0.04, 100.0], [0.05, 104.0], [0.025, 97.0]])
    for sign in (1, -1):
        payoff = lambda x, sign=sign: jnp.maximum(sign * (x[1] - STRIKES), 0)
        u = jd.expectation(heston(rate=rate), payoff, times, center=x[0], radius=[0.02, 8], discount=rate, basis=basis)
        strikes = [STRIKES * np.exp(-rate * t) for t in times]
        parity = lambda spot, k, sign=sign: (k - spot) * (sign < 0)
        truth = [[call(*at, t, k) + parity(at[1], k) for t, k in zip(times, strikes, strict=True)] for at in x]
        assert u.plan.basis == (basis or "affine")
        np.testing.assert_allclose(u(x), truth, rtol=2e-4)


@pytest.mark.study
def test_a_digital_option_and_the_greeks():
    x0, step = np.array([0.04, 100.0]), 1e-3
    digital = jd.expectation(heston(), lambda x: x[1] > 105, 1.0, center=x0, radius=0)(x0)
    np.testing.assert_allclose(digital, -np.diff(call(*x0, 1.0, 105 + np.array([-step, step]))) / 2 / step, rtol=1e-4)

    def price(xi, strike, v, spot):
        x = jnp.array([v, spot])
        return jd.expectation(heston(xi), lambda x: jnp.maximum(x[1] - strike, 0), 1.0, center=x, radius=0)(x)

    at, truth = np.array([XI, 105.0, 0.04, 100.0]), lambda xi, strike, v, spot: call(v, spot, 1.0, strike, xi)
    slopes = [(truth(*(at + move)) - truth(*(at - move))) / 2 / move.sum() for move in np.diag(1e-4 * at)]
    np.testing.assert_allclose(jax.grad(price, (0, 1, 3))(*at), np.delete(slopes, 2), rtol=2e-4)


@pytest.mark.study
@pytest.mark.parametrize("basis", ["affine", "fourier"])
def test_a_plan_serves_other_parameters_but_not_a_model_that_lacks_the_invariance(basis):
    x0, payoff = np.array([0.04, 100.0]), lambda x: jnp.maximum(x[1] - 110, 0)
    ask = lambda xi, power, **plan: jd.expectation(heston(xi, power), payoff, 1.0, center=x0, radius=0, **plan)
    plan = ask(XI, 1.0, basis=basis).plan
    planned = jax.jit(lambda xi, power: ask(xi, power, plan=plan)(x0))
    np.testing.assert_allclose(planned(0.5, 1.0), call(*x0, 1.0, 110.0, 0.5), rtol=1e-4)
    assert np.isnan(planned(0.5, 0.9))


@pytest.mark.slow
def test_a_call_under_vasiceks_rate_has_mertons_price():
    """An affine model whose second variable is normal, and also discounts."""
    a, b, eta, sigma, rho, t, r0 = 0.4, 0.05, 0.02, 0.25, 0.3, 5.0, 0.03
    drift = lambda t, x, p: jnp.array([x[1] * x[0], a * (b - x[1])])
    noise = lambda t, x, p: jnp.array([[sigma * x[0], 0.0], [rho * eta, (1 - rho**2) ** 0.5 * eta]])
    x0, payoff = np.array([100.0, r0]), lambda x: jnp.maximum(x[0] - STRIKES, 0)
    u = jd.expectation(jd.SDE(drift, noise, 2), payoff, t, center=x0, radius=0, discount=lambda t, x, p: x[1])

    duration = lambda s: -np.expm1(-a * s) / a
    of_rate = integrate.quad(lambda s: (eta * duration(s)) ** 2, 0, t)[0]
    bond = np.exp(-b * t - (r0 - b) * duration(t) + of_rate / 2)
    deviation = np.sqrt(sigma**2 * t + of_rate + 2 * rho * sigma * eta * integrate.quad(duration, 0, t)[0])
    d = np.log(100 / (STRIKES * bond)) / deviation + deviation / 2
    assert u.plan.basis == "affine"
    np.testing.assert_allclose(u(x0), 100 * stats.norm.cdf(d) - STRIKES * bond * stats.norm.cdf(d - deviation), 1e-6)


def nearly_heston(bend=0.0, floor=0.0, theta=THETA, xi=XI):
    """In the logarithm of the price. Its variance has a drift that may `bend`, and may be reflected at a `floor`."""
    drift = lambda t, x, p: jnp.array([-x[1] / 2, KAPPA * (theta - x[1]) - bend * x[1] ** 2])
    noise = lambda t, x, p: jnp.sqrt(x[1]) * jnp.array([[1.0, 0.0], [RHO * xi, (1 - RHO**2) ** 0.5 * xi]])
    return jd.SDE(drift, noise, 2, domain=((None, floor), (None, None)))


@pytest.mark.slow
def test_the_closed_form_is_right_or_gives_nothing():
    x0 = np.array([0.0, 0.04])
    payoff = lambda x, tilt: jnp.maximum(jnp.exp(x[0]) - 1, 0) + tilt * x[1]
    ask = lambda sde, tilt, **plan: jd.expectation(sde, lambda x: payoff(x, tilt), 1.0, center=x0, radius=0, **plan)
    plan = ask(nearly_heston(), 0.0).plan
    price = jax.jit(lambda bend, theta, tilt: ask(nearly_heston(bend, theta=theta), tilt, plan=plan)(x0))
    np.testing.assert_allclose(100 * price(0.0, THETA, 0.0), call(0.04, 100.0, 1.0, 100.0), rtol=1e-7)
    assert np.isnan([price(1e-3, THETA, 0.0), price(0.0, -0.01, 0.0), price(0.0, THETA, 1e-3)]).all()
    with pytest.raises(jd.AccuracyError):
        ask(nearly_heston(floor=0.02), 0.0, basis="affine")
    with pytest.raises(ValueError, match="linear in the other variable"):
        ask(nearly_heston(bend=1.0), 0.0, basis="affine")


@pytest.mark.study
def test_a_derivative_that_leaves_the_affine_models_is_taken_by_other_means():
    x0, step = np.array([0.0, 0.04]), 0.1

    def price(bend, tilt, **options):
        payoff = lambda x: jnp.maximum(jnp.exp(x[0]) - 1, 0) + tilt * x[1]
        return jd.expectation(nearly_heston(bend, xi=0.3), payoff, 1.0, center=x0, radius=0, **options)(x0)

    in_bend = np.dot([-1.5, 2, -0.5], [price(n * step, 0.0, rtol=1e-6) for n in range(3)]) / step
    np.testing.assert_allclose(jax.grad(price, 0)(0.0, 0.0), in_bend, rtol=1e-3)
    np.testing.assert_allclose(jax.grad(price, 1)(0.0, 0.0), THETA + (0.04 - THETA) * np.exp(-KAPPA), rtol=1e-4)


def test_the_waves_of_a_payoff_with_close_kinks_are_its_integrals():
    kinks = np.array([0.3, -0.41, 0.301, 0.5, np.inf])  # Two share a panel, and one lies on the edge of a panel.
    band = lambda xi, low, high: jnp.where((xi > low) & (xi < high), 1.0, 0.0)
    f = lambda xi: (band(xi, -0.41, 0.5) + band(xi, 0.3, 0.301))[None, None]
    with jax.numpy_dtype_promotion("standard"):
        found = jax.jit(lambda kinks: transformed(f, kinks, jnp.zeros(()), 64))(kinks)
    k = np.pi * np.arange(1, 64)
    between = lambda low, high: (np.exp(-1j * k * low) - np.exp(-1j * k * high)) / (1j * k)
    truth = np.append(0.911 / 2, between(-0.41, 0.5) + between(0.3, 0.301))
    np.testing.assert_allclose(found.coefficients.ravel(), truth, atol=1e-9)


def test_waves_are_refused_for_a_model_that_has_no_invariance():
    with pytest.raises(ValueError, match="doesn't depend on"):
        jd.expectation(jd.models.van_der_pol(), jnp.sum, 1.0, basis="fourier")


@pytest.mark.parametrize("speed", [0.0, 0.6])
def test_interpolated_frequencies_sum_to_a_spreading_and_moving_normal_density(speed):
    """A fast drift turns each wave by nearly two radians more than the last, which no interpolation can follow."""
    at, width, noise, k = np.linspace(-0.63, 0.03, 23), 0.004, 0.006, np.arange(MOST_FREQUENCIES)
    normal = lambda x, deviation: np.exp(-((x / deviation) ** 2) / 2) / deviation
    waves = np.where(k == 0, 1, 2) * np.sqrt(np.pi / 2) * np.exp(-((np.pi * k * width) ** 2) / 2)
    payoff = Payoff(waves.astype(complex)[:, None, None], np.zeros(()), np.zeros(()))
    matrices = np.array([0, speed, noise**2 / 2]).reshape(3, 1, 1)
    values, solved = jax.jit(summed)(matrices, payoff, np.ones(1), Readout(at, np.ones((1, 1))), 1e-6, np.inf)
    truth = normal(at + speed, np.hypot(width, noise))
    np.testing.assert_allclose(values.ravel(), truth, atol=3e-6 * truth.max())
    assert (solved < 120) == (speed == 0)
