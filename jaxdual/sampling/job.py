"""What `simulate` and `monte_carlo` hand to their compiled programs."""

import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, UInt32

from ..errors import AccuracyError
from ..model.sde import SDE
from ..precision import for_caller, in_float64
from ..tracing.program import Program
from ..tracing.tracers import is_eager
from .faces import in_domain
from .grid import Grid
from .stepper import Scheme
from .strata import Strata


class Job(eqx.Module):
    """A staged model, its starting points and the way to step it. A mean adds an `observable` and a discount `rate`."""

    sde: SDE
    scheme: Scheme
    grid: Grid
    seed: UInt32[Array, "2"]
    starts: Float[Array, "points dim"]
    shared: Bool[Array, ""]
    observable: Program | None = None
    rate: Program | None = None
    strata: Strata | None = None  # Without them, paths are independent.

    @property
    def reads_time(self) -> bool:
        return self.sde.varies or (self.rate is not None and self.rate.reads_first)

    @property
    def has_levels(self) -> bool:
        """Whether this is one level of a mean to a tolerance, which alone has strata."""
        return self.strata is not None

    def valid(self, points: Float[Array, "points dim"]) -> Bool[Array, " points"]:
        """Whether paths from each point can be trusted, as far as the arguments tell."""
        clock_serves = self.grid.ticks if self.reads_time else True
        return self.grid.ok & clock_serves & self.sde.valid() & in_domain(self.sde, points)

    def streams(self, firsts: Int[Array, " points"], numbers: Int[Array, " paths"]) -> Int[Array, " points*paths"]:
        """The Wiener path of each numbered path from each point, whose own streams begin at `firsts`."""
        return (jnp.where(self.shared, 0, firsts)[:, None] + numbers[None]).reshape(-1)

    def observe(self, states: Float[Array, "... dim"]) -> Float[Array, "... outputs"]:
        """The observable at each state, flattened."""
        observable = self.observable
        assert observable is not None
        values = jax.vmap(observable)(states.reshape(-1, self.sde.dim))
        return values.reshape(*states.shape[:-1], -1)

    def check_clock(self) -> None:
        """Raise if the model reads a time that is too coarsely rounded, unless the call is traced."""
        if self.reads_time and is_eager() and not self.grid.ticks:
            raise CoarseClock(
                f"The model depends on the time, and {self.grid.times.dtype} can't resolve a step near t = "
                f"{np.abs(self.grid.times).max():.6g}. Measure time from the start, or use a longer `dt`."
            )


class CoarseClock(AccuracyError):
    """The working precision can't tell the times of the steps apart."""


def with_fine_clock[**Arguments, Result](verb: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`verb`, run again in float64 if float32 can't resolve its clock. Other calls keep the speed of float32."""

    @functools.wraps(verb)
    def run(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
        try:
            return verb(*args, **options)
        except CoarseClock:
            pass
        return in_float64(lambda: for_caller(verb(*args, **options)))()

    return run
