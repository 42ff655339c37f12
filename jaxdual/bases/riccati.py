"""The sum over the frequencies for an affine model, whose coefficients are linear in the variable v across the strip.

The wave exp(λξ) then becomes exp(λξ + A + Bv), as in Duffie, Pan and Singleton, *Transform analysis and asset pricing
for affine jump-diffusions*. B solves a Riccati equation with constant coefficients, and has a closed form. A is an
integral of B, and is taken by quadrature, which spares its logarithm a choice of branch.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Complex, Float

from .. import loops
from ..arrays import take
from .in_box import as_grid, orders_of
from .in_strip import SAME, Strip
from .payoff import BLOCK, rest_after, waves_at
from .series import gauss_legendre

# A higher order has more frequencies in proportion to its square, since short times beside long ones need very many.
_FEWEST_BLOCKS, _BLOCKS_PER_SQUARE = 8, 1 / 12
_PARTS = 4  # The last two of so many parts of the frequencies show how large the rest are.
# A root has no derivative at 0, so this power of eps is added under it. That balances its own error against rounding.
_UNDER_ROOT = 2 / 3

Quadratic = Complex[Array, "3 frequencies"]  # the coefficients of 1, B and B²


def in_closed_form(strip: Strip) -> tuple[Float[Array, "times outputs along across"], Float[Array, ""]]:
    """The `Summation` for an affine model and an `f` that doesn't depend on v. It is NaN for any other."""
    own, (xi, _), v = strip.own, strip.xi, strip.starts[1 - strip.along]
    count = BLOCK * max(round(_BLOCKS_PER_SQUARE * strip.plan.order**2), _FEWEST_BLOCKS)
    # As along the strip, each solve has weights of its own across it. So a derivative that needs more than a line
    # for the model, or a constant for `f`, differs between them.
    across = strip.across
    shares = across.weights * jnp.exp(-own.fall * take(own.box, 1 - strip.along).coordinate(across.x) ** 2)
    shares /= shares.sum()
    payoff = strip.payoff((shares @ across.x)[None], jnp.ones((1, 1), v.dtype), count)
    omegas = np.pi * np.arange(count, dtype=v.dtype)
    lambdas = jax.lax.complex(jnp.full_like(omegas, payoff.growth), omegas)
    lines, is_affine = _lines(strip, shares, v.mean())
    constant, linear = jnp.einsum("lmn,mk->lnk", lines, jnp.stack([lambdas**power for power in range(3)]))
    # A check leaves out the last part of the frequencies. It also adds what the rest beyond them might come to.
    is_check = own.order < strip.plan.order
    is_left_out = is_check & (np.arange(count) >= count - count // _PARTS)
    rise, waves = payoff.rise(xi), jnp.where(is_left_out[:, None], 0, waves_at(xi, count))

    def at(t: Float[Array, ""]) -> Float[Array, "outputs along across"]:
        a, b = _exponents(t * constant, t * linear, _time_rule(strip))
        moved = jax.lax.optimization_barrier(jnp.exp(a[:, None] + b[:, None] * (v - v.mean())[None]))
        terms = payoff.coefficients * moved[:, None]
        parts = jnp.concatenate([terms.real, terms.imag]), jnp.concatenate([waves.real, -waves.imag]) * rise[None]
        values = jnp.einsum("koj,ki->oij", *parts)

        largest = jnp.exp(a.real + jnp.abs(b.real) * jnp.ptp(v) / 2) * rise.max()
        sizes = jnp.abs(payoff.coefficients[..., 0]) * largest[:, None]
        sizes = jax.lax.stop_gradient(sizes.reshape(_PARTS, count // _PARTS, -1).sum(1))
        return values + jnp.where(is_check, rest_after(sizes[-2], sizes[-1], _PARTS), 0)[:, None, None]

    is_suited = is_affine & _stays_inside(strip, lines, v.mean()) & _is_flat_across(strip)
    return jnp.where(is_suited, loops.map(at, strip.spans), jnp.nan), jnp.zeros((), v.dtype)


def _exponents(constant: Quadratic, linear: Quadratic, rule: Float[Array, "2 nodes"]) -> tuple[Array, Array]:
    """A and B at time 1, where A′ = `constant` and B′ = `linear`, from 0. They are NaN if B passes through a pole."""
    (gamma, beta, alpha), (points, weights) = linear, rule
    rate = jnp.sqrt(beta**2 - 4 * alpha * gamma + np.finfo(points.dtype).eps ** _UNDER_ROOT)

    # B settles at this rate, so the nodes are even in the logarithm of 1 + rate · time. The last is time 1.
    pace = 1 + jax.lax.stop_gradient(jnp.abs(rate))[:, None]
    times = jnp.expm1(jnp.log1p(pace) * jnp.append(points, 1)[None]) / pace
    weights = jnp.append(weights, 0)[None] * jnp.log1p(pace) * (times + 1 / pace)
    settled = jax.lax.optimization_barrier(-jnp.expm1(-rate[:, None] * times) / rate[:, None])
    b = gamma[:, None] * settled / (1 - (beta + rate)[:, None] / 2 * settled)
    a = constant[0] + (weights * b * (constant[1][:, None] + constant[2][:, None] * b)).sum(1)
    # The first wave is real. Its B keeps the sign of γ, unless the moment of the order of its growth is infinite.
    return jnp.where((b[0].real * gamma[0].real >= 0).all(), a, jnp.nan), b[:, -1]


def _time_rule(strip: Strip) -> Float[Array, "2 nodes"]:
    """Gauss's nodes and weights between 0 and 1. A check has fewer, so that it shows the error of the quadrature."""
    order, check_order, _ = orders_of(strip.plan)
    rules = (
        np.stack([points + 1, weights]) / 2 for points, weights in map(gauss_legendre, (order + 2, check_order + 1))
    )
    own, check = (np.pad(rule, ((0, 0), (0, order + 2 - rule.shape[1]))).astype(strip.starts.dtype) for rule in rules)
    return jnp.where(strip.own.order == order, own, check)


def _lines(
    strip: Strip, shares: Float[Array, " nodes"], origin: Float[Array, ""]
) -> tuple[Float[Array, "2 3 3"], Bool[Array, ""]]:
    """The coefficients of the derivatives in ξ and v, as values at v = `origin` and slopes; and whether those fit."""
    across = strip.across
    is_inside = across.weights > 0
    terms = jnp.where(is_inside[None, None], strip.terms / jnp.where(is_inside, across.weights, 1)[None, None], 0)
    units = jnp.stack([across.slope**power for power in range(3)])[None]
    in_v = terms.at[:, 1].add(terms[:, 2] * across.bend[None]) * units  # This undoes Itô's formula for the map.

    middle, mean = shares @ across.x, in_v @ shares
    offsets = across.x - middle
    slope = in_v @ (shares * offsets) / (shares @ offsets**2)
    misfit = (in_v - mean[..., None] - slope[..., None] * offsets[None, None]) / units
    fits = jnp.abs(misfit) <= np.finfo(terms.dtype).eps ** SAME * jnp.abs(terms).max()
    return jnp.stack([mean + slope * (origin - middle), slope]), (fits | ~is_inside[None, None]).all()


def _stays_inside(strip: Strip, lines: Float[Array, "2 3 3"], origin: Float[Array, ""]) -> Bool[Array, ""]:
    """Whether no face acts on the paths: at each wall that is a face, v has no noise and no drift that leads out."""
    across, (drift, slope) = strip.across, lines[:, 0, 1]
    outward = np.array([-1, 1], origin.dtype) * (drift + slope * (across.x[np.array([0, -1])] - origin))
    size = jnp.abs(outward).max() + jnp.abs(lines[1, 0, 2])  # The slope of the diffusivity is a speed too.
    is_harmless = across.silent & (outward <= np.finfo(origin.dtype).eps ** SAME * size)
    return (is_harmless | ~across.faces).all()


def _is_flat_across(strip: Strip) -> Bool[Array, ""]:
    """Whether `f` is the same at all the nodes across the strip."""
    grid = as_grid(strip.own.f_rules)
    values = jax.lax.stop_gradient(jax.vmap(strip.equation.observable)(grid.points())).reshape(*grid.shape, -1)
    is_flat = lambda axis: (jnp.ptp(values, axis) <= np.finfo(values.dtype).eps ** SAME * abs(values).max(axis)).all()
    return jnp.where(strip.along == 0, is_flat(1), is_flat(0))
