"""What each face of the domain does to the paths, read from the coefficients on it and just inside it.

A face reflects, unless the noise across it vanishes there. Then a path stays for as long as the drift lets it, which
is for good if the inward drift vanishes too.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from .. import loops
from ..arrays import AnyArray
from ..model.dynamics import Dynamics
from ..model.equation import BackwardEquation
from ..tracing import compiling

# A box follows a face whose variance vanishes at least as fast as this power of the distance. On one that is steeper,
# its polynomials can't tell a path that stays from one that is reflected.
_LEAST_POWER = 0.45
_STEP_RATIO = 3  # A step changes a function this many times more than the stretches on either side of it do.
_NEAR_SHARE = 0.02  # of the way to the region. Further from a face than this, a box resolves any smooth change.
_NEGLIGIBLE = 1e-6  # A change of `f` by this share of its size is no step.
_RUNGS = 24  # distances from a face, evenly spaced in their logarithm, at which `f` is read
_POWER_SLACK = 0.05  # by which a power that is read from two distances may fall short of the true one
_BEYOND = np.array([3, 10])  # multiples of a sliver, so that a step at its edge has something to be compared with
_JUMP_DISTANCES = np.array(
    [0, 1e-6, 1e-3, 0.1, 1, 2, 10]
)  # shares of the way to the region, from which jumps are tried

Flags = Bool[Array | np.ndarray, "2 dim"]  # for the lower and the upper face of each axis


class Behaviour(NamedTuple):
    """All are false for a face at infinity, except `inert`."""

    inert: Flags  # Paths never press on it, so reflection there changes nothing and a clamp there is idle.
    silent: Flags  # No noise crosses it.
    holds: Flags  # A path on it stays for good.
    reached: Flags  # Paths from inside get there in a finite time.
    rests: Flags  # A share of the paths is on it at any later time.
    abrupt: Flags  # It keeps paths by coefficients that vanish too suddenly for a box.

    @staticmethod
    def without_faces(dim: int) -> Behaviour:
        return Behaviour(np.ones((2, dim), bool), *[np.zeros((2, dim), bool)] * (len(Behaviour._fields) - 1))


class _Face(NamedTuple):
    """Some points of one face."""

    points: Float[Array, "points dim"]
    axis: Array
    inward: Array  # 1 or −1
    depth: Array  # a distance into the domain, of the order of that to the region
    hair: Array  # the least distance that rounding leaves distinct

    def at(self, distance: Array) -> Float[Array, "points dim"]:
        return self.points.at[:, self.axis].add(self.inward * distance)


class _Profile(NamedTuple):
    """The inward drift or the variance across a face, at rising distances from it."""

    on: Float[Array, " points"]
    beside: Float[Array, " points"]  # a hair inside
    nearer: Float[Array, " points"]
    near: Float[Array, " points"]  # ten times as far
    deep: Float[Array, " points"]


@compiling.jit
def behaviour(equation: BackwardEquation, positions: Float[Array, "2 dim"], leak: Array) -> Behaviour:
    """`leak` is the noise that may pass for 0, as a share of that in the region: a clamp is often set at 1e-12."""
    eps = jnp.finfo(positions.dtype).eps

    def at_time(face: _Face, t: Array) -> Behaviour:
        def across(distance: Array) -> tuple[Array, Array]:
            drift, variance = equation.dynamics.continuous.marginals(t, face.at(distance))
            return face.inward * drift[:, face.axis], variance[:, face.axis]

        # Powers of the distance are read between two distances that are small, but far above rounding.
        near, nearer = 1e3 * face.hair + eps**0.4 * face.depth, 1e2 * face.hair + eps**0.4 * face.depth / 10
        distances = jnp.stack([0 * near, face.hair, nearer, near, face.depth])
        drift, variance = (_Profile(*values) for values in jax.vmap(across)(distances))
        drift_power, noise_power = (jnp.log10(profile.near / profile.nearer) for profile in (drift, variance))
        rounding = 8 * face.hair / face.depth
        slight_drift, slight_noise = (100 * eps + rounding) * jnp.abs(drift.deep), (leak + rounding) * variance.deep

        silent = ~(variance.on > slight_noise)  # A root of what rounding made negative is NaN.
        leads_inward = jnp.where(jnp.isfinite(drift.on), drift.on, drift.beside) > slight_drift
        # Feller's test: noise that vanishes slower than the distance gets there, unless the drift repels.
        by_noise = (noise_power < 2 - _POWER_SLACK) & (2 * drift.nearer * nearer < variance.nearer)
        reached = by_noise | ((drift.nearer < 0) & (drift_power < 1 - _POWER_SLACK))
        holds, sticky = silent & ~leads_inward, silent & (noise_power < 1 - _POWER_SLACK)
        sudden = (silent & (noise_power < _LEAST_POWER)) | (holds & reached & (drift.beside > 1e3 * slight_drift))
        inert = (variance.beside <= slight_noise) & (drift.beside >= -slight_drift) & ~sudden
        if equation.dynamics.jumps is not None:
            crosses, lands, leaves = _jumps_at(equation.dynamics, face, t)
            inert, holds, reached = inert & ~crosses, holds & ~leaves, reached | lands
        rests = reached & (holds | sticky)
        return Behaviour(inert.all(), silent.all(), holds.any(), reached.any(), rests.any(), sudden.any())

    def over_time(face: _Face) -> Behaviour:
        found = jax.vmap(lambda t: at_time(face, t))(equation.sample_times())
        return Behaviour(jnp.all(found.inert), jnp.all(found.silent), *map(jnp.any, found[2:]))

    found = _each_face(over_time, equation, positions)
    finite = jnp.isfinite(positions)
    return Behaviour(found.inert | ~finite, *(flags & finite for flags in found[1:]))


def _jumps_at(dynamics: Dynamics, face: _Face, t: Array) -> tuple[Array, Array, Array]:
    """Whether some jump would cross the face, whether one from inside can end on it, and whether one leads off it."""
    jumps, dtype = dynamics.jumps, face.points.dtype
    assert jumps is not None
    distances = face.depth * _JUMP_DISTANCES.astype(dtype)
    if dynamics.has_counts:
        face = face._replace(points=face.points.round())
        distances = jnp.arange(abs(jumps.table).max() + 1, dtype=dtype)
    leaps = lambda x: jumps.at(t, x, dynamics.params, jumps.rule())
    rates, sizes = jax.vmap(lambda distance: jax.vmap(leaps)(face.at(distance)))(distances)
    before, happens = distances[:, None, None, None], rates[:, :, None] > 0
    after = before + face.inward * sizes[..., face.axis]
    crosses = happens & (after < -8 * (face.hair + np.finfo(dtype).eps * before))
    lands = crosses | (happens & (after == 0) & dynamics.has_counts)
    return crosses.any(), lands[1:].any(), (happens & (after > 0))[0].any()


@compiling.jit
def hidden_values(equation: BackwardEquation) -> Flags:
    """Whether `f` or the discount rate has a value on a face, or within a sliver of it, that a box would overlook."""

    def differs(face: _Face) -> Array:
        shares = jnp.geomspace(face.hair / face.depth, 1, _RUNGS)
        values = _payoffs(equation, face, jnp.append(0, shares * face.depth))
        on_face, inside = values[0], values[1:]
        size = jnp.nan_to_num(jnp.abs(inside), posinf=0).max(0)
        # A box resolves a function that leaves its value on the face no faster than a square root does.
        allowed = jnp.where(shares < _NEAR_SHARE, 2 * jnp.sqrt(shares) + _NEGLIGIBLE, jnp.inf)
        return jnp.any(jnp.abs(inside - on_face[None]) > allowed[:, None, None] * size[None])

    return _each_face(differs, equation, equation.region.faces)


@compiling.jit
def hidden_steps(equation: BackwardEquation, slivers: Float[Array, "2 dim"]) -> Flags:
    """Whether `f` or the discount rate has a step that is nearer to a face than these distances.

    A step changes far more over one decade of the distance than over those around it. A power or a logarithm doesn't.
    """

    def has_step(face: _Face) -> Array:
        sliver = jnp.maximum(slivers[(face.inward < 0).astype(int), face.axis], face.hair)
        distances = jnp.geomspace(face.hair, sliver, _RUNGS)
        values = _payoffs(
            equation,
            face,
            jnp.concatenate([distances[:1], distances[:1], distances, sliver * _BEYOND.astype(sliver.dtype)]),
        )
        changes = jnp.abs(jnp.diff(values, axis=0))
        around = jnp.maximum(changes[:-4], changes[4:])
        return jnp.any(changes[2:-2] > _STEP_RATIO * around + _NEGLIGIBLE * jnp.abs(values).max(0, keepdims=True))

    return _each_face(has_step, equation, equation.region.faces)


def _payoffs(equation: BackwardEquation, face: _Face, distances: Array) -> Float[Array, "distances points outputs"]:
    """`f` and the discount rate at these distances from a face."""

    def at(distance: Array) -> Array:
        x = face.at(distance)
        return jnp.column_stack([jax.vmap(equation.observable)(x), equation.dynamics.at_each(equation.t0, x).discount])

    return jax.vmap(at)(distances)


def _each_face[Found](
    read: Callable[[_Face], Found], equation: BackwardEquation, positions: Float[AnyArray, "2 dim"]
) -> Found:
    """`read` of every face, with the axes of `positions`."""
    region, eps = equation.region, jnp.finfo(positions.dtype).eps
    center, lower, upper = region.center[None], positions[:1], positions[1:]
    near = region.probes(8)[:8] - center
    # The other coordinates take values both within the region and far from it.
    others = jnp.clip(center + jnp.concatenate([near, 1e3 * near, -1e3 * near]), lower, upper)
    depths = jnp.minimum(region.radius[None] + jnp.abs(center - positions), upper - lower) / 2

    def face(axis: Array, side: Array) -> Found:
        position, depth = positions[side, axis], depths[side, axis]
        hair = eps * (jnp.abs(position) + eps**0.5 * depth)
        return read(_Face(others.at[:, axis].set(position), axis, (1 - 2 * side).astype(depth.dtype), depth, hair))

    sides = lambda axis: jax.vmap(lambda side: face(axis, side))(np.arange(2))
    return jax.tree.map(jnp.transpose, loops.map(sides, jnp.arange(equation.dim), batch_size=16))
