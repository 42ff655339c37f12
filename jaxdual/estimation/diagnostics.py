"""Tests of the standardised residuals.

Under the model the residuals z have conditional mean 0 and variance 1, whatever their distribution. So z and z² − 1,
times anything known at the transition's start, are martingale differences g, and (Σg)ᵀ(Σggᵀ)⁻¹(Σg) tends to χ².
"""

import numpy as np
from jaxtyping import Float, Int
lazy import jax.scipy.special
lazy import scipy.special

from .. import linalg
from ..arrays import AnyArray, matmul, namespace
from ..tracing.tracers import either

LAGS = 5
LEVEL = 0.01  # the chance, over all tests together, of rejecting a true model
MEANINGS = {
    "autocorrelation": "the residuals are autocorrelated, as with a hidden state or measurement noise",
    "clustering": "large residuals come in clusters, as with stochastic volatility",
    "drift": "the residuals' mean varies with the state, as with a wrong drift",
    "diffusion": "the residuals' size is off or varies with the state, as with a wrong diffusion",
}
NOISE_MEND = (
    "Measurement noise would leave such residuals. To fit it too, add a parameter for it and pass "
    'observation=jd.observe.gaussian(lambda t, x, p: x, scale=lambda t, x, p: p["noise"]).'
)
_LARGEST_SQUARE = 4  # As an instrument z² is cut here, so that one outlier doesn't decide the test for clustering.

Columns = Float[AnyArray, "*batch dim n"]
PValue = Float[AnyArray, " *batch"]


def chi_squared_tail(statistic: Float[AnyArray, " *batch"], degrees: Int[AnyArray, " *batch"] | int) -> PValue:
    """The chance that χ² with so many degrees of freedom exceeds the statistic."""
    upper_gamma = either(scipy.special.gammaincc, jax.scipy.special.gammaincc)
    return upper_gamma(namespace(degrees).asarray(degrees, statistic.dtype) / 2, statistic / 2)


def shows_measurement_noise(residuals: Float[np.ndarray, "n dim"], tests: dict[str, PValue]) -> bool:
    """Noise makes each residual undo part of the one before, since a false move is followed by the way back."""
    is_rejected = tests["autocorrelation"] < LEVEL / len(tests)
    products = namespace(residuals).nansum(residuals[1:] * residuals[:-1], 0)
    return bool(is_rejected and products.min() < 0)


def p_values(residuals: Float[AnyArray, "*batch n dim"], starts: Float[AnyArray, "*batch n dim"]) -> dict[str, PValue]:
    """The p-value of each test, from arrays with NaN in the gaps.

    Each component is tested against its own past and its own state, with Bonferroni's correction over components.
    """
    xp = namespace(residuals)
    gaps_last = xp.argsort(xp.isnan(residuals), axis=-2, stable=True)
    z, x = (xp.swapaxes(xp.take_along_axis(xp.asarray(a), gaps_last, -2), -1, -2) for a in (residuals, starts))
    seen = ~xp.isnan(z)
    count = xp.maximum(seen.sum(-1, keepdims=True), 1).astype(z.dtype)
    masked = lambda a: xp.where(seen, a, 0)
    centred = lambda a: masked(a - masked(a).sum(-1, keepdims=True) / count)
    outer = lambda a: matmul(a, xp.swapaxes(a, -1, -2))

    def past(a: Columns) -> list[Columns]:
        padded = xp.pad(a, [(0, 0)] * (a.ndim - 1) + [(LAGS, 0)])
        return [padded[..., k : k + a.shape[-1]] for k in range(LAGS)]

    def test(error: Columns, instruments: list[Columns]) -> PValue:
        error, h = masked(error)[..., None, :], xp.stack([masked(instrument) for instrument in instruments], -2)
        total = (error * h).sum(-1, keepdims=True)
        # The first variance is right in the limit. The second guards against a short sample of a skewed error.
        variances = outer(error * h), outer(h) * outer(error) / count[..., None]
        statistics = ((matmul(linalg.pseudo_inverse(v).root, total) ** 2).sum((-1, -2)) for v in variances)
        least = chi_squared_tail(xp.minimum(*statistics), len(instruments)).min(-1)
        return xp.where(seen[..., 0, :].any(-1), xp.minimum(1, z.shape[-2] * least), np.nan)[()]

    rank = xp.argsort(xp.argsort(xp.where(seen, x, np.inf), axis=-1, stable=True), axis=-1).astype(z.dtype)
    state = (2 * rank + 1) / count - 1  # ranks in (−1, 1), so that no outlier dominates
    return {
        "autocorrelation": test(z, past(masked(z))),
        "clustering": test(z**2 - 1, past(centred(xp.minimum(z**2, _LARGEST_SQUARE)))),
        "drift": test(z, [state**k for k in range(4)]),
        "diffusion": test(z**2 - 1, [state**k for k in range(3)]),
    }
