"""Orders the output rows so that the rows of a tile use the same few taps: a table, one sort, and the tiles.

The rows are sorted by a mask, in Gray-code order. Its top bits say which halves of the window hold any neighbour, which
tells apart the surfaces that a row may lie on. Below them come the taps, the rarest first.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.compiler import Compiler
from pallas_kernels.pallas import blocks
from pallas_kernels.pallas.buffers import row_count
from pallas_kernels.schedule import Schedule, Segments

_MASK_BITS = 32
_TABLE_BLOCK, _WARPS = 2048, 8  # 8 entries for each thread


def make_schedule(
    source_slots: jax.Array | None,
    target_slots: jax.Array,
    taps: Segments,
    source_rows: jax.Array | None,
    target_rows: jax.Array,
    *,
    kernel_size: tuple[int, ...],
    tile_rows: int,
    compiler: Compiler,
) -> Schedule:
    """The slots are those of the `[P]` pairs, which lie in order of tap and target. The rows are those in each slot.

    With no sources, the schedule names the first pair of each tap and target in their place. `kernel_size` is
    empty if the taps form no window.
    """
    table, ranks = _table(source_slots, target_slots, taps, source_rows, len(target_rows), kernel_size, compiler)
    _, slots = lax.sort((ranks, jnp.arange(len(ranks), dtype=jnp.int32)), num_keys=1, is_stable=True)
    return in_tiles(table, slots, target_rows, tile_rows=tile_rows, compiler=compiler)


def in_tiles(
    table: jax.Array, slots: jax.Array | None, rows: jax.Array, *, tile_rows: int, compiler: Compiler
) -> Schedule:
    """`table [M, taps]` has each slot's sources, or -1. The slots run in the order given, or else as they are."""
    (size, taps), tiles = table.shape, pl.cdiv(len(table), tile_rows)
    width = _taps_at_once(taps)

    def program(table_ref: Any, slots_ref: Any, rows_ref: Any, *out_refs: Any) -> None:
        (sources_ref, targets_ref, taps_ref, counts_ref), tile = out_refs, pl.program_id(0)
        lanes = blocks.span(0, tile_rows, tile_rows, tile * tile_rows)
        present = blocks.block_of_rows(tile, tile_rows, size)
        own = present if slots is None else blocks.row_span(blocks.load_vector(slots_ref, present, -1), size)
        blocks.store_vector(targets_ref, lanes, blocks.load_vector(rows_ref, own, -1))

        def place_taps(block: jax.Array, used_before: jax.Array) -> jax.Array:
            numbers = blocks.span(block, width, taps)
            sources = jnp.where(own.valid[:, None], blocks.load(table_ref, own, numbers), -1)
            used = ((sources.max(0) >= 0) & numbers.valid).astype(jnp.int32)
            seen = used_before + jnp.cumsum(used, dtype=jnp.int32)
            # The unused taps fill the steps from the end.
            steps = numbers._replace(indices=jnp.where(used > 0, seen - 1, taps - 1 - numbers.indices + seen))
            blocks.store(sources_ref, steps, lanes, sources.T, matrix=False)
            blocks.store_vector(taps_ref, steps, numbers.indices, tile)
            return used_before + used.sum(dtype=jnp.int32)

        blocks.store_number(counts_ref, tile, blocks.repeat(pl.cdiv(taps, width), place_taps, jnp.int32(0)))

    lanes = tiles * tile_rows
    shapes = [(taps, lanes), (lanes,), (tiles, taps), (tiles,)]
    out = [blocks.integers(*each) for each in shapes]
    run = blocks.call(program, "schedule_tiles", out, (tiles,), compiler, _WARPS)
    return Schedule(*run(table, slots, rows))


