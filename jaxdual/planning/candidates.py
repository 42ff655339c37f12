"""Which bases can serve a problem, and in what order. Eager and traced calls both choose from these."""

import itertools

import numpy as np
from numpy.typing import ArrayLike

from ..arguments import as_count, check_choice, per_axis, require_known
from ..bases import BASES
from ..bases.basis import Basis, Turn
from ..bases.plan import Plan, Wishes
from ..dual.problem import Problem
from ..errors import AccuracyError


def as_wishes(
    problem: Problem, basis: str | None, order: int | None, truncation: str | None, width: ArrayLike | None
) -> Wishes:
    """What the caller has fixed of the plan, checked."""
    check_choice(basis, "basis", (None, *BASES))
    allowed = BASES.values() if basis is None else [BASES[basis]]
    check_choice(truncation, "truncation", (None, *dict.fromkeys(name for one in allowed for name in one.truncations)))
    widths = None if width is None else per_axis(width, problem.equation.dim, "width")
    wishes = Wishes(basis, None if order is None else as_count(order, "order", 0), truncation, widths)
    if widths is not None:
        error = ValueError("`width` must be positive and not traced, and belongs to the Hermite basis.")
        require_known((widths, problem.equation.region.center), error)
        if np.any(widths <= 0) or not any(one.grants(wishes) for one in allowed):
            raise error
    return wishes


def bases_for(problem: Problem, wishes: Wishes) -> list[Basis]:
    """The bases to try, in order."""
    facts = problem.facts
    bases = [BASES[wishes.basis]] if wishes.basis else [basis for basis in BASES.values() if basis.grants(wishes)]
    dynamics = problem.equation.dynamics
    if not wishes.basis and dynamics.jumps is not None:
        bases = [basis for basis in bases if basis.takes_jumps] or bases
    if not wishes.basis and (problem.equation.task or not dynamics.boundary.only_reflects):
        bases = [basis for basis in BASES.values() if basis.takes_any_boundary]
        bases = [basis for basis in bases if basis.is_discrete == dynamics.has_counts]
    if len(bases) > 1:
        turns = {basis: basis.turn(facts, wishes) for basis in bases}
        bases = sorted((basis for basis in bases if turns[basis] is not Turn.ON_REQUEST), key=turns.__getitem__)
    if usable := [basis for basis in bases if not basis.unfit(facts)]:
        return usable
    reasons = "; and ".join(dict.fromkeys(str(basis.unfit(facts)) for basis in bases))
    if wishes.basis:
        raise ValueError(f'`basis="{wishes.basis}"` can\'t serve: {reasons}. Leave `basis` to the library.')
    raise AccuracyError(f"No basis can serve: {reasons}. Use jd.monte_carlo.")


def untried_plan(problem: Problem, wishes: Wishes) -> Plan:
    """The candidate that suits most problems of this structure, for when nothing can be tried out.

    It is the second rung on the ladder of the first basis that does without tuning.
    """
    bases = bases_for(problem, wishes)
    basis = next((basis for basis in bases if not basis.needs_tuning(problem.facts)), bases[0])
    if not (rungs := list(itertools.islice(basis.ladder(problem.facts, wishes), 2))):
        raise AccuracyError("Every lattice for this problem is too large for memory. Use jd.monte_carlo.")
    return rungs[-1]
