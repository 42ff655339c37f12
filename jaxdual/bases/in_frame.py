"""The solve of the bases that move with the paths: the law is carried forward in a frame that follows it.

The frame is z = L(t)⁻¹(y − μ(t)), where y is the state or its logarithm, and μ and L Lᵀ follow the mean and covariance
of y. A `Carrier` holds the law of z as a vector, whose equation is linear once the frame is known. So a few such
vectors in one frame give the expectation as a polynomial in the start.
"""

import abc
import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import Float

from .. import linalg, loops
from ..analysis.lattice import Lattice
from ..arrays import AnyArray, Scalar
from ..model.dynamics import covariance_of
from ..model.equation import BackwardEquation
from ..model.region import Region, unit_ball
from ..propagators.stepping import Stepping, step_tolerance
from ..propagators.varying import Clock, forward
from ..tracing import compiling
from .basis import Basis, Expansions, Setup
from .chart import Chart, floor_of, to_chart
from .plan import Plan
from .series import Frame, Series

Nodes = Float[AnyArray, "dim nodes"]
Vectors = Float[Array, "vectors states"]  # The first is the law from the region's centre.

# A frame is kept from getting much narrower than this share of `Chart.scale`. A wider one would resolve less of a
# variable that has little noise, and a narrower one would round more.
LEAST_WIDTH = {"float64": 1e-2, "float32": 2e-1}
_FEWEST_ALLOWED = 300  # steps
_RIM = 2.0  # widths of the first frame from the centre of a region to its rim
_STEP_SHARE, _STEP_TOLERANCES, _CHECK_LOOSENESS = 1e-3, (1e-12, 1e-6), (1, 3, 8)  # a step's tolerance, from `rtol`


class Fields(NamedTuple):
    """The model's coefficients for y at some nodes, and the frame that takes them on to z."""

    discount: Float[Array, " nodes"]
    drift: Float[Array, "dim nodes"]
    covariance: Float[Array, "dim dim nodes"]
    inverse: Float[Array, "dim dim"]  # L⁻¹
    least_widening: Float[Array, "dim dim"]  # a covariance of z for each unit of time, which the frame takes on too
    least_rate: Float[Array, ""]  # one over the whole time
    # Those of any jumps, whose mean and covariance the fields above include.
    jump_rates: Float[Array, "jumps nodes"] | None = None
    jump_sizes: Float[Array, "jumps dim"] | None = None


class Motion(NamedTuple):
    """How the frame and the vectors change: dμ/dt = L `velocity`, and dL/dt = L `deformation`."""

    velocity: Float[Array, " dim"]
    deformation: Float[Array, "dim dim"]
    change: Vectors


class Carrier(eqx.Module):
    """One way to hold a law in the frame. At first it has the tables of the solution and of each check's solve."""

    solves: ClassVar[int]
    share_of_work: ClassVar[dict[int, float]]  # by dimension, where it leaves the rest to the bases after it

    @abc.abstractmethod
    def of_solve(self, number: Array) -> Self:
        """With the tables of one solve. The methods below `work_per_step` are for that."""

    @abc.abstractmethod
    def first_width(self, least: float) -> float:
        """That of the frame about one start, as a multiple of `Chart.scale`."""

    @abc.abstractmethod
    def work_per_step(self, vectors: int) -> float:
        """Of all the solves; see `jaxdual.budget`."""

    @property
    @abc.abstractmethod
    def nodes(self) -> Nodes:
        """Where the model is read."""

    @property
    def central_node(self) -> int:
        """The one at 0, or nearest to it."""
        return 0

    @abc.abstractmethod
    def started_at(self, z: Nodes) -> Float[Array, "states nodes"]:
        """The vector of a path that is at each of these points."""

    @abc.abstractmethod
    def motion(self, fields: Fields, vectors: Vectors) -> Motion: ...

    @abc.abstractmethod
    def read(
        self, f: Callable[[Nodes], Float[Array, "outputs nodes"]], vectors: Vectors
    ) -> tuple[Float[Array, "readings outputs vectors"], Float[Array, " outputs"]]:
        """The expectations of `f`, and its size where the paths are. Readings after the first are checks."""


