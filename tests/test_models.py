"""Each built-in model against its equation, written out again in NumPy, at parameters that all differ."""

import inspect

import jax
import numpy as np
import pytest

import jaxdual as jd

A, B, C, D, E = 1.3, 0.4, 0.7, 0.9, 0.2
X, Y, Z, W = STATE = np.array([0.6, 1.7, -0.8, 0.3])
FREE, POSITIVE = (-np.inf, np.inf), (0, np.inf)

# The arguments, then the drift, the covariance B Bᵀ or its diagonal, and each axis's domain.
EQUATIONS = {
    "ornstein_uhlenbeck": (dict(kappa=A, theta=B, sigma=C), [A * (B - X)], [C**2], [FREE]),
    "geometric_brownian_motion": (dict(mu=A, sigma=B), [A * X], [(B * X) ** 2], [POSITIVE]),
    "cir": (dict(kappa=A, theta=B, sigma=C), [A * (B - X)], [C**2 * X], [POSITIVE]),
    "ckls": (dict(kappa=A, theta=B, sigma=C, gamma=D), [A * (B - X)], [C**2 * X ** (2 * D)], [POSITIVE]),
    "jacobi": (dict(kappa=A, theta=B, sigma=C), [A * (B - X)], [C**2 * X * (1 - X)], [(0, 1)]),
    "double_well": (dict(a=A, b=B, sigma=C), [A * X - B * X**3], [C**2], [FREE]),
    "van_der_pol": (dict(epsilon=A, nu=(B, C)), [Y, A * Y * (1 - X**2) - X], [B**2, C**2], [FREE] * 2),
    "duffing": (dict(delta=A, alpha=B, beta=C, sigma=D), [Y, -A * Y - B * X - C * X**3], [0, D**2], [FREE] * 2),
    "pendulum": (dict(omega=A, delta=B, sigma=C), [Y, -B * Y - A**2 * np.sin(X)], [0, C**2], [FREE] * 2),
    "lotka_volterra": (
        dict(alpha=A, beta=B, gamma=C, delta=D, sigma=E),
        [A * X - B * X * Y, D * X * Y - C * Y],
        [(E * X) ** 2, (E * Y) ** 2],
        [POSITIVE] * 2,
    ),
    "heston": (
        dict(mu=A, kappa=B, theta=C, sigma=D, rho=E),
        [A - Y / 2, B * (C - Y)],
        [[Y, E * D * Y], [E * D * Y, D**2 * Y]],
        [FREE, POSITIVE],
    ),
    "lorenz63": (
        dict(sigma=A, rho=B, beta=C, nu=D),
        [A * (Y - X), X * (B - Z) - Y, X * Y - C * Z],
        [D**2] * 3,
        [FREE] * 3,
    ),
    "lorenz96": (
        dict(dim=4, forcing=A, sigma=B),
        [(Y - Z) * W - X + A, (Z - W) * X - Y + A, (W - X) * Y - Z + A, (X - Y) * Z - W + A],
        [B**2] * 4,
        [FREE] * 4,
    ),
}


def test_every_model_is_listed():
    own = lambda item: inspect.isfunction(item) and item.__module__ == jd.models.__name__
    assert {name for name, _ in inspect.getmembers(jd.models, own) if name[0] != "_"} == set(EQUATIONS)


@pytest.mark.parametrize("name", EQUATIONS)
def test_a_model_is_its_equation(name):
    arguments, drift, covariance, domain = EQUATIONS[name]
    sde = getattr(jd.models, name)(**arguments)
    found = jax.jit(lambda x: (sde.ito_drift_at(0.0, x), sde.covariance_at(0.0, x)))(STATE[: sde.dim])
    np.testing.assert_allclose(found[0], drift, rtol=1e-13)
    np.testing.assert_allclose(found[1], np.diag(covariance) if np.ndim(covariance) == 1 else covariance, rtol=1e-13)
    assert list(zip(*sde.domain, strict=True)) == domain and sde.name == name
