"""`expectation`, `moments` and `generator`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arguments import as_count, as_real, non_negative, per_axis
from ..errors import is_traced
from ..precision import in_float64, kept_exact
from ..sde import SDE
from . import candidates, planner
from .derivatives import known_values
from .generator import Generator, in_hermite_basis
from .lattice import Lattice
from .plan import Plan, SteppedPlan
from .problem import pose
from .reading import read
from .results import Expansion, Expectation, Moments
from .series import BASES
from .task import Task


@in_float64
def expectation(
    sde: SDE,
    f: Callable[[Array], Any],
    t: Any,
    *,
    t0: Any = 0.0,
    center: Any = 0.0,
    radius: Any = 1.0,
    rtol: Any = 1e-4,
    atol: Any = None,
    discount: Any = None,
    basis: str | None = None,
    order: int | None = None,
    truncation: str | None = None,
    width: Any = None,
    plan: Plan | None = None,
    local: bool = False,
) -> Expectation:
    """u(x) = E[exp(−∫ r ds) f(X_t) | X_t0 = x] for every x of a region, from the backward Kolmogorov equation.

    A value that comes back is estimated to lie within `atol + rtol * (largest |u| on the region)` of the truth.

    Args:
        f: the observable, a function of `x` of shape `(dim,)` that returns a number, an array or a list.
        t: the end time, or a 1-D array of them. `jnp.inf` gives the stationary expectation.
        center, radius: the region, a ball or with a radius for each axis an ellipsoid, cut to the model's domain.
        rtol, atol: the tolerance. `atol` defaults to rounding error at the scale of `f`; `rtol=None` lifts the check.
        discount: the rate r, a number or a function of `(t, x, params)`.
        basis, order: `"monomial"` (equations (11) to (14) of Sugishita and Ohkubo), `"hermite"` or `"legendre"`, and
            its order. What is left out is searched for.
        truncation: `"axis"` bounds each exponent, `"total"` their sum, and `"reach"` keeps what `f` leads to.
        width: of the Hermite basis.
        plan: `u.plan` of a similar problem, to solve once without a search.
        local: take the model as meant only where its paths mostly go, and skip the test for explosions and infinite
            moments far from there.

    Returns:
        `u`, where `u(x)` has the shape of the points, then of `t`, then of `f`.

    Raises:
        AccuracyError: if the tolerance can't be met. Under `jit` or `vmap`, `u.ok` is false and values are NaN.

    Example:
        >>> u = jd.expectation(jd.models.ornstein_uhlenbeck(), lambda x: x[0] ** 2, 1.0, radius=2.0)
        >>> round(float(u(2.0)), 6)
        0.973673
    """
    options = rtol, atol, basis, order, truncation, width, plan, local
    return _answer(Expectation, sde, f, t, t0, center, radius, discount, *options)


@in_float64
def moments(
    sde: SDE,
    t: Any,
    *,
    t0: Any = 0.0,
    center: Any = 0.0,
    radius: Any = 1.0,
    rtol: Any = 1e-4,
    atol: Any = None,
    basis: str | None = None,
    order: int | None = None,
    truncation: str | None = None,
    width: Any = None,
    plan: Plan | None = None,
    local: bool = False,
) -> Moments:
    """The mean and covariance of X_t given X_t0 = x, in one solve. The options and failures are `expectation`'s.

    `m(x)` returns the mean, shape `(..., dim)`, and the covariance, `(..., dim, dim)`, with a time axis after those of
    the points if `t` is an array. The tolerance holds for the covariance itself.

    Example:
        >>> mean, covariance = jd.moments(jd.models.ornstein_uhlenbeck(), 1.0)(0.5)
        >>> round(float(mean[0]), 6), round(float(covariance[0, 0]), 6)
        (0.18394, 0.432332)
    """

    def powers(x: Array) -> Array:
        y, (i, j) = x - known_values(per_axis(center, len(x), "center")), np.triu_indices(len(x))
        return jnp.concatenate([y, y[i] * y[j]])

    center = known_values(as_real(center, "center"))
    options = rtol, atol, basis, order, truncation, width, plan, local
    return _answer(Moments, sde, powers, t, t0, center, radius, None, *options)


def generator(
    sde: SDE, order: int, *, truncation: str = "axis", center: Any = 0.0, width: Any = 0.0, t: Any = 0.0
) -> Generator:
    """The matrix of the dual equation of a polynomial model at time `t`: equation (13) of Sugishita and Ohkubo.

    The basis is the powers of x − center. With a `width` w it is the monic Hermite polynomials wⁿ Heₙ((x − center)/w),
    which those are at width 0. `truncation` bounds each exponent (`"axis"`) or their sum (`"total"`) by `order`.

    Example:
        >>> jd.generator(jd.models.ornstein_uhlenbeck(), order=2).dense().tolist()
        [[0.0, 0.0, 1.0], [0.0, -1.0, 0.0], [0.0, 0.0, -2.0]]
    """
    _choice(truncation, "truncation", ("axis", "total"))
    problem, _ = pose(sde, lambda x: 0.0, t, t, np.clip(0.0, *sde.domain), 1.0, None)
    lattice = Lattice(sde.dim, as_count(order, "order", 0), truncation)
    reading = read(problem, per_axis(center, sde.dim, "center"))
    if reading.not_polynomial:
        raise ValueError(f"`sde` has no polynomial generator: {reading.not_polynomial}.")
    stencil, values = reading.generator  # type: ignore[misc]
    width = per_axis(width, sde.dim, "width")
    if is_traced(width) or width.any():
        stencil, values = in_hermite_basis(stencil, values, width)
    return Generator(jnp.asarray(values), stencil, lattice, False)


def _answer(
    kind: type[Expansion],
    sde: SDE,
    f: Callable[[Array], Any],
    t: Any,
    t0: Any,
    center: Any,
    radius: Any,
    discount: Any,
    rtol: Any,
    atol: Any,
    basis: str | None,
    order: int | None,
    truncation: str | None,
    width: Any,
    plan: Plan | None,
    local: bool,
) -> Any:
    problem, shape = pose(sde, f, t, t0, center, radius, discount)
    rtol, atol = (None if v is None else non_negative(v, name) for v, name in ((rtol, "rtol"), (atol, "atol")))
    _choice(basis, "basis", (None, *BASES))
    _choice(
        truncation,
        "truncation",
        {"legendre": (None, "axis"), "hermite": (None, "axis", "total")}.get(
            str(basis), (None, "axis", "total", "reach")
        ),
    )
    if width is not None:
        width = per_axis(width, sde.dim, "width")
        if is_traced(width, center) or np.any(width <= 0) or basis not in (None, "hermite"):
            raise ValueError("`width` must be positive and not traced, and belongs to the Hermite basis.")
    wishes = candidates.Wishes(basis, None if order is None else as_count(order, "order", 0), truncation, width)
    task = Task(problem, kind, shape, rtol, atol, local, known_values(sde.valid()))
    if plan is not None:
        if (
            not isinstance(plan, Plan)
            or plan.lattice.dim != sde.dim
            or any(w is not None for w in dataclasses.astuple(wishes))
        ):
            raise ValueError("`plan` must be `u.plan` for a model of the same dimension, without `basis` or `order`.")
        projected = isinstance(plan, SteppedPlan) and plan.projected
        if reason := task.reading.not_smooth if projected else candidates.obstacle(task, plan.basis):
            raise ValueError(f"`plan` doesn't suit this problem: {reason}.")
        if plan.closes and rtol is not None and task.closure is None:
            plan = None  # It was made where a coefficient is 0, and says nothing of this problem.
    if _under_a_transformation(task):
        return task.attempt(plan or candidates.fixed(task, wishes)).result
    search = planner.Search(task)
    return kept_exact(search.follow(plan)) if plan else search.run(wishes)


def _under_a_transformation(task: Task) -> bool:
    """Whether values are unknown. Inside `jit` even an operation on constants is only recorded."""
    return is_traced(task.known, task.rtol, task.atol, task.valid, jnp.add(False, False))


def _choice(value: Any, name: str, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {choices}, got {value!r}.")
