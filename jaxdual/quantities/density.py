"""`jd.density`, and how a law is read."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from ..arguments import as_count, as_points, as_real, per_axis
from ..arrays import AnyArray, fetched, is_single, matmul, namespace, on_host, repeat, surely
from ..bases.piecewise import Mesh, Piecewise
from ..bases.plan import Plan
from ..dual.problem import Problem
from ..dual.tolerance import DEFAULT_RTOL, SAFETY
from ..errors import AccuracyError, nan_unless
from ..model.equation import pose
from ..model.normal import Normal
from ..model.sde import SDE, as_model
from ..planning.planner import answer_as
from ..precision import for_caller, in_float64
from ..tracing.compiling import sparing_compilation
from ..tracing.tracers import either, known_values, without_derivatives
from .count_laws import CarryCounts, CountLaw
from .laws import (
    ABSORBED,
    CDF,
    DENSITY,
    LOWER_ATOM,
    MARGINAL,
    TAIL_RTOL,
    UPPER_ATOM,
    Carry,
    Law,
    column,
    edge_factor,
    typical_start,
)

Read = Float[Array, "points times"]

_START_DEVIATIONS = 3.5  # of a normal start, which the survey of the paths sets out from
_NEAREST = 1e-30  # of the way from a face to the first node. A density on the face itself is read there.
_BISECTIONS = 110  # They narrow a quantile down to that distance.


class _Readers(NamedTuple):
    """Functions of a law, some points and an axis."""

    density: Callable[..., Read]
    marginal: Callable[..., Read]
    cdf: Callable[..., Read]
    quantile: Callable[..., Read]


class Density(eqx.Module):
    """The law of the state at one or several times. See `jd.density`."""

    times: Float[AnyArray, " *times"]
    law: Law

    @property
    def _readers(self) -> _Readers:
        return _Readers(_density, _marginal, _cdf, _quantile)

    @property
    def dim(self) -> int:
        return self.law.dim

    @property
    def ok(self) -> Bool[AnyArray, ""]:
        return self.law.ok

    @property
    def plan(self) -> Plan:
        """Pass this as `plan=` to solve a similar problem in one step, also under `jit` and `vmap`."""
        return self.law.plan

    @property
    def error(self) -> Float[AnyArray, " *times"]:
        """The estimated error of the density. Beside an edge where that is infinite, it grows in proportion."""
        return self.law.bound.reshape(*self.ok.shape, *self.law.shape)[..., DENSITY]

    @property
    def absorbed(self) -> Float[Array, " *times"]:
        """The chance that the path has stopped on a face."""
        return self._read(lambda law, _: _constant(law, ABSORBED)[None].clip(0, 1), np.zeros(1, np.float32), ())

    @in_float64
    def __call__(self, y: ArrayLike) -> Float[Array, "*points times"]:
        """The density at points of shape `(..., dim)`, of the paths that have not been absorbed."""
        points = as_points(y, self.dim, "y")
        return self._read(self._readers.density, points.reshape(-1, self.dim), points.shape[:-1])

    def marginal(self, axis: int) -> Callable[[ArrayLike], Float[Array, "*points times"]]:
        """The density of one variable, as a function of its values. It integrates to 1 − `absorbed`."""
        return functools.partial(self._along, self._readers.marginal, self._axis(axis))

    def cdf(self, y: ArrayLike, axis: int = 0) -> Float[Array, "*points times"]:
        """The chance that one variable is at most `y`. A path that was absorbed counts where it stopped."""
        return self._along(self._readers.cdf, self._axis(axis), y)

    @in_float64
    def quantile(self, q: ArrayLike, axis: int = 0) -> Float[Array, "*points times"]:
        """The least value at which `cdf` reaches `q`, for 0 < q < 1.

        Raises:
            AccuracyError: for a `q` so far in a tail that the error of `cdf` there is over a hundredth of the tail.
        """
        levels = as_real(q, "q")
        if surely((levels <= 0) | (levels >= 1)).any():
            raise ValueError(f"`q` must lie strictly between 0 and 1, got {q!r:.80}.")
        found = self._along(self._readers.quantile, self._axis(axis), levels)
        if is_single(self.ok) and self.ok and surely(namespace(found).isnan(known_values(found))).any():
            raise AccuracyError("A quantile lies too far in the tail to be vouched for. Solve with a tighter `rtol`.")
        return found

    def __repr__(self) -> str:
        head = f"Density in {self.dim} dimension{'s' * (self.dim > 1)}, {self.law.layout}"
        if not is_single(self.ok):
            return f"{head}, batched or traced"
        absorbed = np.array2string(np.asarray(self.absorbed), precision=4, threshold=6, suppress_small=True)
        return f"{head}\n  absorbed {absorbed}\n  error about {np.max(self.error):.1e}, ok={bool(self.ok)}"

    def _axis(self, axis: int) -> int:
        if as_count(axis, "axis", 0) >= self.dim:
            raise ValueError(f"`axis` must be below the dimension, which is {self.dim}, got {axis}.")
        return int(axis)

    @in_float64
    def _along(self, reader: Callable[[Law, AnyArray, int], Read], axis: int, y: ArrayLike) -> Array:
        values = as_real(y, "y", finite=False)
        return self._read(lambda law, y: reader(law, y, axis), values.ravel(), values.shape)

    @in_float64
    def _read(self, reader: Callable[..., Read], x: AnyArray, points: tuple[int, ...]) -> Array:
        """Known values are read in NumPy. A batch from `vmap` gives leading axes."""

        def read(law: Law) -> Array:
            if law.ok.ndim:
                return jax.vmap(read)(law)
            return nan_unless(law.ok, reader(law, x)).reshape(points + law.shape[:-1])

        with np.errstate(all="ignore"):
            found = read(fetched(self.law))
        return either(lambda found: jax.device_put(for_caller(found)), lambda found: found)(found)


def _constant(law: Law, number: int) -> Float[Array, " times"]:
    return law.series.coefficients[number :: law.shape[-1], 0]


def _on_line(series: Piecewise, width: int, axis: int, output: int) -> Float[Array, "*series times values"]:
    """The values of an output that depends on one axis alone. A series has `width` outputs at each time."""
    own = series.coefficients[..., column(axis, output) :: width, :]
    return own.reshape(*own.shape[:-1], *series.sizes)[
        ..., *(slice(None) if i == axis else 1 for i in range(len(series.sizes)))
    ]


def _toward_face(mesh: Mesh, axis: int, x: AnyArray, less: int) -> tuple[Array, Array]:
    """The nearest place where the nodes are read, and the factor that takes a value from there to `x`."""
    xp, (low, high), (lower, upper) = namespace(mesh, x), mesh.inner[:, axis], mesh.walls[:, axis]
    factor = xp.ones_like(x)
    for side, (bound, wall, is_beyond) in enumerate([(low, lower, x < low), (high, upper, x > high)]):
        share = xp.where(is_beyond, (x - wall) / xp.where(bound == wall, 1, bound - wall), 1)
        factor *= xp.where(share > 0, share, _NEAREST) ** (mesh.exponents[side, axis] - less)
    return xp.where(x < low, low, xp.where(x > high, high, x)), factor


def _as_density(mesh: Mesh, axis: int, x: AnyArray) -> tuple[Array, Array]:
    """Where to read a stored density along one axis, and what to multiply it by."""
    x, (lower, upper) = mesh.wrapped(x, axis), mesh.walls[:, axis]
    place, factor = _toward_face(mesh, axis, x, less=1)
    is_outside = ((x < lower) | (x > upper)) & (mesh.periodic[axis] == 0)
    return place, namespace(mesh, x).where(is_outside, 0, factor / edge_factor(mesh, axis, place))


def _never_negative(values: Read) -> Read:
    return values - without_derivatives(namespace(values).minimum(values, 0))


@on_host
def _density(law: Law, x: Float[AnyArray, "points dim"]) -> Read:
    xp, mesh = namespace(law, x), law.series.frame
    places, factors = zip(*(_as_density(mesh, axis, x[:, axis]) for axis in range(law.dim)), strict=True)
    series = dataclasses.replace(law.series, coefficients=law.series.coefficients[DENSITY :: law.shape[-1]])
    return _never_negative(series(xp.stack(places, 1))) * xp.stack(factors).prod(0)[:, None]


def _marginal_of(law: Law, x: Float[AnyArray, " points"], axis: int) -> Read:
    mesh = law.series.frame
    place, factor = _as_density(mesh, axis, x)
    table = mesh.axes[axis].reading(law.layout.order + 1, place)
    return _never_negative(matmul(table, _on_line(law.series, law.shape[-1], axis, MARGINAL).T)) * factor[:, None]


def _distribution(law: Law, x: Read, axis: int) -> Read:
    """The distribution function, where each time has points of its own."""
    xp, mesh = namespace(law, x), law.series.frame
    (place, factor), (lower, upper) = _toward_face(mesh, axis, x, less=0), mesh.walls[:, axis]
    table = mesh.axes[axis].reading(law.layout.order + 1, place.ravel()).reshape(*x.shape, -1)
    inside = (table * _on_line(law.series, law.shape[-1], axis, CDF)[None]).sum(-1)
    first, last = _constant(law, column(axis, LOWER_ATOM)), 1 - _constant(law, column(axis, UPPER_ATOM))
    limit = xp.where(x < place, first[None], last[None])
    found = xp.where(x == place, inside, limit + (inside - limit) * xp.where(x == lower, 0, factor))
    found -= without_derivatives(found - xp.clip(found, 0, 1))
    return xp.where(x < lower, 0, xp.where(x >= upper, 1, found))


def _cdf_of(law: Law, x: Float[AnyArray, " points"], axis: int) -> Read:
    times = len(_constant(law, ABSORBED))
    return _distribution(law, namespace(law, x).broadcast_to(x[:, None], (len(x), times)), axis)


def _quantile_of(law: Law, q: Float[AnyArray, " points"], axis: int) -> Read:
    """By bisection. A step of Newton's method, of length 0, then gives it its derivatives."""
    xp, fixed, levels = namespace(law, q), without_derivatives(law), q[:, None]
    zeros = xp.zeros((len(q), len(_constant(law, ABSORBED))), q.dtype)
    lower, upper = (zeros + wall for wall in fixed.series.frame.walls[:, axis])

    def halve(state: tuple[AnyArray, Read, Read]) -> tuple[AnyArray, Read, Read]:
        count, low, high = state
        is_below = _distribution(fixed, middle := (low + high) / 2, axis) < without_derivatives(levels)
        return count + 1, xp.where(is_below, middle, low), xp.where(is_below, high, middle)

    _, _, x = repeat(lambda state: state[0] < _BISECTIONS, halve, (xp.zeros((), np.int32), lower, upper))
    x = xp.where(_distribution(fixed, lower, axis) >= levels, lower, x)
    on_face = (x == lower) | (x == upper)
    length = xp.minimum(xp.minimum(x - lower, upper - x), fixed.series.frame.scale[axis])
    step = float(np.finfo(q.dtype).eps) ** (1 / 3) * length  # the best for a central difference
    rise = _distribution(fixed, x + step, axis) - _distribution(fixed, x - step, axis)
    excess = _distribution(law, x, axis) - levels
    moved = x - (excess - without_derivatives(excess)) * xp.where(rise > 0, 2 * step / rise, 0)
    is_sure = _error_of_distribution(fixed, x, axis) <= TAIL_RTOL * xp.minimum(levels, 1 - levels)
    return nan_unless(is_sure | on_face | xp.isinf(law.rtol), moved)


