"""Bias of `jd.estimate` and coverage of its 95% intervals, over many data sets, from guesses off by a factor of 5."""

import time

import diffrax
import harness
import jax
import numpy as np
import van_der_pol_paths
from tqdm import tqdm

import jaxdual as jd

MODELS = {  # the true model and the spacing
    "double_well": (jd.models.double_well(), 0.5),
    "cir": (jd.models.cir(), 1.0),
    "van_der_pol": (jd.models.van_der_pol(), 0.5),
}


def cir_paths(params, gap, length, count, seed):
    """Exact draws from the non-central χ² law, shape `(count, length)`."""
    kappa, theta, sigma = params["kappa"], params["theta"], params["sigma"]
    rng, scale = np.random.default_rng(seed), -(sigma**2) * np.expm1(-kappa * gap) / (4 * kappa)
    xs = [np.full(count, theta)]
    for _ in range(length - 1):
        xs.append(scale * rng.noncentral_chisquare(4 * kappa * theta / sigma**2, xs[-1] * np.exp(-kappa * gap) / scale))
    return np.stack(xs, 1)


def data_sets(sde, ts, count, seed):
    """Exact draws, or a scheme of weak order 2 whose bias is far below the standard errors."""
    if sde.name == "cir":
        return cir_paths(sde.params, ts[1], len(ts), count, seed)
    if sde.name == "van_der_pol":
        return van_der_pol_paths.draw(**sde.params, gap=ts[1], length=len(ts), count=count, seed=seed)
    start, key = np.ones(sde.dim), jax.random.key(seed)
    return np.asarray(jd.simulate(sde, start, ts, key=key, paths=count, dt=0.01, solver=diffrax.Heun()))


def in_percent(sde):
    """The model of 100 X, with the same parameters."""
    scaled = lambda field: lambda t, x, p: 100 * field(t, x / 100, p)
    domain = 100 * np.array(sde.domain)
    return jd.SDE(
        scaled(sde.drift), scaled(sde.diffusion), sde.dim, sde.params, domain=tuple(domain), bounds=sde.bounds
    )


def study(name, args):
    sde, gap = MODELS[name]
    ts = gap * np.arange(args.observations)
    xs, rng = data_sets(sde, ts, args.sets, args.seed), np.random.default_rng(args.seed)
    fits, seconds = [], []
    for x in tqdm(xs, name, leave=False):
        guess, start = (
            {key: value * 5.0 ** rng.choice([-1, 1]) for key, value in sde.params.items()},
            time.perf_counter(),
        )
        try:
            est = jd.estimate(sde.replace(guess), ts, x)
        except jd.AccuracyError:
            continue
        seconds.append(time.perf_counter() - start)
        fits += [(est.params, est.confidence_interval(0.95), est.omitted)] * bool(est.ok)
    params, intervals, omitted = jax.tree.map(lambda *values: np.array(values), *fits)
    decimal, percent = jd.estimate(sde, ts, xs[0]), jd.estimate(in_percent(sde), ts, 100 * xs[0])
    return [
        {
            "model": name,
            "parameter": key,
            "converged": f"{len(fits)}/{args.sets}",
            "omitted %": 100 * omitted.mean() / (args.observations - 1),
            "most omitted %": 100 * omitted.max() / (args.observations - 1),
            "bias %": 100 * (params[key].mean() / truth - 1),
            "± %": 100 * params[key].std() / truth / len(fits) ** 0.5,
            "spread %": 100 * params[key].std() / truth,
            "coverage %": 100 * np.sum((intervals[key][0] <= truth) & (truth <= intervals[key][1])) / args.sets,
            "shift in percent units, s.e.": abs(percent.params[key] - decimal.params[key]) / decimal.stderr[key],
            "first s": seconds[0],
            "median s": np.median(seconds),
        }
        for key, truth in sde.params.items()
    ]


def main():
    args = harness.options(__doc__, sets=500, observations=20_000, models=list(MODELS))
    if args.quick:
        args.sets, args.observations = 4, 1000
    rows = [row for name in args.models for row in study(name, args)]
    harness.table(rows, f"{args.sets} data sets of {args.observations} observations; a failed fit counts as a miss")
    harness.write(args, "intervals", rows)


if __name__ == "__main__":
    main()
