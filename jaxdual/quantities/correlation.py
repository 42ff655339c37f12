"""`jd.correlation` and `jd.spectrum`: the chain's exponential and its resolvent, averaged under the stationary law."""

import abc
import dataclasses
import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from .. import loops
from ..analysis.doubts import Doubts
from ..arguments import as_real, per_axis
from ..arrays import AnyArray, fetched, is_single, namespace
from ..bases.chain import Field, Values
from ..bases.plan import Plan
from ..bases.series import Series
from ..bases.task import Motion, Task
from ..dual.expansion import ROUNDING, Expansion
from ..dual.problem import Problem
from ..dual.tolerance import DEFAULT_RTOL
from ..errors import nan_unless
from ..model.dynamics import State
from ..model.equation import BackwardEquation, pose
from ..model.question import Observable, trace_observable
from ..model.sde import SDE, as_model
from ..planning.planner import answer_as
from ..precision import for_caller, in_float64
from ..propagators.krylov import transfer_function
from ..tracing.compiling import sparing_compilation
from ..tracing.tracers import Mode, either, known_values, without_derivatives
from .laws import MOST_LOST, NO_STATIONARY_LAW, typical_start

_VECTORS_PER_STEP = 8  # of the Krylov space of a spectrum, for each step that its plan would take in time
_MOST_VECTORS = 128
_SHIFT = 2.0  # times the model's own rate, about which that space is built
_PRODUCTS = 5  # The observable holds f, g, f g, f² and g².


class Curve(eqx.Module):
    """What `Correlation` and `Spectrum` share."""

    at: Float[AnyArray, " *points"]  # the lags or the frequencies
    value: Float[Array, "*points shape"]
    error: Float[Array, "*points shape"]
    ok: Bool[AnyArray, ""]
    plan: Plan = eqx.field(static=True)

    def __repr__(self) -> str:
        head = f"{type(self).__name__} of shape {self.value.shape}, {self.plan}"
        if not is_single(self.ok):
            return f"{head}, batched or traced"
        values = np.array2string(np.asarray(self.value), precision=5, threshold=6)
        return f"{head}\n  value {values}\n  error about {np.max(self.error):.1e}, ok={bool(self.ok)}"


class Correlation(Curve):
    """The stationary covariance at each lag. See `jd.correlation`."""


class Spectrum(Curve):
    """The power spectrum at each angular frequency. See `jd.spectrum`."""


class _Centred(NamedTuple):
    masses: Field  # of the stationary law
    f: Values  # less its mean
    g: Values
    covariance: Float[Array, " outputs"]  # at no lag
    scale: Float[Array, " outputs"]  # the product of the standard deviations
    size: Float[Array, " outputs"]  # the product of the root mean squares


class _Stationary(Task):
    """Its rows are the values at each point of `at`; what they are measured against; and the mass that is lost."""

    at: Float[AnyArray, " points"]

    @abc.abstractmethod
    def curve(
        self, motion: Motion, centred: _Centred
    ) -> tuple[Float[Array, "points outputs"], Float[Array, " outputs"]]:
        """The values, and the size below which a value has the tolerance of one of that size."""

    def solved(self, motion: Motion) -> Float[Array, " outputs *values"]:
        nodes, equation = motion.nodes, motion.equation
        start = nodes.masses_at(equation.dynamics.boundary.wrapped(equation.region.center[None]), jnp.ones(1))
        masses, products = motion.last_masses(start[None])[0], motion.observable()
        products = products.reshape(_PRODUCTS, -1, *masses.shape)
        mean_f, mean_g, both, square_f, square_g = jnp.tensordot(products, masses, masses.ndim)
        f, g = products[:2] - jnp.stack([mean_f, mean_g]).reshape(2, -1, *[1] * masses.ndim)
        root = lambda square: jnp.sqrt(abs(without_derivatives(square)))
        deviations = root((square_f - mean_f**2) * (square_g - mean_g**2))
        centred = _Centred(masses, f, g, both - mean_f * mean_g, deviations, root(square_f * square_g))
        values, least = self.curve(motion, centred)
        lost = motion.lost(masses) + jnp.where(nodes.on_any(nodes.roles.is_exit), masses, 0).sum()
        rows = jnp.concatenate([values, without_derivatives(jnp.stack([least, 0 * least + lost]))])
        return motion.constant(rows.ravel())

    def functions(self, equation: BackwardEquation) -> int:
        return 2 * equation.outputs // _PRODUCTS


