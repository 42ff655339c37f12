import datetime
import subprocess
import sys

import exact_series
import jax
import numpy as np
import pandas as pd
import pytest

import jaxdual as jd

TS = 0.5 * np.arange(1000)
XS = exact_series.ou(TS)
OU = jd.models.ornstein_uhlenbeck()
DATES = pd.date_range("2020-03-01", periods=1000, freq="12h")


def fit(ts=TS, xs=XS, sde=OU, method="exact", **options):
    return jd.estimate(sde, ts, xs, method, **options)


def changed(array, index, value):
    array = np.array(array)
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("ts", "xs", "unit"),
    [
        (list(TS), list(XS), None),
        (0.5, XS[:, None], None),
        (TS[None], XS[None, :, None], None),
        (jax.device_put(TS), jax.device_put(XS), None),
        (pd.Series(TS), pd.DataFrame({"x": XS}), None),
        ([TS[:300], TS[299:]], [XS[:300], pd.Series(XS[299:])], None),
        (0.5, [list(XS[:300]), list(XS[299:])], None),
        (DATES, pd.Series(XS, dtype="Float64"), "day"),
        (DATES.tz_localize("UTC").tz_convert("Europe/Paris"), XS, "days"),
        (list(DATES.tz_localize("UTC").to_pydatetime()), XS, datetime.timedelta(days=1)),
        (DATES.to_period("h"), XS, np.timedelta64(24, "h")),
        ([date.isoformat() for date in DATES], XS, pd.Timedelta("1D")),
        (DATES - DATES[0], XS, "day"),
        (list(DATES - DATES[0]), XS, "day"),
        (list(DATES.to_period("h")), XS, "day"),
        (DATES.as_unit("ns") + pd.Timedelta(1, "ns"), XS, "day"),
        (pd.Series(DATES.strftime("%Y%m%dT%H%M")), XS, "day"),
        (list(pd.date_range("2020-01-31", periods=1000).strftime("%Y%m%d")), XS, datetime.timedelta(days=2)),
        (np.datetime64("2020", "ns") + np.timedelta64(7, "ns") * np.arange(1000), XS, np.timedelta64(14, "ns")),
        (datetime.timedelta(hours=12), XS, "day"),
        ([DATES[:300], DATES[299:]], [XS[:300], XS[299:]], "day"),
    ],
)
def test_every_form_of_the_data_gives_one_fit(ts, xs, unit):
    assert fit(ts, xs, time_unit=unit).params == pytest.approx(fit().params, rel=1e-9)


def test_a_gap_is_spanned_as_if_its_rows_were_absent():
    missing = np.random.default_rng(0).random(1000) < 0.3
    ts, xs = TS[~missing], XS[~missing]
    params, log_likelihood = exact_series.maximise(lambda **p: exact_series.ou_log_density(ts, xs, **p), fit().params)
    holes = changed(XS, missing, np.nan)
    nullable = pd.Series(XS, dtype="Float64").mask(missing)
    listed = [None if np.isnan(x) else x for x in holes]
    for form in (holes, np.ma.array(XS, mask=missing), nullable, list(nullable), nullable.astype(object), listed):
        est = fit(xs=form)
        assert est.params == pytest.approx(params, rel=1e-5)
        assert (est.log_likelihood, est.transitions) == pytest.approx((log_likelihood, len(ts) - 1))


def test_a_mask_holds_in_any_series_of_a_list():
    masked = np.ma.masked_values(changed(XS[500:], 3, -999), -999)
    assert fit(0.5, [XS[:500], masked]).params == fit(0.5, [XS[:500], masked.filled(np.nan)]).params


@pytest.mark.parametrize("form", [np.asarray, pd.DatetimeIndex, lambda dates: list(map(str, dates))])
def test_dates_may_span_centuries(form):
    dates = (np.datetime64("1700-01-01") + np.timedelta64(180, "D") * np.arange(1000)).astype("datetime64[ns]")
    assert fit(form(dates), time_unit=datetime.timedelta(days=360)).params == pytest.approx(fit().params, rel=1e-9)


