"""`jd.first_passage`: the chance of having left through a face is the expectation of that face's indicator."""

import dataclasses
import functools
from typing import NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from ..arguments import as_real
from ..arrays import AnyArray, Flag, is_single, namespace, surely
from ..bases.plan import Plan
from ..bases.series import Series
from ..bases.task import Motion, Task, spans_of
from ..dual import slopes
from ..dual.expansion import ROUNDING, Expansion, Outputs
from ..dual.problem import Problem
from ..dual.tolerance import DEFAULT_RTOL
from ..errors import AccuracyError
from ..model.equation import BackwardEquation, pose
from ..model.sde import SDE, as_model
from ..planning.planner import answer_as
from ..precision import in_float64
from ..tracing.compiling import sparing_compilation
from ..tracing.switches import has_switches
from ..tracing.tracers import without_derivatives
from .expectation import Expectation
from .mean_time import MeanTime, mean_time

# By dimension, the chance below which a face counts as never reached. Down to it, a chance is held to `rtol` alone.
_LEAST_CHANCE = {"float64": {1: 1e-30, 2: 1e-12, 3: 1e-8}, "float32": {1: 1e-12, 2: 1e-6, 3: 1e-5}}
# A rate comes from differences of its chance, which leave an error of this share of that chance over the whole time.
_RATE_ROUNDINGS = {"float64": 1e-9, "float32": 1e-3}


class NonNegative(Expectation):
    """A chance, a rate or a time, as a function of the start. Rounding never takes it below 0."""

    def outputs_of(self, raw: Outputs, sizes: bool = False) -> Outputs:
        return raw - without_derivatives(namespace(raw).minimum(raw, 0))


class _Leave(Task):
    """At each time: the survival, and then for each face the chance of having left by it, and the rate of that."""

    may_be_exit: tuple[bool, ...] = eqx.field(static=True)  # by axis and side

    is_about_exits = True

    def solved(self, motion: Motion) -> Float[Array, " outputs *values"]:
        nodes, (faces,) = motion.nodes, np.nonzero(self.may_be_exit)
        on_faces = nodes.on_each(nodes.roles.is_exit).astype(motion.rate.dtype)
        shared = on_faces.sum(0, keepdims=True)  # A corner counts equally for its faces.
        values, rates = motion.expectations(
            jnp.concatenate([jnp.maximum(1 - shared, 0), on_faces[faces] / jnp.maximum(shared, 1)])
        )
        for_all = lambda own: (
            jnp.zeros((len(own), len(on_faces), *own.shape[2:]), own.dtype).at[:, faces].set(own[:, 1:])
        )
        return jax.lax.collapse(jnp.concatenate([values[:, :1], for_all(values), for_all(rates)], 1), 0, 2)

    def scale(self, motion: Motion) -> Float[Array, ""]:
        """That of a rate."""
        longest = spans_of(motion.equation).max()
        return 1 / jnp.where(longest > 0, longest, jnp.inf)

    def functions(self, equation: BackwardEquation) -> int:
        return 1 + sum(self.may_be_exit)


class Exits(Expansion):
    """All the outputs of `_Leave`."""

    def rounding_floor(self, initial: Series) -> Float[Array, " outputs"]:
        x, faces = self.few_probes(), 2 * self.dim
        sizes, rate = abs(self.series(x)).max(0).reshape(-1, 1 + 2 * faces), initial(x).max()
        xp, largest, precision = namespace(sizes, rate), sizes.max(0), sizes.dtype.name
        least = xp.full(faces, _LEAST_CHANCE[precision][1 if self.series.basis.is_discrete else self.dim], sizes.dtype)
        of_rates = rate * (least + _RATE_ROUNDINGS[precision] * largest[1 : 1 + faces])
        rounding = xp.concatenate([xp.full(1, ROUNDING[precision], sizes.dtype), least, of_rates])
        return xp.tile(rounding + self.slight_share * largest, len(sizes))


class _Posed(NamedTuple):
    """What is needed to solve for the mean time."""

    equation: BackwardEquation
    valid: Flag
    rtol: Float[AnyArray, ""] | None


