import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdual as jd
from jaxdual.tracing import memory

pytestmark = pytest.mark.skipif(not memory.count_maps(), reason="The system doesn't list a process's memory maps.")


@pytest.fixture
def room(compilations, monkeypatch):
    """`room(maps)` makes the library take the limit to lie that many maps above the present count."""

    def limit_to(maps):
        jax.clear_caches()
        gc.collect()
        start = memory.count_maps()
        monkeypatch.setattr(memory, "SECONDS_BETWEEN_LOOKS", 0.0)
        monkeypatch.setattr(memory, "_lasting", start)
        monkeypatch.setattr(memory, "map_limit", lambda: start + maps)
        return start + maps

    return limit_to


@pytest.mark.study
def test_many_models_stay_within_the_limit_and_spare_the_users_programs(room, compilations):
    limit = room(600)
    own, counts = jax.jit(jnp.sin), []
    own(1.0)
    for dim in range(1, 13):
        sde = jd.SDE(lambda t, x, p: -x, lambda t, x, p: 0.0, dim)
        paths = jd.simulate(sde, np.ones(dim), np.array([0.0, 1.0]), key=jax.random.key(0), dt=0.01, paths=2)
        np.testing.assert_allclose(paths[:, -1], 1 / np.e, rtol=0.01)
        counts.append(memory.count_maps())
    assert max(counts) < limit and min(np.diff(counts)) < 0
    with compilations() as names:
        own(1.0)
    assert not names


@pytest.mark.slow
def test_the_users_programs_are_dropped_only_if_they_fill_the_room(room):
    limit = room(200)
    functions = []
    while memory.count_maps() < limit - 50:
        functions.append(jax.jit(functools.partial(lambda n, x: jnp.sin(x) + n, len(functions))))
        functions[-1](1.0)
    jd.models.ornstein_uhlenbeck()
    assert memory.count_maps() < limit - 100
