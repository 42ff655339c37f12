import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.polynomial import legendre
from scipy.special import expit

import jaxdual as jd

KEY = jax.random.key(0)
OU, VAN_DER_POL = jd.models.ornstein_uhlenbeck(), jd.models.van_der_pol()
XS = np.linspace(-1, 1, 401)


def square(x):
    return x[-1] ** 2


def second_moment(x, t=1.0, kappa=1.0):
    """Equation (25) of Sugishita and Ohkubo."""
    return (x * np.exp(-kappa * t)) ** 2 - np.expm1(-2 * kappa * t) / (2 * kappa)


def ball(dim, count=5000):
    rng = np.random.default_rng(1)
    z = rng.normal(size=(count, dim))
    return z / np.linalg.norm(z, axis=1, keepdims=True) * rng.uniform(size=(count, 1)) ** (1 / dim)


def rms(array):
    return np.sqrt(np.mean(np.square(array)))


@pytest.fixture(scope="module")
def u():
    return jd.expectation(OU, square, 1.0)


@pytest.mark.slow
def test_van_der_pol_with_eight_units():
    u, truth = (jd.expectation(VAN_DER_POL, square, 0.1, radius=4.0, rtol=rtol) for rtol in (1e-4, 1e-7))
    angles = np.linspace(0, 2 * np.pi, 100, endpoint=False)
    polar = np.linspace(0, 1, 100)[:, None, None] * np.stack([np.cos(angles), np.sin(angles)], -1)
    fits = [jd.embed(u, hidden=8, key=jax.random.key(seed)) for seed in range(7)]
    for radius, limit in [(4, 4e-4), (1, 5e-6)]:
        values = truth(radius * polar)
        mse = lambda network: rms(network(radius * polar).astype(float) - values) ** 2  # noqa: B023
        errors = np.array([[mse(fit.network), mse(fit.network.astype("float32"))] for fit in fits])
        assert np.median(errors[:, 0]) <= limit
        assert np.all(errors[:, 1] < 2 * errors[:, 0])
    points = 4 * ball(2, 10_000).reshape(100, 100, 2)
    assert fits[0].ok and fits[0].error == pytest.approx(rms(fits[0].network(points) - truth(points)), rel=0.1)


def test_the_cost_is_a_sum_over_orthonormal_coefficients(u):
    fit = jd.embed(u, 4, key=KEY, focus=0, steps=2, ridge=1e-2)
    coefficients = lambda values: legendre.legfit(XS, values, 24) / np.sqrt(2 * np.arange(25) + 1)
    wanted, found = coefficients(second_moment(XS)), coefficients(fit.network(XS))
    assert fit.cost == pytest.approx(np.sum((wanted - found) ** 2) / np.sum(wanted[1:] ** 2), rel=1e-6)


@pytest.mark.parametrize("scale, shift", [(1e-9, 0), (1e9, 0), (1, 1e4)])
def test_units_do_not_matter(scale, shift):
    sde = jd.models.ornstein_uhlenbeck(theta=shift, sigma=scale)
    fit = jd.embed(jd.expectation(sde, lambda x: (x[0] - shift) ** 2, 1.0, center=shift, radius=scale), 4, key=KEY)
    np.testing.assert_allclose(fit.network(shift + scale * XS), scale**2 * second_moment(XS), rtol=1e-4)
    assert fit.relative_error < 1e-4


