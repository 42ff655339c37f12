"""What the interpreter finds in an equation: the generator's terms and the observable as polynomials."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from ..arrays import AnyArray, Flag, namespace, real_dtype
from ..model.equation import BackwardEquation
from ..model.jumps import Jumps
from ..model.region import Region
from ..tracing.comparison import is_read_rightly
from ..tracing.interpreter import Interpreter, Interval
from ..tracing.polynomials import NotPolynomial, Polynomials, add_at, degree, multiply
from ..tracing.program import Program
from ..tracing.values import Dense, Value, as_polynomials, constant
from .jump_terms import Expanded, jump_terms
from .lattice import MAX_STATES, Lattice, Reach, Stencil, reach

Origin = Float[AnyArray, " dim"] | None  # None is 0

_MISREAD = "operations that could not be read"
# The most jumps and states of a search for a closure. A generator that doesn't raise the degree is sure to close, and
# is followed far. One that does seldom closes, and is given up early.
_SURE_SEARCH, _HOPEFUL_SEARCH = (10_000, 100_000), (64, 500)
_HIGHEST_CLOSURE = 100  # in degree, unless `f` itself has more


class Terms(NamedTuple):
    """Σ values[k] · x^α ∂^β over the stencil, with x measured from an origin."""

    stencil: Stencil
    values: Float[AnyArray, " terms"]


class Interpreters(NamedTuple):
    """Each has a record of the roots and branches that it met."""

    model: Interpreter
    observable: Interpreter


@dataclasses.dataclass(frozen=True)
class Reading:
    """The generator and the observable as polynomials, or the reason why each is none.

    `trusts_branches` says that a clamp in the model may be taken for a face, as in `sqrt(maximum(x, 0))`.
    """

    generator: Terms | NotPolynomial
    observable: Polynomials | NotPolynomial
    interpreters: Interpreters
    trusts_branches: bool
    exact_up_to: float = np.inf  # the degree of the polynomials on which the terms of any jumps are complete

    @property
    def not_polynomial(self) -> str | None:
        """The term of the model or the observable that has no polynomial form, if there is one."""
        model, observable = self.interpreters
        if isinstance(self.generator, NotPolynomial) or (model.branch and not self.trusts_branches):
            reason = self.generator if isinstance(self.generator, NotPolynomial) else model.branch
            return f"the model has a term that is not polynomial ({reason})"
        if isinstance(self.observable, NotPolynomial) or observable.branch:
            return f"`f` has a term that is not polynomial ({observable.branch or self.observable})"
        return None

    @property
    def not_smooth(self) -> str | None:
        """The term of the model that may have a kink or a jump, if there is one."""
        return (name := self.interpreters.model.rough) and f"the model has a term that is not smooth ({name})"

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Why a polynomial lattice can't serve, if it can't."""
        if self.not_polynomial:
            return self.not_polynomial
        if any(degree(powers) > 2 and degree(by) == 2 for powers, by in self.terms.stencil):
            return "the noise grows faster than linearly, so a series may close on something else than the expectation"
        return None

    @property
    def terms(self) -> Terms:
        """The generator of a model that is known to be polynomial."""
        assert isinstance(self.generator, Terms)
        return self.generator

    @property
    def f(self) -> Polynomials:
        """The observable, if it is known to be polynomial."""
        assert isinstance(self.observable, Polynomials)
        return self.observable

    @functools.cached_property
    def rise(self) -> int:
        """The most that one application of the generator adds to the total degree."""
        return max([degree(powers) - degree(derivatives) for powers, derivatives in self.terms.stencil] + [0])

    @functools.cached_property
    def closure(self) -> Lattice | None:
        """The finite lattice that the dual process never leaves, if there is one."""
        dim = self.interpreters.model.dim
        # A generator that raises the degree may still close, as for dY = X² dt beside a linear X.
        order = self.f.degree * (1 + self.rise) ** (2 if dim <= 3 else 1)
        order = min(order, max(self.f.degree, _HIGHEST_CLOSURE))
        found = self.reach(order, *(_HOPEFUL_SEARCH if self.rise else _SURE_SEARCH))
        return found.lattice if found and found.closed and found.lattice.order <= self.exact_up_to else None

    def reach(self, order: int, depth: int, limit: int = MAX_STATES) -> Reach | None:
        """The monomials up to `order` within `depth` jumps of the observable's, unless they are over `limit`."""
        return reach(self.terms.stencil, tuple(self.f.monomials), self.interpreters.model.dim, order, depth, limit)

    @property
    def intervals(self) -> list[Interval]:
        """Where the model's roots are real and its clamps idle."""
        return self.interpreters.model.intervals if self.trusts_branches else []

    def faces(self, region: Region) -> tuple[Float[AnyArray, "2 dim"], Flag]:
        """The domain, narrowed to the `intervals`; and whether every clamp is idle somewhere.

        A clamp that is nowhere idle narrows nothing.
        """
        xp = namespace(self.intervals, region)
        lower, upper = list(region.lower), list(region.upper)
        can_idle: Flag = np.True_
        for axis, low, high in self.intervals:
            can_idle &= low < np.inf
            lower[axis] = xp.where(low < np.inf, xp.maximum(lower[axis], low), lower[axis])
            upper[axis] = xp.minimum(upper[axis], high)
        return xp.asarray([lower, upper], real_dtype()), can_idle


