"""Kalman's filter, which is exact for a linear model with additive normal noise."""

import dataclasses
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from .. import linalg, loops
from ..arrays import AnyArray, Scalar, real_dtype, running_maximum, take
from ..data.record import Record, Row
from ..model.dynamics import State
from ..model.sde import SDE
from ..propagators.fixed_steps import runge_kutta
from ..tracing import compiling
from .belief import Belief, Linearised, NormalFilter, conditioned, linearised
from .loop import Step, run
from .plan import FilterPlan, Origin, Seed, smoothed_moments
from .small import Matrix, product
from .space import StateSpace

_DOUBLINGS = 30  # of a first step of order 2. Its error is then below 1e-12 for gaps of up to 1,000 time scales.
# The stationary law is the transition over 2⁶⁰ steps of 2⁻²⁰ of the fastest time. So a rate counts as 0 if it is below
# about 1e-10 of the fastest.
_LONG_DOUBLINGS, _FIRST_SHARE, _FORGOTTEN = 60, 2.0**-20, 1e-9
_WORK_PER_ROW, _WORK_PER_PRODUCT = 1e-6, 3e-10


class Move(NamedTuple):
    """x ↦ x + change · x + shift + normal noise of this covariance; or, per unit of time, the rates of the three."""

    change: Matrix
    shift: State
    covariance: Matrix

    def then(self, later: Move) -> Move:
        half = self.covariance + product(later.change, self.covariance)
        return Move(
            self.change + later.change + product(later.change, self.change),
            self.shift + later.shift + product(later.change, self.shift),
            half + product(half, later.change.T) + later.covariance,
        )


def rates_at(sde: SDE, t: Scalar, x: State) -> Move:
    """The model linearised about x, for deviations from x."""
    return Move(jax.jacfwd(sde.ito_drift_at, 1)(t, x), sde.ito_drift_at(t, x), sde.covariance_at(t, x))


def move_over(rates: Move, span: Scalar, doublings: int = _DOUBLINGS) -> Move:
    """The exact transition for constant rates, however stiff."""
    half = jax.tree.map(lambda rate: rate * (span * 2.0 ** -(doublings + 1)), rates)
    # Two of Euler's half steps have half the error of one whole step, so this combination has order 2.
    first = jax.tree.map(lambda twice, half: 2 * (twice - half), half.then(half), half)
    return loops.fori_loop(0, doublings, lambda _, move: move.then(move), first)


class _Prepared(NamedTuple):
    move: Move
    row: Linearised
    first: Bool[Array, ""]


class Kalman(NormalFilter):
    """`moves` holds the transitions over the `gaps` that occur, if those are few."""

    is_light = True

    start: Belief
    gaps: Float[AnyArray, " gaps"] | None
    moves: Move | None
    steps: int = eqx.field(static=True)

    def blank(self) -> Belief:
        return self.start

    def prepare(self, row: Row) -> _Prepared:
        return _Prepared(
            self._move(row), linearised(self.space, row, jnp.zeros_like(self.start.mean)), jnp.asarray(row.first)
        )

    def advance(self, law: Belief, prepared: _Prepared) -> Step[Belief]:
        move = prepared.move
        carried = lambda covariance, noise: Move(move.change, law.mean, covariance).then(
            move._replace(covariance=noise)
        )
        moved = carried(law.covariance, move.covariance)
        diffuse = None if law.diffuse is None else carried(law.diffuse, jnp.zeros_like(law.diffuse)).covariance
        moved_law = Belief(moved.shift, moved.covariance, diffuse)
        predicted = jax.tree.map(lambda fresh, old: jnp.where(prepared.first, fresh, old), self.start, moved_law)
        return Step(predicted, *conditioned(predicted, prepared.row, prepared.first))

    def _move(self, row: Row) -> Move:
        if self.gaps is not None:
            return take(self.moves, jnp.argmin(jnp.abs(self.gaps - row.gap)))  # type: ignore[return-value]
        rates = lambda t: rates_at(self.space.sde, t, jnp.zeros_like(self.start.mean))
        if not self.space.form.varies:
            return move_over(rates(row.time), row.gap)

        def rate(t: Array, move: Move) -> Move:
            now = rates(t)
            spreading = product(now.change, move.covariance)
            return Move(
                now.change + product(now.change, move.change),
                now.shift + product(now.change, move.shift),
                now.covariance + spreading + spreading.T,
            )

        return runge_kutta(rate, row.time - row.gap, row.gap, self.steps, jax.tree.map(jnp.zeros_like, rates(row.time)))


