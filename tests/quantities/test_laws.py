"""Densities, correlations and spectra, against closed forms."""

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from cases import exits, laws
from cases.judging import judge
from scipy import special, stats

import jaxdual as jd

matplotlib.use("Agg")
first = lambda x: x[0]


@pytest.mark.parametrize("sigma", [0.3, 1.0], ids=["Feller's condition holds", "it fails"])
def test_a_square_root_law_is_right_up_to_its_edge(sigma):
    scale = -(sigma**2) * np.expm1(-1) / 4
    law, p = (
        stats.ncx2(0.8 / sigma**2, 0.3 / np.e / scale, scale=scale),
        jd.density(jd.models.cir(1.0, 0.2, sigma), 1.0, 0.3),
    )
    y, levels = np.geomspace(1e-40, 1, 60), np.array([1e-3, 0.05, 0.5, 0.99])
    np.testing.assert_allclose(p(y), law.pdf(y), rtol=1e-4, atol=1e-7)
    np.testing.assert_allclose(p.cdf(y), law.cdf(y), atol=1e-6)
    np.testing.assert_allclose(p.quantile(levels), law.ppf(levels), rtol=1e-4)
    assert (p(np.linspace(-1, 30, 2000)) >= 0).all() and p(-0.1) == 0 and p.cdf(np.inf) == 1 and p.absorbed == 0
    assert jd.plot.density(p).get_ylabel() == "density" and "ok=True" in repr(p)


@pytest.mark.slow
def test_absorbed_paths_leave_the_density_and_stay_in_the_distribution():
    t, y = np.array([0.5, 2.0]), np.linspace(0, 4, 9)[:, None]
    p = jd.density(exits.wiener(0.0, 1.0, (0, None)), t, jd.Normal(1.0, 0.01))
    near, image = stats.norm(1, (t + 0.01) ** 0.5), stats.norm(-1, (t + 0.01) ** 0.5)
    np.testing.assert_allclose(p(y), near.pdf(y) - image.pdf(y), atol=1e-6)
    np.testing.assert_allclose(p.absorbed, 2 * near.cdf(0), rtol=1e-6)
    np.testing.assert_allclose(p.cdf(y[:, 0]), near.cdf(y) + image.sf(y), atol=1e-6)
    assert p.quantile(0.3)[0] > 0 == p.quantile(0.3)[1]


@pytest.mark.study
def test_a_pendulum_has_boltzmanns_law_however_often_it_turns():
    drift, noise = lambda t, x, p: jnp.array([x[1], -0.5 * x[1] - jnp.sin(x[0])]), lambda t, x, p: jnp.array([0.0, 1.0])
    sde = jd.SDE(drift, noise, 2, domain=((-np.pi, None), (np.pi, None)), boundary="periodic")
    p, y = jd.density(sde, jnp.inf, rtol=1e-3), np.random.default_rng(0).normal(size=(50, 2)) * [9, 1]
    of_angle = np.exp(np.cos(y[:, 0])) / (2 * np.pi * special.i0(1))
    np.testing.assert_allclose(p(y), of_angle * stats.norm.pdf(y[:, 1]), atol=1e-4)
    np.testing.assert_allclose(p.marginal(0)(y[:, 0]), of_angle, atol=1e-4)
    np.testing.assert_allclose(p.quantile(0.975, axis=1), 1.959964, rtol=1e-3)
    assert jd.plot.density(p, axis=(0, 1)).get_ylabel() == "$x_{2}$"


@pytest.mark.study
def test_a_quantile_has_its_derivative_under_jit():
    reflected = lambda mu: jd.SDE(lambda t, x, p: p, lambda t, x, p: 1.0, 1, mu, domain=(0, 1))
    plan, exact = jd.density(reflected(1.0), jnp.inf).plan, lambda mu: jnp.log1p(0.9 * jnp.expm1(2 * mu)) / (2 * mu)
    found = lambda mu: jd.density(reflected(mu), jnp.inf, 0.5, plan=plan).quantile(0.9)
    np.testing.assert_allclose(jax.jit(jax.value_and_grad(found))(1.2), jax.value_and_grad(exact)(1.2), rtol=1e-5)


@pytest.mark.slow
def test_the_earlier_function_of_a_correlation_is_the_first():
    """Brownian motion with a drift round a ring: Cov(cos X₀, sin X_lag) = exp(−|lag| / 2) sin(2 lag) / 2."""
    sde = jd.SDE(lambda t, x, p: 2.0, lambda t, x, p: 1.0, 1, domain=(0, 2 * np.pi), boundary="periodic")
    lags = np.array([-1.0, 0.0, 0.3, 4.0])
    found = jd.correlation(sde, lambda x: jnp.cos(x[0]), lags, lambda x: jnp.sin(x[0]))
    np.testing.assert_allclose(found.value, np.exp(-abs(lags) / 2) * np.sin(2 * lags) / 2, atol=1e-6)
    assert found.ok and jd.plot.correlation(found).get_xlabel() == "lag"


@pytest.mark.slow
def test_a_model_without_a_stationary_law_is_told_so():
    with pytest.raises(jd.AccuracyError, match="no stationary law"):
        jd.density(jd.SDE(lambda t, x, p: 0.0, lambda t, x, p: 1.0, 1), jnp.inf)
    with pytest.raises(jd.AccuracyError, match="no stationary law"):
        jd.spectrum(jd.models.geometric_brownian_motion(0.0, 0.3), first, 1.0)


@pytest.mark.study
def test_a_limit_that_takes_beyond_1e80_is_not_confused_with_the_long_wait_for_it():
    """Extinction is certain, and a symmetric law has half of its mass in each well."""
    logistic = jd.SDE(lambda t, x, p: x * (1 - x), lambda t, x, p: 0.05 * jnp.sqrt(x), 1)
    for call, exact in [
        (lambda: jd.expectation(logistic, first, jnp.inf, center=1.0, radius=0, effort=0.1)(1.0), 0),
        (lambda: jd.density(jd.models.double_well(sigma=0.04), jnp.inf, 1.0, effort=0.1).cdf(0.0), 0.5),
    ]:
        assert judge(call, np.array([exact]), 1e-4).outcome != "wrong"


@pytest.mark.slow
@pytest.mark.parametrize(
    "draw",
    [laws.wells, laws.washboard, laws.oscillator, exits.fixation, exits.extinction],
    ids=lambda draw: draw.__name__,
)
def test_closed_forms_hold_for_seeded_parameters(draw):
    seeds = [1] if draw is laws.oscillator else [0, 1]
    assert [draw(np.random.default_rng(seed)).outcome for seed in seeds] == ["right"] * len(seeds)


def test_mistakes_are_named_before_anything_is_solved():
    cir, forced = jd.models.cir(), jd.SDE(lambda t, x, p: jnp.sin(t) - x, lambda t, x, p: 1.0, 1)
    for call, message in [
        (lambda: jd.density(cir, 1.0, -0.1), "outside the model's domain"),
        (lambda: jd.density(cir, 1.0), "`x0` is needed"),
        (lambda: jd.density(cir, [0.0, 1.0], 0.1), "later than `t0`"),
        (lambda: jd.correlation(forced, first, 1.0), "no stationary law"),
        (lambda: jd.correlation(cir, first, [[1.0]]), "`lags`"),
        (lambda: jd.correlation(cir, first, 1.0, lambda x: [x[0], 1.0]), "same shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
