import os
import signal
import threading

import jax
import jax.numpy as jnp
import pytest

from jaxdual.interrupts import interruptibly


def test_the_wait_ends_while_the_work_is_still_blocked():
    released = threading.Event()

    def work():
        os.kill(os.getpid(), signal.SIGINT)
        released.wait()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            interruptibly(work)
    finally:
        released.set()
        signal.signal(signal.SIGINT, before)


def test_the_work_has_the_callers_precision_and_its_errors_come_back():
    with jax.enable_x64(False):
        assert interruptibly(lambda: jnp.zeros(1).dtype) == jnp.float32
    with pytest.raises(ZeroDivisionError):
        interruptibly(lambda: 1 / 0)
