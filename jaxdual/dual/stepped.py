"""A small Hermite lattice for a short time: a dense generator, and a fixed number of implicit steps.

A polynomial model's generator is the exact one. A smooth one is projected by Gauss–Hermite quadrature, as in a box but
without walls.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial.legendre import legroots
from scipy.special import roots_hermitenorm

from ..arguments import real_dtype
from ..errors import nan_unless
from . import box, integrate, solve, tails
from .derivatives import without_derivatives
from .generator import Generator, rescale
from .lattice import Lattice, axis_operator
from .plan import SteppedPlan
from .problem import Problem
from .reading import read
from .series import Frame, Series, polynomials

_EXTRA_NODES = 8  # of the quadrature, beyond the order
# Five nodes of Radau's rule, which is L-stable, and of Lobatto's, which also reads the model where a step begins.
_RADAU, _LOBATTO = ((np.sort(legroots(series).real) + 1) / 2 for series in ([0, 0, 0, 0, -1, 1], [0, 0, 0, -1, 0, 1]))


def on_lattice(problem: Problem, plan: SteppedPlan, placement: Any, cuts: Array) -> solve.Expansions:
    """The checks have a lower order, fewer steps, other widths and, for the quadrature, other nodes."""
    (origin, scale), lattice = placement, plan.lattice
    reading, members = read(problem, origin), slice(3 if plan.checked else 1)
    each = lambda *values: np.array(values, real_dtype())[members]
    scales = each([1], [0.98], [1.03]) * scale
    if plan.projected:
        origins, kept = origin + each([0], [0.2], [-0.15]) * scale, lattice.indices.sum(1) <= 0.8 * lattice.order
    else:
        origins, kept = origin + 0 * scales, solve.coarser(reading, lattice, None)

    def system(own_origin: Array, scale: Array, t: Array) -> tuple[Array, Array]:
        if plan.projected:
            return _projected(problem, lattice, own_origin, scale, t)
        stencil, values = (read(problem, origin, t) if problem.varies else reading).generator  # type: ignore[misc]
        matrix = Generator(rescale(stencil, values, scale), stencil, lattice, True).dense()
        return matrix, solve.initial(reading.polynomials[1], lattice, True, scale)

    def member(inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        origin, scale, mask, steps, nodes = inputs
        matrix, v = system(origin, scale, problem.t0)
        if not problem.varies:
            return integrate.resolvent(mask[:, None] * matrix, mask[None] * v, problem.times - problem.t0, steps), v
        matrices = jax.vmap(lambda t: mask[:, None] * system(origin, scale, t)[0])
        return integrate.collocation(matrices, mask[None] * v, problem.t0, problem.times, cuts, steps, nodes), v

    masks, steps = each(np.ones_like(kept), kept, kept), plan.steps - each(0, 1, 1)
    with jax.default_matmul_precision("highest"):
        solved, v = jax.lax.map(member, (origins, scales, masks, steps, each(_RADAU, _RADAU, _LOBATTO)))
    if problem.varies and plan.checked:  # All the nodes could miss a pulse.
        solved = nan_unless(tails.pace(without_derivatives(problem.bare())) >= 1 / 8, solved)
    frames = Frame(origins, scales, 0 * scales, 0 * scales)
    return solve.gathered(solved.swapaxes(0, 1), v[0], frames, "hermite", lattice)


def misread(function: Callable[[Array], Array], plan: SteppedPlan, placement: Array, domain: Any, x: Array) -> Array:
    """How far a vector `function` lies, at points `(n, dim)`, from what its values at the quadrature nodes suggest."""
    dim, order = plan.lattice.dim, plan.order + _EXTRA_NODES - 1
    with jax.default_matmul_precision("highest"):
        coefficients = box.project(function, _axes(plan.order, order, placement[0], placement[1], domain))
    frame = Frame(placement[0], placement[1], 0 * placement[0], 0 * placement[0])
    seen = Series(coefficients.reshape(len(coefficients), -1), frame, "hermite", Lattice(dim, order, "axis"))
    return jnp.abs(seen(x) - jax.vmap(function)(x))


def _projected(problem: Problem, lattice: Lattice, origin: Array, scale: Array, t: Array) -> tuple[Array, Array]:
    """The generator and the observable."""
    axes = _axes(lattice.order, lattice.order, origin, scale, jnp.stack([problem.region.lower, problem.region.upper]))
    states = np.ravel_multi_index(tuple(lattice.indices.T), (lattice.order + 1,) * lattice.dim)
    matrix, v = box.dense(axes, box.fields(problem, t, lattice.order, axes)), box.project(problem.observable, axes)
    return matrix[states][:, states], v.reshape(len(v), -1)[:, states]


def _axes(order: int, degree: int, origin: Array, scale: Array, domain: Array) -> list[box.Axis]:
    """The rule for `order`, with polynomials up to `degree`. A node beyond the domain is read a hair inside it."""
    z, weights, tables = (part.astype(scale.dtype) for part in _rule(order + _EXTRA_NODES, degree))
    hair = 4 * np.finfo(z.dtype).eps * (jnp.abs(origin) + scale)
    x = jnp.clip(origin[:, None] + scale[:, None] * z[None], (domain[0] + hair)[:, None], (domain[1] - hair)[:, None])
    rest: Any = np.zeros_like(z), tables, tables[0], 0, np.zeros(2, bool), np.zeros(2, bool)
    return [box.Axis(x[i], weights, scale[i] + rest[0], *rest) for i in range(len(x))]  # type: ignore[arg-type]


@functools.cache
def _rule(nodes: int, degree: int) -> tuple[np.ndarray, ...]:
    """Nodes, weights, and the basis with two derivatives there. The first and last, a box's walls, hold zeros."""
    z, weights = roots_hermitenorm(nodes)
    tables = np.stack([axis_operator(0, k, degree, True).T @ polynomials("hermite", degree, z) for k in range(3)])
    return np.pad(z, 1), np.pad(weights / weights.sum(), 1), np.pad(tables, [(0, 0), (0, 0), (1, 1)])
