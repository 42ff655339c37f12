"""`monte_carlo` without `dt`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm

import jaxdual as jd
from jaxdual.sampling import strata

KEY, OU = jax.random.key(0), jd.models.ornstein_uhlenbeck(kappa=3.0)


def test_the_tolerance_is_met_at_each_start_and_time_although_long_steps_are_unstable():
    x0, times = np.array([[1.0], [3.0]]), np.array([8.0, 0.5])
    mc = jd.monte_carlo(OU, lambda x: x[0] ** 2, times, x0, key=KEY, rtol=0.03)
    truth = x0**2 * np.exp(-6 * times) - np.expm1(-6 * times) / 6
    assert np.all(mc.ok) and np.all(np.abs(mc.value - truth) <= mc.error)
    assert np.all(mc.error <= 0.031 * truth.max(0)[None])


@pytest.mark.study
@pytest.mark.parametrize(
    "sde, f, truth",
    [
        (jd.models.geometric_brownian_motion(0.5, 0.4), lambda x: x[0] > 2, norm.sf((np.log(2) - 0.42) / 0.4)),
        (
            jd.SDE(lambda t, x, p: 5 * jnp.cos(7 * t) * x, lambda t, x, p: 0.2 * x, 1),
            jnp.sum,
            np.exp(5 * np.sin(7) / 7),
        ),
        (
            jd.SDE(lambda t, x, p: 0 * x, lambda t, x, p: 1.0, 1, domain=(0, None)),
            jnp.sum,
            1 + 2 * (norm.pdf(1) - norm.sf(1)),
        ),
    ],
)
def test_the_error_covers_the_truth(sde, f, truth):
    for seed in range(10):
        mc = jd.monte_carlo(sde, f, 1.0, 1.0, key=jax.random.key(seed), rtol=0.01)
        assert abs(mc.value - truth) <= mc.error <= 0.0102 * truth


@pytest.mark.parametrize("steps", [3, 8, 21])
def test_evenly_spread_paths_are_wiener_paths(steps):
    count, rng = 1024 * strata.BLOCK, np.random.default_rng(0)
    increments = jax.jit(strata.Strata.increments)(strata.Strata.of_width(2), np.uint32([1, 2]), jnp.arange(count))
    remainder, rows = increments[0], []
    for number in jnp.arange(steps):
        drawn = rng.standard_normal((4, count // 2))  # Each step has two parts.
        normals, remainder = jax.jit(strata.bridged)(increments, remainder, drawn, number, steps)
        rows.append(normals)
    normals = np.concatenate(rows)
    np.testing.assert_allclose(normals @ normals.T / count, np.eye(4 * steps), atol=0.03)
    np.testing.assert_allclose((normals**4).mean(1), 3, atol=0.25)
    # The end of the path is far more even than that of independent paths, whose mean would be about 4e-3.
    assert abs(normals[::2].sum(0).mean()) / (2 * steps) ** 0.5 < 2e-4


def test_a_value_of_zero_needs_an_atol():
    with pytest.raises(jd.AccuracyError, match="atol") as caught:
        jd.monte_carlo(OU, jnp.sum, 1.0, 0.0, key=KEY)
    assert abs(caught.value.best.value) < caught.value.best.error and not caught.value.best.ok
    assert abs(jd.monte_carlo(OU, jnp.sum, 1.0, 0.0, key=KEY, atol=0.01).value) < 0.01


@pytest.mark.parametrize("options", [dict(dt=0.1, rtol=0.1), dict(paths=100), dict(rtol=0.0), dict(effort=0)])
def test_options_that_make_no_sense(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        jd.monte_carlo(OU, jnp.sum, 1.0, 1.0, key=KEY, **options)
