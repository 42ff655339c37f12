import exact_series
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg, stats

import jaxdual as jd

TS = 0.5 * np.arange(1000)
OU, CIR = jd.models.ornstein_uhlenbeck(), jd.models.cir()
RNG = np.random.default_rng(0)
SPACINGS = {
    "even": TS,
    "weekdays": 0.2 * np.arange(1400)[np.arange(1400) % 7 < 5],
    "random": RNG.exponential(0.5, 1000).cumsum(),
    "random with a long hole": RNG.uniform(0.01, 0.1, 1000).cumsum() + 500 * (TS > 200),
}


def assert_same_fit(est, expected, errors=1e-2):
    """The estimates agree to a share `errors` of a standard error."""
    assert est.ok
    for name, value in expected.params.items():
        assert est.params[name] == pytest.approx(value, abs=errors * expected.stderr[name])
    assert est.stderr == pytest.approx(expected.stderr, rel=errors)


@pytest.mark.parametrize("spacing", SPACINGS)
def test_dual_equals_exact_for_ornstein_uhlenbeck(spacing):
    ts = SPACINGS[spacing]
    xs = exact_series.ou(ts)
    est, exact = jd.estimate(OU, ts, xs), jd.estimate(OU, ts, xs, "exact")
    assert_same_fit(est, exact)
    assert est.log_likelihood == pytest.approx(exact.log_likelihood, abs=1e-2)


def test_cir_from_wild_guesses_and_in_any_units(compilations):
    xs = exact_series.cir(TS)

    def density(kappa, theta, sigma):
        decay = np.exp(-0.5 * kappa)
        variance = sigma**2 * (1 - decay) / kappa * (xs[:-1] * decay + theta * (1 - decay) / 2)
        return stats.norm.logpdf(xs[1:], theta + (xs[:-1] - theta) * decay, variance**0.5)

    params, _ = exact_series.maximise(density, CIR.params)
    jd.estimate(CIR, TS, xs)
    with compilations() as names:
        for powers in np.ndindex(2, 2, 2):
            guess = {name: value * 5.0 ** (2 * k - 1) for (name, value), k in zip(params.items(), powers, strict=True)}
            assert jd.estimate(jd.models.cir(**guess), TS, xs).params == pytest.approx(params, rel=1e-5)
        decimal = jd.estimate(CIR, TS, xs / 100).params
    assert not names
    assert dict(decimal, theta=100 * decimal["theta"], sigma=10 * decimal["sigma"]) == pytest.approx(params, rel=1e-5)


@pytest.fixture(scope="module")
def well():
    ts, sde = 0.5 * np.arange(1000), jd.models.double_well()
    return ts, np.asarray(jd.simulate(sde, 1.0, ts, key=jax.random.key(0), paths=20, dt=0.002))


def test_the_double_well_is_recovered_where_euler_fails(well):
    guess = jd.models.double_well(a=5.0, b=0.2, sigma=5.0)
    est = jd.estimate(guess, *well)
    for name, value in est.params.items():
        assert abs(value - 1) < 3 * est.stderr[name] < 0.2
    assert min(est.residual_tests().values()) > 1e-3
    assert jd.estimate(guess, *well, "euler").params["a"] < 0.2


def test_moments_that_are_not_accurate_are_refused(well):
    sde = jd.models.double_well()
    plan = jd.moments(sde, 0.5, basis="monomial", order=4, rtol=None).plan
    with pytest.raises(jd.AccuracyError, match="conditional moments"):
        jd.estimate(sde, *well, plan=plan)


def test_a_start_beyond_the_expansion_is_left_out(well):
    ts, xs = well
    plan = jd.estimate(jd.models.double_well(), ts, xs).plan
    far = xs.copy()
    far[:3, 0] = 30.0
    est = jd.estimate(jd.models.double_well(), ts, far, plan=plan)
    far[:3, 0] = np.nan
    assert est.omitted == 3 and "were left out" in " ".join(est.summary().split())
    assert_same_fit(est, jd.estimate(jd.models.double_well(), ts, far, plan=plan))


