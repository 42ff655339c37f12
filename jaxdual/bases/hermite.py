"""Hermite polynomials, which are orthonormal under a normal law around the paths.

Truncation is then an orthogonal projection, and converges for much longer than a Taylor series does. In 2 or more
dimensions spurious growing modes still appear after a time that depends on the model, and on the width.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .. import loops
from ..analysis.facts import Facts
from ..analysis.lattice import AxisMatrices, Lattice, as_indices, powers_of_z
from ..analysis.particles import LOUDEST, PLAIN
from ..analysis.reading import Terms
from ..analysis.sight import LongRun
from ..arrays import AnyArray, Flag, namespace
from ..model.region import Region, Vector
from ..search import Position, compass
from ..tracing import compiling
from .basis import Candidates, Turn
from .generator import Generator, terms_of
from .plan import Plan, Wishes, frozen
from .polynomial import PolynomialBasis
from .series import Frame, Series, orthonormal_recurrence

# The default width is this share of the distance from the origin to the farthest particle. Polynomials of order n
# oscillate out to 2√n widths, so from order 40 on they span the tails.
_WIDTH_SHARE = 0.08
# Hermite polynomials, and their rounding errors, grow like exp(z²/4). So no start lies over this many widths out.
_FARTHEST_START = 5.5
# The region's own centre keeps the generator sparse and symmetries exact. So it stays the origin while the paths'
# middle is within this share of their reach.
_TOLERATED_OFFSET = 0.2

_WIDTH_FACTOR, _WIDTH_TRIES, _WIDTH_GAIN = 1.15, 4, 0.9  # of the search over widths at one order
_LEAST_PROGRESS = 3  # A higher order is tried only if the last one divided the miss by this.


def orthonormal_hermite(size: int) -> AxisMatrices:
    """Heₙ/√n!, on which ∂ lowers the degree with the factor √n, and z = ∂ + ∂ᵀ."""
    derivative = np.diag(np.sqrt(np.arange(1.0, size)), 1)
    return AxisMatrices(derivative + derivative.T, derivative)


def monic_hermite(size: int) -> AxisMatrices:
    """Heₙ itself, for which ∂Heₙ = n Heₙ₋₁ and z Heₙ = Heₙ₊₁ + n Heₙ₋₁."""
    raising, derivative = powers_of_z(size)
    return AxisMatrices(raising + derivative, derivative)


def monic_generator(terms: Terms, lattice: Lattice, width: Vector) -> Generator:
    """The generator on wⁿ Heₙ((x − origin)/w), which are the monomials at the width w = 0.

    It is the matrix of a solve, with each polynomial scaled to a leading coefficient of 1 instead of a norm of 1. A
    term x^α ∂^β that takes state n to state m then has the factor w^(α − β − m + n), whose exponent is not negative.
    """
    generator = Generator.of(terms, lattice, monic_hermite)
    found, indices = generator.bands, lattice.indices
    powers, derivatives = (as_indices(tuple(term[k] for term in terms.stencil), lattice.dim) for k in (0, 1))
    steps = np.reshape([indices[band.rows[0]] - indices[band.columns[0]] for band in found], (-1, lattice.dim))
    exponents = (powers - derivatives)[terms_of(found)] - steps
    # 0⁰ would have a derivative of NaN.
    factors = namespace(width).where(exponents > 0, width[None], 1) ** exponents.astype(width.dtype)
    return dataclasses.replace(generator, weights=generator.weights * factors.prod(1))


@dataclasses.dataclass(frozen=True)
class Hermite(PolynomialBasis):
    """The orthonormal Hermite polynomials of z = (x − origin) / width. The width is the `scale` of its frame."""

    name = "hermite"
    truncations = ("axis", "total")
    family = orthonormal_hermite
    orders = {1: (32, 64, 128), 2: (24, 38, 56, 80), 3: (12, 20, 30, 42)}
    sees_one_well = False

    def recurrence(self, order: int) -> tuple[Float[np.ndarray, " order"], Float[np.ndarray, " order"]]:
        return orthonormal_recurrence(np.sqrt(np.arange(order + 1.0)))

    def to_monomials(self, series: Series, center: Vector) -> Float[Array, "outputs states"]:
        return _to_monomials(series, center)

    def ripple(self, series: Series, region: Region) -> Vector:
        return np.pi / 2 / max(series.lattice.order, 1) ** 0.5 * series.frame.scale

    def grants(self, wishes: Wishes) -> bool:
        return wishes.truncation != "reach"

    def turn(self, facts: Facts, wishes: Wishes) -> Turn:
        if wishes.order is not None:
            return Turn.EARLY
        if facts.closure is not None:  # Nothing is gained over the closed lattice of monomials.
            return Turn.ON_REQUEST
        return Turn.LAST if facts.given.stationary else Turn.EARLY

    def needs_tuning(self, facts: Facts) -> bool:
        """The default width often misses, and in one dimension a box of high order costs little."""
        return facts.dim == 1 and not facts.given.varies

    def ladder(self, facts: Facts, wishes: Wishes) -> Iterator[Plan]:
        placement = None if wishes.width is None else frozen(Frame(facts.given.region.center, wishes.width))
        return (plan.placed(placement) for plan in super().ladder(facts, wishes))

    def candidates(self, facts: Facts, ladder: Iterable[Plan], is_last: bool) -> Candidates:
        """At each order a search over the width, starting from the best of the order before."""
        position: Position = (0,)
        before = np.inf
        for plan in ladder:
            if plan.placement is not None:  # The caller has fixed the width.
                yield from super().candidates(facts, itertools.chain([plan], ladder), is_last)
                return
            at = functools.cache(functools.partial(self._widened, facts, plan))
            first, wider = (yield at(position)), (yield at((position[0] + 1,)))
            if first.hopeless and wider.hopeless and not is_last:  # There are growing modes at every width.
                return
            position = yield from compass(at, position, _WIDTH_TRIES, _WIDTH_GAIN)
            miss = (yield at(position)).miss
            if not miss < before / _LEAST_PROGRESS:
                return
            before = miss

    def _widened(self, facts: Facts, plan: Plan, position: Position) -> Plan:
        origin, width = self.default_placement(facts)
        return plan.placed(frozen(Frame(origin, width * _WIDTH_FACTOR ** position[0])))

    def default_placement(self, facts: Facts) -> Frame:
        survey, region = facts.sight.survey(), facts.region
        xp, low, high = namespace(survey, region), survey.lowest[LOUDEST], survey.highest[LOUDEST]
        middle = (survey.lowest[PLAIN] + survey.highest[PLAIN]) / 2
        is_central = abs(middle - region.center) < _TOLERATED_OFFSET * (high - low) / 2
        origin = xp.where(is_central, region.center, middle)
        farthest_particle = xp.maximum(high - origin, origin - low)
        farthest_start = abs(origin - region.center) + region.radius
        return Frame(origin, xp.maximum(_WIDTH_SHARE * farthest_particle, farthest_start / _FARTHEST_START))

    def core(self, placement: Frame) -> Frame:
        return placement

    def check_scales(self, closed: bool) -> tuple[float, ...]:
        """A narrower and a wider one, since a growing mode may appear on either side of a good width."""
        return super().check_scales(closed) if closed else (0.98, 1.03)

    def sees(self, run: LongRun, facts: Facts, plan: Plan, placement: Frame) -> Flag:
        """Hermite polynomials see out to 2√order widths."""
        (lowest, highest), half = run.reach, 2 * plan.order**0.5 * placement.scale
        return ((lowest >= placement.origin - half) & (highest <= placement.origin + half)).all()


@compiling.jit
def _to_monomials(series: Series, center: Array) -> Float[Array, "outputs states"]:
    """Along each axis in turn, every polynomial is replaced by its coefficients in the powers of x − center."""
    lattice, indices = series.lattice, series.lattice.indices
    factors = np.column_stack(series.basis.recurrence(lattice.order)).astype(center.dtype)

    def in_powers(shift: Array, scale: Array) -> Float[Array, "order+1 order+1"]:
        def step(pair: tuple[Array, Array], factors: AnyArray) -> tuple[tuple[Array, Array], Array]:
            previous, current = pair
            times_z = (shift * current + jnp.pad(current[:-1], (1, 0))) / scale
            return (current, factors[0] * times_z - factors[1] * previous), current

        one = jnp.zeros(lattice.order + 1, center.dtype).at[0].set(1)
        (_, last), earlier = loops.scan(step, (0 * one, one), factors)
        return jnp.concatenate([earlier, last[None]])

    full = jnp.zeros((len(series.coefficients), *[lattice.order + 1] * lattice.dim), center.dtype)
    full = full.at[:, *indices.T].set(series.coefficients)
    for shift, scale in zip(center - series.frame.origin, series.frame.scale, strict=True):
        full = jnp.tensordot(full, in_powers(shift, scale), (1, 0), precision="highest")
    return full[:, *indices.T]
