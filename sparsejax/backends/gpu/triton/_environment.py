"""The environment of the processes that compile kernels. No setting of the caller's may change that code."""

import functools
import os
import sys

_LEFT_OUT = ("JAX_", "XLA_", "TRITON_", "MLIR_", "LLVM_", "DISABLE_")
_TOOLS = ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH", "TRITON_LIBDEVICE_PATH")
_SETTINGS = {
    # A worker must not take the GPU's memory, and needs none of CUDA's libraries.
    "JAX_PLATFORMS": "cpu",
    "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
    "TRITON_DISABLE_LINE_INFO": "1",  # the lines would be those of a source that is in no file
    "MLIR_DISABLE_MULTITHREADING": "1",  # the other workers have the other cores
    "LLVM_DISABLE_SYMBOLIZATION": "1",  # or a crash takes minutes
}


def for_workers() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_LEFT_OUT)}
    return kept | _SETTINGS | tool_paths() | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


@functools.cache  # so that the cache names the tools that the workers were started with
def tool_paths() -> dict[str, str]:
    """Some systems have to tell Triton where these are."""
    return {name: os.environ[name] for name in _TOOLS if name in os.environ}
