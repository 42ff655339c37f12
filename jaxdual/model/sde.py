"""The model: a stochastic differential equation written as plain JAX functions."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree
from numpy.typing import ArrayLike

from ..arguments import as_count, per_axis, require_known
from ..arrays import AnyArray, Flag, Scalar, namespace, real_dtype, surely
from ..pytrees import Struct
from ..tracing.degrees import is_zero
from ..tracing.equations import is_key
from ..tracing.mistakes import explained
from ..tracing.program import Program, numbers, trace
from ..tracing.roots import may_be_undefined, with_clamped_roots
from .boundary import PERIODIC, REFLECTING, Boundary, Kinds, Words, as_kinds, check_has_faces
from .dynamics import Coefficients, Dynamics, Noise, State, covariance_of
from .implied import implied_faces
from .jumps import Jump, Jumps, Leaps, as_pytree
from .parameters import Interval, as_limits, as_params, member_of, names_of

Field = Callable[[Any, Any, PyTree], Any]  # of (t, x, params), typed as freely as users write it
Side = ArrayLike | Sequence[float | None] | None  # the lower or the upper faces of a domain


class SDE(Struct):
    """dX = drift(t, X, params) dt + diffusion(t, X, params) dW, equation (1) of Sugishita and Ohkubo, and any jumps.

    Args:
        drift: returns shape `(dim,)` from `x` of shape `(dim,)`.
        diffusion: returns a `(dim, m)` matrix, a `(dim,)` diagonal, or a scalar that multiplies the identity.
            Either function may be `None` for 0.
        dim: the number of state variables.
        params: any pytree. Python integers in it are read as real numbers.
        calculus: `"ito"` or `"stratonovich"`.
        domain: `(lower, upper)`, each a number, one for each axis, or `None`. The state stays in this box. A
            root or a logarithm of one variable implies its face.
        boundary: what the faces do: `"reflecting"`, `"absorbing"` or `"periodic"`. It is one word, or `(lower, upper)`
            with a word or one for each axis in both. Absorption stops the path, and any discount, on the face.
        bounds: closed `(lower, upper)` intervals for the parameters: a dict by name, or a pytree like `params`.
        name: how results refer to the model.
        jumps: a list of `jd.Jump`. One that would cross a face ends on it. If there is neither drift nor noise and
            every size is a fixed whole number, the state is *counts*, and no jump crosses a reflecting face.

    Raises:
        ValueError, TypeError: for a wrong shape, or a parameter that is not finite or is out of bounds.

    Example:
        >>> sde = jd.SDE(lambda t, x, p: -p["rate"] * x, lambda t, x, p: 0.5, dim=1, params={"rate": 2.0})
        >>> sde.replace(rate=3.0).params
        {'rate': 3.0}
    """

    drift: Field
    diffusion: Field
    params: PyTree
    jumps: Jumps | None
    dim: int = eqx.field(static=True)
    calculus: str = eqx.field(static=True)
    domain: tuple[tuple[float, ...], tuple[float, ...]] = eqx.field(static=True)
    boundary: Kinds = eqx.field(static=True)
    limits: tuple[Interval, ...] = eqx.field(static=True)  # `bounds`, as one interval for each leaf of `params`
    name: str | None = eqx.field(static=True)
    has_roots: bool = eqx.field(static=True)  # whether roots or logarithms may imply faces that `domain` lacks

    def __init__(
        self,
        drift: Field | None,
        diffusion: Field | None,
        dim: int,
        params: PyTree = None,
        *,
        calculus: str = "ito",
        domain: tuple[Side, Side] | None = None,
        boundary: Words = "reflecting",
        bounds: PyTree = None,
        name: str | None = None,
        jumps: Sequence[Jump] = (),
    ) -> None:
        if calculus not in ("ito", "stratonovich"):
            raise ValueError(f'`calculus` must be "ito" or "stratonovich", got {calculus!r}.')
        self.drift, self.diffusion = _as_pytree(drift, "drift"), _as_pytree(diffusion, "diffusion")
        self.dim = as_count(dim, "dim")
        self.params = as_params(params)
        self.calculus, self.name = calculus, name
        self.domain = _as_domain(domain, self.dim)
        self.boundary = as_kinds(boundary, self.domain)
        self.limits = as_limits(bounds, self.params)
        self.has_roots, self.jumps = False, None
        both = lambda t, x, p: ((model := self._with(params=p)).drift_at(t, x), model.noise_at(t, x))
        self.has_roots = may_be_undefined(trace(both, *self._arguments()))
        if jumps:
            staged = self.staged()
            if self.rim.periodic.any():
                raise ValueError(
                    "`jumps` on a periodic axis are not built. Leave the angle unbounded, and wrap it in `f`."
                )
            is_alone = all(is_zero(program, self.dim, staged.params) for program in staged.programs)
            self.jumps = Jumps.of(jumps, self.dim, staged.params, is_alone)
        if not self.has_roots:
            check_has_faces(self.boundary, self.domain)

    def replace(self, params: PyTree = None, /, **changes: PyTree) -> SDE:
        """The same model with the named parameters changed, or with a whole new `params` pytree."""
        if params is None:
            params = self.params
            if "params" in changes and "params" not in names_of(params):
                params = changes.pop("params")
        if unknown := sorted(set(changes) - set(names_of(params))):
            raise ValueError(f"The model has no parameter {unknown[0]!r}; its parameters are {names_of(params)}.")
        for name, value in changes.items():
            old = member_of(params, name)
            if isinstance(value, list | tuple) and not isinstance(old, list | tuple):
                value = jnp.asarray(value, real_dtype())
            params = eqx.tree_at(lambda p, name=name: member_of(p, name), params, value)  # type: ignore[misc]
        if jax.tree.structure(params) != jax.tree.structure(self.params):  # type: ignore[operator]
            raise ValueError(f"New parameters must be structured like the old: {jax.tree.structure(self.params)}.")
        changed = self._with(params=as_params(params))
        changed._check_params()
        return changed

    @property
    def bounds(self) -> PyTree:
        """A pytree like `params` whose leaves are `(lower, upper)`."""
        return jax.tree.unflatten(jax.tree.structure(self.params), self.limits)

    @property
    def faces(self) -> Float[np.ndarray, "2 dim"]:
        """The lower and the upper ends of `domain`, but infinite on a periodic axis, where no path meets a face."""
        return np.where(np.array(self.boundary) == PERIODIC, [[-np.inf], [np.inf]], self.domain)

    @property
    def rim(self) -> Boundary:
        """The faces that absorb and the axes that are periodic."""
        return Boundary.of(self.boundary, self.domain)

    @property
    def is_pure_jump(self) -> bool:
        """Whether it has jumps, and neither drift nor noise."""
        return self.jumps is not None and self.jumps.is_alone

    @property
    def has_counts(self) -> bool:
        """Whether its state moves by fixed whole steps alone."""
        return self.jumps is not None and self.jumps.steps is not None

    @property
    def varies(self) -> bool:
        """Whether a staged model reads the time."""
        return any(program.reads_first for program in (*self.programs, *(self.jumps.programs if self.jumps else ())))

    def valid(self) -> Flag:
        """Whether the parameters are finite and within bounds. Verbs use it where traced values can't raise."""
        flags = [flag for _, flag, _ in self._param_flags()]
        return namespace(flags).asarray(flags, bool).all()

    def drift_at(self, t: Scalar, x: State) -> State:
        """The drift as written, shape `(dim,)`."""
        with explained("`drift`"):
            value = jnp.asarray(self.drift(t, x, self.params), x.dtype)
        if value.shape != (self.dim,) and (value.shape, self.dim) != ((), 1):
            raise ValueError(f"`drift` must return shape ({self.dim},), got {value.shape}.")
        return value.reshape(self.dim)

    def noise_at(self, t: Scalar, x: State) -> Noise:
        """The diffusion as a `(dim,)` diagonal or a `(dim, m)` matrix."""
        with explained("`diffusion`"):
            value = self.diffusion(t, x, self.params)
        value = jnp.asarray(value.as_matrix() if hasattr(value, "as_matrix") else value, x.dtype)
        if value.ndim > 2 or value.shape[:1] not in ((), (self.dim,)):
            raise ValueError(
                f"`diffusion` must return a scalar, shape ({self.dim},) or shape ({self.dim}, m), got {value.shape}."
            )
        return value if value.ndim else jnp.broadcast_to(value, (self.dim,))

    def covariance_at(self, t: Scalar, x: State) -> Float[Array, "dim dim"]:
        """B Bᵀ."""
        return covariance_of(self.noise_at(t, x))

    def ito_drift_at(self, t: Scalar, x: State) -> State:
        """The drift of the Itô form. A Stratonovich model gains ½ Σₖⱼ Bₖⱼ ∂ₖBᵢⱼ."""
        drift = self.drift_at(t, x)
        if self.calculus == "ito":
            return drift
        noise, slope = self.noise_at(t, x), jax.jacfwd(self.noise_at, 1)(t, x)
        return drift + 0.5 * (noise * jnp.diag(slope) if noise.ndim == 1 else jnp.sum(slope * noise.T[None], (1, 2)))

    def jump_rates_at(self, t: Scalar, x: State) -> Float[Array, " jumps"]:
        """Those that paths meet; see `Jumps.admitted`."""
        assert self.jumps is not None
        return self.jumps.admitted(self.jumps.rates(t, x, self.params), x, self.faces, self.rim.absorbing)

    def check_starts(self, t: Scalar, starts: Float[AnyArray, "... dim"]) -> None:
        """Refuse a known start with a fractional count or a negative rate."""
        if self.jumps is not None:
            params = self.checked_params()
            self.jumps.staged(self.dim, params).check_starts(t, starts.reshape(-1, self.dim), params)

    def as_diffusion(self) -> SDE:
        """The model with drift and noise that match the mean and covariance of its jumps, in their place."""
        if self.jumps is None:
            return self
        drift, diffusion = (_AsDiffusion(self._with(params=None), part) for part in range(2))
        return self._with(drift=drift, diffusion=diffusion, calculus="ito", jumps=None)

    def dynamics(self, discount: Field | None = None) -> Dynamics:
        """The checked model as a solve reads it, with a discount rate from `question.discount_rate`."""

        params = self.checked_params()
        jumps = self.jumps and self.jumps.staged(self.dim, params)

        def coefficients(t: Float[Array, ""], x: State, params: PyTree) -> tuple[Coefficients, Leaps | None]:
            model = self._with(params=params)
            rate = jnp.zeros((), x.dtype) if discount is None else discount(t, x, params)
            leaps = None if jumps is None else jumps.at(t, x, params, jumps.rule())
            return Coefficients(model.ito_drift_at(t, x), model.noise_at(t, x), rate), leaps

        program = trace(coefficients, np.zeros((), real_dtype()), np.zeros(self.dim, real_dtype()), params)
        return Dynamics(
            program=program.without_assertions(on=slice(2)),
            jumps=jumps,
            params=tuple(numbers(params)),
            boundary=self.rim,
            discounted=discount is not None,
            has_domain=bool(np.isfinite(self.faces).any()),
            limits_of_counts=self.domain if self.has_counts else None,
        )

    def checked_params(self) -> PyTree:
        """The parameters as arrays. Raises if one is known to be NaN or out of bounds."""
        self._check_params()
        return jax.tree.map(lambda p: np.asarray(p, real_dtype()) if isinstance(p, float) else p, self.params)

    def staged(self) -> SDE:
        """The checked model with its functions traced to `Program`s: the form in which verbs hand it to `jit`."""
        *_, params = args = self._arguments()
        if isinstance(self.drift, Program):
            return self
        drift = trace(lambda t, x, p: self._with(params=p).drift_at(t, x), *args)
        diffusion = trace(lambda t, x, p: self._with(params=p).noise_at(t, x), *args)
        jumps = self.jumps and self.jumps.staged(self.dim, params)
        return self._with(drift=drift, diffusion=diffusion, params=params, jumps=jumps)

    @property
    def programs(self) -> tuple[Program, Program]:
        """The drift and the diffusion of a staged model."""
        assert isinstance(self.drift, Program) and isinstance(self.diffusion, Program)
        return self.drift, self.diffusion

    def with_implied_faces(self) -> SDE:
        """The model with the faces of its roots and logarithms added to its domain."""
        if not self.has_roots:
            return self
        staged = self.staged()
        lower, upper = implied_faces(list(staged.programs), staged.params, np.array(self.domain)).tolist()
        check_has_faces(self.boundary, (lower, upper))
        return self._with(domain=(tuple(lower), tuple(upper)), has_roots=False)

    def unrolled(self) -> SDE:
        """The same process with the turns of each periodic variable counted, so that it moves on the whole line."""
        if not self.rim.periodic.any():
            return self
        lower, upper = map(tuple, self.faces.tolist())
        words = tuple(tuple(REFLECTING if word == PERIODIC else word for word in side) for side in self.boundary)
        drift, diffusion = (_Periodic(field, self.rim) for field in (self.drift, self.diffusion))
        return self._with(drift=drift, diffusion=diffusion, domain=(lower, upper), boundary=words)

    def for_paths(self) -> SDE:
        """The staged model for stepping, where a path may overshoot the edge of a root."""
        staged = self.staged()
        drift, diffusion = map(with_clamped_roots, staged.programs)
        return staged._with(drift=drift, diffusion=diffusion)

    def __repr__(self) -> str:
        return f"SDE({self.name or 'custom'}, dim={self.dim}, params={self.params})"

    def _arguments(self) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct, PyTree]:
        """The `(t, x, params)` on which its functions are traced."""
        t, x = (jax.ShapeDtypeStruct(shape, real_dtype()) for shape in ((), (self.dim,)))
        return t, x, self.checked_params()

    def _with(self, **fields: object) -> SDE:
        changed = copy.copy(self)
        for name, value in fields.items():
            object.__setattr__(changed, name, value)
        return changed

    def _param_flags(self) -> list[tuple[jax.tree_util.KeyPath, Flag, Interval]]:
        flags = []
        for (path, leaf), (low, high) in zip(jax.tree.leaves_with_path(self.params), self.limits, strict=True):
            if numbers(leaf) and not is_key(leaf):
                xp = namespace(leaf)
                value = xp.asarray(leaf)
                value = value if jnp.issubdtype(value.dtype, jnp.inexact) else value.astype(float)
                flags.append((path, xp.all(xp.isfinite(value) & (value >= low) & (value <= high)), (low, high)))
        return flags

    def _check_params(self) -> None:
        for path, flag, (low, high) in self._param_flags():
            if surely(~flag):
                within = f" and within its bounds [{low}, {high}]" if math.isfinite(min(-low, high)) else ""
                raise ValueError(f"The parameter params{jax.tree_util.keystr(path)} must be finite (not NaN){within}.")


