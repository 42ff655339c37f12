"""Exact paths and moments of reaction networks against jsmfsb and rebop, in one run.

`paths` draws 20,000 epidemics to their end. jsmfsb gets the best of several batch sizes. rebop is called once for each
path through its compiled class, which skips the labelled arrays of its public method and most of its overhead.

`moments` asks for the mean and the variance of dimerisation at t = 10, to a relative error of 1e-3. A sampler needs
enough paths for three standard errors to be that small. Its time is that of a smaller run, scaled up to so many.

`merton` draws 20,000 paths of a year in daily steps, against NumPy.
"""

import json
import sys
from typing import NamedTuple

import harness
import jax
import jax.numpy as jnp
import numpy as np
import timing
from cases.jumps import merton_model
from master_equation import MasterEquation

import jaxdual as jd

jax.config.update("jax_enable_x64", True)

PATHS, RTOL, BATCH_SIZES = 20_000, 1e-3, (250, 2_000, 20_000)
MERTON, MERTON_STEPS = dict(rate=0.03, sigma=0.2, intensity=1.0, mean=-0.1, spread=0.1), 250


class Network(NamedTuple):
    """Two species and two reactions of mass action, with a row of `used` and of `made` for each reaction."""

    equations: tuple[str, str]
    used: list
    made: list
    rates: tuple[float, float]
    start: tuple[int, int]
    t: float

    def model(self, scale=1.0):
        rates = dict(first=scale * self.rates[0], second=self.rates[1])
        return jd.reactions(("A", "B"), dict(zip(self.equations, rates, strict=True)), rates)

    def propensities(self, a, b):
        ways = {(1, 1): a * b, (2, 0): a * (a - 1) / 2, (0, 1): b}
        return [rate * ways[tuple(used)] for rate, used in zip(self.rates, self.used, strict=True)]


SIR = Network(("A + B -> 2 B", "B ->"), [[1, 1], [0, 1]], [[0, 2], [0, 0]], (5e-4, 0.2), (990, 10), 200.0)
DIMERS = Network(("2 A -> B", "B -> 2 A"), [[2, 0], [0, 1]], [[0, 1], [2, 0]], (0.001, 0.01), (100, 0), 10.0)


def by_jaxdual(network):
    sde = network.model()
    return timing.compiled(lambda: our_paths(network, sde))


def our_paths(network, sde):
    return jd.simulate(sde, network.start, [0, network.t], key=jax.random.key(0), paths=PATHS)[:, -1]


def by_jsmfsb(network):
    import jsmfsb

    hazards = lambda x, t: jnp.array(network.propensities(*x))
    net = jsmfsb.Spn(["A", "B"], ["first", "second"], network.used, network.made, hazards, network.start)
    step = net.step_gillespie()
    sample = jax.jit(
        lambda key, size: jsmfsb.sim_sample(key, PATHS, net.m, 0.0, network.t, step, size), static_argnums=1
    )
    runs = [timing.compiled(lambda size=size: sample(jax.random.key(0), size), 1) for size in BATCH_SIZES]
    return min(runs, key=lambda run: run[0])


def by_rebop(network):
    import rebop

    solver, names = rebop.Gillespie(), lambda counts: ["A"] * counts[0] + ["B"] * counts[1]
    for rate, used, made in zip(network.rates, network.used, network.made, strict=True):
        solver.add_reaction(rate / max(used), names(used), names(made))  # Its 2 A has the propensity k A (A − 1).
    solver.gillespie.set_init(dict(zip("AB", network.start, strict=True)))
    runs = lambda: (solver.gillespie.run(network.t, 1, params={}, seed=seed)[1] for seed in range(PATHS))
    return timing.compiled(lambda: [[run["A"][-1], run["B"][-1]] for run in runs()], 3)


SAMPLERS = dict(jaxdual=by_jaxdual, jsmfsb=by_jsmfsb, rebop=by_rebop)


def paths_rows():
    rows = []
    for name, sample in SAMPLERS.items():
        seconds, ends = sample(SIR)
        susceptible, infected = np.mean(ends, 0)
        events = 2 * (SIR.start[0] - susceptible) + SIR.start[1] - infected
        rate = PATHS * events / seconds / 1e6
        rows.append(dict(sampler=name, seconds=seconds, events_per_path=events, million_events_a_second=rate))
    return rows


