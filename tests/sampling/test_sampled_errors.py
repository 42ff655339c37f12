"""The `error` of a sampled mean covers the truth, and means that can't be vouched for are refused."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxdual as jd
from jaxdual.sampling.noise import normal_pairs, normals_of_steps, seed_of

KEY = jax.random.key(0)
OU = jd.models.ornstein_uhlenbeck
SPREAD = np.sqrt((1 - np.exp(-2)) / 2)  # of the standard OU process after a time of 1


def square(x):
    return x[0] ** 2


def assert_covers(mc, truth, at_most):
    assert np.all(abs(mc.value - truth) <= mc.error) and np.all(mc.error <= at_most), mc


def test_error_covers_the_bias_of_a_bond_and_is_printed():
    sde, rate = jd.models.cir(0.1, 0.1, 0.5), lambda t, x, p: x[0]
    mc = jd.monte_carlo(sde, lambda x: 1.0, 5.0, 0.05, key=KEY, dt=1 / 12, discount=rate)
    assert abs(mc.value - 0.821656) > 5 * mc.stderr and mc.bias > mc.error / 2
    assert_covers(mc, 0.821656, 0.03)
    assert f"± {mc.error:.2g}" in repr(mc)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sde, t, x0, dt",
    [
        (OU(250.0), 1.0, 0.0, 0.01),
        (OU(1120.0), 0.02, 1.0, 0.01),  # A step and its four quarters both multiply by about 10.
        (jd.models.duffing(0.0, 100.0, 0.0, 0.1), 5.0, [1.0, 0.0], 0.01),
        (jd.SDE(lambda t, x, p: -1e4 * x, lambda t, x, p: 1.0, 1, domain=(-1, 1)), 1.0, 0.0, 0.01),
    ],
    ids=["stiff", "equally unstable", "oscillator", "between faces"],
)
def test_unstable_steps_are_refused(sde, t, x0, dt):
    with pytest.raises(jd.AccuracyError, match="unstable"):
        jd.monte_carlo(sde, square, t, x0, key=KEY, paths=1000, dt=dt)


def test_an_unstable_member_is_nan_with_nan_derivatives():
    def value(kappa):
        mc = jd.monte_carlo(OU(kappa), square, 1.0, 0.0, key=KEY, paths=1000, dt=0.01)
        return mc.value, mc

    slopes, mc = jax.vmap(jax.grad(value, has_aux=True))(jnp.array([150.0, 250.0]))
    assert mc.ok.tolist() == [True, False] and np.isnan([mc.value[1], mc.error[1], slopes[1]]).all()
    assert np.isfinite(slopes[0]) and abs(mc.value[0] - 1 / 300) < mc.error[0]


@pytest.mark.slow
def test_an_implicit_solver_may_take_long_steps():
    solver = diffrax.ImplicitEuler(root_finder=diffrax.VeryChord(rtol=1e-8, atol=1e-8))
    assert_covers(
        jd.monte_carlo(OU(250.0, 1.0), square, 1.0, 0.0, key=KEY, paths=1000, dt=0.1, solver=solver), 1.002, 0.1
    )


def test_a_mean_that_few_paths_carry_is_refused_and_a_milder_one_answered():
    run = lambda sigma: jd.monte_carlo(
        jd.models.geometric_brownian_motion(0.0, sigma), square, 10.0, 1.0, key=KEY, dt=0.05
    )
    with pytest.raises(jd.AccuracyError, match="few paths carry"):
        run(1.0)
    assert_covers(run(0.2), np.exp(0.4), 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("paths, at_most", [(2, 2.0), (30, 1.0), (20_000, 0.02)])
def test_rare_events_and_few_paths_are_answered(paths, at_most):
    z = np.array([0.0, 3.0, 5.0, 12.0])
    f = lambda x: [x > z * SPREAD, x < z * SPREAD, jnp.maximum(x - z * SPREAD, 0)]
    truth = [stats.norm.sf(z), stats.norm.cdf(z), SPREAD * (stats.norm.pdf(z) - z * stats.norm.sf(z))]
    mc = jd.monte_carlo(OU(), f, 1.0, 0.0, key=KEY, paths=paths, dt=0.01)
    assert_covers(mc, np.array(truth), 2 * at_most)
    ends = jd.simulate(OU(), 0.0, [0.0, 1.0], key=KEY, paths=paths, dt=0.01)[:, 1]
    np.testing.assert_allclose(mc.value, np.mean(jax.vmap(f)(ends), 1), atol=1e-12)


def test_a_large_payoff_that_no_path_reaches_is_in_the_error():
    mc = jd.monte_carlo(
        OU(), lambda x: x[0] + jnp.where(x[0] > 4.5 * SPREAD, 1e6, 0), 1.0, 0.0, key=KEY, paths=2000, dt=0.01
    )
    assert abs(mc.value) < 0.1
    assert_covers(mc, 1e6 * stats.norm.sf(4.5), 2e4)


def test_a_mean_that_rests_with_survivors_never_drawn():
    """X is a martingale, but only one path in 5,000 survives."""
    sde = jd.SDE(lambda t, x, p: 0 * x, lambda t, x, p: jnp.sqrt(x), 1, domain=(0, None))
    mc = jd.monte_carlo(sde, lambda x: x[0], 100.0, 0.01, key=KEY, paths=500, dt=0.01)
    assert mc.value == 0
    assert_covers(mc, 0.01, 10)


def test_a_pulse_between_the_steps_is_in_the_error():
    sde = jd.SDE(lambda t, x, p: jnp.where(abs(t - 0.51) < 0.005, 100.0, 0.0), lambda t, x, p: 0.1, 1)
    assert_covers(jd.monte_carlo(sde, lambda x: x[0], 1.0, 0.0, key=KEY, paths=10_000, dt=0.1), 1.0, 5)


def test_a_brownian_bridge_is_answered_at_its_end():
    sde = jd.SDE(lambda t, x, p: -x / (1 - t), lambda t, x, p: 1.0, 1)
    mc = jd.monte_carlo(sde, square, [0.5, 1.0], 0.0, key=KEY, paths=10_000, dt=0.002)
    assert_covers(mc, np.array([0.25, 0.0]), 0.05)


def test_normals_do_not_repeat_when_their_positions_run_out():
    seed, paths, width = seed_of(KEY), np.arange(2), 8192
    pairs = np.asarray(normals_of_steps(seed, paths, jnp.array([0, 2**19 - 1, 2**19, 2**20]), width))
    correlations = np.corrcoef(pairs.real.reshape(4, -1))
    assert np.abs(correlations - np.eye(4)).max() < 4 / np.sqrt(2 * width)
    np.testing.assert_array_equal(pairs[1], normal_pairs(seed, paths, 2**32 - width + np.arange(width)[:, None]))


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_legacy_keys_draw_what_typed_keys_do(impl):
    run = lambda key: jd.simulate(OU(), 0.0, [0.0, 1.0], key=key, paths=4, dt=0.5)
    np.testing.assert_array_equal(run(jax.random.PRNGKey(3, impl=impl)), run(jax.random.key(3, impl=impl)))
