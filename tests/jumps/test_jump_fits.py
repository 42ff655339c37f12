"""Likelihoods and fits of models with jumps."""

import jax
import numpy as np
import pytest
from cases.jumps import merton_model
from scipy import optimize, stats

import jaxdual as jd

KEY, TIMES, COUNTS = jax.random.key(0), np.arange(200.0), np.arange(60)
IMMIGRATION = jd.reactions("X", {"-> X": "k", "X ->": "g"}, dict(k=2.0, g=0.2))


def transitions(k=2.0, g=0.2):
    """Over one unit of time the survivors are binomial, and the newcomers are Poisson."""
    survivors = stats.binom.pmf(COUNTS, COUNTS[:, None], np.exp(-g))
    return survivors @ stats.poisson.pmf(COUNTS - COUNTS[:, None], -k / g * np.expm1(-g))


@pytest.fixture(scope="module")
def counts():
    rng, table, found = np.random.default_rng(0), transitions(), [10]
    for _ in TIMES[1:]:
        found.append(rng.choice(COUNTS, p=table[found[-1]]))
    return np.array(found)


@pytest.mark.slow
def test_counts_are_fitted_by_their_exact_likelihood(counts):
    cost = lambda p: -np.log(transitions(*p)[counts[:-1], counts[1:]]).sum()
    best = optimize.minimize(cost, [2.0, 0.2], method="Nelder-Mead", options=dict(xatol=1e-7, fatol=1e-9))
    found = jd.estimate(IMMIGRATION.replace(k=0.5, g=0.6), TIMES, counts)
    np.testing.assert_allclose([found.params["k"], found.params["g"]], best.x, rtol=2e-3)
    assert found.log_likelihood == pytest.approx(-best.fun, abs=1e-3)


@pytest.mark.slow
def test_noisy_counts_are_filtered_as_a_hidden_markov_chain(counts):
    ys, seen = np.random.default_rng(1).poisson(0.7 * counts), jd.observe.poisson(lambda t, x, p: 0.7 * x)
    law, total = stats.poisson.pmf(COUNTS, 10), 0.0
    for y in ys:
        joint = law * stats.poisson.pmf(y, 0.7 * COUNTS)
        total, law = total + np.log(joint.sum()), joint / joint.sum() @ transitions()
    assert jd.log_likelihood(IMMIGRATION, TIMES, ys, observation=seen).value == pytest.approx(total, abs=1e-3)
    states = jd.smooth(IMMIGRATION, TIMES, ys, observation=seen)
    assert states.mean[-1, 0] == pytest.approx(joint @ COUNTS / joint.sum(), abs=1e-3)
    assert ((states.mean - counts[:, None]) / states.deviation).std() == pytest.approx(1, abs=0.2)


@pytest.mark.study
def test_a_long_series_of_few_counts_stays_with_the_master_equation():
    ys, seen = np.random.default_rng(2).poisson(7, 5000), jd.observe.poisson(lambda t, x, p: 0.7 * x)
    assert "Master equation" in repr(jd.log_likelihood(IMMIGRATION, 1.0, ys, observation=seen).plan)


@pytest.mark.study
def test_merton_s_likelihood_is_a_poisson_mixture():
    sde, ts, n = (
        merton_model(rate=0.05, sigma=0.2, intensity=20.0, mean=0.0, spread=0.05),
        TIMES / 252,
        COUNTS[:12, None],
    )
    prices = np.asarray(jd.simulate(sde, 100.0, ts, key=KEY, dt=1e-4))[:, 0]
    returns = stats.norm((0.03 - 20 * np.expm1(0.05**2 / 2)) / 252, np.sqrt(0.04 / 252 + n * 0.05**2))
    densities = (stats.poisson.pmf(n, 20 / 252) * returns.pdf(np.diff(np.log(prices)))).sum(0) / prices[1:]
    assert jd.log_likelihood(sde, ts, prices).value == pytest.approx(np.log(densities).sum(), abs=1e-2)


@pytest.mark.study
def test_a_network_learns_rate_constants(counts):
    estimator = jd.train_estimator(IMMIGRATION, dict(k=(1, 4), g=(0.1, 0.5)), 10, TIMES, key=KEY, paths=4000)
    found = estimator(counts[:, None])
    for name, truth in IMMIGRATION.params.items():
        assert abs(found.params[name] - truth) < found.upper[name] - found.lower[name] < truth
