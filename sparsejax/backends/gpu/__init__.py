"""The backends for NVIDIA GPUs. Their kernels are in `pallas_kernels`, which only a program that needs them imports."""

import functools

import numpy as np

from sparsejax.backends import xla
from sparsejax.backends._backend import Backend, Call, Surprise, Table, always_available, why_not_custom_kernels
from sparsejax.backends.gpu._devices import compute_capability, lowering_problem, triton_problem
from sparsejax.backends.gpu._tiles import gpu_tiles, requested_tiles

__all__ = ["PALLAS", "PALLAS_INTERPRET", "TRITON", "gpu_tiles", "requested_tiles"]


def _why_no_pallas(call: Call | None) -> str | None:
    if call is not None:
        if reason := why_not_custom_kernels(call):
            return reason
        if call.platform != "cuda":
            return "the program is not being compiled for an NVIDIA GPU"
        if call.dtype == np.float64:
            return "it has no float64 kernels"
    capability = compute_capability()
    if capability is None and call is None:  # a program can be lowered for a GPU on a machine that has none
        return "JAX finds no NVIDIA GPU"
    if capability is not None and capability < 80:
        return Surprise(f"it needs a GPU of sm_80 or later, not sm_{capability}")
    problem = lowering_problem()
    return Surprise(problem) if problem else None


def _why_no_triton(call: Call | None) -> str | None:
    return ", and ".join(filter(None, (triton_problem(), _why_no_pallas(call)))) or None


def _gpu() -> str:
    return f"NVIDIA GPU, sm_{compute_capability()}"


def _pallas_kernels(interpret: bool) -> Table:
    from sparsejax.backends.gpu import _pallas

    return _pallas.table(interpret)


def _triton_kernels() -> Table:
    from sparsejax.backends.gpu import _triton

    return _triton.TABLE


PALLAS = Backend(
    "pallas",
    _why_no_pallas,
    functools.partial(_pallas_kernels, interpret=False),
    fallback=xla.BACKEND,
    runs_on=_gpu,
    automatic=True,
    takes_batches=True,
)
TRITON = Backend("triton", _why_no_triton, _triton_kernels, fallback=PALLAS, runs_on=_gpu, takes_batches=True)
PALLAS_INTERPRET = Backend(
    "pallas-interpret",
    always_available,
    functools.partial(_pallas_kernels, interpret=True),
    fallback=xla.BACKEND,
    takes_batches=True,
)
