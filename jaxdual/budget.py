"""How much work a call may do, and the bar that shows how much of it is done.

Work is counted from the sizes and the steps of what is solved, never by a clock, so that a result doesn't depend on the
machine. The unit is what takes two CPU cores about a second.
"""

import contextlib
import dataclasses
import math
import sys
import threading
from collections.abc import Hashable, Iterator

lazy from tqdm.auto import tqdm

from .arguments import non_negative, require_known

_QUIET_SECONDS, _REDRAW_SECONDS = 2.0, 0.25
_BAR = "{desc}: {percentage:3.0f}% of the budget |{bar}| {elapsed}"


@dataclasses.dataclass
class Budget:
    """The work that a call may do, and what it has spent."""

    total: float = math.inf
    spent: float = 0.0
    doing: str = "reading the model"  # for the bar
    ran_out: bool = False  # whether something was left undone for want of work
    _compiled: set[Hashable] = dataclasses.field(default_factory=set)

    @classmethod
    def of(cls, default: float, effort: float) -> Budget:
        """A verb's `default`, times the caller's `effort`."""
        require_known(effort, ValueError("`effort` must be a fixed number, but it is traced."))
        if effort != math.inf and not non_negative(effort, "effort") > 0:
            raise ValueError("`effort` must be positive.")
        return cls(default * float(effort))

    @property
    def left(self) -> float:
        return max(self.total - self.spent, 0.0)

    def affords(self, work: float) -> bool:
        self.ran_out |= work > self.left
        return work <= self.left

    def spend(self, work: float) -> None:
        self.spent += float(work)

    def compiling(self, program: Hashable, work: float) -> float:
        """The work of compiling a program, which a call is charged once, whether or not an earlier call has done it."""
        is_new = program not in self._compiled
        self._compiled.add(program)
        return work * is_new

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """Past two seconds, draw a bar on a terminal or in a notebook. A thread keeps it moving during a solve."""
        is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        if not is_watched:
            yield
            return
        done = threading.Event()
        painter = threading.Thread(target=self._paint, args=(done,), daemon=True)
        painter.start()
        try:
            yield
        finally:
            done.set()
            painter.join()

    def _paint(self, done: threading.Event) -> None:
        if done.wait(_QUIET_SECONDS):
            return
        with tqdm(total=1.0, desc=f"jaxdual, {self.doing}", bar_format=_BAR, leave=False) as bar:
            while not done.wait(_REDRAW_SECONDS):
                bar.n = min(self.spent / self.total, 1.0)
                bar.set_description_str(f"jaxdual, {self.doing}")
