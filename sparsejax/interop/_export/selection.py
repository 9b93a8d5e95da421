"""`select_n`. onnxruntime's `Where` takes ten times as long as arithmetic, so most cases do without it."""

import jax
import jax.numpy as jnp
import numpy as np

from sparsejax.backends.onnx._graph import Graph, Value
from sparsejax.backends.onnx._nodes import nodes
from sparsejax.backends.onnx._rows import masked
from sparsejax.backends.onnx._support import is_supported
from sparsejax.interop._export.rewrite import Rewrite

_MANY = 1024  # entries, for which a few more nodes are worth while


def _select(which: jax.Array, *cases: jax.Array) -> jax.Array:
    if which.dtype == bool and len(cases) == 2:
        return nodes(_chosen, cases[0], which, *cases[::-1])
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = _select(which >= number, result, case)
    return result


def _chosen(graph: Graph, *operands: Value) -> Value:
    shape, dtype = operands[1].shape, operands[1].dtype
    # JAX broadcasts all three first.
    which, if_true, if_false = narrow = list(map(graph.unexpanded, operands))
    if len(shape) == 2 and (which.shape, if_true.shape) == ((shape[0], 1), shape) and if_false.shape in ((), (1, 1)):
        return masked(if_true, which, if_false)
    if jnp.issubdtype(dtype, jnp.floating):
        is_relu = _is_relu(graph, which, if_true, operands[2])
        return operands[2].combined("Max", 0) if is_relu else _gathered(graph, which, *operands[1:])
    if np.prod(shape) >= _MANY or not is_supported("Where", dtype):
        chosen = which.astype(dtype) * if_true + graph.add("Not", which).astype(dtype) * if_false
    else:
        chosen = graph.add("Where", *narrow)
    is_whole = any(each is given and each.shape == shape for each, given in zip(narrow, operands, strict=True))
    return chosen if is_whole else graph.add("Expand", chosen, np.array(shape, np.int64))


def _gathered(graph: Graph, which: Value, if_true: Value, if_false: Value) -> Value:
    """For floats, which arithmetic would spoil with a NaN from the other side. `Where` loses the sign of a zero."""
    shape = (1, *if_true.shape)
    sides = graph.add("Concat", if_false.reshape(*shape), if_true.reshape(*shape), axis=0)
    places = graph.add("Expand", which.astype(np.int32), np.array(shape, np.int64))
    return graph.add("GatherElements", sides, places).reshape(*if_true.shape)


def _is_relu(graph: Graph, which: Value, if_true: Value, if_false: Value) -> bool:
    """Whether this is `where(x <= 0, 0, x)`."""
    match graph.operands_of("LessOrEqual", which):
        case [compared, bound]:
            return compared.name == if_false.name and graph.is_zero(bound) and graph.is_zero(if_true)
    return False


REWRITES: dict[str, Rewrite] = {"select_n": _select}
