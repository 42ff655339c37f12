"""Why no solve met the tolerance, in terms of this problem, and what would help."""

from typing import NamedTuple

import jax
import numpy as np

from ..analysis.doubts import Doubt
from ..bases import BASES
from ..dual.problem import Problem
from ..errors import TURN_FLOAT64_ON, Attempt
from ..precision import is_promoted

_WIDE = 25  # times a variable's `neighbourhood`, which makes a region five times as wide as the paths spread
_NEAR_ZERO = 1e-3  # An answer is near 0 if it is below this share of the largest that `f` is on the region.
_LOOSEST = 0.05  # No looser `rtol` than this is worth suggesting.


class Findings(NamedTuple):
    """What a search that failed has to show."""

    attempts: list[Attempt]
    derivative_miss: float | None  # if the values passed
    ran_out: bool  # of work
    limitation: Doubt | None  # why some basis was passed over


def shortfall(problem: Problem, findings: Findings) -> Doubt:
    """The cause and the mends, for a search in which no solve was in doubt."""
    rtol, facts = float(problem.rtol or 0), problem.facts
    more_effort = ["`effort=4`, since the search ran out of work"] * findings.ran_out
    if findings.derivative_miss is not None:
        return Doubt(
            f"the values meet the tolerance, but the derivative's estimated error is {findings.derivative_miss:.2g} "
            "times its own",
            _either(["a looser `rtol`", "an `atol`", "a smaller `radius`", *more_effort]),
        )
    if is_promoted() and problem.checked and rtol < np.finfo(np.float32).eps:
        return Doubt("float32 can't hold a value to so small an `rtol`", f"Loosen it, or {TURN_FLOAT64_ON}.")

    best = min(findings.attempts, key=_miss_of)
    if not np.isfinite(_miss_of(best)):
        cause = (
            "too stiff or too large for the work that it had"
            if findings.ran_out
            else "undefined or unstable where paths go"
        )
        return Doubt(
            f"no solve gave finite values: the model or `f` is {cause}", _either([*more_effort, "jd.monte_carlo"])
        )

    cause, mends = BASES[best.basis].weakness(facts), more_effort
    size = best.tolerance / max(rtol, 1e-12)
    if problem.atol is None and max(size, best.error) < _NEAR_ZERO * _size_of_f(problem):
        cause, mends = "an output is near 0, and so is its tolerance", [f"`atol={_rounded_up(best.error)}`"]
    elif findings.limitation is not None and facts.dim > 3:
        cause = findings.limitation.cause
    elif 0 < (needed := rtol * _miss_of(best)) < _LOOSEST:
        mends = [f"`rtol={_rounded_up(needed)}`", *mends]
    if np.any(facts.given.starts.radius > _WIDE * facts.neighbourhood):
        mends = [*mends, "a smaller `radius`, since the region is far wider than the paths spread (0 is one start)"]
    return Doubt(
        f"{cause}. The best of {len(findings.attempts)} solves ({best.basis}, order {best.order}) has an estimated "
        f"error of {best.error:.1e} against a tolerance of {best.tolerance:.1e}, and is this error's `best`",
        _either([*mends, "jd.monte_carlo"]),
    )


def _miss_of(attempt: Attempt) -> float:
    """A solve that has blown up may have an infinite tolerance, which is no merit."""
    is_finite = np.isfinite(attempt.error + attempt.tolerance)
    return min(attempt.error / (attempt.tolerance + 1e-300), 1e300) if is_finite else np.inf


def _size_of_f(problem: Problem) -> float:
    equation = problem.facts.equation
    return float(np.abs(jax.vmap(equation.observable)(equation.region.probes(16))).max(0).min())


def _rounded_up(value: float) -> str:
    """To one digit."""
    unit = 10 ** np.floor(np.log10(value))
    return f"{np.ceil(value / unit) * unit:.0e}"


def _either(mends: list[str]) -> str:
    return f"Try {'; or '.join(mends)}."
