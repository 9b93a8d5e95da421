"""Max pooling, a tile at a time."""

import jax
import jax.numpy as jnp
import numpy as np

from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.edges import Edges
from sparsejax._core.epilogue import Epilogue
from sparsejax.backends._backend import Call, Declined
from sparsejax.backends.onnx._graph import Graph, Value
from sparsejax.backends.onnx._nodes import nodes
from sparsejax.backends.onnx._tiles import Tile, map_tiles


def max_pool(
    call: Call, features: jax.Array, fault: jax.Array, edges: Edges, *, with_winners: bool
) -> tuple[jax.Array, None]:
    if with_winners:
        raise Declined
    wide = features.astype(accumulator_dtype(features.dtype))
    result = jax.ShapeDtypeStruct(call.results[0].shape, wide.dtype)
    return nodes(_max_pool, result, wide, fault, edges).astype(features.dtype), None


def _max_pool(graph: Graph, features: Value, fault: Value, edges: Edges) -> Value:
    channels = features.shape[1]

    def on_tile(tile: Tile) -> Value:
        rows, size = tile.by_target([features[tile.sources]], -np.inf, channels), tile.targets.shape[0]
        # `ReduceMax` may pass over a NaN.
        greatest, spoiled = (
            graph.add("ReduceMax", each, [0], keepdims=0).shaped(size, channels)
            for each in (rows, graph.add("IsNaN", rows).astype(rows.dtype))
        )
        reached = tile.table[:1].combined("Greater", 0).reshape(size, 1).shaped(size, 1)
        return graph.call(_finished, greatest, spoiled, reached, fault)

    return map_tiles(graph, edges, channels, on_tile)


def _finished(greatest: jax.Array, spoiled: jax.Array, reached: jax.Array, fault: jax.Array) -> jax.Array:
    return Epilogue(fault).finish(jnp.where(spoiled > 0, np.nan, jnp.where(reached, greatest, 0)))
