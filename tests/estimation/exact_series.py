"""Series drawn in NumPy from exact transition laws, and their likelihoods in SciPy."""

import numpy as np
from scipy import optimize, stats


def ou(ts, kappa=1.0, theta=0.5, sigma=0.8, seed=0, series=None):
    rng, xs = np.random.default_rng(seed), [np.full(series or (), theta)]
    for gap in np.diff(ts):
        xs.append(rng.normal(*_ou_law(xs[-1], gap, kappa, theta, sigma)))
    return np.array(xs).T


def cir(ts, kappa=1.0, theta=1.0, sigma=0.5, seed=0, series=None):
    rng, xs = np.random.default_rng(seed), [np.full(series or (), theta)]
    for gap in np.diff(ts):
        freedom, offset, scale = _cir_law(xs[-1], gap, kappa, theta, sigma)
        xs.append(scale * rng.noncentral_chisquare(freedom, offset))
    return np.array(xs).T


def ou_log_density(ts, xs, kappa, theta, sigma):
    return stats.norm.logpdf(xs[1:], *_ou_law(xs[:-1], np.diff(ts), kappa, theta, sigma))


def cir_log_density(ts, xs, kappa, theta, sigma):
    freedom, offset, scale = _cir_law(xs[:-1], np.diff(ts), kappa, theta, sigma)
    return stats.ncx2.logpdf(xs[1:], freedom, offset, scale=scale)


def maximise(log_density, guess):
    """The parameters, as a dict, and the log-likelihood, by a search that uses no derivatives."""
    named = lambda vector: dict(zip(guess, vector, strict=True))
    cost = lambda vector: -log_density(**named(vector)).sum()
    options = dict(xatol=1e-8, fatol=1e-10, maxfev=5000)
    best = optimize.minimize(cost, list(guess.values()), method="Nelder-Mead", options=options)
    return named(best.x), -best.fun


def _ou_law(x, gap, kappa, theta, sigma):
    return theta + (x - theta) * np.exp(-kappa * gap), sigma * np.sqrt(-np.expm1(-2 * kappa * gap) / (2 * kappa))


def _cir_law(x, gap, kappa, theta, sigma):
    scale = -(sigma**2) * np.expm1(-kappa * gap) / (4 * kappa)
    return 4 * kappa * theta / sigma**2, x * np.exp(-kappa * gap) / scale, scale
