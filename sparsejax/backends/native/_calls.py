"""The C++ kernels in `csrc`, called through `jax.ffi`."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from sparsejax.backends._requantize import FINISHES
from sparsejax.backends.native import _library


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
    attributes = {"groups": np.int64(groups), "isa": _library.instruction_sets()[-1]}
    if "finish" in params:
        attributes["finish"] = np.int64(FINISHES.index(params["finish"]))
    return _call(name, shapes, samples)(*arrays, **attributes)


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
