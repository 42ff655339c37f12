import jax
import numpy as np
import pytest
from scipy import stats

import jaxdual as jd

pytestmark = pytest.mark.filterwarnings("ignore:.*unlike the training paths")
KEY, TS, PRIOR = jax.random.key(0), np.linspace(0, 0.05, 11), {"mu": (1.0, 2.0)}
SDE = jd.models.geometric_brownian_motion(sigma=0.03)
RNG = np.random.default_rng(0)
MU = RNG.uniform(1, 2, 5000)
LOGS = np.pad(
    np.cumsum((MU[:, None] - 0.03**2 / 2) * 0.005 + RNG.normal(0, 0.03 * 0.005**0.5, (5000, 10)), 1), ((0, 0), (1, 0))
)
XS = np.exp(LOGS)[..., None]
PEAK, WIDTH = LOGS[:, -1] / 0.05 + 0.03**2 / 2, 0.03 / 0.05**0.5
LIMIT = jd.metrics.r_squared(MU, stats.truncnorm.mean((1 - PEAK) / WIDTH, (2 - PEAK) / WIDTH, PEAK, WIDTH))


@pytest.fixture(scope="module")
def estimator():
    return jd.train_estimator(SDE, PRIOR, 1.0, TS, key=KEY, paths=20_000)


@pytest.mark.slow
def test_reaches_the_posterior_mean_with_calibrated_intervals(estimator):
    answer = estimator(XS)
    assert jd.metrics.r_squared(MU, answer.params["mu"]) > LIMIT - 0.01
    assert 0.88 < np.mean((answer.lower["mu"] <= MU) & (answer.upper["mu"] >= MU)) < 0.92


def test_the_papers_network_learns():
    fitted = jd.train_estimator(SDE, PRIOR, 1.0, TS, key=KEY, method="paper", grid=21, hidden=8, epochs=20)
    assert jd.metrics.r_squared(MU, fitted(XS).params["mu"]) > LIMIT - 0.06


@pytest.mark.slow
def test_intervals_hold_after_training_on_a_few_wiener_paths():
    answer = jd.train_estimator(SDE, PRIOR, 1.0, TS, key=KEY, grid=200, wiener_paths=20)(XS)
    assert np.mean((answer.lower["mu"] <= MU) & (answer.upper["mu"] >= MU)) > 0.87 and answer.ok.mean() > 0.98


def reverting(kappa, sigma, gap=0.1):
    """200 exact Ornstein–Uhlenbeck series of 200 points from 0."""
    rng, xs = np.random.default_rng(0), [np.zeros(200)]
    for _ in range(199):
        xs.append(rng.normal(xs[-1] * np.exp(-kappa * gap), sigma * np.sqrt(-np.expm1(-2 * kappa * gap) / 2 / kappa)))
    return np.array(xs).T


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, dict(method="paper", hidden=4, epochs=1)])
def test_series_from_outside_the_prior_are_not_ok(options, tmp_path):
    sde, prior = jd.models.ornstein_uhlenbeck(), {"kappa": (0.5, 2.0), "sigma": (0.5, 2.0)}
    jd.save(
        tmp_path / "file", jd.train_estimator(sde, prior, 0.0, 0.1 * np.arange(200), key=KEY, paths=3000, **options)
    )
    estimator = jd.load(tmp_path / "file")
    share_ok = lambda kappa, sigma: np.mean(estimator(reverting(kappa, sigma)).ok)
    assert share_ok(*np.random.default_rng(1).uniform(0.5, 2, (2, 200))) >= 0.98
    assert min(share_ok(kappa, sigma) for kappa in (0.5, 2) for sigma in (0.5, 2)) >= 0.9
    assert share_ok(1, 0.01) == share_ok(1, 0.3) == share_ok(1, 3) == share_ok(10, 1) == 0


@pytest.mark.slow
def test_float32_holds_a_narrow_range_far_from_0_at_late_times():
    sde, ts = jd.models.ornstein_uhlenbeck(theta=3e4), 1.7e9 + 0.1 * np.arange(200)
    with jax.enable_x64(False):
        estimator = jd.train_estimator(sde, {"sigma": (0.005, 0.02)}, 3e4, ts, key=KEY, paths=3000)
        answer = estimator(3e4 + reverting(1.0, 0.01))
    assert answer.params["sigma"].dtype == np.float32 and answer.ok.mean() > 0.98
    assert np.mean(answer.params["sigma"]) == pytest.approx(0.01, rel=0.03)


def test_no_product_is_left_to_a_card_s_default_precision(estimator):
    """A card rounds only float32 factors, so that is the precision to look at."""
    tests = lambda xs: jd.estimate(SDE, TS, xs, "exact").residual_tests()
    for function in (lambda xs: estimator(xs), tests):
        with jax.enable_x64(False):
            text = jax.jit(function).lower(np.asarray(XS[:4], np.float32)).as_text()
        products = [line for line in text.splitlines() if "dot_general" in line]
        assert products and all("HIGHEST" in line for line in products)


def test_unfamiliar_data_is_flagged(estimator):
    with pytest.warns(RuntimeWarning, match="unlike"):
        answer = estimator([XS[0], 100 * XS[0], XS[0, ::-1]])
    assert answer.ok.tolist() == [True, False, False]


def test_mistakes(estimator):
    with pytest.raises(ValueError, match="length"):
        estimator(XS[:, 1:])
    with pytest.raises(ValueError, match="NaN"):
        estimator(XS * np.nan)
    with pytest.raises(ValueError, match="empty"):
        jd.train_estimator(SDE, {"mu": (2.0, 2.0)}, 1.0, TS, key=KEY)


def test_many_paths_go_in_pieces_with_the_same_answers(estimator):
    many = estimator(np.tile(XS, (11, 1, 1))).params["mu"].reshape(11, -1)
    np.testing.assert_allclose(many, np.tile(estimator(XS).params["mu"], (11, 1)), rtol=1e-5)
