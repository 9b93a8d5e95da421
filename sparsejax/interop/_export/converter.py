"""Has jax2onnx write one equation of ordinary JAX. Every call into that package is here.

Its own entry point would trace with JAX and Flax patched, which leaves its primitives in `jit`'s caches. It also
rewrites patterns of several equations, not always soundly: the integers `(a + b) // 2` become a `Mean`. So it is shown
each equation alone.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir
from jax2onnx.converter.ir_context import IRContext
from jax2onnx.converter.lowering_dispatch import lower_equation_with_plugin
from jax2onnx.plugins.jax import lax as lax_plugins
from jax2onnx.plugins.plugin_system import PLUGIN_REGISTRY

from sparsejax._core.jax_compat import Equation, Var
from sparsejax.backends.onnx._graph import OPSET, Graph, Value, element_type
from sparsejax.interop._export.refusal import Refused

# What the tests compare with JAX. Of its other translations some are approximate, and some ignore a parameter.
TRUSTED = frozenset(
    """
    abs acos acosh add add_any and asin asinh atan atanh broadcast_in_dim cbrt ceil clamp concatenate
    conv_general_dilated copy cos cosh cumsum device_put eq erf erfc exp exp2 floor ge gt integer_pow iota
    is_finite le log logistic lt max min mul ne neg not optimization_barrier or pad pow reduce_and reduce_or reduce_prod
    reduce_sum reshape rev round rsqrt select_n sign sin sinh slice split sqrt square squeeze stop_gradient sub tan tanh
    transpose xor
    """.split()  # noqa: SIM905
)


def converted(equation: Equation) -> Callable[[Graph, Sequence[Value]], list[Value]]:
    """A function that adds the equation's nodes to a graph, on any operands of its types."""
    name = equation.primitive.name
    if name not in TRUSTED:
        raise Refused(f"`{name}`, which has no translation")
    # Shown a constant, the converter would store its broadcast in full.
    operands: list[Any] = [Var(each.aval) for each in equation.invars]
    results: list[Any] = [Var(each.aval) for each in equation.outvars]
    double = any(each.aval.dtype == np.float64 for each in (*operands, *results))
    context = IRContext(opset=OPSET, enable_double_precision=double, input_specs=[])
    try:
        inputs = [context.add_input_for_invar(each, index) for index, each in enumerate(operands)]
        alone = equation.replace(invars=operands, outvars=results)
        lower_equation_with_plugin(
            _plugins()[name], ctx=context, eqn=alone, primitive_name=name, eqn_index=0, source=""
        )
        outputs = [context.get_value_for_var(each) for each in results]
    except Exception as error:  # it refuses with errors of every kind
        raise Refused(f"`{name}`, on which jax2onnx says: {error}") from error
    steps = [(node, _attributes(name, node, context)) for node in context.builder.nodes]

    def write(graph: Graph, given: Sequence[Value]) -> list[Value]:
        values: dict[Any, Any] = {None: None} | dict(zip(inputs, given, strict=True))

        def read(value: Any) -> Any:
            return values[value] if value in values else graph.constant(value.const_value.numpy())

        for node, attributes in steps:
            if node.op_type == "Constant":
                made = [graph.constant(onnx.numpy_helper.to_array(attributes[0].t))]
            else:
                made = graph.add_many(node.op_type, list(map(read, node.inputs)), attributes, len(node.outputs))
            values |= zip(node.outputs, made, strict=True)
        wanted = [element_type(each.aval.dtype) for each in results]
        return [
            read(each) if each.dtype == to else graph.add("Cast", read(each), to=to)
            for each, to in zip(outputs, wanted, strict=True)
        ]

    return write


def _attributes(name: str, node: onnx_ir.Node, context: IRContext) -> list[onnx.AttributeProto]:
    late = onnx_ir.convenience.convert_attributes(context.get_node_attrs(node))
    attributes = {each.name: each for each in (*node.attributes.values(), *late)}.values()
    if node.domain or any(each.type == onnx_ir.AttributeType.GRAPH for each in attributes):
        raise Refused(f"`{name}`, for which jax2onnx writes a {node.op_type} node")
    return list(map(onnx_ir.serde.serialize_attribute, attributes))


@functools.cache
def _plugins() -> Mapping[str, Any]:
    """Those for `lax` alone. The others import Equinox and more, for primitives that only the patches make."""
    for module in pkgutil.iter_modules(lax_plugins.__path__):
        importlib.import_module(f"{lax_plugins.__name__}.{module.name}")
    return PLUGIN_REGISTRY
