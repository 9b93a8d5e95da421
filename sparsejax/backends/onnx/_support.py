"""The dtypes in which onnxruntime 1.24 has each operator. A file with any other node is valid, but does not load."""

import jax.numpy as jnp
import numpy as np


class Unsupported(Exception):
    """Its message names an operator and a dtype."""


def _dtypes(names: str) -> frozenset[np.dtype]:
    return frozenset(map(jnp.dtype, names.split()))


_FLOATS = _dtypes("float32 float64")
_NUMBERS = _FLOATS | _dtypes("int32 int64")
_ARITHMETIC = _NUMBERS | _dtypes("int8 int16 uint8 uint16 uint32 uint64")
_MOVABLE = _ARITHMETIC | _dtypes("bool float16 bfloat16")
ONLY_CAST = _dtypes("int4 uint4 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz")
STORABLE = _MOVABLE | ONLY_CAST

_OPERATORS = {
    "Acos Acosh Asin Asinh Atan Atanh Conv ConvTranspose Cos Cosh Erf Sinh Tan": _dtypes("float32"),
    "Ceil Exp Floor IsNaN Log Reciprocal Round Sin Softmax Sqrt Tanh": _FLOATS,
    "ArgMax ArgMin CumSum Neg Pow Range ReduceLogSumExp ReduceProd ReduceSum Sign TopK": _NUMBERS,
    "ReduceMax ReduceMin Where": _NUMBERS | _dtypes("uint8"),
    "Clip MatMul Max Min": _NUMBERS | _dtypes("uint32 uint64"),
    "Abs Add Div Greater GreaterOrEqual Less LessOrEqual Mod Mul Sub": _ARITHMETIC,
    "BitwiseAnd BitwiseNot BitwiseOr BitwiseXor": _ARITHMETIC - _FLOATS,
    "BitShift": _dtypes("uint32 uint64"),
    "And NonZero Not Or Xor": _dtypes("bool"),
    "Equal Expand Tile": _ARITHMETIC | _dtypes("bool"),
    "Pad": _NUMBERS | _dtypes("bool int8 uint8 uint32 uint64"),
    "Concat Gather GatherElements Identity Optional OptionalGetElement Reshape": _MOVABLE,
    "ScatterElements ScatterND Slice Split Squeeze Transpose Unsqueeze": _MOVABLE,
    "Cast Shape": STORABLE,
}
_DTYPES = {op_type: dtypes for op_types, dtypes in _OPERATORS.items() for op_type in op_types.split()}


def is_supported(op_type: str, dtype: np.dtype) -> bool:
    return dtype in _DTYPES[op_type]


def check_supported(op_type: str, dtype: np.dtype) -> None:
    if not is_supported(op_type, dtype):
        raise Unsupported(f"onnxruntime has no {op_type} of {dtype}")
