"""The solve of the moving lattice: the law of the paths is carried forward in a frame that follows it.

The frame is z = L(t)⁻¹(y − μ(t)), where y is the state or its logarithm, and μ and L Lᵀ follow the mean and covariance
of y. The unknowns are cₙ = E[Hₙ(Z)], which Itô's formula moves by the generator. Up to degree 2 that is Gaussian
closure. A start at z₀ is cₙ = Hₙ(z₀), and the equation is linear in c once the frame is known. So a few such vectors in
one frame give the expectation as a polynomial in the start.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import Float

from .. import linalg
from ..analysis.lattice import Lattice, count
from ..arrays import AnyArray, Scalar, beside, namespace, real_dtype
from ..model.dynamics import covariance_of
from ..model.equation import BackwardEquation
from ..model.region import Region, Vector, unit_ball
from ..propagators.stepping import STEP_WORK, step_tolerance
from ..propagators.varying import Clock, Stepping, forward
from .basis import Basis, Expansions, Setup
from .plan import Plan
from .products import Products, Rules, as_terms, graded, hermite_table, products, rules
from .series import Frame, Series

_MOST_TERMS = 500  # of the series of one coefficient. Fitting them is most of the work in many dimensions.
_ORDER_SHORTFALLS = np.array([0, 1, 2])  # of the solution and its checks
# The frame begins this narrow, as a share of `Chart.scale`, and is kept from getting much narrower. A wider one would
# resolve less of a variable that has little noise, and a narrower one would round more.
_FIRST_WIDTH = {"float64": 1e-2, "float32": 2e-1}
_FEWEST_ALLOWED = 300  # steps
_RIM = 2.0  # widths of the first frame from the centre of a region to its rim
_STEP_SHARE, _STEP_TOLERANCES, _CHECK_LOOSENESS = 1e-3, (1e-12, 1e-6), (1, 3, 8)  # a step's tolerance, from `rtol`
# Measured work of a step (see `jaxdual.budget`): for an entry of the tables, a multiplication, and a node.
_WORK_PER_ENTRY, _WORK_PER_PRODUCT, _WORK_PER_NODE = 4e-8, 2e-9, 2e-7


class Chart(NamedTuple):
    """The placement of the moving lattice: which variables it takes the logarithm of."""

    scale: Vector  # a distance over which the solution changes little, or the region's radius
    logged: Vector  # 1 or 0. The logarithm is that of the distance above the lower face, or else above 0.

    def curvature(self, region: Region) -> Vector:
        """b in x = center + (exp(b y) − 1) / b, where y is the lattice's variable."""
        xp = namespace(self, region)
        return self.logged / xp.where(self.logged > 0, region.center - floor_of(region), 1)


def floor_of(region: Region) -> Vector:
    """The value that a variable's logarithm is measured from."""
    xp = namespace(region)
    return xp.where(xp.isfinite(region.lower), region.lower, 0)


def to_chart(offset: Float[AnyArray, "... dim"], curvature: Vector) -> Float[AnyArray, "... dim"]:
    """y at x − center."""
    xp, b = namespace(offset, curvature), beside(offset, curvature)
    return xp.where(b > 0, xp.log1p(b * offset) / xp.where(b > 0, b, 1), offset)


class _Shape(NamedTuple):
    """What a solve is compiled for, besides the model."""

    basis: Basis
    order: int
    degree: int  # of the coefficients' series
    depth: int  # the degree of the result in the start
    checked: bool


class _Law(NamedTuple):
    """The unknowns. The frame is in units of `Chart.scale`."""

    mean: Float[Array, " dim"]
    root: Float[Array, "dim dim"]
    vectors: Float[Array, "vectors states"]  # The first is that of the region's centre.


class _Solve(NamedTuple):
    """The inputs of the solution or of one check."""

    nodes: Float[AnyArray, "dim nodes"]
    fit: Float[AnyArray, "nodes terms"]
    mask: Float[AnyArray, " states"]
    vectors: Float[Array, "vectors states"]
    tolerance: Scalar


