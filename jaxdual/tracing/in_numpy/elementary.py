"""JAX's arithmetic, reshaping and reductions in NumPy.

A *rule* takes one equation of a jaxpr and returns the function that carries it out. Where NumPy and XLA differ by more
than rounding, as in the quotient of two integers, the rule follows XLA.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ..equations import Equation

Operation = Callable[..., Any]
Rule = Callable[[Equation], Operation | None]  # None leaves this case of the operation to XLA.

_SAME_NAME = (
    "add", "abs", "sign", "floor", "ceil", "sqrt", "cbrt", "square", "exp", "exp2", "expm1", "log", "log2", "log1p",
    "sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh",
    "nextafter", "real", "imag",
)  # fmt: skip
_WITHOUT_SETTINGS: dict[str, Operation] = {name: getattr(np, name) for name in _SAME_NAME} | {
    "add_any": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "rem": np.fmod,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "is_finite": np.isfinite,
    "conj": np.conj,
    "complex": lambda real, imaginary: real + 1j * imaginary,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "clamp": lambda least, x, most: np.minimum(np.maximum(x, least), most),
    "unvmap_any": np.any,
}
_REDUCTIONS = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
}


def _result(eqn: Equation) -> Any:
    """The shape and the type of what the equation returns."""
    return eqn.outvars[0].aval


def _is_integer(atom: Any) -> bool:
    return atom.aval.dtype.kind in "iu"


def _always(operation: Operation) -> Rule:
    return lambda eqn: operation


def _multiplied(eqn: Equation) -> Operation:
    return (
        np.multiply if eqn.params.get("out_dtype") is None else functools.partial(np.multiply, dtype=_result(eqn).dtype)
    )


def _divided(eqn: Equation) -> Operation:
    """A quotient of integers is rounded toward 0."""
    return (lambda a, b: (a - np.fmod(a, b)) // b) if _is_integer(eqn.invars[0]) else np.divide


def _integer_power(eqn: Equation) -> Operation:
    """By repeated squaring, which is several times faster than NumPy's general power."""

    def power(x: np.ndarray, exponent: int) -> np.ndarray:
        if exponent < 0:
            return 1 / power(x, -exponent)
        if exponent < 2:
            return x if exponent else np.ones_like(x)
        return x * power(x, exponent - 1) if exponent % 2 else np.square(power(x, exponent // 2))

    return functools.partial(power, exponent=eqn.params["y"])


def _power(eqn: Equation) -> Operation:
    dtype = _result(eqn).dtype
    return lambda x, exponent: np.power(x, exponent.astype(dtype, copy=False))


def _rounded(eqn: Equation) -> Operation | None:
    return np.rint if eqn.params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN else None


def _shifted_right(eqn: Equation) -> Operation:
    """Zeros come in from the left, whatever the sign."""
    dtype = _result(eqn).dtype
    unsigned = np.dtype(f"u{dtype.itemsize}")
    return lambda x, places: np.right_shift(x.astype(unsigned), places.astype(unsigned)).astype(dtype)


def _converted(eqn: Equation) -> Operation:
    """NaN becomes the integer 0, and a number beyond the range of the integers becomes the end of that range."""
    old, new = eqn.invars[0].aval.dtype, _result(eqn).dtype
    if old.kind == "c" and new.kind not in "cb":
        return lambda x: x.real.astype(new)
    if old.kind != "f" or new.kind not in "iu":
        return lambda x: x.astype(new, copy=False)
    least, most = new.type(np.iinfo(new).min), new.type(np.iinfo(new).max)
    return lambda x: np.where(
        x >= old.type(most), most, np.where(x <= old.type(least), least, np.nan_to_num(x).astype(new))
    )


def _bitcast(eqn: Equation) -> Operation | None:
    dtype = _result(eqn).dtype
    return (lambda x: x.view(dtype)) if dtype.itemsize == eqn.invars[0].aval.dtype.itemsize else None


def _selected(eqn: Equation) -> Operation:
    if eqn.invars[0].aval.dtype == bool and len(eqn.invars) == 3:
        return lambda flag, if_false, if_true: np.where(flag, if_true, if_false)
    return lambda which, *cases: np.choose(which, cases, mode="clip")


def _reshaped(eqn: Equation) -> Operation:
    shape = _result(eqn).shape
    order = eqn.params.get("dimensions") if eqn.primitive.name == "reshape" else None
    return (lambda x: x.reshape(shape)) if order is None else (lambda x: x.transpose(order).reshape(shape))


def _broadcast(eqn: Equation) -> Operation:
    shape, sizes = (
        _result(eqn).shape,
        dict(zip(eqn.params["broadcast_dimensions"], eqn.invars[0].aval.shape, strict=True)),
    )
    aligned = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
    return (lambda x: x.reshape(shape)) if aligned == shape else (lambda x: np.broadcast_to(x.reshape(aligned), shape))


def _counted(eqn: Equation) -> Operation:
    shape, dtype = _result(eqn).shape, _result(eqn).dtype
    return lambda: np.broadcast_to(np.indices(shape, dtype, sparse=True)[eqn.params["dimension"]], shape)


def _joined(join: Operation, setting: str) -> Rule:
    return lambda eqn: lambda *parts: join(parts, eqn.params[setting])


def _with_setting(operation: Operation, setting: str) -> Rule:
    return lambda eqn: lambda x: operation(x, eqn.params[setting])


def _split(eqn: Equation) -> Operation:
    places = np.cumsum(eqn.params["sizes"][:-1], dtype=int)
    return lambda x: np.split(x, places, eqn.params["axis"])


def _reduced(combine: np.ufunc) -> Rule:
    def rule(eqn: Equation) -> Operation | None:
        if combine.identity is None and eqn.invars[0].aval.size == 0:
            return None
        return functools.partial(combine.reduce, axis=tuple(eqn.params["axes"]), dtype=_result(eqn).dtype)

    return rule


def _accumulated(combine: np.ufunc) -> Rule:
    def rule(eqn: Equation) -> Operation:
        axis, dtype = eqn.params["axis"], _result(eqn).dtype
        turned: Operation = functools.partial(np.flip, axis=axis) if eqn.params["reverse"] else np.asarray
        return lambda x: turned(combine.accumulate(turned(x), axis, dtype))

    return rule


def _place_of(extreme: Operation) -> Rule:
    return lambda eqn: lambda x: extreme(x, eqn.params["axes"][0]).astype(_result(eqn).dtype)


def _sorted(eqn: Equation) -> Operation:
    axis, keys = eqn.params["dimension"], eqn.params["num_keys"]

    def in_order(*arrays: np.ndarray) -> list[np.ndarray]:
        order = np.lexsort(arrays[:keys][::-1], axis)
        return [np.take_along_axis(array, order, axis) for array in arrays]

    return in_order


def _transformed(eqn: Equation) -> Operation | None:
    is_plain = eqn.params["fft_type"] == jax.lax.FftType.FFT and len(eqn.params["fft_lengths"]) == 1
    return np.fft.fft if is_plain else None


def _contracted(eqn: Equation) -> Operation:
    """`dot_general`, as a stack of matrix products."""
    (summed_a, summed_b), (stacked_a, stacked_b) = eqn.params["dimension_numbers"]
    shape_a, shape_b = (atom.aval.shape for atom in eqn.invars)
    own_a = [axis for axis in range(len(shape_a)) if axis not in (*summed_a, *stacked_a)]
    own_b = [axis for axis in range(len(shape_b)) if axis not in (*summed_b, *stacked_b)]
    order_a, order_b = (*stacked_a, *own_a, *summed_a), (*stacked_b, *summed_b, *own_b)
    merged_a = [math.prod(shape_a[axis] for axis in axes) for axes in (stacked_a, own_a, summed_a)]
    merged_b = [math.prod(shape_b[axis] for axis in axes) for axes in (stacked_b, summed_b, own_b)]
    shape, dtype = _result(eqn).shape, _result(eqn).dtype
    product: Operation = np.multiply if merged_a[2] == 1 else np.matmul
    return lambda a, b: product(
        a.transpose(order_a).reshape(merged_a), b.transpose(order_b).reshape(merged_b), dtype=dtype
    ).reshape(shape)


RULES: dict[str, Rule] = {
    **{name: _always(operation) for name, operation in _WITHOUT_SETTINGS.items()},
    **{f"reduce_{name}": _reduced(combine) for name, combine in _REDUCTIONS.items()},
    **{f"cum{name}": _accumulated(_REDUCTIONS[name]) for name in ("sum", "prod", "max", "min")},
    # After a `vmap`, these hold the numbers of axes in place of their names.
    **{f"p{name}": _reduced(_REDUCTIONS[name]) for name in ("sum", "max", "min")},
    "mul": _multiplied,
    "div": _divided,
    "integer_pow": _integer_power,
    "pow": _power,
    "round": _rounded,
    "shift_right_logical": _shifted_right,
    "convert_element_type": _converted,
    "bitcast_convert_type": _bitcast,
    "select_n": _selected,
    "reshape": _reshaped,
    "squeeze": _reshaped,
    "broadcast_in_dim": _broadcast,
    "iota": _counted,
    "transpose": _with_setting(np.transpose, "permutation"),
    "rev": _with_setting(np.flip, "dimensions"),
    "tile": _with_setting(np.tile, "reps"),
    "concatenate": _joined(np.concatenate, "dimension"),
    "stack": _joined(np.stack, "axis"),
    "unstack": lambda eqn: functools.partial(np.unstack, axis=eqn.params["axis"]),
    "split": _split,
    "argmax": _place_of(np.argmax),
    "argmin": _place_of(np.argmin),
    "sort": _sorted,
    "fft": _transformed,
    "dot_general": _contracted,
}
