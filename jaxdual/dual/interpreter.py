"""Finds the polynomials in a traced function by running its operations on `Polynomials`.

A square root becomes a variable r of its own, and r² is replaced by the radicand at the end, so square-root noise has
a polynomial covariance. At a kink such as `maximum(x, 0)` the interpreter follows one branch and records the interval
on which that branch holds; whether paths stay there is for the caller to establish.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.extend.core as core
import jax.numpy as jnp
import numpy as np

from ..errors import is_traced
from ..program import Program, key_of
from .host import namespace
from .polynomial import NotPolynomial, Polynomials, add_at, degree, multiply


class Dense(NamedTuple):
    """An array that doesn't depend on the state. It is `fixed` if it doesn't depend on a parameter or time either."""

    value: Any
    fixed: bool


Value = Dense | Polynomials | NotPolynomial

_CALLS = {"jit", "pjit", "closed_call", "core_call", "remat", "remat2", "checkpoint"}
_CUSTOM = {"custom_jvp_call", "custom_vjp_call"}
_RESHAPES = {"squeeze", "reshape", "broadcast_in_dim", "transpose", "rev", "tile", "pad"}
_CUTS_AND_JOINS = {"slice", "split", "unstack", "concatenate", "stack"}
_MOVES = _RESHAPES | _CUTS_AND_JOINS | {"gather", "scatter", "dynamic_slice", "dynamic_update_slice"}
_SAME = {"convert_element_type", "copy", "copy_p", "real", "optimization_barrier", "name"}
_ARITHMETIC = {"add": operator.add, "add_any": operator.add, "sub": operator.sub, "mul": operator.mul}
_BRANCHES = {"max", "min", "abs", "gt", "ge", "lt", "le"}
_ROOTS = {"sqrt", "rsqrt", "pow", "log"}
_JUMPS = {"sign", "clamp", "floor", "ceil", "round", "rem", "atan2", "sort", "reduce_max", "reduce_min"}
_ROUGH = _BRANCHES | _JUMPS | {"cond", "scan", "while"}


@dataclasses.dataclass
class Interpreter:
    """One pass over programs of the same state, and what it met on the way."""

    dim: int
    radicands: list[tuple[int, Polynomials]] = dataclasses.field(default_factory=list)
    intervals: list[tuple[int, Any, Any]] = dataclasses.field(default_factory=list)  # (axis, lower, upper)
    kinks: list[tuple[int, Any]] = dataclasses.field(default_factory=list)  # (axis, position), perhaps infinite
    branch: str | None = None  # the operation at which one branch was followed
    rooted: bool = False  # a root, power or logarithm of the state
    rough: str | None = None  # an operation on the state that may have a kink or a jump
    _roots: dict[Any, int] = dataclasses.field(default_factory=dict)

    def run(self, program: Program, *args: Value) -> list[Value]:
        """The program's outputs, square roots and all."""
        pairs = zip(program.constants, program.traced, strict=True)
        constants = [Dense(_literal(value).value, False) if traced else _literal(value) for value, traced in pairs]
        return self._jaxpr(program.code.jaxpr, [*constants, *args])

    def finish(self, rule: Any, *outputs: Value) -> Any:
        """`rule` applied to the outputs as `Polynomials`, or the reason why they are not."""
        return self._attempt(lambda: rule(*map(_lift, outputs)))

    def _attempt(self, rule: Any, *args: Any) -> Any:
        try:
            return rule(*args)
        except NotPolynomial as reason:
            return reason

    def _jaxpr(self, jaxpr: Any, args: Sequence[Value]) -> list[Value]:
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], args, strict=True))
        read = lambda atom: _literal(atom.val) if isinstance(atom, core.Literal) else known[atom]
        for eqn in jaxpr.eqns:
            results = self._attempt(self._equation, jaxpr, eqn, [read(atom) for atom in eqn.invars])
            known.update(
                zip(eqn.outvars, results if type(results) is list else [results] * len(eqn.outvars), strict=True)
            )
        return [read(atom) for atom in jaxpr.outvars]

    def _call(self, inner: Any, args: Sequence[Value]) -> list[Value]:
        return self._jaxpr(getattr(inner, "jaxpr", inner), [*map(_literal, getattr(inner, "consts", ())), *args])

    def _equation(self, jaxpr: Any, eqn: Any, args: list[Value]) -> Any:
        name, params = eqn.primitive.name, eqn.params
        stateless = all(isinstance(a, Dense) or (isinstance(a, Polynomials) and a.is_constant) for a in args)
        fixed = stateless and all(a.fixed for a in args)  # type: ignore[union-attr]
        if not fixed and (name in _CALLS or (name in _CUSTOM and not stateless)):
            return self._call(params.get("jaxpr") or params["call_jaxpr"], args)
        if not fixed and name == "cond" and isinstance(args[0], Dense) and not stateless:
            branches = [self._call(branch, args[1:]) for branch in params["branches"]]
            return [self._attempt(_select, args[0], cases) for cases in zip(*branches, strict=True)]
        if not stateless:
            self.rooted |= name in _ROOTS
            self.rough = self.rough or (name if name in _ROUGH or not _is_real(eqn.outvars[0]) else None)
            return self._rule(jaxpr, eqn, args)
        # Keep track of the zeros in an array of parameters, as in `sigma * eye(n)`.
        has_zeros = not fixed and any(len(_lift(a).elements) < _lift(a).size for a in args)
        if has_zeros and name not in _BRANCHES and _is_real(eqn.outvars[0]):
            result = self._attempt(self._rule, jaxpr, eqn, args)
            if not isinstance(result, NotPolynomial):
                return result
        values = [a.value if isinstance(a, Dense) else a.dense() for a in args]  # type: ignore[union-attr]
        return [Dense(value, fixed) for value in _evaluate(jaxpr, eqn, values)]

    def _rule(self, jaxpr: Any, eqn: Any, args: list[Value]) -> Any:
        name, params, shape = eqn.primitive.name, eqn.params, eqn.outvars[0].aval.shape
        if name == "select_n":
            return _select(args[0], args[1:])
        if name in _MOVES or name == "scatter-add":
            return _move(jaxpr, eqn, args)
        a, *rest = operands = [_lift(arg) for arg in args]
        if name in _ARITHMETIC:
            return _ARITHMETIC[name](*operands)
        if name in _SAME and _is_real(eqn.outvars[0]):
            return operands
        if name == "neg":
            return -a
        if name == "div":
            return a * self._power(rest[0], -1, "division by the state")
        if name in ("integer_pow", "square", "sqrt", "rsqrt"):
            return self._power(a, {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}.get(name) or params["y"], name)
        if name == "pow" and rest[0].fixed and rest[0].is_constant and np.ptp(rest[0].dense()) == 0:
            return self._power(a.broadcast(shape), rest[0].dense().flat[0], "a fractional power")
        if name in ("pow", "log") and not a.is_constant:
            self._assume_positive(self.reduced(a))
        if name == "dot_general":
            return _dot(a, rest[0], params["dimension_numbers"], shape)
        if name in ("reduce_sum", "reduce_prod"):
            places = np.moveaxis(np.arange(a.size).reshape(a.shape), params["axes"], range(len(params["axes"])))
            if name == "reduce_prod":
                return functools.reduce(operator.mul, map(a.gather, places.reshape(-1, *shape)))
            return a.scatter(np.argsort(places.ravel()) % math.prod(shape), shape)
        if name == "cumsum" and not params["reverse"]:
            places = np.arange(a.size).reshape(a.shape)
            steps = np.indices(a.shape)[params["axis"]]
            sources = [np.where(steps >= k, np.roll(places, k, params["axis"]), -1) for k in range(steps.max() + 1)]
            return Polynomials.total(shape, [a.gather(source) for source in sources])
        if name in _BRANCHES:
            return self._follow(name, operands, shape)
        if name == "sign":
            self._assume_positive(self.reduced(a), kink=True)
        raise NotPolynomial("a power with a parameter as its exponent" if name == "pow" else name)

    def _power(self, base: Polynomials, power: float, name: str) -> Polynomials:
        if power >= 0 and power % 1 == 0:
            return base ** int(power)
        single = len(set(base.elements.tolist())) == len(base.elements)
        if single and base.is_constant and (power > 0 or len(base.elements) == base.size):
            return dataclasses.replace(base, values=base.values**power)
        if power % 1 == 0:  # Only a product of square roots has a reciprocal, which a Stratonovich drift cancels.
            if not single or len(base.elements) < base.size or any(v < self.dim for m in base.monomials for v, _ in m):
                raise NotPolynomial(name)
            monomials = [tuple((v, p * int(power)) for v, p in monomial) for monomial in base.monomials]
            return dataclasses.replace(base, monomials=monomials, values=base.values**power)
        base = self.reduced(base)
        self._assume_positive(base)
        if power % 0.5:
            raise NotPolynomial(name)
        # Equal radicands share their variables, so that two calls of sqrt(v) multiply to v.
        key = (base.elements.tobytes(), *base.monomials, base.values.tobytes()) if base.fixed else len(self._roots)
        if key not in self._roots:
            self._roots[key] = self.dim + sum(radicand.size for _, radicand in self.radicands)
            self.radicands.append((self._roots[key], base))
        return Polynomials.variables(base.shape, self._roots[key], int(2 * power))

    def reduced(self, value: Value) -> Polynomials:
        """`value` with the squares of its square roots replaced by their radicands."""
        terms = _lift(value)
        for first, radicand in reversed(self.radicands):
            while True:
                own = lambda v, p, first=first, size=radicand.size: first <= v < first + size and p >= 2
                squares = np.array([next((v for v, p in m if own(v, p)), -1) for m in terms.monomials], int)
                if not np.any(hit := squares >= 0):
                    break
                part = terms.take(np.flatnonzero(hit))
                lowered = [multiply(m, ((int(v), -2),)) for m, v in zip(part.monomials, squares[hit], strict=True)]
                part = dataclasses.replace(part, monomials=lowered)
                keys = radicand.elements
                part = part.contract(squares[hit] - first, part.elements, radicand, keys, 0 * keys, terms.shape)
                terms = terms.take(np.flatnonzero(~hit)) + part
        if any(v >= self.dim for monomial in terms.monomials for v, _ in monomial):
            raise NotPolynomial("sqrt")
        return terms

    def _follow(self, name: str, operands: list[Polynomials], shape: tuple[int, ...]) -> Any:
        """The branch on which the state is the larger side of a comparison, or passes a clamp unchanged."""
        a, b = (*map(self.reduced, operands), Polynomials.constant(0.0, True))[:2]
        live, other = (b, a) if a.is_constant else (a, b)
        located = self._assume_positive(other - live if name == "min" else live - other, kink=True)
        if not (located and other.is_constant):
            raise NotPolynomial(name)
        self.branch = self.branch or name
        if name in ("max", "min", "abs"):
            return live.broadcast(shape)
        return Dense(np.full(shape, (name in ("gt", "ge")) == (live is a)), True)

    def _assume_positive(self, value: Polynomials, kink: bool = False) -> bool:
        """Record where each element is ≥ 0. False if one is not at most quadratic in a single variable."""
        located = True
        for element in np.unique(value.elements):
            part = value.take(np.flatnonzero(value.elements == element))
            axes = {v for monomial in part.monomials for v, _ in monomial}
            if len(axes) > 1 or part.degree > 2:
                located = False
            elif axes:
                coefficients = add_at(part.degree + 1, np.array([*map(degree, part.monomials)]), part.values)
                axis, (roots, interval) = axes.pop(), _positive_interval(coefficients)
                self.intervals.append((axis, *interval))
                self.kinks.extend((axis, root) for root in roots if kink)
        return located


