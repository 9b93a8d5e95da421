"""The norms' passes in Pallas. Each program runs the definition's own arithmetic on a block of rows."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from pallas_kernels.chunks import MOST_SEGMENTS
from pallas_kernels.compiler import Compiler
from pallas_kernels.pallas import rows as programs
from pallas_kernels.pallas.rows import Measure, OfRows, Operands, Parts, Total
from pallas_kernels.schedule import Segments
from sparsejax._core.affine import Affine, Pair, Statistics
from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.epilogue import Epilogue
from sparsejax._core.sample_rows import SampleRows
from sparsejax.backends import reference
from sparsejax.backends._backend import Call, Declined
from sparsejax.backends.gpu._launch import plain_sums
from sparsejax.backends.reference._norms import centred_rows, followed, standard_sums, through_activation


def moments(compiler: Compiler, call: Call, features: jax.Array, fault: jax.Array, rows: SampleRows) -> Statistics:
    """Each chunk takes its sums about its own mean, and those are then moved to the sample's."""
    measures = chunk_moments, _joined_moments
    return Statistics(*_sample_sums(compiler, call, "moments", Operands(features), fault, rows, *measures))


def moments_of_tiles(compiler: Compiler, call: Call, sums: list[jax.Array], fault: jax.Array) -> Statistics:
    """From the `chunk_moments` that another kernel took of each tile of one sample's rows."""
    tiles = len(sums[0])
    whole, parts = Segments(jnp.zeros(1, jnp.int32), jnp.full(1, tiles, jnp.int32)), Parts(1, tiles)
    return Statistics(*_join(compiler, call, "moments", sums, fault, whole, parts, _joined_moments))


def chunk_moments(total: Total, _: Operands) -> Sequence[jax.Array]:
    """The count, the mean, and the sums of the distance from that mean and of its square."""

    def plain(block: Operands, mask: jax.Array) -> Sequence[jax.Array]:
        wide = accumulator_dtype(block.by_row.dtype)
        return mask[:, None].astype(wide), block.by_row.astype(wide)

    def powers(block: Operands, mask: jax.Array) -> Sequence[jax.Array]:
        centred = centred_rows(block.by_row, centre, SampleRows(mask))
        return centred, centred * centred

    count, whole = total(plain, 2)
    centre = whole / jnp.maximum(count, 1)
    return count, centre, *total(powers, 2)


def _joined_moments(total: Total, fixed: Operands) -> Statistics:
    def moved(block: Operands, _: jax.Array) -> Sequence[jax.Array]:
        count, own_centre, first, second = block.by_row
        offset = own_centre - centre
        return first + count * offset, second + (2 * first + count * offset) * offset

    def mean(sums: jax.Array) -> jax.Array:
        return Epilogue(fixed.whole).finish(sums / jnp.maximum(count, 1))

    count, whole = total(lambda block, _: (block.by_row[0], block.by_row[0] * block.by_row[1]), 2)
    centre = mean(whole)
    drift, square = map(mean, total(moved, 2))
    return Statistics(centre, drift, _not_negative(square - drift * drift), count)


def follow_statistics(
    compiler: Compiler, call: Call, running: Pair, statistics: Statistics, *, momentum: float
) -> Pair:
    if len(running[0]) > programs.LONGEST_VECTOR:
        raise Declined
    return programs.map_vectors(
        (running, Statistics._make(each[0] for each in statistics)),
        function=lambda vectors: followed(vectors[0], vectors[1], momentum),
        out=call.results,
        name="follow_statistics",
        compiler=compiler,
    )


def normalise(
    compiler: Compiler, call: Call, affine: Affine, after: jax.Array | None, fault: jax.Array, rows: SampleRows
) -> jax.Array:
    """It does not wait for `after`. XLA then sees that the backward pass repeats a launch, and runs it once."""
    return _normalise(compiler, call, affine, fault, rows)


@jax.jit(static_argnums=(0, 1))  # two traces of one program would differ in their source locations
def _normalise(compiler: Compiler, call: Call, affine: Affine, fault: jax.Array, rows: SampleRows) -> jax.Array:
    def of_block(block: Operands, mask: jax.Array) -> Sequence[jax.Array]:
        return [reference.normalise(call, _affine_in(block, affine), None, block.whole, SampleRows(mask))]

    return _each_row(compiler, call, "normalise", _operands(affine, fault), rows, of_block)[0]


def affine_slopes(
    compiler: Compiler, call: Call, cotangent: jax.Array, affine: Affine, fault: jax.Array, rows: SampleRows
) -> Pair:
    if affine.result is not None:
        cotangent, affine = _past_the_relu(cotangent, affine, fault, rows)

    def terms(block: Operands, mask: jax.Array) -> Sequence[jax.Array]:
        own, active = _affine_in(block, affine), SampleRows(mask)
        slopes = through_activation(block.by_row["cotangent"], own, active)
        return slopes, slopes * centred_rows(own.features, own.statistics.centre, active)

    def of_chunk(total: Total, fixed: Operands) -> Sequence[jax.Array]:
        plain, weighted = total(terms, 2)
        return standard_sums(plain, weighted, dataclasses.replace(affine, statistics=fixed.by_segment["statistics"]))

    operands = _operands(affine, None, cotangent)
    bias, scale = _sample_sums(compiler, call, "affine_slopes", operands, fault, rows, of_chunk, plain_sums(2))
    return bias, scale


