"""What is asked of the chain on a mesh. An expectation is one task; each of the other verbs brings its own."""

import abc
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from .. import loops
from ..arrays import AnyArray, namespace
from ..model.equation import BackwardEquation
from ..propagators.implicit import Evolved, March, Schedule, in_phases
from ..propagators.varying import Clock
from .chain import Chain, Field, Resolvent, Values
from .nodes import Nodes
from .piecewise import Mesh

# "For ever" is a random time whose mean is so many times the model's own. It is far beyond any escape that a mesh
# resolves, and its inverse times a small chance doesn't underflow.
_FOR_EVER = {"float64": 1e80, "float32": 1e18}
_MARCH_STEPS = 2  # for each step of a phase, since their order is lower


class Motion(eqx.Module):
    """How functions and masses move on one mesh, for one solve."""

    equation: BackwardEquation
    nodes: Nodes
    mesh: Mesh
    clock: Clock
    schedule: Schedule
    check_walls: Float[AnyArray, "2 dim"]
    rate: Float[Array, ""]  # a typical one of the slow modes
    is_check: Bool[AnyArray, ""]

    @property
    def longest_time(self) -> Array:
        """The mean time that stands for infinity. A check's is shorter, which shows whether it is long enough."""
        return _FOR_EVER[self.rate.dtype.name] / jnp.where(self.is_check, 10 * self.rate, self.rate)

    def chain(self, t: AnyArray | None = None) -> Chain:
        """The generator at the time `t`, by default the start."""
        return self.nodes.chain(self.equation, jnp.asarray(self.equation.t0 if t is None else t), self.rate)

    def for_ever(self) -> Resolvent:
        return self.chain().resolvent(1 / self.longest_time)

    # An escape or a change of wells may take longer even than `longest_time`. So in the next two methods a check is
    # given something else to start from, which can't matter once the limit is reached.

    def last_values(self, v: Values) -> Values:
        """The expectations of functions at t = ∞.

        With an exit, they don't depend on the functions' values inside. With no way out, they don't on the start.
        """
        volumes, axes = self.nodes.volumes[None], range(1, v.ndim)
        is_changed = self.is_check & self.nodes.roles.is_exit.any() & (volumes > 0)
        found = self.for_ever().backward(jnp.where(is_changed, v + abs(v).max(axes, keepdims=True), v))
        average = (found * volumes).sum(axes, keepdims=True) / volumes.sum()
        return jnp.where(self.is_check & ~self._has_a_way_out, average, found)

    def last_masses(self, masses: Values) -> Values:
        """Where masses are at t = ∞. With no way out, that doesn't depend on where they start."""
        even = self.nodes.volumes[None] / self.nodes.volumes.sum()
        return self.for_ever().forward(jnp.where(self.is_check & ~self._has_a_way_out, even, masses))

    def lost(self, masses: Field) -> Float[Array, ""]:
        """The share of a law at t = ∞ that can't be its limit: in the outskirts, or still inside despite an exit."""
        is_late = self.nodes.roles.is_exit.any() & (self.nodes.volumes > 0)
        return jnp.where(self.outskirts() | is_late, masses, 0).sum()

    @property
    def _has_a_way_out(self) -> Bool[Array, ""]:
        roles = self.nodes.roles
        return jnp.any(roles.takes | (roles.is_far & roles.is_closed))

    def outskirts(self) -> Bool[Array, "*nodes"]:
        """Where paths are as good as gone: beyond the check's walls, or on a face that they only tend to."""
        nodes, roles, (lower, upper) = self.nodes, self.nodes.roles, self.check_walls
        is_beyond = ((nodes.points() < lower[None]) | (nodes.points() > upper[None])).any(1).reshape(nodes.shape)
        return (is_beyond | nodes.on_any(roles.takes & ~roles.holds)) & ~nodes.on_any(roles.is_exit)

    def constant(self, numbers: Float[Array, " outputs"]) -> Float[Array, " outputs *values"]:
        """Functions that have these values everywhere."""
        sizes = [line.elements.number * line.size + 2 for line in self.nodes.lines]
        return jnp.broadcast_to(numbers.reshape(-1, *[1] * len(sizes)), (len(numbers), *sizes))

    def observable(self) -> Values:
        return self.nodes.projected(self.equation.observable)

    def over_spans(
        self, v: Values, spans: Float[AnyArray, " times"], read: Callable[[Values], Array], is_forward: bool = False
    ) -> Evolved:
        """`read` of what functions, or masses if `is_forward`, become over these spans. The model must be constant."""
        chain = self.chain()

        def resolvent(shift: Array) -> Callable[[Values, Values], Values]:
            found = chain.resolvent(shift, is_reused=True)
            return found.forward if is_forward else found.backward

        return in_phases(resolvent, v, spans, self.schedule, read)

    def expectations(self, v: Values) -> Evolved:
        """Those of the functions `v` at each of the equation's times, and their derivatives in that time, as stored."""

        def stored(values: Array) -> Array:
            found = self.nodes.stored(jax.lax.collapse(values, 0, 2))
            return found.reshape(*values.shape[:2], *found.shape[1:])

        return jax.tree.map(stored, self._at_nodes(v))

    def _at_nodes(self, v: Values) -> Evolved:
        if not self.equation.varies:
            return self._constant(v, is_forward=False)
        with_rates = lambda t: jnp.concatenate([v, self.chain(t).apply(v)])
        if len(self.nodes.lines) == 1 and len(self.clock.times) > 1:  # The masses from all nodes serve every time.
            read = lambda t, masses: with_rates(t) @ masses.T
            found = self._march(is_forward=True).forward(jnp.eye(v.shape[1], dtype=v.dtype), read)
        else:
            found = loops.map(lambda t: self._march(False).backward(with_rates(t), t), jnp.asarray(self.clock.times))
        has_begun = (self.clock.times > self.clock.t0).reshape(-1, *[1] * v.ndim)
        return Evolved(found[:, : len(v)], jnp.where(has_begun, found[:, len(v) :], 0))

    def laws(self, masses: Values) -> Float[Array, "times rows *nodes"]:
        """Where the masses are at each of the equation's times."""
        if self.equation.varies:
            return self._march(is_forward=True).forward(masses, lambda _, masses: masses)
        return self._constant(masses, is_forward=True).values

    def _constant(self, v: Values, is_forward: bool) -> Evolved:
        finite, zeros = np.array(self.equation.finite), jnp.zeros((len(self.equation.finite), *v.shape), v.dtype)
        found = (
            self.over_spans(v, spans_of(self.equation), lambda v: v, is_forward)
            if finite.any()
            else Evolved(zeros, zeros)
        )
        if finite.all():
            return found
        last = self.last_masses(v) if is_forward else self.last_values(v)
        return found._replace(values=jnp.where(finite.reshape(-1, *[1] * v.ndim), found.values, last[None]))

    def _march(self, is_forward: bool) -> March:
        def resolvent(t: Array, shift: Array) -> Callable[[Values], Values]:
            found = self.chain(t).resolvent(shift)
            return found.forward if is_forward else found.backward

        return March(resolvent, self.clock, _MARCH_STEPS * self.schedule.steps.astype(self.rate.dtype))


