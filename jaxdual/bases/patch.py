"""A small Hermite lattice for a short time: a dense generator, and a fixed number of implicit steps.

A polynomial model's generator is the exact one. A smooth one is projected by Gauss–Hermite quadrature, as in a box but
without walls.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .. import loops
from ..analysis.doubts import UNSEEN_WELL, Doubts
from ..analysis.facts import Facts
from ..analysis.lattice import Lattice, axis_operator
from ..analysis.reading import read
from ..arrays import AnyArray, real_dtype
from ..model.equation import BackwardEquation
from ..model.region import Points
from ..propagators.constant import rational
from ..propagators.stepping import Solved, Vectors
from .basis import Expansions, Setup
from .hermite import Hermite, orthonormal_hermite
from .plan import Plan
from .polynomial import coarser
from .series import Frame, Series, polynomials
lazy from .quadrature import Axis, Grid

_EXTRA_NODES = 8  # of the quadrature, beyond the order
_CHECK_SHIFTS = (0.2, -0.15)  # of the checks' origins, in widths, so that their nodes differ from the solution's
_CHECK_ORDER = 0.8  # as a share of the solution's


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class SteppedPlan(Plan):
    """A Hermite plan of a few hundred states that takes so many implicit `steps`.

    A `projected` one reads the model at quadrature nodes, so that it need only be smooth. Its checks can't see what
    lies between those nodes, but `between_nodes` does.
    """

    steps: int = 7
    projected: bool = False

    @classmethod
    def of(cls, dim: int, order: int, steps: int, projected: bool) -> SteppedPlan:
        """With all polynomials up to this total degree."""
        return cls(Hermite.name, Lattice(dim, order, "total"), steps=steps, projected=projected)

    def between_nodes(
        self, function: Callable[[AnyArray], Array], placement: Frame, faces: Float[AnyArray, "2 dim"], x: Points
    ) -> Float[Array, "points outputs"]:
        """How far a `function` lies, at the points `x`, from what its values at the quadrature nodes suggest."""
        lattice = Lattice(self.lattice.dim, self.order + _EXTRA_NODES - 1, "axis")
        with jax.default_matmul_precision("highest"):
            coefficients = _grid(self.order, lattice.order, placement, faces).project(function)
        seen = Series(coefficients.reshape(len(coefficients), -1), placement, Hermite(), lattice)
        return jnp.abs(seen(x) - jax.vmap(function)(x))


class _Solve(NamedTuple):
    """The inputs of the solution or of one check."""

    frame: Frame
    mask: Float[Array, " states"]
    steps: Float[AnyArray, ""]


@dataclasses.dataclass(frozen=True)
class Patch(Hermite):
    """The Hermite basis of a `SteppedPlan`. Only `estimate` chooses such plans."""

    projected: bool

    def obstacle(self, facts: Facts) -> str | None:
        if facts.given.varies:
            return "a patch needs a model that doesn't depend on time"
        return facts.reading.not_smooth if self.projected else super().obstacle(facts)

    def doubts(self, facts: Facts, plan: Plan, placement: Frame) -> Doubts:
        return {UNSEEN_WELL: ~self.sees(facts.sight.long_run(self.sees_one_well), facts, plan, placement)}

    def f_scale(self, facts: Facts, plan: Plan) -> Float[AnyArray, " outputs"]:
        return facts.sight.long_run(self.sees_one_well).f_scale

    def expand(self, plan: Plan, setup: Setup[Frame]) -> Expansions:
        """The checks have a lower order, fewer steps, other widths and, for the quadrature, other nodes."""
        assert isinstance(plan, SteppedPlan)
        equation, (origin, scale), lattice = setup.equation, setup.placement, plan.lattice
        if self.projected:
            shifts, kept = _CHECK_SHIFTS, lattice.indices.sum(1) <= _CHECK_ORDER * lattice.order
            system = functools.partial(_by_quadrature, equation, lattice)
        else:
            reading = read(equation, origin)
            shifts, kept = (0.0, 0.0), coarser(reading, lattice, None)

            def system(frame: Frame) -> tuple[Array, AnyArray]:  # type: ignore[misc]
                terms = reading.terms
                return self.operator(terms, lattice, frame.scale).dense(), self.project(reading.f, lattice, frame.scale)

        def solve(own: _Solve) -> tuple[Solved, Vectors]:
            matrix, initial = system(own.frame)
            v = own.mask[None] * initial
            return rational(own.mask[:, None] * matrix, v, equation.times - equation.t0, own.steps), initial

        rows = lambda *values: np.array(values, real_dtype())[: len(values) if plan.checked else 1]
        origins = origin[None] + rows(0, *shifts)[:, None] * scale[None]
        frames = Frame(origins, rows(1, *self.check_scales(closed=False))[:, None] * scale[None])
        masks = rows(np.ones_like(kept), kept, kept)
        with jax.default_matmul_precision("highest"):
            solved, initial = loops.map(solve, _Solve(frames, jnp.asarray(masks), plan.steps - rows(0, 1, 1)))
        return Hermite().gathered(solved.swapaxes(0, 1), initial[0], frames, lattice)


def _by_quadrature(
    equation: BackwardEquation, lattice: Lattice, frame: Frame
) -> tuple[Float[Array, "states states"], Float[Array, "outputs states"]]:
    """The generator and the observable."""
    grid = _grid(lattice.order, lattice.order, frame, equation.region.faces)
    states = np.ravel_multi_index(tuple(lattice.indices.T), (lattice.order + 1,) * lattice.dim)
    matrix, initial = (
        grid.operator(equation.dynamics, equation.t0, lattice.order).dense(),
        grid.project(equation.observable),
    )
    return matrix[states][:, states], initial.reshape(len(initial), -1)[:, states]


def _grid(order: int, degree: int, frame: Frame, faces: Float[AnyArray, "2 dim"]) -> Grid:
    """The rule for `order`, with polynomials up to `degree`. A node beyond a face is read a hair inside it."""
    z, weights, tables = (part.astype(frame.scale.dtype) for part in _gauss_hermite(order + _EXTRA_NODES, degree))
    zeros, no_walls = np.zeros_like(z), np.zeros(2, bool)

    def axis(origin: Array, scale: Array, lower: Array, upper: Array) -> Axis:
        hair = 4 * np.finfo(z.dtype).eps * (jnp.abs(origin) + scale)
        x = jnp.clip(origin + scale * z, lower + hair, upper - hair)
        return Axis(x, weights, scale + zeros, zeros, tables, tables[0], stops=0.0, faces=no_walls, silent=no_walls)

    return Grid(list(map(axis, frame.origin, frame.scale, *faces, strict=True)))


@functools.cache
def _gauss_hermite(nodes: int, degree: int) -> tuple[np.ndarray, ...]:
    """Nodes, weights, and the basis with two derivatives there. The first and last, a box's walls, hold zeros."""
    z, weights = np.polynomial.hermite_e.hermegauss(nodes)
    values = polynomials(Hermite(), degree, z)
    tables = np.stack([axis_operator(orthonormal_hermite, 0, k, degree).T @ values for k in range(3)])
    return np.pad(z, 1), np.pad(weights / weights.sum(), 1), np.pad(tables, [(0, 0), (0, 0), (1, 1)])