def test_a_missing_date_is_a_gap_if_its_observation_is_missing_too():
    expected, xs = fit(np.delete(TS, 0), np.delete(XS, 0)).params, changed(XS, 0, np.nan)
    for dates in (DATES, DATES.to_period("h"), [date.isoformat() for date in DATES]):
        assert fit([None, *dates[1:]], xs, time_unit="day").params == pytest.approx(expected, rel=1e-9)


@pytest.mark.slow
def test_the_columns_of_frames_are_matched_by_name():
    sde, xs = jd.models.van_der_pol(), np.column_stack([XS, 3 * XS[::-1]])
    first, second = (pd.DataFrame(half, columns=["x", "v"]) for half in np.split(xs, 2))
    expected = fit(0.5, xs.reshape(2, 500, 2), sde, "euler").params
    assert fit(0.5, [first, second[["v", "x"]]], sde, "euler").params == expected
    assert fit(0.5, [first, second.add_suffix("2")], sde, "euler").params == expected  # by position
    with pytest.raises(ValueError, match="can't be matched by name or by position"):
        fit(0.5, [first, second.set_axis(["v", "y"], axis=1)], sde, "euler")


def test_pandas_is_imported_only_for_dates_and_objects():
    script = "import sys, jaxdual.data.rows as r; r.read(1, [1, 2], r.Columns.of_state(1), None)\n"
    script += "assert 'pandas' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_partly_missing_row_is_a_gap():
    xs, sde = np.column_stack([XS, XS[::-1]]), jd.models.van_der_pol()
    dropped = fit(np.delete(TS, 5), np.delete(xs, 5, 0), sde, "euler")
    assert fit(TS, changed(xs, (5, 1), np.nan), sde, "euler").params == pytest.approx(dropped.params)


def test_series_are_pooled_without_a_transition_between_them():
    xs = XS.reshape(4, 250)
    density = lambda **p: np.concatenate([exact_series.ou_log_density(TS[:250], x, **p) for x in xs])
    assert fit(TS[:250], xs).params == pytest.approx(exact_series.maximise(density, fit().params)[0], rel=1e-5)


def test_float32_keeps_the_gaps_of_large_times():
    expected = fit(0.01, XS).params
    with jax.enable_x64(False):
        assert fit(1e6 + 0.01 * np.arange(1000), XS).params == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(ts=TS[::-1]), "unsorted.*row 1"),
        (dict(ts=changed(TS, 7, TS[6])), "repeated time at row 7"),
        (dict(ts=changed(TS, 7, np.nan)), "not finite at row 7"),
        (dict(ts=TS[1:]), "length 999.*length 1000"),
        (dict(ts=DATES), "time_unit"),
        (dict(ts=DATES, time_unit="fortnight"), "`time_unit` must be"),
        (dict(time_unit="day"), "applies to dates"),
        (dict(ts=["soon"] * 1000), "numbers, dates"),
        (dict(ts=list(pd.period_range("1970", periods=1000, freq="M").strftime("%Y%m")), time_unit="year"), "ISO"),
        (dict(ts=[f"01/02/{year}" for year in range(1000, 2000)], time_unit="year"), "ambiguous.*format="),
        (dict(ts=[f"{year}.5" for year in range(1000, 2000)], time_unit="year"), "ambiguous"),
        (dict(ts=DATES.to_period("h").where(TS != 3.5), time_unit="day"), "missing or not finite at row 7"),
        (dict(ts=np.ma.masked_values(TS, 3.5)), "missing or not finite at row 7"),
        (dict(xs=DATES), "`xs` must hold real numbers"),
        (dict(xs=np.ones(1000)), "constant"),
        (dict(xs=[XS, 0 * XS]), "series 1 of `xs` never changes"),
        (dict(xs=changed(XS, 3, np.inf)), "row 3, which is infinite"),
        (dict(xs=changed(np.abs(XS), 4, -0.1), sde=jd.models.cir(), method="dual"), "row 4.*outside.*domain"),
        (dict(xs=changed(np.abs(XS), 4, 0), sde=jd.models.cir()), "edge of the model's domain"),
        (dict(ts=TS[:4], xs=XS[:4]), "Too few"),
        (dict(ts=[], xs=[]), "Too few"),
        (dict(xs=np.nan * XS), "Too few"),
        (dict(xs=np.column_stack([XS, np.nan * XS]), sde=jd.models.heston(), method="euler"), "1.*never observed"),
        (dict(sde=jd.models.heston(), method="dual"), "pass `observation`"),
        (dict(xs=pd.DataFrame({"t": TS, "x": XS})), "columns"),
        (dict(method="emm"), "`method` must be"),
        (dict(fixed=["kapa"]), "kapa"),
        (dict(fixed=["kappa", "theta", "sigma"]), "nothing to estimate"),
        (dict(bounds={"sigma": (-2, -1)}), "no room"),
        (dict(method="gmm", instruments=400), "moment conditions"),
    ],
)
def test_mistakes_are_named_before_anything_compiles(arguments, message, compilations):
    with compilations() as names, pytest.raises((ValueError, TypeError), match=message):
        fit(**arguments)
    assert not names


