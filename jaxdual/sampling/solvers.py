"""Any diffrax solver as the stepper's scheme, so that it gets the same noise, faces and streaming."""

import dataclasses
from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import lineax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from ..arrays import Scalar
from ..model.dynamics import State
from ..model.sde import SDE
from ..tracing.inlining import kept_whole
from .faces import has_faces, ito_drift, near_root
from .layout import Parts, join, split
from .stepper import EULER, Scheme

# The variances of a step's increment W and of its Lévy areas H and K, over the step's length. They are independent.
_VARIANCES = {"W": 1.0, "H": 1 / 12, "K": 1 / 720}
_INCREMENTS = diffrax.BrownianIncrement, diffrax.SpaceTimeLevyArea, diffrax.SpaceTimeTimeLevyArea
# Explicit solvers are stable up to κh = 2 or more. Below this limit their quarter steps are all stable, and so the
# trial of `monte_carlo` sees an unstable step by its growth.
_EXPLICIT_STABILITY = 6.0


def diffrax_scheme(solver: Any) -> Scheme:
    """The scheme that takes fixed steps with `solver`."""
    if not isinstance(solver, diffrax.AbstractSolver):
        raise TypeError(f"`solver` must be a diffrax solver, such as diffrax.Heun(), got {solver!r:.80}.")
    if isinstance(solver, diffrax.AbstractWrappedSolver):
        raise TypeError(f"Steps have the fixed length `dt`, so pass the solver that {type(solver).__name__} wraps.")
    if isinstance(solver, diffrax.SemiImplicitEuler | diffrax.AbstractFosterLangevinSRK):
        raise TypeError(f"{type(solver).__name__} needs a state in two parts, and can't step a general SDE.")
    if isinstance(solver, diffrax.AbstractImplicitSolver) and not isinstance(solver.root_finder.rtol, float | int):
        raise ValueError(
            "With fixed steps an implicit `solver` needs root_finder=diffrax.VeryChord(rtol=..., atol=...)."
        )
    if isinstance(solver, diffrax.AbstractRungeKutta):  # Its default loop over stages has no forward mode.
        solver = eqx.tree_at(lambda s: s.scan_kind, solver, "bounded", is_leaf=lambda leaf: leaf is None)
    needed = getattr(solver, "minimal_levy_area", diffrax.AbstractBrownianIncrement)
    draws = next(i for i, kind in enumerate(_INCREMENTS, 1) if issubclass(kind, needed))
    stability = np.inf if isinstance(solver, diffrax.AbstractImplicitSolver) else _EXPLICIT_STABILITY
    return Scheme(_Step(solver, draws), draws, stability)


class _Drawn(diffrax.AbstractBrownianPath):
    """The Wiener path over one step, already drawn."""

    increment: diffrax.AbstractBrownianIncrement
    levy_area: type = eqx.field(static=True)
    t0: float = eqx.field(static=True, default=-jnp.inf)  # type: ignore[misc]
    t1: float = eqx.field(static=True, default=jnp.inf)  # type: ignore[misc]

    def evaluate(self, t0: Scalar, t1: Scalar | None = None, left: bool = True, use_levy: bool = False) -> PyTree:
        return self.increment if use_levy else self.increment.W


class _Step(eqx.Module):
    solver: diffrax.AbstractSolver
    draws: int

    def __call__(self, sde: SDE, t: Array, h: Array, x: State, normals: Array) -> Parts:
        normals = normals.reshape(self.draws, -1)
        if not has_faces(sde):
            return split(self._increment(sde, t, h, x, normals))
        # Near a root the solver's stages leave the domain and its correction B ∂B is singular, so Euler's step is
        # taken. The choice must not depend on this step's noise, or it would add a drift.
        singular = near_root(sde, t, h, x)
        euler = join(EULER.step(sde, t, h, x, normals[0]))
        # The solver's unused step may have a derivative that is NaN, which must not flow back.
        shield = lambda a: jnp.where(singular, jax.lax.stop_gradient(a), a) if eqx.is_inexact_array(a) else a
        sde, t, h, x = jax.tree.map(shield, (sde, t, h, x))
        solved = self._increment(sde, t, h, x, normals)
        return split(jnp.where(singular, euler, solved))

    def _increment(self, sde: SDE, t: Array, h: Array, x: State, normals: Array) -> State:
        """The solver's step. It counts time from `t`, and in float32 the state from `x`, so that no digit is lost."""
        weight = self._evaluation_point(x.dtype)
        as_stratonovich = sde._with(calculus="stratonovich")
        origin = x if x.dtype == np.float32 else jnp.zeros_like(x)

        def drift(s: Array, y: State, _: None) -> State:
            time, state = t + s, sde.rim.wrapped(origin + y)
            correction = ito_drift(as_stratonovich, time, state) - sde.drift_at(time, state)  # ½ B ∂B
            return sde.drift_at(time, state) + (float(sde.calculus == "stratonovich") - 2 * weight) * correction

        def noise(s: Array, y: State, _: None) -> Array | lineax.DiagonalLinearOperator:
            value = sde.noise_at(t + s, sde.rim.wrapped(origin + y))
            return lineax.DiagonalLinearOperator(value) if value.ndim == 1 else value

        length = jnp.where(h > 0, h, 1e-6)  # Solvers divide by it.
        moved = self._advance(drift, noise, length, x - origin, normals)
        return jnp.where(h > 0, moved - (x - origin), 0)

    @kept_whole
    def _advance(
        self, drift: Callable[..., PyTree], noise: Callable[..., PyTree], h: Array, x: State, normals: Array
    ) -> State:
        kind: Any = _INCREMENTS[self.draws - 1]
        names = [field.name for field in dataclasses.fields(kind) if field.name != "dt"]
        parts = {name: jnp.sqrt(h * _VARIANCES[name]) * row for name, row in zip(names, normals, strict=True)}
        path = _Drawn(kind(dt=h, **parts), kind)
        terms: Any = diffrax.MultiTerm(diffrax.ODETerm(drift), diffrax.ControlTerm(noise, path))
        memory = self.solver.init(terms, 0 * h, h, x, None)
        moved, *_, result = self.solver.step(terms, 0 * h, h, x, None, memory, False)
        return jnp.where(result == diffrax.RESULTS.successful, moved, jnp.nan)

    def _evaluation_point(self, dtype: np.dtype) -> Scalar:
        """Where in a step the solver takes the noise: 0 is Itô's calculus, ½ Stratonovich's and 1 the backward one.

        A solver that does not say is tried on dY = Y dW, where a step multiplies by 1 + W + (that point) W² + ….
        """
        if isinstance(self.solver, diffrax.AbstractItoSolver):
            return 0.0
        if isinstance(self.solver, diffrax.AbstractStratonovichSolver):
            return 0.5
        one, drift, noise = jnp.ones(1, dtype), lambda t, y, _: 0 * y, lambda t, y, _: y[:, None]
        factor = lambda w: self._advance(drift, noise, one[0], one, jnp.full((self.draws, 1), w))[0]
        return jnp.round((jax.vmap(factor)(jnp.array([0.1, -0.1], dtype)).sum() - 2) / 0.1**2) / 2
