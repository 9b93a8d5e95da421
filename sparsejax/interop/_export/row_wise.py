"""Runs an operation on a convolution's result as it lies, with its spare rows, if each row of it stands alone."""

import functools
from collections.abc import Sequence

from sparsejax._core.jax_compat import Equation
from sparsejax.backends.onnx._graph import Graph, Value
from sparsejax.backends.onnx._rows import lengthened, longer, shortened

_ELEMENTWISE = frozenset(
    """
    abs add convert_element_type div erf erfc exp ge gt integer_pow le logistic lt max min mul neg select_n sub tanh
    """.split()  # noqa: SIM905
)


def applies(equation: Equation, operands: Sequence[Value]) -> bool:
    name = equation.primitive.name
    is_row_wise = name in _ELEMENTWISE or (name == "concatenate" and equation.params["dimension"] == 1)
    return is_row_wise and any(longer(each) is not each for each in operands)


def written(graph: Graph, equation: Equation, operands: Sequence[Value]) -> list[Value]:
    rows, length = equation.outvars[0].aval.shape[0], max(longer(each).shape[0] for each in operands if each.shape)
    whole = [lengthened(each, length) if each.shape[:1] == (rows,) else each for each in operands]
    return [shortened(graph.call(functools.partial(equation.primitive.bind, **equation.params), *whole), rows)]
