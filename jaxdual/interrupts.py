"""Ctrl-C during a long solve.

Python sees a signal only between calls, and XLA neither compiles nor runs a diffrax solve in the background. So the
work goes to another thread, and the caller's thread only waits.
"""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future

import jax


def interruptibly[Result](work: Callable[[], Result]) -> Result:
    """`work()`, which must hold no traced values. If the wait is interrupted, it runs on and its result is dropped."""
    future: Future[Result] = Future()
    # JAX keeps these two settings for each thread.
    has_float64, device = jax.enable_x64.value, jax.default_device.value

    def run() -> None:
        try:
            with jax.enable_x64(has_float64), jax.default_device(device):
                future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, context=contextvars.copy_context(), daemon=True).start()
    return future.result()
