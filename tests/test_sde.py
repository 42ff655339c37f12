import subprocess
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdual as jd
from jaxdual import models

zero = lambda t, x, p: 0 * x


class Rates(NamedTuple):
    up: float
    down: float


@pytest.mark.parametrize("noise", [2.0, [2.0, 2.0], [[2.0, 0.0, 0.0], [0.0, 0.0, -2.0]]])
def test_every_noise_shape_has_one_meaning(noise):
    sde = jd.SDE(zero, lambda t, x, p: noise, 2)
    np.testing.assert_array_equal(sde.covariance_at(0.0, jnp.ones(2)), 4 * np.eye(2))


def test_stratonovich_correction_of_a_noise_matrix():
    sde = jd.SDE(zero, lambda t, x, p: jnp.array([[-x[1]], [x[0]]]), 2, calculus="stratonovich")
    np.testing.assert_allclose(sde.ito_drift_at(0.0, jnp.array([1.0, 3.0])), [-0.5, -1.5])


def test_parameters_and_bounds_follow_any_pytree():
    sde = jd.SDE(zero, zero, 1, Rates(1, 2), bounds={"down": (0, None)})
    assert sde.replace(up=-3).params == Rates(-3.0, 2.0)
    assert sde.bounds == Rates((-np.inf, np.inf), (0.0, np.inf))
    assert jax.vmap(lambda down: sde.replace(down=down).valid())(jnp.array([1.0, -1.0])).tolist() == [True, False]


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: jd.SDE(lambda t, x, p: jnp.ones(3), zero, 2), "`drift` must return shape"),
        (lambda: jd.SDE(zero, lambda t, x, p: jnp.ones((3, 2)), 2), "`diffusion` must return"),
        (lambda: jd.SDE(lambda t, x, p: jnp.array([x[1], x[2]]), zero, 2), "index 2"),
        (lambda: jd.SDE(zero, 1.0, 1), "`diffusion` must be a function"),
        (lambda: jd.SDE(zero, zero, 0), "`dim`"),
        (lambda: jd.SDE(zero, zero, 1, calculus="ito's"), "`calculus`"),
        (lambda: jd.SDE(zero, zero, 1, domain=(1, 0)), "`domain`"),
        (lambda: models.van_der_pol(epsilon=np.nan), "epsilon.*NaN"),
        (lambda: models.cir().replace(sigma=-1), "sigma.*bounds"),
        (lambda: models.cir().replace(rho=1), "no parameter 'rho'"),
    ],
)
def test_mistakes_are_named(make, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        make()


def test_importing_changes_no_setting_and_loads_no_plotting():
    check = (
        "import sys, jax; before = dict(jax.config.values); import jaxdual; "
        "assert before.items() <= jax.config.values.items() and 'matplotlib' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", check], check=True)
