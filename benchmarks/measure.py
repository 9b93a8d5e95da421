"""Time and memory on a noisy machine."""

import ctypes
import gc
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax


def take_turns(*sides: Callable[[], Any], rounds: int = 7) -> list[float]:
    """Each side's least time in seconds. The sides alternate, so that a slow spell costs them all."""
    best = [float("inf")] * len(sides)
    for round_number in range(rounds + 1):
        for index, side in enumerate(sides):
            time.sleep(0.02)  # the last side's threads spin for a while
            start = time.perf_counter()
            result = jax.block_until_ready(side())
            if round_number:  # the first round compiles
                best[index] = min(best[index], time.perf_counter() - start)
            del result
    return best


def peak_memory(run: Callable[[], Any]) -> tuple[int, int]:
    """The bytes by which a call raises the process's peak, C++ scratch included, and the bytes of its result.

    Needs Linux and glibc.
    """
    jax.block_until_ready(run())
    time.sleep(0.2)  # XLA frees buffers on its own threads
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    result = jax.block_until_ready(run())
    return _status("VmHWM") - before, sum(leaf.nbytes for leaf in jax.tree.leaves(result))


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
