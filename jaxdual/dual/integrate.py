"""Solvers of the dual equation dv/dt = G v. Vectors are the rows of `v`, and results gain a first axis of times."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .. import linalg
from ..errors import nan_unless
from .derivatives import with_derivatives

Operator = Callable[[Array], Array]

# With 8 stages, a pole at 1/0.16 makes the rational step L-stable and of order 7.
STAGES, POLE = 8, 0.16
_INVERTED = 500  # states: up to here a product with the inverse is faster than two triangular solves
# A step's error in the derivative is usually 10 to 20 times that in the value, and the step tolerances have that much
# to spare. So weighted, the derivative shortens only the steps that the value would leave far too long.
_DERIVATIVE_WEIGHT = 0.05


class Clock(NamedTuple):
    """The times of a solve."""

    t0: Array
    times: Array
    cuts: Array  # where the model has a jump or a kink, sorted and padded with infinity
    pace: Array | float  # the longest step, as a share of the whole time


def squaring(matrix: Array, v: Array, times: Array) -> Array:
    """Scaling and squaring, for small systems of any stiffness.

    It carries exp(A) − I, so that slow rates are not rounded away beside the identity.
    """
    norm = jnp.abs(matrix).sum(0).max()

    def one(t: Array) -> Array:
        halvings = jnp.clip(jnp.ceil(jnp.log2(4 * jax.lax.stop_gradient(norm * t))), 0, 120)
        step, eye = matrix * (t * 2**-halvings), jnp.eye(len(matrix), dtype=matrix.dtype)
        change = jax.lax.fori_loop(0, 12, lambda k, change: (step @ (eye + change)) / (12 - k), 0 * step)
        change = jax.lax.fori_loop(0, halvings.astype(int), lambda _, change: 2 * change + change @ change, change)
        return v + v @ change.T

    return jax.lax.map(one, times, batch_size=max(1, 2**18 // matrix.size))


def averaged(matrix: Array, v: Array) -> Array:
    """The average of exp(tG) v over times far beyond every rate that rounding leaves distinct from 0."""
    rate = jax.lax.stop_gradient(jnp.abs(matrix).sum(0).max()) * jnp.finfo(v.dtype).eps ** 0.75
    solve = linalg.solver(jnp.eye(len(matrix), dtype=v.dtype) - matrix / rate)
    return jax.lax.fori_loop(0, 16, lambda _, v: solve(v), v.T).T


def taylor(operator: Operator, v: Array, times: Array, max_steps: int) -> Array:
    """Adaptive steps of the Taylor series of exp(hG) v, whose last term is the error estimate."""
    horizon, fractions = _unit_interval(times)
    length, tolerance = (8, 1e-7) if v.dtype == jnp.float32 else (16, 1e-12)
    weights = lambda fraction: jnp.stack([fraction**k for k in range(length + 1)])
    solver = _Series(lambda h, k, term: h * horizon / k * operator(term), weights, length, fractions is not None)
    return _integrate(None, solver, v, fractions, _controller(tolerance), 1.0, max_steps)


def resolvent(matrix: Array, v: Array, times: Array, steps: Array) -> Array:
    """Equal L-stable rational steps that share one LU factorisation, for large stiff systems.

    With R = (I − γhG)⁻¹, the generating function of the Laguerre polynomials gives exp(θhG) = Σ Lₖ(θ/γ) (I − R)ᵏ R.
    """
    horizon, fractions = _unit_interval(times)
    solve = _solver(jnp.eye(len(matrix), dtype=v.dtype) - POLE * horizon / steps * matrix)

    def following(h: Array, k: Array, term: Array) -> Array:
        solved = solve(term)
        return jnp.where(k == 1, solved, term - solved)

    def weights(fraction: Array) -> Array:
        values = [0 * fraction, 1 + 0 * fraction]
        for k in range(STAGES - 1):
            values.append(((2 * k + 1 - fraction / POLE) * values[-1] - k * values[-2]) / (k + 1))
        return jnp.stack(values)

    solver = _Series(following, weights, STAGES, fractions is not None)
    # The controller divides the interval evenly, but rounds their number up: hence a first step a shade too long.
    first = (1 + 4 * jnp.finfo(v.dtype).eps) / steps
    return _integrate(None, solver, v, fractions, diffrax.ConstantStepSize(), first, 1000)


def collocation(
    matrices: Callable[[Array], Array], v: Array, t0: Array, times: Array, cuts: Array, steps: Array, nodes: Array
) -> Array:
    """Equal implicit Runge–Kutta steps backward from each end time to `t0`, for small time-dependent systems.

    `matrices` gives G at an array of times. `nodes` are the shares of a step at which the equation holds, up to 1.
    """
    powers, size = np.arange(1, len(nodes) + 1, dtype=v.dtype)[None], len(nodes) * v.shape[-1]
    tableau = linalg.solve((nodes[:, None] ** (powers - 1)).T, (nodes[:, None] ** powers / powers).T).T

    def advance(v: Array, piece: _Piece) -> Array:
        def step(k: Array, v: Array) -> Array:
            g = piece.length / steps * matrices(piece.time((k.astype(v.dtype) + nodes) / steps))
            left = lambda y: y - jnp.einsum("ij,ojm->oim", tableau, jnp.einsum("jmn,ojn->ojm", g, y))
            blocks = tableau[:, None, :, None] * jax.lax.stop_gradient(g).swapaxes(0, 1)[None]
            inverse = linalg.solver(jnp.eye(size, dtype=v.dtype) - blocks.reshape(size, size))
            solve = lambda _, y: inverse(y.reshape(len(y), size).T).T.reshape(y.shape)
            return jax.lax.custom_linear_solve(left, jnp.repeat(v[:, None], len(nodes), 1), solve)[:, -1]

        return jax.lax.fori_loop(jnp.int32(0), steps.astype(jnp.int32), step, v)

    return _in_pieces(advance, v, t0, times, cuts)


class _Piece(NamedTuple):
    """A stretch of time within which the model has no jump or kink."""

    start: Array
    end: Array

    @property
    def length(self) -> Array:
        return self.end - self.start

    def time(self, share: Array) -> Array:
        """So far back from the end. The ends themselves are read a hair inside, on this piece's side of a jump."""
        t = self.end - share * self.length
        hair = jnp.minimum(8 * jnp.finfo(t.dtype).eps * (abs(self.start) + abs(self.end)), self.length / 2)
        return t + jax.lax.stop_gradient(jnp.clip(t, self.start + hair, self.end - hair) - t)


