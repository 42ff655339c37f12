"""Steps of dv/dt = G v that sum a series for exp(hG) v. The same summands give the solution within the step."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from .. import loops
from ..arrays import AnyArray, Scalar
from ..errors import nan_unless
from ..tracing.tracers import in_any_member
from .stepping import DEEPEST_CUT, MOST_STEPS, SHORTEST_STEP, Product, Solved, Stepped, Vectors, error_norm, unit_size

Number = Float[Array, ""]

# With 8 stages, a pole at 1/0.16 makes the rational step L-stable and of order 7.
STAGES, POLE = 8, 0.16
CHEBYSHEV_TERMS, REACH = 64, 120.0  # The last weight is then about 1e-14.
_SAFETY, _MOST_GROWTH = 0.9, 10  # of a step's length, beside the one that its error suggests; and over the last one
_STRETCH = 0.05  # A step that falls short of the end by less than this share of its length is stretched to reach it.


class Series(NamedTuple):
    """A step Σ wₖ(θ) Tₖ to the fraction θ of its length h, where T₀ = v.

    Attributes:
        summand: gives Tₖ from h, k and the two summands before, the nearer first.
        weights: gives w₀(θ), w₁(θ), ….
    """

    summand: Callable[[Number, Number, Vectors, Vectors], Vectors]
    weights: Callable[[Number], Float[Array, " summands"]]


def taylor_series(product: Product, length: int) -> Series:
    """Σ θᵏ (hG)ᵏ v / k!, which needs only products with G."""
    powers = lambda fraction: jnp.stack([fraction**k for k in range(length + 1)])
    return Series(lambda h, k, previous, _: h / k * product(previous), powers)


def chebyshev_series(product: Product) -> Series:
    """exp(θhG) v in Chebyshev polynomials, for an hG whose eigenvalues lie near the interval from −`REACH` to 0.

    A step reaches as far as the square of its number of products, where Taylor's reaches in proportion to it.
    """
    angles = np.pi * (np.arange(2 * CHEBYSHEV_TERMS) + 0.5) / (2 * CHEBYSHEV_TERMS)
    degrees = np.arange(CHEBYSHEV_TERMS + 1)[:, None]
    transform = np.where(degrees > 0, 2, 1) * np.cos(degrees * angles) / len(angles)

    def summand(h: Number, k: Number, previous: Vectors, earlier: Vectors) -> Vectors:
        mapped = previous + 2 * h / REACH * product(previous)
        return jnp.where(k == 1, mapped, 2 * mapped - earlier)

    return Series(summand, lambda fraction: transform @ jnp.exp(-fraction * REACH * np.sin(angles / 2) ** 2))


def rational_series(resolvent: Product) -> Series:
    """An L-stable step for stiff systems, from the resolvent R = (I − γhG)⁻¹ with γ = `POLE`, and so for one length h.

    The generating function of the Laguerre polynomials gives exp(θhG) = Σ Lₖ(θ/γ) (I − R)ᵏ R.
    """
    summand = lambda h, k, previous, _: jnp.where(k == 1, solved := resolvent(previous), previous - solved)
    return Series(summand, lambda fraction: jnp.append(0 * fraction, laguerre_weights(fraction)))


def laguerre_weights(fraction: Float[AnyArray, "*times"]) -> Float[Array, " stages *times"]:
    """The weights of the stages of `rational_series`, at this fraction of a step."""
    values = [0 * fraction, 1 + 0 * fraction]
    for k in range(STAGES - 1):
        values.append(((2 * k + 1 - fraction / POLE) * values[-1] - k * values[-2]) / (k + 1))
    return jnp.stack(values[1:])


class Control(NamedTuple):
    """How long the steps are. With a `tolerance` for the last summand they adapt, and otherwise they are all equal."""

    first_step: Scalar
    tolerance: float | None = None
    most_steps: Scalar = MOST_STEPS


class _March(NamedTuple):
    start: Number
    length: Number  # of the next step
    v: Vectors
    steps: Number
    saved: Solved | None
    times_saved: Int[Array, ""]


def summed(series: Series, v: Vectors, control: Control, fractions: Float[Array, " times"] | None) -> Stepped:
    """The solution at these `fractions` of the interval from 0 to 1, or else at its end. It is NaN if steps run out."""
    size, one = unit_size(v), jnp.ones((), v.dtype)
    ranks = None if fractions is None else jnp.argsort(fractions)
    rising = None if fractions is None else jnp.append(fractions[ranks], jnp.inf)

    def is_running(old: _March) -> Bool[Array, ""]:
        return (
            (old.start < 1) & (old.length >= SHORTEST_STEP) & (old.steps < jnp.minimum(control.most_steps, MOST_STEPS))
        )

    def onward(old: _March) -> _March:
        end = old.start + old.length
        end = jnp.where(end > 1 - _STRETCH * old.length, one, end)
        moved, last, summands = _step(series, old.v, end - old.start, keeps_summands=fractions is not None)
        is_good, length = jnp.asarray(True), old.length
        if control.tolerance is not None:
            error = error_norm(last / (control.tolerance * (1 + jnp.maximum(abs(old.v), abs(moved)))))
            is_good, length = error < 1, (end - old.start) * _growth(error, len(series.weights(one)) - 1)
        is_taken, saved, count = is_running(old) & is_good, old.saved, old.times_saved
        if rising is not None:
            at = lambda time: jnp.tensordot(series.weights((time - old.start) / (end - old.start)), summands, 1)
            saved, count = _saved_until(jnp.where(is_taken, end, -1), rising, at, saved, count)
        start, length = jnp.where(is_taken, end, old.start), jnp.where(is_running(old), length, old.length)
        steps = old.steps + is_running(old).astype(v.dtype)
        return _March(start, length, jnp.where(is_taken, moved, old.v), steps, saved, count)

    # Under `vmap` a member that has finished takes no more steps, which is cheaper than having all its values selected.
    saved = None if fractions is None else jnp.full((len(fractions), *v.shape), jnp.nan, v.dtype)
    first = _March(0 * one, jnp.asarray(control.first_step, v.dtype), v / size, 0 * one, saved, jnp.int32(0))
    found = loops.while_loop(lambda old: in_any_member(is_running(old)), onward, first)
    values = found.v[None] if found.saved is None or ranks is None else found.saved[jnp.argsort(ranks)]
    return Stepped(nan_unless(found.start == 1, values * size[None]), found.steps)


def _step(series: Series, v: Vectors, h: Number, keeps_summands: bool) -> tuple[Vectors, Vectors, Array]:
    """The end of the step, its last term, and all the summands."""

    def add(carry: tuple[Vectors, ...], stage: tuple[Array, Array]) -> tuple[tuple[Vectors, ...], Array]:
        (previous, earlier, total), (k, weight) = carry, stage
        summand = series.summand(h, k, previous, earlier)
        return (summand, previous, total + weight * summand), summand if keeps_summands else k

    weights = series.weights(jnp.ones_like(h))
    stages = jnp.arange(1, len(weights), dtype=v.dtype), weights[1:]
    (last, _, total), kept = loops.scan(add, (v, v, weights[0] * v), stages)
    return total, weights[-1] * last, jnp.concatenate([v[None], kept]) if keeps_summands else kept


def _growth(error: Number, order: int) -> Number:
    """The next step's length over this one's. A step that was good is not followed by a shorter one."""
    suggested = jax.lax.stop_gradient(_SAFETY * error ** (-1 / order))
    return jnp.where(error < 1, jnp.clip(suggested, 1, _MOST_GROWTH), jnp.clip(suggested, DEEPEST_CUT, _SAFETY))


def _saved_until(
    end: Number, rising: Float[Array, " times+1"], at: Callable[[Number], Vectors], saved: Solved | None, count: Array
) -> tuple[Solved, Array]:
    """With the values `at` the times up to this end."""
    assert saved is not None

    def save(both: tuple[Solved, Array]) -> tuple[Solved, Array]:
        saved, count = both
        is_due = rising[count] <= end
        place = jnp.where(is_due, count, len(saved))
        return saved.at[place].set(at(rising[count]), mode="drop"), count + is_due.astype(count.dtype)

    return loops.while_loop(lambda both: in_any_member(rising[both[1]] <= end), save, (saved, count))
