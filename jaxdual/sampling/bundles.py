"""The mean and covariance of the state after each of many short transitions, from a small *bundle* of paths for each.

The paths' Wiener increments are not drawn freely. They are the stochastic spherical–radial rule of Genz and Monahan:
pairs ±ρ q along the rows q of a random orthogonal matrix, with weights 1/2ρ². Whatever is linear in the noise then has
no sampling error, and the rest has no bias. The tables are fixed, so the moments are a smooth function of the model.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int
lazy from scipy.special import chdtri

from .. import loops
from ..arrays import AnyArray
from ..backend import states_at_once
from ..model.sde import SDE
from ..model.spread import fastest_rate
from .faces import ends, inside, ito_drift, meet_faces
from .layout import Parts, split
from .stepper import noise_width, shocks

_SEGMENTS, _FEWEST_SEGMENTS = 8, 2  # of a transition. The rule gives their increments, and a bridge fills each in.
_FEWEST_PAIRS, _MANY_PAIRS = 16, 48  # With many noises there are fewer segments, to stay below the second.
_FEWEST_STEPS, _STEPS_PER_TIME_SCALE = 8, 2
_STIFF_SHARE = 0.9  # No transition counts as less stiff than this quantile of them all.
_POOL = 61  # sets of normals for the bridges. It is prime, so that no stride through them repeats early.
_PATTERNS = 509  # of signs and columns, which make of one table as many different ones
_MOST_SUBSTEPS = 4096  # in a segment, before refinement. A transition that needs more has no moments.


class Legs(NamedTuple):
    """Transitions, along the last axis."""

    time: Float[AnyArray, " n"]
    gap: Float[AnyArray, " n"]
    start: Float[AnyArray, "dim n"]
    substeps: Int[AnyArray, " n"]  # in each segment. It is 0 for a transition that is not wanted.


class _Tables(NamedTuple):
    """For a block of transitions. The second path of a pair has the opposite normals."""

    rule: Float[np.ndarray, "columns pairs block"]
    weights: Float[np.ndarray, " pairs"]
    bridges: Float[np.ndarray, "pool sources pairs block"]
    signs: Float[np.ndarray, "patterns segments sources"]
    columns: Int[np.ndarray, "patterns segments sources"]  # of `rule`, for each increment


def size_of(sde: SDE) -> tuple[int, int]:
    """The segments of a transition, and the paths of a bundle."""
    segments, pairs = _sizes(noise_width(sde))
    return segments, 2 * pairs


def substeps_for(sde: SDE, time: AnyArray, gap: AnyArray, states: Float[AnyArray, "dim n"]) -> Int[Array, " n"]:
    """As many as keep a step within the model's fastest time at these states, or 0 if that is too many."""
    segments, (lower, upper) = size_of(sde)[0], ends(sde)

    def rate(t: Array, x: Array) -> Array:
        """The lower of those on either side, since a state may lie on a jump of the drift, or on a face."""
        steps = np.finfo(x.dtype).eps ** 0.5 * (jnp.abs(x) + jnp.std(states, 1))
        steps = jnp.where(steps > 0, steps, 1)

        def toward(steps: Array) -> Array:
            steps = jnp.where((x + steps < lower) | (x + steps > upper), -steps, steps)
            points = x[None] + steps[None] * np.eye(len(x) + 1, len(x), dtype=x.dtype)
            drifts = jax.vmap(lambda x: ito_drift(sde, t, x))(points)
            return fastest_rate((drifts[:-1] - drifts[-1:]).T / steps[None])

        return jnp.nanmin(jax.vmap(toward)(jnp.stack([steps, -steps])))

    rates = jax.vmap(rate, -1)(jnp.asarray(time), jnp.asarray(states))
    # Within a long gap, paths pass through states like those of the other transitions.
    rates = jnp.fmax(rates, jnp.sort(jnp.nan_to_num(rates))[int(_STIFF_SHARE * (len(rates) - 1))])
    steps = jnp.fmax(_STEPS_PER_TIME_SCALE * rates * gap, _FEWEST_STEPS)
    return jnp.where(steps <= _MOST_SUBSTEPS * segments, jnp.ceil(steps / segments), 0).astype(jnp.int32)


