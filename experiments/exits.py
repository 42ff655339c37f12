"""Four questions that are not moments: an escape rate, a decision model, a barrier option and a spectrum."""

import harness
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from scipy import optimize

import jaxdual as jd


def escape(ax, args):
    """From one well of x⁴/4 − x²/2 to the other. Kramers' rate holds for a high barrier."""
    heights, rates = np.geomspace(1, 60, 3 if args.quick else 12), []
    for height in heights:  # The barrier is 1/4, in units of the diffusivity σ²/2.
        sde = jd.SDE(
            lambda t, x, p: x - x**3, lambda t, x, p: p, 1, (2 * height) ** -0.5, domain=(None, 1), boundary="absorbing"
        )
        rates.append(1 / jd.first_passage(sde, center=-1, radius=0).mean(-1.0))
    ratios = np.array(rates) / (np.sqrt(2) / (2 * np.pi) * np.exp(-heights))
    ax.semilogx(heights, ratios, "o-", label="1 / mean time")
    ax.axhline(1, color="0.5", label="Kramers' asymptotic rate")
    ax.set(xlabel="barrier over diffusivity", ylabel="rate over Kramers' rate", title="Escape from a well")
    ax.legend(frameon=False)
    return dict(heights=heights, rates=np.array(rates), ratios=ratios)


def decision(ax, args):
    """A leaky accumulator, fitted to simulated choices and response times by their exact likelihood.

    The faces stay at ±1, so the height of the thresholds enters through the noise.
    """
    truth = dict(evidence=1.0, leak=1.0, noise=1.2)
    drift, noise = lambda t, x, p: p["evidence"] - p["leak"] * x, lambda t, x, p: p["noise"]
    sde, clock = jd.SDE(drift, noise, 1, truth, domain=(-1, 1), boundary="absorbing"), np.arange(0, 12, 0.002)
    paths = np.asarray(jd.simulate(sde, 0.0, clock, key=jax.random.key(args.seed), dt=0.002, paths=args.trials))[..., 0]
    times, sides = clock[np.argmax(abs(paths) == 1, 1)] - 0.001, (paths[:, -1] > 0).astype(int)
    plan = jd.first_passage(sde, times, radius=0).plan

    def cost(vector):
        exit = jd.first_passage(
            sde.replace(**dict(zip(truth, vector, strict=True))), times, radius=0, plan=plan, rtol=1e-3
        )
        return -jnp.log(exit.density(0.0)[np.arange(len(times)), 0, sides]).mean()

    best = optimize.minimize(jax.jit(jax.value_and_grad(cost)), [0.5, 0.0, 1.0], jac=True, options=dict(gtol=1e-6))
    fitted = dict(zip(truth, best.x.tolist(), strict=True))
    bins = np.linspace(0, 3, 31)
    for side in (0, 1):
        own = times[sides == side]
        ax.hist(own, bins, weights=np.full(len(own), 1 / (len(times) * bins[1])), alpha=0.3, color=f"C{side}")
    jd.plot.first_passage(jd.first_passage(sde.replace(**fitted), np.linspace(0.02, 3, 150), radius=0), ax)
    ax.set(xlabel="response time", title=f"A decision model fitted to {len(times):,} trials")
    return dict(truth=truth, fitted=fitted)


def barrier(ax, args):
    """A down-and-out call with a rebate, and its derivatives in the spot and the volatility."""
    sde = jd.SDE(lambda t, x, p: 0.04 * x, lambda t, x, p: p * x, 1, 0.25, domain=(95, None), boundary="absorbing")
    payoff = lambda x: jnp.where(x[0] <= 95, 3.0, jnp.maximum(x[0] - 100, 0))
    priced = lambda sigma: jd.expectation(sde.replace(sigma), payoff, 0.5, center=110, radius=15, discount=0.08)
    price, spots = priced(0.25), jnp.linspace(95.5, 125, 60)
    greeks = {
        "price / 20": price(spots) / 20,
        "delta": jax.vmap(jax.grad(price))(spots),
        "gamma × 50": 50 * jax.vmap(jax.hessian(price))(spots),
        "vega / 20": jax.jacfwd(lambda sigma: priced(sigma)(spots))(0.25) / 20,
    }
    for name, values in greeks.items():
        ax.plot(spots, values, label=name)
    ax.set(xlabel="spot", ylabel="value", title="A down-and-out call")
    ax.legend(frameon=False)
    return dict(price_at_100=price(100.0), spots=spots, greeks=greeks)


def oscillator(ax, args):
    """A stiffening spring, whose frequency depends on its energy, so that its line is wider than a linear one's."""
    omegas, damping = np.linspace(0, 3, 151), 0.3
    found = jd.spectrum(
        jd.models.duffing(alpha=1.0, beta=0.5, delta=damping, sigma=0.5), lambda x: x[0], omegas, rtol=1e-3
    )
    jd.plot.spectrum(found, ax, label="Duffing")
    ax.plot(
        omegas, 0.25 / ((1 - omegas**2) ** 2 + (damping * omegas) ** 2), color="0.5", label="without the cubic term"
    )
    ax.set_title("A noisy oscillator")
    ax.legend(frameon=False)
    return dict(omegas=omegas, spectrum=found.value)


def main():
    args = harness.options(__doc__, trials=2000)
    figure, axes = plt.subplots(2, 2, figsize=(10, 6.5), layout="constrained")
    examples = escape, decision, barrier, oscillator
    results = {example.__name__: example(ax, args) for example, ax in zip(examples, axes.flat, strict=True)}
    heights, rates, ratios = results["escape"].values()
    rows = [dict(barrier=own[0], rate=own[1], over_kramers=own[2]) for own in zip(heights, rates, ratios, strict=True)]
    harness.table(rows, "Escape")
    harness.table([dict(values=name) | row for name, row in results["decision"].items()], "Decision")
    harness.write(args, "exits", results, figure)


if __name__ == "__main__":
    main()
