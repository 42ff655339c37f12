import contextlib

import jax
import pytest

jax.config.update("jax_enable_x64", True)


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
