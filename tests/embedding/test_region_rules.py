import numpy as np
import pytest
from scipy.special import gammaln

from jaxdual.embedding.quadrature import ball_rule, box_rule, region_rule
from jaxdual.model.region import Region


def ball_moment(powers):
    """The mean of a monomial with even powers over the unit ball."""
    integral = lambda p: np.sum(gammaln((p + 1) / 2)) - gammaln(1 + np.sum(p + 1) / 2)
    return np.exp(integral(np.array(powers)) - integral(np.zeros(len(powers))))


@pytest.mark.parametrize(
    "powers, rtol", [((22,), 1e-12), ((12, 10), 1e-12), ((2, 2, 0), 0.03), ((2, 0, 0, 0, 0, 0, 0, 0, 0, 0), 0.03)]
)
def test_ball_rules(powers, rtol):
    nodes, weights = ball_rule(len(powers), 144 if len(powers) < 3 else 2000)
    assert weights @ np.prod(nodes**powers, 1) == pytest.approx(ball_moment(powers), rel=rtol)


@pytest.mark.parametrize("dim, rtol", [(2, 1e-12), (3, 0.05)])
def test_box_rules(dim, rtol):
    nodes, weights = box_rule(dim, 100, 1)
    assert weights @ (nodes[:, 0] + nodes[:, 1]) ** 2 == pytest.approx(2 / 3, rel=rtol)


@pytest.mark.parametrize("lower", [[0, -np.inf], [0, 0], [1.5, -np.inf], [-1, 0.01, 0.0]])
def test_a_cut_ellipsoid_against_rejection_sampling(lower):
    dim, radius = len(lower), np.array([2, 0.1, 1][: len(lower)])
    region = Region(center=np.zeros(dim), radius=radius, lower=np.array(lower), upper=np.full(dim, np.inf))
    inside = lambda x: (np.sum((x / radius) ** 2, 1) <= 1) & np.all(x >= lower, 1)
    draws = radius * np.random.default_rng(0).uniform(-1, 1, (10**6, dim))
    nodes, weights = region_rule(region, 3000, 0, 0)
    assert inside(nodes).all() and np.all(weights > 0)
    np.testing.assert_allclose(weights @ nodes**2, np.mean(draws[inside(draws)] ** 2, 0), rtol=0.03)
