"""Each basis's operator and projection by themselves, against identities that the generator itself obeys."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.polynomial import hermite_e, legendre
from scipy import linalg, special

import jaxdual as jd
from jaxdual.analysis.lattice import Lattice
from jaxdual.analysis.reading import read
from jaxdual.arrays import take
from jaxdual.bases import BASES
from jaxdual.bases.in_box import as_grid, gauss_rules
from jaxdual.bases.series import Frame, Series, polynomials
from jaxdual.bases.walls import Walls
from jaxdual.model.equation import pose

RNG = np.random.default_rng(0)
WELL, OSCILLATOR = jd.models.double_well(), jd.models.van_der_pol(0.7, (0.5, 1.5))
HESTON = jd.models.heston(theta=1.0, sigma=0.8)


class OnLattice:
    """The monomial or the Hermite basis at one order and placement."""

    def __init__(self, name, sde, order, origin=0.0, scale=0.7, f=lambda x: x[0]):
        self.basis, self.lattice = BASES[name], Lattice(sde.dim, order, "axis")
        self.frame = Frame(np.full(sde.dim, origin), np.full(sde.dim, scale))
        reading = read(pose(sde, f, 1.0)[0], self.frame.origin)
        self.operator = self.basis.operator(reading.terms, self.lattice, self.frame.scale)
        self.f = self.basis.project(reading.f, self.lattice, self.frame.scale)

    def values(self, coefficients, x):
        return Series(np.asarray(coefficients), self.frame, self.basis, self.lattice)(x)[:, 0]


class InBox(OnLattice):
    """The Legendre basis between two walls. With a large `scale` its coordinate is linear in x."""

    def __init__(self, sde, order, lower, upper, scale=1e7, fall=0.0, f=lambda x: x[0]):
        self.basis, self.lattice = BASES["legendre"], Lattice(sde.dim, order, "axis")
        middle = (lower + upper) / 2
        fields = middle, scale, lower, upper, lower, upper, middle, fall, 0.0, 0.0
        walls, (equation, _) = Walls(*(np.full(sde.dim, field) for field in fields)), pose(sde, f, 1.0, center=middle)
        silent, no_kinks = np.zeros((2, sde.dim), bool), np.zeros((sde.dim, 0))
        rules = gauss_rules(self.basis, (order,) * 3, walls, equation.region.faces, silent, no_kinks, 2 * order + 20)
        self.frame, grid = walls.box, as_grid(take(rules, 0))
        self.operator = jax.jit(lambda: grid.operator(equation.dynamics, 0.0, order))()
        self.f = jax.jit(lambda: grid.project(equation.observable))().reshape(1, -1)


dense = jax.jit(lambda operator: operator.dense())


def test_the_polynomials_are_those_of_numpy():
    z, n = np.linspace(-1, 1, 7), np.arange(13)
    expected = {
        "monomial": z[:, None] ** n,
        "hermite": hermite_e.hermevander(z, 12) / np.sqrt(special.factorial(n)),
        "legendre": legendre.legvander(z, 12) * np.sqrt(2 * n + 1),
    }
    expected["moving"] = expected["moving grid"] = expected["monomial"]  # Their results are polynomials in the start.
    expected["affine"] = expected["fourier"] = expected["mesh"] = expected["legendre"]
    assert set(expected) == {name for name, basis in BASES.items() if not basis.is_discrete}
    for name, table in expected.items():
        np.testing.assert_allclose(polynomials(BASES[name], 12, z).T, table, atol=1e-12)


@pytest.mark.parametrize(
    "space",
    [
        lambda: OnLattice("monomial", OSCILLATOR, 5),
        lambda: OnLattice("hermite", OSCILLATOR, 5),
        lambda: InBox(HESTON, 5, 0.0, 3.0, scale=1.0, fall=3.0),
    ],
    ids=["monomial", "hermite", "legendre"],
)
def test_the_product_its_transpose_and_the_dense_form_agree(space):
    operator, (v, w) = space().operator, RNG.normal(size=(2, 3, 36))
    products = jax.jit(lambda operator: (operator.apply(v), operator.apply_transposed(jnp.asarray(w))))(operator)
    matrix = np.asarray(dense(operator))
    np.testing.assert_allclose(products, [v @ matrix.T, w @ matrix], atol=1e-11 * np.abs(matrix).max())
    np.testing.assert_allclose(matrix[:, 0], 0, atol=1e-10)  # A constant stays what it is.


def test_a_reversible_process_is_self_adjoint_in_the_basis_of_its_stationary_law():
    sde = jd.models.ornstein_uhlenbeck(kappa=2.0, theta=0.3, sigma=1.0)
    np.testing.assert_allclose(
        dense(OnLattice("hermite", sde, 10, 0.3, 0.5).operator), np.diag(-2.0 * np.arange(11)), atol=1e-12
    )
    # Brownian motion between reflecting walls has a uniform law, and the cosines for its modes.
    matrix = np.asarray(dense(InBox(jd.SDE(lambda t, x, p: 0 * x, lambda t, x, p: 1.0, 1), 24, -1.0, 2.0).operator))
    np.testing.assert_allclose(matrix, matrix.T, atol=1e-10 * np.abs(matrix).max())
    np.testing.assert_allclose(linalg.eigvalsh(matrix)[::-1][:6], -((np.pi * np.arange(6) / 3) ** 2) / 2, atol=1e-8)


@pytest.mark.parametrize(
    "space, ends",
    [
        (lambda: OnLattice("monomial", WELL, 12, 0.2), (-5, 5)),
        (lambda: OnLattice("hermite", WELL, 12, 0.2), (-5, 5)),
        (lambda: InBox(WELL, 40, -1.2, 1.5, scale=1.0), (-1.2, 1.5)),
    ],
    ids=["monomial", "hermite", "legendre"],
)
def test_the_transpose_leaves_the_stationary_law_at_rest(space, ends):
    """Boltzmann's law holds between reflecting walls too. The top states are spoilt by the truncation."""
    space, (nodes, weights) = space(), legendre.leggauss(200)
    x = ends[0] + (ends[1] - ends[0]) * (nodes + 1) / 2
    functions = polynomials(space.basis, space.lattice.order, space.frame.coordinate(x[None]))[0]
    means = functions @ (weights * np.exp(x**2 - x**4 / 2))
    rates = jax.jit(lambda operator: operator.apply_transposed(jnp.asarray(means[None])))(space.operator)[0]
    np.testing.assert_allclose(rates[:11], 0, atol=1e-7 * np.abs(means).max())


