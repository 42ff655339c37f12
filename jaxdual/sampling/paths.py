"""Sample paths."""

import math
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike
lazy import diffrax

from .. import loops
from ..arguments import as_count
from ..arrays import AnyArray, fetched, namespace, real_dtype, surely
from ..errors import nan_unless
from ..model.question import unrounded
from ..model.sde import SDE, as_model
from ..tracing import inlining, tracers
from .derivatives import guard_derivatives, refusing_derivatives
from .events import MOST_EVENTS
from .grid import Grid, check_times, make_grid
from .job import Job, with_fine_clock
from .layout import chunk_size
from .noise import seed_of
from .stepper import EULER, Scheme, as_starts, check_streams, integrate
from .strata import SEGMENTS
lazy from .solvers import diffrax_scheme

MAX_VALUES = 2 * 10**9  # in all paths, which is 16 GB
_TICKS = 1000  # into which the clock must cut the whole time of an exact path


@with_fine_clock
def simulate(
    sde: SDE,
    x0: ArrayLike,
    ts: ArrayLike,
    *,
    key: Array,
    dt: ArrayLike | None = None,
    paths: int | None = None,
    shared: bool = False,
    solver: diffrax.AbstractSolver | None = None,
) -> Array:
    """Paths of the model from `x0` at time `ts[0]`, saved at the times `ts`.

    The default is Euler–Maruyama, X ← X + a(t, X) h + B(t, X) √h Z with the Itô drift a, of weak order 1 and strong
    order ½. Each interval of `ts` is cut into equal steps h ≤ `dt`. Paths stay in the model's domain. The noise
    depends only on the key and on the numbers of the path and the step, so one key drives any parameters alike.

    A model that only jumps is drawn exactly, by Gillespie's method. Beside a drift or a noise, any number of jumps
    follow each step, with the rates of the state that each starts from.

    Args:
        x0: one point `(dim,)`, or a batch `(..., dim)`.
        ts: increasing times, which need not be evenly spaced.
        dt: the longest step. Check it by halving it. A model that only jumps needs none.
        paths: how many paths leave each starting point. `None` gives one, and leaves that axis out.
        shared: drive every starting point with the same Wiener paths.
        solver: a diffrax solver to use in place of Euler–Maruyama. The drift is converted to its calculus.

    Returns:
        Shape `(..., paths, len(ts), dim)`, with `x0` at the first time. A path that blows up is NaN from there on.

    Raises:
        AccuracyError: for a derivative that would miss a term: a first derivative where paths cross a jump in the drift
            or the noise, or a second one where they cross a kink or meet a face. Under `jit` or `vmap` it is NaN.
            Any derivative of a model with a `jd.Jump` is refused.

    Warns:
        RuntimeWarning: with the number of paths that blew up. Under `jit` or `vmap` there is only the NaN.

    Example:
        >>> sde = jd.models.ornstein_uhlenbeck()
        >>> jd.simulate(sde, 1.0, [0.0, 0.5, 2.0], key=jax.random.key(0), paths=100, dt=0.01).shape
        (100, 3, 1)
    """
    sde, scheme, seed = as_model(sde).for_paths(), as_scheme(solver), seed_of(key)
    times = check_times(unrounded(ts, "ts"))
    starts = as_starts(sde, x0, times[0])
    if dt is None and not sde.is_pure_jump:
        raise TypeError("`simulate` needs `dt`, the longest step, for a model with a drift or a noise.")
    count = 1 if paths is None else as_count(paths, "paths")
    if (values := starts.size * count * len(times)) > MAX_VALUES:
        raise ValueError(
            f"The paths would hold {values:.3g} numbers, and the limit is 2e9: jd.monte_carlo stores none."
        )
    check_streams(starts.size // sde.dim * count)
    traced = tracers.is_traced(sde, starts, seed, times, dt)
    grid = grid_for(sde, times, dt, traced)
    job = Job(sde, scheme, grid, seed, starts.reshape(-1, sde.dim), np.asarray(bool(shared)))  # type: ignore[arg-type]
    job = refusing_derivatives(job) if sde.jumps and traced else job
    job.check_clock()
    shape = (*starts.shape[:-1], *([] if paths is None else [count]))
    states, failed = _simulate(job, shape)
    if surely(fetched(failed) > 0):
        warnings.warn(
            blow_up_message(sde, int(failed), math.prod(shape)) + " They hold NaN.", RuntimeWarning, stacklevel=3
        )
    return guard_derivatives(job, count, states) if traced else states


def as_scheme(solver: diffrax.AbstractSolver | None) -> Scheme:
    """Euler–Maruyama, or a diffrax solver."""
    return EULER if solver is None else diffrax_scheme(solver)


def grid_for(sde: SDE, times: AnyArray, dt: ArrayLike | None, traced: bool) -> Grid:
    """Exact paths take no steps, so theirs only says how finely the clock must tick."""
    if sde.is_pure_jump or dt is None:
        span = times[-1] - times[0]
        return make_grid(
            times, namespace(span).where(span > 0, span / (_TICKS if sde.is_pure_jump else SEGMENTS), 1), fixed=False
        )
    return make_grid(times, dt, fixed=traced)


def blow_up_message(sde: SDE, failed: int, count: int) -> str:
    """What happened, and what to try."""
    if sde.is_pure_jump:
        return (
            f"{failed} of {count} paths blew up: the model explodes, or a rate is undefined, or a path has over "
            f"{MOST_EVENTS[real_dtype().name]:.0e} jumps between two times. For large counts, use `langevin=True`."
        )
    return (
        f"{failed} of {count} paths blew up. Try a smaller `dt`; if that does not help, the model explodes, or is "
        "undefined somewhere that paths reach and needs a `domain`."
    )


@inlining.filter_jit
def _simulate(job: Job, shape: tuple[int, ...]) -> tuple[Array, Array]:
    sde, starts, total, saves = job.sde, job.starts, math.prod(shape), len(job.grid.times)
    count, size = total // len(starts), min(chunk_size(total, sde.dim, saves), total)

    def fill(chunk: Array, states: Array) -> Array:
        # The last chunk overlaps its neighbour.
        first = jnp.minimum(jnp.asarray(chunk, jnp.int32) * size, total - size)
        numbers = first + jnp.arange(size, dtype=jnp.int32)
        points = starts[numbers // count]
        rows = points[:, None]
        if saves > 1:
            streams = jnp.where(job.shared, numbers % count, numbers)
            later, _ = integrate(sde, job.scheme, job.grid, job.seed, points, streams)
            rows = jnp.concatenate([rows, later], 1)
        rows = nan_unless(job.valid(points)[:, None, None], rows)
        return jax.lax.dynamic_update_slice_in_dim(states, rows, first, 0)

    states = loops.fori_loop(
        0,
        -(-total // size),
        fill,
        jnp.zeros((total, saves, sde.dim), starts.dtype),
    )
    return states.reshape(*shape, saves, sde.dim), jnp.isnan(states[:, -1]).any(-1).sum()
