"""What a path does at a face of the domain.

An absorbing face is met in `absorption.py`. For the others, the stepper's variable is *free*: it may lie beyond a
face, and the state is then on the face. What becomes of an overshoot depends on the model at the face.

- Where there is noise, the overshoot is mirrored.
- Where the noise vanishes and the drift points outwards, it is dropped, and the drift holds the path on the face.
- Where the noise vanishes otherwise, as at 0 for square-root noise, the true process needs no push, and mirroring would
  add one that shrinks very slowly with the step. The overshoot is kept as a debt that the drift pays off: the full
  truncation of Lord, Koekkoek and van Dijk. If the drift vanishes too, the debt is never paid and the path is held.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from ..arrays import AnyArray, beside, real_dtype
from ..model.dynamics import State
from ..model.sde import SDE
from ..tracing.tracers import in_any_member
from .layout import Parts, join, split

# A step moves a path by under 7 standard deviations, since no normal is larger than 6.76.
_REACH = 7
_ROUNDINGS = 16  # A distance or a drift of fewer roundings than this can't be told from 0.
# Noise is taken to vanish like a root if, 1,024 times nearer to the face, it is 4 times as large as linear noise would
# be. That holds for powers of the distance below 0.8.
_NEARER, _ROOT_EXCESS = 1024, 4


def has_faces(sde: SDE) -> bool:
    """Whether the domain is bounded on any side."""
    return bool(np.isfinite(sde.faces).any())


def ends(sde: SDE) -> Float[np.ndarray, "2 dim"]:
    """The lower and upper faces in the working precision."""
    return sde.faces.astype(real_dtype())


def in_domain(sde: SDE, points: Float[AnyArray, "... dim"]) -> Bool[Array, "..."]:
    """Whether each point lies in the model's domain."""
    lower, upper = ends(sde)
    return ((points >= beside(points, lower)) & (points <= beside(points, upper))).all(-1)


def inside(sde: SDE, free: Parts) -> Float[Array, "... dim"]:
    """The state: the free variable cut to the domain."""

    def cut(y: Array, low: np.ndarray, high: np.ndarray) -> Array:
        low, high = beside(y, low), beside(y, high)
        y = jnp.where(y < low, low, y) if np.isfinite(low).any() else y
        return jnp.where(y > high, high, y) if np.isfinite(high).any() else y

    return join(jax.tree.map(cut, free, *map(split, ends(sde))))


def clearance(sde: SDE, x: Float[Array, "... dim"]) -> Float[Array, "... dim"]:
    """The distance along each axis to the nearer face."""
    lower, upper = ends(sde)
    return jnp.minimum(x - beside(x, lower), beside(x, upper) - x)


def noise_sizes(sde: SDE, t: Array, x: State) -> State:
    """The size of the noise along each axis."""
    return jnp.abs(sde.noise_at(t, x)).reshape(sde.dim, -1).sum(1)


def ito_drift(sde: SDE, t: Array, x: State) -> State:
    """The Itô drift. On a face the Stratonovich correction B ∂B can be 0 times ∞, so there its limit is taken."""
    needs_limit = sde.calculus == "stratonovich" and has_faces(sde)
    return sde.ito_drift_at(t, just_inside(sde, x) if needs_limit else x)


def meet_faces(sde: SDE, t: Array, free: Parts) -> Parts:
    """The free variable after a step, with each overshoot mirrored, dropped or kept, and each turn taken off."""
    if sde.rim.periodic.any():
        free = split(sde.rim.wrapped(join(free)))
    if not has_faces(sde):
        return free
    # Most steps take no path of a chunk across a face, and then the model need not be read there.
    beyond = jax.tree.map(lambda y, low, high: jnp.any((y < low) | (y > high)), free, *map(split, ends(sde)))
    crossed = in_any_member(jax.tree.reduce(jnp.logical_or, beyond))
    return jax.lax.cond(crossed, lambda free: _settle(sde, t, free), lambda free: free, free)


