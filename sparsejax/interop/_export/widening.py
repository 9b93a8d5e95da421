"""Computes in a wider dtype where runtimes lack the operators for a narrow one, and rounds each result back."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sparsejax._core.jax_compat import Equation

_FLOATS = {jnp.dtype(each): jnp.dtype("float32") for each in ("bfloat16", "float16")}
_INTEGERS: dict[np.dtype, np.dtype]
_INTEGERS = {jnp.dtype(each): jnp.dtype("int32") for each in ("bool", "int8", "int16", "uint8", "uint16")}
_INTEGERS |= {jnp.dtype("uint32"): jnp.dtype("int64")}
_OF_ANY_DTYPE = {"convert_element_type", "bitcast_convert_type"}
_ON_BITS = {"and", "or", "xor", "not", "reduce_and", "reduce_or", "clz"}
_ON_BITS |= {"shift_left", "shift_right_logical", "shift_right_arithmetic"}
_MOVES = {"broadcast_in_dim", "concatenate", "gather", "reshape", "slice", "split", "squeeze", "stack", "transpose"}
_MOVES |= {"sort", "unstack"}


def is_needed(equation: Equation) -> bool:
    wider = _wider_dtypes(equation)
    made = equation.outvars if equation.primitive.name == "iota" else ()
    return any(each.aval.dtype in wider for each in (*equation.invars[_kept(equation) :], *made))


def widened(equation: Equation) -> Callable[..., Any]:
    """A function that has the equation's primitive between conversions."""
    wider, kept = _wider_dtypes(equation), _kept(equation)

    def run(*operands: jax.Array, **parameters: Any) -> list[jax.Array]:
        wide = [each.astype(wider.get(each.dtype, each.dtype)) for each in operands[kept:]]
        parameters |= {key: wider.get(each, each) for key, each in parameters.items() if isinstance(each, np.dtype)}
        results = jax.tree.leaves(equation.primitive.bind(*operands[:kept], *wide, **parameters))
        return [result.astype(each.aval.dtype) for result, each in zip(results, equation.outvars, strict=True)]

    return run


def _wider_dtypes(equation: Equation) -> dict[np.dtype, np.dtype]:
    name = equation.primitive.name
    return {} if name in _OF_ANY_DTYPE else _FLOATS if name in _ON_BITS | _MOVES else _FLOATS | _INTEGERS


def _kept(equation: Equation) -> int:
    """How many of the first operands stay as they are."""
    return int(equation.primitive.name == "select_n")
