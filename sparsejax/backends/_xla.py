"""The two kernels in plain JAX, as a loop over the tiles of pairs that exist."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sparsejax.backends._edges import Edges, accumulator_dtype, active_rows, gather_rows, pair_rows
from sparsejax.backends._products import apply_tap, tap_gradient

_LARGEST_TILE = 4096


def conv(
    features: jax.Array,
    kernel: jax.Array,
    bias: jax.Array,
    edges: Edges,
    *,
    groups: int,
    precision: Any,
    centre: int | None,
) -> jax.Array:
    """`centre` is a tap that pairs every row with itself, if there is one. It needs no gather or scatter."""

    def add_tile(total: jax.Array, tap: jax.Array, sources: jax.Array, targets: jax.Array) -> jax.Array:
        # Lanes without a pair read any row, since the scatter drops them.
        products = apply_tap(
            features.at[sources].get(mode="clip", wrap_negative_indices=False), kernel[tap], groups, precision
        )
        return total.at[targets].add(products, mode="drop", unique_indices=True, wrap_negative_indices=False)

    start = bias[None]
    if centre is not None:
        start = start + apply_tap(features, kernel[centre], groups, precision)
        edges = edges._replace(counts=edges.counts.at[centre].set(0))
    start = jnp.where(active_rows(edges.target)[:, None], start, 0)
    return _fold_tiles(add_tile, start, edges).astype(features.dtype)


def kernel_grad(features: jax.Array, cotangent: jax.Array, edges: Edges, *, groups: int, precision: Any) -> jax.Array:
    def add_tile(total: jax.Array, tap: jax.Array, sources: jax.Array, targets: jax.Array) -> jax.Array:
        part = tap_gradient(gather_rows(features, sources), gather_rows(cotangent, targets), groups, precision)
        return lax.dynamic_update_index_in_dim(total, total[tap] + part, tap, 0)

    shape = (len(edges.counts), features.shape[1] // groups, cotangent.shape[1])
    return _fold_tiles(add_tile, jnp.zeros(shape, accumulator_dtype(features.dtype)), edges).astype(features.dtype)


def _fold_tiles(add_tile: Callable[..., jax.Array], start: jax.Array, edges: Edges) -> jax.Array:
    """Folds `add_tile(total, tap, source rows, target rows)` over every tile. A tile has one tap."""
    capacity = edges.source.slots.shape[1]
    size = min(_LARGEST_TILE, 1 << max((capacity // 64).bit_length(), 5), capacity)
    tiles = (jnp.clip(edges.counts, 0, capacity) + size - 1) // size
    ends = jnp.cumsum(tiles, dtype=jnp.int32)
    lanes = jnp.arange(size, dtype=jnp.int32)

    def step(tile: jax.Array, total: jax.Array) -> jax.Array:
        tap = (ends <= tile).sum(dtype=jnp.int32)
        wanted = (tile - ends[tap] + tiles[tap]) * size
        first = jnp.minimum(wanted, capacity - size)
        exists = (first + lanes >= wanted) & (first + lanes < edges.counts[tap])
        sources, targets = (
            pair_rows(side, lax.dynamic_slice(side.slots, (tap, first), (1, size))[0], exists)
            for side in (edges.source, edges.target)
        )
        # Distinct out-of-range rows keep the scatter's promise of unique indices.
        return add_tile(total, tap, sources, jnp.where(exists, targets, targets + lanes))

    return lax.fori_loop(jnp.int32(0), ends[-1], step, start)