def _error_of_distribution(law: Law, x: Read, axis: int) -> Read:
    """From its checks. Beside a singular face it is that at the nearest place where the nodes are read."""
    place = namespace(law, x).clip(x, *law.series.frame.inner[:, axis])
    tables = law.checks.frame.axes[axis].reading(law.layout.order + 1, place.ravel())
    values = _on_line(law.checks, law.shape[-1], axis, CDF)[:, None]
    checks = (tables.reshape(-1, *x.shape, tables.shape[-1]) * values).sum(-1)
    return SAFETY * abs(checks - _distribution(law, place, axis)[None]).max(0)


_marginal, _cdf, _quantile = on_host(_marginal_of, 2), on_host(_cdf_of, 2), on_host(_quantile_of, 2)


class CountDensity(Density):
    """The law of counts. In place of a density it gives the chance of each state, whether absorbed or not."""

    law: CountLaw  # type: ignore[assignment]

    @property
    def error(self) -> Float[AnyArray, " *times"]:
        """The estimated error of the chance of any one state."""
        return self.law.bound[..., : CountLaw.TIMES.stop].reshape((*self.ok.shape, *self.law.shape[:-1]))

    @property
    def absorbed(self) -> Float[Array, " *times"]:
        """The chance of being on a face that is never left."""
        return self._read(lambda law, _: CountLaw.absorbed(law)[None], np.zeros(1, np.float32), ())

    @property
    def _readers(self) -> _Readers:
        return _Readers(CountLaw.chances, CountLaw.marginal, CountLaw.cdf, CountLaw.quantile)