def _positive_interval(c: Any) -> tuple[list[Any], tuple[Any, Any]]:
    """The roots of c₀ + c₁x (+ c₂x²), infinite if it has none, and the rightmost interval on which it is ≥ 0."""
    xp, inf = namespace(c), np.inf
    with np.errstate(all="ignore"):
        if len(c) == 2:
            root = xp.where(c[1] == 0, -inf, -c[0] / c[1])
            return [root], (xp.where(c[1] >= 0, root, -inf), xp.where(c[1] >= 0, inf, root))
        gap = c[1] ** 2 - 4 * c[0] * c[2]
        q = -(c[1] + xp.copysign(xp.sqrt(gap), c[1])) / 2
        low, high = (xp.where(gap > 0, pick(q / c[2], c[0] / q), -inf) for pick in (xp.minimum, xp.maximum))
        return [low, high], (xp.where(c[2] < 0, low, high), xp.where((c[2] < 0) & (gap > 0), high, inf))


def _literal(value: Any) -> Dense:
    return Dense(value, False) if is_traced(value) else Dense(np.asarray(value), True)


def _is_real(variable: Any) -> bool:
    return jnp.issubdtype(variable.aval.dtype, jnp.floating)


def _lift(value: Value) -> Polynomials:
    if isinstance(value, NotPolynomial):
        raise value
    return Polynomials.constant(*value) if isinstance(value, Dense) else value


