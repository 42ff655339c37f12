"""How the coefficients go with the distance from each face, which decides how a solution goes there."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ..arrays import AnyArray
from ..model.equation import BackwardEquation
from ..model.region import Vector
from ..tracing import compiling
from .faces import Behaviour, Flags

PerFace = Float[AnyArray, "2 dim"]

_NEAR = 0.55  # Powers are read at this power of the rounding unit from a face: far above rounding, and yet very near.
_SLACK = 0.02  # by which a power that is read may miss the true one
_ROUNDINGS = 100  # An inward drift on a wall that is below so many roundings of that inside counts as none.
_PLACES = 16  # along each of a wall's axes, at which that is read
INWARD = np.array([[1], [-1]], np.int8)


class Powers(NamedTuple):
    """Beside each face, at a small distance d, where the inward drift is a and the variance σ²."""

    pull: PerFace  # 2 a d / σ². The scale function goes as d to the power 1 − pull.
    noise: PerFace  # the power of d that σ² goes as
    speed: PerFace  # |a|
    variance: PerFace

    def takes(self, behaviour: Behaviour, absorbing: Flags) -> Flags:
        """The faces that keep the paths that come to them, whether in a finite time or only in the limit."""
        return (behaviour.holds | absorbing) & (behaviour.reached | (self.pull < 1 - _SLACK))

    @property
    def is_logarithmic(self) -> Flags:
        """Whether the noise vanishes in proportion to the distance or faster, so that the face is infinitely far."""
        return self.noise > 2 - _SLACK


@compiling.jit
def closed_walls(equation: BackwardEquation, knots: Float[AnyArray, "dim knots"]) -> Flags:
    """For the first and the last knot of each axis, whether the drift nowhere and never leads away from that wall."""
    dim, count = knots.shape
    found, others = [], list(knots[:, :: max(count // _PLACES, 1)])
    for axis in range(dim):
        layers = [knots[axis, np.array([0, -1, count // 2])] if i == axis else other for i, other in enumerate(others)]
        x = jnp.moveaxis(jnp.stack(jnp.meshgrid(*layers, indexing="ij"), -1), axis, 0).reshape(-1, dim)
        drift = jax.vmap(lambda t, x=x: equation.dynamics.at_each(t, x).drift, out_axes=1)(equation.sample_times())
        drift = drift[..., axis].reshape(3, -1)
        slight = _ROUNDINGS * jnp.finfo(knots.dtype).eps * abs(drift[2]).max()
        found.append(~(INWARD.astype(knots.dtype) * drift[:2] > slight).any(1))
    return jnp.stack(found, 1)


@compiling.jit
def powers(equation: BackwardEquation, base: Vector, lengths: Vector) -> Powers:
    """On the lines along the axes through `base`, averaged over the time. Where there is no face they mean nothing."""
    dim, dtype, inward = equation.dim, base.dtype, INWARD.astype(base.dtype)
    faces = jnp.where(jnp.isfinite(equation.region.faces), equation.region.faces, base[None])
    near = float(np.finfo(dtype).eps) ** _NEAR * jnp.maximum(lengths[None], abs(faces))
    positions = jnp.stack([faces + inward * near, faces + 2 * inward * near])
    points = jnp.where(np.eye(dim, dtype=bool)[None, None], positions[..., None], base[None, None, None])

    def at(t: AnyArray) -> tuple[Array, Array]:
        found = equation.dynamics.continuous.marginals(t, points.reshape(-1, dim))
        return jax.tree.map(lambda part: jnp.diagonal(part.reshape(2, 2, dim, dim), axis1=2, axis2=3), found)

    drift, variance = (part.mean(0) for part in jax.vmap(at)(equation.sample_times()))
    distances = abs(positions - faces[None])
    power = jnp.log(variance[1] / variance[0]) / jnp.log(distances[1] / distances[0])
    return Powers(2 * inward * drift[0] * distances[0] / variance[0], power, abs(drift[0]), variance[0])
