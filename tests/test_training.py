import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxdual.training import train

KEY = jax.random.key(0)
XS = np.random.default_rng(0).normal(size=(64, 3))
YS = XS @ np.array([1.0, -2.0, 0.5]) + 0.1 * np.random.default_rng(1).normal(size=64)
BEST = np.linalg.lstsq(XS, YS)[0]
SGD = optax.sgd(0.1)


def squared(w, batch):
    return jnp.mean((batch[0] @ w - batch[1]) ** 2)


def bowl(w, _):
    return jnp.sum((w - 3) ** 2)


@pytest.mark.parametrize("optimiser", [SGD, optax.lbfgs()], ids=["sgd", "line search"])
def test_full_batch_reaches_least_squares(optimiser):
    result = train(jnp.zeros(3), squared, optimiser, (XS, YS), epochs=20, steps=10)
    np.testing.assert_allclose(result.model, BEST, atol=1e-7)
    np.testing.assert_allclose(result.loss, squared(BEST, (XS, YS)))


def test_an_epoch_sees_each_row_once():
    result = train(jnp.zeros(64), lambda w, rows: -w[rows].sum(), SGD, np.arange(64), epochs=3, batch_size=8, key=KEY)
    np.testing.assert_allclose(result.model, 0.3)


def test_fresh_batches_train_a_module_in_float32():
    def draw(key):
        xs = jax.random.normal(key, (16, 3), jnp.float32)
        return xs, 2 * xs[:, :1]

    model = eqx.nn.MLP(3, 1, 4, 0, key=KEY, dtype=jnp.float32)
    loss = lambda model, batch: jnp.mean((jax.vmap(model)(batch[0]) - batch[1]) ** 2)
    result = train(model, loss, SGD, draw, epochs=4, steps=50, key=KEY)
    np.testing.assert_allclose(result.model.layers[0].weight, [[2, 0, 0]], atol=1e-4)


@pytest.mark.parametrize("progress", [False, True])
def test_early_stopping_keeps_the_best_model(progress):
    # The iterates are 3(1 - 0.8ⁿ), and the fifth is nearest to 2.
    validation = lambda w: (w - 2) ** 2
    result = train(jnp.zeros(()), bowl, SGD, epochs=50, validation=validation, patience=3, progress=progress)
    assert (result.history.best_epoch, result.history.epochs_run) == (5, 8) and result.ok
    np.testing.assert_allclose(result.model, 3 * (1 - 0.8**5))
    np.testing.assert_allclose(result.history.training[:8], 9 * 0.64 ** np.arange(8))
    assert np.isnan(result.history.validation[8:]).all()


def test_a_diverging_member_leaves_the_others_alone():
    run = lambda rate: train(jnp.zeros(()), bowl, optax.sgd(rate), epochs=30, steps=10)
    result = jax.vmap(run)(jnp.array([0.1, 1e3]))
    assert result.ok.tolist() == [True, False]
    np.testing.assert_allclose(result.model, [3, 0])


@pytest.mark.parametrize(
    "data, options, message",
    [((XS, YS[:5]), dict(key=KEY), "common"), ((XS, YS), {}, "key"), (None, dict(key=KEY), "arrays")],
)
def test_mistakes(data, options, message):
    with pytest.raises(ValueError, match=message):
        train(jnp.zeros(3), squared, SGD, data, epochs=1, batch_size=4, **options)
