"""Three real series with hidden states: the Nile's level, an influenza outbreak, and the volatility of a share."""

import harness
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from matplotlib import cbook
from statsmodels.datasets import nile

import jaxdual as jd

BOYS = 763
# Boys in bed on each day of an outbreak at an English boarding school in 1978. Day 0 is the day before the first count.
IN_BED = [np.nan, 1, 6, 26, 73, 222, 293, 258, 236, 191, 124, 69, 26, 11, 4]


def river(ax):
    """The yearly flow at Aswan, as a Brownian level plus noise."""
    data = nile.load().data
    sde = jd.SDE(lambda t, x, p: 0 * x, lambda t, x, p: p["level"], 1, {"level": 50.0, "noise": 100.0})
    seen = jd.observe.gaussian(lambda t, x, p: x, scale=lambda t, x, p: p["noise"])
    est = jd.estimate(sde, data.year, data.volume, observation=seen)
    states = jd.smooth(est.sde, data.year, data.volume, observation=seen, at=np.arange(1871, 1986))
    jd.plot.states(states, data.year, data.volume, ax=ax).set(title="The Nile", xlabel="year", ylabel="flow (10⁸ m³)")
    return est


def influenza(ax):
    """The chemical Langevin equation of the SIR model, from one case, with Poisson counts of the infected."""
    changes = jnp.array([[-1.0, 0.0], [1.0, -1.0]])  # of S and I, by an infection and by a recovery
    rates = lambda x, p: jnp.array([p["beta"] * x[0] * x[1] / BOYS, p["gamma"] * x[1]])
    drift, noise = lambda t, x, p: changes @ rates(x, p), lambda t, x, p: changes * jnp.sqrt(rates(x, p))[None]
    sde = jd.SDE(drift, noise, 2, {"beta": 1.5, "gamma": 0.4}, domain=(0, None))
    options = dict(observation=jd.observe.poisson(lambda t, x, p: x[1]), initial=[BOYS - 1, 1])
    est = jd.estimate(sde, 1.0, IN_BED, **options)
    states = jd.smooth(est.sde, 1.0, IN_BED, at=np.arange(0, 17, 0.25), **options)
    jd.plot.states(states, np.arange(15), IN_BED, axis=1, ax=ax).set(title="Influenza", xlabel="day", ylabel="infected")
    return est


def volatility(ax):
    """Google's daily returns from 2004 to 2008, as matplotlib ships them. Their log variance reverts to a mean."""
    returns = 100 * np.diff(np.log(cbook.get_sample_data("goog.npz")["price_data"]["adj_close"]))
    seen = jd.observe.gaussian(lambda t, x, p: 0.0, scale=lambda t, x, p: jnp.exp(x / 2))
    est = jd.estimate(jd.models.ornstein_uhlenbeck(kappa=0.05, theta=1.0, sigma=0.3), 1.0, returns, observation=seen)
    jd.plot.states(jd.smooth(est.sde, 1.0, returns, observation=seen), ys=np.log(returns**2 + 1e-9), ax=ax)
    ax.set(
        title="Volatility; the data are log squared returns", xlabel="trading day", ylabel="log variance", ylim=(-4, 6)
    )
    return est


def main():
    args = harness.options(__doc__)
    figure, axes = plt.subplots(1, 3, figsize=(14, 3.6), layout="constrained")
    fits = {}
    for study, ax in zip([river] if args.quick else [river, influenza, volatility], axes, strict=False):
        print(f"\n{(est := study(ax))}")
        fits[study.__name__] = est.params
    harness.write(args, "hidden_states", fits, figure)


if __name__ == "__main__":
    main()
