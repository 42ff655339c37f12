"""The moments of linear models, against the exponential of the Kronecker sum and against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm

import jaxdual as jd

TIMES = np.array([0.0, 0.3, 4.0])


def linear(a, b, noise):
    return jd.SDE(lambda t, x, p: p[0] @ x + p[1], lambda t, x, p: p[2], len(a), (a, b, noise))


def by_scipy(a, b, noise, x, t):
    flow = lambda slope, push: expm(t * np.block([[slope, push[:, None]], [np.zeros(len(slope) + 1)]]))[:-1]
    eye = np.eye(len(a))
    covariance = flow(np.kron(a, eye) + np.kron(eye, a), (noise @ noise.T).ravel())[:, -1]
    return flow(a, b) @ np.append(x, 1), covariance.reshape(a.shape)


@pytest.mark.parametrize("dim", [1, 2, 7])
def test_random_models_in_any_units(dim):
    random = np.random.default_rng(dim)
    for radius in (0.0, 1.0, 1.0):
        a, b, noise, x = (random.normal(size=shape) for shape in [(dim, dim), dim, (dim, 2), dim])
        units = 10 ** random.uniform(-4, 4, dim)
        sde = linear(units[:, None] * a / units, units * b, units[:, None] * noise)
        m = jd.moments(sde, TIMES, center=units * x, radius=radius * units)
        assert m.plan.lattice.size == dim + 1
        start = x + radius / dim
        for mean, covariance, t in zip(*m(units * start), TIMES, strict=True):
            expected = by_scipy(a, b, noise, start, t)
            np.testing.assert_allclose(mean / units, expected[0], rtol=1e-9, atol=1e-11)
            np.testing.assert_allclose(covariance / np.outer(units, units), expected[1], rtol=1e-9, atol=1e-11)


def test_stiff_rates_a_variable_without_noise_and_no_drift():
    rates, sizes = np.array([1e-6, 1e6, 1.0]), np.array([1.0, 1.0, 0.0])
    mean, covariance = jd.moments(jd.SDE(lambda t, x, p: -rates * x, lambda t, x, p: sizes, 3), 1e5)(np.ones(3))
    np.testing.assert_allclose(mean, np.exp(-1e5 * rates), atol=1e-13)
    np.testing.assert_allclose(covariance, np.diag(-(sizes**2) * np.expm1(-2e5 * rates) / (2 * rates)), rtol=1e-12)
    np.testing.assert_allclose(jd.moments(jd.SDE(None, lambda t, x, p: 2.0, 2), 3.0)([1, 2])[1], 12 * np.eye(2))


def test_derivatives_batches_and_a_plan_that_serves_other_models():
    def variance(kappa, x, model=jd.models.ornstein_uhlenbeck, **plan):
        mean, covariance = jd.moments(model(kappa), 0.7, center=x, radius=0.1, **plan)(x)
        return mean[0] + covariance[0, 0]

    exact = lambda kappa, x: x * jnp.exp(-0.7 * kappa) - jnp.expm1(-1.4 * kappa) / (2 * kappa)
    np.testing.assert_allclose(jax.grad(variance, (0, 1))(1.3, 0.4), jax.grad(exact, (0, 1))(1.3, 0.4), rtol=1e-9)
    plan, kappas = jd.moments(jd.models.ornstein_uhlenbeck(), 1.0).plan, np.array([-1.0, 0.01, 50.0])
    np.testing.assert_allclose(jax.vmap(lambda k: variance(k, 0.4, plan=plan))(kappas), exact(kappas, 0.4), rtol=1e-10)
    assert variance(1.3, 0.4, jd.models.cir, plan=plan) == pytest.approx(variance(1.3, 0.4, jd.models.cir))


def test_in_float32_a_batch_is_right_or_refused():
    def variance(kappa):
        return jd.moments(jd.models.ornstein_uhlenbeck(kappa, 1e3), 2.0, center=1e3)(1e3)[1][0, 0]

    kappas = np.float32([1e-3, 1.0, 1e3, -1e3])
    with jax.enable_x64(False):
        found = np.asarray(jax.vmap(variance)(kappas))
    np.testing.assert_allclose(found[:3], -np.expm1(-4.0 * kappas[:3]) / (2 * kappas[:3]), rtol=1e-4)
    assert np.isnan(found[3])
