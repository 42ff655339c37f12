"""Options under stochastic volatility, against the integral of Heston's characteristic function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from textbook import everyday

import jaxdual as jd
from jaxdual.bases.waves import Payoff, Readout, summed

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


@pytest.mark.study
def test_discounted_calls_and_puts_on_a_region_at_two_times():
    rate, times, x = 0.05, [0.5, 2.0], np.array([[0.04, 100.0], [0.05, 104.0], [0.025, 97.0]])
    for sign in (1, -1):
        payoff = lambda x, sign=sign: jnp.maximum(sign * (x[1] - STRIKES), 0)
        u = jd.expectation(heston(rate=rate), payoff, times, center=x[0], radius=[0.02, 8], discount=rate)
        strikes = [STRIKES * np.exp(-rate * t) for t in times]
        parity = lambda spot, k, sign=sign: (k - spot) * (sign < 0)
        truth = [[call(*at, t, k) + parity(at[1], k) for t, k in zip(times, strikes, strict=True)] for at in x]
        assert u.plan.basis == "fourier"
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
def test_a_plan_serves_other_parameters_but_not_a_model_that_lacks_the_invariance():
    x0, payoff = np.array([0.04, 100.0]), lambda x: jnp.maximum(x[1] - 110, 0)
    ask = lambda xi, power, **plan: jd.expectation(heston(xi, power), payoff, 1.0, center=x0, radius=0, **plan)
    plan = ask(XI, 1.0).plan
    planned = jax.jit(lambda xi, power: ask(xi, power, plan=plan)(x0))
    np.testing.assert_allclose(planned(0.5, 1.0), call(*x0, 1.0, 110.0, 0.5), rtol=1e-4)
    assert np.isnan(planned(0.5, 0.9))


def test_waves_are_refused_for_a_model_that_has_no_invariance():
    with pytest.raises(ValueError, match="doesn't depend on"):
        jd.expectation(jd.models.van_der_pol(), jnp.sum, 1.0, basis="fourier")


@pytest.mark.parametrize("speed", [0.0, 0.6])
def test_interpolated_frequencies_sum_to_a_spreading_and_moving_normal_density(speed):
    """A fast drift turns each wave by nearly two radians more than the last, which no interpolation can follow."""
    xi, at, width, noise = np.linspace(-1, 1, 2048, endpoint=False), np.linspace(-0.63, 0.03, 23), 0.004, 0.006
    normal = lambda x, deviation: np.exp(-((x / deviation) ** 2) / 2) / deviation
    payoff = Payoff(xi, normal(xi, width)[:, None, None] / len(xi), np.zeros(()), np.zeros(()))
    matrices = np.array([0, speed, noise**2 / 2]).reshape(3, 1, 1)
    values, solved = jax.jit(summed)(matrices, payoff, np.ones(1), Readout(at, np.ones((1, 1))), 1e-6, np.inf)
    truth = normal(at + speed, np.hypot(width, noise))
    np.testing.assert_allclose(values.ravel(), truth, atol=3e-6 * truth.max())
    assert (solved < 120) == (speed == 0)
