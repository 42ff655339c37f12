"""Jumps: how users write one, and all those of a model as two functions."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, PyTree
from numpy.typing import ArrayLike
lazy from scipy.special import roots_hermitenorm

from ..arguments import as_count, as_real
from ..arrays import AnyArray, Scalar, real_dtype, surely
from ..tracing import compiling
from ..tracing.mistakes import explained
from ..tracing.program import Program, numbers, trace
from ..tracing.tracers import eagerly, is_traced, known_values, with_stand_ins

State = Float[AnyArray, " dim"]
Rates = Float[Array, " jumps"]
Sizes = Float[Array, "jumps dim"]
Faces = Float[np.ndarray, "2 dim"]

# By the number of marks, the Gauss nodes along each: for the moments of a size, and for the check on those.
MARK_NODES = {0: (1, 1), 1: (96, 71), 2: (32, 25), 3: (12, 9), 4: (7, 6)}
_FEW_NODES = 7  # They give a rough mean and variance of a size that has one mark.


class Jump(eqx.Module):
    """At the rate `rate(t, x, params)`, the state x changes by `size(t, x, params, z)`.

    Nothing is compensated: the drift is that between the jumps. Beyond a start, a negative rate counts as 0.

    Args:
        rate: a function that returns one number, or that number.
        size: a function that returns the shape of x, or that array.
        marks: how many independent standard normals `z` holds. `jax.scipy.special.ndtr(z)` is uniform, so any law
            can be had from its quantile function.

    Example:
        >>> shocks = jd.Jump(rate=1.75, size=lambda t, x, p, z: 2.5**0.5 * z)
        >>> sde = jd.SDE(lambda t, x, p: -0.5 * x, lambda t, x, p: 0.75, 1, jumps=[shocks])
        >>> round(float(jd.moments(sde, jnp.inf)(0.0)[1][0, 0]), 4)
        4.9375
    """

    rate: Callable[[Any, Any, PyTree], Any] | AnyArray
    size: Callable[[Any, Any, PyTree, Any], Any] | AnyArray
    marks: int = eqx.field(static=True)

    def __init__(
        self,
        rate: Callable[[Any, Any, PyTree], Any] | ArrayLike,
        size: Callable[[Any, Any, PyTree, Any], Any] | ArrayLike,
        marks: int = 1,
    ) -> None:
        self.rate = as_pytree(rate) if callable(rate) else as_real(rate, "rate")
        self.size = as_pytree(size) if callable(size) else as_real(size, "size")
        self.marks = as_count(marks, "marks", 0)
        if not callable(self.rate) and surely(self.rate < 0).any():
            raise ValueError(f"A jump's `rate` must not be negative, got {self.rate}.")


def as_pytree[Function: Callable[..., Any]](function: Function) -> Function | jax.tree_util.Partial:
    return function if isinstance(function, eqx.Module | jax.tree_util.Partial) else jax.tree_util.Partial(function)


class MarkRule(NamedTuple):
    """A quadrature rule for the marks."""

    nodes: Float[np.ndarray, "nodes marks"]
    weights: Float[np.ndarray, " nodes"]


@functools.cache
def gauss_rule(marks: int, nodes: int) -> MarkRule:
    """With so many nodes along each mark."""
    z, weights = roots_hermitenorm(nodes)
    places = np.array(list(itertools.product(range(nodes), repeat=marks)), int)
    return MarkRule(z[places], (weights / weights.sum())[places].prod(1))


def _rough_rule(marks: int) -> MarkRule:
    if marks <= 1:
        return gauss_rule(marks, _FEW_NODES)
    return MarkRule(marks**0.5 * np.concatenate([np.eye(marks), -np.eye(marks)]), np.full(2 * marks, 0.5 / marks))


class Leaps(NamedTuple):
    """The jumps from one state, at the nodes of a `MarkRule`."""

    rates: Rates
    sizes: Float[Array, "nodes jumps dim"]


class Jumps(eqx.Module):
    """All the jumps of a model. No two happen at once, so they can share their marks.

    Attributes:
        marks: 0 if no size reads any.
        is_fixed: whether the sizes depend on neither the state nor the marks.
        is_alone: whether the model has neither drift nor noise, so that its paths can be drawn exactly.
        steps: the sizes, if the state is a vector of *counts*: the jumps are alone, and their sizes are whole numbers.
    """

    rates: Callable[[Any, Any, PyTree], Any]
    sizes: Callable[[Any, Any, PyTree, Any], Any]
    marks: int = eqx.field(static=True)
    is_fixed: bool = eqx.field(static=True, default=False)
    is_alone: bool = eqx.field(static=True, default=False)
    steps: tuple[tuple[int, ...], ...] | None = eqx.field(static=True, default=None)

    @staticmethod
    def of(jumps: Sequence[Jump], dim: int, params: PyTree, is_alone: bool) -> Jumps:
        """The caller's list, checked."""
        if not isinstance(jumps, list | tuple) or not all(isinstance(jump, Jump) for jump in jumps):
            raise TypeError(f"`jumps` must be a list of jd.Jump, got {jumps!r:.80}.")
        found = Jumps(_Rates(tuple(jumps)), _Sizes(tuple(jumps)), max(jump.marks for jump in jumps), is_alone=is_alone)
        sizes = found.staged(dim, params).programs[1]
        reads_time, reads_state, *reads_params, reads_marks = sizes.reads
        steps = None
        if is_alone and not any((reads_time, reads_state, *reads_params, reads_marks, *sizes.traced)):
            with eagerly():
                values = np.asarray(sizes(*with_stand_ins(_arguments(dim, params, found.marks), 1)))
            steps = tuple(map(tuple, values.astype(int).tolist())) if (values % 1 == 0).all() else None
        is_fixed = not (reads_state or reads_marks)
        return dataclasses.replace(found, marks=found.marks * reads_marks, is_fixed=is_fixed, steps=steps)

    def staged(self, dim: int, params: PyTree) -> Jumps:
        """With both functions traced to `Program`s."""
        if isinstance(self.rates, Program):
            return self
        *plain, z = _arguments(dim, params, self.marks)
        return dataclasses.replace(self, rates=trace(self.rates, *plain), sizes=trace(self.sizes, *plain, z))

    @property
    def programs(self) -> tuple[Program, Program]:
        assert isinstance(self.rates, Program) and isinstance(self.sizes, Program)
        return self.rates, self.sizes

    @property
    def table(self) -> Int[np.ndarray, "jumps dim"]:
        """The `steps`, which a chemist calls the stoichiometry."""
        return np.array(self.steps)

    def rule(self, is_check: bool = False) -> MarkRule:
        """That of a solve, or of the check on it. With too many marks for a solve it is rough."""
        if self.marks not in MARK_NODES:
            return _rough_rule(self.marks)
        return gauss_rule(self.marks, MARK_NODES[self.marks][is_check])

    def at(self, t: Scalar, x: State, params: PyTree, rule: MarkRule) -> Leaps:
        """The rates and the sizes as written."""
        sizes = jax.vmap(lambda z: self.sizes(t, x, params, z))(rule.nodes.astype(x.dtype))
        return Leaps(self.rates(t, x, params), sizes)

    def admitted(
        self,
        rates: Array,
        x: State,
        faces: Faces,
        absorbing: Bool[np.ndarray, "2 dim"],
        kinds: int | slice = slice(None),
    ) -> Array:
        """The rates of these `kinds`, as paths meet them.

        Nothing leaves an absorbing face, and no count crosses a reflecting one.
        """
        inward = np.array([1, -1])
        is_open = ~(rates < 0)
        for side, axis in np.argwhere(np.isfinite(faces)).tolist():
            room = int(inward[side]) * (x[axis] - float(faces[side, axis]))
            if absorbing[side, axis]:
                is_open &= room > 0
            elif self.steps is not None and (needed := -inward[side] * self.table[kinds, axis]).max() > 0:
                is_open &= room >= needed.astype(x.dtype)
        return jnp.where(is_open, rates, 0)

    def as_diffusion(
        self, t: Scalar, x: State, params: PyTree, drift: State, noise: Array
    ) -> tuple[Float[Array, " dim"], Float[Array, "dim sources"]]:
        """The drift and the noise of a diffusion that also has the jumps' mean and covariance: Langevin's equation."""
        rule = _rough_rule(self.marks)
        rates, sizes = self.at(t, x, params, rule)
        shares = rule.weights.astype(x.dtype)[:, None, None] * jnp.maximum(rates, 0)[None, :, None]
        roots = jnp.where(shares > 0, jnp.sqrt(jnp.where(shares > 0, shares, 1)), 0)  # Its derivative stays finite.
        own = [] if self.is_alone else [jnp.diag(noise) if noise.ndim == 1 else noise]
        return drift + (shares * sizes).sum((0, 1)), jnp.concatenate([*own, (roots * sizes).reshape(-1, len(x)).T], 1)

    def check_starts(self, t: Scalar, starts: Float[AnyArray, "points dim"], params: PyTree) -> None:
        """Refuse a known start that is no state of the model, or at which a rate is negative."""
        t, starts, params, rates = known_values((t, starts, params, self.rates))
        if self.steps is not None and (is_fraction := surely(starts % 1 != 0).any(1)).any():
            start = starts[np.argmax(is_fraction)]
            raise ValueError(f"The model's state is counts, but the start {start} has a fractional count.")
        if is_traced(t, starts, params, rates):
            return
        with eagerly():
            found = np.asarray(_rates_at_each(rates, np.asarray(t, starts.dtype), starts, numbers(params)))
        for point, jump in np.argwhere(~(found >= 0)):
            raise ValueError(
                f"A rate must not be negative or NaN, but that of jump {jump} (counted from 0) is "
                f"{found[point, jump]:.4g} at the start {starts[point]}."
            )


