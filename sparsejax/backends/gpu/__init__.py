"""The backends for NVIDIA GPUs. Their kernels are in `pallas_kernels`, which only a program that needs them imports."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from sparsejax.backends import xla
from sparsejax.backends._backend import Backend, Call, Surprise, Table, always_available, why_not_custom_kernels
from sparsejax.backends.gpu import _compilers, _devices
from sparsejax.backends.gpu._tiles import gpu_tiles, requested_tiles

if TYPE_CHECKING:
    from pallas_kernels.compiler import Compiler

__all__ = ["PALLAS", "PALLAS_INTERPRET", "TRITON", "gpu_tiles", "requested_tiles"]


def _why_unavailable(lowering_problem: Callable[[], str | None], call: Call | None) -> str | None:
    if call is not None:
        if reason := why_not_custom_kernels(call):
            return reason
        if call.platform != "cuda":
            return "the program is not being compiled for an NVIDIA GPU"
        if call.dtype == np.float64:
            return "it has no float64 kernels"
    capability = _devices.compute_capability()
    if capability is None and call is None:  # a program can be lowered for a GPU on a machine that has none
        return "JAX finds no NVIDIA GPU"
    if capability is not None and capability < 80:
        return Surprise(f"it needs a GPU of sm_80 or later, not sm_{capability}")
    problem = lowering_problem()
    return Surprise(problem) if problem else None


def _kernels(compiler: Callable[[], "Compiler"]) -> Table:
    from sparsejax.backends.gpu import _pallas

    return _pallas.table(compiler())


def _on_a_gpu(name: str, compiler: Callable[[], "Compiler"], problem: Callable[[], str | None]) -> Backend:
    return Backend(
        name,
        functools.partial(_why_unavailable, problem),
        functools.partial(_kernels, compiler),
        fallback=xla.BACKEND,
        runs_on=lambda: f"NVIDIA GPU, sm_{_devices.compute_capability()}",
        automatic=True,
        takes_batches=True,
    )


PALLAS = _on_a_gpu("pallas", _compilers.pallas, _compilers.pallas_problem)
TRITON = _on_a_gpu("triton", _compilers.triton, _compilers.triton_problem)
PALLAS_INTERPRET = Backend(
    "pallas-interpret",
    always_available,
    functools.partial(_kernels, _compilers.interpreter),
    fallback=xla.BACKEND,
    takes_batches=True,
)
