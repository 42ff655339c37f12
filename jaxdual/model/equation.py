"""The backward Kolmogorov equation ∂u/∂t = L†u with u = f at the end: equations (8) to (10) of Sugishita and Ohkubo."""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
from numpy.typing import ArrayLike

from ..arguments import per_axis
from ..arrays import AnyArray, Scalar, fetched, namespace, real_dtype, surely
from ..pytrees import Struct
from ..tracing.tracers import either, known_values, without_derivatives
from .dynamics import Dynamics, State
from .question import Discount, Observable, discount_rate, start_and_ends, trace_observable
from .region import Region, Vector
from .sde import SDE, as_model
from .spread import small_distance

_SAMPLE_TIMES = np.linspace(0, 1, 17) ** 1.1  # They are unevenly spaced, so that no period hides between them.


class BackwardEquation(Struct):
    """A model, an observable, the times and the starting points, checked and traced.

    The radius of `region` also sets the scale of each variable. So along the `fixed_axes`, where the caller's radius
    is 0, it is a share of the paths' own spread.
    """

    dynamics: Dynamics
    observable: Any  # a `Program` that returns a flat vector, or None where only the model matters
    t0: Float[AnyArray, ""]
    times: Float[AnyArray, " times"]
    clock_error: Float[AnyArray, ""]  # how far rounding may have moved the times, as a share of the time elapsed
    region: Region
    finite: tuple[bool, ...] = eqx.field(static=True)  # for each time; all true if they are traced
    fixed_axes: tuple[int, ...] = eqx.field(static=True, default=())
    task: Any = None  # a `bases.task.Task`, if something else than the expectation of `observable` is wanted

    @property
    def starts(self) -> Region:
        """The region as the caller asked for it."""
        if not self.fixed_axes:
            return self.region
        radius = namespace(self.region).where(np.isin(np.arange(self.dim), self.fixed_axes), 0, self.region.radius)
        return dataclasses.replace(self.region, radius=radius)

    @property
    def is_point(self) -> bool:
        """Whether there is only one start."""
        return len(self.fixed_axes) == self.dim

    @property
    def dim(self) -> int:
        return self.region.dim

    @property
    def outputs(self) -> int:
        """How many numbers the observable returns."""
        return self.observable.output_shapes.size

    @property
    def varies(self) -> bool:
        """Whether the model reads the time."""
        return self.dynamics.varies

    @property
    def stationary(self) -> bool:
        """Whether one of the times is infinite."""
        return not all(self.finite)

    @property
    def horizon(self) -> Float[Array, ""]:
        """The longest time from the start to an end."""
        return self.times.max() - self.t0

    def bare(self) -> BackwardEquation:
        """Without the observable and the earlier times, so that what is compiled for it serves any of them."""
        last = namespace(self.times).max(self.times, keepdims=True)
        return dataclasses.replace(self, observable=None, task=None, times=last, finite=(not self.stationary,))

    def sample_times(self) -> Float[AnyArray, " samples"]:
        """Times at which to read the model."""
        return self.t0 + _SAMPLE_TIMES.astype(self.t0.dtype) * self.horizon if self.varies else self.t0[None]

    def drift_jacobian(self, t: Scalar, x: State) -> Float[Array, "dim dim"]:
        return self.dynamics.drift_jacobian(t, x, self.region.radius)


def pose(
    sde: SDE,
    f: Observable,
    t: ArrayLike,
    *,
    t0: ArrayLike = 0.0,
    center: ArrayLike = 0.0,
    radius: ArrayLike = 1.0,
    discount: Discount = None,
) -> tuple[BackwardEquation, tuple[int, ...]]:
    """The equation for the arguments of `jd.expectation`, and the shape of its solution at one point."""
    sde, (start, ends) = as_model(sde), start_and_ends(t0, t, finite=False)
    observable, shape = trace_observable(f, sde.dim)
    dynamics = sde.dynamics(discount_rate(discount))
    start, times, clock_error = _clock(start, ends.reshape(-1), dynamics.varies)
    equation = BackwardEquation(
        dynamics=dynamics,
        observable=observable.without_assertions(on=slice(1)),
        t0=start,
        times=times,
        clock_error=clock_error,
        region=_region(sde, center, radius),
        finite=tuple((~surely(ends == np.inf)).reshape(-1).tolist()),
    )
    is_discounted_for_ever = dynamics.discounted and not dynamics.boundary.absorbing.any()
    if equation.stationary and (dynamics.varies or is_discounted_for_ever):
        raise ValueError(
            "`t=inf` needs a model that doesn't depend on time, and no `discount` unless a face is absorbing."
        )
    center = equation.region.clipped(equation.region.center)
    # A region of counts holds the whole numbers within it, wherever its centre is.
    is_rounded = sde.has_counts & ~surely(equation.region.radius == 0)
    sde.check_starts(start, namespace(center).where(is_rounded, center.round(), center))
    if fixed_axes := tuple(np.flatnonzero(surely(equation.region.radius == 0)).tolist()):
        region = equation.region
        radius = namespace(region, scale := neighbourhood(equation)).where(region.radius > 0, region.radius, scale)
        equation = dataclasses.replace(
            equation, region=dataclasses.replace(region, radius=radius), fixed_axes=fixed_axes
        )
    return equation, ends.shape + shape


def neighbourhood(equation: BackwardEquation) -> Vector:
    """For each variable, a distance from the region's centre that is small beside the spread of the paths."""
    center = equation.region.clipped(equation.region.center)
    return fetched(
        small_distance(*known_values((equation.dynamics, equation.sample_times(), equation.horizon, center)))
    )


def _clock(t0: AnyArray, times: AnyArray, varies: bool) -> tuple[AnyArray, AnyArray, AnyArray]:
    """The start, the end times and `clock_error`. Time starts at 0 for a model that doesn't read it."""
    dtype = real_dtype()
    rounding = np.finfo(dtype).eps / 2 * abs(t0.astype(dtype))  # It matters only with a start far from 0.

    def known(t0: np.ndarray, times: np.ndarray) -> tuple[AnyArray, AnyArray]:
        """These are subtracted before they are rounded. A model that reads the time still sees it rounded."""
        elapsed = (times.astype(float) - t0).astype(dtype)
        return elapsed, varies * (rounding / np.where(elapsed > 0, elapsed, np.inf)).max()

    def traced(t0: AnyArray, times: AnyArray) -> tuple[AnyArray, AnyArray]:
        """An end that equals the start may have been rounded to it, and is judged as if a unit of time had passed."""
        elapsed = (times.astype(dtype) - t0.astype(dtype)) - (t0 - t0.astype(dtype)).astype(dtype)
        return elapsed, (rounding / jnp.where(elapsed > 0, elapsed, 1)).max()

    elapsed, error = either(known, traced)(t0, times)
    error = without_derivatives(error.astype(dtype))
    return (t0.astype(dtype), times.astype(dtype), error) if varies else (np.zeros((), dtype), elapsed, error)


def _region(sde: SDE, center: ArrayLike, radius: ArrayLike) -> Region:
    lower, upper = sde.faces.astype(real_dtype())
    region = Region(per_axis(center, sde.dim, "center"), per_axis(radius, sde.dim, "radius"), lower, upper)
    if surely(region.radius < 0).any():
        raise ValueError(f"`radius` must not be negative, got {region.radius}.")
    if surely(~region.contains(region.clipped(region.center))):
        raise ValueError(
            f"The starts lie outside the domain: the region about `center` {region.center} with `radius` "
            f"{region.radius} misses the domain {sde.domain}."
        )
    return region
