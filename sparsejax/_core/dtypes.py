"""Which dtype a computation uses."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def accumulator_dtype(dtype: DTypeLike) -> np.dtype:
    """What numbers of this dtype are summed in: int32, float32 or float64."""
    if jnp.issubdtype(dtype, jnp.integer):
        return np.dtype(jnp.int32)
    return np.dtype(jnp.float64 if np.dtype(dtype) == jnp.float64 else jnp.float32)


def promoted(*arrays: jax.Array) -> list[jax.Array]:
    """The arrays in their common dtype, also where the caller has made promotion strict."""
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*(array.dtype for array in arrays))
    return [array.astype(dtype) for array in arrays]
