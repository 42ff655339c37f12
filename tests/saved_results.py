"""Writes a fixture for `data/` with one result of each kind, and beside each the answers that it gave then.

    python tests/saved_results.py <file> results later_results

`format_1_full.npz` has `results` from the library of commit 7b97b06, and `format_1_last.npz` has `later_results` from
903b3a4, the last to write format 1. `format_2.npz` holds both, loaded and saved again, and
`format_2_moving.npz` holds `moving_results`. `format_3.npz` holds `hidden_results`, and
`format_3_mesh.npz`, `format_3_counts.npz` and `format_3_linear.npz` hold `mesh_results`, `count_results` and
`linear_results`.
A fixture is never rewritten: a new format gets a new one.
"""

import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdual as jd
from jaxdual import models
from jaxdual.quantities.density import CountDensity
from jaxdual.training import train

KEY, TIMES = jax.random.key(0), np.linspace(0, 1, 11)
SERIES = np.exp(-1.5 * TIMES)[:, None] + 0.01 * np.sin(40 * TIMES)[:, None]
square = lambda x: x[-1] ** 2

# Each is a model, `f`, `t`, and the options that a plan for it must be given again.
QUESTIONS = {
    "hermite": (models.double_well(), square, [0.5, 1.0], {}),
    "hermite in 2 dimensions": (models.van_der_pol(), lambda x: x**2, 0.1, {}),
    "box": (models.ckls(), square, 0.5, dict(center=0.5)),
    "box in 2 dimensions": (models.pendulum(), square, 0.3, {}),
    "stationary": (models.double_well(), square, np.inf, {}),
    "reach": (models.lorenz96(6), square, 0.02, {}),
    "closed": (models.heston(), lambda x: x[0] ** 2, 1.0, dict(center=[0.0, 0.2])),
}


def answers(result):
    """What a user would ask of a result, as a list of arrays."""
    if isinstance(result, jd.Estimator):
        with warnings.catch_warnings(action="ignore"):
            return jax.tree.leaves(result(SERIES))
    if isinstance(result, jd.Estimate):
        return jax.tree.leaves((result.params, result.confidence_interval(), result.aic, result.residuals))
    if isinstance(result, jd.FirstPassage):
        return [read(0.3) for read in (result.survival, result.probability, result.density, result.mean)]
    if isinstance(result, jd.Density):
        y = 2.0 if isinstance(result, CountDensity) else 0.3
        return [result(y), result.cdf(y), result.quantile(0.5), result.absorbed, result.error]
    if isinstance(result, jd.Generator):
        return [result.dense(), result.indices]
    if not isinstance(result, jd.Fit | jd.Network | jd.Expectation | jd.Moments):
        return [leaf for leaf in jax.tree.leaves(result) if not isinstance(leaf, str)]
    function = result.network if isinstance(result, jd.Fit) else result
    x = np.linspace(0.05, 0.35, 3 * function.dim).reshape(3, -1)
    if isinstance(function, jd.Expectation) and function.series.basis.is_discrete:
        x = np.ones_like(x).cumsum(0)
    if isinstance(function, jd.Network):
        return [function(x), function(x, **dict.fromkeys(function.names, 0.7))]
    return jax.tree.leaves((function(x), function.error(x), function.ok))


def results():
    found = {name: jd.expectation(sde, f, t, **options) for name, (sde, f, t, options) in QUESTIONS.items()}
    ou, well = models.ornstein_uhlenbeck(sigma=0.05), models.double_well()
    mean = lambda kappa: jd.expectation(ou.replace(kappa=kappa), lambda x: x[0], 1.0)
    boxed = lambda t: jd.expectation(well, square, t, basis="legendre", order=40)
    trained = lambda **options: jd.train_estimator(ou, {"kappa": (1.0, 2.0)}, 1.0, TIMES, key=KEY, **options)
    estimator = trained(paths=4000, hidden=(8, 8))
    try:
        jd.expectation(well, square, 1.0, basis="monomial")
    except jd.AccuracyError as error:
        found["attempts"] = error.attempts
    return found | {
        "generator": jd.generator(well, 6, center=0.2, width=0.5),
        "training": train(jnp.zeros(2), lambda w, _: jnp.sum((w - 3) ** 2), optax.sgd(0.25), epochs=3),
        "posterior": estimator(SERIES),
        "monomials of order 17": jd.expectation(well, square, 0.05, basis="monomial", order=17, rtol=None),
        "moments": jd.moments(models.duffing(), [0.1, 0.2]),
        "batch of boxes": jax.vmap(boxed)(jnp.array([0.5, 1.0])),
        "deep network": jd.embed(found["hermite"], (3, 3), key=KEY, activation="tanh"),
        "parametric network": jd.embed(mean, 4, key=KEY, ranges={"kappa": (0.5, 1.0)}, activation="sin").network,
        "estimator": estimator,
        "estimator of the paper": trained(paths=500, method="paper", hidden=5, epochs=5, transfer="sine"),
    }