def test_parameters_that_the_data_cannot_tell_apart_are_named():
    sde = jd.SDE(lambda t, x, p: -p["a"] * p["b"] * x, lambda t, x, p: p["s"], 1, dict(a=1, b=2, s=1))
    with pytest.warns(RuntimeWarning, match="a and b are not identifiable"):
        est = fit(sde=sde, method="euler")
    assert not est.ok and np.isnan(est.params["a"])


def test_data_too_sparse_for_the_rate_are_not_identifiable():
    white = np.diff(np.random.default_rng(0).normal(size=1001))
    with pytest.warns(RuntimeWarning, match="kappa and sigma are not identifiable"):
        assert not fit(xs=white).ok


def test_an_unfinished_fit_does_not_look_like_a_result():
    with pytest.warns(RuntimeWarning, match="did not converge"):
        est = fit(steps=1)
    assert not est.ok and repr(est).startswith("FAILED") and np.isfinite(est.last).all()
    assert np.isnan([*est.params.values(), *est.stderr.values(), est.log_likelihood, est.aic]).all()


def test_euler_refuses_a_component_without_noise():
    with pytest.raises(ValueError, match='singular.*method="dual"'):
        fit(TS, np.column_stack([XS, XS[::-1]]), jd.models.duffing(), "euler")


@pytest.mark.slow
def test_under_vmap_each_failure_is_its_own():
    xs = np.array([XS, changed(XS, slice(5, 9), np.nan), XS, changed(XS, 2, np.inf), np.nan * XS, 0 * XS, XS])
    ts, sigmas = changed(np.tile(TS, (7, 1)), (2, 5), 0), changed(np.ones(7), 6, -1)
    batch = jax.jit(jax.vmap(lambda t, x, sigma: fit(t, x, OU.replace(sigma=sigma))))(ts, xs, sigmas)
    member = lambda i: jax.tree.map(lambda a: a[i], jax.device_get(batch))
    for i in (0, 1):
        single = fit(xs=xs[i])
        assert member(i).params == pytest.approx(single.params) and member(i).stderr == pytest.approx(single.stderr)
        assert member(i).residual_tests() == pytest.approx(single.residual_tests())
    for i, cause in enumerate(["unsorted", "infinite", "too few", "constant", "guess"], 2):
        assert cause in member(i).message and np.isnan(member(i).params["kappa"])
    assert "2 of 7: Converged" in repr(batch)
