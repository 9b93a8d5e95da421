"""Which GPU and which GPU packages this machine has. Imports none of them."""

import importlib.metadata
import re

import jax

from sparsejax._core import jax_compat

# jax-triton reaches into the internals of both JAX and Triton, so each release fits few of theirs.
TRITON_VERSIONS = {"jax": "0.11.2", "triton": "3.6.0", "jax-triton": "0.3.1"}

_CAPABILITIES = {
    "A100|A30": 80,
    "A10G?|RTX 30[0-9]0": 86,
    "L4|L40S?|RTX 40[0-9]0": 89,
    "G?H[12]00": 90,
    "G?B[23]00": 100,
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
