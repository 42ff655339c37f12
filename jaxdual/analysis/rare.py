"""The chances of events too rare for any few paths to show: an explosion, a visit to a face, a stray into another well.

With g times the noise, an event that lies z standard deviations out lies only z/g out, as in the theory of large
deviations. So particles are stepped at several gains, and each gain's count is scaled back. The chances are rough, and
err on the high side. They only decide whether an event can be neglected.
"""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float
lazy import scipy.special

from ..arrays import AnyArray, namespace
from ..model.equation import BackwardEquation
from ..tracing import compiling
from .particles import FINISHED, Swarm, on_rim, step_particles

# If none of the loudest group meets an event, its chance counts as 1e-15.
_SWARM = Swarm(gains=(1.0, 1.4, 1.9, 2.5, 3.3), group=256, fades=False, stragglers=0.0, most_steps=3000)
MILD = 2  # the group whose noise is nearly doubled, which makes a law's skew plain to see
_UNSEEN = 2  # A count is raised by its standard error and by this much, for the events that chance has left out.

Events = Bool[AnyArray, "gains group *events"]


class Rare(NamedTuple):
    """What became of each particle."""

    ends: Float[AnyArray, "gains group dim"]
    lowest: Float[AnyArray, "gains group dim"]
    highest: Float[AnyArray, "gains group dim"]
    crossed: Bool[AnyArray, "gains group 2 dim"]  # whether it met each face
    escaped: Bool[AnyArray, "gains group"]
    elapsed: Float[AnyArray, "gains group"]  # as a share of the time. Steps run out if the model is stiff.

    @property
    def finished(self) -> Bool[AnyArray, "gains group"]:
        return self.elapsed >= FINISHED

    def chance(self, events: Events) -> Float[AnyArray, " *events"]:
        """A high estimate of the chance that a true path meets each event."""
        xp, dtype = namespace(self, events), self.elapsed.dtype
        per_gain = lambda values: values.reshape(-1, *[1] * (events.ndim - 2))
        counts, exposure = events.sum(1).astype(dtype), per_gain(self.elapsed.sum(1))
        gains = per_gain(np.array(_SWARM.gains, dtype))
        shares = xp.minimum((counts + counts**0.5 + _UNSEEN) / exposure, 1)
        scaled_back = xp.where(shares < 1 / 2, _normal_tail(xp)(shares, gains), 1)
        return xp.maximum(scaled_back.min(0), counts[0] / exposure[0])


def _normal_tail(xp: ModuleType) -> Callable[[AnyArray, AnyArray], AnyArray]:
    """The chance of lying `gain` times as many standard deviations out as a `share` of a normal law does."""
    special = scipy.special if xp is np else jax.scipy.special
    return lambda share, gain: special.ndtr(gain * special.ndtri(share))


@compiling.jit
def run_rare(equation: BackwardEquation) -> Rare:
    """Particles start on the rim of the caller's region, where the risks are largest."""
    start = jnp.tile(on_rim(equation.starts, _SWARM.group), (len(_SWARM.gains), 1))
    end = step_particles(equation, _SWARM, start)
    found = Rare(end.x, end.lowest, end.highest, end.crossed, end.escaped[:, 0], end.elapsed[:, 0])
    return jax.tree.map(lambda values: values.reshape(-1, _SWARM.group, *values.shape[1:]), found)
