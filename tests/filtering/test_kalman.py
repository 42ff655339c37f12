import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.signal
import scipy.stats
import statsmodels.api as sm
from hidden_references import FIRST, jointly_normal

import jaxdual as jd

NILE = sm.datasets.nile.load().data.volume.to_numpy()
LEVEL = jd.SDE(lambda t, x, p: 0 * x, lambda t, x, p: p["level"], 1, dict(level=38.0, noise=120.0))
LINEAR = lambda **params: jd.SDE(lambda t, x, p: p["a"] @ x + p["b"], lambda t, x, p: p["noise"], 3, params)
TWO_OF_THREE = jd.observe.gaussian(lambda t, x, p: p["seen"] @ x, lambda t, x, p: p["scale"])


def test_the_nile_has_its_published_variances_and_a_profile_like_scipys():
    est = jd.estimate(LEVEL.replace(level=10.0, noise=10.0), 1.0, NILE, observation=FIRST)
    np.testing.assert_allclose([est.params["noise"] ** 2, est.params["level"] ** 2], [15099, 1469.1], rtol=1e-4)

    peer = sm.tsa.UnobservedComponents(NILE, "llevel", use_exact_diffuse=True, loglikelihood_burn=1)
    for level in est.confidence_interval()["level"]:
        cost = lambda noise, level=level: -peer.loglikeobs([noise**2, level**2])[1:].sum()
        fall = est.log_likelihood + scipy.optimize.minimize_scalar(cost, (100, 130)).fun
        assert 2 * fall == pytest.approx(scipy.stats.chi2.ppf(0.95, 1), abs=0.1)
    assert "profile" in str(est) and "No test rejects" in str(est)


def test_a_flat_start_matches_statsmodels_with_a_hidden_slope_and_gaps():
    ys = np.where(np.isin(np.arange(100), [0, 2, 40, 41, 99]), np.nan, NILE)
    trend = jd.SDE(lambda t, x, p: jnp.array([x[1], 0]), lambda t, x, p: jnp.array([30.0, 2.0]), 2, dict(noise=120.0))
    peer = sm.tsa.statespace.MLEModel(ys, k_states=2, initialization="diffuse")
    peer["design"], peer["obs_cov"], peer["transition"] = [[1, 0]], [[120.0**2]], [[1, 1], [0, 1]]
    peer["selection"], peer["state_cov"] = np.eye(2), [[900 + 4 / 3, 2], [2, 4]]
    expected = peer.ssm.smooth()
    assert jd.log_likelihood(trend, 1.0, ys, observation=FIRST).value == pytest.approx(
        expected.llf_obs[4:].sum(), abs=1e-8
    )
    states = jd.smooth(trend, 1.0, ys, observation=FIRST)
    np.testing.assert_allclose(states.mean, expected.smoothed_state.T, rtol=1e-7, atol=1e-7)
    np.testing.assert_allclose(states.covariance, expected.smoothed_state_cov.transpose(2, 0, 1), rtol=1e-6)


@pytest.mark.parametrize("seed", range(6))
def test_random_linear_models_match_the_joint_normal_law(seed):
    rng = np.random.default_rng(seed)
    a = (rng.normal(size=(3, 3)) - 3 * np.eye(3)) * 10 ** rng.uniform(-1, 1)
    params = dict(a=a, b=rng.normal(size=3), noise=rng.normal(size=(3, 2)), seen=rng.normal(size=(2, 3)))
    scale, ts = [0.0, 1e-4, 0.5][seed % 3], np.cumsum(rng.uniform(0.2, 1, 25))
    ys = np.where(rng.uniform(size=(25, 2)) < 0.25, np.nan, rng.normal(size=(25, 2)))
    value, mean, covariance = jointly_normal(a, params["b"], params["noise"], ts, params["seen"], scale, ys)
    sde = LINEAR(**params, scale=scale)
    assert jd.log_likelihood(sde, ts, ys, observation=TWO_OF_THREE).value == pytest.approx(value, rel=1e-9)
    states = jd.smooth(sde, ts, ys, observation=TWO_OF_THREE)
    np.testing.assert_allclose(states.mean, mean, atol=1e-7)
    np.testing.assert_allclose(states.covariance, covariance, atol=1e-8)


