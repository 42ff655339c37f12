"""Reaction networks, against published values, closed forms and a master equation in SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases.jumps import SIR
from master_equation import MasterEquation
from scipy import stats

import jaxdual as jd

KEY, TIMES = jax.random.key(0), np.array([1.0, 10, 50])
first = lambda x: x[0]

# Models 002-01 and 003-01 of Evans, Gillespie and Wilkinson, "The SBML discrete stochastic models test suite".
IMMIGRATION = jd.reactions("X", {"-> X": "k", "X ->": "g"}, dict(k=1.0, g=0.1))
DIMERS = jd.reactions(("P", "P2"), {"2 P <-> P2": ("on", "off")}, dict(on=0.001, off=0.01))


def dimer_equation(on=0.001):
    return MasterEquation([(-2, 1), (2, -1)], lambda p, d: (on * p * (p - 1) / 2, 0.01 * d), (100, 0))


def test_immigration_and_death_closes():
    found = jd.moments(IMMIGRATION, TIMES)
    assert found.plan.basis == "monomial"
    for moment in found(0):
        np.testing.assert_allclose(moment.ravel(), [0.9516258, 6.321206, 9.93262], rtol=1e-6)


def test_dimerisation_has_the_published_moments():
    mean, covariance = jd.moments(DIMERS, TIMES, center=[100, 0], radius=0)([100, 0])
    np.testing.assert_allclose(mean[:, 0], [91.031766, 52.214271, 28.542298], rtol=1e-7)
    np.testing.assert_allclose(covariance[:, 0, 0] ** 0.5, [3.862504, 5.511760, 4.789331], rtol=1e-6)


@pytest.mark.parametrize("name", ["immigration", "dimers"])
def test_the_sampler_passes_the_suite_s_tests_of_mean_and_variance(name):
    """The suite's Z should lie within ±3 and its Y within ±5, but for a few of the 50 times."""
    times, paths = np.arange(51.0), 10_000
    if name == "immigration":
        sde, start, mean = IMMIGRATION, 0, -10 * np.expm1(-0.1 * times[1:])
        variance = mean
    else:
        sde, start, exact = DIMERS, [100, 0], dimer_equation()
        mean, square = np.array([exact.law(t) @ exact.states[:, :1] ** [1, 2] for t in times[1:]]).T
        variance = square - mean**2
    counts = np.asarray(jd.simulate(sde, start, times, key=KEY, paths=paths))[:, 1:, 0]
    z = paths**0.5 * (counts.mean(0) - mean) / variance**0.5
    y = (paths / 2) ** 0.5 * (((counts - mean) ** 2).mean(0) / variance - 1)
    assert (abs(z) > 3).sum() <= 2 and abs(y).max() < 5


def test_an_exact_path_does_not_depend_on_where_it_is_saved():
    sparse, dense = (jd.simulate(IMMIGRATION, 0, np.linspace(0, 50, n), key=KEY, paths=200) for n in (2, 51))
    np.testing.assert_array_equal(sparse[:, -1], dense[:, -1])


@pytest.mark.slow
def test_a_law_of_counts_is_read_as_chances():
    p, counts = jd.density(IMMIGRATION, [10, np.inf], 0), np.arange(40)
    law = stats.poisson([6.321205588, 10])
    np.testing.assert_allclose(p(counts), law.pmf(counts[:, None]), atol=1e-7)
    np.testing.assert_allclose(p.cdf(7.5), law.cdf(7), atol=1e-7)
    np.testing.assert_array_equal(p.quantile(0.9), law.ppf(0.9))
    assert not p(2.5).any() and jd.plot.density(p).get_ylabel() == "probability"


@pytest.mark.slow
def test_a_sweep_needs_no_plan():
    mean = lambda on: jd.expectation(DIMERS.replace(on=on), first, 10.0, center=[100, 0], radius=0)([100, 0])
    rates = np.array([1e-4, 1e-3, 1e-1])
    expected = [dimer_equation(on).mean(lambda p, d: p, 10.0) for on in rates]
    np.testing.assert_allclose(jax.jit(jax.vmap(mean))(rates), expected, rtol=1e-8)


@pytest.mark.slow
def test_a_plan_whose_box_is_outgrown_gives_no_answer():
    sde = jd.reactions("X", {"-> X": "k", "2 X ->": 0.01}, dict(k=2.0))
    solve = lambda k, **options: jd.expectation(sde.replace(k=k), first, 10.0, radius=0, **options)
    plan = solve(2.0).plan
    near, far = jax.vmap(lambda k: solve(k, plan=plan)(0))(np.array([2.2, 100.0]))
    exact = MasterEquation([(1,), (-2,)], lambda x: (2.2, 0.005 * x * (x - 1)), 0, 80)
    assert near == pytest.approx(exact.mean(lambda x: x, 10.0), rel=1e-4) and np.isnan(far)