class _Lagged(_Stationary):
    def curve(
        self, motion: Motion, centred: _Centred
    ) -> tuple[Float[Array, "points outputs"], Float[Array, " outputs"]]:
        """At a negative lag, g comes first."""
        masses, f, g = centred[:3]
        earlier = jnp.concatenate([f, g]) * masses[None]
        average = lambda later: (earlier * later).sum(range(1, later.ndim))
        found = motion.over_spans(jnp.concatenate([g, f]), jnp.abs(self.at), average).values
        lags = self.at[:, None]
        lagged = jnp.where(lags > 0, found[:, : len(f)], found[:, len(f) :])
        least = centred.scale + ROUNDING[f.dtype.name] / DEFAULT_RTOL * centred.size
        return jnp.where(lags == 0, centred.covariance[None], lagged), least

    def spans(self, equation: BackwardEquation) -> Float[AnyArray, " times"]:
        return namespace(self.at).abs(self.at)


class _Transformed(_Stationary):
    def curve(
        self, motion: Motion, centred: _Centred
    ) -> tuple[Float[Array, "points outputs"], Float[Array, " outputs"]]:
        """The spectrum is 2 Re E[f (iω − G)⁻¹ f]."""
        masses, shift = centred.masses, _SHIFT * motion.rate
        resolvent = motion.chain().resolvent(shift, is_reused=True)

        def solve(v: Array) -> Array:
            """Rounding must not bring back the constant, which never decays."""
            solved = resolvent.backward(v.reshape(1, *masses.shape)).ravel() / shift
            return solved - masses.ravel() @ solved

        def of_output(f: Array) -> Array:
            size = min(_VECTORS_PER_STEP * motion.schedule.most, _MOST_VECTORS)
            vectors = size * motion.schedule.steps // motion.schedule.most, size
            return 2 * transfer_function(solve, shift, f.ravel(), masses.ravel(), self.at, *vectors).real

        values = loops.map(of_output, centred.f).T
        values -= without_derivatives(jnp.minimum(values, 0))
        rounding = ROUNDING[shift.dtype.name] / DEFAULT_RTOL * centred.size / shift
        return values, Expansion.SLIGHT * values.max(0) + rounding


class _Rows(Expansion):
    """The rows of a `_Stationary`, as constant functions."""

    @property
    def rows(self) -> Float[Array, "rows outputs"]:
        return self.series.coefficients[:, 0].reshape(self.shape)

    def rounding_floor(self, initial: Series) -> Float[Array, " outputs"]:
        """The scale itself need be only rough, but must exist: it doesn't if the variance is infinite."""
        xp, least = namespace(self), self.rows[-2:-1]
        of_values = xp.broadcast_to(least * self.slight_share / self.SLIGHT, self.rows[:-2].shape)
        return xp.concatenate([of_values, least / 10, xp.full_like(least, np.inf)]).ravel()

    def alarms(self) -> Doubts:
        return {NO_STATIONARY_LAW: abs(self.rows[-1, 0] - 1) < 1 - MOST_LOST}


@in_float64
@sparing_compilation
def correlation(
    sde: SDE,
    f: Observable,
    lags: ArrayLike,
    g: Observable | None = None,
    *,
    center: ArrayLike | None = None,
    rtol: ArrayLike | None = DEFAULT_RTOL,
    atol: ArrayLike | None = None,
    plan: Plan | None = None,
    effort: float = 1.0,
) -> Correlation:
    """Cov(f(X_0), g(X_lag)) under the stationary law, in up to 3 dimensions.

    A value is estimated to lie within `rtol` times the product of the standard deviations of `f` and `g`.

    Args:
        f, g: functions of the state. `g` is `f` by default. If they return arrays, each entry of `f` is paired with
            the same entry of `g`.
        lags: one number or a 1-D array, of either sign.
        center: a state near the stationary law. By default it is found from some paths.
        rtol, atol, plan, effort: as for `jd.expectation`.

    Returns:
        A result with `value` and `error`, which have the shape of `lags` and then of `f`; and `ok` and `plan`.

    Raises:
        AccuracyError: if the tolerance can't be met, or the model has no stationary law.

    Example:
        >>> found = jd.correlation(jd.models.ornstein_uhlenbeck(), lambda x: x[0], [0.0, 1.0])
        >>> [round(value, 5) for value in found.value.tolist()]
        [0.5, 0.18394]
    """
    options = _Options(center, rtol, atol, plan, effort)
    return _curve(Correlation, _Lagged, sde, (f, f if g is None else g), _as_row(lags, "lags"), options)


