"""A solution that knows its error, and gives a value only where that meets the tolerance."""

import dataclasses
import math
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, PyTree
from numpy.typing import ArrayLike

from .. import loops
from ..analysis.doubts import Doubts
from ..analysis.facts import Facts
from ..arguments import as_points
from ..arrays import AnyArray, Flag, each, fetched, is_single, namespace, on_host, surely, when
from ..bases import basis_of
from ..bases.plan import Placement, Plan, frozen
from ..bases.series import Series
from ..errors import AccuracyError, float64_advice, nan_unless
from ..model.region import Points, Region
from ..precision import for_caller, in_float64
from ..pytrees import Struct
from ..tracing import inlining, tracers
from ..tracing.tracers import either, known_values, without_derivatives
from . import slopes
from .tolerance import DEFAULT_RTOL, SAFETY

Outputs = Float[Array, "*points outputs"]  # flat: times, then the numbers at one time
Reader = Callable[["Expansion", Points], tuple[Outputs, Bool[AnyArray, " points"]]]

BLOCK = 2**21  # numbers that an evaluation holds at once, which is 16 MB
# The default `atol`, as a share of the size of `f`: rounding, with room for it to grow.
ROUNDING = {name: float(np.finfo(name).eps) ** 0.75 for name in ("float32", "float64")}
_PROBES_PER_ORDER, _FEWEST_PROBES = 8, 128  # in 2 dimensions. An error has about as many ripples as the order.
_MOST_IN_NUMPY = BLOCK // 8  # numbers. More are read faster by a compiled program.
_FEW = 24  # points, where a rough size is enough
_NEIGHBOURS = (0, 0.04, 0.09, 0.15)  # shares of the way from a point toward the region, at which its error is read


