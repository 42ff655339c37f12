"""Moments from bundles of paths, as a table that is linear in the parameters about one point.

An estimate is unbiased if the moments are right, however roughly their slopes are known. So the moments come from fine
bundles, and their slopes from differences of coarse ones, which need no derivative of the model.
"""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int

from ..arrays import AnyArray, Scalar, beside
from ..model.sde import SDE
from ..sampling.bundles import Legs, bundle_moments, size_of, substeps_for
from ..tracing.switches import has_switches
from .fitting import FitProblem
from .laws import Innovation, Law, Shared
from .parameters import Free, Layout
from .transitions import Transitions

Level = Int[AnyArray, ""] | np.int32  # Each one doubles the steps and the paths.
_WORK_PER_STEP, _WORK_PER_ENTRY = 4e-9, 1.5e-9  # of a path, and for each entry of its drift and noise
_COARSER = 2  # levels by which the slopes lag behind the moments
_FEW_PARAMETERS = 16  # The slopes of more always come from the coarsest bundles.


class Table(NamedTuple):
    """The innovation of each transition, and its slopes with a first axis over the parameters."""

    values: Innovation
    slopes: Innovation


class Tabulated(Law):
    """The law of transitions that hold a `Table`, which was made at the parameters `origin`."""

    origin: Free
    layout: Layout = eqx.field(static=True)

    def innovation(self, sde: SDE, solved: Shared, data: Transitions) -> Innovation:
        offset = self.layout.pack(sde.params) - self.origin
        moved = lambda value, slopes: value + jnp.sum(beside(slopes.T, offset).T * slopes, 0)
        return jax.tree.map(moved, *data.table)


def is_rough(problem: FitProblem) -> bool:
    """Whether the model may have a jump. A path's own derivative then misses the paths that change sides."""
    return any(map(has_switches, problem.sde.programs))


@eqx.filter_jit
def tabulate(problem: FitProblem, vector: Free, level: Level, strides: Free) -> tuple[Transitions, Scalar]:
    """The transitions with their table, and the work of their moments. Those that have none are not valid.

    A rough model's slopes are secants over `strides` on either side.
    """
    data, free, (lower, upper) = problem.data, len(vector), problem.box
    sde = problem.model(vector).for_paths()
    both = jax.vmap(lambda x: substeps_for(sde, data.time, data.gap, x))(jnp.stack([data.start, data.end]))
    substeps = jnp.where(data.valid & (both > 0).all(0), both.max(0), 0)

    if is_rough(problem):
        moves = jnp.concatenate([jnp.diag(strides), -jnp.diag(strides)])
    else:
        small = np.finfo(vector.dtype).eps ** 0.45 * jnp.maximum(jnp.abs(vector), strides)
        moves = jnp.concatenate([jnp.diag(jnp.where(vector + small > upper, -small, small)), 0 * vector[None]])
    points = jnp.concatenate([jnp.clip(vector[None] + moves, lower[None], upper[None]), vector[None]])
    finest = int(len(vector) <= _FEW_PARAMETERS)  # level of the slopes
    levels = jnp.full(len(points), jnp.clip(level - _COARSER, 0, finest), jnp.int32).at[-1].set(level)

    def at(inputs: tuple[Array, Array]) -> Innovation:
        model, factor = problem.model(inputs[0]).for_paths(), jnp.int32(1) << inputs[1]
        move, covariance = bundle_moments(
            model, Legs(data.time, data.gap, data.start, substeps * factor), factor, inputs[1]
        )
        return data.end - data.start - move, covariance

    found = jax.lax.map(at, (points, levels))
    widths = jnp.diagonal(points[:free] - points[free:-1])
    slopes = jax.tree.map(lambda part: (part[:free] - part[free:-1]) / beside(part.T, widths).T, found)
    table = Table(jax.tree.map(lambda part: part[-1], found), slopes)
    steps = (
        size_of(sde)[0] * size_of(sde)[1] * substeps.sum().astype(vector.dtype) * 4 ** jnp.asarray(level, vector.dtype)
    )
    entries = sde.dim + jax.eval_shape(sde.noise_at, data.time[0], data.start[:, 0]).size
    served = dataclasses.replace(data, valid=(substeps > 0) & _is_finite(table), table=table)
    return served.mended(), steps * (_WORK_PER_STEP + _WORK_PER_ENTRY * entries)


def _is_finite(table: Table) -> Bool[Array, " n"]:
    parts = [part.reshape(-1, part.shape[-1]) for part in jax.tree.leaves(table)]
    return jnp.isfinite(jnp.concatenate(parts)).all(0)
