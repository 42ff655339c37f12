"""A trained estimator and its answers."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from .. import loops
from ..arguments import as_points, as_real
from ..arrays import AnyArray, Scalar, beside, fetched, is_single, real_dtype, surely
from ..errors import nan_unless
from ..precision import for_caller, in_float64
from ..tracing.tracers import is_eager
from ..training import History
from .data import Prior
from .familiarity import Familiar, statistics
from .features import Scaling, Summary, Values
from .network import CutNormal, ShortcutNetwork, logistic_output

_CHUNK = 2**17  # numbers, which stay in cache
_PIECE = 2**19  # numbers, which are worth a thread of their own


class Posterior(eqx.Module):
    """For each series: `params`, the `lower` and `upper` ends of their intervals, and `ok`.

    The first three are dicts by name. `ok` is false for a series that the prior would not have produced, whose answer
    means little.
    """

    params: dict[str, Array]
    lower: dict[str, Array]
    upper: dict[str, Array]
    ok: Array

    def __repr__(self) -> str:
        if not is_single(self.ok):
            return f"Posterior({', '.join(self.params)}; series of shape {np.shape(self.ok)})"
        show = lambda value: np.array2string(np.asarray(value), precision=4)
        lines = [f"{k} = {show(v)} in [{show(self.lower[k])}, {show(self.upper[k])}]" for k, v in self.params.items()]
        return f"Posterior({'; '.join(lines)}{'' if self.ok else '; unlike the training paths'})"


class Estimator(eqx.Module):
    """A map from paths to parameters, made by `train_estimator`. `history` holds the losses by epoch."""

    prior: Prior
    ts: Float[AnyArray, " times"]
    summary: Summary | Values
    scaling: Scaling
    network: ShortcutNetwork
    unit: AnyArray  # The error of a linear fit, or for the paper's network its own.
    ranks: Float[
        AnyArray, "levels parameters"
    ]  # Quantiles of the predicted cdf at the true parameters, on held-out paths: the calibration.
    reach: AnyArray  # The longest scaled feature vector that counts as familiar.
    box: AnyArray  # The lowest and highest states that count as familiar.
    history: History
    familiar: Familiar | None  # None if the estimator comes from a file that has no such ranges.

    @in_float64
    def __call__(self, xs: ArrayLike, level: float = 0.9) -> Posterior:
        """Estimates and central intervals of probability `level` for paths `(..., len(ts), dim)` observed at `ts`.

        Raises:
            ValueError: for paths of the wrong shape, or with NaN. Traced NaN gives NaN, with `ok` false.

        Warns:
            RuntimeWarning: if a series is unlike the training paths.
        """
        paths, shape = as_points(xs, self.box.shape[1], "xs"), (len(self.ts), self.box.shape[1])
        if paths.shape[-2:] != shape or not paths.size:
            raise ValueError(
                f"`xs` must have shape (..., {shape[0]}, {shape[1]}), the length trained on; got {paths.shape}."
            )
        share = as_real(level, "level").astype(np.float32)
        if share.ndim or surely((share <= 0) | (share >= 1)):
            raise ValueError(f"`level` must lie between 0 and 1, got {level}.")
        if paths.ndim == 3 and paths.size > _PIECE and is_eager():
            answer = _in_pieces(self, paths, share)
        else:
            answer = _answer(self, paths, share)
        if odd := surely(~fetched(answer.ok)).sum():
            message = f"{odd} of {answer.ok.size} series are unlike the training paths, and have `ok` false."
            warnings.warn(f"{message} Check the units, the start and the prior.", RuntimeWarning, stacklevel=3)
        return for_caller(answer)

    def predict(self, inputs: Array) -> tuple[Array, CutNormal]:
        """From scaled features, the estimate and the uncalibrated distribution, with the prior range as [−1, 1]."""
        if isinstance(self.summary, Values):
            value = jnp.clip(logistic_output(self.network(inputs)), -1, 1)
            return value, CutNormal(value, 0 * value + self.unit[None])
        law = CutNormal.from_outputs(self.network(inputs), self.unit)
        return law.mean(), law

    def recognises(self, paths: Float[Array, "series n dim"], inputs: Array) -> Bool[Array, " series"]:
        """Whether each path, with its scaled features, is like those of training."""
        lowest, highest = self.box.astype(paths.dtype)[:, None, None]
        ok = jnp.linalg.norm(inputs, axis=-1) <= self.reach.astype(inputs.dtype)
        ok &= ((paths >= lowest) & (paths <= highest)).all((1, 2))
        if self.familiar is None:
            return ok
        summary = self.summary if isinstance(self.summary, Summary) else self.familiar.summary
        assert summary is not None
        return ok & self.familiar(statistics(summary, paths), self.network(inputs))

    def __repr__(self) -> str:
        ranges = ", ".join(f"{name} in [{low}, {high}]" for name, (low, high) in self.prior.items())
        return f"Estimator({ranges}; paths of {len(self.ts)} times; kept epoch {self.history.best_epoch})"


def from_unit(prior: Prior, values: Float[AnyArray, "... count"]) -> dict[str, Array]:
    """Named parameters from `(..., count)` values in [−1, 1]."""
    named, first = {}, 0
    for name, (low, high) in sorted(prior.items()):
        part = values[..., first : first + low.size].reshape((*values.shape[:-1], *low.shape)).astype(low.dtype)
        first, low, high = first + low.size, beside(part, low), beside(part, high)
        named[name] = (low + (high - low) * (part + 1) / 2).clip(low, high)
    return named


def _in_pieces(estimator: Estimator, paths: Float[AnyArray, "series n dim"], level: Scalar) -> Posterior:
    """The kernels are too small for XLA to share among cores, so pieces of a large input go to threads."""
    size, double = max(1, _PIECE // paths[0].size), real_dtype() == np.float64

    def piece(first: int) -> Posterior:
        with jax.enable_x64(double):  # A thread doesn't inherit this.
            return jax.device_get(_answer(estimator, paths[first : first + size], level))

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        pieces = [piece(0), *pool.map(piece, range(size, len(paths), size))]
    return jax.tree.map(lambda *parts: jax.device_put(np.concatenate(parts)), *pieces)


@eqx.filter_jit
def _answer(estimator: Estimator, paths: Float[AnyArray, "... n dim"], level: Scalar) -> Posterior:
    batch, paths = paths.shape[:-2], paths.reshape(-1, *paths.shape[-2:])
    knots = jnp.linspace(0, 1, len(estimator.ranks), dtype=jnp.float32)
    shares = jax.vmap(jnp.interp, (None, None, 1), 1)(jnp.stack([1 - level, 1 + level]) / 2, knots, estimator.ranks)
    size = min(len(paths), max(1, _CHUNK // paths[0].size))

    def fill(chunk: Array, answers: Array) -> Array:
        first = jnp.minimum(chunk * size, len(paths) - size)
        rows = jax.lax.dynamic_slice_in_dim(paths, first, size)
        inputs = estimator.scaling(estimator.summary(rows))
        value, law = estimator.predict(inputs)
        ok = estimator.recognises(rows, inputs)
        flags = jnp.broadcast_to(ok[:, None], value.shape).astype(value.dtype)
        parts = jnp.stack([value, *jax.vmap(law.quantile)(shares[:, None]), flags], 1)
        parts = nan_unless(jnp.isfinite(inputs).all(-1)[:, None, None], parts).astype(jnp.float32)
        return jax.lax.dynamic_update_slice_in_dim(answers, parts, first, 0)

    answers = jnp.zeros((len(paths), 4, len(estimator.unit)), jnp.float32)
    answers = loops.fori_loop(0, -(-len(paths) // size), fill, answers).reshape(*batch, 4, -1)
    value, lower, upper = (from_unit(estimator.prior, answers[..., i, :]) for i in range(3))
    return Posterior(value, lower, upper, answers[..., 3, 0] == 1)