def test_an_oscillator_with_noise_in_one_component():
    def law(stiffness, damping, sigma):  # by Van Loan's block exponential
        a = np.array([[0, 1], [-stiffness, -damping]])
        block = linalg.expm(0.5 * np.block([[-a, np.diag([0, sigma**2])], [0 * a, a.T]]))
        return block[2:, 2:].T, block[2:, 2:].T @ block[:2, 2:]

    truth, xs = dict(stiffness=4.0, damping=0.5, sigma=1.0), [np.zeros(2)]
    step, covariance = law(**truth)
    for noise in np.random.default_rng(0).multivariate_normal([0, 0], covariance, 999):
        xs.append(step @ xs[-1] + noise)
    xs = np.array(xs)
    density = lambda **p: stats.multivariate_normal.logpdf(xs[1:] - xs[:-1] @ law(**p)[0].T, cov=law(**p)[1])
    params, log_likelihood = exact_series.maximise(density, truth)
    drift = lambda t, x, p: jnp.array([x[1], -p["stiffness"] * x[0] - p["damping"] * x[1]])
    sde = jd.SDE(drift, lambda t, x, p: jnp.array([0, p["sigma"]]), 2, dict.fromkeys(truth, 1.0))
    est = jd.estimate(sde, TS, xs)
    assert est.params == pytest.approx(params, rel=1e-4)
    assert est.log_likelihood == pytest.approx(log_likelihood)


def test_a_time_dependent_model():
    # X − A sin t is an Ornstein–Uhlenbeck process.
    ts = TS[:200]
    xs = exact_series.ou(ts, theta=0.0) + 2 * np.sin(ts)
    drift = lambda t, x, p: p["kappa"] * (p["size"] * jnp.sin(t) - x) + p["size"] * jnp.cos(t)
    sde = jd.SDE(drift, lambda t, x, p: p["sigma"], 1, dict(kappa=1.0, size=1.0, sigma=1.0))
    density = lambda size, **p: exact_series.ou_log_density(ts, xs - size * np.sin(ts), theta=0, **p)
    assert jd.estimate(sde, ts, xs).params == pytest.approx(exact_series.maximise(density, sde.params)[0], rel=1e-4)


def test_gmm_on_exact_moments_accepts_the_true_model_and_rejects_a_wrong_one():
    ts = np.arange(5000.0)
    xs = exact_series.cir(ts)
    est = jd.estimate(CIR, ts, xs, "gmm")
    assert est.j_dof == 5 and est.j_p_value > 0.01
    assert all(abs(est.params[name] - truth) < 3 * est.stderr[name] for name, truth in CIR.params.items())
    assert jd.estimate(CIR, ts, 3 + exact_series.ou(ts), "gmm").j_p_value < 1e-3


def test_under_vmap_each_member_agrees_with_its_own_call():
    xs = exact_series.ou(TS, series=3)
    batched = jax.jit(jax.vmap(lambda x: jd.estimate(OU, TS, x)))
    holes = xs.copy()
    holes[1, np.random.default_rng(0).random(1000) < 0.3], holes[2] = np.nan, 1.0
    for data in (xs, holes):
        batch = jax.device_get(batched(data))
        for i in (0, 1):
            assert_same_fit(jax.tree.map(lambda a, i=i: a[i], batch), jd.estimate(OU, TS, data[i], "exact"), 1e-3)
    assert batch.ok.tolist() == [True, True, False]


def test_float32():
    xs = exact_series.cir(TS / 10, theta=0.05, sigma=0.1)
    expected = jd.estimate(CIR, TS / 10, xs)
    with jax.enable_x64(False):
        assert_same_fit(jd.estimate(CIR, (TS / 10).astype(np.float32), xs), expected, 0.05)
