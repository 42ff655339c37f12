import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxdual as jd
from jaxdual.plot.functions import curve, heatmap, radial_error

plt.switch_backend("Agg")


@pytest.fixture(scope="module")
def u():
    """E[x] = x·exp(−t) in two dimensions."""
    yield jd.expectation(jd.SDE(lambda t, x, p: -x, lambda t, x, p: 1.0, 2), lambda x: x, 1.0, center=[1, 0], radius=2)
    plt.close("all")


def test_curves(u):
    ax = plt.subplots()[1]
    assert curve(u, ax, axis=1, at=[1.5, 0]) is ax
    (_, level), (x, slope) = (line.get_data() for line in ax.lines)
    inside = x**2 + 0.25 <= 4
    np.testing.assert_allclose(level[inside], 1.5 / np.e)
    np.testing.assert_allclose(slope, np.where(inside, x / np.e, np.nan), atol=1e-9)


def test_maps_show_only_the_region(u):
    shown = heatmap(u, output=0).collections[0].get_array()
    assert 1 - shown.mask.mean() == pytest.approx(np.pi / 4, abs=0.02)
    np.testing.assert_allclose([shown.min(), shown.max()], [-1 / np.e, 3 / np.e])
    with pytest.raises(ValueError, match="choose one with `output`"):
        heatmap(u)
    with pytest.raises(ValueError, match="below the dimension"):
        heatmap(u, axes=(0, 2))


def test_errors_of_a_network(u):
    bias = np.array([0.3, 0.4])
    zero = np.zeros((1, 2)), np.zeros((2, 1))
    network = jd.Network(zero, (np.zeros(1), bias), np.zeros(2), np.ones(2), np.zeros(0), (), (2,), "tanh")
    r, mse = radial_error(network, u, output=1).lines[0].get_data()
    np.testing.assert_allclose(mse, 0.16 + r**2 / (2 * np.e**2))
    assert heatmap(network, minus=u, output=1).collections[0].get_clim() == pytest.approx(
        [-0.4 - 2 / np.e, 0.4 + 2 / np.e]
    )
