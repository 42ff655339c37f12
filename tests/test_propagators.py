"""Each solver of dv/dt = G v by itself, against SciPy and its own order of convergence."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, linalg

from jaxdual.propagators.constant import averaged, chebyshev, rational, squaring, taylor
from jaxdual.propagators.stepping import Stepping
from jaxdual.propagators.varying import Clock, backward, forward

RNG = np.random.default_rng(0)
RATES = RNG.uniform(0, 1, (6, 6))
CHAIN = RATES - np.diag(RATES.sum(1))  # the generator of a Markov chain
TURN = RATES - RATES.T
V, TIMES = RNG.normal(size=(2, 6)), np.array([0.7, 0.0, 2.0])

CONSTANT = {
    "squaring": squaring,
    "taylor": lambda matrix, v, times: taylor(lambda v: v @ matrix.T, v, times, 1000).values,
    "chebyshev": lambda matrix, v, times: chebyshev(lambda v: v @ matrix.T, v, times, 1000, 3.0).values,
    "rational": lambda matrix, v, times: rational(matrix, v, times, 60.0),
}


def exponentials(matrix, times=TIMES):
    return np.stack([V @ linalg.expm(t * matrix).T for t in times])


@pytest.mark.parametrize("name", CONSTANT)
def test_values_derivatives_and_the_adjoint_are_those_of_the_exponential(name):
    solve = jax.jit(lambda matrix: jax.jvp(lambda matrix: CONSTANT[name](matrix, V, TIMES), (matrix,), (TURN,)))
    values, derivatives = solve(CHAIN)
    np.testing.assert_allclose(values, exponentials(CHAIN), atol=1e-9)
    expected = [V @ linalg.expm_frechet(t * CHAIN, t * TURN)[1].T for t in TIMES]
    np.testing.assert_allclose(derivatives, expected, atol=1e-8)
    # ⟨w, exp(tG) v⟩ = ⟨exp(tGᵀ) w, v⟩, where w and v are the two rows.
    np.testing.assert_allclose(values[:, 0] @ V[1], solve(CHAIN.T)[0][:, 1] @ V[0], atol=1e-9)


def test_rational_steps_have_order_7_and_damp_what_is_stiff():
    solve = jax.jit(lambda matrix, steps: rational(matrix, V, np.array([2.0]), steps))
    coarse, fine = (np.abs(solve(TURN, steps) - exponentials(TURN, [2.0])).max() for steps in (6.0, 12.0))
    assert np.log2(coarse / fine) == pytest.approx(7, abs=0.5)
    np.testing.assert_allclose(solve(-1e12 * np.eye(6), 1.0), 0, atol=1e-9)


def test_squaring_keeps_a_slow_rate_beside_a_fast_one():
    found = squaring(jnp.diag(jnp.array([-1e-9, -1e9])), jnp.ones((1, 2)), jnp.array([1e9]))
    np.testing.assert_allclose(found[0, 0], [np.exp(-1), 0], atol=1e-13)


@pytest.mark.parametrize("turning", [0, 100])
def test_chebyshev_steps_are_few_for_fast_decay_and_stay_right_for_fast_turning(turning):
    matrix, times = 300 * CHAIN + turning * TURN - np.diag(np.arange(6.0)), np.array([0.004, 1.0])
    product = lambda v: v @ matrix.T
    found = chebyshev(product, V, times, 1e4, -matrix.diagonal().min())
    np.testing.assert_allclose(found.values, exponentials(matrix, times), atol=1e-10)
    assert turning or found.steps < taylor(product, V, times, 1e4).steps / 2


def test_taylor_steps_that_run_out_give_nan():
    assert np.isnan(taylor(lambda v: -1e6 * v, jnp.ones((1, 2)), jnp.ones(1), 10).values).all()


def test_the_long_average_is_the_mean_under_the_stationary_law():
    law = linalg.null_space(CHAIN.T)[:, 0]
    np.testing.assert_allclose(jax.jit(averaged)(CHAIN, V), np.outer(V @ law / law.sum(), np.ones(6)), rtol=1e-3)


def switched(t):
    """Matrices that don't commute, with a jump at t = 0.4."""
    return CHAIN + jnp.where(t < 0.4, jnp.sin(3 * t), -1.0) * TURN


def by_scipy(end):
    """The backward equation ∂u/∂s = −G(s) u, from the end down to 0, in one piece on each side of the jump."""
    u = V.T.ravel()
    for span, factor in [((end, 0.4), lambda s: -1.0), ((0.4, 0.0), lambda s: np.sin(3 * s))]:
        field = lambda s, u, factor=factor: -((CHAIN + factor(s) * TURN) @ u.reshape(6, 2)).ravel()
        u = integrate.solve_ivp(field, span, u, "DOP853", rtol=1e-13, atol=1e-14).y[:, -1]
    return u.reshape(6, 2).T


product_at = lambda t: lambda v: v @ switched(t).T
CLOCK = Clock(np.array(0.0), np.array([1.0, 0.6]), np.array([0.4, np.inf]))


@pytest.mark.parametrize("stiff", [False, True])
def test_runge_kutta_steps_run_backward_from_each_end(stiff):
    found = jax.jit(lambda v: backward(product_at, v, CLOCK, Stepping(1e-10, stiff=stiff)))(V).values
    np.testing.assert_allclose(found, [by_scipy(end) for end in CLOCK.times], atol=1e-8)


def test_forward_steps_follow_a_nonlinear_equation_across_a_jump():
    """dy/dt = −k y² has 1/y = 1/y₀ + ∫k."""
    rate_at = lambda t: lambda y: -jnp.where(t < 0.4, 1.0, 3.0) * y**2
    solve = jax.jit(lambda most: forward(rate_at, jnp.array([2.0]), CLOCK, Stepping(1e-10, most)))
    found = solve(1000.0)
    np.testing.assert_allclose(1 / found.values[:, 0], 0.5 + 0.4 + 3 * (CLOCK.times - 0.4), rtol=1e-8)
    assert np.isnan(solve(found.steps / 2).values[0])
