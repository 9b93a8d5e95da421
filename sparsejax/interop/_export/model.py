"""From a function to a checked model, with names for its inputs and outputs."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from flax.errors import TraceContextError

from sparsejax import __version__
from sparsejax._core.jax_compat import Program
from sparsejax.backends.onnx._graph import OPSET, Graph, Value
from sparsejax.backends.onnx._support import Unsupported
from sparsejax.interop._export.guard import guarded
from sparsejax.interop._export.refusal import Refused
from sparsejax.interop._export.translator import Translator

_IR_VERSION = 10


def model_of(function: Callable[..., Any], examples: Sequence[Any]) -> onnx.ModelProto:
    arguments = _named_arguments(function, examples)
    types = [_input_type(name, leaf) for name, leaf in arguments]
    # A new function, since JAX would reuse an earlier trace of this one, with the weights that it had then.
    trace = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)
    try:
        traced, results = trace(*jax.tree.unflatten(jax.tree.structure(tuple(examples)), types))
    except TraceContextError as error:
        raise ValueError("function must not write to a model: call `model.eval()`, and use no `nnx.jit`") from error
    if not traced.out_avals:
        raise ValueError(f"function must return at least one array; got {results!r}")
    translator = Translator()
    graph = Graph(translator.call)
    names = _distinct([name for name, _ in arguments] + _output_names(results))
    inputs = [Value(graph, name, each.dtype, each.shape) for name, each in zip(names, types, strict=False)]
    try:
        outputs = guarded(graph, inputs, translator.run(graph, Program.of(traced).pruned(), inputs))
        finished = graph.finished("sparsejax", inputs, dict(zip(names[len(inputs) :], outputs, strict=True)))
    except Refused as refusal:
        raise ValueError(f"export_onnx cannot export {refusal}") from refusal.__cause__
    except Unsupported as lack:
        raise ValueError(f"export_onnx cannot export the inputs or outputs of this function: {lack}") from None
    model = onnx.helper.make_model(
        finished,
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
        producer_name="sparsejax",
        producer_version=__version__,
    )
    onnx.checker.check_model(model, full_check=True)
    return model


def _named_arguments(function: Callable[..., Any], examples: Sequence[Any]) -> list[tuple[str, Any]]:
    """The examples' leaves."""
    try:
        given = inspect.signature(function).bind(*examples).arguments
    except TypeError as error:
        raise TypeError(f"example_arrays do not fit the parameters of function: {error}") from None
    except ValueError:  # it has no signature
        given = {"input": examples}
    return [
        (_joined(name, path), leaf) for name, tree in given.items() for path, leaf in jax.tree.leaves_with_path(tree)
    ]


def _input_type(name: str, leaf: Any) -> jax.ShapeDtypeStruct:
    if not isinstance(leaf, np.ndarray | np.generic | jax.Array | jax.ShapeDtypeStruct):
        raise TypeError(f"example_arrays must be arrays, but the one for {name} is a {type(leaf).__name__}")
    if not any(jax.dtypes.issubdtype(leaf.dtype, kind) for kind in (np.bool_, np.integer, np.floating)):
        raise TypeError(f"example_arrays must hold bools, integers or floats, but the one for {name} is {leaf.dtype}")
    return jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype))


def _output_names(results: Any) -> list[str]:
    paths = [path for path, _ in jax.tree.leaves_with_path(results)]
    return [_joined("" if path and not hasattr(path[0], "idx") else "output", path) for path in paths]


def _joined(name: str, path: jax.tree_util.KeyPath) -> str:
    return "_".join(filter(None, (name, jax.tree_util.keystr(path, simple=True, separator="_")))) or "output"


def _distinct(names: Sequence[str]) -> list[str]:
    """Inputs and outputs share their names, so one that is taken gets `_out`."""
    result: list[str] = []
    for name in names:
        while name in result:
            name += "_out"
        result.append(name)
    return result
