"""The layers that treat each row alone: the linear layer, the layer norm, and an activation apart from them.

`N` is the rows, of which `mask [N]` says which are active. The others may hold anything, and are zeros in a result.
Vectors have the accumulator's dtype.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.epilogue import Epilogue
from sparsejax.backends._backend import Call


class LayerParts(NamedTuple):
    """A slope or a change for each array that a layer norm reads."""

    features: jax.Array  # [N, C]
    scale: jax.Array  # [C]
    shift: jax.Array  # [C]


def linear(
    call: Call, features: jax.Array, kernel: jax.Array, epilogue: Epilogue, mask: jax.Array, *, flipped: bool
) -> jax.Array:
    """`features [N, I]` and `kernel [I, O]`, or if `flipped` `[O, I]`, give `[N, O]`. The epilogue has no scale."""
    sums = _product(call, _active(features, mask), 1, kernel, int(flipped))
    return epilogue.finish(sums, mask).astype(features.dtype)


def linear_with_values(
    call: Call, features: jax.Array, kernel: jax.Array, epilogue: Epilogue, mask: jax.Array, *, flipped: bool
) -> tuple[jax.Array, jax.Array]:
    """The same, and the values that go into the activation, which its slope needs."""
    sums = _product(call, _active(features, mask), 1, kernel, int(flipped))
    out, values = (each.finish(sums, mask) for each in (epilogue, dataclasses.replace(epilogue, activation="identity")))
    return out.astype(features.dtype), values.astype(features.dtype)


def linear_grad(call: Call, features: jax.Array, cotangent: jax.Array, fault: jax.Array, mask: jax.Array) -> jax.Array:
    """`features [N, I]` and `cotangent [N, O]` give `[I, O]`."""
    sums = _product(call, _active(features, mask), 0, _active(cotangent, mask), 0)
    return Epilogue(fault, dtype=features.dtype).finish(sums)


def shift_change(call: Call, shift: jax.Array, fault: jax.Array, mask: jax.Array, *, dtype: np.dtype) -> jax.Array:
    """`shift [C]` in each active row of `[N, C]`."""
    return Epilogue(fault, dtype=dtype).finish(jnp.broadcast_to(shift[None], (len(mask), len(shift))), mask)


def shift_slopes(call: Call, cotangent: jax.Array, fault: jax.Array, mask: jax.Array) -> jax.Array:
    """Its transpose: `[C]`, the sum of the active rows."""
    return Epilogue(fault).finish(_widened(cotangent, mask).sum(0))


def layer_norm(call: Call, features: jax.Array, epilogue: Epilogue, mask: jax.Array, *, epsilon: float) -> jax.Array:
    """Takes its mean off each row of `features [N, C]`, and divides by its spread. The epilogue scales and shifts."""
    return epilogue.finish(_standardised(features, mask, epsilon)[0], mask).astype(features.dtype)


def layer_change(
    call: Call,
    changes: LayerParts,
    features: jax.Array,
    scale: jax.Array,
    fault: jax.Array,
    mask: jax.Array,
    *,
    epsilon: float,
) -> jax.Array:
    """`[N, C]`: the tangent of a `layer_norm` that has no residual or activation."""
    standard, reciprocal_spread = _standardised(features, mask, epsilon)
    moved = _beyond_statistics(_widened(changes.features, mask), standard) * reciprocal_spread
    change = moved * scale[None] + standard * changes.scale[None] + changes.shift[None]
    return Epilogue(fault, dtype=features.dtype).finish(change, mask)


def layer_slopes(
    call: Call,
    cotangent: jax.Array,
    features: jax.Array,
    scale: jax.Array,
    fault: jax.Array,
    mask: jax.Array,
    *,
    epsilon: float,
) -> LayerParts:
    """The transpose of `layer_change`."""
    (standard, reciprocal_spread), cotangent = _standardised(features, mask, epsilon), _widened(cotangent, mask)
    for_features = _beyond_statistics(cotangent * scale[None], standard) * reciprocal_spread
    return LayerParts(
        Epilogue(fault, dtype=features.dtype).finish(for_features, mask),
        Epilogue(fault).finish((cotangent * standard).sum(0)),
        Epilogue(fault).finish(cotangent.sum(0)),
    )


def activate(call: Call, values: jax.Array, fault: jax.Array, mask: jax.Array, *, activation: str) -> jax.Array:
    """The activation of `values [N, C]`."""
    return Epilogue(fault, activation=activation, dtype=values.dtype).finish(_widened(values, mask), mask)


def activation_change(
    call: Call, change: jax.Array, values: jax.Array, fault: jax.Array, mask: jax.Array, *, activation: str
) -> jax.Array:
    """`change [N, C]` times the activation's slope at `values`."""
    scaled = Epilogue(fault, activation=activation).times_slope(_widened(change, mask), _widened(values, mask))
    return Epilogue(fault, dtype=values.dtype).finish(scaled, mask)


def _active(rows: jax.Array, mask: jax.Array) -> jax.Array:
    return jnp.where(mask[:, None], rows, jnp.zeros((), rows.dtype))


def _widened(rows: jax.Array, mask: jax.Array) -> jax.Array:
    return _active(rows, mask).astype(accumulator_dtype(rows.dtype))


def _product(call: Call, left: jax.Array, left_axis: int, right: jax.Array, right_axis: int) -> jax.Array:
    axes = ((left_axis,), (right_axis,)), ((), ())
    return lax.dot_general(left, right, axes, call.precision, accumulator_dtype(left.dtype))


def _standardised(features: jax.Array, mask: jax.Array, epsilon: float) -> tuple[jax.Array, jax.Array]:
    """`[N, C]`, and the reciprocal of each row's spread, `[N, 1]`."""
    rows = _widened(features, mask)
    rows -= rows[:, :1]  # so equal numbers give their exact mean, and a large offset costs no digits
    rows -= rows.mean(1, keepdims=True)
    var = jnp.where(mask[:, None], jnp.square(rows).mean(1, keepdims=True), jnp.ones((), rows.dtype))
    reciprocal_spread = lax.rsqrt(var + epsilon)
    return rows * reciprocal_spread, reciprocal_spread


def _beyond_statistics(rows: jax.Array, standard: jax.Array) -> jax.Array:
    """The part of a change that moves neither the mean nor the spread. It is its own transpose."""
    return rows - rows.mean(1, keepdims=True) - standard * (rows * standard).mean(1, keepdims=True)