def field_degree(dim: int, order: int) -> int:
    """That of the series of the drift, the covariance and `f`. Their higher terms matter less than the lattice's."""
    return max(degree for degree in range(min(order, order // 2 + 2) + 1) if count(dim, degree, "total") <= _MOST_TERMS)


def expand_in_frame(basis: Basis, plan: Plan, setup: Setup[Chart]) -> Expansions:
    """`Basis.expand`. The checks have lower orders, other nodes and longer steps."""
    dim, degree = plan.lattice.dim, field_degree(plan.lattice.dim, plan.order)
    # Dropping one degree may drop nothing, by symmetry. But a series below degree 4 misses too much to be a check.
    degrees = degree, min(degree, max(plan.order - 1, 0)), max(degree - 2, min(degree - 1, 4), 0)
    tables = products(dim, plan.order, degree, real_dtype()), rules(dim, degrees, real_dtype())
    shape = _Shape(basis, plan.order, degree, plan.depth or 0, plan.checked)
    return _propagate(shape, setup.equation, setup.placement, *tables, setup.clock, setup.rtol, setup.allowance)


@functools.partial(jax.jit, static_argnums=0)
@jax.default_matmul_precision("highest")
def _propagate(
    shape: _Shape,
    equation: BackwardEquation,
    chart: Chart,
    tables: Products,
    rules: Rules,
    clock: Clock,
    rtol: Scalar,
    allowance: Scalar,
) -> Expansions:
    dim, dtype, indices = equation.dim, chart.scale.dtype, graded(equation.dim, shape.order)
    width = jnp.where(equation.starts.radius > 0, 1 / _RIM, _FIRST_WIDTH[dtype.name]).astype(dtype)
    vectors = _first_vectors(shape, equation, chart, width)
    nodes, terms = rules.fits.shape[1:]
    products_per_step = len(indices) ** 2 * vectors.shape[1] + nodes * terms * dim * (dim + 3) / 2
    work_per_step = 3 * STEP_WORK + len(tables.to_matrix.weights) * _WORK_PER_ENTRY + nodes * dim * _WORK_PER_NODE
    work_per_step += products_per_step * _WORK_PER_PRODUCT
    # A series that has begun to diverge takes ever shorter steps. The fixed bases should have most of the work then.
    most_steps = jnp.maximum(allowance / work_per_step / (4 if dim <= 2 else 1), _FEWEST_ALLOWED)

    def solve(own: _Solve) -> tuple[Float[Array, "times outputs vectors"], Float[Array, " outputs"], Array]:
        first, unravel = ravel_pytree(_Law(jnp.zeros(dim, dtype), jnp.diag(width), own.vectors * own.mask[None]))
        rate_at = lambda t: lambda y: ravel_pytree(_rate(equation, chart, tables, own, t, unravel(y)))[0]
        found = forward(
            rate_at, first, clock, Stepping(own.tolerance, jnp.minimum(allowance / work_per_step, most_steps))
        )

        def read(law: _Law) -> tuple[Array, Array]:
            values = jax.vmap(equation.observable, 1, 1)(_states(equation.region, chart, law, own.nodes)[0])
            series = as_terms(values, own.fit)
            return series @ law.vectors[:, :terms].T, jnp.linalg.norm(series, axis=1)

        values, sizes = jax.lax.map(lambda y: read(unravel(y)), found.values)
        return values, jax.lax.stop_gradient(sizes.min(0)), found.steps

    masks = (indices.sum(1)[None] <= shape.order - _ORDER_SHORTFALLS[:, None]).astype(dtype)
    tolerance = jnp.clip(_STEP_SHARE * rtol, step_tolerance(_STEP_TOLERANCES[0]), _STEP_TOLERANCES[1])
    solves = _Solve(rules.nodes, rules.fits, masks, vectors, tolerance * np.array(_CHECK_LOOSENESS, dtype))
    values, sizes, steps = jax.lax.map(solve, jax.tree.map(lambda part: part[: 3 if shape.checked else 1], solves))
    values = values.reshape(len(values), -1, values.shape[-1])
    checks = values[1:] if shape.checked else jnp.full_like(values, jnp.nan)

    frame, lattice = Frame(equation.region.center, chart.scale), Lattice(dim, shape.depth, "total")
    series = functools.partial(Series, frame=frame, basis=shape.basis, lattice=lattice)
    # Only the scale of `f` is read from the last of these, and that is its size where the paths end.
    size_of_f = jnp.zeros((sizes.shape[1], lattice.size), dtype).at[:, 0].set(sizes[0])
    return Expansions(series(values[0]), series(checks), series(size_of_f), steps.max() * work_per_step)


def _first_vectors(
    shape: _Shape, equation: BackwardEquation, chart: Chart, width: Array
) -> Float[Array, "3 vectors states"]:
    """The vectors whose expectations are the coefficients of the powers of (x − center) / scale.

    They are the least-squares fit of such powers to starts spread over the region. On a region, each check also fits a
    lower degree. Along an axis where the region has no width, the starts lie within the first frame.
    """
    dim, dtype = equation.dim, width.dtype
    powers = Lattice(dim, shape.depth, "total").indices.astype(int)
    points = unit_ball(dim, max(8 * len(powers), 64)) if shape.depth else np.zeros((1, dim))
    points = np.concatenate([points, -points])
    fits = np.zeros((3, len(powers), len(points)), dtype)
    for fit, shortfall in zip(fits, _ORDER_SHORTFALLS * (not equation.is_point), strict=True):
        kept = powers.sum(1) <= max(shape.depth - shortfall, 0)
        fit[kept] = np.linalg.pinv((points[:, None] ** powers[kept]).prod(-1))
    reach = jnp.where(equation.starts.radius > 0, 1, width)
    y = to_chart(points.astype(dtype) * (reach * chart.scale)[None], chart.curvature(equation.region))
    table = hermite_table(graded(dim, shape.order), (y / (width * chart.scale)[None]).T)
    return (fits @ table.T[None]) / jnp.prod(reach[None] ** powers.astype(dtype), 1)[None, :, None]


def _states(region: Region, chart: Chart, law: _Law, z: Float[AnyArray, "dim nodes"]) -> tuple[Array, AnyArray]:
    """The states at these nodes, and there dx/dy for y in units of the scale."""
    b, y = chart.curvature(region)[:, None], chart.scale[:, None] * (law.mean[:, None] + law.root @ z)
    slope, floor, center = jnp.exp(b * y), floor_of(region)[:, None], region.center[:, None]
    return jnp.where(b > 0, floor + (center - floor) * slope, center + y), chart.scale[:, None] * slope


def _defined(values: Float[Array, "... nodes"]) -> Float[Array, "... nodes"]:
    """Where a function is undefined, its value at the first node stands in. If that matters, the checks disagree."""
    return jnp.where(jnp.isnan(values), values[..., :1], values)


def _rate(equation: BackwardEquation, chart: Chart, tables: Products, own: _Solve, t: Array, law: _Law) -> _Law:
    """How the frame and the vectors change."""
    dim, terms, (i, j) = equation.dim, own.fit.shape[1], np.triu_indices(equation.dim)
    x, slope = _states(equation.region, chart, law, own.nodes)
    # Paths don't go beyond a face, but nodes do. The model's own formula is smoother there than any clamp would be.
    drift, noise, discount = jax.tree.map(_defined, jax.vmap(lambda x: equation.dynamics.at(t, x), 1, -1)(x))
    # Itô's formula takes the coefficients to y, and the frame takes their series on to z.
    covariance = jax.vmap(covariance_of, -1, -1)(noise) / (slope[:, None] * slope[None])
    bend = (chart.curvature(equation.region) * chart.scale)[:, None]
    drift = drift / slope - bend * jnp.diagonal(covariance).T / 2
    series = as_terms(jnp.concatenate([discount[None], drift, covariance[i, j]]), own.fit)
    places = np.zeros((dim, dim), np.int32)
    places[i, j] = places[j, i] = 1 + dim + np.arange(len(i))
    inverse = linalg.inv(law.root)
    drift, covariance = inverse @ series[1 : 1 + dim], jnp.einsum("ai,ijk,bj->abk", inverse, series[places], inverse)

    # The frame moves with the mean drift, turns with the drift's linear part, and widens by what the rest adds.
    c = law.vectors[0] / law.vectors[0, 0]
    velocity, linear = drift @ c[:terms], drift[:, 1 : 1 + dim]
    drift = drift.at[:, 0].add(-velocity).at[:, 1 : 1 + dim].set(0)
    spreading = drift @ tables.times_z(c).T
    floor = _FIRST_WIDTH[c.dtype.name] ** 2 / jnp.where(equation.horizon > 0, equation.horizon, 1) * inverse @ inverse.T
    widening = (spreading + spreading.T + covariance @ c[:terms] + floor) / 2
    fields = jnp.concatenate([-series[:1], drift.at[:, 1 : 1 + dim].set(-widening), covariance[i, j]])
    change = law.vectors @ tables.matrix(fields, len(own.mask))
    return _Law(law.root @ velocity, law.root @ (linear + widening), change * own.mask[None])
