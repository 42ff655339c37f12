"""Sampling with JAX left in float32."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdual as jd

KEY = jax.random.key(0)
OU = jd.models.ornstein_uhlenbeck
MODES = pytest.mark.parametrize("mode", ["eager", "jit", "vmap"])


@pytest.fixture(autouse=True)
def float32():
    with jax.enable_x64(False):
        yield


def call(mode, function, argument):
    if mode == "vmap":
        return jax.tree.map(lambda leaf: leaf[0], jax.vmap(function)(jnp.full(2, argument)))
    return (jax.jit(function) if mode == "jit" else function)(argument)


@pytest.mark.slow
@MODES
def test_times_are_subtracted_before_they_are_rounded(mode):
    for t0, span in [(2024.0, 1 / 365), (1.7e9, 10.0)]:
        options = dict(key=KEY, paths=200_000, t0=t0, dt=span / 200)
        run = lambda kappa, t=t0 + span, options=options: jd.monte_carlo(OU(kappa), jnp.square, t, 0.0, **options)
        mc, truth = call(mode, run, 1.0), (1 - np.exp(-2 * span)) / 2
        assert mc.value.dtype == np.float32 and abs(mc.value[0] - truth) < mc.error[0] < 0.08 * truth


@pytest.mark.slow
@MODES
def test_small_increments_are_not_lost(mode):
    def run(kappa):
        rate = lambda t, x, p: jnp.where(t < 1, 10.0, 1e-4)
        mean = lambda **more: jd.monte_carlo(OU(kappa, 290.0, 0.0), jnp.sum, 50.0, 291.0, key=KEY, dt=1e-3, **more)
        return mean(paths=300), mean(paths=300, discount=rate)

    plain, discounted = call(mode, run, 0.01)
    truth = 290 + np.exp(-0.5)
    assert abs(plain.value - truth) <= plain.error < 1e-3
    assert discounted.value == pytest.approx(
        truth * np.exp(-9.995 - 0.0049), rel=1e-4
    )  # The trapezoid at t = 1 is half.


@MODES
def test_a_solver_keeps_short_steps_at_a_late_time(mode):
    def run(kappa):
        options = dict(key=KEY, dt=5e-5, solver=diffrax.Heun())
        return jd.simulate(OU(kappa, 290.0, 0.0), 291.0, [2020, 2021], **options)[-1, 0]

    assert call(mode, run, 1.0) == pytest.approx(290 + np.exp(-1), abs=1e-4)


@pytest.mark.slow
def test_traced_times_that_rounding_has_blurred_are_refused():
    run = lambda t0: jd.monte_carlo(OU(), jnp.square, t0 + 10, 0.0, key=KEY, paths=1000, t0=t0, dt=0.05)
    mc = jax.vmap(run)(jnp.array([0.0, 2024.0, 1.7e9]))
    assert mc.ok.tolist() == [True, True, False] and np.isnan(mc.value[2])
    assert np.all(abs(mc.value[:2] - 0.5) < mc.error[:2])


@pytest.mark.slow
def test_a_clock_too_fine_for_float32_is_right_eagerly_and_refused_when_traced():
    def run(size, start=1.7e9):
        sde = jd.SDE(lambda t, x, p: size * jnp.cos(t - start), lambda t, x, p: 0.0, 1)
        mc = jd.monte_carlo(sde, jnp.sum, start + 2, 0.0, key=KEY, paths=300, t0=start, dt=0.002)
        return mc, jd.simulate(sde, 0.0, [start, start + 2], key=KEY, dt=0.002)[-1, 0]

    mc, end = run(1.0)
    assert mc.value.dtype == end.dtype == np.float32
    assert abs(mc.value - np.sin(2)) < mc.error < 0.01 and end == pytest.approx(mc.value)
    mc, end = jax.jit(run)(1.0)
    assert not mc.ok and np.isnan([mc.value, end]).all()
    with pytest.raises(jd.AccuracyError, match="Measure time from the start"):
        run(1.0, start=1e15)
