"""Exit times and stopped paths, against published values and closed forms."""

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest
from cases import exits

import jaxdual as jd

matplotlib.use("Agg")
TIMES = np.array([0.2, 0.5, 1.0])
DECISION = jd.SDE(lambda t, x, p: 1 - p * x, lambda t, x, p: 1.0, 1, 2.0, domain=(-1, 1), boundary="absorbing")


def decisions(leak=2.0, **options):
    return jd.first_passage(DECISION.replace(leak), TIMES, radius=0.5, **options)


def test_a_decision_has_its_published_density_and_every_path_is_counted():
    exit, x = decisions(), np.linspace(-0.5, 0.5, 7)
    np.testing.assert_allclose(exit.density(0.0)[:, 0, 1], [0.43026713, 0.59526854, 0.41361740], rtol=1e-6)
    np.testing.assert_allclose(exit.survival(x) + exit.probability(x).sum((-2, -1)), 1, atol=1e-10)
    assert exit.probability(x).shape == (7, 3, 1, 2) and exit.ok and exit.error < 1e-4 and "ok=True" in repr(exit)
    np.testing.assert_array_equal(exit.survival(1.0), 0)
    assert len(jd.plot.first_passage(exit).lines) == 2
    with pytest.raises(jd.AccuracyError, match="outside the model's domain"):
        exit.survival(1.5)


@pytest.mark.study
def test_a_plan_serves_a_sweep_and_its_derivatives_under_jit():
    """Without a leak the law is known by images."""
    plan, drifting = (
        decisions().plan,
        lambda mu: jd.SDE(lambda t, x, p: p, lambda t, x, p: 1.0, 1, mu, domain=(-1, 1), boundary="absorbing"),
    )
    lower = lambda mu: jd.first_passage(drifting(mu), TIMES, radius=0.5, plan=plan).density(0.3)[:, 0, 0]
    values, slopes = jax.jit(jax.vmap(lambda mu: jax.jvp(lower, (mu,), (1.0,))))(jnp.array([0.5, np.nan]))
    exact = lambda mu: exits.leaves_below([1.3], TIMES, mu, 1, 2)[1][0]
    np.testing.assert_allclose(values[0], exact(0.5), rtol=1e-5)
    np.testing.assert_allclose(slopes[0], (exact(0.5001) - exact(0.4999)) / 2e-4, rtol=1e-4)
    assert np.isnan(values[1]).all() and np.isnan(slopes[1]).all()


@pytest.mark.slow
def test_a_network_takes_a_survival():
    survival = decisions().survival
    network = jd.embed(survival, 5, key=jax.random.key(0)).network
    np.testing.assert_allclose(network(0.2), survival(0.2), atol=1e-4)


@pytest.mark.study
def test_an_escape_keeps_its_relative_accuracy_however_rare():
    well = lambda sigma: jd.SDE(
        lambda t, x, p: x - x**3, lambda t, x, p: sigma, 1, domain=(None, 1), boundary="absorbing"
    )
    mean = lambda sigma: jd.first_passage(well(sigma), center=-1, radius=0).mean(-1.0)
    np.testing.assert_allclose(mean(0.5), 41.03428, rtol=1e-6)
    exact = exits.mean_by_quadrature(lambda x: (x**2 - 1) ** 2 / 4, 0.005, -1.6, -1, 1)
    np.testing.assert_allclose(mean(0.1), exact, rtol=1e-5)
    # Once paths have settled in their well, they leave at a steady rate, which here is 4e-23.
    rate = jd.first_passage(well(0.1), 200.0, center=-1, radius=0).density(-1.0)[0, 1]
    np.testing.assert_allclose(rate, 1 / exact, rtol=1e-4)


@pytest.mark.slow
def test_a_barrier_option_has_its_published_prices_and_its_delta():
    sde = jd.SDE(lambda t, x, p: 0.04 * x, lambda t, x, p: 0.25 * x, 1, domain=(95, None), boundary="absorbing")
    payoff = lambda x: jnp.where(x[0] <= 95, 3.0, jnp.maximum(x[0] - np.array([90.0, 100, 110]), 0))
    price = jd.expectation(sde, payoff, 0.5, center=100, radius=5, discount=0.08)
    np.testing.assert_allclose(price(100.0), [9.0246, 6.7924, 4.8759], atol=5e-5)
    exact = lambda spot: exits.down_and_out_call(spot, 100, 95, 3, 0.08, 0.04, 0.25, 0.5)
    np.testing.assert_allclose(jax.jacfwd(price)(100.0)[1], (exact(100.01) - exact(99.99)) / 0.02, rtol=1e-4)


