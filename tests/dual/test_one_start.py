"""`radius=0`, the moving lattice, rare explosions, and what a refusal holds."""

import io
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.polynomial import hermite_e
from scipy import integrate, special, stats
from textbook import everyday

import jaxdual as jd
from jaxdual import budget, models
from jaxdual.bases.products import as_terms, graded, hermite_table, products, rules
from jaxdual.dual.problem import Problem
from jaxdual.errors import Attempt
from jaxdual.model.equation import pose
from jaxdual.planning.shortfall import Findings, shortfall

DOUBLE = np.dtype("float64")


def sinh_of_ou(dim, force=lambda t: 0.0, rate=1.0):
    """X = sinh Y on each axis, where dY = (force(t) − rate Y) dt + 0.2 dW."""
    drift = lambda t, x, p: jnp.sqrt(1 + x**2) * (force(t) - p * jnp.arcsinh(x)) + 0.02 * x
    return jd.SDE(drift, lambda t, x, p: 0.2 * jnp.sqrt(1 + x**2), dim, rate)


def sinh_moments(x, t, rate=1.0, push=0.0):
    mean, variance = jnp.arcsinh(x) * jnp.exp(-rate * t) + push, -0.02 * jnp.expm1(-2 * rate * t) / rate
    first = jnp.sinh(mean) * jnp.exp(variance / 2)
    return first, (jnp.cosh(2 * mean) * jnp.exp(2 * variance) - 1) / 2 - first**2


def test_the_tabulated_generator_is_the_projection_of_the_true_one():
    z, weights = hermite_e.hermegauss(12)
    z, weights = np.stack(np.meshgrid(z, z)).reshape(2, -1), np.outer(weights, weights).ravel() / (2 * np.pi)
    fields = lambda a, b: np.stack([a * b, a - b**3, 1 + a * b, 1 + a**2, b / 2, 2 + a * b])  # −r, a, and D
    indices, (nodes, fits) = graded(2, 4), rules(2, (4, 4, 4), DOUBLE)
    found = products(2, 4, 4, DOUBLE).matrix(as_terms(jnp.asarray(fields(*nodes[0])), fits[0]), len(indices))

    def derivative(n, k):
        factors = (hermite_e.hermeval(z[i], hermite_e.hermeder(np.eye(5)[n[i]], k[i])) for i in range(2))
        return np.prod(list(factors), 0) / np.sqrt(special.factorial(n).prod())

    counts = {(0, 0): 1, (1, 0): 1, (0, 1): 1, (2, 0): 0.5, (1, 1): 1, (0, 2): 0.5}
    terms = list(zip(fields(*z), counts.items(), strict=True))
    images = np.stack([sum(field * half * derivative(n, k) for field, (k, half) in terms) for n in indices])
    np.testing.assert_allclose(found, (hermite_table(indices, z) * weights) @ images.T, atol=1e-10)


def test_a_model_that_is_not_polynomial_in_four_dimensions_at_several_times():
    x0, times = np.array([0.5, -0.3, 1.0, 0.0]), np.array([1.0, 0.0, 0.3])
    m = jd.moments(sinh_of_ou(4), times, center=x0, radius=0)
    mean, covariance = m(x0)
    first, variance = sinh_moments(x0[None], times[:, None])
    assert m.plan.basis == "moving"
    np.testing.assert_allclose(mean, first, rtol=1e-4, atol=1e-7)
    np.testing.assert_allclose(covariance, variance[:, None] * np.eye(4)[None], atol=1e-6)
    with pytest.raises(jd.AccuracyError, match="outside the region"):
        m(x0 + 1e-3)


@pytest.mark.study
def test_a_small_region_and_a_force_that_is_switched_on():
    x0, sde = np.array([0.5, -0.3]), sinh_of_ou(2, lambda t: jnp.where(t > 0.4, 0.7, 0.0))
    u = jd.expectation(sde, lambda x: x, 1.0, center=x0, radius=0.1)
    x = x0 + 0.07 * np.array([[0, 0], [1, 1], [-1, 0.5]])
    assert u.plan.basis == "moving"
    np.testing.assert_allclose(u(x), sinh_moments(x, 1.0, push=-0.7 * np.expm1(-0.6))[0], atol=2e-5)


@pytest.mark.study
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_derivatives_in_a_parameter_and_in_the_one_start(transform):
    value = lambda rate, x0: jd.expectation(sinh_of_ou(3, rate=rate), jnp.sum, 1.0, center=x0, radius=0)(x0)
    truth = lambda rate, x0: sinh_moments(x0, 1.0, rate)[0].sum()
    arguments = 1.3, jnp.array([0.5, -0.3, 1.0])
    found, expected = transform(jax.grad(value, (0, 1)))(*arguments), jax.grad(truth, (0, 1))(*arguments)
    np.testing.assert_allclose(np.append(*found), np.append(*expected), rtol=1e-4)


@pytest.mark.study
def test_a_slope_at_one_start_is_solved_for_when_asked_and_never_taken_for_zero(tmp_path):
    x0 = jnp.array([0.5, -0.3])
    u = jd.expectation(sinh_of_ou(2), jnp.sum, 1.0, center=x0, radius=0)
    np.testing.assert_allclose(jax.grad(u)(x0), jax.grad(lambda x: sinh_moments(x, 1.0)[0].sum())(x0), rtol=1e-4)
    jd.save(tmp_path / "u.npz", u)
    with pytest.raises(jd.AccuracyError, match="derivative"):
        jax.grad(jd.load(tmp_path / "u.npz"))(x0)


