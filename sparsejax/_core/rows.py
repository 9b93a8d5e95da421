"""Picking, packing and padding the rows of an array, with static shapes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sparsejax._core.jax_compat import mapped_like


def gather_rows(array: jax.Array, rows: jax.Array, *, unique: bool = False) -> jax.Array:
    """Zeros for rows out of range. If the rest are `unique`, the gradient needs no atomics."""
    source = mapped_like(array, rows)
    return source.at[rows].get(mode="fill", fill_value=0, unique_indices=unique, wrap_negative_indices=False)


def clipped_rows(array: jax.Array, rows: jax.Array) -> jax.Array:
    """The nearest row for those out of range, which is cheaper when the caller discards them anyway."""
    return mapped_like(array, rows).at[rows].get(mode="clip", wrap_negative_indices=False)


def compact(values: jax.Array, keep: jax.Array, capacity: int, fill: ArrayLike) -> jax.Array:
    """The first `capacity` kept entries of a vector, then `fill`."""
    places = jnp.where(keep, jnp.cumsum(keep, dtype=jnp.int32) - 1, capacity)
    return jnp.full(capacity, fill, values.dtype).at[places].set(values, mode="drop", wrap_negative_indices=False)


def fit_rows(array: jax.Array | np.ndarray, rows: int, fill: ArrayLike = 0) -> Any:
    """The array cut or padded to `rows` along its first axis. NumPy's stay on the host, where no size compiles."""
    spare = [(0, max(rows - len(array), 0))] + [(0, 0)] * (array.ndim - 1)
    xp = np if isinstance(array, np.ndarray) else jnp
    return xp.pad(array[:rows], spare, constant_values=np.array(fill, array.dtype))


def owners(ends: jax.Array, size: int) -> jax.Array:
    """For runs that follow each other and stop at `ends`, the run of each of `size` places; past them, `len(ends)`."""
    marks = jnp.zeros(size, jnp.int32).at[ends].add(1, mode="drop", wrap_negative_indices=False)
    return jnp.cumsum(marks, dtype=jnp.int32)
