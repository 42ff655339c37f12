import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32
from scipy import stats

import jaxdual as jd
from jaxdual.sampling.noise import box_muller, normal_pairs, seed_of, threefry

KEY = jax.random.key(0)
GBM = jd.SDE(lambda t, x, p: p["mu"] * x, lambda t, x, p: p["sigma"] * x, 1, {"mu": 1.0, "sigma": 1.0})
WIENER = jd.SDE(lambda t, x, p: 0 * x, lambda t, x, p: 1.0, 1)


def test_bits_are_those_of_jax():
    seed, counters = np.array([7, 9], np.uint32), np.arange(8, dtype=np.uint32)
    np.testing.assert_array_equal(
        np.concatenate(threefry(seed, counters[:4], counters[4:])), threefry_2x32(seed, counters)
    )


def test_normals_have_sound_moments_tails_and_independence():
    pairs = np.asarray(normal_pairs(seed_of(KEY), np.arange(2000), np.arange(1000)[:, None]))
    z = np.stack([pairs.real, pairs.imag], 1).reshape(2000, 2000).astype(float)
    for power, mean, variance in [(1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)]:
        assert abs(np.mean(z**power) - mean) < 4 * np.sqrt(variance / z.size)
    for edge in (1, 2, 3, 4):
        assert stats.binomtest(int(np.sum(abs(z) > edge)), z.size, 2 * stats.norm.sf(edge)).pvalue > 1e-4
    for values in (z, z.T, (z**2 - 1) / 2**0.5, (z.T**2 - 1) / 2**0.5):
        assert abs(np.mean(values[1:] * values[:-1])) < 4 / 2000
    assert abs(box_muller(jnp.uint32(0), jnp.uint32(0))) == pytest.approx(6.764, abs=1e-3)


def strong_error(dt, solver=None):
    end = lambda sde, x0, **more: np.asarray(jd.simulate(sde, x0, [0, 1], key=KEY, paths=4000, dt=dt, **more))[:, 1]
    return np.mean(abs(end(GBM, 1.0, solver=solver) - np.exp(0.5 + end(WIENER, 0.0))))


@pytest.mark.parametrize("solver, order", [(None, 0.5), (diffrax.Heun(), 1.0)])
def test_strong_order(solver, order):
    assert np.log(strong_error(1 / 32, solver) / strong_error(1 / 512, solver)) / np.log(16) == pytest.approx(
        order, abs=0.1
    )


def test_weak_order_is_one():
    sde = GBM.replace(sigma=0.2)
    bias = lambda dt: np.e - jd.monte_carlo(sde, lambda x: x[0], 1.0, 1.0, key=KEY, paths=10**6, dt=dt).value
    assert np.log2(bias(1 / 16) / bias(1 / 32)) == pytest.approx(1, abs=0.1)


@pytest.mark.slow
def test_streaming_equals_stored_paths_and_vmap_equals_single_calls():
    run = lambda mu: jd.monte_carlo(GBM.replace(mu=mu), lambda x: x[0], [1, 0.3], [1, 2], key=KEY, paths=5001, dt=0.1)
    xs = np.asarray(jd.simulate(GBM, [1, 2], [0, 0.3, 1], key=KEY, paths=5001, dt=0.1))[:, :, :0:-1, 0]
    swept = jax.vmap(run)(jnp.array([1.0, jnp.nan]))
    for value, stderr in [(run(1.0).value, run(1.0).stderr), (swept.value[0], swept.stderr[0])]:
        np.testing.assert_allclose(value, xs.mean(1), rtol=1e-10)
        np.testing.assert_allclose(stderr, stats.sem(xs, 1), rtol=1e-10)
    assert not swept.ok[1].any() and np.isnan(swept.value[1]).all()


def test_discount_and_start_time():
    mc = jd.monte_carlo(WIENER, lambda x: 1, 2.0, 0.0, key=KEY, paths=8, dt=0.1, t0=1.0, discount=lambda t, x, p: t)
    assert mc.value == pytest.approx(np.exp(-1.5))


def test_faces():
    rough = jd.monte_carlo(jd.models.cir(0.5, 0.04, 1.0), lambda x: [x[0], x[0] < 0], 1.0, 0.04, key=KEY, dt=0.005)
    assert abs(rough.value[0] - 0.04) < 4 * rough.stderr[0] and rough.value[1] == 0
    walled = jd.SDE(WIENER.drift, WIENER.diffusion, 1, domain=(0, 1))
    xs = jd.simulate(walled, 0.1, [0, 5], key=KEY, paths=4000, dt=0.5)
    assert stats.kstest(xs[:, 1, 0], "uniform").pvalue > 1e-3


def test_blow_ups_are_reported():
    sde = jd.SDE(lambda t, x, p: x**3, WIENER.diffusion, 1)
    with pytest.warns(RuntimeWarning, match="8 of 8 paths blew up"):
        jd.simulate(sde, 5.0, [0, 2], key=KEY, paths=8, dt=0.01)
    with pytest.raises(jd.AccuracyError, match="blew up"):
        jd.monte_carlo(sde, jnp.tanh, 2.0, 5.0, key=KEY, paths=8, dt=0.01)


@pytest.mark.parametrize(
    "x0, ts, dt, word", [(-1, [0, 1], 0.1, "domain"), (1, [1, 0], 0.1, "increase"), (1, [0, 1], 0, "dt")]
)
def test_mistakes(x0, ts, dt, word):
    with pytest.raises(ValueError, match=word):
        jd.simulate(jd.models.cir(), x0, ts, key=KEY, dt=dt)


@pytest.mark.parametrize("solver", [None, diffrax.Heun(), diffrax.ItoMilstein()], ids=["euler", "heun", "milstein"])
def test_a_stratonovich_model_on_shared_wiener_paths(solver):
    """X = x₀ exp(W/2), so shared paths keep the ratio of their starts, and the mean is x₀ exp(1/8)."""
    sde = jd.SDE(lambda t, x, p: 0 * x, lambda t, x, p: 0.5 * x, 1, calculus="stratonovich")
    options = dict(key=jax.random.key(0), paths=20_000, dt=0.02, shared=True, solver=solver)
    ends = np.asarray(jd.simulate(sde, [1.0, 3.0], [0.0, 1.0], **options))[..., -1, 0]
    np.testing.assert_allclose(ends[1], 3 * ends[0], rtol=1e-10)
    assert abs(ends[0].mean() - np.exp(1 / 8)) < 4 * ends[0].std() / 20_000**0.5
