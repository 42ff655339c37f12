import numpy as np
import pytest
import scipy.signal

import jaxdual as jd


def series(span, rows, seed):
    """Of the Ornstein–Uhlenbeck process with κ = σ = 1 and θ = 0, from its stationary law."""
    normals, kept = np.random.default_rng(seed).standard_normal(rows), np.exp(-span / rows)
    normals[1:] *= np.sqrt(1 - kept**2)
    return scipy.signal.lfilter([0.5**0.5], [1, -kept], normals)


def test_the_interval_for_a_long_run_mean_holds_over_one_reversion_time():
    fits = [jd.estimate(jd.models.ornstein_uhlenbeck(), 1 / 200, series(1, 200, seed), "exact") for seed in range(60)]
    share = lambda **how: np.mean([np.prod(est.confidence_interval(**how)["theta"]) < 0 for est in fits])
    assert share() >= 0.9 and share(profile=False) < 0.75
    assert "The data don't bound theta" in str(fits[0])


def test_a_long_series_has_the_same_interval_both_ways_and_a_file_keeps_a_profile(tmp_path):
    est = jd.estimate(jd.models.ornstein_uhlenbeck(), 0.5, series(1000, 2000, 0), "exact")
    assert "profile" not in str(est)
    for name, normal in est.confidence_interval().items():
        assert est.confidence_interval(profile=True)[name] == pytest.approx(normal, abs=0.1 * est.stderr[name])
    short = jd.estimate(jd.models.ornstein_uhlenbeck(), 0.1, series(20, 200, 0), "exact")
    jd.save(tmp_path / "short", short)
    assert str(jd.load(tmp_path / "short")) == str(short) and "profile" in str(short)