def our_moments(scale, **options):
    return jd.moments(DIMERS.model(scale), DIMERS.t, center=DIMERS.start, radius=0, rtol=RTOL, **options)


def moments_rows():
    exact = MasterEquation(np.subtract(DIMERS.made, DIMERS.used).tolist(), DIMERS.propensities, DIMERS.start)
    mean = exact.mean(lambda a, b: a, DIMERS.t)
    variance, fourth = (exact.mean(lambda a, b, n=n: (a - mean) ** n, DIMERS.t) for n in (2, 4))
    needed = (3 / RTOL) ** 2 * max(variance / mean**2, fourth / variance**2 - 1)
    error_of = lambda *found: float(abs(np.divide(found, [mean, variance]) - 1).max())

    plan = our_moments(1.0).plan
    compiled = jax.jit(lambda scale: our_moments(scale, plan=plan)(DIMERS.start))
    seconds, (means, covariance) = timing.compiled(lambda: compiled(1.0), 51)
    rows = [dict(method="moments, compiled", seconds=seconds, error=error_of(means[0], covariance[0, 0]))]
    rows.append(
        rows[0] | dict(method="moments, eager", seconds=timing.compiled(lambda: our_moments(1.0)(DIMERS.start))[0])
    )
    for name, sample in SAMPLERS.items():
        seconds, ends = sample(DIMERS)
        counts = np.asarray(ends)[:, 0]
        error = error_of(counts.mean(), counts.var())
        rows.append(dict(method=f"{needed:.2g} paths by {name}", seconds=seconds * needed / PATHS, error=error))
    return rows


def merton_by_numpy():
    """Euler's steps. All the jumps of a step are drawn at once, as this model allows."""
    rng, h, x = np.random.default_rng(0), 1 / MERTON_STEPS, np.full(PATHS, 100.0)
    drift = MERTON["rate"] - MERTON["intensity"] * np.expm1(MERTON["mean"] + MERTON["spread"] ** 2 / 2)
    for _ in range(MERTON_STEPS):
        x *= 1 + drift * h + MERTON["sigma"] * h**0.5 * rng.standard_normal(PATHS)
        counts = rng.poisson(MERTON["intensity"] * h, PATHS)
        hit = np.flatnonzero(counts)
        x[hit] *= np.exp(rng.normal(MERTON["mean"] * counts[hit], MERTON["spread"] * counts[hit] ** 0.5))
    return x


def our_merton():
    return jd.simulate(merton_model(**MERTON), 100.0, [0, 1], key=jax.random.key(0), dt=1 / MERTON_STEPS, paths=PATHS)


def merton_rows():
    rows = []
    for name, sample in dict(jaxdual=lambda: our_merton()[:, -1], numpy=merton_by_numpy).items():
        seconds, ends = timing.compiled(sample)
        rows.append(dict(sampler=name, seconds=seconds, mean=np.mean(ends), deviation=np.std(ends)))
    return rows


# For each job: its rows, of which the first is ours; and our part alone, for a new process.
JOBS = dict(
    paths=(paths_rows, lambda: our_paths(SIR, SIR.model())),
    moments=(moments_rows, lambda: our_moments(1.0)(DIMERS.start)[0]),
    merton=(merton_rows, our_merton),
)


def main():
    if "--cold" in sys.argv:
        return print(json.dumps(float(JOBS[sys.argv[-1]][1]().sum())))
    args, results = harness.options(__doc__, jobs=list(JOBS)), {}
    for job in args.jobs:
        rows, (cold, _) = JOBS[job][0](), timing.fresh(__file__, "--cold", job)
        rows = [row | dict(ratio=row["seconds"] / rows[0]["seconds"]) for row in rows]
        harness.table(rows, f"{job}: a new process takes {cold:.1f} s. A sampler's error is that of {PATHS:,} paths.")
        results[job] = dict(rows=rows, cold=cold)
    harness.write(args, "reactions", results)


if __name__ == "__main__":
    main()
