"""Rows that the model can't explain: wrong records fail a fit, and honest heavy tails don't."""

import warnings

import exact_series
import jax
import numpy as np
import pytest
from statsmodels.datasets import macrodata

import jaxdual as jd

TS = 0.5 * np.arange(2000)
XS = exact_series.ou(TS)
OU, CIR = jd.models.ornstein_uhlenbeck(), jd.models.cir()
BILLS = macrodata.load_pandas().data["tbilrate"].to_numpy()


def changed(array, index, value):
    array = np.array(array)
    array[index] = value
    return array


def named(est):
    return np.flatnonzero(est.unexplained).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dual", "exact"])
def test_a_code_for_a_missing_value_is_named_and_fails_the_fit(method):
    with pytest.warns(RuntimeWarning, match="fit failed.*row 700 of `xs`") as caught:
        est = jd.estimate(OU, TS, changed(XS, 700, -999), method)
    assert not est.ok and np.isnan(est.params["kappa"]) and caught[0].filename == __file__
    assert "row 700" in " ".join(est.summary().split()) and "No test rejects" not in est.summary()
    mended = jd.estimate(OU, TS, changed(XS, est.unexplained, np.nan), method)
    assert mended.ok and abs(mended.params["kappa"] - 1) < 3 * mended.stderr["kappa"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "rows", [[0], [1], [1999], range(10), range(1990, 2000), range(700, 720), range(3, 2000, 20), range(1, 2000, 3)]
)
def test_wrong_records_are_found_wherever_they_are(rows):
    with pytest.warns(RuntimeWarning, match=f"row {rows[0]}"):
        est = jd.estimate(OU, TS, changed(XS, list(rows), -999), "exact")
    assert not est.ok and named(est) == list(rows)


@pytest.mark.parametrize("seed", range(10))
def test_wrong_records_of_any_size_and_number_are_found(seed):
    rng = np.random.default_rng(seed)
    rows = np.sort(rng.choice(np.arange(2, 1998, 3), rng.integers(1, 30), replace=False))
    value = rng.choice([-1, 1]) * 10 ** rng.uniform(1.3, 6)
    with pytest.warns(RuntimeWarning, match="can't explain"):
        est = jd.estimate(OU, TS, changed(exact_series.ou(TS, seed=seed), rows, value), "exact")
    assert named(est) == rows.tolist() and not est.ok


def test_a_slipped_decimal_point_is_found_within_the_range_of_a_price():
    prices = np.exp(np.random.default_rng(0).normal(0.003, 0.01, 2000).cumsum())
    assert 10 * prices[100] < prices.max()
    with pytest.warns(RuntimeWarning, match="fit failed.*row 100 of"):
        jd.estimate(jd.models.geometric_brownian_motion(), 1.0, changed(prices, 100, 10 * prices[100]), "exact")


def test_a_row_is_named_in_its_own_series_and_past_a_gap():
    xs = changed(changed(XS, [1206, 1208], np.nan), 1207, 999).reshape(2, 1000)
    with pytest.warns(RuntimeWarning, match="explain row 207 of series 1 of"):
        jd.estimate(OU, 0.5, xs, "exact")


@pytest.mark.slow
def test_under_vmap_only_the_member_with_a_wrong_record_fails():
    fits = jax.vmap(lambda x: jd.estimate(OU, TS, x, "exact"))(np.stack([XS, changed(XS, 700, -999)]))
    assert fits.ok.tolist() == [True, False] and np.argwhere(fits.unexplained).tolist() == [[1, 700]]


@pytest.mark.parametrize(("xs", "row"), [(changed(XS, 700, 7.0), 700), (XS + 9.0 * (TS >= 350), 700)])
def test_a_small_spike_or_a_shift_of_level_is_fitted_and_named(xs, row):
    with pytest.warns(RuntimeWarning, match=f"^The model can't explain row {row} of"):
        est = jd.estimate(OU, TS, xs, "exact")
    assert est.ok and named(est) == [row]
    assert f"row {row}" in " ".join(est.summary().split()) and "No test rejects" not in est.summary()


@pytest.mark.slow
def test_honest_data_are_fitted_without_a_word():
    far_start = XS + 500 * np.exp(-TS)
    fast = exact_series.ou(TS, kappa=4.0) + 500 * np.exp(-4 * TS)
    with warnings.catch_warnings(action="error"):
        for xs in (far_start, fast, np.round(XS / 2), *exact_series.ou(TS, series=20)):
            assert jd.estimate(OU, TS, xs, "exact").ok
        for xs in exact_series.cir(TS, sigma=1.0, series=20):
            assert jd.estimate(CIR, TS, xs).ok


@pytest.mark.study
@pytest.mark.filterwarnings("ignore:The model can't explain")
def test_heavy_tails_are_fitted():
    assert jd.estimate(OU, 0.25, BILLS).ok and jd.estimate(CIR, 0.25, BILLS).ok
    assert all(jd.estimate(CIR, TS, xs).ok for xs in exact_series.cir(TS, sigma=2.5, series=20))
    for shocks in np.random.default_rng(0).standard_t(3, (20, 2000)):
        xs = np.convolve(shocks, 0.9 ** np.arange(200))[:2000]
        assert jd.estimate(OU, 1.0, xs, "exact").params["kappa"] == pytest.approx(-np.log(0.9), abs=0.04)


@pytest.mark.slow
def test_rows_that_rest_on_a_face_are_named():
    at_zero = changed(BILLS, slice(-3, None), 0)
    with pytest.raises(jd.AccuracyError, match="edge of the model's domain at row 200, row 201 and row 202"):
        jd.estimate(CIR, 0.25, at_zero)
    with pytest.raises(ValueError, match="row 201 and row 202"):
        jd.estimate(CIR, 0.25, at_zero, "euler")
