"""A root or a logarithm implies its face, in every verb."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdual as jd

INF, KEY = np.inf, jax.random.key(0)


@pytest.mark.parametrize(
    "noise, faces",
    [
        (lambda x, p: jnp.sqrt(x), [[0, 0], [INF, INF]]),
        (lambda x, p: jnp.sqrt(x[0] * (1 - x[0])), [[0, -INF], [1, INF]]),
        (lambda x, p: jnp.log(x[1] - 2.5), [[-INF, 2.5], [INF, INF]]),
        (lambda x, p: jnp.sqrt(jnp.array([p * x[0] * x[1], 100 - x.sum()])), [[0, 0], [INF, INF]]),
        (lambda x, p: (x[0] * (p - x[0])) ** 0.7, [[0, -INF], [INF, INF]]),  # The other edge moves with p.
        (lambda x, p: jnp.sqrt(jnp.maximum(x, 0)), [[-INF, -INF], [INF, INF]]),
        (lambda x, p: jnp.where(x > 0, jnp.sqrt(x), 1.0), [[-INF, -INF], [INF, INF]]),
        (lambda x, p: jnp.sqrt(1 + x**2.0), [[-INF, -INF], [INF, INF]]),
    ],
)
def test_the_faces_that_are_implied(noise, faces):
    sde = jd.SDE(lambda t, x, p: -x, lambda t, x, p: noise(x, p), 2, 3.0)
    np.testing.assert_array_equal(sde.with_implied_faces().domain, faces)


def test_an_unclamped_root_gives_the_paths_of_the_model_with_its_domain():
    bare = jd.SDE(lambda t, x, p: 0.1 * (1 - x), lambda t, x, p: p * jnp.sqrt(x), 1, 2.0)
    run = lambda sde: jd.simulate(sde, 0.1, [0.0, 1.0], key=KEY, dt=0.01, paths=200)
    paths = run(bare)
    assert (paths == 0).any()
    np.testing.assert_allclose(paths, run(jd.models.cir(kappa=0.1, theta=1.0, sigma=2.0)), atol=1e-9)
    with pytest.raises(ValueError, match="domain"):
        jd.estimate(bare, 1.0, np.append(np.linspace(1, 2, 20), -1.0))


def test_a_forward_derivative_in_a_plain_number():
    mean = lambda kappa: jd.expectation(
        jd.SDE(lambda t, x, p: -p * x, lambda t, x, p: 0.1 * jnp.sqrt(x), 1, kappa),
        jnp.sum,
        1.0,
        center=1.0,
        radius=0.5,
    )(1.0)
    np.testing.assert_allclose(jax.jvp(mean, (2.0,), (1.0,)), [np.exp(-2), -np.exp(-2)])
