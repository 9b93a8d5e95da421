"""The two kernels in Pallas. `triton_conv` has the same functions."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from pallas_kernels import pallas_blocks as blocks
from pallas_kernels.schedule import Schedule
from pallas_kernels.tiles import Tiling


def gather_matmul(
    features: jax.Array,
    weights: jax.Array,
    bias: jax.Array,
    schedule: Schedule,
    active: jax.Array,
    *,
    out: jax.ShapeDtypeStruct,
    tiling: Tiling,
    precision: Any,
    interpret: bool = False,
) -> jax.Array:
    """A masked implicit GEMM that writes each row of `out [splits * M, O]` once.

    `features` is `[N, I]`, `weights` is `[taps * I // groups, O]`, `bias` is `[O]` in the accumulator's dtype, and
    `active [1]` counts the active slots.
    """
    t, rows = tiling, out.shape[0] // tiling.splits

    def program(features_ref: Any, weights_ref: Any, bias_ref: Any, plan: Any, active_ref: Any, out_ref: Any) -> None:
        tile, group, split = pl.program_id(0), pl.program_id(1) // t.output_blocks, pl.program_id(2)
        lanes = pl.ds(tile * t.rows, t.rows)
        columns = blocks.span(pl.program_id(1) % t.output_blocks, t.outputs, t.group_outputs, group * t.group_outputs)

        def add_block(step: jax.Array, total: jax.Array) -> jax.Array:
            tap, block = plan.tile_taps[tile, step // t.input_blocks], step % t.input_blocks
            sources = blocks.row_span(plan.sources[tap, lanes], len(features))
            if t.depthwise:
                factors = blocks.load(weights_ref, blocks.span(tap, 1, len(weights)), columns).astype(total.dtype)
                return total + blocks.load(features_ref, sources, columns).astype(total.dtype) * factors
            left = blocks.load(
                features_ref, sources, blocks.span(block, t.inputs, t.group_inputs, group * t.group_inputs)
            )
            right = blocks.load(
                weights_ref, blocks.span(block, t.inputs, t.group_inputs, tap * t.group_inputs), columns
            )
            return total + blocks.dot(left, right, 1, precision, total.dtype)

        first, end = (plan.tile_tap_counts[tile] * part // t.splits * t.input_blocks for part in (split, split + 1))
        total = lax.fori_loop(first, end, add_block, jnp.zeros((t.rows, t.outputs), bias.dtype))
        total += blocks.load_vector(bias_ref, columns._replace(valid=columns.valid & (split == 0)), 0)[None, :]
        total = jnp.where((plan.slots[lanes] < active_ref[0])[:, None], total, jnp.zeros_like(total))
        targets = blocks.row_span(plan.targets[lanes], rows)
        blocks.store(out_ref, targets._replace(indices=targets.indices + split * rows), columns, total)

    grid = (pl.cdiv(rows, t.rows), t.groups * t.output_blocks, t.splits)
    return _call(program, "gather_matmul", out, grid, t, interpret)(features, weights, bias, schedule, active)


def pair_products(
    features: jax.Array,
    cotangent: jax.Array,
    sources: jax.Array,
    targets: jax.Array,
    counts: jax.Array,
    *,
    out: jax.ShapeDtypeStruct,
    tiling: Tiling,
    precision: Any,
    interpret: bool = False,
) -> jax.Array:
    """Each tap's sum of outer products over its pairs, as `out [splits * taps * I // groups, O]`.

    `features` is `[N, I]` and `cotangent` `[M, O]`. `sources` and `targets` are `[taps * P]` rows, and the first
    `counts[tap]` of each tap's are pairs.
    """
    t, taps, capacity = tiling, len(counts), len(sources) // len(counts)
    height = 1 if t.depthwise else t.inputs

    def program(features_ref: Any, cotangent_ref: Any, pair_refs: Any, counts_ref: Any, out_ref: Any) -> None:
        block, tap, split = (pl.program_id(axis) for axis in range(3))
        group, input_block = block // (t.input_blocks * t.output_blocks), block // t.output_blocks % t.input_blocks
        columns = blocks.span(block % t.output_blocks, t.outputs, t.group_outputs, group * t.group_outputs)
        channels = (
            columns if t.depthwise else blocks.span(input_block, t.inputs, t.group_inputs, group * t.group_inputs)
        )
        count = jnp.minimum(counts_ref[tap], capacity)

        def add_pairs(step: jax.Array, total: jax.Array) -> jax.Array:
            pairs = blocks.span(step * t.splits + split, t.rows, count, tap * capacity)
            source_rows, target_rows = (blocks.load_vector(ref, pairs, -1) for ref in pair_refs)
            left = blocks.load(features_ref, blocks.row_span(source_rows, len(features)), channels)
            right = blocks.load(cotangent_ref, blocks.row_span(target_rows, len(cotangent)), columns)
            if t.depthwise:
                return total + (left.astype(out.dtype) * right.astype(out.dtype)).sum(0, keepdims=True)
            return total + blocks.dot(left, right, 0, precision, out.dtype)

        steps = ((count + t.rows - 1) // t.rows - split + t.splits - 1) // t.splits
        total = lax.fori_loop(jnp.int32(0), steps, add_pairs, jnp.zeros((height, t.outputs), out.dtype))
        out_rows = blocks.span(input_block, height, t.group_inputs, (split * taps + tap) * t.group_inputs)
        blocks.store(out_ref, out_rows, columns, total)

    grid = (t.groups * t.input_blocks * t.output_blocks, taps, t.splits)
    return _call(program, "pair_products", out, grid, t, interpret)(features, cotangent, (sources, targets), counts)


def _call(program: Any, name: str, out: Any, grid: tuple[int, ...], tiling: Tiling, interpret: bool) -> Any:
    # The kernels run on one device's arrays, but under shard_map Pallas wants that said.
    out = jax.ShapeDtypeStruct(out.shape, out.dtype, manual_axis_type=jax.sharding.ManualAxisType())
    params = pltriton.CompilerParams(num_warps=tiling.warps, num_stages=tiling.stages)
    return pl.pallas_call(
        program, out, grid=grid, compiler_params=params, interpret=interpret, name=f"sparsejax_{name}"
    )
