"""Members of a `vmap` across verbs agree with their own single calls."""

import jax
import numpy as np

import jaxdual as jd

KEY, KAPPAS = jax.random.key(0), np.array([0.5, 1.5])


def test_sampling_and_expectation_in_one_function():
    def member(kappa):
        sde, f = jd.models.cir(kappa), lambda x: x[0] ** 2
        paths = jd.simulate(sde, 0.5, [0.0, 0.3, 1.0], key=KEY, paths=4, dt=0.05)
        return (
            paths,
            jd.monte_carlo(sde, f, 1.0, 0.5, key=KEY, paths=500, dt=0.05).value,
            jd.expectation(sde, f, 1.0)(0.5),
        )

    batch = jd.sweep(member, KAPPAS)
    for row, kappa in enumerate(KAPPAS):
        for together, alone in zip(batch, member(kappa), strict=True):
            np.testing.assert_allclose(together[row], alone, rtol=1e-9)
