"""The files in `data/` were written by earlier versions, as `saved_results.py` tells. They must always load."""

import dataclasses
import json
import os
import zipfile
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest
import saved_results

import jaxdual as jd
from jaxdual.storage import kinds

DATA = Path(__file__).with_name("data")
FIXTURE = DATA / "format_1.npz"
KEY, XS = jax.random.key(0), np.linspace(-1, 1, 9)
SECOND_MOMENT = (XS / np.e) ** 2 + (1 - np.exp(-2)) / 2
TIMES = np.linspace(0, 1, 11)
SERIES = np.exp(-1.5 * TIMES)[:, None]
ANSWERS = {
    "u": (lambda u: u(XS), SECOND_MOMENT, 1e-5),
    "fit": (lambda fit: fit.network(XS), SECOND_MOMENT, 1e-4),
    "moments": (lambda moments: moments(XS)[0], XS / np.e, 1e-5),
    "estimator": (lambda estimator: estimator(SERIES).params["kappa"], 1.5, 0.1),
}


def results():
    sde = jd.models.ornstein_uhlenbeck()
    u = jd.expectation(sde, lambda x: x[0] ** 2, 1.0)
    return {"u": u, "moments": jd.moments(sde, 1.0), "fit": jd.embed(u, 4, key=KEY)}


def rewrite(source, path, change):
    with np.load(source) as archive:
        arrays = dict(archive)
    arrays["jaxdual"] = np.frombuffer(change(arrays["jaxdual"].tobytes().decode()).encode(), np.uint8)
    np.savez(path, **arrays)


def test_a_round_trip_keeps_everything_and_needs_no_new_compilation(tmp_path, compilations):
    saved = results() | {
        "G": jd.generator(jd.models.cir(), 4, width=0.5),
        1: [None, (np.arange(3), np.float64(2), "text", np.inf, True)],
    }
    jd.save(tmp_path / "any name", saved)
    loaded = jd.load(str(tmp_path / "any name"))
    assert os.listdir(tmp_path) == ["any name"] and list(loaded) == list(saved)
    for name in saved:
        assert jax.tree.structure(loaded[name]) == jax.tree.structure(saved[name])
        jax.tree.map(np.testing.assert_array_equal, loaded[name], saved[name])
    assert loaded["u"].plan == saved["u"].plan and repr(loaded["fit"]) == repr(saved["fit"])
    expected = saved["u"](XS), saved["fit"].network(XS)
    with compilations() as names:
        np.testing.assert_array_equal((loaded["u"](XS), loaded["fit"].network(XS)), expected)
    assert not names


@pytest.mark.parametrize("x64", [True, False])
def test_format_1_still_loads(x64, tmp_path):
    with jax.enable_x64(x64):
        jd.save(tmp_path / "again.npz", jd.load(FIXTURE))
        loaded = jd.load(tmp_path / "again.npz")
        assert set(loaded) == set(ANSWERS)
        for name, result in loaded.items():
            ask, answer, atol = ANSWERS[name]
            np.testing.assert_allclose(np.ravel(ask(result)), answer, atol=atol)


@pytest.mark.parametrize("file", [path.name for path in sorted(DATA.glob("format_*.npz")) if path != FIXTURE])
def test_every_kind_of_result_gives_the_answers_that_it_gave_when_saved(file):
    for name, (result, expected) in jd.load(DATA / file).items():
        for now, then in zip(saved_results.answers(result), expected, strict=True):
            precise = not isinstance(result, jd.Estimator)  # Its network is in float32.
            np.testing.assert_allclose(now, then, rtol=1e-9 if precise else 1e-5, atol=1e-13, err_msg=name)


@pytest.mark.parametrize("name", ["hermite", "box", "closed"])
def test_the_plan_of_a_format_1_result_solves_its_problem_again(name):
    (saved, (expected, *_)), (sde, f, t, region) = (
        jd.load(DATA / "format_1_full.npz")[name],
        saved_results.QUESTIONS[name],
    )
    again = jd.expectation(sde, f, t, plan=saved.plan, **region)
    assert again.plan == saved.plan
    np.testing.assert_allclose(saved_results.answers(again)[0], expected, rtol=1e-9)


