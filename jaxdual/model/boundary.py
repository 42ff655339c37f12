"""What the faces of a domain do to a path: they reflect it, absorb it, or hand it to the opposite face."""

from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from ..arrays import AnyArray, beside, namespace, real_dtype
from ..pytrees import Struct

Words = str | Sequence[str | Sequence[str]]  # as the caller writes them
Kinds = tuple[tuple[str, ...], tuple[str, ...]]  # a word for the lower and for the upper face of each axis
Domain = tuple[tuple[float, ...], tuple[float, ...]]

REFLECTING, ABSORBING, PERIODIC = KINDS = "reflecting", "absorbing", "periodic"
_FORMS = "one word, or a pair (lower, upper) in which each is a word or has one word for each axis"


class Pattern(NamedTuple):
    """Which faces absorb and which axes are periodic. It says nothing of where they are, and so can key a program."""

    absorbing: tuple[tuple[bool, ...], tuple[bool, ...]]
    periodic: tuple[bool, ...]


class Boundary(Struct):
    """The faces that don't reflect. A periodic axis has no faces: its states are wrapped into one period."""

    start: Float[AnyArray, " dim"]  # of the period, or 0
    period: Float[AnyArray, " dim"]  # or 1
    pattern: Pattern = eqx.field(static=True)

    @staticmethod
    def of(kinds: Kinds, domain: Domain) -> Boundary:
        words, ends = np.array(kinds), np.array(domain)
        absorbing, periodic = (words == ABSORBING) & np.isfinite(ends), words[0] == PERIODIC
        start, period = np.where(periodic, ends[0], 0), np.where(periodic, ends[1] - ends[0], 1)
        pattern = Pattern((tuple(absorbing[0].tolist()), tuple(absorbing[1].tolist())), tuple(periodic.tolist()))
        return Boundary(start.astype(real_dtype()), period.astype(real_dtype()), pattern)

    @property
    def absorbing(self) -> Bool[np.ndarray, "2 dim"]:
        return np.array(self.pattern.absorbing)

    @property
    def periodic(self) -> Bool[np.ndarray, " dim"]:
        return np.array(self.pattern.periodic)

    @property
    def only_reflects(self) -> bool:
        return not (self.absorbing.any() or self.periodic.any())

    def wrapped(self, x: Float[AnyArray, "*points dim"]) -> Float[Array, "*points dim"]:
        """The same states, with each periodic variable within its period."""
        xp = namespace(self, x)
        if not self.periodic.any():
            return xp.asarray(x)
        start, period = (beside(x, part.astype(x.dtype)) for part in (self.start, self.period))
        return xp.where(beside(x, self.periodic), x - period * xp.floor((x - start) / period), x)


def as_kinds(words: Words, domain: Domain) -> Kinds:
    """The caller's `boundary`, checked. The one word "periodic" means the axes that have faces."""
    dim, is_finite = len(domain[0]), np.isfinite(domain)
    sides = (words, words) if isinstance(words, str) else words
    if not isinstance(sides, tuple | list) or len(sides) != 2:
        raise ValueError(f"`boundary` must be {_FORMS}, got {words!r:.80}.")
    rows = [[side] * dim if isinstance(side, str) else side for side in sides]
    if not all(isinstance(row, tuple | list) and len(row) == dim for row in rows):
        raise ValueError(f"`boundary` must be {_FORMS}, of which there are {dim}; got {words!r:.80}.")
    if unknown := [word for row in rows for word in row if not isinstance(word, str) or word not in KINDS]:
        raise ValueError(f"Each word of `boundary` must be one of {KINDS}, got {unknown[0]!r:.80}.")

    kinds = np.array(rows, object)
    if words == PERIODIC and is_finite.any():
        kinds[:, ~is_finite.any(0)] = REFLECTING
    is_periodic = kinds == PERIODIC
    if (is_periodic[0] != is_periodic[1]).any():
        raise ValueError(
            '`boundary` is (lower, upper), and a periodic axis needs "periodic" in both. For the first of two axes '
            'alone, write 2 * [("periodic", "reflecting")].'
        )
    if (is_periodic & ~is_finite).any():
        raise ValueError(f"A periodic axis needs both its ends in `domain`, which is {domain}.")
    return tuple(kinds[0]), tuple(kinds[1])


def check_has_faces(kinds: Kinds, domain: Domain) -> None:
    """Refuse a `boundary` that asks for absorption where nothing could absorb."""
    is_absorbing = np.array(kinds) == ABSORBING
    if is_absorbing.any() and not (is_absorbing & np.isfinite(domain)).any():
        raise ValueError(f'`boundary` says "absorbing", but `domain` has no face there: it is {domain}.')
