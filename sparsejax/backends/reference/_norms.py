"""The passes of a norm over its rows: two forward and two backward, and the transposes of the latter.

`N` is the rows, `C` the channels and `S` the samples. Arrays `[S, C]` have the accumulator's dtype, and arrays `[N, C]`
that of the features.
"""

import jax
import jax.numpy as jnp

from sparsejax._core import faults
from sparsejax._core.affine import Affine, Pair, Statistics
from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.epilogue import Epilogue
from sparsejax._core.faults import Record
from sparsejax._core.rows import gather_rows
from sparsejax._core.runs import run_totals
from sparsejax._core.sample_rows import SampleRows
from sparsejax.backends._backend import Call


def moments(call: Call, features: jax.Array, fault: Record, rows: SampleRows) -> Statistics:
    """Those of each sample's active rows, or zeros if it has none. Backends may round the centre differently."""
    count = _sums(jnp.ones((len(features), 1), accumulator_dtype(features.dtype)), rows)

    def mean(values: jax.Array) -> jax.Array:
        return Epilogue(fault).finish(_sums(values, rows) / jnp.maximum(count, 1))

    centre = mean(features)
    centred = centred_rows(features, centre, rows)
    return Statistics.about(centre, mean(centred), mean(jnp.square(centred)), jnp.broadcast_to(count, centre.shape))


def follow_statistics(call: Call, running: Pair, statistics: Statistics, *, momentum: float) -> Pair:
    """Moves a running mean and variance `[C]` toward one sample's, if those are finite and of at least two rows."""
    return followed(running, Statistics._make(each[0] for each in statistics), momentum)


def followed(running: Pair, statistics: Statistics, momentum: float) -> Pair:
    """`follow_statistics`, with all arrays `[C]`."""
    centre, drift, var, size = statistics
    # A mean that is not finite spoils the variance too. Pallas has no `all`.
    usable = (size >= 2) & ((abs(var) < jnp.inf).astype(jnp.int32).min() > 0)
    unbiased = var * (1 + 1 / jnp.maximum(size - 1, 1))
    mean, var = (
        jnp.where(usable, momentum * old + (1 - momentum) * new.astype(old.dtype), old)
        for old, new in zip(running, (centre + drift, unbiased), strict=True)
    )
    return mean, var


def normalise(call: Call, affine: Affine, after: jax.Array | None, fault: Record, rows: SampleRows) -> jax.Array:
    """What `Affine` describes. A backend may wait for the array `after`, which it does not read."""
    centred = centred_rows(affine.features, affine.statistics.centre, rows)
    return _epilogue(affine, fault, rows).finish(centred, rows.mask).astype(affine.features.dtype)


def affine_slopes(call: Call, cotangent: jax.Array, affine: Affine, fault: Record, rows: SampleRows) -> Pair:
    """Each sample's part `[S, C]` of the gradients for the bias and the scale."""
    return _line_sums(through_activation(cotangent, affine, rows), affine, fault, rows)


def affine_change(call: Call, changes: Pair, affine: Affine, fault: Record, rows: SampleRows) -> jax.Array:
    """The transpose of `affine_slopes`: how `normalise` follows changes of each sample's bias and scale."""
    change = through_activation(_line(changes, affine, rows), affine, rows)
    return Epilogue(fault, dtype=affine.features.dtype).finish(change, rows.mask)


def row_slopes(
    call: Call,
    cotangents: tuple[jax.Array, Pair],
    affine: Affine,
    fault: Record,
    rows: SampleRows,
    *,
    with_residual: bool,
) -> tuple[jax.Array, jax.Array | None]:
    """The gradients `[N, C]` for the features and any residual. It is the transpose of `row_change`."""
    slopes, (first, second) = through_activation(cotangents[0], affine, rows), cotangents[1]
    direct = slopes * _spread(affine.scaled(affine.reciprocal_spread()), rows)
    by_statistics = _line((first * _share(affine), second * _share(affine)), affine, rows)
    finish = Epilogue(fault, dtype=affine.features.dtype).finish
    return finish(direct + by_statistics, rows.mask), finish(slopes, rows.mask) if with_residual else None