def test_the_table_of_kinds_has_every_field_and_the_newest_fixtures_every_kind():
    header = ""
    for file in DATA.glob("format_[23]*.npz"):
        with np.load(file) as archive:
            header += archive["jaxdual"].tobytes().decode()
    assert "jaxdual" not in header
    for name, kind in kinds.KINDS.items():
        fields = getattr(kind.cls, "_fields", None) or [field.name for field in dataclasses.fields(kind.cls)]
        assert list(kind.fields) == list(fields)
        assert f'{{"kind": ["{name}"' in header


def test_numpy_alone_reads_the_same_names_in_both_formats(tmp_path):
    jd.save(tmp_path / "again.npz", jd.load(FIXTURE))
    with np.load(FIXTURE) as old, np.load(tmp_path / "again.npz") as new:
        assert [json.loads(archive["jaxdual"].tobytes())["format"] for archive in (old, new)] == [1, 3]
        for name in ("center", "radius", "weights.0", "weights.1", "biases.0", "biases.1"):
            np.testing.assert_array_equal(new[f"result.fit.network.{name}"], old[f"result.fit.network.{name}"])


def test_a_damaged_file_is_refused_or_loads_unchanged(tmp_path):
    path, network = tmp_path / "network.npz", jd.load(FIXTURE)["fit"].network
    jd.save(path, network)
    whole, refused = path.read_bytes(), 0
    flipped = [whole[:i] + bytes([whole[i] ^ 0x55]) + whole[i + 1 :] for i in range(0, len(whole), 3)]
    for content in [b"", b"text", whole[:100], whole[:-30], *flipped]:
        path.write_bytes(content)
        try:
            loaded = jd.load(path)
        except ValueError as error:
            assert "is damaged" in str(error)
            refused += 1
        else:  # dates and the like, which no checksum covers
            jax.tree.map(np.testing.assert_array_equal, loaded, network)
    assert refused > len(flipped) / 2


