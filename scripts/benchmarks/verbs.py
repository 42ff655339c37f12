"""Every public verb, small and large: cold, eager, and under jit, vmap and grad, with peak memory and a peer.

Each job runs in a process of its own. `call(p)` depends on one parameter p near 1 and returns an array.
"""

import json
import sys
import tempfile
from pathlib import Path

import finite_differences
import harness
import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.optimize
import timing

import jaxdual as jd

KEY, MEMBERS = jax.random.key(0), 8
ALL = ("jit", "vmap", "grad")


def brusselator(p):
    drift = lambda t, x, p: jnp.array([p - 2.5 * x[0] + x[0] ** 2 * x[1], 1.5 * x[0] - x[0] ** 2 * x[1]])
    return jd.SDE(drift, lambda t, x, p: 0.15 * x, 2, p, domain=(0, None))


def numpy_paths(paths, steps, dt):
    rng, x = np.random.default_rng(0), np.ones((2, paths))
    for _ in range(steps):
        flow = x[0] ** 2 * x[1]
        x = (
            x
            + dt * np.array([1 - 2.5 * x[0] + flow, 1.5 * x[0] - flow])
            + 0.15 * dt**0.5 * x * rng.standard_normal(x.shape)
        )
    return x


def planned(verb, read):
    """Searches when called eagerly, and reuses that plan when traced."""
    found = {}

    def call(p, **options):
        if isinstance(p, float):
            found["plan"] = (u := verb(p, **options)).plan
            return read(u)
        return read(verb(p, plan=found["plan"]))

    call.replan = lambda: call(1.0, rtol=1e-5)
    return call


def expectation(large):
    t, options = 2.0 if large else 0.2, dict(center=np.array([1.0, 1.5]), radius=0.5)
    call = planned(
        lambda p, **plan: jd.expectation(brusselator(p), lambda x: x[0] * x[1], t, **options, **plan),
        lambda u: u(np.ones(2)),
    )
    drift = lambda t, y: [1 - 2.5 * y[0] + y[0] ** 2 * y[1], 1.5 * y[0] - y[0] ** 2 * y[1]]
    covariance = lambda t, y: [[(0.15 * y[0]) ** 2, 0], [0, (0.15 * y[1]) ** 2]]
    axes = [np.geomspace(0.2, 6, 61 if large else 31)] * 2
    peer = lambda: finite_differences.solve(axes, drift, covariance, lambda y: y[0] * y[1], t, np.ones((1, 2)), steps=6)
    return call, ALL, ("SciPy finite differences", peer)


def moments(large):
    dim = 30 if large else 3
    a = np.eye(dim, k=1) - np.eye(dim, k=-1) - np.eye(dim)
    chain = lambda p: jd.SDE(lambda t, x, p: a @ x, lambda t, x, p: p, dim, p)
    call = planned(lambda p, **plan: jd.moments(chain(p), 1.0, **plan), lambda m: m(np.zeros(dim))[1])
    return (
        call,
        ALL,
        ("SciPy's expm, linear models only", lambda: scipy.linalg.expm(np.block([[-a, np.eye(dim)], [0 * a, a.T]]))),
    )


def first_passage(large):
    """A leaky neuron, and two that race."""
    dim = 2 if large else 1
    neuron = lambda p: jd.SDE(
        lambda t, x, p: p - x, lambda t, x, p: 0.6, dim, p, domain=(None, 1.2), boundary="absorbing"
    )
    solve = lambda p, **plan: jd.first_passage(neuron(p), [0.5, 2.0], radius=0, rtol=1e-3, **plan)
    return planned(solve, lambda exit: exit.survival(np.zeros(dim))), ALL[:1], None


def density(large):
    sde, start = (brusselator, np.ones(2)) if large else (jd.models.jacobi, 0.3)
    solve = lambda p, **plan: jd.density(sde(p), 1.0, start, rtol=1e-2, **plan)
    return planned(solve, lambda law: law.quantile(0.9)), ALL[:1], None


def spectrum(large):
    omegas = np.linspace(0, 5, 1000 if large else 10)
    solve = lambda p, **plan: jd.spectrum(jd.models.double_well(p), lambda x: x[0] ** 2, omegas, **plan)
    return planned(solve, lambda found: found.value), ALL[:1], None


def filtered(verb, read, large):
    """Counts of a population whose size follows CIR's equation."""
    ts, seen = 0.5 * np.arange(20_000 if large else 200), jd.observe.poisson(lambda t, x, p: 10 * x)
    ys = np.random.default_rng(0).poisson(10 * jd.simulate(jd.models.cir(), 1.0, ts, key=KEY, dt=0.05))
    return planned(lambda p, **plan: verb(jd.models.cir(p), ts, ys, observation=seen, **plan), read), ALL[:1], None


def log_likelihood(large):
    return filtered(jd.log_likelihood, lambda found: found.value, large)


def smooth(large):
    return filtered(jd.smooth, lambda states: states.mean, large)


def generator(large):
    order = 60 if large else 12
    return lambda p: jd.generator(jd.models.lorenz63(nu=p), order) @ np.ones((order + 1) ** 3), ALL, None


def embed(large):
    u = jd.expectation(jd.models.duffing(), lambda x: x[0] * x[1], 0.5)
    scaled = lambda p: jax.tree.map(lambda leaf: p * leaf if leaf is u.series.coefficients else leaf, u)
    return lambda p: jd.embed(scaled(p), hidden=32 if large else 6, key=KEY).error, ALL[:2], None


