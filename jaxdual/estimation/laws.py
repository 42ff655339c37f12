"""What a model predicts for a transition: Euler's approximation and the closed forms."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from .. import loops, models
from ..arrays import AnyArray, Scalar
from ..model.region import Vector
from ..model.sde import SDE
from .bessel import log_scaled_bessel
from .parameters import Free
from .transitions import BLOCK, Transitions

# The observation less its conditional mean, and its conditional covariance.
Innovation = tuple[Float[AnyArray, "dim n"], Float[Array, "dim dim n"]]

_BLOCK_BITS = 21  # A block's derivatives hold about 2²¹ numbers, which is 16 MB.
_SERIES_BELOW = 1e-2  # Six terms of the series for (1 − e⁻ʸ)/y are then exact to rounding.
_STAGES = 4  # of a linearised transition. It only has to find a start, so few will do.
_DOUBLINGS = 16  # The first step is then so short that Euler's error in it is negligible.


class Shared(NamedTuple):
    """What a law computes once for all transitions."""

    varying: PyTree = None  # the arrays that depend on the parameters
    rest: PyTree = None


class Law(eqx.Module):
    """The conditional mean and covariance of each transition, as functions of the parameters."""

    def solve(self, sde: SDE) -> Shared:
        """The work that all transitions share."""
        return Shared()

    @abc.abstractmethod
    def innovation(self, sde: SDE, solved: Shared, data: Transitions) -> Innovation: ...

    def log_jacobian(self, data: Transitions) -> Scalar:
        """What the log-likelihood gains where the innovation is that of a transformed state."""
        return 0.0

    def block(self, dim: int, free: int) -> int:
        """How many transitions to take at once. It is a power of two."""
        return min(BLOCK, 1 << max(3, _BLOCK_BITS - (dim * dim * (free + 1)).bit_length()))


def linearise(
    law: Law, model: Callable[[Free], SDE], vector: Free
) -> Callable[[Transitions], tuple[Innovation, Innovation]]:
    """Solve once. Returns a function from a block to its innovation and that one's derivatives.

    The derivatives have a leading axis over the parameters.
    """
    basis = jnp.eye(vector.size, dtype=vector.dtype)
    solve = lambda direction: jax.jvp(lambda v: tuple(law.solve(model(v))), (vector,), (direction,), has_aux=True)
    varying, slopes, rest = jax.vmap(solve, out_axes=(None, 0, None))(basis)

    def at(data: Transitions) -> tuple[Innovation, Innovation]:
        innovation = lambda v, varying: law.innovation(model(v), Shared(varying, rest), data)
        along = lambda *direction: jax.jvp(innovation, (vector, varying), direction)
        return jax.vmap(along, out_axes=(None, 0))(basis, slopes)

    return at


class Euler(Law):
    """One Euler–Maruyama step: the mean is x + a(t, x)Δ and the covariance B Bᵀ Δ + diag(floor)."""

    floor: Vector | None = None

    def innovation(self, sde: SDE, solved: Shared, data: Transitions) -> Innovation:
        sde = sde.as_diffusion()
        coefficients = lambda t, x: (sde.ito_drift_at(t, x), sde.covariance_at(t, x))
        drift, covariance = jax.vmap(coefficients, -1, -1)(data.time, data.start)
        covariance *= data.gap[None, None]
        if self.floor is not None:
            covariance += jnp.diag(self.floor)[..., None]
        return data.end - data.start - drift * data.gap[None], covariance


class Linearised(Law):
    """The exact moments of the model linearised about its mean path, anew at each of a few stages.

    Over a time h the linear model maps a deviation y from the stage's start to c + (I + E) y, with covariance P.
    Doubling h from a tiny step gives all three, however stiff the model.
    """

    floor: Vector  # on the diagonal of the covariance

    def innovation(self, sde: SDE, solved: Shared, data: Transitions) -> Innovation:
        sde = sde.as_diffusion()
        product = lambda a, b: jnp.sum(a[:, :, None] * b[None], 1)

        def push(change: Array, covariance: Array) -> Array:
            """(I + E) P (I + E)ᵀ."""
            half = covariance + product(change, covariance)
            return half + product(half, change.swapaxes(0, 1))

        def double(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            c, e, p = state
            return 2 * c + product(e, c), 2 * e + product(e, e), p + push(e, p)

        def local(t: Scalar, x: Any) -> tuple[Array, ...]:
            return sde.ito_drift_at(t, x)[:, None], jax.jacfwd(sde.ito_drift_at, 1)(t, x), sde.covariance_at(t, x)

        def stage(state: Innovation, share: AnyArray) -> tuple[Innovation, None]:
            rates = jax.vmap(local, -1, -1)(data.time + share * data.gap, state[0])
            first = tuple(rate * data.gap[None, None] / (_STAGES << _DOUBLINGS) for rate in rates)
            c, e, p = loops.fori_loop(0, _DOUBLINGS, double, first)
            return (
                jnp.clip(state[0] + c[:, 0], *np.array(sde.domain, c.dtype)[..., None]),
                push(e, state[1]) + p,
            ), None

        shares = (np.arange(_STAGES, dtype=data.gap.dtype) + 0.5) / _STAGES
        mean, covariance = loops.scan(
            stage, (data.start, jnp.zeros_like(data.start[:, None] * data.start[None])), shares
        )[0]
        return data.end - mean, covariance + jnp.diag(self.floor)[..., None]


class OrnsteinUhlenbeck(Law):
    """Gaussian, with variance σ²(1 − e^(−2κΔ))/(2κ)."""

    def innovation(self, sde: SDE, solved: Shared, data: Transitions) -> Innovation:
        kappa, theta, sigma = _scalars(sde, "kappa theta sigma")
        return _reversion(kappa, theta, data), (sigma**2 * _decayed(2 * kappa, data.gap))[None, None]


class GeometricBrownianMotion(Law):
    """log X is Gaussian, with drift μ − σ²/2."""

    def innovation(self, sde: SDE, solved: Shared, data: Transitions) -> Innovation:
        mu, sigma = _scalars(sde, "mu sigma")
        return jnp.log(data.end / data.start) - (mu - sigma**2 / 2) * data.gap[None], sigma**2 * data.gap[None, None]

    def log_jacobian(self, data: Transitions) -> Scalar:
        return -data.total(jnp.log(data.end[0]))


class CIR(Law):
    """A scaled non-central χ². Its moments serve for the residuals, and `log_density` for the fit."""

    def innovation(self, sde: SDE, solved: Shared, data: Transitions) -> Innovation:
        kappa, theta, sigma = _scalars(sde, "kappa theta sigma")
        span = _decayed(kappa, data.gap)
        variance = sigma**2 * span * (data.start[0] * jnp.exp(-kappa * data.gap) + kappa * theta * span / 2)
        return _reversion(kappa, theta, data), variance[None, None]

    def log_density(self, sde: SDE, data: Transitions) -> Array:
        """log of c e^(−u−v) (v/u)^(q/2) I_q(2√(uv)), with u = c x e^(−κΔ), v = c x′ and q = 2κθ/σ² − 1."""
        kappa, theta, sigma = _scalars(sde, "kappa theta sigma")
        c, q = 2 / (sigma**2 * _decayed(kappa, data.gap)), 2 * kappa * theta / sigma**2 - 1
        before, after = jnp.sqrt(data.start[0]) * jnp.exp(-kappa * data.gap / 2), jnp.sqrt(data.end[0])
        exponent = q * jnp.log(after / before) - c * (after - before) ** 2
        return jnp.log(c) + exponent + log_scaled_bessel(q, 2 * c * before * after)


_CLOSED_FORMS: dict[str | None, Callable[[], Law]] = {
    "ornstein_uhlenbeck": OrnsteinUhlenbeck,
    "geometric_brownian_motion": GeometricBrownianMotion,
    "cir": CIR,
}


def closed_form(sde: SDE) -> Law | None:
    """The exact law of a built-in model. A name alone doesn't count: the equation must be the built-in one."""
    if sde.name in _CLOSED_FORMS and sde.jumps is None:
        builtin = getattr(models, str(sde.name))()
        if isinstance(sde.params, dict) and sde.params.keys() == builtin.params.keys():
            equation = lambda m: (m.drift, m.diffusion, m.calculus, m.domain, m.boundary)
            if eqx.tree_equal(equation(builtin._with(params=sde.params).staged()), equation(sde.staged())):
                return _CLOSED_FORMS[sde.name]()
    return None


def _scalars(sde: SDE, names: str) -> list[Array]:
    return [jnp.reshape(sde.params[name], ()) for name in names.split()]


def _reversion(kappa: Array, theta: Array, data: Transitions) -> AnyArray:
    return data.end - data.start + jnp.expm1(-kappa * data.gap)[None] * (theta - data.start)


def _decayed(rate: Array, gap: AnyArray) -> AnyArray:
    """(1 − e^(−rate·Δ))/rate, with two accurate derivatives through rate = 0."""
    y = rate * gap
    small = jnp.abs(y) < _SERIES_BELOW
    series = 1 - y / 2 * (1 - y / 3 * (1 - y / 4 * (1 - y / 5 * (1 - y / 6))))
    return gap * jnp.where(small, series, -jnp.expm1(-y) / jnp.where(small, 1, y))
