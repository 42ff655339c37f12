"""Derivatives of an adaptive solve, in either mode and to any order, each held to the tolerance like a value."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import sequential_vmap
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree
from jaxtyping import Float, PyTree

from ..arrays import AnyArray, real_dtype
from . import compiling, tracers
from .inlining import kept_whole
from .tracers import without_derivatives

Inputs = dict[int, Array]  # the traced leaves of a solve's arguments, by their place among all leaves


class Audit(Protocol):
    """How the derivatives of a solve are judged."""

    @property
    def checks(self) -> int: ...

    def probe(self, arguments: PyTree, solution: PyTree) -> tuple[PyTree, PyTree]:
        """Numbers whose derivatives show the error of the solution's; and the standard that they are held to."""

    def sizes(self, arguments: PyTree) -> Float[Array, " sizes"]:
        """Numbers that change by about 1 when the problem changes by its own size."""

    def misses(self, probed: PyTree, standard: PyTree, units: Float[Array, " parts"]) -> Float[Array, " checks"]:
        """By what factor each check misses the tolerance, for derivatives that are multiplied by `units`."""


class _Stage(NamedTuple):
    """A solution with its derivatives up to some order."""

    value: PyTree
    misses: AnyArray  # the worst so far
    probed: PyTree = None  # its arrays end in an axis of parts: the probes themselves, then their derivatives
    standard: PyTree = None
    units: PyTree = None  # for each part, the product of the changes of inputs that it is taken along


def by_forward_mode(
    solve: Callable[[PyTree], PyTree], tree: PyTree, audit: Audit | None, in_turn: bool = False
) -> tuple[PyTree, AnyArray]:
    """`solve(tree)`, differentiated through its Jacobian; and the audit's misses, for the derivatives that are taken.

    A loop of unknown length has only a forward mode. A product with the Jacobian can be transposed, so this serves
    `grad` and `hessian` too, at a cost in proportion to the number of perturbed inputs. A column of the Jacobian that
    fails its audit is NaN. With `in_turn`, the members of a caller's `vmap` are solved one after the other.
    """
    leaves, structure = jax.tree.flatten(tree)
    traced = {i: leaf for i, leaf in enumerate(leaves) if tracers.is_traced(leaf)}
    known = [None if i in traced else leaf for i, leaf in enumerate(leaves)]
    whole = lambda inputs: jax.tree.unflatten(structure, [inputs.get(i, leaf) for i, leaf in enumerate(known)])

    def first(inputs: Inputs, probing: bool) -> _Stage:
        solution, no_misses = solve(whole(inputs)), np.zeros(audit.checks if audit else 1, real_dtype())
        if audit is None or not probing:
            return _Stage(solution, no_misses)
        probed, standard = audit.probe(whole(inputs), solution)
        probed = jax.tree.map(lambda a: a[..., None], probed)
        return _Stage(solution, no_misses, probed, standard, np.ones(1, real_dtype()))

    def following(stage: Callable[..., _Stage], moved: tuple[int, ...], inputs: Inputs, probing: bool) -> _Stage:
        """The stage of the next order: its value is that of `stage`, and the Jacobian of that."""
        point, unravel = ravel_pytree({i: inputs[i] for i in moved})
        fixed = without_derivatives(inputs)
        sizes = None if audit is None else lambda point: audit.sizes(whole(fixed | unravel(point)))
        changes = _natural_changes(sizes, jax.lax.stop_gradient(point))

        def along(direction: Array) -> tuple[_Stage, PyTree, PyTree, AnyArray]:
            def run(point: Array) -> tuple[PyTree, _Stage]:
                found = stage(inputs | unravel(point), True)
                return (found.value, found.probed), found

            _, (slopes, probed), found = jax.jvp(run, (point,), (direction,), has_aux=True)
            misses = audit.misses(probed, found.standard, direction.sum() * found.units) if audit else found.misses
            return found, _per_unit(slopes, direction, misses), probed, misses

        # Adaptive steps follow the derivative too, so each direction has a solution of its own. Any one will do.
        columns = jax.vmap(along, out_axes=-1)(jnp.diag(changes))
        return _merged(*columns, changes, probing=audit is not None and probing)

    def differentiable(stage: Callable[..., _Stage]) -> Callable[[Inputs], tuple[PyTree, AnyArray]]:
        def rule(primals: tuple[Inputs], tangents: tuple[Inputs]) -> tuple[PyTree, PyTree]:
            moved = {i: tangent for i, tangent in tangents[0].items() if not isinstance(tangent, SymbolicZero)}
            (value, jacobian), misses = differentiable(functools.partial(following, stage, tuple(moved)))(*primals)
            return (value, misses), (_product(jacobian, moved), jnp.zeros_like(misses))

        primal = lambda inputs: stage(inputs, False)[:2]
        wrapped = jax.custom_jvp(kept_whole(sequential_vmap(primal)) if in_turn else primal)
        wrapped.defjvp(rule, symbolic_zeros=True)
        return wrapped

    return differentiable(first)(traced) if traced else first(traced, False)[:2]