def _table(
    source_slots: jax.Array | None,
    target_slots: jax.Array,
    taps: Segments,
    source_rows: jax.Array | None,
    size: int,
    kernel_size: tuple[int, ...],
    compiler: Compiler,
) -> tuple[jax.Array, jax.Array]:
    """Each target slot's sources `[size, taps]`, and its mask's place in the order."""
    tap_count, pair_bits = len(taps.counts), len(target_slots).bit_length()
    width = _taps_at_once(tap_count)
    height = _TABLE_BLOCK // width
    halves = _halves(kernel_size, tap_count)
    counters = _in_bytes(halves)
    dropped = max(min(tap_count, _MASK_BITS) + len(halves) - _MASK_BITS, 0)  # the commonest taps, which say least

    def program(
        sources_ref: Any,
        targets_ref: Any,
        tap_refs: Any,
        rows_ref: Any,
        counters_ref: Any,
        table_ref: Any,
        ranks_ref: Any,
    ) -> None:
        first_slot = pl.program_id(0) * height
        slots = blocks.block_of_rows(pl.program_id(0), height, size)

        def pairs_before(slot: jax.Array, starts: jax.Array, counts: jax.Array, bits: Any) -> jax.Array:
            return blocks.lower_bound(
                lambda pairs: blocks.load_vector(targets_ref, pairs.moved(starts), 0) < slot, counts, bits
            )

        def add_taps(block: jax.Array, mask: jax.Array) -> jax.Array:
            numbers = blocks.span(block, width, tap_count)
            starts, counts = (blocks.load_vector(ref, numbers, 0) for ref in tap_refs)
            # First the pairs of this program's slots, so that each slot's own search is short and stays in the cache.
            first, end = (
                pairs_before(slot, starts, counts, row_count(pair_bits)) for slot in (first_slot, first_slot + height)
            )
            near = jnp.maximum(end - first, 0)
            starts, sizes = (starts + first)[:, None], jnp.broadcast_to(near[:, None], (width, height))
            skipped = pairs_before(slots.indices[None], starts, sizes, blocks.bit_length(near.max()))
            pairs = blocks.Span(starts + skipped, skipped < sizes)
            pairs = pairs.only(blocks.load_vector(targets_ref, pairs, -1) == slots.indices[None])
            if source_rows is None:
                sources = jnp.where(pairs.valid, pairs.indices, -1)
            else:
                source = blocks.row_span(blocks.load_vector(sources_ref, pairs, -1), len(source_rows))
                sources = blocks.load_vector(rows_ref, source, -1)
            blocks.store(table_ref, slots, numbers, sources.T)
            present, bits = pairs.valid.astype(jnp.int32), _rarity(counts) - dropped
            mask |= (present * jnp.where(bits >= 0, 1 << jnp.maximum(bits, 0), 0)[:, None]).sum(0, dtype=jnp.int32)
            for word in range(len(counters)):
                sums = (present * blocks.load_vector(counters_ref, numbers, 0, word)[:, None]).sum(0, dtype=jnp.int32)
                for half in range(len(halves))[4 * word : 4 * word + 4]:
                    mask |= jnp.minimum(sums >> 8 * (half % 4) & 255, 1) << _MASK_BITS - 1 - half
            return mask

        mask = blocks.repeat(pl.cdiv(tap_count, width), add_taps, jnp.zeros(height, jnp.int32))
        rank = lax.bitcast_convert_type(mask, jnp.uint32)
        for shift in (1, 2, 4, 8, 16):
            rank ^= rank >> shift
        # An empty mask wraps round to the end. The sort is stable, so the padding's slots then stay the very last.
        blocks.store_vector(ranks_ref, slots, rank - 1)

    out = blocks.integers(size, tap_count), jax.ShapeDtypeStruct((size,), jnp.uint32)
    run = blocks.call(program, "schedule_table", out, (pl.cdiv(size, height),), compiler, _WARPS)
    return run(source_slots, target_slots, taps, source_rows, jnp.asarray(counters) if len(halves) else None)


def _halves(kernel_size: tuple[int, ...], taps: int) -> np.ndarray:
    """`[halves, taps]`: 1 for the taps before the window's middle along an axis, then for those after it, and so on."""
    places = np.indices(kernel_size).reshape(len(kernel_size), taps)
    sides = [2 * along - (size - 1) for along, size in zip(places, kernel_size, strict=True) if size > 1]
    return np.array([sign * side > 0 for side in sides for sign in (-1, 1)], np.int32)


def _in_bytes(halves: np.ndarray) -> np.ndarray:
    """Four halves in each word, so that one sum over the taps counts the neighbours in all four."""
    shifted = halves.T << 8 * (np.arange(len(halves)) % 4)
    return np.array([shifted[..., first : first + 4].sum(-1) for first in range(0, len(halves), 4)], np.int32)


def _taps_at_once(taps: int) -> int:
    """Each has a bit of the mask. In a larger window, the next as many taps use the same bits again."""
    return min(pl.next_power_of_2(taps), _MASK_BITS)


def _rarity(pairs: jax.Array) -> jax.Array:
    """How many taps have more pairs than each, with ties going to the earlier one. The rarest get the top bits."""
    index = jnp.arange(len(pairs), dtype=jnp.int32)
    commoner = (pairs[None] > pairs[:, None]) | ((pairs[None] == pairs[:, None]) & (index[None] < index[:, None]))
    return commoner.astype(jnp.int32).sum(1, dtype=jnp.int32)
