"""Error against time for a network of van der Pol's E[x₂²]: `embed`, Adam on dual-process values, and deep Kolmogorov.

Each rival first tries a grid of settings on a short budget. Its best then runs once for each budget, with a cosine
schedule that ends there. Rivals train in float32, which is faster. No time includes compilation.
"""

import itertools

import harness
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import routes
import timing
from tqdm import tqdm

import jaxdual as jd
from jaxdual.training import train

SDE, F = jd.models.van_der_pol(), lambda x: x[1] ** 2
VALUES, SAMPLES = "Adam on dual-process values", "deep Kolmogorov"
GRIDS = {
    VALUES: dict(hidden=[(32,), (16, 16), (32, 32)], rate=[0.003, 0.015], batch=[64, 256]),
    SAMPLES: dict(hidden=[(32,), (32, 32)], rate=[0.003, 0.015], batch=[256], substeps=[10, 40, 160]),
}


class Contest:
    def __init__(self, args):
        self.args, self.key = args, jax.random.key(args.seed)
        self.points = routes.disc(jax.random.fold_in(self.key, 1), 20_000, args.radius)
        self.truth = np.asarray(self.solve(args.rtol / 10)(self.points))
        self.mean, self.spread = float(self.truth.mean()), float(self.truth.std())  # a free gift to the rivals
        starts = routes.disc(self.key, 2**14, args.radius)
        self.setup, values = timing.compiled(lambda: self.solve(args.rtol).evaluate(starts), 1)
        self.pairs = self.scaled(starts, values)

    def solve(self, rtol):
        return jd.expectation(SDE, F, self.args.t, radius=self.args.radius, rtol=rtol)

    def scaled(self, xs, ys):
        return xs.astype(jnp.float32), ((ys - self.mean) / self.spread).astype(jnp.float32)

    def error(self, network):
        return np.sqrt(routes.mse(network, self.points, self.truth))

    def rival(self, steps, hidden, rate, batch, substeps=None):
        """`(seconds, error, steps)` of one training run, on fresh paths if `substeps` is given."""

        def paths(key):
            where, noise = jax.random.split(key)
            x0s, t = routes.disc(where, batch, self.args.radius), self.args.t
            return self.scaled(x0s, jax.vmap(F)(jd.simulate(SDE, x0s, [0.0, t], key=noise, dt=t / substeps)[:, -1]))

        def run(key, pairs):
            network = routes.untrained(key, 2, hidden, "tanh", self.args.radius / 2).astype(jnp.float32)
            optimiser = optax.adam(optax.cosine_decay_schedule(rate, 256 * epochs), b2=0.99)
            data, size = (paths, None) if substeps else (pairs, batch)
            options = dict(epochs=epochs, steps=256, batch_size=size, key=key)
            return train(network, routes.squared_error, optimiser, data, **options).model

        epochs = max(1, round(steps / 256))
        program = jax.jit(run).lower(self.key, self.pairs).compile()
        seconds, network = timing.once(lambda: program(self.key, self.pairs))
        return seconds, self.error(lambda x: self.mean + self.spread * np.asarray(network(x), float)), 256 * epochs

    def within(self, budget, settings):
        """`(seconds, error)` with as many steps as fit the budget, which also pays for the dual-process values."""
        setup = 0 if "substeps" in settings else self.setup
        seconds, _, steps = self.rival(2048 * min(budget, 4), **settings)
        seconds, error, _ = self.rival(steps * (budget - setup) / seconds, **settings)
        return setup + seconds, error

    def embed(self, hidden, error):
        """`(seconds, error)` of the dual process and a fit that aims at `error`."""
        rtol = min(1e-4, 10 ** np.floor(np.log10(error / np.abs(self.truth).max())))
        run = lambda: jd.embed(self.solve(max(rtol, self.args.rtol)), hidden, error=error, steps=1000, key=self.key)
        seconds, fit = timing.compiled(run, 1 if self.args.quick else 3)
        return seconds, self.error(fit.network)


def main():
    args = harness.options(__doc__, t=0.1, radius=4.0, rtol=1e-7, tuning=2.0, budgets=[0.6, 2.0, 6.0, 20.0, 60.0])
    if args.quick:
        args.tuning, args.budgets = 0.2, [0.5]
    contest, curves, chosen = Contest(args), {}, {}
    for name, grid in GRIDS.items():
        options = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
        tried = tqdm(options[:1] if args.quick else options, desc=f"tuning {name}", leave=False)
        chosen[name] = best = min(tried, key=lambda settings: contest.within(args.tuning, settings)[1])
        curves[name] = []
        for budget in tqdm(args.budgets, desc=name, leave=False):
            # Bias falls as 1/substeps and noise as √(substeps/budget): they stay level if substeps grows as ∛budget.
            finer = {"substeps": round(best["substeps"] * np.cbrt(budget / args.tuning))} if name == SAMPLES else {}
            curves[name].append(contest.within(budget, best | finer))

    seconds, goal = min((curve[-1] for curve in curves.values()), key=lambda point: point[1])
    widths = [16] if args.quick else [16, 24, 32, 48]
    tried = {hidden: contest.embed(hidden, goal) for hidden in tqdm(widths, desc="tuning embed", leave=False)}
    hidden = min(tried, key=lambda h: (max(tried[h][1], goal), tried[h][0]))
    chosen["embed"] = dict(hidden=hidden)
    others = [(8, 300 * goal), (16, 30 * goal), (hidden, 5 * goal), (48, goal / 4)]
    curves["embed"] = sorted([tried[hidden], *(contest.embed(*pair) for pair in others[: 0 if args.quick else 4])])

    rows = [{"route": name, "seconds": s, "RMS error": e} for name, curve in curves.items() for s, e in curve]
    harness.table(rows, f"Settings chosen: {chosen}")
    sooner = seconds / tried[hidden][0] if tried[hidden][1] <= goal else 0.0
    verdict = f"reaches it {sooner:.0f} times sooner" if sooner else "does not reach it"
    print(f"\nThe better rival has an error of {goal:.2e} after {seconds:.1f} s. embed {verdict}.")
    figure, ax = plt.subplots(figsize=(6, 4), layout="constrained")
    for name, curve in curves.items():
        ax.loglog(*np.array(curve).T, "o-", label=name)
    ax.axhline(goal, color="k", linestyle=":")
    ax.set(xlabel="seconds, once compiled", ylabel=f"RMS error on r ≤ {args.radius:g}")
    ax.legend(frameon=False)
    harness.write(args, "benchmark_rivals", {"runs": rows, "settings": chosen, "times sooner": sooner}, figure)


if __name__ == "__main__":
    main()
