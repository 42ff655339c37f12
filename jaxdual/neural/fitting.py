"""Training an estimator on simulated paths."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, UInt32
from numpy.typing import ArrayLike
lazy import optax

from ..arguments import as_count, check_choice, require_known
from ..arrays import AnyArray
from ..errors import AccuracyError
from ..model.region import Points, Vector
from ..model.sde import SDE, as_model
from ..perceptron import Activation, as_activation
from ..precision import in_float64, kept_exact
from ..sampling.grid import as_times
from ..sampling.layout import chunk_size
from ..sampling.noise import seed_of
from ..sampling.stepper import as_starts, noise_width
from ..tracing.program import trace
from ..training import train
from .data import Draws, Prior, Source, as_prior, check_finite
from .estimator import Estimator, from_unit
from .familiarity import Familiar, statistics
from .features import Scaling, Summary, Values
from .network import LOGISTIC_HALF_RANGE, CutNormal, ShortcutNetwork, logistic_output


class _Recipe(NamedTuple):
    """The options of training whose defaults depend on the method."""

    hidden: int | Sequence[int]
    transfer: Activation
    learning_rate: float
    batch_size: int
    epochs: int


_DEFAULTS = {"posterior": _Recipe((48, 48), "silu", 4e-3, 256, 16), "paper": _Recipe(68, "logistic", 0.1, 1, 50)}
_LEVELS = np.linspace(0, 1, 201)  # at which the calibration is tabulated
_FAMILIAR_REACH = 1.5  # times the longest feature vector of training
_MOST_PATHS = 10**7
_FRESH_PATHS = 4000  # Coverage is then calibrated to about half a percent.
_CORNER_PATHS = 600  # enough to show the quantiles that `Familiar` starts from


class _Design(NamedTuple):
    """What each path is simulated from."""

    targets: Float[np.ndarray, "paths parameters"]  # with the prior range as [−1, 1]
    starts: Float[AnyArray, "paths dim"]
    streams: Int[np.ndarray, " paths"]  # the number of each one's Wiener path

    def arguments(
        self, prior: Prior, rows: Int[np.ndarray, " chunk"]
    ) -> tuple[Draws, Points, Int[np.ndarray, " chunk"]]:
        """These paths' parameters, starts and streams, as a `Source` takes them."""
        return from_unit(prior, self.targets[rows]), self.starts[rows], self.streams[rows]


class _Sample(NamedTuple):
    """What is kept of the simulated paths."""

    summary: Summary
    features: Float[np.ndarray, "paths features"]
    statistics: Float[np.ndarray, "paths statistics"]
    box: Float[np.ndarray, "2 dim"]  # the familiar states


