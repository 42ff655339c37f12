"""A program that runs in NumPy gives what XLA gives."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdual as jd
from jaxdual import linalg
from jaxdual.propagators.runge_kutta import over_unit_interval
from jaxdual.propagators.stepping import Stepping
from jaxdual.tracing import compiling
from jaxdual.tracing.in_numpy.routine import Account, Routine, Unsuited

RANDOM = np.random.default_rng(0)
ODD = np.array([0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, -7.3, 40.0, 1e30, -1e30, np.inf, -np.inf, np.nan])
WHOLE = np.array([-(2**31), -7, -3, -1, 1, 2, 3, 7, 33, 2**31 - 1], np.int32)
CUBE = RANDOM.normal(size=(4, 5, 3))
SQUARE = RANDOM.normal(size=(4, 4))
DEFINITE = SQUARE @ SQUARE.T + np.eye(4)

UNARY = "abs sign floor ceil round sqrt cbrt square exp exp2 expm1 log log2 log1p atan sinh cosh tanh asinh isfinite"
BINARY = "add subtract multiply divide maximum minimum fmod power arctan2 nextafter less less_equal equal not_equal"
OF_INTEGERS = (lax.div, lax.rem, jnp.floor_divide, lax.mul, lax.shift_left, lax.shift_right_logical, jnp.bitwise_xor)
pairs = lambda x: jnp.meshgrid(x, x)


def in_numpy(function, *args, work=np.inf):
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    with np.errstate(all="ignore"):
        return jax.tree.unflatten(jax.tree.structure(shapes), Routine(jaxpr).given(Account(work))(*args))


def assert_same(function, *args):
    found, expected = jax.tree.leaves(in_numpy(function, *args)), jax.tree.leaves(jax.jit(function)(*args))
    for i, (a, b) in enumerate(zip(found, expected, strict=True)):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), f"output {i}"
        if a.dtype.kind in "fc":
            tolerance = 500 * np.finfo(a.dtype).eps
            np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, err_msg=f"output {i}")
        else:
            np.testing.assert_array_equal(a, b, err_msg=f"output {i}")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_arithmetic_on_odd_numbers(dtype):
    def everything(x):
        found = [getattr(jnp, name)(x) for name in UNARY.split()]
        found += [getattr(jnp, name)(*pairs(x)) for name in BINARY.split()]
        found += [x**power for power in (-3, 0, 1, 5)] + [x.astype(kind) for kind in (np.int32, np.uint8, int, bool)]
        return [*found, lax.rsqrt(x), lax.logistic(x), lax.clamp(dtype(-1), x, dtype(2)), jnp.sin(x[:10]), x[3] * x[4]]

    assert_same(everything, ODD.astype(dtype))


def test_arithmetic_on_integers():
    assert_same(lambda n: [function(*pairs(n)) for function in OF_INTEGERS], WHOLE[1:])
    assert_same(lambda n: [lax.bitcast_convert_type(n, np.uint32), ~n, n.sum(dtype=n.dtype), n.astype(float)], WHOLE)


def test_reductions_and_orders():
    def everything(x, cube):
        found = [function(cube, (0, 2)) for function in (jnp.sum, jnp.prod, jnp.max, jnp.min)]
        found += [function(cube, 1, True) for function in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin)]
        found += [function(x) for function in (jnp.max, jnp.argmax, jnp.argmin, jnp.sort, jnp.argsort, lax.cummax)]
        found += [jnp.lexsort(cube.round(), axis=0), jnp.searchsorted(jnp.sort(x), cube), cube[:0].sum(0)]
        return [*found, (cube > 0).any(1), (cube > -2).all(), jnp.max(cube[:0], 0, initial=1.0)]

    assert_same(everything, ODD, CUBE)


def test_shapes_and_products():
    def everything(cube):
        found = [
            jnp.tile(cube, (2, 1, 2)),
            jnp.flip(cube, (0, 2)),
            jnp.split(cube, [1, 3], 1),
            jnp.unstack(cube, axis=2),
        ]
        found += [jnp.stack([cube, -cube], 2), cube.reshape(6, 10, order="F"), cube[::2, 4:1:-2], jnp.eye(3, 4, 1)]
        found += [lax.pad(cube, 7.0, [(1, -1, 0), (-2, 3, 1), (0, 0, 2)]), lax.select_n(jnp.arange(3), *cube[0, :3])]
        sums = ["ijk,ijk->j", "ijk,ljk->kli", "ijk,lmn->injlmk", "ijk,ilk->lij"]
        return found + [jnp.einsum(spelt, cube, cube + 1) for spelt in sums] + [(cube.astype(complex) * 1j).conj().imag]

    assert_same(everything, CUBE)


@pytest.mark.parametrize("mode", ["clip", "fill"])
def test_indices_in_and_out_of_range(mode):
    def one(cube, i, j, start):
        found = [lax.dynamic_slice(cube, (start, 1 - start, start), (2, 3, 3))]
        found += [lax.dynamic_update_slice(cube, 2 * cube[:2, :2], (start, start, start))]
        for index in [(i,), (slice(None), i), (i, j), (i[:, None], slice(1, 4), j[None]), (..., start)]:
            at = cube.at[index]
            values = at.get(mode=mode, fill_value=-9.0)
            found += [values, at.add(values, mode=mode), at.max(-values, mode=mode), at.set(3.0, mode=mode)]
        return found

    draw = lambda *shape: RANDOM.integers(-7, 8, shape)
    cubes = RANDOM.normal(size=(6, *CUBE.shape))
    # Batching gives each gather and scatter other axes, and turns a slice into a gather of windows.
    for axes in [(0, 0, 0, 0), (None, 0, None, 0), (0, None, None, None)]:
        args = [
            arg if axis == 0 else arg[0]
            for arg, axis in zip((cubes, draw(6, 4), draw(6, 4), draw(6)), axes, strict=True)
        ]
        assert_same(jax.vmap(one, axes), *args)


def test_loops_and_branches():
    def one(x):
        count, halved = lax.while_loop(lambda s: s[1].max() > 0.1, lambda s: (s[0] + 1, s[1] / 2), (0, x))
        total, rows = lax.scan(lambda sum, row: (sum + row * x[0], sum), halved[0], x, reverse=True)
        return total, rows, lax.switch(count - 3, [jnp.sin, jnp.cos, jnp.negative], x)

    assert_same(one, CUBE[0])
    assert_same(jax.vmap(one), CUBE * np.array([0.01, 0.3, 1, 30])[:, None, None])
    assert_same(jax.jacfwd(lambda x: one(x)[0]), CUBE[0])


def test_factorisations_and_their_failures():
    def everything(matrix, sides):
        values, vectors = linalg.eigh(matrix)
        found = [
            linalg.solve(matrix, sides),
            linalg.factored(matrix + sides).solve(sides, True),
            linalg.qr(sides[:, :2]),
        ]
        found += [linalg.solve_triangular(sides + matrix, sides, lower=lower) for lower in (False, True)]
        return [*found, values, vectors**2, linalg.cholesky(matrix), jax.jacfwd(linalg.cholesky)(matrix)]

    assert_same(everything, DEFINITE, SQUARE)
    assert_same(jax.vmap(linalg.inv), RANDOM.normal(size=(2, 50, 50)) + 20 * np.eye(50))
    assert_same(jax.vmap(linalg.cholesky), np.stack([DEFINITE, -DEFINITE]))


def test_an_operation_without_a_rule_is_left_to_xla():
    assert_same(lambda x: [lax.lgamma(x), jax.random.uniform(jax.random.key(1), (3,))], CUBE)


def test_long_loops_callbacks_and_scattered_functions_are_given_up():
    with pytest.raises(Unsuited):
        in_numpy(lambda v: over_unit_interval(lambda t, v: -v, v, Stepping(1e-8), jnp.ones(())), SQUARE)
    with pytest.raises(Unsuited):
        in_numpy(lambda x: jnp.asarray(x).at[0].apply(jnp.negative), ODD)
    with pytest.raises(Unsuited):
        in_numpy(lambda x: lax.while_loop(lambda x: x > 0, lambda x: x + 1, x), np.ones(()), work=0.01)
    with pytest.raises(Unsuited):
        in_numpy(lambda x: eqx.error_if(x, x > 0, "positive"), np.ones(()))


def test_a_program_is_compiled_once_it_is_needed_again_or_is_slow(compilations):
    count_down = compiling.jit(lambda n: lax.while_loop(lambda n: n > 0, lambda n: n - 1, n))
    verb = compiling.sparing_compilation(lambda *starts: [int(count_down(start)) for start in starts])
    with compilations() as names:
        assert verb(np.array(3), np.array(5)) == [0, 0] and not names
        assert verb(np.array(3)) == [0] and len(names) == 1
        assert verb(np.array(10**5, np.int32)) == [0] and len(names) == 2


def test_first_and_later_calls_agree(compilations):
    sde = jd.SDE(lambda t, x, p: p - x**5 + jnp.tanh(x), lambda t, x, p: 0.7, 1, 0.1)
    ask = lambda: jd.expectation(sde, lambda x: x[0] ** 3, 0.6)(np.linspace(-1, 1, 5))
    with compilations() as at_first:
        first = ask()
    with compilations() as later:
        np.testing.assert_allclose(ask(), first, rtol=1e-9)
    assert "jit(hazards)" in later and "jit(hazards)" not in at_first