class FirstPassage(eqx.Module):
    """When and where paths leave, as functions of the start. See `jd.first_passage`.

    `survival`, `probability`, `density` and `mean` are each an `Expectation`, with its `error(x)`.
    """

    times: Float[AnyArray, " *times"]
    exits: Exits
    posed: _Posed | None  # A file holds `stored_mean` in its place: the mean time, or why there is none.
    stored_mean: MeanTime | None = None
    refusal: str = eqx.field(static=True, default="")
    effort: float = eqx.field(static=True, default=1.0)

    @property
    def ok(self) -> Bool[AnyArray, ""]:
        return self.exits.ok

    @property
    def plan(self) -> Plan:
        """Pass this as `plan=` to solve a similar problem in one step, also under `jit` and `vmap`."""
        return self.exits.plan

    @property
    def error(self) -> Float[AnyArray, ""]:
        """The largest estimated error of the survival and of the probabilities, on the region."""
        bounds = self.exits.bound.reshape(*self.ok.shape, -1, self.exits.shape[-1])
        return bounds[..., : 1 + 2 * self.exits.dim].max((-2, -1))

    @functools.cached_property
    def survival(self) -> NonNegative:
        """The chance of not having left by the time `t`."""
        return self._part(slice(1), ())

    @functools.cached_property
    def probability(self) -> NonNegative:
        """The chance of having left by then through each face. Its last axes are `(dim, 2)`, by axis and side."""
        return self._part(slice(1, 1 + 2 * self.exits.dim), (self.exits.dim, 2))

    @functools.cached_property
    def density(self) -> NonNegative:
        """The derivative of `probability` in the time."""
        return self._part(slice(1 + 2 * self.exits.dim, None), (self.exits.dim, 2))

    @functools.cached_property
    def mean(self) -> NonNegative:
        """The mean time until a path leaves, whatever `t`. It is solved for when it is first asked for.

        Raises:
            AccuracyError: if it is infinite, or misses the tolerance.
        """
        return cast(NonNegative, slopes.part_of(self._mean_time, lambda u: u.select(NonNegative, slice(1), ())))

    def without_functions(self) -> FirstPassage:
        """As a file holds it."""
        try:
            return FirstPassage(self.times, self.exits, None, self._mean_time)
        except AccuracyError as refusal:
            return FirstPassage(self.times, self.exits, None, None, str(refusal))

    def __repr__(self) -> str:
        head = f"FirstPassage, {self.exits.layout}"
        if not is_single(self.ok):
            return f"{head}, batched or traced"
        return f"{head}\n{self.exits.describe_region()}\n  error about {self.error:.1e}, ok={bool(self.ok)}"

    def _part(self, columns: slice, shape: tuple[int, ...]) -> NonNegative:
        return cast(NonNegative, slopes.part_of(self.exits, lambda u: u.select(NonNegative, columns, shape)))

    @functools.cached_property
    def _mean_time(self) -> MeanTime:
        if self.posed is not None:
            solved = lambda posed: mean_time(posed.equation, posed.valid, posed.rtol, self.exits.layout, self.effort)
            return functools.reduce(lambda solved, _: jax.vmap(solved), self.ok.shape, solved)(self.posed)
        if self.stored_mean is None:
            raise AccuracyError(self.refusal)
        return self.stored_mean


@in_float64
@sparing_compilation
def first_passage(
    sde: SDE,
    t: ArrayLike = np.inf,
    *,
    t0: ArrayLike = 0.0,
    center: ArrayLike = 0.0,
    radius: ArrayLike = 1.0,
    rtol: ArrayLike | None = DEFAULT_RTOL,
    atol: ArrayLike | None = None,
    plan: Plan | None = None,
    effort: float = 1.0,
) -> FirstPassage:
    """When, and through which face, paths first leave the domain, for every start of a region in up to 3 dimensions.

    A path leaves through a face that is `"absorbing"`, or one that holds it because the noise and the inward drift
    vanish there, as at extinction. A value is estimated to lie within `atol + rtol * (its largest size on the region)`
    of the truth. By default `atol` is so small that a rare escape keeps its relative accuracy; but among several
    times, a value below a thousandth of the largest has the tolerance of one of that size.

    Args:
        t: one time or a 1-D array of them. `jnp.inf` gives the chances of ever leaving.
        center, radius, rtol, atol, t0, plan, effort: as for `jd.expectation`.

    Returns:
        `exit`, with the functions of the start `exit.survival(x)`, `exit.probability(x)`, `exit.density(x)` and
        `exit.mean(x)`. The second and the third end in the axes `(dim, 2)`: lower face, upper face.

    Raises:
        ValueError: if no face can take a path, or the starts lie outside the domain.
        AccuracyError: if the tolerance can't be met. `exit.mean` raises it if the mean time is infinite.

    Example:
        >>> walk = jd.SDE(lambda t, x, p: 0.0, lambda t, x, p: 1.0, 1, domain=(-1, 1), boundary="absorbing")
        >>> exit = jd.first_passage(walk, jnp.inf)
        >>> round(float(exit.probability(0.5)[0, 1]), 6), round(float(exit.mean(0.5)), 6)
        (0.75, 0.75)
    """
    sde = as_model(sde)
    equation, times = pose(sde, lambda x: 1.0, t, t0=t0, center=center, radius=radius)
    may_be_exit = np.isfinite(sde.faces) | has_switches(equation.dynamics.program)  # A clamp may imply a face.
    equation = dataclasses.replace(equation, task=_Leave(tuple(may_be_exit.T.ravel().tolist())))
    problem = Problem.of(Exits, sde, (equation, (*times, 1 + 4 * sde.dim)), rtol=rtol, atol=atol, local=False)
    if not equation.dynamics.boundary.absorbing.any() and surely(~problem.facts.behaviour.holds).all():
        raise ValueError('No face of `sde` can take a path. Give the model a `domain` and `boundary="absorbing"`.')
    posed = _Posed(equation, problem.valid, problem.rtol)
    result = lambda exits: FirstPassage(as_real(t, "t", finite=False), exits, posed, effort=float(effort))
    return answer_as(result, problem, plan, effort)
