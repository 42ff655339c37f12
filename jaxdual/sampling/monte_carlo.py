"""`jd.monte_carlo`."""

import math

import numpy as np
from jax import Array
from numpy.typing import ArrayLike
lazy import diffrax

from ..arguments import as_count, non_negative
from ..arrays import fetched, namespace, real_dtype, surely
from ..budget import Budget
from ..errors import AccuracyError
from ..model.question import Discount, Observable, discount_rate, start_and_ends, trace_observable
from ..model.sde import SDE, as_model
from ..tracing import tracers
from ..tracing.program import trace
from ..tracing.tracers import is_eager
from .averages import average, explain, share_out
from .derivatives import guard_derivatives, refusing_derivatives
from .exact_mean import exact_to_tolerance
from .job import Job, with_fine_clock
from .levels import Target, to_tolerance
from .noise import seed_of
from .paths import as_scheme, grid_for
from .result import MonteCarlo
from .stepper import as_starts, check_streams
from .tally import FEWEST_PATHS

_DEFAULT_PATHS, _DEFAULT_RTOL = 100_000, 1e-2
_WORK = 20.0  # see `jaxdual.budget`


@with_fine_clock
def monte_carlo(
    sde: SDE,
    f: Observable,
    t: ArrayLike,
    x0: ArrayLike,
    *,
    key: Array,
    dt: ArrayLike | None = None,
    paths: int | None = None,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    t0: ArrayLike = 0.0,
    discount: Discount = None,
    shared: bool = False,
    solver: diffrax.AbstractSolver | None = None,
    effort: float = 1.0,
) -> MonteCarlo:
    """E[exp(−∫ discount ds) f(X_t) | X_t0 = x0] as a mean over the paths of `simulate`, with a bound on its error.

    The bound covers the noise and the bias of the step. Without `dt`, steps and paths are chosen so that it is within
    `atol + rtol * |value|`, by several levels of steps and an extrapolation. With `dt`, the bias is measured on extra
    paths that are stepped with both `dt` and `dt / 4`. Memory does not grow with the paths or with the steps.
    A model that only jumps has exact paths: it needs no `dt`, and its mean has no bias.

    Args:
        f: a function of one state `(dim,)` that returns an array of any shape. It need not be smooth.
        t: the end time, or a 1-D array of them in any order.
        x0: one point `(dim,)`, or a batch `(..., dim)`.
        rtol, atol: the tolerance, by default 1e-2 and 0. `rtol` is relative to the largest value over the starts.
        dt, paths: in place of a tolerance, the longest step, and how many paths leave each start (100,000 by
            default). `jit`, `vmap` and derivatives need them.
        effort: multiplies the work that may go into meeting the tolerance.
        discount: a rate: a number, or a function of `(t, x, params)` that is integrated by the trapezoidal rule.
        shared, solver: as for `simulate`.

    Raises:
        AccuracyError: if a path blows up or `f` is not finite on one, if the step is unstable, if a few paths carry
            the mean, or if the tolerance takes too much work. Under `jit` or `vmap`, `ok` is false and the value is NaN
            instead. Derivatives are refused as in `simulate`, and for jumps and kinks in `f` and `discount` too.

    Example:
        >>> sde = jd.models.ornstein_uhlenbeck()
        >>> mc = jd.monte_carlo(sde, lambda x: x[0], 1.0, 2.0, key=jax.random.key(0), rtol=0.02)
        >>> bool(abs(mc.value - 2 / np.e) < mc.error)
        True
    """
    sde, scheme, seed = as_model(sde).for_paths(), as_scheme(solver), seed_of(key)
    (start, ends), (observable, shape) = start_and_ends(t0, t, finite=True), trace_observable(f, sde.dim)
    starts, count = as_starts(sde, x0, start), as_count(_DEFAULT_PATHS if paths is None else paths, "paths", 2)
    batch, points = starts.shape[:-1], starts.reshape(-1, sde.dim)
    check_streams(len(points) * count)
    rate = discount_rate(discount)
    rate = rate and trace(rate, np.zeros((), real_dtype()), np.zeros(sde.dim, real_dtype()), sde.params)
    traced = tracers.is_traced(sde, starts, seed, observable, rate, start, ends, dt)
    is_known = not traced and is_eager()
    is_counted = sde.is_pure_jump and rtol is None and atol is None and (paths is not None or not is_known)
    target = None if is_counted else _target(dt, paths, rtol, atol, is_known)

    xp = namespace(start, ends)
    order = xp.argsort(ends.reshape(-1))
    times = xp.concatenate([start[None], ends.reshape(-1)[order]])
    grid = grid_for(sde, times, dt, traced)
    job = Job(sde, scheme, grid, seed, points, np.asarray(bool(shared)), observable, rate)  # type: ignore[arg-type]
    job = refusing_derivatives(job) if sde.jumps and traced else job
    job.check_clock()

    slots = xp.argsort(order).reshape(ends.shape)
    if target is not None:
        budget = Budget.of(_WORK, effort)
        with budget.shown():
            return (exact_to_tolerance if sde.is_pure_jump else to_tolerance)(job, target, budget, slots, batch, shape)
    found, verdict = average(job, share_out(job, count, math.prod(shape), traced), slots, batch, shape)
    if surely(~fetched(verdict.ok)).any():
        raise AccuracyError(explain(job, verdict, max(count, FEWEST_PATHS)))
    value, stderr = (
        guard_derivatives(job, count, (found.value, found.stderr)) if traced else (found.value, found.stderr)
    )
    return MonteCarlo(value, found.error, stderr, found.bias, verdict.failed, verdict.ok, count)


def _target(
    dt: ArrayLike | None, paths: int | None, rtol: ArrayLike | None, atol: ArrayLike | None, is_known: bool
) -> Target | None:
    """The tolerance, unless the caller has chosen the step."""
    if dt is not None:
        if rtol is not None or atol is not None:
            raise ValueError("Give either `dt` or a tolerance: with `rtol` or `atol` the steps are chosen for you.")
        return None
    if paths is not None:
        raise ValueError(
            "`paths` needs `dt`, and no tolerance. Leave both out to have them chosen for `rtol` and `atol`."
        )
    if not is_known:
        raise ValueError("Under `jit`, `vmap` or a derivative, steps can't be tried out: give `dt` and `paths`.")
    relative = _DEFAULT_RTOL if rtol is None and atol is None else rtol or 0.0
    target = Target(float(non_negative(relative, "rtol")), float(non_negative(atol or 0.0, "atol")))
    if not any(target):
        raise ValueError("`rtol` or `atol` must be positive.")
    return target