def _single(jaxpr: Any, eqn: Any) -> Any:
    """One equation as a function of its inputs."""
    inputs = [core.Var(atom.aval) for atom in eqn.invars]
    alone = jaxpr.replace(constvars=[], invars=inputs, outvars=eqn.outvars, eqns=[eqn.replace(invars=inputs)])
    cast = lambda value, variable: namespace(value).asarray(value, variable.aval.dtype)
    return lambda *values: jax.core.eval_jaxpr(alone, [], *map(cast, values, inputs))


def _evaluate(jaxpr: Any, eqn: Any, values: Sequence[Any]) -> list[Any]:
    if is_traced(values):
        return _single(jaxpr, eqn)(*values)
    with jax.ensure_compile_time_eval():
        return [np.asarray(result) for result in _single(jaxpr, eqn)(*values)]


_SOURCES: dict[Any, list[np.ndarray]] = {}


def _sources(jaxpr: Any, eqn: Any, numbered: list[np.ndarray]) -> list[np.ndarray]:
    """`_evaluate`, remembered for small arrays, since a model is read again on every call."""
    if sum(array.size for array in numbered) > 1000 or len(_SOURCES) > 10_000:
        return _evaluate(jaxpr, eqn, numbered)
    key = eqn.primitive, key_of([sorted(eqn.params.items()), numbered])
    return _SOURCES.get(key) or _SOURCES.setdefault(key, _evaluate(jaxpr, eqn, numbered))


