"""Van der Pol networks (t = 0.1, 8 units): jaxdual against the paper's recipe in NumPy and SciPy, in one run."""

import json
import sys
from pathlib import Path

import timing


def four_moments():
    """What a new user's script does, from the import on."""
    import jax

    import jaxdual as jd

    jax.config.update("jax_enable_x64", True)
    sde, errors = jd.models.van_der_pol(), []
    for f in (lambda x: x[0], lambda x: x[1], lambda x: x[0] ** 2, lambda x: x[1] ** 2):
        errors.append(float(jd.embed(jd.expectation(sde, f, 0.1, radius=4.0), hidden=8, key=jax.random.key(0)).error))
    print(json.dumps({"errors": errors, "peak GiB": timing.peak_gib()}))


def main():
    import harness
    import jax
    import numpy as np
    import paper_recipe
    import routes

    import jaxdual as jd

    args = harness.options(__doc__, seeds=5)
    seeds, repeats, evaluations = (1, 1, 30) if args.quick else (args.seeds, 5, None)
    ours, our_report = timing.fresh(__file__, "--four-moments")
    theirs, their_report = timing.fresh(Path(__file__).with_name("paper_recipe.py"), *["--quick"] * args.quick)

    sde, f = jd.models.van_der_pol(), lambda x: x[1] ** 2
    truth = jd.expectation(sde, f, 0.1, radius=4.0, rtol=1e-8)
    grids = {f"MSE, r ≤ {radius}": routes.polar_grid(radius) for radius in (1, 4)}
    runs = {"paper's recipe": [], "jaxdual, to the recipe's cost": [], "jaxdual, default": []}
    for seed in range(args.seed, args.seed + seeds):
        key = jax.random.key(seed)
        seconds, (cost, network) = timing.once(lambda seed=seed: paper_recipe.fit((0, 2), seed, 8, evaluations))
        found = [(seconds, cost, network)]
        same_cost = lambda key=key, cost=cost: routes.paper(sde, f, 0.1, 8, 17, key, cost=cost)
        for route in (same_cost, lambda key=key: routes.default(sde, f, 0.1, 8, 4.0, key)):
            seconds, fit = timing.compiled(route, repeats)
            found.append((seconds if fit.ok else np.inf, float(fit.cost), fit.network))
        for run, (seconds, cost, network) in zip(runs.values(), found, strict=True):
            errors = {name: routes.mse(network, grid, truth(grid)) for name, grid in grids.items()}
            run.append({"seconds": seconds, "own cost": cost} | errors)

    rows = [{"route": name} | {k: np.median([r[k] for r in run]) for k in run[0]} for name, run in runs.items()]
    rows = [row | {"times faster": rows[0]["seconds"] / row["seconds"]} for row in rows]
    fresh = [
        {"route": name, "seconds": seconds, "peak GiB": report["peak GiB"], "times faster": theirs / seconds}
        for name, seconds, report in (("paper's recipe", theirs, their_report), ("jaxdual, default", ours, our_report))
    ]
    harness.table(rows, f"E[x₂²], dual process and fit, once compiled: medians over {seeds} seeds")
    harness.table(fresh, "All four moments in a fresh process, import and compilation included")
    harness.write(args, "benchmark_embedding", {"compiled": rows, "fresh": fresh})


if __name__ == "__main__":
    four_moments() if "--four-moments" in sys.argv else main()
