"""The primitives that only move entries, by amounts that are known while exporting."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparsejax.backends.onnx._nodes import node
from sparsejax.interop._export.rewrite import Rewrite


def _integers(*lists: Sequence[int]) -> list[np.ndarray]:
    return [np.array(each, np.int64) for each in lists]


def _reshape(
    operand: jax.Array, *, new_sizes: Sequence[int], dimensions: Sequence[int] | None = None, **_: object
) -> jax.Array:
    operand = operand if dimensions is None else operand.transpose(dimensions)
    return node("Reshape", tuple(new_sizes), operand.dtype, operand, *_integers(new_sizes))


def _squeeze(operand: jax.Array, *, dimensions: Sequence[int]) -> jax.Array:
    return _reshape(operand, new_sizes=[size for axis, size in enumerate(operand.shape) if axis not in dimensions])


def _transpose(operand: jax.Array, *, permutation: Sequence[int]) -> jax.Array:
    shape = tuple(operand.shape[axis] for axis in permutation)
    return node("Transpose", shape, operand.dtype, operand, perm=permutation) if shape else operand


def _broadcast(
    operand: jax.Array, *, shape: tuple[int, ...], broadcast_dimensions: Sequence[int], **_: object
) -> jax.Array:
    """One `Expand` at the end lets `Graph.unexpanded` tell the shape from before."""
    sizes = dict(zip(broadcast_dimensions, operand.shape, strict=True))
    operand = operand.transpose(np.argsort(broadcast_dimensions).tolist())
    narrow = operand.reshape([sizes.get(axis, 1) for axis in range(len(shape))]) if operand.ndim else operand
    return narrow if narrow.shape == shape else node("Expand", shape, operand.dtype, narrow, *_integers(shape))


def _iota(*, dtype: np.dtype, shape: tuple[int, ...], dimension: int, **_: object) -> jax.Array:
    """Counts in integers, since a `Range` of floats adds up its steps."""
    count = node("Range", (shape[dimension],), np.int64, *np.array([0, shape[dimension], 1], np.int64))
    return lax.broadcast_in_dim(count.astype(dtype), shape, [dimension])


def _tile(operand: jax.Array, *, reps: Sequence[int]) -> jax.Array:
    shape = tuple(size * count for size, count in zip(operand.shape, reps, strict=True))
    return node("Tile", shape, operand.dtype, operand, *_integers(reps)) if shape else operand


def _concatenate(*operands: jax.Array, dimension: int) -> jax.Array:
    parts, shape = [each for each in operands if each.size], list(operands[0].shape)
    shape[dimension] = sum(each.shape[dimension] for each in parts)
    return parts[0] if len(parts) == 1 else node("Concat", tuple(shape), parts[0].dtype, *parts, axis=dimension)


def _stack(*operands: jax.Array, axis: int) -> jax.Array:
    return lax.concatenate([jnp.expand_dims(each, axis) for each in operands], axis)


def _slice(
    operand: jax.Array, *, start_indices: Sequence[int], limit_indices: Sequence[int], strides: Sequence[int] | None
) -> jax.Array:
    steps = strides or [1] * operand.ndim
    shape = tuple(len(range(*each)) for each in zip(start_indices, limit_indices, steps, strict=True))
    bounds = _integers(start_indices, limit_indices, range(operand.ndim), steps)
    return operand if shape == operand.shape else node("Slice", shape, operand.dtype, operand, *bounds)


def _split(operand: jax.Array, *, sizes: Sequence[int], axis: int) -> list[jax.Array]:
    bounds = itertools.pairwise(itertools.accumulate(map(int, sizes), initial=0))
    return [lax.slice_in_dim(operand, start, end, axis=axis) for start, end in bounds]


def _unstack(operand: jax.Array, *, axis: int) -> list[jax.Array]:
    return [lax.index_in_dim(operand, index, axis, keepdims=False) for index in range(operand.shape[axis])]


def _reverse(operand: jax.Array, *, dimensions: Sequence[int]) -> jax.Array:
    last, past_the_first = [-1] * len(dimensions), [-operand.shape[axis] - 1 for axis in dimensions]
    bounds = _integers(last, past_the_first, dimensions, last)
    return node("Slice", operand.shape, operand.dtype, operand, *bounds) if dimensions else operand


def _pad(operand: jax.Array, fill: jax.Array, *, padding_config: Sequence[tuple[int, int, int]]) -> jax.Array:
    """`Pad` only adds at the ends of an array that has entries. The rest is done in other ways."""
    shape = jax.eval_shape(lambda: lax.pad(operand, fill, padding_config)).shape
    if not operand.size:
        return jnp.full(shape, fill)
    if not operand.ndim:
        return operand
    low, high, between = np.transpose(padding_config)
    if between.any():  # which is padding after each entry, on an axis of its own
        apart = operand.reshape([each for size in operand.shape for each in (size, 1)])
        apart = _pad_ends(apart, fill, [0] * apart.ndim, [each for gap in between for each in (0, gap)])
        operand, high = apart.reshape(((between + 1) * operand.shape).tolist()), high - between
    starts = np.maximum(-low, 0)
    padded = _pad_ends(operand, fill, np.maximum(low, 0).tolist(), np.maximum(high, 0).tolist())
    return lax.slice(padded, starts.tolist(), (starts + shape).tolist())


def _pad_ends(operand: jax.Array, fill: jax.Array, low: Sequence[int], high: Sequence[int]) -> jax.Array:
    shape = tuple(int(sum(each)) for each in zip(low, operand.shape, high, strict=True))
    return (
        operand
        if shape == operand.shape
        else node("Pad", shape, operand.dtype, operand, *_integers([*low, *high]), fill)
    )


REWRITES: dict[str, Rewrite] = {
    **dict.fromkeys(("copy", "name", "stop_gradient"), lambda operand, **_: operand),
    **dict.fromkeys(("device_put", "optimization_barrier"), lambda *operands, **_: operands),
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "iota": _iota,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _reverse,
    "slice": _slice,
    "split": _split,
    "squeeze": _squeeze,
    "stack": _stack,
    "tile": _tile,
    "transpose": _transpose,
    "unstack": _unstack,
}
