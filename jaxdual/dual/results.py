"""Expansions that know their error, and give a value only where it meets the tolerance."""

import dataclasses
import math
from typing import Any, Self

import equinox as eqx
import equinox.internal
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import gammaln

from ..arguments import as_points
from ..errors import AccuracyError, float64_advice, is_traced, nan_unless
from ..precision import for_caller, in_float64, is_promoted
from . import slopes
from .derivatives import known_values, without_derivatives
from .host import each, matmul, namespace, on_host
from .plan import Plan
from .region import Region
from .series import Series, recurrence
from .tolerance import SAFETY, missed_by

# The default `atol`, as a share of the size of `f`: rounding, with room for it to grow.
_ROUNDING = {name: float(np.finfo(name).eps) ** 0.75 for name in ("float32", "float64")}
_BLOCK = 2**21
_FEW = 24  # points, where a rough size is enough


class Expansion(eqx.Module):
    """What `Expectation` and `Moments` share. Arrays of errors are flat: times, then outputs."""

    series: Series
    checks: Series
    region: Region
    placement: Array
    precision: Array  # the relative error of one term
    rtol: Array  # infinite if the check is lifted
    tolerance: Array
    bound: Array
    ok: Array
    layout: Plan = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)

    def _outputs(self, raw: Array, sign: int = -1) -> Array:
        """The outputs from the expectations that were solved for. With `sign` 1, sizes from sizes."""
        return raw

    def _arranged(self, flat: Array) -> Any:
        return flat.reshape(flat.shape[:-1] + self.shape)

    def default_atol(self, floor: Array, size: Array, hint: Array) -> Array:
        """From `rounding_floor` and each output's size. `hint` caps the scale of each output of `f`."""
        xp = namespace(floor, hint)
        return xp.minimum(floor, _ROUNDING[floor.dtype.name] * xp.tile(hint, len(floor) // len(hint)))

    @property
    def dim(self) -> int:
        return self.layout.lattice.dim

    @property
    def plan(self) -> Plan:
        """Pass this as `plan=` to solve a similar problem in one step, also under `jit` and `vmap`."""
        layout, fixed = self.layout, self.layout.basis != "monomial" and self.placement.ndim == 2
        rows = (
            tuple(map(tuple, np.asarray(self.placement).tolist())) if fixed and not is_traced(self.placement) else None
        )
        return Plan(layout.basis, layout.lattice, layout.depth, layout.dense, rows)

    @in_float64
    def __call__(self, x: Any) -> Any:
        """Values at points of shape `(..., dim)`. Raises `AccuracyError` at one that can't be vouched for."""
        x = self._points(x)
        if not is_traced(x):
            return self._values(x)
        if self.ok.ndim:
            return jax.vmap(lambda member: member(x))(self)
        return slopes.differentiable(self, Expansion._values, x)

    def _values(self, x: Any) -> Any:
        values, passed = self._each(_checked, x)
        if not is_traced(passed) and self.ok.ndim == 0 and self.ok and not np.all(passed):
            point = np.asarray(x).reshape(-1, self.dim)[np.argmin(np.asarray(passed))]
            where = "the region, and its error estimate there misses the tolerance. Widen `radius` or move `center`."
            if not jax.device_get(self.region).in_domain(point):
                where = f"the model's domain, from {self.region.lower} to {self.region.upper}."
            raise AccuracyError(f"The point {point} is outside {where}{float64_advice()}")
        return values

    @in_float64
    def evaluate(self, x: Any) -> Any:
        """The series' values, with no check."""
        return self._each(_unchecked, self._points(x))[0]

    @in_float64
    def error(self, x: Any) -> Any:
        """The estimated error of the values at `x`, in their shape."""
        return self._each(_error, self._points(x))[0]

    def _points(self, x: Any) -> Any:
        return as_points(x, self.dim)

    def _each(self, function: Any, x: Any) -> Any:
        small = x.size * self.series.cost <= self.dim * _BLOCK // 8 and not self.ok.ndim
        values, passed = (_each_on_host if small else _each_compiled)(self, x, function)
        return values if is_traced(values) else jax.device_put(for_caller(values)), passed

    def __repr__(self) -> str:
        head = f"{type(self).__name__} of shape {self.shape}, {self.layout}"
        if is_traced(self) or self.ok.ndim:
            return f"{head}, batched or traced"
        worst = np.argmax(np.asarray(self.bound) / (np.asarray(self.tolerance) + 1e-30))
        center, radius = (
            np.array2string(np.asarray(a), precision=4, threshold=6) for a in (self.region.center, self.region.radius)
        )
        return (
            f"{head}\n  region: center {center}, radius {radius}\n"
            f"  error about {self.bound[worst]:.1e}, tolerance {self.tolerance[worst]:.1e}, ok={bool(self.ok)}"
        )

    def judged(self, initial: Series, atol: Any, hint: Any, sound: Any) -> tuple[Self, Array]:
        """With `tolerance`, `bound` and `ok` filled in; and by what factor each check misses the tolerance."""
        *verdict, misses = _judged(*known_values((self, initial)), atol, hint, sound)
        return dataclasses.replace(self, **dict(zip(("tolerance", "bound", "ok"), verdict, strict=True))), misses

    def compared(self, x: Array) -> tuple[Array, Array]:
        """The values `(points, outputs)`, and what each check's differ from them by."""
        values = self._outputs(self.series(x))
        return values, self._outputs(self.checks(x)) - values

    def probes(self) -> Array:
        """The points of the region at which values are judged."""
        return self.region.probes(max(128, 8 * self.layout.order) if self.dim == 2 else None)

    def derivative_probes(self) -> Array:
        """Those at which derivatives are. A lattice that closes has only its rounding to show."""
        return _few(self.probes()) if self.is_exact else self.probes()

    @property
    def is_exact(self) -> bool:
        """Whether the lattice closes, so that the series holds at every point."""
        return self.layout.closes

    def rounding_floor(self, initial: Series) -> Array:
        """For each output, the error that rounding at the scale of `f` on the region may leave."""
        own = self._outputs(abs(initial(_few(self.probes()))).max(0), 1)
        times = self.series.coefficients.shape[0] // len(own)
        return _ROUNDING[own.dtype.name] * namespace(own).tile(own, times)


class Expectation(Expansion):
    """E[f(X_t) | X_t0 = x] as a function of x. See `jd.expectation`."""

    @property
    def indices(self) -> np.ndarray:
        """The multi-index of each coefficient, shape `(terms, dim)`."""
        return self.series.lattice.indices.astype(int)

    @property
    @in_float64
    def coefficients(self) -> Array:
        """Shape `(terms, *shape)`: of powers of x − center, or of the orthonormal Hermite or Legendre polynomials."""
        return (
            self.monomial_coefficients() if self.layout.basis == "monomial" else self._shaped(self.series.coefficients)
        )

    @in_float64
    def monomial_coefficients(self) -> Array:
        """P(n, t) of equation (11) of Sugishita and Ohkubo: the coefficients of (x − center)ⁿ for n in `indices`."""
        if self.layout.basis == "legendre":
            raise ValueError(
                'An expansion in a box is not a polynomial in x. Solve with `basis="hermite"` or "monomial".'
            )
        return self._shaped(_monomials(self.series, self.region.center))

    def _shaped(self, coefficients: Array) -> Array:
        return for_caller(nan_unless(self.ok, coefficients).T.reshape(-1, *self.shape))


class Moments(Expansion):
    """The conditional mean and covariance as functions of the starting point. See `jd.moments`."""

    def _outputs(self, raw: Array, sign: int = -1) -> Array:
        dim, center = self.dim, self.region.center
        raw = raw.reshape(*raw.shape[:-1], -1, dim * (dim + 3) // 2)
        mean, (i, j) = raw[..., :dim], np.triu_indices(dim)
        covariance = raw[..., dim:] + sign * mean[..., i] * mean[..., j]
        outputs = namespace(raw, center).concatenate([mean + (center if sign < 0 else abs(center)), covariance], -1)
        return outputs.reshape(*raw.shape[:-2], -1)

    def default_atol(self, floor: Array, size: Array, hint: Array) -> Array:
        """A covariance is a difference of far larger moments, so its tolerance comes from the variances instead.

        `hint` says for each time and variable whether there is any variance.
        """
        xp, dim, (i, j) = namespace(floor, size, hint), self.dim, np.triu_indices(self.dim)
        floor, size = floor.reshape(len(hint), -1), size.reshape(len(hint), -1)
        spread = xp.sqrt(size[:, dim:][:, i == j])
        own = xp.minimum(floor[:, dim:], self.rtol * spread[:, i] * spread[:, j] * (i != j))
        return xp.concatenate([floor[:, :dim], xp.where(hint[:, i] & hint[:, j], own, floor[:, dim:])], 1).ravel()

    def _arranged(self, flat: Array) -> Any:
        values, places = super()._arranged(flat), np.zeros((self.dim, self.dim), int)
        places[np.triu_indices(self.dim)] = np.arange(self.dim, self.shape[-1])
        return values[..., : self.dim], values[..., np.maximum(places, places.T)]


def _each(u: Expansion, x: Array, function: Any) -> tuple[Any, Any]:
    """`function` on the points in blocks that bound the memory. A batch from `vmap` gives a leading axis."""
    if u.ok.ndim:
        return jax.vmap(lambda member: _each(member, x, function))(u)
    flat, block = x.reshape(-1, u.dim), max(64, _BLOCK // u.series.cost)
    if len(flat) <= block:
        values, passed = function(u, flat) if len(flat) else (flat[:, :1] * u.bound, np.ones(0, bool))
    else:
        blocks = jnp.pad(flat, ((0, -len(flat) % block), (0, 0)), "edge").reshape(-1, block, u.dim)
        results = jax.lax.map(lambda x: function(u, x), blocks)
        values, passed = (part.reshape(-1, *part.shape[2:])[: len(flat)] for part in results)
    return u._arranged(values.reshape(*x.shape[:-1], len(u.bound))), passed


_each_on_host, _each_compiled = on_host(_each, 2), jax.jit(_each, static_argnums=2)


def _unchecked(u: Expansion, x: Array) -> tuple[Array, Any]:
    return u._outputs(u.series(x)), np.ones(len(x), bool)


def _checked(u: Expansion, x: Array) -> tuple[Array, Array]:
    xp, values = namespace(x), u._outputs(u.series(x))

    def outside(u: Expansion, x: Array, values: Array) -> Array:
        return (_error(u, x)[0] <= xp.maximum(u.tolerance, u.rtol * abs(values))).all(-1) & u.region.in_domain(x)

    passed, known = (
        u.region.contains(x) | (xp.isinf(u.rtol) & u.region.in_domain(x)),
        without_derivatives((u, x, values)),
    )
    if xp is jnp:
        passed |= jax.lax.cond(_everywhere(passed), lambda *_: passed, outside, *known)
    elif not passed.all():
        passed |= outside(*known)
    if x.dtype == np.float32:
        passed &= _survives_float32(known[0])
    return nan_unless(u.ok & passed[:, None], values), passed


def _everywhere(flags: Array) -> Array:
    """Whether all hold, in every member of a `vmap` too, so that a branch on it remains a branch."""
    return equinox.internal.unvmap_all(flags.all())


def _gaps(u: Expansion, x: Array) -> tuple[Array, Array]:
    """The values, and their distance from each check's, shape `(checks, points, outputs)`."""
    values, differences = u.compared(x)
    gaps = SAFETY * abs(differences)
    return values, namespace(gaps).where(gaps >= 0, gaps, np.inf)


def _rounding(u: Expansion, x: Array) -> Array:
    precision = namespace(u).maximum(u.precision, 4 * np.finfo(x.dtype).eps)
    return precision * u._outputs(u.series(x, absolute=True), 1)


def _survives_float32(u: Expansion) -> Array:
    """Whether a result that was solved in float64 still meets its tolerance in a caller's float32 transformation."""
    x, eps = _few(u.probes()), np.finfo(np.float32).eps
    shifted = abs(u._outputs(u.series(x * (1 + eps))) - u._outputs(u.series(x)))
    return (
        (u.precision >= eps) | (u.bound + (_rounding(u, x) + shifted).max(0) <= u.tolerance).all() | jnp.isinf(u.rtol)
    )


def _error(u: Expansion, x: Array) -> tuple[Array, Array]:
    """The largest gap at each point and a few neighbours toward the region, since two curves also cross by chance."""
    shares, targets = np.array([0, 0.04, 0.09, 0.15], x.dtype), u.region.probes(4)[:4]
    error = each(lambda pair: _gaps(u, x + pair[0] * (pair[1] - x))[1].max(0), (shares, targets)).max(0)
    within = u.region.in_domain(x)
    if u.layout.basis == "legendre":
        within &= (abs(u.series.frame.coordinate("legendre", x.T)) <= 1 + 1e-5).all(0)
    return namespace(x).where(within[:, None], error + _rounding(u, x), np.inf), within


@on_host
def _judged(u: Expansion, initial: Series, atol: Any, hint: Any, sound: Any) -> tuple[Array, ...]:
    xp, x = namespace(u), u.probes()
    parts = math.ceil(len(x) * u.series.cost / (8 * _BLOCK))
    largest = lambda x: jax.tree.map(lambda a: abs(a).max(-2), _gaps(u, x))
    if parts == 1:
        size, bounds = largest(x)
    else:
        size, bounds = (a.max(0) for a in each(largest, x[np.resize(np.arange(len(x)), (parts, -(-len(x) // parts)))]))
    few = _few(x)
    if u.dim > 3 and u.layout.basis == "monomial":  # Points can't cover a ball of many dimensions.
        raw = SAFETY * _largest_on_ball(u.series.coefficients - u.checks.coefficients[0], u.series.lattice.indices)
        sizes = abs(u.series(few)).max(0)
        bounds = xp.maximum(bounds, u._outputs(sizes + raw, 1) - u._outputs(sizes, 1))
    bounds = bounds + _rounding(u, few).max(0)
    if is_promoted():  # The caller receives float32.
        bounds = bounds + np.finfo(np.float32).eps / 2 * size
    if atol is None:
        atol = u.rounding_floor(initial) if hint is None else u.default_atol(u.rounding_floor(initial), size, hint)
    lifted = xp.isinf(u.rtol)
    tolerance = atol + xp.where(lifted, 1e-4, u.rtol) * size
    misses = missed_by(bounds, tolerance).max(1)
    ok = sound & xp.isfinite(u.series.coefficients).all() & (lifted | (misses.max() <= 1))
    return tolerance, bounds.max(0), xp.asarray(ok), misses


def _few(x: Array) -> Array:
    return x[np.linspace(0, len(x) - 1, _FEW).astype(int)]


def _largest_on_ball(coefficients: Array, indices: np.ndarray) -> Array:
    """Bombieri's bound on the unit ball: for each degree, the norm of the coefficients over √multinomial."""
    degrees = indices.sum(1)
    rows, axes = np.nonzero(indices > 1)
    logs = np.bincount(rows, gammaln(indices[rows, axes] + 1.0), len(indices)) - gammaln(degrees + 1.0)
    weights = np.exp(logs)[:, None] * (degrees[:, None] == np.unique(degrees))
    return (matmul(coefficients**2, weights.astype(coefficients.dtype)) ** 0.5).sum(-1)


@jax.jit
def _monomials(series: Series, center: Array) -> Array:
    lattice, frame, indices = series.lattice, series.frame, series.lattice.indices
    if series.basis == "monomial":
        return series.coefficients * jnp.exp(-indices.astype(center.dtype) @ jnp.log(frame.scale))
    factors = np.column_stack(recurrence(series.basis, lattice.order)).astype(center.dtype)
    full = jnp.zeros((len(series.coefficients), *[lattice.order + 1] * lattice.dim), center.dtype)
    full = full.at[:, *indices.T].set(series.coefficients)
    for shift, scale in zip(center - frame.origin, frame.scale, strict=True):

        def step(pair: Any, factors: Any, shift: Array = shift, scale: Array = scale) -> Any:
            times_z = (shift * pair[1] + jnp.pad(pair[1][:-1], (1, 0))) / scale
            return (pair[1], factors[0] * times_z - factors[1] * pair[0]), pair[1]

        one = jnp.zeros(lattice.order + 1, center.dtype).at[0].set(1)
        (_, last), table = jax.lax.scan(step, (0 * one, one), factors)
        full = jnp.tensordot(full, jnp.concatenate([table, last[None]]), (1, 0), precision="highest")
    return full[:, *indices.T]
