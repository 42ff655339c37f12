import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.polynomial import hermite_e
from scipy.integrate import quad

import jaxdual as jd
from jaxdual.analysis.reading import read
from jaxdual.model.equation import pose
from jaxdual.tracing.tracers import known_values


def test_ornstein_uhlenbeck_is_equation_23():
    gamma, sigma, order = 1.3, 0.7, 12
    expected = np.zeros((order + 1, order + 1))
    for n in range(order + 1):
        expected[n, n] = -gamma * n
        if n + 2 <= order:
            expected[n, n + 2] = sigma**2 / 2 * (n + 2) * (n + 1)
    generator = jd.generator(jd.models.ornstein_uhlenbeck(gamma, 0.0, sigma), order=order)
    np.testing.assert_allclose(generator.dense(), expected, atol=1e-13)


@pytest.mark.parametrize("truncation", ["axis", "total"])
def test_van_der_pol_is_equation_29_with_squared_noise(truncation):
    epsilon, nu = 0.8, (0.5, 2.0)
    generator = jd.generator(jd.models.van_der_pol(epsilon, nu), order=17, truncation=truncation)
    place = {tuple(index): row for row, index in enumerate(generator.indices)}
    assert len(place) == {"axis": 324, "total": 171}[truncation]
    expected = np.zeros(generator.shape)
    for (a, b), row in place.items():
        sources = {
            (a + 1, b - 1): a + 1,
            (a, b): epsilon * b,
            (a - 2, b): -epsilon * b,
            (a - 1, b + 1): -(b + 1),
            (a + 2, b): nu[0] ** 2 / 2 * (a + 2) * (a + 1),
            (a, b + 2): nu[1] ** 2 / 2 * (b + 2) * (b + 1),
        }
        for source, rate in sources.items():
            if source in place:
                expected[row, place[source]] = rate
    np.testing.assert_allclose(generator.dense(), expected, atol=1e-12)
    v = np.random.default_rng(0).normal(size=(len(place), 3))
    np.testing.assert_allclose(generator @ v, expected @ v, atol=1e-10)
    np.testing.assert_allclose(generator @ v[:, 0], expected @ v[:, 0], atol=1e-10)


def test_hermite_basis_is_the_gaussian_projection():
    center, width, order = 0.3, 0.6, 9
    z, weights = hermite_e.hermegauss(40)
    x, eye = center + width * z, np.eye(order + 1)
    basis = lambda k: np.array(
        [hermite_e.hermeval(z, hermite_e.hermeder(e, k)) * width ** (n - k) for n, e in enumerate(eye)]
    )
    images = (x - x**3) * basis(1) + 0.5 * basis(2)
    expected = (basis(0) * weights) @ images.T / ((basis(0) ** 2) @ weights)[:, None]
    generator = jd.generator(jd.models.double_well(), order=order, center=center, width=width)
    np.testing.assert_allclose(generator.dense(), expected, atol=1e-9)


def test_values_are_built_from_traced_parameters():
    matrix = lambda epsilon: jd.generator(jd.models.van_der_pol(epsilon), order=4).dense()
    np.testing.assert_allclose(jax.jit(jax.jacfwd(matrix))(0.0), matrix(1.0) - matrix(0.0), atol=1e-14)


