"""Refusing the derivatives of sampled paths that would miss a term.

A pathwise derivative follows each path's own branch of every function. That is right for a continuous function, and
for reflection, which is continuous. It misses the paths that change sides of a jump as the parameter moves, and a
second derivative misses those that change sides of a kink or meet a face.

So whenever a derivative is taken, a survey of a few paths finds the switches (see `jaxdual.switches`) that paths cross,
which of those are jumps, and which of them move with the variables being differentiated.
"""

import functools
from typing import NamedTuple, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Bool, Float, PyTree

from .. import loops
from ..arrays import surely
from ..errors import AccuracyError
from ..tracing import inlining
from ..tracing.program import Program
from ..tracing.switches import crossings, has_switches, switches
from ..tracing.tracers import map_tracers
from .absorption import absorbing_faces
from .faces import ends, has_faces, just_inside, noise_sizes
from .job import Job
from .stepper import EULER, integrate

Place = Float[Array, " 1+dim"]  # a time and a state
Variables = tuple[bool, ...]  # for each array of a job, whether one derivative is taken in it

_FEWEST_PATHS, _MOST_PATHS = 16, 512  # The survey takes as many paths as the call does, within these limits.
_TIMES = 16  # It looks at them this many times.
_STRETCH = 3  # It also looks this many times as far from their mean, for the switches that only rare paths cross.
_CROSSINGS = 8  # Each switch is examined in this many places, as a jump may vanish in some.
_WIDER = 4  # The stretches beside a gap are this many times as wide, and a jump exceeds their change as many times.
_ROUNDINGS = 64  # A smaller step than this many roundings is no jump.
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples have fractional parts that are all different and evenly spread.

_JUMP = (
    "This derivative can't be sampled: paths cross a jump in {}, and the derivative of each path leaves out the paths "
    "that change sides. Smooth the jump, as with jax.nn.sigmoid, or take a finite difference with one key."
)
_ABSORBED = (
    "This derivative can't be sampled: the derivative of each path leaves out the paths that a face absorbs, or no "
    "longer absorbs. Differentiate jd.expectation or jd.first_passage, or take a finite difference with one key."
)
_WITH_JUMPS = (
    "This derivative can't be sampled: the derivative of each path leaves out the jumps that appear or vanish. "
    "Differentiate jd.expectation, or take a finite difference with one key."
)
_KINK = (
    "This second derivative can't be sampled: paths cross a kink or meet a face of the domain, and the derivatives of "
    "each path leave out the paths that change sides. Smooth the kink, as with jax.nn.softplus, or take a finite "
    "difference of first derivatives with one key."
)


class _Findings(NamedTuple):
    jumps: dict[str, Bool[Array, ""]]  # for each function, whether paths cross a jump in it that moves
    kink: Bool[Array, ""]  # whether they cross a switch or meet a face that moves in two of the derivatives


def guard_derivatives[Tree](job: Job, paths: int, results: Tree) -> Tree:
    """The `results` of a traced job, whose derivatives raise if they would miss a term, or are NaN under `jit`."""
    if job.sde.jumps is not None or not (has_faces(job.sde) or _can_jump(job)):
        return results
    count = int(np.clip(paths * len(job.starts), _FEWEST_PATHS, _MOST_PATHS))
    zero = _zero(job, count, ())
    return jax.tree.map(lambda result: result + zero, results)


def refusing_derivatives(job: Job) -> Job:
    """A job with jumps, which raises as soon as it is differentiated."""

    @jax.custom_jvp
    def same(leaf: Array) -> Array:
        return leaf

    @same.defjvp
    def refuse(primals: PyTree, tangents: PyTree) -> NoReturn:
        raise AccuracyError(_WITH_JUMPS)

    return map_tracers(lambda leaf: same(leaf) if eqx.is_inexact_array(leaf) else leaf, job)


