"""Brings a traced function to a plain form, so that how it was written doesn't change how it is treated."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.extend.core as core
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import zero_from_primal
from jaxtyping import PyTree

from ..arrays import AnyArray
from .equations import (
    Atom,
    Equation,
    Jaxpr,
    alone,
    callee,
    differentiable_part,
    guarded_operands,
    is_call,
    is_key,
    is_library_code,
    is_real,
    opened,
    run,
    source,
)


def lifted(closed: Jaxpr) -> tuple[Jaxpr, list[AnyArray]]:
    """A jaxpr without dead equations whose first inputs are its constants and float literals, and their values."""
    jaxpr, constants = opened(closed)
    return _assembled(jaxpr, dict(zip(jaxpr.constvars, constants, strict=True)), jaxpr.eqns, jaxpr.outvars)


def plain(closed: Jaxpr) -> tuple[Jaxpr, list[AnyArray]]:
    """As `lifted`, with these changes to the function.

    - What the user put under `jit` or `checkpoint` is written out, so that its constants are lifted too.
    - Debug prints are dropped. Under `vmap` JAX compiles one for each member, and the verbs map over thousands.
    - A `custom_vjp` gains a forward mode, which is the one that the verbs use.
    - A constant random key is kept as its integers, so that every constant has a NumPy form.
    """
    jaxpr, writer = opened(closed)[0], _Writer()
    outputs = writer.write(_silent(closed), jaxpr.invars)
    return _assembled(jaxpr, writer.constants, writer.equations, outputs)


def without_assertions(jaxpr: Jaxpr, inputs: Iterable[Atom]) -> Jaxpr:
    """`jaxpr` without each `equinox.error_if` whose condition depends on one of these of its inputs."""
    dependent, equations = set(map(id, inputs)), []
    replacements: dict[int, Atom] = {}
    for eqn in jaxpr.eqns:
        operands, count = [replacements.get(id(atom), atom) for atom in eqn.invars], guarded_operands(eqn)
        if count and not dependent.isdisjoint(map(id, operands[count:])):
            replacements.update(zip(map(id, eqn.outvars[-count:]), operands, strict=False))
            continue
        if not dependent.isdisjoint(map(id, operands)):
            dependent.update(map(id, eqn.outvars))
        equations.append(eqn.replace(invars=operands))
    outputs = [replacements.get(id(atom), atom) for atom in jaxpr.outvars]
    return jaxpr.replace(eqns=_live(equations, outputs), outvars=outputs)


def substituted(jaxpr: Jaxpr, functions: dict[int, Callable[..., Array]]) -> Jaxpr:
    """`jaxpr` with a function in place of each equation whose `id` is listed. The functions close over no array."""
    equations = []
    for eqn in jaxpr.eqns:
        if id(eqn) not in functions:
            equations.append(eqn)
            continue
        writer = _Writer()
        writer.write(_traced(functions[id(eqn)], eqn.invars), eqn.invars)
        equations += [*writer.equations[:-1], writer.equations[-1].replace(outvars=eqn.outvars)]
    return jaxpr.replace(eqns=equations)


@dataclasses.dataclass
class _Writer:
    """Collects the equations of a function and of those that it calls."""

    equations: list[Equation] = dataclasses.field(default_factory=list)
    constants: dict[Atom, AnyArray] = dataclasses.field(default_factory=dict)

    def write(self, closed: Jaxpr, operands: Sequence[Atom]) -> list[Atom]:
        """Add a copy of `closed` that acts on `operands`, and return its outputs."""
        jaxpr, values = opened(closed)
        inputs = [*map(self._constant, jaxpr.constvars, values, strict=True), *operands]
        names = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))
        rename = lambda atoms: [atom if isinstance(atom, core.Literal) else names[atom] for atom in atoms]
        for eqn in jaxpr.eqns:
            operands = rename(eqn.invars)
            if _is_users_call(eqn):
                outputs = self.write(callee(eqn), operands)
            elif eqn.primitive.name == "custom_vjp_call":
                outputs = self.write(_traced(_with_forward_mode(alone(jaxpr, eqn)), operands), operands)
            else:
                outputs = [core.Var(variable.aval) for variable in eqn.outvars]
                self.equations.append(eqn.replace(invars=operands, outvars=outputs))
            names.update(zip(eqn.outvars, outputs, strict=True))
        return rename(jaxpr.outvars)

    def _constant(self, original: Atom, value: AnyArray) -> Atom:
        if not is_key(value) or isinstance(value, jax.core.Tracer):
            variable = core.Var(original.aval)
            self.constants[variable] = value
            return variable
        with jax.core.eval_context():
            integers = np.asarray(jax.random.key_data(value))
        wrap = jax.make_jaxpr(lambda data: jax.random.wrap_key_data(data, impl=jax.random.key_impl(value)))(integers)
        return self.write(wrap, [self._constant(wrap.jaxpr.invars[0], integers)])[0]


def _is_users_call(eqn: Equation) -> bool:
    if not is_call(eqn) or eqn.effects or guarded_operands(eqn):
        return False
    return eqn.primitive.name not in ("jit", "pjit") or not is_library_code(source(callee(eqn)))


def _traced(function: Callable[..., PyTree], operands: Sequence[Atom]) -> Jaxpr:
    return jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in operands))


def _assembled(
    jaxpr: Jaxpr, constants: dict[Atom, AnyArray], equations: Sequence[Equation], outputs: Sequence[Atom]
) -> tuple[Jaxpr, list[AnyArray]]:
    def lift(atom: Atom) -> Atom:
        if not (isinstance(atom, core.Literal) and is_real(atom)):
            return atom
        variable = core.Var(atom.aval)
        constants[variable] = np.asarray(atom.val, atom.aval.dtype)  # type: ignore[attr-defined]
        return variable

    def lift_operands(eqn: Equation) -> Equation:
        has_literal = any(isinstance(atom, core.Literal) for atom in eqn.invars)
        return eqn.replace(invars=list(map(lift, eqn.invars))) if has_literal else eqn

    equations, outputs = list(map(lift_operands, _live(equations, outputs))), list(map(lift, outputs))
    effects = set().union(*(eqn.effects for eqn in equations))
    parts = dict(constvars=[], invars=[*constants, *jaxpr.invars], eqns=equations, outvars=outputs, effects=effects)
    return jaxpr.replace(**parts), list(constants.values())


def _live(equations: Sequence[Equation], outputs: Sequence[Atom]) -> list[Equation]:
    """The equations that the outputs need."""
    needed, kept = set(map(id, outputs)), []
    for eqn in reversed(equations):
        if eqn.effects or not needed.isdisjoint(map(id, eqn.outvars)):
            needed.update(map(id, eqn.invars))
            kept.append(eqn)
    return kept[::-1]


def _silent(item: Jaxpr | object) -> Jaxpr | object:
    """A jaxpr, or a parameter of an equation, without debug prints and callbacks at any depth."""
    if type(item) is tuple:
        return tuple(map(_silent, item))
    if not isinstance(item, core.Jaxpr | core.ClosedJaxpr) or not item.effects:
        return item
    jaxpr = opened(item)[0]
    others = lambda effects: {effect for effect in effects if "Debug" not in type(effect).__name__}
    equations = [
        eqn.replace(params={name: _silent(value) for name, value in eqn.params.items()}, effects=others(eqn.effects))
        for eqn in jaxpr.eqns
    ]
    jaxpr = jaxpr.replace(eqns=_live(equations, jaxpr.outvars), effects=others(jaxpr.effects))
    return jaxpr if isinstance(item, core.Jaxpr) else item.replace(jaxpr=jaxpr)


def _with_forward_mode(jaxpr: Jaxpr) -> Callable[..., list[Array]]:
    """A lone `custom_vjp` equation as a `custom_jvp` function. Its rule is the transpose of the user's."""
    function = jax.custom_jvp(lambda *values: run(jaxpr, *values))

    def push_forward(values: list[Array], tangents: dict[int, Array]) -> list[Array]:
        places, real_outputs = differentiable_part(jaxpr, values)
        outputs, pull_back = jax.vjp(real_outputs, *(values[place] for place in places))
        _, transposed = jax.vjp(pull_back, list(map(jnp.zeros_like, outputs)))
        return transposed(tuple(tangents[place] for place in places))[0]

    def rule(values: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[list[Array], list[Array]]:
        is_zero = lambda tangent: isinstance(tangent, jax.custom_derivatives.SymbolicZero)
        if not all(map(is_zero, tangents[: jaxpr.eqns[0].params["num_consts"]])):
            raise TypeError(
                f"The `custom_vjp` function {source(callee(jaxpr.eqns[0]))} closes over a value that is being "
                "differentiated, and its rule says nothing of that value. Pass it as an argument."
            )
        places, _ = differentiable_part(jaxpr, list(values))
        inputs = list(values), {i: jnp.zeros_like(values[i]) if is_zero(tangents[i]) else tangents[i] for i in places}
        # The user's rule may call the function again, and a second derivative needs that call's forward mode too.
        converted, constants = plain(jax.make_jaxpr(push_forward)(*inputs))
        changes, outputs = iter(run(converted, *constants, *jax.tree.leaves(inputs))), function(*values)
        pairs = zip(outputs, jaxpr.outvars, strict=True)
        return outputs, [next(changes) if is_real(variable) else zero_from_primal(value) for value, variable in pairs]

    function.defjvp(rule, symbolic_zeros=True)
    return function
