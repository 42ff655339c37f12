"""Finds the polynomials in a traced function by running its operations on `Polynomials`.

A square root becomes a variable r of its own, and r² is replaced by the radicand at the end, so square-root noise has
a polynomial covariance. At a kink such as `maximum(x, 0)` the interpreter follows one branch and records the interval
on which that branch holds; whether paths stay there is for the caller to establish.

Only the operations and settings that are listed here are read. Any other makes its results `NotPolynomial`, and counts
as rough unless it is known to be smooth.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend.core as core
import numpy as np
from jaxtyping import Float

from ..arrays import AnyArray, Flag, Scalar, namespace
from ..tracing.equations import (
    CUSTOM_RULES,
    Atom,
    Equation,
    Jaxpr,
    callee,
    guarded_operands,
    has_library_rule,
    is_real,
    opened,
)
from .equations import is_call
from .moves import MOVES, move
from .polynomials import NotPolynomial, Polynomials, add_at, degree, multiply
from .program import Program
from .values import Dense, Value, as_polynomials, constant, evaluate

_SAME = {"convert_element_type", "copy", "copy_p", "real", "optimization_barrier", "name"}
_ARITHMETIC = {"add": operator.add, "add_any": operator.add, "sub": operator.sub, "mul": operator.mul}
_COMPARISONS = {"gt", "ge", "lt", "le"}
_BRANCHES = {"max", "min", "abs", *_COMPARISONS}
_ROOTS = {"sqrt", "rsqrt", "pow", "log", "log2"}
_ALGEBRA = {"neg", "div", "integer_pow", "square", "dot_general", "reduce_sum", "reduce_prod", "cumsum", "cumprod"}
_TRIGONOMETRIC = {"sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"}
_SPECIAL = {"exp", "exp2", "expm1", "log1p", "logistic", "erf", "erfc", "erf_inv", "lgamma", "digamma", "polygamma"}
_LINEAR = {"conv_general_dilated", "reduce_window_sum", "stop_gradient", "select_n"}  # in their real operands
_SMOOTH = {
    "one_minus_square",
    *MOVES,
    *_SAME,
    *_ARITHMETIC,
    *_ROOTS,
    *_ALGEBRA,
    *_TRIGONOMETRIC,
    *_SPECIAL,
    *_LINEAR,
    "scatter-mul",
}


Results = Value | list[Value] | list[Polynomials]  # of one operation. A lone value stands for each of its results.
Stateless = Dense | Polynomials  # a value that the state doesn't enter


class Interval(NamedTuple):
    """Where along one axis a root is real, or a branch that was followed holds."""

    axis: int
    lower: Scalar
    upper: Scalar


@dataclasses.dataclass
class Interpreter:
    """One pass over programs of the same state, and what it met on the way."""

    dim: int
    radicands: list[tuple[int, Polynomials]] = dataclasses.field(default_factory=list)
    intervals: list[Interval] = dataclasses.field(default_factory=list)
    branch: str | None = None  # the operation at which one branch was followed
    rooted: bool = False  # a root, power or logarithm of the state
    rough: str | None = None  # an operation on the state that may have a kink or a jump
    # For each square root met, the number of its first variable. Given beforehand, it says which roots are equal.
    root_numbers: list[int] = dataclasses.field(default_factory=list)
    _roots_met: int = 0
    _roots: dict[Hashable, int] = dataclasses.field(default_factory=dict)
    _parametric: dict[int, Value] = dataclasses.field(default_factory=dict)  # by `id`: what a parameter or time enters

    def run(self, program: Program, *args: Value) -> list[Value]:
        """The program's outputs, square roots and all."""
        return self.call(program.code.jaxpr, [*map(constant, program.constants, program.traced, strict=True), *args])

    def call(self, closed: Jaxpr, args: Sequence[Value]) -> list[Value]:
        """The outputs of an open or a closed jaxpr."""
        jaxpr, constants = opened(closed)
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(constant, constants), *args], strict=True))
        read = lambda atom: constant(atom.val) if isinstance(atom, core.Literal) else known[atom]
        for eqn in jaxpr.eqns:
            operands = [read(atom) for atom in eqn.invars]
            found = _attempt(self._equation, jaxpr, eqn, operands)
            results: Sequence[Value] = found if isinstance(found, list) else [found] * len(eqn.outvars)
            if any(map(self._is_parametric, operands)):
                self._parametric.update((id(result), result) for result in results)
            known.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def finish[Result](self, rule: Callable[..., Result], *outputs: Value) -> Result | NotPolynomial:
        """`rule` applied to the outputs as `Polynomials`, or the reason why they are not."""
        return _attempt(lambda: rule(*map(as_polynomials, outputs)))

    def _is_parametric(self, value: Value) -> bool:
        return not value.fixed if isinstance(value, Dense) else id(value) in self._parametric

    def _equation(self, jaxpr: Jaxpr, eqn: Equation, args: list[Value]) -> Results:
        name = eqn.primitive.name
        if all(map(_is_stateless, args)):
            return self._without_state(jaxpr, eqn, args)
        if (count := guarded_operands(eqn)) and all(map(_is_stateless, args[count:])):
            # The assertion is tested on zeros, and the values that it guards pass on.
            zeros = [np.zeros(atom.aval.shape, atom.aval.dtype) for atom in eqn.invars[:count]]
            extras = evaluate(jaxpr, eqn, [*zeros, *map(_array, args[count:])])[:-count]
            return [*(Dense(extra, False) for extra in extras), *args[:count]]
        if is_call(eqn):
            return self.call(callee(eqn), args)
        if name in CUSTOM_RULES:
            outputs = self.call(callee(eqn), args)
            if any(map(self._is_parametric, args)) and not has_library_rule(eqn):
                # The coefficients would be differentiated as the function's body has it, and not as its rule does.
                raise NotPolynomial("a custom derivative rule")
            return outputs
        if name == "cond" and _is_stateless(args[0]):
            return self._cond(eqn.params["branches"], args[0], args[1:])
        self.rooted |= name in _ROOTS
        if name not in _SMOOTH or not _is_precise(eqn.outvars[0]):
            self.rough = self.rough or name
        return self._rule(jaxpr, eqn, args)

    def _without_state(self, jaxpr: Jaxpr, eqn: Equation, args: list[Any]) -> Results:
        name, fixed = eqn.primitive.name, all(arg.fixed for arg in args)
        # Keep track of the zeros in an array of parameters, as in `sigma * eye(n)`.
        if not fixed and is_call(eqn) and not guarded_operands(eqn):
            return self.call(callee(eqn), args)
        if not fixed and name in _SMOOTH and any(map(_has_zeros, args)):
            result = _attempt(self._rule, jaxpr, eqn, args)
            if not isinstance(result, NotPolynomial):
                return result
        results: list[Value] = [Dense(value, fixed) for value in evaluate(jaxpr, eqn, list(map(_array, args)))]
        return results

    def _cond(self, branches: Sequence[Jaxpr], which: Any, args: list[Value]) -> list[Value]:
        if which.fixed:
            return self.call(branches[int(_array(which))], args)
        cases = zip(*(self.call(branch, args) for branch in branches), strict=True)
        return [_attempt(_select, Dense(_array(which), False), case) for case in cases]

    def _rule(self, jaxpr: Jaxpr, eqn: Equation, args: list[Value]) -> Results:
        """One operation on polynomials. Raises `NotPolynomial` if its result is none."""
        name, params, shape = eqn.primitive.name, eqn.params, eqn.outvars[0].aval.shape
        if not (_is_precise(eqn.outvars[0]) or name in _COMPARISONS):
            reasons = (arg for arg in args if isinstance(arg, NotPolynomial))
            raise next(reasons, NotPolynomial(f"{name} to {eqn.outvars[0].aval.dtype}"))
        if name == "select_n":
            return _select(args[0], args[1:])
        if name in MOVES:
            return move(jaxpr, eqn, args)
        a, *rest = operands = [as_polynomials(arg) for arg in args]
        if any(operand.size == 0 for operand in operands):
            return _of_empty(name, shape)
        if name in _ARITHMETIC:
            return _ARITHMETIC[name](*operands)
        if name in _SAME:
            return operands
        if name == "neg":
            return -a
        if name == "one_minus_square":
            return Polynomials.constant(1.0, True) - a * a
        if name == "div":
            return a * self._power(rest[0], -1, "division by the state")
        if name in ("integer_pow", "square", "sqrt", "rsqrt"):
            return self._power(a, {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}.get(name) or params["y"], name)
        if name == "pow" and _is_one_fixed_number(rest[0]):
            return self._power(a.broadcast(shape), rest[0].dense().ravel().item(0), "a fractional power")
        if name in ("pow", "log", "log2") and not a.is_constant:
            self._assume_positive(self.reduced(a))
        # A `precision` of another type names an algorithm, which may round its operands.
        if name == "dot_general" and isinstance(params["precision"], tuple | None):
            return _dot(a, rest[0], params["dimension_numbers"], shape)
        if name in ("reduce_sum", "reduce_prod"):
            return _reduce(name, a, params["axes"], shape)
        if name == "cumsum" and not params["reverse"]:
            return _running_sum(a, params["axis"])
        if name in _BRANCHES:
            return self._follow(name, operands, shape)
        if name == "sign":
            self._assume_positive(self.reduced(a))
        raise NotPolynomial("a power with a parameter as its exponent" if name == "pow" else name)

    def _power(self, base: Polynomials, power: float, name: str) -> Polynomials:
        """A whole power, or a half one as a power of the base's square root. `name` is the reason if it is neither."""
        if power >= 0 and power % 1 == 0:
            return base ** int(power)
        has_no_sums = len(set(base.elements.tolist())) == len(base.elements)
        has_no_zeros = len(base.elements) == base.size
        if has_no_sums and base.is_constant and (power > 0 or has_no_zeros):
            return dataclasses.replace(base, values=base.values**power)
        if power % 1 == 0:  # Only a product of square roots has a reciprocal, which a Stratonovich drift cancels.
            has_only_roots = all(variable >= self.dim for monomial in base.monomials for variable, _ in monomial)
            if not (has_no_sums and has_no_zeros and has_only_roots):
                raise NotPolynomial(name)
            monomials = [tuple((v, p * int(power)) for v, p in monomial) for monomial in base.monomials]
            return dataclasses.replace(base, monomials=monomials, values=base.values**power)
        base = self.reduced(base)
        self._assume_positive(base)
        if power % 0.5:
            raise NotPolynomial(name)
        return Polynomials.variables(base.shape, self._root_number(base), int(2 * power))

    def _root_number(self, radicand: Polynomials) -> int:
        """Equal radicands share their variables, so that two calls of sqrt(v) multiply to v."""
        fresh = self.dim + sum(earlier.size for _, earlier in self.radicands)
        if self._roots_met == len(self.root_numbers):
            terms = radicand.fixed and (radicand.elements.tobytes(), *radicand.monomials, radicand.values.tobytes())
            self.root_numbers.append(self._roots.setdefault((radicand.size, terms), fresh) if terms else fresh)
        number = self.root_numbers[self._roots_met]
        self._roots_met += 1
        if number == fresh:
            self.radicands.append((number, radicand))
        return number

    def reduced(self, value: Value) -> Polynomials:
        """`value` with the squares of its square roots replaced by their radicands."""
        terms = as_polynomials(value)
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

    def _follow(self, name: str, operands: list[Polynomials], shape: tuple[int, ...]) -> Value:
        """The branch on which the state is the larger side of a comparison, or passes a clamp unchanged."""
        a, b = (*map(self.reduced, operands), Polynomials.constant(0.0, True))[:2]
        live, other = (b, a) if a.is_constant else (a, b)
        margin = (other - live if name == "min" else live - other).broadcast(shape)
        located = self._assume_positive(margin, strictly=name in _COMPARISONS)
        # An element without the state has no branch to follow, unless it is a clamp's tie such as `maximum(0, 0)`.
        varying = {element for element, monomial in zip(margin.elements, margin.monomials, strict=True) if monomial}
        needed = margin.size if name in _COMPARISONS else len(set(margin.elements))
        if not (located and other.is_constant and len(varying) == needed):
            raise NotPolynomial(name)
        self.branch = self.branch or name
        if name in ("max", "min", "abs"):
            return live.broadcast(shape)
        return Dense(np.full(shape, (name in ("gt", "ge")) == (live is a)), True)

    def _assume_positive(self, value: Polynomials, strictly: bool = False) -> bool:
        """Record where each element is ≥ 0. False if one is not at most quadratic in a single variable."""
        located = True
        for element in np.unique(value.elements):
            part = value.take(np.flatnonzero(value.elements == element))
            axes = {v for monomial in part.monomials for v, _ in monomial}
            if len(axes) > 1 or part.degree > 2:
                located = False
            elif axes:
                coefficients = add_at(part.degree + 1, np.array([*map(degree, part.monomials)]), part.values)
                self.intervals.append(Interval(axes.pop(), *_positive_interval(coefficients, strictly)))
        return located


