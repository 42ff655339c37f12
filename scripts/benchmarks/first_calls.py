"""First and later calls of `expectation`, `embed` and `estimate`, beside an earlier commit of this repository.

Each job runs in a new process for each version, and its first call is timed from the start of that process. Both
versions use the libraries that are installed here, and have their bytecode compiled beforehand, as by `pip install`.
The versions take turns, and each time is the shortest of `--repeats`, since other load on a machine only adds to it.
"""

import compileall
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import timing

import jaxdual as jd

ROOT = Path(__file__).parents[2]
GAP, SUBSTEPS = 0.1, 20  # between rows of data, and Euler's steps within that
models = jd.models


def series(drift, noise, start, rows):
    """A path made in NumPy, so that nothing of either version runs before the job."""
    rng, x, dt, path = np.random.default_rng(0), np.array(start, float), GAP / SUBSTEPS, []
    for kicks in rng.normal(0, dt**0.5, (rows, SUBSTEPS, len(start))):
        path.append(x)
        for kick in kicks:
            x = x + drift(x) * dt + noise(x) * kick
    return np.array(path)


def expectation(model, f, t, x, **region):
    return lambda: jd.expectation(model(), f, t, **region)(np.array(x))


def embed(model, f, t, hidden, **region):
    return lambda: jd.embed(jd.expectation(model(), f, t, **region), hidden, key=jax.random.key(0)).error


def estimate(model, name, *data):
    xs = series(*data)
    return lambda: jd.estimate(model(), GAP * np.arange(len(xs)), xs).params[name]


predation = lambda x: x * np.array([1.5 - x[1], x[0] - 3])
JOBS = {
    "expectation, Ornstein–Uhlenbeck": lambda: expectation(models.ornstein_uhlenbeck, lambda x: x[0] ** 2, 1.0, [0.3]),
    "expectation, double well": lambda: expectation(models.double_well, lambda x: x[0] ** 2, 1.0, [0.3]),
    "expectation, CKLS": lambda: expectation(models.ckls, lambda x: x[0] ** 2, 0.5, [0.5], center=0.5, radius=0.2),
    "expectation, van der Pol": lambda: expectation(models.van_der_pol, lambda x: x[1] ** 2, 0.1, [1, -1], radius=4.0),
    "expectation, pendulum": lambda: expectation(models.pendulum, lambda x: x[1] ** 2, 0.5, [0.5, 0]),
    "expectation, Lorenz-63": lambda: expectation(models.lorenz63, lambda x: x[2], 0.05, [0.5, 0.5, 0.5]),
    "embed, double well": lambda: embed(models.double_well, lambda x: x[0], 0.5, 4),
    "embed, van der Pol": lambda: embed(models.van_der_pol, lambda x: x[1] ** 2, 0.1, 8, radius=4.0),
    "embed, Duffing": lambda: embed(models.duffing, lambda x: x[0] * x[1], 0.5, 6),
    "estimate, Ornstein–Uhlenbeck": lambda: estimate(
        models.ornstein_uhlenbeck, "kappa", lambda x: -x, np.ones_like, [0], 500
    ),
    "estimate, CIR": lambda: estimate(models.cir, "kappa", lambda x: 1 - x, lambda x: 0.5 * x**0.5, [1], 500),
    "estimate, CKLS": lambda: estimate(models.ckls, "kappa", lambda x: 1 - x, lambda x: 0.5 * x**0.75, [1], 500),
    "estimate, double well": lambda: estimate(models.double_well, "a", lambda x: x - x**3, np.ones_like, [0], 500),
    "estimate, Lotka–Volterra": lambda: estimate(
        models.lotka_volterra, "alpha", predation, lambda x: 0.1 * x, [2, 1], 101
    ),
}


def child(name, started):
    jax.config.update("jax_enable_x64", True)
    making, call = timing.once(JOBS[name])
    value = float(call())
    first = time.time() - float(started) - making
    second = timing.once(call)[0]
    print(json.dumps(dict(first=first, second=second, compiled=timing.steady(call), value=value)))


def measured(tree, name):
    command = [sys.executable, __file__, "child", name, str(time.time())]
    environment = os.environ | {"PYTHONPATH": str(tree), "JAX_ENABLE_COMPILATION_CACHE": "false"}
    return json.loads(subprocess.check_output(command, env=environment, text=True).splitlines()[-1])


def main():
    import harness  # It loads Matplotlib, which a child must not be timed on.

    args, rows = harness.options(__doc__, commit="7b97b06", jobs=[""], repeats=2), []
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", args.commit, "jaxdual"])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        for tree in (folder, ROOT):
            compileall.compile_dir(Path(tree, "jaxdual"), quiet=1)
        for name in [name for name in JOBS if any(part in name for part in args.jobs)][: 2 if args.quick else None]:
            rounds = [(measured(folder, name), measured(ROOT, name)) for _ in range(args.repeats)]
            old, new = ({key: min(run[key] for run in runs) for key in runs[0]} for runs in zip(*rounds, strict=True))
            row = {
                "job": name,
                "first then": old["first"],
                "first": new["first"],
                "sooner": old["first"] / new["first"],
            }
            row |= {"second": new["second"], "compiled then": old["compiled"], "compiled": new["compiled"]}
            rows.append(row | {"slower": new["compiled"] / old["compiled"], "change": new["value"] / old["value"] - 1})
    sooner = np.exp(np.mean(np.log([row["sooner"] for row in rows])))
    harness.table(rows, f"Seconds. First calls are {sooner:.2f} times sooner, as a geometric mean")
    harness.write(args, "first_calls", rows)


if __name__ == "__main__":
    child(*sys.argv[2:]) if sys.argv[1:2] == ["child"] else main()
