"""Bias of `jd.estimate` and coverage of its 95% intervals, over many data sets, from poor guesses."""

import time
from typing import NamedTuple

import diffrax
import harness
import jax
import jax.numpy as jnp
import numpy as np
import van_der_pol_paths
from tqdm import tqdm

import jaxdual as jd


class Design(NamedTuple):
    sde: jd.SDE  # the true model
    gap: float
    rows: int = 20_000
    sets: int = 500
    off_by: float = 5.0  # the factor between the guess and the truth


FORCED_VELOCITY = jd.SDE(
    lambda t, x, p: jnp.array([x[1], p["epsilon"] * x[1] * (1 - x[0] ** 2) - x[0]]),
    lambda t, x, p: jnp.array([[0.0], [p["nu"]]]),
    2,
    dict(epsilon=1.0, nu=0.5),
)
RING = jd.SDE(
    lambda t, x, p: p["made"] / (1 + jnp.roll(x, 1) ** 2) - p["lost"] * x,
    lambda t, x, p: p["sigma"] * x,
    5,
    dict(made=5.0, lost=1.0, sigma=0.2),
)
DRIVEN_WELL = jd.SDE(
    lambda t, x, p: p["a"] * x - x**3 + p["force"] * jnp.cos(t),
    lambda t, x, p: p["sigma"],
    1,
    dict(a=1.0, force=0.5, sigma=0.7),
)
MODELS = {
    "double_well": Design(jd.models.double_well(), 0.5),
    "cir": Design(jd.models.cir(), 1.0),
    "van_der_pol": Design(jd.models.van_der_pol(), 0.5),
    "sparse_van_der_pol": Design(FORCED_VELOCITY, 2.0, 1000, 200, 2.0),
    "gene_ring": Design(RING, 0.5, 1000, 200, 2.0),
    "driven_well": Design(DRIVEN_WELL, 0.5, 1000, 200, 2.0),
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
    sde, gap, rows, sets, off_by = MODELS[name]
    rows, sets = args.observations or rows, args.sets or sets
    ts = gap * np.arange(rows)
    xs, rng = data_sets(sde, ts, sets, args.seed), np.random.default_rng(args.seed)
    fits, seconds = [], []
    for x in tqdm(xs, name, leave=False):
        guess, start = (
            {key: value * off_by ** rng.choice([-1, 1]) for key, value in sde.params.items()},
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
            "converged": f"{len(fits)}/{sets}",
            "omitted %": 100 * omitted.mean() / (rows - 1),
            "most omitted %": 100 * omitted.max() / (rows - 1),
            "bias %": 100 * (params[key].mean() / truth - 1),
            "bias, s.e.": (params[key].mean() - truth) / params[key].std(),
            "± %": 100 * params[key].std() / truth / len(fits) ** 0.5,
            "spread %": 100 * params[key].std() / truth,
            "coverage %": 100 * np.sum((intervals[key][0] <= truth) & (truth <= intervals[key][1])) / sets,
            "shift in percent units, s.e.": abs(percent.params[key] - decimal.params[key]) / decimal.stderr[key],
            "first s": seconds[0],
            "median s": np.median(seconds),
        }
        for key, truth in sde.params.items()
    ]


def main():
    args = harness.options(__doc__, sets=0, observations=0, models=list(MODELS))  # 0 is the model's own number.
    if args.quick:
        args.sets, args.observations = 4, 1000
    rows = [row for name in args.models for row in study(name, args)]
    harness.table(rows, "A failed fit counts as a miss.")
    harness.write(args, "intervals", rows)


if __name__ == "__main__":
    main()
