"""JAX's factorisations in NumPy.

NumPy raises if one matrix of a stack can't be factorised, where XLA gives NaN for that one. Such a stack goes to XLA.
"""

import numpy as np

from ..equations import Equation
from .elementary import Operation, Rule
from .in_xla import by_xla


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


def _substituted(eqn: Equation) -> Operation | None:
    """NumPy has only a general solver. For an upper triangle that exchanges no rows, and so is back substitution."""
    settings = eqn.params
    if not settings["left_side"] or settings["conjugate_a"] or eqn.invars[0].aval.ndim != eqn.invars[1].aval.ndim:
        return None
    rows = slice(None, None, -1 if settings["lower"] != settings["transpose_a"] else 1)

    def substitute(matrix: np.ndarray, sides: np.ndarray) -> np.ndarray:
        turned = (matrix.mT if settings["transpose_a"] else matrix)[..., rows, rows]
        unit = np.eye(matrix.shape[-1], dtype=matrix.dtype)
        upper = np.triu(turned, 1) + unit if settings["unit_diagonal"] else np.triu(turned)
        return np.linalg.solve(upper, sides[..., rows, :])[..., rows, :]

    return substitute


RULES: dict[str, Rule] = {
    "cholesky": _or_by_xla(lambda eqn: np.linalg.cholesky),
    "eigh": _or_by_xla(_eigh),
    "qr": _or_by_xla(_qr),
    "triangular_solve": _or_by_xla(_substituted),
}
