"""Arithmetic in which ONNX is not JAX: on bits, on NaN, and at the ends of a dtype's range."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparsejax.backends._backend import Declined
from sparsejax.backends.onnx._graph import element_type
from sparsejax.backends.onnx._nodes import entries, node
from sparsejax.interop._export.refusal import Refused


def _is_float(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def _is_negative(array: jax.Array) -> jax.Array:
    return (array < 0) | (1 / array < 0)  # -0 too


def _binary(op_type: str, left: jax.Array, right: jax.Array, **attributes: Any) -> jax.Array:
    return node(op_type, np.broadcast_shapes(left.shape, right.shape), left.dtype, left, right, **attributes)


def _convert(operand: jax.Array, *, new_dtype: np.dtype, **_: object) -> jax.Array:
    """A float that no integer of the dtype holds saturates, and NaN becomes 0."""

    def cast(array: jax.Array) -> jax.Array:
        return node("Cast", array.shape, new_dtype, array, to=element_type(new_dtype))

    if operand.dtype == new_dtype:
        return operand
    if not (_is_float(operand) and jnp.issubdtype(new_dtype, jnp.integer)):
        return cast(operand)
    limits, wide = jnp.iinfo(new_dtype), operand.astype(np.float64 if operand.dtype == np.float64 else np.float32)
    too_great = wide >= float(limits.max + 1)
    within = jnp.where(too_great | jnp.isnan(wide), 0, jnp.maximum(wide, float(limits.min)))
    return jnp.where(too_great, np.array(limits.max, new_dtype), cast(within))


def _bitcast(operand: jax.Array, *, new_dtype: np.dtype) -> jax.Array:
    if operand.dtype == new_dtype:
        return operand
    if operand.dtype.itemsize == new_dtype.itemsize and not _is_float(operand):
        if jnp.issubdtype(new_dtype, jnp.integer):
            return operand.astype(new_dtype)
        if new_dtype == np.float32:
            return _float_of_bits(operand.astype(np.int32))
    if operand.dtype == np.float32 and new_dtype in (np.int32, np.uint32):
        return _bits_of_float(operand).astype(new_dtype)
    raise Refused(f"`bitcast_convert_type` from {operand.dtype} to {new_dtype}")


_FRACTION_BITS, _NOT_FINITE = 23, 255
_STEPS = 2.0 ** (np.maximum(np.arange(_NOT_FINITE + 1), 1) - 150)  # between the float32s of each exponent


def _float_of_bits(bits: jax.Array) -> jax.Array:
    exponent, fraction = jnp.divmod(bits & (2**31 - 1), 2**_FRACTION_BITS)
    steps = jnp.where(exponent > 0, fraction + 2**_FRACTION_BITS, fraction).astype(np.float32)
    size = steps * entries(jnp.asarray(_STEPS, np.float32), exponent)
    size = jnp.where((exponent == _NOT_FINITE) & (fraction > 0), np.nan, size)
    return size * jnp.where(bits < 0, np.float32(-1), np.float32(1))


def _bits_of_float(value: jax.Array) -> jax.Array:
    """Every NaN gives the bits of the usual one."""
    size = jnp.where(jnp.isnan(value), 1.5 * 2.0**128, jnp.minimum(abs(value).astype(np.float64), 2.0**128))
    exponent = jnp.ones(value.shape, np.int32)
    for step in 1 << np.arange(8, dtype=np.int32)[::-1]:
        trial = jnp.minimum(exponent + step, _NOT_FINITE)
        exponent = jnp.where(size >= entries(jnp.asarray(_STEPS * 2**_FRACTION_BITS), trial), trial, exponent)
    bits = (exponent - 1) * 2**_FRACTION_BITS + (size / entries(jnp.asarray(_STEPS), exponent)).astype(np.int32)
    return jnp.where(_is_negative(value), bits | np.int32(-(2**31)), bits)


def _unsigned(operand: jax.Array) -> jax.Array:
    return operand.astype(f"uint{8 * operand.dtype.itemsize}")


def _shift(direction: str, operand: jax.Array, count: jax.Array) -> jax.Array:
    """ONNX shifts only what is unsigned, and by less than its width. A longer shift leaves 0."""
    width, bits = 8 * operand.dtype.itemsize, _unsigned(operand)
    bits = bits if width >= 32 else bits.astype(np.uint32)
    kept = -(_unsigned(count) < width).astype(np.int32)
    shifted = _binary("BitShift", bits, count.astype(bits.dtype) & (width - 1), direction=direction)
    return _binary("BitwiseAnd", shifted, kept.astype(bits.dtype)).astype(operand.dtype)


def _shift_arithmetic(operand: jax.Array, count: jax.Array) -> jax.Array:
    signs = -(operand.astype(f"int{8 * operand.dtype.itemsize}") < 0).astype(operand.dtype)
    return _binary("BitwiseXor", _shift("RIGHT", operand ^ signs, count), signs)


def _leading_zeros(operand: jax.Array) -> jax.Array:
    bits = _unsigned(operand)
    powers = np.array([1 << bit for bit in range(8 * bits.dtype.itemsize)], bits.dtype)
    return (bits[..., None] < lax.broadcast_to_rank(powers, bits.ndim + 1)).sum(-1, np.int32).astype(operand.dtype)


def _divide(dividend: jax.Array, divisor: jax.Array) -> jax.Array:
    """An integer division by 0, or of the least integer by -1, would stop the runtime."""
    if _is_float(dividend):
        return _binary("Div", dividend, divisor)
    zero, minus_one = ((divisor == np.array(each).astype(divisor.dtype)).astype(divisor.dtype) for each in (0, -1))
    minus_one *= int(jnp.issubdtype(divisor.dtype, jnp.signedinteger))
    quotient = _binary("Div", dividend, divisor + zero + 2 * minus_one)
    return _binary("Sub", _binary("Mul", quotient, 1 - zero - 2 * minus_one), zero)


def _remainder(dividend: jax.Array, divisor: jax.Array) -> jax.Array:
    if _is_float(dividend):
        return _binary("Mod", dividend, divisor, fmod=1)
    return lax.sub(dividend, lax.mul(_divide(dividend, divisor), divisor))


def _log1p(operand: jax.Array, **_: object) -> jax.Array:
    """The quotient makes up for the rounding of the sum."""
    total = 1 + operand
    return jnp.where((total == 1) | (total == np.inf), operand, jnp.log(total) * (operand / (total - 1)))


def _expm1(operand: jax.Array, **_: object) -> jax.Array:
    half = jnp.tanh(operand / 2)
    return jnp.where(abs(operand) < 1, 2 * half / (1 - half), jnp.exp(operand) - 1)


def _atan2(y: jax.Array, x: jax.Array) -> jax.Array:
    slope = jnp.where(abs(y) == abs(x), (y != 0).astype(y.dtype), abs(y / x))  # not 0 / 0 or inf / inf
    angle = jnp.where(_is_negative(x), np.pi - jnp.arctan(slope), jnp.arctan(slope))
    return jnp.where(_is_negative(y), -angle, angle)


def _round(operand: jax.Array, *, rounding_method: lax.RoundingMethod) -> jax.Array:
    """`Round` takes halves to the even side."""
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        raise Declined
    return jnp.where(abs(operand - jnp.round(operand)) == 0.5, operand + jnp.sign(operand) / 2, jnp.round(operand))


def _integer_sum(operand: jax.Array, *, axes: Sequence[int], **_: object) -> jax.Array:
    """onnxruntime reduces integers as float64, which rounds and does not wrap."""
    if _is_float(operand):
        raise Declined
    ones = jnp.ones([operand.shape[axis] for axis in axes], operand.dtype)
    return lax.dot_general(operand, ones, ((axes, range(len(axes))), ((), ())))


def _integer_product(operand: jax.Array, *, axes: Sequence[int], **_: object) -> jax.Array:
    """Likewise."""
    if _is_float(operand) or not operand.size:
        raise Declined
    for axis in sorted(axes, reverse=True):
        operand = lax.index_in_dim(lax.cumprod(operand, axis), -1, axis, keepdims=False)
    return operand


def _only_of_bools(name: str, operand: jax.Array, **_: object) -> jax.Array:
    """The converter would take integers for truth values."""
    raise Declined if operand.dtype == bool else Refused(f"`{name}` on the bits of {operand.dtype}")


def _reduce_extreme(op_type: str, operand: jax.Array, *, axes: Sequence[int], **_: object) -> jax.Array:
    """The operator may pass over a NaN."""
    shape = tuple(size for axis, size in enumerate(operand.shape) if axis not in axes)
    result = node(op_type, shape, operand.dtype, operand, np.array(axes, np.int64), keepdims=0)
    return jnp.where(jnp.isnan(operand).any(axes), np.nan, result) if _is_float(operand) else result


def _place_of_extreme(op_type: str, operand: jax.Array, *, axes: Sequence[int], index_dtype: np.dtype) -> jax.Array:
    """A NaN counts as the extreme."""
    (axis,) = axes
    place = node(op_type, operand.shape[:axis] + operand.shape[axis + 1 :], np.int64, operand, axis=axis, keepdims=0)
    if _is_float(operand):
        place = jnp.where(jnp.isnan(operand).any(axis), jnp.isnan(operand).argmax(axis), place)
    return place.astype(index_dtype)


def _running(combine: Callable[..., jax.Array], operand: jax.Array, *, axis: int, reverse: bool) -> jax.Array:
    """The converter goes through floats, or looks at all pairs."""
    rows, step = jnp.moveaxis(jnp.flip(operand, axis) if reverse else operand, axis, 0), 1
    while step < len(rows):
        rows, step = jnp.concatenate([rows[:step], combine(rows[:-step], rows[step:])]), 2 * step
    return jnp.moveaxis(rows[::-1] if reverse else rows, 0, axis)


REWRITES: dict[str, Callable[..., Any]] = {
    "name": lambda operand, **_: operand,  # for `jax.checkpoint`
    "convert_element_type": _convert,
    "bitcast_convert_type": _bitcast,
    "shift_left": functools.partial(_shift, "LEFT"),
    "shift_right_logical": functools.partial(_shift, "RIGHT"),
    "shift_right_arithmetic": _shift_arithmetic,
    "clz": _leading_zeros,
    "div": _divide,
    "rem": _remainder,
    "log1p": _log1p,
    "expm1": _expm1,
    "log2": lambda operand, **_: jnp.log(operand) / math.log(2),
    "one_minus_square": lambda operand: (1 + operand) * (1 - operand),
    "atan2": _atan2,
    "round": _round,
    "reduce_and": functools.partial(_only_of_bools, "reduce_and"),
    "reduce_or": functools.partial(_only_of_bools, "reduce_or"),
    "reduce_sum": _integer_sum,
    "reduce_prod": _integer_product,
    "reduce_max": functools.partial(_reduce_extreme, "ReduceMax"),
    "reduce_min": functools.partial(_reduce_extreme, "ReduceMin"),
    "argmax": functools.partial(_place_of_extreme, "ArgMax"),
    "argmin": functools.partial(_place_of_extreme, "ArgMin"),
    "cummax": functools.partial(_running, lax.max),
    "cummin": functools.partial(_running, lax.min),
    "cumprod": functools.partial(_running, lax.mul),
}
