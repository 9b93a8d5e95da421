"""The one rule for numbers that come in: each is used exactly or refused by name, alike with and without `jit`.

With x64 off, JAX narrows a 64-bit NumPy array without a word, and wraps its integers. So none reaches JAX as it is:

- an index or coordinate saturates, and so stays out of range;
- a position is worked on in float64;
- a score is replaced by its rank;
- a feature must fit, though a float may round to float32, as everywhere in JAX.

The arguments of the caller's own `jit` are narrowed before they get here.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sparsejax._core.tracing import numpy_for

Array = jax.Array | np.ndarray  # NumPy's stay on the host
INT32_MAX = 2**31 - 1
_EXACT_IN_FLOAT64 = 2**53


def as_indices(values: Array) -> Any:
    """Integers as int32."""
    if values.dtype == np.int32:
        return values
    xp, limits = numpy_for(values), jnp.iinfo(values.dtype)
    least, most = (np.array(bound, values.dtype) for bound in (max(limits.min, -INT32_MAX), min(limits.max, INT32_MAX)))
    return xp.clip(xp.asarray(values), least, most).astype(np.int32)


@contextlib.contextmanager
def position_precision(**positions: Array) -> Iterator[type]:
    """Gives the dtype that holds these positions exactly, and lets JAX compute in it, also under `jit`."""
    for name, values in positions.items():
        if isinstance(values, np.ndarray) and jnp.issubdtype(values.dtype, jnp.integer) and values.size:
            _refuse_beyond(name, values, -_EXACT_IN_FLOAT64, _EXACT_IN_FLOAT64, "float64, which holds integers to 2^53")
    if all(jnp.issubdtype(each.dtype, jnp.floating) and each.dtype.itemsize < 8 for each in positions.values()):
        yield np.float32
    else:
        with jax.enable_x64():
            yield np.float64


def as_scores(values: Array) -> Any:
    """Numbers in the same order, with the same ties, and with NaN, if any, below all the others."""
    if not _would_narrow(values):
        return values
    return np.where(values != values, -1, np.unique(values, return_inverse=True)[1]).astype(np.int32)


def as_features(name: str, values: Array) -> Any:
    """In the dtype that JAX gives them."""
    if not _would_narrow(values):
        return values
    dtype = jax.dtypes.canonicalize_dtype(values.dtype)
    if values.size and not jnp.issubdtype(dtype, jnp.complexfloating):
        limits = np.iinfo(dtype) if jnp.issubdtype(dtype, jnp.integer) else np.finfo(dtype)
        where = f"{dtype}; rescale them, or turn on jax_enable_x64"
        _refuse_beyond(name, np.where(np.isfinite(values), values, 0), limits.min, limits.max, where)
    return values.astype(dtype)


def _would_narrow(values: Array) -> bool:
    return isinstance(values, np.ndarray) and jax.dtypes.canonicalize_dtype(values.dtype) != values.dtype


def _refuse_beyond(name: str, values: np.ndarray, least: Any, most: Any, where: str) -> None:
    for extreme in (values.min().item(), values.max().item()):
        if not float(least) <= extreme <= float(most):
            raise ValueError(f"{name} holds {extreme}, which does not fit in {where}")