def schlogl(k):
    sde = jd.reactions("X", {"2 X <-> 3 X": (0.03, 1e-4), "<-> X": ("k", 3.5)}, dict(k=k))
    rates = lambda x: (0.03 * x * (x - 1) / 2 + k, 1e-4 * x * (x - 1) * (x - 2) / 6 + 3.5 * x)
    return sde, [250], lambda: MasterEquation([(1,), (-1,)], rates, 250, 850)


def toggle(k):
    equations = {"-> U": lambda t, x, p: p["k"] / (1 + x[1] ** 2.5), "-> V": lambda t, x, p: 14 / (1 + x[0] ** 2)}
    rates = lambda u, v: (k / (1 + v**2.5), 14 / (1 + u**2), u, v)
    exact = lambda: MasterEquation([(1, 0), (0, 1), (-1, 0), (0, -1)], rates, (0, 0), 55)
    return jd.reactions(("U", "V"), equations | {"U ->": 1, "V ->": 1}, dict(k=k)), [0, 0], exact


@pytest.mark.slow
@pytest.mark.parametrize(
    "network, k, t",
    [
        (schlogl, 200.0, 5.0),
        (toggle, 16.0, 10.0),
        pytest.param(schlogl, 200.0, np.inf, marks=pytest.mark.study),
        pytest.param(toggle, 16.0, np.inf, marks=pytest.mark.study),
    ],
)
def test_bistable_networks_and_their_gradients(network, k, t):
    sde, start, _ = network(k)
    mean = lambda k: jd.expectation(sde.replace(k=k), first, t, center=start, radius=0)(start)
    below, above = (network(k + step)[2]().mean(lambda *x: x[0], t) for step in (-1e-3, 1e-3))
    np.testing.assert_allclose(jax.value_and_grad(mean)(k), [(below + above) / 2, (above - below) / 2e-3], rtol=1e-4)


@pytest.mark.slow
def test_the_gambler_s_ruin():
    steps = {"X ->": lambda t, x, p: 1.0, "-> X": 1.2}
    exit = jd.first_passage(jd.reactions("X", steps, domain=(0, 10), boundary="absorbing"), center=5, radius=4)
    starts = np.arange(1, 10)
    wins = (1 - 1.2**-starts) / (1 - 1.2**-10)
    np.testing.assert_allclose(exit.probability(starts)[:, 0, 1], wins, rtol=1e-8)
    np.testing.assert_allclose(exit.mean(starts), (10 * wins - starts) / 0.2, rtol=1e-8)
    np.testing.assert_array_equal(jd.plot.first_passage(exit).lines[0].get_xdata(), starts)


@pytest.mark.slow
def test_a_queue_settles_only_if_it_is_served_fast_enough():
    queue = jd.reactions("Q", {"-> Q": "arrivals", "Q ->": lambda t, x, p: 1.0}, dict(arrivals=0.9))
    assert jd.expectation(queue, lambda x: x[0] == 0, np.inf, radius=0)(0) == pytest.approx(0.1, rel=1e-4)
    with pytest.raises(jd.AccuracyError, match="no stationary law"):
        jd.density(queue.replace(arrivals=1.1), np.inf, 0)


@pytest.mark.study
def test_a_limit_sees_an_event_beyond_the_first_box():
    """One walk drifts past any level. The other is a queue, whose stationary law is geometric."""
    walk = jd.SDE(None, None, 1, jumps=[jd.Jump(1.0, 1), jd.Jump(1.3, -1)])
    assert jd.expectation(walk, lambda x: x[0] < -40, np.inf, radius=0)(0) == pytest.approx(1)
    queue = jd.reactions("Q", {"-> Q": 0.5, "Q ->": lambda t, x, p: 1.0})
    assert jd.expectation(queue, lambda x: x[0] >= 70, np.inf, radius=0)(0) / 0.5**70 == pytest.approx(1, rel=1e-4)


@pytest.mark.study
def test_queues_in_tandem_have_jackson_s_product_law():
    sde = jd.reactions(("A", "B"), {"-> A": 0.7, "A -> B": lambda t, x, p: 1.0, "B ->": lambda t, x, p: 0.9})
    np.testing.assert_allclose(jd.expectation(sde, lambda x: x == 0, np.inf, radius=0)([0, 0]), [0.3, 2 / 9], rtol=1e-4)


