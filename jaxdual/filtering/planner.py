"""Chooses the filter: Kalman's if the model is linear, a grid or a box of counts if one serves, or else particles."""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ..arrays import AnyArray, real_dtype
from ..data.record import Record
from ..data.rows import place
from ..errors import AccuracyError, float64_advice
from ..model.observations import Gaussian
from ..model.sde import SDE
from ..sampling.faces import ends
from ..tracing import compiling
from .bounded_search import search_lines
from .counts_search import first_law, search_counts
from .gaussian import GaussianPlan
from .grid_search import search_grids
from .kalman import KalmanPlan, has_stationary_law
from .particles import ParticlePlan
from .plan import FilterPlan, Origin, Summary
from .search import Search, Trial, round_up
from .space import Observed, StateSpace

WORK = 60.0  # of a search; see `jaxdual.budget`
_LONG_SERIES = 50_000  # rows
# Of one trial. In 2 dimensions particles are about as quick as a grid that takes this long.
_MOST_GRID_WORK = {1: 20.0, 2: 5.0}
_MOST_COUNT_WORK = {False: 0.15, True: 1.0}  # of one pass of the master equation, by whether particles are ruled out
_PARTICLE_ROW_WORK = 1.5e-3  # about the least that particles take for one row of a model with jumps
_VARYING_STEPS = 32, 128, 512  # in each gap, for a linear model that reads the time
_FIRST_PARTICLES, _MOST_GROWTH = {False: 512, True: 64}, 16  # for plain and for guided particles
_FIRST_WORK = 0.6  # that a first trial of particles may take
_MOST_LOST = 2  # trials of particles that may give no number
_AIM = 0.75  # the share of the tolerance at which the next number of particles aims
_SHARP = 0.15  # Where noise is below this share of a row's predicted deviation, few plain particles would hit it.
_SURPRISE = 5.0  # predicted deviations, beyond which no plain particle gets
_UNTOLD = 0.1  # A flat law that keeps this share of its width after a row was not narrowed by it.


class NoFilter(AccuracyError):
    """No filter follows this kind of model and data."""


def length_factor(record: Record) -> float:
    """What every allowance of work is multiplied by, so that no series is refused for its length alone."""
    return max(record.size / _LONG_SERIES, 1)


def plan_without_search(observed: Observed, plan: FilterPlan | None, verb: str) -> FilterPlan:
    """The plan of a traced call."""
    space = observed.space
    if plan is None and not space.form.is_linear:
        raise ValueError(
            f"Under `jit` or `vmap`, `{verb}` needs a `plan` for a model that is not linear. Call it once eagerly, and "
            "pass the result's `plan`."
        )
    origin = Origin.FLAT.value if observed.is_conditional else None
    return plan or KalmanPlan(origin, _VARYING_STEPS[1] if space.form.varies else 0)


def check_plan(plan: object, space: StateSpace) -> None:
    if plan is not None and not (isinstance(plan, FilterPlan) and plan.suits(space)):
        raise ValueError(
            "`plan` must be the plan of a call with the same model, and the same kind of `observation` and `initial`, "
            f"got {plan!r:.80}."
        )


def _kalman_plans(space: StateSpace, is_conditional: bool) -> Iterator[KalmanPlan]:
    origin = Origin.GIVEN
    if space.initial is None:
        is_flat = is_conditional or space.form.varies or not has_stationary_law(space)
        origin = Origin.FLAT if is_flat else Origin.STATIONARY
    return (KalmanPlan(origin.value, steps) for steps in (_VARYING_STEPS if space.form.varies else [0]))


