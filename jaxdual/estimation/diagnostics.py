"""Tests of the standardised residuals.

Under the model the residuals z have conditional mean 0 and variance 1, whatever their distribution. So z and z² − 1,
times anything known at the transition's start, are martingale differences g, and (Σg)ᵀ(Σggᵀ)⁻¹(Σg) tends to χ².
"""

import functools
from typing import Any

import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special

from .. import linalg
from ..errors import is_traced

LAGS = 5
LEVEL = 0.01  # the chance, over all tests together, of rejecting a true model
MEANINGS = {
    "autocorrelation": "the residuals are autocorrelated, as with measurement noise or a hidden state",
    "clustering": "large residuals come in clusters, as with stochastic volatility",
    "drift": "the residuals' mean varies with the state, as with a wrong drift",
    "diffusion": "the residuals' size is off or varies with the state, as with a wrong diffusion",
}


_pinvh = functools.partial(np.linalg.pinv, hermitian=True)


def p_values(residuals: Any, starts: Any) -> dict[str, Any]:
    """The p-value of each test, from arrays of shape `(..., n, dim)` with NaN in the gaps.

    Each component is tested against its own past and its own state, with Bonferroni's correction over components.
    """
    xp, special = (jnp, jax.scipy.special) if is_traced(residuals) else (np, scipy.special)
    # By default an NVIDIA card would round the factors of a float32 product to 10 bits.
    product = functools.partial(jnp.matmul, precision="highest") if xp is jnp else np.matmul
    inverted = jnp.vectorize(linalg.pinvh, signature="(n,n)->(n,n)") if xp is jnp else _pinvh
    order = xp.argsort(xp.isnan(residuals), axis=-2, stable=True)  # closes the gaps
    z, x = (xp.swapaxes(xp.take_along_axis(xp.asarray(a), order, -2), -1, -2) for a in (residuals, starts))
    seen = ~xp.isnan(z)
    count = seen.sum(-1, keepdims=True)
    masked = lambda a: xp.where(seen, a, 0)
    centred = lambda a: masked(a - masked(a).sum(-1, keepdims=True) / xp.maximum(count, 1))

    def past(a: Any) -> list[Any]:
        padded = xp.pad(a, [(0, 0)] * (a.ndim - 1) + [(LAGS, 0)])
        return [padded[..., k : k + a.shape[-1]] for k in range(LAGS)]

    def test(error: Any, instruments: list[Any]) -> Any:
        error, h = masked(error)[..., None, :], xp.stack([masked(instrument) for instrument in instruments], -2)
        outer = lambda a: product(a, xp.swapaxes(a, -1, -2))
        total = (error * h).sum(-1, keepdims=True)
        variances = outer(error * h), outer(h) * outer(error) / xp.maximum(count[..., None], 1)
        # The first variance is right in the limit. The second guards against a short sample of a skewed error.
        statistic = xp.minimum(*((total * product(inverted(v), total)).sum((-1, -2)) for v in variances))
        p = xp.minimum(1, z.shape[-2] * special.gammaincc(len(instruments) / 2, xp.abs(statistic) / 2).min(-1))
        return xp.where(count[..., 0, 0] > 0, p, np.nan)[()]

    rank = xp.argsort(xp.argsort(xp.where(seen, x, np.inf), axis=-1, stable=True), axis=-1)
    state = (2 * rank + 1) / xp.maximum(count, 1) - 1  # ranks in (−1, 1), so that no outlier dominates
    return {
        "autocorrelation": test(z, past(masked(z))),
        "clustering": test(z**2 - 1, past(centred(xp.minimum(z**2, 4)))),
        "drift": test(z, [state**k for k in range(4)]),
        "diffusion": test(z**2 - 1, [state**k for k in range(3)]),
    }
