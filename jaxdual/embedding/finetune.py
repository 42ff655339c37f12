"""`finetune`: continue an embedded network on observations, held near the answer of the equations."""

import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from ..arguments import as_count, as_key, as_points, as_real, non_negative, real_dtype
from ..errors import is_traced, nan_unless
from .embed import MAX_JACOBIAN
from .network import Fit, Network, dot, error_measures
from .prior import Chart, trained


def finetune(
    network: Network,
    x0s: Any,
    ys: Any,
    *,
    key: Array | None = None,
    hold: float | None = None,
    optimiser: Any = None,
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
    import optax  # here, so that `embed` does not pay for the import

    if not isinstance(network, Network):
        raise TypeError(f"`network` must be a `jd.Network`, such as `fit.network`; got {type(network).__name__}.")
    x0s, ys = as_points(x0s, network.dim, "x0s"), as_real(ys, "ys")
    batch, outputs = x0s.shape[:-1], math.prod(network.shape)
    if ys.shape != batch + network.shape and not (outputs == 1 and ys.shape in (batch, (*batch, 1))):
        raise ValueError(f"`ys` must have shape {batch + network.shape} to match `x0s`, got {ys.shape}.")
    if not ys.size:
        raise ValueError("`x0s` and `ys` hold no observations.")
    if hold is not None and not is_traced(hold := non_negative(hold, "hold")) and hold == 0:
        raise ValueError("`hold` must be positive.")
    size = sum(leaf.size for leaf in trained(network))
    if 4 * size**2 > MAX_JACOBIAN:
        raise ValueError(f"The network has {size} weights; `finetune` takes {math.isqrt(MAX_JACOBIAN // 4)} at most.")
    if optimiser is not None and not isinstance(optimiser, optax.GradientTransformation):
        raise TypeError(f"`optimiser` must be an optax optimiser, got {optimiser!r:.80}.")
    if batch_size is not None:
        batch_size, key = as_count(batch_size, "batch_size"), as_key(key)
    data = x0s.reshape(-1, network.dim), ys.reshape(-1, outputs)
    return _finetune(
        network, data, hold, key if batch_size else None, optimiser, as_count(epochs, "epochs"), batch_size
    )


@eqx.filter_jit
def _finetune(
    network: Network, data: tuple[Array, Array], hold: Any, key: Any, optimiser: Any, epochs: int, batch_size: Any
) -> Fit:
    import optax

    from ..training import train

    x0s, ys = data
    chart = Chart(network.astype(real_dtype()), x0s, ys, hold)

    def loss(z: Array, batch: tuple[Array, Array]) -> Array:
        misfit = (chart.network_at(z)(batch[0]).reshape(batch[1].shape) - batch[1]) / chart.noise
        return (len(ys) * jnp.mean(jnp.sum(misfit**2, 1)) + jnp.sum(dot(chart.to_penalty, z) ** 2)) / (2 * chart.gain)

    if optimiser is None and batch_size is None:
        optimiser = optax.lbfgs()
    elif optimiser is None:
        optimiser = optax.adam(optax.cosine_decay_schedule(0.02, epochs * max(len(ys) // batch_size, 1)))
    patience = 8 if batch_size is None else None
    options: dict[str, Any] = dict(epochs=epochs, batch_size=batch_size, key=key, validation=data, patience=patience)
    result = train(jnp.zeros_like(chart.start), loss, optimiser, data, **options)
    ok = result.ok & jnp.isfinite(result.loss)
    tuned = chart.network_at(nan_unless(ok, result.model))
    misfit = tuned(x0s).reshape(ys.shape) - ys
    errors = error_measures(misfit, ys, jnp.full(len(ys), 1 / len(ys), ys.dtype))
    return Fit(tuned, *errors, jnp.mean((misfit / chart.noise) ** 2), result.history.epochs_run, ok)