def find(search: Search, observed: Observed, least_nodes: int = 0) -> Trial:
    """The first plan that passes, or else the best. It raises a `ValueError` for a model that has no likelihood."""
    space = search.space
    if space.form.is_bounded:
        return search_lines(search)
    if space.with_jumps is not None:
        if found := without_particles(search):
            return found
        sighted(search, observed)
        return _search_particles(search)
    if space.form.is_linear:
        for plan in _kalman_plans(space, observed.is_conditional):
            trial = search.tried(plan)
            check_told(trial.evaluation.evidence, trial.evaluation.watched, None, observed)
            if trial.miss < 1e-4 or not search.affords(plan):  # Steps are cheap here, so they are taken generously.
                break
        return trial
    most_work = _MOST_GRID_WORK.get(space.dim, 0) * search.budget.total / WORK
    if space.dim == 1 and (found := search_grids(search, most_work, least_nodes, is_hasty=True)):
        return found
    sighted(search, observed)
    if search.sighting.is_spoilt_by_a_row and space.form.is_told_by_means:
        return search.tried(search.sighting.plan)._replace(miss=np.inf)
    if space.dim <= 2 and (found := search_grids(search, most_work, least_nodes)):
        return found
    return _search_particles(search)


def without_particles(search: Search) -> Trial | None:
    """For a model with jumps, the master equation if that is quick. It raises if particles can't serve either."""
    space, is_exact = search.space, _has_exact_entries(search)
    most_work = max(_MOST_COUNT_WORK[is_exact] * search.budget.total / WORK, _PARTICLE_ROW_WORK * search.record.size)
    if space.process.has_counts and (found := search_counts(search, most_work)):
        return found
    if is_exact:
        raise NoFilter(
            "No filter serves exact observations of this model with jumps. That takes a model that doesn't read the "
            "time, in 1 dimension or with few enough counts for the master equation. Give the `observation` some "
            "noise; or pass `effort=4`; or for large counts use `langevin=True`."
        )
    if space.process.has_counts:
        first_law(search)
    return None


def _has_exact_entries(search: Search) -> bool:
    """Whether the observation has a scale of 0, as far as one state shows."""
    space = search.space
    if not isinstance(space.observation, Gaussian):
        return False
    x = np.clip(np.ones(space.dim, real_dtype()), *ends(space.sde))
    return bool(np.any(np.asarray(space.observation.moments(0 * x[0], x, space.params)[1]) == 0))


def sighted(search: Search, observed: Observed) -> GaussianPlan:
    """The Gaussian filter's plan, once it has shown that the model has a likelihood."""
    if search.space.form.is_bounded:
        raise ValueError(
            'No Gaussian filter follows an absorbing face, a ring or jumps on a line: leave `method="gaussian"` out.'
        )
    is_flat = search.surveys[0].start.origin == Origin.FLAT
    if is_flat and not search.record.rows.seen.all(1).any():
        raise ValueError(
            "The hidden state can't be identified: the model has no stationary law to start from, and no row is "
            "complete. Pass `initial`, as a point or a jd.Normal."
        )
    plan = search.sighting.plan
    first = search.sighting.first
    check_told(first.evidence, first.watched, plan, observed)
    return plan


def check_told(evidence: AnyArray, summary: Summary, plan: GaussianPlan | None, observed: Observed) -> None:
    """Refuse a likelihood that is singular, and a flat law that the data leave flat."""
    if (evidence == np.inf).any():
        where = place(int(np.argmax(evidence == np.inf)), observed.rows.lengths)
        raise ValueError(
            f"The likelihood is singular at {where}: an entry has a scale of 0, and is fixed by `initial` or by the "
            "other exact entries, or no noise reaches it. Give it a positive `scale`, or leave it out."
        )
    if plan is None:
        vagueness = np.asarray(summary.vagueness)
        is_untold = (vagueness > 1e-9 * vagueness.max(0)).all(0) & (vagueness > 0).all(0)
    elif plan.start.origin == Origin.FLAT:
        rows = plan.applied(observed.record).rows
        deviations = summary.deviations[rows.first & rows.seen.all(1)]
        is_untold = np.all(deviations[:, 1] > _UNTOLD * deviations[:, 0], 0)
    else:
        return
    if is_untold.any():
        components = " and ".join(map(str, np.flatnonzero(is_untold)))
        data = "the data" if plan is None else "a first complete row"
        raise ValueError(
            f"The hidden state can't be identified: the model has no stationary law to start from, and {data} "
            f"can't fix component {components}. Pass `initial`, as a point or a jd.Normal, or observe more of it."
        )


