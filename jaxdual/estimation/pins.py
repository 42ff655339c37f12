"""Which constants of a model must keep their values inside a compiled fit.

Inside `jit` a constant is a placeholder. That is what lets a fit with a changed constant reuse its program, but the
interpreter then can't see that `x ** 0.5` is a square root, or that a matrix is sparse. So the few values that shape
the model's generator are *pinned*: they are part of what a program is compiled for.
"""

import dataclasses
import functools
import itertools
from collections.abc import Hashable
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from ..analysis.reading import form_of
from ..arrays import AnyArray, real_dtype
from ..model.dynamics import Coefficients
from ..model.jumps import Leaps
from ..model.sde import SDE
from ..tracing.program import Program, numbers, trace
from ..tracing.tracers import with_stand_ins
from ..tracing.values import constant


class Pin(NamedTuple):
    """A NumPy array in hashable form. An entry that is NaN is not pinned."""

    content: bytes
    dtype: np.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, array: np.ndarray) -> Pin:
        return cls(array.tobytes(), array.dtype, array.shape)

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.content, self.dtype).reshape(self.shape)


Pins = tuple[Pin | None, ...]  # for each constant of the drift, the diffusion, and any jumps

_MOST_REMEMBERED = 64
_FEWEST: dict[Hashable, Pins] = {}


def pin(sde: SDE) -> Pins:
    """Pins for a staged model, as few as give its generator the form that it has with all of them."""
    programs = _programs(sde)
    constants = (found for own in programs for found in map(constant, own.constants, own.traced, strict=True))
    pins = tuple(Pin.of(np.asarray(value)) if fixed else None for value, fixed in constants)
    key = *(own.code for own in programs), sde.calculus, pins
    if key not in _FEWEST:
        if len(_FEWEST) > _MOST_REMEMBERED:
            _FEWEST.clear()
        _FEWEST[key] = _fewest(sde, pins)
    return _FEWEST[key]


def pinned(sde: SDE, pins: Pins) -> SDE:
    """The staged model with the pinned values in place of its own."""
    remaining = iter(pins)
    drift, diffusion, *of_jumps = (
        _Pinned(own, tuple(itertools.islice(remaining, len(own.constants)))) for own in _programs(sde)
    )
    jumps = sde.jumps and dataclasses.replace(sde.jumps, rates=of_jumps[0], sizes=of_jumps[1])
    return sde._with(drift=drift, diffusion=diffusion, jumps=jumps)


def _programs(sde: SDE) -> tuple[Program, ...]:
    return *sde.programs, *(sde.jumps.programs if sde.jumps else ())


class _Pinned(eqx.Module):
    program: Program
    pins: Pins = eqx.field(static=True)

    def __call__(self, *args: PyTree) -> Array:
        constants = tuple(map(_with_pin, self.program.constants, self.pins, strict=True))
        return Program(constants, self.program.code, self.program.traced)(*args)


def _with_pin(value: AnyArray, pin: Pin | None) -> AnyArray:
    if pin is None:
        return value
    return jnp.where(np.isnan(pin.array), value, pin.array) if np.isnan(pin.array).any() else pin.array


def _fewest(sde: SDE, pins: Pins) -> Pins:
    """Loosen all pins at once if the form survives that, and otherwise each half in the same way."""
    wanted = functools.cache(lambda: _form(sde, pins))

    def loosen(current: Pins, places: list[int]) -> Pins:
        trial = tuple(_zeros_only(pin) if i in places else pin for i, pin in enumerate(current))
        if not places or _form(sde, trial) == wanted():
            return trial
        half = len(places) // 2
        return loosen(loosen(current, places[:half]), places[half:]) if half else current

    return loosen(pins, [i for i, pin in enumerate(pins) if _zeros_only(pin) != pin])


def _zeros_only(pin: Pin | None) -> Pin | None:
    """The pin that holds only the zeros of a real array, which make a generator sparse and mark where clamps act."""
    if pin is None or pin.dtype.kind != "f" or pin.array.all():
        return None
    return Pin.of(np.where(pin.array == 0, 0, np.nan).astype(pin.dtype))


def _form(sde: SDE, pins: Pins) -> Hashable:
    """The form of the generator when all that is not pinned is a parameter."""

    def model(t: Array, x: Array, sde: SDE) -> tuple[Coefficients, Leaps | None]:
        sde = pinned(sde, pins)
        leaps = None if sde.jumps is None else sde.jumps.at(t, x, sde.params, sde.jumps.rule())
        return Coefficients(sde.ito_drift_at(t, x), sde.noise_at(t, x), jnp.zeros((), x.dtype)), leaps

    # The form doesn't depend on the parameters, so ones do for those that are traced.
    known = with_stand_ins(sde, 1)
    program = trace(model, np.zeros((), real_dtype()), np.zeros(sde.dim, real_dtype()), known)
    return form_of(program.without_assertions(slice(None)), sde.dim, numbers(known), sde.jumps)
