"""The C++ kernels in `csrc`, called through `jax.ffi`."""

import ctypes
import functools
import importlib.util
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from sparsejax.backends._requantize import FINISHES

_INSTRUCTION_SETS = ("portable", "AVX2", "AVX-512")  # in the order of csrc/isa.h
_HANDLERS = ["conv", "kernel_grad", "edge_dots", "max_pool", "unpool", "integer_conv"]
_HANDLERS += ["sort_sites", "reach_sites", "link", "find_neighbors"]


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


def has_vnni() -> bool:
    library = _load()
    return not isinstance(library, str) and bool(library.sparsejax_has_vnni())


def edge_kernel(
    name: str,
    shapes: Sequence[jax.ShapeDtypeStruct],
    *operands: Any,
    samples: tuple[int, ...],
    groups: int,
    **params: Any,
) -> Sequence[jax.Array]:
    """Runs a kernel whose last operand is the edges, given the shapes of one sample's results."""
    *arrays, (source, target, counts, starts, weights) = operands
    arrays += [source.slots, source.rows, target.slots, target.rows, target.active, counts]
    arrays += [each for each in (starts, weights) if each is not None]
    # The library lowers this to what the running CPU has, so a cached executable is safe on another machine.
    attributes = {"groups": groups, "isa": _INSTRUCTION_SETS.index(instruction_sets()[-1])}
    if "finish" in params:
        attributes["finish"] = FINISHES.index(params["finish"])
    return _call(name, shapes, samples)(*arrays, **{key: np.int64(value) for key, value in attributes.items()})


def plan_kernel(
    name: str, shapes: Sequence[jax.ShapeDtypeStruct], *operands: jax.Array, samples: tuple[int, ...], **params: Any
) -> Sequence[jax.Array]:
    """Runs a plan-building kernel, given the shapes of one sample's results and the portable one's parameters."""
    params.pop("capacity", None)  # the results' shapes say it
    if "window" in params:
        params["window"] = np.array(params["window"].axes(), np.int64).ravel()
    if "out_shape" in params:
        params["out_shape"] = np.array(params["out_shape"] or [0] * (len(params["window"]) // 4), np.int64)
    for key in {"batch_size", "kernel_size"} & set(params):
        params[key] = np.array(params[key], np.int64)[()]
    return _call(name, shapes, samples)(*operands, **params)


def _call(name: str, shapes: Sequence[jax.ShapeDtypeStruct], samples: tuple[int, ...]) -> Any:
    results = [jax.ShapeDtypeStruct(samples + each.shape, each.dtype) for each in shapes]
    return jax.ffi.ffi_call(f"sparsejax_{name}", results)
