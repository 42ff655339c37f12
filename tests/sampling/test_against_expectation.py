import jax
import numpy as np
import pytest

import jaxdual as jd

NAMES = """ornstein_uhlenbeck geometric_brownian_motion cir ckls jacobi double_well van_der_pol duffing pendulum
lotka_volterra heston lorenz63 lorenz96""".split()  # noqa: SIM905


@pytest.mark.study
@pytest.mark.parametrize("name", NAMES)
def test_monte_carlo_agrees_with_the_dual_process(name):
    sde = jd.models.lorenz96(8) if name == "lorenz96" else getattr(jd.models, name)()
    f, x0 = lambda x: x[-1] ** 2, np.full(sde.dim, 0.5)
    mc = jd.monte_carlo(sde, f, 0.05, x0, key=jax.random.key(1), paths=20_000, dt=2e-4)
    assert abs(mc.value - jd.expectation(sde, f, 0.05, center=x0, radius=0.1)(x0)) < 4 * mc.stderr
