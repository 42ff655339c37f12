"""The one search, which chooses the plan of an expectation and of a fit alike.

The *candidates* are a Python generator, so that each can depend on how the earlier ones did. In such a generator,
`trial = yield candidate` hands a candidate to the search and gets its score back. The search stops at the first
candidate that passes, so a generator needs to think only about what to try after a failure.
"""

import itertools
from collections.abc import Callable, Generator, Hashable, Iterable
from typing import Any, Protocol


class Scored(Protocol):
    """What a search needs to know of a candidate that it has tried."""

    @property
    def passes(self) -> bool: ...

    @property
    def miss(self) -> float:
        """How far the candidate is from passing. Lower is better."""


Position = tuple[int, ...]


def search[Candidate: Hashable, Trial: Scored](
    candidates: Generator[Candidate, Trial, object], score: Callable[[Candidate], Trial]
) -> list[Trial]:
    """Score candidates until one passes or none is left, each only once. Returns the trials in their order."""
    trials: dict[Candidate, Trial] = {}
    trial: Any = None  # A generator is started by sending it `None`.
    while trial is None or not trial.passes:
        try:
            candidate = candidates.send(trial)
        except StopIteration:
            break
        if candidate not in trials:
            trials[candidate] = score(candidate)
        trial = trials[candidate]
    return list(trials.values())


def best_of[Trial: Scored](trials: Iterable[Trial]) -> Trial:
    """The trial that passed, or else the first of those that came nearest."""
    return min(trials, key=lambda trial: (not trial.passes, trial.miss))


def compass[Candidate: Hashable](
    candidate_at: Callable[[Position], Candidate], start: Position, tries: int, gain: float
) -> Generator[Candidate, Scored, Position]:
    """A compass search over whole-numbered positions, such as the powers of a factor by which widths are multiplied.

    It steps along one axis for as long as that multiplies the miss by less than `gain`, and then turns to the next
    direction. It ends after so many `tries`, or where no direction helps, and returns the position that it reached.
    """
    directions = [(axis, sign) for axis in range(len(start)) for sign in (1, -1)]
    turns = itertools.cycle(directions)
    position, best, (axis, sign), failures = start, (yield candidate_at(start)), next(turns), 0
    for _ in range(tries):
        neighbour = tuple(steps + sign * (i == axis) for i, steps in enumerate(position))
        trial = yield candidate_at(neighbour)
        if trial.miss < gain * best.miss:
            position, best, failures = neighbour, trial, 0
        elif (failures := failures + 1) == len(directions):
            break
        else:
            axis, sign = next(turns)
    return position
