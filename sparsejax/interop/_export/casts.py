"""Conversions between dtypes, of values and of bits."""

import jax
import jax.numpy as jnp
import numpy as np

from sparsejax.backends.onnx._graph import element_type
from sparsejax.backends.onnx._nodes import elementwise, entries
from sparsejax.interop._export.refusal import Refused
from sparsejax.interop._export.rewrite import Rewrite, has_sign_bit, is_float

_PAST_E5M2 = (57344 + 2**16) / 2  # halfway from its largest number to the next power of two


def _cast(array: jax.Array, dtype: np.dtype) -> jax.Array:
    if dtype == jnp.float8_e5m2:  # onnxruntime gives NaN for what should round up to infinity
        array = array.astype(np.float32)
        array = jnp.where(abs(array) >= _PAST_E5M2, array * np.inf, array)
    is_float8 = dtype.name.startswith("float8")  # ONNX would give its largest number where JAX overflows
    return elementwise("Cast", array, dtype=dtype, to=element_type(dtype), **({"saturate": 0} if is_float8 else {}))


def _convert(operand: jax.Array, *, new_dtype: np.dtype, **_: object) -> jax.Array:
    """A float that no integer of the dtype holds saturates, and NaN becomes 0."""
    if operand.dtype == new_dtype:
        return operand
    if not (is_float(operand) and jnp.issubdtype(new_dtype, jnp.integer)):
        return _cast(operand, new_dtype)
    limits, wide = jnp.iinfo(new_dtype), operand.astype(np.float64 if operand.dtype == np.float64 else np.float32)
    too_great = wide >= float(limits.max + 1)
    within = jnp.where(too_great | jnp.isnan(wide), 0, jnp.maximum(wide, float(limits.min)))
    if limits.bits < 8:  # ONNX rounds to the nearest of these
        within = within.astype(np.int32)
    return jnp.where(too_great, np.array(limits.max, new_dtype), _cast(within, new_dtype))


def _bitcast(operand: jax.Array, *, new_dtype: np.dtype) -> jax.Array:
    if operand.dtype == new_dtype:
        return operand
    if not is_float(operand) and jax.dtypes.itemsize_bits(operand.dtype) == jax.dtypes.itemsize_bits(new_dtype):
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
    return jnp.where(has_sign_bit(value), bits | np.int32(-(2**31)), bits)


REWRITES: dict[str, Rewrite] = {"convert_element_type": _convert, "bitcast_convert_type": _bitcast}
