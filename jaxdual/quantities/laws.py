"""The law of the state, from the masses that the transposed chain carries forward: the task, and how it is judged."""

import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .. import linalg
from ..analysis.doubts import Doubt, Doubts
from ..analysis.particles import run_particles
from ..arrays import AnyArray, fetched, namespace, real_dtype
from ..bases.chain import Field
from ..bases.elements import rule_of
from ..bases.nodes import Nodes, product
from ..bases.piecewise import Mesh, Piecewise
from ..bases.series import Series
from ..bases.task import Motion, Task
from ..dual.expansion import ROUNDING, Expansion
from ..model.equation import pose
from ..model.region import Points, Vector
from ..model.sde import SDE
from ..tracing.tracers import known_values, without_derivatives

NO_STATIONARY_LAW = Doubt(
    "the model has no stationary law: its paths spread without end, drift away, or are all absorbed",
    "Ask for a finite time, or give the model a `domain`, periodic if the variable is an angle.",
)
MOST_LOST = 0.2  # of the mass. If more ends where only the walls stop it, the law has no limit.
TAIL_RTOL = 0.01  # A quantile is refused if the error of the distribution function is over this share of its tail.

# The outputs at one time. Those of each axis follow the first three.
DENSITY, ABSORBED, LOST = range(3)
MARGINAL, CDF, LOWER_ATOM, UPPER_ATOM = AXIS_OUTPUTS = range(4)

# By dimension, the points on an axis of the rule for a normal start, the standard deviations that they cover, and how
# much further apart a check's are.
_START_POINTS, _START_REACH, _CHECK_SPACING = {1: 2001, 2: 151, 3: 31}, 6.0, 1.23
_PROBES = {1: (-0.98, -0.7, -0.3, 0.1, 0.5, 0.85), 2: (-0.95, -0.4, 0.2, 0.75), 3: (-0.8, 0.35)}  # in each element


def column(axis: int, output: int) -> int:
    return LOST + 1 + len(AXIS_OUTPUTS) * axis + output


def typical_start(sde: SDE) -> Vector:
    """A state near the stationary law, if there is one: the median of some particles after a long time."""
    if sde.jumps is not None and sde.has_counts and np.linalg.matrix_rank(sde.jumps.table) < sde.dim:
        raise ValueError(
            "The jumps conserve a total, so the stationary law depends on the start: give `x0` or `center`."
        )
    lower, upper = np.array(sde.domain)
    with np.errstate(invalid="ignore"):
        middle = (lower + upper) / 2
    near_zero = np.zeros(sde.dim).clip(lower + 1, upper - 1)
    inside = np.where(np.isfinite(middle), middle, near_zero)
    equation = known_values(
        pose(sde, lambda x: 1.0, np.inf, center=inside.round() if sde.has_counts else inside, radius=0.0)[0]
    )
    quantiles = fetched(run_particles(equation.bare(), np.ones((), real_dtype()))).quantiles
    has_settled = (abs(quantiles) < np.finfo(quantiles.dtype).max ** 0.2).all()
    found = namespace(quantiles).where(has_settled, quantiles[1], equation.region.center)
    return found.round() if sde.has_counts else found


def edge_factor(mesh: Mesh, axis: int, x: Float[AnyArray, "*points"]) -> Float[Array, "*points"]:
    """A density times this is bounded, even beside a face at which it is infinite. Far from there it is near 1."""
    xp, factor = namespace(mesh, x), 1
    for side in (0, 1):
        distance = xp.maximum(abs(x - mesh.walls[side, axis]), np.finfo(x.dtype).tiny)
        power = xp.maximum(1 - mesh.exponents[side, axis], 0)
        factor = factor * (distance / (distance + mesh.scale[axis])) ** power
    return xp.asarray(factor)


class Carry(Task):
    """From a start that is a point, or is normal with the covariance `covariance`."""

    mean: Vector
    covariance: Float[AnyArray, "dim dim"] | None
    must_settle: bool = eqx.field(static=True)  # whether absorption in the end means that there is no answer

    is_about_laws = True

    def solved(self, motion: Motion) -> Float[Array, " outputs *values"]:
        nodes, dim = motion.nodes, len(self.mean)
        masses = motion.laws(self._first_masses(motion)[None])[:, 0]
        total_on = lambda places: jnp.where(places[None], masses, 0).sum(range(1, 1 + dim))
        absorbed = total_on(nodes.on_any(nodes.roles.is_exit))
        lost = jnp.where(
            np.array(motion.equation.finite),
            0,
            jax.vmap(lambda masses: motion.lost(masses))(masses) + float(self.must_settle) * absorbed,
        )
        outputs = functools.partial(_outputs, motion.mesh, nodes.lines[0].size)
        return jax.lax.collapse(jax.vmap(outputs)(nodes.stored_masses(masses), absorbed, lost), 0, 2)

    def _first_masses(self, motion: Motion) -> Field:
        """A normal law is read at the nodes if they resolve it, and otherwise is spread from points of its own."""
        nodes, dim, dtype = motion.nodes, len(self.mean), motion.rate.dtype
        wrapped = motion.equation.dynamics.boundary.wrapped
        if self.covariance is None:
            return nodes.masses_at(wrapped(self.mean[None]), np.ones(1, dtype))
        normals = product([np.linspace(-_START_REACH, _START_REACH, _START_POINTS[dim], dtype=dtype)] * dim)
        normals = jnp.where(motion.is_check, _CHECK_SPACING * normals, normals)
        # A variable that is known exactly gets a spread that is lost in rounding.
        least = (float(np.finfo(dtype).eps) * motion.mesh.scale) ** 2 + np.finfo(dtype).eps * jnp.diag(self.covariance)
        factor = linalg.cholesky(self.covariance + jnp.diag(4 * jax.lax.stop_gradient(least)))
        spread = nodes.masses_at(
            wrapped(self.mean[None] + normals @ factor.T), jax.nn.softmax(-(normals**2).sum(1) / 2)
        )
        at_nodes = _normal_masses(nodes, self.mean, factor)
        return jnp.where(abs(at_nodes.sum() - 1) < 10 * np.finfo(dtype).eps ** 0.5, at_nodes, spread)


