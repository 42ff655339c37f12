"""The Fourier coefficients of `f` along the periodic axis of a strip, where the coordinate ξ runs from −1 to 1."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Complex, Float, Int

from .. import loops
from ..arrays import Scalar
from .series import gauss_legendre

BLOCK = 32  # The number of frequencies is a multiple of this.
_WAVES_PER_PANEL, _PANEL_NODES = 4, 20  # of the Gauss rule, at the highest frequency
_NODES_AT_ONCE = 512

Values = Float[Array, "nodes outputs states"]


class Payoff(NamedTuple):
    """`f` over exp(growth · (ξ − center)), as the real part of a series in the waves exp(iπkξ) with k ≥ 0."""

    coefficients: Complex[Array, "frequencies outputs states"]
    growth: Float[Array, ""]
    center: Float[Array, ""]

    def rise(self, xi: Float[Array, " nodes"]) -> Float[Array, " nodes"]:
        """The factor that has been taken out of `f`."""
        return jnp.exp(self.growth * (xi - self.center))


def transformed(
    f: Callable[[Float[Array, ""]], Float[Array, "outputs states"]],
    kinks: Float[Array, " kinks"],
    center: Float[Array, ""],
    frequencies: int,
) -> Payoff:
    """Gauss rules on equal panels are summed by a fast transform. A panel with a kink is cut, and summed directly."""
    dtype, panels = center.dtype, frequencies // _WAVES_PER_PANEL
    edges = np.linspace(-1, 1, panels + 1, dtype=dtype)
    cut, starts, ends = _pieces(jnp.sort(jnp.clip(kinks, -1, 1)), panels)
    points, shares = (part.astype(dtype)[None] for part in gauss_legendre(_PANEL_NODES))
    starts, ends = jnp.append(edges[:-1], starts)[:, None], jnp.append(edges[1:], ends)[:, None]
    is_counted = (np.arange(len(starts))[:, None] != cut[None]).all(1, keepdims=True)
    xi = (starts + (ends - starts) * (points + 1) / 2).ravel()
    weights = jnp.where(is_counted, (ends - starts) * shares / 4, 0).ravel()

    values, even = loops.map(f, xi, batch_size=_NODES_AT_ONCE), panels * _PANEL_NODES
    growth = jax.lax.stop_gradient(_growth(xi[:even], jnp.abs(values[:even]).max((1, 2))))
    # No check could differ on an output that is constant here, whatever lies beyond the walls.
    is_flat = jnp.ptp(values, 0).max(-1) <= np.finfo(dtype).eps ** 0.5 * jnp.abs(values).max((0, 2))
    weighted = values * jnp.where(is_flat.any(), jnp.nan, weights * jnp.exp(-growth * (xi - center)))[:, None, None]

    in_pieces = jnp.tensordot(waves_at(-xi[even:], frequencies), weighted[even:], 1)
    sides = np.where(np.arange(frequencies) == 0, 1, 2).astype(dtype)  # Each k > 0 also stands for −k.
    return Payoff((_over_panels(weighted[:even], panels) + in_pieces) * sides[:, None, None], growth, center)


def waves_at(xi: Float[Array, " nodes"], frequencies: int) -> Complex[Array, "frequencies nodes"]:
    """exp(iπkξ). The waves of a block are those of the first block, turned, which spares most of the sines."""
    k = np.append(np.arange(BLOCK), np.arange(0, frequencies, BLOCK)).astype(xi.dtype)
    angles = np.pi * k[:, None] * xi[None]
    # Without the barrier, XLA would compute each sine anew for every number that it goes into.
    waves = jax.lax.optimization_barrier(jax.lax.complex(jnp.cos(angles), jnp.sin(angles)))
    return (waves[BLOCK:, None] * waves[None, :BLOCK]).reshape(frequencies, len(xi))


def rest_after(before: Float[Array, "*shape"], last: Float[Array, "*shape"], blocks: Scalar) -> Float[Array, "*shape"]:
    """The size of the terms that follow so many equal `blocks` of a series, from the sizes of the last two.

    They are taken to fall geometrically, but no more slowly than 1/k², and are doubled in case they slow down.
    """
    return jnp.where(last > 0, last * jnp.minimum(2 * last / jnp.maximum(before - last, 0), blocks), 0)


def _pieces(kinks: Float[Array, " kinks"], panels: int) -> tuple[Int[Array, " kinks"], Array, Array]:
    """The panel of each of these rising kinks; and the starts and the ends of the pieces that they cut those into.

    Each kink has a piece before it. The piece after it is empty, unless it is the last kink of its panel.
    """
    cut = jnp.minimum(jnp.floor((jax.lax.stop_gradient(kinks) + 1) * panels / 2), panels - 1)
    low, high, is_shared = 2 * cut / panels - 1, 2 * (cut + 1) / panels - 1, cut[1:] == cut[:-1]
    before = low.at[1:].set(jnp.where(is_shared, kinks[:-1], low[1:]))
    after = high.at[:-1].set(jnp.where(is_shared, kinks[:-1], high[:-1]))
    return cut.astype(int), jnp.append(before, kinks), jnp.append(kinks, after)


def _over_panels(weighted: Values, panels: int) -> Complex[Array, "frequencies outputs states"]:
    """Σ exp(−iπkξ) · weighted. A wave is its value in the first panel, times a root of unity for each further one."""
    by_root = jnp.fft.fft(weighted.reshape(panels, _PANEL_NODES, *weighted.shape[1:]), axis=0)
    k, points = np.arange(_WAVES_PER_PANEL * panels).reshape(-1, panels, 1), gauss_legendre(_PANEL_NODES)[0]
    in_first = np.exp(-1j * np.pi * k * ((points + 1) / panels - 1)).astype(by_root.dtype)
    return jnp.einsum("mpq,pqos->mpos", in_first, by_root).reshape(-1, *weighted.shape[1:])


def _growth(xi: Float[Array, " nodes"], sizes: Float[Array, " nodes"]) -> Float[Array, ""]:
    """The rate at which `f` grows at the upper end, or less if dividing by that would make the lower end the larger."""
    slope_from = lambda i: jnp.log(sizes[-1] / sizes[i]) / (xi[-1] - xi[i])
    rate = jnp.minimum(slope_from(len(xi) * 39 // 40), slope_from(0))
    return jnp.where(jnp.isfinite(rate) & (rate > 0), rate, 0)
