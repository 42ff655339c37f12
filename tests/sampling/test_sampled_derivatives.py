"""A sampled derivative is right, or it is refused where a jump or a kink would make it miss a term."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxdual as jd

KEY = jax.random.key(0)
GBM = jd.models.geometric_brownian_motion


def mean(sde, f, x0, t=1.0, paths=20_000, **options):
    return jd.monte_carlo(sde, f, t, x0, key=KEY, paths=paths, dt=0.02, **options).value


def model(drift, noise=lambda t, x: 1.0, **options):
    return jd.SDE(lambda t, x, p: drift(t, x), lambda t, x, p: noise(t, x), 1, **options)


def call(x, strike):
    return jnp.where(x[0] > strike, x[0] - strike, 0)


REVERTING = model(lambda t, x: -x)
JUMPS = {
    "a threshold in f": ("`f`", lambda a: mean(GBM(0.0, 0.2), lambda x: x[0] > a, 1.0)),
    "a parameter behind a rare event": ("`f`", lambda a: mean(GBM(0.0, 0.2 * a), lambda x: x[0] > 2.2, 1.0)),
    "rounding in f": ("`f`", lambda a: mean(REVERTING, lambda x: jnp.floor(x[0]), a)),
    "the mass on a face": (
        "`f`",
        lambda a: mean(model(lambda t, x: 0 * x, lambda t, x: x**0.5, domain=(0, None)), lambda x: x[0] == 0, a),
    ),
    "a threshold in the drift": (
        "drift",
        lambda a: mean(model(lambda t, x: jnp.where(x > a, -0.1, 0.1) - x), jnp.sum, 0.0),
    ),
    "a time in the drift": (
        "drift",
        lambda a: mean(model(lambda t, x: jnp.where(t > 0.4 * a, 1, 0) - x), jnp.sum, 0.0),
    ),
    "the noise": (
        "noise",
        lambda a: mean(model(lambda t, x: -a * x, lambda t, x: jnp.where(x > 0.3, 2.0, 1.0)), jnp.sum, 0.0),
    ),
    "the discount": ("discount", lambda a: mean(REVERTING, lambda x: 1.0, 0.0, discount=lambda t, x, p: x[0] > a)),
    "the Stratonovich correction": (
        "slope of the noise",
        lambda a: mean(model(lambda t, x: -x, lambda t, x: 1 + abs(x), calculus="stratonovich"), jnp.sum, a),
    ),
    "simulate": ("drift", lambda a: jd.simulate(model(lambda t, x: -jnp.sign(x)), a, [0, 1], key=KEY, dt=0.02)[1, 0]),
}


@pytest.mark.study
@pytest.mark.parametrize("name", JUMPS)
def test_a_derivative_through_a_jump_is_refused(name):
    culprit, function = JUMPS[name]
    with pytest.raises(jd.AccuracyError, match=f"jump in [^,]*{culprit}"):
        jax.grad(function)(1.05)


@pytest.mark.study
@pytest.mark.parametrize("float64", [True, False])
def test_when_traced_the_value_stays_and_the_derivative_is_nan(float64):
    digital = lambda strike: mean(GBM(0.0, 0.2), lambda x: x[0] > strike, 1.0)
    with jax.enable_x64(float64):
        values, slopes = jax.vmap(jax.value_and_grad(digital))(jnp.array([1.05, 100.0]))
        assert np.isnan(jax.jacfwd(jax.jit(digital))(1.05))
    assert values[0] == pytest.approx(0.36544, abs=0.015) and np.isnan(slopes[0])
    assert slopes[1] == 0  # No path comes near this strike.


@pytest.mark.study
@pytest.mark.parametrize("float64", [True, False])
def test_a_call_has_its_first_derivatives_and_no_second(float64):
    price = lambda spot, strike: mean(GBM(0.0, 0.2), lambda x: call(x, strike), spot)
    with jax.enable_x64(float64):
        delta, by_strike = jax.grad(price, (0, 1))(1.0, 1.05)
        with pytest.raises(jd.AccuracyError, match="second derivative"):
            jax.grad(jax.grad(price, 1), 1)(1.0, 1.05)
    above = np.log(1 / 1.05) / 0.2 + 0.1
    assert [delta, by_strike] == pytest.approx([stats.norm.cdf(above), -stats.norm.cdf(above - 0.2)], abs=0.015)


@pytest.mark.study
def test_smooth_problems_keep_their_second_derivatives():
    moment = lambda spot: mean(GBM(0.0, 0.2), lambda x: x[0] ** 2, spot)
    assert jax.hessian(moment)(1.0) == pytest.approx(2 * np.exp(0.04), rel=0.02)


@pytest.mark.study
def test_continuous_functions_with_branches_keep_their_derivatives():
    """With one key the mean is a continuous function of the parameter, so a finite difference is the reference."""

    def function(a):
        drift = lambda t, x: (
            jnp.interp(x, jnp.array([-1.0, 0.0, 2.0]), jnp.array([1.0, 0.0, -a])) - jnp.clip(x, -a, 0.5)
        )
        root = lambda x: jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)), 0)
        sde = model(drift, lambda t, x: 1 + 0.2 * abs(x - a))
        return mean(sde, lambda x: root(x[0]) + call(x, a), 0.1, paths=500, discount=lambda t, x, p: jax.nn.relu(x[0]))

    np.testing.assert_allclose(jax.grad(function)(0.7), (function(0.7 + 1e-8) - function(0.7 - 1e-8)) / 2e-8, rtol=1e-4)


@pytest.mark.study
@pytest.mark.parametrize("solver", [None, diffrax.Heun()], ids=["euler", "heun"])
def test_square_root_noise_keeps_its_derivative_where_paths_meet_the_face(solver):
    noise = lambda t, x: jnp.where(x > 0, jnp.sqrt(x), 0)
    level = lambda theta: mean(model(lambda t, x: theta - x, noise, domain=(0, None)), jnp.sum, 0.2, solver=solver)
    assert jax.grad(level)(0.4) == pytest.approx(1 - np.exp(-1), abs=0.05)


@pytest.mark.study
def test_a_jump_that_does_not_move_is_harmless():
    def function(size):
        sde = model(lambda t, x: jnp.where(t > 0.4, size, 0) - x)
        return mean(sde, lambda x: x[0], 0.0, paths=300)

    assert jax.jacfwd(function)(2.0) == pytest.approx(1 - np.exp(-0.6), abs=0.02)
    discounted = lambda rate: mean(REVERTING, lambda x: x[0] > 0, 0.0, discount=rate)
    assert jax.grad(discounted)(0.1) == pytest.approx(-np.exp(-0.1) / 2, abs=0.015)


@pytest.mark.slow
def test_a_reflected_path_has_a_first_derivative_and_no_second():
    """The process is |x₀ + W|, whose mean has the slope 2Φ(x₀) − 1 and a curvature that no single path has."""
    level = lambda x0: mean(model(lambda t, x: 0 * x, domain=(0, None)), jnp.sum, x0)
    assert jax.grad(level)(0.5) == pytest.approx(2 * stats.norm.cdf(0.5) - 1, abs=0.03)
    assert np.isnan(jax.jit(jax.hessian(level))(0.5))