def test_every_bit_of_a_large_array_s_header_is_checked(tmp_path):
    path, array = tmp_path / "array.npz", np.random.default_rng(0).normal(size=(40, 50))
    jd.save(path, array)
    whole = path.read_bytes()
    for bit in range(8 * 300):
        path.write_bytes(whole[: bit // 8] + bytes([whole[bit // 8] ^ 1 << bit % 8]) + whole[bit // 8 + 1 :])
        try:
            np.testing.assert_array_equal(jd.load(path), array, strict=True)
        except ValueError as error:
            assert "is damaged" in str(error)


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_saving_over_a_file_keeps_its_permissions(tmp_path, mode):
    path = tmp_path / "result.npz"
    jd.save(path, "old")
    path.chmod(mode)
    jd.save(path, "new")
    assert path.stat().st_mode & 0o777 == mode and jd.load(path) == "new"


def test_keys_that_look_alike_are_kept_apart(tmp_path):
    keys = ["a", "a.npy", "a.npy.npy", "A", "a/b", "a\\b", "a\0b", "", 1, "1", (1,), None]
    jd.save(tmp_path / "keys.npz", {key: np.full(2, i) for i, key in enumerate(keys)})
    assert {key: value[0] for key, value in jd.load(tmp_path / "keys.npz").items()} == {k: keys.index(k) for k in keys}
    with np.load(tmp_path / "keys.npz") as archive:
        assert sorted(archive[name][0] for name in archive if name != "jaxdual") == list(range(len(keys)))


def test_nothing_is_rounded_with_float64_off(tmp_path):
    exact = [np.array([0.1, 1e300]), np.float64(0.1), np.array([2**40]), np.array([0.1j])]
    saved = [*exact, *map(jax.device_put, exact), jd.load(FIXTURE)]
    jd.save(tmp_path / "exact.npz", saved)
    with jax.enable_x64(False):
        loaded = jd.load(tmp_path / "exact.npz")
    for found, expected in zip(jax.tree.leaves(loaded), jax.tree.leaves(saved), strict=True):
        np.testing.assert_array_equal(np.asarray(found), np.asarray(expected), strict=True)
    with pytest.raises(TypeError, match="masked"):
        jd.save(tmp_path / "exact.npz", np.ma.masked_less(XS, 0))


def test_an_estimator_of_version_0_1_0_keeps_its_own_checks():
    with np.load(FIXTURE) as archive:
        assert b"familiar" not in archive["jaxdual"].tobytes()
    with pytest.warns(RuntimeWarning, match="unlike"):
        assert jd.load(FIXTURE)["estimator"]([SERIES, 100 * SERIES]).ok.tolist() == [True, False]


class Rates(NamedTuple):
    sigma: float
    kappa: float


@pytest.mark.slow
@pytest.mark.parametrize("kind", [dict, Rates])
def test_an_estimate_loads_without_its_model(tmp_path, kind):
    get = lambda p, name: p[name] if kind is dict else getattr(p, name)
    drift, noise = lambda t, x, p: -get(p, "kappa") * x, lambda t, x, p: get(p, "sigma")
    sde, xs = jd.SDE(drift, noise, 1, kind(sigma=1.0, kappa=0.1)), np.random.default_rng(0).normal(size=300).cumsum()
    est = jd.estimate(sde, 1.0, xs, fixed="kappa")
    jd.save(tmp_path / "estimate.npz", est)
    jd.save(tmp_path / "again.npz", jd.load(tmp_path / "estimate.npz"))
    loaded = jd.load(tmp_path / "again.npz")
    assert (loaded.summary(), loaded.plan, loaded.aic) == (est.summary(), est.plan, est.aic)
    assert loaded.params == {"sigma": get(est.params, "sigma"), "kappa": 0.1}
    assert loaded.confidence_interval()["sigma"] == get(est.confidence_interval(), "sigma")
    np.testing.assert_array_equal(loaded.residuals, est.residuals)
    assert sde.replace(**loaded.params).params == est.params
    with pytest.raises(ValueError, match="loaded from a file.*sde.replace"):
        _ = loaded.sde


def test_other_files_are_refused(tmp_path):
    path = tmp_path / "other.npz"
    rewrite(FIXTURE, path, lambda header: header.replace('"format": 1', '"format": 4'))
    with pytest.raises(ValueError, match="format 4.*upgrade"):
        jd.load(path)
    rewrite(FIXTURE, path, lambda text: text.replace('"jaxdual.embedding.network", "Fit"', '"pathlib", "Path"'))
    with pytest.raises(ValueError, match="pathlib.Path that this version does not know"):
        jd.load(path)
    rewrite(DATA / "format_2.npz", path, lambda text: text.replace('["network fit"', '["path"'))
    with pytest.raises(ValueError, match="'path' that this version does not know"):
        jd.load(path)
    np.savez(path, x=np.ones(3))
    with pytest.raises(ValueError, match="not a file from `jd.save`"):
        jd.load(path)
    with pytest.raises(FileNotFoundError):
        jd.load(tmp_path / "missing.npz")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "result.npz"
    jd.save(path, "old")
    with pytest.raises(TypeError, match="result.1, a SDE"):
        jd.save(path, [1, jd.models.cir()])
    with pytest.raises(TypeError, match="outside `jit`"):
        jax.make_jaxpr(lambda x: jd.save(path, x))(1.0)
    with pytest.raises(TypeError, match="path first"):
        jd.save({}, path)

    def disk_full(descriptor):
        raise OSError("no space left")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="no space"):
        jd.save(path, "new")
    assert os.listdir(tmp_path) == ["result.npz"] and zipfile.is_zipfile(path) and jd.load(path) == "old"
