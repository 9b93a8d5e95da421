"""Saves passes over the features, for the operations in which each row of a matrix stands alone."""

import functools
from collections.abc import Callable, Sequence

from sparsejax._core.jax_compat import Equation
from sparsejax.backends.onnx._graph import Graph, Value
from sparsejax.backends.onnx._rows import lengthened, longer, shortened, unmasked
from sparsejax.interop._export import widening

Writer = Callable[[Graph, Sequence[Value]], Sequence[Value]]
_ELEMENTWISE = frozenset(
    """
    abs add convert_element_type div erf erfc exp ge gt integer_pow le logistic lt max min mul neg select_n sub tanh
    """.split()  # noqa: SIM905
)


def applies(equation: Equation) -> bool:
    name = equation.primitive.name
    is_row_wise = name in _ELEMENTWISE or (name == "concatenate" and equation.params["dimension"] == 1)
    # What is widened comes here again, in a dtype that has the nodes.
    return is_row_wise and equation.outvars[0].aval.ndim == 2 and not widening.is_needed(equation)


def written(graph: Graph, equation: Equation, operands: Sequence[Value], plainly: Writer) -> list[Value]:
    """The result, which `plainly` would give too."""
    on = functools.partial(graph.call, functools.partial(equation.primitive.bind, **equation.params))
    rows = equation.outvars[0].aval.shape[0]
    tall = [each for each in operands if each.shape[:1] == (rows,)]  # the others are broadcast
    length = max((longer(each).shape[0] for each in tall), default=rows)
    if length > rows:
        return [shortened(on(*(lengthened(each, length) if each in tall else each for each in operands)), rows)]
    (result,) = plainly(graph, operands)
    # A mask that only guards a gradient is followed by the same one, which can then start from this instead.
    masks = [graph.before_masking[each.name][0] for each in operands if each.name in graph.before_masking]
    is_a_mask = equation.primitive.name == "select_n" and result.name in graph.before_masking
    if masks and not is_a_mask:
        graph.before_masking[result.name] = masks[0], on(*(unmasked(each, masks[0]) for each in operands))
    return [result]
