"""Where the walls of a mesh stand, and how its elements are spaced between them.

Each axis has a *need*: the number of elements that it calls for between its lower wall and any point. That is a sum of
terms, for the width of the law, for layers at faces and kinks, and for the way to a rare exit. A mesh of any size cuts
the need into equal parts.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ..analysis import thresholds
from ..analysis.faces import Flags
from ..analysis.facts import Facts
from ..analysis.particles import LOUD, LOUDEST, PLAIN
from ..analysis.powers import INWARD, PerFace, Powers, powers
from ..arrays import AnyArray, Scalar, fetched, namespace, real_dtype, take
from ..model.box import Box
from ..model.equation import BackwardEquation
from ..model.region import Vector
from ..model.spread import fastest_rate
from ..tracing import compiling
from ..tracing.switches import has_switches
lazy from .task import task_of

Samples = Float[AnyArray, "dim samples"]

KNOTS = 129
_QUIETER = {1: 1.0, 2: 0.8, 3: 0.75}  # In several dimensions the walls must be nearer; see `Sight.survey`.
# Over an infinite time paths may go on for ever. The walls then stand so many times further out than anything that
# the model marks, and the check's so many times nearer than that.
_FAR, _NEARER, _LOUDNESS_POWER = 1e6, 30, 10
_STAND_BACK = (0.25, 0.15)  # shares of the core's width, by which the walls and the check's stand back at least
_TOWARD_ZERO = 8  # A wall that would stand back across 0 comes only so many times nearer to it than the particles do.
_NEAR_FACE = 0.5  # A wall moves out to a face that is within this share of the core's width.
_MOST_KINKS = 4  # of `f` on each axis, that the elements are graded toward

# What one element of degree 9 resolves: widths of the law; e-folds of the distance from the core, from a layer, and
# from a face without noise; and e-folds of a rare chance.
_WIDTHS, _OUTER_FOLDS, _LAYER_FOLDS, _POWER_FOLDS, _RARE_FOLDS = 1.9, 1.8, 1.2, 3.2, 7.0
_FINEST_SHARE = 4  # The law of a variable without noise is taken to have no features finer than its width over this.
_FADING = 1.8  # widths beyond the core, over which the law's own need fades
_MOST_FOR_WIDTH, _MOST_FOR_RARITY = {1: 32, 2: 8, 3: 2.5}, {1: 24, 2: 2, 3: 0.7}  # elements, by dimension
# A face without noise is approached until the share of the answer that lies beyond is this part of `rtol`. The check
# goes to this power of that share. No layer is thinner than the last two: as a share, and in roundings of its place.
_DEPTH, _CHECK_DEPTH, _THINNEST, _LAYER_ROUNDINGS = {1: 1e-4, 2: 3e-2, 3: 1.0}, 0.85, 1e-30, 1e4
_DEEPER_FOR_LAWS = 0.02  # Nearer to the face than the first elements, a density is only extrapolated.
_LEAST_POWER = 0.05  # of the distance from a face, that the elements follow
_REACH, _LAYERS = 3, 8  # Grading ends so many deviations of the whole time from a focus, and so many layers further.
_CORNER = 0.2  # of the core's width: the thickest layer at an exit in several dimensions, where corners are singular
_RUNGS, _EVEN = np.linspace(0, 1, 96), np.linspace(0, 1, 257)
_WARP = 0.02  # of the need, by which the check's knots are moved, so that it shares no edge with the solution


class Spacing(NamedTuple):
    """The placement of a mesh. Every field has one entry for each axis."""

    knots: Float[AnyArray, "dim knots"]  # They cut the need into equal parts. The first and the last are the walls.
    check_knots: Float[AnyArray, "dim knots"]
    need: Vector
    origin: Vector  # a typical state
    scale: Vector  # the width of the part where paths mostly are
    rate: Vector  # at which paths cross that, or settle

    @property
    def walls(self) -> PerFace:
        return self.knots[:, np.array([0, -1])].T

    @property
    def box(self) -> Box:
        return Box(self.origin, self.scale, *self.walls)


class _Outline(NamedTuple):
    walls: PerFace
    check_walls: PerFace
    core: PerFace  # where the starts, most paths and the wells are
    marks: PerFace  # where the starts and the wells are
    gaps: PerFace  # from each face to the nearest particle
    bases: Float[AnyArray, "3 dim"]  # typical states, the median in the middle


class _Local(NamedTuple):
    """The model along each axis."""

    speed: Samples
    variance: Samples
    rate: Samples


class _Foci(NamedTuple):
    """Points that the elements are graded toward, from a distance `reach` down to a layer's thickness."""

    position: Samples
    layer: Samples
    reach: Samples
    folds: Samples  # e-folds of the distance for each element


