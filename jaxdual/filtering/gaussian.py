"""The Gaussian filter: it keeps only a mean and a covariance, and predicts them with a small bundle of paths.

Its likelihood is smooth and cheap in any dimension, but it is not the true one. It finds where the states are and
where the estimates roughly lie, for the other filters to go on from.
"""

import dataclasses
import functools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .. import loops
from ..arrays import Scalar, matmul
from ..data.record import Record, Row
from ..model.sde import SDE
from ..sampling.bundles import heun_step
from ..sampling.faces import inside
from ..sampling.layout import Parts, split
from ..sampling.stepper import noise_width
from .belief import Belief, NormalFilter, updated
from .loop import Step
from .plan import Seed, Start, StartedPlan
from .small import root
from .space import StateSpace

_FEWEST_PAIRS = 16
_WORK_PER_STEP, WORK_PER_NORMAL = 2e-6, 5e-9  # of a whole bundle, and for each of its paths and axes


def carried(
    sde: SDE, t: Scalar, span: Scalar, states: Float[Array, "paths dim"], normals: Float[Array, "steps sources paths"]
) -> Float[Array, "paths dim"]:
    """Where paths end that leave `states` at time t, with these normals for their Wiener increments."""
    h = jnp.asarray(span / len(normals))

    def step(free: Parts, inputs: tuple[Array, Array]) -> tuple[Parts, None]:
        advance = functools.partial(heun_step, sde, jnp.asarray(t + (inputs[0] + 0.5) * h), h)
        return jax.vmap(advance, (0, 1))(free, inputs[1]), None

    numbers = jnp.arange(len(normals), dtype=states.dtype)
    return inside(sde, loops.scan(step, jax.vmap(split)(states), (numbers, normals))[0])


class GaussianFilter(NormalFilter):
    start: Start
    steps: int = eqx.field(static=True)

    def blank(self) -> Belief:
        return self.start.belief(self.space)

    def advance(self, law: Belief, row: Row) -> Step[Belief]:
        sde, dim = self.space.sde, self.space.dim
        normals = _white_normals(dim + self.steps * noise_width(sde)).astype(law.mean.dtype)
        states = law.mean[None] + matmul(jnp.asarray(normals[:dim].T), root(law.covariance).T)
        increments = jnp.asarray(normals[dim:].reshape(self.steps, -1, len(states)))
        states = carried(sde, row.time - row.gap, row.gap, states, increments)
        offsets = states - states.mean(0, keepdims=True)
        moved = Belief(states.mean(0), matmul(offsets.T, offsets) / len(states))
        predicted = jax.tree.map(lambda fresh, old: jnp.where(row.first, fresh, old), self.blank(), moved)
        posterior, evidence = updated(self.space, predicted, row)
        return Step(predicted, posterior, self.start.counted(evidence, row.first))

    @property
    def numbers_per_row(self) -> int:
        return 32 * self.space.dim * self.steps * max(self.steps * self.space.dim, _FEWEST_PAIRS)


class GaussianPlan(StartedPlan):
    """`steps` are per gap."""

    steps: int = eqx.field(static=True)

    def filter(self, space: StateSpace, record: Record, seed: Seed) -> GaussianFilter:
        return GaussianFilter(space, self.start, self.steps)

    @property
    def gaussian(self) -> GaussianPlan:
        return self

    def coarser(self) -> None:
        return None

    def with_steps(self, steps: int) -> GaussianPlan:
        return dataclasses.replace(self, steps=steps)

    def work(self, space: StateSpace, record: Record) -> float:
        paths = _white_normals(space.dim + self.steps * noise_width(space.sde)).shape[1]
        return record.size * self.steps * (_WORK_PER_STEP + WORK_PER_NORMAL * paths * space.dim / 2)

    def __repr__(self) -> str:
        return f"Gaussian filter, {self.steps} steps a gap"


@functools.lru_cache(16)
def _white_normals(count: int) -> Float[np.ndarray, "count paths"]:
    """So many normals for each path, in opposite pairs, whose sample covariance is exactly the identity."""
    pairs = max(count, _FEWEST_PAIRS)
    half = math.sqrt(pairs) * np.linalg.qr(np.random.default_rng(0).standard_normal((pairs, count)))[0].T
    return np.concatenate([half, -half], 1)
