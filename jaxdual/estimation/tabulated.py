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
from jaxtyping import Bool, Float, Int

from .. import loops
from ..arrays import AnyArray, Flag, Scalar, beside, namespace
from ..model.sde import SDE
from ..tracing import compiling
from ..tracing.switches import has_switches
from .fitting import FitProblem
from .laws import Innovation, Law, Shared
from .likelihood import sandwich, whitening
from .parameters import Free, Layout
from .transitions import Transitions
lazy from ..sampling.bundles import Legs, bundle_moments, size_of, substeps_for

Level = Int[AnyArray, ""] | np.int32  # Each has four times the work of the one before.
# The factors of each level. The noise falls more slowly with the paths than the bias does with the steps.
_MORE_STEPS, _MORE_PATHS = np.array([[1, 2, 3, 4, 6, 9, 13], [1, 2, 5, 16, 43, 114, 315]], np.int32)
_WORK_PER_STEP, _WORK_PER_ENTRY = 1.5e-9, 6e-10  # of a path, and for each entry of its drift and noise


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


def level_of_slopes(free: int) -> int:
    """The finest that slopes are taken at. Each parameter costs a whole set of bundles, so many get coarse ones."""
    return 2 if free <= 3 else 1 if free <= 16 else 0


def with_slopes_of(earlier: Transitions, data: Transitions, wanted: Flag) -> Transitions:
    """If `wanted`, the table with its earlier slopes. Fresh noise in them would move the fit, and tell nothing."""
    xp = namespace(earlier, data, wanted)
    kept = wanted & earlier.valid
    slopes = jax.tree.map(
        lambda old, new: xp.where(beside(new, kept), old, new), earlier.table.slopes, data.table.slopes
    )
    return dataclasses.replace(data, table=Table(data.table.values, slopes))


@compiling.filter_jit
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
    levels = jnp.full(len(points), jnp.minimum(level, level_of_slopes(free)), jnp.int32).at[-1].set(level)

    def at(inputs: tuple[Array, Array]) -> Innovation:
        model, level = problem.model(inputs[0]).for_paths(), inputs[1]
        legs = Legs(data.time, data.gap, data.start, substeps * jnp.asarray(_MORE_STEPS)[level])
        move, covariance = bundle_moments(model, legs, jnp.asarray(_MORE_PATHS)[level], level)
        return data.end - data.start - move, covariance

    found = loops.map(at, (points, levels))
    widths = jnp.diagonal(points[:free] - points[free:-1])
    slopes = jax.tree.map(lambda part: (part[:free] - part[free:-1]) / beside(part.T, widths).T, found)
    values = jax.tree.map(lambda part: part[-1], found)
    table = Table(values, (slopes[0], _carried(slopes[1], (found[1][0] + found[1][free]) / 2, values[1])))
    steps = (
        size_of(sde)[0] * size_of(sde)[1] * substeps.sum().astype(vector.dtype) * 4 ** jnp.asarray(level, vector.dtype)
    )
    entries = sde.dim + jax.eval_shape(sde.noise_at, data.time[0], data.start[:, 0]).size
    served = dataclasses.replace(data, valid=(substeps > 0) & _is_finite(table), table=table)
    return served.mended(), steps * (_WORK_PER_STEP + _WORK_PER_ENTRY * entries)


def _carried(slopes: Float[Array, "free dim dim n"], coarse: Array, fine: Array) -> Float[Array, "free dim dim n"]:
    """The slopes of a `coarse` covariance, as the same relative changes of a `fine` one.

    Where a law is thin, the two lie at slightly different angles, and a plain slope would soon make one singular.
    """
    product = lambda a, b: jnp.sum(a[:, :, None] * b[None], 1)
    stretch = product(product(fine, whitening(fine)[0].swapaxes(0, 1)), whitening(coarse)[0])
    carried = jax.vmap(lambda slope: sandwich(stretch, slope))(slopes)
    return jnp.where(jnp.isfinite(carried), carried, slopes)  # A singular covariance is for the fit to report.


def _is_finite(table: Table) -> Bool[Array, " n"]:
    parts = [part.reshape(-1, part.shape[-1]) for part in jax.tree.leaves(table)]
    return jnp.isfinite(jnp.concatenate(parts)).all(0)
