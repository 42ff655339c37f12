"""A user's function as a pytree: its structure is static and its numbers are leaves.

`jit` keys a Python function on its identity, so a fresh `lambda` recompiles and a changed closed-over constant goes
unseen. A `Program` is traced anew on every call of a verb and keyed on its operations alone, which avoids both.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import jax.extend.core as core
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import PyTree

from ..arrays import AnyArray
from ..precision import is_promoted
from ..pytrees import Struct
from . import rewriting, tracers
from .equations import BODIES, Jaxpr, guarded_operands, nested, run
from .inlining import kept_whole
from .keys import HIGHEST_ORDER, key_of
from .memory import make_room
from .mistakes import check_indices, check_same_in_float32, explained


@dataclasses.dataclass(frozen=True)
class Code:
    """The operations of a traced function, whose first inputs are its constants. Equal if they compute the same."""

    jaxpr: core.Jaxpr = dataclasses.field(compare=False, repr=False)
    key: Hashable = dataclasses.field(repr=False)
    outputs: jax.tree_util.PyTreeDef


class Program(Struct):
    """A traced function, called like the original on arguments of the same shapes.

    `traced` says of each constant whether a transformation of JAX held it when the function was traced. Such a constant
    is a parameter in all but name, and stays one after its value has been read out, as under an eager `grad`.
    """

    constants: tuple[AnyArray, ...]
    code: Code = eqx.field(static=True)
    traced: tuple[bool, ...] = eqx.field(static=True)

    def __call__(self, *args: PyTree) -> PyTree:
        return jax.tree.unflatten(self.code.outputs, run(self.code.jaxpr, *self.constants, *numbers(args)))

    @property
    def output_shapes(self) -> PyTree:
        """What the program returns, with a `jax.ShapeDtypeStruct` for each array."""
        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in self._output_types()]
        return jax.tree.unflatten(self.code.outputs, shapes)

    @property
    def output_bytes(self) -> int:
        """The size of all that it returns."""
        return sum(map(_bytes, self._output_types()))

    @property
    def largest_bytes(self) -> int:
        """The size of the largest array that it computes."""
        equations = (eqn for part in nested(self.code.jaxpr) for eqn in part.eqns)
        return max((_bytes(variable.aval) for eqn in equations for variable in eqn.outvars), default=0)

    def _output_types(self) -> list[Any]:
        return [atom.aval for atom in self.code.jaxpr.outvars]

    @property
    def reads_first(self) -> bool:
        """Whether the result depends on the first argument, which for a model is the time."""
        jaxpr, place = self.code.jaxpr, len(self.constants)
        used = [*jaxpr.outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars)]
        if not any(atom is jaxpr.invars[place] for atom in used):
            return False
        # A branch or a loop may be handed a value that it ignores.
        has_body = any(eqn.primitive.name in BODIES for eqn in jaxpr.eqns)
        return not has_body or dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1][place]

    @property
    def reads(self) -> list[bool]:
        """For each number among the arguments, whether the result depends on it."""
        jaxpr = self.code.jaxpr
        return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1][len(self.constants) :]

    def without_assertions(self, on: slice) -> Program:
        """The same function, less each `equinox.error_if` that tests one of these of its arguments.

        A solver evaluates a model at states and times that no path reaches, where such a test has no bearing.
        """
        jaxpr = self.code.jaxpr
        if not any(map(guarded_operands, jaxpr.eqns)):
            return self
        jaxpr = rewriting.without_assertions(jaxpr, jaxpr.invars[len(self.constants) :][on])
        return Program(self.constants, Code(jaxpr, key_of(jaxpr, HIGHEST_ORDER), self.code.outputs), self.traced)


def numbers(tree: PyTree) -> list[AnyArray]:
    """The leaves that a program takes as inputs. Others, such as strings and flags, are part of its structure."""
    return [leaf for leaf in jax.tree.leaves(tree) if _is_number(leaf)]


def trace(function: Callable[..., PyTree], *args: PyTree) -> Program:
    """Trace a model or an observable on arguments shaped like `args`, lifting out its constants and float literals.

    Raises:
        TypeError: if JAX can't trace it, or if it would not be the caller's function in `precision.in_float64`.
        ValueError: for an index past the end of an array.
    """
    try:
        with explained("A function such as `f` or `discount`"):
            program = _program(function, args, rewriting.plain, HIGHEST_ORDER)
    except (ValueError, AssertionError) as error:
        if is_promoted():  # It may insist on float32. If not, it raises the same again there.
            raise TypeError("The function can't be traced in float64.") from error
        raise
    if is_promoted():
        check_same_in_float32(program.code.jaxpr)
    return program


def trace_as_written(function: Callable[..., PyTree], *args: PyTree) -> Program:
    """As `trace`, for a computation that is only to be run: it is not rewritten, and is keyed on its values alone."""
    return _program(function, args, rewriting.lifted, 0)


def _program(
    function: Callable[..., PyTree], args: PyTree, rewrite: Callable[[Jaxpr], tuple[Jaxpr, list[AnyArray]]], order: int
) -> Program:
    make_room()
    inputs, rest = eqx.partition(args, _is_number)
    closed, shapes = kept_whole(jax.make_jaxpr(lambda a: function(*eqx.combine(a, rest)), return_shape=True))(inputs)
    jaxpr, constants = rewrite(closed)
    check_indices(jaxpr, constants)
    traced = tuple(map(tracers.is_traced, constants))
    return Program(tuple(constants), Code(jaxpr, key_of(jaxpr, order), jax.tree.structure(shapes)), traced)


def _bytes(aval: object) -> int:
    """A value without a shape or a type, such as a token, counts as one float64."""
    return math.prod(getattr(aval, "shape", ())) * getattr(getattr(aval, "dtype", None), "itemsize", 8)


def _is_number(leaf: object) -> bool:
    return eqx.is_array(leaf) or isinstance(leaf, float | jax.ShapeDtypeStruct)
