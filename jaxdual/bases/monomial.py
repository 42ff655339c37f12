"""The powers of x − center: the basis of Sugishita and Ohkubo, equations (11) to (14).

It is exact where the lattice closes. Elsewhere it is a Taylor series in x, which converges only for short times, but
which in many dimensions needs only the monomials that `f` reaches.
"""

import dataclasses
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ..analysis.doubts import Doubts
from ..analysis.facts import Facts
from ..analysis.lattice import Lattice, powers_of_z
from ..analysis.sight import LongRun
from ..arrays import Flag, matmul
from ..model.jumps import MARK_NODES
from ..model.region import Region, Vector
from ..tracing import compiling
from .basis import Turn
from .plan import Plan, Wishes
from .polynomial import PolynomialBasis, most_states, reached
from .series import Frame, Series

_MOST_GRID_AXES = 3  # In more dimensions a full lattice is too large, and probes can't cover the region.
_SPARE_JUMPS = 3  # A "reach" lattice follows these beyond what it takes to rise to its order.
_MOST_RISES = 16  # A search follows the generator up in degree for fewer jumps than this.
_CHEAP = 3_000  # states. Each lattice must be compiled, so a search skips all but the largest of so few.
_ONE_WELL = 1e-3  # of the radius. Zeros of the drift that are nearer together are one.


@dataclasses.dataclass(frozen=True)
class Monomials(PolynomialBasis):
    """The powers of z = (x − center) / radius."""

    name = "monomial"
    truncations = ("axis", "total", "reach")
    family = powers_of_z
    orders = {1: (16, 32, 64), 2: (12, 20, 32), 3: (8, 14, 22)}
    sees_one_well = takes_jumps = True

    def recurrence(self, order: int) -> tuple[Float[np.ndarray, " order"], Float[np.ndarray, " order"]]:
        return np.ones(order), np.zeros(order)

    def to_monomials(self, series: Series, center: Vector) -> Float[Array, "outputs states"]:
        return _unscaled(series)

    def coefficients(self, series: Series, center: Vector) -> Float[Array, "outputs states"]:
        return _unscaled(series)

    def grants(self, wishes: Wishes) -> bool:
        return wishes.width is None

    def obstacle(self, facts: Facts) -> str | None:
        jumps = facts.given.dynamics.jumps
        if (reason := super().obstacle(facts)) or jumps is None:
            return reason
        if jumps.marks not in MARK_NODES:
            return f"a lattice follows jumps with at most {max(MARK_NODES)} marks"
        return "with jumps the lattice must close, and this one doesn't" if facts.closure is None else None

    def limitations(self, facts: Facts) -> Doubts:
        return super().limitations(facts) | facts.doubts_of_jumps(facts.closure.order if facts.closure else 0)

    def turn(self, facts: Facts, wishes: Wishes) -> Turn:
        if facts.closure is not None or wishes.order is not None:
            return Turn.FIRST
        return Turn.EARLY if facts.dim > _MOST_GRID_AXES else Turn.ON_REQUEST

    def ripple(self, series: Series, region: Region) -> Vector:
        return series.frame.scale

    def ladder(self, facts: Facts, wishes: Wishes) -> Iterator[Plan]:
        is_free = wishes.order is None and wishes.truncation in (None, "reach")
        if is_free and facts.closure is not None:
            return iter([Plan(self.name, facts.closure)])
        if wishes.truncation == "reach" or (is_free and facts.dim > _MOST_GRID_AXES):
            return self._reaching(facts, wishes.order)
        return super().ladder(facts, wishes)

    def _reaching(self, facts: Facts, order: int | None) -> Iterator[Plan]:
        """Ever more of the monomials that the observable reaches."""
        reading = facts.centred
        lowest, step = reading.f.degree, max(1, reading.rise)
        depth_of = lambda order: max(order - lowest, 0) // step + _SPARE_JUMPS
        if order is not None:
            yield Plan(self.name, reached(reading, order, depth_of(order)), depth_of(order))
            return
        cheap: list[Plan] = []  # the largest such plan so far, which waits to see whether the next is cheap too
        for order in range(lowest + 2 * step, lowest + _MOST_RISES * step, step):
            if (found := reading.reach(order, depth_of(order), most_states(facts.given))) is None:
                break
            plan = Plan(self.name, found.lattice, depth_of(order))
            if found.lattice.size <= _CHEAP:
                cheap = [plan]
            else:
                yield from (*cheap, plan)
                cheap = []
        yield from cheap

    def default_placement(self, facts: Facts) -> Frame:
        return Frame(facts.given.region.center, facts.given.region.radius)

    def place(self, facts: Facts, plan: Plan) -> Frame:
        """Always on the region, since the coefficients are those of the powers of x − center."""
        return self.default_placement(facts)

    def reusable(self, placement: Frame) -> None:
        return None

    def on_common_scale(self, solved: Array, scales: Array, lattice: Lattice) -> tuple[Array, Array]:
        """That of the solution, so that `gap_on_region` can compare coefficients."""
        ratios = (scales[0, 0] / scales[:, :1]) ** lattice.indices.sum(1).astype(scales.dtype)[None]
        return solved * ratios[None, :, None], jnp.broadcast_to(scales[0], scales.shape)

    def sees(self, run: LongRun, facts: Facts, plan: Plan, placement: Frame) -> Flag:
        """A Taylor series sees only the well that it is expanded in."""
        lowest, highest = run.wells
        return (highest - lowest <= _ONE_WELL * facts.region.radius).all()

    def gap_on_region(self, main: Series, checks: Series) -> Float[Array, " outputs"] | None:
        """Bombieri's bound on the unit ball: for each degree, the norm of the coefficients over √multinomial."""
        if main.lattice.dim <= _MOST_GRID_AXES:
            return None
        indices, gaps = main.lattice.indices, main.coefficients - checks.coefficients[0]
        degrees, (rows, axes) = indices.sum(1), np.nonzero(indices > 1)
        log_factorials = np.cumsum(np.log(np.arange(degrees.max() + 1).clip(1)))
        log_multinomials = log_factorials[degrees] - np.bincount(
            rows, log_factorials[indices[rows, axes]], len(indices)
        )
        weights = np.exp(-log_multinomials)[:, None] * (degrees[:, None] == np.unique(degrees))
        return (matmul(gaps**2, weights.astype(gaps.dtype)) ** 0.5).sum(-1)


@compiling.jit
def _unscaled(series: Series) -> Float[Array, "outputs states"]:
    scale = series.frame.scale
    return series.coefficients * jnp.exp(-series.lattice.indices.astype(scale.dtype) @ jnp.log(scale))[None]