def test_a_constant_and_a_region_cut_by_the_domain():
    constant = jd.embed(jd.expectation(OU, lambda x: 0 * x[0] + 3, 1.0), 4, key=KEY)
    assert constant.ok and constant.relative_error < 1e-12
    np.testing.assert_allclose(constant.network(XS), 3)
    fit = jd.embed(jd.expectation(jd.models.geometric_brownian_motion(0.1, 0.2), square, 1.0), 4, key=KEY)
    assert fit.network.center == 0.5 and fit.network.radius == 0.5
    np.testing.assert_allclose(fit.network(np.abs(XS)), XS**2 * np.exp(0.24), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("hidden, activation", [(6, lambda z: jnp.exp(-(z**2))), ((5, 4), jnp.tanh)])
def test_several_times_and_outputs_of_unlike_size(hidden, activation):
    times = np.array([0.5, 1.0, 2.0])
    u = jd.expectation(OU, lambda x: jnp.array([1e6 * x[0], x[0] ** 2]), times)
    fit = jd.embed(u, hidden, key=KEY, activation=activation)
    values = fit.network(XS)
    assert values.shape == (401, 3, 2) and fit.network(0.5).shape == (3, 2) and fit.relative_error < 1e-4
    np.testing.assert_allclose(values[..., 0] / 1e6, XS[:, None] * np.exp(-times), atol=3e-4)
    np.testing.assert_allclose(values[..., 1], second_moment(XS[:, None], times), atol=3e-4)


def test_several_centres():
    fit = jd.embed([jd.expectation(OU, square, 1.0, center=c) for c in (-5.0, 5.0)], 4, key=KEY)
    points = np.concatenate([XS - 5, XS + 5])
    assert fit.error < 1e-4
    assert fit.error == pytest.approx(rms(fit.network(points) - second_moment(points)), rel=0.1)


@pytest.mark.slow
def test_the_width_grows_until_the_error_is_met():
    u = jd.expectation(jd.models.double_well(), lambda x: x[0], 3.0, radius=2.0)
    narrow = jd.embed(u, 1, key=KEY, relative_error=1e-4)
    assert not narrow.ok and narrow.network.hidden == (1,) and "NOT OK" in repr(narrow)
    grown = jd.embed(u, 1, key=KEY, relative_error=1e-4, max_hidden=16)
    assert grown.ok and grown.network.hidden[0] in (2, 4)
    assert rms(grown.network(2 * XS) - u(2 * XS)) <= 1.1e-4 * np.ptp(u(2 * XS))


@pytest.mark.slow
def test_a_parametric_network_against_the_closed_form():
    family = lambda kappa, t: jd.expectation(OU.replace(kappa=kappa), square, t)
    fit = jd.embed(family, 16, ranges={"kappa": (0.5, 2), "t": (0.2, 1)}, key=KEY)
    x, kappa, t = np.random.default_rng(0).uniform([-1, 0.5, 0.2], [1, 2, 1], (5000, 3)).T
    error = rms(fit.network(x, kappa=kappa, t=t) - second_moment(x, t, kappa))
    assert fit.relative_error < 1e-3 and fit.error == pytest.approx(error, rel=0.15)
    assert fit.network(0.3) == pytest.approx(second_moment(0.3, 0.6, 1.25), abs=2e-3)
    with pytest.raises(ValueError, match="no parameter 'sigma'"):
        fit.network(0.3, sigma=1.0)


@pytest.mark.study
def test_ten_dimensions():
    u = jd.expectation(jd.models.lorenz96(10), lambda x: x[0], 0.1)
    fit, points = jd.embed(u, 8, key=KEY, relative_error=1e-3), ball(10)
    assert fit.ok and fit.error == pytest.approx(rms(fit.network(points) - u(points)), rel=0.15)


@pytest.mark.slow
def test_an_optax_optimiser(u):
    start, end = (jd.embed(u, 2, key=KEY, optimiser=o, steps=300) for o in (optax.set_to_zero(), "adam"))
    assert end.ok and end.error < start.error / 10
    np.testing.assert_allclose(end.network(XS), second_moment(XS), atol=1e-3)


def test_vmap_isolates_a_failed_member(u):
    run = lambda kappa: jd.embed(jd.expectation(OU.replace(kappa=kappa), square, 1.0, plan=u.plan), 4, key=KEY)
    fits = jax.jit(jax.vmap(run))(jnp.array([0.5, jnp.nan, 2.0]))
    values = jax.vmap(lambda network: network(XS))(fits.network)
    assert fits.ok.tolist() == [True, False, True] and np.isnan(values[1]).all() and np.isnan(fits.error[1])
    np.testing.assert_allclose(values[::2], [second_moment(XS, kappa=k) for k in (0.5, 2.0)], atol=1e-4)
    np.testing.assert_allclose(values[0], run(0.5).network(XS), atol=1e-5)


def test_the_fit_compiles_once_for_all_plans_and_options(u, compilations):
    jd.embed(u, 4, key=KEY), jd.embed(u, 4, key=KEY)
    other = jd.expectation(jd.models.double_well(), lambda x: x[0], 0.1, radius=1.5)
    with compilations() as names:
        jd.embed(other, 4, key=jax.random.key(5), steps=20, error=1e-3, focus=3, ridge=1e-5)
    assert other.plan != u.plan and not names
    with compilations() as names:
        jd.embed(u, 4, key=KEY)
    assert not names


def test_float32():
    with jax.enable_x64(False):
        fit = jd.embed(jd.expectation(OU, square, 1.0), 4, key=KEY)
        assert fit.ok and fit.network(XS).dtype == np.float32
        np.testing.assert_allclose(fit.network(XS), second_moment(XS), atol=2e-4)


def test_the_weights_work_from_numpy(u):
    network = jd.embed(u, 4, key=KEY).network
    (r, q), (s, c) = jax.device_get((network.weights, network.biases))
    z = (XS[:, None] - np.asarray(network.center)) / np.asarray(network.radius)
    np.testing.assert_allclose((expit(z @ r.T + s) @ q.T + c)[:, 0], network(XS), rtol=1e-10)
    assert jax.grad(network)(0.5) == pytest.approx(np.exp(-2), abs=1e-4)


@pytest.mark.parametrize(
    "options, message",
    [
        (dict(hidden=0), "hidden"),
        (dict(hidden=()), "hidden"),
        (dict(hidden=(8, 2.5)), "hidden"),
        (dict(hidden=(500, 500)), "over the limit"),
        (dict(hidden=8, max_hidden=4), "max_hidden"),
        (dict(key=0), "random key"),
        (dict(activation="relu"), "activation"),
        (dict(activation=jnp.sum), "each element"),
        (dict(error=-1), "error"),
        (dict(relative_error=np.nan), "relative_error"),
        (dict(method="hermite"), "method"),
        (dict(method="taylor", hidden=(4, 4)), "one hidden layer"),
        (dict(optimiser=optax.adam), "optimiser"),
        (dict(ranges={"kappa": (1, 2)}), "must be a function"),
        (dict(u=square), "jd.expectation"),
        (dict(u=[]), "one dimension"),
        (dict(u=lambda kappa: None, ranges={"kappa": (2, 1)}), "lower < upper"),
    ],
)
def test_mistakes_are_named_before_anything_compiles(u, options, message, compilations):
    with compilations() as names, pytest.raises((ValueError, TypeError), match=message):
        jd.embed(**dict(u=u, key=KEY) | options)
    assert not names