def _positive_interval(c: Float[AnyArray, " coefficients"], strictly: bool) -> tuple[Scalar, Scalar]:
    """The rightmost interval on which c₀ + c₁x (+ c₂x²) is ≥ 0.

    If it is nowhere so, or is 0 throughout and must be `strictly` positive, the interval is the empty (∞, ∞).
    """
    xp, inf = namespace(c), np.inf
    with np.errstate(all="ignore"):
        if len(c) == 2:
            rootless, root = c[1] == 0, xp.where(c[1] == 0, -inf, -c[0] / c[1])
            lower, upper = xp.where(c[1] >= 0, root, -inf), xp.where(c[1] >= 0, inf, root)
            rising: Flag = np.False_
        else:
            gap = c[1] ** 2 - 4 * c[0] * c[2]
            q = -(c[1] + xp.copysign(xp.sqrt(gap), c[1])) / 2
            low, high = (xp.where(gap > 0, pick(q / c[2], c[0] / q), -inf) for pick in (xp.minimum, xp.maximum))
            lower, upper = xp.where(c[2] < 0, low, high), xp.where(c[2] < 0, high, inf)
            rootless, rising = gap <= 0, c[2] > 0
        everywhere = rising | (c[0] > 0) | (xp.all(c == 0) & (not strictly))
        return xp.where(rootless, xp.where(everywhere, -inf, inf), lower), xp.where(rootless, inf, upper)