@in_float64
@sparing_compilation
def density(
    sde: SDE,
    t: ArrayLike,
    x0: ArrayLike | Normal | None = None,
    *,
    t0: ArrayLike = 0.0,
    rtol: ArrayLike | None = DEFAULT_RTOL,
    atol: ArrayLike | None = None,
    plan: Plan | None = None,
    effort: float = 1.0,
) -> Density:
    """The law of X_t given X_t0 = x0, in up to 3 dimensions: the solution of the Fokker–Planck equation.

    The density is estimated to lie within `atol + rtol * (its largest value)` of the truth, and is never negative.
    Beside an edge where it is infinite, as for a square-root model, the tolerance grows with it. Distribution functions
    lie within `rtol`. For counts, in any dimension, it gives the chance of each state: the master equation's solution.

    Args:
        t: one time or a 1-D array of them. `jnp.inf` gives the stationary law.
        x0: a point or a `jd.Normal`. The part of a normal law that lies beyond a face starts on that face. A
            stationary law needs none.
        rtol, atol, t0, plan, effort: as for `jd.expectation`.

    Returns:
        `p`, with `p(y)`, `p.marginal(axis)(y)`, `p.cdf(y, axis)`, `p.quantile(q, axis)` and `p.absorbed`. Each has the
        axes of its argument's points, and then a time axis if `t` is an array.

    Raises:
        ValueError: for a start outside the domain.
        AccuracyError: if the tolerance can't be met, or the model has no stationary law.

    Example:
        >>> p = jd.density(jd.models.ornstein_uhlenbeck(sigma=2**0.5), jnp.inf)
        >>> round(float(p(0.0)), 5), round(float(p.quantile(0.975)), 4)
        (0.39894, 1.96)
    """
    sde = as_model(sde)
    if x0 is None and not surely(as_real(t, "t", finite=False) == np.inf).all():
        raise ValueError("`x0` is needed for the law at a finite time: give a point, or a jd.Normal.")
    mean, covariance = _first_law(sde, typical_start(sde) if x0 is None else x0)
    radius = 0.0 if covariance is None else _START_DEVIATIONS * namespace(covariance).sqrt(covariance.diagonal())
    equation, times = pose(sde, lambda x: 1.0, t, t0=t0, center=known_values(mean), radius=known_values(radius))
    if (surely(equation.times == equation.t0) & surely(radius == 0).any()).any():
        raise ValueError("`t` must be later than `t0`, since a start that is known exactly has no density.")
    task, kind, result = (CarryCounts, CountLaw, CountDensity) if sde.has_counts else (Carry, Law, Density)
    equation = dataclasses.replace(equation, task=task(mean, covariance, must_settle=x0 is None))
    problem = Problem.of(kind, sde, (equation, (*times, column(sde.dim, 0))), rtol=rtol, atol=atol, local=False)
    problem.valid = problem.valid & known_values(equation.region.in_domain(mean))
    return answer_as(functools.partial(result, as_real(t, "t", finite=False)), problem, plan, effort)


def _first_law(sde: SDE, x0: ArrayLike | Normal) -> tuple[Float[AnyArray, " dim"], Float[AnyArray, "dim dim"] | None]:
    mean, covariance = x0.moments(sde.dim) if isinstance(x0, Normal) else (per_axis(x0, sde.dim, "x0"), None)
    known, (lower, upper) = known_values(mean), sde.faces.astype(mean.dtype)
    if surely((known < lower) | (known > upper)).any():
        raise ValueError(f"The start `x0` = {known} lies outside the model's domain, from {lower} to {upper}.")
    if sde.has_counts and isinstance(x0, Normal):
        raise ValueError("The model's state is counts, so `x0` must be a point and not a jd.Normal.")
    return mean, None if covariance is None or surely(covariance == 0).all() else covariance