A = np.array([[-1.0, 0.0, 2.0], [0.5, -2.0, 0.0], [0.0, 1.0, -0.3]])
FUNCTIONS = {
    "matrix": lambda x, p: A @ x + p * x[::-1],
    "updates": lambda x, p: jnp.zeros(3).at[0].set(x[1] ** 2.0).at[jnp.array([2, 2])].add(p * x[:2]),
    "reductions": lambda x, p: jnp.sum(x**2) * x - jnp.prod(x) + jnp.cumsum(x) / p - jnp.mean(jnp.outer(x, x), 0),
    "gathers": lambda x, p: x[np.array([2, 0, 0])] * jnp.roll(x, 1) + jnp.pad(x[1:], (0, 1)),
    "parameter branches": lambda x, p: (
        jnp.where(p > 0, x, -x) * jnp.exp(p) + jax.lax.cond(p > 1, jnp.square, jnp.negative, x)
    ),
    "einsum": lambda x, p: jnp.einsum("ij,j,k->i", jnp.diag(x) + p * A, x, x) + jnp.cross(x, A[0]),
    "stacks": lambda x, p: jnp.stack([c * (c - 1) for c in x]) + jnp.concatenate(jnp.split(x, [1])[::-1]),
    "roots": lambda x, p: jnp.sqrt(1 + x**2) ** 2 + jax.nn.softplus(p) * x,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_terms_are_found_however_they_are_written(name):
    """The generator applied to a polynomial must agree with automatic differentiation."""
    function, rng = FUNCTIONS[name], np.random.default_rng(1)
    noise = lambda t, x, p: jnp.array([[x[0], p], [0.0, 1 + x[2]], [2.0, 0.0]])
    sde = jd.SDE(lambda t, x, p: function(x, p), noise, 3, 0.7)
    center, x = rng.normal(size=(2, 3))
    generator = jd.generator(sde, order=5, truncation="total", center=center)
    indices = generator.indices
    c = rng.normal(size=len(indices)) * (indices.sum(1) <= 2)
    powers = lambda y: jnp.stack([y**n for n in range(6)])
    value = lambda c, x: c @ jnp.prod(powers(x - center)[indices, np.arange(3)], 1)

    @jax.jit
    def backward(x):
        b = noise(0.0, x, 0.7)
        return function(x, 0.7) @ jax.grad(value, 1)(c, x) + jnp.sum(b @ b.T * jax.hessian(value, 1)(c, x)) / 2

    np.testing.assert_allclose(value(generator.dense() @ c, x), backward(x), rtol=1e-11)


@pytest.mark.parametrize(
    "root",
    [
        jnp.sqrt,
        lambda x: x**0.5,
        lambda x: jnp.sqrt(jnp.maximum(x, 0)),
        lambda x: jnp.sqrt(jnp.abs(x)),
        lambda x: jnp.sqrt(jnp.clip(x, 1e-12)),
        lambda x: jnp.sqrt(jax.nn.relu(x)),
        lambda x: jnp.where(x > 0, jnp.sqrt(x), 0),
    ],
)
def test_square_root_noise_closes_clamped_or_not(root):
    sde = jd.SDE(lambda t, x, p: 1 - x, lambda t, x, p: 0.5 * root(x), 1)
    u = jd.expectation(sde, lambda x: x[0] ** 2, 1.0)
    assert len(u.indices) == 3
    e = np.exp(-1.0)
    np.testing.assert_allclose(u(0.0), (1 - e) ** 2 * (1 + 0.125), rtol=1e-10)
    with pytest.raises(jd.AccuracyError, match="domain"):
        u(-0.5)


def test_a_term_that_is_not_polynomial_is_named():
    with pytest.raises(ValueError, match="sin"):
        jd.generator(jd.models.pendulum(), order=4)


@pytest.mark.slow
def test_a_closed_over_coefficient_of_zero_keeps_its_term_under_grad():
    def second_moment(b):
        sde = jd.SDE(lambda t, x, p: -x - b * x**3, lambda t, x, p: 1.0, 1)
        return jd.expectation(sde, lambda x: x[0] ** 2, 1.0)(0.5)

    # To first order in b the second moment m obeys m' = 1 − 2m − 2b E[X⁴], with the Gaussian's fourth moment.
    mean, variance = lambda s: 0.5 * np.exp(-s), lambda s: (1 - np.exp(-2 * s)) / 2
    fourth = lambda s: mean(s) ** 4 + 6 * mean(s) ** 2 * variance(s) + 3 * variance(s) ** 2
    expected = quad(lambda s: -2 * np.exp(-2 * (1 - s)) * fourth(s), 0, 1)[0]
    np.testing.assert_allclose(jax.grad(second_moment)(0.0), expected, rtol=1e-3)


@pytest.mark.parametrize("exponent", [2.0, 0.5])
def test_a_closed_over_exponent_is_a_parameter_under_grad(exponent):
    def reason(g):
        sde = jd.SDE(lambda t, x, p: -x, lambda t, x, p: x**g, 1)
        return read(known_values(pose(sde, lambda x: x, 1.0, center=1.0, radius=0.5)[0])).not_polynomial

    found = []
    jax.grad(lambda g: found.append(reason(g)) or g)(exponent)
    assert reason(exponent) is None and "exponent" in found[0]
