"""Reductions along axes, running ones, and those over windows."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparsejax.backends.onnx._nodes import node
from sparsejax.interop._export.comparisons import as_signed
from sparsejax.interop._export.refusal import Refused
from sparsejax.interop._export.rewrite import Function, Rewrite, is_float

_LONG = 1024  # onnxruntime adds one term after another, so beyond this many float32 would drift


def _neutral(combine: Function, dtype: np.dtype) -> np.ndarray:
    """What changes no result."""
    least, greatest = (False, True) if dtype == np.bool_ else (-np.inf, np.inf)
    if jnp.issubdtype(dtype, jnp.integer):
        least, greatest = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    neutrals: dict[Function, float] = {lax.add: 0, lax.mul: 1, lax.max: least, lax.min: greatest}
    return np.array(neutrals[combine], dtype)


def _without(axes: Sequence[int], operand: jax.Array) -> tuple[int, ...]:
    return tuple(size for axis, size in enumerate(operand.shape) if axis not in axes)


def _reduction(combine: Function, reduce: Function) -> Function:
    """Spares `reduce` an empty array, on which runtimes disagree, and no axes, which in ONNX means all."""

    def rewrite(operand: jax.Array, *, axes: Sequence[int], **_: object) -> jax.Array:
        if not operand.size:
            return jnp.full(_without(axes, operand), _neutral(combine, operand.dtype))
        return reduce(operand, sorted(axes)) if axes else operand

    return rewrite


def _reduced(op_type: str, operand: jax.Array, axes: Sequence[int]) -> jax.Array:
    return node(op_type, _without(axes, operand), operand.dtype, operand, np.array(axes, np.int64), keepdims=0)


def _for_summing(operand: jax.Array, axes: Sequence[int]) -> jax.Array:
    return operand.astype(np.float64) if math.prod(operand.shape[axis] for axis in axes) > _LONG else operand


def _sum(operand: jax.Array, axes: Sequence[int]) -> jax.Array:
    """onnxruntime reduces integers as float64, which rounds and does not wrap."""
    if is_float(operand):
        return _reduced("ReduceSum", _for_summing(operand, axes), axes).astype(operand.dtype)
    ones = jnp.ones([operand.shape[axis] for axis in axes], operand.dtype)
    return lax.dot_general(operand, ones, ((axes, range(len(axes))), ((), ())))


def _product(operand: jax.Array, axes: Sequence[int]) -> jax.Array:
    """Likewise."""
    return _reduced("ReduceProd", operand, axes) if is_float(operand) else _by_halves(lax.mul, operand, axes)


def _by_halves(combine: Function, operand: jax.Array, axes: Sequence[int]) -> jax.Array:
    """For a `combine` that has no sound operator to reduce with."""
    rows = jnp.moveaxis(operand, axes, range(len(axes))).reshape(-1, *_without(axes, operand))
    while half := len(rows) // 2:
        rows = jnp.concatenate([combine(rows[:half], rows[half : 2 * half]), rows[2 * half :]])
    return rows[0]


def _extreme(op_type: str, combine: Function, operand: jax.Array, axes: Sequence[int]) -> jax.Array:
    """The operator may pass over a NaN, and has the fault of `Max` for int64."""
    if operand.dtype in (np.int64, np.uint64):
        return _by_halves(combine, operand, axes)
    result = _reduced(op_type, operand, axes)
    return jnp.where(jnp.isnan(operand).any(axes), np.nan, result) if is_float(operand) else result


def _truth(name: str, reduce: Function, operand: jax.Array, *, axes: Sequence[int], **_: object) -> jax.Array:
    if operand.dtype != bool:
        raise Refused(f"`{name}` on the bits of {operand.dtype}")
    return reduce(operand.astype(np.int32), axes=axes) > 0


def _place_of_extreme(op_type: str, operand: jax.Array, *, axes: Sequence[int], index_dtype: np.dtype) -> jax.Array:
    """A NaN counts as the extreme."""
    (axis,) = axes
    place = node(op_type, _without(axes, operand), np.int64, as_signed(operand), axis=axis, keepdims=0)
    if is_float(operand):
        place = jnp.where(jnp.isnan(operand).any(axis), jnp.isnan(operand).argmax(axis), place)
    return place.astype(index_dtype)


def _running_sum(operand: jax.Array, *, axis: int, reverse: bool) -> jax.Array:
    terms = _for_summing(operand, [axis]) if is_float(operand) else operand
    terms = terms.astype(np.int64) if terms.dtype == np.uint64 else terms  # which wraps alike
    return node("CumSum", terms.shape, terms.dtype, terms, np.int64(axis), reverse=int(reverse)).astype(operand.dtype)


def _running(combine: Function, operand: jax.Array, *, axis: int, reverse: bool) -> jax.Array:
    """Each step doubles how far back an entry has looked."""
    rows, step = jnp.moveaxis(jnp.flip(operand, axis) if reverse else operand, axis, 0), 1
    while step < len(rows):
        rows, step = jnp.concatenate([rows[:step], combine(rows[:-step], rows[step:])]), 2 * step
    return jnp.moveaxis(rows[::-1] if reverse else rows, 0, axis)


def _pool(
    combine: Function,
    operand: jax.Array,
    *,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
) -> jax.Array:
    """One axis after another, since ONNX's pools have at most three."""
    spaces = [(*ends, step - 1) for ends, step in zip(padding, base_dilation, strict=True)]
    operand = lax.pad(operand, _neutral(combine, operand.dtype), spaces)
    for axis, (size, stride, step) in enumerate(zip(window_dimensions, window_strides, window_dilation, strict=True)):
        span = operand.shape[axis] - (size - 1) * step
        taps = (lax.slice_in_dim(operand, tap * step, tap * step + span, stride, axis) for tap in range(size))
        operand = functools.reduce(combine, taps)
    return operand


REWRITES: dict[str, Rewrite] = {
    "reduce_sum": _reduction(lax.add, _sum),
    "reduce_prod": _reduction(lax.mul, _product),
    "reduce_max": _reduction(lax.max, functools.partial(_extreme, "ReduceMax", lax.max)),
    "reduce_min": _reduction(lax.min, functools.partial(_extreme, "ReduceMin", lax.min)),
    "reduce_or": functools.partial(_truth, "reduce_or", _reduction(lax.max, functools.partial(_reduced, "ReduceMax"))),
    "reduce_and": functools.partial(
        _truth, "reduce_and", _reduction(lax.min, functools.partial(_reduced, "ReduceMin"))
    ),
    "argmax": functools.partial(_place_of_extreme, "ArgMax"),
    "argmin": functools.partial(_place_of_extreme, "ArgMin"),
    "cumsum": _running_sum,
    "cumprod": functools.partial(_running, lax.mul),
    "cummax": functools.partial(_running, lax.max),
    "cummin": functools.partial(_running, lax.min),
    "reduce_window_sum": functools.partial(_pool, lax.add),
    "reduce_window_max": functools.partial(_pool, lax.max),
    "reduce_window_min": functools.partial(_pool, lax.min),
}
