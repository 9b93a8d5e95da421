"""Prepares the arrays and tiles of the two kernels that multiply, and finishes their results."""

import dataclasses

import jax

from pallas_kernels.chunks import MOST_SEGMENTS
from pallas_kernels.compiler import Compiler
from pallas_kernels.pallas import conv as programs
from pallas_kernels.pallas.rows import Operands, Parts, join_chunks
from pallas_kernels.schedule import Schedule
from pallas_kernels.tiles import Tiling
from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.edges import Edges
from sparsejax.backends._backend import Call, Declined
from sparsejax.backends.gpu import _schedule
from sparsejax.backends.gpu._launch import Program, launch, plain_sums
from sparsejax.backends.gpu._tile_choice import tiling_for
from sparsejax.backends.gpu._tiles import Pass, Work, given_sizes


def tiling_of(
    compiler: Compiler, call: Call, kind: Pass, kernel_shape: tuple[int, ...], groups: int, edges: Edges
) -> Tiling:
    work = Work(kind, call.dtype, kernel_shape, groups, edges.target.capacity, compiler.capability)
    return tiling_for(work, edges.capacity // edges.taps, given_sizes(call.tiles, work))


def tiled_schedule(
    compiler: Compiler,
    call: Call,
    kind: Pass,
    kernel_shape: tuple[int, ...],
    groups: int,
    edges: Edges,
    *,
    may_split: bool,
) -> tuple[Tiling, Schedule]:
    _schedule.check_table_size(edges)
    tiling = tiling_of(compiler, call, kind, kernel_shape, groups, edges)
    tiling = tiling if may_split else dataclasses.replace(tiling, splits=1)
    return tiling, _schedule.schedule(edges, tiling.rows, compiler)


def gather_matmul(
    compiler: Compiler,
    program: Program,
    call: Call,
    features: jax.Array,
    kernel: jax.Array,
    edges: Edges,
    groups: int,
    *more_operands: object,
    kind: Pass = "forward",
    may_split: bool = True,
) -> list[jax.Array]:
    """The result, and any measures that the program takes. `may_split` lets partial results be added afterwards."""
    rows, outputs = call.results.shape
    shape = edges.taps, features.shape[1] // groups, outputs
    tiling, schedule = tiled_schedule(compiler, call, kind, shape, groups, edges, may_split=may_split)
    out = (
        jax.ShapeDtypeStruct((tiling.splits * rows, outputs), accumulator_dtype(call.dtype))
        if tiling.splits > 1
        else call.results
    )
    operands = features, kernel.reshape(-1, kernel.shape[2]), schedule, edges.target.active[None]
    results = launch(compiler, program, *operands, *more_operands, out=out, tiling=tiling, precision=call.precision)
    if tiling.splits > 1:
        return [results[0].reshape(-1, rows, outputs).sum(0).astype(call.results.dtype)]
    return results


def pair_products(
    compiler: Compiler,
    call: Call,
    features: jax.Array,
    cotangent: jax.Array,
    fault: jax.Array,
    edges: Edges,
    groups: int,
    weights: jax.Array | None,
) -> jax.Array:
    taps, group_inputs, outputs = shape = call.results.shape
    if taps > MOST_SEGMENTS:
        raise Declined(f"it takes at most {MOST_SEGMENTS} taps")
    tiling = tiling_of(compiler, call, "kernel_grad", shape, groups, edges)
    parts = Parts(tiling.rows, tiling.splits * taps)
    out = jax.ShapeDtypeStruct((parts.chunks * group_inputs, outputs), accumulator_dtype(call.dtype))
    sources, targets, segments = _schedule.pairs(edges)
    operands = features, cotangent, sources, targets, segments, weights
    mirrored = _schedule.mirrored(edges)
    sums = launch(
        compiler, programs.pair_products, *operands, out=out, tiling=tiling, precision=call.precision, mirrored=mirrored
    )
    (result,) = join_chunks(
        Operands([sums.reshape(parts.chunks, -1)], whole=fault),
        segments,
        measure=plain_sums(1),
        out=[jax.ShapeDtypeStruct((taps, group_inputs * outputs), call.dtype)],
        parts=parts,
        name="join_pair_products",
        compiler=compiler,
    )
    return result.reshape(shape)
