"""A solve sees where its paths go, and what happens on the faces, also with a plan made for other parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

import jaxdual as jd
from jaxdual import models

first = lambda x: x[0]
scalar = lambda drift, noise, **options: jd.SDE(lambda t, x, p: drift(x), lambda t, x, p: noise(x), 1, **options)
FELLER = scalar(lambda x: 0 * x, jnp.sqrt, domain=(0, None))
NEAR = dict(center=0.5, radius=0.1)


def black_scholes(spot, strike, deviation):
    d = np.log(spot / strike) / deviation + deviation / 2
    return spot * stats.norm.cdf(d) - strike * stats.norm.cdf(d - deviation)


def test_a_plan_for_a_calm_market_prices_a_far_call():
    def call(sigma, strike, **plan):
        payoff = lambda x: jnp.maximum(x[0] - strike, 0)
        return jd.expectation(models.geometric_brownian_motion(0, sigma), payoff, 0.25, center=100, radius=5, **plan)

    price = call(0.4, 150.0, plan=call(0.05, 100.0).plan)(100.0)
    np.testing.assert_allclose(price, black_scholes(100, 150, 0.2), rtol=1e-4)


@pytest.mark.study
def test_a_plan_for_little_noise_sees_a_far_threshold():
    def above(sigma, level, **plan):
        return jd.expectation(models.ornstein_uhlenbeck(sigma=sigma), lambda x: x[0] > level, 1.0, **plan)

    plan, expected = above(0.2, 0.0).plan, stats.norm.sf(3, scale=4 * np.sqrt((1 - np.exp(-2)) / 2))
    np.testing.assert_allclose(above(4.0, 3.0, plan=plan)(0.0), expected, rtol=1e-4)
    members = jax.vmap(lambda sigma, level: above(sigma, level, plan=plan)(0.0))
    np.testing.assert_allclose(members(jnp.array([4.0, 0.2]), jnp.array([3.0, 0.0])), [expected, 0.5], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, dict(basis="hermite", order=32), dict(basis="monomial", order=16)], ids=str)
def test_a_plan_for_a_short_time_does_not_miss_a_far_well(options):
    sde, region = scalar(lambda x: x - x**3 - 0.05, lambda x: 0.15), dict(center=1.0, radius=0.05)
    plan = jd.expectation(sde, first, 0.5, **region, **options).plan
    weight = lambda x, k: x**k * np.exp(2 / 0.15**2 * (x**2 / 2 - x**4 / 4 - 0.05 * x))
    expected = np.divide(*(integrate.quad(weight, -3, 3, (k,), points=(-1, 1))[0] for k in (1, 0)))
    value = jax.jit(lambda t: jd.expectation(sde, first, t, plan=plan, **region)(1.0))(1e11)
    assert np.isnan(value) or abs(value - expected) < 1e-4


@pytest.mark.slow
def test_a_payoff_beyond_the_walls_is_not_answered_with_0():
    """The model is too stiff for the particles to reach the time at which it moves."""
    sde = jd.SDE(lambda t, x, p: 1e4 * (10 * t**8 - x), lambda t, x, p: 10.0, 1)
    with pytest.raises(jd.AccuracyError, match="beyond"):
        jd.expectation(sde, lambda x: x[0] > 8, 1.0, radius=0.1, order=24)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sde, f, t, exact",
    [
        (FELLER, lambda x: x[0] == 0, 1.0, np.exp(-1)),
        (FELLER, lambda x: x[0] > 1e-8, 1.0, -np.expm1(-1)),
        (scalar(lambda x: 0 * x, lambda x: jnp.sqrt(jnp.maximum(x, 0))), lambda x: x[0] > 0, 1.0, -np.expm1(-1)),
        (scalar(lambda x: 2 * x * (1 - x), lambda x: jnp.sqrt(x * (1 - x))), lambda x: x[0] >= 1, 50.0, 0.880797),
    ],
)
def test_mass_that_rests_on_a_face_is_counted(sde, f, t, exact):
    np.testing.assert_allclose(jd.expectation(sde, f, t, **NEAR)(0.5), exact, rtol=1e-5)
    with pytest.raises(jd.AccuracyError, match="rest on a face"):
        jd.expectation(sde, f, t, basis="legendre", order=40, **NEAR)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sde, f",
    [
        (models.cir(1.0, 1.0, 3.0), lambda x: x[0] > 1e-8),  # 1.3% of the paths are below it.
        (models.cir(1.0, 1.0, 3.0), lambda x: jnp.exp(-1e9 * x[0]) + x[0]),
    ],
)
def test_mass_that_crowds_against_a_face_is_not_overlooked(sde, f):
    with pytest.raises(jd.AccuracyError, match="crowd"):
        jd.expectation(sde, f, 40.0, center=1.0, radius=0.2)


def test_a_logarithm_is_no_step():
    u = jd.expectation(
        models.geometric_brownian_motion(0.0, 1.0), lambda x: jnp.log(x[0]), 20.0, center=1.0, radius=0.2
    )
    np.testing.assert_allclose(u(1.0), -10, rtol=1e-4)


@pytest.mark.slow
def test_mass_on_a_face_is_nan_when_traced():
    alive = lambda t: jd.expectation(FELLER, lambda x: x[0] > 0, t, **NEAR)
    assert not jax.jit(alive)(1.0).ok


@pytest.mark.study
def test_a_face_is_no_obstacle_where_f_is_continuous_or_no_mass_rests():
    laplace = jd.expectation(FELLER, lambda x: jnp.exp(-x[0]), 1.0, **NEAR)(0.5)
    np.testing.assert_allclose(laplace, np.exp(-0.5 / 1.5), rtol=1e-4)
    for sde in (models.geometric_brownian_motion(), models.cir(1.0, 0.1, 1.0)):
        np.testing.assert_allclose(jd.expectation(sde, lambda x: x[0] > 0, 1.0, **NEAR)(0.5), 1, rtol=1e-4)


@pytest.mark.slow
def test_certain_extinction_is_not_taken_for_a_stationary_law():
    logistic = scalar(lambda x: x * (1 - x), lambda x: 0.2 * jnp.sqrt(x), domain=(0, None))
    assert abs(jd.expectation(logistic, first, jnp.inf, center=1.0, radius=0.2)(1.0)) < 1e-12


@pytest.mark.study
def test_a_face_where_the_noise_vanishes_holds_the_path():
    cev = lambda power: scalar(lambda x: 0 * x, lambda x: jnp.maximum(x, 0) ** power, domain=(0, None))
    np.testing.assert_allclose(jd.expectation(cev(0.25), first, 1.0, **NEAR)(0.5), 0.5, rtol=1e-4)
    np.testing.assert_allclose(jd.expectation(cev(0.1), first, 1.0, **NEAR)(0.5), 0.5, rtol=1e-4)
    barrier = scalar(lambda x: 0 * x, lambda x: jnp.where(x > 90, 0.2 * x, 0), domain=(90, None))
    call = jd.expectation(barrier, lambda x: jnp.maximum(x[0] - 100, 0), 1.0, center=100)
    np.testing.assert_allclose(call(100.0), 6.4674, rtol=1e-4)


@pytest.mark.study
def test_a_region_far_wider_than_the_model_asks_for_a_radius():
    tiny, square = models.double_well(1, 1e18, 1e-9), lambda x: x[0] ** 2
    with pytest.raises(jd.AccuracyError, match="radius"):
        jd.expectation(tiny, square, 1.0)
    np.testing.assert_allclose(jd.expectation(tiny, square, 1.0, radius=1e-9)(5e-10), 8.32897e-19, rtol=1e-4)


bump = lambda y, width: jnp.exp(-((y / width) ** 2) / 2) / (width * np.sqrt(2 * np.pi))  # of unit area


@pytest.mark.slow
@pytest.mark.parametrize(
    "sde, f",
    [
        (models.ornstein_uhlenbeck(), lambda x: bump(x[0] - 0.3, 1e-5)),
        (models.ornstein_uhlenbeck(), lambda x: x[0] + 1e6 / jnp.cosh(1e6 * (x[0] - 0.3)) ** 2),
        (jd.SDE(lambda t, x, p: -x, lambda t, x, p: 1.0, 2), lambda x: 1 + bump(x - np.array([0.3, 0.1]), 1e-4).prod()),
        (scalar(lambda x: bump(x - 0.3, 1e-5) - x, lambda x: 1.0), first),
        (jd.SDE(lambda t, x, p: bump(t - 0.3141, 1e-7) - x, lambda t, x, p: 1.0, 1), first),
    ],
)
def test_a_spike_between_the_nodes_is_not_overlooked(sde, f):
    with pytest.raises(jd.AccuracyError, match="spike"):
        jd.expectation(sde, f, 1.0)


@pytest.mark.slow
def test_a_spike_is_answered_if_it_is_wide_or_its_edges_are_marked():
    def density(width, edge=100.0):
        f = lambda x: jnp.where((x[0] > 0.3 - edge) & (x[0] < 0.3 + edge), bump(x[0] - 0.3, width), 0)
        return jd.expectation(models.ornstein_uhlenbeck(), f, 1.0)(0.0)

    exact = lambda width: stats.norm.pdf(0.3, scale=np.sqrt((1 - np.exp(-2)) / 2 + width**2))
    np.testing.assert_allclose([density(0.02), density(1e-5, 1e-4)], [exact(0.02), exact(1e-5)], rtol=1e-4)
