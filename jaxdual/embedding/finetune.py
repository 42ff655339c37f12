"""`finetune`: continue an embedded network on observations, held near the answer of the equations."""

import math

import jax.numpy as jnp
from jax import Array
from jaxtyping import PRNGKeyArray
from numpy.typing import ArrayLike
lazy import optax

from ..arguments import as_count, as_key, as_points, as_real, non_negative
from ..arrays import AnyArray, Scalar, matmul, real_dtype, surely
from ..errors import nan_unless
from ..tracing import inlining
from ..training import train
from .embed import MAX_JACOBIAN
from .network import Fit, Network, error_measures
from .prior import Chart, trained

_ADAM_RATE = 0.02  # The minimum is about 1 away, so some fifty steps reach it.
_PATIENCE = 8  # steps of L-BFGS without a gain. Noisy batches run to the end.


def finetune(
    network: Network,
    x0s: ArrayLike,
    ys: ArrayLike,
    *,
    key: Array | None = None,
    hold: float | None = None,
    optimiser: optax.GradientTransformation | None = None,
    epochs: int = 100,
    batch_size: int | None = None,
) -> Fit:
    """Continue training on observed pairs (x₀, f(x_t)), without forgetting what the equations said.

    It minimises Σᵢ |network(x₀ᵢ) − yᵢ|² + hold · D², where D² is, to second order, the mean square change of the
    network on its region plus a multiple of the squared change of its weights. So `hold` is the number of
    observations that the equations are worth. A parametric network also learns its parameters, `network.params`,
    which takes far less data where they are what is wrong. Works under `jit` and `vmap`.

    Args:
        network: from `embed`.
        x0s: starting points, shape `(n, dim)`.
        ys: one noisy outcome for each, shape `(n, *network.shape)`.
        key: shuffles the batches; needed only with `batch_size`.
        hold: by default, the value that makes the observations most likely under the linearised network. If they
            agree with the equations, that leaves the network almost unchanged.
        optimiser: an optax optimiser, by default L-BFGS, or Adam with `batch_size`. It works in coordinates where
            the curvature is at most 1 and the minimum about 1 away, so no learning rate depends on the data.
        epochs: the most passes over the data.
        batch_size: by default every step sees all observations.

    Raises:
        ValueError, TypeError: for mismatched shapes, values that are not finite, or over about 3,500 weights.

    Example:
        >>> u = jd.expectation(jd.models.ornstein_uhlenbeck(), lambda x: x[0] ** 2, 1.0)
        >>> network = jd.embed(u, hidden=4, key=jax.random.key(0)).network
        >>> x0s = np.linspace(-1, 1, 30)
        >>> tuned = jd.finetune(network, x0s, u(x0s) + 0.1).network
        >>> round(float(tuned(0.5) - network(0.5)), 2)
        0.1
    """
    if not isinstance(network, Network):
        raise TypeError(f"`network` must be a `jd.Network`, such as `fit.network`; got {type(network).__name__}.")
    starts, values = as_points(x0s, network.dim, "x0s"), as_real(ys, "ys")
    batch, outputs = starts.shape[:-1], math.prod(network.shape)
    if values.shape != batch + network.shape and not (outputs == 1 and values.shape in (batch, (*batch, 1))):
        raise ValueError(f"`ys` must have shape {batch + network.shape} to match `x0s`, got {values.shape}.")
    if not values.size:
        raise ValueError("`x0s` and `ys` hold no observations.")
    firmness = None if hold is None else non_negative(hold, "hold")
    if firmness is not None and surely(firmness == 0):
        raise ValueError("`hold` must be positive.")
    size = sum(leaf.size for leaf in trained(network))
    if 4 * size**2 > MAX_JACOBIAN:
        raise ValueError(f"The network has {size} weights; `finetune` takes {math.isqrt(MAX_JACOBIAN // 4)} at most.")
    if optimiser is not None and not isinstance(optimiser, optax.GradientTransformation):
        raise TypeError(f"`optimiser` must be an optax optimiser, got {optimiser!r:.80}.")
    if batch_size is not None:
        batch_size, key = as_count(batch_size, "batch_size"), as_key(key)
    data = starts.reshape(-1, network.dim), values.reshape(-1, outputs)
    return _finetune(
        network, data, firmness, key if batch_size else None, optimiser, as_count(epochs, "epochs"), batch_size
    )


@inlining.filter_jit
def _finetune(
    network: Network,
    data: tuple[AnyArray, AnyArray],
    hold: Scalar | None,
    key: PRNGKeyArray | None,
    optimiser: optax.GradientTransformation | None,
    epochs: int,
    batch_size: int | None,
) -> Fit:
    x0s, ys = map(jnp.asarray, data)
    chart = Chart(network.astype(real_dtype()), x0s, ys, hold)

    def loss(z: Array, batch: tuple[Array, Array]) -> Array:
        misfit = (chart.network_at(z)(batch[0]).reshape(batch[1].shape) - batch[1]) / chart.noise[None]
        return (len(ys) * jnp.mean(jnp.sum(misfit**2, 1)) + jnp.sum(matmul(chart.to_penalty, z) ** 2)) / (
            2 * chart.gain
        )

    if optimiser is None and batch_size is not None:
        optimiser = optax.adam(optax.cosine_decay_schedule(_ADAM_RATE, epochs * max(len(ys) // batch_size, 1)))
    optimiser = optax.lbfgs() if optimiser is None else optimiser
    patience = _PATIENCE if batch_size is None else None
    start = jnp.zeros_like(chart.start)
    result = train(
        start, loss, optimiser, data, epochs=epochs, batch_size=batch_size, key=key, validation=data, patience=patience
    )
    ok = result.ok & jnp.isfinite(result.loss)
    tuned = chart.network_at(nan_unless(ok, result.model))
    misfit = tuned(x0s).reshape(ys.shape) - ys
    errors = error_measures(misfit, ys, jnp.full(len(ys), 1 / len(ys), ys.dtype))
    return Fit(tuned, *errors, jnp.mean((misfit / chart.noise[None]) ** 2), result.history.epochs_run, ok)
