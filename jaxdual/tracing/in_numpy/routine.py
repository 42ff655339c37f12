"""A jaxpr as a list of NumPy operations, with an account of the work that they take.

Work is counted and not timed, so that a program takes the same course on every run. For its unit, see
`jaxdual.budget`.
"""

import dataclasses
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.extend.core as core
import numpy as np

from ..equations import CUSTOM_RULES, Equation, Jaxpr, bodies, callee, is_call, is_key, opened, scan_counts
from . import elementary, indexing, matrices
from .elementary import Operation
from .in_xla import by_xla

Values = Sequence[Any]
Slots = tuple[int, ...]  # places in the list of a routine's values

# The work of calling NumPy, of one number that an operation reads or writes, and of a multiplication in a product.
_CALL, _NUMBER, _MULTIPLICATION = 2e-6, 4e-10, 5e-11
_SLOWER_NUMBERS = {"gather": 5, "scatter": 5, "sort": 50, "pow": 10}  # Any other scatter is 10 times slower again.
_FACTORISATIONS = {"cholesky": 1, "triangular_solve": 1, "lu": 1, "qr": 10, "eigh": 40, "svd": 60, "eig": 200}  # × m n²
_PRODUCT_CALL, _LAPACK_CALL = 5e-6, 1.5e-5
_LAPACK_SHARE = 0.2  # Compiling hardly speeds up products and factorisations, so only this share of their work counts.
_LONE_COMPILATION, _LONE_CALL = 0.03, 1e-4  # of an operation that has no rule
_RULES = elementary.RULES | indexing.RULES | matrices.RULES
_IDENTITIES = {"stop_gradient", "stage", "copy", "copy_p", "optimization_barrier"}
_OF_DIFFRAX = {"maybe_set", "select_if_vmap"}  # Its solves take so many steps that they are always worth compiling.


class Unsuited(Exception):
    """The program can't be run in NumPy, or would take more work there than it was allowed."""


@dataclasses.dataclass
class Account:
    """The work that may still be done."""

    left: float = math.inf

    def charge(self, work: float) -> None:
        self.left -= work
        if self.left < 0:
            raise Unsuited


class _Step(NamedTuple):
    operation: Operation
    operands: Slots
    results: Slots | int
    spent: Slots  # values that no later step reads