def place_mesh(facts: Facts, loudness: float = 1.0) -> Spacing:
    """`loudness` moves the walls out, as it does for a box."""
    equation, dim = facts.equation, facts.dim
    outline, faces = _outline(facts, loudness * _QUIETER[dim])
    spans = task_of(equation).spans(equation)
    xp = namespace(outline, faces, spans, facts.rtol)
    with np.errstate(all="ignore"):
        earliest = xp.where(spans > 0, spans, np.inf).min()
        latest = xp.where(spans.max() > 0, spans.max(), np.inf)
        share = _DEPTH[dim] * (1e-4 if facts.rtol is None else xp.clip(facts.rtol, 1e-10, 1e-3))
        share = share * (_DEEPER_FOR_LAWS if task_of(equation).is_about_laws else 1)
        inner = _inner_foci(facts, outline, earliest, latest)
        foci = [
            jax.tree.map(lambda *parts: xp.concatenate(parts, 1), own, inner)
            for own in (
                _face_foci(facts, outline, faces, depth, earliest, latest) for depth in (share, share**_CHECK_DEPTH)
            )
        ]
        x = _samples(outline, foci[0])
        local = fetched(_read(equation.bare(), outline.bases, x))
        of_law = _need_of_law(outline, x, local, latest)
        of_rarity = _need_of_rarity(facts, outline, faces, x, local, latest)
        smooth = of_law + of_rarity
        is_ring = equation.dynamics.boundary.periodic[:, None]
        evenly = smooth[:, -1:] * (x - x[:, :1]) / (x[:, -1:] - x[:, :1])
        needs = [xp.where(is_ring, evenly, smooth + _need_of_foci(own, x)) for own in foci]

        shares = np.linspace(0, 1, KNOTS)
        knots = _knots(x, needs[0], outline.walls, shares)
        check_knots = _knots(x, needs[1], outline.check_walls, shares + _WARP * np.sin(np.pi * shares))
        width = outline.core[1] - outline.core[0]
        usual = fetched(_read(equation.bare(), outline.bases, x * 0 + outline.bases[1][:, None]))
        rate = (usual.rate + usual.speed / width[:, None] + usual.variance / width[:, None] ** 2)[:, 0]
    found = knots, check_knots, needs[0][:, -1] - needs[0][:, 0], outline.bases[1], width, xp.where(rate > 0, rate, 1)
    return Spacing(*(part.astype(real_dtype()) for part in found))


def wanted_faces(facts: Facts, faces: Powers) -> Flags:
    """Those that must be walls, however seldom paths get there."""
    equation, behaviour, absorbing = facts.given, facts.behaviour, facts.given.dynamics.boundary.absorbing
    counts = absorbing | task_of(equation).is_about_exits
    return faces.takes(behaviour, absorbing) & ((behaviour.reached & counts) | equation.stationary)


