"""The filter for counts. Its law is a chance for each state of a box, and moves by the master equation."""

import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from .. import linalg, loops
from ..arrays import AnyArray, real_dtype
from ..bases.count_chain import CountChain
from ..bases.states import Layout
from ..data.record import Record, Row
from ..errors import nan_unless
from ..model.observations import Gaussian
from ..sampling.faces import ends
from .loop import Filter, Points, Step, Tilt
from .plan import Numbers, Origin, Seed, StartedPlan
from .space import StateSpace
from .transport import Masses, stationary_masses

_CHECK_PACE = 0.9  # The check uniformises at this share of the rate, so that it doesn't share a short series' error.
_MOST_EXCESS = 1.8  # times the rate of uniformisation. If a state is left faster than this, the series is unstable.
_WORK_PER_TERM, _WORK_PER_ENTRY, _WORK_PER_STATE = 1e-6, 1e-9, 2e-8  # see `jaxdual.budget`


class CountFilter(Filter[Masses]):
    is_light = True

    plan: "CountFilterPlan"
    chain: CountChain
    x: Float[Array, "states dim"]
    is_live: Bool[Array, " states"]  # A path that gets beyond these is lost, and can't have given the rows.
    start: Masses

    def blank(self) -> Masses:
        return self.start

    def advance(self, law: Masses, row: Row) -> Step[Masses]:
        predicted = jnp.where(row.first, self.start, self._moved(law, row.gap))
        logs = jnp.where(self.is_live, jax.vmap(functools.partial(_log_chance, self.space, row))(self.x), -jnp.inf)
        largest = jax.lax.stop_gradient(jnp.nan_to_num(logs.max(), neginf=0))
        total = (masses := predicted * jnp.exp(logs - largest)).sum()
        is_possible = ~(total <= 0)
        evidence = jnp.where(is_possible, largest + jnp.log(jnp.where(is_possible, total, 1)), -jnp.inf)
        updated = jnp.where(is_possible, masses / jnp.where(is_possible, total, 1), predicted)
        return Step(predicted, updated, self.plan.start.counted(evidence, row.first))

    def points(self, law: Masses) -> Points:
        return Points(law / law.sum(), self.x)

    def tilted(self, law: Masses, tilt: Tilt) -> tuple[Masses, Array]:
        masses = law * tilt.factors(self.points(law))
        return masses / masses.sum(), jnp.log(masses.sum())

    def _moved(self, masses: Masses, gap: AnyArray) -> Masses:
        """Uniformisation with a fixed number of terms, which a gradient can run back through."""
        pace, product = self.plan.pace, self.chain.product(is_forward=True)
        weights = jax.scipy.stats.poisson.pmf(np.arange(self.plan.terms, dtype=masses.dtype), pace * gap)

        def add(state: tuple[Array, Array], weight: Array) -> tuple[tuple[Array, Array], None]:
            power, total = state
            return (power + product(power) / pace, total + weight * power), None

        _, total = loops.scan(add, (masses[None], jnp.zeros_like(masses[None])), weights / weights.sum())[0]
        return nan_unless((self.chain.leaving.max() <= _MOST_EXCESS * pace) & (weights[-1] < 1e-9), total[0])


def _log_chance(space: StateSpace, row: Row, x: Float[Array, " dim"]) -> Float[Array, ""]:
    """An entry with a scale of 0 has a chance, and no density."""
    if not isinstance(observation := space.observation, Gaussian):
        return space.log_density(row, x)
    mean, scale = observation.moments(row.time, x, space.params)
    is_exact, is_met = row.seen & (scale == 0), abs(mean - row.y) <= 16 * np.finfo(x.dtype).eps * abs(row.y)
    noisy = space.log_density(row._replace(seen=row.seen & ~is_exact), x)
    return jnp.where((is_exact & ~is_met).any(), -jnp.inf, noisy)


