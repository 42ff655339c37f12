"""The two equations of Xie et al. as reconstructed, their test paths, and the estimators that judge the networks."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import softmax

import jaxdual as jd

DT = 0.001
LINEAR, NONLINEAR = {"alpha": (1.0, 2.0)}, {"alpha": (1.0, 2.0), "beta": (1.0, 2.0)}


def model(gamma, prior):
    """dX = (αX − 50βX²) dt + γX dW, with β = 0 unless the prior has it."""
    drift = lambda t, x, p: p["alpha"] * x - 50 * p["beta"] * x**2
    return jd.SDE(
        drift, lambda t, x, p: p["gamma"] * x, 1, {"alpha": 1.5, "beta": 1.5 * ("beta" in prior), "gamma": gamma}
    )


def exact(t, w, x0, p):
    """The solution of the linear equation."""
    return x0 * jnp.exp((p["alpha"] - p["gamma"] ** 2 / 2) * t + p["gamma"] * w)


def times(steps=50):
    return DT * np.arange(steps + 1)


def fit(gamma, prior, seed=0, steps=50, **options):
    """An estimator trained on the exact solution of the linear equation, or on Euler steps of the other."""
    data = {"dt": DT} if "beta" in prior else {"solution": exact}
    return jd.train_estimator(
        model(gamma, prior), prior, 1.0, times(steps), key=jax.random.key(seed), **data, **options
    )


def fresh_paths(gamma, prior, count, seed=1, steps=50, wiener_paths=None):
    """`(parameters, paths)` drawn in NumPy, independently of the library."""
    rng = np.random.default_rng(seed)
    true = {name: rng.uniform(*ends, count) for name, ends in prior.items()}
    kicks = np.sqrt(DT) * rng.normal(size=(wiener_paths or count, steps))[np.arange(count) % (wiener_paths or count)]
    xs = np.ones((count, steps + 1))
    for i, dw in enumerate(kicks.T):
        x = xs[:, i]
        if "beta" in prior:
            xs[:, i + 1] = x * (1 + (true["alpha"] - 50 * true["beta"] * x) * DT + gamma * dw)
        else:
            xs[:, i + 1] = x * np.exp((true["alpha"] - gamma**2 / 2) * DT + gamma * dw)
    return true, xs[..., None]


def _normal_equations(gamma, prior, returns, xs):
    terms = np.stack([np.ones_like(returns), -50 * xs[:, :-1, 0]][: len(prior)], -1)
    return np.einsum("pti,ptj->pij", terms, terms) * DT / gamma**2, np.einsum("pti,pt->pi", terms, returns) / gamma**2


def euler_mle(gamma, prior, xs):
    """The maximum of the Euler likelihood, cut to the prior range."""
    matrix, vector = _normal_equations(gamma, prior, np.diff(xs[..., 0]) / xs[:, :-1, 0], xs)
    best = np.linalg.solve(matrix, vector[..., None])[..., 0]
    return {name: best[:, i].clip(*ends) for i, (name, ends) in enumerate(prior.items())}


def posterior_mean(gamma, prior, xs):
    """The Bayes limit: the exact likelihood of the paths, which is Gaussian in the parameters, by Gauss quadrature."""
    x = xs[..., 0]
    returns = np.diff(x) / x[:, :-1] if "beta" in prior else np.diff(np.log(x)) + gamma**2 * DT / 2
    matrix, vector = _normal_equations(gamma, prior, returns, xs)
    nodes, weights = np.polynomial.legendre.leggauss(48)
    index = np.indices((48,) * len(prior)).reshape(len(prior), -1).T
    low, high = np.array(list(prior.values())).T
    theta = low + (high - low) * (nodes[index] + 1) / 2
    powers = np.hstack([theta, -0.5 * (theta[:, :, None] * theta[:, None]).reshape(len(theta), -1)])
    rows = np.array_split(np.hstack([vector, matrix.reshape(len(x), -1)]), 20)
    mean = np.vstack([softmax(row @ powers.T + np.log(weights[index]).sum(1), axis=1) @ theta for row in rows])
    return dict(zip(prior, mean.T, strict=True))