def _outline(facts: Facts, loudness: float) -> tuple[_Outline, Powers]:
    """The walls stand beyond the loudest particles, and the check's beyond the loud ones."""
    equation, region, boundary = facts.equation, facts.region, facts.given.dynamics.boundary
    survey, wells = facts.sight.survey(loudness), facts.sight.wells(loudness)
    xp, outward = namespace(survey, wells, region, boundary), -INWARD.astype(real_dtype())
    outer = lambda one, other: outward * xp.maximum(outward * one, outward * other)
    inner = lambda one, other: outward * xp.minimum(outward * one, outward * other)
    center = region.clipped(region.center)[None]
    marks, reach = outer(xp.stack(region.corners), wells), xp.stack(survey.reach(region.probes(), loudness), 1)

    unit = xp.maximum(abs(marks - center), xp.where(xp.isfinite(region.faces), abs(region.faces - center), 0)).max(0)
    far = (_FAR * loudness**_LOUDNESS_POWER if equation.stationary else np.inf) * unit[None]
    goes_on = ~(abs(reach[PLAIN] - center) < far / _NEARER**2).all(0, keepdims=True)
    core = xp.where(goes_on, marks, outer(marks, reach[PLAIN]))
    bases = xp.where(goes_on, center + np.array([[-1], [0], [1]], center.dtype) * region.radius[None], survey.quantiles)
    bases, width = region.clipped(bases), xp.diff(core, axis=0)
    faces = fetched(powers(equation.bare(), bases[1], width[0]))

    gaps = abs(reach[LOUDEST] - region.faces)
    is_face = xp.isfinite(region.faces) & (wanted_faces(facts, faces) | (gaps < _NEAR_FACE * width))
    period = xp.stack([boundary.start, boundary.start + boundary.period])
    on_ring = lambda ends: xp.where(boundary.periodic[None], period, ends)

    def walls(group: int, back: float, farthest: AnyArray) -> PerFace:
        found = inner(outer(reach[group], core + outward * back * width), center + outward * farthest)
        # A variable that keeps its sign, as a price does, may have an unstated face at 0.
        found = xp.where(outward * reach[LOUDEST] < 0, inner(found, reach[group] / _TOWARD_ZERO), found)
        return on_ring(xp.where(is_face, region.faces, region.clipped(found)))

    both = walls(LOUDEST, _STAND_BACK[0], far), walls(LOUD, _STAND_BACK[1], far / _NEARER)
    return _Outline(*both, on_ring(core), on_ring(marks), gaps, boundary.wrapped(bases)), faces


def _face_foci(
    facts: Facts, outline: _Outline, faces: Powers, share: Scalar, earliest: Scalar, latest: Scalar
) -> _Foci:
    """At a face with noise there is a layer. At one without, the solution goes as a power of the distance."""
    xp, width = namespace(outline, faces, share, earliest, facts.behaviour), outline.core[1:] - outline.core[:1]
    whole = xp.broadcast_to(outline.walls[1:] - outline.walls[:1], outline.walls.shape)
    takes = faces.takes(facts.behaviour, facts.given.dynamics.boundary.absorbing)

    # A layer is as thin as the noise spreads in the earliest time, or as the drift presses it.
    layer = xp.fmin(xp.sqrt(faces.variance * earliest), 2 * faces.variance / faces.speed)
    reach = _REACH * xp.sqrt(faces.variance * latest) + _LAYERS * xp.where(xp.isfinite(layer), layer, 0)
    reach = xp.fmin(reach, whole)
    if facts.dim > 1:  # An exit has singular corners, and a face that reflects needs less.
        layer = xp.where(takes, xp.fmin(xp.where(faces.variance > 0, layer, np.inf), _CORNER * width), 2 * layer)
        reach = xp.where(takes, xp.fmax(reach, width), reach)

    is_power = facts.behaviour.silent & (faces.variance > 0)
    layer = xp.where(is_power, _depth(facts, outline, faces, takes, share), layer)
    reach = xp.where(is_power, xp.fmax(width, outline.gaps), reach)
    is_focus = (outline.walls == facts.region.faces) & (layer < reach) & (is_power | (layer > 0))
    least = _THINNEST * width + _LAYER_ROUNDINGS * np.finfo(width.dtype).eps * abs(outline.walls)
    layer, reach = xp.where(is_focus, xp.maximum(layer, least), whole), xp.where(is_focus, reach, whole)
    return _Foci(outline.walls.T, layer.T, reach.T, xp.where(is_power, _POWER_FOLDS, _LAYER_FOLDS).T)


def _depth(facts: Facts, outline: _Outline, faces: Powers, takes: Flags, share: Scalar) -> PerFace:
    """The distance from a face without noise, within which only this `share` of the answer is decided.

    Where the face takes paths, that share goes as the scale function does, or as the time to cross the distance. Nor
    need the elements go much nearer to a face than the particles do, if paths never reach it.
    """
    equation, is_reached = facts.given, facts.behaviour.reached
    xp, width = namespace(outline, faces, share, is_reached), outline.core[1:] - outline.core[:1]
    power = xp.where(takes, xp.minimum(1 - faces.pull, xp.where(is_reached, 2 - faces.noise, 1)), 1)
    is_graded = takes | task_of(equation).is_about_laws | (facts.dim == 1)
    by_share = xp.where(is_graded, share ** (1 / xp.clip(power, _LEAST_POWER, 1)), 1) * width
    by_paths = xp.where(is_reached | (takes & equation.stationary), 0, outline.gaps / 3)
    return xp.where(faces.is_logarithmic, by_share if equation.stationary else by_paths, xp.maximum(by_share, by_paths))


