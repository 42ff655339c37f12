"""What a filter needs to know beforehand, and the check that judges it."""

import abc
import enum
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray, PyTree, UInt32

from ..arguments import as_real
from ..arrays import AnyArray, Scalar, namespace, real_dtype, take
from ..data.record import Record, Row
from ..model.observations import WithMoments
from ..sampling.faces import ends
from ..sampling.noise import seed_of
from ..tracing import inlining
from ..tracing.tracers import without_derivatives
from .belief import Belief
from .loop import Filter, Step, Tilt, Watch, run
from .space import StateSpace

Seed = UInt32[AnyArray, "2"]
Numbers = tuple[float, ...]  # A plan holds no arrays, so that it can be hashed and compared.

NOISE_BOUND = 3  # standard errors that count as error
_LONG_SERIES = 10_000  # rows, beyond which the default tolerance grows like the log-likelihood's own spread
_LEAST_SHARE = 1e-3  # of a state's size, below which its deviation is not asked for accurately


class Origin(enum.StrEnum):
    """Where the law of a series' first state comes from."""

    GIVEN = "given"
    STATIONARY = "stationary"
    FLAT = "flat"


class Start(eqx.Module):
    """The law of the first state.

    Attributes:
        mean, covariance: of the stationary law at the plan's parameters, or of a wide law that stands for a flat one.
        settling: a time in which paths from that normal law reach the stationary one, and a `step` that they can take.
    """

    origin: str = eqx.field(static=True)
    mean: Numbers = ()
    covariance: tuple[Numbers, ...] = ()
    settling: float = 0.0
    step: float = 1.0

    def belief(self, space: StateSpace) -> Belief:
        moments = (self.mean, self.covariance) if space.initial is None else space.initial(space.params)
        return Belief(*(jnp.asarray(part, real_dtype()) for part in moments))

    def applied(self, record: Record) -> Record:
        """A flat law needs a complete row to make it proper."""
        return record.from_complete_rows() if self.origin == Origin.FLAT else record

    def counted(self, evidence: Array, is_first: AnyArray) -> Array:
        """With a flat law, the likelihood is conditional on the first row."""
        return jnp.where(is_first, 0, evidence) if self.origin == Origin.FLAT else evidence


class Summary(NamedTuple):
    """What the filter knew at each row.

    Attributes:
        residual: each entry less its predicted mean, over its predicted deviation. For a general density, which has
            no known mean, it is the move of the state's mean over the state's predicted deviation.
        expected: those predicted means.
        noise_share: the observation's own noise over that deviation.
        means, deviations: of the state, as predicted and then as updated.
        vagueness: positive where the updated variance is infinite.
    """

    residual: Float[AnyArray, "*rows width"]
    expected: Float[AnyArray, "*rows width"]
    noise_share: Float[AnyArray, "*rows width"]
    means: Float[AnyArray, "*rows 2 dim"]
    deviations: Float[AnyArray, "*rows 2 dim"]
    vagueness: Float[AnyArray, "*rows dim"]


class Smoothed(NamedTuple):
    """The moments of the state given all rows, and their error as a share of the standard deviation."""

    mean: Float[Array, "*rows dim"]
    covariance: Float[Array, "*rows dim dim"]
    error: Float[Array, ""]


class Evaluation(NamedTuple):
    """The log-likelihood of each row, and what judges it."""

    evidence: Float[AnyArray, " size"]
    discrepancy: Float[AnyArray, " size"]  # from a coarser filter
    bias: Scalar  # a bound on the error of the sum, apart from
    noise: Scalar  # its standard error, where the filter samples
    watched: PyTree = None

    @property
    def error(self) -> Scalar:
        return self.bias + NOISE_BOUND * self.noise


