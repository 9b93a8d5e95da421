"""Orders the output rows so that the rows of a tile use the same few taps."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

TILE_ROWS = 64
MOST_TILE_ROWS = 256


class Schedule(NamedTuple):
    """Lanes are output rows in the order they run, padded to a multiple of `MOST_TILE_ROWS`."""

    sources: jax.Array  # [taps, lanes]; the input row, or -1
    targets: jax.Array  # [lanes]; the output row, or -1
    slots: jax.Array  # [lanes]; the lane's column in the table, where active rows come first
    tile_taps: jax.Array  # [tiles, taps]; the taps that a tile uses come first
    tile_tap_counts: jax.Array  # [tiles]


class Runs(NamedTuple):
    """A neighbour list's pairs, by tap and target. Its schedule's `sources` name the first pair of each such run."""

    sources: jax.Array  # [pairs]; the input row
    weights: jax.Array  # [pairs]
    lengths: jax.Array  # [pairs]; how many pairs its run has from this one on


def make_schedule(table: jax.Array, targets: jax.Array) -> Schedule:
    """`table[tap, i]` is the input row for output row `targets[i]`, or -1."""
    _, slots = lax.sort((_mask_rank(table >= 0), jnp.arange(len(targets), dtype=jnp.int32)), num_keys=1)
    spare = (0, -len(targets) % MOST_TILE_ROWS)
    sources = jnp.pad(table[:, slots], ((0, 0), spare), constant_values=-1)
    targets = jnp.pad(targets[slots], spare, constant_values=-1)
    return Schedule(sources, targets, jnp.pad(slots, spare), *_tile_taps(sources, TILE_ROWS))


def retiled(schedule: Schedule, tile_rows: int) -> Schedule:
    if tile_rows == TILE_ROWS:
        return schedule
    return Schedule(schedule.sources, schedule.targets, schedule.slots, *_tile_taps(schedule.sources, tile_rows))


def _tile_taps(sources: jax.Array, tile_rows: int) -> tuple[jax.Array, jax.Array]:
    used = (sources >= 0).reshape(len(sources), -1, tile_rows).any(2).T
    tiles, taps = (lax.broadcasted_iota(jnp.int32, used.shape, axis) for axis in (0, 1))
    seen = jnp.cumsum(used, 1, dtype=jnp.int32)
    places = tiles, jnp.where(used, seen - 1, len(sources))
    return jnp.zeros_like(taps).at[places].set(taps, mode="drop", unique_indices=True), seen[:, -1]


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
