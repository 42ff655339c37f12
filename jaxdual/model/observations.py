"""How a row of data depends on the hidden state."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, PyTree

from ..arrays import AnyArray, Scalar, namespace, real_dtype
from ..tracing.mistakes import explained
from ..tracing.program import Program, trace
from .dynamics import State
from .sde import SDE, Field

Entries = Float[AnyArray, " width"]  # a number for each entry of a row
LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
_LEAST_VARIANCE = 0.25  # of a count, where a normal law stands in for Poisson's. A rate of 0 would make it exact.


class Observation(eqx.Module):
    """The law of one row of data, given the state at its time. Rows are independent given the states."""

    demand: ClassVar[str] = "finite"  # what `admits` asks of the data

    @abc.abstractmethod
    def staged(self, sde: SDE, width: int) -> Self:
        """With its functions checked and traced, for a staged model and rows of so many entries."""

    @abc.abstractmethod
    def log_densities(self, y: Entries, t: Scalar, x: State, params: PyTree) -> Float[Array, " parts"]:
        """One for each entry, or else one for the whole row."""

    def width(self, sde: SDE) -> int | None:
        """How many entries a row has, if that doesn't depend on the data."""
        return None

    def admits(self, ys: Float[AnyArray, "rows width"]) -> Bool[AnyArray, "rows width"]:
        return namespace(ys).isfinite(ys)

    def log_density(self, y: Entries, seen: Bool[AnyArray, " width"], t: Scalar, x: State, params: PyTree) -> Array:
        """Of the entries that are `seen`. A state at which it is undefined can't have given them."""
        parts = self.log_densities(y, t, x, params)
        total = jnp.sum(jnp.where(seen if parts.shape == seen.shape else seen.all(), parts, 0))
        return jnp.where(jnp.isnan(total), -jnp.inf, total)


class WithMoments(Observation):
    """Independent entries, each with a known mean and standard deviation."""

    mean: Field

    @abc.abstractmethod
    def moments(self, t: Scalar, x: State, params: PyTree) -> tuple[Entries, Entries]:
        """The mean and the standard deviation of each entry."""

    def width(self, sde: SDE) -> int:
        return _staged(self.mean, "observation", sde, None).output_shapes.size


class Gaussian(WithMoments):
    """y = mean(t, x, params) + scale(t, x, params) × a standard normal."""

    scale: Field

    def staged(self, sde: SDE, width: int) -> Self:
        mean, scale = _staged(self.mean, "mean", sde, width), _staged(self.scale, "scale", sde, width)
        return dataclasses.replace(self, mean=mean, scale=scale)

    def moments(self, t: Scalar, x: State, params: PyTree) -> tuple[Entries, Entries]:
        return self.mean(t, x, params), jnp.abs(self.scale(t, x, params))

    def log_densities(self, y: Entries, t: Scalar, x: State, params: PyTree) -> Float[Array, " parts"]:
        mean, scale = self.moments(t, x, params)
        is_defined = jnp.isfinite(mean) & (scale > 0)
        mean, scale = jnp.where(is_defined, mean, y), jnp.where(is_defined, scale, 1)
        return jnp.where(is_defined, -(((y - mean) / scale) ** 2) / 2 - jnp.log(scale) - LOG_ROOT_TWO_PI, -jnp.inf)


class Exact(Gaussian):
    """The whole state without noise, which is what data are if no observation is given."""

    def __init__(self, mean: Field = lambda t, x, p: x, scale: Field = lambda t, x, p: 0.0) -> None:
        self.mean, self.scale = mean, scale


class Poisson(WithMoments):
    """Counts. A negative rate counts as 0."""

    demand = "a count: a whole number that is not negative"

    def staged(self, sde: SDE, width: int) -> Self:
        return dataclasses.replace(self, mean=_staged(self.mean, "rate", sde, width))

    def admits(self, ys: Float[AnyArray, "rows width"]) -> Bool[AnyArray, "rows width"]:
        return (ys >= 0) & (ys % 1 == 0)

    def moments(self, t: Scalar, x: State, params: PyTree) -> tuple[Entries, Entries]:
        rate = self.mean(t, x, params)
        return rate, jnp.sqrt(jnp.maximum(rate, 0) + _LEAST_VARIANCE * jnp.exp(-jnp.maximum(rate, 0) / _LEAST_VARIANCE))

    def log_densities(self, y: Entries, t: Scalar, x: State, params: PyTree) -> Float[Array, " parts"]:
        rate = self.mean(t, x, params)
        safe = jnp.where(rate > 0, rate, 1)
        return jnp.where(rate > 0, y * jnp.log(safe) - safe - jax.lax.lgamma(y + 1), jnp.where(y == 0, 0, -jnp.inf))


class Density(Observation):
    """Any log density."""

    function: Callable[[Any, Any, Any, PyTree], Any]

    def staged(self, sde: SDE, width: int) -> Self:
        def checked(y: Entries, t: Array, x: State, params: PyTree) -> Array:
            with explained("The observation's log density"):
                value = jnp.asarray(self.function(y, t, sde.rim.wrapped(x), params), x.dtype)
            if value.shape not in ((), (1,), (width,)):
                raise ValueError(
                    f"The observation's log density must return a number, or one for each of a row's {width} entries, "
                    f"got shape {value.shape}."
                )
            return value.reshape(-1)

        return dataclasses.replace(self, function=trace(checked, np.zeros(width, real_dtype()), *_arguments(sde)))

    def log_densities(self, y: Entries, t: Scalar, x: State, params: PyTree) -> Float[Array, " parts"]:
        return self.function(y, t, x, params)


def _arguments(sde: SDE) -> tuple[np.ndarray, np.ndarray, PyTree]:
    return np.zeros((), real_dtype()), np.zeros(sde.dim, real_dtype()), sde.params


def _staged(function: Field, name: str, sde: SDE, width: int | None) -> Program:
    """The function traced, with a vector for its result."""

    def checked(t: Array, x: State, params: PyTree) -> Entries:
        with explained(f"The `{name}` function"):
            value = jnp.asarray(function(t, sde.rim.wrapped(x), params), x.dtype)
        if value.ndim > 1 or (width is not None and value.size not in (1, width)):
            wanted = "a vector" if width is None else f"one for each of a row's {width} entries"
            raise ValueError(f"The `{name}` function must return a number or {wanted}, got shape {value.shape}.")
        return jnp.broadcast_to(value.reshape(-1), (width or value.size,))

    return trace(checked, *_arguments(sde))
