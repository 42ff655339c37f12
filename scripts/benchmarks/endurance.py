"""One process that keeps working: many fits with a changing constant, and then many different models."""

import itertools
import time

import harness
import jax
import jax.numpy as jnp
import numpy as np
import timing
from tqdm import tqdm

import jaxdual as jd
from jaxdual.tracing import memory

TIMES = 0.25 * np.arange(400)
TERMS = (jnp.sin, jnp.cos, jnp.tanh, jnp.arctan, jnp.arcsinh, jax.nn.sigmoid)


def refits(count, xs):
    for cubic in np.linspace(0.5, 1.5, count):
        drift = lambda t, x, p, cubic=cubic: p["a"] * x - cubic * x**3
        yield jd.estimate(jd.SDE(drift, lambda t, x, p: p["sigma"], 1, dict(a=1.0, sigma=1.0)), TIMES, xs).ok


def different_models(count, xs):
    """No two have the same operations. Each is solved, and every tenth is also sampled and fitted."""
    for number, (f, g, h) in enumerate(itertools.islice(itertools.product(TERMS, repeat=3), count)):
        drift = lambda t, x, p, f=f, g=g, h=h: f(g(h(x))) - p["a"] * x
        sde = jd.SDE(drift, lambda t, x, p: p["sigma"], 1, dict(a=1.0, sigma=1.0))
        ok = jd.expectation(sde, lambda x: x[0] ** 2, 1.0).ok
        if number % 10 == 0:
            ok &= jd.monte_carlo(sde, jnp.square, 1.0, 0.0, key=jax.random.key(0), dt=0.01, paths=1000).ok
            ok &= jd.estimate(sde, TIMES, xs).ok
        yield ok


def main():
    args = harness.options(__doc__, fits=500, models=200)
    xs = jd.simulate(jd.models.double_well(), 0.0, TIMES, key=jax.random.key(args.seed), paths=1, dt=0.01)[0]
    rows = []
    for loop, count in ((refits, args.fits), (different_models, args.models)):
        count, start = 2 if args.quick else count, time.perf_counter()
        done, maps = zip(*((bool(ok), memory.count_maps()) for ok in tqdm(loop(count, xs), total=count)), strict=True)
        seconds = time.perf_counter() - start
        rows.append(
            dict(
                loop=loop.__name__, calls=count, ok=sum(done), seconds=seconds, first_maps=maps[0], most_maps=max(maps)
            )
            | dict(GiB=timing.peak_gib())
        )
    harness.table(rows, f"The system allows {memory.map_limit():,} memory maps.")
    harness.write(args, "endurance", rows)


if __name__ == "__main__":
    main()
