"""JAX's factorisations in NumPy.

NumPy raises if one matrix of a stack can't be factorised, where XLA gives NaN for that one. Such a stack goes to XLA.
"""

import functools

import numpy as np
lazy import scipy.linalg

from ..equations import Equation
from .elementary import Operation, Rule
from .in_xla import by_xla

_LARGEST_FOR_NUMPY = 40  # rows of a triangle. For smaller ones, SciPy is not worth the time that it takes to import.


def _or_by_xla(rule: Rule) -> Rule:
    def guarded(eqn: Equation) -> Operation | None:
        if (operation := rule(eqn)) is None:
            return None

        def attempt(*matrices: np.ndarray) -> object:
            try:
                return operation(*matrices)
            except np.linalg.LinAlgError:
                return by_xla(eqn)(*matrices)

        return attempt

    return guarded


def _eigh(eqn: Equation) -> Operation | None:
    if eqn.params["subset_by_index"] is not None:
        return None
    return lambda matrix: np.linalg.eigh(matrix, "L" if eqn.params["lower"] else "U")[::-1]


def _qr(eqn: Equation) -> Operation | None:
    if eqn.params["pivoting"]:
        return None
    return lambda matrix: np.linalg.qr(matrix, "complete" if eqn.params["full_matrices"] else "reduced")


def _lu(stack: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The factors, the row that each row was exchanged with, and the order of the rows that this leaves."""
    factorise, (rows, columns) = scipy.linalg.get_lapack_funcs("getrf", (stack,)), stack.shape[-2:]
    factors, pivots = np.empty(stack.shape, stack.dtype), np.empty((*stack.shape[:-2], min(rows, columns)), np.int32)
    orders = np.broadcast_to(np.arange(rows, dtype=np.int32), stack.shape[:-1]).copy()
    for member in np.ndindex(stack.shape[:-2]):
        factors[member], pivots[member], _ = factorise(stack[member])
        order = orders[member]
        for row, other in enumerate(pivots[member]):
            order[row], order[other] = order[other], order[row]
    return factors, pivots, orders


def _substituted(eqn: Equation) -> Operation | None:
    """NumPy has only a general solver. For an upper triangle that exchanges no rows, and so is back substitution."""
    settings = eqn.params
    if not settings["left_side"] or settings["conjugate_a"] or eqn.invars[0].aval.ndim != eqn.invars[1].aval.ndim:
        return None
    if eqn.invars[0].aval.shape[-1] > _LARGEST_FOR_NUMPY:
        form = dict(
            trans=int(settings["transpose_a"]), lower=settings["lower"], unit_diagonal=settings["unit_diagonal"]
        )
        return functools.partial(scipy.linalg.solve_triangular, check_finite=False, **form)
    rows = slice(None, None, -1 if settings["lower"] != settings["transpose_a"] else 1)

    def substitute(matrix: np.ndarray, sides: np.ndarray) -> np.ndarray:
        turned = (matrix.mT if settings["transpose_a"] else matrix)[..., rows, rows]
        unit = np.eye(matrix.shape[-1], dtype=matrix.dtype)
        upper = np.triu(turned, 1) + unit if settings["unit_diagonal"] else np.triu(turned)
        return np.linalg.solve(upper, sides[..., rows, :])[..., rows, :]

    return substitute


RULES: dict[str, Rule] = {
    "cholesky": _or_by_xla(lambda eqn: np.linalg.cholesky),
    "lu": lambda eqn: _lu,
    "eigh": _or_by_xla(_eigh),
    "qr": _or_by_xla(_qr),
    "triangular_solve": _or_by_xla(_substituted),
}