def read(
    equation: BackwardEquation, origin: Origin = None, t: Float[AnyArray, ""] | None = None, order: int | None = None
) -> Reading:
    """Expand the generator at time `t`, and the observable, in powers of x − origin.

    A jump has derivatives of every order. They are kept up to `order`, by default what a closure of `f` may need.
    """
    dynamics, region, t = equation.dynamics, equation.region, equation.t0 if t is None else t
    expanded = None

    def read_with(interpreters: Interpreters) -> tuple[Terms | NotPolynomial, Polynomials | NotPolynomial]:
        nonlocal expanded
        model, observable = interpreters
        outputs = observable.run(equation.observable, _state(equation.dim, origin))
        f = observable.finish(observable.reduced, *outputs)
        if dynamics.jumps is not None:
            expanded = Expanded.for_degree(dynamics.jumps, f.degree if isinstance(f, Polynomials) else 0, order)
        return _read_model(model, dynamics.program, t, origin, dynamics.params, expanded), f

    interpreters = Interpreters(Interpreter(equation.dim), Interpreter(equation.dim))
    generator, f = read_with(interpreters)
    # About a traced origin equal radicands can't be recognised, so which they are is taken from a reading about 0.
    has_several_roots = any(len(interpreter.radicands) > 1 for interpreter in interpreters)
    if has_several_roots and origin is not None and not constant(origin).fixed:
        about_zero = read(equation, None, t).interpreters
        interpreters = Interpreters(*(Interpreter(equation.dim, root_numbers=old.root_numbers) for old in about_zero))
        generator, f = read_with(interpreters)

    near = region.center, region.radius
    if isinstance(generator, Terms) and not is_read_rightly(dynamics.program, (t, None, *dynamics.params), *near):
        generator = NotPolynomial(_MISREAD)
    if isinstance(f, Polynomials) and not is_read_rightly(equation.observable, (None,), *near):
        f = NotPolynomial(_MISREAD)
    trusts_branches = interpreters.model.rooted or dynamics.has_domain
    return Reading(generator, f, interpreters, trusts_branches, np.inf if expanded is None else expanded.order)


def form_of(model: Program, dim: int, params: Sequence[AnyArray], jumps: Jumps | None) -> tuple[Any, ...]:
    """All that a plan takes from the reading of a model: its terms without their values, and what else it met."""
    interpreter = Interpreter(dim)
    expanded = None if jumps is None else Expanded.for_degree(jumps, 2)
    generator = _read_model(interpreter, model, np.zeros((), real_dtype()), None, params, expanded)
    stencil = generator.stencil if isinstance(generator, Terms) else None
    return stencil, interpreter.branch, interpreter.rooted, interpreter.rough, len(interpreter.intervals)


def _state(dim: int, origin: Origin) -> Polynomials:
    x = Polynomials.variables((dim,))
    return x if origin is None else x + as_polynomials(constant(origin))


def _read_model(
    interpreter: Interpreter,
    model: Program,
    t: Float[AnyArray, ""],
    origin: Origin,
    params: Sequence[AnyArray],
    expanded: Expanded | None,
) -> Terms | NotPolynomial:
    inputs: list[Value] = [Dense(t, False), _state(interpreter.dim, origin), *(Dense(value, False) for value in params)]
    return interpreter.finish(functools.partial(_generator, interpreter, expanded), *interpreter.run(model, *inputs))


def _generator(
    interpreter: Interpreter,
    expanded: Expanded | None,
    drift: Polynomials,
    noise: Polynomials,
    rate: Polynomials,
    *leaps: Polynomials,
) -> Terms:
    """Equation (9) of Sugishita and Ohkubo, less the discount rate: Σ aᵢ∂ᵢ + ½ Σ (BBᵀ)ᵢⱼ ∂ᵢ∂ⱼ − r."""
    dim = interpreter.dim
    rows, columns = np.divmod(noise.elements, noise.size // dim)
    columns = rows if len(noise.shape) == 1 else columns
    covariance = noise.contract(columns, rows * dim, noise, columns, rows, (dim, dim))
    parts = [
        (drift, 1.0, lambda i: ((i, 1),)),
        (covariance, 0.5, lambda i: multiply(((i // dim, 1),), ((i % dim, 1),))),
        (rate, -1.0, lambda i: ()),
    ]
    terms, values = [], []
    for part, factor, derivative in parts:
        part = interpreter.reduced(part)
        terms += [(m, derivative(i)) for m, i in zip(part.monomials, part.elements.tolist(), strict=True)]
        values.append(factor * part.values)
    if expanded is not None:
        for term, value in jump_terms(expanded, *map(interpreter.reduced, leaps)):
            terms += term
            values.append(value)
    places = {term: place for place, term in enumerate(sorted(set(terms)))}
    merged = add_at(len(places), np.array([places[term] for term in terms], int), namespace(values).concatenate(values))
    return Terms(tuple(places), merged.astype(real_dtype()))
