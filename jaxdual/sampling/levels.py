"""A mean to a tolerance: the multilevel method of Giles, with the extrapolation of Talay and Tubaro.

Level 0 is the mean over many paths with long steps. Each further level is the mean change when the step is quartered
once more, on pairs of paths that share a Wiener path. Those changes scatter little, so few pairs are needed. The bias
of Euler's scheme is proportional to the step, so a third of the last change is added once more.
"""

import dataclasses
import math
from typing import NamedTuple, NoReturn

import jax
import numpy as np
from jaxtyping import Float, Int

from ..arrays import AnyArray
from ..budget import Budget
from ..errors import AccuracyError
from .averages import Numbers, Verdict, average, explain, share_out
from .coupling import REFINEMENT
from .grid import MAX_STEPS, make_grid
from .job import Job
from .result import MonteCarlo
from .stepper import noise_width
from .tally import DEVIATIONS, UNSEEN

Values = Float[AnyArray, "..."]  # one for each start, time and output

_FIRST_STEPS = 8  # Fewer would save little, beside the work that every path needs.
_PILOT, _PILOT_PAIRS = 4096, 1024  # paths and pairs, in one chunk and so in the smallest run
_PAIR_COST = 10  # in paths of the longer step
# Long steps don't pay if quartering them changes a path's value by more than this share of the values' own scatter.
_WORTHWHILE = 0.35
# Shares of the tolerance: for the bias, the noise, and each level's allowance for outcomes that were never drawn.
_BIAS_SHARE, _NOISE_SHARE, _UNSEEN_SHARE = 0.2, 0.7, 0.02
# The last two extrapolations differ by the bias of the last one if the weak order is ½, as at a face, and by 15 times
# it for a smooth problem.
_BIAS_PER_DIFFERENCE = 1.25
_MOST_GROWTH = 100  # of a run over the one before, whose figures may be rough
_WORK_PER_STEP, _WORK_PER_ENTRY = 2e-9, 1e-9  # of a path, and for each entry of its noise; see `jaxdual.budget`
_WORK_PER_PATH = 1e-7
_SPARE = 1.1  # A run is made this much larger than seems enough, so that it need not be repeated.
_MOST_STREAMS = 2e9


class Target(NamedTuple):
    rtol: float
    atol: float


class _Level(NamedTuple):
    """The mean of one level, from so many paths or pairs."""

    size: int
    cost: float  # of one of them
    mean: Values
    scatter: Values  # of one of them
    unseen: Values
    timing: Values  # as in `Trial`
    slack: Values


class _Unsound(Exception):
    """The steps of a run were too long for its paths, or the mean has no bound."""


def first_step(times: Float[AnyArray, " times"]) -> float:
    """The longest step that is tried."""
    return float(times[-1] - times[0]) / _FIRST_STEPS or 1.0


def to_tolerance(
    job: Job,
    target: Target,
    budget: Budget,
    slots: Int[AnyArray, "..."],
    batch: tuple[int, ...],
    shape: tuple[int, ...],
) -> MonteCarlo:
    """The mean, with the axes that `average` gives it. The longest step is shortened until its paths are sound."""
    sampler = _Sampler(job, target, budget, (slots, batch, shape))
    while True:
        try:
            return sampler.run()
        except _Unsound as unsound:
            sampler.coarsest += 1
            if not budget.affords(_PILOT_PAIRS * _PAIR_COST * REFINEMENT * sampler.cost(0)):
                raise AccuracyError(f"No step was short enough. {unsound}") from None


