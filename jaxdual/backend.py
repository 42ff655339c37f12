"""All that differs between a CPU and an accelerator."""

from collections.abc import Callable

import jax
from jaxtyping import Array, PyTree

# A CPU is fastest on a chunk that stays in the cache of a core, and an accelerator on one that fills it.
_CPU_STATES, _ACCELERATOR_STATES = 2**13, 2**20
# An accelerator waits on the host in each round of a loop, for as long as several steps of a million paths take.
_ACCELERATOR_STEPS = 8
_CPU_BYTES = 2**24  # also for a device that doesn't report its memory
_ARRAYS_HELD = 16  # An accelerator needs room for so many arrays like the largest.


def states_at_once() -> int:
    """How many state variables, over all its paths, a sampler steps together."""
    return _CPU_STATES if _is_cpu() else _ACCELERATOR_STATES


def steps_at_once() -> int:
    """How many steps a sampler writes out in one round of its loop. It is a power of two."""
    return 1 if _is_cpu() else _ACCELERATOR_STEPS


def largest_array_bytes() -> int:
    """How large the largest array of a sweep's chunk may be."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return limit // _ARRAYS_HELD if limit else _CPU_BYTES


def takes_heavy_solves_in_turn() -> bool:
    """Whether the members of a `vmap` should take turns: one large matrix already keeps a CPU's cores busy."""
    return _is_cpu()


def by_platform(on_cpu: Callable[..., PyTree], elsewhere: Callable[..., PyTree], *arrays: Array) -> PyTree:
    """One of two ways to the same result, chosen by the device that the program is compiled for."""
    return jax.lax.platform_dependent(*arrays, cpu=on_cpu, default=elsewhere)


def _is_cpu() -> bool:
    return jax.default_backend() == "cpu"