class _Shape(NamedTuple):
    """What a solve is compiled for, besides the model and the carrier."""

    basis: Basis
    depth: int  # the degree of the result in the start
    checked: bool


class _Law(NamedTuple):
    """The unknowns. The frame is in units of `Chart.scale`."""

    mean: Float[Array, " dim"]
    root: Float[Array, "dim dim"]
    vectors: Vectors


class _Solved(NamedTuple):
    """What the solution or one check's solve gives."""

    values: Float[Array, "readings times outputs vectors"]
    size_of_f: Float[Array, " outputs"]
    steps: Float[Array, ""]


def expand_in_frame(basis: Basis, plan: Plan, setup: Setup[Chart], carrier: Carrier) -> Expansions:
    """`Basis.expand`. The checks have coarser tables and longer steps."""
    shape = _Shape(basis, plan.depth or 0, plan.checked)
    return _propagate(shape, setup.equation, setup.placement, carrier, setup.clock, setup.rtol, setup.allowance)


@functools.partial(compiling.jit, static_argnums=0)
@jax.default_matmul_precision("highest")
def _propagate(
    shape: _Shape,
    equation: BackwardEquation,
    chart: Chart,
    carrier: Carrier,
    clock: Clock,
    rtol: Scalar,
    allowance: Scalar,
) -> Expansions:
    dim, dtype, lattice = equation.dim, chart.scale.dtype, Lattice(equation.dim, shape.depth, "total")
    width = jnp.where(equation.starts.radius > 0, 1 / _RIM, carrier.first_width(LEAST_WIDTH[dtype.name])).astype(dtype)
    if equation.dynamics.jumps is not None:  # In a frame that is narrower than one jump, the first would be huge.
        width = jnp.maximum(width, jax.lax.stop_gradient(abs(_jump_sizes(equation, chart, equation.t0)).max(0)))
    starts, fits = _starts(lattice, equation, chart, carrier.solves)
    work_per_step = carrier.work_per_step(lattice.size)
    affordable = allowance / work_per_step
    most_steps = jnp.clip(_FEWEST_ALLOWED, carrier.share_of_work.get(dim, 1) * affordable, affordable)
    tolerance = jnp.clip(_STEP_SHARE * rtol, step_tolerance(_STEP_TOLERANCES[0]), _STEP_TOLERANCES[1])

    def solve(most_steps: Array, number: Array) -> tuple[Array, _Solved]:
        """Once a solve has failed, the next ones get no steps."""
        own = carrier.of_solve(number)
        vectors = fits[number] @ own.started_at(starts / width[:, None]).T
        first, unravel = ravel_pytree(_Law(jnp.zeros(dim, dtype), jnp.diag(width), vectors))
        rate_at = lambda t: lambda y: ravel_pytree(_rate(equation, chart, own, t, unravel(y)))[0]
        stepping = Stepping(tolerance * jnp.array(_CHECK_LOOSENESS, dtype)[number], most_steps)
        found = forward(rate_at, first, clock, stepping)

        def read(law: _Law) -> tuple[Array, Array]:
            f = lambda z: jax.vmap(equation.observable, 1, 1)(_states(equation.region, chart, law, z)[0])
            return own.read(f, law.vectors)

        values, sizes = loops.map(lambda y: read(unravel(y)), found.values)
        solved = _Solved(values.swapaxes(0, 1), jax.lax.stop_gradient(sizes.min(0)), found.steps)
        return jnp.where(jnp.isfinite(found.values).all(), most_steps, 0), solved

    _, solved = loops.scan(solve, most_steps, jnp.arange(carrier.solves if shape.checked else 1))
    values, sizes, steps = solved
    values = values.reshape(*values.shape[:2], -1, lattice.size)
    checks = jnp.concatenate([values[1:, 0], values[0, 1:]]) if shape.checked else jnp.full_like(values[0], jnp.nan)
    frame = Frame(equation.region.center, chart.scale)
    series = functools.partial(Series, frame=frame, basis=shape.basis, lattice=lattice)
    # Only the scale of `f` is read from the last of these, and that is its size where the paths end.
    size_of_f = jnp.zeros((sizes.shape[1], lattice.size), dtype).at[:, 0].set(sizes[0])
    return Expansions(series(values[0, 0]), series(checks), series(size_of_f), steps.max() * work_per_step)


