"""Fits on bundles of paths."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdual as jd
from jaxdual.estimation.bundle_fit import Bundles
from jaxdual.sampling.bundles import Legs, bundle_moments, substeps_for

KEY = jax.random.key(0)
moments_of = eqx.filter_jit(bundle_moments)


def from_one(sde, gap, substeps, count=1):
    legs = Legs(np.zeros(count), np.full(count, gap), np.ones((sde.dim, count)), np.full(count, substeps, np.int32))
    return moments_of(sde.for_paths(), legs, np.int32(1), np.int32(0))


def test_a_linear_model_has_no_sampling_error_and_steps_of_order_two():
    exact = np.array([np.expm1(-1), -np.expm1(-2) / 2])
    coarse, fine = (abs(np.append(*from_one(jd.models.ornstein_uhlenbeck(), 1.0, k)) / exact - 1) for k in (1, 2))
    assert coarse.max() < 0.01 and np.log2(coarse[0] / fine[0]) == pytest.approx(2, abs=0.2)


def test_the_non_linear_part_has_no_bias():
    """Y = ∫X² dt for a Brownian X from 1 has the mean 3/2 and the variance 4/3 + 1/3 at t = 1."""
    sde = jd.SDE(lambda t, x, p: jnp.array([0, x[0] ** 2]), lambda t, x, p: jnp.array([1.0, 0]), 2)
    move, covariance = from_one(sde, 1.0, 4, count=4096)
    np.testing.assert_allclose([move[1].mean(), covariance[1, 1].mean()], [3 / 2, 5 / 3], rtol=5e-3)


def recovered(truth, guess, start, gap, rows, **options):
    ts = gap * np.arange(rows)
    est = jd.estimate(truth.replace(**guess), ts, jd.simulate(truth, start, ts, key=KEY, dt=0.002), **options)
    assert est.ok and est.omitted == 0 and est.plan == Bundles()
    for name, value in truth.params.items():
        assert abs(est.params[name] - value) < 3.5 * est.stderr[name] < 0.5 * max(abs(value), 1)


@pytest.mark.study
@pytest.mark.parametrize("method, genes, rows", [("dual", 5, 1000), ("gmm", 2, 3000)])
def test_a_ring_of_genes(method, genes, rows):
    drift = lambda t, x, p: p["rate"] / (1 + jnp.roll(x, 1) ** 2) - x
    ring = jd.SDE(drift, lambda t, x, p: p["noise"] * x, genes, dict(rate=5.0, noise=0.2))
    recovered(ring, dict(rate=2.0, noise=0.5), np.arange(1, genes + 1), 0.5, rows, method=method, instruments=1)


@pytest.mark.study
def test_the_place_of_a_jump_in_the_drift():
    drift = lambda t, x, p: jnp.array([jnp.where(x[1] > p["place"], p["jump"], 0.0), 0]) - x
    sde = jd.SDE(drift, lambda t, x, p: p["noise"], 2, dict(place=0.2, jump=1.5, noise=0.5))
    recovered(sde, dict(place=0.0, jump=1.0, noise=1.0), [0, 0], 0.5, 1000)


def test_the_hudsons_bay_pelts():
    """A fit to the logarithms of the same model gives the rates below."""
    hare = "30 47.2 70.2 77.4 36.3 20.6 18.1 21.4 22 25.4 27.1 40.3 57 76.6 52.3 19.5 11.2 7.6 14.6 16.2 24.7"
    lynx = "4 6.1 9.8 35.2 59.4 41.7 19 13 8.3 9.1 7.4 8 12.3 19.5 45.7 51.1 29.7 15.8 9.7 10.1 8.6"
    drift = lambda t, x, p: x * jnp.array([p[0] - p[1] * x[1], p[3] * x[0] - p[2]])
    sde = jd.SDE(drift, lambda t, x, p: p[4:] * x, 2, np.array([1, 0.05, 1, 0.05, 0.2, 0.2]), domain=(0, None))
    est = jd.estimate(sde, np.arange(1900, 1921), np.array([hare.split(), lynx.split()], float).T)
    assert np.all(np.abs(est.params[:4] - [0.547, 0.026, 0.744, 0.023]) < 0.5 * est.stderr[:4])


@pytest.mark.study
def test_a_neural_drift_learns_the_double_well():
    ts = 0.2 * np.arange(1000)
    xs = jd.simulate(jd.models.double_well(), 1.0, ts, key=KEY, dt=0.002)
    params = dict(net=eqx.nn.MLP(1, 1, 6, 1, jnp.tanh, key=KEY), sigma=0.5)
    est = jd.estimate(jd.SDE(lambda t, x, p: p["net"](x), lambda t, x, p: p["sigma"], 1, params), ts, xs)
    x = jnp.linspace(-1.5, 1.5, 13)[:, None]
    assert abs(est.params["sigma"] - 1) < 0.08 and jnp.abs(jax.vmap(est.params["net"])(x) - x + x**3).mean() < 0.25


@pytest.mark.study
def test_under_vmap_a_fit_needs_no_plan_and_agrees_with_the_eager_one():
    sde, ts = jd.models.duffing(), 0.4 * np.arange(200)
    panel = jd.simulate(sde, [1, 0], ts, key=KEY, paths=2, dt=0.005)
    fits, eager = jax.vmap(lambda xs: jd.estimate(sde, ts, xs))(panel), jd.estimate(sde, ts, panel[1])
    assert fits.ok.all()
    np.testing.assert_allclose(fits.last[1], eager.last, atol=0.1 * np.diag(eager.covariance).min() ** 0.5)


def test_a_state_on_a_jump_of_the_drift_is_not_taken_for_a_stiff_one():
    sde = jd.SDE(lambda t, x, p: jnp.where(x > 0, -1.0, 1.0) - x, lambda t, x, p: 1.0, 1).for_paths()
    states = np.array([[0.0, 0.5, -0.5]])
    np.testing.assert_array_equal(substeps_for(sde, np.zeros(3), np.full(3, 0.3), states), 1)
