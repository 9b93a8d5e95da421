"""Gathers, scatters and sorts, with JAX's rules for what is out of range. In ONNX that is an error."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparsejax._core.jax_compat import Program
from sparsejax.backends.onnx._nodes import entries, node, nodes
from sparsejax.interop._export.comparisons import as_signed
from sparsejax.interop._export.refusal import Refused
from sparsejax.interop._export.rewrite import Rewrite, has_sign_bit, is_float

_DROP = lax.GatherScatterMode.FILL_OR_DROP


class _Windows(NamedTuple):
    """Windows into an array, as rows of a matrix. Its rows run over the axes that are indexed."""

    axes: list[int]  # the array's axes: those indexed, then the others
    indexed: int  # how many are indexed
    rows: jax.Array  # [*batch, *the windows' sizes on the indexed axes]
    inside: jax.Array  # broadcasts to `rows`; false for a window that had to be moved into the array

    def matrix(self, array: jax.Array) -> jax.Array:
        moved = array.transpose(self.axes)
        return moved.reshape(math.prod(moved.shape[: self.indexed]), math.prod(moved.shape[self.indexed :]))

    def layout(self, dropped: Sequence[int], window_dims: Sequence[int]) -> list[int]:
        """For `[*batch, *the windows' axes that are not dropped]`, the axis that each is in JAX's order."""
        kept = [axis for axis in self.axes if axis not in dropped]
        batch = [axis for axis in range(self.rows.ndim - self.indexed + len(kept)) if axis not in window_dims]
        return batch + [window_dims[sorted(kept).index(axis)] for axis in kept]


def _as_int64(indices: jax.Array) -> jax.Array:
    """Those that are too great for it stay past the end."""
    return (jnp.minimum(indices, 2**62) if indices.dtype == np.uint64 else indices).astype(np.int64)


def _windows(
    shape: Sequence[int],
    sizes: Sequence[int],
    indices: jax.Array,
    index_axes: Sequence[int],
    batching: Sequence[tuple[int, int]],
) -> _Windows:
    batch, dtype = indices.shape[:-1], np.int32 if math.prod(shape) < 2**31 else np.int64
    starts = {axis: lax.broadcasted_iota(dtype, batch, along) for axis, along in batching}
    inside = jnp.ones((1,) * len(batch), bool)
    for column, axis in enumerate(index_axes):
        given = indices[..., column] if indices.dtype == np.int32 else _as_int64(indices[..., column])
        moved = jnp.clip(given, 0, shape[axis] - sizes[axis])
        starts[axis], inside = moved.astype(dtype), inside & (moved == given)
    indexed = sorted(starts)
    strides = [math.prod(shape[later] for later in indexed if later > axis) for axis in indexed]
    terms = [
        starts[axis] if stride == 1 else starts[axis] * stride for axis, stride in zip(indexed, strides, strict=True)
    ]
    window = [sizes[axis] for axis in indexed]
    rows = functools.reduce(jnp.add, terms) if terms else jnp.zeros(batch, dtype)
    rows, inside = (each.reshape(*each.shape, *[1] * len(window)) for each in (rows, inside))
    if math.prod(window) > 1:
        for place, stride in enumerate(strides, len(batch)):
            rows = rows + lax.broadcasted_iota(dtype, (*[1] * len(batch), *window), place) * stride
    return _Windows(indexed + [axis for axis in range(len(shape)) if axis not in starts], len(indexed), rows, inside)


def _gather(
    operand: jax.Array,
    indices: jax.Array,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    mode: lax.GatherScatterMode,
    fill_value: Any = None,
    **_: object,
) -> jax.Array:
    offset_dims, collapsed, index_axes, operand_batching, index_batching = dimension_numbers
    batching = list(zip(operand_batching, index_batching, strict=True))
    windows = _windows(operand.shape, slice_sizes, indices, index_axes, batching)
    whole = windows.axes[: windows.indexed]
    matrix = windows.matrix(operand[tuple(slice(None if i in whole else n) for i, n in enumerate(slice_sizes))])
    rows = windows.rows
    if mode == _DROP:
        matrix = jnp.pad(matrix, ((0, 1), (0, 0)), constant_values=np.asarray(fill_value).astype(operand.dtype))
        rows = jnp.where(windows.inside, rows, len(matrix) - 1)
    if matrix.shape[1] == 1:
        taken = entries(matrix.ravel(), rows)
    else:
        taken = node("Gather", (*rows.shape, matrix.shape[1]), matrix.dtype, matrix, rows)
    dropped = (*collapsed, *operand_batching)
    taken = taken.reshape(*indices.shape[:-1], *(slice_sizes[axis] for axis in windows.axes if axis not in dropped))
    return taken.transpose(np.argsort(windows.layout(dropped, offset_dims)).tolist())


