"""The recipe of Sugishita and Ohkubo in vectorised NumPy and SciPy: `solve_ivp`, then `least_squares`.

It shares no code with jaxdual. Run alone, it fits the four van der Pol moments of their Figure 3.
"""

import json
import sys

import numpy as np
import timing
from scipy import sparse
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares
from scipy.special import bernoulli, expit, factorial

MOMENTS = [(1, 0), (0, 1), (2, 0), (0, 2)]


def dual_coefficients(powers, t=0.1, order=17, epsilon=1.0, nu=1.0):
    """P(n₁, n₂, t) for the moment x₁^powers[0] x₂^powers[1], from equation (28) on monomials up to `order`."""
    x, d, one = sparse.eye(order + 1, k=-1), sparse.diags(np.arange(1.0, order + 1), 1), sparse.eye(order + 1)
    drift = sparse.kron(d, x) + epsilon * sparse.kron(one - x @ x, x @ d) - sparse.kron(x, d)
    generator = (drift + nu**2 / 2 * (sparse.kron(d @ d, one) + sparse.kron(one, d @ d))).tocsr()
    start = np.zeros((order + 1, order + 1))
    start[powers] = 1
    solution = solve_ivp(lambda _, p: generator @ p, (0, t), start.ravel(), method="DOP853", rtol=1e-9, atol=1e-12)
    return solution.y[:, -1].reshape(start.shape)


def taylor_residual(coefficients):
    """The function from the flat weights (q, R, s) to the terms of equation (18), before squaring."""
    order = len(coefficients) - 1
    k = np.arange(order + 1)
    first, second = np.nonzero(k[:, None] + k <= order)
    slopes = (2.0 ** (k + 1) - 1) * bernoulli(order + 1)[1:] / (k + 1)  # the sigmoid's derivatives at 0
    slopes[0] = 0.5
    table = np.append(slopes, np.zeros(order))[k[:, None] + k]
    wanted, degree, reciprocals = coefficients[first, second], first + second, 1 / factorial(k)

    def residual(weights):
        q, rest = np.split(weights, [len(weights) // 4])
        r1, r2, s = (np.vander(rest, order + 1, increasing=True) * reciprocals).reshape(3, len(q), -1)
        return q @ (r1[:, first] * r2[:, second] * (s @ table)[:, degree]) - wanted

    return residual


def fit(powers, seed=0, hidden=8, evaluations=None):
    """`(cost, network)`, with SciPy's defaults. The cost is equation (18), twice what SciPy reports."""
    start = np.random.default_rng(seed).uniform(-1, 1, 4 * hidden)
    found = least_squares(taylor_residual(dual_coefficients(powers)), start, max_nfev=evaluations)
    q, r1, r2, s = found.x.reshape(4, hidden)
    return 2 * found.cost, lambda x: expit(x[..., :1] * r1 + x[..., 1:] * r2 + s) @ q


if __name__ == "__main__":
    costs = [fit(powers, evaluations=30 if "--quick" in sys.argv else None)[0] for powers in MOMENTS]
    print(json.dumps({"costs": costs, "peak GiB": timing.peak_gib()}))
