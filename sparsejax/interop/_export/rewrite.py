"""What the table of primitives holds."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from sparsejax.backends.onnx._nodes import elementwise

# Takes a primitive's operands and parameters, and computes its results by ONNX nodes or by simpler primitives.
Rewrite = Callable[..., jax.Array | Sequence[jax.Array]]
Function = Callable[..., jax.Array]


def operator(op_type: str) -> Function:
    """For a primitive that an elementwise operator computes as it is."""
    return lambda *operands, **_: elementwise(op_type, *operands)


def is_float(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def has_sign_bit(array: jax.Array) -> jax.Array:
    """Of floats. ONNX cannot read that of a NaN, which counts as positive."""
    return (array < 0) | (1 / array < 0)


def with_sign_of(signed: jax.Array, size: jax.Array) -> jax.Array:
    return size * (1 - 2 * has_sign_bit(signed).astype(size.dtype))


def polynomial(coefficients: Sequence[float], x: jax.Array) -> jax.Array:
    """The coefficients begin with the constant."""
    total = coefficients[-1] * x
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]
