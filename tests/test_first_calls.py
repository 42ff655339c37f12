"""What a new process loads and compiles."""

import os
import subprocess
import sys

import pytest

CACHED_JOBS = """
import jax, jax.numpy as jnp, numpy as np, jaxdual as jd
jax.config.update("jax_enable_x64", True)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
forced = jd.SDE(lambda t, x, p: jnp.sin(t) - x, lambda t, x, p: 1.0, 1)
for _ in range(2):  # Most programs are compiled only when they are needed again.
    jd.expectation(forced, lambda x: x[0], 1.0)
    jd.expectation(jd.models.van_der_pol(), lambda x: x[1] ** 2, [0.05, 0.1])
    jd.estimate(jd.models.ornstein_uhlenbeck(), 0.5, np.sin(np.arange(200.0) ** 2).cumsum())
print(events.count("compile_requests_use_cache") - events.count("cache_hits"))
"""


def printed(code, **environment):
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_a_plain_expectation_loads_no_library_that_it_does_not_need():
    code = "import sys, jaxdual as jd; jd.expectation(jd.models.cir(), lambda x: x[0], 1.0); print(*sys.modules)"
    assert not {"diffrax", "optax", "matplotlib", "pandas", "tqdm", "scipy"} & set(printed(code).split())


@pytest.mark.slow
def test_with_the_persistent_cache_a_second_process_compiles_nothing(tmp_path):
    cache = dict(JAX_COMPILATION_CACHE_DIR=str(tmp_path), JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
    assert int(printed(CACHED_JOBS, **cache)) > 0
    assert int(printed(CACHED_JOBS, **cache)) == 0
