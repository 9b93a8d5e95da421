"""Finds each tap's pairs between two sorted grids: a search that fills a table, and then its compaction."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.compiler import Compiler
from pallas_kernels.pallas import blocks, compaction
from pallas_kernels.pallas.buffers import row_count
from pallas_kernels.pallas.keys import Box, Key


def search(
    fine_keys: jax.Array,
    fine_box: jax.Array,
    coarse_keys: jax.Array,
    coarse_box: jax.Array,
    strip_offsets: jax.Array,
    *,
    strip: int,
    first_fine: Callable[[jax.Array, int], jax.Array],
    compiler: Compiler,
) -> tuple[jax.Array, jax.Array]:
    """The fine slot `[taps, M]` at each tap of each coarse site's window, or -1, and how many each tile of it has.

    Taps come in strips of `strip` adjacent cells along the last axis, which one search serves. Each begins at
    `strip_offsets [strips, D]` from the window's corner, and that is at `first_fine(coordinate, axis)`.
    """
    fine_rows, coarse_rows, taps = fine_keys.shape[1], coarse_keys.shape[1], len(strip_offsets) * strip
    size = compaction.TILE
    tiles = pl.cdiv(coarse_rows, size)

    def program(fine: Any, coarse: Any, offsets_ref: Any, table_ref: Any, counts_ref: Any) -> None:
        tile, number = pl.program_id(0), pl.program_id(1)
        slots, box = blocks.block_of_rows(tile, size, coarse_rows), Box.load(fine[1])
        own = Key.load(coarse[0], slots)
        sample, *site = Box.load(coarse[1]).unpack(own)
        *leading, last = [sample] + [
            first_fine(each, axis) + offsets_ref[number, axis] for axis, each in enumerate(site)
        ]
        nearest = jnp.clip(last, box.least[-1], box.greatest[-1])
        first, in_line = box.pack([*leading, nearest]), box.holds([*leading, nearest]) & own.is_site()

        def look_at(step: jax.Array, slot: jax.Array) -> jax.Array:
            along, tap = last + step, number * strip + step
            inside = in_line & (along >= box.least[-1]) & (along <= box.greatest[-1])
            there = Key.load(fine[0], blocks.Span(jnp.minimum(slot, row_count(fine_rows - 1)), inside))
            found = inside & there.equals(first.moved(along - nearest))
            blocks.store_vector(table_ref, slots, jnp.where(found, slot, -1), tap)
            blocks.store_number(counts_ref, tap * row_count(tiles) + tile, compaction.count(found))
            return slot + found.astype(jnp.int32)

        sizes = jnp.where(in_line, row_count(fine_rows), 0)  # padding searches nothing
        bits = row_count(fine_rows.bit_length())
        start = blocks.lower_bound(lambda at: Key.load(fine[0], at).is_before(first), sizes, bits)
        blocks.repeat(strip, look_at, start)

    out = blocks.integers(taps, coarse_rows), blocks.integers(taps * tiles)
    run = blocks.call(program, "search", out, (tiles, len(strip_offsets)), compiler, compaction.WARPS)
    return run((fine_keys, fine_box), (coarse_keys, coarse_box), strip_offsets)


def list_pairs(
    table: jax.Array, counts: jax.Array, *, capacity: int, compiler: Compiler
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """From what `search` gives: the fine and coarse slots `[capacity]`, then -1, and the taps' starts `[taps + 1]`."""
    taps, rows = table.shape
    size, tiles = compaction.TILE, len(counts) // taps

    def program(table_ref: Any, counts_ref: Any, fine_ref: Any, coarse_ref: Any, starts_ref: Any) -> None:
        def move(number: jax.Array, progress: compaction.Progress) -> None:
            tap, tile = blocks.divide(number, row_count(tiles))
            slots = blocks.block_of_rows(tile, size, rows)
            fine = blocks.load_vector(table_ref, slots, -1, tap)
            entries = tap * row_count(rows) + slots.indices
            places = blocks.row_span(progress.places(fine >= 0, entries), capacity).only(slots.valid)
            blocks.store_vector(fine_ref, places, fine)
            blocks.store_vector(coarse_ref, places, jnp.where(fine >= 0, slots.indices, -1))
            blocks.store_number(starts_ref, tap, jnp.minimum(progress.before, row_count(capacity)), when=tile == 0)
            blocks.store_number(starts_ref, taps, jnp.minimum(progress.total, row_count(capacity)), when=number == 0)

        compaction.for_each_tile(counts_ref, move)

    out = blocks.integers(capacity), blocks.integers(capacity), blocks.integers(taps + 1)
    run = blocks.call(program, "list_pairs", out, (compaction.programs(len(counts)),), compiler, compaction.WARPS)
    return run(table, counts)
