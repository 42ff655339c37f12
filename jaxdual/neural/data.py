"""Training data: paths that each have their own parameters."""

from collections.abc import Mapping, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from ..arguments import as_real
from ..arrays import AnyArray, Scalar
from ..errors import AccuracyError
from ..model.region import Points
from ..model.sde import SDE
from ..sampling.grid import Grid, make_grid
from ..sampling.paths import blow_up_message
from ..sampling.stepper import EULER, integrate
from ..tracing.program import Program

Prior = dict[str, tuple[AnyArray, AnyArray]]  # the ends of each parameter's range
Draws = Mapping[str, Float[AnyArray, "paths ..."]]  # each path's parameters

_MOST_PARTS = 256  # steps in one gap between observations


def as_prior(sde: SDE, prior: Mapping[str, Sequence[ArrayLike]]) -> Prior:
    """`{name: (low, high)}` with ends shaped like the parameter, checked against the model."""
    if not isinstance(prior, Mapping) or not prior:
        raise ValueError(f'`prior` must name at least one parameter, as in {{"rate": (0.5, 2.0)}}; got {prior!r:.80}.')
    ranges: Prior = {}
    for name, ends in sorted(prior.items()):
        if not hasattr(ends, "__len__") or len(ends) != 2:
            raise ValueError(f"`prior` must give {name!r} a pair (low, high), got {ends!r:.80}.")
        low, high = (as_real(end, f"prior[{name!r}]") for end in ends)
        if not np.all(low < high):
            raise ValueError(f"The `prior` range of {name!r} is empty: it needs low < high, got {ends}.")
        sde.replace(**{name: low}).replace(**{name: high})
        shape = np.shape(sde.params[name] if isinstance(sde.params, Mapping) else getattr(sde.params, name))
        if {low.shape, high.shape} - {(), shape}:
            raise ValueError(f"The `prior` ends of {name!r} must be numbers or have the parameter's shape {shape}.")
        ranges[name] = np.full(shape, low), np.full(shape, high)
    return ranges


class _Setting(eqx.Module):
    values: Draws

    def __call__(self, sde: SDE) -> SDE:
        return sde.replace(**self.values)


class Source(eqx.Module):
    """Draws paths at `times` by Euler–Maruyama, or from an exact `solution(t, w, x0, params)`."""

    sde: SDE
    times: Float[AnyArray, " times"]
    seed: Array
    solution: Program | None
    wiener: SDE | None

    def draw(self, params: Draws, starts: Points, streams: Int[AnyArray, " paths"], dt: Scalar) -> np.ndarray:
        """Paths `(count, len(times), dim)`, which may hold NaN."""
        return np.asarray(_draw(self, make_grid(self.times, dt, fixed=False), _Setting(params), starts, streams))

    def choose_step(self, params: Draws, starts: Points, streams: Int[AnyArray, " paths"]) -> float:
        """A step over which a trial path moves by at most a tenth of its own spread, in the root mean square."""
        gap = float(np.diff(self.times).mean())
        for parts in (4, 32, _MOST_PARTS):
            paths = self.draw(params, starts, streams, gap / parts)
            if np.isfinite(paths).all():
                squared_move = np.mean(np.diff(paths, axis=1) ** 2, (0, 1)) / np.maximum(paths.var((0, 1)), 1e-30)
                return gap / np.clip(np.ceil(100 * squared_move.max()), parts, _MOST_PARTS)
        return gap / _MOST_PARTS


def check_finite(sde: SDE, paths: np.ndarray) -> np.ndarray:
    """Dropping failed paths would change the prior, so they stop the training."""
    if failed := int((~np.isfinite(paths).all((1, 2))).sum()):
        raise AccuracyError(f"{blow_up_message(sde, failed, len(paths))} A narrower `prior` may avoid it.")
    return paths


@eqx.filter_jit
def _draw(source: Source, grid: Grid, setting: _Setting, starts: Points, streams: Int[AnyArray, " paths"]) -> Array:
    if source.wiener is None or source.solution is None:
        later, _ = integrate(source.sde, EULER, grid, source.seed, starts, streams, vary=setting)
    else:
        solution = source.solution
        noise, _ = integrate(
            source.wiener, EULER, grid, source.seed, jnp.zeros((len(starts), source.wiener.dim)), streams
        )
        path = lambda w, x0, one: jax.vmap(solution, (0, 0, None, None))(grid.times[1:], w, x0, one(source.sde).params)
        later = jax.vmap(path)(noise, starts, setting).reshape(len(starts), -1, source.sde.dim)
    return jnp.concatenate([starts[:, None], later], 1)
