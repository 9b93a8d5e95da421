"""Runs a function's exported file in the newest onnxruntime and the oldest, and compares its results with JAX's."""

import jax
import jax.numpy as jnp
import numpy as np

from sparsejax import interop
from support.oracle import assert_close
from support.runtimes import elsewhere, in_onnxruntime


def graphs_of(graph):
    """The graph, and the bodies of all its loops."""
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            yield from graphs_of(attribute.g)


def running_in_both(file):
    """A function from the file's inputs, in order, to a list of its outputs for each version of onnxruntime."""
    assert {node.domain for graph in graphs_of(file.graph) for node in graph.node} == {""} and not file.functions
    names, stored = [each.name for each in file.graph.input], file.SerializeToString()

    def run(*arrays):
        inputs = dict(zip(names, map(np.asarray, jax.tree.leaves(arrays)), strict=True))
        return {"newest": in_onnxruntime(stored, inputs), "oldest": elsewhere(in_onnxruntime, stored, inputs)}

    return run


def running(file):
    """Likewise, to the one list on which they must agree."""
    in_both = running_in_both(file)

    def run(*arrays):
        results = in_both(*arrays)
        assert_same(results["oldest"], results["newest"])
        return results["newest"]

    return run


def exported(function, *examples):
    return running(interop.export_onnx(function, *examples))


def assert_same(results, expected, tolerance=None):
    """Integers, NaNs and infinities must be equal."""
    for result, wanted in zip(results, map(np.asarray, jax.tree.leaves(expected)), strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        close = np.isfinite(wanted) & jnp.issubdtype(wanted.dtype, jnp.floating)
        np.testing.assert_array_equal(result[~close], wanted[~close])
        if close.any():
            assert_close(result[close], wanted[close], tolerance)


def check_against_jax(function, *cases, tolerance=None):
    """Exports the function once, and runs both on each tuple of arguments."""
    run, jitted = exported(function, *cases[0]), jax.jit(function)
    for arguments in cases:
        assert_same(run(*arguments), jitted(*arguments), tolerance)
