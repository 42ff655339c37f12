"""`jd.reactions`: a model from the equations of a reaction network."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, PyTree
from numpy.typing import ArrayLike

from ..arguments import as_real
from ..arrays import AnyArray, Scalar, matmul, surely
from .boundary import Words
from .dynamics import State
from .jumps import Jump, as_pytree
from .sde import SDE, Field, Side

Rate = ArrayLike | str | Field

_ARROW = re.compile(r"(<->|⇌|->|→)")
_REVERSIBLE = ("<->", "⇌")
_NAME = r"[^\W\d][\w.'*]*"
_TERM = re.compile(rf"(\d+(?:\.\d*)?)?\s*\*?\s*({_NAME})")
_NOTHING = ("", "0", "∅")


class _Reaction(NamedTuple):
    used: Int[np.ndarray, " species"]
    made: Int[np.ndarray, " species"]
    propensity: Field


class _MassAction(eqx.Module):
    """A constant, or the parameter of that `name`, times the number of ways to choose the reactants."""

    constant: AnyArray | None
    name: str | None = eqx.field(static=True)
    used: tuple[int, ...] = eqx.field(static=True)

    def __call__(self, t: Scalar, x: State, params: PyTree) -> Array:
        propensity = jnp.asarray(self.constant if self.name is None else params[self.name], x.dtype)
        for species, count in enumerate(self.used):
            for taken in range(count):
                propensity = propensity * (x[species] - taken if taken else x[species])
        ways = math.prod(map(math.factorial, self.used))
        return propensity if ways == 1 else propensity / ways


class _Langevin(eqx.Module):
    """The drift of the chemical Langevin equation, or its noise."""

    propensities: tuple[Field, ...]
    steps: tuple[tuple[int, ...], ...] = eqx.field(static=True)
    is_noise: bool = eqx.field(static=True)

    def __call__(self, t: Scalar, x: State, params: PyTree) -> Float[AnyArray, " dim *reactions"]:
        rates = [jnp.asarray(propensity(t, x, params), x.dtype).reshape(()) for propensity in self.propensities]
        table = np.array(self.steps, x.dtype).T
        return table * jnp.stack(list(map(jnp.sqrt, rates)))[None] if self.is_noise else matmul(table, jnp.stack(rates))


def reactions(
    species: Sequence[str],
    equations: Mapping[str, Rate | tuple[Rate, Rate]],
    params: Mapping[str, PyTree] | None = None,
    *,
    langevin: bool = False,
    domain: tuple[Side, Side] = (0, None),
    boundary: Words = "reflecting",
    bounds: Mapping[str, PyTree] | None = None,
    name: str | None = None,
) -> SDE:
    """The model whose state is the counts of the `species`, in that order, and whose jumps are these reactions.

    Args:
        equations: for each reaction, such as `"S + I -> 2 I"`, `"I ->"` or `"-> X"`, its rate. A number or a
            parameter's name k means mass action, so `"2 P -> D"` has the propensity k P (P − 1) / 2. A function of
            `(t, x, params)` is the whole propensity. `"A <-> B"` takes a pair of rates.
        params: a dict. A parameter that is named as a rate is bounded below by 0.
        langevin: give the chemical Langevin equation, a diffusion that stands in for large counts.
        domain, boundary, bounds, name: as for `jd.SDE`. A reaction that would take a count across a reflecting face,
            such as 0, doesn't happen.

    Raises:
        ValueError: for an unknown species, a malformed reaction, a fractional count or a negative rate.

    Example:
        >>> dimers = jd.reactions(("P", "P2"), {"2 P <-> P2": (0.001, 0.01)})
        >>> mean, covariance = jd.moments(dimers, 10.0, center=[100, 0], radius=0)([100, 0])
        >>> round(float(mean[0]), 3), round(float(covariance[0, 0]) ** 0.5, 3)
        (52.214, 5.512)
    """
    species = (species,) if isinstance(species, str) else tuple(species)
    is_name = lambda own: isinstance(own, str) and re.fullmatch(_NAME, own)
    if not species or not all(map(is_name, species)) or len(set(species)) < len(species):
        raise ValueError(f'`species` must be distinct names that start with a letter, as in ("S", "I"); got {species}.')
    if not isinstance(equations, Mapping) or not equations:
        raise ValueError(f'The reactions must be a dict such as {{"S + I -> 2 I": "beta"}}, got {equations!r:.80}.')
    values = dict(params or {})
    found = [one for equation, rate in equations.items() for one in _parsed(equation, rate, species, values)]

    constants = [own.propensity.name for own in found if isinstance(own.propensity, _MassAction)]
    limits = {constant: (0, None) for constant in constants if constant} | dict(bounds or {})
    steps, dim = tuple(tuple((own.made - own.used).tolist()) for own in found), len(species)
    propensities = tuple(own.propensity for own in found)
    drift, noise = (_Langevin(propensities, steps, is_noise) if langevin else None for is_noise in (False, True))
    jumps = [] if langevin else [Jump(rate, step, marks=0) for rate, step in zip(propensities, steps, strict=True)]
    return SDE(
        drift, noise, dim, values, domain=domain, boundary=boundary, bounds=limits or None, name=name, jumps=jumps
    )


def _parsed(
    equation: str, rate: Rate | tuple[Rate, Rate], species: tuple[str, ...], params: Mapping[str, PyTree]
) -> Iterator[_Reaction]:
    """One reaction, or two if the equation is reversible."""
    if not isinstance(equation, str) or len(parts := _ARROW.split(equation)) != 3:
        raise ValueError(f'The reaction {equation!r} is malformed: it needs one arrow, as in "S + I -> 2 I".')
    used, made = (_counts(side, equation, species) for side in parts[::2])
    if np.array_equal(used, made):
        raise ValueError(f"The reaction {equation!r} is malformed: it changes no count.")
    is_reversible = parts[1] in _REVERSIBLE
    rates = tuple(rate) if isinstance(rate, tuple | list) else (rate,)
    if len(rates) != 1 + is_reversible:
        wanted = "a pair of rates, forward and back" if is_reversible else "one rate"
        raise ValueError(f"The reaction {equation!r} takes {wanted}, got {rate!r:.80}.")
    for own, (before, after) in zip(rates, [(used, made), (made, used)], strict=False):
        yield _Reaction(before, after, _propensity(own, before, equation, params))


def _counts(side: str, equation: str, species: tuple[str, ...]) -> Int[np.ndarray, " species"]:
    counts = np.zeros(len(species), int)
    for term in [] if side.strip() in _NOTHING else side.split("+"):
        if not (match := _TERM.fullmatch(term.strip())):
            raise ValueError(f'The reaction {equation!r} is malformed at {term.strip()!r}: write terms like "2 A + B".')
        count, name = float(match[1] or 1), match[2]
        if name not in species:
            raise ValueError(f"The reaction {equation!r} has the unknown species {name!r}; the species are {species}.")
        if not count.is_integer():
            raise ValueError(f"The reaction {equation!r} has the fractional count {count} of {name}.")
        counts[species.index(name)] += int(count)
    return counts


def _propensity(rate: Rate, used: Int[np.ndarray, " species"], equation: str, params: Mapping[str, PyTree]) -> Field:
    if callable(rate):
        return as_pytree(rate)
    if isinstance(rate, str) and rate not in params:
        raise ValueError(f"The rate {rate!r} of {equation!r} is not in `params`, which has {list(params)}.")
    value = as_real(params[rate] if isinstance(rate, str) else rate, f"rate of {equation}")
    if value.shape != () or surely(value < 0):
        raise ValueError(f"The rate of {equation!r} must be one number that is not negative, got {value}.")
    counts = tuple(used.tolist())
    return _MassAction(None, rate, counts) if isinstance(rate, str) else _MassAction(value, None, counts)