def _normal_masses(nodes: Nodes, mean: Vector, factor: Float[Array, "dim dim"]) -> Field:
    whitened = linalg.solve_triangular(factor, (nodes.points() - mean[None]).T, lower=True)
    logs = -(whitened**2).sum(0) / 2 - jnp.log(np.sqrt(2 * np.pi).item() * jnp.diag(factor)).sum()
    return nodes.volumes * jnp.exp(logs).reshape(nodes.shape)


def _outputs(mesh: Mesh, size: int, masses: Field, absorbed: Array, lost: Array) -> Float[Array, " outputs *values"]:
    """Those at one time, as functions on the mesh. Densities are multiplied by their `edge_factor`."""
    rule, dim = rule_of(size, masses.dtype), masses.ndim
    spread = lambda axis, values: jnp.broadcast_to(
        values.reshape([-1 if i == axis else 1 for i in range(dim)]), masses.shape
    )
    inside = jnp.pad(masses[(slice(1, -1),) * dim], 1)
    density, by_axis = inside, []
    for axis, elements in enumerate(mesh.axes):
        others = [i for i in range(dim) if i != axis]
        per_mass = edge_factor(mesh, axis, elements.position(rule.nodes)) / (
            elements.stretch(rule.nodes) * rule.weights[None]
        )
        per_mass, own = jnp.pad(per_mass.ravel(), 1), masses.sum(others)
        density *= spread(axis, per_mass)
        by_element = own[1:-1].reshape(-1, size)
        before = own[0] + jnp.cumsum(by_element.sum(1)) - by_element.sum(1)
        cdf = jnp.pad((before[:, None] + (by_element / rule.weights[None]) @ rule.integral.T).ravel(), 1)
        by_axis += [spread(axis, part) for part in (inside.sum(others) * per_mass, cdf, own[:1], own[-1:])]
    return jnp.stack([density, jnp.full_like(density, absorbed), jnp.full_like(density, lost), *by_axis])


class Law(Expansion):
    """The outputs of `Carry`, as functions of the state at the end. They are judged wherever the mesh reaches."""

    series: Piecewise
    checks: Piecewise

    def probes(self, widened: bool = True) -> Points:
        mesh = without_derivatives(self.series.frame)
        xp, places = namespace(mesh), np.array(_PROBES[self.dim], mesh.scale.dtype)
        along_each = [xp.clip(axis.position(places).ravel(), *mesh.inner[:, i]) for i, axis in enumerate(mesh.axes)]
        return product(along_each)

    def compared(self, x: Points) -> tuple[Float[Array, "points outputs"], Float[Array, "checks points outputs"]]:
        """From an inner bound to its face the density is taken for a pure power. Twice as far out shows if it is."""
        mesh, (values, differences) = without_derivatives(self.series.frame), super().compared(x)
        xp, is_bound = namespace(self, x), (x[:, None] == mesh.inner[None]) & (mesh.inner != mesh.walls)[None]
        further = x + xp.where(is_bound, (mesh.inner - mesh.walls)[None], 0).sum(1)
        growth = xp.where(is_bound, 2 ** xp.maximum(mesh.exponents - 1, 0)[None], 1).prod((1, 2))
        densities = dataclasses.replace(self.series, coefficients=self.series.coefficients[DENSITY :: self.shape[-1]])
        excess = densities(further) / growth[:, None] - values[:, DENSITY :: self.shape[-1]]
        excess = xp.pad(excess[..., None], ((0, 0), (0, 0), (0, self.shape[-1] - 1))).reshape(values.shape)
        return values, xp.where(abs(excess)[None] > abs(differences), excess[None], differences)

    def rounding_floor(self, initial: Series) -> Float[Array, " outputs"]:
        """Chances are held to `rtol` as they stand, but the absorbed mass relative to itself unless it is slight."""
        xp, scale = namespace(self, initial), self.series.frame.scale
        rounding, of_chances = ROUNDING[scale.dtype.name], self.slight_share / self.SLIGHT
        of_axes = [[rounding / length, of_chances, of_chances, of_chances] for length in scale]
        floor = xp.asarray(
            [rounding / scale.prod(), self.slight_share + rounding, np.inf, *sum(of_axes, [])], scale.dtype
        )
        return xp.tile(floor, self.series.coefficients.shape[0] // len(floor))

    def alarms(self) -> Doubts:
        lost = self.series.coefficients[LOST :: self.shape[-1], 0]
        return {NO_STATIONARY_LAW: (abs(lost - 1) < 1 - MOST_LOST).any()}
