"""A mean to a tolerance: the multilevel method of Giles, with the extrapolation of Talay and Tubaro.

Level 0 is the mean over many paths with long steps. Each further level is the mean change when the step is quartered
once more, on pairs of paths that share a Wiener path. Those changes scatter little, so few pairs are needed. The bias
of Euler's scheme is proportional to the step, so a third of the last change is added once more. The paths of
every level are spread evenly by `strata.py`.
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
from .strata import BLOCK, SEGMENTS, Strata
from .tally import DEVIATIONS, UNSEEN

Values = Float[AnyArray, "..."]  # one for each start, time and output

_PILOT, _PILOT_PAIRS = 4096, 1024  # paths and pairs, in one chunk and so in the smallest run
_PAIR_COST = 10  # in paths of the longer step
# Long steps don't pay if quartering them changes a path's value by more than this share of the values' own scatter.
_WORTHWHILE = 0.35
_BIAS_SHARE = 0.3  # of the tolerance. Another level is added if the bias is surely more.
# The last two extrapolations differ by the bias of the last one if the weak order is ½, as at a face, and by 15 times
# it for a smooth problem.
_BIAS_PER_DIFFERENCE = 1.25
_MOST_GROWTH = 16  # of a run over the one before. Evenly spread paths gain faster than its figures foretell.
_FAIR_NUMBER = 400_000  # of paths
_WORK_PER_STEP, _WORK_PER_ENTRY = 2e-9, 1e-9  # of a path, and for each entry of its noise; see `jaxdual.budget`
_WORK_PER_PATH, _WORK_OF_JUMPS = 1e-7, 2e-8  # The second is for each step.
_AIM = 0.9  # Runs are sized for this share of the tolerance, so that they need not be repeated.
_STRIDE = 2**0.5  # by which a count grows while the work is shared out
_MOST_STREAMS = 2e9


class Target(NamedTuple):
    rtol: float
    atol: float


class _Level(NamedTuple):
    """The mean of one level, from so many paths or pairs."""

    size: float
    cost: float  # of one of them
    mean: Values
    scatter: Values  # of one of them
    stderr: Values
    unseen: Values
    timing: Values  # as in `Trial`
    slack: Values

    def grown(self, size: float) -> _Level:
        """What to expect of a larger run, if it gains no faster than independent paths would."""
        return self._replace(size=size, stderr=self.stderr * (self.size / size) ** 0.5)


class _Unsound(Exception):
    """The steps of a run were too long for its paths, or the mean has no bound."""


def first_step(times: Float[AnyArray, " times"]) -> float:
    """The longest step that is tried."""
    return float(times[-1] - times[0]) / SEGMENTS or 1.0


def to_tolerance(
    job: Job,
    target: Target,
    budget: Budget,
    slots: Int[AnyArray, "..."],
    batch: tuple[int, ...],
    shape: tuple[int, ...],
) -> MonteCarlo:
    """The mean, with the axes that `average` gives it. The longest step is shortened until its paths are sound."""
    job = dataclasses.replace(job, strata=Strata.of_width(job.scheme.width(job.sde)))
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
            # The bias that more pairs won't remove.
            bias = np.maximum(result.bias - 3 * _noise_of_bias(levels), levels[-1].slack)
            if np.any(bias > _BIAS_SHARE * tolerance):
                if not self.budget.affords(_PILOT_PAIRS * REFINEMENT * levels[-1].cost):
                    refuse(result, tolerance, "the bias of the step falls too slowly")
                levels.append(self.level(len(levels), 0))
                continue
            wanted = _shared_out(levels, bias, tolerance)
            counts = [min(one.size, _MOST_GROWTH * level.size) for one, level in zip(wanted, levels, strict=True)]
            short = [number for number, level in enumerate(levels) if counts[number] > level.size]
            work = sum(counts[number] * levels[number].cost for number in short)
            is_hopeless = sum(one.size * one.cost for one in wanted) > _MOST_GROWTH * self.budget.left
            if is_hopeless or not self.budget.affords(work) or max(counts) * len(self.job.starts) > _MOST_STREAMS:
                refuse(result, tolerance, f"it needs about {wanted[0].size:.1g} paths of {self.steps(0):,} steps")
            for number in short:
                levels[number] = self.level(number, math.ceil(counts[number]))

    def may_refine(self) -> bool:
        """Whether shorter steps for level 0 would leave room for a fair number of paths."""
        return _FAIR_NUMBER * REFINEMENT * self.cost(0) < self.budget.left / 10

    def steps(self, quarterings: int) -> int:
        """Those of a path, with the step of level 0 quartered so often."""
        return int(self.job.grid.total) * REFINEMENT ** (self.coarsest + quarterings)

    def cost(self, quarterings: int) -> float:
        """The work of one path from each start, with the step of level 0 quartered so often."""
        sde, steps = self.job.sde, self.steps(quarterings)
        per_step = _WORK_PER_STEP + _WORK_PER_ENTRY * (sde.dim + 2 * sde.programs[1].output_shapes.size)
        per_step += 0 if sde.jumps is None else _WORK_OF_JUMPS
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
        paths, chunks = max(-(-paths // _PILOT), 1) * _PILOT, max(-(-pairs // _PILOT_PAIRS), 1)
        work = share_out(job, _PILOT, math.prod(self.axes[2]), fixed=False)
        work = work._replace(
            paths=np.asarray(paths, np.int32),
            trial_chunks=np.asarray(chunks, np.int32),
            size=max(2 ** int(math.log2(work.size)), BLOCK),
            trial_size=_PILOT_PAIRS,
        )
        found: Numbers
        verdict: Verdict
        found, verdict = jax.device_get(average(job, work, *self.axes))
        cost = self.cost(quarterings)
        self.budget.spend(cost * (paths + _PAIR_COST * chunks * _PILOT_PAIRS))
        if not np.all(verdict.ok):
            raise _Unsound(explain(job, verdict, paths))
        assert found.stratified_stderr is not None and found.stratified_change_stderr is not None
        if number == 0:
            scatter, stderr = found.stderr * paths**0.5, found.stratified_stderr
            return _Level(paths, cost, found.value, scatter, stderr, found.unseen, found.timing, found.slack)
        # Half of the fine paths have their clocks delayed, and only the others are the next level's coarse ones.
        change, size, stderr = found.change - found.timing, chunks * _PILOT_PAIRS, found.stratified_change_stderr
        return _Level(size, _PAIR_COST * cost, change, found.spread, stderr, found.missed, found.timing, found.slack)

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

    def result(self, levels: list[_Level]) -> MonteCarlo:
        *_, before, last = levels
        extrapolated = lambda now, earlier: np.abs(REFINEMENT * now - earlier) / (REFINEMENT - 1)
        differences = extrapolated(last.mean, before.mean) + 2 * extrapolated(last.timing, before.timing)
        bias = _BIAS_PER_DIFFERENCE * differences + last.slack
        stderr, error = _standard_error(levels), bias + _noise(levels)
        value = sum(level.mean for level in levels) + last.mean / (REFINEMENT - 1)
        numbers = (np.asarray(number) for number in (value, error, stderr, bias))
        return MonteCarlo(*numbers, np.zeros(self.axes[1], np.int32), np.ones(self.axes[1], bool), int(levels[0].size))  # type: ignore[arg-type, call-arg]


def refuse(result: MonteCarlo, tolerance: Values, cause: str) -> NoReturn:
    """Raise for a tolerance that is out of reach."""
    is_zero = np.any((np.abs(result.value) < result.error) & (result.error > tolerance))
    mend = "Give an `atol`, since a value is near 0" if is_zero else "Loosen `rtol`, or pass `effort=4` or more"
    raise AccuracyError(
        f"The tolerance takes too much work: {cause}. {mend}. This error's `best` is {result}.",
        best=dataclasses.replace(result, ok=~result.ok),
    )


def _shared_out(levels: list[_Level], bias: Values, tolerance: Values) -> list[_Level]:
    """The levels, grown until they should meet the tolerance: each time, the one that gains most for its work."""

    def miss(levels: list[_Level]) -> float:
        error = bias + _noise_of_bias(levels) + _noise(levels)
        with np.errstate(all="ignore"):
            return float(np.nan_to_num(error / tolerance, posinf=1e30).max())

    def with_more(levels: list[_Level], number: int) -> list[_Level]:
        return [level.grown(_STRIDE * level.size) if i == number else level for i, level in enumerate(levels)]

    while True:  # Something must grow, since the levels as they stand have missed.
        before = miss(levels)
        gain = lambda i, old=levels, before=before: (before - miss(with_more(old, i))) / (old[i].size * old[i].cost)
        levels = with_more(levels, max(range(len(levels)), key=gain))
        if miss(levels) <= _AIM or max(level.size for level in levels) > _MOST_GROWTH * _MOST_STREAMS:
            return levels


def _standard_error(levels: list[_Level]) -> Values:
    """Of the extrapolated mean, in which the last level has more weight."""
    last = REFINEMENT / (REFINEMENT - 1) * levels[-1].stderr
    return np.sqrt(sum(level.stderr**2 for level in levels[:-1]) + last**2)


def _noise(levels: list[_Level]) -> Values:
    """The bound of `tally.py`. Twin paths meet a rare event together, so they count as one."""
    return DEVIATIONS * _standard_error(levels) + sum(UNSEEN * level.unseen / (level.size / 2) for level in levels)


def _noise_of_bias(levels: list[_Level]) -> Values:
    *_, before, last = levels
    return _BIAS_PER_DIFFERENCE * np.hypot(REFINEMENT * last.stderr, before.stderr) / (REFINEMENT - 1)
