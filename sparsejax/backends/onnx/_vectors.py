"""Operations on vectors whose lengths may depend on the data."""

from typing import Any

import numpy as np

from sparsejax.backends.onnx._graph import Graph, Value


def up_to(graph: Graph, count: int) -> Value:
    return graph.add("Range", 0, count, 1)


def entries(vector: Value, places: Value) -> Value:
    """`vector[places]`. On single numbers `Gather` is several times slower."""
    return vector.graph.add("GatherElements", vector, places)


def scattered(graph: Graph, fill: Any, size: Any, places: Value, values: Any, reduction: str = "none") -> Value:
    """A vector of `fill`, whose length is `size [1]`, with the values at these places."""
    return graph.add("ScatterElements", graph.add("Expand", fill, size), places, values, reduction=reduction)


def ones_like(like: Value, dtype: type) -> Value:
    return like.graph.add("Expand", np.ones((), dtype), like.graph.add("Shape", like))


def after_zero(vector: Value) -> Value:
    return vector.graph.add("Pad", vector, [1, 0])


def fitted(array: Value, length: int, fill: Any = None) -> Value:
    """Cut or filled up to `length` along the first axis, by default with zeros."""
    graph, kept = array.graph, array[:length]
    spare = graph.constant([length]) - graph.add("Shape", kept, end=1)
    return graph.add("Pad", kept, graph.add("Concat", [0], spare, axis=0), fill, [0])


def every(vector: Value, step: int) -> Value:
    """The last entry of each `step`."""
    return vector.graph.add("Gather", vector.reshape(-1, step), step - 1, axis=1)
