"""Runs a function's exported file in onnxruntime, and compares its results with JAX's."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime

from sparsejax import interop
from support.oracle import assert_close


def graphs_of(graph):
    """The graph, and the bodies of all its loops."""
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            yield from graphs_of(attribute.g)


def running(file):
    """A function from the file's inputs, in order, to a list of its outputs."""
    onnx.checker.check_model(file, full_check=True)
    assert {node.domain for graph in graphs_of(file.graph) for node in graph.node} == {""} and not file.functions
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 2, 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(file.SerializeToString(), options)
    names = [each.name for each in file.graph.input]
    return lambda *arrays: session.run(None, dict(zip(names, map(np.asarray, jax.tree.leaves(arrays)), strict=True)))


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