@dataclasses.dataclass
class _Sampler:
    job: Job
    target: Target
    budget: Budget
    axes: tuple[Int[AnyArray, "..."], tuple[int, ...], tuple[int, ...]]
    coarsest: int = 0  # how often the job's own step is quartered for level 0

    def run(self) -> MonteCarlo:
        """Add levels while the bias is too large, and paths while the noise is."""
        levels = [self.level(number, 0) for number in range(2)]
        if np.any(levels[1].scatter > _WORTHWHILE * levels[0].scatter + self.tolerance(levels)) and self.may_refine():
            raise _Unsound("The paths change too much with the step.")
        levels.append(self.level(2, 0))
        while True:
            result, tolerance = self.result(levels), self.tolerance(levels)
            if np.all(result.error <= tolerance):
                return jax.device_put(result)
            wanted = self.counts(levels, tolerance)
            is_biased = np.any(result.bias - 3 * _noise_of_bias(levels) > _BIAS_SHARE * tolerance)
            short = [number for number, level in enumerate(levels) if wanted[number] > level.size]
            if is_biased or not short:
                if not self.budget.affords(_PILOT_PAIRS * REFINEMENT * levels[-1].cost):
                    self.refuse(result, tolerance, "the bias of the step falls too slowly")
                levels.append(self.level(len(levels), 0))
                continue
            counts = {number: _next_count(levels[number].size, wanted[number]) for number in short}
            # The figures of a first run are rough, so it may be followed by one that costs little in any case.
            is_settled = levels[0].size > _PILOT or max(wanted) > _MOST_STREAMS
            work = sum(
                (wanted[number] if is_settled else count) * levels[number].cost for number, count in counts.items()
            )
            if not self.budget.affords(work) or max(counts.values()) * len(self.job.starts) > _MOST_STREAMS:
                self.refuse(result, tolerance, f"it needs about {wanted[0]:.1g} paths")
            for number, count in counts.items():
                levels[number] = self.level(number, math.ceil(count))

    def may_refine(self) -> bool:
        """Whether shorter steps for level 0 would leave room for a fair number of paths."""
        return _MOST_GROWTH * _PILOT * REFINEMENT * self.cost(0) < self.budget.left / 10

    def cost(self, quarterings: int) -> float:
        """The work of one path from each start, with the step of level 0 quartered so often."""
        sde, steps = self.job.sde, int(self.job.grid.total) * REFINEMENT ** (self.coarsest + quarterings)
        per_step = _WORK_PER_STEP + _WORK_PER_ENTRY * (sde.dim + 2 * noise_width(sde))
        return (
            len(self.job.starts) * (steps * per_step + _WORK_PER_PATH)
            if steps * REFINEMENT**2 < MAX_STEPS
            else math.inf
        )

    def level(self, number: int, count: int) -> _Level:
        """One run of at least `count` paths or pairs."""
        self.budget.doing = f"sampling level {number}"
        quarterings = max(number - 1, 0)
        job, (paths, pairs) = self.refined(quarterings, number), (count, 0) if number == 0 else (0, count)
        paths, chunks = max(paths, _PILOT), max(-(-pairs // _PILOT_PAIRS), 1)
        work = share_out(job, _PILOT, math.prod(self.axes[2]), fixed=False)
        work = work._replace(
            paths=np.asarray(paths, np.int32), trial_chunks=np.asarray(chunks, np.int32), trial_size=_PILOT_PAIRS
        )
        found: Numbers
        verdict: Verdict
        found, verdict = jax.device_get(average(job, work, *self.axes))
        cost = self.cost(quarterings)
        self.budget.spend(cost * (paths + _PAIR_COST * chunks * _PILOT_PAIRS))
        if not np.all(verdict.ok):
            raise _Unsound(explain(verdict, paths))
        if number == 0:
            return _Level(paths, cost, found.value, found.stderr * paths**0.5, found.unseen, found.timing, found.slack)
        # Half of the fine paths have their clocks delayed, and only the others are the next level's coarse ones.
        scatter = found.spread * (2**0.5 if job.reads_time else 1)
        change = found.change - found.timing
        return _Level(
            chunks * _PILOT_PAIRS, _PAIR_COST * cost, change, scatter, found.missed, found.timing, found.slack
        )

    def refined(self, quarterings: int, number: int) -> Job:
        """The job with every step cut into equal parts, and noise of this level's own."""
        grid, factor = self.job.grid, np.int32(REFINEMENT ** (self.coarsest + quarterings))
        ticks = make_grid(grid.times, first_step(grid.times) / factor, fixed=False).ticks
        grid = dataclasses.replace(grid, taken=grid.taken * factor, total=np.asarray(grid.total * factor), ticks=ticks)
        job = dataclasses.replace(self.job, grid=grid, seed=self.job.seed + np.array([0, number], np.uint32))
        job.check_clock()
        return job

    def tolerance(self, levels: list[_Level]) -> Values:
        starts = tuple(range(len(self.axes[1])))
        size = np.abs(sum(level.mean for level in levels)).max(starts, keepdims=True)
        return self.target.atol + self.target.rtol * size

    def counts(self, levels: list[_Level], tolerance: Values) -> list[float]:
        """The paths and pairs that meet the tolerance with the least work."""
        with np.errstate(all="ignore"):
            relative = lambda values: float(np.nan_to_num(values / tolerance, posinf=1e30).max())
            scatters = [relative(DEVIATIONS * weight * level.scatter) for weight, level in _weighted(levels)]
            total = sum(scatter * level.cost**0.5 for scatter, level in zip(scatters, levels, strict=True))
            return [
                max(
                    scatter / level.cost**0.5 * total / _NOISE_SHARE**2, relative(UNSEEN * level.unseen) / _UNSEEN_SHARE
                )
                for scatter, level in zip(scatters, levels, strict=True)
            ]

    def result(self, levels: list[_Level]) -> MonteCarlo:
        *_, before, last = levels
        extrapolated = lambda now, earlier: np.abs(REFINEMENT * now - earlier) / (REFINEMENT - 1)
        differences = extrapolated(last.mean, before.mean) + 2 * extrapolated(last.timing, before.timing)
        bias = _BIAS_PER_DIFFERENCE * differences + last.slack
        stderr = np.sqrt(sum((weight * level.scatter) ** 2 / level.size for weight, level in _weighted(levels)))
        error = bias + DEVIATIONS * stderr + sum(UNSEEN * level.unseen / level.size for level in levels)
        value = sum(level.mean for level in levels) + last.mean / (REFINEMENT - 1)
        numbers = (np.asarray(number) for number in (value, error, stderr, bias))
        return MonteCarlo(*numbers, np.zeros(self.axes[1], np.int32), np.ones(self.axes[1], bool), levels[0].size)  # type: ignore[arg-type, call-arg]

    def refuse(self, result: MonteCarlo, tolerance: Values, cause: str) -> NoReturn:
        is_zero = np.any((np.abs(result.value) < result.error) & (result.error > tolerance))
        mend = "Give an `atol`, since a value is near 0" if is_zero else "Loosen `rtol`, or pass `effort=4` or more"
        raise AccuracyError(
            f"The tolerance takes too much work: {cause}. {mend}. This error's `best` is {result}.",
            best=dataclasses.replace(result, ok=~result.ok),
        )


def _next_count(count: int, wanted: float) -> float:
    """All that is wanted, or a rehearsal that costs little beside it."""
    return _SPARE * wanted if wanted <= _MOST_GROWTH * count else min(_MOST_GROWTH * count, wanted / _MOST_GROWTH**0.5)


def _weighted(levels: list[_Level]) -> list[tuple[float, _Level]]:
    """Each level with its weight in the extrapolated mean."""
    return [(1.0, level) for level in levels[:-1]] + [(REFINEMENT / (REFINEMENT - 1), levels[-1])]


def _noise_of_bias(levels: list[_Level]) -> Values:
    *_, before, last = levels
    variance = (REFINEMENT * last.scatter) ** 2 / last.size + before.scatter**2 / before.size
    return _BIAS_PER_DIFFERENCE * np.sqrt(variance) / (REFINEMENT - 1)
