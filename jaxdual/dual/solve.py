"""The one solve. Given a plan it is a pure function, which judges itself as strictly under `jit` as it does eagerly."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ..analysis import thresholds
from ..analysis.doubts import COARSE_CLOCK, Doubts
from ..analysis.faces import Behaviour
from ..arrays import AnyArray, Scalar, namespace, real_dtype
from ..backend import takes_heavy_solves_in_turn
from ..bases import basis_of
from ..bases.basis import Expansions, Setup
from ..bases.plan import Plan
from ..propagators.stepping import FINEST_STEPS, step_tolerance
from ..tracing.derivatives import by_forward_mode
from ..tracing.tracers import Mode, known_values
from .audit import NO_MISSES, Arguments, DerivativeAudit, DerivativeMisses, Expanded
from .expansion import Expansion
from .problem import Problem
from .tolerance import DEFAULT_RTOL
from .verdict import judged

_TERM_ROUNDINGS = 4  # the relative error of one term of a series, in rounding units
_STEPS_ADDING_UP = 30  # times the tolerance of one time step, where the model reads the time


class Solution(NamedTuple):
    """A result, and how far it is from passing. Its `ok` is false if it misses or if a doubt holds."""

    result: Expansion
    misses: Float[AnyArray, " checks"]  # the factor by which each check misses the tolerance
    derivative_misses: DerivativeMisses  # for the derivatives that are being taken
    doubts: Doubts
    work: Scalar  # of its adaptive steps


def solve(problem: Problem, plan: Plan, allowance: float = math.inf) -> Solution:
    """Solve with this plan as it stands. Adaptive steps fail once they have done an `allowance` of work.

    Raises:
        ValueError: if the plan doesn't suit the model's structure, or is too large for memory.
    """
    basis, facts = basis_of(plan), problem.facts
    arguments, expansions, derivative_misses = _expanded(problem, plan, allowance)
    initial = known_values(expansions.initial)
    found = basis.hazards(facts) | basis.limitations(facts) | doubts(problem, plan)
    found |= basis.doubts_of_f(facts, arguments.placement, initial) if problem.checked else {}
    result = _unjudged(problem, plan, arguments, expansions)
    found |= known_values(result).alarms() if problem.checked else {}
    # Known times and radii have been checked already, but traced ones can't raise.
    is_posed = (facts.given.times >= facts.given.t0).all() & (facts.region.radius > 0).all()
    sound = functools.reduce(lambda sound, doubt: sound & ~doubt, found.values(), problem.valid & is_posed)
    uses_default_atol = problem.checked and problem.atol is None
    hint = problem.kind.atol_hint(facts, plan) if uses_default_atol else None
    result, misses = judged(result, initial, problem.atol, hint, sound)
    derivative = DerivativeMisses(*known_values(derivative_misses)) if problem.checked else NO_MISSES
    return Solution(result, misses, derivative, found, known_values(expansions.work))


def solve_unjudged(problem: Problem, plan: Plan) -> Expansion:
    """`solve` without its verdict, for an optimiser that reads only `evaluate`, and judges where it ends."""
    return _unjudged(problem, plan, *_expanded(problem, plan, math.inf)[:2])


def _expanded(problem: Problem, plan: Plan, allowance: float) -> tuple[Arguments, Expansions, AnyArray]:
    """What was solved, the solution with its checks, and the misses of the derivatives that are being taken."""
    check_suits(problem, plan)
    basis, facts = basis_of(plan), problem.facts
    placement = basis.place(facts, plan)
    box = basis.box(placement)
    arguments = Arguments(
        equation=dataclasses.replace(problem.equation, region=facts.region),
        placement=placement,
        box=box,
        behaviour=facts.behaviour if basis.reflects else Behaviour.without_faces(facts.dim),
        rtol=_real(math.inf if problem.rtol is None else problem.rtol),
        atol=problem.atol,
    )
    room = thresholds.room(facts.equation, box, problem.mode)
    centred = (lambda: facts.centred) if problem.mode is Mode.PLAIN else None

    def expand(arguments: Arguments) -> Expanded:
        """The cuts are located in here, so that they move with the parameters."""
        cuts = thresholds.locate(arguments.equation, arguments.box, room)
        setup = Setup(
            arguments.equation,
            arguments.placement,
            cuts,
            arguments.behaviour,
            centred,
            arguments.rtol,
            _real(allowance),
        )
        return Expanded(basis.expand(plan, setup), cuts)

    in_turn = problem.mode is Mode.TRACED and basis.is_heavy(plan) and takes_heavy_solves_in_turn()
    audit = DerivativeAudit(functools.partial(_unjudged, problem, plan)) if problem.checked else None
    (expansions, _), derivative_misses = by_forward_mode(expand, arguments, audit, in_turn)
    return arguments, expansions, derivative_misses


def check_suits(problem: Problem, plan: Plan) -> None:
    """Refuse a plan whose basis can't represent this model or this observable."""
    if reason := basis_of(plan).unfit(problem.facts):
        raise ValueError(f"`plan` doesn't suit this problem: {reason}.")


def doubts(problem: Problem, plan: Plan) -> Doubts:
    """What would make this solve wrong although its checks agree, as far as that can be told before solving."""
    if problem.rtol is None:
        return {}
    basis, facts = basis_of(plan), problem.facts
    # Half of the tolerance is left for the solve. With `atol` alone, the default `rtol` stands in.
    allowed = (problem.rtol if problem.atol is None else problem.rtol + DEFAULT_RTOL) / 2
    return {COARSE_CLOCK: facts.given.clock_error > allowed} | basis.doubts(facts, plan, basis.place(facts, plan))


def _unjudged(problem: Problem, plan: Plan, arguments: Arguments, expansions: Expansions) -> Expansion:
    basis = basis_of(plan)
    has_unchecked_steps = problem.equation.varies and not basis.checks_steps
    stepping = _STEPS_ADDING_UP * step_tolerance(FINEST_STEPS) if has_unchecked_steps else 0
    return problem.kind(
        series=expansions.main,
        checks=expansions.checks,
        region=arguments.equation.starts,
        placement=arguments.placement,
        precision=_real(max(_TERM_ROUNDINGS * np.finfo(real_dtype()).eps, stepping)),
        rtol=arguments.rtol,
        tolerance=_real(0),
        bound=_real(0),
        ok=_real(0),
        layout=basis.layout(plan, expansions.main),
        shape=problem.shape,
    )


def _real(value: Scalar) -> Float[AnyArray, ""]:
    return namespace(value).asarray(value, real_dtype())
