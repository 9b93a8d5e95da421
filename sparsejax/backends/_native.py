"""The C++ kernels in `csrc`, called through `jax.ffi`."""

import ctypes
import functools
import importlib.util
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from sparsejax.backends._edges import Edges

_INSTRUCTION_SETS = ("portable", "AVX2", "AVX-512")  # in the order of csrc/isa.h
_HANDLERS = ("conv", "kernel_grad", "sort_sites", "reach_sites", "link")


@functools.cache
def _load() -> ctypes.CDLL | str:
    """The registered library, or why there is none."""
    spec = importlib.util.find_spec("sparsejax.backends._native_library")
    if spec is None or spec.origin is None:
        return (
            "its C++ library was not built for this copy of sparsejax; install GCC or Clang and reinstall "
            "(`pip install -v` shows the compiler's messages)"
        )
    try:
        library = ctypes.CDLL(spec.origin)
        handlers = {f"sparsejax_{name}": getattr(library, f"sparsejax_{name}") for name in _HANDLERS}
    except (OSError, AttributeError) as error:
        return f"its C++ library does not load ({error}); reinstall sparsejax"
    library.sparsejax_jaxlib_version.restype = ctypes.c_char_p
    built_for = library.sparsejax_jaxlib_version().decode()
    # Registering a handler built on newer headers stops JAX's CPU backend from starting.
    if _release(built_for) > _release(jax.lib.__version__):
        return f"it was built for jaxlib {built_for}, which is newer than this one; reinstall sparsejax"
    for name, handler in handlers.items():
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return library


def _release(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


def load_problem() -> str | None:
    library = _load()
    return library if isinstance(library, str) else None


def instruction_sets() -> tuple[str, ...]:
    """Those that this CPU can run, the best last."""
    library = _load()
    return () if isinstance(library, str) else _INSTRUCTION_SETS[: library.sparsejax_best_isa() + 1]


def conv(
    features: jax.Array,
    kernel: jax.Array,
    bias: jax.Array,
    edges: Edges,
    *,
    groups: int,
    precision: Any,
    samples: tuple[int, ...],
) -> jax.Array:
    result = jax.ShapeDtypeStruct((*samples, edges.target.rows.shape[-1], kernel.shape[-1]), features.dtype)
    return _convolve("conv", result, groups, edges, features, kernel, bias)


def kernel_grad(
    features: jax.Array,
    cotangent: jax.Array,
    edges: Edges,
    *,
    groups: int,
    precision: Any,
    samples: tuple[int, ...],
) -> jax.Array:
    shape = (*samples, edges.counts.shape[-1], features.shape[-1] // groups, cotangent.shape[-1])
    result = jax.ShapeDtypeStruct(shape, features.dtype)
    return _convolve("kernel_grad", result, groups, edges, features, cotangent)


def _convolve(name: str, result: jax.ShapeDtypeStruct, groups: int, edges: Edges, *arrays: jax.Array) -> jax.Array:
    # The library lowers this to what the running CPU has, so a cached executable is safe on another machine.
    isa = _INSTRUCTION_SETS.index(instruction_sets()[-1])
    source, target, counts = edges
    call = jax.ffi.ffi_call(f"sparsejax_{name}", result)
    return call(
        *arrays,
        source.slots,
        source.rows,
        target.slots,
        target.rows,
        target.active,
        counts,
        groups=np.int64(groups),
        isa=np.int64(isa),
    )


def plan_kernel(
    name: str, shapes: Sequence[jax.ShapeDtypeStruct], *operands: jax.Array, samples: tuple[int, ...], **params: Any
) -> Sequence[jax.Array]:
    """Runs a plan-building kernel, given the shapes of one sample's results and the portable one's parameters."""
    params.pop("capacity", None)  # the results' shapes say it
    if "window" in params:
        params["window"] = np.array(params["window"].axes(), np.int64).ravel()
    if "out_shape" in params:
        params["out_shape"] = np.array(params["out_shape"] or [0] * (len(params["window"]) // 4), np.int64)
    if "batch_size" in params:
        params["batch_size"] = np.int64(params["batch_size"])
    results = [jax.ShapeDtypeStruct(samples + each.shape, each.dtype) for each in shapes]
    return jax.ffi.ffi_call(f"sparsejax_{name}", results)(*operands, **params)
