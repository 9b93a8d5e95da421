"""The three ways to run the Pallas programs, and whether each works on this machine."""

import functools
import importlib.util
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import numpy as np

# It has to hear a lowering start, so it is imported before there is one.
from sparsejax._core import jax_compat, lowering_end  # noqa: F401
from sparsejax.backends.gpu import _devices

if TYPE_CHECKING:
    from pallas_kernels.compiler import Compiler

_OLDEST_GPU = 80
_PROBE = np.arange(1, 41, dtype=np.int32)


def interpreter() -> "Compiler":
    from pallas_kernels.compiler import Compiler

    return Compiler(_capability())


def pallas() -> "Compiler":
    from pallas_kernels.pallas import jax_lowering

    return jax_lowering.compiler(_capability())


def triton() -> "Compiler":
    from sparsejax.backends.gpu.triton import _lowering

    return _lowering.compiler(_capability())


def pallas_problem() -> str | None:
    if not _is_installed("jax.experimental.pallas.triton"):
        return f"JAX {jax.__version__} no longer has the lowering that it uses"
    return probe(pallas)


def triton_problem() -> str | None:
    if not (_is_installed("jax_triton") and _is_installed("triton")):
        return "it is not installed (run `pip install jax-triton triton`)"
    return probe(triton)


def probe(compiler: Callable[[], "Compiler"]) -> str | None:
    """What goes wrong with a small kernel, if anything. It is lowered for the GPU, and run if that is here."""
    return _probe(compiler, _devices.gpu_name(), _devices.present_gpu(), jax_compat.default_device())


def _is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _capability() -> int:
    return _devices.compute_capability() or _OLDEST_GPU


@functools.cache
def _probe(
    compiler: Callable[[], "Compiler"], gpu: str, device: jax.Device | None, default_device: object
) -> str | None:
    """JAX's own lowering takes the default device for the GPU, so the answer depends on that too."""
    try:
        is_right = jax_compat.outside_every_trace(lambda: _copies(compiler(), device))
    except Exception as error:  # its kind differs from release to release
        cause = " ".join(str(error).split())[:300]
        return f"a test kernel fails for {gpu} with JAX {jax.__version__} ({cause})"
    return None if is_right else f"a test kernel gives wrong numbers on {gpu}"


def _copies(compiler: "Compiler", device: jax.Device | None) -> bool:
    """Whether the test kernel gives its input back. With no device, it is only lowered."""
    from pallas_kernels.pallas.probe import copy

    with jax_compat.without_pallas_deprecation(), jax.disable_jit(False):
        kernel = jax.jit(functools.partial(copy, compiler=compiler))
        if device is None:
            kernel.trace(_PROBE).lower(lowering_platforms=("cuda",))
            return True
        return np.array_equal(jax.device_get(kernel(jax.device_put(_PROBE, device))), _PROBE)
