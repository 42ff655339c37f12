"""A sweep of van der Pol's (ε, ν) through `expectation` and `embed`: maps of E[x₂²] and of the network's error."""

import harness
import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxdual as jd


def main():
    args = harness.options(__doc__, points=16, t=0.3, radius=2.0, hidden=8)
    n = 3 if args.quick else args.points
    epsilon, nu = np.meshgrid(np.linspace(0.2, 2.0, n), np.linspace(0.2, 1.5, n))
    f, start = lambda x: x[1] ** 2, np.array([1.0, -1.0])
    # A plan for the hardest corner, with digits to spare, serves the rest. Each member is still checked.
    plan = jd.expectation(jd.models.van_der_pol(2.0, 1.5), f, args.t, radius=args.radius, rtol=1e-7).plan

    def member(params):
        u = jd.expectation(jd.models.van_der_pol(**params), f, args.t, radius=args.radius, plan=plan)
        fit = jd.embed(u, hidden=args.hidden, key=jax.random.key(args.seed))
        return {"expectation": u(start), "network": fit.network(start), "error": fit.error, "ok": u.ok & fit.ok}

    maps = jd.sweep(member, {"epsilon": epsilon.ravel(), "nu": nu.ravel()}, progress=True)
    titles = {
        "expectation": "E[x₂²] from (1, −1)",
        "network": "the network there",
        "error": "its RMS error on the region",
    }
    figure, axes = plt.subplots(1, 3, figsize=(12, 3.3), layout="constrained")
    for ax, (name, title) in zip(axes, titles.items(), strict=True):
        figure.colorbar(ax.pcolormesh(epsilon, nu, maps[name].reshape(n, n), norm="log" if name == "error" else None))
        ax.set(xlabel="ε", ylabel="ν", title=title)
    rows = [dict(map=name, least=np.nanmin(maps[name]), most=np.nanmax(maps[name])) for name in titles]
    harness.table(rows, f"{int(maps['ok'].sum())} of {n * n} members are ok")
    harness.write(args, "parameter_map", dict(maps, epsilon=epsilon.ravel(), nu=nu.ravel()), figure)


if __name__ == "__main__":
    main()
