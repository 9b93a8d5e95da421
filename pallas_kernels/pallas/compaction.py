"""Moves the kept entries of a long list to its front, in order, with no atomics.

One kernel counts what each tile keeps. In the next, a program adds up those counts itself, which spares a launch.
There are no more programs than a tile has entries, so that costs no more than reading the list.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.pallas import blocks
from pallas_kernels.pallas.buffers import row_count

TILE, WARPS = 1024, 16


class Progress(NamedTuple):
    """How many entries are kept."""

    before: jax.Array  # in the earlier tiles
    total: jax.Array

    def places(self, kept: jax.Array, indices: jax.Array) -> jax.Array:
        """Where a tile's entries go. Those not kept follow the rest, so each place of the result is written once."""
        seen = self.seen(kept)
        return jnp.where(kept, seen - 1, self.total + indices - seen)

    def seen(self, kept: jax.Array) -> jax.Array:
        """How many are kept up to each entry of a tile, itself included."""
        return self.before + jnp.cumsum(kept.astype(jnp.int32), dtype=jnp.int32)


def count(kept: jax.Array) -> jax.Array:
    return kept.astype(jnp.int32).sum(dtype=jnp.int32)


def programs(tiles: int) -> int:
    return pl.cdiv(tiles, pl.cdiv(tiles, TILE))


def for_each_tile(counts_ref: Any, move: Callable[[jax.Array, Progress], None]) -> None:
    """Calls `move(tile, progress)` for this program's tiles. The grid is `(programs(tiles),)`."""
    (tiles,) = counts_ref.shape
    share = row_count(pl.cdiv(tiles, TILE))
    first = pl.program_id(0) * share

    def add_counts(block: jax.Array, sums: Progress) -> Progress:
        numbers = blocks.block_of_rows(block, TILE, tiles)
        counts = blocks.load_vector(counts_ref, numbers, 0)
        return Progress(sums.before + jnp.where(numbers.indices < first, counts, 0), sums.total + counts)

    def next_tile(step: jax.Array, progress: Progress) -> Progress:
        move(first + step, progress)
        return progress._replace(before=progress.before + counts_ref[first + step])

    sums = blocks.repeat(share, add_counts, Progress(*[jnp.zeros(TILE, jnp.int32)] * 2))
    blocks.repeat(
        jnp.minimum(row_count(tiles) - first, share),
        next_tile,
        Progress(*(each.sum(dtype=jnp.int32) for each in sums)),
    )
