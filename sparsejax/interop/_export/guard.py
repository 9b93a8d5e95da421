"""Keeps a file from giving plausible numbers in a runtime that narrows int64, where it would pair the wrong sites.

OpenVINO is one. A node that fails would not do, since on one thread it swallows the error and returns leftover memory.
"""

from collections.abc import Sequence

import jax
import numpy as np

from sparsejax.backends.onnx._graph import Graph, Value
from sparsejax.interop._export.rewrite import is_float


def guarded(graph: Graph, inputs: Sequence[Value], outputs: Sequence[Value]) -> list[Value]:
    """The outputs, or NaN, false and -1 in their place unless a product of 60 bits comes out right."""
    # The product depends on an input if there is one, or it would be worked out exactly while the file loads.
    given = next((each for each in inputs if all(each.shape)), graph.constant([0]))
    factor = given.reshape(-1)[:1].astype(np.bool_).astype(np.int64) + (2**30 + 3)
    is_exact = (factor * factor // factor).combined("Equal", factor)
    # OpenVINO lacks these two operators, and so refuses the file as it reads it.
    is_exact = graph.add("OptionalGetElement", graph.add("Optional", is_exact))
    one_or_nan = graph.add("Where", is_exact, np.float32(1), np.float32(np.nan)).reshape().shaped()
    return [graph.call(_scaled, one_or_nan, each) for each in outputs]


def _scaled(one_or_nan: jax.Array, output: jax.Array) -> jax.Array:
    if is_float(output):
        return output * one_or_nan.astype(output.dtype)
    is_exact = one_or_nan == 1
    return output & is_exact if output.dtype == bool else output | (is_exact.astype(np.int32) - 1).astype(output.dtype)
