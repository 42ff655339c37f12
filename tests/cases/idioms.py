"""Affine drifts and quadratic observables, written in the many ways that JAX allows.

The truth uses the functions only by calling them: a few values give the matrix of an affine drift, and so the normal
law at the end, and Gauss–Hermite quadrature gives the mean of the observable.
"""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import lax

import jaxdual as jd

from .judging import in_turn, judge, log_uniform, rounding, traced

DIM = 2
OUTSIDE = np.array([1, 5])  # The second index is past the end.


def with_rule(x, w):
    function = jax.custom_jvp(lambda y: w @ y)
    function.defjvp(lambda primals, tangents: (function(*primals), w @ tangents[0]))
    return function(x)


# Affine maps of a state x, with a random matrix w.
MAPS = {
    "matmul": lambda x, w: x @ w,
    "einsum": lambda x, w: jnp.einsum("ij,jk,k->i", w, w, x),
    "tensordot": lambda x, w: jnp.tensordot(jnp.stack([w, w.T]), jnp.outer(x, w[0]), ((0, 2), (1, 0))),
    "kron": lambda x, w: jnp.kron(x, w[0])[1:3],
    "broadcast": lambda x, w: (w * x[:, None]).mean(0),
    "triangle": lambda x, w: jnp.tril(w * x).sum(1) + jnp.trace(jnp.diag(x)),
    "roll": lambda x, w: w[0] * jnp.roll(x, 1),
    "reverse": lambda x, w: w[0] * x[::-1] + jnp.flip(w[1] * x),
    "difference": lambda x, w: jnp.diff(w[0] * x, prepend=w[1, 0]),
    "pad": lambda x, w: jnp.pad(w[0] * x, 1, constant_values=0.5)[:2] + jnp.pad(x, 1, "reflect")[2:] / 2,
    "interior pad": lambda x, w: lax.pad(w[0] * x, w[1, 0], [(-1, 0, 1)]),
    "tile": lambda x, w: jnp.tile(w[0] * x, 2)[1:3] - jnp.repeat(w[1] * x, 2)[1:3],
    "split": lambda x, w: jnp.concatenate(jnp.split(w[0] * x, 2)[::-1]),
    "transpose": lambda x, w: jnp.outer(x, w[0]).reshape(4, order="F")[1:3],
    "cumsum": lambda x, w: jnp.cumsum(w[0] * x),
    "reverse cumsum": lambda x, w: lax.cumsum(w[0] * x, reverse=True),
    "take, filled": lambda x, w: jnp.take(w[0] * x, OUTSIDE, mode="fill", fill_value=0.25),
    "take, clipped": lambda x, w: jnp.take(w[0] * x, OUTSIDE, mode="clip"),
    "take, wrapped": lambda x, w: jnp.take(w[0] * x, OUTSIDE + 1, mode="wrap"),
    "take along an axis": lambda x, w: jnp.take_along_axis(w * x, np.array([[1], [0]]), 1)[:, 0],
    "sorted by weight": lambda x, w: x[jnp.argsort(w[0])] * w[1],
    "set": lambda x, w: (w[0] * x).at[0].set(x[1]),
    "add twice": lambda x, w: x.at[np.array([1, 1])].add(w[0] * x),
    "add, dropped": lambda x, w: x.at[OUTSIDE].add(w[0] * x, mode="drop"),
    "multiply": lambda x, w: x.at[np.array([0, 0])].multiply(w[0]),
    "apply": lambda x, w: (w @ x).at[1].apply(jnp.negative),
    "segment sum": lambda x, w: jax.ops.segment_sum((w * x).ravel(), np.array([1, 0, 3, 1]), 2),
    "dynamic slice": lambda x, w: lax.dynamic_update_slice(x, lax.dynamic_slice(w[0] * x, (1,), (1,)), (0,)),
    "mask": lambda x, w: jnp.where(w[0] > 0, x[::-1], w[1] * x),
    "select": lambda x, w: jnp.select([w[0] > 0.3, w[0] < -0.3], [x[::-1], -x], 0.5),
    "cond": lambda x, w: lax.cond(w[0, 0] > 0, lambda y: w @ y, lambda y: y @ w, x),
    "switch": lambda x, w: lax.switch(jnp.argmax(w), [jnp.flip, jnp.negative, jnp.cumsum], x) / 2,
    "scan": lambda x, w: lax.scan(lambda total, pair: (total * pair[0] + pair[1],) * 2, x[1], (w[0], x))[1],
    "loop": lambda x, w: lax.fori_loop(0, 2, lambda i, y: w @ y, x),
    "vmap": lambda x, w: jax.vmap(jnp.dot, (1, None))(w, x),
    "jit": lambda x, w: jax.jit(lambda y: jax.checkpoint(jnp.dot)(w, y))(x),
    "gradient": lambda x, w: jax.grad(lambda y: y @ w @ y)(x) / 2,
    "custom rule": with_rule,
    "solve": lambda x, w: jnp.linalg.solve(w + 3 * jnp.eye(2), x),
    "convolve": lambda x, w: jnp.convolve(x, w[0])[1:],
    "complex": lambda x, w: (lambda z: jnp.stack([z.real, z.imag]))((w[0, 0] + 1j * w[0, 1]) * (x[0] + 1j * x[1])),
    "cross": lambda x, w: jnp.cross(jnp.append(x, 1.0), w.ravel()[:3])[1:],
    "layer": lambda x, w: eqx.tree_at(lambda m: m.weight, eqx.nn.Linear(2, 2, False, key=jax.random.key(0)), w)(x),
}

