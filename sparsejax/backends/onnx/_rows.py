"""Spare rows at the end of a matrix, and masks on rows.

A convolution's result has whole tiles, and so more rows than JAX's array. To cut them off, and to add them again for
the next layer, would copy it twice. So whatever can read the longer matrix does, and a cut that no node reads is
dropped.
"""

import numpy as np

from sparsejax.backends.onnx._graph import Operand, Value


def shortened(matrix: Value, rows: int) -> Value:
    """Its first rows."""
    if rows == matrix.shape[0]:
        return matrix
    short = matrix[:rows].shaped(rows, matrix.shape[1])
    matrix.graph.before_shortening[short.name] = matrix
    return short


def longer(matrix: Value) -> Value:
    """What the matrix was `shortened` from, or else itself."""
    return matrix.graph.before_shortening.get(matrix.name, matrix)


def lengthened(matrix: Value, rows: int) -> Value:
    """The matrix with spare rows, which may hold anything."""
    graph, narrow, shape = matrix.graph, matrix.graph.unexpanded(matrix), (rows, matrix.shape[1])
    if narrow is not matrix and narrow.shape is not None:
        is_tall = len(narrow.shape) == 2 and narrow.shape[0] > 1
        return graph.add("Expand", lengthened(narrow, rows) if is_tall else narrow, shape).shaped(*shape)
    if longer(matrix).shape[0] == rows:
        return longer(matrix)
    spare = graph.add("Expand", np.zeros((), matrix.dtype), [rows - matrix.shape[0], shape[1]])
    return graph.add("Concat", matrix, spare, axis=0).shaped(*shape)  # `Pad` takes fewer dtypes


def masked(matrix: Value, kept: Value, fill: Operand) -> Value:
    """The matrix with the number `fill` outside the rows that are `kept`. `Where` takes several times as long."""
    add = matrix.graph.add
    matrix = unmasked(matrix, kept)
    rows = add("NonZero", add("Not", kept.reshape(-1))).reshape(-1, 1)
    shape = add("Concat", add("Shape", rows, end=1), [matrix.shape[1]], axis=0)
    result = add("ScatterND", matrix, rows, add("Expand", fill, shape)).typed(matrix)
    matrix.graph.before_masking[result.name] = kept, matrix
    return result


def unmasked(matrix: Value, kept: Value) -> Value:
    """A matrix that equals this one in the rows that are `kept`, and needs no such mask on the way if it can."""
    mask, earlier = matrix.graph.before_masking.get(matrix.name, (kept, matrix))
    return earlier if mask.name == kept.name else matrix
