"""Checks each available backend against `reference` on this machine, and prints a report in Markdown."""

import contextlib
import functools
import importlib.metadata
import multiprocessing
import os
import platform
import time
from collections.abc import Callable, Mapping
from multiprocessing.pool import AsyncResult, Pool
from typing import Any

import jax
import numpy as np

import sparsejax as sj
from sparsejax.cli._checks import CHECKS, TIMED_LAYER, layer_seconds, results_of

_CHECKS_END, _TIMING_ENDS = 85, 105  # in seconds from the start, which leaves time for the imports
_PACKAGES = ("jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "numpy", "flax", "triton", "jax-triton")
_UNTIMED = ("reference", "pallas-interpret")  # no one runs a model on these


class _NoResult(Exception):
    """Its arguments are a table's cell and a longer note."""


def doctor() -> int:
    """Returns 0 if every check has passed, and otherwise 1."""
    start = time.monotonic()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the workers share the GPU
    status = sj.backend_status()
    print(_machine(), "", *(f"- `{name}`: {_summary(each)}" for name, each in status.items()), sep="\n", flush=True)

    backends, notes = [name for name, each in status.items() if each.available], list[str]()
    with contextlib.ExitStack() as stack:
        workers = {backend: stack.enter_context(_worker(backend)) for backend in backends}
        checks = {
            name: {each: workers[each].apply_async(results_of, (name, each)) for each in backends} for name in CHECKS
        }
        print(f"\n| check | {' | '.join(backends)} |\n{'|---' * (len(backends) + 1)}|")
        for name, jobs in checks.items():
            _print_row(name, backends, functools.partial(_verdict, name, jobs, start + _CHECKS_END), notes)
        _print_row("layer, ms", backends, functools.partial(_timing, workers, start + _TIMING_ENDS), notes)

    print(f"\nFloat checks include the gradients. The timed layer is {TIMED_LAYER}, in float32.")
    print("", *(notes or ["Every check passed."]), sep="\n")
    return 1 if notes else 0


def _worker(backend: str) -> Pool:
    """A process for one backend, so that a kernel that crashes or hangs spoils no other's results."""
    return multiprocessing.get_context("spawn").Pool(1, _compile_quickly if backend in _UNTIMED else None)


def _compile_quickly() -> None:
    jax.config.update("jax_disable_most_optimizations", True)


def _wait(job: AsyncResult[Any], deadline: float) -> Any:
    try:
        return job.get(max(deadline - time.monotonic(), 0))
    except multiprocessing.TimeoutError:
        raise _NoResult("no result", "it crashed, or did not finish in time") from None
    except Exception as error:
        raise _NoResult("ERROR", f"{type(error).__name__}: {' '.join(str(error).split())[:300]}") from None


def _verdict(name: str, jobs: Mapping[str, AsyncResult[Any]], deadline: float, backend: str) -> str:
    results = _wait(jobs[backend], deadline)
    if backend == "reference":
        return "ran"
    try:
        expected = _wait(jobs["reference"], deadline)
    except _NoResult:
        raise _NoResult("unchecked", "`reference` gave nothing to compare with") from None
    for number, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        error, largest = abs(ours - theirs).max(), abs(theirs).max()
        if not error <= CHECKS[name].tolerance * largest:  # so that a NaN fails
            raise _NoResult("WRONG", f"result {number} is off by {error:.3g}, in values up to {largest:.3g}")
    return "ok"


def _timing(workers: Mapping[str, Pool], deadline: float, backend: str) -> str:
    if backend in _UNTIMED:
        return ""
    return f"{1e3 * _wait(workers[backend].apply_async(layer_seconds, (backend,)), deadline):.2f}"


def _print_row(name: str, backends: list[str], cell_of: Callable[[str], str], notes: list[str]) -> None:
    cells = []
    for backend in backends:
        try:
            cells.append(cell_of(backend))
        except _NoResult as failure:
            cells.append(failure.args[0])
            notes.append(f"- `{backend}`, {name}: {failure.args[1]}")
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def _summary(status: sj.BackendStatus) -> str:
    return status.detail if status.available else f"cannot run, since {status.detail}"


def _machine() -> str:
    versions = [f"sparsejax {sj.__version__}", f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    devices = jax.devices()
    hardware = f"{platform.platform()}, {os.cpu_count()} cores; JAX runs on {len(devices)} × {devices[0].device_kind}"
    return f"{', '.join(versions)}\n{hardware}"
