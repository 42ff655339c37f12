import contextlib

import jax
import pytest

from jaxdual.tracing import memory

jax.config.update("jax_enable_x64", True)


@pytest.fixture
def compilations(monkeypatch):
    """`with compilations() as names:` collects the name of each program that XLA compiles."""
    memory.make_room()
    monkeypatch.setattr(memory, "SECONDS_BETWEEN_LOOKS", float("inf"))  # A dropped program would spoil the count.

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
