"""Values against closed forms and reference tables."""

import csv
import itertools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.stats

import jaxdual as jd
from jaxdual import models

OBSERVABLES = {
    "x1": lambda x: x[0],
    "x2": lambda x: x[1],
    "x1^2": lambda x: x[0] ** 2,
    "x2^2": lambda x: x[1] ** 2,
    "x^2": lambda x: x[0] ** 2,
}
with open(pathlib.Path(__file__).with_name("moments.csv")) as file:
    TABLE = {
        k: list(g) for k, g in itertools.groupby(csv.DictReader(file), lambda r: (r["model"], r["observable"], r["t"]))
    }
square = OBSERVABLES["x^2"]


@pytest.mark.slow
@pytest.mark.parametrize("key", TABLE, ids=" ".join)
def test_reference_table(key):
    model, observable, t = key[0], key[1], float(key[2])
    rough = model == "van_der_pol" and t > 1
    options = dict(atol=5e-3) if rough else dict(rtol=1e-6)
    radius = 4.0 if (model, t) == ("van_der_pol", 0.1) else 2.0
    u = jd.expectation(getattr(models, model)(), OBSERVABLES[observable], t, radius=radius, **options)
    x = np.array([row["x0"].split() for row in TABLE[key]], float)
    truth = np.array([row["value"] for row in TABLE[key]], float)
    np.testing.assert_allclose(u(x), truth, rtol=0, atol=5e-3 if rough else 1e-6 * np.abs(truth).max())


def ornstein_uhlenbeck(p, t, x):
    x, t = jnp.broadcast_arrays(x, t)
    decay = jnp.exp(-p["kappa"] * t)
    return (p["theta"] + (x - p["theta"]) * decay) ** 2 + p["sigma"] ** 2 * (1 - decay**2) / (2 * p["kappa"])


def geometric_brownian_motion(p, t, x):
    return x**2 * jnp.exp((2 * p["mu"] + p["sigma"] ** 2) * t)


def cir(p, t, x):
    decay = jnp.exp(-p["kappa"] * t)
    variance = p["sigma"] ** 2 / p["kappa"] * (1 - decay) * (x * decay + p["theta"] * (1 - decay) / 2)
    return (p["theta"] + (x - p["theta"]) * decay) ** 2 + variance


@pytest.mark.slow
@pytest.mark.parametrize("exact", [ornstein_uhlenbeck, geometric_brownian_motion, cir])
def test_closed_forms_and_their_gradients(exact):
    sde = getattr(models, exact.__name__)()
    ours = lambda p, t, x: jd.expectation(sde.replace(p), square, t)(x)
    for t, x in [(0.0, 0.5), (0.7, 0.4), (30.0, 25.0)]:
        np.testing.assert_allclose(ours(sde.params, t, x), exact(sde.params, t, x), rtol=1e-10)
    args = sde.params, 0.7, 0.4
    expected = jax.tree.leaves(jax.grad(exact, (0, 1, 2))(*args))
    for derivative in (jax.grad, jax.jacfwd):
        np.testing.assert_allclose(jax.tree.leaves(jax.jit(derivative(ours, (0, 1, 2)))(*args)), expected, rtol=1e-9)


def test_shapes_of_points_times_and_observables():
    sde, times = models.ornstein_uhlenbeck(), [1.0, 0.0, jnp.inf, 0.3]
    u = jd.expectation(sde, lambda x: [x[0], x[0] ** 2], times)
    x = np.linspace(-1, 1, 6).reshape(2, 3)
    assert u(x).shape == u.error(x).shape == (2, 3, 4, 2)
    assert u(0.5).shape == u([0.5]).shape == (4, 2)
    np.testing.assert_allclose(u(x)[..., 1], ornstein_uhlenbeck(sde.params, np.array(times), x[..., None]), atol=1e-9)


def test_several_times_agree_with_the_table():
    u = jd.expectation(models.van_der_pol(), OBSERVABLES["x2^2"], [0.5, 0.0, 0.1], radius=2.0)
    np.testing.assert_allclose(u([1.0, -1.0]), [3.007106035, 1.0, 1.313100554], atol=3e-4)


@pytest.mark.slow
@pytest.mark.parametrize("basis", ["monomial", "hermite"])
def test_monomial_coefficients_about_a_shifted_origin(basis):
    center, x = np.array([1.0, -0.5]), np.array([1.0, -1.0])
    u = jd.expectation(models.van_der_pol(), OBSERVABLES["x2^2"], 0.1, center=center, basis=basis, order=17)
    value = np.prod((x - center) ** u.indices, 1) @ u.monomial_coefficients()
    np.testing.assert_allclose([value, u(x)], 1.313100554, atol=1e-7)


def test_moments_of_a_linear_system_with_correlated_degenerate_noise():
    a, b, x = np.array([[0.0, 1, 0], [-2, -0.5, 0], [1, 0, -1]]), np.array([[0.0, 0], [1, 0.3], [0.5, 0]]), np.ones(3)
    mean, covariance = jd.moments(jd.SDE(lambda t, x, p: a @ x, lambda t, x, p: b, 3), [2.0, jnp.inf], center=x)(x)
    flow, limit = scipy.linalg.expm(2 * a), scipy.linalg.solve_continuous_lyapunov(a, -b @ b.T)
    np.testing.assert_allclose(mean, [flow @ x, 0 * x], atol=1e-11)
    np.testing.assert_allclose(covariance, [limit - flow @ limit @ flow.T, limit], atol=1e-11)