def _move(jaxpr: Any, eqn: Any, args: list[Value]) -> list[Polynomials]:
    """An operation that only moves elements is run on their serial numbers, to see where each goes."""
    numbered, parts, count = [], [], 0
    for atom, arg in zip(eqn.invars, args, strict=True):
        if _is_real(atom):
            part = _lift(arg)
            parts.append(dataclasses.replace(part, elements=part.elements + count))
            numbered.append(count + np.arange(part.size, dtype=atom.aval.dtype).reshape(atom.aval.shape))
            count += part.size
        elif isinstance(arg, Dense) and arg.fixed:
            numbered.append(arg.value)
        else:
            raise NotPolynomial("an index that is not constant")
    if eqn.primitive.name == "scatter-add":
        with jax.ensure_compile_time_eval():
            _, pull = jax.vjp(lambda updates: _single(jaxpr, eqn)(*numbered[:2], updates), numbered[2])
            targets = np.asarray(pull([numbered[0] + 1])[0], int) - 1
        return [_lift(args[0]) + _lift(args[2]).scatter(targets, eqn.outvars[0].aval.shape)]
    pool = Polynomials.total((count,), parts) if len(parts) > 1 else parts[0]
    sources = _sources(jaxpr, eqn, numbered)
    if any(np.isnan(source).any() for source in sources):
        raise NotPolynomial("an index out of range")
    return [pool.gather(source.astype(int)) for source in sources]


def _select(which: Value, cases: Sequence[Value]) -> Polynomials:
    if not isinstance(which, Dense):
        raise which if isinstance(which, NotPolynomial) else NotPolynomial("where")
    parts = []
    for number, case in enumerate(cases):
        if which.fixed and not np.any(which.value == number):
            continue
        part, xp = _lift(case), namespace(which.value, getattr(case, "values", case))
        chosen = (np if which.fixed else xp).broadcast_to(which.value, part.shape).ravel()[part.elements] == number
        masked = dataclasses.replace(part, values=xp.where(chosen, part.values, 0), fixed=False)
        parts.append(part.take(np.flatnonzero(chosen)) if which.fixed else masked)
    return Polynomials.total(parts[0].shape, parts)


def _dot(a: Polynomials, b: Polynomials, numbers: Any, shape: tuple[int, ...]) -> Polynomials:
    def flat(side: Polynomials, axes: Sequence[int]) -> tuple[np.ndarray, int]:
        """Each term's position along `axes`, flattened, and the number of such positions."""
        position, size = 0 * side.elements, 1
        for axis in axes:
            along = side.elements // math.prod(side.shape[axis + 1 :]) % side.shape[axis]
            position, size = position * side.shape[axis] + along, size * side.shape[axis]
        return position, size

    (a_sum, b_sum), (a_batch, b_batch) = numbers
    a_free = [axis for axis in range(len(a.shape)) if axis not in (*a_sum, *a_batch)]
    columns, width = flat(b, [axis for axis in range(len(b.shape)) if axis not in (*b_sum, *b_batch)])
    rows = flat(a, [*a_batch, *a_free])[0] * width
    return a.contract(flat(a, [*a_batch, *a_sum])[0], rows, b, flat(b, [*b_batch, *b_sum])[0], columns, shape)