class CountFilterPlan(StartedPlan):
    """A box, as in `bases.states.Placed`.

    Attributes:
        pace, terms: the rate of uniformisation, and the length of its series.
    """

    origin: Numbers
    walls: tuple[Numbers, Numbers]
    check_walls: tuple[Numbers, Numbers]
    pace: float
    layout: Layout = eqx.field(static=True)
    terms: int = eqx.field(static=True)

    def filter(self, space: StateSpace, record: Record, seed: Seed) -> CountFilter:
        sde, walls = space.process, jnp.asarray(self.walls, real_dtype())
        assert sde.jumps is not None
        cells, (lower, upper) = self.layout.cells(jnp.asarray(self.origin, real_dtype())), ends(sde)[:, None]
        x, y = cells.states(self.layout.size), cells.coordinates(self.layout.size)
        is_absorbed = ((x <= lower) & sde.rim.absorbing[:1]).any(1) | ((x >= upper) & sde.rim.absorbing[1:]).any(1)
        is_between = ((y >= walls[:1]) & (y <= walls[1:]) & (x >= lower) & (x <= upper)).all(1)
        is_live = (x % 1 == 0).all(1) & (is_between | is_absorbed)
        x = jnp.clip(jnp.where(is_live[:, None], x, x[jnp.argmax(is_live)][None]), lower, upper)
        rates = jnp.where(is_live[None], jax.vmap(sde.jump_rates_at, (None, 0), 1)(jnp.zeros((), x.dtype), x), 0)
        chain_that = functools.partial(CountChain.between, walls, self.layout, cells, sde.jumps.table, rates)

        if self.start.origin == Origin.STATIONARY:
            eye = jnp.eye(len(x), dtype=x.dtype)
            forward = chain_that(leaks=False).product(is_forward=True)(eye).T
            to_live = eye[jnp.argmax(is_live)][:, None] - eye  # The other states must not keep any mass.
            masses = stationary_masses(jnp.where(is_live[None], forward, to_live))
        else:
            masses = self._given(space, x, is_live) if self.start.origin == Origin.GIVEN else jnp.ones_like(x[:, 0])
        return CountFilter(space, self, chain_that(leaks=True), x, is_live, jnp.where(is_live, masses, 0))

    def _given(self, space: StateSpace, x: Array, is_live: Array) -> Masses:
        """A normal law is read at the counts. A point that lies between two is shared among them."""
        mean, covariance, *_ = self.start.belief(space)
        is_point, offsets = jnp.diag(covariance) == 0, x - mean[None]
        shares = jnp.where(is_point[None], jnp.maximum(1 - abs(offsets), 0), 1).prod(1)
        offsets = jnp.where(is_point[None], 0, offsets)
        whitened = linalg.solve(covariance + jnp.diag(is_point.astype(x.dtype)), offsets.T).T
        masses = jnp.where(is_live, shares * jnp.exp(-(whitened * offsets).sum(1) / 2), 0)
        return masses / masses.sum()

    @property
    def gaussian(self) -> CountFilterPlan:
        """No Gaussian filter follows small counts well enough to stand in."""
        return self

    def coarser(self) -> CountFilterPlan:
        return dataclasses.replace(self, walls=self.check_walls, pace=_CHECK_PACE * self.pace)

    def suits(self, space: StateSpace) -> bool:
        is_alike = space.process.has_counts and not space.form.varies and len(self.origin) == space.dim
        return is_alike and (self.start.origin == Origin.GIVEN) == (space.initial is not None)

    def work(self, space: StateSpace, record: Record) -> float:
        assert space.process.jumps is not None
        entries = self.layout.size * (1 + len(space.process.jumps.table))
        return record.size * (
            self.terms * (_WORK_PER_TERM + _WORK_PER_ENTRY * entries) + _WORK_PER_STATE * self.layout.size
        )

    def __repr__(self) -> str:
        return f"Master equation on {self.layout.size:,} states"
