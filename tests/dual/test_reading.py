"""However a model is written, it is read rightly or taken as not polynomial."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm

import jaxdual as jd
from jaxdual.analysis.reading import read
from jaxdual.model.equation import pose
from jaxdual.tracing import comparison, interpreter

unit = lambda t, x, p: 1.0
X = np.array([0.6, 0.2, -0.3])
PAST_THE_END = np.array([1, 5, 0])


def reading(drift, dim=3, f=lambda x: x, params=None, noise=unit):
    return read(pose(jd.SDE(drift, noise, dim, params), f, 1.0)[0])


AFFINE = {
    "fill with 0": lambda x: jnp.take(x, jnp.arange(3) + 1, mode="fill", fill_value=0.0),
    "fill with 2": lambda x: x.at[PAST_THE_END].get(mode="fill", fill_value=2.0),
    "clip": lambda x: jnp.take(x, PAST_THE_END, mode="clip"),
    "wrap": lambda x: jnp.take(x, PAST_THE_END, mode="wrap"),
    "add, dropped": lambda x: x.at[PAST_THE_END].add(x, mode="drop"),
    "add, clipped": lambda x: x.at[PAST_THE_END].add(x, mode="clip"),
    "add, promised in bounds": lambda x: x.at[PAST_THE_END].add(x, mode="promise_in_bounds"),
    "subtract": lambda x: x.at[PAST_THE_END].subtract(x),
    "set": lambda x: x.at[PAST_THE_END].set(x),
    "pad": lambda x: jax.lax.pad(x[:2], 1.5, [(-1, 1, 1)]),
    "empty": lambda x: x * jnp.prod(x[3:]) + jnp.sum(x[3:] ** 2),
}


@pytest.mark.parametrize("name", AFFINE)
def test_index_modes_and_fill_values_are_read(name, monkeypatch):
    monkeypatch.setattr(
        "jaxdual.analysis.reading.is_read_rightly", lambda *_: True
    )  # The interpreter must do it alone.
    drift = lambda t, x, p: AFFINE[name](x) - x
    offset = drift(0, jnp.zeros(3), None)
    columns = [drift(0, column, None) - offset for column in jnp.eye(3)]
    flow = expm(np.vstack([np.column_stack([*columns, offset]), np.zeros(4)]))
    u = jd.expectation(jd.SDE(drift, unit, 3), lambda x: x, 1.0, basis="monomial")
    np.testing.assert_allclose(u(X), (flow @ [*X, 1])[:3], atol=1e-10)


def test_a_drift_that_jax_cannot_differentiate_is_solved():
    sde = jd.SDE(lambda t, x, p: x.at[0].apply(jnp.negative), unit, 1)
    np.testing.assert_allclose(jd.expectation(sde, lambda x: x[0] ** 2, [1.0, np.inf])(0.0), [0.432332, 0.5], rtol=1e-4)


@pytest.mark.slow
def test_an_update_function_is_not_taken_for_an_assignment():
    sde = jd.SDE(lambda t, x, p: -x, unit, 2)
    u = jd.expectation(sde, lambda x: x.at[1].apply(jnp.square)[1], 1.0)
    np.testing.assert_allclose(u(X[:2]), 0.04 * np.exp(-2) + (1 - np.exp(-2)) / 2, rtol=1e-4)


@pytest.mark.parametrize(
    "drift",
    [
        lambda x: x.at[1].apply(jnp.square),
        lambda x: jnp.take(x, PAST_THE_END),
        lambda x: x.astype(jnp.bfloat16).astype(x.dtype),
        lambda x: x.astype(int).astype(x.dtype),
        lambda x: jnp.real(1j * x.astype(complex) * 1j),
        lambda x: jax.lax.stop_gradient(x),
        lambda x: jnp.maximum(x.at[0].set(-1.0), 0),
        lambda x: jnp.where(x.at[0].set(0.0) > 0, x, 1.0),
    ],
)
def test_what_the_interpreter_does_not_know_is_not_polynomial(drift, monkeypatch):
    monkeypatch.setattr("jaxdual.analysis.reading.is_read_rightly", lambda *_: True)
    assert isinstance(reading(lambda t, x, p: drift(x)).generator, interpreter.NotPolynomial)


@pytest.mark.parametrize("rough", [jax.lax.cummax, jnp.cbrt, lambda x: x.at[0].max(x[1])])
def test_an_unknown_operation_is_not_taken_for_smooth(rough):
    assert reading(lambda t, x, p: rough(x)).not_smooth


@pytest.mark.slow
@pytest.mark.parametrize("clamped", [lambda x, p: -1 - x**2, lambda x, p: p * x - 1])
def test_a_clamp_that_always_acts_is_not_read_as_idle(clamped):
    drift = lambda t, x, p: jnp.maximum(clamped(x, p), 0) + 1 - x
    sde = jd.SDE(drift, lambda t, x, p: 0.5 * jnp.sqrt(x), 1, 0.0)
    u = jd.expectation(sde, lambda x: x[0], 1.0, center=1.0, radius=0.5)
    np.testing.assert_allclose(u(0.6), 1 - 0.4 / np.e, rtol=1e-4)


@pytest.mark.parametrize("traced", [False, True])
def test_a_misreading_is_caught_by_comparison_with_the_function(traced, monkeypatch):
    monkeypatch.setitem(interpreter._ARITHMETIC, "sub", lambda a, b: a + b)
    monkeypatch.setattr(comparison, "_VERDICTS", {})
    reasons = []

    def look(p):
        reasons.append(reading(lambda t, x, p: x - p * x**3, params=p).not_polynomial)
        reasons.append(reading(lambda t, x, p: x, f=lambda x: x[0] - x[1]).not_polynomial)

    (jax.jit(look) if traced else look)(0.0)
    assert all("could not be read" in reason for reason in reasons)


def test_equal_roots_are_recognised_about_a_traced_centre():
    noise = lambda t, x, p: jnp.array([[jnp.sqrt(x[1]), 0], [0.3 * jnp.sqrt(x[1]), 0.2 * jnp.sqrt(x[1])]])
    sde = jd.SDE(lambda t, x, p: jnp.array([0, 1 - x[1]]), noise, 2)
    covariance = jax.jit(lambda center: jd.moments(sde, 1.0, center=center, radius=0.5)(center)[1])
    np.testing.assert_allclose(covariance(jnp.array([0.0, 1.0]))[0], [1, 0.3 * (1 - np.exp(-1))], rtol=1e-8)


@pytest.mark.parametrize(
    "wrap",
    [
        jax.jit,
        jax.checkpoint,
        eqx.filter_jit,
        lambda f: lambda t, x, p: jax.lax.cond(p > 0, f, lambda t, x, p: -x, t, x, p),
    ],
)
def test_a_wrapped_drift_that_ignores_the_time_has_a_stationary_law(wrap):
    sde = jd.SDE(wrap(lambda t, x, p: -p * x), unit, 1, 2.0)
    np.testing.assert_allclose(jd.expectation(sde, lambda x: x[0] ** 2, jnp.inf)(0.3), 0.25, rtol=1e-6)
    assert not sde.staged().drift.reads_first
    assert jd.SDE(wrap(lambda t, x, p: t - p * x), unit, 1, 2.0).staged().drift.reads_first
