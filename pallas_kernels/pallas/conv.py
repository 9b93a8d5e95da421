"""The kernels that multiply."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.chunks import ceiling
from pallas_kernels.compiler import Compiler
from pallas_kernels.pallas import blocks
from pallas_kernels.pallas.buffers import row_count
from pallas_kernels.pallas.rows import Measure, Parts, measure_block
from pallas_kernels.schedule import Runs, Schedule, Segments
from pallas_kernels.tiles import Tiling


def gather_matmul(
    features: jax.Array,
    weights: jax.Array,
    schedule: Schedule,
    active: jax.Array,
    runs: Runs | None,
    residual: jax.Array | None,
    vectors: Any,
    fault: jax.Array,
    *,
    out: jax.ShapeDtypeStruct,
    sums_dtype: Any,
    finish: Callable[..., jax.Array],
    tiling: Tiling,
    precision: Any,
    transposed: bool = False,
    flipped: bool = False,
    measure: Measure | None = None,
    measures: int = 0,
    compiler: Compiler,
) -> list[jax.Array]:
    """A masked implicit GEMM that writes each row of `out [splits * M, O]` once.

    `features` is `[N, I]`, and `weights` is `[taps * I // groups, O]`, or if `transposed` `[taps * O // groups, I]`.
    Their taps are in reverse order if `flipped`. `active [1]` counts the active rows. A neighbour list comes with its
    `runs`. A block of the result is `finish(sums, residual, vectors, fault)`, from blocks of any `residual [M, O]` and
    of a pytree of `vectors [O]`. Those are zeros in all splits but the first.

    After `out` come so many `measures [tiles, O]`, which `measure` takes of each tile's active rows, as stored.
    """
    t, rows, taps = tiling, out.shape[0] // tiling.splits, len(schedule.sources)

    def program(
        features_ref: Any,
        weights_ref: Any,
        vector_refs: Any,
        residual_ref: Any,
        fault_ref: Any,
        plan: Any,
        run_refs: Any,
        active_ref: Any,
        out_ref: Any,
        *measure_refs: Any,
    ) -> None:
        tile, split = pl.program_id(0), pl.program_id(2) if t.splits > 1 else 0
        group, output_block = blocks.divide(pl.program_id(1), t.output_blocks)
        lanes, pieces = tile * t.rows + jnp.arange(t.rows, dtype=jnp.int32), _column_pieces(output_block, t)
        first_input, first_output = group * t.group_inputs, group * t.group_outputs

        def products(tap: jax.Array, block: jax.Array, source_rows: jax.Array) -> list[jax.Array]:
            sources = blocks.row_span(source_rows, len(features))
            if t.depthwise:
                right = blocks.load(weights_ref, blocks.span(tap, 1, taps), pieces[0]).astype(sums_dtype)
                return [blocks.load(features_ref, sources, pieces[0]).astype(sums_dtype) * right]
            channels = blocks.span(block, t.inputs, t.group_inputs)
            left = blocks.load(features_ref, sources, channels.moved(first_input))

            def matrix(columns: blocks.Span) -> jax.Array:
                if transposed:
                    return blocks.load(weights_ref, columns.moved(tap * t.group_outputs), channels.moved(first_input))
                return blocks.load(weights_ref, channels.moved(tap * t.group_inputs), columns.moved(first_output))

            return [blocks.dot(left, matrix(each), (1, int(transposed)), precision, sums_dtype) for each in pieces]

        def add_block(count: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            step, block = blocks.divide(count, t.input_blocks)
            tap, entries = plan.tile_taps[tile, step], plan.sources[step, lanes]
            tap = taps - 1 - tap if flipped else tap
            if runs is None:
                return jax.tree.map(jnp.add, totals, products(tap, block, entries))
            lengths = blocks.load_vector(run_refs.lengths, blocks.row_span(entries, len(runs.lengths)), 0)

            def add_layer(depth: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
                pairs = blocks.Span(entries + depth, depth < lengths)
                layer = products(tap, block, blocks.load_vector(run_refs.sources, pairs, -1))
                importance = blocks.load_vector(run_refs.weights, pairs, 0)[:, None]
                return jax.tree.map(lambda total, product: total + product * importance, totals, layer)

            return blocks.repeat(lengths.max(), add_layer, totals)

        steps = plan.tile_tap_counts[tile]
        first, end = (blocks.divide(steps * part, t.splits)[0] * t.input_blocks for part in (split, split + 1))
        totals = lax.fori_loop(first, end, add_block, _zeros(t.rows, pieces, sums_dtype))
        targets, is_active = blocks.row_span(plan.targets[lanes], rows), blocks.span(tile, t.rows, active_ref[0]).valid
        for piece, total in zip(pieces, totals, strict=True):
            columns = piece.moved(first_output)
            load = functools.partial(blocks.load_vector, entries=columns.only(split == 0), other=0)
            shortcut = None if residual is None else blocks.load(residual_ref, targets, columns)
            total = finish(total, shortcut, jax.tree.map(load, vector_refs), fault_ref)
            total = jnp.where(is_active[:, None], total, jnp.zeros_like(total)).astype(out.dtype)
            blocks.store(out_ref, targets.moved(split * row_count(rows)), columns, total)
            if measure is not None:
                for ref, sums in zip(measure_refs, measure_block(measure, total, is_active), strict=True):
                    blocks.store(ref, blocks.span(0, 1, 1, tile), columns, sums)

    grid = (pl.cdiv(rows, t.rows), t.groups * t.output_blocks, t.splits)
    results = [out, *[jax.ShapeDtypeStruct((grid[0], out.shape[1]), sums_dtype)] * measures]
    run = blocks.call(program, "gather_matmul", results, grid, compiler, t.warps, t.stages)
    return run(features, weights, vectors, residual, fault, schedule, runs, active)


def pair_products(
    features: jax.Array,
    cotangent: jax.Array,
    sources: jax.Array,
    targets: jax.Array,
    taps: Segments,
    weights: jax.Array | None,
    *,
    out: jax.ShapeDtypeStruct,
    tiling: Tiling,
    precision: Any,
    mirrored: bool,
    compiler: Compiler,
) -> jax.Array:
    """Each chunk's sum of outer products over its pairs, as `out [chunks * I // groups, O]`.

    `features` is `[N, I]` and `cotangent` `[M, O]`. `sources` and `targets` are the `[P]` pairs' rows, and `taps` says
    which each tap has. Those of a neighbour list have `weights [P]`. If `mirrored`, the taps after the middle one take
    their pairs from target to source.
    """
    t, parts = tiling, Parts(tiling.rows, out.shape[0] // tiling.group_inputs)
    height = 1 if t.depthwise else t.inputs

    def program(
        features_ref: Any, cotangent_ref: Any, pair_refs: Any, tap_refs: Any, weights_ref: Any, out_ref: Any
    ) -> None:
        chunk, (rest, output_block) = pl.program_id(1), blocks.divide(pl.program_id(0), t.output_blocks)
        group, input_block = blocks.divide(rest, t.input_blocks)
        pieces = [each.moved(group * t.group_outputs) for each in _column_pieces(output_block, t)]
        own_channels = blocks.span(input_block, height, t.group_inputs)
        channels = pieces[0] if t.depthwise else own_channels.moved(group * t.group_inputs)
        tap, start, count = parts.of(tap_refs).entries_of(chunk)

        def product(left: jax.Array, right: jax.Array) -> jax.Array:
            if t.depthwise:
                return (left.astype(out.dtype) * right.astype(out.dtype)).sum(0, keepdims=True)
            return blocks.dot(left, right.astype(left.dtype), (0, 0), precision, out.dtype)

        def add_pairs(step: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            pairs = blocks.span(step, t.rows, count, start)
            source_rows, target_rows = (blocks.load_vector(ref, pairs, -1) for ref in pair_refs)
            if mirrored:
                source_rows, target_rows = _exchanged(tap > len(taps.counts) // 2, source_rows, target_rows)
            left = blocks.load(features_ref, blocks.row_span(source_rows, len(features)), channels)
            if weights is not None:
                left = left.astype(out.dtype) * blocks.load_vector(weights_ref, pairs, 0)[:, None]
            rights = [blocks.load(cotangent_ref, blocks.row_span(target_rows, len(cotangent)), each) for each in pieces]
            return jax.tree.map(lambda total, right: total + product(left, right), totals, rights)

        totals = blocks.repeat(ceiling(count, t.rows), add_pairs, _zeros(height, pieces, out.dtype))
        for columns, total in zip(pieces, totals, strict=True):
            blocks.store(out_ref, own_channels.moved(chunk * t.group_inputs), columns, total)

    grid = (t.groups * t.input_blocks * t.output_blocks, parts.chunks)
    run = blocks.call(program, "pair_products", out, grid, compiler, t.warps, t.stages)
    return run(features, cotangent, (sources, targets), taps, weights)


def pair_dots(
    features: jax.Array,
    weights: jax.Array,
    cotangent: jax.Array,
    sources: jax.Array,
    targets: jax.Array,
    taps: Segments,
    *,
    out: jax.ShapeDtypeStruct,
    tiling: Tiling,
    precision: Any,
    compiler: Compiler,
) -> jax.Array:
    """`(features[source] @ weights[tap]) . cotangent[target]` for each pair of a neighbour list, as `out [P, 1]`.

    Entries that are no pair are left unwritten. The arguments are those of the two kernels above.
    """
    t, (starts, counts) = tiling, taps
    # A program takes a tile of one tap's pairs, and the spare programs at the end take none.
    tiles = (counts + t.rows - 1) // t.rows
    ends, numbers = jnp.cumsum(tiles, dtype=jnp.int32), jnp.arange(len(sources) // t.rows + len(tiles), dtype=jnp.int32)
    marks = jnp.zeros_like(numbers).at[ends].add(1, mode="drop")
    tile_taps = jnp.minimum(jnp.cumsum(marks, dtype=jnp.int32), len(tiles) - 1)
    skipped = (numbers - (ends - tiles)[tile_taps]) * t.rows
    table = jnp.stack([tile_taps, starts[tile_taps] + skipped, counts[tile_taps] - skipped])

    def program(
        features_ref: Any, weights_ref: Any, cotangent_ref: Any, pair_refs: Any, table_ref: Any, out_ref: Any
    ) -> None:
        tap, first, size = (table_ref[field, pl.program_id(0)] for field in range(3))
        pairs = blocks.span(0, t.rows, size, first)
        source_rows, target_rows = (blocks.load_vector(ref, pairs, -1) for ref in pair_refs)

        def add_block(step: jax.Array, total: jax.Array) -> jax.Array:
            output_block, input_block = blocks.divide(step, t.input_blocks)
            channels = blocks.span(input_block, t.inputs, t.group_inputs)
            left = blocks.load(features_ref, blocks.row_span(source_rows, len(features)), channels)
            for columns in _column_pieces(output_block, t):
                right = blocks.load(weights_ref, channels.moved(tap * t.group_inputs), columns)
                slopes = blocks.load(cotangent_ref, blocks.row_span(target_rows, len(cotangent)), columns)
                products = blocks.dot(left, right, (1, 0), precision, out.dtype)
                total += (products * slopes.astype(out.dtype)).sum(1, keepdims=True)
            return total

        steps = jnp.where(size > 0, jnp.int32(t.input_blocks * t.output_blocks), jnp.int32(0))
        total = blocks.repeat(steps, add_block, jnp.zeros((t.rows, 1), out.dtype))
        blocks.store(out_ref, pairs, blocks.span(0, 1, 1), total)

    run = blocks.call(program, "pair_dots", out, (len(numbers),), compiler, t.warps, t.stages)
    return run(features, weights, cotangent, (sources, targets), table)


def _column_pieces(block: jax.Array, tiling: Tiling) -> list[blocks.Span]:
    """A block of a group's output channels, in pieces whose sizes are powers of two."""
    pieces = [(0, tiling.outputs), (tiling.outputs, tiling.more_outputs)]
    indices = [block * tiling.width + first + jnp.arange(size, dtype=jnp.int32) for first, size in pieces if size]
    return [blocks.Span(each, each < tiling.group_outputs) for each in indices]


def _exchanged(wanted: jax.Array, first: jax.Array, second: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.where(wanted, second, first), jnp.where(wanted, first, second)


def _zeros(height: int, pieces: list[blocks.Span], dtype: Any) -> list[jax.Array]:
    return [jnp.zeros((height, len(piece.indices)), dtype) for piece in pieces]
