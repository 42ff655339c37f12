"""The sampler's loop for an accelerator, run on whatever device is at hand."""

import jax
import numpy as np
import pytest

import jaxdual as jd
from jaxdual.sampling import stepper

KEY = jax.random.key(0)
LEAKY = jd.SDE(lambda t, x, p: 1 - x + t, lambda t, x, p: 0.8, 1, domain=(None, 1.2), boundary="absorbing")


def sampled():
    """The numbers of steps are no multiples of those in a round."""
    paths = jd.simulate(LEAKY, 0.0, [0, 0.13, 0.5, 1.01], key=KEY, paths=50, dt=0.01)
    mean = jd.monte_carlo(jd.models.cir(), lambda x: x[0] ** 2, 0.7, 1.0, key=KEY, paths=512, dt=0.02)
    return paths, mean.value, mean.error


@pytest.mark.slow
def test_steps_that_are_written_out_together_give_the_same_paths(monkeypatch):
    found = []
    for together in (1, 4):
        monkeypatch.setattr(stepper, "steps_at_once", lambda together=together: together)
        jax.clear_caches()
        found.append(sampled())
    for alone, joined in zip(*found, strict=True):
        np.testing.assert_allclose(joined, alone, rtol=1e-9)