@in_float64
@sparing_compilation
def spectrum(
    sde: SDE,
    f: Observable,
    omegas: ArrayLike,
    *,
    center: ArrayLike | None = None,
    rtol: ArrayLike | None = DEFAULT_RTOL,
    atol: ArrayLike | None = None,
    plan: Plan | None = None,
    effort: float = 1.0,
) -> Spectrum:
    """The integral of `jd.correlation` times exp(−i ω lag) over all lags, at the angular frequencies `omegas`.

    It is two-sided: its integral over all ω is 2π times the variance of `f`. Each value is held to `rtol`, but one that
    is below a thousandth of the largest has the tolerance of one of that size. The rest is as for `jd.correlation`.

    Example:
        >>> found = jd.spectrum(jd.models.ornstein_uhlenbeck(), lambda x: x[0], [0.0, 1.0])
        >>> [round(value, 5) for value in found.value.tolist()]
        [1.0, 0.5]
    """
    options = _Options(center, rtol, atol, plan, effort)
    return _curve(Spectrum, _Transformed, sde, (f, f), _as_row(omegas, "omegas"), options)


class _Options(NamedTuple):
    center: ArrayLike | None
    rtol: ArrayLike | None
    atol: ArrayLike | None
    plan: Plan | None
    effort: float


def _as_row(value: ArrayLike, name: str) -> Float[AnyArray, " *points"]:
    row = as_real(value, name)
    if row.ndim > 1 or not row.size:
        raise ValueError(f"`{name}` must be a number or a 1-D array, got shape {row.shape}.")
    return row


def _curve[Kind: Curve](
    kind: type[Kind],
    task: type[_Stationary],
    sde: SDE,
    pair: tuple[Observable, Observable],
    at: AnyArray,
    options: _Options,
) -> Kind:
    sde = as_model(sde)
    (f, shape), (g, other_shape) = (trace_observable(own, sde.dim) for own in pair)
    if math.prod(shape) != math.prod(other_shape):
        raise ValueError(f"`f` and `g` must return the same shape, got {shape} and {other_shape}.")
    if sde.dynamics().varies:
        raise ValueError("`sde` depends on time, and so has no stationary law.")

    def products(x: State) -> Float[Array, "products outputs"]:
        first, second = f(x), g(x)
        return jnp.stack([first, second, first * second, first**2, second**2])

    center = typical_start(sde) if options.center is None else per_axis(options.center, sde.dim, "center")
    equation, _ = pose(sde, products, np.inf, center=known_values(center), radius=0.0)
    posed = dataclasses.replace(equation, task=task(at.reshape(-1))), (at.size + 2, math.prod(shape))
    problem = Problem.of(_Rows, sde, posed, rtol=options.rtol, atol=options.atol, local=False)

    def result(rows: Expansion) -> Kind:
        assert isinstance(rows, _Rows)
        known = fetched(rows)
        is_shown = known.ok | (problem.mode is not Mode.TRACED)  # The `best` of a refusal shows its values.
        parts = known.rows, known.bound.reshape(rows.shape)
        value, error = (part[:-2].reshape(at.shape + shape) for part in parts)
        found = at, nan_unless(is_shown, value), error, known.ok
        own_at, value, error, ok = either(lambda found: jax.device_put(for_caller(found)), lambda found: found)(found)
        return kind(own_at, value, error, ok, rows.plan)

    return answer_as(result, problem, options.plan, options.effort)