def bundle_moments(
    sde: SDE, legs: Legs, repeats: Int[AnyArray, ""], variant: Int[AnyArray, ""]
) -> tuple[Float[Array, "dim n"], Float[Array, "dim dim n"]]:
    """The mean move and the covariance, over so many `repeats` of a bundle. Each `variant` has other noise."""
    tables = jax.tree.map(jnp.asarray, _tables(noise_width(sde), legs.gap.dtype, states_at_once()))
    count, block = len(legs.gap), tables.rule.shape[-1]
    # A block takes as many steps as its hardest transition, so like ones go together.
    order = jnp.argsort(legs.substeps, stable=True)
    rows = jnp.pad(order, (-count % block, 0), "edge").reshape(-1, block)

    def of_block(inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        number, own = inputs[0], jax.tree.map(lambda part: part[..., inputs[1]], legs)
        weights = jnp.tile(tables.weights, 2)[None, :, None]

        def add(repeat: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            """Welford's update, by one whole bundle."""
            moves = _ends(sde, tables, own, 37 * number + 101 * variant + 3 * repeat) - own.start[:, None]
            mean = (weights * moves).sum(1)
            offsets, shift, share = moves - mean[:, None], mean - sums[0], 1 / (repeat + 1).astype(mean.dtype)
            covariance = (weights[None] * offsets[:, None] * offsets[None]).sum(2)
            covariance += (1 - share) * shift[:, None] * shift[None]
            return sums[0] + share * shift, sums[1] + share * (covariance - sums[1])

        zeros = jnp.zeros_like(own.start), jnp.zeros_like(own.start[:, None] * own.start[None])
        return loops.fori_loop(jnp.int32(0), jnp.where(own.substeps.max() > 0, repeats, 0), add, zeros)

    found = loops.map(of_block, (jnp.arange(len(rows), dtype=jnp.int32), rows))
    places = jnp.zeros_like(order).at[order].set(jnp.arange(count, dtype=order.dtype) + (-count % block))
    in_order = lambda part: jnp.moveaxis(part, 0, -2).reshape(*part.shape[1:-1], -1)[..., places]
    return jax.tree.map(in_order, found)


def _ends(sde: SDE, tables: _Tables, legs: Legs, label: Array) -> Float[Array, "dim paths block"]:
    """Where the paths of one bundle for each transition of a block end. The `label` picks their noise."""
    (segments, pairs), substeps, dtype = _sizes(noise_width(sde)), legs.substeps.max(), legs.gap.dtype
    h = legs.gap / (segments * substeps).astype(dtype)
    increments = tables.rule[tables.columns[label % _PATTERNS]] * tables.signs[label % _PATTERNS][..., None, None]
    # Each path reads the time at its own place within a step, so that no pulse falls between them all.
    delays = np.tile((np.arange(pairs) * 7 % pairs + 0.5) / pairs, 2).astype(dtype)
    advance = jax.vmap(jax.vmap(functools.partial(heun_step, sde), (0, 0, 0, 1)), (0, None, 0, 1))

    def step(number: Array, state: tuple[Parts, Array]) -> tuple[Parts, Array]:
        segment, left = number // substeps, (substeps - number % substeps).astype(dtype)
        fresh = increments[segment] * jnp.sqrt(left)
        free, remainder = state[0], jnp.where(number % substeps == 0, fresh, state[1])
        bridge = (
            tables.bridges[(number + label) % _POOL] * tables.signs[(label + 7 * number) % _PATTERNS, 0][:, None, None]
        )
        normals = remainder / left + jnp.sqrt(1 - 1 / left) * bridge
        t = legs.time[None] + (number.astype(dtype) + delays[:, None]) * h[None]
        return advance(
            jnp.asarray(t), jnp.asarray(h), free, jnp.concatenate([normals, -normals], 1)
        ), remainder - normals

    first = jax.vmap(jax.vmap(split))(jnp.broadcast_to(legs.start.T, (2 * pairs, *legs.start.T.shape)))
    free, _ = loops.fori_loop(jnp.int32(0), segments * substeps, step, (first, increments[0]))
    return jnp.moveaxis(inside(sde, free), -1, 0)


def heun_step(sde: SDE, t: Array, h: Array, free: Parts, normals: Array) -> Parts:
    """Heun's step for the drift, with the noise read half a step along it.

    Its weak order is 2 for additive noise. Otherwise it is 1, with an error of the fourth power of the noise.
    """
    first = split(ito_drift(sde, t, inside(sde, free)))
    halfway = jax.tree.map(lambda y, a: y + h / 2 * a, free, first)
    kick = shocks(sde.noise_at(t, inside(sde, halfway)), normals * jnp.sqrt(h))
    ahead = jax.tree.map(lambda y, a, b: y + h * a + b, free, first, kick)
    second = split(ito_drift(sde, t, inside(sde, ahead)))
    return meet_faces(sde, t, jax.tree.map(lambda y, a, b: y + h / 2 * a + b, halfway, second, kick))


def _sizes(sources: int) -> tuple[int, int]:
    """The segments, and the pairs of paths. There is a pair for each increment, or more."""
    segments = int(np.clip(_MANY_PAIRS // sources, _FEWEST_SEGMENTS, _SEGMENTS))
    return segments, max(segments * sources, _FEWEST_PAIRS)


@functools.lru_cache(16)
def _tables(sources: int, dtype: np.dtype, lanes: int) -> _Tables:
    segments, pairs = _sizes(sources)
    block, rng = int(np.clip(lanes // (8 * pairs), 8, 1024)), np.random.default_rng(0)
    # The squared radii follow χ² with two more degrees, spread a little more so that the fourth moment is exact too.
    squares = chdtri(pairs + 2, (np.arange(pairs) + 0.5) / pairs)
    candidates = squares[None] ** np.linspace(1, 1.2, 201)[:, None]
    candidates *= (1 / candidates).sum(1, keepdims=True)
    squares = candidates[abs(candidates.mean(1) - pairs - 2).argmin()]
    rows = np.linalg.qr(rng.standard_normal((block, pairs, pairs)))[0] * rng.choice([-1, 1], (block, pairs, 1))
    rule = (rows * squares[:, None] ** 0.5).T
    columns = rng.permuted(np.tile(np.arange(pairs, dtype=np.int32), (_PATTERNS, 1)), axis=1)[:, : segments * sources]
    bridges = rng.standard_normal((_POOL, sources, pairs, block))
    bridges /= np.sqrt((bridges**2 / squares[:, None]).sum(2, keepdims=True))
    signs = rng.choice([-1, 1], (_PATTERNS, segments, sources))
    rule, weights, bridges, signs = (part.astype(dtype) for part in (rule, 1 / (2 * squares), bridges, signs))
    return _Tables(rule, weights, bridges, signs, columns.reshape(signs.shape))
