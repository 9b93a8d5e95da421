"""Max pooling, a tile at a time."""

import functools
from typing import Any

import jax
import numpy as np

from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.edges import Edges
from sparsejax._core.epilogue import Epilogue
from sparsejax.backends._backend import Call, Declined
from sparsejax.backends.onnx._graph import Graph, Value
from sparsejax.backends.onnx._nodes import nodes
from sparsejax.backends.onnx._rows import longer
from sparsejax.backends.onnx._tiles import Tile, map_tiles


def max_pool(
    call: Call, features: jax.Array, fault: jax.Array, edges: Edges, *, with_winners: bool
) -> tuple[jax.Array, None]:
    if with_winners:
        raise Declined
    wide = features.astype(accumulator_dtype(features.dtype))
    result = jax.ShapeDtypeStruct(call.results[0].shape, wide.dtype)
    return nodes(_max_pool, result, wide, fault, edges).astype(features.dtype), None


def _max_pool(graph: Graph, features: Value, fault: Any, edges: Edges) -> Value:
    channels = features.shape[1]

    def greatest(terms: Value, height: int) -> Value:
        # `ReduceMax` may pass over a NaN.
        value, spoiled = (
            graph.add("ReduceMax", each, [0], keepdims=0)
            for each in (terms, graph.add("IsNaN", terms).astype(terms.dtype))
        )
        return graph.add("Where", spoiled.combined("Greater", 0), np.array(np.nan, terms.dtype), value)

    def gathered(batch: int, rows: Value) -> Value:
        return longer(features)[rows].shaped(*rows.shape, channels)

    def on_tile(tile: Tile) -> Value:
        finish = functools.partial(graph.call, Epilogue.finish, Epilogue(fault))
        return tile.finished(finish, tile.by_target(gathered, -np.inf, greatest))

    return map_tiles(edges, on_tile, channels, features.dtype)
