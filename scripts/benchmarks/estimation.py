"""Speed of `jd.estimate` beside pymle, and its time and memory as the series grows."""

import contextlib
import io
import json
import warnings

import harness
import jax
import numpy as np
import timing
from intervals import cir_paths

import jaxdual as jd

DAY = 1 / 252
CASES = {  # one guess for both libraries, our method, and pymle's density
    "cir": (dict(kappa=0.5, theta=5.0, sigma=0.5), "dual", "ExactDensity"),
    "ckls": (dict(kappa=0.5, theta=5.0, sigma=0.5, gamma=0.75), "euler", "EulerDensity"),
}
PANEL = dict(kappa=1.0, theta=6.0, sigma=1.5), 1 / 12  # the true CIR model and the spacing of the simulated series


def rates():
    """pymle's 14,802 daily ten-year Treasury yields, in percent."""
    from pymle.data.loader import load_10yr_CMrate

    return load_10yr_CMrate()["Rate"].to_numpy()


def ours(name, gap, xs, plan=None):
    guess, method, _ = CASES[name]
    return jd.estimate(getattr(jd.models, name)(**guess), gap, xs, method, plan=plan)


def pymle(name, gap, xs):
    """The estimates and log-likelihood from pymle's default optimiser. It computes no standard errors."""
    from pymle.core import TransitionDensity
    from pymle.fit.AnalyticalMLE import AnalyticalMLE
    from pymle.models.CIR import CIR
    from pymle.models.CKLS import CKLS

    guess, _, density = CASES[name]
    kappa, theta, sigma, *gamma = guess.values()
    if name == "cir":
        model, start, bounds = CIR(), [kappa, theta, sigma], [(1e-3, 10), (1e-3, 20), (1e-3, 5)]
    else:  # its drift is a + bX
        model, start, bounds = CKLS(), [kappa * theta, -kappa, sigma, *gamma], [(0, 50), (-10, 0), (1e-3, 5), (0, 3)]
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        estimator = AnalyticalMLE(xs, bounds, gap, getattr(TransitionDensity, density)(model))
        found = estimator.estimate_params(np.array(start))
    a, b, *rest = found.params
    return dict(zip(guess, [a, b, *rest] if name == "cir" else [-b, -a / b, *rest], strict=True)), found.log_like


def one_fit(name, repeats):
    xs = rates()
    seconds, est = timing.compiled(lambda: ours(name, DAY, xs), repeats)
    peer_seconds, (params, log_likelihood) = timing.compiled(lambda: pymle(name, DAY, xs), repeats)
    show = lambda found: " ".join(f"{found[key]:.4g}" for key in params)
    return {
        "model": name,
        "cold s": timing.fresh(__file__, "--child", name)[1]["cold s"],
        "jaxdual s": seconds,
        "pymle s": peer_seconds,
        "speed-up": peer_seconds / seconds,
        "jaxdual fit": show(est.params),
        "pymle fit": show(params),
        "log-likelihoods": f"{est.log_likelihood:.2f}, {log_likelihood:.2f}",
    }


def many_fits(name, args):
    truth, gap = PANEL
    xs = cir_paths(truth, gap, 1000, args.series, args.seed)
    plan = ours(name, gap, xs[0]).plan

    @jax.jit
    @jax.vmap
    def batched(x):
        est = ours(name, gap, x, plan)
        return est.ok, est.params, est.stderr

    cold, _ = timing.once(lambda: batched(xs))
    seconds, (ok, params, _) = timing.compiled(lambda: batched(xs), args.repeats)
    peer_seconds, fits = timing.once(lambda: [pymle(name, gap, x)[0] for x in xs[: args.peer_series]])
    peer_seconds *= args.series / len(fits)
    return {
        "model": name,
        "converged": f"{ok.sum()}/{args.series}",
        "cold s": cold,
        "jaxdual s": seconds,
        "pymle s": peer_seconds,
        "speed-up": peer_seconds / seconds,
        "median σ gap %": 100 * np.median([abs(fit["sigma"] / params["sigma"][i] - 1) for i, fit in enumerate(fits)]),
    }


def child(args):
    """One first call in a new process. A long series is put together from stretches of 1,000."""
    if args.child in CASES:
        xs = rates()
        return {"cold s": timing.once(lambda: ours(args.child, DAY, xs))[0]}
    size, (truth, gap) = int(args.child), PANEL
    xs = cir_paths(truth, gap, 1000, size // 1000, args.seed)
    cold, _ = timing.once(lambda: ours("cir", gap, xs))
    seconds, est = timing.compiled(lambda: ours("cir", gap, xs), 3)
    times = {"cold s": cold, "seconds": seconds, "µs each": 1e6 * seconds / size}
    return {"observations": size, "converged": bool(est.ok), **times, "peak GiB": timing.peak_gib()}


def main():
    args = harness.options(__doc__, repeats=7, series=1000, peer_series=1000, sizes=[10**4, 10**5, 10**6], child="")
    if args.child:
        return print(json.dumps(child(args)))
    if args.quick:
        args.repeats, args.series, args.peer_series, args.sizes = 1, 8, 2, [2000]
    results = {}
    for title, rows in {
        "One fit to pymle's 14,802 rows, ours with standard errors": (one_fit(name, args.repeats) for name in CASES),
        f"{args.series} series of 1,000 points under vmap; pymle timed on {min(args.peer_series, args.series)}": (
            many_fits(name, args) for name in CASES
        ),
        "CIR by the default method, each size in a new process": (
            timing.fresh(__file__, "--child", size)[1] for size in args.sizes
        ),
    }.items():
        results[title] = list(rows)
        harness.table(results[title], title)
    harness.write(args, "estimation", results)


if __name__ == "__main__":
    main()
