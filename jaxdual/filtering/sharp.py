"""Updates the masses on a grid by an entry whose noise is narrower than a cell, or 0.

The density is read between the nodes, at the points of a Gauss–Hermite rule about the entry. Each point's mass is then
spread back over the nodes with the same weights, so that a smooth function still gets the right average.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .. import loops
from ..data.record import Row
from ..model.dynamics import State
from ..model.observations import Gaussian
from .axes import Axis
from .space import StateSpace
from .transport import along

NARROW = 1.0  # cells. The nodes alone integrate a noise of this deviation to within about 1e-4.
_NEWTON_STEPS = 4
_SOLVED = 1e-3  # cells


class Factor(NamedTuple):
    """What one entry does along its axis. Either `at_nodes` or `at_points` is 0."""

    at_nodes: Float[Array, " nodes"]
    at_points: Float[Array, " points"]
    reading: Float[Array, "points nodes"]

    def applied(self, axis: int, masses: Float[Array, "*sizes"]) -> Float[Array, "*sizes"]:
        lined_up = lambda weights: jnp.expand_dims(weights, [i for i in range(masses.ndim) if i != axis])
        at_points = lined_up(self.at_points) * along(self.reading, axis, masses)
        return lined_up(self.at_nodes) * masses + along(self.reading, axis, at_points, is_transposed=True)


def factor_of(space: StateSpace, row: Row, entry: int, axis: Axis, index: int, base: State, points: int) -> Factor:
    """For an entry whose mean rises or falls along the axis numbered `index`, and reads no other component."""
    assert isinstance(observation := space.observation, Gaussian)
    y, seen, state = row.y[entry], row.seen[entry], lambda place: base.at[index].set(axis.position(place))
    moments = jax.vmap(
        lambda place: [part[entry] for part in observation.moments(row.time, state(place), space.params)]
    )
    with_slopes = lambda places: jax.jvp(lambda places: moments(places)[0], (places,), (jnp.ones_like(places),))
    means = jax.lax.stop_gradient(moments(axis.places)[0])
    rise = jnp.sign(means[-1] - means[0])

    def places_of(targets: Float[Array, " points"]) -> tuple[Array, Array]:
        """Where the mean takes these values, and the place per unit of the mean there. That is 0 beyond the walls."""

        def newton(_: Array, places: Array) -> Array:
            mean, slope = with_slopes(places)
            return jnp.clip(places + (targets - mean) / slope, -0.49, axis.size - 0.51)

        passed = jnp.sum(rise * means[None] < rise * targets[:, None], 1).astype(means.dtype)
        steps = 1 if space.form.is_seen_linearly and axis.stretch.map == "linear" else _NEWTON_STEPS
        places = loops.fori_loop(0, steps, newton, jnp.clip(passed - 0.5, 0, axis.size - 1))
        mean, slope = with_slopes(places)
        return places, jnp.where(jnp.abs(targets - mean) < _SOLVED * jnp.abs(slope), 1 / jnp.abs(slope), 0)

    # Additive noise is the same everywhere. Any other is read where the mean meets the entry.
    scale = moments(axis.places[:1] if space.form.is_told_by_means else places_of(y[None])[0])[1][0]
    normals, weights = (part.astype(means.dtype) for part in np.polynomial.hermite_e.hermegauss(points))
    places, per_unit = places_of(y + scale * normals)
    is_narrow = seen & ((scale == 0) | (per_unit.any() & (scale * per_unit[points // 2] < NARROW)))
    ratio = jnp.where(scale == 0, 1, scale) / jnp.where(scale == 0, 1, moments(places)[1])
    at_points = weights / weights.sum() * per_unit * ratio * jnp.exp(normals**2 * (1 - ratio**2) / 2)
    log_densities = jax.vmap(
        lambda place: observation.log_densities(row.y, row.time, state(place), space.params)[entry]
    )
    at_nodes = jnp.where(seen, jnp.exp(log_densities(axis.places)), 1)
    is_monotone = jnp.all(rise * jnp.diff(means) >= 0) & (rise != 0)
    at_points = jnp.where(is_narrow, jnp.where(is_monotone, at_points, jnp.nan), 0)
    return Factor(jnp.where(is_narrow, 0, at_nodes), at_points, axis.reading(places))
