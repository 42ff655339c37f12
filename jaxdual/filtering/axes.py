"""One axis of a grid: evenly spaced nodes, and how a function is read between them and differentiated.

A function is taken to be the sum of its values times a sinc kernel under a Gaussian window (Wei's discrete singular
convolution). That is as accurate as a Fourier series, but local, so errors stay small beside a law's own tail.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ..arrays import AnyArray, namespace, real_dtype

_WINDOW = 3.0  # its standard deviation, in nodes. A wider one resolves shorter waves, and a narrower one deeper tails.

# Each map and its inverse, for NumPy or JAX.
_MAPS: dict[str, tuple[Callable, Callable]] = {
    "linear": (lambda xp, z: z, lambda xp, u: u),
    "root": (lambda xp, z: z**2, lambda xp, u: xp.sqrt(u)),
    "logarithm": (lambda xp, z: xp.exp(z), lambda xp, u: xp.log(u)),
    "arcsine": (lambda xp, z: xp.sin(z) ** 2, lambda xp, u: xp.arcsin(xp.sqrt(u))),
    "logit": (lambda xp, z: (1 + xp.tanh(z / 2)) / 2, lambda xp, u: xp.log(u) - xp.log1p(-u)),
}


class Stretch(NamedTuple):
    """The coordinate z in which nodes are even: x = origin + length × map(z). It makes the noise about uniform."""

    map: str = "linear"
    origin: float = 0.0
    length: float = 1.0

    def position(self, z: AnyArray) -> AnyArray:
        return self.origin + self.length * _MAPS[self.map][0](namespace(z), z)

    def coordinate(self, x: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return _MAPS[self.map][1](np, (x - self.origin) / self.length)


class Operators(NamedTuple):
    """Matrices that act on a function's values at the nodes, per unit of their spacing."""

    slope: Float[Array, "nodes nodes"]
    bend: Float[Array, "nodes nodes"]  # the second derivative
    ripple: Float[Array, "nodes nodes"]  # what is too short for the other two


class Axis(eqx.Module):
    """Nodes at the middles of `size` equal cells between two walls. The *place* of the first node is 0.

    The `walls` are given in the coordinate of the stretch. Each reflects, whether it is a face of the domain or only
    lies where paths seldom go: a wall that dropped paths would put a step into functions that are smooth otherwise.

    Attributes:
        is_free: for each wall, 1 if it may be moved, and 0 if it is a face.
    """

    walls: tuple[float, float]
    is_free: tuple[float, float]
    size: int = eqx.field(static=True)
    stretch: Stretch = eqx.field(static=True)

    @property
    def places(self) -> Float[Array, " nodes"]:
        return jnp.arange(self.size, dtype=real_dtype())

    def position(self, place: Array) -> Array:
        low, high = self.walls
        return jnp.asarray(self.stretch.position(low + (high - low) * (place + 0.5) / self.size))

    def spacing(self, place: Array) -> Array:
        """The derivative of the position by the place."""
        return jax.jvp(self.position, (place,), (jnp.ones_like(place),))[1]

    def place(self, x: Array) -> Array:
        """The inverse of `position`."""
        (low, high), stretch = self.walls, self.stretch
        z = _MAPS[stretch.map][1](jnp, (x - stretch.origin) / stretch.length)
        return (z - low) / (high - low) * self.size - 0.5

    def operators(self) -> Operators:
        def of(kernel: Callable[[np.ndarray], np.ndarray], at_zero: float) -> Array:
            def between(others: np.ndarray) -> np.ndarray:
                d = others[None] - np.arange(self.size)[:, None]
                values = np.where(d % 2, -1, 1) * np.exp(-((d / _WINDOW) ** 2) / 2) * kernel(np.where(d == 0, 1.0, d))
                return np.where(d == 0, at_zero, values).astype(real_dtype())

            return self._with_images(between)

        peak = 1 / (_WINDOW * math.sqrt(2 * math.pi))
        return Operators(
            slope=of(lambda d: -1 / d, 0),
            bend=of(lambda d: -2 / d**2 - 2 / _WINDOW**2, -(math.pi**2) / 3 - 1 / _WINDOW**2),
            ripple=of(lambda d: peak + 0 * d, peak),
        )

    def reading(self, places: Float[Array, " points"]) -> Float[Array, "points nodes"]:
        """The weights that give a function at these places from its values at the nodes."""
        nearest = jnp.round(jax.lax.stop_gradient(places))[:, None]
        fraction = places[:, None] - nearest
        sine, sinc = jnp.sin(jnp.pi * fraction) / jnp.pi, jnp.sinc(fraction)

        def between(others: np.ndarray) -> Array:
            whole = nearest - others.astype(places.dtype)[None]
            sign = 1 - 4 * (whole / 2 - jnp.floor(whole / 2))
            kernel = jnp.where(whole == 0, sinc, sign * sine / jnp.where(whole == 0, 1, whole + fraction))
            return kernel * jnp.exp(-(((whole + fraction) / _WINDOW) ** 2) / 2)

        return self._with_images(between)

    def _with_images(self, between: Callable[[np.ndarray], AnyArray]) -> Array:
        """A function is even about a wall, so each node also stands for its images beyond the two."""
        nodes = np.arange(self.size)
        return jnp.asarray(between(nodes) + between(-1 - nodes) + between(2 * self.size - 1 - nodes))
