import contextlib
import itertools

import jax
import pytest

jax.config.update("jax_enable_x64", True)
_MODULES = itertools.count(1)


@pytest.fixture(scope="module", autouse=True)
def bounded_caches():
    """The whole suite's compiled programs would take more memory maps than Linux allows one process."""
    if next(_MODULES) % 12 == 0:
        jax.clear_caches()


@pytest.fixture
def compilations():
    """`with compilations() as names:` collects the name of each program that XLA compiles."""

    @contextlib.contextmanager
    def count():
        names = []

        def listen(event, duration, **details):
            if event == "/jax/core/compile/backend_compile_duration":
                names.append(details.get("fun_name"))

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield names
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)

    return count