@compiling.jit
def _rates_at_each(rates: Program, t: Array, x: Float[Array, "points dim"], params: PyTree) -> Array:
    return jax.vmap(lambda x: rates(t, x, params))(x)


def _arguments(dim: int, params: PyTree, marks: int) -> tuple[np.ndarray, np.ndarray, PyTree, np.ndarray]:
    return np.zeros((), real_dtype()), np.zeros(dim, real_dtype()), params, np.zeros(marks, real_dtype())


class _Rates(eqx.Module):
    jumps: tuple[Jump, ...]

    def __call__(self, t: Scalar, x: State, params: PyTree) -> Rates:
        with explained("A jump's `rate`"):
            rates = [
                jnp.asarray(jump.rate(t, x, params) if callable(jump.rate) else jump.rate, x.dtype)
                for jump in self.jumps
            ]
        if shapes := [rate.shape for rate in rates if rate.size != 1]:
            raise ValueError(f"A jump's `rate` must be one number, got shape {shapes[0]}.")
        return jnp.stack([rate.reshape(()) for rate in rates])


class _Sizes(eqx.Module):
    jumps: tuple[Jump, ...]

    def __call__(self, t: Scalar, x: State, params: PyTree, z: Float[Array, " marks"]) -> Sizes:
        def size_of(jump: Jump) -> Array:
            marks = z[: jump.marks] if len(z) else np.zeros(jump.marks, x.dtype)
            with explained("A jump's `size`"):
                size = jnp.asarray(jump.size(t, x, params, marks) if callable(jump.size) else jump.size, x.dtype)
            if size.shape != x.shape and (size.shape, len(x)) != ((), 1):
                raise ValueError(f"A jump's `size` must have the shape of x, {x.shape}, got {size.shape}.")
            return size.reshape(x.shape)

        return jnp.stack(list(map(size_of, self.jumps)))
