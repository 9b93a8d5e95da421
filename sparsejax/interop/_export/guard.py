"""Makes a file fail in a runtime that narrows int64, as OpenVINO does. There it would pair the wrong sites."""

from collections.abc import Sequence

import numpy as np

from sparsejax.backends.onnx._graph import Graph, Value

_LABEL = "this_file_needs_exact_int64"  # a runtime names the node that fails


def guarded(graph: Graph, inputs: Sequence[Value], outputs: Sequence[Value]) -> Sequence[Value]:
    """The outputs, by way of a `Reshape` that fails unless a product of 60 bits comes out right."""
    # The product depends on an input, or it would be worked out exactly while the file loads.
    given = next((each for each in inputs if all(each.shape)), None)
    if given is None:
        return outputs
    factor = given.reshape(-1)[:1].astype(np.bool_).astype(np.int64) + (2**30 + 3)
    is_exact = (factor * factor // factor).combined("Equal", factor).astype(np.int64)
    shape = graph.add("Concat", graph.constant([3]) - is_exact, [-1], axis=0)
    (zeros,) = graph.add_many("Reshape", ([0, 0], shape), [], 1, _LABEL)
    zero = graph.add("ReduceMax", zeros).reshape(1)
    return [each.reshape(-1)[zero:].reshape(*each.shape).typed(each) if all(each.shape) else each for each in outputs]
