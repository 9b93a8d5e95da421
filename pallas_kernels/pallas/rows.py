"""Passes over the rows of matrices, a block at a time: elementwise, or summing each segment of rows in a fixed order.

The arithmetic is the caller's. It gets `Operands` of blocks, in which `by_row` are `[rows, width]`, `by_segment` are
that or `[1, width]`, `by_column` are `[width]`, and `whole` are references.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.chunks import Chunks, ceiling
from pallas_kernels.compiler import Compiler
from pallas_kernels.pallas import blocks
from pallas_kernels.pallas.buffers import row_count
from pallas_kernels.schedule import Segments
from pallas_kernels.tiles import block_width

_BLOCK, _WARPS = 4096, 16  # 8 numbers for each thread
_JOINED_BLOCK = _BLOCK // 2  # a join reads up to four arrays, and ptxas spills some of a larger one
LONGEST_VECTOR = _BLOCK
_WIDEST = 64
_TALLEST_SUM = 128  # each of a thread's rows takes an index and a mask, and ptxas spills those of a taller block
_ENOUGH_PROGRAMS = 512


class Operands(NamedTuple):
    """Each is a pytree."""

    by_row: Any  # [N, C]
    by_segment: Any = None  # [S, C]
    by_column: Any = None  # [C]
    whole: Any = None  # read in place


# From a block of rows and bool `[rows]`, which of them count, to arrays `[rows, width]`. The others hold zeros.
OfRows = Callable[[Operands, jax.Array], Sequence[jax.Array]]
# Sums so many results of an `OfRows` over a program's rows, each to `[1, width]`.
Total = Callable[[OfRows, int], list[jax.Array]]
# From that, and the operands without `by_row`, to a program's results `[1, width]`.
Measure = Callable[[Total, Operands], Sequence[jax.Array]]


class Parts(NamedTuple):
    """How the sums of segments were cut into chunks."""

    tile_rows: int
    chunks: int

    def of(self, segment_refs: Any) -> Chunks:
        """For use inside a program."""
        count = segment_refs.counts.shape[0]
        numbers = blocks.span(0, pl.next_power_of_2(count), count)
        segments = Segments(*(blocks.load_vector(ref, numbers, 0) for ref in segment_refs))
        return Chunks(segments, self.tile_rows, row_count(self.chunks - count))


def map_rows(
    operands: Operands,
    mask: jax.Array,
    segment_numbers: jax.Array | None,
    *,
    function: OfRows,
    out: Sequence[jax.ShapeDtypeStruct],
    name: str,
    compiler: Compiler,
) -> list[jax.Array]:
    """Results `[N, C]`. Rows outside `mask [N]` are not read. With no `segment_numbers [N]`, all are in segment 0."""
    size, channels = out[0].shape
    height, width = _block_shape(channels)

    def program(refs: Operands, mask_ref: Any, numbers_ref: Any, *out_refs: Any) -> None:
        rows = blocks.block_of_rows(pl.program_id(0), height, size)
        columns = blocks.span(pl.program_id(1), width, channels)
        active = rows.only(blocks.load_vector(mask_ref, rows, False))
        if segment_numbers is None:
            segments = blocks.span(0, 1, 1)
        else:
            segments = active._replace(indices=blocks.load_vector(numbers_ref, active, 0))
        results = function(_with_rows(_fixed(refs, segments, columns), refs, active, columns), active.valid)
        for ref, block in zip(out_refs, results, strict=True):
            blocks.store(ref, rows, columns, block)

    grid = pl.cdiv(size, height), pl.cdiv(channels, width)
    return blocks.call(program, name, list(out), grid, compiler, _WARPS)(operands, mask, segment_numbers)


def map_vectors(vectors: Any, *, function: Callable[[Any], Any], out: Any, name: str, compiler: Compiler) -> Any:
    """One program applies a function to a pytree of whole vectors `[C]`, which zeros pad to a power of two."""
    (size,) = jax.tree.leaves(vectors)[0].shape

    def program(refs: Any, *out_refs: Any) -> None:
        entries = blocks.span(0, pl.next_power_of_2(size), size)
        results = function(jax.tree.map(lambda ref: blocks.load_vector(ref, entries, 0), refs))
        jax.tree.map(lambda ref, values: blocks.store_vector(ref, entries, values), out_refs, results)

    return blocks.call(program, name, out, (1,), compiler, _WARPS)(vectors)


def row_parts(size: int, channels: int, segments: int) -> Parts:
    """Enough chunks to fill the chip."""
    height, width = _block_shape(channels)
    height = min(height, _TALLEST_SUM)
    programs = min(pl.cdiv(size, height), pl.cdiv(_ENOUGH_PROGRAMS, pl.cdiv(channels, width)))
    return Parts(height, programs + segments - 1)


def measure_chunks(
    operands: Operands,
    mask: jax.Array,
    order: jax.Array | None,
    segments: Segments,
    *,
    measure: Measure,
    out: Sequence[jax.ShapeDtypeStruct],
    parts: Parts,
    name: str,
    compiler: Compiler,
) -> list[jax.Array]:
    """Results `[chunks, C]`, from the rows in `mask [N]`. The segments lie in `order [N]`, or else in the rows."""
    channels = out[0].shape[1]
    width = _block_shape(channels)[1]

    def program(refs: Operands, mask_ref: Any, order_ref: Any, segment_refs: Any, *out_refs: Any) -> None:
        def rows_at(entries: blocks.Span) -> blocks.Span:
            rows = entries if order is None else blocks.row_span(blocks.load_vector(order_ref, entries, -1), len(mask))
            return rows.only(blocks.load_vector(mask_ref, rows, False))

        stretch = parts.of(segment_refs).entries_of(pl.program_id(0))
        _measure(measure, refs, out_refs, stretch, rows_at, (parts.tile_rows, width), out[0].dtype)

    run = blocks.call(program, name, list(out), (parts.chunks, pl.cdiv(channels, width)), compiler, _WARPS)
    return run(operands, mask, order, segments)


def measure_block(measure: Measure, block: jax.Array, mask: jax.Array) -> Sequence[jax.Array]:
    """For a program whose whole chunk is a `block [rows, width]` that it holds, with zeros outside `mask [rows]`."""

    def total(terms: OfRows, _: int) -> list[jax.Array]:
        sums = (each.sum(0, keepdims=True) for each in terms(Operands(block), mask))
        return [jnp.broadcast_to(each, (1, block.shape[1])) for each in sums]

    return measure(total, Operands(None))


def join_chunks(
    operands: Operands,
    segments: Segments,
    *,
    measure: Measure,
    out: Sequence[jax.ShapeDtypeStruct],
    parts: Parts,
    name: str,
    compiler: Compiler,
) -> list[jax.Array]:
    """Results `[S, C]`, each from the rows that its segment's chunks have in operands `[chunks, C]`."""
    (count, channels), dtype = out[0].shape, jax.tree.leaves(operands.by_row)[0].dtype
    height = min(pl.next_power_of_2(pl.cdiv(parts.chunks, count)), _JOINED_BLOCK // 16)
    width = min(_JOINED_BLOCK // height, pl.next_power_of_2(channels))

    def program(refs: Operands, segment_refs: Any, *out_refs: Any) -> None:
        segment = pl.program_id(0)
        stretch = segment, *parts.of(segment_refs).chunks_of(segment)
        _measure(measure, refs, out_refs, stretch, lambda rows: rows, (height, width), dtype)

    grid, warps = (count, pl.cdiv(channels, width)), max(_WARPS * height * width // _JOINED_BLOCK, 1)
    return blocks.call(program, name, list(out), grid, compiler, warps)(operands, segments)


def _measure(
    measure: Measure,
    refs: Operands,
    out_refs: Sequence[Any],
    stretch: tuple[jax.Array, jax.Array, jax.Array],
    rows_at: Callable[[blocks.Span], blocks.Span],
    shape: tuple[int, int],
    dtype: Any,
) -> None:
    """A program that writes one row of each result, from a `stretch`: a segment, a first entry and a count."""
    (segment, first, count), (height, width) = stretch, shape
    size, channels = jax.tree.leaves(refs.by_row)[0].shape
    end = jnp.minimum(first + count, row_count(size))  # only a faulty grid has more
    columns = blocks.span(pl.program_id(1), width, channels)
    fixed = _fixed(refs, blocks.span(0, 1, 1, segment), columns)

    def total(terms: OfRows, results: int) -> list[jax.Array]:
        def add_block(step: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            entries = first + step * height + jnp.arange(height, dtype=jnp.int32)
            rows = rows_at(blocks.Span(entries, entries < end))
            block = terms(_with_rows(fixed, refs, rows, columns), rows.valid)
            return [old + new for old, new in zip(sums, block, strict=True)]

        # The threads add their own entries, and meet only at the end.
        sums = blocks.repeat(ceiling(count, height), add_block, [jnp.zeros(shape, dtype)] * results)
        return [each.sum(0, keepdims=True) for each in sums]

    for ref, block in zip(out_refs, measure(total, fixed), strict=True):
        blocks.store(ref, blocks.span(0, 1, 1, pl.program_id(0)), columns, block)


def _block_shape(channels: int) -> tuple[int, int]:
    width = block_width(channels, _WIDEST)
    return _BLOCK // width, width


def _fixed(refs: Operands, segments: blocks.Span, columns: blocks.Span) -> Operands:
    by_segment = jax.tree.map(lambda ref: blocks.load(ref, segments, columns), refs.by_segment)
    by_column = jax.tree.map(lambda ref: blocks.load_vector(ref, columns, 0), refs.by_column)
    return Operands(None, by_segment, by_column, refs.whole)


def _with_rows(fixed: Operands, refs: Operands, rows: blocks.Span, columns: blocks.Span) -> Operands:
    return fixed._replace(by_row=jax.tree.map(lambda ref: blocks.load(ref, rows, columns), refs.by_row))
