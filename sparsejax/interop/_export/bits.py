"""Logic on bools and on the bits of integers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparsejax.backends.onnx._nodes import elementwise
from sparsejax.interop._export.rewrite import Rewrite


def _logic(op_type: str, *operands: jax.Array) -> jax.Array:
    return elementwise(op_type if operands[0].dtype == bool else f"Bitwise{op_type}", *operands)


def _width(operand: jax.Array) -> int:
    return jnp.iinfo(operand.dtype).bits


def _unsigned(operand: jax.Array) -> jax.Array:
    return operand.astype(f"uint{_width(operand)}")


def _shift(direction: str, operand: jax.Array, count: jax.Array) -> jax.Array:
    """ONNX shifts only what is unsigned, and by less than its width. A longer shift leaves 0."""
    width, bits = _width(operand), _unsigned(operand)
    bits = bits if width >= 32 else bits.astype(np.uint32)
    kept = -(_unsigned(count) < width).astype(np.int32)
    shifted = elementwise("BitShift", bits, count.astype(bits.dtype) & (width - 1), direction=direction)
    return lax.bitwise_and(shifted, kept.astype(bits.dtype)).astype(operand.dtype)


def _shift_arithmetic(operand: jax.Array, count: jax.Array) -> jax.Array:
    signs = -(operand.astype(f"int{_width(operand)}") < 0).astype(operand.dtype)
    return lax.bitwise_xor(_shift("RIGHT", operand ^ signs, count), signs)


def _leading_zeros(operand: jax.Array) -> jax.Array:
    bits = _unsigned(operand)
    powers = np.array([1 << bit for bit in range(_width(bits))], bits.dtype)
    return (bits[..., None] < lax.broadcast_to_rank(powers, bits.ndim + 1)).sum(-1, np.int32).astype(operand.dtype)


REWRITES: dict[str, Rewrite] = {
    **{each.lower(): functools.partial(_logic, each) for each in ("And", "Or", "Xor", "Not")},
    "shift_left": functools.partial(_shift, "LEFT"),
    "shift_right_logical": functools.partial(_shift, "RIGHT"),
    "shift_right_arithmetic": _shift_arithmetic,
    "clz": _leading_zeros,
}
