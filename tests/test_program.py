"""Functions that are unusual but valid work in every verb, and a program's key holds all that it depends on."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdual as jd
from jaxdual.precision import in_float64
from jaxdual.tracing.program import trace

unit = lambda t, x, p: 1.0
KEY = jax.random.key(3)
TIMES = 0.5 * np.arange(300)


def series(rate):
    """An exact path of the Ornstein–Uhlenbeck process with unit noise."""
    decay, xs = np.exp(-rate * 0.5), [0.0]
    for normal in np.random.default_rng(0).normal(size=len(TIMES) - 1):
        xs.append(decay * xs[-1] + np.sqrt((1 - decay**2) / (2 * rate)) * normal)
    return np.array(xs)[:, None]


def printing(t, x, p):
    jax.debug.print("{} at {}", x, t)
    return jax.lax.cond(p > 0, lambda: (jax.debug.print("{}", x), -p * x)[1], lambda: -p * x)


def scaled_backward(factor):
    """The identity, with a `custom_vjp` that scales its derivative."""
    function = jax.custom_vjp(lambda y: y)
    function.defvjp(lambda y: (function(y), None), lambda _, cotangent: (factor * cotangent,))
    return function


def scaled_forward(factor):
    function = jax.custom_jvp(lambda y: y)
    function.defjvp(lambda primals, tangents: (function(*primals), factor * tangents[0]))
    return function


ODD_DRIFTS = {
    "print": printing,
    "key": lambda t, x, p: -p * x * jnp.ceil(jax.random.uniform(KEY)),
    "assertion on the state": lambda t, x, p: -p * eqx.error_if(x, jnp.abs(x[0]) > 50, "far"),
    "assertion on a parameter": lambda t, x, p: -p * eqx.error_if(x, p > 1e6, "fast"),
    "custom_vjp": lambda t, x, p: -scaled_backward(1.0)(p) * x,
}


@pytest.mark.study
@pytest.mark.parametrize("name", ODD_DRIFTS)
def test_an_odd_drift_works_in_every_verb(name):
    sde = jd.SDE(ODD_DRIFTS[name], unit, 1, 1.0)
    variance = (1 - np.exp(-2)) / 2
    np.testing.assert_allclose(jd.expectation(sde, lambda x: x[0], 1.0)(0.5), 0.5 / np.e, rtol=1e-6)
    np.testing.assert_allclose(jd.expectation(sde, lambda x: jnp.cos(x[0]), 1.0)(0.0), np.exp(-variance / 2), rtol=1e-4)
    sampled = jd.monte_carlo(sde, lambda x: x[0], 1.0, 0.5, key=KEY, dt=0.01, paths=2000)
    assert abs(sampled.value - 0.5 / np.e) < 4 * sampled.stderr
    plain = jd.estimate(jd.SDE(lambda t, x, p: -p * x, unit, 1, 1.0), TIMES, series(0.7))
    np.testing.assert_allclose(jd.estimate(sde, TIMES, series(0.7)).params, plain.params, rtol=1e-5)


def test_a_key_may_be_a_parameter():
    sde = jd.SDE(lambda t, x, p: -jax.random.uniform(p) * x, unit, 1, KEY)
    np.testing.assert_allclose(jd.expectation(sde, lambda x: x[0], 1.0)(1.0), np.exp(-jax.random.uniform(KEY)))


def test_an_assertion_that_fails_is_raised():
    with pytest.raises(Exception, match="fast"):
        jd.expectation(jd.SDE(ODD_DRIFTS["assertion on a parameter"], unit, 1, 1e7), lambda x: x[0], 1.0)


@pytest.mark.study
@pytest.mark.parametrize("scaled", [scaled_forward, scaled_backward])
@pytest.mark.parametrize("where", ["parameter", "state"])
def test_rules_from_one_line_of_source_each_give_their_own_gradient(scaled, where):
    for factor in (2.0, 3.0):
        rule = scaled(factor)
        drift = lambda t, x, p, rule=rule: -rule(p) * x if where == "parameter" else -rule(p * x)
        mean = lambda p, drift=drift: jd.expectation(jd.SDE(drift, unit, 1, p), lambda x: jnp.sin(x[0]), 1.0)(0.5)
        exact = lambda p: jnp.sin(0.5 * jnp.exp(-p)) * jnp.exp(jnp.expm1(-2 * p) / (4 * p))
        np.testing.assert_allclose(jax.grad(mean)(1.0), factor * jax.grad(exact)(1.0), rtol=1e-3)


@pytest.mark.slow
def test_a_custom_vjp_has_a_second_derivative():
    square = jax.custom_vjp(jnp.square)
    square.defvjp(lambda y: (square(y), y), lambda y, cotangent: (2 * y * cotangent,))
    mean = lambda p: jd.expectation(jd.SDE(lambda t, x, p: -square(p) * x, unit, 1, p), lambda x: x[0], 1.0)(1.0)
    np.testing.assert_allclose(jax.hessian(mean)(1.0), 2 / np.e, rtol=1e-6)


def test_a_custom_vjp_that_closes_over_a_parameter_has_values_and_names_its_fault():
    def drift(t, x, p):
        times_p = jax.custom_vjp(lambda y: p * y)
        times_p.defvjp(lambda y: (times_p(y), None), lambda _, cotangent: (cotangent,))
        return -times_p(1.0) * x

    mean = lambda p: jd.expectation(jd.SDE(drift, unit, 1, p), lambda x: x[0], 1.0)(1.0)
    np.testing.assert_allclose(mean(1.0), 1 / np.e)
    with pytest.raises(TypeError, match="custom_vjp.*Pass it as an argument"):
        jax.grad(mean)(1.0)


FRESH = {
    "custom_vjp": lambda c: lambda t, x, p: -c * scaled_backward(1.0)(x),
    "custom_jvp": lambda c: lambda t, x, p: -c * scaled_forward(1.0)(x),
    "jit": lambda c: jax.jit(lambda t, x, p: -c * x),
    "loop over a parameter": lambda c: lambda t, x, p: -c * jax.lax.fori_loop(0, 2, lambda i, y: y * y, p) * x,
}


@pytest.mark.parametrize("name", FRESH)
def test_a_fresh_function_with_a_new_constant_compiles_nothing(name, compilations):
    def means(c):
        sde = jd.SDE(FRESH[name](c), unit, 1, 1.0)
        jd.simulate(sde, 1.0, np.array([0.0, 1.0]), key=KEY, dt=0.1, paths=2)
        return jd.expectation(sde, lambda x: x[0], 1.0)(1.0)

    means(0.5), means(0.6)
    with compilations() as names:
        found = means(0.7)
    assert not names
    np.testing.assert_allclose(found, np.exp(-0.7))


@pytest.mark.parametrize(
    "drift, mend",
    [
        (lambda t, x, p: np.sin(x), "NumPy.*jnp.sin"),
        (lambda t, x, p: x if x[0] > 0 else -x, "`if`.*jnp.where"),
        (lambda t, x, p: math.sin(x[0]), "math.sin.*jnp.sin"),
        (lambda t, x, p: x[x > 0], "mask.*jnp.where"),
    ],
)
def test_a_function_that_jax_cannot_trace_is_named_with_the_mend(drift, mend):
    with pytest.raises(TypeError, match=f"`drift`.*line \\d+ of test_program.py.*{mend}"):
        jd.SDE(drift, unit, 1)
    with pytest.raises(TypeError, match="`diffusion`"):
        jd.SDE(unit, drift, 1)
    with pytest.raises(TypeError, match=f"`f`.*{mend}"):
        jd.expectation(jd.SDE(unit, unit, 1), lambda x: drift(0, x, None), 1.0)


@pytest.mark.parametrize(
    "third",
    [
        jax.jit(lambda x: x[2]),
        jax.checkpoint(lambda x: x[-3]),
        lambda x: jax.lax.cond(x[0] > 0, lambda: x[2], lambda: x[0]),
        lambda x: x[np.array([0, 2])].sum(),
        lambda x: x[jnp.array([0, 2])].sum(),
    ],
)
def test_an_index_past_the_end_is_refused_wherever_it_stands(third):
    with pytest.raises(ValueError, match="index -?[23] of 2"):
        jd.SDE(lambda t, x, p: third(x) * x, unit, 2)


def test_a_function_that_draws_numbers_keeps_the_callers_precision():
    value = in_float64(lambda function: trace(function)())
    with jax.enable_x64(False):
        assert value(lambda: jax.random.normal(KEY)) == jax.random.normal(KEY)
        assert value(lambda: jnp.sin(1.0)).dtype == np.float64


REFITS = {
    "factor": lambda c: jd.SDE(lambda t, x, p: -c * p * x, unit, 1, 1.0),
    "beside an exponent": lambda c: jd.SDE(lambda t, x, p: -c * p * x**1.0, unit, 1, 1.0),
    "array with zeros": lambda c: jd.SDE(lambda t, x, p: -p * np.array([c, 0]) @ jnp.append(x, x**3), unit, 1, 1.0),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REFITS)
def test_a_refit_with_a_changed_constant_compiles_nothing(name, compilations):
    first, _ = (jd.estimate(REFITS[name](1.5), TIMES, series(0.7)) for _ in range(2))
    with compilations() as names:
        second = jd.estimate(REFITS[name](3.0), TIMES, series(0.7))
    assert not names and len(second.plan.lattice.indices) == 3
    np.testing.assert_allclose(second.params, first.params / 2, rtol=1e-4)
