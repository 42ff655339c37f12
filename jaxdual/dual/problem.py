"""What a solve is asked: an equation, the kind of result, and the tolerance."""

import dataclasses
import functools

from jaxtyping import Float
from numpy.typing import ArrayLike

from ..analysis.facts import Facts
from ..arguments import non_negative
from ..arrays import AnyArray, Flag
from ..model.equation import BackwardEquation
from ..model.sde import SDE
from ..tracing.tracers import Mode, known_values, mode_of
from .expansion import Expansion


@dataclasses.dataclass
class Problem:
    """Several solves of one problem, as in a search, share its `facts`.

    Attributes:
        kind: the class of the result.
        shape: of the result at one point.
        valid: whether the model's parameters are within their bounds.
        rtol: None lifts the checks.
        atol: None is rounding error at the scale of `f`.
        local: whether the model is meant only where its paths mostly go.
    """

    equation: BackwardEquation
    kind: type[Expansion]
    shape: tuple[int, ...]
    valid: Flag
    rtol: Float[AnyArray, ""] | None
    atol: Float[AnyArray, ""] | None
    local: bool

    @classmethod
    def of(
        cls,
        kind: type[Expansion],
        sde: SDE,
        posed: tuple[BackwardEquation, tuple[int, ...]],
        *,
        rtol: ArrayLike | None,
        atol: ArrayLike | None,
        local: bool,
    ) -> Problem:
        """From what `pose` returned for `sde`, with the tolerances checked."""
        relative = None if rtol is None else known_values(non_negative(rtol, "rtol"))
        absolute = None if atol is None else known_values(non_negative(atol, "atol"))
        return cls(posed[0], kind, posed[1], known_values(sde.valid()), relative, absolute, local)

    @functools.cached_property
    def mode(self) -> Mode:
        """Whether values are known is decided here, once for the whole call."""
        return mode_of((self.equation, self.valid, self.rtol, self.atol))

    @functools.cached_property
    def facts(self) -> Facts:
        return Facts(known_values(self.equation), self.mode, self.rtol, self.local, self.kind.has_variances)

    @property
    def checked(self) -> bool:
        """Whether the result is held to a tolerance."""
        return self.rtol is not None

    def without_derivatives(self) -> Problem:
        return dataclasses.replace(self, equation=self.facts.given)