def _in_pieces(advance: Callable[[Array, _Piece], Array], v: Array, t0: Array, times: Array, cuts: Array) -> Array:
    """Backward from each end time to `t0`, starting afresh at each of the sorted `cuts`."""

    def one(t: Array) -> Array:
        if not len(cuts):
            return advance(v, _Piece(t0, t))
        edges = jnp.concatenate([t0[None], jnp.where(cuts < t, jnp.where(cuts > t0, cuts, t0), t), t[None]])
        count = jnp.sum(cuts < t) + 1
        return jax.lax.fori_loop(0, count, lambda k, v: advance(v, _Piece(edges[count - k - 1], edges[count - k])), v)

    return jax.lax.map(one, times)


def _solver(matrix: Array) -> Operator:
    """Applies the inverse to each row. A derivative reuses the factors, rather than differentiate them."""
    if len(matrix) > _INVERTED:
        solve = linalg.solver(matrix)
        return lambda v: solve(v.T).T
    inverse = linalg.inv(jax.lax.stop_gradient(matrix).T)
    return lambda v: jax.lax.custom_linear_solve(lambda v: v @ matrix.T, v, lambda _, v: v @ inverse)


def varying(
    operator: Callable[[Array], Operator], v: Array, clock: Clock, tolerance: Array | float, stiff: bool
) -> Array:
    """Adaptive Runge–Kutta steps backward from each end time to the start."""

    def advance(v: Array, piece: _Piece) -> Array:
        field = lambda share, v, _: piece.length * operator(piece.time(share))(v)
        solver = diffrax.Kvaerno5() if stiff else diffrax.Tsit5()
        whole = clock.times.max() - clock.t0
        longest = jax.lax.stop_gradient(jnp.fmin(clock.pace * whole / piece.length, 1))
        return _integrate(field, solver, v, None, _controller(tolerance, longest), longest / 64, 20_000)[0]

    return _in_pieces(advance, v, clock.t0, clock.times, clock.cuts)