# Ways to a quadratic number.
SQUARES = {
    "dot": lambda y: y @ y,
    "product": jnp.prod,
    "power": lambda y: jnp.power(y[0], 2.0),
    "variance": jnp.var,
    "square of an element": lambda y: y.at[1].apply(jnp.square)[1],
    "polyval": lambda y: jnp.polyval(jnp.array([1.0, -1.0, 0.5]), y[1]),
    "determinant": lambda y: jnp.linalg.det(jnp.stack([y, y[::-1] + 1])),
}


class Case:
    """One map is put to use twice: in the drift, and inside the observable."""

    def __init__(self, seed):
        rng, self.seed, self.name = np.random.default_rng([5, seed]), seed, in_turn(seed, MAPS)
        self.w, self.square = rng.uniform(-0.8, 0.8, (DIM, DIM)), str(rng.choice(list(SQUARES)))
        self.t, self.sigma = log_uniform(rng, 0.2, 2), rng.uniform(0.5, 1)
        self.points = rng.uniform(-0.7, 0.7, (12, DIM))
        self.row = str(rng.choice(["closed over", "in params", "in params, under vmap"], p=[0.4, 0.4, 0.2]))

    def __repr__(self):
        return f"idiom {self.seed} ({self.name}, {self.square}, weights {self.row})"

    def drift(self, t, x, w):
        return MAPS[self.name](x, jnp.asarray(self.w) if w is None else w) - 2 * x

    def f(self, x):
        return SQUARES[self.square](MAPS[self.name](x, jnp.asarray(self.w)))

    def exact(self):
        offset, *columns = (np.asarray(self.drift(0, x, None)) for x in jnp.eye(DIM + 1, DIM, -1))
        matrix = np.column_stack(columns) - offset[:, None]
        flow = scipy.linalg.expm(self.t * np.block([[matrix, offset[:, None]], [np.zeros(DIM + 1)]]))[:DIM]
        # Van Loan's formula for the covariance
        both = scipy.linalg.expm(self.t * np.block([[-matrix, self.sigma**2 * np.eye(DIM)], [0 * matrix, matrix.T]]))
        root = np.linalg.cholesky(both[DIM:, DIM:].T @ both[:DIM, DIM:])
        nodes = np.array(list(itertools.product((-1, 1), repeat=DIM))) @ root.T  # exact up to degree 3
        ends = (self.points @ flow[:, :DIM].T + flow[:, DIM])[:, None] + nodes
        return np.asarray(jax.vmap(jax.vmap(self.f))(ends)).mean(1)

    def verdict(self):
        def values(w):
            return jd.expectation(jd.SDE(self.drift, lambda t, x, w: self.sigma, DIM, w), self.f, self.t)(self.points)

        w = None if self.row == "closed over" else jnp.asarray(self.w)
        answer = lambda: traced(values, w) if self.row.endswith("vmap") else values(w)
        # An observable may cancel to 0, which the quadrature gets only to within rounding.
        return judge(answer, self.exact(), 1e-12 + rounding(jax.vmap(self.f), self.points))
