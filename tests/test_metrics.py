import pytest

import jaxdual as jd


def test_scores():
    assert jd.metrics.r_squared([1, 2, 3], [1, 2, 4]) == 0.5
    assert jd.metrics.aape([1, 2], [1.1, 1.4]) == pytest.approx(20)


def test_term_sizes():
    sde, ts, xs = jd.models.double_well(a=3.0, b=1.0), [0, 0.1], [1.0, 1.5]
    assert jd.metrics.noise_ratio(sde, ts, xs) == pytest.approx(0.3 / 0.2)
    assert jd.metrics.drift_shares(sde, ts, xs, ["a", "b"])["a"] == pytest.approx(0.75)