def _unit_interval(times: Array) -> tuple[Array, Array | None]:
    """The last time, and each time as a fraction of it. A single time enters through the operator alone."""
    if len(times) == 1:
        return times[0], None
    horizon = jax.lax.stop_gradient(jnp.where(times.max() > 0, times.max(), 1e-20))
    return horizon, jnp.where(times > horizon, 1, times / horizon)


def _largest(error: Array) -> Array:
    return jnp.max(jnp.where(jnp.isnan(error), jnp.inf, jnp.abs(error)))


def _controller(tolerance: Any, longest: Any = None) -> diffrax.PIDController:
    # A derivative that is not finite is refused later, and must not cost the value its steps.
    worse = lambda value, derivative: jnp.maximum(value, jnp.nan_to_num(derivative, posinf=0))
    norm = with_derivatives(_largest, worse, _DERIVATIVE_WEIGHT)
    return diffrax.PIDController(
        tolerance,
        tolerance,
        norm=lambda error: norm(error),
        dtmax=longest,
        dtmin=1e-13,
        force_dtmin=False,
        factormin=0.02,
    )


def _integrate(
    field: Any, solver: Any, v: Array, fractions: Array | None, controller: Any, first: Any, max_steps: int
) -> Array:
    """The one call of diffrax, over the unit interval, on vectors scaled to size 1 so that units don't matter."""
    size = jax.lax.stop_gradient(jnp.abs(v).max(-1, keepdims=True))
    size = jnp.where(size > 0, size, 1)
    order = None if fractions is None else jnp.argsort(fractions)
    start, end, first = (jnp.asarray(s, v.dtype) for s in (0, 1, first))
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(field or (lambda s, v, _: v)),
        solver,
        start,
        end,
        first,
        v / size,
        saveat=diffrax.SaveAt(t1=True) if fractions is None else diffrax.SaveAt(ts=fractions[order]),
        stepsize_controller=controller,
        adjoint=diffrax.ForwardMode(),
        max_steps=max_steps,
        throw=False,
    )
    values: Any = solution.ys
    values = values if order is None else values[jnp.argsort(order)]
    return nan_unless(solution.result == diffrax.RESULTS.successful, values * size)


class _Series(diffrax.AbstractSolver):
    """A step Σ wₖ(θ) Tₖ to the fraction θ of its length h, where T₀ = v and Tₖ = following(h, k, Tₖ₋₁)."""

    following: Callable[[Array, Array, Array], Array] = eqx.field(static=True)
    weights: Callable[[Array], Array] = eqx.field(static=True)
    length: int = eqx.field(static=True)
    interpolates: bool = eqx.field(static=True)
    term_structure: ClassVar = diffrax.ODETerm

    def interpolation_cls(self, t0: Array, t1: Array, terms: Array) -> Any:  # type: ignore[override]
        return _Within(t0, t1, terms, self.weights)

    def order(self, terms: Any) -> int:
        return self.length

    def init(self, *args: Any) -> None:  # type: ignore[override]
        return None

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        return terms.vf(t0, y0, args)

    def step(self, terms: Any, t0: Any, t1: Any, y0: Any, *rest: Any) -> Any:  # type: ignore[override]
        def advance(carry: tuple[Array, Array], stage: tuple[Array, Array]) -> Any:
            term = self.following(t1 - t0, stage[0], carry[0])
            return (term, carry[1] + stage[1] * term), term if self.interpolates else None

        weights = self.weights(jnp.ones((), y0.dtype))
        stages = jnp.arange(1, self.length + 1, dtype=y0.dtype), weights[1:]
        (last, y1), stack = jax.lax.scan(advance, (y0, weights[0] * y0), stages)
        stack = (
            jnp.concatenate([y0[None], stack]) if self.interpolates else jnp.zeros((self.length + 1, 1, 1), y0.dtype)
        )
        return y1, last, {"terms": stack}, None, diffrax.RESULTS.successful


class _Within(diffrax.AbstractLocalInterpolation):
    """The solution within a step, from the step's own terms."""

    t0: Array  # type: ignore[misc]
    t1: Array  # type: ignore[misc]
    terms: Array
    weights: Callable[[Array], Array] = eqx.field(static=True)

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True) -> Array:
        return jnp.tensordot(self.weights((t0 - self.t0) / (self.t1 - self.t0)), self.terms, 1)