class Routine:
    """A jaxpr whose first `fixed` inputs stay the same from one round of a loop to the next.

    Calls are opened up, steps that no output needs are left out, and those that read only fixed inputs run once.

    Attributes:
        work: of one run, without that of the loops and branches in it, which charge for themselves.
        compiling: the work of compiling those operations that have no rule.
        length: the number of operations, those in loops and branches included.
    """

    def __init__(self, jaxpr: Jaxpr, fixed: int = 0, opens_calls: bool = True) -> None:
        count = len(opened(jaxpr)[0].invars)
        self.values: list[Any] = [None] * (1 + count)  # The first is the account.
        self.fixed, self.work, self.compiling, self.length = fixed, 0.0, 0.0, 0
        equations: list[tuple[Equation, Slots, Slots]] = []
        self.outputs = self._laid_out(jaxpr, range(1, 1 + count), equations, opens_calls)

        varying, once, each_time = set(range(1 + fixed, 1 + count)), [], []
        for eqn, operands, results in equations:
            if varying.isdisjoint(operands):
                once.append((eqn, operands, results))
            else:
                each_time.append((eqn, operands, results))
                varying.update(results)
        needed = set(self.outputs)
        self.each_time, self.work = self._steps(each_time, needed)
        self.once, self.work_once = self._steps(once, needed)

    def given(self, account: Account, fixed: Values = ()) -> Callable[..., list[Any]]:
        """The function of the other inputs."""
        account.charge(self.work_once)
        known = [account, *fixed, *self.values[1 + len(fixed) :]]
        _run(self.once, known)

        def function(*inputs: Any) -> list[Any]:
            account.charge(self.work)
            values = known.copy()
            values[1 + self.fixed : 1 + self.fixed + len(inputs)] = inputs
            _run(self.each_time, values)
            return [values[slot] for slot in self.outputs]

        return function

    def _laid_out(self, closed: Jaxpr, inputs: Sequence[int], equations: list, opens_calls: bool = True) -> Slots:
        """Gives each value a slot, appends the equations with theirs, and returns those of the outputs."""
        jaxpr, constants = opened(closed)
        slots = dict(zip(jaxpr.invars, inputs, strict=True))
        slots |= {
            variable: self._new(value, variable) for variable, value in zip(jaxpr.constvars, constants, strict=True)
        }
        slot_of = lambda atom: self._new(atom.val, atom) if isinstance(atom, core.Literal) else slots[atom]
        for eqn in jaxpr.eqns:
            operands = tuple(map(slot_of, eqn.invars))
            if eqn.effects or "callback" in eqn.primitive.name or eqn.primitive.name in _OF_DIFFRAX:
                raise Unsuited
            if eqn.primitive.name in _IDENTITIES:
                results = operands
            elif opens_calls and (call := _as_call(eqn, operands)):
                results = self._laid_out(*call, equations)
            else:
                results = tuple(self._new() for _ in eqn.outvars)
                equations.append((eqn, operands, results))
            slots.update(zip(eqn.outvars, results, strict=True))
        return tuple(map(slot_of, jaxpr.outvars))

    def _new(self, value: Any = None, atom: Any = None) -> int:
        self.values.append(value if value is None or is_key(value) else np.asarray(value, atom.aval.dtype))
        return len(self.values) - 1

    def _steps(self, equations: list[tuple[Equation, Slots, Slots]], needed: set[int]) -> tuple[list[_Step], float]:
        """The steps that lead to the `needed` slots, and their work. What they read is needed from then on."""
        steps, work = [], 0.0
        for eqn, operands, results in reversed(equations):
            if needed.isdisjoint(results):
                continue
            spent = tuple(set(operands) - needed)
            needed.update(operands)
            self.length += 1
            if nesting := _NESTINGS.get(eqn.primitive.name, _call if is_call(eqn) else None):
                operation, parts = nesting(eqn)
                steps.append(_Step(operation, (0, *operands), results, spent))
                self.length += sum(part.length for part in parts)
                self.compiling += sum(part.compiling for part in parts)
                continue
            if (by_rule := _by_rule(eqn)) is None:
                if bodies(eqn):
                    raise Unsuited
                self.compiling += _LONE_COMPILATION
            place = results if eqn.primitive.multiple_results else results[0]
            steps.append(_Step(by_rule or by_xla(eqn), operands, place, spent))
            work += _work_of(eqn) + (0 if by_rule else _LONE_CALL)
        return steps[::-1], work


def _run(steps: list[_Step], values: list[Any]) -> None:
    for operation, operands, results, spent in steps:
        found = operation(*[values[slot] for slot in operands])
        if type(results) is int:
            values[results] = found
        else:
            for slot, value in zip(results, found, strict=True):  # type: ignore[arg-type]
                values[slot] = value
        for slot in spent:
            values[slot] = None


def _by_rule(eqn: Equation) -> Operation | None:
    name = eqn.primitive.name
    if name == "platform_index":
        return lambda: np.int32(
            next(i for i, names in enumerate(eqn.params["platforms"]) if not names or "cpu" in names)
        )
    # Random keys and the narrow floats of machine learning are not among NumPy's own types.
    if name not in _RULES or any(getattr(a.aval.dtype, "kind", "V") == "V" for a in (*eqn.invars, *eqn.outvars)):
        return None
    if not eqn.primitive.multiple_results and (result := eqn.outvars[0].aval).size == 0:
        return lambda *_: np.zeros(result.shape, result.dtype)
    return _RULES[name](eqn)


