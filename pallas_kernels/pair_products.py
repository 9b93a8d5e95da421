"""The kernel's gradient: each tap's sum of outer products over its pairs, split and added in a fixed order."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import blocks
from pallas_kernels.tiles import Tiles

_MOST_SPLITS = 64
_LEAST_SPLIT_PAIRS = 512


def pair_products(
    features: jax.Array,
    cotangent: jax.Array,
    sources: jax.Array,
    targets: jax.Array,
    counts: jax.Array,
    *,
    groups: int,
    tiles: Tiles,
    precision: Any,
    interpret: bool,
) -> jax.Array:
    """`[N, I]` and `[M, O]` give `[taps, I // groups, O]`.

    `sources` and `targets` are `[taps, P]` rows, of which the first `counts[tap]` are pairs.
    """
    (taps, capacity), outputs = sources.shape, cotangent.shape[1]
    group_inputs = features.shape[1] // groups
    depthwise = group_inputs == 1 and outputs == groups
    if depthwise:
        groups = 1
    group_outputs = outputs // groups
    input_blocks = pl.cdiv(group_inputs, tiles.inputs)
    output_blocks = pl.cdiv(group_outputs, tiles.outputs)
    affordable = (features.size + cotangent.size) // (2 * taps * group_inputs * outputs)
    splits = max(1, min(_MOST_SPLITS, affordable, capacity // _LEAST_SPLIT_PAIRS))
    dtype = jnp.float64 if features.dtype == jnp.float64 else jnp.float32

    def program(features_ref: Any, cotangent_ref: Any, pair_refs: Any, counts_ref: Any, out_ref: Any) -> None:
        block, tap, split = (pl.program_id(axis) for axis in range(3))
        group, input_block = block // (input_blocks * output_blocks), block // output_blocks % input_blocks
        channels = blocks.span(input_block, tiles.inputs, group_inputs, group * group_inputs)
        columns = blocks.span(block % output_blocks, tiles.outputs, group_outputs, group * group_outputs)
        count = jnp.minimum(counts_ref[tap], capacity)

        def add_pairs(step: jax.Array, total: jax.Array) -> jax.Array:
            pairs = blocks.span(step * splits + split, tiles.rows, count, tap * capacity)
            source_rows, target_rows = (blocks.load_vector(ref, pairs, -1) for ref in pair_refs)
            left = blocks.load(
                features_ref, blocks.row_span(source_rows, len(features)), columns if depthwise else channels
            )
            right = blocks.load(cotangent_ref, blocks.row_span(target_rows, len(cotangent)), columns)
            if depthwise:
                return total + (left.astype(dtype) * right.astype(dtype)).sum(0, keepdims=True)
            return total + blocks.dot(left, right, 0, precision, dtype)

        height = 1 if depthwise else tiles.inputs
        steps = ((count + tiles.rows - 1) // tiles.rows - split + splits - 1) // splits
        total = lax.fori_loop(jnp.int32(0), steps, add_pairs, jnp.zeros((height, tiles.outputs), dtype))
        out_rows = blocks.span(input_block, height, group_inputs, (split * taps + tap) * group_inputs)
        blocks.store(out_ref, out_rows, columns, total)

    parts = pl.pallas_call(
        program,
        jax.ShapeDtypeStruct((splits * taps * group_inputs, outputs), dtype),
        grid=(groups * input_blocks * output_blocks, taps, splits),
        compiler_params=blocks.compiler_params(tiles),
        interpret=interpret,
        name="sparsejax_pair_products",
    )(features, cotangent, (sources.ravel(), targets.ravel()), counts)
    return parts.reshape(splits, taps, group_inputs, outputs).sum(0).astype(features.dtype)
