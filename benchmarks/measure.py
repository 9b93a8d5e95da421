"""Time and memory on a noisy machine."""

import ctypes
import gc
import multiprocessing
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import jax

T = TypeVar("T")
PATIENCE = 10  # seconds, after which two rounds will do


def take_turns(
    *sides: Callable[[], Any], rounds: int = 7, patience: float = PATIENCE, turn: float = 0.1
) -> list[float]:
    """Each side's least time in seconds. The sides alternate, so that a slow spell costs them all.

    A side repeats for `turn` seconds, since the last side's threads spin for a while, and its memory is not this one's.
    """
    for side in sides:
        jax.block_until_ready(side())  # compiles
    best = [float("inf")] * len(sides)
    enough = time.perf_counter() + patience
    for done in range(rounds):
        if done >= 2 and time.perf_counter() > enough:
            break
        for index, side in enumerate(sides):
            turn_ends = time.perf_counter() + turn
            while (start := time.perf_counter()) < turn_ends:
                result = jax.block_until_ready(side())
                best[index] = min(best[index], time.perf_counter() - start)
                del result
    return best


def in_fresh_process(function: Callable[..., T], *arguments: Any) -> T:
    """Runs where every large buffer goes straight to and from the system, so that `peak_memory` sees it."""
    with (
        mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="65536"),
        multiprocessing.get_context("spawn").Pool(1) as pool,
    ):
        return pool.apply(function, arguments)


def peak_memory(run: Callable[[], Any]) -> tuple[int, int]:
    """The bytes by which a call raises the process's peak, C++ scratch included, and the bytes of its result.

    Needs Linux, glibc and `in_fresh_process`.
    """
    jax.block_until_ready(run())
    time.sleep(0.2)  # XLA frees buffers on its own threads
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the call could reuse free pages, unseen
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_memory()
    result = jax.block_until_ready(run())
    return _status("VmHWM") - before, sum(leaf.nbytes for leaf in jax.tree.leaves(result))


def process_peak() -> int:
    return _status("VmHWM")


def resident_memory() -> int:
    return _status("VmRSS")


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
