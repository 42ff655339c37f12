"""The backward equation by sparse finite differences in SciPy. It shares nothing with the library."""

import math

import numpy as np
import scipy.integrate
import scipy.interpolate
import scipy.signal
import scipy.sparse as sp
import scipy.sparse.linalg


def difference(nodes, derivative, left, right):
    """The matrix of a derivative from `left` and `right` neighbours, narrowed to three points toward the ends."""
    n, row = len(nodes), np.arange(len(nodes))
    room = np.maximum(np.minimum(row, n - 1 - row), 1)
    first = np.clip(row - np.minimum(left, room), 0, n - 3)
    count = np.minimum(left, room) + np.minimum(right, room) + 1
    matrix = sp.csr_array((n, n))
    for width in np.unique(count):
        rows = row[count == width]
        columns = first[rows, None] + np.arange(width)
        offsets = nodes[columns] - nodes[rows, None]
        step = np.abs(offsets).max(1, keepdims=True)
        powers = (offsets / step)[:, None] ** np.arange(width)[:, None]
        weights = np.linalg.solve(powers, np.eye(width)[derivative] * math.factorial(derivative)) / step**derivative
        matrix += sp.csr_array((weights.ravel(), (np.repeat(rows, width), columns.ravel())), (n, n))
    return matrix


def operator(axes, drift, covariance, half=3):
    """Σ a ∂ + ½ Σ D ∂∂ on a tensor grid with reflecting ends. Stencils have `half` neighbours, leaning upwind."""
    points = np.stack(np.meshgrid(*axes, indexing="ij")).reshape(len(axes), -1)

    def along(i, matrix):
        before, after = (sp.eye_array(math.prod(map(len, part))) for part in (axes[:i], axes[i + 1 :]))
        return sp.kron(sp.kron(before, matrix), after, "csr")

    times = lambda values, matrix: sp.diags_array(values + 0 * points[0]) @ matrix
    a, d, total = drift(points), covariance(points), 0
    for i, nodes in enumerate(axes):
        behind = max(half - 1, 1)
        total += times(np.maximum(a[i], 0) * (points[i] < nodes[-1]), along(i, difference(nodes, 1, behind, half)))
        total += times(np.minimum(a[i], 0) * (points[i] > nodes[0]), along(i, difference(nodes, 1, half, behind)))
        second = difference(nodes, 2, half, half).tolil()
        for end, neighbour in ((0, 1), (-1, -2)):
            second[end, :] = 0
            second[end, end], second[end, neighbour] = np.array([-2, 2]) / (nodes[end] - nodes[neighbour]) ** 2
        total += times(d[i][i] / 2, along(i, second))
        for j in range(i):
            if np.any(d[i][j]):
                slopes = [along(k, difference(axes[k], 1, half, half)) for k in (i, j)]
                total += times(d[i][j], slopes[0] @ slopes[1])
    return total.tocsc()


def evolve(matrix, u, t, steps):
    """Steps of the (2, 3) Padé approximant, which is Radau IIA, in partial fractions."""
    residues, poles, _ = scipy.signal.residue([1 / 20, 2 / 5, 1], [-1 / 60, 3 / 20, -3 / 5, 1])
    eye, parts = sp.eye_array(len(u), format="csc"), []
    for residue, pole in zip(residues, poles, strict=True):
        if pole.imag > -1e-9:
            factors = scipy.sparse.linalg.splu(t / steps * matrix - pole * eye, "MMD_AT_PLUS_A", diag_pivot_thresh=0)
            parts.append((residue * (2 if pole.imag > 1e-9 else 1), factors))
    for _ in range(steps):
        u = sum((weight * factors.solve(u + 0j)).real for weight, factors in parts)
    return u


def solve(axes, drift, covariance, f, t, x, *, half=3, steps=30, varies=False):
    """E[f(X_t) | X_0 = x] at points `(n, dim)`. The functions take a time (but `f`) and points `(dim, n)`.

    Time is stepped implicitly in `steps` steps, or explicitly if that is `None`.
    """
    at = lambda s: operator(axes, lambda y: drift(s, y), lambda y: covariance(s, y), half)
    if len(axes) == 1:  # Cell averages, so that a kink or jump between two nodes costs no order.
        cells = np.gradient(axes[0]) * (np.arange(len(axes[0])) % (len(axes[0]) - 1) > 0)
        shares = (np.arange(2048) + 0.5) / 2048 - 0.5
        u = sum(f((axes[0] + share * cells)[None]) for share in shares) / len(shares)
    else:
        u = f(np.stack(np.meshgrid(*axes, indexing="ij")).reshape(len(axes), -1))
    if varies:  # Only an additive force may vary, so that the operator is built twice.
        still, push = at(0.0), operator(axes, lambda y: 1 + 0 * y, lambda y: [[0.0]], half)
        jacobian = lambda s, u: still + (drift(t - s, np.zeros((1, 1))) - drift(0.0, np.zeros((1, 1)))).item() * push
        field = lambda s, u: jacobian(s, u) @ u
        u = scipy.integrate.solve_ivp(field, (0, t), u, "Radau", [t], jac=jacobian, rtol=1e-8, atol=1e-9).y[:, 0]
    elif steps is None:
        matrix = at(0.0).tocsr()
        u = scipy.integrate.solve_ivp(lambda s, u: matrix @ u, (0, t), u, "DOP853", [t], rtol=1e-8, atol=1e-8).y[:, 0]
    else:
        u = evolve(at(0.0), u, min(t, 2e3), steps)
    return interpolate(axes, u, x)


def interpolate(axes, u, x):
    if len(axes) == 1:
        return scipy.interpolate.CubicSpline(axes[0], u)(x[:, 0])
    return scipy.interpolate.RectBivariateSpline(*axes, u.reshape(list(map(len, axes))), kx=5, ky=5).ev(*x.T)