def test_heston_with_a_root_taken_twice():
    def noise(t, x, p):
        return jnp.array([[jnp.sqrt(x[1]), 0], [-0.21 * jnp.sqrt(x[1]), 0.3 * 0.51**0.5 * jnp.sqrt(x[1])]])

    own, x = jd.SDE(lambda t, x, p: jnp.array([0.05 - x[1] / 2, 2 * (0.04 - x[1])]), noise, 2), [0.0, 0.09]
    for sde in (own, models.heston()):
        mean, covariance = jd.moments(sde, 1.0)(x)
        variance = cir(dict(kappa=2.0, theta=0.04, sigma=0.3), 1.0, 0.09) - mean[1] ** 2
        np.testing.assert_allclose([mean[0], covariance[1, 1]], [0.03 - 0.05 * (1 - np.exp(-2)) / 4, variance])


def test_black_scholes_call_and_digital():
    spots, payoffs = np.array([80.0, 100, 120]), lambda x: [jnp.maximum(x[0] - 105, 0), x[0] > 105]
    u = jd.expectation(models.geometric_brownian_motion(0.05, 0.2), payoffs, 1.0, center=100, radius=20, discount=0.05)
    d = (np.log(spots / 105) + 0.03) / 0.2
    digital = np.exp(-0.05) * scipy.stats.norm.cdf(d)
    np.testing.assert_allclose(u(spots).T, [spots * scipy.stats.norm.cdf(d + 0.2) - 105 * digital, digital], atol=1e-4)


def test_cir_bond_formula():
    kappa, theta, sigma, t, r = 0.5, 0.05, 0.15, np.array([1.0, 10.0]), 0.03
    h = np.hypot(kappa, 2**0.5 * sigma)
    denominator = 2 * h + (kappa + h) * np.expm1(h * t)
    a = (2 * h * np.exp((kappa + h) * t / 2) / denominator) ** (2 * kappa * theta / sigma**2)
    options = dict(center=0.05, radius=0.05, rtol=1e-8, discount=lambda t, x, p: x[0])
    u = jd.expectation(models.cir(kappa, theta, sigma), lambda x: 1.0, t, **options)
    np.testing.assert_allclose(u(r), a * np.exp(-2 * np.expm1(h * t) / denominator * r), rtol=1e-8)


@pytest.mark.slow
def test_a_force_that_varies_from_a_start_time_with_a_short_pulse():
    force = lambda t: jnp.sin(2 * t) + jnp.where((t > 1.5) & (t < 1.504), 100.0, 0.0)
    sde = jd.SDE(lambda t, x, p: force(t) - x, lambda t, x, p: t, 1)
    mean, covariance = jd.moments(sde, 2.0, t0=0.5)(0.3)
    wave = scipy.integrate.quad(lambda s: np.exp(s - 2) * np.sin(2 * s), 0.5, 2)[0]
    variance = scipy.integrate.quad(lambda s: np.exp(2 * s - 4) * s**2, 0.5, 2)[0]
    expected = 0.3 * np.exp(-1.5) + wave + 100 * (np.exp(-0.496) - np.exp(-0.5))
    np.testing.assert_allclose([mean[0], covariance[0, 0]], [expected, variance], rtol=1e-7)


def test_stratonovich_models():
    growth = jd.SDE(lambda t, x, p: 0 * x, lambda t, x, p: 0.5 * x, 1, calculus="stratonovich")
    np.testing.assert_allclose(jd.expectation(growth, lambda x: x[0], 2.0)(1.0), np.exp(0.25), rtol=1e-10)
    root = jd.SDE(lambda t, x, p: 0 * x, lambda t, x, p: jnp.sqrt(x), 1, calculus="stratonovich")
    np.testing.assert_allclose(jd.expectation(root, lambda x: x[0], 2.0)(1.0), 1.5, rtol=1e-10)


@pytest.mark.slow
def test_stationary_law_in_two_dimensions():
    """Duffing's oscillator settles to the Gibbs law exp(−2δH/σ²)."""
    weight = lambda x, k: x**k * np.exp(x**2 / 2 - x**4 / 4)
    expected = scipy.integrate.quad(weight, -6, 6, (2,))[0] / scipy.integrate.quad(weight, -6, 6, (0,))[0]
    u = jd.expectation(models.duffing(delta=0.5, sigma=1.0), lambda x: x**2, jnp.inf, rtol=1e-3)
    np.testing.assert_allclose(u([0.0, 0.0]), [expected, 1.0], rtol=1e-3)


def test_a_stiff_model():
    sde = jd.SDE(lambda t, x, p: 1e6 * (x - x**3), lambda t, x, p: 1e3, 1)
    np.testing.assert_allclose(jd.expectation(sde, square, 10.0)(0.5), 0.893464970, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("sde", [models.lorenz96(40, sigma=0.0), models.lorenz63(nu=0.0)], ids=repr)
def test_many_dimensions_against_the_flow_without_noise(sde):
    x = np.zeros(sde.dim)
    x[[0, 1, -1]] = 0.6, -0.5, 0.6
    drift = jax.jit(lambda t, x: sde.drift_at(t, x))
    expected = scipy.integrate.solve_ivp(drift, (0, 0.1), x, rtol=1e-11, atol=1e-12).y[0, -1]
    np.testing.assert_allclose(jd.expectation(sde, lambda x: x[0], 0.1, rtol=1e-5)(x), expected, rtol=1e-5)


@pytest.mark.slow
def test_a_box_in_three_dimensions():
    sde = jd.SDE(lambda t, x, p: -x, lambda t, x, p: 0.5, 3)
    x, variance = np.array([0.3, -0.2, 0.1]), 3 * 0.125 * (1 - np.exp(-0.6))
    u = jd.expectation(sde, lambda x: jnp.cos(x.sum()), 0.3, radius=0.5, rtol=1e-3)
    np.testing.assert_allclose(u(x), np.cos(x.sum() * np.exp(-0.3)) * np.exp(-variance / 2), rtol=1e-3)