def _inner_foci(facts: Facts, outline: _Outline, earliest: Scalar, latest: Scalar) -> _Foci:
    """The kinks of `f`, and the start of a law. There the solution is as sharp as the earliest time leaves it."""
    equation, xp = facts.equation, namespace(outline, earliest, facts.region)
    width = (outline.core[1] - outline.core[0])[:, None]
    room = thresholds.Room(0, 0, _MOST_KINKS * has_switches(equation.observable))
    kinks = thresholds.locate(equation, Box(outline.bases[1], width[:, 0], *outline.walls), room).observable
    start = equation.region.center[:, None] if task_of(equation).is_about_laws else np.full((facts.dim, 1), np.inf)
    positions = xp.concatenate([start.astype(width.dtype), kinks], 1)
    is_focus = xp.isfinite(positions)
    positions = xp.where(is_focus, positions, outline.bases[1][:, None])
    variance = fetched(_read(equation.bare(), outline.bases, positions)).variance
    layer, reach = 1.5 * xp.sqrt(variance * earliest), xp.fmin(_REACH * xp.sqrt(variance * latest), width)
    is_focus &= (layer > 0) & (layer < reach)
    # Several foci on one axis share their elements.
    folds = _LAYER_FOLDS * xp.sqrt(xp.maximum(is_focus.sum(1, keepdims=True), 1).astype(width.dtype)) + 0 * positions
    return _Foci(positions, xp.where(is_focus, layer, width), xp.where(is_focus, reach, width), folds)


def _samples(outline: _Outline, foci: _Foci) -> Samples:
    """Rising points between the walls, as dense as the need is anywhere."""
    xp, dim = namespace(outline, foci), len(foci.position)
    (lower, upper), (low, high) = outline.walls[..., None], outline.core[..., None]
    rungs, even = _RUNGS.astype(low.dtype)[None, None], _EVEN.astype(low.dtype)[None]
    anchors = xp.concatenate([foci.position, low, high, 0 * low], 1)
    finest = xp.concatenate(
        [foci.layer / 8, *[(high - low) / 256] * 2, xp.abs(outline.walls).min(0)[:, None] + (high - low) * 1e-12], 1
    )
    finest = xp.minimum(finest, (upper - lower) / 64)[..., None]
    distances = finest * ((upper - lower)[..., None] / finest) ** rungs
    around = (anchors[..., None] + xp.concatenate([-distances, distances], -1)).reshape(dim, -1)
    x = xp.concatenate([lower, upper, around, low + (high - low) * even, lower + (upper - lower) * even], 1)
    return xp.sort(xp.clip(x, lower, upper), 1)


@compiling.jit
def _read(equation: BackwardEquation, bases: Float[Array, "3 dim"], x: Samples) -> _Local:
    """Each is the mean over the time, and over the lines through the `bases`."""
    is_own = np.eye(equation.dim, dtype=bool)

    def at(t: AnyArray, base: Array, own: AnyArray, position: AnyArray) -> _Local:
        state = jnp.where(own, position, base)
        drift, variance = (
            jnp.where(own, part[0], 0).sum() for part in equation.dynamics.continuous.marginals(t, state[None])
        )
        return _Local(abs(drift), variance, fastest_rate(equation.drift_jacobian(t, state)))

    def on_line(t: AnyArray, base: Array) -> _Local:
        return jax.vmap(jax.vmap(at, (None, None, None, 0)), (None, None, 0, 0))(t, base, is_own, x)

    lines = bases[1:2] if equation.dim == 1 else bases
    found = jax.vmap(jax.vmap(on_line, (None, 0)), (0, None))(equation.sample_times()[::4], lines)
    return jax.tree.map(lambda part: jnp.where(jnp.isfinite(part), part, 0).mean((0, 1)), found)


