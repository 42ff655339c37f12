"""A face where the noise and the inward drift vanish holds the path, and other faces reflect."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxdual as jd

KEY = jax.random.key(0)
SOLVERS = {"euler": None, "heun": diffrax.Heun(), "milstein": diffrax.ItoMilstein()}


def sample(sde, f, t, x0, dt=0.004, **options):
    return jd.monte_carlo(sde, f, t, x0, key=KEY, paths=20_000, dt=dt, **options)


def assert_covers(mc, truth, at_most):
    assert np.all(abs(mc.value - np.array(truth)) <= mc.error) and np.all(mc.error <= at_most), mc


@pytest.mark.study
@pytest.mark.parametrize(
    "calculus, solver", [*(("ito", name) for name in SOLVERS), ("stratonovich", "euler"), ("stratonovich", "heun")]
)
def test_feller_diffusion_dies_out_and_stays_dead(calculus, solver):
    """dX = √X dW, beside an axis whose noise goes on. It is extinct by time t with probability exp(−2x₀/t)."""
    drift = lambda t, x, p: jnp.array([-0.25 * (calculus == "stratonovich"), -x[1]])
    noise = lambda t, x, p: jnp.array([[jnp.sqrt(x[0]), 0.0], [0.5, 1.0]])
    sde = jd.SDE(drift, noise, 2, calculus=calculus, domain=((0, None), None))
    mc = sample(sde, lambda x: [x[0] <= 0, x[0] == 0, x[0]], 1.0, [0.5, 0.0], solver=SOLVERS[solver])
    assert_covers(mc, [np.exp(-1), np.exp(-1), 0.5], 0.08)
    assert abs(mc.value[0] - np.exp(-1)) < 0.015
    xs = jd.simulate(sde, [0.5, 0.0], np.linspace(0, 1, 51), key=KEY, paths=200, dt=0.02, solver=SOLVERS[solver])
    dead = np.asarray(xs[..., 0] == 0)
    assert dead.any() and np.all(dead[:, 1:] >= dead[:, :-1]) and np.all(np.diff(xs[..., 1]) != 0)


def test_a_gene_is_fixed_with_kimuras_probability():
    sde = jd.SDE(lambda t, x, p: 2 * x * (1 - x), lambda t, x, p: jnp.sqrt(x * (1 - x)), 1, domain=(0, 1))
    assert_covers(sample(sde, lambda x: x[0] >= 1, 12.0, 0.1), np.expm1(-0.4) / np.expm1(-4), 0.1)


def test_a_face_holds_although_rounding_leaves_it_some_noise():
    sde = jd.SDE(lambda t, x, p: 0 * x, lambda t, x, p: jnp.sqrt(jnp.sin(np.pi * x)), 1, domain=(0, 1))
    assert_covers(sample(sde, lambda x: x[0] >= 1, 6.0, 0.3), 0.3, 0.1)


@pytest.mark.slow
def test_a_noise_that_is_switched_off_on_the_face_makes_a_barrier():
    sde = jd.SDE(lambda t, x, p: 0 * x, lambda t, x, p: jnp.where(x > 90, 0.2 * x, 0), 1, domain=(90, None))
    assert_covers(sample(sde, lambda x: jnp.maximum(x[0] - 100, 0), 1.0, 100.0), 6.4674, 2.5)


def test_a_drift_holds_a_path_on_a_face_without_noise_until_it_turns():
    sde = jd.SDE(lambda t, x, p: jnp.where(t < 1, -1.0, 1.0), lambda t, x, p: 0.0, 1, domain=(0, None))
    xs = jd.simulate(sde, 0.105, [0.0, 0.5, 2.0], key=KEY, dt=0.01)[:, 0]
    assert xs[1] == 0 and xs[2] == pytest.approx(1, abs=0.011)


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["euler", "heun"])
def test_an_inward_drift_frees_the_path(solver):
    """With Stratonovich noise √X, the process is (√x₀ + W/2)², which passes through 0 and has no mass there."""
    sde = jd.SDE(lambda t, x, p: 0 * x, lambda t, x, p: jnp.sqrt(x), 1, calculus="stratonovich", domain=(0, None))
    mc = sample(sde, lambda x: [x[0], x[0] < 0.1, x[0] <= 0], 1.0, 0.0, solver=SOLVERS[solver])
    assert_covers(mc, [0.25, stats.chi2.cdf(0.4, 1), 0], 0.2)
