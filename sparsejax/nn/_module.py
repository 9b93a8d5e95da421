"""The base of the layers, and their container."""

from collections.abc import Callable
from typing import Any

import jax
from flax import linen, nnx

from sparsejax import _arguments
from sparsejax._grid import seal, single_grid
from sparsejax._tensor import SparseTensor


class SparseModule(nnx.Module):
    """A module that takes a whole `SparseTensor`. Subclass it so that `Sequential` hands you the tensor."""


def tensor_argument(x: Any, channels: int | None = None, argument: str = "") -> SparseTensor:
    """Checks a layer's input, and its channels against the layer's `argument`."""
    single_grid("x", _arguments.instance("x", x, SparseTensor).grid)
    if channels is not None and x.features.shape[1] != channels:
        raise ValueError(f"x has {x.features.shape[1]} channels, but the layer has {argument}={channels}")
    return x


class Sequential(SparseModule):
    """Runs layers in turn. A `SparseModule` gets the tensor.

    Any other callable (`nnx.relu`, `nnx.Linear`, `nnx.Dropout`) gets the features `[capacity, C]`, with the
    padding zeroed before and after it, so it must treat each row alone.
    """

    def __init__(self, *layers: Callable[..., Any]) -> None:
        for position, layer in enumerate(layers):
            if not callable(layer) or isinstance(layer, type):
                raise TypeError(f"layers[{position}] must be a module or a function; got {layer!r}")
            if _counts_padding(layer):
                raise TypeError(
                    f"layers[{position}] is or holds Flax's BatchNorm, which would count padding rows; "
                    "use sparsejax.nn.BatchNorm"
                )
        self.layers = nnx.List(layers)

    def __call__(self, x: SparseTensor) -> SparseTensor:
        with jax.named_scope(type(self).__name__):
            for layer in self.layers:
                if isinstance(layer, SparseModule):
                    x = layer(x)
                elif isinstance(x, SparseTensor):
                    x = x.with_features(layer(seal(x.features, x.grid)))
                    x = x.with_features(seal(x.features, x.grid))
                else:
                    raise TypeError(f"x must be a SparseTensor; got {type(x).__name__}")
            return x


def _counts_padding(layer: Any) -> bool:
    if isinstance(layer, SparseModule):
        return False
    inner = [module for _, module in nnx.iter_modules(layer)] if isinstance(layer, nnx.Module) else [layer]
    inner += [value for module in inner if isinstance(module, nnx.bridge.ToNNX) for value in vars(module).values()]
    return any(isinstance(module, nnx.BatchNorm | linen.BatchNorm) for module in inner)
