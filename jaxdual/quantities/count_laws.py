"""The law of counts, which is a chance for each state: the task, how it is judged, and how it is read."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ..analysis.doubts import Doubts
from ..arrays import AnyArray, namespace
from ..bases.on_counts import CountMotion
from ..bases.series import Series
from ..bases.states import Table
from ..bases.task import Motion
from ..dual.expansion import ROUNDING, Expansion
from ..dual.tolerance import SAFETY
from ..errors import nan_unless
from ..model.region import Points
from ..tracing.tracers import without_derivatives
from .laws import MOST_LOST, NO_STATIONARY_LAW, TAIL_RTOL, Carry

Read = Float[Array, "points times"]

# The rows of a law are the chances at each time; which states are exits; and the mass that has no limit at t = ∞.
_EXITS, _LOST = -2, -1


class CarryCounts(Carry):
    """From one start."""

    def solved(self, motion: Motion) -> Float[Array, "rows states"]:
        assert isinstance(motion, CountMotion)
        nodes, is_exit = motion.nodes, motion.nodes.on_any(motion.nodes.roles.is_exit)
        masses = motion.laws(nodes.masses_at(self.mean[None], np.ones(1, self.mean.dtype))[None])[:, 0]
        lost = jnp.zeros_like(masses[0, 0])
        if motion.equation.stationary:
            last = masses[motion.equation.finite.index(False)]
            lost = motion.lost(last) + float(self.must_settle) * jnp.where(is_exit, last, 0).sum()
        if motion.equation.dynamics.boundary.absorbing.any():  # A jump that has crossed a face ends on it.
            targets = jnp.where(
                nodes.cells.covers(nodes.landings),
                nodes.cells.numbers(nodes.landings),
                np.arange(len(is_exit), dtype=np.int32),
            )
            masses = jnp.zeros_like(masses).at[:, targets].add(masses)
        return jnp.concatenate([masses, jnp.stack([is_exit.astype(lost.dtype), jnp.full_like(masses[0], lost)])])


class CountLaw(Expansion):
    """The rows of `CarryCounts`."""

    series: Table
    checks: Table

    TIMES: ClassVar[slice] = slice(_EXITS)

    def probes(self, widened: bool = True) -> Points:
        """The likeliest state at each time. `compared` covers the others."""
        fixed = without_derivatives(self.series)
        return self.states[fixed.coefficients[self.TIMES].argmax(1)]

    def compared(self, x: Points) -> tuple[Float[Array, "points outputs"], Float[Array, "checks points outputs"]]:
        """A difference counts as the largest at any state, or the total one as a share of the chance at this point."""
        values, differences = self.series(x), self.checks.coefficients - self.series.coefficients[None]
        xp, signs = namespace(self, x), namespace(self).sign(without_derivatives(differences))
        largest = xp.take_along_axis(differences, abs(without_derivatives(differences)).argmax(-1)[..., None], -1)[
            ..., 0
        ]
        in_all = (signs * differences).sum(-1)[:, None] * without_derivatives(values)[None] / 2
        return values, xp.where(abs(in_all) > abs(largest)[:, None], in_all, largest[:, None])

    def rounding_floor(self, initial: Series) -> Float[Array, " outputs"]:
        rows, dtype = self.series.coefficients.shape[0], self.series.coefficients.dtype
        return namespace(self).asarray(np.append(np.full(rows + _EXITS, ROUNDING[dtype.name]), [np.inf] * 2), dtype)

    def alarms(self) -> Doubts:
        return {NO_STATIONARY_LAW: abs(self.series.coefficients[_LOST, 0] - 1) < 1 - MOST_LOST}

    @property
    def states(self) -> Points:
        return without_derivatives(self.series.frame).states(self.series.coefficients.shape[-1])

    @property
    def masses(self) -> Float[Array, "times states"]:
        """Implicit steps may leave one a rounding below 0."""
        masses = self.series.coefficients[self.TIMES]
        return masses - without_derivatives(namespace(masses).minimum(masses, 0))

    def absorbed(self) -> Float[Array, " times"]:
        return (self.masses * self.series.coefficients[_EXITS][None]).sum(1).clip(0, 1)

    def chances(self, x: Points) -> Read:
        xp, cells = namespace(self, x), without_derivatives(self.series.frame)
        return xp.where(cells.covers(x)[:, None], xp.asarray(self.masses)[:, cells.numbers(x)].T, 0)

    def marginal(self, y: Float[AnyArray, " points"], axis: int) -> Read:
        """Each tail is summed from its own end, and so keeps its digits."""
        xp, (counts, masses) = namespace(self, y), self._ranked(axis)
        first, last = (xp.searchsorted(counts, y, side) for side in ("left", "right"))
        below, above = _sums_below(masses), _sums_below(masses[::-1])[::-1]
        return xp.where(below[last] < 0.5, below[last] - below[first], above[first] - above[last])

    def cdf(self, y: Float[AnyArray, " points"], axis: int) -> Read:
        counts, masses = self._ranked(axis)
        return _sums_below(masses)[namespace(self, y).searchsorted(counts, y, "right")].clip(0, 1)

    def quantile(self, q: Float[AnyArray, " points"], axis: int) -> Read:
        xp, (counts, masses) = namespace(self, q), without_derivatives(self._ranked(axis))
        places = xp.stack([xp.searchsorted(totals, q) for totals in xp.cumsum(masses, 0).T], 1)
        error = SAFETY * abs(self.checks.coefficients[0] - self.series.coefficients)[self.TIMES].sum(1) / 2
        is_sure = (error[None] <= TAIL_RTOL * xp.minimum(q, 1 - q)[:, None]) | xp.isinf(self.rtol)
        return nan_unless(is_sure, counts[xp.minimum(places, len(counts) - 1)])

    def _ranked(self, axis: int) -> tuple[Float[Array, " states"], Float[Array, "states times"]]:
        """One species' count at each state in rising order, and the masses there."""
        xp = namespace(self)
        ranks = xp.argsort(counts := self.region.clipped(self.states)[:, axis])
        return counts[ranks], self.masses.T[ranks]


def _sums_below(masses: Float[Array, "states times"]) -> Float[Array, "states+1 times"]:
    xp = namespace(masses)
    return xp.pad(xp.cumsum(masses, 0), ((1, 0), (0, 0)))
