"""Pairs of paths on one Wiener path: a coarse one with the caller's step, and a fine one with a quarter of it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from .. import loops
from ..arrays import AnyArray
from ..model.dynamics import State
from .exact import exact_paths
from .faces import ends, has_faces, inside, ito_drift, without_artefacts
from .job import Job
from .layout import Parts, join, split
from .noise import other_seed
from .stepper import EULER, Source, Walker, march, states_of

REFINEMENT = 4  # Finer than halving, so that the fine path is stable, and nearer the truth, when the coarse one is not.
_LAST_LEAD = 0.1  # A clock stays this share of a fine step short of the end, where a bridge's drift is infinite.


class Paths(NamedTuple):
    """The states at the save times, the discount factors there, and the furthest that each axis went from its start."""

    states: Float[Array, "points paths times dim"]
    weights: Float[Array, "points paths times 1"]
    excursions: Float[Array, "points paths 1 dim"]


class Pairs(NamedTuple):
    """Coupled paths.

    Attributes:
        alternatives: the fine states, with the artefacts of the faces undone.
        motion: the sum over the steps of (a h)², for the drift a along the fine path.
        bending: the same for the change in a over one fine step along the drift. For a = −κx it is (κh/4)² · motion.
    """

    coarse: Paths
    fine: Paths
    alternatives: Float[Array, "points paths times dim"]
    motion: Float[Array, "points paths dim"]
    bending: Float[Array, "points paths dim"]
    events: Float[Array, "points paths"]  # the jumps of an exact path


class _Pair(NamedTuple):
    coarse: Walker
    fine: Walker
    coarse_excursion: Parts
    fine_excursion: Parts
    motion: Parts
    bending: Parts


def delays(count: int) -> Float[np.ndarray, " paths"]:
    """The share of a fine step by which each fine path's clock runs ahead: 0 for half of them, and evenly spread else.

    Both grids can miss the same part of a pulse or a jump in time. The delayed paths, between them, read every time.
    """
    return np.maximum((np.arange(count) + 0.5) / count * 2 - 1, 0)


def run_pairs(job: Job, points: Float[Array, "points dim"], streams: Int[Array, " points*paths"]) -> Pairs:
    """The same number of pairs from each point, on noise that is independent of the paths of the mean."""
    sde, grid, count = job.sde, job.grid, len(streams) // len(points)
    starts, seed = jnp.repeat(points, count, 0), other_seed(job.seed)
    by_point = lambda array: array.reshape(len(points), count, *array.shape[1:])
    if sde.is_pure_jump:  # Exact paths are their own refinement.
        states, integrals, events = jax.tree.map(by_point, exact_paths(sde, grid, seed, starts, streams, job.rate))
        weights = jnp.ones_like(states[..., :1]) if integrals is None else jnp.exp(-integrals)[..., None]
        exact = Paths(states, weights, abs(states - points[:, None, None]).max(2, keepdims=True))
        no_drift = jnp.zeros_like(states[:, :, 0])
        return Pairs(exact, exact, states, no_drift, no_drift, events.astype(points.dtype))
    delay = np.tile(delays(count), len(points)).astype(points.dtype) if job.reads_time else None
    # No clock may pass the end, where a model may stop being defined. Euler's step reads only the time at its start.
    end, last_lead = grid.times[-1], _LAST_LEAD if job.scheme.step is EULER.step else 1
    rate = job.rate and (lambda t, x, params: job.rate(jnp.minimum(t, end), x, params))

    def step_pair(t: Array, h: Array, pair: _Pair, normals: Array, start: State, delay: AnyArray | None) -> _Pair:
        short, normals = h / REFINEMENT, normals.reshape(REFINEMENT, -1)

        def step_fine(i: Array, walker: Walker) -> Walker:
            time = t + short * jnp.asarray(i, t.dtype)
            time = time if delay is None else jnp.minimum(time + delay * short, end - last_lead * short)
            return walker.step(sde, seed, job.scheme, rate, time, short, normals[i])

        fine = loops.fori_loop(0, REFINEMENT, step_fine, pair.fine)
        coarse = pair.coarse.step(sde, seed, job.scheme, job.rate, t, h, normals)
        x = inside(sde, fine.free.total)
        drift = ito_drift(sde, t, x)
        change = ito_drift(sde, t, jnp.clip(x + short * drift, *ends(sde))) - drift
        further = lambda far, y: jax.tree.map(jnp.maximum, far, split(jnp.abs(y - start)))
        plus_square = lambda total, term: jax.tree.map(jnp.add, total, split((h * term) ** 2))
        return _Pair(
            coarse=coarse,
            fine=fine,
            coarse_excursion=further(pair.coarse_excursion, inside(sde, coarse.free.total)),
            fine_excursion=further(pair.fine_excursion, x),
            motion=plus_square(pair.motion, drift),
            bending=plus_square(pair.bending, change),
        )

    def first_pair(start: State, stream: Array) -> _Pair:
        walker, zeros = Walker.at(sde, seed, start, stream, job.rate), split(jnp.zeros_like(start))
        return _Pair(walker, walker, zeros, zeros, zeros, zeros)

    step = lambda t, h, pairs, normals: jax.vmap(step_pair, (None, None, 0, 1, 0, 0))(
        t, h, pairs, normals, starts, delay
    )
    record = lambda pair: (pair.coarse.record(), pair.fine.record())
    source = Source(seed, streams, REFINEMENT * job.scheme.width(sde), job.strata)
    last, (coarse, fine) = march(grid, source, step, jax.vmap(first_pair)(starts, streams), record)
    by_time = lambda array: by_point(jnp.swapaxes(array, 0, 1))

    def paths(records: tuple[Parts, Array | None], excursions: Parts) -> Paths:
        free, integral = records
        states = by_time(states_of(sde, free))
        weights = jnp.ones_like(states[..., :1]) if integral is None else by_time(jnp.exp(-integral))[..., None]
        return Paths(states, weights, by_point(join(excursions))[:, :, None])

    coarse_paths, fine_paths = paths(coarse, last.coarse_excursion), paths(fine, last.fine_excursion)
    alternatives = fine_paths.states
    if has_faces(sde):
        shorts = grid.steps(grid.taken[:-1])[2] / REFINEMENT
        undo = jax.vmap(lambda t, h, free: without_artefacts(sde, t, h, free), (None, None, 0))
        alternatives = by_time(jax.vmap(undo)(grid.times[1:], shorts, fine[0]))
    motion, bending = by_point(join(last.motion)), by_point(join(last.bending))
    return Pairs(coarse_paths, fine_paths, alternatives, motion, bending, jnp.zeros_like(motion[..., 0]))