def _starts(
    lattice: Lattice, equation: BackwardEquation, chart: Chart, solves: int
) -> tuple[Float[AnyArray, "dim starts"], Float[AnyArray, "solves powers starts"]]:
    """Starts y in units of the scale, and the least-squares fit of the powers of (x − center) / scale to them.

    They are spread over the region, where each check also fits a lower degree. Along an axis where the region has no
    width, they lie close together.
    """
    dim, dtype, powers = equation.dim, chart.scale.dtype, lattice.indices.astype(int)
    points = unit_ball(dim, max(8 * len(powers), 64)) if lattice.order else np.zeros((1, dim))
    points = np.concatenate([points, -points])
    fits = np.zeros((solves, len(powers), len(points)), dtype)
    for number, fit in enumerate(fits):
        kept = powers.sum(1) <= max(lattice.order - (0 if equation.is_point else number), 0)
        fit[kept] = np.linalg.pinv((points[:, None] ** powers[kept]).prod(-1))
    reach = jnp.where(equation.starts.radius > 0, 1, LEAST_WIDTH[dtype.name]).astype(dtype)
    y = to_chart(points.astype(dtype) * (reach * chart.scale)[None], chart.curvature(equation.region))
    return (y / chart.scale[None]).T, fits / jnp.prod(reach[None] ** powers.astype(dtype), 1)[None, :, None]


def _states(region: Region, chart: Chart, law: _Law, z: Nodes) -> tuple[Array, AnyArray]:
    """The states at these nodes, and there dx/dy for y in units of the scale."""
    b, y = chart.curvature(region)[:, None], chart.scale[:, None] * (law.mean[:, None] + law.root @ z)
    slope, floor, center = jnp.exp(b * y), floor_of(region)[:, None], region.center[:, None]
    return jnp.where(b > 0, floor + (center - floor) * slope, center + y), chart.scale[:, None] * slope


def _jump_sizes(equation: BackwardEquation, chart: Chart, t: AnyArray) -> Float[Array, "jumps dim"]:
    """In units of the scale."""
    assert (jumps := equation.dynamics.jumps) is not None
    return jumps.at(t, equation.region.center, equation.dynamics.params, jumps.rule()).sizes[0] / chart.scale[None]


def _rate(equation: BackwardEquation, chart: Chart, carrier: Carrier, t: Array, law: _Law) -> _Law:
    """How the frame and the vectors change."""
    dynamics, (x, slope) = equation.dynamics, _states(equation.region, chart, law, carrier.nodes)
    # Paths don't go beyond a face, but nodes do. The model's own formula is smoother there than any clamp would be.
    # Where it is undefined, its value at the centre stands in. If that matters, the checks disagree.
    defined = lambda values: jnp.where(jnp.isnan(values), values[..., carrier.central_node, None], values)
    drift, noise, discount = jax.tree.map(defined, jax.vmap(lambda x: dynamics.continuous.at(t, x), 1, -1)(x))

    # Itô's formula takes the coefficients to y.
    covariance = jax.vmap(covariance_of, -1, -1)(noise) / (slope[:, None] * slope[None])
    bend = (chart.curvature(equation.region) * chart.scale)[:, None]
    drift = drift / slope - bend * jnp.diagonal(covariance).T / 2

    rates, sizes = None, None
    if (jumps := dynamics.jumps) is not None:  # Their sizes are fixed, and y is linear in x.
        rates = defined(jax.vmap(lambda x: jumps.rates(t, x, dynamics.params), 1, -1)(x))
        sizes = _jump_sizes(equation, chart, t)
        drift, covariance = drift + sizes.T @ rates, covariance + jnp.einsum("ki,kj,kn->ijn", sizes, sizes, rates)

    inverse, least_rate = linalg.inv(law.root), 1 / jnp.where(equation.horizon > 0, equation.horizon, 1)
    least_widening = LEAST_WIDTH[x.dtype.name] ** 2 * least_rate * inverse @ inverse.T
    fields = Fields(discount, drift, covariance, inverse, least_widening, least_rate, rates, sizes)
    motion = carrier.motion(fields, law.vectors)
    return _Law(law.root @ motion.velocity, law.root @ motion.deformation, motion.change)