def _zero(job: Job, count: int, earlier: tuple[Variables, ...]) -> Float[Array, ""]:
    """0, whose derivative is refused if taking it after the `earlier` ones would miss a term."""
    arrays, rest = eqx.partition(job, eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays)
    job_of = lambda leaves: eqx.combine(jax.tree.unflatten(structure, map(jnp.asarray, leaves)), rest)
    dtype = job.starts.dtype

    @jax.custom_jvp
    def zero(*leaves: Array) -> Array:
        return jnp.zeros((), dtype)

    @functools.partial(zero.defjvp, symbolic_zeros=True)
    def differentiate(leaves: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
        variables = tuple(not isinstance(dot, SymbolicZero) and eqx.is_inexact_array(dot) for dot in tangents)
        varied = jax.tree.unflatten(structure, variables)
        if absorbing_faces(job.sde) and any(jax.tree.leaves((varied.sde, varied.starts, varied.grid))):
            raise AccuracyError(_ABSORBED)
        taken = (*earlier, variables)
        slope = _zero(job_of(leaves), count, taken)
        if len(taken) > 1 or _can_jump(job):
            findings = _survey(job_of(jax.lax.stop_gradient(leaves)), count, taken)
            _refuse(jax.tree.map(surely, findings))
            slope += jnp.where(jnp.stack(jax.tree.leaves(findings)).any(), jnp.nan, 0).astype(dtype)
        moves = [dot.sum().astype(dtype) for dot, varied in zip(tangents, variables, strict=True) if varied]
        return zero(*leaves), slope * sum(moves)

    return zero(*leaves)


def _refuse(findings: _Findings) -> None:
    if names := [name for name, jumps in findings.jumps.items() if jumps]:
        raise AccuracyError(_JUMP.format(" and ".join(names)))
    if findings.kink:
        raise AccuracyError(_KINK)


def _programs(job: Job) -> dict[str, Program]:
    named = {
        "the drift": job.sde.drift,
        "the noise": job.sde.diffusion,
        "the discount": job.rate,
        "`f`": job.observable,
    }
    return {name: program for name, program in named.items() if isinstance(program, Program)}


def _can_jump(job: Job) -> bool:
    return any(map(has_switches, _programs(job).values()))


def _arguments(job: Job, program: Program, place: Place) -> tuple[PyTree, ...]:
    return (place[1:],) if program is job.observable else (place[0], place[1:], job.sde.params)


def _switches_at(job: Job, place: Place) -> Float[Array, " switches"]:
    """The switches of all the functions, and the distances to the faces."""
    lower, upper = ends(job.sde)
    distances = jnp.concatenate([place[1:] - lower, upper - place[1:]])[np.isfinite(job.sde.faces).ravel()]
    found = [switches(program, *_arguments(job, program, place)) for program in _programs(job).values()]
    return jnp.concatenate([*found, distances]).astype(place.dtype)


def _functions_at(job: Job, place: Place) -> dict[str, Float[Array, " outputs"]]:
    """Everything that the stepper evaluates. A kink in the noise is a jump in its Stratonovich correction."""
    place = place.at[1:].set(jnp.clip(place[1:], *ends(job.sde)))
    values = {name: program(*_arguments(job, program, place)).ravel() for name, program in _programs(job).items()}
    if job.sde.calculus == "stratonovich" or job.scheme.step is not EULER.step:
        t, x = place[0], just_inside(job.sde, place[1:])  # On a face the stepper takes the limit from inside.
        corrected = job.sde._with(calculus="stratonovich").ito_drift_at(t, x)
        values["the slope of the noise"] = corrected - job.sde.drift_at(t, x)
    return values


@inlining.filter_jit
def _survey(job: Job, count: int, taken: tuple[Variables, ...]) -> _Findings:
    surveys = [_move(job, count, variables) for variables in taken]
    places = _with_outliers(job, surveys[0][0])
    moves = sum(moving.astype(jnp.int32) for _, moving in surveys)
    values = jax.vmap(lambda place: _switches_at(job, place))(places)
    sizes = jax.tree.map(lambda v: jnp.nanmean(jnp.abs(v), 0), jax.vmap(lambda p: _functions_at(job, p))(places))

    # Pair places on one side of each switch with places on the other, in a scattered order.
    sides = jnp.stack([values > 0, values <= 0])
    crossed = sides.any(1).all(0)
    ranks = (1 + (np.arange(1, _CROSSINGS + 1)[:, None] * np.arange(len(places)) * _GOLDEN) % 1).astype(np.float32)

    def examine(switch: Array) -> dict[str, Array]:
        ends_of_paths = places[jnp.argmax(jnp.where(sides[None, :, :, switch], ranks[:, None], 0), -1)]
        jumps = jax.vmap(lambda path: _jumps_on(job, switch, path, sizes))(ends_of_paths)
        return jax.tree.map(jnp.any, jumps)

    jumps = loops.map(examine, jnp.arange(values.shape[1]))
    return _Findings(jax.tree.map(lambda j: (j & crossed & (moves > 0)).any(), jumps), (crossed & (moves > 1)).any())


def _move(
    job: Job, count: int, variables: Variables
) -> tuple[Float[Array, "paths times 1+dim"], Bool[Array, " switches"]]:
    """The places on the survey's paths, and whether each switch there changes with the `variables`."""
    arrays, rest = eqx.partition(job, eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays)

    def visit(shift: Array) -> tuple[Array, Array]:
        # Each variable moves at its own rate, so that no two cancel, as x and K would in x − K.
        rates = lambda i, leaf: 1 + ((i + 1 + np.arange(leaf.size) * len(leaves)) * _GOLDEN % 1).reshape(leaf.shape)
        shifted = [
            leaf + (shift * rates(i, leaf)).astype(leaf.dtype) if varied else leaf
            for i, (leaf, varied) in enumerate(zip(leaves, variables, strict=True))
        ]
        moved = eqx.combine(jax.tree.unflatten(structure, shifted), rest)
        grid, streams = moved.grid.evenly(_TIMES), jnp.arange(count, dtype=jnp.int32)
        starts = moved.starts[np.linspace(0, len(moved.starts) - 1, count).round().astype(np.int32)]
        later, _ = integrate(moved.sde, moved.scheme, grid, moved.seed, starts, streams)
        states = jnp.concatenate([starts[:, None], later], 1)
        places = jnp.concatenate([jnp.broadcast_to(grid.times[:, None], (count, _TIMES + 1, 1)), states], -1)
        return jax.vmap(jax.vmap(lambda place: _switches_at(moved, place)))(places), places

    zero = jnp.zeros((), job.starts.dtype)
    _, slopes, places = jax.jvp(visit, (zero,), (zero + 1,), has_aux=True)
    return places, (slopes != 0).any((0, 1))


def _with_outliers(job: Job, places: Float[Array, "paths times 1+dim"]) -> Float[Array, "places 1+dim"]:
    """The places, and others further out. Those stop at a face that has noise; paths seldom reach one that has none."""
    mean = jnp.nanmean(places[..., 1:], 0)

    def outlier(place: Place, mean: Array) -> Place:
        far = mean + _STRETCH * (place[1:] - mean)
        cut = jnp.clip(far, *ends(job.sde))
        reachable = (cut == far) | (noise_sizes(job.sde, place[0], cut) > 0)
        return place.at[1:].set(jnp.where(reachable, cut, place[1:]))

    outliers = jax.vmap(jax.vmap(outlier), (0, None))(places, mean)
    return jnp.concatenate([places, outliers]).reshape(-1, places.shape[-1])


def _jumps_on(job: Job, switch: Array, path: Float[Array, "2 1+dim"], sizes: dict[str, Array]) -> dict[str, Array]:
    """Whether each function jumps where the switch changes sign on this path. `sizes` are its typical values.

    Unlike a kink or a root, a jump changes a function far more across a narrow gap than over the stretches beside it.
    """
    found = crossings(lambda place: _switches_at(job, place)[switch, None], path, 1)
    before, after = found.before[0], found.after[0]
    margin = _WIDER * (after - before)
    values = jax.vmap(lambda place: _functions_at(job, place))(
        jnp.stack([before - margin, before, after, after + margin])
    )

    def jumps(values: Float[Array, "4 outputs"], size: Float[Array, " outputs"]) -> Array:
        left, across, right = jnp.abs(jnp.diff(values, axis=0))
        rounding = _ROUNDINGS * np.finfo(path.dtype).eps * jnp.fmax(jnp.abs(values).max(0), size)
        return (across > _WIDER * jnp.fmax(left, right) + rounding).any()

    return jax.tree.map(jumps, values, sizes)