class FilterPlan(eqx.Module):
    """All that makes a filter a pure function of the model and the data."""

    default_tolerance: ClassVar[float] = 0.01
    smoothing_tolerance: ClassVar[float] = 0.05  # standard deviations

    @abc.abstractmethod
    def filter(self, space: StateSpace, record: Record, seed: Seed) -> Filter: ...

    @abc.abstractmethod
    def coarser(self) -> Self | None:
        """The plan of the check, or None if the filter has no error to check."""

    @abc.abstractmethod
    def work(self, space: StateSpace, record: Record) -> float:
        """Of one pass; see `jaxdual.budget`."""

    @abc.abstractmethod
    def suits(self, space: StateSpace) -> bool:
        """Whether it was made for a model of this form."""

    def work_with_check(self, space: StateSpace, record: Record) -> float:
        return sum(plan.work(space, record) for plan in (self, self.coarser()) if plan is not None)

    def applied(self, record: Record) -> Record:
        return record

    def tolerance(self, rows: Scalar) -> Scalar:
        return self.default_tolerance * namespace(rows).maximum(rows / _LONG_SERIES, 1) ** 0.5

    def passed(self, space: StateSpace, record: Record, seed: Seed, watch: Watch | None = None) -> tuple[Array, PyTree]:
        """One pass: the evidence of each row, and what was watched."""
        record = self.applied(record)
        return run(self.filter(space, record, seed), record, watch)

    def evaluate(self, space: StateSpace, record: Record, seed: Seed, watch: Watch | None = None) -> Evaluation:
        evidence, watched = self.passed(space, record, seed, watch)
        fixed, check = jax.lax.stop_gradient(evidence), self.coarser()
        discrepancy = jnp.zeros_like(fixed)
        if check is not None:
            discrepancy = fixed - check.passed(*without_derivatives((space, record)), seed)[0]
        # The sum of the discrepancies may be small by chance, and their root sum of squares is not.
        bias = jnp.maximum(jnp.abs(discrepancy.sum()), jnp.sqrt(jnp.sum(discrepancy**2)))
        rounding = 4 * jnp.finfo(fixed.dtype).eps * jnp.abs(fixed).sum()
        return Evaluation(evidence, discrepancy, bias + rounding, jnp.zeros_like(bias), watched)

    def moments(self, space: StateSpace, record: Record, seed: Seed) -> tuple[Array, Array]:
        """The smoothed mean and covariance at every row, unchecked."""
        record = self.applied(record)
        return smoothed_moments(self.filter(space, record, seed), record)

    def smoothed(self, space: StateSpace, record: Record, seed: Seed, wanted: Int[AnyArray, "..."]) -> Smoothed:
        mean, covariance = take(self.moments(space, record, seed), wanted)
        other = mean, covariance
        if (check := self.coarser()) is not None:
            other = take(check.moments(space, record, seed), wanted)
        deviations, others = deviations_of(covariance, mean), deviations_of(other[1], mean)
        # Where an exact observation leaves no deviation, the usual one serves.
        scale = jnp.maximum(
            deviations, jnp.std(mean.reshape(-1, space.dim), 0).reshape((1,) * (mean.ndim - 1) + (-1,)) / 10
        )
        error = jnp.max(jnp.maximum(jnp.abs(mean - other[0]), jnp.abs(deviations - others)) / scale)
        return Smoothed(mean, covariance, jax.lax.stop_gradient(error))


class StartedPlan(FilterPlan):
    """A plan for a model that is not linear, whose first law has to be found beforehand."""

    is_smooth: ClassVar[bool] = True  # whether its likelihood can be differentiated

    start: Start

    @property
    @abc.abstractmethod
    def gaussian(self) -> StartedPlan:
        """The plan of a Gaussian filter for the same model."""

    def suits(self, space: StateSpace) -> bool:
        is_given = self.start.origin == Origin.GIVEN
        is_alike = is_given == (space.initial is not None) and not space.form.is_bounded
        return is_alike and (is_given or len(self.start.mean) == space.dim)

    def applied(self, record: Record) -> Record:
        return self.start.applied(record)