class _Periodic(eqx.Module):
    """A function of `(t, x, params)` that is read within one period."""

    field: Field
    boundary: Boundary

    def __call__(self, t: Scalar, x: State, params: PyTree) -> object:
        return self.field(t, self.boundary.wrapped(x), params)


class _AsDiffusion(eqx.Module):
    """The drift (`part` 0) or the noise (1) of `SDE.as_diffusion`."""

    sde: SDE
    part: int = eqx.field(static=True)

    def __call__(self, t: Scalar, x: State, params: PyTree) -> Array:
        sde = self.sde._with(params=params)
        assert sde.jumps is not None
        return sde.jumps.as_diffusion(t, x, params, sde.ito_drift_at(t, x), sde.noise_at(t, x))[self.part]


def as_model(sde: object) -> SDE:
    """The first argument of a verb, with all its faces."""
    if not isinstance(sde, SDE):
        raise TypeError(f"`sde` must be a jd.SDE, got {sde!r:.80}.")
    return sde.with_implied_faces()


def _zero(t: Scalar, x: State, params: PyTree) -> State:
    return jnp.zeros_like(x)


def _as_pytree(function: Field | None, name: str) -> Field:
    function = _zero if function is None else function
    if not callable(function):
        raise TypeError(f"`{name}` must be a function of (t, x, params), got {function!r:.80}.")
    return as_pytree(function)


def _as_domain(domain: tuple[Side, Side] | None, dim: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    domain = (None, None) if domain is None else domain
    if not hasattr(domain, "__len__") or len(domain) != 2:
        raise ValueError(f"`domain` must be a pair (lower, upper) of fixed values, got {domain!r:.80}.")
    require_known(domain, ValueError("`domain` must be a pair (lower, upper) of fixed values, but it is traced."))

    def side(value: Side, default: float) -> tuple[float, ...]:
        filled = jax.tree.map(lambda v: default if v is None else v, value, is_leaf=lambda v: v is None)
        with jax.enable_x64(True):  # A face must not move with the precision that a verb computes in.
            return tuple(per_axis(filled, dim, "domain", finite=False).tolist())

    lower, upper = side(domain[0], -math.inf), side(domain[1], math.inf)
    if not np.all(np.less(lower, upper)):
        raise ValueError(f"`domain` needs lower < upper on every axis, got {lower} and {upper}.")
    return lower, upper