def _attempt[Result](rule: Callable[..., Result], *args: object) -> Result | NotPolynomial:
    """The result of `rule`, or the reason why it has none."""
    try:
        return rule(*args)
    except NotPolynomial as reason:
        return reason


def _is_stateless(value: Value) -> bool:
    return isinstance(value, Dense) or (isinstance(value, Polynomials) and value.is_constant)


def _array(stateless: Any) -> AnyArray:
    return stateless.value if isinstance(stateless, Dense) else stateless.dense()


def _is_one_fixed_number(value: Polynomials) -> bool:
    return value.fixed and value.is_constant and bool(np.ptp(value.dense()) == 0)


def _has_zeros(stateless: Stateless) -> bool:
    """Whether some element is 0 whatever the parameters."""
    if isinstance(stateless, Polynomials):
        return len(stateless.elements) < stateless.size
    return stateless.fixed and isinstance(stateless.value, np.ndarray) and not stateless.value.all()


def _is_precise(variable: Atom) -> bool:
    """Whether it is real, in float32 or better. A narrower float rounds a function to a staircase."""
    return is_real(variable) and variable.aval.dtype.itemsize >= 4


def _of_empty(name: str, shape: tuple[int, ...]) -> Polynomials:
    """The result of an operation on an array with no elements, such as `x[1:]` in one dimension."""
    if math.prod(shape) and name not in ("reduce_sum", "reduce_prod", "dot_general"):
        raise NotPolynomial(name)
    return Polynomials.constant(np.full(shape, float(name == "reduce_prod")), True)