def test_dates_series_and_forecasts_give_what_plain_numbers_do():
    rng, ou = np.random.default_rng(0), jd.models.ornstein_uhlenbeck(kappa=0.1)
    seen, days = (
        jd.observe.gaussian(lambda t, x, p: x, 0.5),
        [np.sort(rng.choice(60, n, replace=False)) for n in (9, 14)],
    )
    days = [own - own[0] for own in days]
    ys = [pd.Series(rng.normal(size=len(own))) for own in days]
    dates, at = [pd.Timestamp("2020-02-01") + pd.to_timedelta(own, "D") for own in days], np.array([70.0, 0.5])
    options = dict(observation=seen, initial=jd.Normal(1.0, 2.0), time_unit="day")
    states = jd.smooth(ou, dates, ys, at=pd.Timestamp("2020-02-01") + pd.to_timedelta(at, "D"), **options)
    total, one = 0, np.ones((1, 1))
    for series, (own, values) in enumerate(zip(days, ys, strict=True)):
        ts = np.union1d(own, at)
        padded = pd.Series(values.to_numpy(), own).reindex(ts).to_numpy()[:, None]
        value, mean, covariance = jointly_normal(-0.1 * one, [0.0], one, ts, one, 0.5, padded, (one[0], 2 * one))
        total += value
        np.testing.assert_allclose(states.mean[series], mean[np.searchsorted(ts, at)], atol=1e-9)
        np.testing.assert_allclose(states.covariance[series], covariance[np.searchsorted(ts, at)], atol=1e-9)
    assert jd.log_likelihood(ou, dates, ys, **options).value == pytest.approx(total, abs=1e-9)


def test_a_forced_model_matches_its_closed_form():
    ts, xs = 0.7 * np.arange(30), np.random.default_rng(0).normal(size=30)
    sde = jd.SDE(lambda t, x, p: jnp.sin(t) - x, lambda t, x, p: 1.0, 1)
    rest = xs - (np.sin(ts) - np.cos(ts)) / 2
    expected = scipy.stats.norm.logpdf(rest[1:], np.exp(-0.7) * rest[:-1], np.sqrt(-np.expm1(-1.4) / 2)).sum()
    assert jd.log_likelihood(sde, ts, xs).value == pytest.approx(expected, abs=1e-6)


def test_a_linear_model_needs_no_plan_under_jit_vmap_and_grad():
    value = lambda level: jd.log_likelihood(LEVEL.replace(level=level), 1.0, NILE, observation=FIRST).value
    levels = np.array([20.0, 60.0])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(value)))(levels)
    np.testing.assert_allclose(values, [value(level) for level in levels], rtol=1e-12)
    np.testing.assert_allclose(
        slopes, [(value(level + 1e-3) - value(level - 1e-3)) / 2e-3 for level in levels], rtol=1e-6
    )


@pytest.mark.study
def test_fits_under_vmap_match_eager_ones_and_a_bad_member_fails_alone():
    panel = np.stack([NILE, NILE[::-1] / 2, np.where(np.arange(100) == 5, np.inf, NILE)])
    fits = jax.vmap(lambda ys: jd.estimate(LEVEL, 1.0, ys, observation=FIRST))(panel)
    assert fits.ok.tolist() == [True, True, False]
    eager = jd.estimate(LEVEL, 1.0, panel[1], observation=FIRST)
    np.testing.assert_allclose(fits.last[1], eager.last, rtol=1e-5)
    np.testing.assert_allclose(
        np.array(fits.confidence_interval()["level"])[:, 1], eager.confidence_interval()["level"], rtol=1e-3
    )


def test_the_entries_of_partly_missing_rows_count_without_an_observation():
    rng, ts = np.random.default_rng(0), 0.5 * np.arange(60)
    sde = jd.SDE(lambda t, x, p: p["rate"] * jnp.array([x[1] - x[0], -x[1]]), lambda t, x, p: 1.0, 2, dict(rate=1.0))
    xs = np.array(jd.simulate(sde, [0, 0], ts, key=jax.random.key(0), dt=0.01, paths=1)[0])
    xs[np.arange(1, 60), rng.integers(0, 2, 59)] = np.nan  # Only the first row is whole.
    later, first = np.vstack([[np.nan] * 2, xs[1:]]), (xs[0], np.zeros((2, 2)))
    a = np.array([[-1.0, 1], [0, -1]])
    cost = lambda rate: -jointly_normal(rate * a, np.zeros(2), np.eye(2), ts, np.eye(2), 0, later, first)[0]
    best, est = scipy.optimize.minimize_scalar(cost, (0.5, 1.5), tol=1e-5), jd.estimate(sde, ts, xs)
    assert est.params["rate"] == pytest.approx(best.x, rel=1e-4) and est.log_likelihood == pytest.approx(-best.fun)


def test_measurement_noise_is_named_and_then_fitted():
    rng, ts = np.random.default_rng(0), 0.1 * np.arange(4000)
    xs = scipy.signal.lfilter([np.sqrt(-np.expm1(-0.2) / 2)], [1, -np.exp(-0.1)], rng.normal(size=4000))
    ys, ou = xs + 0.25 * rng.normal(size=4000), jd.models.ornstein_uhlenbeck()
    assert "observation=" in str(jd.estimate(ou, ts, ys, "exact"))
    noisy = jd.SDE(ou.drift, ou.diffusion, 1, ou.params | {"noise": 0.5})
    est = jd.estimate(noisy, ts, ys, observation=FIRST)
    assert abs(est.params["kappa"] - 1) < 3 * est.stderr["kappa"] < 0.4 and "No test rejects" in str(est)
    ys[7] = -999
    with pytest.warns(RuntimeWarning, match="row 7"):
        assert not jd.estimate(noisy, ts, ys, observation=FIRST).ok
