"""Launches the Triton kernels through jax-triton. `pallas.conv` has the same functions, and describes them."""

from typing import Any

import jax
import jax.numpy as jnp
import jax_triton
from jax import lax

from pallas_kernels.chunks import Chunks
from pallas_kernels.schedule import Schedule, Segments
from pallas_kernels.tiles import Tiling
from pallas_kernels.triton import programs


def gather_matmul(
    features: jax.Array,
    weights: jax.Array,
    schedule: Schedule,
    active: jax.Array,
    bias: jax.Array,
    *,
    out: jax.ShapeDtypeStruct,
    tiling: Tiling,
    precision: Any,
    capability: int,
) -> list[jax.Array]:
    """Its only finish is to add `bias [O]`, and it takes no measures."""
    (taps, lanes), rows = schedule.sources.shape, out.shape[0] // tiling.splits
    result = jax_triton.triton_call(
        *(features, weights, bias, *schedule, active),
        kernel=programs.sparsejax_gather_matmul,
        grid=(-(-rows // tiling.rows), tiling.groups * tiling.output_blocks, tiling.splits),
        LANES=lanes,
        TARGET_ROWS=rows,
        TAPS=taps,
        SPLITS=tiling.splits,
        **_common(features, out, tiling, precision, capability),
    )
    return [result]


def pair_products(
    features: jax.Array,
    cotangent: jax.Array,
    sources: jax.Array,
    targets: jax.Array,
    taps: Segments,
    *,
    out: jax.ShapeDtypeStruct,
    tiling: Tiling,
    precision: Any,
    mirrored: bool,
    capability: int,
) -> jax.Array:
    numbers = jnp.arange(out.shape[0] // tiling.group_inputs, dtype=jnp.int32)
    chunks = jax.vmap(Chunks(taps, tiling.rows, len(numbers) - len(taps.counts)).entries_of)(numbers)
    return jax_triton.triton_call(
        *(features, cotangent, sources, targets, *chunks),
        kernel=programs.sparsejax_pair_products,
        grid=(tiling.groups * tiling.input_blocks * tiling.output_blocks * len(numbers),),
        TARGET_ROWS=len(cotangent),
        FORWARD_TAPS=len(taps.counts) // 2 + 1 if mirrored else len(taps.counts),
        **_common(features, out, tiling, precision, capability),
    )


def _common(features: jax.Array, out: Any, tiling: Tiling, precision: Any, capability: int) -> dict[str, Any]:
    return {
        "out_shape": out,
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
        "compute_capability": capability,
        "SOURCE_ROWS": len(features),
        "INPUTS": features.shape[1],
        "OUTPUTS": out.shape[1],
        "GROUP_INPUTS": tiling.group_inputs,
        "GROUP_OUTPUTS": tiling.group_outputs,
        "DEPTHWISE": tiling.depthwise,
        "TILE_ROWS": tiling.rows,
        "TILE_INPUTS": tiling.inputs,
        "TILE_OUTPUTS": tiling.outputs,
        "MORE_OUTPUTS": tiling.more_outputs,
        "INPUT_BLOCKS": tiling.input_blocks,
        "OUTPUT_BLOCKS": tiling.output_blocks,
        "PRECISION": "ieee" if lax.Precision.HIGHEST in (precision or ()) else "tf32",
    }