def _scatter(
    reduction: str,
    operand: jax.Array,
    indices: jax.Array,
    updates: jax.Array,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    update_jaxpr: Any = None,
    **_: object,
) -> jax.Array:
    if reduction == "none" and update_jaxpr is not None and Program.of(update_jaxpr).jaxpr.eqns:
        raise Refused("`scatter` with a function of its own, as `.at[].apply` makes")
    if not updates.size:
        return operand
    window_dims, inserted, index_axes, operand_batching, index_batching = dimension_numbers
    dropped, extents = (*inserted, *operand_batching), (updates.shape[axis] for axis in window_dims)
    sizes = [1 if axis in dropped else next(extents) for axis in range(operand.ndim)]
    batching = list(zip(operand_batching, index_batching, strict=True))
    # An axis that the windows cover only in part counts as indexed, at 0.
    partial = [
        i for i, size in enumerate(sizes) if size < operand.shape[i] and i not in (*index_axes, *operand_batching)
    ]
    indices = jnp.pad(indices, [(0, 0)] * (indices.ndim - 1) + [(0, len(partial))]) if partial else indices
    windows = _windows(operand.shape, sizes, indices, (*index_axes, *partial), batching)
    matrix = windows.matrix(operand)
    # Windows out of range go to a spare row.
    rows = windows.rows if mode == lax.GatherScatterMode.CLIP else jnp.where(windows.inside, windows.rows, len(matrix))
    updates = updates.transpose(windows.layout(dropped, window_dims)).reshape(rows.size, matrix.shape[1])
    written = _scattered(jnp.pad(matrix, ((0, 1), (0, 0))), rows.reshape(-1, 1), updates, reduction)[:-1]
    return written.reshape([operand.shape[axis] for axis in windows.axes]).transpose(np.argsort(windows.axes).tolist())


def _scattered(matrix: jax.Array, rows: jax.Array, updates: jax.Array, reduction: str) -> jax.Array:
    """`ScatterND` copies whole rows, but onnxruntime's threads race in it if rows repeat."""
    places = jnp.broadcast_to(rows, updates.shape)
    result = node("ScatterElements", matrix.shape, matrix.dtype, matrix, places, updates, reduction=reduction)
    if reduction in ("max", "min") and is_float(matrix):  # they may pass over a NaN
        spoiled = _scattered(jnp.isnan(matrix).astype(np.int32), rows, jnp.isnan(updates).astype(np.int32), "max")
        return jnp.where(spoiled > 0, np.nan, result)
    return result


def _scatter_sub(operand: jax.Array, indices: jax.Array, updates: jax.Array, **parameters: Any) -> jax.Array:
    return _scatter("add", operand, indices, -updates, **parameters)


def _dynamic_slice(operand: jax.Array, *starts: jax.Array, slice_sizes: Sequence[int]) -> jax.Array:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        if size < operand.shape[axis]:
            first = jnp.clip(_as_int64(start), 0, operand.shape[axis] - size)[None]
            shape = (*operand.shape[:axis], size, *operand.shape[axis + 1 :])
            operand = node("Slice", shape, operand.dtype, operand, first, first + size, np.array([axis]))
    return operand


def _dynamic_update_slice(operand: jax.Array, update: jax.Array, *starts: jax.Array) -> jax.Array:
    axes = tuple(range(operand.ndim))
    numbers = lax.ScatterDimensionNumbers(axes, (), axes)
    return lax.scatter(operand, jnp.stack(starts), update, numbers, mode="clip") if axes else update


def _sort(*operands: jax.Array, dimension: int, num_keys: int, **_: object) -> list[jax.Array]:
    """One stable pass for each key, the last first."""
    arrays = [jnp.moveaxis(each, dimension, -1) for each in operands]
    shape = arrays[0].shape

    def in_order(array: jax.Array, order: jax.Array | None) -> jax.Array:
        return array if order is None else node("GatherElements", shape, array.dtype, array, order, axis=-1)

    order = None
    for key in reversed(_comparable(arrays[:num_keys])):
        result = jax.ShapeDtypeStruct(shape, np.int64)
        step = nodes(lambda graph, key: graph.order(key, shape[-1:]), result, in_order(key, order))
        order = step if order is None else in_order(order, step)
    return [jnp.moveaxis(in_order(each, order), -1, dimension) for each in arrays]


def _comparable(keys: Sequence[jax.Array]) -> list[jax.Array]:
    """As few keys as order the same way, in dtypes that `TopK` takes and with no NaN, which JAX sorts last."""
    if [each.dtype for each in keys] == [np.uint32, np.uint32]:  # a site's two words
        high, low = (each.astype(np.int64) for each in keys)
        return [(high - 2**31) * 2**32 + low]
    parts = []
    for key in keys:
        if is_float(key):
            parts += [jnp.isnan(key).astype(np.int32), jnp.where(jnp.isnan(key), 0, key)]
        else:
            parts.append(key.astype(np.int64) if np.can_cast(key.dtype, np.int64) else as_signed(key))
    return parts


def _top_k(operand: jax.Array, *, k: int, axis: int = -1, **_: object) -> list[jax.Array]:
    """A rising sort of the reversed array puts NaN last, and equal entries from the last to the first."""
    axis %= operand.ndim
    places = lax.broadcasted_iota(np.int32, operand.shape, axis)
    keys = [operand, ~has_sign_bit(operand)] if is_float(operand) else [operand]  # unlike a sort, it tells -0 from 0
    values, *others = lax.sort([jnp.flip(each, axis) for each in (*keys, places)], axis, num_keys=len(keys))
    return [lax.slice_in_dim(jnp.flip(each, axis), 0, k, axis=axis) for each in (values, others[-1])]


REWRITES: dict[str, Rewrite] = {
    "gather": _gather,
    "scatter": functools.partial(_scatter, "none"),
    **{f"scatter-{each}": functools.partial(_scatter, each) for each in ("add", "mul", "min", "max")},
    "scatter-sub": _scatter_sub,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "sort": _sort,
    "top_k": _top_k,
}
