import contextlib

import jax
import pytest

from jaxdual.tracing import memory

jax.config.update("jax_enable_x64", True)
# An array that broadcasts or changes type by accident is an error here, as it is for users who turn these on.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run the tests that are marked slow too, as CI does")
    parser.addoption("--all", action="store_true", help="run the slow tests and the studies too")


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"JAX {jax.__version__}")


def pytest_collection_modifyitems(config, items):
    left_out = () if config.getoption("--all") else ("study",) if config.getoption("--slow") else ("study", "slow")
    is_left_out = lambda item: any(item.get_closest_marker(name) for name in left_out)
    config.hook.pytest_deselected(items=[item for item in items if is_left_out(item)])
    items[:] = [item for item in items if not is_left_out(item)]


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
