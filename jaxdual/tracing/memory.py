"""Keeps a long-lived process within the operating system's limit on memory maps.

JAX keeps every program that it has compiled, and on a CPU each holds some hundreds or thousands of maps. Linux allows a
process 65,530 of them, and past that JAX crashes. So compiled programs are dropped in good time, to be compiled again
if they are needed: the library's own first, and all the others only if that was not enough.
"""

import gc
import time
from pathlib import Path

import equinox as eqx
import jax

# One call of a verb can add about 5,000 maps, which is 8% of the usual limit. This leaves room for several.
FULL = 0.6  # the share of the limit at which programs are dropped
SECONDS_BETWEEN_LOOKS = 1.0  # Counting takes some milliseconds, and a second of compiling adds few maps.

_USUAL_LIMIT = 65_530  # Where the system allows more, this still bounds the memory that programs take.
_JITTED, _FILTER_JITTED = type(jax.jit(abs)), type(eqx.filter_jit(abs))

_last_look = time.monotonic()
_lasting = 0  # the maps that remained when all programs were last dropped


def count_maps() -> int:
    """How many memory maps this process holds, or 0 on a system that doesn't say."""
    try:
        return Path("/proc/self/maps").read_bytes().count(b"\n")
    except OSError:
        return 0


def map_limit() -> int:
    """How many it may hold."""
    try:
        return min(int(Path("/proc/sys/vm/max_map_count").read_text()), _USUAL_LIMIT)
    except OSError:
        return _USUAL_LIMIT


def make_room() -> None:
    """Drop compiled programs if the process is short of memory maps. Every verb calls this, by way of `trace`."""
    global _last_look, _lasting
    if time.monotonic() - _last_look < SECONDS_BETWEEN_LOOKS:
        return
    _last_look = time.monotonic()
    # Maps that no program holds can't be freed, so only the room above them counts.
    room = map_limit() - _lasting
    if count_maps() - _lasting < FULL * room:
        return
    _drop_own_programs()
    if count_maps() - _lasting > 0.75 * FULL * room:  # Otherwise the library would soon be dropping its own again.
        jax.clear_caches()
        gc.collect()
        _lasting = count_maps()


def _drop_own_programs() -> None:
    """Clear each function of this package that is under `jax.jit` or `equinox.filter_jit`."""
    for item in gc.get_objects():
        if type(item) in (_JITTED, _FILTER_JITTED) and str(getattr(item, "__module__", "")).startswith("jaxdual."):
            jitted = getattr(item, "_cached", item)  # where Equinox keeps its `jax.jit`
            if type(jitted) is _JITTED:
                jitted.clear_cache()  # type: ignore[attr-defined]
    gc.collect()
