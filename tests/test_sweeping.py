"""Run as a script, this file is one process of a sweep: `python test_sweeping.py [port process]`."""

import json
import os
import socket
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdual as jd

EPSILONS = [0.2, 0.5, np.nan, 1.0, 1.3, 1.7, 2.0]


def member(values):
    sde = jd.models.van_der_pol(values["epsilon"])
    u = jd.expectation(sde, lambda x: x[1] ** 2, 0.1, order=17, center=0.0, radius=1.5)
    return u(jnp.array([1.0, -1.0])), u.ok, jax.random.uniform(values["key"])


def study(**options):
    values = {"epsilon": EPSILONS, "key": jax.random.split(jax.random.key(0), len(EPSILONS))}
    return np.array(jd.sweep(member, values, **options), float)


@pytest.fixture(scope="module")
def alone():
    return study(chunk=3)


def launch(devices, *arguments):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, __file__, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def check(processes, expected, devices):
    try:
        for process in processes:
            report = json.loads(process.communicate(timeout=240)[0].splitlines()[-1])
            assert report["devices"] == devices
            np.testing.assert_allclose(report["results"], expected, rtol=1e-12)
    finally:
        for process in processes:
            process.kill()


@pytest.mark.slow
def test_a_failed_member_spoils_no_other(alone):
    np.testing.assert_array_equal(alone[1], np.isfinite(EPSILONS))
    np.testing.assert_allclose(alone[0, 2:4], [np.nan, 1.313100554], rtol=1e-7)
    np.testing.assert_array_equal(alone[2], jax.vmap(jax.random.uniform)(jax.random.split(jax.random.key(0), 7)))


@pytest.mark.slow
def test_four_devices_agree_with_one(alone):
    check([launch(4)], alone, 4)


@pytest.mark.study
def test_two_processes_agree_with_one(alone):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    check([launch(1, port, process) for process in range(2)], alone, 2)


def test_a_changed_constant_is_seen_without_compiling(compilations):
    scaled = lambda factor: jd.sweep(lambda pair: factor * pair[0] + pair[1].sum(), ([1.0, 2.0], np.ones((2, 3))))
    np.testing.assert_array_equal(scaled(2.0), [5, 7])
    with compilations() as names:
        np.testing.assert_array_equal(scaled(3.0), [6, 9])
    assert not names


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sweep_runs_inside_the_caller_s_mesh(kind):
    with jax.set_mesh(jax.make_mesh((1,), ("rows",), (kind,), devices=jax.devices()[:1])):
        row = jax.device_put(np.arange(3.0), jax.sharding.PartitionSpec("rows"))
        np.testing.assert_array_equal(jd.sweep(lambda a: (a * row).sum(), row) + row, [0, 4, 8])


@pytest.mark.parametrize("statistics", [None, {"bytes_in_use": 0}, {"bytes_limit": 2**20}])
def test_a_device_need_not_report_its_memory(statistics, monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: [types.SimpleNamespace(memory_stats=lambda: statistics)])
    np.testing.assert_array_equal(jd.sweep(lambda a: 2 * a, [1.0, 2.0]), [2, 4])


def test_a_sweep_can_be_differentiated():
    assert jax.grad(lambda a: jd.sweep(lambda x: a * x, jnp.arange(5.0), chunk=2).sum())(1.0) == 10


@pytest.mark.parametrize(
    "fn, values, cause",
    [
        (sum, (np.ones(2), np.ones(3)), "first axis"),
        (abs, 1.0, "first axis"),
        (abs, ["a"], "numbers"),
        (lambda x: x * jnp.ones(10**6), np.ones(10**5), "GiB"),
    ],
)
def test_mistakes_are_named(fn, values, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        jd.sweep(fn, values)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    if sys.argv[1:]:
        address = f"127.0.0.1:{sys.argv[1]}"
        jax.distributed.initialize(
            address, 2, int(sys.argv[2]), coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
    print(json.dumps({"devices": jax.device_count(), "results": study().tolist()}))