def _select(which: Value, cases: Sequence[Value]) -> Polynomials:
    """For each element, the case that `which` names. A choice that a parameter makes keeps the terms of all cases."""
    if not isinstance(which, Dense):
        raise which if isinstance(which, NotPolynomial) else NotPolynomial("where")
    parts = []
    for number, case in enumerate(cases):
        if which.fixed and not np.any(which.value == number):
            continue
        part, xp = as_polynomials(case), namespace(which.value, getattr(case, "values", case))
        chosen = (np if which.fixed else xp).broadcast_to(which.value, part.shape).ravel()[part.elements].astype(
            int
        ) == number
        masked = dataclasses.replace(part, values=xp.where(chosen, part.values, 0), fixed=False)
        parts.append(part.take(np.flatnonzero(chosen)) if which.fixed else masked)
    return Polynomials.total(parts[0].shape, parts)


def _reduce(name: str, a: Polynomials, axes: Sequence[int], shape: tuple[int, ...]) -> Polynomials:
    """The sum or the product over these axes."""
    places = np.moveaxis(np.arange(a.size).reshape(a.shape), axes, range(len(axes)))
    if name == "reduce_prod":
        return functools.reduce(operator.mul, map(a.gather, places.reshape(-1, *shape)))
    return a.scatter(np.argsort(places.ravel()) % math.prod(shape), shape)


def _running_sum(a: Polynomials, axis: int) -> Polynomials:
    """The sum of the array's copies, shifted along the axis by 0, 1, 2, … places."""
    places, steps = np.arange(a.size).reshape(a.shape), np.indices(a.shape)[axis]
    sources = [np.where(steps >= shift, np.roll(places, shift, axis), -1) for shift in range(a.shape[axis])]
    return Polynomials.total(a.shape, [a.gather(source) for source in sources])


def _dot(a: Polynomials, b: Polynomials, numbers: jax.lax.DotDimensionNumbers, shape: tuple[int, ...]) -> Polynomials:
    """`jax.lax.dot_general`. Two terms are multiplied if they agree along the batch axes and the summed ones."""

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
