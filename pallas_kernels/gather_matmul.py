"""The fused gather-matmul-scatter: a masked implicit GEMM that writes each output row once."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import blocks
from pallas_kernels.schedule import Schedule
from pallas_kernels.tiles import Tiles


def gather_matmul(
    features: jax.Array,
    kernel: jax.Array,
    bias: jax.Array,
    schedule: Schedule,
    *,
    rows: int,
    groups: int,
    tiles: Tiles,
    precision: Any,
    interpret: bool,
) -> jax.Array:
    """`[N, I]`, `[taps, I // groups, O]` and a bias `[O]` in the accumulator's dtype give `[rows, O]`."""
    taps, group_inputs, outputs = kernel.shape
    depthwise = group_inputs == 1 and outputs == groups
    if depthwise:
        groups = 1
    group_outputs = outputs // groups
    input_blocks = pl.cdiv(group_inputs, tiles.inputs)
    output_blocks = pl.cdiv(group_outputs, tiles.outputs)

    def program(features_ref: Any, kernel_ref: Any, bias_ref: Any, plan: Schedule, out_ref: Any) -> None:
        tile, group = pl.program_id(0), pl.program_id(1) // output_blocks
        lanes = pl.ds(tile * tiles.rows, tiles.rows)
        columns = blocks.span(pl.program_id(1) % output_blocks, tiles.outputs, group_outputs, group * group_outputs)

        def add_block(step: jax.Array, total: jax.Array) -> jax.Array:
            tap, block = plan.tile_taps[tile, step // input_blocks], step % input_blocks
            sources = blocks.row_span(plan.sources[tap, lanes], len(features))
            if depthwise:
                weights = blocks.load(kernel_ref, blocks.span(tap, 1, taps), columns).astype(total.dtype)
                return total + blocks.load(features_ref, sources, columns).astype(total.dtype) * weights
            channels = blocks.span(block, tiles.inputs, group_inputs, group * group_inputs)
            weight_rows = blocks.span(block, tiles.inputs, group_inputs, tap * group_inputs)
            left, right = (
                blocks.load(features_ref, sources, channels),
                blocks.load(kernel_ref, weight_rows, columns),
            )
            return total + blocks.dot(left, right, 1, precision, total.dtype)

        steps = plan.tile_tap_counts[tile] * input_blocks
        total = lax.fori_loop(jnp.int32(0), steps, add_block, jnp.zeros((tiles.rows, tiles.outputs), bias.dtype))
        total += blocks.load_vector(bias_ref, columns, 0)[None, :]
        total = jnp.where((plan.active[lanes] != 0)[:, None], total, jnp.zeros_like(total))
        blocks.store(out_ref, blocks.row_span(plan.targets[lanes], rows), columns, total)

    return pl.pallas_call(
        program,
        jax.ShapeDtypeStruct((rows, outputs), features.dtype),
        grid=(len(schedule.tile_taps), groups * output_blocks),
        compiler_params=blocks.compiler_params(tiles),
        interpret=interpret,
        name="sparsejax_gather_matmul",
    )(features, kernel.reshape(-1, outputs), bias, schedule)
