"""The modified Bessel function of the first kind, differentiable in its order and its argument."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import Polynomial
lazy from jax.scipy.special import gammaln

from .. import loops
from ..arrays import Scalar

# On either side of √(q² + z²) = 25, these many terms give 1e-10 or better.
_SWITCH, _SERIES_TERMS, _DEBYE_TERMS = 25.0, 40, 8


def log_scaled_bessel(q: Scalar, z: Array) -> Array:
    """log(e⁻ᶻ I_q(z)) for q > −1 and z > 0."""
    near = q**2 + z**2 < _SWITCH**2
    return jnp.where(near, _series(q, jnp.where(near, z, 1)), _debye(q, jnp.where(near, _SWITCH, z)))


def _series(q: Scalar, z: Array) -> Array:
    """I_q(z) = Σₖ (z/2)^(2k + q) / (k! Γ(k + q + 1)), by Horner's rule."""
    k = jnp.arange(_SERIES_TERMS, 0, -1, dtype=z.dtype)
    total = loops.scan(lambda total, k: (1 + total * z**2 / (4 * k * (k + q)), None), jnp.ones_like(z), k)[0]
    return q * jnp.log(z / 2) - gammaln(q + 1) + jnp.log(total) - z


def _debye(q: Scalar, z: Array) -> Array:
    """The expansion that is uniform in q/z, in powers of 1/√(q² + z²). It is even in q, as I_q is for large z."""
    s = jnp.sqrt(q**2 + z**2)
    square, inverse = (q / s) ** 2, 1 / s
    horner = lambda total, row: (total * inverse + jnp.polyval(row, square, unroll=1), None)
    total = loops.scan(horner, jnp.zeros_like(s), _debye_polynomials().astype(s.dtype))[0]
    return q**2 / (s + z) - q * jnp.arcsinh(q / z) - jnp.log(2 * np.pi * s) / 2 + jnp.log(total)


@functools.cache
def _debye_polynomials() -> np.ndarray:
    """uₖ(p)/pᵏ by falling k and falling powers of p², from uₖ₊₁ = ½p²(1 − p²)uₖ′ + ⅛∫(1 − 5p²)uₖ."""
    p, u = Polynomial([0, 1]), [Polynomial([1])]
    while len(u) < _DEBYE_TERMS:
        u.append(p**2 * (1 - p**2) * u[-1].deriv() / 2 + ((1 - 5 * p**2) * u[-1]).integ() / 8)
    return np.flip([np.pad(term.coef[k::2], (0, len(u) - 1 - k)) for k, term in enumerate(u)])
