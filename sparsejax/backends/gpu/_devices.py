"""Which GPU a program is compiled for."""

import re

import jax

from sparsejax._core import jax_compat

_CAPABILITIES = {
    "A100|A30": 80,
    "A10G?|A40|RTX A[0-9]000|RTX 30[0-9]0": 86,
    "L4|L40S?|RTX 40[0-9]0": 89,
    "G?H[12]00": 90,
    "G?B200": 100,
    "G?B300": 103,
    "RTX 50[0-9]0|RTX PRO [0-9]+": 120,
}


def compute_capability() -> int | None:
    """That of the GPU being compiled for: 90 for sm_90. For one that is not here, it is a guess from its name."""
    if present_gpu() is None:
        for pattern, capability in _CAPABILITIES.items():
            if re.search(rf"\b({pattern})\b", gpu_name()):
                return capability
    own = _own_gpu()
    return own and round(10 * float(own.compute_capability))


def gpu_name() -> str:
    own = _own_gpu()
    return jax_compat.abstract_device_kind() or (own.device_kind if own else "an unknown GPU")


def present_gpu() -> jax.Device | None:
    """The GPU that is being compiled for, unless it is not on this machine."""
    own = _own_gpu()
    return own if own and own.device_kind == gpu_name() else None


def _own_gpu() -> jax.Device | None:
    """The default device if that is an NVIDIA GPU, or else this process's first."""
    try:
        gpus = jax.local_devices(backend="cuda")
    except RuntimeError:
        return None
    return next((each for each in gpus if each == jax_compat.default_device()), gpus[0])
