"""Hands a plan's edges to the GPU kernels, in Pallas or Triton."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import tiles as tilings
from pallas_kernels.schedule import Schedule, make_schedule, retiled
from sparsejax.backends._edges import Edges, accumulator_dtype, pair_rows
from sparsejax.backends._gpu_options import Tiles, compute_capability


def conv(
    features: jax.Array,
    kernel: jax.Array,
    bias: jax.Array,
    edges: Edges,
    *,
    groups: int,
    precision: Any,
    backend: str,
    tiles: Tiles,
) -> jax.Array:
    rows, outputs = len(edges.target.rows), kernel.shape[2]
    tiling = tilings.conv_tiling(features.dtype, kernel.shape, groups, rows, _capability(), dict(tiles))
    plan = retiled(edges.target.schedule or schedule(edges), tiling.rows)
    out = jax.ShapeDtypeStruct((tiling.splits * rows, outputs), features.dtype if tiling.splits == 1 else bias.dtype)
    operands = features, kernel.reshape(-1, outputs), bias, plan, edges.target.active[None]
    parts = _kernel("gather_matmul", backend)(*operands, out=out, tiling=tiling, precision=precision)
    return parts if tiling.splits == 1 else parts.reshape(-1, rows, outputs).sum(0).astype(features.dtype)


def kernel_grad(
    features: jax.Array, cotangent: jax.Array, edges: Edges, *, groups: int, precision: Any, backend: str, tiles: Tiles
) -> jax.Array:
    taps, pairs = edges.source.slots.shape
    shape = (taps, features.shape[1] // groups, cotangent.shape[1])
    tiling = tilings.kernel_grad_tiling(features.dtype, shape, groups, pairs, _capability(), dict(tiles))
    sources, targets = (pair_rows(side, side.slots, _exists(edges)).ravel() for side in (edges.source, edges.target))
    out = jax.ShapeDtypeStruct((tiling.splits * taps * shape[1], shape[2]), accumulator_dtype(features.dtype))
    operands = features, cotangent, sources, targets, edges.counts
    parts = _kernel("pair_products", backend)(*operands, out=out, tiling=tiling, precision=precision)
    return parts.reshape(-1, *shape).sum(0).astype(features.dtype)


def schedule(edges: Edges) -> Schedule:
    """It depends on the pairs alone, so where a plan does not hold it, XLA still builds it once for a program."""
    source, target, counts = edges
    capacity, exists = len(target.rows), _exists(edges)
    places = lax.broadcasted_iota(jnp.int32, exists.shape, 0), jnp.where(exists, target.slots, capacity)
    table = jnp.full((len(counts), capacity), -1, jnp.int32)
    table = table.at[places].set(pair_rows(source, source.slots, exists), mode="drop", unique_indices=True)
    return make_schedule(table, target.rows)


def _exists(edges: Edges) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, edges.source.slots.shape, 1) < edges.counts[:, None]


def _capability() -> int:
    return compute_capability() or 80


def _kernel(name: str, backend: str) -> Any:
    if backend == "triton":
        from pallas_kernels import triton_conv

        return functools.partial(getattr(triton_conv, name), capability=_capability())
    from pallas_kernels import pallas_conv

    return functools.partial(getattr(pallas_conv, name), interpret=backend == "pallas-interpret")
