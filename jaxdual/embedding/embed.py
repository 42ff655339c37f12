"""`embed`: a network from an expectation, by matching coefficients."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
lazy import optax

from ..arguments import as_count, as_key, check_choice, non_negative
from ..arrays import Scalar, fetched, real_dtype, surely
from ..errors import nan_unless
from ..least_squares import levenberg_marquardt
from ..perceptron import Activation, as_activation
from ..sampling.noise import Seed, uniforms, words_of
from ..tracing import compiling
from ..tracing.compiling import sparing_compilation
from .matching import Orthogonal, Taylor
from .network import Fit, Network, error_measures
from .projection import Projected, layer_shapes
from .targets import Embeddable, Samples, Target
lazy from ..training import train

MAX_JACOBIAN = 5 * 10**7  # entries, over all starts; the fit holds about four arrays of this size
MAX_TAYLOR_ORDER = 30  # the sigmoid's derivatives overflow float32 soon after

_HIDDEN, _WIDEST = 8, 128  # units: where the width starts by default, and where its growth ends
# A network with few hidden weights has poor local minima and is cheap, so it gets several starts.
_SMALL, _STARTS = 64, 4
_STEPS, _OPTAX_STEPS = 150, 3000  # the most for a small network by Levenberg–Marquardt, and for any by gradient steps
_NODES_PER_WEIGHT, _FEWEST_NODES = 5, 64  # With fewer, a network bends between the nodes.
_FOCUS = 20  # The weight at the rim is then 1/441 of that at the centre.
_RIDGE = 2e-7  # It keeps the output weights small enough to be evaluated in float32.
_SAFE_SHARE = 0.4  # of a wanted error, at which a fit stops. Other points than its nodes show a larger error.
_ADAM_RATE = 0.03  # at the start. The weights are of size 1.
_STALLED = 1e-4  # A start stops once a step promises less than this share of the cost.

type Optimiser = str | optax.GradientTransformation


@sparing_compilation
def embed(
    u: Embeddable,
    hidden: int | tuple[int, ...] | None = None,
    *,
    key: Array,
    activation: Activation = "sigmoid",
    error: float | None = None,
    relative_error: float | None = None,
    max_hidden: int | None = None,
    ranges: dict[str, tuple[float, float]] | None = None,
    solves: int | None = None,
    method: str = "orthogonal",
    order: int = 17,
    focus: float | None = None,
    optimiser: Optimiser = "lm",
    starts: int | None = None,
    steps: int | None = None,
    cost: float | None = None,
    ridge: float | None = None,
    nodes: int | None = None,
) -> Fit:
    """Fit a network to an expectation by matching their coefficients, with no paths and no data set.

    The cost is Σₗ (Pₗ − P_NN,ₗ)². By default the coefficients are those of polynomials orthonormal on the region, so
    it equals a weighted mean square error, which a fixed quadrature rule evaluates. `method="taylor"` uses monomials:
    equations (18) and (19) of Sugishita and Ohkubo. Works under `jit` and `vmap`, where the width does not grow.

    Args:
        u: a result of `expectation`; a list of them, about different centres; or, with `ranges`, a function from
            those parameters, as keywords, to one.
        hidden: the width of the hidden layer (default 8), or a width for each of several.
        key: for the starting weights.
        activation: "sigmoid", "tanh", "softplus", "silu", "gelu", "sin", "gaussian", or a smooth elementwise function.
        error, relative_error: a wanted `Fit.error` or `Fit.relative_error`. The fit stops once it is safely met.
        max_hidden: widths double, up to this, until the wanted error is met. The default is 128 if `hidden` is left
            out, and otherwise no growth.
        ranges: `{name: (lower, upper)}` for a parametric network, which is called as `network(x, name=value)`.
        solves: how many parameter values are fitted (8, or 32 for each of several). As many again check the fit.
        method: "orthogonal", or "taylor" for one sigmoid layer without output bias, started from U[−1, 1).
        order: the N of equation (18), for "taylor".
        focus: the weight is 1/(1 + focus·ρ²)², with ρ = 1 on the rim. The default is 20, or 0 if an error is wanted.
        optimiser: "lm" (Levenberg–Marquardt), "adam", or any optax optimiser.
        starts: how many run side by side; the lowest cost is kept. The default is 4, or 1 above 64 hidden weights.
        steps: the most for each start. The default is 150 for "lm", 300 above 64 hidden weights, and 3,000 for optax.
        cost: stop once `Fit.cost` is this low.
        ridge: the penalty is ridge²·|output weights|². The default keeps them small enough for float32.
        nodes: about how many quadrature nodes. The default is 5 for each weight.

    Raises:
        ValueError, TypeError: for a bad argument, a failed `u`, or a Jacobian of over 5e7 entries.

    Example:
        >>> u = jd.expectation(jd.models.ornstein_uhlenbeck(), lambda x: x[0] ** 2, 1.0)
        >>> fit = jd.embed(u, hidden=4, key=jax.random.key(0))
        >>> bool(fit.error < 1e-4), round(float(fit.network(0.5)), 3)
        (True, 0.466)
    """
    key, activation, layers = as_key(key), as_activation(activation, "activation"), _as_layers(hidden)
    goal = _Goal(_limit(error, "error"), _limit(relative_error, "relative_error"), _limit(cost, "cost"))
    wants_error = error is not None or relative_error is not None
    widest = as_count(max_hidden, "max_hidden", max(layers)) if max_hidden is not None else _WIDEST * (hidden is None)
    check_choice(method, "method", ("orthogonal", "taylor"))
    if method == "taylor" and (len(layers) > 1 or activation != "sigmoid" or ranges is not None):
        raise ValueError('`method="taylor"` is for one hidden layer of sigmoids, without `ranges`.')
    if as_count(order, "order") > MAX_TAYLOR_ORDER:
        raise ValueError(f"`order` must be at most {MAX_TAYLOR_ORDER}, got {order}.")
    if optimiser not in ("lm", "adam") and not hasattr(optimiser, "init"):
        raise ValueError(f'`optimiser` must be "lm", "adam" or an optax optimiser, got {optimiser!r:.80}.')
    starts, steps, nodes = (
        None if value is None else as_count(value, name)
        for name, value in dict(starts=starts, steps=steps, nodes=nodes).items()
    )
    focus = float(non_negative((0 if wants_error else _FOCUS) if focus is None else focus, "focus"))
    eps = np.finfo(real_dtype()).eps
    penalty = non_negative((eps if method == "taylor" else max(_RIDGE, 30 * eps)) if ridge is None else ridge, "ridge")

    target = Target(u, ranges, solves)
    taylor = Taylor.of(target.expansions, int(order)) if method == "taylor" else None
    center, radius = target.box()
    if taylor is not None:
        center, radius = target.expansions[0].region.center, np.ones(target.dim, real_dtype())

    def sized(layers: tuple[int, ...]) -> _Size:
        return _Size.of(target, layers, starts, nodes)

    def fit_with(layers: tuple[int, ...]) -> Fit:
        size = sized(layers)
        optax_steps = None if optimiser == "lm" else steps or _OPTAX_STEPS
        run = _Run(size.widths, activation, size.starts, optimiser, optax_steps, target.names, target.shape)
        budget = np.int32(steps or (_STEPS if size.is_small else 2 * _STEPS))
        return _fit(
            run, taylor, *target.samples(size.nodes, focus), center, radius, penalty, budget, goal, words_of(key)
        )

    if (entries := sized(layers).entries(optimiser)) > MAX_JACOBIAN:
        raise ValueError(
            f"Hidden layers {layers} need arrays of {entries:.1e} entries, over the limit of {MAX_JACOBIAN:.0e}. "
            'Use fewer units, `nodes` or `starts`, or optimiser="adam".'
        )
    fit = best = fit_with(layers)
    while wants_error and surely(~fetched(fit.ok)) and max(layers) < widest:
        layers = tuple(min(2 * width, widest) for width in layers)
        if sized(layers).entries(optimiser) > MAX_JACOBIAN:
            break
        fit = fit_with(layers)
        if fit.ok or not float(best.error) <= float(fit.error):
            best = fit
    return best


class _Size(NamedTuple):
    """How large the fit of some hidden layers is."""

    widths: tuple[int, ...]  # the inputs, then the hidden layers
    outputs: int
    weights: int  # of the hidden layers, which are all that the optimiser sees
    nodes: int
    starts: int

    @classmethod
    def of(cls, target: Target, layers: tuple[int, ...], starts: int | None, nodes: int | None) -> _Size:
        widths = (target.inputs, *layers)
        weights = sum(map(math.prod, layer_shapes(widths)))
        nodes = nodes or max(_NODES_PER_WEIGHT * (weights + layers[-1]), _FEWEST_NODES)
        return cls(widths, target.outputs, weights, nodes, starts or (_STARTS if weights <= _SMALL else 1))

    @property
    def is_small(self) -> bool:
        return self.weights <= _SMALL

    def entries(self, optimiser: Optimiser) -> int:
        """Of the largest array: the Jacobian for Levenberg–Marquardt, and otherwise the units' values."""
        layers = self.widths[1:]
        if optimiser != "lm":
            return self.starts * self.nodes * sum(layers)
        jacobians = self.outputs if len(layers) > 1 else 1  # With one layer all outputs share a Jacobian.
        return self.starts * max(self.nodes, self.weights) * self.weights * jacobians


