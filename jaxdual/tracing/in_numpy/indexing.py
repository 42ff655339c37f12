"""JAX's slices, gathers and scatters in NumPy. An index that is out of range is clamped or dropped, as in XLA."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Bool, Int

from ..equations import Equation
from .elementary import Operation, Rule

Axes = Sequence[int]
_Mode = jax.lax.GatherScatterMode


class _Windows:
    """Where the windows of a gather or a scatter lie in its operand.

    They are held as a *stack*, whose first axis runs over the windows, and whose others are those of the operand in the
    order `self.order`: first the axes that are indexed, and then those that each window takes whole.

    Args:
        sizes: of a window, along each axis of the operand.
        mapped: the operand's axis for each component of an index.
        paired: the axis of the indices that goes with each of the operand's batching axes.
        shown: for each axis of the operand that a window keeps, its place in the gathered array.
    """

    def __init__(self, eqn: Equation, sizes: Axes, mapped: Axes, paired: dict[int, int], shown: dict[int, int]) -> None:
        shape, batch = eqn.invars[0].aval.shape, eqn.invars[1].aval.shape[:-1]
        indexed = [a for a in range(len(shape)) if a in mapped or a in paired or sizes[a] < shape[a]]
        self.order = [*indexed, *(axis for axis in range(len(shape)) if axis not in indexed)]
        self.count = math.prod(batch)
        self.last_starts = np.array([shape[axis] - sizes[axis] for axis in mapped], int)
        self.components = [mapped.index(axis) if axis in mapped else None for axis in indexed]

        self.column = (-1,) + (1,) * len(indexed)
        members = np.indices(batch).reshape(len(batch), self.count)
        within = np.indices((1, *(sizes[axis] for axis in indexed)), sparse=True)[1:]
        self.offsets = [
            members[paired[axis]].reshape(self.column) if axis in paired else offset
            for axis, offset in zip(indexed, within, strict=True)
        ]

        kept = [axis for axis in self.order if axis in shown]
        self.stacked = (self.count, *(sizes[axis] for axis in self.order))
        self.unstacked = (*batch, *(sizes[axis] for axis in kept))
        batch_places = [place for place in range(len(self.unstacked)) if place not in shown.values()]
        self.places = [*batch_places, *(shown[axis] for axis in kept)]

    def locate(self, indices: Int[np.ndarray, "*batch components"]) -> tuple[tuple, Bool[np.ndarray, " windows"]]:
        """NumPy's index of the stack, with each window moved into range; and whether it was in range already."""
        given = indices.reshape(self.count, len(self.last_starts)).astype(int, copy=False)
        starts = np.minimum(np.maximum(given, 0), self.last_starts)
        index = tuple(
            offset if component is None else offset + starts[:, component].reshape(self.column)
            for component, offset in zip(self.components, self.offsets, strict=True)
        )
        return index, (starts == given).all(1)


def _gathered(eqn: Equation) -> Operation | None:
    numbers, sizes, mode = eqn.params["dimension_numbers"], eqn.params["slice_sizes"], eqn.params["mode"]
    if not numbers.start_index_map:
        return None
    kept = [a for a in range(len(sizes)) if a not in (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)]
    paired = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True))
    windows = _Windows(eqn, sizes, numbers.start_index_map, paired, dict(zip(kept, numbers.offset_dims, strict=True)))
    to_result = np.argsort(windows.places).tolist()

    def gather(operand: np.ndarray, indices: np.ndarray) -> np.ndarray:
        index, is_in_range = windows.locate(indices)
        stack = operand.transpose(windows.order)[index]
        if mode == _Mode.FILL_OR_DROP:
            stack[~is_in_range] = eqn.params["fill_value"]
        return stack.reshape(windows.unstacked).transpose(to_result)

    return gather


def _scattered(combine: np.ufunc | None) -> Rule:
    """`combine` merges an update with what is there. Without it the update takes that place."""

    def rule(eqn: Equation) -> Operation | None:
        numbers, operand, updates = eqn.params["dimension_numbers"], eqn.invars[0].aval, eqn.invars[2].aval
        applies_a_function = combine is None and eqn.params["update_jaxpr"] is not None  # as `x.at[i].apply` does
        if applies_a_function or not numbers.scatter_dims_to_operand_dims:
            return None
        dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        kept = [axis for axis in range(operand.ndim) if axis not in dropped]
        shown = dict(zip(kept, numbers.update_window_dims, strict=True))
        sizes = [updates.shape[shown[axis]] if axis in shown else 1 for axis in range(operand.ndim)]
        paired = dict(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True))
        windows = _Windows(eqn, sizes, numbers.scatter_dims_to_operand_dims, paired, shown)

        def scatter(operand: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
            index, is_in_range = windows.locate(indices)
            result, stack = operand.copy(), updates.transpose(windows.places).reshape(windows.stacked)
            if eqn.params["mode"] != _Mode.CLIP and not is_in_range.all():
                index, stack = tuple(part[is_in_range] for part in np.broadcast_arrays(*index)), stack[is_in_range]
            if combine is None:
                result.transpose(windows.order)[index] = stack
            else:
                combine.at(result.transpose(windows.order), index, stack)
            return result

        return scatter

    return rule


def _sliced(eqn: Equation) -> Operation:
    starts, ends, strides = (eqn.params[name] for name in ("start_indices", "limit_indices", "strides"))
    index = tuple(map(slice, starts, ends, strides or [1] * len(starts), strict=True))
    return lambda x: x[index]


def _window(shape: Axes, starts: Sequence[np.ndarray], sizes: Axes) -> tuple[slice, ...]:
    """A window that would stick out is moved back inside."""
    firsts = [min(max(int(start), 0), length - size) for start, length, size in zip(starts, shape, sizes, strict=True)]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def _updated(operand: np.ndarray, update: np.ndarray, *starts: np.ndarray) -> np.ndarray:
    result = np.array(operand)
    result[_window(operand.shape, starts, update.shape)] = update
    return result


def _padded(eqn: Equation) -> Operation:
    """Padding goes before, after and between the entries. Where it is negative, entries are cut off."""
    shape, places, kept = [], [], []
    for length, (before, after, between) in zip(eqn.invars[0].aval.shape, eqn.params["padding_config"], strict=True):
        start, span = max(before, 0), max(length + (length - 1) * between, 0)
        shape.append(start + span + max(after, 0))
        places.append(slice(start, start + span, between + 1))
        kept.append(slice(start - before, start + span + after))

    def pad(x: np.ndarray, filling: np.ndarray) -> np.ndarray:
        result = np.full(shape, filling)
        result[tuple(places)] = x
        return result[tuple(kept)]

    return pad


RULES: dict[str, Rule] = {
    "gather": _gathered,
    "scatter": _scattered(None),
    "scatter-add": _scattered(np.add),
    "scatter-sub": _scattered(np.subtract),
    "scatter-mul": _scattered(np.multiply),
    "scatter-max": _scattered(np.maximum),
    "scatter-min": _scattered(np.minimum),
    "slice": _sliced,
    "dynamic_slice": lambda eqn: lambda x, *starts: x[_window(x.shape, starts, eqn.params["slice_sizes"])],
    "dynamic_update_slice": lambda eqn: _updated,
    "pad": _padded,
}
