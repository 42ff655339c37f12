"""Van der Pol equations with ε wrong by 30%: test error against the number of noisy samples, tuned and from scratch."""

import functools
import itertools

import harness
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import routes
from tqdm import tqdm

import jaxdual as jd
from jaxdual.training import train

SCRATCH = "from scratch"
RATES, DECAYS = (0.01, 0.04), (0.01, 0.1, 0.5)


@functools.partial(jax.jit, static_argnums=0)
def from_scratch(steps, data, test, key):
    """The lowest test error of Adam over learning rates, weight decays and stopping times.

    Choosing these on the test set itself favours this baseline: no sample is spent on validation.
    """
    (xs, ys), (points, truth) = data, test
    mean, spread = ys.mean(), ys.std()
    network = routes.untrained(key, 2, (8, 8), "silu")  # the best of four tanh and SiLU shapes tried
    pairs, held_out = (xs, (ys - mean) / spread), (points, (truth - mean) / spread)

    def run(rate, decay):
        def loss(network, batch):
            penalty = sum(jnp.sum(weight**2) for weight in network.weights)
            return routes.squared_error(network, batch) + decay * penalty / len(xs)

        optimiser = optax.adam(lambda step: rate * optax.cosine_decay_schedule(1.0, steps)(step))
        options = dict(epochs=25, steps=steps // 25, batch_size=512, key=key)
        score = lambda network: routes.squared_error(network, held_out)
        return train(network, loss, optimiser, pairs, validation=score, **options).loss

    return spread * jnp.sqrt(jnp.min(jax.lax.map(lambda s: run(*s), jnp.array(list(itertools.product(RATES, DECAYS))))))


def samples_needed(sizes, errors, goal):
    """Where a falling curve first reaches `goal`, interpolated on log scales, or the largest size if it never does."""
    return np.exp(np.interp(-np.log(goal), -np.log(np.minimum.accumulate(errors)), np.log(sizes)))


def main():
    sizes = [30, 200, 1000, 5000, 30_000]
    args = harness.options(__doc__, believed=1.3, true=1.0, t=0.1, radius=2.0, seeds=10, steps=3000, sizes=sizes)
    if args.quick:
        args.seeds, args.steps, args.sizes = 2, 100, [300]
    sde, f, key = jd.models.van_der_pol(args.true), lambda x: x[1] ** 2, jax.random.key(args.seed)
    solve = lambda epsilon: jd.expectation(sde.replace(epsilon=epsilon), f, args.t, radius=args.radius)
    points = routes.disc(key, 1000, args.radius)
    truth = np.asarray(solve(args.true)(points))
    ranges = {"epsilon": (args.believed / 2, 3 * args.believed / 2)}
    networks = {
        "fine-tuned": jd.embed(solve(args.believed), 16, key=key).network,
        "fine-tuned, parametric in ε": jd.embed(solve, 16, ranges=ranges, key=key).network,
    }
    rms = lambda network: np.sqrt(routes.mse(network, points, truth))

    errors = {name: np.zeros((len(args.sizes), args.seeds)) for name in (SCRATCH, *networks)}
    for seed in tqdm(range(args.seeds), desc="seeds", leave=False):
        where, noise, start = jax.random.split(jax.random.fold_in(key, seed), 3)
        x0s = routes.disc(where, max(args.sizes), args.radius)
        ys = jax.vmap(f)(jd.simulate(sde, x0s, [0.0, args.t], key=noise, dt=args.t / 200)[:, -1])
        for i, size in enumerate(args.sizes):
            data = x0s[:size], ys[:size]
            errors[SCRATCH][i, seed] = from_scratch(args.steps, data, (points, truth), start)
            for name, network in networks.items():
                errors[name][i, seed] = rms(jd.finetune(network, *data).network)

    medians, untuned = {name: np.median(table, 1) for name, table in errors.items()}, rms(networks["fine-tuned"])
    rows = []
    for i, size in enumerate(args.sizes):
        row = {"samples": size} | {name: curve[i] for name, curve in medians.items()}
        for name, label in zip(networks, ("saving", "saving, parametric"), strict=True):
            saving = samples_needed(args.sizes, medians[SCRATCH], medians[name][i]) / size
            row[label] = ">" * bool(medians[name][i] < medians[SCRATCH].min()) + f"{saving:.1f}"
        rows.append(row)
    harness.table(rows, f"Median RMS test error over {args.seeds} seeds. The equations alone give {untuned:.3g}.")
    print("A saving is how many times more samples training from scratch needs for the same error.")

    figure, ax = plt.subplots(figsize=(6, 4), layout="constrained")
    for name, table in errors.items():
        ax.loglog(args.sizes, medians[name], "o-", label=name)
        ax.fill_between(args.sizes, *np.quantile(table, [0.25, 0.75], axis=1), alpha=0.2)
    ax.axhline(untuned, color="k", linestyle=":", label="equations alone")
    ax.set(xlabel="noisy samples", ylabel="RMS test error of E[x₂²]", title="Median and quartiles")
    ax.legend(frameon=False)
    harness.write(args, "finetune", {"table": rows, "equations alone": untuned, "errors": errors}, figure)


if __name__ == "__main__":
    main()
