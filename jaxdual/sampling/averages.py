"""Monte Carlo expectations, streamed: paths are reduced to a running mean and spread, one chunk at a time."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arguments import as_count, as_real, real_dtype
from ..errors import AccuracyError, is_traced, nan_unless
from ..program import Program, trace
from ..sde import SDE
from .grid import Grid, make_grid
from .noise import seed_of
from .paths import as_scheme, blow_up_message, staged
from .stepper import Scheme, as_starts, check_streams, chunk_size, in_domain, integrate


class MonteCarlo(eqx.Module):
    """A sampled expectation.

    Attributes:
        value: the mean over paths. Its axes are those of the starting points, then time, then the observable's.
        stderr: the standard error of `value`. It leaves out the bias of the time step.
        failed: for each starting point, the number of paths that blew up or on which the observable was not finite.
        ok: for each starting point, whether no path failed. Where it is false `value` and `stderr` are NaN.
        paths: the number of paths from each starting point.
    """

    value: Array
    stderr: Array
    failed: Array
    ok: Array
    paths: int = eqx.field(static=True)

    def __repr__(self) -> str:
        if is_traced(self) or not eqx.is_array(self.value):
            return f"MonteCarlo({self.paths} paths)"
        value, stderr = (
            np.array2string(np.asarray(a), threshold=6, edgeitems=2, formatter={"float_kind": form.format})
            for a, form in ((self.value, "{:.6g}"), (self.stderr, "{:.2g}"))
        )
        return f"MonteCarlo({value} ± {stderr}, {self.paths} paths{'' if np.all(self.ok) else ', some failed'})"


def monte_carlo(
    sde: SDE,
    f: Callable[[Array], Any],
    t: Any,
    x0: Any,
    *,
    key: Array,
    dt: Any,
    paths: int = 100_000,
    t0: Any = 0.0,
    discount: Any = None,
    shared: bool = False,
    solver: Any = None,
) -> MonteCarlo:
    """E[exp(−∫ discount ds) f(X_t) | X_t0 = x0] as a mean over the paths of `simulate`, with its standard error.

    Memory does not grow with `paths` or with the number of steps.

    Args:
        f: a function of one state `(dim,)` that returns an array of any shape. It need not be smooth.
        t: the end time, or a 1-D array of them in any order.
        x0: one point `(dim,)`, or a batch `(..., dim)`.
        dt: the longest step. The bias, in proportion to `dt`, is not part of the standard error.
        paths: how many paths leave each starting point.
        discount: a rate: a number, or a function of `(t, x, params)` that is integrated by the trapezoidal rule.
        shared, solver: as for `simulate`.

    Raises:
        AccuracyError: if a path blows up or `f` is not finite on one. Under `jit` or `vmap`, `ok` is false instead.

    Example:
        >>> sde = jd.models.ornstein_uhlenbeck()
        >>> mc = jd.monte_carlo(sde, lambda x: x[0], 1.0, 2.0, key=jax.random.key(0), paths=4000, dt=0.01)
        >>> bool(abs(mc.value - 2 / np.e) < 4 * mc.stderr)
        True
    """
    sde, scheme, seed = staged(sde), as_scheme(solver), seed_of(key)
    starts, count, ends, t0 = as_starts(sde, x0), as_count(paths, "paths", 2), as_real(t, "t"), as_real(t0, "t0")
    check_streams(starts.size // sde.dim * count)
    if ends.ndim > 1 or ends.size == 0 or t0.ndim:
        raise ValueError(f"`t` must be a number or a 1-D array, and `t0` a number; got {ends.shape} and {t0.shape}.")
    xp = jnp if is_traced(ends, t0) else np
    if xp is np and np.any(ends < t0):
        raise ValueError(f"`t` must not be before `t0` = {t0}, got {ends.min()}.")
    observable, rate = _programs(sde, f, discount)
    fixed = is_traced(sde, starts, seed, observable, rate, ends, t0)
    order = xp.argsort(ends.reshape(-1))
    grid = make_grid(xp.concatenate([t0[None], ends.reshape(-1)[order]]), dt, fixed=fixed)
    slots = xp.argsort(order).reshape(ends.shape)
    saves = ends.size * max(1, int(np.prod(observable.code.jaxpr.outvars[0].aval.shape)) // sde.dim)  # type: ignore[attr-defined]
    size = chunk_size(count, sde.dim, saves)
    group = max(1, chunk_size(starts.size // sde.dim * size, sde.dim, saves) // size)
    job = _Job(
        sde,
        scheme,
        grid,
        seed,
        observable,
        rate,
        np.asarray(bool(shared)),  # type: ignore[arg-type]
        count if fixed else np.asarray(count, np.int32),
    )
    value, stderr, failed, ok = _average(job, starts, slots, group, size)
    if not is_traced(ok) and not np.all(ok):
        message = blow_up_message(int(np.sum(failed)), count * ok.size)
        raise AccuracyError(f"{message} Paths on which `f` or the discount is not finite count too.")
    return MonteCarlo(value, stderr, failed, ok, count)


def _programs(sde: SDE, f: Any, discount: Any) -> tuple[Program, Program | None]:
    dtype = real_dtype()
    t, x = jax.ShapeDtypeStruct((), dtype), jax.ShapeDtypeStruct((sde.dim,), dtype)
    if not callable(f):
        raise TypeError(f"`f` must be a function of the state, got {f!r:.80}.")

    def rate(t: Array, x: Array, params: Any) -> Array:
        value = jnp.asarray(as_real(discount(t, x, params) if callable(discount) else discount, "discount"))
        if value.size != 1:
            raise ValueError(f"`discount` must give one number, got shape {value.shape}.")
        return value.reshape(())

    def observable(x: Array) -> Array:
        value = f(x)
        if isinstance(value, dict) or jnp.iscomplexobj(value := jnp.asarray(value)):
            raise TypeError("`f` must return one real array: stack its parts.")
        return value.astype(dtype)

    return trace(observable, x), None if discount is None else trace(rate, t, x, sde.params)


class _Job(eqx.Module):
    sde: SDE
    scheme: Scheme
    grid: Grid
    seed: Array
    observable: Program
    rate: Program | None
    shared: Array
    count: Any  # Fixed or not, as `Grid.total` is.

    def chunk(self, points: Array, offsets: Array, numbers: Array) -> tuple[Array, Array, Array]:
        """For each point, over the numbered paths that exist: the mean, the sum of squares about it, the failures."""
        streams = (jnp.where(self.shared, 0, offsets)[:, None] + numbers).reshape(-1)
        starts = jnp.repeat(points, len(numbers), 0)
        states, integral = integrate(self.sde, self.scheme, self.grid, self.seed, starts, streams, rate=self.rate)
        values = jax.vmap(jax.vmap(lambda x: self.observable(x).reshape(-1)))(states)
        values = values if integral is None else values * jnp.exp(-integral)[..., None]
        sound = jnp.isfinite(states).all((1, 2)) & jnp.isfinite(values).all((1, 2))
        live, values = numbers < self.count, values.reshape(len(points), len(numbers), -1)
        total = lambda terms: jnp.where(live[:, None], terms, 0).sum(1)
        mean = total(values) / live.sum().astype(values.dtype)
        return mean, total((values - mean[:, None]) ** 2), (live & ~sound.reshape(len(points), -1)).sum(1, jnp.int32)


@eqx.filter_jit
def _average(job: _Job, starts: Array, slots: Array, group: int, size: int) -> tuple[Array, Array, Array, Array]:
    batch, points, dtype = starts.shape[:-1], starts.reshape(-1, job.sde.dim), starts.dtype
    shape = (slots.size, *jax.eval_shape(job.observable, points[0]).shape)

    def run_group(rows: Array) -> tuple[Array, Array, Array]:
        def merge(chunk: Array, carry: Any) -> Any:  # The pairwise update of Chan, Golub and LeVeque.
            seen = jnp.asarray(chunk, jnp.int32) * size
            mean, squares, failed = job.chunk(points[rows], rows * job.count, seen + jnp.arange(size, dtype=jnp.int32))
            new, old, shift = jnp.minimum(size, job.count - seen).astype(dtype), seen.astype(dtype), mean - carry[0]
            share = new / (old + new)
            return carry[0] + share * shift, carry[1] + squares + old * share * shift**2, carry[2] + failed

        zeros = jnp.zeros((group, int(np.prod(shape))), dtype)
        return jax.lax.fori_loop(0, (job.count + size - 1) // size, merge, (zeros, zeros, jnp.zeros(group, jnp.int32)))

    rows = np.minimum(np.arange(-(-len(points) // group) * group, dtype=np.int32), len(points) - 1).reshape(-1, group)
    mean, squares, failed = (a.reshape(-1, *a.shape[2:])[: len(points)] for a in jax.lax.map(run_group, rows))
    ok = (failed == 0) & job.grid.ok & job.sde.valid() & in_domain(job.sde, points)
    count = jnp.asarray(job.count, dtype)

    def arrange(array: Array) -> Array:
        array = nan_unless(ok[:, None], array).reshape(-1, *shape)[:, slots]
        return array.reshape((*batch, *array.shape[1:]))

    return arrange(mean), arrange(jnp.sqrt(squares / count / (count - 1))), failed.reshape(batch), ok.reshape(batch)
