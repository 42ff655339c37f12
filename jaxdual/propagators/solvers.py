"""Two diffrax solvers for a linear equation with constant coefficients. Each sums a series for exp(hG) v."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PyTree

from ..arrays import AnyArray, Scalar
from .stepping import Product, Vectors

# With 8 stages, a pole at 1/0.16 makes the rational step L-stable and of order 7.
STAGES, POLE = 8, 0.16


def laguerre_weights(fraction: Float[AnyArray, "*times"]) -> Float[Array, " stages *times"]:
    """The weights of the stages of `RationalSolver`, at this fraction of a step."""
    values = [0 * fraction, 1 + 0 * fraction]
    for k in range(STAGES - 1):
        values.append(((2 * k + 1 - fraction / POLE) * values[-1] - k * values[-2]) / (k + 1))
    return jnp.stack(values[1:])


class _SeriesSolver(diffrax.AbstractSolver):
    """A step Σ wₖ(θ) Tₖ to the fraction θ of its length, where T₀ = v and each Tₖ follows from the one before.

    The last summand is the error estimate. The summands are kept only if the solver `interpolates` within a step.
    """

    length: int = eqx.field(static=True)
    interpolates: bool = eqx.field(static=True)
    term_structure: ClassVar = diffrax.ODETerm

    @abc.abstractmethod
    def summand(self, term: diffrax.ODETerm, t0: Scalar, t1: Scalar, k: Array, previous: Vectors) -> Vectors:
        """Tₖ for a step from `t0` to `t1`."""

    @abc.abstractmethod
    def weights(self, fraction: Float[Array, ""]) -> Float[Array, " length+1"]:
        """w₀(θ), w₁(θ), …."""

    def step(self, terms: diffrax.ODETerm, t0: Scalar, t1: Scalar, y0: Vectors, *unused: object) -> tuple[Any, ...]:
        def add(carry: tuple[Vectors, Vectors], stage: tuple[Array, Array]) -> tuple[PyTree, Vectors | None]:
            (previous, total), (k, weight) = carry, stage
            summand = self.summand(terms, t0, t1, k, previous)
            return (summand, total + weight * summand), summand if self.interpolates else None

        weights = self.weights(jnp.ones((), y0.dtype))
        stages = jnp.arange(1, self.length + 1, dtype=y0.dtype), weights[1:]
        (last, y1), kept = jax.lax.scan(add, (y0, weights[0] * y0), stages)
        summands = jnp.zeros((self.length + 1, 1, 1), y0.dtype) if kept is None else jnp.concatenate([y0[None], kept])
        return y1, last, {"summands": summands}, None, diffrax.RESULTS.successful

    def interpolation_cls(self, t0: Array, t1: Array, summands: Array) -> _WithinStep:
        return _WithinStep(t0, t1, summands, lambda fraction: self.weights(fraction))

    def init(self, *unused: object) -> None:
        return None

    def func(self, terms: diffrax.ODETerm, t0: Scalar, y0: Vectors, args: None) -> Vectors:
        return terms.vf(t0, y0, args)


class TaylorSolver(_SeriesSolver):
    """The Taylor series Σ θᵏ (hG)ᵏ v / k!, which needs only products with G."""

    def summand(self, term: diffrax.ODETerm, t0: Scalar, t1: Scalar, k: Array, previous: Vectors) -> Vectors:
        return term.vf_prod(t0, previous, None, term.contr(t0, t1) / k)

    def weights(self, fraction: Float[Array, ""]) -> Float[Array, " length+1"]:
        return jnp.stack([fraction**k for k in range(self.length + 1)])

    def order(self, terms: diffrax.ODETerm) -> int:
        return self.length


class RationalSolver(_SeriesSolver):
    """An L-stable step for stiff systems, from the resolvent R = (I − γhG)⁻¹ with γ = `POLE`.

    The generating function of the Laguerre polynomials gives exp(θhG) = Σ Lₖ(θ/γ) (I − R)ᵏ R. The `resolvent` is
    factorised once for the term's own G and one length h, so all steps must have that length.
    """

    resolvent: Product = eqx.field(static=True)

    def summand(self, term: diffrax.ODETerm, t0: Scalar, t1: Scalar, k: Array, previous: Vectors) -> Vectors:
        solved = self.resolvent(previous)
        return jnp.where(k == 1, solved, previous - solved)

    def weights(self, fraction: Float[Array, ""]) -> Float[Array, " length+1"]:
        """v itself has none."""
        return jnp.append(0 * fraction, laguerre_weights(fraction))

    def order(self, terms: diffrax.ODETerm) -> int:
        return self.length - 1


class _WithinStep(diffrax.AbstractLocalInterpolation):
    """The solution within a step, from the step's own summands."""

    t0: Array  # type: ignore[misc]
    t1: Array  # type: ignore[misc]
    summands: Float[Array, "length+1 *rows states"]
    weights: Callable[[Array], Array] = eqx.field(static=True)

    def evaluate(self, t0: Scalar, t1: Scalar | None = None, left: bool = True) -> Vectors:
        return jnp.tensordot(self.weights((t0 - self.t0) / (self.t1 - self.t0)), self.summands, 1)