@in_float64
def train_estimator(
    sde: SDE,
    prior: Mapping[str, Sequence[ArrayLike]],
    x0: ArrayLike,
    ts: ArrayLike,
    *,
    key: Array,
    method: str = "posterior",
    paths: int = 40_000,
    grid: int | None = None,
    wiener_paths: int = 100,
    dt: float | None = None,
    solution: Callable[..., ArrayLike] | None = None,
    hidden: int | Sequence[int] | None = None,
    transfer: str | None = None,
    learning_rate: float | None = None,
    momentum: float = 0.1,
    batch_size: int | None = None,
    epochs: int | None = None,
    patience: int = 10,
    validation: float = 0.2,
    progress: bool = False,
) -> Estimator:
    """Train a network that maps a path observed at `ts` to the parameters named in `prior`.

    `method="posterior"` feeds time averages of scaled increments to a network that predicts each parameter's
    posterior, whose mean is the estimate. `method="paper"` is that of Xie et al.: raw values in, logistic units out,
    squared error, and SGD on one path at a time. Intervals are calibrated on the validation paths, or with `grid`
    on fresh ones, since those share their noise with the training paths.

    Args:
        prior: `{name: (low, high)}`, independent uniform ranges. Other parameters keep the model's values.
        x0: the state at `ts[0]`, or a batch of states from which each path draws its own.
        paths: how many paths to simulate, each with its own parameters and noise.
        grid: instead of `paths`, cross this many values of each parameter with `wiener_paths` shared Wiener paths.
        dt: the longest Euler–Maruyama step. By default it is chosen from trial paths.
        solution: an exact solution `(t, w, x0, params)` in terms of the Wiener process w, to use in place of steps.
        hidden: the widths of the hidden layers.
        transfer: "logistic", "linear", "tanh", "sine", "gaussian", "silu", or any other `activation` of `jd.embed`.
        momentum: of the paper's SGD.
        patience: stop after this many epochs without a lower validation loss.
        validation: the share of the paths that is held out.

    Raises:
        AccuracyError: if paths blow up, or training diverges.

    Example:
        >>> sde, ts, key = jd.models.ornstein_uhlenbeck(), np.linspace(0, 1, 21), jax.random.key(0)
        >>> estimator = jd.train_estimator(sde, {"sigma": (0.5, 2.0)}, 0.0, ts, key=key, paths=2000)
        >>> estimator(jd.simulate(sde, 0.0, ts, key=key, paths=5, dt=0.01)).params["sigma"].shape
        (5,)
    """
    check_choice(method, "method", _DEFAULTS)
    sde, seed, times = as_model(sde).for_paths(), seed_of(key), as_times(ts, 2)
    untraceable = TypeError("`train_estimator` can't run under jit or vmap; the estimator that it returns can.")
    require_known((sde, seed, times, prior, x0), untraceable)
    given = zip(_Recipe._fields, (hidden, transfer, learning_rate, batch_size, epochs), strict=True)
    recipe = _DEFAULTS[method]._replace(**{name: value for name, value in given if value is not None})  # type: ignore[arg-type]
    widths = [as_count(width, "hidden") for width in np.atleast_1d(recipe.hidden).tolist()]
    activation, rate = as_activation(recipe.transfer, "transfer"), recipe.learning_rate
    batch, rounds = as_count(recipe.batch_size, "batch_size"), as_count(recipe.epochs, "epochs")
    patience = as_count(patience, "patience")
    if not (0 < validation < 1 and rate > 0):
        raise ValueError(f"`validation` must be in (0, 1) and `learning_rate` above 0, got {validation} and {rate}.")

    ranges, points, rng = (
        as_prior(sde, prior),
        as_starts(sde, x0, times[0]).reshape(-1, sde.dim),
        np.random.default_rng(seed),
    )
    design = _design(rng, points, sum(low.size for low, _ in ranges.values()), paths, grid, wiener_paths)
    total, design = len(design.streams), _extended(design, rng.spawn(1)[0], points, _FRESH_PATHS if grid else 0)
    source = _source(sde, times, seed, solution, points[0])
    if dt is None:
        trial = design.arguments(ranges, _chunks(source, design)[0])
        dt = (
            source.choose_step(*trial)
            if source.wiener is None and not sde.is_pure_jump
            else np.diff(source.times).max()
        )
    sample = _simulate(source, ranges, design, dt, method)

    held = int(np.clip(round(validation * total), 1, total - 1))
    scaling = (Scaling.to_unit_range if method == "paper" else Scaling.whiten)(sample.features[held:total])
    inputs, targets = scaling(sample.features), design.targets.astype(np.float32)
    data, check = (inputs[held:total], targets[held:total]), (inputs[:held], targets[:held])
    if method == "paper":
        network = ShortcutNetwork.random(rng, [inputs.shape[1], *widths, targets.shape[1]], activation)
        loss, optimiser, unit = _squared_error, _sgd(rate, momentum), np.ones(targets.shape[1], np.float32)
    else:
        slope = (data[0].T @ data[1] / len(data[0])).astype(np.float32)  # Least squares, as the inputs are white.
        unit = np.maximum((data[1] - data[0] @ slope).std(0), np.float32(1e-4))
        sizes = [inputs.shape[1], *widths, 2 * len(unit)]
        network = ShortcutNetwork.random(rng, sizes, activation, np.hstack([slope / unit, 0 * slope]))
        loss, optimiser = _Surprise(unit), _adam(rate, rounds * max(len(data[0]) // batch, 1))  # type: ignore[assignment]
    result = train(
        network,
        loss,
        optimiser,
        data,
        epochs=rounds,
        batch_size=batch,
        key=key,
        validation=check,
        patience=patience,
        progress=progress,
    )
    if not result.ok:
        raise AccuracyError("Training diverged: lower `learning_rate`.")
    values = sample.statistics
    if grid:  # Its paths share a few Wiener paths, and show too little of the prior's variety.
        inputs, targets, values = inputs[total:], targets[total:], values[total:]
        check = inputs[:_FRESH_PATHS], targets[:_FRESH_PATHS]
    at_corner = np.arange(len(targets)) >= len(targets) - _CORNER_PATHS
    if method == "paper":
        error = eqx.filter_jit(_squared_error)(result.model, check)
        unit = unit * np.float32(np.sqrt(2 * float(error) / len(unit)) / LOGISTIC_HALF_RANGE)
    outputs = np.asarray(_outputs(result.model, inputs))
    estimator = Estimator(
        prior=ranges,
        ts=times,
        summary=Values() if method == "paper" else sample.summary,
        scaling=scaling,
        network=result.model,
        unit=unit,
        ranks=np.zeros((0, len(unit)), np.float32),
        reach=np.asarray(_FAMILIAR_REACH * np.linalg.norm(inputs, axis=1).max()),
        box=sample.box,
        history=result.history,
        familiar=Familiar.fit(sample.summary if method == "paper" else None, values, outputs, targets, at_corner),
    )
    ranks = np.quantile(_ranks(estimator, *jax.device_put(check)), _LEVELS, axis=0).astype(np.float32)
    return kept_exact(dataclasses.replace(estimator, ranks=ranks))


def _design(
    rng: np.random.Generator, points: Points, count: int, paths: int, grid: int | None, wiener_paths: int = 1
) -> _Design:
    """Paths for `count` parameters, in random order, each from one of the `points`."""
    cells = None if grid is None else as_count(grid, "grid", 2) ** count
    total = as_count(paths, "paths", 10) if cells is None else cells * as_count(wiener_paths, "wiener_paths")
    if total > _MOST_PATHS:
        raise ValueError(f"Training would take {total:.3g} paths, and the limit is {_MOST_PATHS:.0e}.")
    if cells is None or grid is None:
        targets, streams = rng.uniform(-1, 1, (total, count)), np.arange(total)
    else:
        streams, cell = np.divmod(rng.permutation(total), cells)
        targets = np.linspace(-1, 1, grid)[np.stack(np.unravel_index(cell, (grid,) * count), 1)]
    return _Design(targets, points[rng.integers(len(points), size=total)], streams.astype(np.int32))


def _extended(design: _Design, rng: np.random.Generator, points: Points, fresh: int) -> _Design:
    """The design, then `fresh` paths from the prior and some from its corners, each with noise of its own."""
    more = _design(rng, points, design.targets.shape[1], fresh + _CORNER_PATHS, None)
    targets = np.concatenate([more.targets[:fresh], np.sign(more.targets[fresh:])])
    more = _Design(targets, more.starts, more.streams + design.streams.max() + 1)
    return _Design(*map(np.concatenate, zip(design, more, strict=True)))


def _source(
    sde: SDE,
    times: Float[AnyArray, " times"],
    seed: UInt32[Array, "2"],
    solution: Callable[..., ArrayLike] | None,
    point: Vector,
) -> Source:
    if solution is None:
        return Source(sde, times, seed, None, None)
    if sde.jumps is not None:
        raise ValueError("A `solution` in terms of the Wiener process can't follow jumps. Leave it out.")
    wiener = SDE(lambda t, x, p: 0 * x, lambda t, x, p: 1.0, noise_width(sde)).staged()
    exact = trace(solution, np.asarray(times[0]), np.zeros(wiener.dim, times.dtype), point, sde.params)
    return Source(sde, times, seed, exact, wiener)


def _chunks(source: Source, design: _Design) -> Int[np.ndarray, "chunks size"]:
    """The paths' numbers in chunks of one size, which the first paths fill up."""
    total = len(design.streams)
    size = chunk_size(total, source.sde.dim, len(source.times))
    return np.resize(np.arange(total), (-(-total // size), size))


def _simulate(source: Source, prior: Prior, design: _Design, dt: float, method: str) -> _Sample:
    """Only one chunk of paths is held at a time, and the first sets the scales."""
    summary, described, ends = None, [], []
    for rows in _chunks(source, design):
        paths = check_finite(source.sde, source.draw(*design.arguments(prior, rows), dt))
        summary = Summary.fit(source.times, paths) if summary is None else summary
        described.append(_describe(summary, jax.device_put(paths), method))
        ends.append([(axis.min(), axis.max()) for axis in np.moveaxis(paths, -1, 0)])
    assert summary is not None
    features, values = (np.concatenate(parts)[: len(design.streams)] for parts in zip(*described, strict=True))
    low, high = np.min(ends, (0, 2)), np.max(ends, (0, 2))
    return _Sample(summary, features, values, np.stack([low - (high - low), high + (high - low)]))


@eqx.filter_jit
def _describe(summary: Summary, paths: Float[Array, "series n dim"], method: str) -> tuple[Array, Array]:
    """The network's features, and the statistics by which a series is recognised."""
    return (Values() if method == "paper" else summary)(paths), statistics(summary, paths)


@eqx.filter_jit
def _outputs(network: ShortcutNetwork, inputs: Array) -> Array:
    return network(inputs)


@eqx.filter_jit
def _ranks(estimator: Estimator, inputs: Array, targets: Array) -> Array:
    return estimator.predict(inputs)[1].cdf(targets)


class _Surprise(eqx.Module):
    """The mean negative log density of the true parameters."""

    unit: Float[AnyArray, " parameters"]

    def __call__(self, network: ShortcutNetwork, batch: tuple[Array, Array]) -> Array:
        return CutNormal.from_outputs(network(batch[0]), self.unit).surprise(batch[1]).mean()


def _squared_error(network: ShortcutNetwork, batch: tuple[Array, AnyArray]) -> Array:
    """Half the squared error of the logistic outputs themselves, as in classical backpropagation."""
    return 0.5 * jnp.sum((LOGISTIC_HALF_RANGE * (logistic_output(network(batch[0])) - batch[1])) ** 2, -1).mean()


@functools.cache
def _sgd(rate: float, momentum: float) -> optax.GradientTransformation:
    return optax.sgd(rate, momentum)


@functools.cache
def _adam(rate: float, steps: int) -> optax.GradientTransformation:
    return optax.flatten(
        optax.chain(optax.clip_by_global_norm(1.0), optax.adam(optax.cosine_decay_schedule(rate, steps)))
    )
