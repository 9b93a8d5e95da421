"""Prepares the arrays and tiles of the two kernels that Pallas and Triton both have, and finishes their results."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.custom_batching import sequential_vmap

from pallas_kernels.schedule import Schedule, retiled
from pallas_kernels.tiles import Tiling, conv_tiling, kernel_grad_tiling
from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.edges import Edges
from sparsejax._core.epilogue import Epilogue
from sparsejax.backends._backend import Call
from sparsejax.backends.gpu import _schedule
from sparsejax.backends.gpu._devices import compute_capability

Program = Callable[..., Any]  # a function of `pallas_kernels`


def launch(program: Program, *operands: object, **parameters: object) -> Any:
    """Under `vmap` only this is looped over the samples, so that the layers can still share their schedules."""
    return sequential_vmap(functools.partial(program, **parameters))(*operands)


def capability() -> int:
    return compute_capability() or 80


def tiled_schedule(
    call: Call, kernel_shape: tuple[int, ...], groups: int, edges: Edges, *, may_split: bool
) -> tuple[Tiling, Schedule]:
    _schedule.check_table_size(edges)
    tiling = conv_tiling(call.dtype, kernel_shape, groups, edges.target.capacity, capability(), dict(call.tiles))
    tiling = tiling if may_split else dataclasses.replace(tiling, splits=1)
    return tiling, retiled(_schedule.schedule(edges), tiling.rows)


def gather_matmul(
    program: Program,
    call: Call,
    features: jax.Array,
    kernel: jax.Array,
    shift: jax.Array,
    edges: Edges,
    groups: int,
    *more_operands: object,
    may_split: bool = True,
) -> jax.Array:
    """`may_split` says that partial results may be added afterwards."""
    tiling, schedule = tiled_schedule(call, kernel.shape, groups, edges, may_split=may_split)
    rows, outputs = call.results.shape
    out = jax.ShapeDtypeStruct((tiling.splits * rows, outputs), shift.dtype) if tiling.splits > 1 else call.results
    operands = features, kernel.reshape(-1, outputs), shift, schedule, edges.target.active[None], *more_operands
    parts = launch(program, *operands, out=out, tiling=tiling, precision=call.precision)
    return parts.reshape(-1, rows, outputs).sum(0).astype(call.results.dtype) if tiling.splits > 1 else parts


def pair_products(
    program: Program,
    call: Call,
    features: jax.Array,
    cotangent: jax.Array,
    fault: jax.Array,
    edges: Edges,
    groups: int,
    *more_operands: object,
) -> jax.Array:
    shape, pairs = call.results.shape, edges.capacity // edges.taps
    tiling = kernel_grad_tiling(call.dtype, shape, groups, pairs, capability(), dict(call.tiles))
    out = jax.ShapeDtypeStruct((tiling.splits * shape[0] * shape[1], shape[2]), accumulator_dtype(call.dtype))
    operands = features, cotangent, *_schedule.pair_rows(edges), *edges.spans(), *more_operands
    parts = launch(program, *operands, out=out, tiling=tiling, precision=call.precision)
    return Epilogue(fault, dtype=call.dtype).finish(parts.reshape(-1, *shape).sum(0))
