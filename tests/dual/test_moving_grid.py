"""Laws that are far from normal, under noise that is too weak for a box."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdual as jd


def wrapped(twist=3.0):
    """A normal cloud that is wound into an arc: X = exp(Y) (cos φ, sin φ), where φ turns at the rate `twist` · Y.

    Y is a Wiener process of noise 0.1, so Y and φ are jointly normal.
    """

    def drift(t, x, p):
        turning = p * jnp.log(x @ x) / 2
        return 0.005 * x + turning * jnp.array([-x[1], x[0]])

    return jd.SDE(drift, lambda t, x, p: 0.1 * x[:, None], 2, twist)


def wrapped_mean(t, twist=3.0, x0=(1.0, 0.0)):
    """E[X₁ + iX₂] = E exp(Y + iφ)."""
    y = jnp.log(x0[0] ** 2 + x0[1] ** 2) / 2
    spread = 0.01 * jax.lax.complex(t - twist**2 * t**3 / 3, twist * t**2 + 0 * y)
    mean = jax.lax.complex(*map(jnp.asarray, x0)) * jnp.exp(jax.lax.complex(0 * y, twist * t * y) + spread / 2)
    return jnp.array([mean.real, mean.imag])


@pytest.mark.slow
def test_a_cloud_that_is_wound_into_an_arc():
    times, x0 = np.array([2.0, 1.0]), np.array([1.0, 0.0])
    u = jd.expectation(wrapped(), lambda x: x, times, center=x0, radius=0, rtol=1e-3, basis="moving grid", discount=0.1)
    np.testing.assert_allclose(u(x0), [np.exp(-0.1 * t) * wrapped_mean(t) for t in times], rtol=1e-3)


@pytest.mark.study
def test_paths_that_split_between_two_wells_are_found_without_being_asked_for():
    """dX = X(1 − X²)dt maps to dY = Y dt by Y = X/√(1 − X²). The noise is additive in Y."""
    sigma, t = 0.03, 5.0

    def drift(t, x, p):
        room = 1 - x[0] ** 2
        return jnp.array([x[0] * room - 1.5 * sigma**2 * x[0] * room**2, -x[1]])

    sde = jd.SDE(drift, lambda t, x, p: jnp.array([sigma * jnp.abs(1 - x[0] ** 2) ** 1.5, 0.1]), 2)
    u = jd.expectation(sde, lambda x: x[0] + x[1] ** 2, t, center=[0.01, 0.0], radius=0, rtol=1e-3)
    z = np.linspace(-9, 9, 20_001)
    y = 0.01 / np.sqrt(1 - 1e-4) * np.exp(t) + sigma * np.sqrt(np.expm1(2 * t) / 2) * z
    truth = np.average(y / np.hypot(1, y), weights=np.exp(-(z**2) / 2)) - 0.005 * np.expm1(-2 * t)
    assert u.plan.basis == "moving grid"
    np.testing.assert_allclose(u([0.01, 0.0]), truth, rtol=1e-3)


@pytest.mark.study
def test_derivatives_in_a_parameter_and_in_the_start():
    options = dict(radius=0, rtol=1e-3, basis="moving grid", order=36)
    value = lambda twist, x0: jd.expectation(wrapped(twist), jnp.sum, 1.0, center=x0, **options)(x0)
    arguments = 3.0, jnp.array([1.0, 0.2])
    found, expected = (jax.grad(f, (0, 1))(*arguments) for f in (value, lambda *a: wrapped_mean(1.0, *a).sum()))
    np.testing.assert_allclose(np.append(*found), np.append(*expected), rtol=1e-3)


@pytest.mark.study
def test_a_well_that_few_paths_reach_far_beyond_the_grid_is_not_overlooked():
    """A few paths cross the barrier at 0.5, and go on to 200."""
    drift = lambda t, x, p: jnp.array([-20 * x[0] * jnp.tanh(4 * (0.5 - x[0])) * (1 - x[0] / 200), -x[1]])
    ask = lambda **options: jd.moments(jd.SDE(drift, lambda t, x, p: 0.45, 2), 3.0, radius=0, rtol=1e-3, **options)
    with pytest.raises(jd.AccuracyError):
        ask(basis="moving grid", effort=0.3)
