"""With JAX left in float32, an eager fit is as good as in float64, and a traced one is right or fails."""

import exact_series
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdual as jd

OU = jd.models.ornstein_uhlenbeck()
STEPS = np.arange(2000)
XS = exact_series.ou(0.5 * STEPS)
CASES = {
    "a narrow range far from 0": (0.5 * STEPS, 300 + 0.02 * XS),
    "hours in seconds": (3600.0 * STEPS, XS),
    "hours in seconds since 1970": (1.7e9 + 3600.0 * STEPS, XS),
}


@pytest.fixture(autouse=True)
def float32():
    with jax.enable_x64(False):
        yield


def autoregression(gap, xs):
    slope, intercept = np.polyfit(xs[:-1] - xs[0], xs[1:] - xs[0], 1)
    kappa, noise = -np.log(slope) / gap, np.var(xs[1:] - slope * xs[:-1])
    return dict(kappa=kappa, theta=xs[0] + intercept / (1 - slope), sigma=np.sqrt(2 * kappa * noise / (1 - slope**2)))


def assert_near(est, expected, errors):
    assert est.ok
    for name, value in expected.items():
        assert abs(float(est.params[name]) - value) < errors * est.stderr[name]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_an_eager_fit_is_the_autoregression(case):
    ts, xs = CASES[case]
    assert_near(jd.estimate(OU, ts, xs), autoregression(ts[1] - ts[0], xs), 1e-2)
    assert not jax.config.jax_enable_x64


@pytest.mark.study
@pytest.mark.parametrize("method", ["dual", "exact"])
def test_a_traced_fit_is_right_or_names_float32(method):
    fit = jax.jit(lambda ts, xs: jd.estimate(OU, ts, xs, method))
    rng, answered = np.random.default_rng(0), 0
    for _ in range(30):
        gap, level = 10 ** rng.uniform(-3, 4), 10 ** rng.uniform(0, 7)
        origin = gap * 10 ** rng.uniform(0, 7)
        est = jax.device_get(fit(origin + gap * STEPS, level + XS))
        if est.ok:
            assert_near(est, autoregression(gap, level + XS), 0.25)
            answered += 1
        else:
            assert "float32" in est.message
    assert answered >= 5


@pytest.mark.slow
def test_traced_whole_numbers_keep_their_gaps():
    est = jax.jit(lambda ts: jd.estimate(OU, ts, XS, "exact"))(1_700_000_000 + 60 * STEPS)
    assert_near(est, autoregression(60, XS), 0.1)


def test_data_that_float32_has_already_spoilt_are_refused():
    with pytest.raises(ValueError, match="times are too large for float32"):
        jd.estimate(OU, (1.7e9 + 300 * STEPS).astype(np.float32), XS)
    with pytest.raises(ValueError, match="observations are too large for float32"):
        jd.estimate(OU, 0.5, (300 + 1e-4 * XS).astype(np.float32))
    assert_near(jd.estimate(OU, (4e6 + STEPS).astype(np.float32), XS), autoregression(1, XS), 1e-2)


def test_a_traced_model_that_reads_a_time_too_large_for_float32_fails():
    sde = jd.SDE(lambda t, x, p: p["size"] * jnp.sin(t) - x, lambda t, x, p: p["sigma"], 1, dict(size=1.0, sigma=1.0))
    est = jax.jit(lambda xs: jd.estimate(sde, 1.7e9 + 0.5 * STEPS, xs, "euler"))(XS)
    assert not est.ok and "times are too large" in est.message


@pytest.mark.study
def test_the_plan_and_the_model_of_an_eager_fit_serve_float32():
    sde, ts = jd.models.double_well(), 0.5 * np.arange(500)
    panel = np.asarray(jd.simulate(sde, 1.0, ts, key=jax.random.key(0), paths=2, dt=0.01))
    plan = jd.estimate(sde, ts, panel).plan
    fits = jax.vmap(lambda xs: jd.estimate(sde, ts, xs, plan=plan))(panel)
    est = jd.estimate(sde, ts, panel[0], plan=plan)
    assert fits.ok.all() and fits.params["a"].dtype == np.float32
    assert_near(jax.tree.map(lambda a: a[0], fits), est.params, 0.2)
    assert jd.simulate(est.sde, 1.0, ts[:3], key=jax.random.key(0), dt=0.01).dtype == np.float32
