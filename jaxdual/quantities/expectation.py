"""`jd.expectation`."""

from typing import cast

from jax import Array
from jaxtyping import Float
from numpy.typing import ArrayLike

from ..analysis.lattice import Indices
from ..bases.plan import Plan
from ..dual.expansion import Expansion
from ..dual.problem import Problem
from ..dual.tolerance import DEFAULT_RTOL
from ..errors import nan_unless
from ..model.equation import pose
from ..model.question import Discount, Observable
from ..model.sde import SDE
from ..planning.candidates import as_wishes
from ..planning.planner import answer
from ..precision import for_caller, in_float64
from ..tracing.compiling import sparing_compilation


class Expectation(Expansion):
    """E[f(X_t) | X_t0 = x] as a function of x. See `jd.expectation`."""

    @property
    def indices(self) -> Indices:
        """The multi-index of each coefficient, shape `(terms, dim)`."""
        return self.series.lattice.indices.astype(int)

    @property
    @in_float64
    def coefficients(self) -> Float[Array, " terms *shape"]:
        """Shape `(terms, *shape)`: of powers of x − center, or of the orthonormal Hermite or Legendre polynomials."""
        return self._by_term(self.series.basis.coefficients(self.series, self.region.center))

    @in_float64
    def monomial_coefficients(self) -> Float[Array, " terms *shape"]:
        """P(n, t) of equation (11) of Sugishita and Ohkubo: the coefficients of (x − center)ⁿ for n in `indices`.

        Raises:
            ValueError: for an expansion in a box, which is not a polynomial in x.
        """
        return self._by_term(self.series.basis.to_monomials(self.series, self.region.center))

    def _by_term(self, coefficients: Float[Array, "outputs terms"]) -> Float[Array, " terms *shape"]:
        return for_caller(nan_unless(self.ok, coefficients).T.reshape(-1, *self.shape))


@in_float64
@sparing_compilation
def expectation(
    sde: SDE,
    f: Observable,
    t: ArrayLike,
    *,
    t0: ArrayLike = 0.0,
    center: ArrayLike = 0.0,
    radius: ArrayLike = 1.0,
    rtol: ArrayLike | None = DEFAULT_RTOL,
    atol: ArrayLike | None = None,
    discount: Discount = None,
    basis: str | None = None,
    order: int | None = None,
    truncation: str | None = None,
    width: ArrayLike | None = None,
    plan: Plan | None = None,
    local: bool = False,
    effort: float = 1.0,
) -> Expectation:
    """u(x) = E[exp(−∫ r ds) f(X_t) | X_t0 = x] for every x of a region, from the backward Kolmogorov equation.

    A value that comes back is estimated to lie within `atol + rtol * (largest |u| on the region)` of the truth.

    Args:
        f: the observable, a function of `x` of shape `(dim,)` that returns a number, an array or a list.
        t: the end time, or a 1-D array of them. `jnp.inf` gives the limit: the stationary expectation, or where
            a face keeps the paths, that of `f` where they end.
        center, radius: the region, a ball or with a radius for each axis an ellipsoid, cut to the model's domain.
            `radius=0` asks for the one start `center`, which is much the easier question.
        rtol, atol: the tolerance. `atol` defaults to rounding error at the scale of `f`; `rtol=None` lifts the check.
        discount: the rate r, a number or a function of `(t, x, params)`.
        basis, order: `"monomial"` (equations (11) to (14) of Sugishita and Ohkubo), `"hermite"`, `"legendre"`,
            `"affine"`, `"fourier"`, `"moving"`, `"moving grid"`, `"mesh"` or `"counts"`, and its order. What is left
            out is searched for.
        truncation: `"axis"` bounds each exponent, `"total"` their sum, and `"reach"` keeps what `f` leads to.
        width: of the Hermite basis.
        plan: `u.plan` of a similar problem, to solve once without a search.
        local: take the model as meant only where its paths mostly go, and skip the test for explosions and infinite
            moments far from there.
        effort: multiplies the work that the search may do, which by default takes under half a minute.

    Returns:
        `u`, where `u(x)` has the shape of the points, then of `t`, then of `f`.

    Raises:
        AccuracyError: if the tolerance can't be met. Its `best` is the result that came nearest. Under `jit`
            or `vmap`, `u.ok` is false and values are NaN.

    Example:
        >>> u = jd.expectation(jd.models.ornstein_uhlenbeck(), lambda x: x[0] ** 2, 1.0, radius=2.0)
        >>> round(float(u(2.0)), 6)
        0.973673
    """
    posed = pose(sde, f, t, t0=t0, center=center, radius=radius, discount=discount)
    problem = Problem.of(Expectation, sde, posed, rtol=rtol, atol=atol, local=local)
    return cast(Expectation, answer(problem, as_wishes(problem, basis, order, truncation, width), plan, effort))
