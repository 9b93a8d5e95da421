"""Shapes, products and windows of dense arrays, in the forms that the converter lacks, gets wrong or makes slow."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparsejax.backends._backend import Declined
from sparsejax.backends.onnx._nodes import node


def _stack(*operands: jax.Array, axis: int) -> jax.Array:
    return lax.concatenate([jnp.expand_dims(each, axis) for each in operands], axis)


def _unstack(operand: jax.Array, *, axis: int) -> list[jax.Array]:
    return [lax.index_in_dim(operand, index, axis, keepdims=False) for index in range(operand.shape[axis])]


def _tile(operand: jax.Array, *, reps: Sequence[int]) -> jax.Array:
    shape = tuple(size * count for size, count in zip(operand.shape, reps, strict=True))
    return node("Tile", shape, operand.dtype, operand, np.array(reps, np.int64))


def _reshape(
    operand: jax.Array, *, new_sizes: Sequence[int], dimensions: Sequence[int] | None, **_: object
) -> jax.Array:
    if dimensions is None:
        raise Declined
    return operand.transpose(dimensions).reshape(new_sizes)


def _broadcast(
    operand: jax.Array, *, shape: tuple[int, ...], broadcast_dimensions: Sequence[int], **_: object
) -> jax.Array:
    """Unlike the converter's, this lets `Graph.unexpanded` tell the shape from before."""
    if list(broadcast_dimensions) != sorted(broadcast_dimensions):
        raise Declined
    sizes = dict(zip(broadcast_dimensions, operand.shape, strict=True))
    narrow = operand.reshape([sizes.get(axis, 1) for axis in range(len(shape))]) if operand.ndim else operand
    return narrow if narrow.shape == shape else node("Expand", shape, operand.dtype, narrow, np.array(shape, np.int64))


def _dot(
    left: jax.Array, right: jax.Array, *, dimension_numbers: Any, preferred_element_type: Any, **_: object
) -> jax.Array:
    """The converter forgets to transpose the left one of two matrices, and its `Gemm` does not run on integers."""
    dtype = preferred_element_type or left.dtype
    if not (left.size and right.size):
        result = jax.eval_shape(lambda: lax.dot_general(left, right, dimension_numbers))
        return jnp.zeros(result.shape, dtype)

    def as_matrices(array: jax.Array, summed: Sequence[int], batch: Sequence[int]) -> tuple[jax.Array, list[int]]:
        """`[batch, free, summed]`, and the sizes of the free axes."""
        free = [axis for axis in range(array.ndim) if axis not in (*summed, *batch)]
        sizes = [[array.shape[axis] for axis in axes] for axes in (batch, free, summed)]
        return array.astype(dtype).transpose(*batch, *free, *summed).reshape([*map(math.prod, sizes)]), sizes[1]

    (first, rows), (second, columns) = map(as_matrices, (left, right), *dimension_numbers)
    product = node("MatMul", (*first.shape[:2], second.shape[1]), dtype, first, second.swapaxes(1, 2))
    return product.reshape([*(left.shape[axis] for axis in dimension_numbers[1][0]), *rows, *columns])


def _pad(operand: jax.Array, fill: jax.Array, *, padding_config: Sequence[tuple[int, int, int]]) -> jax.Array:
    """Padding between the entries, which is padding after each on an axis of its own."""
    if not any(between for *_, between in padding_config):
        raise Declined
    after_each = [ends for *_, between in padding_config for ends in ((0, 0, 0), (0, between, 0))]
    spread = lax.pad(operand.reshape([each for size in operand.shape for each in (size, 1)]), fill, after_each)
    spread = spread.reshape(np.multiply(spread.shape[::2], spread.shape[1::2]).tolist())
    sides = zip(padding_config, operand.shape, strict=True)
    return lax.pad(spread, fill, [(low, high - (between if size else 0), 0) for (low, high, between), size in sides])


def _convolution(
    image: jax.Array,
    kernel: jax.Array,
    *,
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    **_: object,
) -> jax.Array:
    """The converter lacks three axes and negative padding. It gets the transposed ones that it can do with no zeros."""
    is_plainly_transposed = max(lhs_dilation) > max(window_strides) == 1 and image.ndim <= 4 and np.min(padding) >= 0
    if is_plainly_transposed or batch_group_count > 1:
        raise Declined
    spaces = [(*ends, step - 1) for ends, step in zip(padding, lhs_dilation, strict=True)]
    image = lax.pad(image.transpose(dimension_numbers.lhs_spec), np.zeros((), image.dtype), [(0, 0, 0)] * 2 + spaces)
    kernel = kernel.transpose(dimension_numbers.rhs_spec)
    sizes = (image.shape[2:] - np.subtract(kernel.shape[2:], 1) * rhs_dilation - 1) // window_strides + 1
    window = {"strides": window_strides, "dilations": rhs_dilation, "group": feature_group_count}
    out = node("Conv", (len(image), len(kernel), *sizes.tolist()), image.dtype, image, kernel, **window)
    return out.transpose(np.argsort(dimension_numbers.out_spec).tolist())


def _pool(
    combine: Callable[..., jax.Array],
    operand: jax.Array,
    *,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
) -> jax.Array:
    """One axis after another, since ONNX's pools have at most three."""
    limits = jnp.iinfo(operand.dtype) if jnp.issubdtype(operand.dtype, jnp.integer) else None
    least, greatest = (limits.min, limits.max) if limits else (-np.inf, np.inf)
    neutral = np.array({lax.add: 0, lax.max: least, lax.min: greatest}[combine], operand.dtype)
    operand = lax.pad(operand, neutral, [(*ends, step - 1) for ends, step in zip(padding, base_dilation, strict=True)])
    for axis, (size, stride, step) in enumerate(zip(window_dimensions, window_strides, window_dilation, strict=True)):
        span = operand.shape[axis] - (size - 1) * step
        taps = (lax.slice_in_dim(operand, tap * step, tap * step + span, stride, axis) for tap in range(size))
        operand = functools.reduce(combine, taps)
    return operand


REWRITES: dict[str, Callable[..., Any]] = {
    "stack": _stack,
    "unstack": _unstack,
    "tile": _tile,
    "reshape": _reshape,
    "pad": _pad,
    "conv_general_dilated": _convolution,
    "broadcast_in_dim": _broadcast,
    "dot_general": _dot,
    "reduce_window_sum": functools.partial(_pool, lax.add),
    "reduce_window_max": functools.partial(_pool, lax.max),
    "reduce_window_min": functools.partial(_pool, lax.min),
}
