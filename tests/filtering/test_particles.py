"""Particles on linear models in disguise, where Kalman's filter gives the truth."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hidden_references import FIRST, disguised

import jaxdual as jd

pytestmark = pytest.mark.slow

CHAIN = jd.SDE(
    lambda t, x, p: p["rate"] * (jnp.array([x[1], x[2], 0]) - x),
    lambda t, x, p: p["sigma"],
    3,
    dict(rate=1.0, sigma=1.0, noise=0.6),
)
TS = 0.3 * np.arange(120)


@pytest.fixture(scope="module")
def xs():
    return np.asarray(jd.simulate(CHAIN, np.zeros(3), TS, key=jax.random.key(0), dt=0.01, paths=1)[0])


@pytest.fixture(scope="module")
def ys(xs):
    return xs[:, 0] + 0.6 * np.random.default_rng(0).normal(size=len(TS))


@pytest.mark.study
def test_the_value_its_slope_and_the_states_are_within_their_errors(ys):
    at = lambda sde, **options: jd.log_likelihood(sde, TS, ys, observation=FIRST, **options)
    found = at(disguised(CHAIN), key=jax.random.key(1))
    assert "particles" in repr(found.plan) and abs(found.value - at(CHAIN).value) < found.error < 0.5

    slope = lambda sde, **options: jax.jit(jax.grad(lambda rate: at(sde.replace(rate=rate), **options).value))(1.0)
    assert slope(disguised(CHAIN), plan=found.plan) == pytest.approx(
        float(slope(CHAIN)), abs=0.6
    )  # Its spread is about 3.

    with pytest.raises(ValueError, match="first derivatives only"):
        jax.eval_shape(jax.hessian(lambda rate: at(disguised(CHAIN).replace(rate=rate), plan=found.plan).value), 1.0)

    states, exact = (jd.smooth(sde, TS, ys, observation=FIRST) for sde in (disguised(CHAIN), CHAIN))
    assert np.sqrt(np.mean(((states.mean - exact.mean) / exact.deviation) ** 2)) < states.error < 0.3
    assert np.mean(states.deviation / exact.deviation) == pytest.approx(1, abs=0.02)


def test_guided_particles_serve_exact_rows_that_are_partly_missing_and_an_outlier(xs):
    rows = np.where(np.random.default_rng(1).uniform(size=xs.shape) < 0.1, np.nan, xs)[:60]
    rows[0], rows[30, 0] = xs[0], xs[30, 0] + 3  # That is 6 deviations of a transition.
    found = jd.log_likelihood(disguised(CHAIN), TS[:60], rows)
    assert (
        "guided" in repr(found.plan) and abs(found.value - jd.log_likelihood(CHAIN, TS[:60], rows).value) < found.error
    )


@pytest.mark.study
def test_particles_mend_a_fit_that_starts_from_a_biased_gaussian_filter():
    """A skewed posterior misleads the Gaussian filter. Only one component has any effect, so a grid gives the truth."""
    rng = np.random.default_rng(2)
    model = lambda dim: jd.SDE(lambda t, x, p: p["mean"] - x, lambda t, x, p: 2.0, dim, dict(mean=0.0))
    ys = rng.normal(
        0, np.exp(jd.simulate(model(1), 0.0, np.arange(150.0), key=jax.random.key(0), dt=0.02, paths=1)[0, :, 0] / 2)
    )
    seen = jd.observe.gaussian(lambda t, x, p: 0.0, lambda t, x, p: jnp.exp(x[0] / 2))
    exact, est = (jd.estimate(model(dim), 1.0, ys, observation=seen) for dim in (1, 3))
    rough = jd.estimate(model(3), 1.0, ys, "gaussian", observation=seen)
    shift = lambda other: abs(other.last - exact.last)[0] / exact.stderr["mean"]
    assert "particles" in repr(est.plan) and shift(est) < 0.25 and shift(rough) > 0.3
    assert est.stderr["mean"] == pytest.approx(exact.stderr["mean"], rel=0.2)
