"""Four questions about jumps: a bursting gene, an outbreak, rate constants from noisy counts, and Merton's smile."""

import harness
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from scipy import optimize, special, stats

import jaxdual as jd


def gene(ax, args):
    """Each short-lived messenger gives a burst of proteins. The shorter its life, the nearer the negative binomial."""
    frequency, burst, counts, found = 3.0, 5.0, np.arange(60), {}
    equations = {"-> M": frequency, "M ->": "decay", "M -> M + P": "translation", "P ->": 1.0}
    for decay in (1.0, 10.0):
        sde = jd.reactions(("M", "P"), equations, dict(decay=decay, translation=burst * decay))
        found[decay] = jd.density(sde, jnp.inf, [0, 0]).marginal(1)(counts)
        ax.step(counts, found[decay], where="mid", label=f"messenger life {1 / decay:g}")
    ax.plot(counts, stats.nbinom.pmf(counts, frequency, 1 / (1 + burst)), color="0.5", label="instant bursts")
    ax.set(xlabel="proteins", ylabel="stationary probability", title="A bursting gene")
    ax.legend(frameon=False)
    return {f"decay {decay:g}": law for decay, law in found.items()}


def outbreak(ax, args):
    """The chance that an epidemic in 200 people is over by each time. Early on it is a branching process."""
    ratio, times = 2.0, np.linspace(0, 20, 81)
    sde = jd.reactions(("S", "I"), {"S + I -> 2 I": ratio / 200, "I ->": 1.0})
    over = jd.expectation(sde, lambda x: x[1] == 0, times, center=[200, 2], radius=[0, 1])
    for cases in (1, 2, 3):
        (line,) = ax.plot(times, over([200, cases]), label=f"{cases} first case" + "s" * (cases > 1))
        ax.axhline(ratio**-cases, color=line.get_color(), linestyle=":")
    ax.plot([], [], ":", color="0.5", label="Whittle's $R_0^{-n}$")
    ax.set(xlabel="time, in infectious periods", ylabel="chance of no case left", title="An outbreak dies out")
    ax.legend(frameon=False)
    return dict(times=times, over=over([200, 1]))


def rate_constants(ax, args):
    """A molecule is made singly and is lost in pairs. A detector's counts are Poisson about 80% of its number."""
    truth, ts = dict(made=4.0, lost=0.05), np.arange(float(args.rows))
    sde = jd.reactions("X", {"-> X": "made", "2 X ->": "lost"}, truth)
    states = np.asarray(jd.simulate(sde, 9, ts / 2, key=jax.random.key(args.seed)))
    ys, seen = np.random.default_rng(args.seed).poisson(0.8 * states), jd.observe.poisson(lambda t, x, p: 0.8 * x)
    fit = jd.estimate(sde.replace(made=2.0, lost=0.1), ts / 2, ys, observation=seen)
    smoothed, shown = jd.smooth(fit.sde, ts / 2, ys, observation=seen), slice(80)
    mean, deviation = smoothed.mean[shown, 0], smoothed.deviation[shown, 0]
    ax.fill_between(ts[shown] / 2, mean - 2 * deviation, mean + 2 * deviation, alpha=0.3, label="smoothed, ± 2 sd")
    ax.step(ts[shown] / 2, states[shown], where="mid", color="k", linewidth=1, label="hidden count")
    ax.plot(ts[shown] / 2, ys[shown] / 0.8, ".", color="C1", label="detected / 0.8")
    ax.set(xlabel="time", ylabel="molecules", title=f"Rate constants from {args.rows} noisy counts")
    ax.legend(frameon=False, ncols=3, fontsize="small", loc="upper center")
    ax.margins(y=0.15)
    return [dict(rate=name, truth=truth[name], fitted=fit.params[name], stderr=fit.stderr[name]) for name in truth]


def smile(ax, args):
    """Calls under Merton's model, at a zero rate of interest, as the volatilities that Black and Scholes would need."""
    intensity, mean, spread = 0.5, -0.15, 0.15
    crash = jd.Jump(intensity, lambda t, x, p, z: x * jnp.expm1(mean + spread * z))
    drift = lambda t, x, p: -intensity * np.expm1(mean + spread**2 / 2) * x
    sde = jd.SDE(drift, lambda t, x, p: 0.15 * x, 1, domain=(0, None), jumps=[crash])
    strikes, times = np.linspace(80, 120, 3 if args.quick else 9), np.array([0.25, 1.0])
    prices = jd.expectation(sde, lambda x: jnp.maximum(x[0] - strikes, 0), times, center=100, radius=0)(100.0)

    def implied(price, strike, t):
        def excess(width):
            d = np.log(100 / strike) / width + width / 2
            return 100 * special.ndtr(d) - strike * special.ndtr(d - width) - price

        return optimize.brentq(excess, 1e-3, 2) / t**0.5

    volatilities = np.vectorize(implied)(prices, strikes, times[:, None])
    ax.plot(strikes, volatilities.T, "o-", label=[f"expiry {t:g}" for t in times])
    ax.set(xlabel="strike", ylabel="implied volatility", title="Merton's smile")
    ax.legend(frameon=False)
    return dict(strikes=strikes, times=times, prices=prices, volatilities=volatilities)


def main():
    args = harness.options(__doc__, rows=1000)
    figure, axes = plt.subplots(2, 2, figsize=(10, 6.5), layout="constrained")
    examples = gene, outbreak, rate_constants, smile
    results = {example.__name__: example(ax, args) for example, ax in zip(examples, axes.flat, strict=True)}
    harness.table(results["rate_constants"], "Rate constants")
    harness.write(args, "jumps", results, figure)


if __name__ == "__main__":
    main()