def spans_of(equation: BackwardEquation) -> Float[AnyArray, " times"]:
    """The time from the start to each end, with 0 for an infinite one."""
    return namespace(equation.times, equation.t0).where(np.array(equation.finite), equation.times - equation.t0, 0)


class Task(eqx.Module):
    """A question that the chain answers with some functions on the mesh. Its arrays may carry derivatives."""

    is_about_exits: ClassVar[bool] = False  # whether paths stop at every exit, and rare ones count
    is_about_laws: ClassVar[bool] = False  # whether the result is a function of the end, and not of the start
    is_about_f: ClassVar[bool] = False  # whether it is the expectation of the observable

    @abc.abstractmethod
    def solved(self, motion: Motion) -> Float[Array, " outputs *values"]:
        """The values of a `Piecewise`."""

    def initial(self, motion: Motion) -> Float[Array, " outputs *values"]:
        """Functions whose size sets the default `atol`: by default, the constant `scale`."""
        return motion.constant(self.scale(motion)[None])

    def scale(self, motion: Motion) -> Float[Array, ""]:
        return jnp.ones_like(motion.rate)

    def spans(self, equation: BackwardEquation) -> Float[AnyArray, " times"]:
        """The finite times that the chain is followed over, or 0."""
        return spans_of(equation)

    def functions(self, equation: BackwardEquation) -> int:
        """How many are carried through time, which sets the work."""
        return 1


class Expect(Task):
    """The expectation of the observable."""

    is_about_f = True

    def solved(self, motion: Motion) -> Float[Array, " outputs *values"]:
        return jax.lax.collapse(motion.expectations(motion.observable()).values, 0, 2)

    def initial(self, motion: Motion) -> Float[Array, " outputs *values"]:
        return motion.nodes.stored(motion.observable())

    def functions(self, equation: BackwardEquation) -> int:
        return equation.outputs


def task_of(equation: BackwardEquation) -> Task:
    return equation.task or Expect()
