"""The search among the candidate plans, where values are known, and the refusal if none passes."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np

from ..errors import TURN_FLOAT64_ON, AccuracyError, float64_advice, is_traced
from ..precision import is_promoted, kept_exact
from . import placement, slopes, tails
from .candidates import Wishes, bases, ladder, widened
from .plan import Plan
from .results import Expansion
from .task import UNSEEN_F, Task


class Attempt(NamedTuple):
    """One solve of a search, at the output where it is furthest from its tolerance."""

    basis: str
    order: int
    error: float
    tolerance: float


def refined(task: Task, wishes: Wishes, found: Expansion) -> Expansion:
    """A solve whose derivatives in the starting point pass too, or else the one that comes nearest."""
    if found.is_exact or task.rtol is None or (miss := slopes.misses(found).max()) <= 1:
        return found
    search = Search(task, with_slopes=True)
    with contextlib.suppress(AccuracyError):  # The next basis may have hazards of its own.
        search.climb_bases(wishes, found)
    return search.best if search.best is not None and search.miss < miss else found


class _BoxSetting(NamedTuple):
    """What a search varies of a box, at one order."""

    stretch: float = 1.0  # multiplies the scale of the map
    boldness: float = 1.0  # multiplies the noise of the particles that set the walls
    style: tuple[bool, bool] = placement.STYLES[0]
    focused: bool = False  # whether the map is centred on a kink of the model

    def placed(self, task: Task) -> Any:
        rows = placement.legendre(
            task.sight.survey(self.boldness), task.region, self.stretch, self.boldness, self.style
        )
        return placement.focused(rows, task.kink(rows)) if self.focused else rows


class Search:
    """Tries plans until one passes, and keeps the best. `with_slopes` asks that of derivatives in the start too."""

    def __init__(self, task: Task, with_slopes: bool = False) -> None:
        self.task, self.with_slopes = task, with_slopes
        self.attempts: list[Attempt] = []
        self.best: Expansion | None = None
        self.miss = np.inf
        self.doubt: str | None = None  # why a solve was not trusted, whatever its checks
        self.values_passed = False  # in some solve, although its derivatives may not have

    def run(self, wishes: Wishes) -> Expansion:
        """The cheapest solve that passes."""
        if is_traced(self.task.problem):
            return self.differentiate(wishes)
        self.climb_bases(wishes, None)
        found, task = kept_exact(self.conclude()), self.task
        again = jax.tree.map(lambda leaf: leaf, found)  # A refiner that held `found` itself would keep it alive.
        return slopes.refinable(found, lambda: refined(task, wishes, again))

    def differentiate(self, wishes: Wishes) -> Expansion:
        """Under a derivative the values are searched for first, which is far faster."""
        task = dataclasses.replace(self.task, problem=self.task.known)
        least = Search(task).run(wishes)
        # The starting point may be among the variables. Serving it costs little for a smooth model in 1 dimension.
        if task.known.dim == 1 and not task.reading.not_smooth:
            least = refined(task, wishes, least)
        self.repeat(least)
        if self.miss > 1 and task.rtol is not None:
            self.climb_bases(wishes, least)
        return self.conclude()

    def repeat(self, solved: Expansion) -> None:
        """Attempt the plan of an earlier solve."""
        self.attempt(solved.layout, None if solved.layout.basis == "monomial" else np.asarray(solved.placement))

    def climb_bases(self, wishes: Wishes, least: Expansion | None) -> None:
        """Try each basis in turn. That of `least` starts at its order."""
        task, names = self.task, bases(self.task, wishes)
        if not task.faces[1]:
            if "legendre" not in names:
                self.refuse(
                    "paths reach a face of the domain or a clamp, which only a box in up to 3 dimensions can follow"
                )
            names = ["legendre"]
        for name in names:
            self.check_tails(name)
            lowest = least.layout.order if least and least.layout.basis == name else 0
            plans = (widened(task, plan, wishes) for plan in ladder(task, name, wishes) if plan.order >= lowest)
            climb = {"monomial": self.climb, "hermite": self.climb_hermite, "legendre": self.climb_box}[name]
            (self.climb if wishes.width is not None else climb)(plans, name == names[-1])
            if self.miss <= 1 or (task.rtol is None and wishes.order is not None):
                break

    def follow(self, plan: Plan) -> Expansion:
        """One solve. A search follows if the plan was made for another task: other paths, or the values alone."""
        if plan.basis != "legendre" and not self.task.faces[1]:
            self.refuse("paths reach a face of the domain or a clamp, which the basis of `plan` can't follow")
        self.check_tails(plan.basis)
        missed = self.attempt(plan).max() > 1 and self.task.rtol is not None
        if missed and (self.values_passed or self.task.has_outgrown(plan)):
            return self.run(Wishes(None, None, None, None))
        return self.conclude()

    def check_tails(self, basis: str) -> None:
        if (flags := self.task.hazards(basis == "legendre")).any():
            self.refuse(
                tails.HAZARDS[np.argmax(flags)],
                "If the model is only meant near the region, give it a `domain`, or pass `local=True`.",
            )

    def conclude(self) -> Expansion:
        if self.best is not None and self.best.ok and (self.miss <= 1 or self.task.rtol is None):
            return self.best
        if self.doubt:
            self.refuse(*self.doubt.split(". ", 1))
        if not self.attempts:
            self.refuse("every lattice for this problem is too large for memory")
        if self.values_passed:
            self.refuse(
                f"the values meet the tolerance, but the derivative's estimated error is {self.miss:.2g} times its own",
                "Try a looser `rtol`, an `atol`, or a smaller `radius`.",
            )
        if is_promoted() and self.task.rtol is not None and self.task.rtol < np.finfo(np.float32).eps:
            self.refuse("float32 can't hold a value to so small an `rtol`", f"Loosen it, or {TURN_FLOAT64_ON}.")
        best = min(self.attempts, key=lambda a: np.nan_to_num(a.error / (a.tolerance + 1e-300), nan=np.inf))
        if not np.isfinite(best.error):
            self.refuse(
                "no solve gave finite values: the model or `f` may be undefined, unstable or very stiff where paths go"
            )
        self.refuse(
            f"the best of {len(self.attempts)} solves ({best.basis}, order {best.order}) has an estimated error of "
            f"{best.error:.1e} against a tolerance of {best.tolerance:.1e}",
            "Try a smaller `radius` (it should be of the order of the paths' own spread), a shorter time, a looser "
            "`rtol`, an `atol` if the answer is near 0, or jd.monte_carlo. "
            "jd.plot.convergence(error) draws the search.",
        )

    def refuse(self, reason: str, advice: str = "Use jd.monte_carlo.") -> NoReturn:
        error = AccuracyError(f"No answer can be vouched for: {reason}. {advice}{float64_advice()}")
        error.attempts = tuple(self.attempts)
        raise error

    def attempt(self, plan: Plan, where: Any = None) -> np.ndarray:
        """By what factor the first and the last check miss the tolerance, in the values or in their derivatives."""
        where = self.task.place(plan) if where is None else where
        if doubts := [doubt for doubt, holds in self.task.doubts(plan, where).items() if holds]:
            self.doubt = doubts[0]
            return np.full(2, np.inf)
        result, value_misses, derivative_misses, sees_f = self.task.attempt(plan, where)
        if not sees_f:
            self.doubt = UNSEEN_F
            return np.full(2, np.inf)
        misses, bound, tolerance = (np.asarray(a, float) for a in (value_misses, result.bound, result.tolerance))
        with np.errstate(all="ignore"):
            worst = np.argmax(np.nan_to_num(bound / tolerance))
        self.attempts.append(Attempt(plan.basis, plan.order, float(bound[worst]), float(tolerance[worst])))
        self.values_passed |= bool(result.ok)
        if self.task.rtol is not None:
            if result.ok and derivative_misses[-1] > 1:
                self.refuse(
                    "the derivative moves a jump or a kink that does not lie across one variable, or one of too many",
                    "Make the threshold's argument a state variable, smooth the step, or take finite differences.",
                )
            misses = np.maximum(misses[[0, -1]], derivative_misses[:2])
        if self.with_slopes:
            misses = np.maximum(misses, slopes.misses(result)[[0, -1]])
        if self.best is None or misses.max() < self.miss:
            self.best, self.miss = result, misses.max()
        return misses

    def hopeless(self) -> bool:
        """Whether the last two solves had not one digit right."""
        rtol = 1e-4 if self.task.rtol is None else max(float(self.task.rtol), 1e-12)
        return len(self.attempts) > 1 and not any(a.error < 0.5 * a.tolerance / rtol for a in self.attempts[-2:])

    def climb(self, plans: Iterator[Plan], last: bool) -> None:
        before = np.inf
        for plan in plans:
            miss = self.attempt(plan).max()
            if miss <= 1 or not miss < before:
                return
            before = miss

    def descend(self, miss_at: Callable[[float], float], value: float, factor: float, tries: int) -> float:
        """Multiply `value` by `factor`, or else divide it, for as long as the miss falls."""
        turned = False
        for _ in range(tries):
            if miss_at(value) <= 1:
                break
            if miss_at(value * factor) < 0.9 * miss_at(value):
                value, turned = value * factor, True
            elif turned:
                break
            else:
                factor, turned = 1 / factor, True
        return value

    def climb_hermite(self, plans: Iterator[Plan], last: bool) -> None:
        stretch, before, task = 1.0, np.inf, self.task
        for plan in plans:
            miss_at = functools.cache(
                lambda s, plan=plan: self.attempt(plan, placement.hermite(task.sight.survey(), task.region, s)).max()
            )
            # Past a time that depends on the model, this basis has spurious growing modes at every width.
            if miss_at(stretch) > 1 and miss_at(stretch * 1.15) > 1 and self.hopeless() and not last:
                return
            stretch = self.descend(miss_at, stretch, 1.15, 4)
            if miss_at(stretch) <= 1 or not miss_at(stretch) < before / 3:
                return
            before = miss_at(stretch)

    def climb_box(self, plans: Iterator[Plan], last: bool) -> None:
        before, setting = np.inf, _BoxSetting()
        for plan in plans:
            misses = functools.cache(lambda setting, plan=plan: self.attempt(plan, setting.placed(self.task)))
            setting = self.tune_box(misses, setting, cheap=plan.lattice.size <= 2000 and not self.task.known.varies)
            miss = misses(setting).max()
            # Go on to a costly order only if the last one gained enough to make it worth a try.
            if self.miss <= 1 or (plan.lattice.size > 3000 and not miss < min(before, 300)):
                return
            before = miss

    def tune_box(self, misses: Callable[[_BoxSetting], np.ndarray], setting: _BoxSetting, cheap: bool) -> _BoxSetting:
        """Change one part of the setting at a time, for as long as that helps and the tolerance is missed."""
        miss = lambda setting: misses(setting).max()
        # The walls are at fault if the check that moves them is well the worse.
        for _ in range(4 if cheap else 1):
            (order_miss, wall_miss), wider = misses(setting), setting._replace(boldness=1.3 * setting.boldness)
            if not (wall_miss > max(1, 2 * order_miss) and misses(wider)[1] < wall_miss / 2):
                break
            setting = wider
        changes: list[dict[str, Any]] = [dict(focused=True)] * (cheap and self.task.reading.not_smooth is not None)
        if cheap or not np.isfinite(miss(setting)):
            changes += [dict(style=style) for style in placement.STYLES]
        for change in changes:
            if miss(setting) > 1 and miss(other := setting._replace(**change)) < miss(setting) / 2:
                setting = other
        if not cheap:
            return setting
        stretched = lambda stretch: miss(setting._replace(stretch=stretch))
        setting = setting._replace(stretch=self.descend(stretched, setting.stretch, 0.4, 3))
        drawn_in = lambda boldness: miss(setting._replace(boldness=boldness))
        return setting._replace(boldness=self.descend(drawn_in, setting.boldness, 1 / 1.3, 1))
