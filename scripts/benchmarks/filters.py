"""The speed of `jd.log_likelihood` with its gradient, against cd-dynamax, pypomp and statsmodels; and its growth.

cd-dynamax needs a package that has no build for Python 3.15, so the first two run in another interpreter:

    python3.14 -m venv .venv-peers && .venv-peers/bin/pip install cd-dynamax pypomp
"""

import json
import subprocess
import sys
from pathlib import Path

import harness
import hidden_references as models
import jax
import numpy as np
from timing import compiled, fresh, once, peak_gib

import jaxdual as jd

WANTED_SPREAD = 0.1  # of a particle filter's log-likelihood


def well_data(rows):
    """Many short stretches end to end, since one path of a million rows takes NumPy minutes."""
    rng, sets = np.random.default_rng(0), max(rows // 2000, 1)
    xs = models.paths(models.well_drift, [0.7], 0.5, rows // sets, sets, rng, steps=25)[..., 0]
    return xs + 0.3 * rng.standard_normal(xs.shape)


def value_and_gradient(sde, ts, ys, repeats=9):
    """The time of a first eager call, which finds the plan; and of the value with its gradient and check."""
    search, found = once(lambda: jd.log_likelihood(sde, ts, ys, observation=models.FIRST))
    value = lambda p, ys: jd.log_likelihood(sde.replace(p), ts, ys, observation=models.FIRST, plan=found.plan).value
    both = jax.jit(jax.value_and_grad(value))
    cold = once(lambda: both(sde.params, ys))[0]
    seconds = compiled(lambda: both(sde.params, ys), repeats)[0]
    return {"value": float(found.value), "cold": search + cold, "seconds": seconds, "plan": repr(found.plan)}


def against_statsmodels(rows):
    """A Brownian level with noise. statsmodels takes its gradient by a complex step."""
    import statsmodels.api as sm

    rng = np.random.default_rng(0)
    ys = rng.standard_normal(rows).cumsum() + 3 * rng.standard_normal(rows)
    ours = value_and_gradient(jd.SDE(lambda t, x, p: 0 * x, lambda t, x, p: p["s"], 1, dict(s=1.0, noise=3.0)), 1.0, ys)
    peer = sm.tsa.UnobservedComponents(ys, "llevel", use_exact_diffuse=True)
    seconds = compiled(lambda: (peer.loglike([9.0, 1.0]), peer.score(np.array([9.0, 1.0]))))[0]
    return ours, {"value": peer.loglikeobs([9.0, 1.0])[1:].sum(), "seconds": seconds, "cold": seconds}


def in_this_process(job, argument):
    if job == "fit":
        guess = models.double_well(a=0.5, b=0.5, sigma=1.0, noise=0.5)
        return {"ok": bool(jd.estimate(guess, 0.5, np.load(argument)["well"], observation=models.FIRST).ok)}
    return value_and_gradient(models.double_well(), 0.5, well_data(int(argument))[..., None], 2) | {"GiB": peak_gib()}


def main():
    args = harness.options(__doc__, peer_python=Path(".venv-peers/bin/python"), rows=[10**4, 10**5, 10**6])
    rng = np.random.default_rng(args.seed)
    duffing = models.paths(models.duffing_drift, [0, 0.7], 1.0, 1000, 1, rng)[0, :, 0] + 0.2 * rng.standard_normal(1000)
    args.out.mkdir(parents=True, exist_ok=True)
    np.savez(file := args.out / "filter_data.npz", well=well_data(2000)[0], duffing=duffing)
    command = [args.peer_python, Path(__file__).with_name("filter_peers.py"), file]
    peers = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()[-1])

    # The spread of a particle filter falls as the root of its particles, and its time grows in proportion to them.
    pomp = peers["pypomp"]
    more = (pomp["spread"] / WANTED_SPREAD) ** 2
    well = value_and_gradient(models.double_well(), 0.5, well_data(2000)[0])
    oscillator = value_and_gradient(models.duffing(), 1.0, duffing, 3)
    scaled = lambda name: {"value": pomp["value"], "seconds": more * pomp[name], "cold": np.nan}
    pairs = {
        "double well; cd-dynamax": (well, peers["cd-dynamax"]),
        "double well; cd-dynamax with max_steps=8": (well, peers["cd-dynamax, tuned"]),
        f"Duffing; pypomp, {more * pomp['particles']:.0f} particles": (oscillator, scaled("seconds")),
        "Duffing; pypomp's value alone": (oscillator, scaled("value seconds")),
        "level, 100 rows; statsmodels": against_statsmodels(100),
        "level, 100,000 rows; statsmodels": against_statsmodels(100_000),
    }
    speeds = [
        {"job": job}
        | {
            f"{side} {name}": found[name]
            for name in ("cold", "seconds")
            for side, found in (("our", ours), ("peer", peer))
        }
        | {
            "ratio": peer["seconds"] / ours["seconds"],
            "our value": f"{ours['value']:.3f}",
            "peer value": f"{peer['value']:.3f}",
            "plan": ours["plan"],
        }
        for job, (ours, peer) in pairs.items()
    ]
    harness.table(speeds, "The log-likelihood and its gradient")
    seconds, fit = fresh(__file__, "--job", "fit", file)
    print(f"\nThe double well's whole fit in a new process: {seconds:.1f} s, {fit}")
    growth = [{"rows": rows} | fresh(__file__, "--job", "growth", rows)[1] for rows in args.rows]
    harness.table(growth, "The double well's log-likelihood and its gradient")
    harness.write(args, "filters", {"speeds": speeds, "fit": seconds, "growth": growth})


if __name__ == "__main__":
    print(json.dumps(in_this_process(*sys.argv[2:]))) if sys.argv[1:2] == ["--job"] else main()
