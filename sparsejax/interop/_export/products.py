"""Products of dense arrays, and dense convolutions."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparsejax.backends.onnx._nodes import node, nodes
from sparsejax.backends.onnx._support import is_supported
from sparsejax.interop._export.refusal import Refused
from sparsejax.interop._export.rewrite import Rewrite

Axes = tuple[Sequence[int], Sequence[int]]  # of the left operand, and of the right


def _working_dtype(left: jax.Array, right: jax.Array, result: np.dtype) -> np.dtype:
    """A narrower result is rounded only at the end."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(left.dtype, right.dtype, result)


def _dot(
    left: jax.Array,
    right: jax.Array,
    *,
    dimension_numbers: tuple[Axes, Axes],
    preferred_element_type: np.dtype | None,
    **_: object,
) -> jax.Array:
    result = jax.eval_shape(lambda: lax.dot_general(left, right, dimension_numbers, None, preferred_element_type))
    if not (left.size and right.size):
        return jnp.zeros(result.shape, result.dtype)
    dtype = _working_dtype(left, right, result.dtype)

    def as_matrices(array: jax.Array, summed: Sequence[int], batch: Sequence[int]) -> jax.Array:
        """`[batch, free, summed]`."""
        groups = batch, [axis for axis in range(array.ndim) if axis not in (*summed, *batch)], summed
        sizes = [math.prod(array.shape[axis] for axis in axes) for axes in groups]
        return array.astype(dtype).transpose([axis for axes in groups for axis in axes]).reshape(sizes)

    first, second = map(as_matrices, (left, right), *dimension_numbers)
    batched = jax.ShapeDtypeStruct((*first.shape[:2], second.shape[1]), dtype)
    product = nodes(lambda _, first, second: first @ second, batched, first, second.swapaxes(1, 2))
    return product.reshape(result.shape).astype(result.dtype)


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
    preferred_element_type: np.dtype | None,
    **_: object,
) -> jax.Array:
    if batch_group_count > 1:
        raise Refused("`conv_general_dilated` with groups of samples")
    result_dtype = image.dtype if preferred_element_type is None else preferred_element_type
    dtype = _working_dtype(image, kernel, result_dtype)
    image = image.astype(dtype).transpose(dimension_numbers.lhs_spec)
    kernel = kernel.astype(dtype).transpose(dimension_numbers.rhs_spec)
    has_operator = is_supported("Conv", dtype) and 3 <= image.ndim <= 5 and image.size and kernel.size
    if has_operator and max(lhs_dilation) > max(window_strides) == 1:
        out = _transposed(image, kernel, padding, lhs_dilation, rhs_dilation, feature_group_count)
    else:
        image = _padded(image, [(*ends, step - 1) for ends, step in zip(padding, lhs_dilation, strict=True)])
        axes = zip(image.shape[2:], _reach(kernel, rhs_dilation), window_strides, strict=True)
        shape = (len(image), len(kernel), *((size - reach - 1) // stride + 1 for size, reach, stride in axes))
        convolve = functools.partial(node, "Conv") if has_operator else _by_taps
        out = convolve(
            shape, dtype, image, kernel, strides=window_strides, dilations=rhs_dilation, group=feature_group_count
        )
    return out.transpose(np.argsort(dimension_numbers.out_spec).tolist()).astype(result_dtype)


def _reach(kernel: jax.Array, dilations: Sequence[int]) -> list[int]:
    """From the first tap to the last."""
    return [(size - 1) * step for size, step in zip(kernel.shape[2:], dilations, strict=True)]


def _padded(image: jax.Array, spaces: Sequence[tuple[int, int, int]]) -> jax.Array:
    return lax.pad(image, np.zeros((), image.dtype), [(0, 0, 0), (0, 0, 0), *spaces])


def _transposed(
    image: jax.Array,
    kernel: jax.Array,
    padding: Sequence[tuple[int, int]],
    spread: Sequence[int],
    dilations: Sequence[int],
    groups: int,
) -> jax.Array:
    """Multiplies none of the zeros between the image's entries. The operator gives every window that meets an entry."""
    reach, taps = _reach(kernel, dilations), kernel.shape[2:]
    sizes = [(size - 1) * step + far + 1 for size, step, far in zip(image.shape[2:], spread, reach, strict=True)]
    by_group = jnp.flip(kernel, range(2, kernel.ndim)).reshape(groups, -1, *kernel.shape[1:])
    weights = by_group.swapaxes(1, 2).reshape(image.shape[1], -1, *taps)
    window = {"strides": spread, "dilations": dilations, "group": groups}
    full = node("ConvTranspose", (len(image), len(kernel), *sizes), image.dtype, image, weights, **window)
    return _padded(full, [(low - far, high - far, 0) for (low, high), far in zip(padding, reach, strict=True)])


def _by_taps(
    shape: tuple[int, ...],
    dtype: np.dtype,
    image: jax.Array,
    kernel: jax.Array,
    *,
    strides: Sequence[int],
    dilations: Sequence[int],
    group: int,
) -> jax.Array:
    """What `Conv` gives, in any dtype and on any number of axes."""
    total = jnp.zeros(shape, dtype)
    for tap in np.ndindex(kernel.shape[2:] if kernel.size else 0):
        axes = zip(tap, dilations, shape[2:], strides, strict=True)
        seen = image[:, :, *(slice(at * step, at * step + size * stride, stride) for at, step, size, stride in axes)]
        seen = seen.reshape(len(image), group, kernel.shape[1], -1)
        total += jnp.einsum("ngip,goi->ngop", seen, kernel[:, :, *tap].reshape(group, -1, kernel.shape[1])).reshape(
            shape
        )
    return total


REWRITES: dict[str, Rewrite] = {"dot_general": _dot, "conv_general_dilated": _convolution}