class KalmanPlan(FilterPlan):
    """`origin` is None if the parameters are to decide it. `steps` are per gap, for a model that reads the time."""

    origin: str | None = eqx.field(static=True)
    steps: int = eqx.field(static=True, default=0)

    def filter(self, space: StateSpace, record: Record, seed: Seed) -> Kalman:
        gaps = None if space.form.varies or record.distinct is None else jnp.asarray(record.distinct)
        moves = None if gaps is None else jax.vmap(move_over, (None, 0))(_constant_rates(space), gaps)
        return Kalman(space, self._start(space), gaps, moves, self.steps)

    def coarser(self) -> Self | None:
        return dataclasses.replace(self, steps=2 * self.steps // 3) if self.steps else None

    def work(self, space: StateSpace, record: Record) -> float:
        products = 3 + (12 * self.steps or (3 * _DOUBLINGS if record.distinct is None else 0))
        return record.size * (_WORK_PER_ROW + _WORK_PER_PRODUCT * products * (space.dim + 1) ** 3)

    def suits(self, space: StateSpace) -> bool:
        is_start_right = self.origin is None or (self.origin == Origin.GIVEN) == (space.initial is not None)
        return space.form.is_linear and bool(self.steps) == space.form.varies and is_start_right

    def moments(self, space: StateSpace, record: Record, seed: Seed) -> tuple[Array, Array]:
        filter = self.filter(space, record, seed)
        if filter.start.diffuse is None:
            return smoothed_moments(filter, record)
        proper = lambda: smoothed_moments(
            dataclasses.replace(filter, start=filter.start._replace(diffuse=None)), record
        )
        return jax.lax.cond(filter.start.diffuse.any(), lambda: _smoothed_from_flat(filter, record), proper)

    def __repr__(self) -> str:
        return "Kalman's filter"

    def _start(self, space: StateSpace) -> Belief:
        if space.initial is not None:
            return Belief(*space.initial(space.params))
        eye = jnp.eye(space.dim, dtype=real_dtype())
        flat = Belief(0 * eye[0], 0 * eye, eye)
        if self.origin == Origin.FLAT or space.form.varies:
            return flat
        rates, settles = _constant_rates(space), has_stationary_law(space)
        # Rates that don't settle are replaced, so that no infinity reaches a derivative.
        limit = _long_run(rates._replace(change=jnp.where(settles, rates.change, -eye)))
        if self.origin == Origin.STATIONARY:
            return Belief(jnp.where(settles, limit.shift, jnp.nan), limit.covariance)
        return jax.tree.map(lambda a, b: jnp.where(settles, a, b), Belief(limit.shift, limit.covariance, 0 * eye), flat)


def _smoothed_from_flat(filter: Kalman, record: Record) -> tuple[Array, Array]:
    """A flat law is a proper one whose mean is flat, so that mean is integrated out afterwards, as de Jong does."""
    variances = run(filter, record, lambda filter, step, row: jnp.diag(step.predicted.covariance))[1].mean(0)
    spread = jax.lax.stop_gradient(
        jnp.diag(jnp.where(variances > 0, variances, 1))
    )  # Any will do that loses few digits.

    def from_mean(center: State) -> tuple[Array, tuple[Array, Array]]:
        mean, covariance = smoothed_moments(dataclasses.replace(filter, start=Belief(center, spread)), record)
        return mean, (mean, covariance)

    slopes, (mean, covariance) = jax.jacfwd(from_mean, has_aux=True)(jnp.zeros_like(variances))
    eye = jnp.eye(len(spread), dtype=spread.dtype)
    firsts = running_maximum(jnp.where(record.rows.first, record.rows.number, 0))
    gains = linalg.solve_each((eye[None] - slopes[firsts]).swapaxes(1, 2), slopes.swapaxes(1, 2)).swapaxes(1, 2)
    widening = jax.vmap(lambda gain, slope: product(product(gain, spread), slope.T))(gains, slopes)
    return mean + jax.vmap(product)(gains, mean[firsts]), covariance + widening


@compiling.filter_jit
def has_stationary_law(space: StateSpace) -> Bool[Array, ""]:
    """Whether a linear model with constant rates forgets its start."""
    change = _long_run(jax.lax.stop_gradient(_constant_rates(space))).change
    memory = change + jnp.eye(len(change), dtype=change.dtype)
    # Traces don't depend on the units of the components.
    left = jnp.abs(jnp.trace(product(memory, memory))) + jnp.abs(jnp.trace(memory))
    return left < _FORGOTTEN + 64 * jnp.finfo(change.dtype).eps


def _constant_rates(space: StateSpace) -> Move:
    return rates_at(space.sde, jnp.zeros((), real_dtype()), jnp.zeros(space.dim, real_dtype()))


def _long_run(rates: Move) -> Move:
    fastest = jax.lax.stop_gradient(jnp.abs(rates.change).sum(1).max())
    return move_over(rates, _FIRST_SHARE * 2.0**_LONG_DOUBLINGS / jnp.where(fastest > 0, fastest, 1), _LONG_DOUBLINGS)