def _integral(x: Samples, density: Samples) -> Samples:
    """From the lower wall. Where a density is infinite, as at a zero of the noise, a step counts for little."""
    xp = namespace(x, density)
    steps = xp.diff(x, axis=1) * xp.minimum(density[:, 1:], density[:, :-1])
    steps = xp.where(xp.isfinite(steps), steps, 0)
    return xp.pad(xp.cumsum(steps, 1), ((0, 0), (1, 0)))


def _at_most(need: Samples, most: float) -> Samples:
    return need * (most / namespace(need).maximum(need[:, -1:], most))


def _need_of_law(outline: _Outline, x: Samples, local: _Local, latest: Scalar) -> Samples:
    """Across the core, by the width that a law has there; and beyond it, by the logarithm of the distance."""
    xp, (low, high) = namespace(outline, x, local, latest), outline.core[..., None]
    bulk = xp.maximum(abs(outline.bases[2] - outline.bases[0])[:, None] * 0.6, (high - low) / 30)
    rate = xp.maximum(local.rate, 1 / latest)
    # A variable without noise of its own spreads as fast as the others move it.
    without_noise = xp.clip(xp.nan_to_num(rate / local.speed, posinf=0), 1 / bulk, _FINEST_SHARE / bulk)
    per_width = xp.where((local.variance > 0).any(1, keepdims=True), xp.sqrt(rate / local.variance), without_noise)
    inside = xp.clip(x, low, high)
    below, above = (_integral(x, xp.where(is_out, per_width, 0)) for is_out in (x <= low, x >= high))
    fading = (1 + ((below[:, -1:] - below + above) / _FADING) ** 2) ** -1.5
    by_width = _at_most(_integral(x, per_width * fading) / _WIDTHS, _MOST_FOR_WIDTH[len(x)])
    half = (high - low) / 2
    by_distance = (inside - low) / half + xp.sign(x - inside) * xp.log1p(xp.abs(x - inside) / half)
    return by_width + (by_distance - by_distance[:, :1]) / _OUTER_FOLDS


def _need_of_rarity(
    facts: Facts, outline: _Outline, faces: Powers, x: Samples, local: _Local, latest: Scalar
) -> Samples:
    """On the way to an exit, or from one well to another, a chance may fall by many e-folds."""
    xp, is_exit = (
        namespace(outline, x, local, latest, facts.behaviour),
        wanted_faces(facts, faces) & facts.behaviour.reached,
    )
    (low, high), (first, last) = outline.marks[..., None], xp.where(is_exit, outline.walls, outline.marks)[..., None]
    is_on_way = (x >= first) & (x <= last) & (is_exit.any(0)[:, None] | facts.given.stationary)
    per_deviation = 1 / xp.sqrt(local.variance * latest)
    in_time = 0 * x
    for is_beyond in (x <= low, x >= high):
        own = xp.where(is_beyond & is_on_way, per_deviation, 0)
        in_time += own * _integral(x, own)[:, -1:]
    against_drift = xp.where(is_on_way, 2 * local.speed / local.variance, 0)
    return _at_most((_integral(x, in_time) + _integral(x, against_drift)) / _RARE_FOLDS, _MOST_FOR_RARITY[len(x)])


def _need_of_foci(foci: _Foci, x: Samples) -> Samples:
    xp, offsets = namespace(foci, x), x[:, None] - foci.position[..., None]
    folds = xp.log1p(xp.abs(offsets) / foci.layer[..., None]) - xp.log1p(xp.abs(offsets) / foci.reach[..., None])
    return (xp.sign(offsets) * folds / foci.folds[..., None]).sum(1)


def _knots(x: Samples, need: Samples, walls: PerFace, shares: np.ndarray) -> Float[AnyArray, "dim knots"]:
    xp, found = namespace(x, need, walls), []
    for axis in range(len(x)):
        (own_x, own_need), ends = take((x, need), axis), walls[:, axis]
        first, last = xp.interp(ends, own_x, own_need)
        inner = xp.interp(first + (last - first) * shares[1:-1].astype(x.dtype), own_need, own_x)
        found.append(xp.concatenate([ends[:1], inner, ends[1:]]))
    return xp.stack(found)