# The three functions below are under `jit` because an eager derivative would compile each of their operations alone.


@compiling.jit
def _per_unit(slopes: PyTree, direction: Float[Array, " inputs"], misses: AnyArray) -> PyTree:
    """A column of the Jacobian, from the derivative along a multiple of one input. It is NaN if it failed its audit."""
    factor = jnp.where(misses.max() <= 1, 1 / direction.sum(), jnp.nan)
    return jax.tree.map(lambda slope: slope * factor, slopes)


@functools.partial(compiling.jit, static_argnames="probing")
def _merged(found: _Stage, jacobian: PyTree, probed: PyTree, misses: Array, changes: Array, probing: bool) -> _Stage:
    """The next stage, from arrays that have a last axis of directions."""
    found = jax.tree.map(lambda a: a[..., 0], found)
    found = found._replace(value=(found.value, jacobian), misses=jnp.maximum(found.misses, misses.max(-1)))
    if not probing:
        return found
    joined = lambda old, new: jnp.concatenate([old, new.reshape(*old.shape[:-1], old.shape[-1] * len(changes))], -1)
    units = joined(found.units, found.units[:, None] * changes[None])
    return found._replace(probed=jax.tree.map(joined, found.probed, probed), units=units)


@compiling.jit
def _product(jacobian: PyTree, tangents: Inputs) -> PyTree:
    direction = ravel_pytree(tangents)[0]
    return jax.tree.map(lambda block: jnp.sum(block * jnp.broadcast_to(direction, block.shape), -1), jacobian)


def _natural_changes(sizes: Callable[[Array], Array] | None, point: Float[Array, " inputs"]) -> Float[Array, " inputs"]:
    """How far each input must move to change the problem by its own size. Failing that, the input's own size."""
    own = jnp.where(point == 0, 1, jnp.abs(point))
    if sizes is None:
        return jnp.where(jnp.isfinite(own), own, 1)
    leverage = jnp.abs(jnp.nan_to_num(jax.jacfwd(sizes)(point), posinf=0, neginf=0)).max(0)
    return jnp.where(leverage > 0, 1 / leverage, jnp.where(jnp.isfinite(own), own, 1))


def with_derivatives(
    measure: Callable[[Array], Array], worse: Callable[[Array, Array], Array], weight: float = 1.0
) -> Callable[[Array], Array]:
    """`measure`, which under forward-mode differentiation is the `worse` of its results on the value and the tangent.

    A step size that follows the value alone can be far too long for the derivative, as where a coefficient is 0.
    """
    wrapped = jax.custom_jvp(measure)

    @wrapped.defjvp
    def rule(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        found = worse(wrapped(*primals), wrapped(weight * tangents[0]))
        return found, jnp.zeros_like(found)

    return wrapped
