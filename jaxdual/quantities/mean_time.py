"""The mean time until a path leaves, which is the integral of its survival over all time."""

import contextlib
import dataclasses
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ..analysis.doubts import Doubt, Doubts
from ..arrays import AnyArray, Flag, namespace
from ..bases.plan import Plan, Wishes
from ..bases.series import Series
from ..bases.task import Motion, Task
from ..dual.expansion import Expansion
from ..dual.problem import Problem
from ..dual.tolerance import DEFAULT_RTOL
from ..errors import AccuracyError
from ..model.equation import BackwardEquation
from ..planning.planner import answer
from ..precision import in_float64
from ..tracing import tracers

_INFINITE = Doubt(
    "the mean time to leave is infinite: some paths never leave, or wander so far that they have no mean",
    "Ask for the survival at finite times, or for the chances at `t=jnp.inf`; or give the domain another face.",
)
_UNFINISHED = Doubt(
    "the model reads the time, and too many paths are still inside at the last time that was solved for, so the mean "
    "time may be infinite",
    "Ask for a later `t`.",
)
_MOST_OUTSIDE = 0.2  # the share of the mean time that may be spent where only the walls keep paths from going on
# For a model that reads the time, the survival is integrated by Gauss rules between these shares of a long time. That
# time is the caller's last, and is lengthened by a factor, up to so many times, until no path is left.
_PANELS, _NODES, _LONGER, _MOST_LENGTHENINGS = np.append(0, 3.0 ** np.arange(-6, 1)), 8, 3, 4


class MeanTime(Expansion):
    """The mean time, and the part of it that is spent in the outskirts."""

    def rounding_floor(self, initial: Series) -> Float[Array, " outputs"]:
        return namespace(initial).array([0, np.inf], initial.coefficients.dtype)

    def alarms(self) -> Doubts:
        mean, outside = abs(self.series(self.few_probes())).max(0)
        return {_INFINITE: outside > _MOST_OUTSIDE * mean}


class _TruncatedMeanTime(MeanTime):
    """Its second output is the survival at the last time, times that time."""

    def alarms(self) -> Doubts:
        mean, left_out = abs(self.series(self.few_probes())).max(0)
        return {_UNFINISHED: left_out > namespace(self).minimum(self.rtol, DEFAULT_RTOL) * mean / 2}


class _Stay(Task):
    is_about_exits = True

    def solved(self, motion: Motion) -> Float[Array, " outputs *values"]:
        nodes = motion.nodes
        places = jnp.stack([~nodes.on_any(nodes.roles.is_exit), motion.outskirts()]).astype(motion.rate.dtype)
        return nodes.stored(motion.for_ever().backward(places) * motion.longest_time)

    def functions(self, equation: BackwardEquation) -> int:
        return 2


class _StayUntil(Task):
    """The equation's times are the nodes of a rule with these weights, and then the end."""

    weights: Float[AnyArray, " times"]

    is_about_exits = True

    def solved(self, motion: Motion) -> Float[Array, " outputs *values"]:
        nodes = motion.nodes
        survival = motion.expectations((~nodes.on_any(nodes.roles.is_exit))[None].astype(motion.rate.dtype)).values[
            :, 0
        ]
        return jnp.stack([jnp.tensordot(self.weights, survival, 1), self.weights.sum() * survival[-1]])


def _time_rule() -> tuple[Float[np.ndarray, " times"], Float[np.ndarray, " times"]]:
    """Nodes between 0 and 1 and their weights. The last node is 1 itself, and has none."""
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    halves = np.diff(_PANELS)[:, None] / 2
    shares, scaled = _PANELS[:-1, None] + halves * (nodes + 1), halves * weights
    return np.append(shares, 1), np.append(scaled, 0)


def mean_time(
    equation: BackwardEquation, valid: Flag, rtol: Float[AnyArray, ""] | None, layout: Plan, effort: float
) -> MeanTime:
    """For the model and the region of this equation. Where values are traced, the mesh has the sizes of `layout`."""
    is_known = not tracers.is_traced(tracers.known_values((equation, valid, rtol)))

    @in_float64
    def solved(kind: type[MeanTime], times: AnyArray, task: Task) -> MeanTime:
        own = dataclasses.replace(equation, times=times, finite=(equation.varies,) * len(times), task=task)
        plan = None if is_known or equation.dim == 1 else layout
        return cast(MeanTime, answer(Problem(own, kind, (2,), valid, rtol, None, False), Wishes(), plan, effort))

    def until(span: AnyArray) -> MeanTime:
        shares, weights = _time_rule()
        times = equation.t0 + span * shares.astype(span.dtype)
        found = solved(_TruncatedMeanTime, times, _StayUntil(span * weights.astype(span.dtype)))
        return cast(MeanTime, found.select(MeanTime, slice(None), (2,)))

    # A result that is known stays so, even if its mean is first asked for inside a transformation.
    with contextlib.nullcontext() if tracers.is_traced(equation, valid, rtol) else tracers.eagerly():
        if not equation.varies:
            return solved(MeanTime, np.full(1, np.inf, equation.t0.dtype), _Stay())
        span = tracers.known_values(equation.horizon)
        for _ in range(_MOST_LENGTHENINGS * is_known):
            try:
                return until(span)
            except AccuracyError as refusal:
                if _UNFINISHED.cause not in str(refusal):
                    raise
            span = _LONGER * span
        return until(span)
