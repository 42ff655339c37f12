"""A request for an expectation, checked and traced."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arguments import as_real, per_axis, real_dtype
from ..errors import is_traced
from ..program import Program, numbers, trace
from ..sde import SDE
from .derivatives import without_derivatives
from .host import namespace
from .region import Region


class Problem(eqx.Module):
    """`model(t, x, params)` returns the Itô drift, the noise and the discount rate; `observable(x)` a flat vector."""

    model: Program
    params: tuple[Any, ...]
    observable: Any  # a Program, or None where only the model matters
    t0: Array
    times: Array
    clock_error: Array  # how far rounding may have moved the times, as a share of the time elapsed
    region: Region
    finite: tuple[bool, ...] = eqx.field(static=True)  # for each time; all true if they are traced
    discounted: bool = eqx.field(static=True)
    bounded: bool = eqx.field(static=True)  # whether the model states a domain

    @property
    def dim(self) -> int:
        return self.region.center.shape[-1]

    @property
    def varies(self) -> bool:
        """Whether the model reads the time."""
        return self.model.reads_first

    def bare(self) -> "Problem":
        """Without the observable and the earlier times, so that what is compiled for it serves any of them."""
        last = namespace(self.times).max(self.times, keepdims=True)
        return dataclasses.replace(self, observable=None, times=last, finite=(all(self.finite),))

    def sample_times(self) -> Array:
        """Times at which to read the model. They are unevenly spaced, so that no period hides between them."""
        if not self.varies:
            return self.t0[None]
        return self.t0 + np.linspace(0, 1, 17, dtype=self.t0.dtype) ** 1.1 * (self.times.max() - self.t0)

    def coefficients(self, t: Any, x: Array) -> tuple[Array, Array, Array]:
        """Drift, covariance and discount rate at points of shape `(n, dim)`."""
        drift, noise, rate = jax.vmap(lambda x: self.model(t, x, self.params))(x)
        if noise.ndim == 2:
            return drift, noise[..., None] ** 2 * np.eye(self.dim, dtype=noise.dtype), rate
        return drift, jnp.sum(noise[:, :, None] * noise[:, None], -1), rate

    def marginals(self, t: Any, x: Array) -> tuple[Array, Array]:
        """Drift and the covariance's diagonal at points of shape `(n, dim)`."""
        drift, noise, _ = jax.vmap(lambda x: self.model(t, x, self.params))(x)
        return drift, jnp.sum(noise.reshape(*x.shape, -1) ** 2, -1)

    def drift_jacobian(self, t: Any, x: Array) -> Array:
        """At one point, by a finite difference, since JAX can't differentiate every function that it can run."""
        steps = np.finfo(x.dtype).eps ** 0.5 * (self.region.radius + jnp.abs(x))
        drifts, _ = self.marginals(t, x[None] + steps[None] * np.eye(self.dim + 1, self.dim, dtype=x.dtype))
        return (drifts[:-1] - drifts[-1:]).T / steps[None]


def pose(
    sde: SDE, f: Callable[[Array], Any], t: Any, t0: Any, center: Any, radius: Any, discount: Any
) -> tuple[Problem, tuple[int, ...]]:
    """The checked problem, and the shape of its answer at one point."""
    if not isinstance(sde, SDE):
        raise TypeError(f"`sde` must be a jd.SDE, got {sde!r:.80}.")
    if not callable(f):
        raise TypeError(f"`f` must be a function of the state, such as `lambda x: x[0] ** 2`, got {f!r:.80}.")
    times, t0 = _unrounded(t, "t", finite=False), _unrounded(t0, "t0")
    if times.ndim > 1 or times.size == 0 or t0.ndim:
        raise ValueError(f"`t` must be a number or a 1-D array, and `t0` a number; got {times.shape} and {t0.shape}.")
    if not is_traced(times, t0) and not np.all(times >= t0):
        raise ValueError(f"`t` must not be NaN or before `t0` = {t0} (a negative time), got {times}.")
    params = sde.checked_params()
    time, state, shapes = np.zeros((), real_dtype()), np.zeros(sde.dim, real_dtype()), []
    rate = (
        discount if callable(discount) else lambda t, x, p: as_real(0.0 if discount is None else discount, "discount")
    )

    def model(t: Array, x: Array, params: Any) -> tuple[Array, Array, Array]:
        at, killing = sde._with(params=params), jnp.asarray(rate(t, x, params), x.dtype)
        if killing.size != 1:
            raise ValueError(f"`discount` must be a number, or return one, got shape {killing.shape}.")
        return at.ito_drift_at(t, x), at.noise_at(t, x), killing.reshape(())

    def observable(x: Array) -> Array:
        value = f(x)
        if value is None or isinstance(value, dict) or jnp.iscomplexobj(value := jnp.asarray(value)) or not value.size:
            raise TypeError(f"`f` must return a real number or array, or a list of them, got {value!r:.80}.")
        shapes.append(value.shape)
        return value.astype(x.dtype).ravel()

    program = trace(model, time, state, params).without_assertions(on=slice(2))
    problem = Problem(
        program,
        tuple(numbers(params)),
        trace(observable, state).without_assertions(on=slice(1)),
        *_clock(t0, times.reshape(-1), program.reads_first),
        _region(sde, center, radius),
        (True,) * times.size if is_traced(times) else tuple(np.isfinite(times).reshape(-1).tolist()),
        discount is not None,
        bool(np.isfinite(sde.domain).any()),
    )
    if not all(problem.finite) and (problem.varies or problem.discounted):
        raise ValueError("`t=inf` needs a model that doesn't depend on time, and no `discount`.")
    return problem, times.shape + shapes[0]


def _unrounded(value: Any, name: str, finite: bool = True) -> Any:
    """A known time stays in float64 until the start is subtracted: float32 cuts a year like 2024 into whole hours."""
    if is_traced(value):
        return as_real(value, name)
    with jax.enable_x64(True):
        return as_real(value, name, finite=finite)


def _clock(t0: Any, times: Any, varies: bool) -> tuple[Any, Any, Any]:
    """The start, the end times and `clock_error`. Time starts at 0 for a model that doesn't read it."""
    dtype, xp = real_dtype(), namespace(t0, times)
    if xp is np:
        elapsed = (times - t0).astype(dtype)
    else:
        elapsed = (times - t0.astype(dtype)) - (0 if is_traced(t0) else (t0 - t0.astype(dtype)).astype(dtype))
    # A time is rounded if the model reads it, or if it arrives traced. That matters only with a start far from 0.
    rounded = varies or xp is jnp
    # An end that equals the start may have been rounded to it, and is judged as if a unit of time had passed.
    shares = (
        np.finfo(dtype).eps / 2 * abs(t0.astype(dtype)) / xp.where(elapsed > 0, elapsed, 1 if xp is jnp else np.inf)
    )
    error = without_derivatives(rounded * shares.max().astype(dtype))
    return (t0.astype(dtype), times.astype(dtype), error) if varies else (np.zeros((), dtype), elapsed, error)


def _region(sde: SDE, center: Any, radius: Any) -> Region:
    center, radius = per_axis(center, sde.dim, "center"), per_axis(radius, sde.dim, "radius")
    region = Region(center, radius, *np.asarray(sde.domain, real_dtype()))
    if not is_traced(radius) and np.any(radius <= 0):
        raise ValueError(f"`radius` must be positive, got {radius}.")
    if not is_traced(region) and not region.contains(np.clip(center, region.lower, region.upper)):
        raise ValueError(f"The region about `center` {center} with `radius` {radius} misses the domain {sde.domain}.")
    return region
