import exact_series
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import van_der_pol_paths
from scipy import linalg, stats

import jaxdual as jd
from jaxdual.analysis.lattice import Lattice
from jaxdual.bases import SteppedPlan
from jaxdual.estimation.bundle_fit import Bundles
from jaxdual.estimation.patches import Patches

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


@pytest.mark.slow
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
    jd.estimate(CIR, TS, xs), jd.estimate(CIR, TS, xs)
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


@pytest.mark.slow
def test_the_double_well_is_recovered_where_euler_fails(well):
    guess = jd.models.double_well(a=5.0, b=0.2, sigma=5.0)
    est = jd.estimate(guess, *well)
    for name, value in est.params.items():
        assert abs(value - 1) < 3 * est.stderr[name] < 0.2
    assert min(est.residual_tests().values()) > 1e-3
    assert jd.estimate(guess, *well, "euler").params["a"] < 0.2


@pytest.mark.slow
def test_moments_that_are_not_accurate_are_refused(well):
    sde = jd.models.double_well()
    plan = jd.moments(sde, 0.5, basis="monomial", order=4, rtol=None).plan
    with pytest.raises(jd.AccuracyError, match="conditional moments"):
        jd.estimate(sde, *well, plan=plan)


@pytest.mark.study
def test_a_start_beyond_the_expansion_is_served_by_a_bundle(well):
    ts, xs = well
    sde = jd.models.double_well()
    plan = jd.estimate(sde, ts, xs).plan
    far = [np.asarray(jd.simulate(sde, 30.0, ts[:2], key=jax.random.key(seed), dt=1e-4)) for seed in range(3)]
    series, times = [xs[0], *far], [ts, *[ts[:2]] * 3]
    est, on_bundles = (jd.estimate(sde, times, series, plan=own) for own in (plan, Bundles()))
    assert est.omitted == 0 and est.transitions == len(ts) + 2 and np.abs(est.residuals[-1]) < 4
    assert_near(est, on_bundles.params)


@pytest.mark.slow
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


def assert_near(est, params):
    """Bundles of paths may move an estimate by about a tenth of its standard error."""
    assert all(abs(est.params[name] - value) < 0.15 * est.stderr[name] for name, value in params.items())


@pytest.mark.slow
def test_a_time_dependent_model():
    # X − A sin t is an Ornstein–Uhlenbeck process.
    ts = TS[:200]
    xs = exact_series.ou(ts, theta=0.0) + 2 * np.sin(ts)
    drift = lambda t, x, p: p["kappa"] * (p["size"] * jnp.sin(t) - x) + p["size"] * jnp.cos(t)
    sde = jd.SDE(drift, lambda t, x, p: p["sigma"], 1, dict(kappa=1.0, size=1.0, sigma=1.0))
    density = lambda size, **p: exact_series.ou_log_density(ts, xs - size * np.sin(ts), theta=0, **p)
    assert_near(jd.estimate(sde, ts, xs), exact_series.maximise(density, sde.params)[0])


@pytest.mark.slow
def test_gmm_on_exact_moments_accepts_the_true_model_and_rejects_a_wrong_one():
    ts = np.arange(5000.0)
    xs = exact_series.cir(ts)
    est = jd.estimate(CIR, ts, xs, "gmm")
    assert est.j_dof == 5 and est.j_p_value > 0.01
    assert all(abs(est.params[name] - truth) < 3 * est.stderr[name] for name, truth in CIR.params.items())
    assert jd.estimate(CIR, ts, 3 + exact_series.ou(ts), "gmm").j_p_value < 1e-3


@pytest.mark.slow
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


@pytest.mark.study
def test_van_der_pol_is_recovered_along_its_heavy_tail(compilations):
    xs, sde = van_der_pol_paths.draw(1.0, 1.0, 0.5, 12_000, 1, seed=1)[0], jd.models.van_der_pol(epsilon=5.0, nu=0.2)
    est = jd.estimate(sde, 0.5, xs)
    assert isinstance(est.plan, Patches) and est.omitted == 0
    for name, value in est.params.items():
        assert abs(value - 1) < 3 * est.stderr[name] < 0.05
    # Each residual stays in its own row, and those far out are standard too.
    assert np.array_equal(est.starts[1:][np.isfinite(est.times[1:])], xs[:-1][np.isfinite(est.times[1:])])
    far = est.residuals[np.abs(est.starts[:, 0]) > 8]
    assert len(far) > 200 and np.allclose(far.T @ far / len(far), np.eye(2), atol=4 * (2 / len(far)) ** 0.5)

    jd.estimate(sde, 0.5, xs, plan=est.plan)
    with compilations() as names:
        again = jd.estimate(sde, 0.5, xs, plan=est.plan)
    assert not names and again.omitted == 0
    assert again.params == pytest.approx(est.params, abs=2e-3)


