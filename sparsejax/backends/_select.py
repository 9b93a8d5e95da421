"""Which backends exist, which can run here, and which one a program gets."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from sparsejax._core import jax_compat
from sparsejax.backends._gpu_options import compute_capability, triton_problem
from sparsejax.backends._primitive import Target
from sparsejax.backends.native import _library

BACKENDS = ("pallas", "triton", "native", "xla", "reference", "pallas-interpret")
_default = jax_compat.Setting[str | None](None)


@dataclasses.dataclass(frozen=True)
class BackendStatus:
    """Whether a backend can run on this machine. `detail` says why not, or what it runs on."""

    available: bool
    detail: str


def backend_status() -> dict[str, BackendStatus]:
    """Every backend's name, with whether it can run on this machine and why not."""
    problem, capability = _library.load_problem(), compute_capability()
    no_gpu = "JAX finds no NVIDIA GPU" if capability is None else _too_old(capability)
    no_triton = " and ".join(filter(None, (no_gpu, triton_problem())))
    return {
        "pallas": BackendStatus(not no_gpu, no_gpu or f"NVIDIA GPU, sm_{capability}"),
        "triton": BackendStatus(not no_triton, no_triton or f"NVIDIA GPU, sm_{capability}"),
        "native": BackendStatus(problem is None, problem or f"CPU, {_library.instruction_sets()[-1]}"),
        "xla": BackendStatus(True, "any platform"),
        "reference": BackendStatus(True, "any platform"),
        "pallas-interpret": BackendStatus(True, "any platform"),
    }


def available_backends() -> tuple[str, ...]:
    """The names of the backends that can run on this machine. `backend_status` explains the others."""
    return tuple(name for name, status in backend_status().items() if status.available)


@contextmanager
def default_backend(name: str | None) -> Iterator[None]:
    """Sets the backend of every operation that names none. `None` restores the choice by platform.

    The setting is local to the thread and is part of `jit`'s cache key.
    """
    with _default.set_to(_checked(name)):
        yield


def requested_backend(name: str | None = None) -> str | None:
    """The backend named by the argument or by `default_backend`, or `None` to follow the platform."""
    return _checked(_default.value if name is None else name)


def choose_backend(name: str | None, target: Target, dtype: np.dtype, precision: Any) -> str:
    """The backend that a kernel runs on. One asked for by name runs or raises."""
    if name is None:
        fitting = (name for name in ("pallas", "native") if not _obstacle(name, target, dtype, precision))
        return next(fitting, "xla")
    if obstacle := _obstacle(name, target, dtype, precision):
        raise ValueError(f"backend={name!r} cannot run: {obstacle}. backend='xla' runs everywhere.")
    return name


def plans_natively(name: str | None, target: Target) -> bool:
    """Whether plans are built by the C++ kernels, which give the same plans as the portable ones."""
    return name in (None, "native") and not _obstacle("native", target, np.dtype(np.float32), None)


def _checked(name: str | None) -> str | None:
    if name is not None and (not isinstance(name, str) or name not in BACKENDS):
        raise ValueError(f"backend must be None or one of {', '.join(map(repr, BACKENDS))}; got {name!r}")
    return name


def _obstacle(name: str, target: Target, dtype: np.dtype, precision: Any) -> str | None:
    if name not in ("native", "pallas", "triton"):
        return None
    if name == "triton" and (problem := triton_problem()):
        return problem
    if target.exporting:
        return "its kernels cannot be stored by jax.export"
    if isinstance(precision, jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset):
        return f"it has no kernels for precision={precision}"
    if name == "native":
        return _library.load_problem() if target.platform == "cpu" else "the program is not being compiled for a CPU"
    if target.platform != "cuda":
        return "the program is not being compiled for an NVIDIA GPU"
    return "it has no float64 kernels" if dtype == np.float64 else _too_old(compute_capability())


def _too_old(capability: int | None) -> str | None:
    return f"it needs a GPU of sm_80 or later, not sm_{capability}" if capability and capability < 80 else None
