"""The paper's cost, against equation (19) written out term by term."""

from math import factorial

import jax
import numpy as np
import pytest
from scipy.special import bernoulli

import jaxdual as jd

ORDER = 9
SIGMOID = [0.5] + [(2 ** (k + 1) - 1) * bernoulli(k + 1)[-1] / (k + 1) for k in range(1, ORDER + 1)]


def equation_18(u, network):
    r, q, s = np.asarray(network.weights[0]), np.asarray(network.weights[1][0]), np.asarray(network.biases[0])
    s = s + r @ np.asarray(u.region.center - network.center)
    wanted, total = dict(zip(map(tuple, u.indices.tolist()), np.asarray(u.coefficients), strict=True)), 0.0
    for a, b in np.ndindex(ORDER + 1, ORDER + 1):
        terms = [
            SIGMOID[k] / (factorial(a) * factorial(b) * factorial(k - a - b))
            * np.sum(q * r[:, 0] ** a * r[:, 1] ** b * s ** (k - a - b))
            for k in range(a + b, ORDER + 1)
        ]  # fmt: skip
        total += (wanted.get((a, b), 0) - sum(terms)) ** 2 if terms else 0
    return total


def expansion(center):
    options = dict(center=center, radius=0.5, basis="monomial", order=ORDER, rtol=None)
    return jd.expectation(jd.models.van_der_pol(), lambda x: x[1] ** 2, 0.1, **options)


@pytest.mark.slow
@pytest.mark.parametrize("centers", [[(0, 0)], [(1, -0.5)], [(0, 0), (0.5, 0.5)]])
def test_the_cost_is_equation_18(centers):
    expansions = [expansion(center) for center in centers]
    fit = jd.embed(expansions, 8, key=jax.random.key(0), method="taylor", order=ORDER, cost=1e-3)
    assert fit.ok and fit.cost <= 1e-3 and fit.error < 0.02 and fit.network.biases[1] == 0
    assert fit.cost == pytest.approx(sum(equation_18(u, fit.network) for u in expansions), rel=1e-5)


def test_a_missed_cost_is_reported():
    fit = jd.embed(expansion((0, 0)), 8, key=jax.random.key(0), method="taylor", order=ORDER, cost=1e-12, steps=3)
    assert not fit.ok and fit.steps == 3 and np.isfinite(fit.network([0.1, 0.2]))
