import jax
import numpy as np
import pytest

import jaxdual as jd

KEY, COUNT = jax.random.key(0), 2000
XS = np.linspace(-2, 2, 201)


def solve(kappa):
    return jd.expectation(jd.models.ornstein_uhlenbeck(kappa, sigma=0.5), lambda x: x[0] ** 2, 0.5, radius=2.0)


def law(x, kappa):
    """The mean and the variance at t = 0.5."""
    return x * np.exp(-kappa / 2), -np.expm1(-kappa) / (8 * kappa)


def observations(kappa, low=-2.0):
    rng = np.random.default_rng(0)
    x0s = rng.uniform(low, 2, COUNT)
    mean, variance = law(x0s, kappa)
    return x0s, rng.normal(mean, np.sqrt(variance)) ** 2


def error(network, kappa, xs=XS):
    mean, variance = law(xs, kappa)
    return np.sqrt(np.mean((network(xs) - mean**2 - variance) ** 2))


@pytest.fixture(scope="module")
def network():
    return jd.embed(solve(1.0), 4, key=KEY).network


def test_data_mend_wrong_equations(network):
    x0s, ys = observations(0.5)
    fit = jd.finetune(network, x0s, ys, key=KEY)
    assert fit.ok and error(fit.network, 0.5) < error(network, 0.5) / 8
    assert fit.error == pytest.approx(np.sqrt(np.mean((fit.network(x0s) - ys) ** 2)))
    same = jd.finetune(network, x0s[:, None].tolist(), ys[:, None])
    np.testing.assert_array_equal(same.network(XS), fit.network(XS))


def test_noise_does_not_spoil_right_equations(network):
    assert error(jd.finetune(network, *observations(1.0)).network, 1.0) < 0.005


def test_the_equations_hold_where_there_are_no_data(network):
    tuned = jd.finetune(network, *observations(0.5, low=1.0)).network
    assert error(tuned, 0.5, XS[XS > 1]) < 0.05
    assert error(tuned, 0.5, XS[XS < 1]) < 1.5 * error(network, 0.5, XS[XS < 1])


def test_a_shape_that_the_equations_lack_is_learned_from_clean_data(network):
    x0s, _ = observations(1.0)
    tuned = jd.finetune(network, x0s, network(x0s) + np.sin(1.5 * x0s)).network
    np.testing.assert_allclose(tuned(XS) - network(XS), np.sin(1.5 * XS), atol=0.03)


@pytest.mark.slow
def test_hold_is_a_number_of_observations_also_in_batches_under_vmap(network):
    x0s, _ = observations(1.0)
    tune = lambda hold: jd.finetune(network, x0s, network(x0s) + 0.1, hold=hold, key=KEY, batch_size=200, epochs=30)
    fits = jax.vmap(tune)(np.array([COUNT / 100, COUNT, np.nan]))
    shifts = np.mean(jax.vmap(lambda tuned: tuned(XS) - network(XS))(fits.network), 1)
    np.testing.assert_allclose(shifts, [0.1 / 1.01, 0.1 / 2, np.nan], rtol=0.03)
    assert fits.ok.tolist() == [True, True, False]


@pytest.mark.slow
def test_a_parametric_network_learns_its_parameter():
    network = jd.embed(solve, 8, ranges={"kappa": (0.4, 1.6)}, key=KEY).network
    tuned = jd.finetune(network, *observations(0.5)).network
    assert tuned.params["kappa"] == pytest.approx(0.5, abs=0.04) and error(tuned, 0.5) < 0.03


@pytest.mark.parametrize(
    "options, message",
    [
        (dict(network=np.sin), "jd.Network"),
        (dict(ys=[1.0, 2.0, 3.0]), r"shape \(2,\)"),
        (dict(ys=[1.0, np.nan]), "`ys` must be finite"),
        (dict(x0s=[], ys=[]), "no observations"),
        (dict(hold=0), "positive"),
        (dict(batch_size=1), "key"),
        (dict(optimiser="adam"), "optax"),
    ],
)
def test_mistakes(network, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jd.finetune(**dict(network=network, x0s=[0.0, 1.0], ys=[0.0, 1.0]) | options)