def row_change(
    call: Call, changes: tuple[jax.Array, jax.Array | None], affine: Affine, fault: Record, rows: SampleRows
) -> tuple[jax.Array, Pair]:
    """For changes of the features and any residual: that of `normalise` with fixed statistics, and that of those.

    The latter is these rows' part in the changes of the mean and of `sqrt(var + epsilon)`, each over that root.
    """
    moved = _active(changes[0], rows)
    change = moved * _spread(affine.scaled(affine.reciprocal_spread()), rows)
    change += 0 if changes[1] is None else _active(changes[1], rows)
    first, second = _line_sums(moved, affine, fault, rows)
    return (
        Epilogue(fault, dtype=changes[0].dtype).finish(through_activation(change, affine, rows), rows.mask),
        (first * _share(affine), second * _share(affine)),
    )


def _share(affine: Affine) -> jax.Array:
    return affine.reciprocal_spread() / jnp.maximum(affine.statistics.size, 1)


def _epilogue(affine: Affine, fault: Record, rows: SampleRows) -> Epilogue:
    """It finishes `features - centre`."""
    scale = affine.scaled(affine.reciprocal_spread())
    shift = (0 if affine.bias is None else affine.bias[None]) - affine.statistics.drift * scale
    residual = None if affine.residual is None else _active(affine.residual, rows)
    return Epilogue(fault, _spread(scale, rows), _spread(shift, rows), residual, activation=affine.activation)


def through_activation(slopes: jax.Array, affine: Affine, rows: SampleRows) -> jax.Array:
    epilogue = _epilogue(affine, faults.NONE, rows)
    if affine.result is None:
        value = epilogue.affine(centred_rows(affine.features, affine.statistics.centre, rows))
    else:
        value = _active(affine.result, rows)
    return epilogue.times_slope(_active(slopes, rows), value)


def _line(terms: Pair, affine: Affine, rows: SampleRows) -> jax.Array:
    """`terms[0] + terms[1] * standard`."""
    gain = terms[1] * affine.reciprocal_spread()
    centred = centred_rows(affine.features, affine.statistics.centre, rows)
    return _spread(terms[0] - affine.statistics.drift * gain, rows) + _spread(gain, rows) * centred


def _line_sums(values: jax.Array, affine: Affine, fault: Record, rows: SampleRows) -> Pair:
    """The transpose of `_line`: the sums of `values`, and of `values * standard`."""
    centred = centred_rows(affine.features, affine.statistics.centre, rows)
    total, weighted = (Epilogue(fault).finish(_sums(each, rows)) for each in (values, values * centred))
    return standard_sums(total, weighted, affine)


def standard_sums(total: jax.Array, weighted: jax.Array, affine: Affine) -> Pair:
    """From the sums of `values` and of `values * (features - centre)`, to those with `standard` for the latter."""
    return total, (weighted - affine.statistics.drift * total) * affine.reciprocal_spread()


def _active(values: jax.Array, rows: SampleRows) -> jax.Array:
    return jnp.where(rows.mask[:, None], values.astype(accumulator_dtype(values.dtype)), 0)


def centred_rows(features: jax.Array, centre: jax.Array, rows: SampleRows) -> jax.Array:
    return _active(features.astype(centre.dtype) - _spread(centre, rows), rows)


def _spread(values: jax.Array, rows: SampleRows) -> jax.Array:
    """`[S, C]` to what broadcasts against `[N, C]`."""
    return values if rows.batch is None else gather_rows(values, rows.numbers())


def _sums(values: jax.Array, rows: SampleRows) -> jax.Array:
    """`[N, C]` to `[S, C]`."""
    if rows.batch is None:
        return _active(values, rows).sum(0, keepdims=True)
    tiles = rows.tiles()
    return run_totals(tiles.gather(values).sum(1), tiles.samples, rows.samples, jnp.add)
