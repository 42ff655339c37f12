"""Jumps beside a drift and a noise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases.jumps import exponential, merton_call, merton_model
from scipy import stats

import jaxdual as jd

KEY, first = jax.random.key(0), lambda x: x[0]
SHOCKED = jd.SDE(
    lambda t, x, p: -0.5 * x, lambda t, x, p: 0.75, 1, jumps=[jd.Jump(1.75, lambda t, x, p, z: 2.5**0.5 * z)]
)


def test_the_stationary_variance_counts_the_jumps():
    assert jd.moments(SHOCKED, np.inf)(0.0)[1].item() == pytest.approx(4.9375, rel=1e-12)


def test_the_generator_of_a_jump_is_a_difference():
    """G xⁿ = 2 ((x + 1)ⁿ − xⁿ)."""
    sde = jd.SDE(None, None, 1, jumps=[jd.Jump(2.0, 1.0)])
    np.testing.assert_allclose(jd.generator(sde, 3).dense(), [[0, 2, 2, 2], [0, 0, 4, 6], [0, 0, 0, 6], [0, 0, 0, 0]])


@pytest.mark.slow
def test_merton_s_call_has_haug_s_price():
    params = dict(rate=0.08, sigma=0.25 * 0.75**0.5, intensity=1.0, mean=-(0.125**2) / 2, spread=0.125)
    payoff = lambda x: jnp.maximum(x[0] - 90, 0)
    price = jd.expectation(merton_model(**params), payoff, 0.1, center=100, radius=0, discount=0.08)(100.0)
    np.testing.assert_allclose([price, merton_call(100, 90, 0.1, **params)], 10.99802, atol=1e-5)


def test_bates_s_model_closes():
    """Its jumps are independent of the rest, so they add their own cumulants to Heston's."""
    drift = lambda t, x, p: jnp.array([-x[1] / 2, 2 * (0.04 - x[1])])
    noise = lambda t, x, p: jnp.sqrt(x[1]) * jnp.array([[1, 0], [-0.21, 0.2]])
    jump, start = jd.Jump(0.5, lambda t, x, p, z: jnp.array([0.15 * z[0] - 0.1, 0])), [0, 0.04]
    heston, bates = (jd.moments(jd.SDE(drift, noise, 2, jumps=own), 2.0, center=start)(start) for own in ([], [jump]))
    np.testing.assert_allclose(bates[0] - heston[0], [-0.1, 0], atol=1e-12)
    np.testing.assert_allclose(bates[1] - heston[1], [[0.1**2 + 0.15**2, 0], [0, 0]], atol=1e-12)


def test_many_jumps_in_one_step_are_all_drawn():
    sde = jd.SDE(None, lambda t, x, p: 1e-3, 1, jumps=[jd.Jump(6.0, 1.0)])
    counts = np.asarray(jd.simulate(sde, 0.0, [0, 1.0], key=KEY, dt=1.0, paths=20_000))[:, 1, 0].round()
    shares = np.bincount(counts.astype(int), minlength=15)[:15] / 20_000
    np.testing.assert_allclose(shares, stats.poisson.pmf(np.arange(15), 6), atol=0.01)


@pytest.mark.slow
def test_a_path_does_not_depend_on_the_others_or_on_a_sweep():
    sde = jd.SDE(None, lambda t, x, p: 1.0, 1, 1.0, jumps=[jd.Jump(lambda t, x, p: p, lambda t, x, p, z: z)])
    paths = lambda rate, count: jd.simulate(sde.replace(rate), 0.0, [0, 1.0], key=KEY, dt=0.1, paths=count)
    swept = jax.vmap(lambda rate: paths(rate, 70))(np.array([1.0, 30.0]))
    np.testing.assert_allclose(swept[:, :3], [paths(1.0, 3), paths(30.0, 3)], atol=1e-5)


@pytest.mark.study
def test_a_jump_across_a_face_is_an_exit():
    """Cramér and Lundberg's chance of ruin."""
    claim = jd.Jump(1.0, lambda t, x, p, z: -exponential(z))
    sde = jd.SDE(lambda t, x, p: 2.0, None, 1, domain=(0, None), boundary="absorbing", jumps=[claim])
    sampled = jd.monte_carlo(sde, lambda x: x[0] <= 0, 30.0, 1.0, key=KEY, dt=0.02, paths=10_000)
    assert abs(sampled.value - 0.5 * np.exp(-0.5)) < 4 * sampled.stderr < 0.02


@pytest.mark.slow
def test_what_is_not_built_is_refused_by_name():
    with pytest.raises(ValueError, match="periodic"):
        jd.SDE(None, None, 1, domain=(0, 1), boundary="periodic", jumps=[jd.Jump(1.0, 0.5)])
    with pytest.raises(jd.AccuracyError, match="[jJ]ump"):
        jax.grad(lambda x: jd.simulate(SHOCKED, x, [0, 1], key=KEY, dt=0.1).sum())(0.0)
    rounded = jd.SDE(lambda t, x, p: -x, None, 1, jumps=[jd.Jump(1.0, lambda t, x, p, z: jnp.floor(exponential(z)))])
    with pytest.raises(jd.AccuracyError, match="step or a kink"):
        jd.moments(rounded, 1.0)
    plane = jd.SDE(None, lambda t, x, p: 1.0, 2, jumps=[jd.Jump(1.0, lambda t, x, p, z: z, marks=2)])
    with pytest.raises(jd.AccuracyError, match="jumps only in 1 dimension"):
        jd.density(plane, 1.0, [0, 0])


@pytest.mark.parametrize(
    "jumps, message",
    [
        (lambda: [jd.Jump(-1.0, 1.0)], "must not be negative"),
        (lambda: [jd.Jump(lambda t, x, p: x, [1, 0])], "one number"),
        (lambda: [jd.Jump(1.0, lambda t, x, p, z: z)], "shape of x"),
        (lambda: jd.Jump(1.0, [1, 0]), "list of jd.Jump"),
    ],
)
def test_a_mistake_in_a_jump_is_named(jumps, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jd.SDE(None, None, 2, jumps=jumps())
