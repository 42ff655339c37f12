import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from hidden_references import (
    FIRST,
    RETURNS,
    by_particles,
    disguised,
    double_well,
    duffing,
    duffing_drift,
    jointly_normal,
    on_cells,
    paths,
    well_drift,
)

import jaxdual as jd
from jaxdual.filtering.space import pose
from jaxdual.filtering.survey import survey

RNG = np.random.default_rng(0)
XS = paths(well_drift, [0.7], 0.5, 300, 1, RNG)[0, :, 0]
NORMALS = RNG.standard_normal(300)
YS = XS + 0.3 * NORMALS


def reference(ys, a=1.0, noise=0.3, cells=400, reach=2.6):
    density = lambda y, x: scipy.stats.norm.logpdf(y, x, noise)
    return on_cells(lambda x: x**4 / 4 - a * x**2 / 2, 0.7, 0.5, density, ys, (-reach, reach), cells)


def test_the_double_well_matches_fine_cells_in_value_slope_and_states():
    ys = np.where(np.arange(300) % 17 == 3, np.nan, YS)
    found, (value, means) = jd.log_likelihood(double_well(), 0.5, ys, observation=FIRST), reference(ys)
    assert abs(found.value - value) <= found.error + 1e-4 < 0.011
    np.testing.assert_allclose(jd.smooth(double_well(), 0.5, ys, observation=FIRST).mean[:, 0], means, atol=2e-3)
    at = lambda a: jd.log_likelihood(double_well(a=a), 0.5, ys, observation=FIRST, plan=found.plan).value
    assert jax.jit(jax.grad(at))(1.0) == pytest.approx(
        (reference(ys, 1.01)[0] - reference(ys, 0.99)[0]) / 0.02, abs=0.02
    )


def test_lanes_give_the_same_value_and_a_memory_that_is_too_short_is_caught():
    ys = np.tile(YS, 4)
    found = jd.log_likelihood(double_well(), 0.5, ys, observation=FIRST)
    at = jax.jit(lambda ys: jd.log_likelihood(double_well(), 0.5, ys, observation=FIRST, plan=found.plan).value)
    assert found.plan.memory > 0 and at(ys) == pytest.approx(found.value, abs=1e-6)
    with pytest.warns(RuntimeWarning, match="returned NaN"):
        assert np.isnan(at(np.where(np.arange(1200) % 40 > 0, np.nan, ys)))  # No row then erases the past.
        jax.effects_barrier()


@pytest.mark.parametrize(
    ("drift", "noise", "level", "settles"),
    [
        (lambda x: -x, lambda x: 1.0, 0.0, True),
        (lambda x: 3e-9 - x, lambda x: 1e-10, 3e-9, True),
        (lambda x: 5e7 - x, lambda x: 3.0, 5e7, True),
        (lambda x: 0.1 - x, lambda x: jnp.sqrt(x), 0.1, True),
        (lambda x: x * (1 - x), lambda x: 0.5 * x, 1.0, True),
        (lambda x: x * (1 - x), lambda x: 0.5 * jnp.sqrt(x), 1.0, False),
        (lambda x: 0.1 * x, lambda x: 0.3 * x, 100.0, False),
        (lambda x: jnp.sin(x), lambda x: 1.0, 0.0, False),
    ],
)
def test_a_stationary_law_is_found_on_any_scale_if_there_is_one(drift, noise, level, settles):
    sde = jd.SDE(lambda t, x, p: drift(x), lambda t, x, p: noise(x), 1, dict(noise=1.0)).with_implied_faces()
    observed = pose(sde, 1.0, level * np.array([0.9, 1.0, 1.1]), FIRST, None, None)
    assert (survey(observed.space, observed.record).settled is not None) == settles


@pytest.mark.study
def test_an_outlier_or_a_tiny_noise_does_not_break_it():
    spiked = np.where(np.arange(300) == 100, 4.5, YS)  # 10 deviations of the noise beyond any state
    found = jd.log_likelihood(double_well(), 0.5, spiked, observation=FIRST)
    assert found.value == pytest.approx(reference(spiked, cells=600, reach=3.2)[0], abs=0.01)
    sharp = XS + 0.02 * NORMALS
    found = jd.log_likelihood(double_well(noise=0.02), 0.5, sharp, observation=FIRST)
    assert found.value == pytest.approx(reference(sharp, noise=0.02, cells=600)[0], abs=0.01)
    tiny, none = (jd.log_likelihood(double_well(noise=noise), 0.5, XS, observation=FIRST) for noise in (1e-9, 0.0))
    assert tiny.value == pytest.approx(none.value, abs=1e-6)
    with pytest.raises(jd.AccuracyError, match="row 100"):
        jd.log_likelihood(double_well(), 0.5, np.where(np.arange(300) == 100, -999, YS), observation=FIRST)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["returns", "counts", "heavy tails"])
