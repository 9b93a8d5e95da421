"""Orders the output rows so that the rows of a tile use the same few taps."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Schedule(NamedTuple):
    """Lanes are output rows in the order they run, padded to whole tiles."""

    sources: jax.Array  # [taps, lanes]; the input row, or -1
    targets: jax.Array  # [lanes]; the output row, or one past the last
    active: jax.Array  # [lanes]; 0 where the output row is padding
    tile_taps: jax.Array  # [tiles, taps]; the taps that a tile uses come first
    tile_tap_counts: jax.Array  # [tiles]


def make_schedule(table: jax.Array, targets: jax.Array, active: jax.Array, tile_rows: int) -> Schedule:
    """`table[tap, i]` is the input row for output row `targets[i]`, or -1."""
    taps, rows = table.shape
    _, order = lax.sort((_mask_rank(table >= 0), jnp.arange(rows, dtype=jnp.int32)), num_keys=1)
    spare = -rows % tile_rows
    sources = jnp.pad(table[:, order], ((0, 0), (0, spare)), constant_values=-1)
    used = (sources >= 0).reshape(taps, -1, tile_rows).any(2).T
    _, tile_taps = lax.sort((~used, lax.broadcasted_iota(jnp.int32, used.shape, 1)), num_keys=1)
    return Schedule(
        sources,
        jnp.pad(targets[order], (0, spare), constant_values=rows),
        jnp.pad(active[order].astype(jnp.int32), (0, spare)),
        tile_taps,
        used.sum(1, dtype=jnp.int32),
    )


def _mask_rank(present: jax.Array) -> jax.Array:
    """Each row's place in the Gray-code order of neighbour masks, with the rarest taps in the top bits."""
    taps = len(present)
    pairs = present.sum(1, dtype=jnp.int32)
    index = jnp.arange(taps, dtype=jnp.int32)
    commoner = (pairs[None] > pairs[:, None]) | ((pairs[None] == pairs[:, None]) & (index[None] < index[:, None]))
    # Past 32 taps, those of similar rarity share a bit.
    bit = (commoner.sum(1, dtype=jnp.int32) * min(taps, 32) // taps).astype(jnp.uint32)
    rank = lax.reduce(present.astype(jnp.uint32) << bit[:, None], jnp.uint32(0), lax.bitwise_or, (0,))
    for shift in (1, 2, 4, 8, 16):
        rank ^= rank >> shift
    return rank
