"""The places where a function changes branch are found, however the branch is written."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdual.tracing.program import trace
from jaxdual.tracing.switches import crossings, has_switches, switches

KNOTS = jnp.array([0.3, 1.1, 1.7])
FUNCTIONS = {
    "call in log price": (lambda x: jnp.maximum(jnp.exp(x) - 2, 0), [np.log(2)]),
    "band": (lambda x: jnp.abs(x - 1) >= 0.5, [0.5, 1, 1.5]),
    "floor": (lambda x: jnp.floor(1.5 * x), [2 / 3, 4 / 3]),
    "index": (lambda x: KNOTS[x.astype(int)], [1]),
    "square wave": (lambda x: x % 0.8 < 0.5, [0.5, 0.8, 1.3, 1.6]),
    "table": (lambda x: jnp.interp(x, KNOTS, KNOTS**2), KNOTS),
    "best of": (lambda x: jnp.array([x, 0.4]).max(), [0.4]),
    "loop": (lambda x: jax.lax.scan(lambda total, k: (total + jnp.abs(x - k), None), 0 * x, KNOTS)[0], KNOTS),
    "cond": (lambda x: jax.lax.cond(x > 1, lambda: jax.nn.relu(x - 1.5), lambda: x), [1, 1.5]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_crossings(name):
    function, expected = FUNCTIONS[name]
    program = trace(lambda x: function(x[0]), np.zeros(1))
    found = jax.jit(lambda: crossings(lambda x: switches(program, x), np.linspace(0.05, 1.9, 100)[:, None], 16))()
    assert has_switches(program) and found.complete
    np.testing.assert_allclose(np.unique(np.round(found.before[found.found], 6)), expected, atol=1e-6)


def test_a_smooth_function_has_none():
    assert not has_switches(trace(lambda x: jnp.sin(x[1]) * jnp.roll(x, 1), np.zeros(2)))
