"""A mean to a tolerance over exact paths, which needs only enough of them."""

import math

import jax
import numpy as np
from jaxtyping import Int

from ..arrays import AnyArray
from ..budget import Budget
from ..errors import AccuracyError
from .averages import average, explain, share_out
from .job import Job
from .levels import Target, refuse
from .result import MonteCarlo

_PILOT = 4096  # paths
_MOST_GROWTH, _AIM = 64, 0.9  # of one run over the last; and the share of the tolerance that it is sized for
_WORK_PER_PATH, _WORK_PER_EVENT, _WORK_PER_RATE = 2e-7, 1e-8, 2e-9  # see `jaxdual.budget`
_MOST_STREAMS = 2e9


def exact_to_tolerance(
    job: Job,
    target: Target,
    budget: Budget,
    slots: Int[AnyArray, "..."],
    batch: tuple[int, ...],
    shape: tuple[int, ...],
) -> MonteCarlo:
    """The mean, with the axes that `average` gives it."""
    assert job.sde.jumps is not None
    work, paths = share_out(job, _PILOT, math.prod(shape), fixed=False), _PILOT
    per_event = _WORK_PER_EVENT + _WORK_PER_RATE * job.sde.jumps.programs[0].output_shapes.size
    while True:
        budget.doing = f"sampling {paths:,} paths"
        found, verdict = jax.device_get(
            average(job, work._replace(paths=np.asarray(paths, np.int32)), slots, batch, shape)
        )
        if not np.all(verdict.ok):
            raise AccuracyError(explain(job, verdict, paths))
        result = MonteCarlo(found.value, found.error, found.stderr, found.bias, verdict.failed, verdict.ok, paths)
        tolerance = target.atol + target.rtol * np.abs(found.value).max(tuple(range(len(batch))), keepdims=True)
        if np.all(found.error <= tolerance):
            return jax.device_put(result)
        cost = _WORK_PER_PATH * len(job.starts) + per_event * float(verdict.events.sum())
        budget.spend(paths * cost)
        with np.errstate(all="ignore"):
            growth = float(np.nan_to_num(found.error / tolerance, posinf=1e9).max() / _AIM) ** 2
            # Much of a small run's error stands for events that it may have missed, and falls faster than the rest.
            least = float(np.nan_to_num(3 * found.stderr / tolerance, posinf=1e9).max()) ** 2
        wanted, paths = least * paths, math.ceil(min(growth, _MOST_GROWTH, max(2 * least, growth**0.5)) * paths)
        if not budget.affords(max(wanted, paths) * cost) or paths * len(job.starts) > _MOST_STREAMS:
            refuse(result, tolerance, f"it needs about {max(wanted, paths):.1g} paths")
