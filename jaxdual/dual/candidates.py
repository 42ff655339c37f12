"""The plans that could serve a problem, cheapest first; and the one to take where none can be tried out."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..errors import AccuracyError
from . import solve
from .lattice import Lattice, count, reach, rise
from .plan import Plan
from .task import Task

_ORDERS: dict[str, dict[int, tuple[int, ...]]] = {
    "monomial": {1: (16, 32, 64), 2: (12, 20, 32), 3: (8, 14, 22)},
    "hermite": {1: (32, 64, 128), 2: (24, 38, 56, 80), 3: (12, 20, 30, 42)},
    "legendre": {1: (40, 80, 160, 280), 2: (24, 40, 58, 80), 3: (14, 22, 32, 44)},
}
_MAX_SEARCHED = 250_000  # states


@dataclasses.dataclass(frozen=True)
class Wishes:
    """What the caller has fixed."""

    basis: str | None
    order: int | None
    truncation: str | None
    width: Any


def obstacle(task: Task, basis: str) -> str | None:
    """Why a basis can't serve, as far as the model's structure shows."""
    if basis != "legendre":
        return task.reading.obstacle
    return "a box holds at most 3 dimensions" if task.known.dim > 3 else None


def ladder(task: Task, basis: str, wishes: Wishes) -> Iterator[Plan]:
    """The plans of one basis, cheapest first."""
    dim, stationary = task.known.dim, not all(task.known.finite)
    orders: Any = [wishes.order] if wishes.order is not None else _ORDERS[basis].get(dim, range(6, 40, 4))
    if basis == "legendre":
        if dim == 3 and stationary and wishes.order is None:
            orders = (11, 15, 19)
        for order in orders:
            lattice = Lattice(dim, order, "axis")
            dense = stationary or (dim < 3 and lattice.size <= solve.MAX_FACTORISED)
            if dense and lattice.size > solve.MAX_FACTORISED:
                raise ValueError(f"`t=inf` needs a dense matrix, and {lattice.size:,} states are too large for memory.")
            yield Plan(basis, lattice, dense=dense)
        return
    degree = task.centred.polynomials[1].degree
    free = wishes.order is None
    truncation = wishes.truncation or ("axis" if dim < 3 or not free else "total")
    if basis == "monomial" and wishes.truncation in (None, "reach") and free and task.closure is not None:
        yield Plan(basis, task.closure)
        return
    limit = (
        solve.MAX_SQUARING
        if stationary
        else min(_MAX_SEARCHED, solve.MAX_NUMBERS // (4 * np.prod(task.shape, dtype=int)))
    )
    if basis == "monomial" and (truncation == "reach" or (dim > 3 and free and not wishes.truncation)):
        yield from _reaching(task, wishes.order, int(limit))
        return
    for order in orders:
        if not free or (order > degree and count(dim, order, truncation) <= limit):
            yield Plan(basis, Lattice(dim, order, truncation))


def _reaching(task: Task, order: int | None, limit: int) -> Iterator[Plan]:
    """Ever more of the monomials that the observable reaches, from the largest set that is cheap to solve."""
    stencil, f = task.centred.polynomials
    step, dim = max(1, rise(stencil)), task.known.dim
    depth = lambda order: max(order - f.degree, 0) // step + 3
    if order is not None:
        yield Plan("monomial", solve.reached(task.centred, dim, order, depth(order)), depth(order))
        return
    orders = range(f.degree + 2 * step, f.degree + 16 * step, step)
    found = ((reach(stencil, tuple(f.monomials), dim, n, depth(n), limit), depth(n)) for n in orders)
    small = []
    for (lattice, _), jumps in itertools.takewhile(lambda pair: pair[0], found):  # type: ignore[misc]
        if lattice.size <= 3000:
            small = [Plan("monomial", lattice, jumps)]
            continue
        yield from (*small, Plan("monomial", lattice, jumps))
        small = []
    yield from small


def bases(task: Task, wishes: Wishes) -> list[str]:
    """The bases to try, in order."""
    dim = task.known.dim
    if wishes.basis:
        names = [wishes.basis]
    elif wishes.width is not None:
        names = ["hermite"]
    elif wishes.truncation == "reach":
        names = ["monomial"]
    elif task.closure is not None and wishes.order is None:
        names = ["monomial", "legendre"]
    elif wishes.order is not None or dim > 3:
        names = ["monomial", "hermite", "legendre"]
    else:
        names = ["hermite", "legendre"] if all(task.known.finite) else ["legendre", "hermite"]
    if usable := [name for name in names if not obstacle(task, name)]:
        return usable
    reasons = "; and ".join(dict.fromkeys(str(obstacle(task, name)) for name in names))
    if wishes.basis:
        raise ValueError(f'`basis="{wishes.basis}"` can\'t serve: {reasons}. Leave `basis` to the library.')
    raise AccuracyError(f"No basis can serve: {reasons}. Use jd.monte_carlo.")


def fixed(task: Task, wishes: Wishes) -> Plan:
    """A plan that suits most problems of this structure, for when nothing can be tried out."""
    names = bases(task, wishes)
    if names == ["hermite", "legendre"] and task.known.dim == 1 and not task.known.varies:
        names = ["legendre"]
    plans = [plan for plan, _ in zip(ladder(task, names[0], wishes), range(2), strict=False)]
    if not plans:
        raise AccuracyError("Every lattice for this problem is too large for memory. Use jd.monte_carlo.")
    return widened(task, plans[-1], wishes)


def widened(task: Task, plan: Plan, wishes: Wishes) -> Plan:
    if wishes.width is None:
        return plan
    return dataclasses.replace(plan, placement=(tuple(task.region.center.tolist()), tuple(wishes.width.tolist())))