def without_artefacts(sde: SDE, t: Array, h: Array, free: Parts) -> State:
    """Where the true process may be instead, if steps of length `h` put the path near a face where it seldom is.

    Shorter steps remove these two artefacts so slowly that comparing two steps doesn't show them. A path rests on a
    face while it pays off a debt, where the true process is about as far inside. And a strong drift towards a face
    holds the true process in a layer that is thinner than one step, while the mirrored path bounces.
    """
    (lower, upper), x = ends(sde), inside(sde, free)
    debt, push, kick = x - join(free), ito_drift(sde, t, x) * h, noise_sizes(sde, t, x) * jnp.sqrt(h)
    paying = push * debt > _ROUNDINGS * np.finfo(x.dtype).eps * debt**2
    ahead = jnp.where(push < 0, lower, upper)
    bouncing = (2 * jnp.abs(push) > kick) & (jnp.abs(ahead - x) < jnp.abs(push) + 2 * kick)
    return jnp.clip(jnp.where(paying, x + debt, jnp.where(bouncing, ahead, x)), lower, upper)


def near_root(sde: SDE, t: Array, h: Array, x: State) -> Bool[Array, ""]:
    """Whether the path is on a face without noise, or within a step of one where the noise vanishes like a root."""
    lower, upper = ends(sde)
    face = jnp.where(x - lower < upper - x, lower, upper)
    distance, noise = clearance(sde, x), noise_sizes(sde, t, x)

    def along(axis: AnyArray) -> Array:
        noise_at = lambda y: noise_sizes(sde, t, x.at[axis].set(y))[axis]
        nearer = noise_at(face[axis] + (x[axis] - face[axis]) / _NEARER)
        silent = noise_at(face[axis]) <= nearer / 2
        is_root = nearer >= _ROOT_EXCESS * noise[axis] / _NEARER
        return silent & is_root & (distance[axis] <= _REACH * noise[axis] * jnp.sqrt(h))

    return jax.vmap(along)(np.flatnonzero(np.isfinite(sde.faces).any(0))).any()


def _settle(sde: SDE, t: Array, free: Parts) -> Parts:
    face = inside(sde, free)
    noise = noise_sizes(sde, t, face)
    # Rounding can leave a trace of noise on a face other than 0, as in sin πx at 1. It is less than just inside.
    exact = np.isin(sde.faces, (0, -np.inf, np.inf)).all()
    silent = noise <= (0 if exact else noise_sizes(sde, t, just_inside(sde, face)) / 2)

    def meet(y: Array, low: np.ndarray, high: np.ndarray, x: Array, drift: Array, silent: Array) -> Array:
        if not np.isfinite(np.stack([low, high])).any():
            return y
        mirrored = 2 * x - y
        if np.any(boxed := np.isfinite(high - low)):  # Between two faces, repeated mirroring is a triangular wave.
            base, period = np.where(boxed, low, 0), np.where(boxed, 2 * (high - low), 1)
            folded = base + jnp.abs(y - base - period * jnp.round((y - base) / period))
            mirrored = jnp.where(boxed, folded, mirrored)
        pushed_out = drift * (x - y) < 0
        return jnp.where(x == y, y, jnp.where(silent, jnp.where(pushed_out, x, y), mirrored))

    return jax.tree.map(meet, free, *map(split, (*ends(sde), face, ito_drift(sde, t, face), silent)))


def just_inside(sde: SDE, x: State) -> State:
    """`x`, moved off any face that it is on by a few roundings. Off 0 it moves so little that the square is normal."""
    lower, upper = ends(sde)
    limits = np.finfo(x.dtype)
    nudge = _ROUNDINGS * limits.eps * jnp.abs(x) + limits.tiny**0.5
    return jnp.where(x <= lower, x + nudge, jnp.where(x >= upper, x - nudge, x))
