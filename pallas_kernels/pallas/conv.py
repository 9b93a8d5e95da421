"""The kernels that multiply, in Pallas. `triton.conv` has the first two, for floats on a lattice plan."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.pallas import blocks
from pallas_kernels.schedule import Runs, Schedule
from pallas_kernels.tiles import Tiling


def gather_matmul(
    features: jax.Array,
    weights: jax.Array,
    bias: jax.Array,
    schedule: Schedule,
    active: jax.Array,
    runs: Runs | None,
    factors: tuple[jax.Array, ...],
    *,
    out: jax.ShapeDtypeStruct,
    tiling: Tiling,
    precision: Any,
    interpret: bool = False,
    finish: Callable[..., jax.Array] = jnp.add,
) -> jax.Array:
    """A masked implicit GEMM that writes each row of `out [splits * M, O]` once.

    `features` is `[N, I]`, `weights` is `[taps * I // groups, O]`, `bias` is `[O]` in the accumulator's dtype, and
    `active [1]` counts the active slots. A neighbour list comes with its `runs`. A block of the result is
    `finish(sums, bias, *factors)`, where each of `factors` is `[O]`.
    """
    t, rows = tiling, out.shape[0] // tiling.splits

    def program(
        features_ref: Any, weights_ref: Any, vector_refs: Any, plan: Any, run_refs: Any, active_ref: Any, out_ref: Any
    ) -> None:
        tile, group, split = pl.program_id(0), pl.program_id(1) // t.output_blocks, pl.program_id(2)
        lanes = pl.ds(tile * t.rows, t.rows)
        columns = blocks.span(pl.program_id(1) % t.output_blocks, t.outputs, t.group_outputs, group * t.group_outputs)

        def product(tap: jax.Array, block: jax.Array, source_rows: jax.Array) -> jax.Array:
            sources = blocks.row_span(source_rows, len(features))
            if t.depthwise:
                right = blocks.load(weights_ref, blocks.span(tap, 1, len(weights)), columns).astype(bias.dtype)
                return blocks.load(features_ref, sources, columns).astype(bias.dtype) * right
            left = blocks.load(
                features_ref, sources, blocks.span(block, t.inputs, t.group_inputs, group * t.group_inputs)
            )
            right = blocks.load(
                weights_ref, blocks.span(block, t.inputs, t.group_inputs, tap * t.group_inputs), columns
            )
            return blocks.dot(left, right, 1, precision, bias.dtype)

        def add_block(step: jax.Array, total: jax.Array) -> jax.Array:
            tap, block = plan.tile_taps[tile, step // t.input_blocks], step % t.input_blocks
            entries = plan.sources[tap, lanes]
            if runs is None:
                return total + product(tap, block, entries)
            lengths = blocks.load_vector(run_refs.lengths, blocks.row_span(entries, len(runs.lengths)), 0)

            def add_layer(depth: jax.Array, total: jax.Array) -> jax.Array:
                pairs = blocks.Span(entries + depth, depth < lengths)
                products = product(tap, block, blocks.load_vector(run_refs.sources, pairs, -1))
                return total + products * blocks.load_vector(run_refs.weights, pairs, 0)[:, None]

            return lax.fori_loop(jnp.int32(0), lengths.max(), add_layer, total)

        first, end = (plan.tile_tap_counts[tile] * part // t.splits * t.input_blocks for part in (split, split + 1))
        total = lax.fori_loop(first, end, add_block, jnp.zeros((t.rows, t.outputs), bias.dtype))
        once = columns._replace(valid=columns.valid & (split == 0))
        total = finish(total, *(blocks.load_vector(ref, once, 0)[None, :] for ref in vector_refs))
        total = jnp.where((plan.slots[lanes] < active_ref[0])[:, None], total, jnp.zeros_like(total))
        targets = blocks.row_span(plan.targets[lanes], rows)
        blocks.store(out_ref, targets._replace(indices=targets.indices + split * rows), columns, total)

    grid = (pl.cdiv(rows, t.rows), t.groups * t.output_blocks, t.splits)
    run = blocks.call(program, "gather_matmul", out, grid, t, interpret)
    return run(features, weights, (bias, *factors), schedule, runs, active)


def pair_products(
    features: jax.Array,
    cotangent: jax.Array,
    sources: jax.Array,
    targets: jax.Array,
    starts: jax.Array,
    counts: jax.Array,
    weights: jax.Array | None,
    *,
    out: jax.ShapeDtypeStruct,
    tiling: Tiling,
    precision: Any,
    interpret: bool = False,
) -> jax.Array:
    """Each tap's sum of outer products over its pairs, as `out [splits * taps * I // groups, O]`.

    `features` is `[N, I]` and `cotangent` `[M, O]`. `sources` and `targets` are the `[P]` pairs' rows. A tap has
    `counts[tap]` of them, from `starts[tap]` on. Those of a neighbour list have `weights [P]`.
    """
    t, taps = tiling, len(counts)
    height = 1 if t.depthwise else t.inputs

    def program(
        features_ref: Any,
        cotangent_ref: Any,
        pair_refs: Any,
        counts_ref: Any,
        starts_ref: Any,
        weights_ref: Any,
        out_ref: Any,
    ) -> None:
        block, tap, split = (pl.program_id(axis) for axis in range(3))
        group, input_block = block // (t.input_blocks * t.output_blocks), block // t.output_blocks % t.input_blocks
        columns = blocks.span(block % t.output_blocks, t.outputs, t.group_outputs, group * t.group_outputs)
        channels = (
            columns if t.depthwise else blocks.span(input_block, t.inputs, t.group_inputs, group * t.group_inputs)
        )
        start, count = starts_ref[tap], counts_ref[tap]

        def add_pairs(step: jax.Array, total: jax.Array) -> jax.Array:
            pairs = blocks.span(step * t.splits + split, t.rows, count, start)
            source_rows, target_rows = (blocks.load_vector(ref, pairs, -1) for ref in pair_refs)
            left = blocks.load(features_ref, blocks.row_span(source_rows, len(features)), channels)
            right = blocks.load(cotangent_ref, blocks.row_span(target_rows, len(cotangent)), columns)
            if weights is not None:
                left, right = (
                    left.astype(out.dtype) * blocks.load_vector(weights_ref, pairs, 0)[:, None],
                    right.astype(out.dtype),
                )
            if t.depthwise:
                return total + (left.astype(out.dtype) * right.astype(out.dtype)).sum(0, keepdims=True)
            return total + blocks.dot(left, right, 0, precision, out.dtype)

        steps = ((count + t.rows - 1) // t.rows - split + t.splits - 1) // t.splits
        total = lax.fori_loop(jnp.int32(0), steps, add_pairs, jnp.zeros((height, t.outputs), out.dtype))
        out_rows = blocks.span(input_block, height, t.group_inputs, (split * taps + tap) * t.group_inputs)
        blocks.store(out_ref, out_rows, columns, total)

    grid = (t.groups * t.input_blocks * t.output_blocks, taps, t.splits)
    run = blocks.call(program, "pair_products", out, grid, t, interpret)
    return run(features, cotangent, (sources, targets), counts, starts, weights)


def pair_dots(
    features: jax.Array,
    weights: jax.Array,
    cotangent: jax.Array,
    sources: jax.Array,
    targets: jax.Array,
    starts: jax.Array,
    counts: jax.Array,
    *,
    out: jax.ShapeDtypeStruct,
    tiling: Tiling,
    precision: Any,
    interpret: bool = False,
) -> jax.Array:
    """`(features[source] @ weights[tap]) . cotangent[target]` for each pair of a neighbour list, as `out [P, 1]`.

    Entries that are no pair are left unwritten. The arguments are those of the two kernels above.
    """
    t, taps = tiling, len(counts)
    # A program takes a tile of one tap's pairs, and the spare programs at the end take none.
    tiles = (counts + t.rows - 1) // t.rows
    ends, numbers = jnp.cumsum(tiles, dtype=jnp.int32), jnp.arange(len(sources) // t.rows + taps, dtype=jnp.int32)
    tile_taps = jnp.minimum(jnp.cumsum(jnp.zeros_like(numbers).at[ends].add(1, mode="drop"), dtype=jnp.int32), taps - 1)
    skipped = (numbers - (ends - tiles)[tile_taps]) * t.rows
    table = jnp.stack([tile_taps, starts[tile_taps] + skipped, counts[tile_taps] - skipped])

    def program(
        features_ref: Any, weights_ref: Any, cotangent_ref: Any, pair_refs: Any, table_ref: Any, out_ref: Any
    ) -> None:
        tap, first, size = (table_ref[field, pl.program_id(0)] for field in range(3))
        pairs = blocks.span(0, t.rows, size, first)
        source_rows, target_rows = (blocks.load_vector(ref, pairs, -1) for ref in pair_refs)

        def add_block(step: jax.Array, total: jax.Array) -> jax.Array:
            block, columns = step % t.input_blocks, blocks.span(step // t.input_blocks, t.outputs, t.group_outputs)
            left = blocks.load(
                features_ref, blocks.row_span(source_rows, len(features)), blocks.span(block, t.inputs, t.group_inputs)
            )
            right = blocks.load(
                weights_ref, blocks.span(block, t.inputs, t.group_inputs, tap * t.group_inputs), columns
            )
            slopes = blocks.load(cotangent_ref, blocks.row_span(target_rows, len(cotangent)), columns).astype(out.dtype)
            return total + (blocks.dot(left, right, 1, precision, out.dtype) * slopes).sum(1, keepdims=True)

        steps = jnp.where(size > 0, jnp.int32(t.input_blocks * t.output_blocks), jnp.int32(0))
        total = lax.fori_loop(jnp.int32(0), steps, add_block, jnp.zeros((t.rows, 1), out.dtype))
        blocks.store(out_ref, pairs, blocks.span(0, 1, 1), total)

    run = blocks.call(program, "pair_dots", out, (len(numbers),), t, interpret)
    return run(features, weights, cotangent, (sources, targets), table)
