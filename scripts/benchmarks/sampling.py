"""Euler–Maruyama on the van der Pol model with a float64 state, beside diffrax, NumPy and numba."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import diffrax
import harness
import jax
import jax.numpy as jnp
import lineax
import numba
import numpy as np
import timing

import jaxdual as jd

DT, KEY, SDE = 1e-3, jax.random.key(0), jd.models.van_der_pol()


def with_numpy(paths, steps):
    rng, (x, v) = np.random.default_rng(0), np.ones((2, paths))
    for _ in range(steps):
        dw = DT**0.5 * rng.standard_normal((2, paths))
        x, v = x + v * DT + dw[0], v + (v * (1 - x * x) - x) * DT + dw[1]
    return v


@numba.njit(nogil=True, fastmath=True)
def _loop(rng, paths, steps):
    ends, root = np.empty(paths), DT**0.5
    for i in range(paths):
        x = v = 1.0
        for _ in range(steps):
            x, v = (
                x + v * DT + root * rng.standard_normal(),
                v + (v * (1 - x * x) - x) * DT + root * rng.standard_normal(),
            )
        ends[i] = v
    return ends


def with_numba(paths, steps):
    with ThreadPoolExecutor(2) as pool:
        return np.concatenate(
            list(pool.map(lambda seed: _loop(np.random.default_rng(seed), paths // 2, steps), (0, 1)))
        )


@partial(jax.jit, static_argnums=(1, 2))
def with_diffrax(key, paths, steps):
    """One solve of all paths as a single state, so that the step logic is not batched."""
    wiener = diffrax.UnsafeBrownianPath((2, paths), key)
    drift = diffrax.ODETerm(lambda t, x, _: jnp.stack([x[1], x[1] * (1 - x[0] ** 2) - x[0]]))
    noise = diffrax.ControlTerm(lambda t, x, _: lineax.DiagonalLinearOperator(jnp.ones_like(x)), wiener)
    problem = diffrax.MultiTerm(drift, noise), diffrax.Euler(), 0, steps * DT, DT, jnp.ones((2, paths))
    return diffrax.diffeqsolve(*problem, adjoint=diffrax.ForwardMode(), max_steps=steps + 1).ys[0, 1]


def main():
    args = harness.options(__doc__)
    paths, steps, many = (200, 20, 10**4) if args.quick else (20_000, 500, 10**7)
    jd.monte_carlo(SDE, lambda x: x[1] ** 2, steps * DT, [1, 1], key=KEY, paths=many, dt=DT)
    print(f"Peak memory after {many} paths: {timing.peak_gib():.2f} GiB")
    runs = {
        "jaxdual": lambda: np.asarray(jd.simulate(SDE, [1, 1], [0, steps * DT], key=KEY, paths=paths, dt=DT))[:, 1, 1],
        "diffrax": lambda: with_diffrax(KEY, paths, steps),
        "NumPy": lambda: with_numpy(paths, steps),
        "numba, 2 threads": lambda: with_numba(paths, steps),
    }
    rows = []
    for name, run in runs.items():
        seconds, ends = timing.compiled(run)
        rows.append({"method": name, "million path-steps/s": paths * steps / seconds / 1e6, "mean": np.mean(ends)})
    harness.table(rows)
    harness.write(args, "benchmark_sampling", rows)


if __name__ == "__main__":
    main()
