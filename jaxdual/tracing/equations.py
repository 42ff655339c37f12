"""Questions about one equation of a jaxpr, which is JAX's record of a traced function."""

import functools
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.extend.core as core
import jax.numpy as jnp
from jax import Array

from ..arrays import AnyArray
from .inlining import kept_whole

# The methods of these classes differ between releases of JAX, which has also merged its open and closed jaxprs.
Jaxpr = Any
Equation = Any
Atom = Any  # a variable or a literal

_CALLS = {"jit", "pjit", "closed_call", "core_call", "remat", "remat2", "checkpoint"}
CUSTOM_RULES = {"custom_jvp_call", "custom_vjp_call"}
BODIES = {"cond", "scan", "while", *CUSTOM_RULES}  # operations that hold a function and, unlike calls, stay whole

_JAX = os.path.dirname(jax.__file__) + os.sep
_JAXDUAL = os.path.dirname(os.path.dirname(__file__)) + os.sep
# The derivative rules in these places only pass on a user's: `defjvps`, `custom_root`, and our own `custom_vjp`.
_RELAYS = ("custom_derivatives", "control_flow", os.path.dirname(__file__) + os.sep)


def is_real(atom: Atom) -> bool:
    return jnp.issubdtype(atom.aval.dtype, jnp.floating)


def is_key(value: object) -> bool:
    """Whether an array, or the description of one, holds random keys. Those have no NumPy form."""
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def opened(jaxpr: Jaxpr) -> tuple[Jaxpr, list[AnyArray]]:
    """The equations and the constants of an open or a closed jaxpr."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def is_call(eqn: Equation) -> bool:
    """Whether the equation only evaluates its `callee`, and has that function's own derivatives."""
    return eqn.primitive.name in _CALLS or _is_composite(eqn)


def callee(eqn: Equation) -> Jaxpr:
    """The function that a call, or one of `CUSTOM_RULES`, evaluates."""
    if _is_composite(eqn):
        return _spelt_out(eqn.primitive, eqn.params["_prim"], tuple(atom.aval for atom in eqn.invars))
    return eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]


def bodies(eqn: Equation) -> list[Jaxpr]:
    """The functions, branches and loop bodies that the equation holds."""
    return [opened(callee(eqn))[0]] if _is_composite(eqn) else list(core.jaxprs_in_params(eqn.params))


def scan_counts(eqn: Equation) -> tuple[int, int]:
    """How many of a scan's first operands are fixed, and how many of the next are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    fixed, carried, _ = eqn.params["ft_in"].unpack()  # This is how newer releases of JAX keep them.
    return len(fixed), len(carried)


def _is_composite(eqn: Equation) -> bool:
    """Newer releases of JAX record `searchsorted`, `einsum` and a few more of NumPy's functions as one operation."""
    return type(eqn.params.get("_prim")).__module__.startswith("jax._src.numpy")


@functools.lru_cache(256)
@kept_whole
def _spelt_out(primitive: Any, operation: Hashable, operands: tuple[Any, ...]) -> Jaxpr:
    """A composite operation in terms of the elementary ones, whose comparisons and products can be read."""
    shapes = (jax.ShapeDtypeStruct(operand.shape, operand.dtype) for operand in operands)
    return jax.make_jaxpr(functools.partial(primitive.to_lojax, _prim=operation))(*shapes)


def nested(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    """`jaxpr`, and all the functions, branches and loop bodies within it."""
    yield jaxpr
    for inner in core.subjaxprs(jaxpr):
        yield from nested(inner)


def alone(jaxpr: Jaxpr, eqn: Equation) -> Jaxpr:
    """One equation of `jaxpr` as a jaxpr of its own, with an input for each operand."""
    inputs = [core.Var(atom.aval) for atom in eqn.invars]
    outputs = [core.Var(variable.aval) for variable in eqn.outvars]
    equations = [eqn.replace(invars=inputs, outvars=outputs)]
    return jaxpr.replace(constvars=[], invars=inputs, outvars=outputs, eqns=equations)


def run(jaxpr: Jaxpr, *values: AnyArray) -> list[Array]:
    """The outputs of a jaxpr without constants."""
    pairs = zip(values, jaxpr.invars, strict=True)
    return jax.core.eval_jaxpr(jaxpr, [], *(a if is_key(a) else jnp.asarray(a, v.aval.dtype) for a, v in pairs))


def differentiable_part(jaxpr: Jaxpr, values: Sequence[AnyArray]) -> tuple[list[int], Callable[..., list[Array]]]:
    """For a lone equation with a custom rule: the operands that the rule covers, and its real outputs given those."""
    (eqn,) = jaxpr.eqns
    places = [i for i, atom in enumerate(eqn.invars) if i >= eqn.params["num_consts"] and is_real(atom)]

    def real_outputs(*operands: Array) -> list[Array]:
        outputs = run(jaxpr, *(dict(enumerate(values)) | dict(zip(places, operands, strict=True))).values())
        return [output for output, variable in zip(outputs, eqn.outvars, strict=True) if is_real(variable)]

    return places, real_outputs


def source(item: object) -> str:
    """The name and the place in the source code of a jaxpr or a derivative rule, as far as JAX has kept them."""
    return getattr(getattr(opened(item)[0], "debug_info", None), "func_src_info", None) or ""


def is_library_code(place: str) -> bool:
    """Whether a file's name, or a description that holds one, points into JAX or this library."""
    return _JAX in place or _JAXDUAL in place


def has_library_rule(eqn: Equation) -> bool:
    """Whether a custom derivative rule is JAX's or ours, and so is the true derivative of the function."""
    place = source(eqn.params.get("jvp_jaxpr_fun"))
    return is_library_code(place) and not any(relay in place for relay in _RELAYS)


def guarded_operands(eqn: Equation) -> int:
    """For an `equinox.error_if`, how many of its first operands it hands on as its last outputs. Otherwise 0."""
    if eqn.params.get("name") != "branched_error_if_impl":
        return 0
    count = sum(not isinstance(atom, core.Literal) for atom in opened(callee(eqn))[0].outvars)
    forms = [[(a.aval.shape, a.aval.dtype) for a in atoms] for atoms in (eqn.invars[:count], eqn.outvars[-count:])]
    return count if forms[0] == forms[1] else 0
