"""What the interpreter finds in a problem: the generator's terms and the observable as polynomials."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..arguments import real_dtype
from ..errors import is_traced
from ..program import Program
from .comparison import is_read_rightly
from .host import namespace
from .interpreter import Interpreter
from .lattice import Stencil
from .polynomial import NotPolynomial, Polynomials, add_at, degree, multiply
from .problem import Problem
from .region import Region
from .values import Dense, Value

_MISREAD = "operations that could not be read"


class Terms(NamedTuple):
    """Σ values[k] · x^α ∂^β over the stencil, with x measured from an origin."""

    stencil: Stencil
    values: Any


@dataclasses.dataclass(frozen=True)
class Reading:
    """What the interpreter finds in a problem."""

    generator: Terms | NotPolynomial
    observable: Polynomials | NotPolynomial
    interpreters: tuple[Interpreter, Interpreter]
    trusts_branches: bool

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
        return (name := self.interpreters[0].rough) and f"the model has a term that is not smooth ({name})"

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Why a polynomial lattice can't serve, if it can't."""
        if self.not_polynomial:
            return self.not_polynomial
        if any(degree(powers) > 2 and degree(by) == 2 for powers, by in self.polynomials[0]):
            return "the noise grows faster than linearly, so a series may close on something else than the expectation"
        return None

    @property
    def polynomials(self) -> tuple[Stencil, Polynomials]:
        """The generator's terms and the observable, of a problem that is known to be polynomial."""
        assert isinstance(self.generator, Terms) and isinstance(self.observable, Polynomials)
        return self.generator.stencil, self.observable

    def faces(self, region: Region) -> tuple[Any, Any]:
        """`(2, dim)`: the domain, narrowed to where the model's roots are real and its clamps idle.

        A clamp that is nowhere idle narrows nothing. The second result says whether there is none such.
        """
        intervals = self.interpreters[0].intervals if self.trusts_branches else []
        xp = namespace(intervals, region)
        lower, upper, can_idle = list(region.lower), list(region.upper), np.True_
        for axis, low, high in intervals:
            can_idle &= low < np.inf
            lower[axis] = xp.where(low < np.inf, xp.maximum(lower[axis], low), lower[axis])
            upper[axis] = xp.minimum(upper[axis], high)
        return xp.asarray([lower, upper], real_dtype()), can_idle


def read(problem: Problem, origin: Any = None, t: Any = None) -> Reading:
    """Expand the generator at time `t`, and the observable, in powers of x − origin."""
    dim, region, t = problem.dim, problem.region, problem.t0 if t is None else t
    model, observable = Interpreter(dim), Interpreter(dim)
    generator = _read_model(model, problem.model, t, origin, problem.params)
    initial = _read_observable(observable, problem.observable, origin)
    # About a traced origin equal radicands can't be recognised, so which they are is taken from a reading about 0.
    if is_traced(origin) and (len(model.radicands) > 1 or len(observable.radicands) > 1):
        model, observable = (
            Interpreter(dim, root_numbers=each.root_numbers) for each in read(problem, None, t).interpreters
        )
        generator = _read_model(model, problem.model, t, origin, problem.params)
        initial = _read_observable(observable, problem.observable, origin)
    if isinstance(generator, Terms) and not is_read_rightly(problem.model, (t, None, *problem.params), 1, region):
        generator = NotPolynomial(_MISREAD)
    if isinstance(initial, Polynomials) and not is_read_rightly(problem.observable, (None,), 0, region):
        initial = NotPolynomial(_MISREAD)
    return Reading(generator, initial, (model, observable), model.rooted or problem.bounded)


def form_of(model: Program, dim: int, params: Sequence[Any]) -> Hashable:
    """All that a plan takes from the reading of a model: its terms without their values, and what else it met."""
    interpreter = Interpreter(dim)
    generator = _read_model(interpreter, model, np.zeros((), real_dtype()), None, params)
    stencil = generator.stencil if isinstance(generator, Terms) else None
    return stencil, interpreter.branch, interpreter.rooted, interpreter.rough, len(interpreter.intervals)


def _state(dim: int, origin: Any) -> Polynomials:
    x = Polynomials.variables((dim,))
    return x if origin is None else x + Polynomials.constant(origin, not is_traced(origin))


def _read_model(
    interpreter: Interpreter, model: Program, t: Any, origin: Any, params: Sequence[Any]
) -> Terms | NotPolynomial:
    inputs: list[Value] = [Dense(t, False), _state(interpreter.dim, origin), *(Dense(value, False) for value in params)]
    return interpreter.finish(functools.partial(_generator, interpreter), *interpreter.run(model, *inputs))


def _read_observable(interpreter: Interpreter, observable: Program, origin: Any) -> Polynomials | NotPolynomial:
    return interpreter.finish(interpreter.reduced, *interpreter.run(observable, _state(interpreter.dim, origin)))


def _generator(interpreter: Interpreter, drift: Polynomials, noise: Polynomials, rate: Polynomials) -> Terms:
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
    places = {term: place for place, term in enumerate(sorted(set(terms)))}
    merged = add_at(len(places), np.array([places[term] for term in terms], int), namespace(values).concatenate(values))
    return Terms(tuple(places), merged.astype(real_dtype()))
