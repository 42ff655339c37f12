import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import least_squares

from jaxdual.least_squares import gauss_newton, levenberg_marquardt

TIMES = np.linspace(0, 3, 25)
DATA = 2 * np.exp(-1.3 * TIMES) + 0.3 + 0.02 * np.random.default_rng(0).normal(size=25)


def squares(residual):
    return lambda x: gauss_newton(residual(x), jax.jacfwd(residual)(x))


def decay(x, xp=jnp):
    return x[0] * xp.exp(-x[1] * TIMES) + x[2] - DATA


def rosenbrock(x):
    return jnp.array([10 * (x[1] - x[0] ** 2), 1 - x[0]])


@pytest.mark.parametrize("bounds", [(-np.inf, np.inf), ([0, 0, 0.4], [1.8, 5, 1])])
def test_agrees_with_scipy(bounds):
    start, (lower, upper) = np.array([1.0, 3.0, 0.9]), map(np.asarray, bounds)
    expected = least_squares(decay, start, bounds=bounds, args=(np,), xtol=1e-14, ftol=1e-14, gtol=1e-14)
    found = levenberg_marquardt(squares(decay), jnp.asarray(start), lower=lower, upper=upper)
    assert found.converged
    np.testing.assert_allclose(found.x, expected.x, rtol=1e-6)
    np.testing.assert_allclose(found.cost, expected.cost, rtol=1e-10)


def test_steps_do_not_depend_on_units():
    solve = jax.jit(lambda units: levenberg_marquardt(squares(lambda x: decay(x / units)), units, rtol=1e-10))
    units = jnp.array([1e-9, 1.0, 1e9])
    plain, scaled = solve(jnp.ones(3)), solve(units)
    assert plain.steps == scaled.steps
    np.testing.assert_allclose(scaled.x / units, plain.x, rtol=1e-9)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float64])
def test_each_member_of_a_batch_reports_its_own_fate(dtype):
    solve = lambda x, steps, target: levenberg_marquardt(squares(rosenbrock), x, steps=steps, target=target)
    starts = jnp.array([[-1.2, 1], [-1.2, 1], [np.nan, 1], [-1.2, 1]], dtype)
    found = jax.vmap(solve)(starts, jnp.array([200, 3, 200, 200]), jnp.array([-1, -1, -1, 0.1], dtype))
    assert found.converged.tolist() == [True, False, False, True]
    assert found.steps[1] == 3 and found.steps[2] == 1 and found.steps[3] < found.steps[0]
    assert found.cost[2] == np.inf and found.cost[3] <= 0.1 and found.x.dtype == dtype
    np.testing.assert_allclose(found.x[0], 1, atol=1e-5)


def test_backs_away_from_a_non_finite_trial_and_traces_once():
    traces = []

    def quadratic(x):  # the first full step, from 10, lands at a negative x
        traces.append(x)
        return squares(lambda x: jnp.log(x) + 1)(x)

    found = levenberg_marquardt(quadratic, jnp.array([10.0]))
    assert found.converged and len(traces) == 1
    np.testing.assert_allclose(found.x, np.exp(-1), rtol=1e-12)


def test_a_stall_is_not_convergence():
    uphill = lambda x: (jnp.sum(x**2), -2 * x, jnp.eye(2))
    found = levenberg_marquardt(uphill, jnp.ones(2), steps=1000)
    assert not found.converged and found.steps < 30
    np.testing.assert_array_equal(found.x, 1)


def test_singular_curvature():
    found = levenberg_marquardt(squares(lambda x: jnp.array([x[0] + x[1] - 1, x[0] + x[1] - 3])), jnp.zeros(3))
    assert found.converged
    np.testing.assert_allclose([found.x[0] + found.x[1], found.x[2]], [2, 0], atol=1e-6)
