"""`jd.log_likelihood` in other tools, on a noisy double well: NumPyro's NUTS, and a neural drift trained by optax."""

import equinox as eqx
import harness
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import optax
from numpyro.distributions import Uniform
from numpyro.infer import MCMC, NUTS

import jaxdual as jd

GAP, TRUTH = 0.5, {"a": 1.0, "b": 1.0, "sigma": 0.7, "noise": 0.3}
PRIOR = {"a": (0.5, 1.6), "b": (0.6, 1.6), "sigma": (0.55, 0.9), "noise": (0.2, 0.4)}
WELL = jd.SDE(lambda t, x, p: p["a"] * x - p["b"] * x**3, lambda t, x, p: p["sigma"], 1, TRUTH)
SEEN = jd.observe.gaussian(lambda t, x, p: x, scale=lambda t, x, p: p["noise"])


def posterior(ys, key, draws):
    plan = jd.log_likelihood(WELL, GAP, ys, observation=SEEN, ranges=PRIOR).plan

    def model():
        params = {name: numpyro.sample(name, Uniform(*ends)) for name, ends in PRIOR.items()}
        found = jd.log_likelihood(WELL.replace(params), GAP, ys, observation=SEEN, plan=plan)
        numpyro.factor("data", found.value)

    sampler = MCMC(
        NUTS(model, dense_mass=True, max_tree_depth=5), num_warmup=draws // 2, num_samples=draws, progress_bar=False
    )
    sampler.run(key)
    sampler.print_summary()  # A refusal would count among the divergences.
    return sampler.get_samples()


def neural_drift(ys, key, epochs):
    """The drift is a network less x, which keeps the process stationary whatever the weights."""
    network = eqx.nn.MLP(1, 1, 16, 1, activation=jnp.tanh, key=key)
    weights, shape = eqx.partition(network, eqx.is_array)
    drift = lambda t, x, p: eqx.combine(p["weights"], shape)(x) - x
    sde = jd.SDE(drift, lambda t, x, p: p["sigma"], 1, {"weights": weights, "sigma": 1.0, "noise": 0.5})
    ranges = {"sigma": (0.5, 1.0), "noise": (0.2, 0.5)}
    plan = jd.log_likelihood(sde, GAP, ys, observation=SEEN, ranges=ranges).plan
    loss = lambda p: -jd.log_likelihood(sde.replace(p), GAP, ys, observation=SEEN, plan=plan).value / len(ys)
    optimiser = optax.adam(optax.cosine_decay_schedule(0.03, epochs))

    @jax.jit
    def step(params, state):
        updates, state = optimiser.update(jax.grad(loss)(params), state)
        return optax.apply_updates(params, updates), state

    params = jax.tree.map(jnp.asarray, sde.params)
    state = optimiser.init(params)
    for _ in range(epochs):
        params, state = step(params, state)
    return sde.replace(params)


def main():
    args = harness.options(__doc__, rows=1000, draws=400, epochs=600)
    if args.quick:
        args.rows, args.draws, args.epochs = 200, 20, 5
    keys = jax.random.split(jax.random.key(args.seed), 4)
    xs = jd.simulate(WELL, 1.0, GAP * np.arange(args.rows), key=keys[0], dt=0.005, paths=1)[0, :, 0]
    ys = xs + TRUTH["noise"] * jax.random.normal(keys[1], xs.shape)
    draws, learnt = posterior(ys, keys[2], args.draws), neural_drift(ys, keys[3], args.epochs)

    figure, axes = plt.subplots(1, 3, figsize=(12, 3.4), layout="constrained")
    for ax, (one, other) in zip(axes, [("a", "b"), ("sigma", "noise")], strict=False):
        ax.plot(draws[one], draws[other], ".", markersize=3, alpha=0.4, label="NUTS")
        ax.plot(TRUTH[one], TRUTH[other], "k+", markersize=14, label="truth")
        ax.set(xlabel=one, ylabel=other)
    x = np.linspace(*np.quantile(xs, [0.005, 0.995]), 100)
    drifts = [jax.vmap(lambda x, sde=sde: sde.drift_at(0.0, x))(x[:, None]) for sde in (learnt, WELL)]
    axes[2].plot(x, drifts[0], label="network")
    axes[2].plot(x, drifts[1], "k--", label="truth")
    axes[2].set(xlabel="x", ylabel="drift")
    for ax in axes:
        ax.legend(frameon=False)
    results = {
        "means": {name: np.mean(values) for name, values in draws.items()},
        "drift error": np.std(drifts[0] - drifts[1]),
    }
    print(results, {name: float(learnt.params[name]) for name in ("sigma", "noise")})
    harness.write(args, "samplers", results, figure)


if __name__ == "__main__":
    main()