def _work_of(eqn: Equation) -> float:
    name, result = eqn.primitive.name, eqn.outvars[0].aval
    if name in ("broadcast_in_dim", "squeeze", "slice", "transpose", "dynamic_slice"):  # These only make a view.
        return _CALL
    slowness = _SLOWER_NUMBERS.get(name, 50 if name.startswith("scatter") else 1)
    read = eqn.invars[1:] if name.startswith(("gather", "scatter")) else eqn.invars
    work = slowness * (_CALL + _NUMBER * (result.size + sum(atom.aval.size for atom in read)))
    if name == "dot_general":
        summed = math.prod(eqn.invars[0].aval.shape[axis] for axis in eqn.params["dimension_numbers"][0][0])
        return _PRODUCT_CALL + _LAPACK_SHARE * (work + _MULTIPLICATION * result.size * summed)
    if name in _FACTORISATIONS:
        matrix, last = eqn.invars[0].aval, eqn.invars[-1].aval
        multiplications = _FACTORISATIONS[name] * last.size * min(matrix.shape[-2:])
        calls = math.prod(matrix.shape[:-2]) if name == "lu" else 1  # It takes the matrices of a stack one by one.
        return calls * _LAPACK_CALL + _LAPACK_SHARE * (work + _MULTIPLICATION * multiplications)
    return work


def _as_call(eqn: Equation, operands: Slots) -> tuple[Jaxpr, Slots] | None:
    """The function whose values are those of the equation, and its operands. Rules for derivatives play no part."""
    name = eqn.primitive.name
    if name == "custom_vmap_call":
        return eqn.params["call"], operands
    if name == "custom_linear_solve":
        counts = eqn.params["const_lengths"]
        first = counts.matvec + counts.vecmat
        return eqn.params["jaxprs"].solve, operands[first : first + counts.solve] + operands[sum(counts) :]
    return (callee(eqn), operands) if is_call(eqn) or name in CUSTOM_RULES else None


Nesting = tuple[Operation, list[Routine]]  # an operation whose first operand is the account, and what it runs
_CALLED: weakref.WeakKeyDictionary[Jaxpr, Routine] = weakref.WeakKeyDictionary()  # JAX reuses a jitted function's.


def _call(eqn: Equation) -> Nesting:
    jaxpr = callee(eqn)
    routine = _CALLED.get(jaxpr) or _CALLED.setdefault(jaxpr, Routine(jaxpr))
    return lambda account, *operands: routine.given(account)(*operands), [routine]


def _cond(eqn: Equation) -> Nesting:
    branches = [Routine(branch) for branch in eqn.params["branches"]]
    return lambda account, which, *operands: branches[which].given(account)(*operands), branches


def _while(eqn: Equation) -> Nesting:
    for_test, for_body = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    test, body = Routine(eqn.params["cond_jaxpr"], for_test), Routine(eqn.params["body_jaxpr"], for_body)

    def loop(account: Account, *operands: Any) -> Values:
        is_running = test.given(account, operands[:for_test])
        step = body.given(account, operands[for_test : for_test + for_body])
        state: Values = operands[for_test + for_body :]
        while (running := is_running(*state)[0]).any():
            moved = step(*state)
            # Under `vmap` there is a flag for each member, and one that has finished keeps its state.
            state = (
                moved
                if running.all()
                else [np.where(running.T, new.T, old.T).T for new, old in zip(moved, state, strict=True)]
            )
        return state

    return loop, [test, body]


def _scan(eqn: Equation) -> Nesting:
    (fixed, carried), length = scan_counts(eqn), eqn.params["length"]
    body = Routine(eqn.params["jaxpr"], fixed)
    if any(is_key(variable.aval) for variable in eqn.outvars[carried:]):
        raise Unsuited

    def loop(account: Account, *operands: Any) -> Values:
        if length * body.work > account.left:
            raise Unsuited
        step, inputs = body.given(account, operands[:fixed]), operands[fixed + carried :]
        state: Values = operands[fixed : fixed + carried]
        stacks = [np.empty(variable.aval.shape, variable.aval.dtype) for variable in eqn.outvars[carried:]]
        for i in range(length)[:: -1 if eqn.params["reverse"] else 1]:
            found = step(*state, *[array[i] for array in inputs])
            state = found[:carried]
            for stack, row in zip(stacks, found[carried:], strict=True):
                stack[i] = row
        return [*state, *stacks]

    return loop, [body]


_NESTINGS = {"cond": _cond, "while": _while, "scan": _scan}