@pytest.mark.slow
def test_under_vmap_a_strip_between_the_nodes_of_a_patch_is_not_overlooked():
    noise = lambda t, x, p: p["sigma"] * (1 - p["dip"] * jnp.exp(-((x / 0.3) ** 16)))
    sde, ts = jd.SDE(lambda t, x, p: -x, noise, 1, dict(sigma=2.0, dip=0.0)), SPACINGS["random"][:200] / 5
    xs = exact_series.ou(ts, theta=0.0)
    # So wide a patch has no node in the strip, and neither have its checks.
    layout = SteppedPlan("hermite", Lattice(1, 20, "total"), projected=True)
    plan = Patches(layout, (((-np.inf, 0.0), (np.inf, np.inf)),), (((0.0,), (5.0,)),))
    fits = jax.vmap(lambda dip: jd.estimate(sde.replace(dip=dip), ts, xs, fixed="dip", plan=plan))(jnp.array([0, 0.7]))
    assert fits.ok.tolist() == [True, False]
    density = lambda sigma: exact_series.ou_log_density(ts, xs, 1.0, 0.0, sigma)
    assert fits.params["sigma"][0] == pytest.approx(
        exact_series.maximise(density, dict(sigma=1.0))[0]["sigma"], rel=1e-5
    )


ROTOR = jd.SDE(
    lambda t, x, p: jnp.array([0.5, p["pull"] * jnp.sin(x[0])]),
    lambda t, x, p: jnp.array([p["spin"], 0.3]),
    2,
    dict(pull=2.0, spin=1.0),
)


def rotor_log_density(ts, xs, pull, spin):
    """The angle X₁ is a Brownian motion, so E[exp(ikX₁)] grows at a known rate, and X₂ integrates its sine."""
    gaps, z = np.diff(ts)[:, None], np.exp(1j * xs[:-1, :1])
    rate, double = (0.5j * k - (k * spin) ** 2 / 2 for k in (1, 2))
    nodes, weights = np.polynomial.legendre.leggauss(12)
    s = gaps * (nodes + 1) / 2
    integral = lambda values: pull * gaps[:, 0] * (values @ weights) / 2
    mean, cross = integral((z * np.exp(rate * s)).imag), spin**2 * integral(s * (z * np.exp(rate * s)).real)
    square = pull * integral(((1 - z**2 * np.exp(double * s)) * np.expm1(rate * (gaps - s)) / rate).real)
    first, second = spin**2 * gaps[:, 0], 0.09 * gaps[:, 0] + square - mean**2
    e = np.diff(xs, axis=0) - np.column_stack([0.5 * gaps[:, 0], mean])
    det = first * second - cross**2
    quadratic = (second * e[:, 0] ** 2 - 2 * cross * e[:, 0] * e[:, 1] + first * e[:, 1] ** 2) / det
    return -(quadratic + np.log(det)) / 2 - np.log(2 * np.pi)


@pytest.mark.slow
def test_a_wandering_angle_at_random_times_agrees_with_its_closed_form():
    ts = np.random.default_rng(0).uniform(0.1, 0.7, 250).cumsum()
    xs = np.asarray(jd.simulate(ROTOR, [0.0, 0.0], ts, key=jax.random.key(0), dt=0.005))
    assert np.ptp(xs[:, 0]) > 10 * np.pi
    params, log_likelihood = exact_series.maximise(lambda **p: rotor_log_density(ts, xs, **p), ROTOR.params)
    est = jd.estimate(ROTOR.replace(pull=0.4, spin=5.0), ts, xs)
    assert est.omitted == 0
    assert_near(est, params)
    assert est.log_likelihood == pytest.approx(log_likelihood, abs=1)
