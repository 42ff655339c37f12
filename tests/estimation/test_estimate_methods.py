import exact_series
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxdual as jd
from jaxdual.estimation.bessel import log_scaled_bessel
from jaxdual.estimation.laws import closed_form

TS = 0.5 * np.arange(1000)
OU, CIR = exact_series.ou(TS), exact_series.cir(TS)


def test_exact_ou_is_the_autoregression():
    slope, intercept = np.polyfit(OU[:-1], OU[1:], 1)
    kappa, noise = -np.log(slope) / 0.5, np.var(OU[1:] - slope * OU[:-1])
    expected = dict(kappa=kappa, theta=intercept / (1 - slope), sigma=np.sqrt(2 * kappa * noise / (1 - slope**2)))
    est = jd.estimate(jd.models.ornstein_uhlenbeck(), TS, OU, "exact")
    assert est.params == pytest.approx(expected, rel=1e-6)
    log_likelihood = exact_series.ou_log_density(TS, OU, **expected).sum()
    assert (est.log_likelihood, est.aic) == pytest.approx((log_likelihood, 6 - 2 * log_likelihood))
    assert est.bic == pytest.approx(3 * np.log(999) - 2 * log_likelihood)
    assert est.stderr["kappa"] == pytest.approx(np.sqrt((1 - slope**2) / 999) / slope / 0.5, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("sigma", [0.05, 0.5, 1.8])  # the last reaches zero
def test_exact_cir_agrees_with_scipy(sigma):
    xs = exact_series.cir(TS, sigma=sigma)
    density = lambda **p: exact_series.cir_log_density(TS, xs, **p)
    params, log_likelihood = exact_series.maximise(density, dict(kappa=1, theta=1, sigma=sigma))
    est = jd.estimate(jd.models.cir(), TS, xs, "exact")
    assert est.params == pytest.approx(params, rel=1e-5)
    assert est.log_likelihood == pytest.approx(log_likelihood, abs=1e-6)


def test_bessel_function_agrees_with_scipy():
    q, z = np.meshgrid([-0.99, -0.5, 0, 0.3, 3, 17, 24.9, 25.1, 60], np.geomspace(1e-2, 1e6, 200))
    np.testing.assert_allclose(jax.jit(log_scaled_bessel)(q, z), np.log(special.ive(q, z)), rtol=0, atol=1e-9)


def test_exact_geometric_brownian_motion_has_a_lognormal_likelihood():
    returns = np.random.default_rng(0).normal(0.01, 0.1, 999)
    xs = np.exp(np.cumsum([0, *returns]))
    est = jd.estimate(jd.models.geometric_brownian_motion(), TS, xs, "exact")
    assert est.params == pytest.approx(dict(mu=2 * returns.mean() + returns.var(), sigma=(2 * returns.var()) ** 0.5))
    expected = stats.lognorm.logpdf(xs[1:], returns.std(), scale=xs[:-1] * np.exp(returns.mean())).sum()
    assert est.log_likelihood == pytest.approx(expected)


def test_a_name_alone_does_not_earn_a_closed_form():
    ou = jd.models.ornstein_uhlenbeck()
    impostor = jd.SDE(lambda t, x, p: -p["kappa"] * x**3, ou.diffusion, 1, ou.params, name=ou.name)
    assert closed_form(ou) is not None and closed_form(impostor) is None


def test_euler_is_least_squares_with_robust_errors():
    import statsmodels.api as sm

    design = 0.5 * np.column_stack([OU[:-1] ** 0, -OU[:-1]])
    regression = sm.OLS(np.diff(OU), design).fit(cov_type="HC0")
    sde = jd.SDE(lambda t, x, p: p[0][0] - p[0][1] * x, lambda t, x, p: p[1], 1, (np.zeros(2), 1.0))
    est = jd.estimate(sde, TS, OU, "euler")
    assert est.names == ("params[0][0]", "params[0][1]", "params[1]")
    np.testing.assert_allclose(est.params[0], regression.params, rtol=1e-6)
    np.testing.assert_allclose(est.stderr[0], regression.bse, rtol=1e-5)
    np.testing.assert_allclose(np.transpose(est.confidence_interval(0.9)[0]), regression.conf_int(0.1), rtol=1e-5)
    assert est.log_likelihood == pytest.approx(regression.llf)


@pytest.mark.slow
def test_euler_with_correlated_noise_time_and_stratonovich_drift():
    rng, ts = np.random.default_rng(0), 0.1 * np.arange(300)
    xs = np.exp(0.1 * rng.normal(size=(300, 2)).cumsum(0))
    noise = lambda t, x, p: x[:, None] * jnp.array([[p["a"], 0], [p["b"], p["c"]]])
    guess = dict(mu=0.0, a=1.0, b=0.0, c=1.0)
    sde = jd.SDE(lambda t, x, p: p["mu"] * jnp.sin(t) * x, noise, 2, guess, calculus="stratonovich")

    def density(mu, a, b, c):
        covariance = np.array([[a * a, a * b], [a * b, b * b + c * c]])
        error = xs[1:] / xs[:-1] - 1 - 0.1 * (mu * np.sin(ts[:-1, None]) + np.diag(covariance) / 2)
        return stats.multivariate_normal.logpdf(error, cov=0.1 * covariance) - np.log(xs[:-1]).sum(1)

    params, log_likelihood = exact_series.maximise(density, dict(mu=0.1, a=0.3, b=0.1, c=0.3))
    est = jd.estimate(sde, ts, xs, "euler")
    assert est.params == pytest.approx(params, abs=1e-5)
    assert est.log_likelihood == pytest.approx(log_likelihood)


def test_gmm_on_euler_moments_agrees_with_statsmodels():
    from statsmodels.sandbox.regression.gmm import GMM

    class Conditions(GMM):
        def momcond(self, params):
            kappa, sigma, theta = params
            e = np.diff(CIR) - kappa * (theta - CIR[:-1]) * 0.5
            errors = e, e**2 - sigma**2 * CIR[:-1] * 0.5
            return np.column_stack([error * CIR[:-1] ** k for error in errors for k in (0, 1)])

    options = dict(maxiter=6, optim_method="nm", optim_args=dict(disp=0, xtol=1e-8, ftol=1e-14, maxiter=5000))
    model = Conditions(CIR[1:], np.eye(999, 3), None, k_moms=4, k_params=3)
    peer = model.fit([1, 0.5, 1], wargs=dict(centered=False), **options)
    est = jd.estimate(jd.models.cir(), TS, CIR, "gmm", moments="euler", instruments=1)
    np.testing.assert_allclose(est.last, peer.params, rtol=1e-3)
    np.testing.assert_allclose(np.diag(est.covariance) ** 0.5, peer.bse, rtol=1e-2)
    assert (est.j_statistic, est.j_p_value, est.j_dof) == pytest.approx(peer.jtest(), rel=2e-2)
    assert "Hansen's J" in est.summary()


def test_fixed_parameters_and_bounds():
    sde = jd.models.ornstein_uhlenbeck()
    density = lambda **p: exact_series.ou_log_density(TS, OU, kappa=0.5, **p)
    params, _ = exact_series.maximise(density, dict(theta=1, sigma=1))
    held = jd.estimate(sde, TS, OU, "exact", fixed={"kappa": 0.5})
    bounded = jd.estimate(sde, TS, OU, "exact", bounds={"kappa": (0, 0.5)})
    for est in (held, bounded):
        assert est.ok and est.sde.params == pytest.approx(params | {"kappa": 0.5}, rel=1e-5)
    assert held.stderr["kappa"] == 0 and "fixed" in held.summary()
    assert np.isnan(bounded.stderr["kappa"]) and "at its bound" in bounded.summary()
    assert bounded.stderr["sigma"] == pytest.approx(held.stderr["sigma"], rel=1e-4)


def test_one_entry_of_an_array_can_be_fixed():
    sde = jd.SDE(lambda t, x, p: 0 * x, lambda t, x, p: p["nu"], 2, {"nu": np.array([3.0, 1.0]), "label": "walk"})
    est = jd.estimate(sde, TS, np.column_stack([OU, CIR]), "euler", fixed="nu[0]")
    np.testing.assert_allclose(est.params["nu"], [3, np.sqrt(2 * np.mean(np.diff(CIR) ** 2))], rtol=1e-6)
    assert est.names == ("nu[1]",) and est.params["label"] == "walk" and "nu[1]" in est.summary()


@pytest.mark.study
def test_a_sign_that_has_no_effect_is_that_of_the_guess():
    model = lambda **p: jd.SDE(lambda t, x, p: p["pull"] * x + p["push"], lambda t, x, p: p["sigma"], 1, p)
    fit = lambda guess: jd.estimate(model(pull=guess[0], push=guess[1], sigma=guess[2]), TS, OU, "euler")
    slope, intercept = np.polyfit(OU[:-1], np.diff(OU) / 0.5, 1)
    sigma = np.std(np.diff(OU) - 0.5 * slope * OU[:-1]) / 0.5**0.5
    rng = np.random.default_rng(0)
    guesses = rng.choice([-1, 1], (40, 3)) * 10 ** rng.uniform(-1.5, 1.5, (40, 3))
    batch, positive = jax.vmap(fit)(guesses), fit([-1.0, 0.5, 0.7])
    for i, guess in enumerate(guesses):
        signs = np.array([1, 1, np.sign(guess[2])])
        for est in (fit(guess), jax.tree.map(lambda a, i=i: a[i], batch)):
            np.testing.assert_allclose(est.last, signs * [slope, intercept, sigma], rtol=1e-5)
            np.testing.assert_allclose(est.covariance, np.outer(signs, signs) * positive.covariance, rtol=1e-3)


def test_a_column_of_a_noise_matrix_keeps_its_sign_as_a_whole():
    steps = np.random.default_rng(0).normal(size=(1000, 2)) @ np.array([[1.0, -0.7], [0.0, 0.3]])
    root = np.linalg.cholesky(steps[1:].T @ steps[1:] / 999)
    noise = lambda t, x, p: jnp.array([[p[0], 0], [p[1], p[2]]])
    for a, c in 10 ** np.random.default_rng(0).uniform(-1.5, 1.5, (30, 2)):
        est = jd.estimate(jd.SDE(lambda t, x, p: 0 * x, noise, 2, np.array([a, 0, c])), 1.0, steps.cumsum(0), "euler")
        np.testing.assert_allclose(est.params, root[np.tril_indices(2)], rtol=1e-5)


@pytest.mark.slow
def test_the_summary_says_when_the_model_does_not_fit():
    sde, ts = jd.models.ornstein_uhlenbeck(), 0.1 * np.arange(8000)
    clean = exact_series.ou(ts)
    assert "No test rejects" in jd.estimate(sde, ts, clean, "exact").summary()
    noisy = clean + 0.3 * clean.std() * np.random.default_rng(1).normal(size=8000)
    text = " ".join(jd.estimate(sde, ts, noisy, "exact").summary().split())
    assert "does not fit" in text and "measurement noise" in text
    tests = jd.estimate(sde, ts, exact_series.cir(ts), "exact").residual_tests()
    assert tests["diffusion"] < 1e-6 < tests["autocorrelation"]


def test_the_plot_shows_the_residuals():
    import matplotlib

    matplotlib.use("Agg")
    from jaxdual.plot.residuals import residuals

    est = jd.estimate(jd.models.ornstein_uhlenbeck(), TS, OU, "exact")
    by_time, by_state, _ = residuals(est)
    error = OU[1:] - np.polyval(np.polyfit(OU[:-1], OU[1:], 1), OU[:-1])
    np.testing.assert_allclose(by_time.lines[0].get_data(), [TS[:-1], error / error.std()], atol=1e-5)
    np.testing.assert_allclose(by_state.lines[0].get_xdata(), OU[:-1])
