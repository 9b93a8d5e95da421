"""Goes through a jaxpr, and has each equation written as ONNX nodes."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from sparsejax._core import jax_compat
from sparsejax._core.jax_compat import Equation, Program
from sparsejax._kernels.kernel import KERNELS
from sparsejax.backends.onnx import BACKEND
from sparsejax.backends.onnx._graph import Graph, Value
from sparsejax.backends.onnx._nodes import NODES
from sparsejax.backends.onnx._support import STORABLE, Unsupported
from sparsejax.interop._export import control_flow, row_wise, widening
from sparsejax.interop._export.refusal import Refused
from sparsejax.interop._export.row_wise import Writer
from sparsejax.interop._export.table import REWRITES


class Translator:
    def __init__(self) -> None:
        self._writers: dict[Hashable, Writer] = {}

    def call(self, graph: Graph, function: Callable[..., Any], *operands: Any) -> Any:
        """`Graph.call`."""
        program, results = _traced(function, operands)
        return jax.tree.unflatten(jax.tree.structure(results), self.run(graph, program, jax.tree.leaves(operands)))

    def run(self, graph: Graph, program: Program, operands: Sequence[Value]) -> list[Value]:
        jaxpr = program.jaxpr
        values = dict(zip(jaxpr.invars, operands, strict=True))
        constants = dict(zip(jaxpr.constvars, program.constants, strict=True))

        def read(variable: Any) -> Value:
            is_literal = jax_compat.is_literal(variable)
            if not is_literal and variable in values:
                return values[variable]
            _check_dtypes("a constant", [variable])
            return graph.constant(np.asarray(variable.val if is_literal else constants[variable], variable.aval.dtype))

        for equation in jaxpr.eqns:
            _check_dtypes(f"`{equation.primitive.name}`", [*equation.invars, *equation.outvars])
            try:
                results = self._write(graph, equation, list(map(read, equation.invars)))
            except Unsupported as lack:
                if equation.primitive is NODES:  # the primitive that asked for these is the one to name
                    raise
                raise Refused(f"`{equation.primitive.name}`, since {lack}") from None
            values |= {each: result.typed(each.aval) for each, result in zip(equation.outvars, results, strict=True)}
        return list(map(read, jaxpr.outvars))

    def _write(self, graph: Graph, equation: Equation, operands: Sequence[Value]) -> Sequence[Value]:
        name, parameters = equation.primitive.name, equation.params
        types = [each.aval for each in equation.outvars]
        if types and not any(each.size for each in types):
            return [graph.constant(np.zeros(each.shape, each.dtype)) for each in types]
        if equation.primitive is NODES:
            return parameters["build"](graph, *operands)
        if name in control_flow.WRITERS:
            return control_flow.WRITERS[name](functools.partial(self.run, graph), graph, operands, types, **parameters)
        plainly = functools.partial(self._write_plainly, equation)
        if row_wise.applies(equation):
            return row_wise.written(graph, equation, operands, plainly)
        return plainly(graph, operands)

    def _write_plainly(self, equation: Equation, graph: Graph, operands: Sequence[Value]) -> Sequence[Value]:
        name = equation.primitive.name
        key = name, tuple(equation.params.items()), tuple((each.shape, each.dtype) for each in operands)
        if key not in self._writers:
            self._writers[key] = self._writer(equation, operands)
        try:
            return self._writers[key](graph, operands)
        except Refused as refusal:
            if name not in KERNELS:
                raise
            raise Refused(f"the kernel `{KERNELS[name].name}`, for its {refusal}") from refusal.__cause__

    def _writer(self, equation: Equation, operands: Sequence[Value]) -> Writer:
        name = equation.primitive.name
        function: Callable[..., Any] | None = jax_compat.expansion(equation)
        if name in KERNELS:
            function = functools.partial(KERNELS[name].exported_by, BACKEND)
        elif function is None:
            if name not in REWRITES:
                raise Refused(f"`{name}`, which has no translation")
            function = widening.widened(equation) if widening.is_needed(equation) else REWRITES[name]
        program = _traced(functools.partial(function, **equation.params), operands)[0]
        if _types(program.jaxpr.outvars) != _types(equation.outvars):
            raise Refused(f"`{name}` with the parameters {equation.params}")
        return lambda graph, operands: self.run(graph, program, operands)


def _traced(function: Callable[..., Any], operands: Sequence[Any]) -> tuple[Program, Any]:
    """The library's own functions are traced with 64-bit dtypes, which ONNX has whatever JAX's setting."""
    types = jax.tree.map(lambda value: jax.ShapeDtypeStruct(value.shape, value.dtype), tuple(operands))
    with jax.enable_x64():
        jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*types)
        return Program.of(jaxpr).pruned(), results


def _types(variables: Sequence[Any]) -> list[tuple[tuple[int, ...], np.dtype]]:
    return [(each.aval.shape, each.aval.dtype) for each in variables]


def _check_dtypes(what: str, variables: Sequence[Any]) -> None:
    for variable in variables:
        if getattr(variable.aval, "dtype", None) not in STORABLE:
            raise Refused(f"{what} of {variable.aval}: the file cannot hold such an array")