def test_other_observations_match_fine_cells(kind):
    rng = np.random.default_rng(1)
    xs = paths(lambda x: -0.2 * x, [0.6], 1.0, 200, 1, rng)[0, :, 0]
    seen, ys, density = {
        "returns": (RETURNS, rng.normal(0, np.exp(xs / 2)), lambda y, x: scipy.stats.norm.logpdf(y, 0, np.exp(x / 2))),
        "counts": (
            jd.observe.poisson(lambda t, x, p: jnp.exp(x)),
            rng.poisson(np.exp(xs)),
            lambda y, x: scipy.stats.poisson.logpmf(y, np.exp(x)),
        ),
        "heavy tails": (
            jd.observe.density(lambda y, t, x, p: jax.scipy.stats.cauchy.logpdf(y, x, 0.7)),
            xs + 0.7 * rng.standard_cauchy(200),
            lambda y, x: scipy.stats.cauchy.logpdf(y, x, 0.7),
        ),
    }[kind]
    found = jd.log_likelihood(jd.models.ornstein_uhlenbeck(0.2, 0.0, 0.6), 1.0, ys, observation=seen)
    assert found.value == pytest.approx(
        on_cells(lambda x: 0.1 * x**2, 0.6, 1.0, density, ys, (-6, 6), 300)[0], abs=0.01
    )


@pytest.mark.study
def test_the_exact_method_serves_a_model_without_a_closed_form():
    ts = 0.25 * np.arange(300)
    xs = jd.simulate(jd.models.cir(), 1.0, ts, key=jax.random.key(0), dt=0.002, paths=1)[0]
    own = jd.SDE(
        lambda t, x, p: p["kappa"] * (p["theta"] - x),
        lambda t, x, p: p["sigma"] * jnp.sqrt(x),
        1,
        jd.models.cir().params,
    )
    est, closed = jd.estimate(own, ts, xs, "exact"), jd.estimate(jd.models.cir(), ts, xs, "exact")
    assert "Grid" in repr(est.plan) and est.log_likelihood == pytest.approx(closed.log_likelihood, abs=0.01)
    assert np.all(np.abs(est.last - closed.last) < 0.02 * np.diag(closed.covariance) ** 0.5)


@pytest.mark.slow
def test_a_fit_from_a_poor_guess_reaches_the_top_of_the_reference_likelihood():
    est = jd.estimate(double_well(a=0.3, noise=0.7), 0.5, YS, observation=FIRST, fixed=["b", "sigma"])
    at = lambda shift: reference(YS, *(est.last + shift), cells=300)[0]
    for shift in np.linalg.cholesky(est.covariance).T / 2:
        ahead, behind = at(shift) - at(0), at(-shift) - at(0)
        assert abs(ahead - behind) < 0.03 and ahead + behind == pytest.approx(-0.25, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("start", ["point", "wide", "forced"])
def test_a_disguised_linear_model_matches_the_normal_law_at_irregular_times(start):
    rng, one = np.random.default_rng(2), np.ones((1, 1))
    ts, ys = np.cumsum(rng.uniform(0.3, 1, 30)), np.where(np.arange(30) % 7 == 2, np.nan, 0.5 * rng.normal(size=30))
    force, variance = 0.8 * (start == "forced"), 0.0 if start == "point" else 2.0
    drift = (lambda t, x, p: force * jnp.sin(t) - x) if force else (lambda t, x, p: -x)
    sde, swing = (
        disguised(jd.SDE(drift, lambda t, x, p: 1.0, 1, dict(noise=0.4))),
        force * (np.sin(ts) - np.cos(ts)) / 2,
    )
    found = jd.log_likelihood(sde, ts, ys + swing, observation=FIRST, initial=jd.Normal(0.3 + swing[0], variance))
    value = jointly_normal(-one, [0.0], one, ts, one, 0.4, ys[:, None], (0.3 * one[0], variance * one))[0]
    assert "Grid" in repr(found.plan) and abs(found.value - value) <= found.error < 0.01


@pytest.mark.slow
def test_a_plan_serves_its_ranges_and_warns_beyond_them_even_in_float32():
    with jax.enable_x64(False):
        plan = jd.log_likelihood(
            double_well(), 0.5, YS, observation=FIRST, ranges={"a": (0.3, 2), "noise": (0.2, 0.5)}
        ).plan
        at = jax.jit(
            jax.vmap(
                lambda a, noise: jd.log_likelihood(double_well(a=a, noise=noise), 0.5, YS, observation=FIRST, plan=plan)
            )
        )
        with pytest.warns(RuntimeWarning, match="returned NaN"):
            found = at(jnp.array([0.4, 1.9, 9.0]), jnp.array([0.45, 0.22, 0.3]))
            jax.effects_barrier()
    assert found.ok.tolist() == [True, True, False] and np.isnan(found.value[2])
    np.testing.assert_allclose(found.value[:2], [reference(YS, 0.4, 0.45)[0], reference(YS, 1.9, 0.22)[0]], atol=0.01)


@pytest.mark.study
def test_duffing_seen_by_position_matches_a_large_particle_filter():
    rng = np.random.default_rng(3)
    ys = paths(duffing_drift, [0, 0.7], 1.0, 60, 1, rng)[0, :, 0] + 0.2 * rng.standard_normal(60)
    found = jd.log_likelihood(duffing(), 1.0, ys, observation=FIRST)
    runs = [by_particles(duffing_drift, [0, 0.7], 1.0, ys, 0.2, 10_000, rng) for _ in range(5)]
    assert "Grid" in repr(found.plan) and abs(found.value - np.mean(runs)) < 3 * scipy.stats.sem(runs) + 0.02 < 0.3
