"""Bias of each estimator as the observations move apart, on CIR (which has an exact density) and the double well."""

import warnings

import harness
import jax
import matplotlib.pyplot as plt
import numpy as np
from tqdm import tqdm

import jaxdual as jd

MODELS = [jd.models.cir(), jd.models.double_well()]
METHODS = {
    "dual": dict(method="dual"),
    "exact": dict(method="exact"),
    "gmm": dict(method="gmm"),
    "euler": dict(method="euler"),
    "gmm on Euler moments": dict(method="gmm", moments="euler"),
}
STEP = 0.002


def classical(sde, ts, xs, options):
    """The estimates for each series, from a guess that is twice the truth. A fit that fails gives NaN."""
    guess = sde.replace(jax.tree.map(lambda value: 2 * value, sde.params))
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        fits = [jd.estimate(guess, ts, x, **options).params for x in xs]
    return {name: np.array([fit[name] for fit in fits]) for name in sde.params}


def neural(sde, ts, xs, key, args):
    """A network trained on this spacing, for parameters from 0.4 to 2 times the truth."""
    prior = {name: (0.4 * value, 2 * value) for name, value in sde.params.items()}
    estimator = jd.train_estimator(sde, prior, 1.0, ts, key=key, paths=args.simulations, dt=5 * STEP)
    return estimator(xs).params


def study(sde, gap, args):
    ts, keys = gap * np.arange(args.observations), jax.random.split(jax.random.key(args.seed))
    xs = np.asarray(jd.simulate(sde, 1.0, ts, key=keys[0], paths=args.sets, dt=STEP))
    names = [name for name in METHODS if name != "exact" or sde.name == "cir"]
    found = {name: classical(sde, ts, xs, METHODS[name]) for name in names}
    if args.simulations:
        found["neural"] = neural(sde, ts, xs, keys[1], args)
    for method, estimates in found.items():
        for name, truth in sde.params.items():
            errors = 100 * (np.asarray(estimates[name]) / truth - 1)
            errors = errors[np.isfinite(errors)]
            summary = {"bias %": errors.mean(), "± %": errors.std() / len(errors) ** 0.5, "fits": len(errors)}
            yield {"model": sde.name, "parameter": name, "method": method, "interval": gap, **summary}


def draw(rows, models):
    figure, grid = plt.subplots(len(models), 3, figsize=(10, 2.8 * len(models)), layout="constrained", squeeze=False)
    for sde, axes in zip(models, grid, strict=True):
        for name, ax in zip(sde.params, axes, strict=True):
            ax.axhline(0, color="0.6", linewidth=0.8)
            for i, method in enumerate([*METHODS, "neural"]):
                line = [r for r in rows if (r["model"], r["parameter"], r["method"]) == (sde.name, name, method)]
                if line:
                    columns = ([r[key] for r in line] for key in ("interval", "bias %", "± %"))
                    style = dict(color=f"C{i}", marker="osDv^x"[i], markersize=4, zorder=9 - i)
                    ax.errorbar(*columns, label=method, **style)
            ax.set(title=f"{sde.name}: {name}", xlim=(0, None))
        axes[0].set_ylabel("bias (%)")
    for ax in grid[-1]:
        ax.set_xlabel("sampling interval")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=6, frameon=False)
    return figure


def main():
    args = harness.options(__doc__, intervals=[0.05, 0.1, 0.25, 0.5], sets=40, observations=2000, simulations=4000)
    if args.quick:
        args.intervals, args.sets, args.observations, args.simulations = [0.5], 3, 200, 200
    models = MODELS[:1] if args.quick else MODELS
    cases = [(sde, gap) for sde in models for gap in args.intervals]
    rows = [row for sde, gap in tqdm(cases, "model and interval") for row in study(sde, gap, args)]
    coarsest = [row for row in rows if row["interval"] == max(args.intervals)]
    harness.table(coarsest, f"{args.sets} series of {args.observations} observations, at the longest interval")
    harness.write(args, "sampling_interval", rows, draw(rows, models))


if __name__ == "__main__":
    main()
