"""`jit`, `vmap`, derivatives, and what is compiled when."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdual as jd
from jaxdual import models

f = lambda x: x[-1] ** 2
X = np.array([0.5, 0.5])


@pytest.fixture(scope="module")
def value():
    sde = models.van_der_pol()
    plan = jd.expectation(sde, f, 0.1).plan
    return lambda epsilon, t=0.1: jd.expectation(sde.replace(epsilon=epsilon), f, t, plan=plan)(X)


def test_members_agree_with_single_calls_and_a_failure_spoils_no_other(value):
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(value)))(jnp.array([0.5, jnp.nan, 1.5, -50.0]))
    np.testing.assert_allclose(values[::2], [value(0.5), value(1.5)], rtol=1e-10)
    np.testing.assert_allclose(slopes[0], (value(0.501) - value(0.499)) / 0.002, rtol=1e-6)
    assert np.isnan(values[1::2]).all() and np.isnan(slopes[1::2]).all()  # With ε so far below 0, paths explode.


@pytest.mark.slow
def test_derivatives_in_time_and_of_second_order(value):
    np.testing.assert_allclose(
        jax.jacfwd(value, 1)(1.0, 0.1), (value(1.0, 0.1001) - value(1.0, 0.0999)) / 2e-4, rtol=1e-6
    )
    kappa = lambda k: jd.expectation(models.ornstein_uhlenbeck(k), lambda x: x[0], 2.0)(1.0)
    np.testing.assert_allclose(jax.jit(jax.hessian(kappa))(0.5), 4 * np.exp(-1), rtol=1e-10)


@pytest.mark.study
def test_an_eager_gradient_searches_like_an_eager_call():
    value = lambda gamma: jd.expectation(models.ckls(gamma=gamma), f, 0.5, center=1.0, rtol=1e-6)(1.5)
    np.testing.assert_allclose(jax.grad(value)(0.75), (value(0.76) - value(0.74)) / 0.02, rtol=1e-3)


@pytest.mark.slow
def test_a_fixed_plan_serves_under_vmap_and_results_are_pytrees():
    u = jax.vmap(lambda t: jd.expectation(models.double_well(), f, t, radius=2.0))(jnp.array([0.1, 1.0, -1.0]))
    np.testing.assert_array_equal(u.ok, [True, True, False])
    np.testing.assert_allclose(u(0.5), [0.381077367, 0.832897158, np.nan], rtol=1e-4)


def test_a_parameter_at_zero_keeps_its_terms():
    value = lambda b: jd.expectation(models.double_well(-1.0, b, 0.0), lambda x: x[0], 0.5, order=9, rtol=None)(1.0)
    np.testing.assert_allclose(jax.grad(value)(0.0), -np.exp(-0.5) * (1 - np.exp(-1)) / 2, rtol=1e-9)


@pytest.mark.parametrize("nonlinear", [lambda x: x**3, jnp.sinh], ids=["lattice", "box"])
def test_new_values_lambdas_and_constants_compile_nothing_and_are_never_stale(nonlinear, compilations):
    def solve(constant, sigma, t, **options):
        sde = jd.SDE(lambda t, x, p: -constant * nonlinear(x), lambda t, x, p: p, 1, sigma)
        return jd.expectation(sde, lambda x: constant * x[0] ** 2, t, **options)

    first = solve(1.0, 0.5, 0.2)
    before = solve(1.0, 0.5, 0.2, plan=first.plan)(0.5)
    with compilations() as names:
        after = solve(4.0, 1.0, 0.05, plan=first.plan)(0.5)  # the same process on a faster clock
    assert not names
    np.testing.assert_allclose(after, 4 * before, rtol=1e-7)


def test_the_solve_is_keyed_on_monomials_not_on_wording(compilations):
    options = dict(order=20, basis="monomial", rtol=None)
    reworded = jd.SDE(lambda t, x, p: x * (2 - x * x), lambda t, x, p: 0.5, 1)
    for _ in range(2):
        jd.expectation(jd.SDE(lambda t, x, p: x - x**3, lambda t, x, p: 1.0, 1), f, 0.1, **options)
    with compilations() as names:
        jd.expectation(reworded, lambda x: x[0], 0.2, **options)
    assert not names


@pytest.mark.study
def test_factorised_boxes_under_vmap():
    angle = lambda omega, **options: jd.expectation(models.pendulum(omega), lambda x: x[0], 0.3, **options)
    plan = angle(1.0, order=30, basis="legendre").plan
    values = jax.jit(jax.vmap(lambda omega: angle(omega, plan=plan)(X)))(jnp.array([0.9, 1.0, 1.1]))
    np.testing.assert_allclose(values[2], angle(1.1, plan=plan)(X), rtol=1e-8)