def finetune(large):
    network = jd.embed(jd.expectation(jd.models.double_well(), lambda x: x[0], 0.5), hidden=8, key=KEY).network
    x, noise = np.random.default_rng(0).uniform(-1, 1, (2, 10_000 if large else 100))
    return lambda p: jd.finetune(network, x, p * x + 0.1 * noise, key=KEY).error, ALL[:2], None


def simulate(large):
    paths, ts = 100_000 if large else 1000, np.linspace(0, 1, 11)
    call = lambda p: jd.simulate(brusselator(p), np.ones(2), ts, key=KEY, paths=paths, dt=0.005)
    return call, ALL, ("NumPy", lambda: numpy_paths(paths, 200, 0.005))


def monte_carlo(large):
    paths = 1_000_000 if large else 10_000
    call = lambda p: jd.monte_carlo(brusselator(p), jnp.prod, 1.0, np.ones(2), key=KEY, paths=paths, dt=0.02).value
    return call, ALL, ("NumPy", lambda: numpy_paths(paths, 50, 0.02).prod(0).mean())


def estimate(large):
    ts = 0.25 * np.arange(200_000 if large else 2000)
    xs = np.asarray(jd.simulate(jd.models.jacobi(), 0.5, ts, key=KEY, paths=1, dt=0.025))[0, :, 0]

    def euler(p):
        variance = 0.25 * p[2] ** 2 * xs[:-1] * (1 - xs[:-1]) + 1e-9
        return np.mean((np.diff(xs) - 0.25 * p[0] * (p[1] - xs[:-1])) ** 2 / variance + np.log(variance))

    call = lambda p: jd.estimate(jd.models.jacobi(2 * p, 0.4, 0.8), ts, xs).params["kappa"]
    return (
        call,
        ALL[:2],
        ("SciPy on Euler's likelihood, no errors", lambda: scipy.optimize.minimize(euler, [2, 0.4, 0.8]).x),
    )


def train_estimator(large):
    prior, ts = {"a": (0.5, 2.0), "sigma": (0.3, 1.0)}, 0.1 * np.arange(200 if large else 20)
    call = lambda p: jd.train_estimator(jd.models.double_well(b=p), prior, 0.0, ts, key=KEY, paths=10_000)(ts).params[
        "a"
    ]
    return call, (), None


def sweep(large):
    value = lambda kappa: jd.expectation(jd.models.cir(kappa), lambda x: x[0] ** 3, 1.0)(0.5)
    return lambda p: jd.sweep(value, p * np.linspace(0.5, 2, 100_000 if large else 100)), (), None


def save_and_load(large):
    times = np.linspace(0, 0.2, 200 if large else 2)
    u = jd.expectation(jd.models.duffing(), lambda x: x**2, times, atol=1e-6)

    def call(p):
        with tempfile.TemporaryDirectory() as folder:
            jd.save(Path(folder, "u"), u)
            return jd.load(Path(folder, "u"))

    return call, (), None


JOBS = [
    expectation,
    moments,
    first_passage,
    density,
    spectrum,
    log_likelihood,
    smooth,
    generator,
    embed,
    finetune,
    simulate,
    monte_carlo,
    estimate,
    train_estimator,
    sweep,
    save_and_load,
]


def clock(function):
    """`timing.steady`, but a refusal has no time."""
    result = function()
    return np.nan if isinstance(result, jax.Array) and np.isnan(result).any() else timing.steady(function)


def child(name, size):
    call, modes, peer = globals()[name](size == "large")
    row = dict(verb=name, size=size, cold=timing.once(lambda: call(1.0))[0])
    row |= dict(eager=clock(lambda: call(1.01)), GiB=timing.peak_gib())
    traced = dict(
        jit=(call, 1.0, 1),
        vmap=(jax.vmap(call), np.linspace(0.9, 1.1, MEMBERS), MEMBERS),
        grad=(jax.grad(lambda p: call(p).sum()), 1.0, 1),
    )
    for mode, (function, p, members) in traced.items():
        function = jax.jit(function)
        row[mode] = clock(lambda function=function, p=p: function(p)) / members if mode in modes else "–"
    if "grad" in modes and np.isnan(row["grad"]):  # The values' plan doesn't vouch for it, so do as the manual says.
        call.replan()
        gradient = jax.jit(jax.grad(lambda p: call(p).sum()))
        row |= dict(grad=clock(lambda: gradient(1.0)), size=f"{size}, grad replanned")
    print(json.dumps(row | dict(peer=clock(peer[1]) if peer else "–", name=peer[0] if peer else "")))


def main():
    args = harness.options(__doc__, verbs=[job.__name__ for job in JOBS])
    rows = []
    for name in args.verbs:
        for size in ("small", "large")[: 1 if args.quick else 2]:
            rows.append(timing.fresh(__file__, "child", name, size)[1])
            print(rows[-1], flush=True)
    harness.table(rows, f"Seconds; `vmap` is for each of {MEMBERS} members, and GiB is the peak of the eager calls.")
    harness.write(args, "verbs", rows)


if __name__ == "__main__":
    child(*sys.argv[2:]) if sys.argv[1:2] == ["child"] else main()
