"""The problems of `expectations` from one start. Half are put to a moving basis, whether or not it suits."""

import numpy as np

from . import expectations


class Case(expectations.Case):
    def __init__(self, seed):
        super().__init__(100_000 + seed)
        self.radius, self.points = 0.0, self.center[None]
        can_move = np.isfinite(self.t) and self.observable not in ("call", "step")
        self.options = dict(basis="moving" if seed % 4 == 1 else "moving grid") if seed % 2 and can_move else {}
        self.row = self.options.get("basis", "any basis" if self.family.grid else "no expectation")
