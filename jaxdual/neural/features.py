"""What the network sees of a path.

The Euler log-likelihood is a sum over time of g(t, X) ΔX, h(t, X) ΔX ΔXᵀ and k(t, X) Δt. Expanding g, h and k in a few
basis functions gives averages that are nearly sufficient for any model, and whose number does not grow with the path.
"""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from ..arrays import AnyArray, matmul

_CLEAR_OF_ZERO = 1e-4  # An axis is read as a logarithm if it stays above this share of its median.
_LEAST_VARIANCE = 1e-5  # Whitening magnifies no direction by more than the inverse root of this.
_TAME = 4  # standard deviations
_MOST_COUPLED = 4  # axes. With more, each is paired only with its two neighbours, or there would be too many features.


class Summary(eqx.Module):
    """Time averages of basis functions times powers of the scaled increments. Positive axes are read as logarithms."""

    times: Float[AnyArray, " n"]
    logged: Bool[AnyArray, " dim"]
    center: Float[AnyArray, " dim"]
    spread: Float[AnyArray, " dim"]
    pace: Float[AnyArray, " dim"]  # the size of an increment over a unit of time

    @classmethod
    def fit(cls, times: Float[AnyArray, " n"], paths: Float[np.ndarray, "series n dim"]) -> Summary:
        """The scales of some training paths."""
        logged = paths.min((0, 1)) > _CLEAR_OF_ZERO * np.median(np.abs(paths), (0, 1))
        values = np.where(logged, np.log(np.where(logged, paths, 1)), paths)
        pace = np.sqrt(np.mean(np.diff(values, axis=1) ** 2 / np.diff(times)[:, None], (0, 1)))
        spread, pace = (np.where(scale > 0, scale, 1) for scale in (values.std((0, 1)), pace))
        return cls(times - times[0], logged, values.mean((0, 1)), spread, pace)

    def scaled(
        self, paths: Float[Array, "series n dim"]
    ) -> tuple[Float[Array, "series n dim"], Float[Array, "series n-1 dim"]]:
        """The states and their increments in float32, each of size about 1 over all the training paths."""
        gaps, logged = jnp.diff(self.times).astype(paths.dtype)[None, :, None], self.logged[None, None]
        center, spread, pace = (
            scale.astype(paths.dtype)[None, None] for scale in (self.center, self.spread, self.pace)
        )
        middle, unit = jnp.where(logged, jnp.exp(jnp.where(logged, center, 0)), center), jnp.where(logged, 1, spread)

        def change(start: Array, end: Array) -> Array:
            """Taken at full precision, so that the logarithm can be in float32, where it vectorises."""
            plain = ((end - start) / jnp.where(logged, jnp.abs(start) + 1e-30 * middle, spread)).astype(jnp.float32)
            return jnp.where(logged, jnp.log1p(jnp.clip(plain, 1e-7 - 1, 1e30)), plain)

        states = change(middle, paths) * (unit / spread).astype(jnp.float32)
        steps = change(paths[:, :-1], paths[:, 1:]) * (unit / (pace * jnp.sqrt(gaps))).astype(jnp.float32)
        return states, steps

    def __call__(self, paths: Array) -> Array:
        """Float32 features `(series, features)` of paths `(series, n, dim)`."""
        gaps, dim = jnp.diff(self.times), paths.shape[-1]
        states, steps = self.scaled(paths)
        weights = jnp.sqrt(gaps / gaps.mean()).astype(jnp.float32)[None]
        clock = (2 * (self.times[:-1] - self.times[0]) / gaps.sum() - 1).astype(jnp.float32)[None]
        # The states are squashed smoothly to within ±`_TAME`, so that their powers stay tame too.
        z = [_TAME * (s := states[:, :-1, i] / _TAME) * (1 + s * s) ** -0.5 for i in range(dim)]
        u, columns = [steps[..., i] for i in range(dim)], []
        mean = lambda values: matmul(values, np.full(len(gaps), 1 / len(gaps), np.float32))
        for i in range(dim):
            is_neighbour = lambda j, i=i: (j - i) % dim in (1, dim - 1)
            others = [j for j in range(dim) if j != i and (dim <= _MOST_COUPLED or is_neighbour(j))]
            own = [z[i], z[i] ** 2, z[i] ** 3]
            mixed = [term for j in others for term in (z[j], z[j] ** 2, z[i] * z[j], z[i] * z[j] ** 2)]
            power = mean(u[i] ** 2) + 1e-12
            columns += [jnp.log(power), states[:, 0, i], states[:, -1, i]]
            columns += [mean(g * weights * u[i]) for g in (1.0, *own, clock, *mixed)]  # for the drift
            columns += [mean(g * u[i] ** 2) / power for g in (*own, clock, *mixed)]  # for the noise
            columns += [mean(g * weights**2) for g in (*own, *mixed)]  # for where the path has been
            columns += [mean(u[i] * u[j]) for j in others if j > i]  # for correlated noise
        return jnp.stack(columns, -1)


class Values(eqx.Module):
    """The input of Xie et al.: the path's values after the start."""

    def __call__(self, paths: Array) -> Array:
        return paths[:, 1:].reshape(len(paths), -1).astype(jnp.float32)


class Scaling(eqx.Module):
    """An affine map of the features."""

    center: Float[AnyArray, " features"]
    matrix: Float[AnyArray, "features features"]

    @classmethod
    def whiten(cls, features: Float[np.ndarray, "series features"]) -> Scaling:
        """To uncorrelated features of variance 1. Directions that hardly vary are damped, not blown up."""
        center, spread = features.mean(0, np.float64), features.std(0, np.float64)
        spread = np.where(spread > 1e-6 * (1 + np.abs(center)), spread, 1)
        scaled = (features - center) / spread
        variances, axes = np.linalg.eigh(scaled.T @ scaled / len(scaled))
        return cls(
            center.astype(np.float32),
            (axes / np.sqrt(variances + _LEAST_VARIANCE) / spread[:, None]).astype(np.float32),
        )

    @classmethod
    def to_unit_range(cls, features: Float[np.ndarray, "series features"]) -> Scaling:
        """Each feature to [−1, 1]."""
        low, high = features.min(0), features.max(0)
        return cls((low + high) / 2, np.diag(2 / np.where(high > low, high - low, 2)))

    def __call__(self, features: Float[AnyArray, "series features"]) -> Float[Array, "series features"]:
        return matmul(features - self.center[None], self.matrix)
