"""The passes of a norm over its rows: two forward and two backward, and the transposes of the latter.

`N` is the rows, `C` the channels and `S` the samples. Arrays `[S, C]` have the accumulator's dtype, and arrays `[N, C]`
that of the features.
"""

import dataclasses

import jax
import jax.numpy as jnp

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
    centred = _centred(features, centre, rows)
    return Statistics.about(centre, mean(centred), mean(jnp.square(centred)), jnp.broadcast_to(count, centre.shape))


def normalise(call: Call, features: jax.Array, centre: jax.Array, epilogue: Epilogue, rows: SampleRows) -> jax.Array:
    """`features - centre`, finished by an epilogue whose scale and shift are `[S, C]`."""
    return _for_rows(epilogue, rows).finish(_centred(features, centre, rows), rows.mask).astype(features.dtype)


def affine_slopes(call: Call, cotangent: jax.Array, affine: Affine, fault: Record, rows: SampleRows) -> Pair:
    """The gradients `[S, C]` of `normalise` for its shift and its scale."""
    slopes = _through_activation(cotangent, affine, rows)
    weighted = slopes * _centred(affine.features, affine.centre, rows)
    return Epilogue(fault).finish(_sums(slopes, rows)), Epilogue(fault).finish(_sums(weighted, rows))


def affine_change(call: Call, changes: Pair, affine: Affine, fault: Record, rows: SampleRows) -> jax.Array:
    """The transpose of `affine_slopes`: how `normalise` follows changes of its shift and its scale."""
    change = _through_activation(_line(changes, affine, rows), affine, rows)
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
    slopes = _through_activation(cotangents[0], affine, rows)
    finish = Epilogue(fault, dtype=affine.features.dtype).finish
    for_features = finish(slopes * _spread(affine.scale, rows) + _line(cotangents[1], affine, rows), rows.mask)
    return for_features, finish(slopes, rows.mask) if with_residual else None


def row_change(
    call: Call, changes: tuple[jax.Array, jax.Array | None], affine: Affine, fault: Record, rows: SampleRows
) -> tuple[jax.Array, Pair]:
    """For changes of the features and any residual: that of `normalise`, and two sums that give those of the moments.

    The sums are of the features' change, and of that times `features - centre`.
    """
    moved = _active(changes[0], rows)
    change = moved * _spread(affine.scale, rows) + (0 if changes[1] is None else _active(changes[1], rows))
    return (
        Epilogue(fault, dtype=changes[0].dtype).finish(_through_activation(change, affine, rows), rows.mask),
        affine_slopes(call, moved, affine.without_activation(), fault, rows),
    )


def _through_activation(slopes: jax.Array, affine: Affine, rows: SampleRows) -> jax.Array:
    epilogue = _for_rows(affine.epilogue(None), rows)
    if affine.result is None:
        residual = None if affine.residual is None else _active(affine.residual, rows)
        value = dataclasses.replace(epilogue, residual=residual).affine(_centred(affine.features, affine.centre, rows))
    else:
        value = _active(affine.result, rows)
    return epilogue.times_slope(_active(slopes, rows), value)


def _line(terms: Pair, affine: Affine, rows: SampleRows) -> jax.Array:
    return _spread(terms[0], rows) + _spread(terms[1], rows) * _centred(affine.features, affine.centre, rows)


def _for_rows(epilogue: Epilogue, rows: SampleRows) -> Epilogue:
    assert epilogue.scale is not None and epilogue.shift is not None
    return dataclasses.replace(epilogue, scale=_spread(epilogue.scale, rows), shift=_spread(epilogue.shift, rows))


def _active(values: jax.Array, rows: SampleRows) -> jax.Array:
    return jnp.where(rows.mask[:, None], values.astype(accumulator_dtype(values.dtype)), 0)


def _centred(features: jax.Array, centre: jax.Array, rows: SampleRows) -> jax.Array:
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
