"""Figure 2 of Sugishita and Ohkubo: the first two moments of the Ornstein-Uhlenbeck process, by three routes."""

import harness
import jax
import matplotlib.pyplot as plt
import numpy as np
import routes
from tqdm import tqdm

import jaxdual as jd


def main():
    args = harness.options(__doc__, gamma=1.0, sigma=1.0, t=1.0, hidden=4, order=12, radius=4.0, updates=50_000)
    values, updates = (2_000, 1_000) if args.quick else (250_000, args.updates)
    sde, key = jd.models.ornstein_uhlenbeck(kappa=args.gamma, sigma=args.sigma), jax.random.key(args.seed)
    xs = np.linspace(-args.radius, args.radius, 401)
    mean = xs * np.exp(-args.gamma * args.t)  # equations (24) and (25)
    exact = {"E[x]": mean, "E[x²]": mean**2 + args.sigma**2 / (2 * args.gamma) * -np.expm1(-2 * args.gamma * args.t)}
    points, near = np.random.default_rng(args.seed).uniform(-args.radius, args.radius, (values, 1)), np.abs(xs) <= 1

    figure, axes = plt.subplots(2, 2, figsize=(9, 6), layout="constrained", sharex=True)
    rows = []
    for power, (title, truth) in enumerate(tqdm(exact.items(), leave=False), 1):
        f = lambda x, power=power: x[0] ** power
        u = jd.expectation(sde, f, args.t, radius=args.radius)
        networks = {
            routes.DEFAULT: jd.embed(u, args.hidden, key=key).network,
            routes.PAPER: routes.paper(sde, f, args.t, args.hidden, args.order, key).network,
            routes.BACKPROPAGATION: routes.backpropagation(points, u(points), args.hidden, updates, key),
        }
        top, bottom = axes[:, power - 1]
        for name, network in networks.items():
            top.plot(xs, network(xs), label=name)
            bottom.semilogy(xs, np.abs(network(xs) - truth))
            errors = {"|x| ≤ 1": routes.mse(network, xs[near], truth[near]), "all": routes.mse(network, xs, truth)}
            rows.append({"moment": title, "route": name} | errors)
        top.plot(xs, truth, "k--", label="closed form")
        top.set_title(title)
        bottom.set(xlabel="$x_0$", ylabel="absolute error", ylim=(1e-10, 10))
    axes[0, 0].legend(frameon=False)
    harness.table(rows, "Mean square error against the closed forms")
    harness.write(args, "ornstein_uhlenbeck", rows, figure)


if __name__ == "__main__":
    main()
