"""Computes in a wider dtype where runtimes lack the operators for a narrow one, and rounds each result back."""

import jax
import jax.numpy as jnp
import numpy as np

from sparsejax._core.jax_compat import Equation
from sparsejax.backends.onnx._support import ONLY_CAST
from sparsejax.interop._export.rewrite import Rewrite

Wider = dict[np.dtype, np.dtype]
_FLOATS: Wider = {
    each: np.dtype(np.float32)
    for each in (jnp.dtype("bfloat16"), jnp.dtype("float16"), *ONLY_CAST)
    if jnp.issubdtype(each, jnp.floating)
}
_NIBBLES: Wider = {each: np.dtype(np.int32) for each in ONLY_CAST - _FLOATS.keys()}
_INTEGERS: Wider = {np.dtype(each): np.dtype(np.int32) for each in ("bool", "int8", "int16", "uint8", "uint16")}
_INTEGERS |= {np.dtype(np.uint32): np.dtype(np.int64)}

_CASTS = {"convert_element_type", "bitcast_convert_type"}
_CAST_FIRST = {"mul", "pow"}  # if their operands have other dtypes than their result
# The results of these depend on an integer's width.
_BY_WIDTH = {"shift_left", "shift_right_logical", "shift_right_arithmetic", "clz", "reduce_and", "reduce_or"}
_BY_WIDTH |= {"reduce_window_max", "reduce_window_min"}
# Runtimes have these for bools and for integers of a byte or more.
_LOGIC = {"and", "or", "xor", "not"}
_MOVES = {"broadcast_in_dim", "concatenate", "gather", "reshape", "slice", "split", "squeeze", "stack", "transpose"}
_MOVES |= {"sort", "unstack"}


def is_needed(equation: Equation) -> bool:
    """Empty operands do not count: the greatest of no numbers is the least of their own dtype."""
    dtypes = [each.aval.dtype for each in equation.invars[_kept(equation) :] if each.aval.size]
    dtypes += [each for each in equation.params.values() if isinstance(each, np.dtype)]
    return not _wider_dtypes(equation).keys().isdisjoint(dtypes)


def widened(equation: Equation) -> Rewrite:
    """A function that has the equation's primitive between conversions."""
    wider, kept = _wider_dtypes(equation), _kept(equation)

    def run(*operands: jax.Array, **parameters: object) -> list[jax.Array]:
        wide = [each.astype(wider.get(each.dtype, each.dtype)) for each in operands[kept:]]
        parameters |= {key: wider.get(each, each) for key, each in parameters.items() if isinstance(each, np.dtype)}
        results = jax.tree.leaves(equation.primitive.bind(*operands[:kept], *wide, **parameters))
        return [result.astype(each.aval.dtype) for result, each in zip(results, equation.outvars, strict=True)]

    return run


def _wider_dtypes(equation: Equation) -> Wider:
    name, dtypes = equation.primitive.name, {each.aval.dtype for each in (*equation.invars, *equation.outvars)}
    if name in _CASTS or (name in _CAST_FIRST and len(dtypes) > 1):
        return {}
    if name in _BY_WIDTH:
        return _FLOATS
    return _FLOATS | _NIBBLES if name in _LOGIC | _MOVES else _FLOATS | _NIBBLES | _INTEGERS


def _kept(equation: Equation) -> int:
    """How many of the first operands stay as they are."""
    return int(equation.primitive.name == "select_n")
