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


def promoted_dtype(*values: jax.Array | np.dtype) -> np.dtype:
    """The common dtype of some arrays or dtypes, also where the caller has made promotion strict."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*(each if isinstance(each, np.dtype) else each.dtype for each in values))


def promoted(*arrays: jax.Array) -> list[jax.Array]:
    return [array.astype(promoted_dtype(*arrays)) for array in arrays]