@pytest.mark.parametrize("name", ["monomial", "hermite"])
def test_a_lattice_applies_the_generator_exactly(name):
    f, x = lambda x: x[0] ** 2 * x[1] - x[1] ** 2, RNG.normal(size=(5, 2))
    space, (a, b) = OnLattice(name, OSCILLATOR, 6, 0.3, f=f), x.T
    np.testing.assert_allclose(space.values(space.f, x), f(x.T), atol=1e-12)
    expected = b * 2 * a * b + (0.7 * b * (1 - a**2) - a) * (a**2 - 2 * b) + 0.5**2 * b - 1.5**2
    np.testing.assert_allclose(space.values(space.operator.apply(space.f), x), expected, atol=1e-11)


def error_after(space, t, x, expected):
    return np.abs(
        space.values(space.f @ linalg.expm(t * np.asarray(dense(space.operator))).T, x[:, None]) - expected
    ).max()


def test_a_box_converges_faster_than_any_power_of_the_order():
    sde, x = jd.models.ornstein_uhlenbeck(), np.linspace(-1, 1, 9)
    expected = np.cos(2 * x / np.e) * np.exp(-(1 - np.exp(-2)))
    boxes = (
        InBox(sde, order, -6.0, 6.0, scale=2.0, fall=10.0, f=lambda x: jnp.cos(2 * x[0])) for order in (16, 32, 64)
    )
    coarse, middle, fine = (error_after(box, 1.0, x, expected) for box in boxes)
    assert coarse / middle > 20 and middle / fine > 10 * coarse / middle and fine < 1e-9


def test_hermite_polynomials_converge_where_monomials_diverge():
    """The reference is from finite differences, as in `tests/dual/moments.csv`."""
    errors = lambda name, scale: [
        error_after(OnLattice(name, WELL, order, scale=scale, f=lambda x: x[0] ** 2), 1.0, np.array([0.5]), 0.832897158)
        for order in (10, 20, 40)
    ]
    coarse, middle, fine = errors("hermite", 0.35)
    assert coarse > 10 * middle > 100 * fine and fine < 1e-6
    assert min(errors("monomial", 1.0)) > 1


@pytest.mark.parametrize("order", [3, 5, 7])
def test_monomials_of_a_quadratic_drift_are_exact_in_the_first_powers_of_time(order):
    """dx/dt = −x² takes x to x / (1 + xt), whose terms beyond the lattice begin with tⁿ xⁿ⁺¹ for the order n."""
    space = OnLattice("monomial", jd.SDE(lambda t, x, p: -(x**2), lambda t, x, p: 0.0, 1), order)
    long, short = (error_after(space, t, np.ones(1), 1 / (1 + t)) for t in (0.1, 0.05))
    assert np.log2(long / short) == pytest.approx(order, abs=0.1)


def test_the_public_generator_is_that_of_a_solve_with_monic_polynomials():
    space = OnLattice("hermite", OSCILLATOR, 5, 0.3, 0.6)
    indices = space.lattice.indices
    norms = np.prod(0.6**indices * np.sqrt(special.factorial(indices)), 1)
    monic = np.asarray(jd.generator(OSCILLATOR, 5, center=0.3, width=0.6).dense())
    np.testing.assert_allclose(norms[:, None] * monic / norms, dense(space.operator), atol=1e-11)
    at_width = jax.jit(lambda width: jd.generator(OSCILLATOR, 5, center=0.3, width=width).dense())
    np.testing.assert_allclose(at_width(0.0), jd.generator(OSCILLATOR, 5, center=0.3).dense(), atol=1e-13)
    np.testing.assert_array_equal(jax.jacfwd(at_width)(0.0), 0)  # It depends on the square of the width.
