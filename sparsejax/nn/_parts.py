"""Runs Flax's `Linear` and `LayerNorm` on a tensor, through the kernels that skip its padding.

The models hold Flax's own layers, so that whatever works on those works on a model's parts: adapters, subclasses, hooks
and saved states. A part that no longer does the ordinary thing is simply called.
"""

import inspect
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from sparsejax._core.dtypes import promoted_dtype
from sparsejax._ops.ending import Activation, Residual, apart
from sparsejax._ops.row_wise import layer_norm, linear
from sparsejax._values.tensor import SparseTensor
from sparsejax.nn._base import SparseModule, has_own_call

RowLayer = nnx.Linear | nnx.LayerNorm
_FLAX_CALLS = nnx.Linear.__call__, nnx.LayerNorm.__call__
_KERNEL_DTYPES = tuple(map(np.dtype, (jnp.bfloat16, np.float16, np.float32, np.float64)))
# The settings that the kernels do not read, with their defaults.
_UNREAD = {
    name: parameter.default
    for kind in (nnx.Linear, nnx.LayerNorm)
    for name, parameter in inspect.signature(kind.__init__).parameters.items()
    if name in ("dot_general", "promote_dtype", "preferred_element_type", "reduction_axes", "feature_axes", "axis_name")
}


def run_part(
    layer: Callable[..., object], x: SparseTensor, *, residual: Residual = None, activation: Activation = None
) -> SparseTensor:
    """`activation(layer(x) + residual)`, for any layer or function of each row."""
    if _has_plain_call(layer):
        return run_plain(cast(RowLayer, layer), x, residual, activation)
    y = layer(x) if isinstance(layer, SparseModule) else x.map(cast(Callable[..., jax.Array], layer))
    return apart(cast(SparseTensor, y), residual, activation)


def split_result(layer: Callable[..., object], x: SparseTensor, parts: int) -> list[jax.Array]:
    """Equal runs of the result's channels. A linear layer writes each apart, which saves copying them."""
    if not (isinstance(layer, nnx.Linear) and _has_plain_call(layer) and _suits_kernel(layer, x)):
        return jnp.split(run_part(layer, x).features, parts, axis=1)
    size = layer.kernel.shape[1] // parts
    return [_linear(layer, x, slice(part * size, (part + 1) * size)).features for part in range(parts)]


def run_plain(layer: RowLayer, x: SparseTensor, residual: Residual, activation: Activation) -> SparseTensor:
    """What Flax's own call of the layer gives for the active rows, with that ending."""
    if not _suits_kernel(layer, x):
        kind = nnx.Linear if isinstance(layer, nnx.Linear) else nnx.LayerNorm
        return apart(x.map(lambda rows: kind.__call__(layer, rows)), residual, activation)  # type: ignore[arg-type]
    if isinstance(layer, nnx.Linear):
        return _linear(layer, x, slice(None), residual, activation)
    scale, bias = (None if each is None else each[...] for each in (layer.scale, layer.bias))
    x = x.astype(_dtype(layer, x))
    return layer_norm(x, scale=scale, bias=bias, epsilon=layer.epsilon, residual=residual, activation=activation)


def _linear(
    layer: nnx.Linear, x: SparseTensor, columns: slice, residual: Residual = None, activation: Activation = None
) -> SparseTensor:
    dtype = _dtype(layer, x)
    kernel, bias = layer.kernel[:, columns].astype(dtype), None if layer.bias is None else layer.bias[columns]
    return linear(
        x.astype(dtype), kernel, bias=bias, residual=residual, activation=activation, precision=layer.precision
    )


def _has_plain_call(layer: object) -> bool:
    return isinstance(layer, RowLayer) and (type(layer).__call__ in _FLAX_CALLS or has_own_call(layer))


def _suits_kernel(layer: RowLayer, x: SparseTensor) -> bool:
    dtypes = _dtype(layer, x), *(each.dtype for each in _parameters(layer))
    is_ordinary = all(getattr(layer, name, default) == default for name, default in _UNREAD.items())
    return is_ordinary and all(dtype in _KERNEL_DTYPES for dtype in dtypes)


def _dtype(layer: RowLayer, x: SparseTensor) -> np.dtype:
    """That in which Flax computes."""
    return promoted_dtype(x.features, *_parameters(layer)) if layer.dtype is None else np.dtype(layer.dtype)


def _parameters(layer: RowLayer) -> list[jax.Array]:
    weights = layer.kernel if isinstance(layer, nnx.Linear) else layer.scale
    return [each[...] for each in (weights, layer.bias) if each is not None]
