"""Whether paths stay where a basis can see them.

A solution and its checks agree on whatever none of them sees: a payoff beyond the walls, or a well behind a barrier.
So every solve holds its basis against a survey of its own paths, also when the plan was made for other parameters.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from ..arrays import AnyArray, Flag, fetched, namespace, real_dtype, when
from ..model.box import Box
from ..model.equation import BackwardEquation
from ..model.region import unit_ball
from ..tracing import compiling
from . import tails
from .jumps import with_rare_jumps
from .particles import LONGEST_STEP, LOUD, LOUDEST, PLAIN, Survey, equilibria, run_particles

# Over fewer of the model's own time scales than this, the order of a polynomial lattice bounds its error: it is exact
# in the first powers of t, wherever it is placed.
_LONG = 10.0
# How far a survey may pass the walls of a box that runs from −1 to 1. A search may have drawn its walls in this much.
_OVERHANG = 0.05
# The default `atol` is set by `f` on the region, but by no more than this multiple of `f` where the paths end.
_END_MARGIN = 1e3


class LongRun(NamedTuple):
    """What a lattice must know of a time that is long against the model's own."""

    reach: Float[AnyArray, "2 dim"]  # a box that holds the paths, and the wells that they may find
    wells: Float[AnyArray, "2 dim"]  # a box around the zeros of the drift
    f_scale: Float[AnyArray, " outputs"]


@dataclasses.dataclass
class Sight:
    """The surveys of one equation, each made when it is first needed. They are traced if the equation is."""

    equation: BackwardEquation
    local: bool
    _surveys: dict[float, tuple[Survey, AnyArray]] = dataclasses.field(default_factory=dict, init=False)
    _long_runs: dict[bool, LongRun] = dataclasses.field(default_factory=dict, init=False)

    def survey(self, loudness: float = 1.0) -> Survey:
        """Where the particles go, with the noise of the loud ones multiplied by `loudness`."""
        if loudness not in self._surveys:
            self._surveys[loudness] = self._survey(loudness)
        return self._surveys[loudness][0]

    def wells(self, loudness: float = 1.0) -> Float[AnyArray, "2 dim"]:
        """The box around the zeros of the drift that this survey includes. It is empty unless the time is long."""
        self.survey(loudness)
        return self._surveys[loudness][1]

    def holds_paths(self, box: Box, group: int = LOUD) -> Flag:
        """Whether the walls stand beyond one group of particles: by default, beyond all but about 1e-9 of the paths."""
        low, high = self.survey().reach(self.equation.region.probes())
        ends = namespace(low).stack([low[group], high[group]], -1)
        return (abs(box.coordinate(ends)) <= 1 + _OVERHANG).all()

    def surely_holds_paths(self, box: Box) -> Flag:
        """Whether the survey can vouch for the walls by itself, with no solve to check them."""
        trusted = self.holds_paths(box, LOUDEST)
        if self.equation.varies:  # The particles must have met every change of the coefficients.
            trusted &= ~self.survey().settled & (fetched(tails.longest_step(self._bare)) >= LONGEST_STEP)
        return trusted

    def crowds(self, box: Box) -> Bool[AnyArray, "2 dim"]:
        """For each face, whether a good share of the particles ends nearer to it than the box's map resolves."""
        offsets = self.survey().quantiles[::2] - self.equation.region.faces
        return namespace(offsets).abs(offsets) < box.scale[None] / 3

    @functools.cached_property
    def f_scale(self) -> Float[AnyArray, " outputs"]:
        """A cap on the scale of `f` that sets the default `atol`."""
        return fetched(_f_scale(self.equation, self.survey().quantiles))

    def long_run(self, every_well: bool) -> LongRun:
        """Empty boxes, and no cap, if the time is short. Wells are always looked for with `every_well`."""

        def look() -> LongRun:
            found, wells = self._survey(1.0, every_well)
            reach = namespace(found).stack([found.lowest[PLAIN], found.highest[PLAIN]])
            return LongRun(reach, wells, fetched(_f_scale(self.equation, found.quantiles)))

        if every_well not in self._long_runs:
            short = LongRun(self._empty, self._empty, np.full(self.equation.outputs, np.inf, real_dtype()))
            self._long_runs[every_well] = when(fetched(_is_long(self._bare)), look, short)
        return self._long_runs[every_well]

    def _survey(self, loudness: float, every_well: bool = False) -> tuple[Survey, Float[AnyArray, "2 dim"]]:
        found = fetched(run_particles(self._bare, np.asarray(loudness, real_dtype())))
        if self.equation.dynamics.jumps is not None:
            found = fetched(with_rare_jumps(self._bare, found, np.asarray(loudness, real_dtype())))
        if self.local:
            return found, self._empty
        wanted = True if every_well or self.equation.stationary else found.settled
        wells = when(wanted, lambda: fetched(equilibria(self._bare)), self._empty)
        return found.including(wells), wells

    @functools.cached_property
    def _bare(self) -> BackwardEquation:
        return self.equation.bare()

    @property
    def _empty(self) -> Float[np.ndarray, "2 dim"]:
        """The corners of a box that holds nothing."""
        return np.array([[np.inf], [-np.inf]], real_dtype()).repeat(self.equation.dim, 1)


@compiling.jit
def _is_long(equation: BackwardEquation) -> Bool[Array, ""]:
    drift, _ = equation.dynamics.marginals(equation.t0, equation.region.probes(8)[:9])
    return ~(jnp.max(jnp.abs(drift) / equation.region.radius[None]) * equation.horizon < _LONG)


@compiling.jit
def _f_scale(equation: BackwardEquation, quantiles: Float[Array, "3 dim"]) -> Float[Array, " outputs"]:
    """Where `f` is 0 on all the particles, as for a rare event, they tell nothing of its scale."""
    early, median, late = quantiles[:, None]
    points = median + (late - early) * unit_ball(equation.dim, 16)[:17].astype(median.dtype)
    size = jnp.abs(jax.vmap(equation.observable)(equation.region.clipped(points))).max(0)
    return jnp.where(size > 0, _END_MARGIN * size, jnp.inf)
