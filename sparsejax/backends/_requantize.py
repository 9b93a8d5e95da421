"""From int32 sums to int8 codes. `native/csrc/kernels/integer_conv.h` has the same arithmetic.

It only multiplies, and clips before each addition, so no compiler can fuse or approximate its way to other bits.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

ACTIVATIONS = ("identity", "relu", "h_swish")
FINISHES = (*ACTIVATIONS, "sums")  # in the order of native/csrc/kernels/interface.h
_LIMITS = np.iinfo(np.int32)
_UNDER_A_HALF = np.nextafter(np.float32(0.5), np.float32(0))


def result_dtype(finish: str) -> np.dtype:
    return np.dtype(np.int32 if finish == "sums" else np.int8)


def requantize_rows(sums: jax.Array, bias: jax.Array, factors: jax.Array, active: jax.Array, finish: str) -> jax.Array:
    """A whole result, from `sums [M, O]`, `bias [O]` and `factors [2, O]`, with zeros outside `active [M]`."""
    return jnp.where(active[:, None], requantize(sums, bias[None], factors[:1], factors[1:], finish), 0)


def requantize(sums: jax.Array, bias: jax.Array, to_real: jax.Array, to_code: jax.Array, finish: str) -> jax.Array:
    """`sums [M, O]`, with a bias and two float32 factors, each `[1, O]`."""
    least, greatest = _LIMITS.min - jnp.minimum(bias, 0), _LIMITS.max - jnp.maximum(bias, 0)
    sums = jnp.minimum(jnp.maximum(sums, least), greatest) + bias
    if finish == "sums":
        return sums
    total = sums.astype(jnp.float32)
    value = total * to_code
    if finish == "h_swish":
        value = value * (jnp.clip(total * to_real, -3, 3) + 3) * np.float32(1 / 6)
    value = jnp.clip(value, 0 if finish == "relu" else -128, 127)
    # Truncating after this step rounds half away from zero.
    nudged = value + jnp.where(value < 0, -_UNDER_A_HALF, _UNDER_A_HALF)
    return lax.convert_element_type(nudged, jnp.int32).astype(jnp.int8)
