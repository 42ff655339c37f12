"""Clocks and memory readings for the benchmarks."""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np


def once(function):
    """`(seconds, result)` of one call, waiting for JAX if it is loaded."""
    start = time.perf_counter()
    result = function()
    if "jax" in sys.modules:
        sys.modules["jax"].block_until_ready(result)
    return time.perf_counter() - start, result


def compiled(function, repeats=5):
    """`(median seconds, result)` of `repeats` calls after two that are not timed, since jaxdual compiles in either."""
    once(function)
    _, result = once(function)
    return float(np.median([once(function)[0] for _ in range(repeats)])), result


def steady(function):
    """The median seconds of as many calls as fill a second, and at least three, once everything is compiled."""
    seconds, _ = compiled(function, 1)
    return float(np.median([seconds, *(once(function)[0] for _ in range(int(np.clip(1 / seconds, 2, 500))))]))


def peak_gib():
    """The most memory that this process has held."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**30
    # On Linux that figure starts from the parent's.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**20


def fresh(script, *arguments):
    """`(seconds, report)` of a new process, imports included. Its last line of output is the report, in JSON."""
    command = [sys.executable, str(script), *map(str, arguments)]
    seconds, done = once(lambda: subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True))
    return seconds, json.loads(done.stdout.splitlines()[-1])
