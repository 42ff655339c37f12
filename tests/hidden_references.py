"""Filters in NumPy and SciPy that share nothing with the library's, and the models that they are tried on."""

import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.stats

import jaxdual as jd

FIRST = jd.observe.gaussian(lambda t, x, p: x[:1], scale=lambda t, x, p: p["noise"])
RETURNS = jd.observe.gaussian(lambda t, x, p: 0.0, scale=lambda t, x, p: jnp.exp(x / 2))


def double_well(a=1.0, b=1.0, sigma=0.7, noise=0.3):
    params = dict(a=a, b=b, sigma=sigma, noise=noise)
    return jd.SDE(lambda t, x, p: p["a"] * x - p["b"] * x**3, lambda t, x, p: p["sigma"], 1, params)


def duffing(a=1.0, b=1.0, friction=0.5, sigma=0.7, noise=0.2):
    drift = lambda t, x, p: jnp.array([x[1], p["a"] * x[0] - p["b"] * x[0] ** 3 - p["friction"] * x[1]])
    params = dict(a=a, b=b, friction=friction, sigma=sigma, noise=noise)
    return jd.SDE(drift, lambda t, x, p: jnp.array([[0.0], [p["sigma"]]]), 2, params)


def disguised(sde):
    """The same model in a form that the library can't tell is linear."""
    drift = lambda t, x, p: sde.drift(t, x, p) + 1e-30 * jnp.sin(x)
    return jd.SDE(drift, sde.diffusion, sde.dim, sde.params, bounds=sde.bounds)


def heun(drift, noise, x, gap, steps, rng):
    """One gap for states along the first axis, with additive noise of this size on each."""
    h = gap / steps
    for _ in range(steps):
        slope, kick = drift(x), np.reshape(noise, (-1,) + (1,) * (x.ndim - 1)) * h**0.5 * rng.standard_normal(x.shape)
        x = x + h / 2 * (slope + drift(x + h * slope + kick)) + kick
    return x


def paths(drift, noise, gap, rows, sets, rng, steps=50, burn_in=60):
    """Stationary series, of shape `(sets, rows, dim)`."""
    x, found = rng.standard_normal((np.size(noise), sets)), []
    for _ in range(burn_in + rows):
        found.append(x := heun(drift, noise, x, gap, steps, rng))
    return np.transpose(found[burn_in:], (2, 0, 1))


well_drift = lambda x: x - x**3
duffing_drift = lambda x: np.stack([x[1], x[0] - x[0] ** 3 - x[1] / 2])


def on_cells(potential, sigma, gap, log_density, ys, reach, cells=500):
    """The log-likelihood and the smoothed means of dX = −potential′ dt + σ dW, by a jump chain between fine cells.

    Its error is of second order in their width, so two widths are extrapolated.
    """

    def with_so_many(cells):
        x = reach[0] + np.ptp(reach) * (np.arange(cells) + 0.5) / cells
        log_law, rate = -2 * potential(x) / sigma**2, sigma**2 / (2 * (x[1] - x[0]) ** 2)
        jumps = np.diag(rate * np.exp(np.diff(log_law) / 2), 1) + np.diag(rate * np.exp(-np.diff(log_law) / 2), -1)
        # A series of positive terms and its squares keep every entry accurate, however small.
        fastest = jumps.sum(1).max()
        halvings = int(np.ceil(np.log2(fastest * gap)))
        h, eye = gap / 2**halvings, np.eye(cells)
        step, positive = eye, h * (jumps + np.diag(fastest - jumps.sum(1)))
        for k in range(16, 0, -1):
            step = eye + positive @ step / k
        step = np.linalg.matrix_power(step * np.exp(-fastest * h), 2**halvings)

        weights = np.exp(np.nan_to_num(log_density(np.asarray(ys)[:, None], x[None]), nan=0))
        law, filtered, total = np.exp(log_law) / np.exp(log_law).sum(), [], 0.0
        for weight in weights:
            total += np.log(law @ weight)
            filtered.append(law * weight / (law @ weight))
            law = filtered[-1] @ step
        later, means = np.ones(cells), []
        for weight, law in zip(weights[::-1], filtered[::-1], strict=True):
            means.append((law * later) @ x / (law @ later))
            later = step @ (weight * later) / (weight @ later)
        return np.array([total, *means[::-1]])

    found = (4 * with_so_many(cells) - with_so_many(cells // 2)) / 3
    return found[0], found[1:]


def by_particles(drift, noise, gap, ys, scale, particles, rng, steps=16):
    """The bootstrap filter's log-likelihood of a noisy first component, from the stationary law."""
    x, total = heun(drift, noise, rng.standard_normal((len(noise), particles)), 20 * gap, 20 * steps, rng), 0.0
    for y in ys:
        weights = scipy.stats.norm.pdf(y, x[0], scale)
        total += np.log(weights.mean())
        chosen = np.searchsorted(np.cumsum(weights / weights.sum()), (np.arange(particles) + rng.uniform()) / particles)
        x = heun(drift, noise, x[:, np.minimum(chosen, particles - 1)], gap, steps, rng)
    return total


def jointly_normal(a, b, noise, ts, seen, scale, ys, first=None):
    """For dX = (A X + b) dt + B dW and y = seen · x + noise: the log density of all entries at once, and the moments of
    each state given them. `first` is the first state's mean and covariance, by default the stationary ones."""
    dim, rows = len(a), len(ts)
    center, spread = -np.linalg.solve(a, b), scipy.linalg.solve_continuous_lyapunov(a, -noise @ noise.T)
    mean, covariance = first or (center, spread)
    flows = [scipy.linalg.expm(a * (t - ts[0])) for t in ts]
    means = np.concatenate([center + flow @ (mean - center) for flow in flows])
    joint = np.zeros((rows, dim, rows, dim))
    for i, j in zip(*np.tril_indices(rows), strict=True):
        block = scipy.linalg.expm(a * (ts[i] - ts[j])) @ (spread + flows[j] @ (covariance - spread) @ flows[j].T)
        joint[i, :, j], joint[j, :, i] = block, block.T
    joint, is_seen = joint.reshape(rows * dim, -1), ~np.isnan(ys).ravel()
    reading = np.kron(np.eye(rows), seen)[is_seen]
    variance = reading @ joint @ reading.T + scale**2 * np.eye(is_seen.sum())
    errors, gain = np.ravel(ys)[is_seen] - reading @ means, np.linalg.solve(variance, reading @ joint).T
    left = (joint - gain @ reading @ joint).reshape(rows, dim, rows, dim)
    value = scipy.stats.multivariate_normal(cov=variance).logpdf(errors)
    return value, (means + gain @ errors).reshape(rows, dim), np.einsum("iaib->iab", left)
