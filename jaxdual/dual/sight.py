"""Whether paths stay where a basis can see them.

A solution and its checks agree on whatever none of them sees: a payoff beyond the walls, or a well behind a barrier.
So every solve holds its basis against a survey of its own paths, also when the plan was made for other parameters.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from ..arguments import AnyArray, real_dtype
from . import pilot, placement, tails
from .host import fetched, namespace, when
from .problem import Problem
from .region import unit_ball
from .series import Frame, Series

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
    """The surveys of one problem, each made when it is first needed. They are traced if the problem is."""

    problem: Problem
    local: bool
    _surveys: dict[float, pilot.Survey] = dataclasses.field(default_factory=dict, init=False)
    _long_runs: dict[bool, LongRun] = dataclasses.field(default_factory=dict, init=False)

    def survey(self, boldness: float = 1.0) -> pilot.Survey:
        if boldness not in self._surveys:
            self._surveys[boldness] = self._survey(boldness)[0]
        return self._surveys[boldness]

    def holds_paths(self, box: Frame, gain: int = 1) -> Bool[Array, ""]:
        """Whether the walls stand beyond the particles of one gain: at gain 1, all but about 1e-9 of the paths."""
        low, high = placement.reach(self.survey(), self.problem.region)
        ends = namespace(low).stack([low[gain], high[gain]], -1)
        return (abs(box.coordinate("legendre", ends)) <= 1 + _OVERHANG).all()

    def sees_f(self, box: Frame, initial: Series) -> Bool[Array, ""]:
        """False if an output of `f` is constant in the box, and paths may get beyond it.

        No check can then differ from the solution, so the survey alone vouches for it, out to its boldest particles.
        """
        terms, eps = abs(initial.coefficients), np.finfo(initial.coefficients.dtype).eps
        flat = (terms[:, 1:].max(1, initial=0) <= eps**0.5 * terms[:, 0]).any() & self.problem.observable.reads_first
        trusted = self.holds_paths(box, gain=2)
        if self.problem.varies:  # The particles must have met every change of the coefficients.
            trusted &= ~self.survey().settled & (fetched(tails.pace(self._bare)) >= pilot.LONGEST_STEP)
        return ~flat | trusted

    def crowds(self, box: Frame) -> Bool[Array, "2 dim"]:
        """For each face, whether a good share of the particles ends nearer to it than the box's map resolves."""
        return abs(self.survey().quantiles[::2] - self.problem.region.faces) < box.scale[None] / 3

    def lattice_sees(self, basis: str, order: int, origin: Array, width: Array) -> Bool[Array, ""]:
        """Hermite polynomials see out to 2√order widths, and monomials only the well that they are expanded in."""
        run = self.long_run(every_well=basis == "monomial")
        if basis == "monomial":
            return (run.wells[1] - run.wells[0] <= 1e-3 * self.problem.region.radius).all()
        half = 2 * order**0.5 * width
        return ((run.reach[0] >= origin - half) & (run.reach[1] <= origin + half)).all()

    @functools.cached_property
    def f_scale(self) -> Float[Array, " outputs"]:
        """A cap on the scale of `f` that sets the default `atol`."""
        return fetched(_f_scale(self.problem, self.survey().quantiles))

    def long_run(self, every_well: bool) -> LongRun:
        """Empty boxes, and no cap, if the time is short."""

        def look() -> LongRun:
            found, wells = self._survey(1.0, every_well)
            return LongRun(found.extents[0], wells, fetched(_f_scale(self.problem, found.quantiles)))

        if every_well not in self._long_runs:
            outputs = self.problem.observable.code.jaxpr.outvars[0].aval.shape
            short = LongRun(self._empty, self._empty, np.full(outputs, np.inf, real_dtype()))
            self._long_runs[every_well] = when(fetched(_is_long(self._bare)), look, short)
        return self._long_runs[every_well]

    def _survey(self, boldness: float, every_well: bool = False) -> tuple[pilot.Survey, Float[AnyArray, "2 dim"]]:
        found = fetched(pilot.survey(self._bare, np.asarray(boldness, real_dtype())))
        if self.local:
            return found, self._empty
        wanted = True if every_well or not all(self.problem.finite) else found.settled
        wells = when(wanted, lambda: fetched(pilot.equilibria(self._bare)), self._empty)
        return placement.including(found, wells), wells

    @functools.cached_property
    def _bare(self) -> Problem:
        return self.problem.bare()

    @property
    def _empty(self) -> np.ndarray:
        return np.array([[np.inf], [-np.inf]], real_dtype()).repeat(self.problem.dim, 1)


@jax.jit
def _is_long(problem: Problem) -> Bool[Array, ""]:
    drift, _ = problem.marginals(problem.t0, problem.region.probes(8)[:9])
    return ~(jnp.max(jnp.abs(drift) / problem.region.radius) * (problem.times.max() - problem.t0) < _LONG)


@jax.jit
def _f_scale(problem: Problem, quantiles: Any) -> Array:
    """Where `f` is 0 on all the particles, as for a rare event, they tell nothing of its scale."""
    early, median, late = quantiles
    points = median + (late - early) * unit_ball(problem.dim, 16)[:17].astype(median.dtype)
    size = jnp.abs(jax.vmap(problem.observable)(jnp.clip(points, problem.region.lower, problem.region.upper))).max(0)
    return jnp.where(size > 0, _END_MARGIN * size, jnp.inf)
