"""Comparisons, and the greater or lesser of two."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparsejax.backends.onnx._nodes import elementwise
from sparsejax.interop._export.rewrite import Rewrite, has_sign_bit

_compare = functools.partial(elementwise, dtype=np.bool_)


def as_signed(array: jax.Array) -> jax.Array:
    """Numbers in the same order, for the operators that take no uint64."""
    return (array ^ np.uint64(2**63)).astype(np.int64) if array.dtype == np.uint64 else array


def _extreme(op_type: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """Up to 1.31, onnxruntime's operators misorder two int64 that first differ in bit 31."""
    if left.dtype != np.int64:
        return elementwise(op_type, left, right)
    return jnp.where(left < right, *((right, left) if op_type == "Max" else (left, right)))


def _sorts_before(left: jax.Array, right: jax.Array) -> jax.Array:
    """As `jnp.searchsorted` compares floats: -0 comes before 0, and NaN last."""
    is_lesser_zero = (left == right) & has_sign_bit(left) & ~has_sign_bit(right)
    return (left < right) | is_lesser_zero | (jnp.isnan(right) & ~jnp.isnan(left))


REWRITES: dict[str, Rewrite] = {
    "eq": functools.partial(_compare, "Equal"),
    "ne": lambda left, right: ~_compare("Equal", left, right),
    "lt": functools.partial(_compare, "Less"),
    "le": functools.partial(_compare, "LessOrEqual"),
    "gt": functools.partial(_compare, "Greater"),
    "ge": functools.partial(_compare, "GreaterOrEqual"),
    "lt_to": _sorts_before,
    "le_to": lambda left, right: ~_sorts_before(right, left),
    "eq_to": lambda left, right: ~(_sorts_before(left, right) | _sorts_before(right, left)),
    "is_finite": lambda operand: abs(operand) < np.inf,
    "max": functools.partial(_extreme, "Max"),
    "min": functools.partial(_extreme, "Min"),
    "clamp": lambda least, operand, greatest: lax.min(lax.max(operand, least), greatest),
}
