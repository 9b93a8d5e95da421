"""What a backend sees of a plan."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


class Side(NamedTuple):
    """One end of the edges. A slot is a position in a grid's sorted order."""

    slots: jax.Array  # [taps, pair capacity]; each tap's pairs come first, by rising slot
    rows: jax.Array  # [capacity]; the row in each slot, active rows first
    active: jax.Array  # []; how many rows are active
    schedule: Any = None  # the GPU kernels' order of work when this end is the target, if the plan holds it


class Edges(NamedTuple):
    """The pairs of each tap. The lattice relation keeps order, so one list is sorted for both ends."""

    source: Side
    target: Side
    counts: jax.Array  # [taps]

    def reversed(self) -> Self:
        return self._replace(source=self.target, target=self.source)


def accumulator_dtype(dtype: DTypeLike) -> np.dtype:
    return np.dtype(jnp.float64 if np.dtype(dtype) == jnp.float64 else jnp.float32)


def pair_rows(side: Side, slots: jax.Array, exists: jax.Array) -> jax.Array:
    """The rows in `slots`, or one past the last row, which gathers fill and scatters drop."""
    return jnp.where(exists, side.rows.at[slots].get(mode="clip"), side.rows.shape[0])


def gather_rows(array: jax.Array, rows: jax.Array, *, unique: bool = False) -> jax.Array:
    """Zeros for rows out of range. If the rest are `unique`, the gradient needs no atomics."""
    return array.at[rows].get(mode="fill", fill_value=0, unique_indices=unique, wrap_negative_indices=False)


def active_rows(side: Side) -> jax.Array:
    """The grid's mask, `[capacity]`."""
    active = jnp.arange(side.rows.shape[0], dtype=jnp.int32) < side.active
    return jnp.zeros_like(active).at[side.rows].set(active, unique_indices=True)