def later_results():
    """What commit 7b97b06 could not save."""
    ts, ou, oscillator = 0.3 * np.arange(100), models.ornstein_uhlenbeck(sigma=0.05), models.duffing()
    fitted = lambda sde: jd.estimate(sde, ts, jd.simulate(sde, np.ones(sde.dim), ts, key=KEY, dt=0.01))
    return {
        "estimate in a box": fitted(models.ckls()),
        "estimate on patches": fitted(oscillator),
        "estimator with ranges": jd.train_estimator(ou, {"kappa": (1.0, 2.0)}, 1.0, TIMES, key=KEY, hidden=(8, 8)),
    }


def moving_results():
    """The kinds that format 2 gained later."""
    ts, oscillator = 0.3 * np.arange(100), models.duffing()
    return {
        "moving lattice": jd.moments(models.pendulum(sigma=0.2), 0.3, center=0.2, radius=0.25, basis="moving"),
        "estimate on bundles": jd.estimate(oscillator, ts, jd.simulate(oscillator, [1, 1], ts, key=KEY, dt=0.01)),
    }


def hidden_results():
    """The kinds that format 3 added."""
    ts, seen = 0.3 * np.arange(40), jd.observe.gaussian(lambda t, x, p: x[:1], 0.1)
    ou, well, lorenz = models.ornstein_uhlenbeck(), models.double_well(), models.lorenz63()
    ys = jd.simulate(well, 1.0, ts, key=KEY, dt=0.01, paths=1)[0]
    return {
        "estimate with a profile": jd.estimate(ou, ts, ys, observation=seen),
        "states on a grid": jd.smooth(well, ts, ys, observation=seen),
        "Gaussian likelihood": jd.log_likelihood(well, ts, ys, observation=seen, method="gaussian"),
        "likelihood by particles": jd.log_likelihood(
            lorenz, 0.01, [1.0, 1.1, 0.9], observation=seen, initial=[1, 1, 1]
        ),
    }


def mesh_results():
    """The kinds that format 3 gained later."""
    walk = jd.SDE(lambda t, x, p: p, lambda t, x, p: 1.0, 1, 0.5, domain=(-1, 1), boundary="absorbing")
    exit, ou = jd.first_passage(walk, [0.5, 1.0], radius=0.5), models.ornstein_uhlenbeck()
    return {
        "first passage": exit,
        "survival": exit.survival,
        "density": jd.density(walk, 0.5, 0.1),
        "correlation": jd.correlation(ou, square, [0.0, 1.0]),
        "spectrum": jd.spectrum(ou, square, [0.0, 1.0]),
        "likelihood with an absorbing face": jd.log_likelihood(walk, 0.3, [0.0, 0.4, 0.2, 1.0]),
    }


def count_results():
    """The kinds that came with counts."""
    sde = jd.reactions("X", {"-> X": 3.0, "2 X -> X": 0.5})
    return {
        "table": jd.expectation(sde, square, [0.5, 1.0], center=2, radius=1),
        "law of counts": jd.density(sde, [0.5, 1.0], 1),
        "likelihood of counts": jd.log_likelihood(sde, 0.3, [1, 2, 2, 4, 3]),
    }


def linear_results():
    return {"moments of a linear model": jd.moments(models.ornstein_uhlenbeck(1.5, 0.2), [0.5, 1.0])}


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    path, *groups = sys.argv[1:]
    saved = {name: result for group in groups for name, result in globals()[group]().items()}
    jd.save(path, {name: (result, answers(result)) for name, result in saved.items()})
