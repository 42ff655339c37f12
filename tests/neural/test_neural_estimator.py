import jax
import numpy as np
import pytest
from scipy import stats

import jaxdual as jd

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


def test_reaches_the_posterior_mean_with_calibrated_intervals(estimator):
    answer = estimator(XS)
    assert jd.metrics.r_squared(MU, answer.params["mu"]) > LIMIT - 0.01
    assert 0.88 < np.mean((answer.lower["mu"] <= MU) & (answer.upper["mu"] >= MU)) < 0.92


def test_the_papers_network_learns():
    fitted = jd.train_estimator(SDE, PRIOR, 1.0, TS, key=KEY, method="paper", grid=21, hidden=8, epochs=20)
    assert jd.metrics.r_squared(MU, fitted(XS).params["mu"]) > LIMIT - 0.06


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
