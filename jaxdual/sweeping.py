"""`vmap` in chunks that fit memory, over every device of every host."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree
from numpy.typing import ArrayLike
lazy from tqdm.auto import tqdm

from . import loops
from .arguments import as_count
from .arrays import AnyArray
from .backend import largest_array_bytes
from .tracing.equations import is_key
from .tracing.program import Program, trace_as_written
from .tracing.tracers import is_eager

MAX_RESULT_BYTES = 2**34


def sweep(
    fn: Callable[[PyTree], PyTree], values: PyTree, *, chunk: int | None = None, progress: bool | None = None
) -> PyTree:
    """`jax.vmap(fn)(values)`, computed a chunk at a time and shared among all devices.

    After `jax.distributed.initialize`, every process makes the same call and receives the whole result. A member that
    fails, as a verb does with `ok` false and NaN, leaves the others as they would be alone.

    Args:
        values: a pytree of arrays, or of lists of numbers, with a common first axis of any length.
        chunk: members on one device at a time. By default it follows from the arrays that `fn` holds.
        progress: whether to show a bar. By default one appears on a terminal, after a second.

    Returns:
        The pytree that `fn` returns, with a first axis over the members.

    Raises:
        ValueError: if the first axes differ, or the results would take over 16 GiB.

    Example:
        >>> mean = lambda kappa: jd.expectation(jd.models.ornstein_uhlenbeck(kappa), lambda x: x[0], 1.0)(1.0)
        >>> np.round(jd.sweep(mean, [0.0, 1.0, 2.0]), 4).tolist()
        [1.0, 0.3679, 0.1353]
    """
    if not callable(fn):
        raise TypeError(f"`fn` must be a function of one member of `values`, got {fn!r:.80}.")
    values = jax.tree.map(_as_array, values, is_leaf=_is_column)
    lengths = {leaf.shape[0] if leaf.ndim else 0 for leaf in jax.tree.leaves(values)}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(f"`values` needs arrays with one common, non-empty first axis; got lengths {sorted(lengths)}.")
    (count,) = lengths
    if not is_eager():
        program, most = _staged(fn, values, count, chunk)
        return loops.map(program, values, batch_size=min(most, count))
    with jax.set_mesh(None):  # The sweep has a mesh of its own, whatever the caller's.
        values = jax.tree.map(_to_host, values)
        results = _on_all_devices(*_staged(fn, values, count, chunk), values, count, progress)
    return jax.tree.map(jax.device_put, results)


def _staged(fn: Callable[[PyTree], PyTree], values: PyTree, count: int, chunk: int | None) -> tuple[Program, int]:
    """`fn` traced for one member, and how many members a device takes at a time."""
    program = trace_as_written(fn, jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), values))
    if (size := count * program.output_bytes) > MAX_RESULT_BYTES:
        raise ValueError(f"The results would take {size / 2**30:.0f} GiB (limit 16). Return less from `fn`.")
    return program, _fitting(program) if chunk is None else as_count(chunk, "chunk")


def _on_all_devices(program: Program, most: int, values: PyTree, count: int, progress: bool | None) -> PyTree:
    """The results of all members, gathered on the host."""
    devices = jax.devices()
    rounds = math.ceil(count / (most * len(devices)))
    stride = math.ceil(count / (rounds * len(devices))) * len(devices)
    mesh = Mesh(np.array(devices), ("members",))
    program = _spread(jax.tree.map(_to_host, program), NamedSharding(mesh, PartitionSpec()))
    parts: list[PyTree] = []
    hidden = True if jax.process_index() else None if progress is None else not progress
    with tqdm(total=count, disable=hidden, delay=0 if progress else 1, leave=False) as bar:
        for start in range(0, count, stride):
            rows = np.minimum(np.arange(start, start + stride), count - 1)
            batch = jax.tree.map(lambda a, rows=rows: a[rows], values)
            batch = _spread(batch, NamedSharding(mesh, PartitionSpec("members")))
            parts.append(_sharded(mesh)(program, batch))
            if len(parts) > 1:  # One chunk is in flight while the one before it is fetched.
                parts[-2] = jax.tree.map(_to_host, parts[-2])
                bar.update(stride)
    parts[-1] = jax.tree.map(_to_host, parts[-1])
    return jax.tree.map(lambda *pieces: (jnp if is_key(pieces[0]) else np).concatenate(pieces)[:count], *parts)


@functools.cache
def _sharded(mesh: Mesh) -> Callable[[Program, PyTree], PyTree]:
    whole, split = PartitionSpec(), PartitionSpec("members")
    each = lambda program, batch: jax.vmap(program)(batch)
    # diffrax's loops don't say which of their values vary across devices, so that check is off.
    shards = jax.shard_map(each, mesh=mesh, in_specs=(whole, split), out_specs=split, check_vma=False)
    return jax.jit(shards, out_shardings=NamedSharding(mesh, whole))


def _spread(tree: PyTree, sharding: NamedSharding) -> PyTree:
    """Each process hands its own devices their part."""
    return jax.tree.map(lambda a: jax.make_array_from_callback(a.shape, sharding, a.__getitem__), tree)


def _fitting(program: Program) -> int:
    """How many members a device takes at once, if each holds a few arrays like its largest."""
    return 2 ** max(0, int(math.log2(largest_array_bytes() / max(program.largest_bytes, 8))))


def _is_column(node: object) -> bool:
    """Whether a list holds one number, or one array of numbers, for each member. A list of dicts is a pytree."""
    return (
        isinstance(node, list)
        and all(map(np.isscalar, jax.tree.leaves(node)))
        and not isinstance(node[:1] and node[0], dict)
    )


def _as_array(leaf: ArrayLike) -> AnyArray:
    if isinstance(leaf, jax.Array):
        return leaf
    array = np.asarray(leaf)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"`values` must hold numbers, got {leaf!r:.80}.")
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))


def _to_host(leaf: Array) -> AnyArray:
    """A NumPy copy of an array that is whole on this host. A random key has no NumPy form, and stays a key."""
    if is_key(leaf):
        return jax.random.wrap_key_data(np.asarray(jax.random.key_data(leaf)), impl=jax.random.key_impl(leaf))  # type: ignore[arg-type]
    return np.asarray(leaf)