class _Goal(NamedTuple):
    """Upper limits on the fields of a `Fit`, infinite where none is wanted."""

    error: Scalar
    relative_error: Scalar
    cost: Scalar


class _Run(NamedTuple):
    """What the compiled fit depends on, besides the shapes of the rules. The plan of `u` is no part of it."""

    widths: tuple[int, ...]
    activation: Activation
    starts: int
    optimiser: Optimiser
    optax_steps: int | None
    names: tuple[str, ...]
    shape: tuple[int, ...]


@functools.partial(compiling.jit, static_argnums=0)
def _fit(
    run: _Run,
    taylor: Taylor | None,
    samples: Samples,
    check: Samples,
    center: Array,
    radius: Array,
    ridge: Array,
    steps: Array,
    goal: _Goal,
    seed: Seed,
) -> Fit:
    match, enough = taylor or Orthogonal.of(samples, center, radius, run.activation), goal.cost
    if isinstance(match, Orthogonal):
        relative = goal.relative_error * jnp.min(jnp.maximum(jnp.ptp(samples.values, axis=0) / match.spread, 1))
        enough = jnp.minimum(enough, (_SAFE_SHARE * jnp.minimum(goal.error / jnp.max(match.spread), relative)) ** 2)
    problem = Projected(match, ridge, run.widths)

    def descend(draws: Array) -> tuple[Array, Array, Array]:
        start = jnp.concatenate([layer.ravel() for layer in match.first_layers(problem.layers(draws))])
        if run.optax_steps is not None:
            return _descend_by_gradient(problem, start, run.optimiser, run.optax_steps)
        # Inputs are scaled to [−1, 1], so equal damping for all weights is right; it also keeps units from saturating.
        target = jnp.where(jnp.isfinite(enough), enough / 2, 0)
        found = levenberg_marquardt(
            problem.quadratic, start, steps=steps, rtol=_STALLED, target=target, scale=1.0, race="starts"
        )
        return found.x, found.cost, found.steps

    size = sum(map(math.prod, layer_shapes(run.widths)))
    draws = 2 * uniforms(seed, (run.starts, size)).astype(center.dtype) - 1
    ends, costs, counts = jax.vmap(descend, axis_name="starts")(draws)
    best = jnp.argmin(costs)
    mix, residual, _ = problem.solve(ends[best])
    weights, biases = match.network_weights(problem.layers(ends[best]), mix)
    dim = len(center) - len(run.names)
    network = Network(
        weights,
        biases,
        center=center,
        radius=radius,
        parameters=center[dim:],
        names=run.names,
        shape=run.shape,
        activation=run.activation,
    )

    inputs, shares, values = map(jnp.asarray, (check.inputs, check.weights, check.values))
    error, relative_error = error_measures(network.apply(inputs) - values, values, shares)
    cost = jnp.sum(residual[: -len(mix)] ** 2)
    sound = jnp.isfinite(costs[best] + error)
    ok = sound & (error <= goal.error) & (relative_error <= goal.relative_error) & (cost <= goal.cost)
    network = eqx.tree_at(lambda n: n.biases[-1], network, nan_unless(sound, biases[-1]))
    return Fit(network, nan_unless(sound, error), nan_unless(sound, relative_error), cost, counts[best], ok)


def _descend_by_gradient(
    problem: Projected, start: Array, optimiser: Optimiser, steps: int
) -> tuple[Array, Array, Array]:
    if isinstance(optimiser, str):
        optimiser = optax.adam(optax.cosine_decay_schedule(_ADAM_RATE, steps), b2=0.95, eps=1e-14)
    each = min(steps, 10)  # The best weights are kept after every so many steps.
    result = train(start, lambda flat, data: data.cost(flat), optimiser, problem, epochs=steps // each, steps=each)
    return result.model, jnp.where(result.ok, result.loss, jnp.inf), result.history.epochs_run * each


def _limit(value: float | None, name: str) -> Scalar:
    return np.asarray(np.inf, real_dtype()) if value is None else non_negative(value, name)


def _as_layers(hidden: int | Sequence[int] | None) -> tuple[int, ...]:
    widths = np.atleast_1d(_HIDDEN if hidden is None else hidden).tolist()
    if not widths:
        raise ValueError("`hidden` needs at least one layer.")
    return tuple(as_count(width, "hidden") for width in widths)
