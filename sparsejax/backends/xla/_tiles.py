"""Goes through the pairs a tile at a time, so that the work follows their number and not their capacity."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from sparsejax._core.edges import Edges

_SMALLEST_TILE, _LARGEST_TILE = 32, 4096
Total = TypeVar("Total")


class Tile(NamedTuple):
    """Some consecutive pairs of one tap. A lane without a pair has rows and a number of its own, past the end."""

    tap: jax.Array
    sources: jax.Array  # [size]; rows
    targets: jax.Array  # [size]; rows
    numbers: jax.Array  # [size]; places among all the pairs
    weights: jax.Array | None  # [size, 1]


def fold_tiles(
    add_tile: Callable[[Total, Tile], Total],
    start: Total,
    edges: Edges,
    weights: jax.Array | None = None,
    skipped_tap: int | None = None,
) -> Total:
    """Folds `add_tile` over every tile, tap by tap."""
    capacity = edges.capacity
    # Each tap wastes half a tile on average, so tiles are short beside the longest tap and beside the mean one.
    typical = min(edges.tap_capacity // 64, capacity // edges.taps)
    size = min(max(1 << typical.bit_length(), _SMALLEST_TILE), _LARGEST_TILE, capacity)
    begins, counts = edges.spans()
    counts = counts if skipped_tap is None else counts.at[skipped_tap].set(0)
    tiles = (counts + size - 1) // size
    ends = jnp.cumsum(tiles, dtype=jnp.int32)
    lanes = jnp.arange(size, dtype=jnp.int32)

    def step(tile: jax.Array, total: Total) -> Total:
        tap = (ends <= tile).sum(dtype=jnp.int32)
        wanted = begins[tap] + (tile - ends[tap] + tiles[tap]) * size
        first = jnp.minimum(wanted, capacity - size)
        exists = (first + lanes >= wanted) & (first + lanes < begins[tap] + counts[tap])

        def cut(array: jax.Array) -> jax.Array:
            return lax.dynamic_slice(array, (first,), (size,))

        # Distinct out-of-range rows keep the scatters' promise of unique indices.
        spare = jnp.where(exists, 0, lanes)
        sources, targets = (side.rows_in(cut(side.slots), exists) + spare for side in (edges.source, edges.target))
        scales = None if weights is None else jnp.where(exists, cut(weights), 0)[:, None]
        return add_tile(total, Tile(tap, sources, targets, jnp.where(exists, first, capacity) + lanes, scales))

    return lax.fori_loop(jnp.int32(0), ends[-1], step, start)


def set_rows(array: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    """For distinct `rows`. Those past the end are dropped."""
    return array.at[rows].set(values, mode="drop", unique_indices=True, wrap_negative_indices=False)


def add_to_rows(array: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    """For distinct `rows`. Those past the end are dropped."""
    return array.at[rows].add(values, mode="drop", unique_indices=True, wrap_negative_indices=False)
