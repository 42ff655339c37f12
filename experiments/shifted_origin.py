"""The shifted origin of Sugishita and Ohkubo: a van der Pol network is accurate around the centre of its expansion."""

import harness
import jax
import matplotlib.colors
import matplotlib.pyplot as plt
import numpy as np
import routes
from tqdm import tqdm

import jaxdual as jd


def main():
    args = harness.options(__doc__, center=[1.5, 1.5], t=0.1, hidden=8, order=17, radius=2.0, updates=50_000)
    values, updates = (2_000, 1_000) if args.quick else (250_000, args.updates)
    sde, f, key = jd.models.van_der_pol(), lambda x: x[1] ** 2, jax.random.key(args.seed)
    centers = {"origin": np.zeros(2), "shifted": np.array(args.center)}
    reach = max(4.0, np.abs(args.center).max() + 1)
    truth = jd.expectation(sde, f, args.t, radius=reach * np.sqrt(2), rtol=1e-7)
    points = np.random.default_rng(args.seed).uniform(-reach, reach, (values, 2))

    def on_both():
        expansions = [jd.expectation(sde, f, args.t, center=c, radius=args.radius) for c in centers.values()]
        return jd.embed(expansions, args.hidden, key=key).network

    def on_values():
        ys = np.concatenate([truth(part) for part in np.array_split(points, 10)])
        return routes.backpropagation(points, ys, args.hidden, updates, key)

    paper = lambda c: lambda: routes.paper(sde, f, args.t, args.hidden, args.order, key, c).network
    default = lambda c: lambda: routes.default(sde, f, args.t, args.hidden, args.radius, key, c).network
    plans = {f"{routes.PAPER}, {name}": paper(c) for name, c in centers.items()} | {routes.BACKPROPAGATION: on_values}
    plans |= {f"{routes.DEFAULT}, {name}": default(c) for name, c in centers.items()} | {"default, both": on_both}

    plane = np.stack(np.meshgrid(*[np.linspace(-reach, reach, 161)] * 2), -1)
    discs = {name: center + routes.polar_grid(1.0) for name, center in centers.items()}
    figure, axes = plt.subplots(2, 3, figsize=(10, 6), layout="constrained", sharex=True, sharey=True)
    rows, norm = [], matplotlib.colors.LogNorm(1e-5, 10, clip=True)
    for ax, (name, route) in zip(axes.flat, tqdm(plans.items(), leave=False), strict=True):
        network = route()
        rows.append({"route": name} | {near: routes.mse(network, disc, truth(disc)) for near, disc in discs.items()})
        mesh = ax.pcolormesh(plane[..., 0], plane[..., 1], np.abs(network(plane) - truth(plane)), norm=norm)
        ax.plot(*np.array(list(centers.values())).T, "r+")
        ax.set(title=name, xlabel="$x_1$", ylabel="$x_2$", aspect="equal")
        ax.label_outer()
    figure.colorbar(mesh, ax=axes, label="absolute error of E[x₂²]")
    harness.table(rows, "Mean square error within distance 1 of each centre")
    harness.write(args, "shifted_origin", rows, figure)


if __name__ == "__main__":
    main()
