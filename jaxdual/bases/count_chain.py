"""The generator on a box of counts, which is the matrix of the master equation."""

import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from .. import loops
from ..arrays import AnyArray, Flag, Scalar
from ..errors import nan_unless
from ..propagators.banded import Banded
from .chain import Resolvent
from .states import Cells, Layout, Steps, shifted

Rows = Float[Array, "rows states"]

_FEW_JUMPS = 16  # Each of these has code of its own, which runs faster than a gather but is slow to compile.
_LEFT_OVER = 100  # roundings: the chance of further jumps at which an iteration ends


class CountChain(eqx.Module):
    """Each jump adds one of the `offsets` to the number of the state."""

    rates: Float[Array, "jumps states"]
    discount: Float[Array, " states"]
    offsets: tuple[int, ...] = eqx.field(static=True)
    most_products: Scalar | None = None  # for a resolvent that is iterated. Without it, one is factorised.

    @staticmethod
    def between(
        walls: Float[AnyArray, "2 dim"],
        layout: Layout,
        cells: Cells,
        steps: Steps,
        rates: Float[Array, "jumps states"],
        leaks: Flag | bool,
    ) -> CountChain:
        """Only the states between the `walls` move. A jump beyond those happens if the chain `leaks`.

        It is NaN if such a jump would leave the box, which was then made for another model.
        """
        y, moves = cells.coordinates(layout.size), layout.moves(steps).astype(rates.dtype)
        is_within = lambda y, low, high: ((y >= low[None]) & (y <= high[None])).all(1)
        ends_within = lambda low, high: jax.vmap(lambda move: is_within(y + move[None], low, high))(moves)
        stays, fits = ends_within(*walls), ends_within(cells.origin, cells.origin + cells.scale - 1)
        rates = jnp.where(is_within(y, *walls)[None] & (stays | leaks), rates, 0)
        rates = nan_unless((fits | (rates == 0)).all(), jnp.where(fits, rates, 0))
        return CountChain(rates, jnp.zeros_like(rates[0]), layout.offsets(steps))

    @property
    def leaving(self) -> Float[Array, " states"]:
        """The rate at which each state is left, or discounted."""
        return self.rates.sum(0) + self.discount

    @property
    def rests(self) -> Bool[Array, " states"]:
        return (self.rates == 0).all(0)

    def arriving(self, v: Rows, is_forward: bool) -> Rows:
        """The product with the rates alone: for functions, or for masses if `is_forward`."""
        if len(self.offsets) > _FEW_JUMPS:
            return self._gathered(v, is_forward)
        pairs = zip(self.rates[:, None], self.offsets, strict=True)
        terms = [shifted(rate * v, -by) if is_forward else rate * shifted(v, by) for rate, by in pairs]
        return functools.reduce(jnp.add, terms)

    def _gathered(self, v: Rows, is_forward: bool) -> Rows:
        """A jump that would leave the box has the rate 0, so the numbers of the states may wrap around."""
        offsets, count = np.array(self.offsets, np.int32)[:, None], v.shape[1]
        others = (jnp.arange(count, dtype=np.int32)[None] + (-offsets if is_forward else offsets)) % count
        rates = jnp.take_along_axis(self.rates, others, 1) if is_forward else self.rates
        return (rates[None] * jnp.asarray(v)[:, others]).sum(1)

    def product(self, is_forward: bool) -> Callable[[Rows], Rows]:
        """v ↦ G v, or with the transpose of G."""
        leaving = self.leaving[None]
        return lambda v: self.arriving(v, is_forward) - leaving * v

    def resolvent(self, shift: Array, is_reused: bool = False) -> Resolvent:
        """s (s − G)⁻¹ for the `shift` s."""
        if self.most_products is None:
            return _Factorised(Banded.of(self.rates, self.offsets, shift + self.discount), shift)
        return _JumpByJump(self, shift)


class _Factorised(Resolvent):
    factors: Banded
    shift: Array

    def backward(self, v: Rows, whole: Rows | None = None) -> Rows:
        return self.shift * self.factors.solve(v)

    def forward(self, masses: Rows, whole: Rows | None = None) -> Rows:
        return self.shift * self.factors.solve_transposed(masses)


class _JumpByJump(Resolvent):
    """A sum over the number of jumps. It ends soon if paths come to rest, as in an epidemic, and is NaN if it can't."""

    chain: CountChain
    shift: Array

    def backward(self, v: Rows, whole: Rows | None = None) -> Rows:
        stay = 1 / (self.shift + self.chain.leaving[None])
        # The last row is the chance of going on.
        first = jnp.concatenate([self.shift * stay * v, jnp.ones_like(v[:1])])
        return self._summed(lambda v: stay * self.chain.arriving(v, False), first, lambda term: term[-1].max())[:-1]

    def forward(self, masses: Rows, whole: Rows | None = None) -> Rows:
        stay = 1 / (self.shift + self.chain.leaving[None])
        visits = self._summed(lambda m: self.chain.arriving(stay * m, True), masses, lambda term: abs(term).sum())
        return self.shift * stay * visits

    def _summed(self, step: Callable[[Rows], Rows], first: Rows, size: Callable[[Rows], Array]) -> Rows:
        is_left = lambda term: size(term) > _LEFT_OVER * np.finfo(first.dtype).eps ** 2

        def add(state: tuple[Array, Rows, Rows]) -> tuple[Array, Rows, Rows]:
            count, term, total = state
            return count + 1, step(term), total + term

        is_wanted = lambda state: (state[0] < self.chain.most_products) & is_left(state[1])
        _, term, total = loops.while_loop(is_wanted, add, (jnp.zeros((), first.dtype), first, jnp.zeros_like(first)))
        return nan_unless(~is_left(term), total)
