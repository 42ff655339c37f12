"""Reference values that share no code with the library: scrambled Sobol paths, extrapolated in the step."""

import csv
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import ndtri
from scipy.stats import qmc

FILE = Path(__file__).with_name("references.csv")
SEGMENTS, PATHS, SCRAMBLES = 32, 2**13, 8  # Sobol points drive the segments, and a Brownian bridge fills each in.


def stored():
    """For each name, the values and their uncertainties."""
    found = {}
    with FILE.open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            found.setdefault(row["name"], []).append((float(row["value"]), float(row["uncertainty"])))
    return {name: np.array(rows).T for name, rows in found.items()}


def store(references):
    with FILE.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["name", "value", "uncertainty"])
        for name, pair in references.items():
            writer.writerows([name, f"{value:.12g}", f"{error:.2g}"] for value, error in zip(*pair, strict=True))


def computed(question):
    """The uncertainty is four standard errors, plus the last correction of the extrapolation."""
    if question.exact is not None:
        return np.atleast_1d(question.exact), np.zeros(np.size(question.exact))
    run, sources = sampler(question)
    # The principal components of a random walk take the first coordinates, where Sobol points are most even.
    steps = np.arange(SEGMENTS)
    components = np.cos(np.outer(steps + 0.5, steps + 0.5) * np.pi / SEGMENTS) * (2 / SEGMENTS) ** 0.5
    samples = []
    for seed in range(SCRAMBLES):
        normals = ndtri(qmc.Sobol(SEGMENTS * sources, seed=seed).random(PATHS).clip(1e-12, 1 - 1e-12))
        segments = np.einsum("sk,pkm->spm", components, normals.reshape(PATHS, SEGMENTS, sources))
        samples.append(run(segments, jax.random.key(seed)))
    coarse, middle, fine = np.swapaxes(samples, 0, 1)
    first, second = 2 * middle - coarse, 2 * fine - middle
    values = second + (second - first) / 3
    return values.mean(0), abs((second - first).mean(0)) / 3 + 4 * values.std(0, ddof=1) / SCRAMBLES**0.5


def sampler(question):
    """A function that gives the means at three step lengths, on the same Wiener paths; and the number of noises."""
    start = jnp.asarray(question.start)
    matrix = lambda b: b if b.ndim == 2 else jnp.diag(b * jnp.ones(len(start)))
    noise = lambda t, x: matrix(jnp.asarray(question.noise(t, x), float))
    rate = question.discount if callable(question.discount) else lambda t, x: question.discount or 0.0
    lower = question.options.get("domain", (-jnp.inf,))[0]
    substeps, sources = 4 * question.steps // SEGMENTS, noise(0.0, start).shape[1]
    shortest = question.t / (4 * question.steps)

    def drift(t, x):
        if question.options.get("calculus") != "stratonovich":
            return question.drift(t, x)
        return question.drift(t, x) + jnp.einsum("ijk,kj->i", jax.jacfwd(noise, 1)(t, x), noise(t, x)) / 2

    def step(t, h, x, integral, dw):
        """Heun's rule for the drift, read just inside the step, and Euler's for the noise."""
        t, end = t + 1e-9 * h, t + h - 1e-9 * h
        kick, slope = (jnp.nan_to_num(noise(t, jnp.maximum(x, lower))) * dw[None]).sum(1), drift(t, x)
        moved = x + h * (slope + drift(end, x + h * slope + kick)) / 2 + kick
        return moved, integral + h * (rate(t, x) + rate(end, moved)) / 2

    def segment(states, inputs):
        number, normals, key = inputs
        bridge = jax.random.normal(key, (substeps, *normals.shape), jnp.float32).astype(float)
        dws = shortest**0.5 * (bridge - bridge.mean(0, keepdims=True) + normals[None] / substeps**0.5)

        def advance(state, merged):
            h, t0 = merged * shortest, number * question.t / SEGMENTS
            own = dws.reshape(-1, merged, *normals.shape).sum(1)
            each = lambda state, row: (jax.vmap(step, (None, None, 0, 0, 0))(t0 + h * row[0], h, *state, row[1]), None)
            return jax.lax.scan(each, state, (jnp.arange(len(own), dtype=float), own))[0]

        return [advance(state, merged) for state, merged in zip(states, (4, 2, 1), strict=True)], None

    def means(x, integral):
        if question.f is None:
            return jnp.append(x.mean(0), x.var(0))
        return (jax.vmap(lambda x: jnp.asarray(question.f(x)))(x) * jnp.exp(-integral)).mean(keepdims=True)

    @jax.jit
    def run(segments, key):
        first = jnp.tile(start, (PATHS, 1)), jnp.zeros(PATHS)
        inputs = jnp.arange(SEGMENTS, dtype=float), segments, jax.random.split(key, SEGMENTS)
        return jnp.stack([means(*state) for state in jax.lax.scan(segment, [first] * 3, inputs)[0]])

    return run, sources