def test_a_mean_of_zero_and_a_radius_of_zero_on_one_axis():
    mean, variance = jd.moments(models.ornstein_uhlenbeck(), 1.0, radius=0)(0.0)
    np.testing.assert_allclose([mean[0], variance[0, 0]], [0, -np.expm1(-2) / 2], atol=1e-12)
    u = jd.expectation(models.heston(), lambda x: x[1], 1.0, center=[0, 0.1], radius=[1, 0])
    np.testing.assert_allclose(u([0.5, 0.1]), 0.04 + 0.06 * np.exp(-2))


# These come from an independent prototype, and agree with sampling.
KNOWN = {
    "Rössler": ([0.357], 2e-3),
    "birth, death and immigration": ([49.176, 97.54], 1e-4),
    "Langevin SIR": ([128.03, 53.68, 462, 198], 1e-2),
    "Langevin SEIR": ([1203.24, 89.005, 272.80, 4610, 288.0, 1567.6], 3e-4),
    "Langevin Michaelis–Menten": ([137.900, *[np.nan] * 3, 36.510, *[np.nan] * 3], 1e-4),
    "Heston call in log price": ([5.78515545], 1e-4),
    "Heston call, Andersen's case": ([13.08467], 1e-3),
}


@pytest.mark.study
@pytest.mark.parametrize("name", [*KNOWN, "CEV call", "Heston calls at five strikes"])
def test_everyday_problems(name):
    question = everyday.QUESTIONS[name]
    expected, rtol = KNOWN.get(name, (np.ravel(question.exact), 1e-4))
    known = np.isfinite(expected)
    np.testing.assert_allclose(question.answer()[0][known], np.array(expected)[known], rtol=rtol)


@pytest.mark.slow
def test_a_histogram_of_the_stationary_law():
    edges, weight = np.linspace(-2, 2, 41), lambda x: np.exp(x**2 - x**4 / 2)
    u = jd.expectation(models.double_well(), lambda x: (x[:1] >= edges[:-1]) & (x[:1] < edges[1:]), jnp.inf)
    masses = [integrate.quad(weight, *ends)[0] for ends in zip(edges[:-1], edges[1:], strict=True)]
    np.testing.assert_allclose(u(0.0), masses / np.array(integrate.quad(weight, -6, 6)[0]), rtol=1e-4)


@pytest.mark.slow
def test_paths_that_stray_into_another_well_are_not_overlooked():
    """About 3% of the paths cross the barrier, and they make most of the variance."""
    sde = jd.SDE(lambda t, x, p: x - x**3, lambda t, x, p: 0.3, 4)
    with pytest.raises(jd.AccuracyError):
        jd.moments(sde, 40.0, center=1.0, radius=0, basis="moving", rtol=1e-2)


@pytest.mark.slow
def test_a_face_that_paths_reach_is_not_overlooked():
    sde = jd.SDE(lambda t, x, p: 0 * x, lambda t, x, p: 1.0, 4, domain=(0, None))
    with pytest.raises(jd.AccuracyError, match="reach a face"):
        jd.moments(sde, 1.0, center=3.0, radius=0)
    folded = stats.foldnorm(7.0)
    mean, covariance = jd.moments(sde, 1.0, center=7.0, radius=0)(np.full(4, 7.0))
    np.testing.assert_allclose([mean[0], covariance[0, 0]], [folded.mean(), folded.var()], rtol=1e-6)


def test_a_refusal_holds_the_best_result_and_names_a_tolerance_that_it_meets():
    ask = lambda **options: jd.expectation(models.double_well(), lambda x: x[0] ** 2, 1.0, **options)
    with pytest.raises(jd.AccuracyError, match="rtol=") as caught:
        ask(basis="legendre", order=24, rtol=1e-9)
    best = caught.value.best
    assert not best.ok and np.isnan(best(0.5)) and abs(best.evaluate(0.5) - 0.832897158) < best.error(0.5) < 0.05


def test_a_solve_that_blew_up_is_not_taken_for_the_best():
    problem = Problem.of(
        jd.Expectation, sde := models.double_well(), pose(sde, jnp.sum, 1.0), rtol=1e-4, atol=1e-9, local=False
    )
    attempts = [Attempt("legendre", 40, 1e169, np.inf), Attempt("hermite", 24, 3e-4, 1e-4)]
    assert "hermite, order 24" in shortfall(problem, Findings(attempts, None, False, None)).cause


def test_the_search_stops_when_its_work_runs_out():
    with pytest.raises(jd.AccuracyError, match="effort") as caught:
        jd.expectation(models.double_well(), lambda x: jnp.cos(9 * x[0]), 0.01, rtol=1e-11, effort=0.01)
    assert len(caught.value.attempts) == 1


def test_progress_is_drawn_on_a_terminal_alone(monkeypatch):
    monkeypatch.setattr(budget, "_QUIET_SECONDS", 0.0)
    for is_terminal in (True, False):
        monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
        screen.isatty = lambda is_terminal=is_terminal: is_terminal
        jd.moments(models.double_well(), 0.5)
        assert ("of the budget" in screen.getvalue()) == is_terminal
