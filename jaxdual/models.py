"""Built-in models. Each returns an `SDE` whose `params` is a dict of the function's arguments."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from .arguments import as_count, as_real
from .arrays import Scalar
from .model.dynamics import State
from .model.parameters import Interval
from .model.sde import SDE, Field, Side

Parameter = Scalar | Sequence[float]
Params = dict[str, Array]

_POSITIVE = (0.0, math.inf)


def ornstein_uhlenbeck(kappa: Parameter = 1.0, theta: Parameter = 0.0, sigma: Parameter = 1.0) -> SDE:
    """dX = κ(θ − X) dt + σ dW. With θ = 0 it is equation (20) of Sugishita and Ohkubo, whose γ is κ."""
    params = dict(kappa=kappa, theta=theta, sigma=sigma)
    return _model("ornstein_uhlenbeck", _reverting, _additive, 1, params, "sigma")


def geometric_brownian_motion(mu: Parameter = 0.05, sigma: Parameter = 0.2) -> SDE:
    """dX = μX dt + σX dW, on X ≥ 0."""
    drift = lambda t, x, p: p["mu"] * x
    params = dict(mu=mu, sigma=sigma)
    return _model("geometric_brownian_motion", drift, _proportional, 1, params, "sigma", domain=_POSITIVE)


def cir(kappa: Parameter = 1.0, theta: Parameter = 1.0, sigma: Parameter = 0.5) -> SDE:
    """Cox–Ingersoll–Ross: dX = κ(θ − X) dt + σ√X dW, on X ≥ 0."""
    diffusion = lambda t, x, p: p["sigma"] * _root(x)
    params = dict(kappa=kappa, theta=theta, sigma=sigma)
    return _model("cir", _reverting, diffusion, 1, params, "kappa theta sigma", domain=_POSITIVE)


def ckls(kappa: Parameter = 1.0, theta: Parameter = 1.0, sigma: Parameter = 0.5, gamma: Parameter = 0.75) -> SDE:
    """Chan–Karolyi–Longstaff–Sanders: dX = κ(θ − X) dt + σX^γ dW, on X ≥ 0."""
    diffusion = lambda t, x, p: p["sigma"] * jnp.maximum(x, 0) ** p["gamma"]
    params = dict(kappa=kappa, theta=theta, sigma=sigma, gamma=gamma)
    return _model("ckls", _reverting, diffusion, 1, params, "kappa theta sigma gamma", domain=_POSITIVE)


def jacobi(kappa: Parameter = 1.0, theta: Parameter = 0.5, sigma: Parameter = 0.5) -> SDE:
    """dX = κ(θ − X) dt + σ√(X(1 − X)) dW, on 0 ≤ X ≤ 1."""
    diffusion = lambda t, x, p: p["sigma"] * _root(x * (1 - x))
    params = dict(kappa=kappa, theta=theta, sigma=sigma)
    return _model("jacobi", _reverting, diffusion, 1, params, "kappa sigma", domain=(0, 1), theta=(0, 1))


def double_well(a: Parameter = 1.0, b: Parameter = 1.0, sigma: Parameter = 1.0) -> SDE:
    """dX = (aX − bX³) dt + σ dW."""
    drift = lambda t, x, p: p["a"] * x - p["b"] * x**3
    return _model("double_well", drift, _additive, 1, dict(a=a, b=b, sigma=sigma), "b sigma")


def van_der_pol(epsilon: Parameter = 1.0, nu: Parameter = 1.0) -> SDE:
    """dX₁ = X₂ dt + ν₁ dW₁, dX₂ = (εX₂(1 − X₁²) − X₁) dt + ν₂ dW₂: equation (26) of Sugishita and Ohkubo.

    `nu` is one number for both axes, or a pair.
    """
    drift = lambda t, x, p: jnp.array([x[1], p["epsilon"] * x[1] * (1 - x[0] ** 2) - x[0]])
    return _model("van_der_pol", drift, lambda t, x, p: p["nu"], 2, dict(epsilon=epsilon, nu=nu), "nu")


def duffing(delta: Parameter = 0.5, alpha: Parameter = -1.0, beta: Parameter = 1.0, sigma: Parameter = 0.5) -> SDE:
    """dX₁ = X₂ dt, dX₂ = −(δX₂ + αX₁ + βX₁³) dt + σ dW."""
    drift = lambda t, x, p: jnp.array([x[1], -p["delta"] * x[1] - p["alpha"] * x[0] - p["beta"] * x[0] ** 3])
    params = dict(delta=delta, alpha=alpha, beta=beta, sigma=sigma)
    return _model("duffing", drift, _random_force, 2, params, "beta sigma")


def pendulum(omega: Parameter = 1.0, delta: Parameter = 0.5, sigma: Parameter = 0.5) -> SDE:
    """dX₁ = X₂ dt, dX₂ = −(δX₂ + ω² sin X₁) dt + σ dW. The angle X₁ is not wrapped."""
    drift = lambda t, x, p: jnp.array([x[1], -p["delta"] * x[1] - p["omega"] ** 2 * jnp.sin(x[0])])
    return _model("pendulum", drift, _random_force, 2, dict(omega=omega, delta=delta, sigma=sigma), "omega sigma")


def lotka_volterra(
    alpha: Parameter = 1.0,
    beta: Parameter = 1.0,
    gamma: Parameter = 1.0,
    delta: Parameter = 1.0,
    sigma: Parameter = 0.1,
) -> SDE:
    """dX₁ = X₁(α − βX₂) dt + σ₁X₁ dW₁, dX₂ = X₂(δX₁ − γ) dt + σ₂X₂ dW₂, on X ≥ 0. `sigma` may be a pair."""
    drift = lambda t, x, p: x * jnp.array([p["alpha"] - p["beta"] * x[1], p["delta"] * x[0] - p["gamma"]])
    params = dict(alpha=alpha, beta=beta, gamma=gamma, delta=delta, sigma=sigma)
    return _model("lotka_volterra", drift, _proportional, 2, params, " ".join(params), domain=_POSITIVE)


def heston(
    mu: Parameter = 0.05, kappa: Parameter = 2.0, theta: Parameter = 0.04, sigma: Parameter = 0.3, rho: Parameter = -0.7
) -> SDE:
    """Log price X₁ and variance X₂ ≥ 0.

    dX₁ = (μ − X₂/2) dt + √X₂ dW₁, dX₂ = κ(θ − X₂) dt + σ√X₂ (ρ dW₁ + √(1 − ρ²) dW₂).
    """

    def drift(t: Scalar, x: State, p: Params) -> Array:
        return jnp.array([p["mu"] - x[1] / 2, _reverting(t, x[1], p)])

    def diffusion(t: Scalar, x: State, p: Params) -> Array:
        return _root(x[1]) * jnp.array([[1.0, 0.0], [p["sigma"] * p["rho"], p["sigma"] * jnp.sqrt(1 - p["rho"] ** 2)]])

    params = dict(mu=mu, kappa=kappa, theta=theta, sigma=sigma, rho=rho)
    return _model("heston", drift, diffusion, 2, params, "kappa theta sigma", domain=((None, 0), None), rho=(-1, 1))


def lorenz63(sigma: Parameter = 10.0, rho: Parameter = 28.0, beta: Parameter = 8 / 3, nu: Parameter = 1.0) -> SDE:
    """dX = (σ(X₂ − X₁), X₁(ρ − X₃) − X₂, X₁X₂ − βX₃) dt + ν dW."""

    def drift(t: Scalar, x: State, p: Params) -> Array:
        return jnp.array([p["sigma"] * (x[1] - x[0]), x[0] * (p["rho"] - x[2]) - x[1], x[0] * x[1] - p["beta"] * x[2]])

    return _model("lorenz63", drift, lambda t, x, p: p["nu"], 3, dict(sigma=sigma, rho=rho, beta=beta, nu=nu), "nu")


def lorenz96(dim: int = 40, forcing: Parameter = 8.0, sigma: Parameter = 1.0) -> SDE:
    """dXᵢ = ((Xᵢ₊₁ − Xᵢ₋₂) Xᵢ₋₁ − Xᵢ + F) dt + σ dWᵢ, with cyclic indices."""
    drift = lambda t, x, p: (jnp.roll(x, -1) - jnp.roll(x, 2)) * jnp.roll(x, 1) - x + p["forcing"]
    params = dict(forcing=forcing, sigma=sigma)
    return _model("lorenz96", drift, _additive, as_count(dim, "dim", 4), params, "sigma")


def _model(
    name: str,
    drift: Field,
    diffusion: Field,
    dim: int,
    params: dict[str, Parameter],
    positive: str,
    domain: tuple[Side, Side] | None = None,
    **bounds: Interval,
) -> SDE:
    """`positive` lists the parameters that can't be negative."""
    params = {key: as_real(value, key) if isinstance(value, list | tuple) else value for key, value in params.items()}
    bounds |= dict.fromkeys(positive.split(), _POSITIVE)
    return SDE(drift, diffusion, dim, params, domain=domain, bounds=bounds, name=name)


def _reverting(t: Scalar, x: State, p: Params) -> Array:
    return p["kappa"] * (p["theta"] - x)


def _additive(t: Scalar, x: State, p: Params) -> Array:
    return p["sigma"]


def _proportional(t: Scalar, x: State, p: Params) -> Array:
    return p["sigma"] * x


def _random_force(t: Scalar, x: State, p: Params) -> Array:
    return jnp.array([[0.0], [p["sigma"]]])


def _root(x: Array) -> Array:
    return jnp.sqrt(jnp.maximum(x, 0))
