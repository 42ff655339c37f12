"""Bias of `jd.estimate` and coverage of its 95% intervals, over many data sets, from guesses off by a factor of 5."""

import diffrax
import harness
import jax
import numpy as np
from tqdm import tqdm

import jaxdual as jd

MODELS = {  # the true model and the spacing
    "double_well": (jd.models.double_well(), 0.5),
    "cir": (jd.models.cir(), 1.0),
    "van_der_pol": (jd.models.van_der_pol(nu=0.5), 0.5),  # at ν = 1, X₁ has no stationary mean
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
    """With additive noise Heun's method has weak order 2, so its bias is far below the standard errors."""
    if sde.name == "cir":
        return cir_paths(sde.params, ts[1], len(ts), count, seed)
    start, key = np.ones(sde.dim), jax.random.key(seed)
    return np.asarray(jd.simulate(sde, start, ts, key=key, paths=count, dt=0.01, solver=diffrax.Heun()))


def study(name, args):
    sde, gap = MODELS[name]
    ts = gap * np.arange(args.observations)
    xs = data_sets(sde, ts, args.sets, args.seed)
    rng = np.random.default_rng(args.seed)
    guesses = {key: value * 5.0 ** rng.choice([-1, 1], args.sets) for key, value in sde.params.items()}
    plan = jd.estimate(sde, ts, xs[0], args.method).plan

    def fit(guess, x, plan=None):
        est = jd.estimate(sde.replace(guess), ts, x, args.method, plan=plan)
        return est.ok, est.params, est.confidence_interval(0.95), est.omitted

    batched, parts = jax.jit(jax.vmap(lambda guess, x: fit(guess, x, plan))), []
    for first in tqdm(range(0, args.sets, args.batch), name, leave=False):
        members = np.arange(first, first + args.batch) % args.sets
        parts.append(jax.device_get(batched(*jax.tree.map(lambda a, members=members: a[members], (guesses, xs)))))
    found = jax.tree.map(lambda *part: np.concatenate(part)[: args.sets], *parts)
    (again,) = np.nonzero(~found[0])  # an eager call finds a plan of its own for these
    for i in again:
        single = fit({key: value[i] for key, value in guesses.items()}, xs[i])
        for array, value in zip(jax.tree.leaves(found), jax.tree.leaves(single), strict=True):
            array[i] = value
    ok, params, intervals, omitted = found
    return [
        {
            "model": name,
            "parameter": key,
            "converged": f"{ok.sum()}/{args.sets}",
            "replanned": len(again),
            "omitted %": 100 * omitted.mean() / (args.observations - 1),
            "bias %": 100 * (params[key][ok].mean() / truth - 1),
            "± %": 100 * params[key][ok].std() / truth / ok.sum() ** 0.5,
            "spread %": 100 * params[key][ok].std() / truth,
            "coverage %": 100 * np.mean((intervals[key][0] <= truth) & (truth <= intervals[key][1])),
        }
        for key, truth in sde.params.items()
    ]


def main():
    args = harness.options(__doc__, sets=500, observations=20_000, batch=4, models=list(MODELS), method="dual")
    if args.quick:
        args.sets, args.observations = 4, 1000
    rows = [row for name in args.models for row in study(name, args)]
    harness.table(rows, f"{args.sets} data sets of {args.observations} observations; a failed fit counts as a miss")
    harness.write(args, "intervals", rows)


if __name__ == "__main__":
    main()