@pytest.mark.slow
def test_a_discount_that_reads_the_counts():
    """With deaths alone, each molecule is discounted on its own."""
    sde, discount = jd.reactions("X", {"X ->": 1.0}), lambda t, x, p: 0.5 * x[0]
    expected = (np.exp(-1.5) + (1 - np.exp(-1.5)) / 1.5) ** 4
    assert jd.expectation(sde, lambda x: 1.0, 1.0, center=4, discount=discount)(4) == pytest.approx(expected)
    sampled = jd.monte_carlo(sde, lambda x: 1.0, 1.0, 4, key=KEY, paths=20_000, discount=discount)
    assert abs(sampled.value - expected) < sampled.error < 0.01


@pytest.mark.study
def test_large_counts_go_to_the_moving_lattice():
    sde, start = jd.reactions(("S", "I"), SIR, dict(beta=5e-7, gamma=0.2)), [990_000, 10_000]
    found = jd.moments(sde, 2.0, center=start, radius=0)
    (mean, covariance), paths = found(start), jd.simulate(sde, start, [0, 2.0], key=KEY, paths=4000)[:, 1]
    assert found.plan.basis == "moving"
    assert np.all(abs(paths.mean(0) - mean) < 4 * (np.diag(covariance) / 4000) ** 0.5)
    np.testing.assert_allclose(np.cov(paths.T), covariance, rtol=0.1)


@pytest.mark.study
def test_bursts_of_many_sizes_give_a_negative_binomial_law():
    bursts = {f"-> {size} P": 3 * 0.5 ** (size + 1) for size in range(1, 30)}
    p = jd.density(jd.reactions("P", bursts | {"P ->": 1}), np.inf, 0)
    np.testing.assert_allclose(p(np.arange(30)), stats.nbinom.pmf(np.arange(30), 3, 0.5), atol=1e-6)


def test_the_langevin_equation_has_the_same_drift_and_covariance():
    sde, x = jd.reactions(("S", "I"), SIR, dict(beta=0.01, gamma=0.2), langevin=True), jnp.array([50.0, 10])
    np.testing.assert_allclose(sde.drift_at(0.0, x), [-5, 3])
    np.testing.assert_allclose(sde.covariance_at(0.0, x), [[5, -5], [-5, 7]])


@pytest.mark.slow
def test_an_exploding_birth_process_is_refused():
    sde = jd.reactions("X", {"2 X -> 3 X": 1.0})
    with pytest.raises(jd.AccuracyError, match="explo|infinity"):
        jd.expectation(sde, first, 1.0, center=5, radius=0)
    with pytest.raises(jd.AccuracyError, match="explodes"):
        jd.monte_carlo(sde, first, 1.0, 5, key=KEY, paths=100)


@pytest.mark.parametrize(
    "equations, message",
    [
        ({"S + R -> 2 I": 1}, "unknown species 'R'"),
        ({"S + I = 2 I": 1}, "malformed: it needs one arrow"),
        ({"S + + I -> I": 1}, "malformed at ''"),
        ({"S -> S": 1}, "changes no count"),
        ({"S <-> I": 1}, "a pair of rates"),
        ({"S -> 0.5 I": 1}, "fractional count 0.5 of I"),
        ({"S -> I": -1}, "not negative, got -1"),
        ({"S -> I": "beta"}, "'beta' of 'S -> I' is not in `params`"),
    ],
)
def test_a_mistake_in_a_network_is_named(equations, message):
    with pytest.raises(ValueError, match=message):
        jd.reactions(("S", "I"), equations)


@pytest.mark.parametrize(
    "verb",
    [
        lambda sde, x: jd.simulate(sde, x, [0, 1], key=KEY),
        lambda sde, x: jd.monte_carlo(sde, first, 1.0, x, key=KEY, paths=10),
        lambda sde, x: jd.density(sde, 1.0, x),
        lambda sde, x: jd.expectation(sde, first, 1.0, center=x, radius=0),
    ],
)
def test_a_start_that_is_no_state_is_named(verb):
    sde = jd.reactions("X", {"-> X": lambda t, x, p: 5 - x[0], "2 X ->": 1})
    with pytest.raises(ValueError, match="fractional"):
        verb(sde, 2.5)
    with pytest.raises(ValueError, match="must not be negative"):
        verb(sde, 7)


@pytest.mark.slow
def test_a_lattice_too_large_for_memory_is_refused():
    equations = {f"-> {a}": 50.0 for a in "ABCD"} | {f"{a} + {b} ->": 0.01 for a, b in ("AB", "BC", "CD", "DA")}
    with pytest.raises(jd.AccuracyError, match="too large for memory"):
        jd.density(jd.reactions(tuple("ABCD"), equations), 5.0, [0] * 4)