def row_slopes(
    compiler: Compiler,
    call: Call,
    cotangents: tuple[jax.Array, Pair],
    affine: Affine,
    fault: jax.Array,
    rows: SampleRows,
    *,
    with_residual: bool,
) -> tuple[jax.Array, jax.Array | None]:
    if affine.result is not None:
        slopes, affine = _past_the_relu(cotangents[0], affine, fault, rows)
        alone = call._replace(results=call.results[0])
        features, _ = row_slopes(compiler, alone, (slopes, cotangents[1]), affine, fault, rows, with_residual=False)
        return features, slopes if with_residual else None

    def of_block(block: Operands, mask: jax.Array) -> Sequence[jax.Array]:
        given, own = (block.by_row["cotangent"], block.by_segment["sums"]), _affine_in(block, affine)
        slopes = reference.row_slopes(call, given, own, block.whole, SampleRows(mask), with_residual=with_residual)
        return jax.tree.leaves(slopes)

    features, *residual = _each_row(compiler, call, "row_slopes", _operands(affine, fault, *cotangents), rows, of_block)
    return features, residual[0] if with_residual else None


def _past_the_relu(
    cotangent: jax.Array, affine: Affine, fault: jax.Array, rows: SampleRows
) -> tuple[jax.Array, Affine]:
    """The gradient before the ReLU that ends a residual block, and the norm without that.

    It is the residual's gradient too, so it must be written in any case. XLA does so once for both backward passes, and
    in the loop that adds up the cotangent of a block whose result is used twice.
    """
    slopes = Epilogue(fault, dtype=affine.features.dtype).finish(through_activation(cotangent, affine, rows), rows.mask)
    return slopes, dataclasses.replace(affine, result=None, activation="identity")


def _operands(
    affine: Affine, fault: jax.Array | None, cotangent: jax.Array | None = None, sums: Pair | None = None
) -> Operands:
    by_row = {"features": affine.features, "residual": affine.residual, "cotangent": cotangent}
    by_sample = {"statistics": affine.statistics, "sums": sums}
    return Operands(by_row, by_sample, {"scale": affine.scale, "bias": affine.bias}, fault)


def _affine_in(block: Operands, affine: Affine) -> Affine:
    by_row = {name: block.by_row[name] for name in ("features", "residual")}
    return dataclasses.replace(affine, statistics=block.by_segment["statistics"], **by_row, **block.by_column)


def _each_row(
    compiler: Compiler, call: Call, name: str, operands: Operands, rows: SampleRows, function: OfRows
) -> list[jax.Array]:
    samples, out = None if rows.batch is None else rows.numbers(), jax.tree.leaves(call.results)
    return programs.map_rows(operands, rows.mask, samples, function=function, out=out, name=name, compiler=compiler)


def _sample_sums(
    compiler: Compiler,
    call: Call,
    name: str,
    operands: Operands,
    fault: jax.Array,
    rows: SampleRows,
    of_chunk: Measure,
    joined: Measure,
) -> list[jax.Array]:
    """Two launches. `of_chunk` gives as many arrays as the kernel has results, and `joined` makes those of them."""
    if rows.samples > MOST_SEGMENTS:
        raise Declined(f"it takes at most {MOST_SEGMENTS} samples")
    out = jax.tree.leaves(call.results)
    counts = jnp.full(1, len(rows.mask), jnp.int32) if rows.batch is None else rows.counts()
    samples = Segments(jnp.cumsum(counts, dtype=jnp.int32) - counts, counts)
    parts = programs.row_parts(len(rows.mask), out[0].shape[1], rows.samples)
    partial = [jax.ShapeDtypeStruct((parts.chunks, each.shape[1]), each.dtype) for each in out]
    order = None if rows.batch is None else rows.order
    sums = programs.measure_chunks(
        operands, rows.mask, order, samples, measure=of_chunk, out=partial, parts=parts, name=name, compiler=compiler
    )
    return _join(compiler, call, name, sums, fault, samples, parts, joined)


@jax.jit(static_argnums=(0, 1, 2, 6, 7))  # traced once for all the layers of a size
def _join(
    compiler: Compiler,
    call: Call,
    name: str,
    sums: list[jax.Array],
    fault: jax.Array,
    samples: Segments,
    parts: Parts,
    joined: Measure,
) -> list[jax.Array]:
    return programs.join_chunks(
        Operands(sums, whole=fault),
        samples,
        measure=joined,
        out=jax.tree.leaves(call.results),
        parts=parts,
        name=f"join_{name}",
        compiler=compiler,
    )


def _not_negative(values: jax.Array) -> jax.Array:
    return jnp.where(values < 0, jnp.zeros_like(values), values)  # keeps a NaN, which a GPU's maximum drops
