"""Which GPU and which GPU packages this machine has."""

import functools
import importlib.metadata
import re

import jax
import numpy as np

from sparsejax._core import jax_compat

# jax-triton reaches into the internals of both JAX and Triton, so each release fits few of theirs.
TRITON_VERSIONS = {"jax": "0.11.2", "triton": "3.6.0", "jax-triton": "0.3.1"}

_CAPABILITIES = {
    "A100|A30": 80,
    "A10G?|A40|RTX A[0-9]000|RTX 30[0-9]0": 86,
    "L4|L40S?|RTX 40[0-9]0": 89,
    "G?H[12]00": 90,
    "G?B[23]00": 100,
    "RTX 50[0-9]0|RTX PRO [0-9]+": 120,
}


def compute_capability() -> int | None:
    """That of the abstract device being compiled for, or else of this machine's first NVIDIA GPU: 90 for sm_90."""
    if (kind := jax_compat.abstract_device_kind()) is not None:
        for pattern, capability in _CAPABILITIES.items():
            if re.search(rf"\b({pattern})\b", kind):
                return capability
    try:
        return round(10 * float(jax.devices("cuda")[0].compute_capability))
    except RuntimeError:
        return None


def lowering_problem() -> str | None:
    """Why Pallas cannot lower for that GPU, if so. Each release of JAX has its own list of the names that it knows."""
    return _lowering_problem(jax_compat.abstract_device_kind() or _own_gpu_name(), jax_compat.default_device())


def _own_gpu_name() -> str:
    try:
        return jax.devices("cuda")[0].device_kind
    except RuntimeError:
        return "an unknown GPU"


@functools.cache
def _lowering_problem(gpu: str, default_device: object) -> str | None:
    """Pallas takes the default device for the GPU, so the answer depends on that too."""
    try:
        from pallas_kernels.pallas.blocks import copy

        with jax_compat.on_one_device(), jax_compat.without_pallas_deprecation():
            jax.jit(lambda x: copy(x)).trace(jax.ShapeDtypeStruct((16,), np.int32)).lower(lowering_platforms=("cuda",))
    except Exception as error:  # its kind differs from release to release
        cause = str(error.__context__ or error).partition("\n")[0]
        return f"the Pallas of JAX {jax.__version__} cannot lower for {gpu} ({cause})"
    return None


def triton_problem() -> str | None:
    installed = {}
    for package in TRITON_VERSIONS:
        try:
            installed[package] = importlib.metadata.version(package).split("+")[0]
        except importlib.metadata.PackageNotFoundError:
            installed[package] = "missing"
    if installed == TRITON_VERSIONS:
        return None
    wanted, found = (", ".join(map(" ".join, each.items())) for each in (TRITON_VERSIONS, installed))
    return f"it needs {wanted} (the extra `triton`, on Python 3.12 or later), but found {found}"
