"""Figures 3 and 4 of Sugishita and Ohkubo: four moments of the noisy van der Pol system, by four routes."""

import harness
import jax
import matplotlib.pyplot as plt
import numpy as np
import routes
from tqdm import tqdm

import jaxdual as jd

RADIUS = 4.0
MOMENTS = {
    "E[x₁]": lambda x: x[0],
    "E[x₂]": lambda x: x[1],
    "E[x₁²]": lambda x: x[0] ** 2,
    "E[x₂²]": lambda x: x[1] ** 2,
}


def all_moments(x):
    return jax.numpy.array([f(x) for f in MOMENTS.values()])


def networks_and_costs(sde, args, key):
    """For each route: its four networks, and what they cost."""
    rng, count = np.random.default_rng(args.seed), len(MOMENTS)
    grid, starts = (rng.uniform(-RADIUS, RADIUS, (size, 2)) for size in (args.values, args.starts))

    def trained(xs, ys):
        return [routes.backpropagation(xs, column, args.hidden, args.updates, key) for column in np.asarray(ys).T]

    def paper():
        return [routes.paper(sde, f, args.t, args.hidden, args.order, key).network for f in MOMENTS.values()]

    def on_values():
        u = jd.expectation(sde, all_moments, args.t, radius=RADIUS * np.sqrt(2), rtol=1e-6)
        return trained(grid, np.concatenate([u(part) for part in np.array_split(grid, 10)]))

    def on_samples():
        sampled = jd.monte_carlo(sde, all_moments, args.t, starts, key=key, paths=args.paths, dt=args.t / 100)
        return trained(starts, sampled.value)

    def default():
        return [routes.default(sde, f, args.t, args.hidden, RADIUS, key).network for f in MOMENTS.values()]

    plans = {
        routes.DEFAULT: (default, 0, 0),
        routes.PAPER: (paper, 0, 0),
        routes.BACKPROPAGATION: (on_values, 0, args.values),
        routes.SAMPLED: (on_samples, args.starts * args.paths, args.starts),
    }
    networks, costs = {}, []
    for name, (route, paths, pairs) in (bar := tqdm(plans.items(), leave=False)):
        bar.set_description(name)
        networks[name], seconds = routes.timed(route)
        updates = count * args.updates if pairs else 0
        costs.append({"route": name, "paths": paths, "pairs": pairs, "gradient steps": updates, "seconds": seconds})
    return networks, costs


def maps(truths, networks, differences):
    """The converged moments, and below them each route's network or its error."""
    figure, axes = plt.subplots(1 + len(networks), len(truths), figsize=(12, 12), layout="constrained")
    for column, (title, u) in enumerate(zip(MOMENTS, truths, strict=True)):
        jd.plot.heatmap(u, axes[0, column]).set_title(f"{title}, converged", fontsize=10)
        low, high = axes[0, column].collections[0].get_clim()
        style = dict(minus=u) if differences else dict(over=u, vmin=low, vmax=high)
        for ax, (name, route) in zip(axes[1:, column], networks.items(), strict=True):
            jd.plot.heatmap(route[column], ax, **style).set_title("error: " * differences + name, fontsize=10)
    for ax in axes.flat:
        ax.set_aspect("equal")
    return figure


def error_curves(truths, networks):
    figure, axes = plt.subplots(1, len(truths), figsize=(12, 3.4), layout="constrained", sharey=True)
    for column, (ax, title, u) in enumerate(zip(axes, MOMENTS, truths, strict=True)):
        for name, route in networks.items():
            dashes = "--" if name in (routes.BACKPROPAGATION, routes.SAMPLED) else "-"
            jd.plot.radial_error(route[column], u, ax, label=name, linestyle=dashes)
        ax.set(title=title, ylim=(1e-16, 10))
        ax.label_outer()
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


def main():
    sizes = dict(values=250_000, starts=2_500, paths=1_000, updates=50_000)
    args = harness.options(__doc__, epsilon=1.0, nu=1.0, t=0.1, hidden=8, order=17, **sizes)
    if args.quick:
        args.values, args.starts, args.paths, args.updates = 2_000, 2_000, 10, 1_000
    sde = jd.models.van_der_pol(args.epsilon, args.nu)
    networks, costs = networks_and_costs(sde, args, jax.random.key(args.seed))
    truths = [jd.expectation(sde, f, args.t, radius=RADIUS, rtol=1e-8) for f in MOMENTS.values()]

    errors, grids = [], {radius: routes.polar_grid(radius) for radius in (1, RADIUS)}
    for column, (title, u) in enumerate(zip(MOMENTS, truths, strict=True)):
        for name, route in networks.items():
            cells = {f"r ≤ {r:g}": routes.mse(route[column], grid, u(grid)) for r, grid in grids.items()}
            errors.append({"moment": title, "route": name} | cells)
    harness.table(errors, "Mean square error on the paper's polar grid")
    harness.table(costs, "Cost of the four networks, compilation included")
    harness.write(args, "van_der_pol", {"errors": errors, "costs": costs}, maps(truths, networks, False))
    harness.write(args, "van_der_pol_differences", errors, maps(truths, networks, True))
    harness.write(args, "van_der_pol_errors", errors, error_curves(truths, networks))


if __name__ == "__main__":
    main()
