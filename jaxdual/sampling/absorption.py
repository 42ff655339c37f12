"""How a step ends on an absorbing face.

A path may cross a face and come back within one step. Overlooking that moves the face out by 0.58 σ√h, an error that
falls only as the root of the step. So a Brownian bridge between the two ends decides it, as in Gobet's scheme.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from ..model.dynamics import State, covariance_of
from ..model.sde import SDE
from .faces import ends


class Landing(NamedTuple):
    """What became of one step."""

    is_stopped: Bool[Array, ""]  # before it or during it
    state: State  # where, if so
    share: Float[Array, ""]  # of the step that had passed by then, or 1


def absorbing_faces(sde: SDE) -> int:
    """How many there are. A step takes one more normal for each."""
    return int(sde.rim.absorbing.sum())


def landing(sde: SDE, t: Array, h: Array, x: State, y: State, normals: Float[Array, "pieces width"]) -> Landing:
    """For a step from `x` to `y`, which may lie beyond a face.

    The bridge may be drawn in several pieces, with the `normals` of a path that takes as many steps. That leaves its
    law as it is, and makes the two paths stop together far more often (Giles).
    """
    sides, axes = np.nonzero(sde.rim.absorbing)
    faces, inward, noise = ends(sde)[sides, axes], (1 - 2 * sides).astype(x.dtype), sde.noise_at(t, x)
    covariance, pieces = covariance_of(noise), len(normals)
    before, after = inward * (x[axes] - faces), inward * (y[axes] - faces)

    across = (jnp.diag(noise) if noise.ndim == 1 else noise)[axes] * inward[:, None] * jnp.sqrt(h / pieces)
    kicks = (normals[:, None, : noise.shape[-1]] * across[None]).sum(-1)
    later = before[None] + jnp.cumsum((after - before)[None] / pieces + kicks - kicks.mean(0, keepdims=True), 0)
    sooner, spread = jnp.concatenate([before[None], later[:-1]]), (across**2).sum(1)[None]
    chances = jnp.where(spread > 0, jnp.exp(-2 * sooner * later / spread), 0)
    is_met = (after <= 0) | (jax.scipy.special.ndtr(normals[:, -len(axes) :]) < chances).any(0)

    shares = before / (before + abs(after))
    is_first = np.arange(len(axes)) == jnp.argmin(jnp.where(is_met, shares, jnp.inf))
    own = lambda values: jnp.where(is_first.reshape(-1, *[1] * (values.ndim - 1)), values, 0).sum(0)
    # The other variables are where they would be by then, given how far the noise had to go to reach the face.
    between, column = x + own(shares) * (y - x), own(covariance[axes])
    is_across = own(np.eye(sde.dim, dtype=x.dtype)[axes]) > 0
    variance, missing = jnp.where(is_across, column, 0).sum(), own(faces - between[axes])
    state = jnp.where(is_across, own(faces), between + column * jnp.where(variance > 0, missing / variance, 0))
    was_stopped = (before <= 0).any()
    return Landing(
        is_stopped=was_stopped | is_met.any(),
        state=jnp.where(was_stopped, x, sde.rim.wrapped(jnp.clip(state, *ends(sde)))),
        share=jnp.where(was_stopped, 0, jnp.where(is_met.any(), own(shares), 1)),
    )
