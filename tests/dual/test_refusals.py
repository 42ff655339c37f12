"""Right, or refused; and mistakes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate

import jaxdual as jd
from jaxdual import models

first, square = lambda x: x[0], lambda x: x[0] ** 2
scalar = lambda drift, noise, **options: jd.SDE(lambda t, x, p: drift(x), lambda t, x, p: noise(x), 1, **options)


def test_the_papers_method_is_refused_where_it_diverges():
    options = dict(basis="monomial", order=11, radius=0.1)
    with pytest.raises(jd.AccuracyError, match="estimated error") as caught:
        jd.expectation(models.double_well(), square, 1.0, **options)
    assert jd.plot.convergence(caught.value).lines
    lifted = jd.expectation(models.double_well(), square, 1.0, rtol=None, **options)
    np.testing.assert_allclose(lifted(0.0), 9.975, atol=1e-3)
    assert lifted.error(0.0) > 9.975 - 0.775


def test_a_point_outside_the_region_needs_its_own_estimate():
    u = jd.expectation(models.double_well(), square, 0.1, radius=0.5)
    np.testing.assert_allclose(u(0.6), jd.expectation(models.double_well(), square, 0.1, rtol=1e-7)(0.6), atol=4e-5)
    with pytest.raises(jd.AccuracyError, match="outside the region"):
        u([0.0, 30.0])
    np.testing.assert_allclose(jax.jit(lambda x: u(x))(jnp.array([0.0, 30.0])), [0.108345091, np.nan], atol=4e-5)


@pytest.mark.slow
def test_a_clamp_that_paths_cross_is_kept():
    _, covariance = jd.moments(scalar(lambda x: 1 - x, lambda x: jnp.sqrt(1 + jnp.maximum(x, 0))), jnp.inf)(0.5)
    np.testing.assert_allclose(covariance, 1.022, atol=5e-4)


def test_a_domain_reflects():
    sde = scalar(lambda x: -x, lambda x: 1.0, domain=(0, None))
    np.testing.assert_allclose(jd.expectation(sde, first, jnp.inf)(0.5), np.pi**-0.5, rtol=1e-4)


@pytest.mark.slow
def test_a_well_behind_a_barrier_is_not_missed():
    sde = scalar(lambda x: x - x**3 - 0.05, lambda x: 0.2)
    weight = lambda x, k: x**k * np.exp(50 * (x**2 / 2 - x**4 / 4 - 0.05 * x))
    expected = np.divide(*(scipy.integrate.quad(weight, -3, 3, (k,), points=(-1, 1))[0] for k in (1, 0)))
    np.testing.assert_allclose(jd.expectation(sde, first, jnp.inf, center=1.0, radius=0.1)(1.0), expected, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sde, f, t, cause",
    [
        (scalar(lambda x: x**3, lambda x: 0.1), first, 1.0, "explode"),
        (models.ckls(gamma=1.2), square, 0.01, "infinite"),
        (models.geometric_brownian_motion(), lambda x: jnp.exp(x[0]), 0.01, "infinite"),
        (models.ornstein_uhlenbeck(), lambda x: jnp.exp(x[0] ** 2), jnp.inf, "vouched"),
        (models.ornstein_uhlenbeck(kappa=-1.0), square, jnp.inf, "vouched"),
        (jd.SDE(lambda t, x, p: jnp.sin(x), lambda t, x, p: 1.0, 11), first, 0.1, "sin"),
    ],
)
def test_what_has_no_answer_is_refused(sde, f, t, cause):
    with pytest.raises(jd.AccuracyError, match=cause):
        jd.expectation(sde, f, t)


@pytest.mark.study
def test_float32_is_right_or_says_how_to_turn_float64_on():
    with jax.enable_x64(False):
        u = jd.expectation(models.double_well(), square, 1.0)
        assert u(0.5).dtype == jnp.float32
        np.testing.assert_allclose(u(0.5), 0.832897158, atol=1e-4)
        far = lambda sigma: models.ornstein_uhlenbeck(theta=1e3, sigma=sigma)
        mean = lambda sigma, **options: jd.moments(far(sigma), 5.0, **options)(0.0)[0][0]
        assert jax.grad(mean)(0.01) == 0
        with pytest.raises(jd.AccuracyError, match="jax_enable_x64"):
            jax.grad(mean)(0.01, basis="monomial")


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda: jd.expectation(models.van_der_pol(), first, -1.0), "negative time"),
        (lambda: jd.expectation(models.van_der_pol(), first, np.nan), "NaN"),
        (lambda: jd.expectation(models.van_der_pol(), first, 1.0, center=[0, 0, 0]), "`center`"),
        (lambda: jd.expectation(models.van_der_pol(), first, 1.0, radius=-1), "`radius`"),
        (lambda: jd.expectation(models.van_der_pol(), first, 1.0, basis="wavelet"), "`basis`"),
        (lambda: jd.expectation(models.van_der_pol(), lambda x: x[2], 1.0), "index"),
        (lambda: jd.expectation(models.van_der_pol(), "x", 1.0), "`f`"),
        (lambda: jd.expectation(models.cir(), first, 1.0, center=-5.0), "domain"),
        (lambda: jd.expectation(models.lorenz96(), first, 1.0, order=17, truncation="axis"), "too large for memory"),
        (lambda: jd.generator(models.lorenz63(), order=300), "too large for memory"),
    ],
)
def test_mistakes_are_named_before_anything_compiles(call, cause, compilations):
    with compilations() as names, pytest.raises((ValueError, TypeError), match=cause):
        call()
    assert not names


def test_points_of_the_wrong_shape():
    with pytest.raises(ValueError, match=r"\(\.\.\., 2\)"):
        jd.expectation(models.heston(), first, 1.0)([1.0, 2.0, 3.0])


@pytest.mark.study
def test_a_plan_for_a_short_time_does_not_erase_a_later_oscillation():
    sde, options = jd.SDE(lambda t, x, p: jnp.array([x[1], -x[0]]), lambda t, x, p: 0.02, 2), dict(atol=1e-2)
    plan = jd.expectation(sde, first, 0.5, basis="legendre", order=16, **options).plan
    u = jax.jit(lambda t: jd.expectation(sde, first, t, plan=plan, **options))(120.0)
    assert not u.ok or abs(u([1.0, 0.0]) - np.cos(120)) < 1e-2
    assert abs(u.evaluate([0.3, 0.0]) - 0.3 * np.cos(120)) < 0.05


def test_fast_growth_that_uses_up_its_fuel_is_no_explosion():
    drift = lambda t, x, p: jnp.array([1 - 2.5 * x[0] + x[0] ** 2 * x[1], 1.5 * x[0] - x[0] ** 2 * x[1]])
    u = jd.expectation(jd.SDE(drift, lambda t, x, p: 0.0, 2), first, 0.1, center=1.0, radius=0.5)
    flow = scipy.integrate.solve_ivp(lambda t, x: np.asarray(drift(t, x, None)), (0, 0.1), [1.0, 1.0], rtol=1e-9)
    np.testing.assert_allclose(u([1.0, 1.0]), flow.y[0, -1], rtol=1e-4)
    with pytest.raises(jd.AccuracyError, match="explode"):  # Here the second variable only looks on.
        jd.expectation(jd.SDE(lambda t, x, p: jnp.array([x[0] ** 2, -(x[0] ** 3)]), lambda t, x, p: 0.1, 2), first, 2.0)
