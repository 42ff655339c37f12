"""The loops of `jax.lax`, which the library takes from here alone; `tracing/inlining.py` says why."""

from collections.abc import Callable
from typing import Any

import jax

from .tracing.inlining import kept_whole

scan: Callable[..., Any] = kept_whole(jax.lax.scan, 0)
map: Callable[..., Any] = kept_whole(jax.lax.map, 0)
fori_loop: Callable[..., Any] = kept_whole(jax.lax.fori_loop, 2)
while_loop: Callable[..., Any] = kept_whole(jax.lax.while_loop, 0, 1)
