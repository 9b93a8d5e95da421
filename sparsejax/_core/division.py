"""Division that rounds as NumPy's does, for quotients that decide a voxel, a tap or an int8 code."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sparsejax._core.tracing import numpy_for


def quotient(dividend: Any, divisor: Any) -> Any:
    """Of float arrays of one shape and dtype. NumPy's stay on the host."""
    return _rounded_once(dividend, divisor) if numpy_for(dividend, divisor) is jnp else dividend / divisor


@jax.custom_jvp
def _rounded_once(dividend: jax.Array, divisor: jax.Array) -> jax.Array:
    return lax.platform_dependent(dividend, divisor, cuda=_in_float64, default=_as_written)


@_rounded_once.defjvp
def _rounded_once_jvp(operands: tuple[Any, Any], changes: tuple[Any, Any]) -> tuple[jax.Array, jax.Array]:
    result = _rounded_once(*operands)
    return result, (changes[0] - result * changes[1]) / operands[1]


def _as_written(dividend: jax.Array, divisor: jax.Array) -> jax.Array:
    """Without the barrier XLA multiplies by the reciprocal."""
    return lax.div(*lax.optimization_barrier((dividend, divisor)))


def _in_float64(dividend: jax.Array, divisor: jax.Array) -> jax.Array:
    """A GPU's float32 division may be two steps off. With twice the digits, rounding again does no harm."""
    with jax.enable_x64():
        return _as_written(dividend.astype(jnp.float64), divisor.astype(jnp.float64)).astype(dividend.dtype)
