"""ONNX nodes inside a JAX function that is being exported. They may have sizes that depend on the data."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from sparsejax._core.jax_compat import opaque_primitive
from sparsejax.backends.onnx import _vectors
from sparsejax.backends.onnx._graph import Graph, Value

NODES = opaque_primitive("sparsejax_onnx_nodes")


def nodes(build: Callable[..., Any], results: Any, *operands: Any) -> Any:
    """The arrays that `build(graph, *operands)` makes, with a `Value` for each array. `results` has their types."""
    (leaves, structure), (types, result_structure) = jax.tree.flatten(operands), jax.tree.flatten(results)

    def on_leaves(graph: Graph, *values: Value) -> list[Value]:
        return jax.tree.leaves(build(graph, *jax.tree.unflatten(structure, values)))

    shapes = tuple(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in types)
    return jax.tree.unflatten(result_structure, NODES.bind(*leaves, build=on_leaves, results=shapes))


def node(op_type: str, shape: tuple[int, ...], dtype: DTypeLike, *operands: Any, **attributes: Any) -> jax.Array:
    """The result of one node."""
    result = jax.ShapeDtypeStruct(shape, dtype)
    return nodes(lambda graph, *values: graph.add(op_type, *values, **attributes), result, *operands)


def elementwise(op_type: str, *operands: jax.Array, dtype: DTypeLike | None = None, **attributes: object) -> jax.Array:
    """The result of a node that broadcasts its operands. By default it has the dtype of the first."""
    shape = np.broadcast_shapes(*(each.shape for each in operands))
    return node(op_type, shape, operands[0].dtype if dtype is None else dtype, *operands, **attributes)


def entries(vector: jax.Array, places: jax.Array) -> jax.Array:
    """`vector[places]`, for places that are in range."""
    flat = jax.ShapeDtypeStruct((places.size,), vector.dtype)
    return nodes(lambda _, *values: _vectors.entries(*values), flat, vector, places.ravel()).reshape(places.shape)
