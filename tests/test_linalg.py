import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdual import linalg

definite = lambda a: a @ a.T + jnp.eye(len(a))
PAIRS = {
    "solve": (lambda a: linalg.solve(a, a[0] ** 2), lambda a: jnp.linalg.solve(a, a[0] ** 2)),
    "inv": (linalg.inv, jnp.linalg.inv),
    "triangular": (lambda a: linalg.solve_triangular(a, a.T), lambda a: jax.scipy.linalg.solve_triangular(a, a.T)),
    "cholesky": (
        lambda a: linalg.cho_solve(linalg.cholesky(definite(a)), a[0]),
        lambda a: jnp.linalg.solve(definite(a), a[0]),
    ),
    "eigh": (lambda a: jnp.vstack(linalg.eigh(a + a.T)), lambda a: jnp.vstack(jnp.linalg.eigh(a + a.T))),
    "qr": (lambda a: jnp.vstack(linalg.qr(a[:, :5])), lambda a: jnp.vstack(jnp.linalg.qr(a[:, :5]))),
    "svd": (lambda a: jnp.vstack(linalg.svd(a[:, :5])), lambda a: jnp.vstack(jnp.linalg.svd(a[:, :5], False))),
}


@pytest.mark.parametrize("name", PAIRS)
def test_values_and_derivatives_are_those_of_jax_under_nested_vmaps(name):
    matrices = np.random.default_rng(0).normal(size=(5, 3, 8, 8))

    def with_derivatives(function):
        reverse = jax.grad(lambda a: jnp.sum(jnp.sin(function(a))))
        each = lambda a: [form(a) for form in (function, jax.jacfwd(function), reverse)]
        return jax.jit(jax.vmap(jax.vmap(each)))(matrices)

    for ours, theirs in zip(*map(with_derivatives, PAIRS[name]), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-8 * np.abs(theirs).max())


@pytest.mark.slow
def test_independent_batches_of_large_solves_do_not_wait_on_each_other():
    """With `jnp.linalg.solve` in its place, this program hangs on 2 cores."""
    program = """
import os
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import jax, numpy as np
from jaxdual.linalg import solve
stacks = list(np.random.default_rng(0).normal(size=(4, 4, 200, 200)) + 50 * np.eye(200))
run = jax.jit(jax.vmap(lambda matrices: [solve(matrix, matrix) for matrix in matrices]))
for _ in range(10):
    np.testing.assert_allclose(np.array(run(stacks)) - np.eye(200), 0, atol=1e-4)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300)
