"""The scores of Xie et al., "The estimation of parameters for stochastic differential equations using neural networks".

The forms of P_γ, P_α and P_β are reconstructed from the paper's prose and figures.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float
from numpy.typing import ArrayLike

from .arguments import as_points, as_real
from .arrays import AnyArray, beside
from .model.sde import SDE
from .sampling.grid import as_times


def r_squared(true: ArrayLike, estimate: ArrayLike) -> Float[AnyArray, "..."]:
    """R² = 1 − Σ(y − ŷ)² / Σ(y − ȳ)² over the first axis.

    >>> float(jd.metrics.r_squared([1, 2, 3], [1, 2, 4]))
    0.5
    """
    y, guess = _pair(true, estimate)
    return 1 - ((y - guess) ** 2).sum(0) / ((y - y.mean(0, keepdims=True)) ** 2).sum(0)


def aape(true: ArrayLike, estimate: ArrayLike) -> Float[AnyArray, "..."]:
    """The average absolute percentage error, 100 mean(|y − ŷ| / |y|), over the first axis."""
    y, guess = _pair(true, estimate)
    return 100 * abs((y - guess) / y).mean(0)


def noise_ratio(sde: SDE, ts: ArrayLike, xs: ArrayLike) -> Array:
    """P_γ = Σ|ΔX − a Δt| / Σ|a Δt| for each path of `xs`, `(..., n, dim)`, where a is the mean Itô drift."""
    points, drift = _along(sde, sde.as_diffusion().ito_drift_at, ts, xs)
    return jnp.abs(jnp.diff(points, axis=-2) - drift).sum((-2, -1)) / jnp.abs(drift).sum((-2, -1))


def drift_shares(sde: SDE, ts: ArrayLike, xs: ArrayLike, names: list[str]) -> dict[str, Array]:
    """P_α, P_β, …: for each path, each named parameter's share of Σ|term Δt|. The term of θ is θ ∂a/∂θ."""

    def size(name: str) -> Array:
        value = jnp.asarray(sde.params[name], float)
        term = lambda t, x: jax.jvp(
            lambda v: sde.replace(**{name: v}).as_diffusion().drift_at(t, x), (value,), (value,)
        )[1]
        return jnp.abs(_along(sde, term, ts, xs)[1]).sum((-2, -1))

    sizes = {name: size(name) for name in names}
    return {name: value / sum(sizes.values()) for name, value in sizes.items()}


def _along(sde: SDE, field: Callable[..., Array], ts: ArrayLike, xs: ArrayLike) -> tuple[Array, Array]:
    times, points = jnp.asarray(as_times(ts, 2)), jnp.asarray(as_points(xs, sde.dim, "xs"))
    if points.shape[-2:-1] != times.shape:
        raise ValueError(f"`xs` must have shape (..., {len(times)}, {sde.dim}) to match `ts`, got {points.shape}.")
    values = jnp.vectorize(field, signature="(),(d)->(d)")(times[:-1], points[..., :-1, :])
    return points, values * beside(values, jnp.diff(times)[:, None])


def _pair(true: ArrayLike, estimate: ArrayLike) -> tuple[AnyArray, AnyArray]:
    y, guess = as_real(true, "true"), as_real(estimate, "estimate")
    if y.shape != guess.shape or not y.ndim or not y.size:
        raise ValueError(
            f"`true` and `estimate` must be non-empty arrays of one shape, got {y.shape} and {guess.shape}."
        )
    return y, guess
