"""The convolution as a matrix product for each batch of taps in each tile, on just the pairs that there are."""

import dataclasses
import functools
import operator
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
from sparsejax.backends.onnx._rows import longer
from sparsejax.backends.onnx._tables import batches
from sparsejax.backends.onnx._tiles import Tile, map_tiles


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
    # A runtime multiplies constants once, as it loads the file.
    kernel = Epilogue(epilogue.fault, epilogue.scale).affine(kernel.astype(dtype))
    epilogue = dataclasses.replace(epilogue.with_fault_in_shift(kernel.shape[2], dtype), scale=None, dtype=None)
    build, result = functools.partial(_conv, groups, dtype, dtype), jax.ShapeDtypeStruct(call.results.shape, dtype)
    return nodes(build, result, features.astype(dtype), kernel, epilogue, edges).astype(call.results.dtype)


def integer_conv(
    call: Call, codes: jax.Array, kernel: jax.Array, epilogue: Epilogue, edges: Edges, *, groups: int
) -> jax.Array:
    """float64 holds the sums exactly, which a runtime's products of bytes need not."""
    build = functools.partial(_conv, groups, np.dtype(np.int32), call.results.dtype)
    return nodes(build, call.results, codes.astype(np.float64), kernel.astype(np.float64), epilogue, edges)


def _conv(
    groups: int,
    sums_dtype: np.dtype,
    dtype: np.dtype,
    graph: Graph,
    features: Value,
    kernel: Value,
    epilogue: Any,
    edges: Edges,
) -> Value:
    taps, inputs, outputs = kernel.shape

    def weights_of(taps: np.ndarray) -> Value:
        return kernel[graph.constant(taps)].shaped(*taps.shape, inputs, outputs)

    # The centre pairs each row with itself, so it needs no gather and no table.
    centre = None if edges.centre is None else weights_of(np.array(edges.centre))
    others = np.array([tap for tap in range(taps) if tap != edges.centre], np.int64)
    weights = [weights_of(others[batch]) for batch in batches(len(others)).T]
    own_rows = [features] * (centre is not None) + [epilogue.residual] * (epilogue.residual is not None)
    product = functools.partial(_product, groups)

    def summed(terms: Value, height: int) -> Value:
        return graph.add("MatMul", np.ones(height, terms.dtype), terms)  # several times faster than `ReduceSum`

    def on_tile(tile: Tile) -> Value:
        own, terms = dataclasses.replace(epilogue, residual=epilogue.residual and tile.own_rows[-1]), []
        if centre is not None:  # first, since it brings most of the other taps' sources into the cache
            terms.append(product(tile.own_rows[0], centre))
        if terms and weights and jnp.issubdtype(sums_dtype, jnp.floating):  # a runtime fuses this sum
            terms, own = [terms[0] + own.shift], dataclasses.replace(own, shift=None)
        if weights:
            terms.append(tile.by_target(lambda batch, rows: product(longer(features)[rows], weights[batch]), 0, summed))
        terms = [each.shaped(*tile.slots.shape, outputs) for each in terms]
        return tile.finished(functools.partial(graph.call, functools.partial(_finished, sums_dtype), own), *terms)

    return map_tiles(edges, on_tile, outputs, dtype, own_rows, edges.centre)


def _product(groups: int, rows: Value, weights: Value) -> Value:
    """`[*batch, rows, groups * inputs]` and `[*batch, inputs, outputs]` give `[*batch, rows, outputs]`."""
    add, (*batch, inputs, outputs) = rows.graph.add, weights.shape
    if groups == 1:
        result = rows @ weights
    elif (inputs, outputs) == (1, groups):
        result = rows * weights
    else:
        swap = (0, 2, 1, 3) if batch else (1, 0, 2)
        rows = add("Transpose", rows.reshape(*batch, -1, groups, inputs), perm=swap)
        weights = add("Transpose", weights.reshape(*batch, inputs, groups, -1), perm=swap)
        result = add("Transpose", rows @ weights, perm=swap).reshape(*batch, -1, outputs)
    return result.shaped(*batch, None, outputs)


def _finished(sums_dtype: np.dtype, epilogue: Epilogue, *terms: jax.Array) -> jax.Array:
    return epilogue.arithmetic(functools.reduce(operator.add, terms).astype(sums_dtype))
