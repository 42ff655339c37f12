"""The search by itself, and the candidates that eager and traced calls share."""

from typing import NamedTuple

import jax
import numpy as np
import pytest

import jaxdual as jd
from jaxdual.bases.basis import Score
from jaxdual.bases.plan import Wishes
from jaxdual.budget import Budget
from jaxdual.dual.problem import Problem
from jaxdual.model.equation import pose
from jaxdual.planning.planner import Planner
from jaxdual.search import best_of, compass, search


class Trial(NamedTuple):
    candidate: object
    miss: float

    @property
    def passes(self):
        return self.miss <= 1


def test_each_candidate_is_scored_once_and_none_after_the_first_that_passes():
    scored = []

    def candidates():
        assert (yield 9).miss == (yield 9).miss == 9
        yield from (n for n in (4, 1, 0))

    trials = search(candidates(), lambda n: scored.append(n) or Trial(n, n))
    assert scored == [9, 4, 1] and best_of(trials).candidate == 1


def test_a_compass_search_finds_the_lowest_point_of_a_bowl_within_its_tries():
    bowl = lambda position: Trial(position, 2 + (position[0] - 2) ** 2 + (position[1] + 3) ** 2)
    assert best_of(search(compass(tuple, (0, 0), 30, 1.0), bowl)).candidate == (2, -3)
    assert len(search(compass(tuple, (0, 0), 2, 1.0), bowl)) == 3


@pytest.mark.parametrize(
    "sde, t",
    [
        (jd.models.double_well(), 1.0),
        (jd.models.cir(), 1.0),
        (jd.models.duffing(), 0.5),
        (jd.models.pendulum(), np.inf),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_traced_call_takes_one_of_the_candidates_of_an_eager_search(sde, t):
    f, traced, offered = lambda x: x[-1] ** 2, [], []
    jax.eval_shape(lambda: traced.append(jd.expectation(sde, f, t).plan))
    problem = Problem.of(jd.Expectation, sde, pose(sde, f, t), rtol=1e-4, atol=None, local=False)

    def nearly(plan):
        """Each order does far better than the one before, and none passes."""
        offered.append(plan.placed(None))
        return Score(*[1 + (100 / plan.order) ** 9] * 2)

    search(Planner(problem, Budget()).candidates(Wishes()), nearly)
    assert traced[0].placed(None) in offered
