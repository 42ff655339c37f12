"""What can make a solve wrong although all its checks agree, in the words of a refusal."""

from typing import NamedTuple

from ..arrays import Flag


class Doubt(NamedTuple):
    """The cause of a refusal, and what the caller can do."""

    cause: str
    mend: str = "Use jd.monte_carlo."


Doubts = dict[Doubt, Flag]  # whether each holds

_IF_LOCAL = "If the model is only meant near the region, give it a `domain`, or pass `local=True`."
_SAMPLE_THE_FACE = "Leave out any `plan` and `basis`, or use jd.monte_carlo, whose paths stay on such a face."

EXPLOSION = Doubt(
    "the drift grows outward faster than linearly, and paths explode too often for that to be ignored, so the "
    "expectation is not defined",
    f"Try a shorter time, or a region further from where they escape. {_IF_LOCAL}",
)
HEAVY_TAILS = Doubt(
    "the noise leaves tails so heavy that the expectation of `f` is infinite, or has no limit", _IF_LOCAL
)
FAST_GROWTH = Doubt("`f` grows faster than the tails of the process fall, so its expectation is infinite", _IF_LOCAL)
ACTIVE_FACE = Doubt(
    "paths reach a face of the domain or a clamp, which only a box in up to 3 dimensions can follow",
    "Leave out any `plan` and `basis`, or use jd.monte_carlo.",
)
STRAYS = Doubt(
    "some paths end far from all the others, as after an extinction or in another well, where a basis that moves "
    "with the paths can't see them",
    "Try a shorter time or a looser `rtol`, or use jd.monte_carlo.",
)
TOO_STIFF = Doubt("the time is thousands of times the model's fastest, which is too long to follow the paths through")
ABRUPT_FACE = Doubt(
    "paths reach a face where the noise stops so abruptly that the face absorbs or detains them, which this basis "
    "can't follow",
    _SAMPLE_THE_FACE,
)
MASS_ON_FACE = Doubt(
    "a share of the paths comes to rest on a face, where `f` or the discount differs from its value just inside, and "
    "this basis can't see the face itself",
    _SAMPLE_THE_FACE,
)
MASS_NEAR_FACE = Doubt(
    "paths crowd against a face, and `f` or the discount has a step so near that face that no basis can see it",
    "Use the logarithm of the distance as the state, or jd.monte_carlo.",
)
ABSORBED = Doubt(
    "a face absorbs the paths, however late, so the limit at t = ∞ is set by `f` on that face",
    "Leave out any `plan` and `basis`, or pass `local=True` for the law of the paths that have not been absorbed.",
)
UNSEEN_WELL = Doubt(
    "over so long a time paths go where this lattice can't see them, such as a well behind a barrier",
    "Leave `plan` and `basis` to the library, or use jd.monte_carlo.",
)
UNSEEN_F = Doubt(
    "`f` is constant inside the walls of the box, and paths may get beyond them",
    "Leave `plan` out, or use jd.monte_carlo.",
)
LONG_OSCILLATION = Doubt(
    "the paths go round so many times, with so little damping, that the steps in time would erase their oscillation",
    "Try a shorter time or `t=jnp.inf`, leave out any `plan`, or use jd.monte_carlo.",
)
ROUGH_MARKS = Doubt(
    "the moments of a jump's size can't be found from its marks: it has a step or a kink in them, or heavy tails",
    "Give each branch or whole value of the size a jd.Jump of its own, with its share of the rate; or use "
    "jd.monte_carlo.",
)
NEGATIVE_RATE = Doubt(
    "a jump's rate is negative where paths may go, and this basis can't cut it off at 0",
    "Give the model a `domain` on which no rate is negative, or use jd.monte_carlo.",
)
COARSE_CLOCK = Doubt("rounding moves the times by more than the tolerance allows", "Measure time from a nearer origin.")
SPIKE = Doubt(
    "the model or `f` has a spike so narrow that the solve could step over it",
    "Widen the spike, or mark its two edges, as in jnp.where((x > a) & (x < b), spike, 0).",
)


def first_that_holds(doubts: Doubts) -> Doubt | None:
    """For doubts whose flags are known."""
    return next((doubt for doubt, holds in doubts.items() if holds), None)
