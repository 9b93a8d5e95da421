"""The convolution as one matrix product for each tile: its gathered sources, by the weights of its taps."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.edges import Edges
from sparsejax._core.epilogue import Epilogue
from sparsejax.backends._backend import Call, Declined
from sparsejax.backends.onnx._graph import Graph, Value
from sparsejax.backends.onnx._nodes import nodes
from sparsejax.backends.onnx._tiles import Tile, map_tiles, with_last_row


def conv(
    call: Call,
    features: jax.Array,
    kernel: jax.Array,
    weights: jax.Array | None,
    epilogue: Epilogue,
    edges: Edges,
    *,
    groups: int,
) -> jax.Array:
    if edges.is_list:
        raise Declined
    dtype = accumulator_dtype(features.dtype)
    epilogue = dataclasses.replace(epilogue.with_fault_in_shift(kernel.shape[2], dtype), dtype=None)
    build, result = functools.partial(_conv, groups, dtype), jax.ShapeDtypeStruct(call.results.shape, dtype)
    return nodes(build, result, features.astype(dtype), kernel.astype(dtype), epilogue, edges).astype(
        call.results.dtype
    )


def integer_conv(
    call: Call, codes: jax.Array, kernel: jax.Array, epilogue: Epilogue, edges: Edges, *, groups: int
) -> jax.Array:
    """float64 holds the sums exactly, which a runtime's products of bytes need not."""
    build = functools.partial(_conv, groups, np.dtype(np.int32))
    return nodes(build, call.results, codes.astype(np.float64), kernel.astype(np.float64), epilogue, edges)


def _conv(
    groups: int, sums_dtype: np.dtype, graph: Graph, features: Value, kernel: Value, epilogue: Any, edges: Edges
) -> Value:
    sources, (_, inputs, outputs) = with_last_row(features, 0), kernel.shape

    def on_tile(tile: Tile) -> Value:
        size = tile.targets.shape[0]
        sums = _products(sources[tile.sources], kernel[tile.taps], size, groups, inputs, outputs)
        residual = epilogue.residual and epilogue.residual[tile.targets].shaped(size, outputs)
        own = dataclasses.replace(epilogue, residual=residual)
        return graph.call(_finished, own, sums.astype(sums_dtype).shaped(size, outputs))

    return map_tiles(graph, edges, outputs, on_tile)


def _products(rows: Value, weights: Value, size: int, groups: int, inputs: int, outputs: int) -> Value:
    """`[size, taps, groups * inputs]` and `[taps, inputs, outputs]` give `[size, outputs]`."""
    add = rows.graph.add
    if groups == 1:
        return add("MatMul", rows.reshape(size, -1), weights.reshape(-1, outputs))
    if (inputs, outputs) == (1, groups):
        return add("ReduceSum", rows * weights.reshape(-1, outputs), [1], keepdims=0)
    rows = add("Transpose", rows.reshape(size, -1, groups, inputs), perm=(2, 0, 1, 3)).reshape(groups, size, -1)
    weights = add("Transpose", weights.reshape(-1, groups, outputs // groups), perm=(1, 0, 2))
    return add("Transpose", add("MatMul", rows, weights), perm=(1, 0, 2)).reshape(size, outputs)


def _finished(epilogue: Epilogue, sums: jax.Array) -> jax.Array:
    if epilogue.activation == "relu" and jnp.issubdtype(sums.dtype, jnp.floating):
        return jnp.maximum(epilogue.affine(sums), 0)  # `Max` keeps a NaN, and is much faster than `Where`
    return epilogue.arithmetic(sums)