class Expansion(Struct):
    """What the results of a solve share."""

    series: Series
    checks: Series
    region: Region
    placement: Placement
    precision: Float[AnyArray, ""]  # the relative error of one term
    rtol: Float[AnyArray, ""]  # infinite if the check is lifted
    tolerance: Float[AnyArray, " outputs"]
    bound: Float[AnyArray, " outputs"]  # the estimated error on the region
    ok: Bool[AnyArray, ""]
    layout: Plan = eqx.field(static=True)  # the plan without its placement
    shape: tuple[int, ...] = eqx.field(static=True)

    has_variances: ClassVar[bool] = False  # whether the result holds the variances of the states
    # Among values at several times, one that is below this share of the largest may have the tolerance of that share.
    SLIGHT: ClassVar[float] = 1e-3

    @property
    def dim(self) -> int:
        return self.layout.lattice.dim

    @property
    def plan(self) -> Plan:
        """Pass this as `plan=` to solve a similar problem in one step, also under `jit` and `vmap`."""
        placement = self.series.basis.reusable(self.placement)
        if placement is None or placement.scale.ndim > 1 or tracers.is_traced(placement):
            return self.layout
        return self.layout.placed(frozen(placement))

    @in_float64
    def __call__(self, x: ArrayLike) -> PyTree:
        """Values at points of shape `(..., dim)`. Raises `AccuracyError` at one that can't be vouched for."""
        points = as_points(x, self.dim)
        if not tracers.is_traced(points):
            return self._values(points)
        if self.ok.ndim:
            return jax.vmap(lambda member: member(points))(self)
        return slopes.differentiable(self, Expansion._values, points)

    @in_float64
    def evaluate(self, x: ArrayLike) -> PyTree:
        """The series' values, with no check."""
        return self._read(_unchecked, as_points(x, self.dim))[0]

    @in_float64
    def error(self, x: ArrayLike) -> PyTree:
        """The estimated error of the values at `x`, in their shape."""
        return self._read(_error, as_points(x, self.dim))[0]

    def __repr__(self) -> str:
        head = f"{type(self).__name__} of shape {self.shape}, {self.layout}"
        if not is_single(self.ok):
            return f"{head}, batched or traced"
        worst = np.argmax(np.asarray(self.bound) / (np.asarray(self.tolerance) + 1e-30))
        return (
            f"{head}\n{self.describe_region()}\n"
            f"  error about {self.bound[worst]:.1e}, tolerance {self.tolerance[worst]:.1e}, ok={bool(self.ok)}"
        )

    def describe_region(self) -> str:
        show = lambda vector: np.array2string(np.asarray(vector), precision=4, threshold=6)
        return f"  region: center {show(self.region.center)}, radius {show(self.region.radius)}"

    def select(self, kind: type["Expansion"], columns: slice, shape: tuple[int, ...]) -> Expansion:
        """Some of the outputs along the last axis of `shape`, as a result of this kind and shape."""
        numbers = np.arange(math.prod(self.shape)).reshape(self.shape)[..., columns].ravel()
        part = lambda series: dataclasses.replace(series, coefficients=fetched(series.coefficients)[..., numbers, :])
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        fields |= {"series": part(self.series), "checks": part(self.checks), "shape": (*self.shape[:-1], *shape)}
        fields |= {"tolerance": self.tolerance[..., numbers], "bound": self.bound[..., numbers]}
        return kind(**fields)

    # A kind of result that derives its outputs from the expectations that were solved for overrides these.

    def outputs_of(self, raw: Outputs, sizes: bool = False) -> Outputs:
        """The outputs from the expectations that were solved for, or their `sizes` from the expectations' sizes."""
        return raw

    def arranged(self, flat: Outputs) -> PyTree:
        """The outputs as the caller receives them."""
        return flat.reshape(flat.shape[:-1] + self.shape)

    @classmethod
    def atol_hint(cls, facts: Facts, plan: Plan) -> AnyArray | None:
        """What `default_atol` needs to know of the process: here, a cap on the scale of each output of `f`."""
        return basis_of(plan).f_scale(facts, plan)

    def default_atol(self, floor: Outputs, size: Outputs, hint: AnyArray) -> Outputs:
        """From `rounding_floor`, each output's size on the region, and `atol_hint`."""
        xp = namespace(floor, hint)
        return xp.minimum(floor, ROUNDING[floor.dtype.name] * xp.tile(hint, len(floor) // len(hint)))

    def alarms(self) -> Doubts:
        """What the solution itself shows to be wrong with the question, such as that it has no answer."""
        return {}

    # The verdicts on values and on derivatives are built from these.

    @property
    def is_exact(self) -> bool:
        """Whether the lattice closes, so that the series holds at every point."""
        return self.layout.closes

    @property
    def slight_share(self) -> Float[AnyArray, ""]:
        """`SLIGHT` times `rtol`."""
        xp = namespace(self.rtol)
        return self.SLIGHT * xp.where(xp.isinf(self.rtol), DEFAULT_RTOL, self.rtol)

    def probes(self, widened: bool = True) -> Points:
        """The points at which it is judged. In 2 dimensions their number follows the order.

        They fill the region, which is `widened` if it is so small that a check could agree there by chance.
        """
        if (own := self.series.basis.probes(self.series, self.region, widened)) is not None:
            return own
        ripple = self.series.basis.ripple(self.series, self.region) if widened else None
        region = self.region if ripple is None else self.region.widened(without_derivatives(ripple))
        return region.probes(max(_FEWEST_PROBES, _PROBES_PER_ORDER * self.layout.order) if self.dim == 2 else None)

    def few_probes(self) -> Points:
        """Some of them, for where a rough size is enough."""
        x = self.probes()
        return x[np.linspace(0, len(x) - 1, min(_FEW, len(x))).astype(int)]

    def compared(self, x: Points) -> tuple[Float[Array, "points outputs"], Float[Array, "checks points outputs"]]:
        """The values, and what each check's differ from them by."""
        values = self.outputs_of(self.series(x))
        return values, self.outputs_of(self.checks(x)) - values[None]

    def gaps(self, x: Points) -> tuple[Float[Array, "points outputs"], Float[Array, "checks points outputs"]]:
        """The values, and their error as each check estimates it. That of a failed check is infinite."""
        values, differences = self.compared(x)
        gaps = SAFETY * abs(differences)
        return values, namespace(gaps).where(gaps >= 0, gaps, np.inf)

    def rounding(self, x: Points) -> Float[Array, "points outputs"]:
        """The error that comes from summing terms that cancel."""
        precision = namespace(self).maximum(self.precision, 4 * float(np.finfo(x.dtype).eps))
        return precision * self.outputs_of(self.series(x, absolute=True), sizes=True)

    def rounding_floor(self, initial: Series) -> Float[Array, " outputs"]:
        """The error that rounding at the scale of `f` on the region may leave."""
        x = self.few_probes()
        at_one_time, at_ends = abs(initial(x)).max(0), abs(self.series(x)).max(0)
        xp = namespace(at_one_time, at_ends)
        # One point tells little of the scale of `f`, so there its expectation counts too.
        scale = xp.tile(at_one_time, len(at_ends) // len(at_one_time)) + xp.where(self.region.is_point, at_ends, 0)
        return ROUNDING[scale.dtype.name] * self.outputs_of(scale, sizes=True)

    def _values(self, x: Float[AnyArray, "*points dim"]) -> PyTree:
        values, passed = self._read(_checked, x)
        if is_single(self.ok) and self.ok and (failed := surely(~fetched(passed))).any():
            point = np.asarray(known_values(x)).reshape(-1, self.dim)[np.argmax(failed)]
            where = "the region, and its error estimate there misses the tolerance. Widen `radius` or move `center`."
            if not self.series.admits(point[None])[0]:
                raise ValueError(f"The model's state is counts, but the point {point} has a fractional count.")
            if not jax.device_get(self.region).in_domain(point):
                where = f"the model's domain, from {self.region.lower} to {self.region.upper}."
            raise AccuracyError(f"The point {point} is outside {where}{float64_advice()}")
        return values

    def _read(self, reader: Reader, x: Float[AnyArray, "*points dim"]) -> tuple[PyTree, Bool[AnyArray, " points"]]:
        """A few points are read in NumPy, which is done before JAX would have compiled anything."""
        few = x.size * self.series.cost <= self.dim * _MOST_IN_NUMPY and not self.ok.ndim
        values, passed = (_read_on_host if few else _read_compiled)(self, x, reader)
        return either(lambda values: jax.device_put(for_caller(values)), lambda values: values)(values), passed


def _in_blocks(
    u: Expansion, x: Float[Array, "*points dim"], reader: Reader
) -> tuple[PyTree, Bool[AnyArray, " points"]]:
    """`reader` on the points in blocks that bound the memory. A batch from `vmap` gives a leading axis."""
    if u.ok.ndim:
        return jax.vmap(lambda member: _in_blocks(member, x, reader))(u)
    flat, block = x.reshape(-1, u.dim), max(64, BLOCK // u.series.cost)
    if len(flat) <= block:
        values, passed = reader(u, flat) if len(flat) else (flat[:, :1] * u.bound[None], np.ones(0, bool))
    else:
        blocks = jnp.pad(flat, ((0, -len(flat) % block), (0, 0)), "edge").reshape(-1, block, u.dim)
        results = loops.map(lambda x: reader(u, x), blocks)
        values, passed = (part.reshape(-1, *part.shape[2:])[: len(flat)] for part in results)
    return u.arranged(values.reshape(*x.shape[:-1], values.shape[-1])), passed


_read_on_host, _read_compiled = on_host(_in_blocks, 2), inlining.jit(_in_blocks, static_argnums=2)


def _unchecked(u: Expansion, x: Points) -> tuple[Outputs, Bool[AnyArray, " points"]]:
    return u.outputs_of(u.series(x)), np.ones(len(x), bool)


def _checked(u: Expansion, x: Points) -> tuple[Outputs, Bool[AnyArray, " points"]]:
    """The verdict on the region covers a point within it. One outside must pass by its own error estimate."""
    xp, values = namespace(x), u.outputs_of(u.series(x))
    covered = u.region.contains(x) | (xp.isinf(u.rtol) & u.region.in_domain(x))
    fixed, fixed_x, sizes = without_derivatives((u, x, abs(values)))

    def passes_by_itself() -> Bool[AnyArray, " points"]:
        tolerance = xp.maximum(fixed.tolerance[None], fixed.rtol * sizes)
        return (_error(fixed, fixed_x)[0] <= tolerance).all(-1) & fixed.region.in_domain(fixed_x)

    passed = covered | when(~covered.all(), passes_by_itself, covered)
    passed &= u.series.admits(fixed_x)
    if x.dtype == np.float32:
        passed &= _survives_float32(fixed)
    return nan_unless(u.ok & passed[:, None], values), passed


def _survives_float32(u: Expansion) -> Flag:
    """Whether a result that was solved in float64 still meets its tolerance in a caller's float32 transformation."""
    x, eps = u.few_probes(), float(np.finfo(np.float32).eps)
    shifted = abs(u.outputs_of(u.series(x * (1 + eps))) - u.outputs_of(u.series(x)))
    was_solved_in_float32 = u.precision >= eps
    still_passes = (u.bound + (u.rounding(x) + shifted).max(0) <= u.tolerance).all()
    return was_solved_in_float32 | still_passes | jnp.isinf(u.rtol)


def _error(u: Expansion, x: Points) -> tuple[Outputs, Bool[AnyArray, " points"]]:
    """The largest gap at each point and a few neighbours toward the region, since two curves also cross by chance."""

    def gap_toward(way: tuple[Array, Array]) -> Outputs:
        share, target = way
        return u.gaps(x + share * (target[None] - x))[1].max(0)

    count = len(_NEIGHBOURS)
    error = each(gap_toward, (np.array(_NEIGHBOURS, x.dtype), u.region.probes(count)[:count])).max(0)
    xp, within = namespace(x), u.region.in_domain(x) & u.series.frame.covers(x)
    within &= u.series.basis.extrapolates | u.region.contains(x)
    error = xp.maximum(error + u.rounding(x), xp.where(u.region.is_point, u.bound, 0)[None])
    return xp.where(within[:, None], error, np.inf), within