def _search_particles(search: Search) -> Trial:
    sighting, can_guide = (
        search.sighting,
        isinstance(search.space.observation, Gaussian) and search.space.with_jumps is None,
    )
    is_guided = can_guide and _needs_a_guide(search)
    plan = ParticlePlan(sighting.plan.start, max(sighting.plan.steps, 8), _FIRST_PARTICLES[is_guided], is_guided)
    if search.space.with_jumps is not None:
        rates = _total_rates(search.space.process, *map(np.asarray, sighting.sample))
        plan = dataclasses.replace(plan, events=float(np.mean(rates)) * float(search.record.gaps.mean()))
    while search.work(more := dataclasses.replace(plan, particles=2 * plan.particles)) < _FIRST_WORK:
        plan = more  # Each number is compiled anew, which takes far longer than this.
    while not (trial := search.tried(plan)).passes:
        of_bias = trial.miss * float(trial.evaluation.bias / trial.evaluation.error)
        following = _following(plan, of_bias, trial.miss - of_bias)
        if can_guide and not plan.is_guided and not (np.isfinite(trial.miss) and search.affords(following)):
            following = dataclasses.replace(plan, particles=_FIRST_PARTICLES[True], is_guided=True)
        is_lost = sum(np.isinf(old.miss) for old in search.trials if isinstance(old.plan, ParticlePlan)) >= _MOST_LOST
        if is_lost or not search.affords(following):
            assert search.best is not None
            return search.best
        plan = following
    return trial


@compiling.filter_jit
def _total_rates(sde: SDE, states: Float[AnyArray, "points dim"], times: Float[AnyArray, " points"]) -> Array:
    return jax.vmap(sde.jump_rates_at)(times, jnp.asarray(states)).sum(1)


def _needs_a_guide(search: Search) -> bool:
    summary = search.sighting.summary
    with np.errstate(invalid="ignore"):
        return bool(np.any(np.abs(summary.residual) > _SURPRISE) or np.nanmedian(summary.noise_share) < _SHARP)


def _following(plan: ParticlePlan, of_bias: float, of_noise: float) -> ParticlePlan:
    """The plan to try next, given the shares of the tolerance that the steps and the sampling have taken."""
    if not np.isfinite(of_bias + of_noise):
        return dataclasses.replace(plan, steps=2 * plan.steps, particles=4 * plan.particles)
    is_biased = of_bias > 1 - _AIM
    growth = np.clip((of_noise / _AIM) ** 2, 1 if is_biased else 1.4, _MOST_GROWTH)
    particles = 16 * round_up(growth * plan.particles / 16)
    return dataclasses.replace(plan, steps=plan.steps * (2 if is_biased else 1), particles=particles)


def shortfall(trial: Trial, observed: Observed, is_given: bool) -> str:
    """Why the trial failed, and the mend."""
    evaluation, rows = trial.evaluation, len(observed.rows.ts)
    found = "gave no finite value"
    if np.isfinite(trial.miss):
        found = f"has an error of {evaluation.error:.2g}, which is {trial.miss:.2g} times too large"
    if is_given:
        mend = "Leave it out, or make one for their `ranges`."
        return f"The given `plan` ({trial.plan}) {found} for these parameters and data. {mend}"
    with np.errstate(invalid="ignore"):
        surprises = np.nan_to_num(np.abs(evaluation.watched.residual)).max(1)[:rows]
    # What follows a row that broke the filter is no evidence against the rows after it.
    is_culprit = (surprises > 2 * _SURPRISE) | ~np.isfinite(np.asarray(evaluation.evidence)[:rows])
    if surprises.max() > 2 * _SURPRISE or np.isneginf(evaluation.evidence).any():
        where = place(int(np.argmax(is_culprit)), observed.rows.lengths)
        return (
            f"At these parameters the model can hardly give {where}, and no filter reaches so far into its tail. "
            "Correct any wrong record or mark it as missing with NaN, or use parameters that are nearer to the data."
        )
    return f"The best filter ({trial.plan}) {found}. Pass `effort=4` or more, or a larger `atol`.{float64_advice()}"