@pytest.mark.slow
def test_ruin_may_never_come_and_then_has_no_mean_time(tmp_path):
    exit = jd.first_passage(exits.wiener(0.5, 1.0, (0, None)), jnp.inf, center=20, radius=0)
    np.testing.assert_allclose(exit.probability(20.0)[0], [np.exp(-20), 0], rtol=1e-6)
    jd.save(tmp_path / "exit.npz", exit)
    for result in (
        exit,
        jd.load(tmp_path / "exit.npz"),
        jd.first_passage(exits.wiener(0.0, 1.0, (0, None)), center=20, radius=0),
    ):
        with pytest.raises(jd.AccuracyError, match="mean time to leave is infinite"):
            result.mean(20.0)


@pytest.mark.study
def test_a_clock_that_speeds_up_shortens_the_mean_time():
    """On the clock s = (eᵗ − 1), the paths are Brownian. So the mean is that of log(1 + s) at their exit."""
    sde = jd.SDE(lambda t, x, p: 0 * x, lambda t, x, p: jnp.exp(t / 2), 1, domain=(0, 1), boundary="absorbing")
    s = np.geomspace(1e-3, 8, 20001)
    exact = np.trapezoid(np.log1p(s) * 2 * exits.leaves_below([0.5], s, 0, 1, 1)[1][0], s)
    np.testing.assert_allclose(jd.first_passage(sde, 0.6, center=0.5, radius=0).mean(0.5), exact, rtol=1e-4)


@pytest.mark.study
@pytest.mark.parametrize("dim, rtol", [(2, 1e-4), (3, 1e-2)])
def test_brownian_motion_survives_in_a_box_as_it_does_on_each_axis(dim, rtol):
    sde, x = (
        jd.SDE(lambda t, x, p: 0 * x, lambda t, x, p: 1.0, dim, domain=(-1, 1), boundary="absorbing"),
        [0.2, 0.3, -0.1][:dim],
    )
    on_axes = 1 - sum(exits.leaves_below(1 + side * np.array(x), [0.5], 0, 1, 2)[0] for side in (1, -1))
    exit = jd.first_passage(sde, 0.5, radius=0.5, rtol=rtol)
    np.testing.assert_allclose(exit.survival(x), on_axes.prod(), rtol=rtol)
    np.testing.assert_allclose(
        exit.probability(np.zeros(dim)), (1 - exit.survival(np.zeros(dim))) / (2 * dim), rtol=rtol
    )


@pytest.mark.parametrize(
    "options, message",
    [
        (dict(domain=(0, 1), boundary="sticky"), "one of"),
        (dict(boundary="absorbing"), "no face"),
        (dict(domain=(0, None), boundary="periodic"), "both its ends"),
        (dict(domain=(0, 1), boundary=("periodic", "absorbing")), "in both"),
        (dict(domain=(0, 1), boundary=(("absorbing", "absorbing"), "reflecting")), "one word for each axis"),
    ],
)
def test_a_wrong_boundary_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        jd.SDE(lambda t, x, p: -x, lambda t, x, p: 1.0, 1, **options)


def test_mistakes_are_named_before_anything_is_solved():
    with pytest.raises(ValueError, match="outside the domain"):
        jd.first_passage(DECISION, 1.0, center=2.0, radius=0)
    with pytest.raises(ValueError, match="No face"):
        jd.first_passage(jd.models.ornstein_uhlenbeck(), 1.0)
    with pytest.raises(ValueError, match="need a mesh"):
        jd.expectation(DECISION, lambda x: x[0], 1.0, basis="hermite")
    with pytest.raises(jd.AccuracyError, match="at most 3 dimensions"):
        jd.first_passage(jd.SDE(lambda t, x, p: -x, lambda t, x, p: 1.0, 4, domain=(-1, 1), boundary="absorbing"), 1.0)