def summarise(filter: Filter, step: Step, row: Row) -> Summary:
    """The `Watch` that gives a `Summary`."""
    space, both = filter.space, [filter.points(law) for law in (step.predicted, step.updated)]
    means = jnp.stack([points.mean for points in both])
    variances = jnp.stack([points.average((points.states - points.mean[None]) ** 2) for points in both])
    deviations, predicted = jnp.sqrt(jnp.maximum(variances, 0)), both[0]
    is_counted, of_state = row.seen.any() & (step.evidence != 0), (means, deviations, filter.vagueness(step.updated))
    if not isinstance(observation := space.observation, WithMoments):
        residual = jnp.where(is_counted, (means[1] - means[0]) / deviations[0], jnp.nan)
        return Summary(residual, means[0], jnp.ones_like(residual), *of_state)
    states = jnp.clip(predicted.states, *ends(space.sde)[:, None])
    mean, scale = map(jnp.nan_to_num, jax.vmap(lambda x: observation.moments(row.time, x, space.params))(states))
    expected, noise = predicted.average(mean), predicted.average(scale**2)
    deviation = jnp.sqrt(predicted.average((mean - expected[None]) ** 2) + noise)
    if_counted = lambda values: jnp.where(is_counted & row.seen, values / deviation, jnp.nan)
    return Summary(if_counted(row.y - expected), expected, if_counted(jnp.sqrt(noise)), *of_state)


def smoothed_moments(filter: Filter, record: Record) -> tuple[Float[Array, "size dim"], Float[Array, "size dim dim"]]:
    """The mean and covariance at each row given all rows, from one reverse derivative; see `Tilt`."""

    def total(tilts: Tilt) -> tuple[Array, Array]:
        evidence, filtered = run(filter, record, lambda filter, step, row: filter.points(step.updated).mean, tilts)
        return evidence.sum(), jax.lax.stop_gradient(filtered)

    shape, dtype = (record.size, filter.space.dim), real_dtype()
    tilts = Tilt(jnp.zeros(shape, dtype), jnp.zeros((*shape, shape[1]), dtype))
    (offset, second), filtered = jax.grad(total, has_aux=True)(tilts)
    return filtered + offset, second - offset[:, :, None] * offset[:, None]


def deviations_of(covariance: Float[Array, "... dim dim"], mean: Array | float) -> Float[Array, "... dim"]:
    """Standard deviations to measure errors by. An exact observation leaves none, so each has a floor."""
    variances = jnp.maximum(jnp.diagonal(covariance, axis1=-2, axis2=-1), 0)
    return jnp.sqrt(
        variances
        + _LEAST_SHARE**2 * jnp.broadcast_to(jnp.square(mean), variances.shape)
        + jnp.finfo(variances.dtype).tiny
    )


def seed_from(key: PRNGKeyArray | None) -> Seed:
    return np.zeros(2, np.uint32) if key is None else seed_of(key)


def with_arrays[Plan: FilterPlan](plan: Plan) -> Plan:
    """The plan with its numbers as arrays, so that other numbers compile nothing."""
    is_numbers = lambda node: type(node) is tuple and all(type(part) is tuple or jnp.isscalar(part) for part in node)
    return jax.tree.map(lambda numbers: as_real(numbers, "plan", finite=False), plan, is_leaf=is_numbers)


@inlining.filter_jit
def _evaluate(plan: FilterPlan, space: StateSpace, record: Record, seed: Seed, watch: Watch | None) -> Evaluation:
    return plan.evaluate(space, record, seed, watch)


@inlining.filter_jit
def _passed(plan: FilterPlan, space: StateSpace, record: Record, seed: Seed) -> Array:
    return plan.passed(space, record, seed)[0]


def evaluate(plan: FilterPlan, space: StateSpace, record: Record, seed: Seed, watch: Watch | None = None) -> Evaluation:
    """The compiled `plan.evaluate`."""
    return _evaluate(with_arrays(plan), space, record, seed, watch)


def evidence_of(plan: FilterPlan, space: StateSpace, record: Record, seed: Seed) -> Float[Array, " size"]:
    """One compiled pass, unchecked."""
    return _passed(with_arrays(plan), space, record, seed)
