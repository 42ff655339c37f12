"""The mean and covariance of a linear model, dX = (AX + b) dt + B dW, from matrices of its own size.

Its lattice of second moments has about dim²/2 states, but the mean is affine in the start and the covariance Q doesn't
depend on it. With Φ = exp(hA), one doubling of the time h gives Φ² and Q + ΦQΦᵀ.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .. import loops
from ..analysis.lattice import Lattice, Stencil
from ..analysis.reading import Terms, form_of, read
from ..arrays import AnyArray
from ..model.equation import BackwardEquation
from ..propagators.constant import halvings_for
from ..tracing import compiling
from ..tracing.polynomials import add_at, degree
from .basis import Expansions, Setup, check_size
from .generator import rescaled
from .monomial import Monomials
from .plan import Plan
from .series import Frame, Series

_SERIES_TERMS = (
    14  # With |hA| ≤ 1/4 the series for Q, whose operator is twice as large, reaches the rounding of float64.
)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class LinearPlan(Plan):
    """The plan for an equation whose observable is 1 and x − center. Its result holds the covariance as well."""


def is_linear(equation: BackwardEquation) -> bool:
    """Whether the drift is affine and the noise constant, on the whole space and for a finite time."""
    dynamics = equation.dynamics
    if equation.varies or equation.stationary or dynamics.has_domain or dynamics.jumps is not None:
        return False
    stencil, *met = form_of(dynamics.program, equation.dim, dynamics.params, None)
    has_plain_terms = stencil is not None and all(degree(x) + degree(by) <= 2 and degree(by) > 0 for x, by in stencil)
    return has_plain_terms and not any(met) and dynamics.boundary.only_reflects


def linear_plan(lattice: Lattice) -> LinearPlan:
    """On the lattice of 1 and the variables."""
    return LinearPlan(Monomials.name, lattice)


@dataclasses.dataclass(frozen=True)
class Linear(Monomials):
    """The outputs at each time are the mean less the centre, and then the upper triangle of the covariance."""

    has_rivals = False

    def expand(self, plan: Plan, setup: Setup[Frame]) -> Expansions:
        equation, frame = setup.equation, setup.placement
        check_size(equation, plan.lattice, equation.dim * (equation.dim + 3) // 2)
        terms = rescaled((setup.centred() if setup.centred else read(equation, frame.origin)).terms, frame.scale)
        return _propagate(plan.lattice, _matrices(terms, equation.dim), frame, equation.times - equation.t0)


def _matrices(terms: Terms, dim: int) -> Float[AnyArray, "2 dim+1 dim+1"]:
    """A and BBᵀ for the state (z, 1), whose last variable carries b."""
    places = _places(terms.stencil, dim)
    halves = add_at(2 * (dim + 1) ** 2, places, terms.values).reshape(2, dim + 1, dim + 1)
    return halves + np.array([0, 1], halves.dtype)[:, None, None] * halves.swapaxes(1, 2)


@functools.lru_cache(64)
def _places(stencil: Stencil, dim: int) -> np.ndarray:
    """Where each term's value goes: that of zⱼ∂ᵢ is Aᵢⱼ, and that of ∂ᵢ∂ⱼ is half of the two entries of BBᵀ."""
    places = []
    for powers, derivatives in stencil:
        axes = [axis for axis, count in (*derivatives, *powers) for _ in range(count)]
        places.append((degree(derivatives) - 1, axes[0], axes[1] if len(axes) > 1 else dim))
    return np.array(places, int).reshape(-1, 3) @ np.array([(dim + 1) ** 2, dim + 1, 1])


@functools.partial(compiling.jit, static_argnums=0)
@jax.default_matmul_precision("highest")
def _propagate(
    lattice: Lattice, matrices: Float[Array, "2 dim+1 dim+1"], frame: Frame, spans: Float[Array, " times"]
) -> Expansions:
    """The check takes one more halving of the time, so that it rounds differently."""
    dim, scale, (i, j) = lattice.dim, frame.scale, np.triu_indices(lattice.dim)
    columns = np.where(lattice.indices.any(1), lattice.indices.argmax(1), dim)  # of (z, 1), for each state
    is_constant = (columns == dim).astype(scale.dtype)[None]

    def coefficients(transition: Array, covariance: Array) -> Float[Array, "outputs states"]:
        mean = scale[:, None] * transition[:dim, columns]
        return jnp.concatenate([mean, (scale[i] * scale[j] * covariance[i, j])[:, None] * is_constant])

    def solved(extra: int) -> Float[Array, "outputs states"]:
        found = loops.map(lambda t: coefficients(*_law(matrices[0], matrices[1], t, extra)), spans)
        return found.reshape(-1, lattice.size)

    series = functools.partial(Series, basis=Monomials(), lattice=lattice)
    at_start = coefficients(jnp.eye(dim + 1, dtype=scale.dtype), 0 * matrices[1])
    one_frame = jax.tree.map(lambda field: field[None], frame)
    return Expansions(series(solved(0), frame), series(solved(1)[None], one_frame), series(at_start, frame))


def _law(slopes: Array, spreading: Array, t: Array, extra_halvings: int) -> tuple[Array, Array]:
    """Φ and Q at the time t. As in `squaring`, Φ − I is carried, so that slow rates are not rounded away."""
    norm = jnp.maximum(jnp.abs(slopes[:, :-1]).sum(0).max(), jnp.abs(slopes[:, :-1]).sum(1).max())
    halvings = halvings_for(norm * t) + extra_halvings
    h, eye = t * 2**-halvings, jnp.eye(len(slopes), dtype=slopes.dtype)

    def horner(k: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        (change, covariance), share = pair, h / jnp.asarray(_SERIES_TERMS - k, h.dtype)
        carried = slopes @ covariance
        return share * (slopes + slopes @ change), share * (spreading + carried + carried.T)

    def doubled(_: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        change, covariance = pair
        return 2 * change + change @ change, covariance + (eye + change) @ covariance @ (eye + change).T

    short = loops.fori_loop(0, _SERIES_TERMS, horner, (0 * slopes, 0 * slopes))
    change, covariance = loops.fori_loop(0, halvings.astype(int), doubled, short)
    return eye + change, covariance
