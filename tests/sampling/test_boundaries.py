"""Absorbing faces and periodic axes, as the samplers, the filter and fits follow them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import exits
from scipy import optimize, stats

import jaxdual as jd

KEY = jax.random.key(0)
RUIN = jd.SDE(
    lambda t, x, p: p["mu"],
    lambda t, x, p: p["sigma"],
    1,
    dict(mu=-0.3, sigma=1.0),
    domain=(0, None),
    boundary="absorbing",
)
RING = jd.SDE(RUIN.drift, RUIN.diffusion, 1, dict(mu=2.0, sigma=1.5), domain=(0, 2 * np.pi), boundary="periodic")
TS = 0.25 * np.arange(20)


def test_two_long_steps_absorb_the_right_share_and_the_paths_stay():
    paths = np.asarray(jd.simulate(RUIN, 0.5, [0.0, 0.5, 1.0], key=KEY, dt=0.5, paths=100_000))[..., 0]
    exact = stats.norm.cdf(-0.2) + np.exp(0.3) * stats.norm.cdf(-0.8)
    assert abs(np.mean(paths[:, 2] == 0) - exact) < 4 * (0.25 / len(paths)) ** 0.5
    assert (paths[paths[:, 1] == 0, 2] == 0).all()
    with pytest.raises(jd.AccuracyError, match="absorbs"):
        jax.grad(lambda x: jd.simulate(RUIN, x, [0.0, 1.0], key=KEY, dt=0.5).sum())(0.5)


@pytest.mark.slow
def test_a_rebate_is_paid_and_the_discount_stops_at_the_barrier():
    sde = jd.SDE(lambda t, x, p: 0.04 * x, lambda t, x, p: 0.25 * x, 1, domain=(95, None), boundary="absorbing")
    payoff = lambda x: jnp.where(x[0] <= 95, 30.0, jnp.maximum(x[0] - 100, 0))
    mc = jd.monte_carlo(sde, payoff, 0.5, 100.0, key=KEY, dt=0.01, paths=50_000, discount=0.5)
    assert abs(mc.value - exits.down_and_out_call(100, 100, 95, 30, 0.5, 0.04, 0.25, 0.5)) < mc.error < 0.5


def test_paths_go_round_a_ring():
    angles = np.asarray(jd.simulate(RING, 7.0, [0.0, 1.0], key=KEY, dt=0.1, paths=50_000))[:, 1, 0]
    assert angles.min() >= 0 and angles.max() <= 2 * np.pi
    assert abs(np.exp(1j * angles).mean() - np.exp(9j - 1.5**2 / 2)) < 4 / len(angles) ** 0.5


def ruin_likelihood(xs, mu, sigma):
    before, after, spread = xs[:, :-1][xs[:, :-1] > 0], xs[:, 1:][xs[:, :-1] > 0], sigma / 2
    alive = stats.norm.pdf(after, before + mu / 4, spread) * -np.expm1(-2 * before * after / spread**2)
    ruined = stats.norm.cdf((-before - mu / 4) / spread)
    ruined += np.exp(-2 * mu * before / sigma**2) * stats.norm.cdf((mu / 4 - before) / spread)
    return np.log(np.where(after > 0, alive, ruined)).sum()


@pytest.mark.slow
def test_a_fit_to_paths_that_are_absorbed_is_the_true_maximum():
    xs = np.asarray(jd.simulate(RUIN, 1.5, TS, key=KEY, dt=0.25, paths=40))
    best = optimize.minimize(lambda p: -ruin_likelihood(xs[..., 0], *p), [0, 1], method="Nelder-Mead", tol=1e-8)
    est = jd.estimate(RUIN.replace(mu=0.0, sigma=0.7), TS, xs)
    np.testing.assert_allclose(
        [est.params["mu"], est.params["sigma"], est.log_likelihood], [*best.x, -best.fun], atol=5e-3
    )


@pytest.mark.slow
def test_the_likelihood_on_a_ring_sums_over_the_turns():
    """The rows are noisy cosines. The reference is a filter on even cells."""
    rng, cells = np.random.default_rng(0), np.linspace(0, 2 * np.pi, 200, endpoint=False)
    ys = np.cos(np.cumsum(rng.normal(0.5, 0.75, len(TS)))) + 0.3 * rng.normal(size=len(TS))
    moves = stats.norm.pdf((cells - cells[:, None])[..., None] + 2 * np.pi * np.arange(-2, 3), 0.5, 0.75).sum(-1)
    masses, exact = np.full(200, 1 / 200), 0.0
    for y in ys:
        masses = masses @ moves * cells[1] * stats.norm.pdf(y, np.cos(cells), 0.3)
        masses, exact = masses / masses.sum(), exact + np.log(masses.sum())
    found = jd.log_likelihood(RING, TS, ys, observation=jd.observe.gaussian(lambda t, x, p: jnp.cos(x), 0.3))
    assert abs(found.value - exact) <= found.error + 1e-9 <= 0.01


@pytest.mark.slow
def test_wrapped_angles_give_the_fit_of_unwrapped_ones():
    angles = np.cumsum(np.random.default_rng(0).normal(0.5, 0.75, 300))
    est = jd.estimate(RING, 0.25, angles % (2 * np.pi), "euler")
    np.testing.assert_allclose(
        [est.params["mu"], est.params["sigma"]], [4 * np.diff(angles).mean(), 2 * np.diff(angles).std()], rtol=1e-4
    )
    with pytest.raises(ValueError, match="which way round"):
        jd.estimate(RING, 0.25, 5 * angles % (2 * np.pi), "euler")


def test_a_likelihood_that_would_overlook_a_face_is_refused():
    plane = jd.SDE(lambda t, x, p: -p * x, lambda t, x, p: 1.0, 2, 1.0, domain=(-1, 1), boundary="absorbing")
    with pytest.raises(ValueError, match="1 dimension"):
        jd.estimate(plane, 0.1, np.random.default_rng(0).uniform(-1, 1, (20, 2)))
    with pytest.raises(ValueError, match="absorbing face"):
        jd.estimate(RUIN, 0.1, np.arange(1.0, 20), "euler")
