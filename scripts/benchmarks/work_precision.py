"""E[x₂²] of van der Pol at t = 1 on 100 starting points with r ≤ 2: error against time for three methods."""

import finite_differences
import harness
import jax
import matplotlib.pyplot as plt
import numpy as np
import timing

import jaxdual as jd

SDE, TARGET = jd.models.van_der_pol(), 1e-3
f = lambda x: x[1] ** 2
k = np.arange(100)
POINTS = 2 * np.sqrt((k[:, None] + 0.5) / 100) * np.column_stack([np.cos(2.4 * k), np.sin(2.4 * k)])


def dual():
    """The whole search for each tolerance; and one solve on a given plan, as under `jit`, for each order."""
    for atol in (3e-2, 1e-3, 1e-4):
        solve = lambda atol=atol, **plan: jd.expectation(SDE, f, 1.0, radius=2.0, rtol=0.0, atol=atol, **plan)
        yield "dual, searched", f"atol {atol:g}", lambda solve=solve: solve()(POINTS)
        plan = solve().plan
        planned = jax.jit(
            lambda t, atol=atol, plan=plan: jd.expectation(SDE, f, t, radius=2.0, rtol=0.0, atol=atol, plan=plan)(
                POINTS
            )
        )
        yield "dual, planned", f"atol {atol:g}", lambda planned=planned: planned(1.0)


def differences(quick):
    """Sixth- and eighth-order stencils on grids drawn toward the centre, stepped implicitly and explicitly."""
    drift = lambda t, y: [y[1], y[1] * (1 - y[0] ** 2) - y[0]]
    for n in (31,) if quick else (21, 25, 31, 37, 45, 55):
        for half, steps, wall in [(h, s, w) for h in (3, 4) for s in (4, None) for w in (7.0, 8.5)]:
            axes = [1.5 * np.sinh(np.linspace(-1, 1, n) * np.arcsinh(wall / 1.5))] * 2
            options = dict(half=half, steps=steps)
            solve = lambda axes=axes, o=options: finite_differences.solve(
                axes, drift, lambda t, y: np.eye(2), f, 1.0, POINTS, **o
            )
            yield "finite differences", f"{n}², order {2 * half}, steps {steps}, walls {wall}", solve


def sampling_seconds(quick):
    """For a standard error of the target at every point, with steps of 0.001, whose bias is not counted."""
    paths = 100 if quick else 2000
    seconds, found = timing.compiled(
        lambda: jd.monte_carlo(SDE, f, 1.0, POINTS, key=jax.random.key(0), paths=paths, dt=1e-3), 3
    )
    return seconds * float(np.mean(found.stderr**2)) / TARGET**2


def main():
    args = harness.options(__doc__)
    truth = jd.expectation(SDE, f, 1.0, radius=2.0, rtol=1e-6)(POINTS)
    rows = []
    for method, setting, solve in [*dual(), *differences(args.quick)]:
        seconds, values = timing.compiled(solve, 3)
        rows.append(dict(method=method, setting=setting, seconds=seconds, error=float(np.abs(values - truth).max())))
    figure, ax = plt.subplots(figsize=(6.5, 4.2))
    best, sampling = [], sampling_seconds(args.quick)
    for method in dict.fromkeys(row["method"] for row in rows):
        own = [row for row in rows if row["method"] == method]
        front = [
            row for row in own if not any(o["seconds"] < row["seconds"] and o["error"] <= row["error"] for o in own)
        ]
        ax.loglog(*np.array(sorted((row["seconds"], row["error"]) for row in front)).T, "o-", label=method)
        best += sorted((row for row in own if row["error"] <= TARGET), key=lambda row: row["seconds"])[:1]
    best += [row for row in rows if row["setting"] == f"atol {TARGET:g}" and row not in best]
    errors = np.array([1e-1, 3e-4])
    ax.loglog(sampling * (TARGET / errors) ** 2, errors, "--", label="Monte Carlo, extrapolated")
    ax.axhline(TARGET, color="gray", linewidth=0.6)
    ax.set(xlabel="seconds, compiled", ylabel="largest error on 100 points", title="Van der Pol, E[x₂²] at t = 1")
    ax.legend()
    best.append(dict(method="Monte Carlo", setting="extrapolated", seconds=sampling, error=TARGET))
    fastest = min(row["seconds"] for row in best)
    harness.table(
        [row | dict(ratio=row["seconds"] / fastest) for row in best],
        f"The fastest setting within {TARGET:g}, and ours that vouch for it",
    )
    harness.write(args, "work_precision", dict(best=best, all=rows), figure)


if __name__ == "__main__":
    main()
